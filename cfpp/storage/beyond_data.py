"""The part of a model's fingerprint that lies beyond its data, where an intervention may go.

It has each site's numbers with one column at a time moved far past its ends, and the place of
every threshold or bend that no row of the data crosses.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributions import constraints

from cfpp.inference.density.terms import Key, Passes, Request
from cfpp.reading.probe import Values, mechanisms
from cfpp.runtime.execution import ModelFailure, attempt
from cfpp.runtime.isolation import isolated
from cfpp.structure import validity
from cfpp.structure.rows import RowKind
from cfpp.structure.variables import Program, Variable

_STEPS = 64  # for each column: half above its range, and half below
_NEAREST, _FARTHEST = -1.5, 6  # powers of ten, in multiples of the column's range
_MAX_ROWS, _MAX_RUNS = 4096, 16


def _amounts(program: Program, values: Values) -> list[tuple[Variable, int]]:
    """The columns that hold amounts, rather than codes or indicators."""
    indices = frozenset[str]().union(*program.computed_indices.values())
    columns = []
    for v in (program.variables[name] for name in values):
        is_coded = v.classes or v.labels or v.lookups or (v.discrete and v.name in indices)
        if v.per_unit and v.elementwise and not is_coded:
            cells = values[v.name].reshape(len(values[v.name]), -1).T
            columns += [(v, i) for i, c in enumerate(cells) if ((c != 0) & (c != 1)).any()]
    return columns


def _far_values(v: Variable, column: Tensor) -> Tensor:
    width = (column.max() - column.min()).item() or column.abs().max().item()
    distances = width * torch.logspace(_NEAREST, _FARTHEST, _STEPS // 2)
    below = column.min() - distances
    if column.min() > 0:  # the amount may be unable to pass zero, so some values only approach it
        below[::2] = column.min() / (1 + distances[::2] / width)
    far = torch.cat([column.max() + distances, below])
    far = far.round() if v.discrete else far
    return far if v.support is None else far[validity.in_support(v.support, far)]


def _tables(program: Program, values: Values, n: int) -> Iterator[tuple[Values, int]]:
    """Tables in which each row has one far cell, with their lengths."""
    cells = [
        (v.name, i, far)
        for v, i in _amounts(program, values)
        for far in _far_values(v, values[v.name].reshape(n, -1)[:, i]).tolist()
    ]
    if not cells:
        return
    length = min(len(cells), _MAX_ROWS) if program.rows.can_split(program.variables) else n
    cells = [cells[i] for i in torch.randperm(len(cells))[: max(_MAX_ROWS, n)]]
    for start in range(0, min(len(cells), _MAX_RUNS * length), length):
        rows = torch.arange(length) % n
        table = {
            k: a[rows].contiguous() if program.variables[k].per_unit else a
            for k, a in values.items()
        }
        for row, (name, i, far) in enumerate(cells[start : start + length]):
            table[name].view(length, -1)[row, i] = far
        yield table, length


def _with_far_parameters(program: Program, values: Values, n: int) -> Iterator[tuple[Values, int]]:
    """Tables in which all the shared sites that can be any number are far from their draw."""
    variables = program.variables
    names = [
        k for k in values if not variables[k].per_unit and variables[k].support is constraints.real
    ]
    if not names:
        return
    length = min(n, _STEPS) if program.rows.can_split(variables) else n
    table = {k: a[:length] if variables[k].per_unit else a for k, a in values.items()}
    for factor in (-2.0, -30.0, 30.0):
        yield table | {name: factor * table[name] for name in names}, length


def _numbers(program: Program, params: Mapping[str, Tensor], table: Values, n: int) -> Values:
    """Each site's numbers, or none if the model rejects the table."""
    numbers = attempt(mechanisms, program, table, n, params)
    if isinstance(numbers, ModelFailure):
        return {}
    # Far out, `probs=sigmoid(x)` and `logits=x` agree in their probabilities but not in the logs.
    saturates = ("Bernoulli", "Binomial", "Categorical", "OrderedLogistic", "NegativeBinomial")
    return {
        k: a.exp() if program.variables[k].family in saturates else a for k, a in numbers.items()
    }


def _idle_switches(
    program: Program, params: Mapping[str, Tensor], values: Values, n: int
) -> list[float] | None:
    """A number for each threshold or bend that all the rows lie on one side of, if they are known.

    It is the nearest row's distance from it over the farthest's, which is the same however the
    comparison is written.
    """
    if program.branched or program.rows.kind is RowKind.UNPROVEN:
        return None
    sites = [k for k, v in program.variables.items() if v.is_site]
    unit: Any = {k: a[None] for k, a in values.items() if program.variables[k].per_unit}
    shared: Any = {k: a[None] for k, a in values.items() if k not in unit}
    request = Request(params, sites, scored=False, comparisons=True, kinks=True)
    ratios = set()
    for key, distances in Passes(program, torch.arange(n), n)(request, unit, shared).items():
        if isinstance(key, Key) and key.what == "comparison":
            for column in distances.reshape(n, -1).T:
                nearest, farthest = column.abs().aminmax()
                if ((column > 0).all() or (column < 0).all()) and nearest < farthest:
                    ratios.add(float(nearest / farthest))
    return sorted(ratios)


def fingerprint(
    program: Program, params: Mapping[str, Tensor], values: Values, n: int
) -> dict[str, Any]:
    """`values` holds one draw of `n` rows of the fit."""
    with isolated(), torch.no_grad():
        far = [*_tables(program, values, n), *_with_far_parameters(program, values, n)]
        tables = [(table, rows, _numbers(program, params, table, rows)) for table, rows in far]
        return {"tables": tables, "switches": _idle_switches(program, params, values, n)}


def difference(
    saved: Mapping[str, Any], program: Program, params: Mapping[str, Tensor], values: Values, n: int
) -> str:
    """How a model differs from the one that `saved` was taken of, in words, if it does."""
    with isolated(), torch.no_grad():
        for table, length, before in saved["tables"]:
            now = _numbers(program, params, table, length)
            for name in sorted(before.keys() & now.keys()):
                # Two ways to write one formula may overflow, or leave its domain, differently.
                finite = before[name].isfinite() & now[name].isfinite()
                if not torch.allclose(now[name][finite], before[name][finite], 1e-5, 1e-6):
                    return f"site {name!r} gives other numbers beyond the range of the data"
        old, new = saved["switches"], _idle_switches(program, params, values, n)
    if old is None or new is None:
        return ""
    alike = np.isclose(np.reshape(old, (-1, 1)), np.reshape(new, (1, -1)), rtol=1e-9, atol=0)
    if alike.any(0).all() and alike.any(1).all():
        return ""
    return "a threshold or a bend beyond the range of the data has been added, moved or removed"
