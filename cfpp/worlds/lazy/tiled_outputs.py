"""Tiled arrays: from a plan or from an array, gathered whole or left to be averaged."""

import itertools
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.runtime.tiles import allocate, cut, tiles
from cfpp.structure.variables import Program, Target
from cfpp.worlds import arrays
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy import chunks
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.plan import Output
from cfpp.worlds.planning import AnyPlan, replay_of

Read = Callable[[slice, slice], Sequence[Tensor]]
_SAMPLE_ROWS = 256


class _Answers:
    """A plan's answers for a tile, with the plan's grid as their last axes."""

    def __init__(self, plan: AnyPlan, grid: Mapping[str, Any], cells: int) -> None:
        self._made_of, self._sizes = (plan, grid, cells), [len(grid[dim]) for dim in plan.grid]
        self._replay = replay_of(plan, cells * math.prod(self._sizes))
        self._last = threading.local()  # arrays of one plan ask for the same tile in turn

    def __reduce__(self) -> Any:
        return _Answers, self._made_of

    def __call__(self, draws: slice, rows: slice) -> list[Tensor]:
        if getattr(self._last, "tile", None) != (draws, rows):
            dims, places = self._replay.plan.grid, itertools.product(*map(range, self._sizes))
            runs = (self._replay(draws, rows, dict(zip(dims, at, strict=True))) for at in places)
            self._last.answers = [
                torch.stack(parts, -1).reshape(*parts[0].shape, *self._sizes) if dims else parts[0]
                for parts in zip(*runs, strict=True)
            ]
            self._last.tile = draws, rows
        return self._last.answers


def _filled(
    program: Program, read: Read, draws: slice, rows: slice, whole: bool, names: Sequence[str]
) -> list[Tensor]:
    """Arrays over (draws, rows or 1, ...), from a function that gives a tile of each."""
    results = dict[int, Tensor]()
    for down, across in tiles(program, draws, rows, program.width, whole):
        for i, part in enumerate(read(down, across)):
            if i not in results:
                narrow = part.shape[1] < across.stop - across.start
                size = draws.stop - draws.start, 1 if narrow else rows.stop - rows.start
                results[i] = allocate((*size, *part.shape[2:]), repr(names[i]), part.dtype)
            of_draws = results[i][down.start - draws.start : down.stop - draws.start]
            cut(
                of_draws, slice(None), slice(across.start - rows.start, across.stop - rows.start)
            ).copy_(part)
    return list(results.values())


def _reader(plan: AnyPlan, grid: Mapping[str, Any], cells: int) -> Read:
    """Answers with a row axis, shared ones too, and only the grid dimensions that reach them."""
    answers, variables = _Answers(plan, grid, cells), plan.abduction.program.variables
    picks = [
        (
            slice(None),
            slice(None) if variables[output.variable].per_unit else None,
            ...,
            *(slice(None) if dim in plan.grid_of(output) else 0 for dim in plan.grid),
        )
        for output in plan.outputs
    ]
    return lambda *tile: [a[pick].double() for a, pick in zip(answers(*tile), picks, strict=True)]


def gather(
    plan: AnyPlan,
    grid: Mapping[str, Any] | None = None,
    draws: slice | None = None,
    row: int | None = None,
) -> list[tuple[Tensor, list[str]]]:
    """Every answer in full, or for one `row`, with the grid dimensions that reach it last."""
    abduction, names = plan.abduction, [output.variable for output in plan.outputs]
    by_unit = [abduction.program.variables[name].per_unit for name in names]
    start, stop, _ = (draws or slice(None)).indices(abduction.size[0])
    row = row if any(by_unit) else 0  # any one row gives what is shared
    everyone = slice(0, abduction.size[1])
    rows = everyone if row is None else slice(row, row + 1)
    run = everyone if plan.whole_table else rows
    read = _reader(plan, grid or {}, (stop - start) * (run.stop - run.start))

    def picked(down: slice, across: slice) -> list[Tensor]:
        wanted_rows = slice(rows.start - run.start, rows.stop - run.start)
        return [cut(part, slice(None), wanted_rows) for part in read(down, across)]

    of_tile = read if run == rows else picked
    results = _filled(abduction.program, of_tile, slice(start, stop), run, plan.whole_table, names)
    return [
        (results[i] if by_unit[i] else results[i][:, 0], plan.grid_of(output))
        for i, output in enumerate(plan.outputs)
    ]


def _lazy(
    abduction: Abduction, read: Read, names: Sequence[str], whole: bool, inputs: Any
) -> list[Any]:
    """Dask arrays. A first tile is read now: for their shapes, for the commonest refusals, and to
    tell later whether the model is still the same."""
    first = (
        slice(0, 1),
        slice(0, abduction.size[1] if whole else min(abduction.size[1], _SAMPLE_ROWS)),
    )
    examples = [example.clone() for example in read(*first)]

    def of_block(draws: slice, rows: slice) -> list[Tensor]:
        block_values = _filled(abduction.program, read, draws, rows, whole, names)
        for before, now in zip(examples, examples if inputs else read(*first), strict=True):
            if ((before - now).abs() > 1e-6 * (before.abs() + before.abs().nanmean())).any():
                raise QueryError(
                    "The model gives other numbers than when this lazy array was made, so a "
                    "variable that it reads has changed since. Ask for the array again."
                )
        return block_values

    size = max(abduction.program.width, sum(math.prod(example.shape[2:]) for example in examples))
    return chunks.Blocks(abduction, whole, size, inputs).arrays(of_block, examples)


def of_plan(plan: AnyPlan, grid: Mapping[str, Any]) -> list[Any]:
    """The answers for every unit: tensors over (draws, units, ...), or if large, Dask arrays."""
    abduction, names = plan.abduction, [output.variable for output in plan.outputs]
    width = sum(abduction.program.variables[name].example.numel() for name in names)
    if not chunks.is_lazy(
        abduction, plan.inputs, width * math.prod(len(grid[d]) for d in plan.grid)
    ):
        return [values for values, _ in gather(plan, grid)]
    read = _reader(plan, grid, math.prod(abduction.size))
    return _lazy(abduction, read, names, plan.whole_table, plan.inputs)


def array_of(abduction: Abduction, tiled: TiledArray) -> Any:
    """The whole of a tiled array, as `of_plan` would give it."""
    names, whole = [tiled.name], tiled.whole_table

    def read(draws: slice, rows: slice) -> list[Tensor]:
        tile = tiled.read(draws, rows)
        return [tile.expand(len(tile), rows.stop - rows.start, *tile.shape[2:])]

    if chunks.is_lazy(abduction, tiled.inputs):
        return _lazy(abduction, read, names, whole, tiled.inputs)[0]
    return _filled(abduction.program, read, *abduction.everything, whole, names)[0]


def kept(abduction: Abduction, tiled: TiledArray) -> TiledArray:
    """For a tiled array that is read several times: in memory, unless it is large."""
    if tiled.by_row or chunks.is_lazy(abduction, tiled.inputs):
        return tiled
    return TiledArray.of(array_of(abduction, tiled), tiled.name)


def unit_means(abduction: Abduction, *quantities: TiledArray) -> list[Tensor]:
    """Each unit's mean over the draws."""

    def sums(draws: slice, rows: slice) -> chunks.Sums:
        size = draws.stop - draws.start, rows.stop - rows.start
        return {
            (i, rows.start, rows.stop): quantity.read(draws, rows).double().expand(size).sum(0)
            for i, quantity in enumerate(quantities)
        }

    means = torch.zeros(len(quantities), abduction.size[1], dtype=torch.float64)
    for (i, start, stop), part in chunks.total(abduction, quantities, sums, "Averaging").items():
        means[i, start:stop] += part / abduction.size[0]
    return list(means)


def select(target: Target, values: Any, lead: int = 1) -> Any:
    """A target's part of an answer, which has `lead` axes of draws first and any grid last."""
    if target.column is None:
        return values
    v = target.variable
    place = torch.unravel_index(torch.tensor(target.column), v.cell_shape)
    return values[(*[slice(None)] * (lead + v.per_unit + v.over_time), *map(int, place))]


def of_variables(
    plan_for: Callable[[Sequence[Output]], AnyPlan],
    targets: Mapping[str, Target],
    grid: Mapping[str, Any],
    wanted: Sequence[Any],
) -> list[TiledArray]:
    """A tiled array for each name, of what is `wanted` of it, as in `Output`.

    They share one run of the model when they are read tile by tile together.
    """
    for name, target in targets.items():
        if not (target.variable.per_unit or target.variable.grouping):
            raise QueryError(
                f"{name!r} is shared by all units, so there is nothing to average over."
            )
    pairs = zip(targets.values(), wanted, strict=True)
    plan = plan_for([Output(target.variable.name, what) for target, what in pairs])
    answers, by_row = _Answers(plan, grid, math.prod(plan.abduction.size)), plan.is_by_row()

    def tiled(i: int, name: str, target: Target) -> TiledArray:
        v, abduction = target.variable, plan.abduction
        codes = (
            abduction.evidence.group_codes(abduction.program, v.grouping) if v.grouping else None
        )
        if v.grouping and codes is None:
            raise QueryError(f"The argument {v.grouping!r} was not given for these units.")
        target = target.as_rows_see_it()

        def read(draws: slice, rows: slice) -> Tensor:
            values = answers(draws, rows)[i]
            return select(target, values if codes is None else values[:, codes[rows]])

        coords = arrays.own_coords(abduction.program, target)
        coords |= {dim: grid[dim] for dim in plan.grid}
        dims = *target.dims, *plan.grid
        return TiledArray(
            name, read, dims, coords, plan.whole_table, inputs=plan.inputs, by_row=by_row
        )

    return [tiled(i, *item) for i, item in enumerate(targets.items())]


def of_array(abduction: Abduction, x: Any) -> TiledArray:
    if isinstance(x, xr.DataArray) and "unit" not in x.dims and not abduction.units.single:
        raise QueryError("The array to average has no `unit` dimension.")
    aligned = arrays.align(abduction, x, "The array to average")
    if "time" in aligned.extra and "time" in x.indexes:  # with any time zone
        aligned.extra["time"] = x.indexes["time"]
    name, dims = str(getattr(x, "name", None) or "mean"), tuple(aligned.extra)
    tiled = aligned.tiled("The array to average", abduction.units)
    return tiled.map(lambda values: values, name=name, dims=dims, coords=aligned.extra)
