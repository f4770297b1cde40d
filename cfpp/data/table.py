"""Whatever the user passed as data, seen as named entries with one value for each unit."""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
import torch

from cfpp.data.derived.unread import UnreadColumns
from cfpp.data.labels import Labels, is_blank, tidy, with_tidy_categories
from cfpp.data.units import Units
from cfpp.errors import DataError, counted, loosely

Cells: TypeAlias = "pd.Series | np.ndarray"
_MAX_KEYS = 10
_MAX_GROUPINGS = 100
_MIN_GROUPS = 5  # with fewer levels, a column is more like a covariate, such as sex
_MAX_UNREAD, _UNREAD_ROWS = 500, 5000  # the columns and the rows that `Table.unread` copies
_UNIT_OF_MEASURE = re.compile(r"\s+(\(.*\)|\[.*\])$")  # as in "weight (kg)"


def _to_pandas(data: Any) -> Any:
    """A polars or Arrow table or column in pandas' form.

    Their unordered categories stand in the order in which the rows met them, which says nothing,
    so they are sorted as plain values are. Those that came from pandas keep their declared order.
    """
    converted = data.to_pandas()
    if getattr(getattr(data, "schema", None), "pandas_metadata", None):
        return converted

    def plain(column: pd.Series) -> pd.Series:
        if not isinstance(column.dtype, pd.CategoricalDtype) or column.dtype.ordered:
            return column
        present = Labels(tuple(column.cat.remove_unused_categories().cat.categories))
        if present.numbers:  # as plain values they would be amounts, and no longer classes
            return column.cat.set_categories(sorted(present.levels, key=float))
        return column.astype(object)

    if isinstance(converted, pd.DataFrame):
        return pd.concat([plain(column) for _, column in converted.items()] or [converted], axis=1)
    return plain(converted) if isinstance(converted, pd.Series) else converted


def as_cells(value: Any) -> Cells:
    """A value as an array. Pandas and polars columns stay columns, to keep their categories."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().numpy()
    if hasattr(value, "to_pandas") and not hasattr(value, "dims"):
        value = _to_pandas(value)
    if isinstance(value, pd.Series | pd.Index | pd.api.extensions.ExtensionArray):
        return pd.Series(value)
    if isinstance(value, np.ma.MaskedArray):
        return np.ma.filled(value.astype(object), np.nan)
    if isinstance(value, list | tuple):
        value = [cell.tolist() if isinstance(cell, torch.Tensor) else cell for cell in value]
    return np.asarray(value, dtype=object if isinstance(value, list | tuple) else None)


@dataclass(frozen=True, eq=False)
class Table:
    """The user's data as named entries, with the units that they are about."""

    entries: Mapping[Any, Any]
    units: Units
    is_mapping: bool  # then every entry must have a use, and may be about a shared variable

    def __contains__(self, name: object) -> bool:
        return name in self.entries

    def lookalike(self, name: str, taken: Collection[str] = ()) -> str | None:
        """A column that differs from `name` only by letter case, spaces, or units in brackets."""
        free = (c for c in self.entries if c not in taken and c != name)
        for column in free:
            if loosely(name) in (loosely(column), _UNIT_OF_MEASURE.sub("", loosely(column))):
                return column
        return None

    def respelled(self, sought: Sequence[Sequence[str]], taken: Collection[str] = ()) -> "Table":
        """With headers renamed that differ from a name only by letter case or outer spaces.

        Each item of `sought` holds the names that would do for one column. A header is renamed
        only if it is not `taken`, and the match is the only one on either side.
        """
        wanted = {tuple(names) for names in sought if not any(name in self for name in names)}
        free = defaultdict(list)
        for header in self.entries:
            if isinstance(header, str) and header not in taken:
                free[tidy(header).casefold()].append(header)
        matches = [
            (header, names[0])
            for names in wanted
            for spelling in {tidy(str(name)).casefold() for name in names}
            for header in free[spelling]
        ]
        header_uses, name_uses = (Counter(match[side] for match in matches) for side in (0, 1))
        renamed = {old: new for old, new in matches if header_uses[old] == name_uses[new] == 1}
        if not renamed:
            return self
        return replace(self, entries={renamed.get(k, k): v for k, v in self.entries.items()})

    def without_blank_rows(self) -> "Table":
        """Without the rows of a DataFrame in which every cell is empty."""
        if self.is_mapping or self.units.single:
            return self
        blank = np.arange(len(self.units))
        # Numbers go first, as they rule out most rows at once and text takes a call for each cell.
        for column in sorted(map(pd.DataFrame, self.entries.values()), key=_may_hold_text):
            cells = column.iloc[blank]
            empty = cells.map(is_blank) if _may_hold_text(cells) else cells.isna()
            blank = blank[empty.to_numpy(bool).all(axis=1)]
            if not len(blank):
                return self
        return self.take(np.delete(np.arange(len(self.units)), blank))

    def take(self, rows: np.ndarray) -> "Table":
        """Some of the rows, by position. An entry that is not about the rows stays as it is."""

        def taken(name: str, entry: Any) -> Any:
            if not self.is_mapping:
                return entry.iloc[rows]
            has_rows = self.shape(name)[:1] == (len(self.units),)
            cells = self.column(name).take(rows, axis=0) if has_rows else entry
            return cells.set_axis(index) if has_rows and isinstance(cells, pd.Series) else cells

        index = self.units.index[rows]
        entries = {name: taken(name, entry) for name, entry in self.entries.items()}
        return _rows(entries, index, self.is_mapping)

    @property
    def misread(self) -> str:
        """Advice, if the names show that a file was read with the wrong options."""
        names = list(map(str, self.entries))
        if names and any(mark in names[0] for mark in ";\t|"):
            return " The columns were not split: pass `sep=` to `pandas.read_csv`."
        if len(names) == 1 or any(name.startswith("Unnamed: ") for name in names[1:]):
            return " If the file has title rows, pass `skiprows=` to `pandas.read_csv`."
        return ""

    def keys(self) -> list[np.ndarray]:
        """The codes of the columns that may group the rows or date them, for finding lags.

        They are the index, then labels and dates, then whole numbers: first those whose levels are
        about equally common, as a panel's are, and among those the ones with the most levels.
        """
        index = self.units.index
        levels = [index.get_level_values(i) for i in range(index.nlevels)]
        columns = (entry for entry in self.entries.values() if isinstance(entry, pd.Series))
        columns = (column for column in columns if column.index.equals(index))
        candidates = [(_rank_as_key(cells), i, cells) for i, cells in enumerate(columns)]
        chosen = sorted(candidate for candidate in candidates if candidate[0] < 0)[:_MAX_KEYS]
        keys = []
        for cells in (*levels, *(cells for _, _, cells in chosen)):
            with suppress(TypeError):  # its cells are lists, or cannot be put in order
                codes = pd.factorize(cells, sort=True, use_na_sentinel=False)[0].astype(np.int32)
                if codes.any() and not np.array_equal(codes, np.arange(len(codes))):
                    keys.append(codes)
        return keys

    def unused_labels(self, used: Collection[str]) -> dict[str, pd.Categorical]:
        """The levels of the index, and the columns not `used`, that could put rows into groups."""
        index = self.units.index
        candidates: dict[str, Any] = {}
        for i, name in enumerate(index.names):
            label = "the index" if index.nlevels == 1 else f"level {i} of the index"
            candidates[label if name is None else repr(name)] = index.get_level_values(i)
        for name, entry in self.entries.items():
            if name not in used and isinstance(entry, pd.Series) and _rank_as_key(entry) < 0:
                candidates[repr(name)] = self.column(name)
        groupings = {}
        for name, cells in itertools.islice(candidates.items(), _MAX_GROUPINGS):
            with suppress(TypeError):  # its cells are lists
                if _MIN_GROUPS <= cells.nunique() < len(cells):
                    groupings[name] = pd.Categorical(cells).remove_unused_categories()
        return groupings

    def unread(self, used: Collection[str]) -> UnreadColumns:
        """A copy of some rows of the numeric columns that are not `used`."""
        rows = np.arange(0, len(self.units), -(-len(self.units) // _UNREAD_ROWS))
        cells = {
            str(name): entry.iloc[rows].to_numpy(dtype=float, na_value=np.nan, copy=True)
            for name, entry in self.entries.items()
            if not (self.is_mapping or name in used)
            and isinstance(entry, pd.Series)
            and entry.dtype.kind in "biuf"
        }
        # A column with many gaps would show a pattern in its few rows by chance.
        full = (name for name, column in cells.items() if np.isfinite(column).mean() > 0.5)
        finite = {name: np.where(np.isinf(cells[name]), np.nan, cells[name]) for name in full}
        return UnreadColumns(rows, dict(itertools.islice(finite.items(), _MAX_UNREAD)))

    def as_one_unit(self, columns: Iterable[str]) -> "Table":
        """Some columns, each as one vector of a single unit."""
        return _one(
            {name: np.asarray(as_cells(self.entries[name])) for name in columns}, None, True
        )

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
                f"{name!r} has {counted(len(cells), 'value')}, but the data has "
                f"{counted(n, 'unit')}. Give one value for each unit."
            )
        if isinstance(entry, pd.Series | pd.DataFrame):
            return cells.take(self.units.positions(entry.index, repr(name)), axis=0)
        return cells


def _may_hold_text(column: pd.DataFrame) -> bool:
    return column.dtypes.iloc[0].kind not in "biufMm"


def _rank_as_key(cells: pd.Series) -> float:
    """Lower for a likelier key, judging by some of its cells, and 0 if it cannot be one."""
    if cells.dtype.kind not in "biuf":
        return -np.inf
    some = cells.iloc[:: max(len(cells) // 1000, 1)].to_numpy(dtype=float, na_value=np.nan)
    if (some != some.round()).any():
        return 0
    counts = np.unique(some, return_counts=True)[1]
    is_balanced = len(counts) > 2 and 2 <= counts.max() <= 1.5 * counts.mean()
    bonus = len(some) if is_balanced else 0  # which outweighs any number of levels
    return -len(counts) - bonus


def _one(entries: Mapping[Any, Any], label: object, is_mapping: bool) -> Table:
    return Table(entries, Units(pd.Index([0 if label is None else label]), True), is_mapping)


def _rows(entries: Mapping[Any, Any], index: pd.Index, is_mapping: bool) -> Table:
    if len(index) == 0:
        raise DataError("The table has no rows. Check the filter or the file that it came from.")
    entries = {name: with_tidy_categories(entry) for name, entry in entries.items()}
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
        data = _to_pandas(data)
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
