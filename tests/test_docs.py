"""The README, the manual and the notebooks run as written."""

import re
import subprocess
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import nbformat
import numpy as np
import pyro
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


def test_the_readme_prints_what_it_shows(tmp_path):
    readme, number = ROOT / "README.md", r"-?\d+\.\d+"
    run = subprocess.run(
        [sys.executable, "-c", blocks(readme, "python")[0]],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "Warning" not in run.stderr, run.stderr
    shown = blocks(readme, "text")[0]
    assert re.sub(number, "", run.stdout).split() == re.sub(number, "", shown).split()
    printed, expected = (
        [float(x) for x in re.findall(number, text)] for text in (run.stdout, shown)
    )
    np.testing.assert_allclose(printed, expected, atol=0.11)  # a last digit may round the other way


@pytest.mark.parametrize(
    "page", [p for p in sorted(ROOT.glob("docs/*.md")) if blocks(p, "python")], ids=lambda p: p.name
)
def test_the_manual(page):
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
    assert "NUTS: 100%" in text and not re.search(
        "Fit|SlowPath", "".join(re.findall(r"\w+Warning", text))
    )
