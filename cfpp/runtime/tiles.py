"""Cutting the work on draws and units into tiles, and the limit on an array in memory."""

import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import QueryError, size_in_words
from cfpp.structure.variables import Program

TILE = 2**19  # numbers in one array: large enough to hide Python, small enough for the cache
MAX_BYTES = 4 * 2**30

Arrays = dict[Any, Tensor]


class Results(NamedTuple):
    """The arrays that a run gives, by key: those with a row axis, and those without."""

    unit: Arrays
    shared: Arrays

    def put(self, key: Hashable, array: Tensor, per_unit: bool) -> None:
        (self.unit if per_unit else self.shared)[key] = array

    def merged(self) -> Arrays:
        return self.unit | self.shared

    def with_fault_flag(self, wanted: Sequence[Hashable]) -> list[Tensor]:
        """A flag, and then the wanted results.

        Every other result is a mask of faults, and the flag says whether any of them holds.
        """
        results = self.merged()
        faults = (mask.any() for key, mask in results.items() if key not in wanted)
        return [
            reduce(torch.logical_or, faults, torch.tensor(False)),
            *(results[k] for k in wanted),
        ]


def fits_in_memory(count: int) -> bool:
    """Whether one array may hold this many numbers."""
    return 8 * count <= MAX_BYTES


def check_size(count: int, what: str, way_round: str) -> None:
    """Refuse to hold this many numbers in memory, if they are too many."""
    if not fits_in_memory(count):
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


def tiles(
    program: Program, draws: slice, rows: slice, width: int, whole: bool
) -> Iterator[tuple[slice, slice]]:
    """Cover draws by units with tiles. `whole` keeps all the units together."""
    # A large basis is evaluated anew for each tile's rows, which many draws should then share.
    size, least_draws = (4 * TILE, 4096) if program.has_large_basis else (TILE, 32)
    across, least_draws = rows.stop - rows.start, min(least_draws, draws.stop - draws.start)
    if not whole:
        across = even_size(across, max(size // width // least_draws, 1))
    for row in range(rows.start, rows.stop, across):
        for span in spans(draws, across * width, size):
            yield span, slice(row, min(row + across, rows.stop))


def spans(draws: slice, width: int, size: int = TILE) -> Iterator[slice]:
    """Cover some draws with runs that make a tile, if each draw takes `width` numbers."""
    step = max(size // width, 1)
    for start in range(draws.start, draws.stop, step):
        yield slice(start, min(start + step, draws.stop))


def cut(array: Tensor, draws: slice | Tensor, rows: slice | Tensor | None = None) -> Tensor:
    """A tile of an array over (draws, rows, ...), in which an axis of length 1 broadcasts."""
    if isinstance(rows, slice) and array.shape[1] > 1:  # first, so that few rows are copied
        array, rows = array[:, rows], None
    array = array if len(array) == 1 else array[draws]
    return array if rows is None or array.shape[1] == 1 else array[:, rows]


@dataclass(frozen=True)
class Tile:
    """Arrays over (draws or 1, rows or 1, ...) in `unit`, and (draws or 1, ...) in `shared`."""

    draws: Tensor  # positions in the whole, by which noise is keyed: (draws,)
    rows: Tensor  # (draws or 1, rows)
    unit: Mapping[Any, Tensor]
    shared: Mapping[Any, Tensor] = field(default_factory=dict)

    @staticmethod
    def of_one_draw(program: Program, values: Mapping[str, Tensor], n: int) -> "Tile":
        """All `n` rows, from variables' values that have no axis for draws."""
        unit = {k: a[None] for k, a in values.items() if program.variables[k].per_unit}
        shared = {k: a[None] for k, a in values.items() if k not in unit}
        return Tile(torch.arange(1), torch.arange(n)[None], unit, shared)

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
