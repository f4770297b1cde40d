"""The rows of a table: their labels, and how to line other things up with them."""

from collections.abc import Collection, Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from cfpp.errors import DataError, QueryError, listing, nearest


@dataclass(frozen=True, eq=False)
class Repeats:
    """How the rows of a `table` were repeated: each by its entry in `counts`, which may be 0."""

    table: "Units"
    counts: np.ndarray

    @cached_property
    def source(self) -> np.ndarray:
        """For each unit, the row that it comes from."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    @cached_property
    def filled(self) -> tuple[np.ndarray, np.ndarray]:
        """For each row that has any units: the position of the first, and their number."""
        sizes = self.counts[self.counts > 0]
        return sizes.cumsum() - sizes, sizes


@dataclass(frozen=True, eq=False)
class Units:
    """The rows of a table, by its index. Units that repeat one row all have that row's label."""

    index: pd.Index
    single: bool = False  # evidence about one unit, whose results have no `unit` dimension
    repeats: Repeats | None = None
    noun: str = "row"  # what a message calls one of them

    def __len__(self) -> int:
        return len(self.index)

    def repeated(self, counts: np.ndarray | int) -> "Units":
        """Each unit by its own count. Units that are repeats already can take only one for all."""
        table, earlier = (
            (self.repeats.table, self.repeats.counts)
            if self.repeats
            else (self, np.ones(len(self), int))
        )
        return Units(self.index.repeat(counts), repeats=Repeats(table, earlier * counts))

    def is_by_row(self, values: np.ndarray) -> bool:
        """Whether rows were repeated, and values over (units or 1, ...) are equal within each."""
        if self.repeats is None:
            return False
        starts, sizes = self.repeats.filled
        return len(values) == 1 or np.array_equal(values, values[starts].repeat(sizes, axis=0))

    @property
    def _flat(self) -> bool:
        return self.index.is_unique and not isinstance(self.index, pd.MultiIndex)

    @property
    def labels(self) -> np.ndarray:
        """The `unit` coordinate: the table's index if it is flat and unique, else positions."""
        if self.repeats:
            return self.repeats.table.labels[self.repeats.source]
        return self.index.to_numpy() if self._flat else np.arange(len(self))

    def by_labels(self) -> "Units":
        """The same units, with their `unit` coordinate as the index."""
        if self.repeats:
            return self.repeats.table.by_labels().repeated(self.repeats.counts)
        return Units(pd.Index(self.labels))

    def coords(self, taken: Collection[str]) -> dict[str, Any]:
        """The `unit` coordinate and any others from the index, under names not `taken`."""
        if self.single:
            return {}
        coords: dict[str, Any] = {"unit": self.labels}
        is_flat = (self.repeats.table if self.repeats else self)._flat
        for i, name in enumerate([] if is_flat else self.index.names):
            if name in (None, "unit", "chain", "draw"):
                name = "label" if self.index.nlevels == 1 else f"level_{i}"
            name = f"{name}_label" if name in taken else str(name)
            coords[name] = ("unit", self.index.get_level_values(i).to_numpy())
        return coords

    def where(self, rows: Any) -> str:
        """Name the first rows at which a mask, with rows on its first axis, holds."""
        mask = np.asarray(rows).reshape(len(self), -1).any(1)
        if self.repeats:
            table = self.repeats.table
            return table.where(np.bincount(self.repeats.source, mask, len(table)) > 0)
        if self.single:
            return "for this unit"
        return f"in {self.noun}{'s' if mask.sum() > 1 else ''} {listing(self.index[mask].tolist())}"

    def at(self, positions: Any) -> str:
        """As `where`, for one row or an array of rows given by position."""
        mask = np.zeros(len(self), dtype=bool)
        mask[np.asarray(positions)] = True
        return self.where(mask)

    def position(self, label: Any) -> int:
        """The place of one unit, by its `unit` coordinate. With one unit, None will do."""
        if self.repeats:
            row = self.repeats.table.position(label)
            if not self.repeats.counts[row]:
                raise QueryError(f"The row {label!r} has a count of 0, so it holds no unit.")
            return int(self.repeats.counts[:row].sum())
        if label is None and len(self) == 1:
            return 0
        labels = pd.Index(self.labels)
        if not isinstance(label, Hashable):
            raise QueryError(f"`unit` is the label of one unit, not a {type(label).__name__}.")
        if label not in labels:
            raise QueryError(
                f"There is no unit {label!r}. {nearest(label, labels[:5000].tolist())}"
            )
        return int(labels.get_loc(label))

    @property
    def _how_to_align(self) -> str:
        if self.noun != "unit":
            return "Give it the table's own index, or pass an array in row order."
        return (
            f"Give it one value for each unit, as `table.groupby({self.index.name!r}).first()` has."
        )

    def positions(self, index: pd.Index, what: str) -> np.ndarray:
        """Where each unit stands in another index."""
        if index.equals(self.index) or (self.single and len(index) == 1):
            return np.arange(len(self))
        if self.repeats:
            return self.repeats.table.positions(index, what)[self.repeats.source]
        if not (index.is_unique and self.index.is_unique):
            raise DataError(
                f"{what} cannot be aligned with the units, as an index has duplicates. "
                f"{self._how_to_align}"
            )
        same_depth = index.nlevels == self.index.nlevels
        places = index.get_indexer(self.index) if same_depth else np.full(len(self), -1)
        if (places < 0).any():
            raise DataError(f"{what} has no value {self.where(places < 0)}. {self._how_to_align}")
        return places
