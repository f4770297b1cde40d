"""Quantities over draws and units that are read a tile at a time."""

import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.runtime.tiles import cut

_AT_HAND = threading.local()


class DaskInput:
    """A user's Dask array over (chain, draw, unit, ...). A task is given its own block."""

    def __init__(self, array: Any) -> None:
        self.array, self.token = array, uuid.uuid4().hex

    def __getstate__(self) -> dict[str, Any]:
        return {"token": self.token}  # its graph is part of the one that the task is in

    def read(self, draws: slice, rows: slice) -> Tensor:
        blocks, first_draw, first_row = getattr(_AT_HAND, "task", (dict[str, Any](), 0, 0))
        if self.token not in blocks:
            part = self.array[:, :, rows]
            return torch.from_numpy(np.array(part.reshape(-1, *part.shape[2:])[draws], float))
        block = blocks[self.token].reshape(-1, *blocks[self.token].shape[2:])
        part = block[
            draws.start - first_draw : draws.stop - first_draw,
            rows.start - first_row : rows.stop - first_row,
        ]
        return torch.from_numpy(part.astype(float))


@contextmanager
def at_hand(blocks: Mapping[str, np.ndarray], draws: slice, rows: slice) -> Iterator[None]:
    """Let this thread read the blocks of Dask inputs that cover these draws and rows."""
    _AT_HAND.task = blocks, draws.start, rows.start
    try:
        yield
    finally:
        del _AT_HAND.task


@dataclass(frozen=True, eq=False)
class TiledArray:
    """An array over draws and units that is never whole in memory.

    `read(draws, rows)` computes one tile of it, over (draws or 1, units or 1, *dims).
    """

    name: str
    read: Callable[[slice, slice], Tensor]
    dims: Sequence[str] = ()
    coords: Mapping[str, Any] = field(default_factory=dict)
    whole_table: bool = False  # it must be read for all units at once
    width: int = 1  # how many numbers it makes of each value
    inputs: tuple[DaskInput, ...] = ()
    by_row: bool = False  # it is known to be the same for all the units of a row of counts

    @staticmethod
    def of(
        values: "Tensor | TiledArray", name: str = "", units: Units | None = None
    ) -> "TiledArray":
        """With `units`, values that are the same in every draw are checked for being `by_row`."""
        if isinstance(values, TiledArray):
            return values
        by_row = units is not None and len(values) == 1 and units.is_by_row(values[0].cpu().numpy())
        return TiledArray(name, lambda draws, rows: cut(values, draws, rows), by_row=by_row)

    def map(
        self, function: Callable[..., Tensor], *others: "TiledArray", **changes: Any
    ) -> "TiledArray":
        """Apply a function to each tile.

        Parameters
        ----------
        function
            Of torch tensors: this array's tile, then the same tile of each of the `others`. It
            must work element by element, as a tile holds only some of the draws and units.
        *others
            Further tiled arrays of the same units.
        **changes
            Fields that differ in the result, such as `name`.

        Returns
        -------
        TiledArray
            Nothing is computed until it is read or averaged.
        """
        parts = self, *others
        return replace(
            self,
            read=lambda draws, rows: function(*(part.read(draws, rows) for part in parts)),
            whole_table=any(part.whole_table for part in parts),
            inputs=inputs_of(parts),
            by_row=all(part.by_row for part in parts),
            **changes,
        )


def inputs_of(tiled_arrays: Sequence[TiledArray]) -> tuple[DaskInput, ...]:
    return tuple(dict.fromkeys(source for tiled in tiled_arrays for source in tiled.inputs))
