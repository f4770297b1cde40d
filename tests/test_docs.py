"""The README, the manual and the notebooks run as written."""

import re

import matplotlib.pyplot as plt
import nbformat
import pyro
import pytest
from nbclient import NotebookClient

from tests.readme import ROOT, blocks, check_readme

PAGES = [*sorted(ROOT.glob("docs/*.md")), ROOT / "CONTRIBUTING.md"]


def test_the_readme_prints_what_it_shows():
    check_readme()


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_manual(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    pyro.set_rng_seed(0)
    with pyro.get_param_store().scope():
        exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {})
    plt.close("all")


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_the_notebooks(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": path.parent}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    text = "".join(output.get("text", "") for output in outputs)
    assert not re.search("(Fit|SlowPath)Warning", text)
    stored = nbformat.read(path, 4).cells
    assert any(
        "image/png" in out.get("data", {}) for cell in stored for out in cell.get("outputs", [])
    )
