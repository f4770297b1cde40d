"""Streams of tiles: from a plan or from an array, gathered whole or left to be averaged."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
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
    plan: Plan,
    grid: Mapping[str, Any] | None = None,
    draws: slice | None = None,
    row: int | None = None,
) -> list[tuple[Tensor, list[str]]]:
    """Every answer in full, or for one `row`, with the grid dimensions that reach it last."""
    facts, variables = plan.facts, plan.facts.program.variables
    start, stop, _ = (draws or slice(None)).indices(facts.size[0])
    if not any(variables[ask.variable].per_unit for ask in plan.asks):
        row = 0
    first, n = (0, facts.size[1]) if row is None or plan.whole_table else (row, 1)
    reaching = [plan.grid_of(ask) for ask in plan.asks]
    replay, results = Replay(plan), dict[int, Tensor]()
    for down, rows in tiles(stop - start, n, facts.program.width, plan.whole_table):
        tile = (
            slice(start + down.start, start + down.stop),
            slice(first + rows.start, first + rows.stop),
        )
        for i, part in enumerate(_over_grid(replay, grid or {}, *tile)):
            part = part[(..., *(slice(None) if d in reaching[i] else 0 for d in plan.grid))]
            v = variables[plan.asks[i].variable]
            if v.per_unit and row is not None:
                part, rows = part[:, row - first, None], slice(1)
            if i not in results:
                shape = [stop - start, *[n if row is None else 1] * v.per_unit]
                results[i] = allocate((*shape, *part.shape[len(shape) :]), repr(v.name))
            results[i][(down, rows) if v.per_unit else down] = part
    return list(zip(results.values(), reaching, strict=True))


def select(target: Target, values: Tensor) -> Tensor:
    """A target's part of its variable's answer, whose last axes may be a grid."""
    if target.column is None:
        return values
    own = 1 + target.variable.per_unit
    return values.flatten(own, own + len(target.variable.shape) - 1).select(own, target.column)


@dataclass(frozen=True)
class Stream:
    """A quantity over (draws, units, *dims), which can be read a tile at a time."""

    name: str
    read: Callable[[slice, slice], Tensor]
    dims: Sequence[str] = ()
    coords: Mapping[str, Any] = field(default_factory=dict)
    whole_table: bool = False
    width: int = 1  # how many numbers it makes of each value


def of_variables(
    plan_for: Callable[[Sequence[Ask]], Plan],
    targets: Mapping[str, Target],
    grid: Mapping[str, Any],
    what: Any = "value",
    then: Callable[[Tensor], Tensor] = lambda values: values,
) -> list[Stream]:
    """A stream for each name. They share one run of the model when read tile by tile together."""
    for name, target in targets.items():
        if not target.variable.per_unit:
            raise QueryError(
                f"{name!r} is shared by all units, so there is nothing to average over."
            )
    plan = plan_for([Ask(target.variable.name, what) for target in targets.values()])
    replay = Replay(plan)

    @lru_cache(1)
    def tile(*ends: int) -> list[Tensor]:
        return list(_over_grid(replay, grid, slice(*ends[:2]), slice(*ends[2:])))

    def stream(i: int, name: str, target: Target) -> Stream:
        def read(draws: slice, rows: slice) -> Tensor:
            return then(select(target, tile(draws.start, draws.stop, rows.start, rows.stop)[i]))

        coords = arrays.own_coords(plan.facts.program, target.variable) if target.dims else {}
        coords |= {dim: grid[dim] for dim in plan.grid}
        return Stream(name, read, (*target.dims, *plan.grid), coords, plan.whole_table)

    return [stream(i, *item) for i, item in enumerate(targets.items())]


def of_array(facts: Facts, x: Any) -> Stream:
    if isinstance(x, xr.DataArray) and "unit" not in x.dims and not facts.units.single:
        raise QueryError("The array to average has no `unit` dimension.")
    aligned = arrays.align(facts, x, "The array to average")
    values = aligned.numbers(None, "The array to average")
    name = str(getattr(x, "name", None) or "mean")
    return Stream(name, lambda d, r: cut(values, d, r), tuple(aligned.extra), aligned.extra)
