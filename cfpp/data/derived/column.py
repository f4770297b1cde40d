"""A column of numbers, with what its values show about how it was recorded."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

FEW_LEVELS = 12
FLOAT_ERROR = 1e-6  # relative; it allows for a few operations in float32


def last_digit(values: np.ndarray) -> float:
    """The place of the last digit to which most of these numbers are written, such as 0.01."""
    values = np.unique(values[:200])
    values = values[values != 0]
    if not len(values):
        return 0.0
    places = 10.0 ** np.arange(6, -13, -1)[:, None]
    on_grid = np.abs(values - (values / places).round() * places) <= 1e-7 * np.abs(values)
    common = on_grid.mean(1) > 0.75
    return float(places[common.argmax(), 0]) if common.any() else 0.0


@dataclass(frozen=True, eq=False)
class Column:
    """One number for each row, NaN where it is missing. `is_label` if they are codes of labels."""

    values: np.ndarray
    is_label: bool = False

    def __getitem__(self, rows: np.ndarray) -> "Column":
        return Column(self.values[rows], self.is_label)

    @cached_property
    def known(self) -> np.ndarray:
        return ~np.isnan(self.values)

    @cached_property
    def levels(self) -> np.ndarray:
        """The distinct values, in rising order."""
        return np.unique(self.values[self.known])

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's place among the levels. A missing cell comes after them all."""
        return np.searchsorted(self.levels, self.values)

    @cached_property
    def spread(self) -> float:
        return float(self.values.std())

    @property
    def is_discrete(self) -> bool:
        return self.is_label or len(self.levels) <= FEW_LEVELS

    @cached_property
    def precision(self) -> float:
        """How far a value may be from what was computed: its last digit, and float error."""
        values = self.values[self.known]
        return last_digit(values) + FLOAT_ERROR * float(np.abs(values).max(initial=0))

    @cached_property
    def precision_as_input(self) -> float:
        """The same for a column that another was computed from, perhaps before it was rounded.

        Whole numbers and a few levels are taken as exact. Otherwise a noisy copy of a count would
        pass for the number that the count is a rounding of.
        """
        exact = self.is_discrete or not (self.levels % 1).any()
        return 0.0 if exact else self.precision


def complete_rows(*columns: Column) -> tuple[Column, ...]:
    """The same columns, without the rows in which any of them is missing."""
    if all(column.known.all() for column in columns):
        return columns
    rows = np.all([column.known for column in columns], 0)
    return tuple(column[rows] for column in columns)


def standardised(columns: np.ndarray) -> np.ndarray:
    """Centred and of length 1, so that the product of two columns is their correlation."""
    columns = columns - columns.mean(0)
    return columns / np.maximum(np.linalg.norm(columns, axis=0), 1e-9)
