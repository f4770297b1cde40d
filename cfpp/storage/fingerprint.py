"""Knowing a model again by the numbers that it gives, so that its text and its names may change."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import StorageError, listing
from cfpp.program.facts import Facts
from cfpp.program.independence import mechanisms
from cfpp.program.isolation import isolated
from cfpp.program.plan import Ask, Plan
from cfpp.program.variables import Program
from cfpp.worlds.streams import gather

_ROWS, _PROBES = 2000, 3


def changed(how: str) -> StorageError:
    return StorageError(
        f"This is not the model that was fitted: {how}. Pass the model as it was, or fit again."
    )


def _outline(program: Program) -> dict[str, Any]:
    return {k: (v.kind, v.per_unit, v.shape) for k, v in program.variables.items() if v.is_site}


def _marks(program: Program, points: Mapping[str, Tensor], values: Any, rows: int) -> Any:
    with isolated(), torch.no_grad():
        return mechanisms(program, values, rows, points)


def take(facts: Facts) -> dict[str, Any]:
    """Each site's log density or value, in one draw, and with the rows of each variable
    shuffled."""
    program, (total, n) = facts.program, facts.size
    variables, rng, probes = program.variables, np.random.default_rng(0), []
    names = [
        k for k, v in variables.items() if v.kind == "sample" or (v.argument and k in facts.known)
    ]
    rows = np.linspace(0, n - 1, min(n, _ROWS) if program.tileable else n).round().astype(int)
    for i in range(_PROBES):
        at = i * total // _PROBES
        drawn = gather(Plan(facts, (), [Ask(name) for name in names]), draws=slice(at, at + 1))
        values = {
            name: a[0][rng.permutation(rows) if i else rows] if variables[name].per_unit else a[0]
            for name, (a, _) in zip(names, drawn, strict=True)
        }
        with suppress(*[Exception] * bool(i)):  # a model may reject rows that never went together
            probes.append((values, _marks(program, facts.points, values, len(rows))))
    return {"sites": _outline(program), "rows": len(rows), "probes": probes}


def check(saved: Mapping[str, Any], program: Program, points: Mapping[str, Tensor]) -> None:
    shapes = [{k: tuple(a.shape) for k, a in p.items()} for p in (points, program.initial_points())]
    before, now = saved["sites"] | shapes[0], _outline(program) | shapes[1]
    if differing := [name for name in before | now if before.get(name) != now.get(name)]:
        raise changed(f"{listing(differing)} has been added, removed or reshaped")
    for values, marks in saved["probes"]:
        found = _marks(program, points, values, saved["rows"])
        for name, mark in marks.items():
            own = found[name]
            if own.shape != mark.shape or not torch.allclose(own, mark, 1e-7, 1e-7, True):
                raise changed(f"site {name!r} gives other numbers")
