"""What the user says about a model, and finding its columns in a table."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from inspect import Parameter
from typing import Any, NoReturn

import pandas as pd

from cfpp.data.cells import Numbers, to_numbers
from cfpp.data.labels import GroupLabels, Labels, find_labels
from cfpp.data.panel import Panel
from cfpp.data.table import Table, as_cells, readings
from cfpp.data.timing import Timing
from cfpp.errors import DataError, ModelError, listing, nearest
from cfpp.handlers import sites
from cfpp.handlers.declarations import Declarations
from cfpp.handlers.lags import Lag, arguments_for
from cfpp.handlers.sites import Model
from cfpp.noise import Noise

# One column, or several that make up a vector.
Columns = str | tuple[str, ...]


def each(columns: Columns) -> tuple[str, ...]:
    return columns if isinstance(columns, tuple) else (columns,)


def _has_array(entries: Mapping[str, Any]) -> bool:
    return any(as_cells(entry).ndim for entry in entries.values())


class FixesLabels(ABC):
    """A model that was built for certain labels, by which every table is then read."""

    @property
    @abstractmethod
    def labels(self) -> Mapping[str, Labels | None]:
        """By variable. None says that it holds numbers, whatever the dtype of its column."""


class KeyWanted(BaseException):
    """The model looks up a `key` in an `argument`, which is therefore a dict of columns.

    Not an `Exception`, so that a model's own `try` does not swallow it.
    """

    def __init__(self, argument: str, key: str | None, optional: bool = False) -> None:
        self.argument, self.key, self.optional = argument, key, optional


class GroupsWanted(BaseException):
    """The model has a plate over the groups of an `argument`, whose number is not yet known."""

    def __init__(self, argument: str) -> None:
        self.argument = argument


class _DictOfColumns(Mapping[str, Any]):
    """What the model gets for such an argument: the `keys` that it is known to look up."""

    def __init__(self, argument: str, keys: Collection[str], values: Mapping[str, Any]) -> None:
        self._argument, self._keys, self._values = argument, keys, values

    def get(self, key: str, default: Any = None, *, optional: bool = True) -> Any:
        if key not in self._keys:
            raise KeyWanted(self._argument, key, optional)
        return self._values.get(key, default)

    def __getitem__(self, key: str) -> Any:
        return self.get(key, optional=False)

    def __contains__(self, key: Any) -> bool:
        return self.get(key) is not None

    def _refuse(self) -> NoReturn:
        raise ModelError(
            f"The model goes through all of its argument {self._argument!r}, so its columns cannot "
            f'be told. Look each up by name, and count rows as in `len({self._argument}["age"])`.'
        )

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> NoReturn:
        self._refuse()

    def __len__(self) -> NoReturn:
        self._refuse()


@dataclass(frozen=True, eq=False)
class Spec:
    """A model, with the options that the user gave to `SCM`, and what calling it takes."""

    model: Model
    columns: Mapping[str, Columns]
    noise: Mapping[str, Noise]
    interference: bool
    timing: Timing | None = None
    # For a long table: the one that the model was read on, and the lags with the shape of each.
    panel: Panel | None = None
    lags: Mapping[Lag, tuple[int, ...]] = field(default_factory=dict)
    # For each argument that is a dict of columns, its keys, and whether each may be absent.
    dicts: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)
    groups: Mapping[str, GroupLabels] = field(default_factory=dict)  # by argument
    # The sites whose `poutine.scale` is each row's count, with the variables that it is made from.
    counted: Mapping[str, frozenset[str]] = field(default_factory=dict)
    # Pyro's own handlers run the model too, so a scale stays a weight, and a group is its code.
    as_in_pyro: bool = False
    identity: str = field(default_factory=lambda: uuid.uuid4().hex)  # which its copies keep

    @cached_property
    def _signature(self) -> dict[str, Parameter]:
        listed = sites.signature(self.model).parameters
        return {k: p for k, p in listed.items() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}

    @cached_property
    def parameters(self) -> dict[str, Parameter]:
        """The model's arguments, with the keys of a dict of columns in place of the dict.

        Those for its lags come last.
        """
        of_keys = {
            key: Parameter(
                "key", Parameter.KEYWORD_ONLY, default=None if optional else Parameter.empty
            )
            for keys in self.dicts.values()
            for key, optional in keys.items()
        }
        of_lags = dict.fromkeys(self.lag_arguments, Parameter("lag", Parameter.KEYWORD_ONLY))
        return of_keys | {k: p for k, p in self._signature.items() if k not in self.dicts} | of_lags

    @cached_property
    def lag_arguments(self) -> list[str]:
        """The arguments that cfpp supplies, from earlier periods."""
        return arguments_for(self.lags)

    def with_key(self, wanted: KeyWanted) -> "Spec":
        keys = dict(self.dicts.get(wanted.argument, {}))
        if wanted.key is not None:  # otherwise the next run tells which
            keys[wanted.key] = wanted.optional
        return replace(self, dicts={**self.dicts, wanted.argument: keys})

    def packed(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        """From values for the `parameters`, to the arguments that the model itself takes."""
        dicts = {name: _DictOfColumns(name, keys, arguments) for name, keys in self.dicts.items()}
        return {k: value for k, value in arguments.items() if k in self._signature} | dicts

    def call(self, /, **arguments: Any) -> Any:
        past = {name: arguments[name] for name in self.lag_arguments} if self.timing else None
        is_needed = self.groups or self.counted or self.timing
        with Declarations(self.groups, self.counted, past) if is_needed else nullcontext():
            return self.model(**self.packed(arguments))

    def readings(self, data: object) -> list[Table]:
        """The ways to read the data, given which of its entries are arguments."""
        names = self.parameters
        columns = {c for name in names for c in (name, *each(self.columns.get(name, name)))}
        return readings(self._unpacked(data), columns)

    def _unpacked(self, data: Any) -> Any:
        """The columns themselves, if the data is only one dict of them under an argument's name."""
        if not isinstance(data, Mapping) or not data.keys() <= self._signature.keys():
            return data
        dicts = [
            name for name, entry in data.items() if isinstance(entry, Mapping) and _has_array(entry)
        ]
        others = {name: entry for name, entry in data.items() if name not in dicts}
        return {**others, **data[dicts[0]]} if len(dicts) == 1 and not _has_array(others) else data

    def labels_of(self, name: str, table: Table, columns: Columns) -> dict[int | None, Labels]:
        """A variable's labels: its groups, those that the model has fixed, or else the table's."""
        fixed: Mapping[str, Labels | None] = self.groups
        if isinstance(self.model, FixesLabels):
            fixed = {**self.model.labels, **self.groups}
        if name not in fixed:
            return labels_in(table, columns)
        return {None: labels} if (labels := fixed[name]) else {}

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


def has_rows(table: Table, columns: Columns) -> bool:
    """Whether an entry has a value for each unit, which one in a mapping need not."""
    if not table.is_mapping or table.units.single:
        return True
    return table.shape(each(columns)[0])[:1] == (len(table.units),)


def labels_in(table: Table, columns: Columns) -> dict[int | None, Labels]:
    """The categories of each column that has any."""
    by_column = {}
    for i, column in enumerate(each(columns)):
        cells = table.column(column)
        if not isinstance(cells, pd.Series):
            index = table.units.index.repeat(cells.size // len(cells))
            cells = pd.Series(cells.ravel(), index=index)
        if labels := find_labels(cells, column):
            by_column[i if isinstance(columns, tuple) else None] = labels
    return by_column


def numbers_in(table: Table, columns: Columns, labels: Mapping[int | None, Labels]) -> Numbers:
    def read(column: str, key: int | None) -> Numbers:
        of_column = labels.get(key, labels.get(None))
        return to_numbers(table.column(column), of_column, f"Column {column!r}", table.units)

    if isinstance(columns, tuple):
        return Numbers.stack([read(column, i) for i, column in enumerate(columns)])
    return read(columns, None)
