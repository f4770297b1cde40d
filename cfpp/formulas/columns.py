"""The columns that formulas read, and their cells in a table or in a run of the model."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from cfpp.data.labels import Labels
from cfpp.errors import ModelError, listing


@dataclass(frozen=True)
class Column:
    """A column's name, and how it is read. With `labels`, the model holds their codes.

    Numbers have labels too where they are an outcome's classes, or are put in `C()`. Elsewhere in a
    formula those still stand for their amounts, which a factor's labels do not.
    """

    name: str
    labels: Labels | None = None
    is_factor: bool = False
    is_grouping: bool = False


def defined(name: str) -> str:
    """The name of the cells that are 0 where a lag has no value, in a unit's first rows."""
    return f"{name} is defined"


@dataclass(frozen=True)
class ColumnValues:
    """The cells of some columns, by name. In a table, those that are empty are NaN.

    `first_levels` has the first code of any factor whose earlier levels are never modelled.
    """

    columns: Mapping[str, Column]
    cells: Mapping[str, Tensor]
    first_levels: Mapping[str, int] = field(default_factory=dict)

    def look_up(self, name: str, by_level: Tensor) -> Tensor:
        return by_level[self.cells[name].long()]

    def amounts(self, name: str) -> Tensor:
        labels = self.columns[name].labels
        if labels is None:
            return self.cells[name].double()
        if labels.numbers is None:
            raise ModelError(
                f"{name!r} holds the labels {listing(labels.levels)}, and a formula uses it as a "
                f"number. Use it as a term of its own, or compare it, as in "
                f"`I({name} == {labels.levels[0]!r})`."
            )
        return self.look_up(name, torch.tensor(labels.numbers, dtype=torch.float64))

    def are_defined(self, names: Iterable[str]) -> Tensor:
        """A mask of the rows in which each lag among these columns has a period to read."""
        masks = [self.cells[defined(name)] == 1 for name in names if defined(name) in self.cells]
        return torch.stack(masks).all(0) if masks else torch.tensor(True)

    def are_complete(self, names: Iterable[str]) -> Tensor:
        """A mask of the rows that have a value in each of these columns."""
        return torch.stack([self.cells[name].isfinite() for name in names]).all(0)

    def take(self, rows: Tensor | slice) -> "ColumnValues":
        return ColumnValues(self.columns, {name: cells[rows] for name, cells in self.cells.items()})

    def filled(self) -> "ColumnValues":
        """With another cell of its column in each empty one: for priors, knots and starts."""
        generator, cells = torch.Generator().manual_seed(0), dict(self.cells)
        for name, column in self.cells.items():
            if (is_empty := column.isnan()).any() and not is_empty.all():
                known = column[~is_empty]
                others = known[torch.randint(len(known), column.shape, generator=generator)]
                cells[name] = torch.where(is_empty, others, column)
        return ColumnValues(self.columns, cells)


def typical_cells(values: Tensor, bounds: Tensor | None) -> Tensor:
    """A column in which an interval is the mean of its finite ends, for setting up priors."""
    if bounds is None:
        return values
    ends = torch.where(bounds.isfinite(), bounds, torch.nan)
    return torch.where(values.isnan(), ends.nanmean(-1), values)
