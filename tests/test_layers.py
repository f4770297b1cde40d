"""Imports point one way."""

import ast
import re
import sys
import tomllib
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "cfpp"
LAYERS = [
    ["errors"],
    ["compiling"],
    ["noise", "data", "graph"],
    ["handlers", "options"],
    ["structure"],
    ["runtime"],
    ["reading", "terms"],
    ["inference"],
    ["worlds", "formulas"],
    ["storage"],
    ["fit", "twins"],
    ["scm"],
    ["estimands", "bounds", "loading"],
    ["synthetic"],
    ["plots"],
    ["checks"],
    ["discovery"],
    ["__init__"],
]


def test_no_module_imports_from_its_own_layer_or_above():
    height = {name: i for i, layer in enumerate(LAYERS) for name in layer}
    for path in PACKAGE.rglob("*.py"):
        own = path.relative_to(PACKAGE).parts[0].removesuffix(".py")
        found = re.findall(
            r"^from cfpp(?:\.(\w+)\S*)? import (.*)", path.read_text(encoding="utf-8"), re.M
        )
        for name in (
            n for package, names in found for n in ([package] if package else names.split(", "))
        ):
            assert name == own or height[name] < height[own], f"{path} imports {name}"


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((PACKAGE.parent / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    wanted = [*project["dependencies"], *extras["widgets"], *extras["discovery"]]
    declared = {re.match(r"\w+", line.replace("causal-", "causal"))[0] for line in wanted}
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                name = (getattr(node, "module", None) or node.names[0].name).partition(".")[0]
                assert name in {*declared, *sys.stdlib_module_names, "cfpp", "arviz_stats"}, path
