"""Running a function of one draw over a tile of draws and units."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from cfpp.compiling.tracing import Untraceable
from cfpp.errors import CfppError, ModelError, slow_path
from cfpp.noise import keyed
from cfpp.runtime.arithmetic import Arithmetic, Diverged
from cfpp.runtime.tiles import Arrays, Results, Tile
from cfpp.structure.variables import Program, Variable

_VMAP, _VMAP_OF_EVERYTHING, _LOOP = range(3)  # the levels of `DrawBatcher`, from the fastest
_PYTHON_BRANCHES = "Python reads a value that differs between draws or units"
_RUNS_BEFORE_WARNING = 500


@dataclass(frozen=True)
class Draw:
    """One draw of a tile, as the mapped function sees it."""

    program: Program
    position: Tensor
    rows: Tensor
    arrays: Mapping[Any, Tensor]
    batched_zero: Tensor | None = None

    @property
    def n(self) -> int:
        return len(self.rows)

    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self.n if self.program.rows.can_split() else None, self.batched_zero)

    def normal(self, key: int, variable: Variable, shape: tuple[int, ...], strata: int) -> Tensor:
        """Keyed standard normals. `shape` and the result are laid out as in the model.

        Unless `strata` is 0, they are stratified over that many rows.
        """
        if not variable.per_unit:
            return keyed.normal(key, self.position, torch.zeros((), dtype=torch.long), shape)
        if variable.axis is not None:
            shape = shape[: variable.axis] + shape[variable.axis + 1 :]
        return variable.to_model(keyed.normal(key, self.position, self.rows, shape, strata))


class DrawBatcher:
    """Applies a function to every draw of a tile, by the fastest way that the model allows.

    First `vmap` over what differs between draws. Then `vmap` with everything batched, which lets
    the model write into arrays. Last, a loop. Where Python branches, the tile is split into parts
    that take the same path.
    """

    def __init__(
        self, program: Program, function: Callable[[Draw], Results], *, loop: bool = False
    ) -> None:
        self.program, self.function = program, function
        self._level = _LOOP if loop else _VMAP
        self._reason = "a distribution has no known noise, so it is sampled directly"
        self._runs = 0

    @property
    def batches(self) -> bool:
        """Whether every tile so far has been run in one piece."""
        return self._level < _LOOP and self._reason != _PYTHON_BRANCHES

    def __call__(self, tile: Tile) -> Results:
        """Results over (draws, rows, ...) and (draws, ...)."""
        if not self.program.rows.one_unit:
            return self._split(tile)
        unit, shared = self._split(tile.one_row_a_draw())
        return Results(
            {k: v.reshape(*tile.size, *v.shape[2:]) for k, v in unit.items()},
            {k: v[:: tile.size[1]] for k, v in shared.items()},
        )

    def _split(self, tile: Tile) -> Results:
        d, n = tile.size
        everything = slice(None)
        if d > 1 and self._level == _LOOP:
            return self._join(tile, torch.arange(d), 0)
        try:
            return self._attempt(tile)
        except Diverged as diverged:
            answers = diverged.answers.double().nan_to_num()
        self._reason = _PYTHON_BRANCHES
        by_draw = answers.unique(dim=0, return_inverse=True)[1]
        by_row = answers.unique(dim=1, return_inverse=True)[1]
        if not by_row.any() or (by_draw.any() and d < n):
            return self._join(tile.part(everything, everything), by_draw, 0)
        if not self.program.rows.can_split():
            raise ModelError(
                "Python branches on a unit's value, in a model that must see all the rows at "
                "once. Use `torch.where` instead of `if`."
            )
        return self._join(tile, by_row, 1)

    def _join(self, tile: Tile, groups: Tensor, axis: int) -> Results:
        order = groups.argsort(stable=True)
        members = order.split(groups.bincount().tolist())
        parts = [
            self._split(tile.part(slice(None), m) if axis else tile.part(m, slice(None)))
            for m in members
        ]
        back = order.argsort()

        def joined(arrays: list[Arrays]) -> Arrays:
            return {
                key: torch.cat([part[key] for part in arrays], axis).index_select(axis, back)
                for key in arrays[0]
            }

        shared = parts[0].shared if axis else joined([part.shared for part in parts])
        return Results(joined([part.unit for part in parts]), shared)

    def _attempt(self, tile: Tile) -> Results:
        d, n = tile.size
        arrays = {k: v.expand(len(v), n, *v.shape[2:]) for k, v in tile.unit.items()}
        arrays |= tile.shared
        if d == 1:
            self._count_run()
            draw = Draw(self.program, tile.draws[0], tile.rows[0], _first(arrays))
            unit, shared = self.function(draw)
            return Results(
                {k: v[None] for k, v in unit.items()}, {k: v[None] for k, v in shared.items()}
            )

        def one(position: Tensor, rows: Tensor, batched: Arrays) -> Results:
            draw = Draw(self.program, position, rows, constant | batched)
            if self._level == _VMAP_OF_EVERYTHING:
                draw = replace(draw, batched_zero=position * 0)
            return self.function(draw)

        constant = _first({k: v for k, v in arrays.items() if len(v) == 1 and self._level == _VMAP})
        batched = {k: v.expand(d, *v.shape[1:]) for k, v in arrays.items() if k not in constant}
        same_rows = len(tile.rows) == 1
        mapped = torch.func.vmap(one, in_dims=(0, None if same_rows else 0, 0))
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")
                return mapped(tile.draws, tile.rows[0] if same_rows else tile.rows, batched)
        except (CfppError, Untraceable):
            raise
        except (RuntimeError, ValueError, TypeError, IndexError) as error:
            # If the fault is the model's own, the loop meets it again and lets it through.
            self._level += 1
            self._reason = f"torch cannot batch it ({str(error).splitlines()[0][:150]})"
        return self._split(tile)

    def _count_run(self) -> None:
        self._runs += 1
        if self._runs == _RUNS_BEFORE_WARNING and not self.batches:
            slow_path(f"The model is being run one draw at a time, because {self._reason}.")


def _first(arrays: Mapping[Any, Tensor]) -> Arrays:
    return {k: v[0] for k, v in arrays.items()}
