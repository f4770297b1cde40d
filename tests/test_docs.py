"""The README and CONTRIBUTING.md run as written. `make docs` runs the manual and the notebooks."""

import nbformat
import pyro
import pytest

from tests.readme import ROOT, blocks, check_readme


def test_the_readme_prints_what_it_shows():
    check_readme()


def test_the_examples_for_contributors():
    page = ROOT / "CONTRIBUTING.md"
    with pyro.get_param_store().scope():
        exec(compile("\n".join(blocks(page, "python")), str(page), "exec"), {})


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda p: p.name)
def test_a_notebook_is_stored_with_its_pictures(path):
    outputs = [out for cell in nbformat.read(path, 4).cells for out in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
