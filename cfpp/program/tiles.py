"""Running a function of one draw over a tile of draws and units."""

import math
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.compiling.tracing import Untraceable
from cfpp.errors import CfppError, ModelError, QueryError, size_in_words, slow_path
from cfpp.noise import keyed
from cfpp.program.arithmetic import Arithmetic, Diverged
from cfpp.program.variables import Program, Variable

_TILE = 2**19  # numbers in one array: large enough to hide Python, small enough for the cache
MAX_BYTES = 4 * 2**30

Arrays = dict[Any, Tensor]
Results = tuple[Arrays, Arrays]  # those with a row axis, and those without


def check_size(count: int, what: str, way_round: str) -> None:
    """Refuse to hold this many numbers in memory, if they are too many."""
    if 8 * count > MAX_BYTES:
        raise QueryError(
            f"{what} would take {size_in_words(8 * count)}, and the limit for one array in memory "
            f"is {size_in_words(MAX_BYTES)}. {way_round}"
        )


def allocate(shape: Sequence[int], what: str, dtype: torch.dtype = torch.float64) -> Tensor:
    check_size(math.prod(shape), what, "Use fewer draws, or take the units a part at a time.")
    like = torch.empty(0, dtype=dtype)
    if not like.is_cpu:
        return like.new_empty(tuple(shape))
    # Torch's aligned allocations fragment the heap: over many chunks, by gigabytes.
    return torch.from_numpy(np.empty(shape, like.numpy().dtype))


def even_size(length: int, limit: int) -> int:
    """The size, up to `limit`, that cuts a length into nearly equal parts."""
    return -(-length // -(-length // limit))


def tiles(draws: slice, rows: slice, width: int, whole: bool) -> Iterator[tuple[slice, slice]]:
    """Cover draws by units with tiles. `whole` keeps all the units together."""
    across = rows.stop - rows.start
    across = across if whole else even_size(across, max(_TILE // width // 32, 1))
    for row in range(rows.start, rows.stop, across):
        for span in spans(draws, across * width):
            yield span, slice(row, min(row + across, rows.stop))


def spans(draws: slice, width: int) -> Iterator[slice]:
    """Cover some draws with runs that make a tile, if each draw takes `width` numbers."""
    step = max(_TILE // width, 1)
    for start in range(draws.start, draws.stop, step):
        yield slice(start, min(start + step, draws.stop))


def cut(array: Tensor, draws: slice | Tensor, rows: slice | Tensor | None = None) -> Tensor:
    """A tile of an array over (draws, rows, ...), in which an axis of length 1 broadcasts."""
    array = array if len(array) == 1 else array[draws]
    return array if rows is None or array.shape[1] == 1 else array[:, rows]


@dataclass(frozen=True)
class Tile:
    """Arrays over (draws or 1, rows or 1, ...) in `unit`, and (draws or 1, ...) in `shared`."""

    draws: Tensor  # positions in the whole, by which noise is keyed: (draws,)
    rows: Tensor  # (draws or 1, rows)
    unit: Mapping[Any, Tensor]
    shared: Mapping[Any, Tensor] = field(default_factory=dict)

    @property
    def size(self) -> tuple[int, int]:
        return len(self.draws), self.rows.shape[1]

    def part(self, draws: slice | Tensor, rows: slice | Tensor) -> "Tile":
        return Tile(
            self.draws[draws],
            cut(self.rows, draws, rows),
            {k: cut(v, draws, rows) for k, v in self.unit.items()},
            {k: cut(v, draws) for k, v in self.shared.items()},
        )

    def one_row_a_draw(self) -> "Tile":
        d, n = self.size

        def spread(array: Tensor) -> Tensor:
            return array.expand(d, n, *array.shape[2:]).reshape(d * n, 1, *array.shape[2:])

        return Tile(
            self.draws.repeat_interleave(n),
            spread(self.rows),
            {k: spread(v) for k, v in self.unit.items()},
            {k: v if len(v) == 1 else v.repeat_interleave(n, 0) for k, v in self.shared.items()},
        )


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
        return Arithmetic(self.n if self.program.tileable else None, self.batched_zero)

    def normal(self, key: int, variable: Variable, shape: tuple[int, ...]) -> Tensor:
        """Keyed standard normals. `shape` and the result are laid out as in the model."""
        if not variable.per_unit:
            return keyed.normal(key, self.position, torch.zeros((), dtype=torch.long), shape)
        if variable.axis is not None:
            shape = shape[: variable.axis] + shape[variable.axis + 1 :]
        return variable.to_model(keyed.normal(key, self.position, self.rows, shape))


class Mapper:
    """Applies a function to every draw of a tile, by the fastest way that the model allows.

    First `vmap` over what differs between draws. Then `vmap` with everything batched, which lets
    the model write into arrays. Last, a loop. Where Python branches, the tile is split into parts
    that take the same path.
    """

    def __init__(
        self, program: Program, function: Callable[[Draw], Results], *, loop: bool = False
    ) -> None:
        self.program, self.function = program, function
        self._level = 2 if loop else 0
        self._reason = "a distribution has no known noise, so it is sampled directly"
        self._runs = 0

    @property
    def batches(self) -> bool:
        """Whether every tile so far has been run in one piece."""
        return self._level < 2 and not self._reason.startswith("Python")

    def __call__(self, tile: Tile) -> Results:
        """Results over (draws, rows, ...) and (draws, ...)."""
        if not self.program.one_unit:
            return self._split(tile)
        unit, shared = self._split(tile.one_row_a_draw())
        return (
            {k: v.reshape(*tile.size, *v.shape[2:]) for k, v in unit.items()},
            {k: v[:: tile.size[1]] for k, v in shared.items()},
        )

    def _split(self, tile: Tile) -> Results:
        d, n = tile.size
        everything = slice(None)
        if d > 1 and self._level == 2:
            return self._join(tile, torch.arange(d), 0)
        try:
            return self._attempt(tile)
        except Diverged as diverged:
            answers = diverged.answers.double().nan_to_num()
        self._reason = "Python reads a value that differs between draws or units"
        by_draw = answers.unique(dim=0, return_inverse=True)[1]
        by_row = answers.unique(dim=1, return_inverse=True)[1]
        if not by_row.any() or (by_draw.any() and d < n):
            return self._join(tile.part(everything, everything), by_draw, 0)
        if not self.program.tileable:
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

        def joined(side: int, key: Hashable) -> Tensor:
            return torch.cat([p[side][key] for p in parts], axis).index_select(axis, back)

        unit = {key: joined(0, key) for key in parts[0][0]}
        return unit, parts[0][1] if axis else {key: joined(1, key) for key in parts[0][1]}

    def _attempt(self, tile: Tile) -> Results:
        d, n = tile.size
        arrays = {k: v.expand(len(v), n, *v.shape[2:]) for k, v in tile.unit.items()}
        arrays |= tile.shared
        if d == 1:
            self._count_run()
            draw = Draw(self.program, tile.draws[0], tile.rows[0], _first(arrays))
            unit, shared = self.function(draw)
            return {k: v[None] for k, v in unit.items()}, {k: v[None] for k, v in shared.items()}

        def one(position: Tensor, rows: Tensor, batched: Arrays) -> Results:
            draw = Draw(self.program, position, rows, constant | batched)
            return self.function(replace(draw, batched_zero=position * 0) if self._level else draw)

        constant = _first({k: v for k, v in arrays.items() if len(v) == 1 and not self._level})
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
        if self._runs == 500 and not self.batches:
            slow_path(f"The model is being run one draw at a time, because {self._reason}.")


def _first(arrays: Mapping[Any, Tensor]) -> Arrays:
    return {k: v[0] for k, v in arrays.items()}
