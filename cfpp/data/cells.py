"""Cells as float64 numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from cfpp.data.labels import Labels, as_number, is_blank
from cfpp.data.table import Cells
from cfpp.data.units import Units
from cfpp.errors import DataError


@dataclass(frozen=True)
class Numbers:
    """Exact values, NaN where there is none, and the closed ends of any interval cells."""

    values: np.ndarray
    bounds: np.ndarray | None = None  # a last axis of (low, high), NaN outside interval cells

    @staticmethod
    def stack(parts: list["Numbers"]) -> "Numbers":
        values = np.stack([p.values for p in parts], 1)
        if all(p.bounds is None for p in parts):
            return Numbers(values)
        nothing = np.full((len(values), 2), np.nan)
        bounds = [nothing if p.bounds is None else p.bounds for p in parts]
        return Numbers(values, np.stack(bounds, 1))


def _ends(cell: pd.Interval) -> tuple[float, float]:
    low, high = float(cell.left), float(cell.right)
    return (
        low if cell.closed_left or np.isinf(low) else np.nextafter(low, np.inf),
        high if cell.closed_right or np.isinf(high) else np.nextafter(high, -np.inf),
    )


def to_numbers(cells: Cells, labels: Labels | None, what: str, units: Units | None) -> Numbers:
    """Read cells by the given labels. `units` names the rows, if the first axis holds them."""
    if labels is None and isinstance(cells.dtype, np.dtype) and cells.dtype.kind in "biuf":
        return Numbers(np.array(cells, dtype=np.float64))
    if labels is None and cells.dtype.kind in "Mm":
        raise DataError(f"{what} holds dates or durations. Convert it to a number, such as days.")
    flat = cells if isinstance(cells, pd.Series) else pd.Series(cells.ravel(), dtype=object)
    try:
        codes, distinct = pd.factorize(flat)
    except TypeError:
        raise DataError(
            f"{what} has lists or arrays as cells, or rows of unequal length. Spread it over "
            "several columns and name them in `SCM(model, columns=...)`."
        ) from None
    read = np.full((len(distinct) + 1, 3), np.nan)  # value, low, high; the last row is for blanks

    def refuse(i: int, cell: Any) -> DataError:
        where = f" {units.where(codes == i)}" if units else ""
        if labels:
            return DataError(
                f"{what} has the level {cell!r}{where}, which was not seen when the model was "
                f"built or fitted. {labels.hint(cell)}"
            )
        return DataError(f"{what} must be a number, but is {cell!r}{where}.")

    for i, cell in enumerate(distinct.tolist()):
        number = labels.code(cell) if labels else as_number(cell)
        if number is not None:
            read[i, 0] = number
        elif isinstance(cell, pd.Interval) and not labels:
            read[i, 1:] = _ends(cell)
        elif not is_blank(cell):
            raise refuse(i, cell)
    by_cell = read[codes].reshape(*cells.shape, 3)
    return Numbers(by_cell[..., 0].copy(), None if np.isnan(read[:, 1]).all() else by_cell[..., 1:])
