"""Streams of tiles: from a plan or from an array, gathered whole or left to be averaged."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.program.facts import Facts
from cfpp.program.plan import Ask, Plan
from cfpp.program.replay import Replay
from cfpp.program.tiles import allocate, cut, tiles
from cfpp.program.variables import Target
from cfpp.worlds import arrays


def _over_grid(
    replay: Replay, grid: Mapping[str, Any], draws: slice, rows: slice
) -> Iterator[Tensor]:
    """Each answer for one tile, with the plan's grid as its last axes."""
    dims = replay.plan.grid
    sizes = [len(grid[dim]) for dim in dims]
    points = (dict(zip(dims, at, strict=True)) for at in itertools.product(*map(range, sizes)))
    for parts in zip(*(replay(draws, rows, point) for point in points), strict=True):
        yield torch.stack(parts, -1).reshape(*parts[0].shape, *sizes) if dims else parts[0]


def gather(
    plan: Plan, grid: Mapping[str, Any] | None = None, draws: slice | None = None
) -> list[tuple[Tensor, list[str]]]:
    """Every answer in full, with the grid dimensions that reach it as its last axes."""
    facts, variables = plan.facts, plan.facts.program.variables
    total, n = facts.size
    start, stop, _ = (draws or slice(None)).indices(total)
    reaching = [plan.grid_of(ask) for ask in plan.asks]
    by_unit = any(variables[ask.variable].per_unit for ask in plan.asks)
    replay, results = Replay(plan), [None] * len(plan.asks)
    across = n if by_unit or plan.whole_table else 1
    for down, rows in tiles(stop - start, across, facts.program.width, plan.whole_table):
        shifted = slice(start + down.start, start + down.stop)
        for i, part in enumerate(_over_grid(replay, grid or {}, shifted, rows)):
            part = part[(..., *(slice(None) if d in reaching[i] else 0 for d in plan.grid))]
            v = variables[plan.asks[i].variable]
            if results[i] is None:
                shape = (stop - start, *[n] * v.per_unit, *part.shape[1 + v.per_unit :])
                results[i] = allocate(shape, repr(v.name))  # type: ignore[call-overload]
            results[i][(down, rows) if v.per_unit else down] = part  # type: ignore[index]
    return list(zip(results, reaching, strict=True))  # type: ignore[arg-type]


@dataclass(frozen=True)
class Stream:
    """A quantity over (draws, units, *dims), which can be read a tile at a time."""

    name: str
    read: Callable[[slice, slice], Tensor]
    dims: Sequence[str] = ()
    coords: Mapping[str, Any] = field(default_factory=dict)
    whole_table: bool = False


def of_variable(
    plan_for: Callable[[Sequence[Ask]], Plan],
    target: Target,
    grid: Mapping[str, Any],
    name: str,
    what: Any = "value",
    then: Callable[[Tensor], Tensor] = lambda values: values,
) -> Stream:
    v = target.variable
    if not v.per_unit:
        raise QueryError(f"{name!r} is shared by all units, so there is nothing to average over.")
    plan = plan_for([Ask(v.name, what)])
    replay = Replay(plan)

    def read(draws: slice, rows: slice) -> Tensor:
        (values,) = _over_grid(replay, grid, draws, rows)
        if target.column is not None:
            values = values.flatten(2, 1 + len(v.shape)).select(2, target.column)
        return then(values)

    coords = arrays.own_coords(plan.facts.program, v) if target.column is None else {}
    coords |= {dim: grid[dim] for dim in plan.grid}
    return Stream(name, read, (*target.dims, *plan.grid), coords, plan.whole_table)


def of_array(facts: Facts, x: Any) -> Stream:
    if isinstance(x, xr.DataArray) and "unit" not in x.dims and not facts.units.single:
        raise QueryError("The array to average has no `unit` dimension.")
    aligned = arrays.align(facts, x, "The array to average")
    values = aligned.numbers(None, "The array to average")
    name = str(getattr(x, "name", None) or "mean")
    return Stream(name, lambda d, r: cut(values, d, r), tuple(aligned.extra), aligned.extra)
