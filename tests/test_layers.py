"""Imports point one way."""

import re
from pathlib import Path

PACKAGE = Path(__file__).parent.parent / "cfpp"
LAYERS = [
    ["errors", "cores"],
    ["compiling"],
    ["batching", "arviz_bridge", "canvas"],
    ["noise", "data", "graph"],
    ["handlers"],
    ["program"],
    ["inference"],
    ["worlds"],
    ["export", "parquet", "requests"],
    ["fit", "twins"],
    ["scm"],
    ["estimands", "bounds"],
    ["plots"],
    ["checks"],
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
