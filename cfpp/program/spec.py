"""What the user says about a model, and finding its columns in a table."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from cfpp.data.cells import Numbers, to_numbers
from cfpp.data.labels import Labels, find_labels
from cfpp.data.table import Table, readings
from cfpp.errors import DataError, listing, nearest
from cfpp.handlers import sites
from cfpp.handlers.sites import Model
from cfpp.noise import Noise

# One column, or several that make up a vector.
Columns = str | tuple[str, ...]


def each(columns: Columns) -> tuple[str, ...]:
    return columns if isinstance(columns, tuple) else (columns,)


@dataclass(frozen=True, eq=False)
class Spec:
    model: Model
    columns: Mapping[str, Columns]
    noise: Mapping[str, Noise]
    interference: bool

    @cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        listed = sites.signature(self.model).parameters
        return {k: p for k, p in listed.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    def readings(self, data: object) -> list[Table]:
        """The ways to read the data, given which of its entries are arguments."""
        names = self.parameters
        return readings(
            data, {c for name in names for c in (name, *each(self.columns.get(name, name)))}
        )

    def locate(self, table: Table, *names: str | None) -> Columns | None:
        """The columns of the variable that goes by these names, if the table has them."""
        known: Sequence[str] = [name for name in names if name]
        for columns in (self.columns[name] for name in known if name in self.columns):
            absent = [column for column in each(columns) if column not in table]
            if not absent:
                return columns
            if len(absent) < len(each(columns)):
                raise DataError(
                    f"{known[0]!r} is made of the columns {listing(each(columns))}, but the data "
                    f"has no {absent[0]!r}. {nearest(absent[0], list(table.entries))}"
                )
        claimed = {column for columns in self.columns.values() for column in each(columns)}
        for name in known:
            mapped = self.columns.get(name)
            vector = isinstance(mapped, tuple) and not table.is_mapping
            if name in table and not (vector or (mapped and name in claimed)):
                return name
        return None


def labels_in(table: Table, columns: Columns) -> dict[int | None, Labels]:
    """The categories of each column that has any."""
    found = {}
    for i, column in enumerate(each(columns)):
        cells = table.column(column)
        if not isinstance(cells, pd.Series):
            index = table.units.index.repeat(cells.size // len(cells))
            cells = pd.Series(cells.ravel(), index=index)
        if labels := find_labels(cells, column):
            found[i if isinstance(columns, tuple) else None] = labels
    return found


def numbers_in(table: Table, columns: Columns, labels: Mapping[int | None, Labels]) -> Numbers:
    def read(column: str, key: int | None) -> Numbers:
        own = labels.get(key, labels.get(None))
        return to_numbers(table.column(column), own, f"Column {column!r}", table.units)

    if isinstance(columns, tuple):
        return Numbers.stack([read(column, i) for i, column in enumerate(columns)])
    return read(columns, None)
