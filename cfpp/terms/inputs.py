"""The inputs of a term: from a table when it is made, and from the model when it runs."""

from collections.abc import Callable, Sequence
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cfpp.data.table import as_cells, readings
from cfpp.errors import DataError, ModelError, listing
from cfpp.structure.spec import numbers_in

# A design matrix in parts, each over (rows, columns). They stay apart for as long as they can, as
# only some of them differ between draws.
Blocks = Sequence[Tensor]
OfBlocks = Callable[[Blocks], Tensor]


def joined(blocks: Blocks) -> Tensor:
    rows = torch.broadcast_shapes(*(block.shape[:-1] for block in blocks))
    return torch.cat([block.expand(*rows, -1) for block in blocks], -1)


def as_blocks(name: str, labels: Sequence[str], columns: Sequence[Any]) -> Blocks:
    if len(columns) != len(labels):
        raise ModelError(
            f"The term {name!r} takes {listing(labels, 20)}, each as an argument of its own, but "
            f"it got {len(columns)}. For a matrix, pass `*X.unbind(-1)`."
        )
    return [torch.as_tensor(column).double().unsqueeze(-1) for column in columns]


def of_columns(name: str, labels: Sequence[str], function: OfBlocks) -> Callable[..., Tensor]:
    """The same function, taking one argument for each column."""
    return lambda *columns: function(as_blocks(name, labels, columns))


def read_matrix(data: Any) -> tuple[tuple[str, ...], Tensor]:
    """The names and the numbers of a table or of one column, with NaN in empty cells."""
    if not (hasattr(data, "columns") or isinstance(data, dict)):
        data = pd.DataFrame({getattr(data, "name", None) or "x": as_cells(data)})
    table = readings(data)[0]
    values = numbers_in(table, tuple(table.entries), {}).values
    return tuple(map(str, table.entries)), torch.tensor(values)


def require_variation(name: str, labels: Sequence[str], matrix: Tensor) -> None:
    for label, column in zip(labels, matrix.T, strict=True):
        if len(column.unique()) < 2:
            raise DataError(
                f"The data cannot determine {name!r}, as {label!r} is the same in all the "
                f"{len(column):,} rows that can be used. Leave it out."
            )


def complete_rows(name: str, labels: Sequence[str], matrix: Tensor) -> Tensor:
    """A mask of the rows with no empty cell. In them, every column must vary."""
    is_complete = matrix.isfinite().all(1)
    require_variation(name, labels, matrix[is_complete])
    return is_complete


def check_scale(scale: float) -> None:
    if not 0 < scale < torch.inf:
        raise ModelError(f"`scale` must be a positive number, not {scale!r}.")
