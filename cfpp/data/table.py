"""Whatever the user passed as data, seen as named entries with one value for each unit."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from cfpp.data.units import Units
from cfpp.errors import DataError, loosely

Cells: TypeAlias = "pd.Series | np.ndarray"
_UNITS = re.compile(r"\s+(\(.*\)|\[.*\])$")


def as_cells(value: Any) -> Cells:
    """A value as an array. Pandas and polars columns stay columns, to keep their categories."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy()
    if hasattr(value, "to_pandas") and not hasattr(value, "dims"):
        value = value.to_pandas()
    if isinstance(value, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(object), np.nan)
    return np.asarray(value, dtype=object if isinstance(value, list | tuple) else None)


@dataclass(frozen=True, eq=False)
class Table:
    entries: Mapping[Any, Any]
    units: Units
    is_mapping: bool  # then every entry must have a use, and may be about a shared variable

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def lookalike(self, name: str, taken: Collection[str] = ()) -> str | None:
        """A column that differs from `name` only by letter case, spaces, or units in brackets."""
        free = (c for c in self.entries if c not in taken and c != name)
        return next(
            (c for c in free if loosely(name) in (loosely(c), _UNITS.sub("", loosely(c)))), None
        )

    @property
    def misread(self) -> str:
        """Advice, if the names show that a file was read with the wrong options."""
        names = list(map(str, self.entries))
        if names and any(mark in names[0] for mark in ";\t|"):
            return " The columns were not split: pass `sep=` to `pandas.read_csv`."
        if len(names) == 1 or any(name.startswith("Unnamed: ") for name in names[1:]):
            return " If the file has title rows, pass `skiprows=` to `pandas.read_csv`."
        return ""

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(as_cells(self.entries[name]).shape)

    def column(self, name: str) -> Cells:
        """An entry with the units on its first axis. A scalar stands for every unit."""
        entry, n = self.entries[name], len(self.units)
        if isinstance(entry, pd.DataFrame) and not self.is_mapping:
            raise DataError(f"The table has several columns named {name!r}. Keep one.")
        cells = as_cells(entry)
        if self.units.single or cells.ndim == 0:
            return np.repeat(np.asarray(cells)[None], n, axis=0)
        if len(cells) != n:
            raise DataError(
                f"{name!r} has {len(cells)} values, but there are {n} units. "
                "Give one value for each unit."
            )
        if isinstance(entry, pd.Series | pd.DataFrame):
            return cells.take(self.units.positions(entry.index, repr(name)), axis=0)
        return cells


def _one(entries: Mapping[Any, Any], label: object, is_mapping: bool) -> Table:
    return Table(entries, Units(pd.Index([0 if label is None else label]), True), is_mapping)


def _rows(entries: Mapping[Any, Any], index: pd.Index, is_mapping: bool) -> Table:
    if len(index) == 0:
        raise DataError("The table has no rows. Check the filter or the file that it came from.")
    return Table(entries, Units(index.copy()), is_mapping)


def blank(n: int) -> Table:
    """Units about which nothing is given."""
    return _rows({}, pd.RangeIndex(n), False)


def readings(data: Any, arguments: Collection[str] = ()) -> list[Table]:
    """The ways to read `data`, likeliest first.

    Only a mapping has two: an array in it may hold one value for each unit, or one unit's vector.
    `arguments` names the entries that are surely about units.
    """
    if not isinstance(data, pd.DataFrame | pd.Series) and hasattr(data, "to_pandas"):
        data = data.to_pandas()
    if isinstance(data, pd.DataFrame):
        return [_rows({c: data[c] for c in data.columns}, data.index, False)]
    if isinstance(data, pd.Series):
        return [_one(data.to_dict(), data.name, False)]
    if not isinstance(data, Mapping):
        raise DataError(
            f"Cannot read data of type {type(data).__name__}. Pass a DataFrame, a mapping from "
            "names to arrays, or for one unit a Series or a dict of scalars."
        )
    one = _one(data, None, True)
    lengths = {name: one.shape(name)[0] for name in data if one.shape(name)}
    if not lengths:
        return [one]
    sure = [n for name, n in lengths.items() if name in arguments]
    n = Counter(sure or list(lengths.values())[::-1]).most_common(1)[0][0]
    indexed = (v for v in data.values() if isinstance(v, pd.Series | pd.DataFrame) and len(v) == n)
    index = next((v.index for v in indexed), None)
    if index is not None:
        return [_rows(data, index, True)]
    return [_rows(data, pd.RangeIndex(n), True), one]
