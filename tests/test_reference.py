"""Everything in the reference describes its parameters and its result, and its examples run."""

import doctest
import inspect
import pkgutil
import re
from functools import cached_property

import griffe
import matplotlib.pyplot as plt
import pyro
import pytest

import cfpp
from tests.readme import ROOT, blocks

PAGE = ROOT / "docs" / "reference.md"
# cfpp makes these, so their constructors are not for users.
MADE_BY_CFPP = {"Audit", "EquivalenceClass", "Fit", "Policy", "Population", "Report"}
MADE_BY_CFPP |= {"SyntheticControl", "TiledArray", "VermaConstraint", "World", "WorldState"}


def _methods(cls, shown):
    """Those that a class adds to its bases, unless the page lists which are `shown`."""
    for name, member in vars(cls).items():
        is_public = not name.startswith("_") or name == "__getitem__"
        is_new = not any(hasattr(base, name) for base in cls.__bases__ if base is not object)
        is_code = inspect.isroutine(member) or isinstance(member, property | cached_property)
        if name in shown if shown else is_public and is_new and is_code:
            yield f"{cls.__name__}.{name}", getattr(cls, name)


def _documented():
    """What each `:::` line of the page brings in, by its name."""
    entries = re.findall(r"^::: (\S+)(?:\s+options:\s+members: \[(.*)\])?", PAGE.read_text(), re.M)
    chosen = {path.rpartition(".")[2]: shown.split(", ") for path, shown in entries if shown}
    found = {}
    for path, _ in entries:
        entry = pkgutil.resolve_name(path)
        members = {path: entry}
        if inspect.ismodule(entry):
            own = (k for k, v in vars(entry).items() if getattr(v, "__module__", "") == path)
            names = getattr(entry, "__all__", [name for name in own if not name.startswith("_")])
            members = {f"{path}.{name}": getattr(entry, name) for name in names}
        for name, member in members.items():
            if path == "cfpp.errors" and not inspect.isclass(member):
                continue
            found[member] = name
            if inspect.isclass(member):
                methods = _methods(member, chosen.get(member.__name__))
                found |= {method: label for label, method in methods}
    return {name: member for member, name in found.items()}


DOCUMENTED = _documented()
WITH_EXAMPLES = [name for name, member in DOCUMENTED.items() if ">>>" in (member.__doc__ or "")]


def test_the_reference_has_every_name_at_the_top_level():
    members = (getattr(cfpp, name) for name in cfpp.__all__)
    assert all(inspect.ismodule(m) or m in DOCUMENTED.values() for m in members)


@pytest.mark.parametrize("name", DOCUMENTED)
def test_every_parameter_and_result_is_described(name):
    member = DOCUMENTED[name]
    assert member.__doc__, "it has no docstring"
    is_error = inspect.isclass(member) and issubclass(member, Exception)
    if not callable(member) or is_error or member.__name__ in MADE_BY_CFPP:
        return
    parsed = griffe.Docstring(inspect.getdoc(member)).parse("numpy", warnings=False)
    sections = {section.kind.value: section.value for section in parsed}
    described = {p.name.lstrip("*") for p in sections.get("parameters", ()) if p.description}
    signature = inspect.signature(member)
    assert described == signature.parameters.keys() - {"self"}
    if signature.return_annotation is not None and not inspect.isclass(member):
        assert sections["returns"][0].description


def test_the_examples_print_what_they_show(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    start, runner = {}, doctest.DocTestRunner()
    with pyro.get_param_store().scope():
        exec(blocks(PAGE, "python")[0], start)
        for name in WITH_EXAMPLES:
            text = inspect.getdoc(DOCUMENTED[name])
            runner.run(doctest.DocTestParser().get_doctest(text, start, name, None, 0))
            plt.close("all")
    assert runner.tries and not runner.failures
