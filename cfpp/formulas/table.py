"""Reading the table that a model is built on: what each column holds, and each outcome's family."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.data.cells import to_numbers
from cfpp.data.labels import Labels, find_groups, find_labels
from cfpp.data.panel import Panel, with_unit_and_time
from cfpp.data.table import Table, readings
from cfpp.data.timing import Timing
from cfpp.data.units import Units
from cfpp.errors import DataError, ModelError, listing, nearest
from cfpp.formulas.columns import Column, ColumnValues, typical_cells
from cfpp.formulas.past import PastTerm, in_table
from cfpp.reading.long_models import with_time_as_number
from cfpp.structure.evidence import constant_within
from cfpp.terms.families import OF_CLASSES, Family

_MAX_CLASSES = 20
_HEAP_SHARE, _HEAP_ROWS = 0.05, 5


@dataclass(frozen=True)
class BuildTable:
    """The columns that the formulas name, with a `typical_cells` value for each interval."""

    rows: ColumnValues
    units: Units
    inexact: Mapping[str, Tensor]  # for each column, a mask of its empty cells and its intervals
    time: str = ""  # in a long table, the name of that column


def table_with(data: Any, names: Sequence[str], timing: Timing | None, advice: str = "") -> Table:
    """The data as a table that has these columns, give or take the case of their headers."""
    table = with_unit_and_time(readings(data)[0], timing) if timing else readings(data)[0]
    table = table.respelled([[name] for name in names], taken=names)
    for name in (name for name in names if name not in table):
        if name in table.units.index.names:
            advice = " It is in the index: call `.reset_index()`."
        raise DataError(
            f"The table has no column {name!r}. {nearest(name, list(table.entries))}"
            f"{table.misread}{advice}"
        )
    return table.without_blank_rows()


def cells_of(table: Table, name: str) -> pd.Series:
    cells = table.column(name)
    if cells.ndim != 1:
        raise DataError(f"{name!r} must have one value in each row, but has shape {cells.shape}.")
    return cells if isinstance(cells, pd.Series) else pd.Series(cells, table.units.index)


def factor_labels(cells: pd.Series, name: str) -> Labels | None:
    """The levels that occur, or None for numbers. 0 and 1 are numbers, however they are kept."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        cells = cells.cat.remove_unused_categories()
    labels = find_labels(cells, name)
    if labels is None or (labels.numbers and set(labels.numbers) <= {0, 1}):
        return None
    return replace(labels, declared=True)


def _labels_of_numbers(values: Tensor) -> Labels:
    distinct = values[values.isfinite()].unique().tolist()
    return Labels(tuple(int(x) if x.is_integer() else x for x in distinct), declared=True)


@dataclass(frozen=True)
class Uses:
    """What the formulas do with their columns, and the families that the user has named."""

    outcomes: Collection[str]
    families: Mapping[str, str]
    groupings: Collection[str] = ()
    called_factors: Collection[str] = ()  # taken as factors by `C()`
    compared: Collection[str] = ()  # tested for equality


def _column(table: Table, name: str, uses: Uses) -> Column:
    family, is_called_factor = uses.families.get(name), name in uses.called_factors
    cells = cells_of(table, name)
    labels = factor_labels(cells, name)
    if family and family not in OF_CLASSES:
        if is_called_factor or (labels and not labels.numbers):
            how = "a formula puts it in `C()`"
            if labels and not is_called_factor:
                how = f"it holds {listing(labels.levels)}"
            raise DataError(
                f"The family {family!r} does not fit {name!r}, as it gives amounts and {how}. Use "
                f"one of {listing(OF_CLASSES)}, or make it a column of numbers."
            )
        return Column(name)
    if labels:
        return Column(name, labels, is_factor=True)
    numbers = to_numbers(cells, None, f"Column {name!r}", table.units)
    if numbers.bounds is not None and not (family or is_called_factor):
        return Column(name)
    values = torch.tensor(numbers.values)
    labels = _labels_of_numbers(values)
    # A site with normal noise would leave its two values, and would never pass a test of equality.
    is_site = name in uses.outcomes or bool(values.isnan().any())
    has_classes = family or (is_site and (len(labels.levels) == 2 or name in uses.compared))
    if is_called_factor or (has_classes and labels.levels != (0, 1)):
        return Column(name, labels, is_factor=family == "categorical")
    return Column(name)


def read_columns(table: Table, names: Sequence[str], uses: Uses) -> BuildTable:
    columns, cells, inexact = {}, {}, {}
    for name in names:
        labels: Labels | None
        if name in uses.groupings:
            labels = find_groups(cells_of(table, name), name)
            columns[name] = Column(name, is_grouping=True)
        else:
            columns[name] = _column(table, name, uses)
            labels = columns[name].labels
        numbers = to_numbers(cells_of(table, name), labels, f"Column {name!r}", table.units)
        values = torch.tensor(numbers.values)
        bounds = None if numbers.bounds is None else torch.tensor(numbers.bounds)
        cells[name], inexact[name] = typical_cells(values, bounds), values.isnan()
        if values.isinf().any():
            raise DataError(
                f"Column {name!r} is infinite {table.units.where(values.isinf())}. Correct it, or "
                "leave the cell empty."
            )
        if name in uses.groupings and inexact[name].any():
            raise DataError(
                f"Column {name!r} names groups, and is empty {table.units.where(inexact[name])}. "
                "Give every row a group, or drop those rows."
            )
        if len(cells[name][cells[name].isfinite()].unique()) < 2:
            raise DataError(
                f"Column {name!r} has fewer than two different values, so the data cannot "
                "determine anything about it. Leave it out."
            )
    return BuildTable(ColumnValues(columns, cells), table.units, inexact)


def read_long_columns(
    table: Table, names: Sequence[str], uses: Uses, past: Sequence[PastTerm], timing: Timing
) -> BuildTable:
    """With the terms that read the past, and without the rows that only stand for a period."""
    panel = Panel.of(table, timing)
    is_empty = {name: np.asarray(cells_of(table, name).isna()) for name in names}
    has_no_outcome = np.all([is_empty[name] for name in uses.outcomes], axis=0)
    lacks_covariate = np.any([is_empty[k] for k in names if k not in uses.outcomes], axis=0)
    rows = np.flatnonzero(~(has_no_outcome & lacks_covariate))
    columns = read_columns(with_time_as_number(table, panel).take(rows), names, uses)
    places = torch.from_numpy(panel.row_units[rows]), torch.from_numpy(panel.row_periods[rows])
    for name in (
        name for name in names if name not in uses.outcomes and columns.inexact[name].any()
    ):
        cells = torch.full(panel.shape, torch.nan).index_put_(places, columns.rows.cells[name])
        if constant_within(cells) is not None:
            raise DataError(
                f"{name!r} never changes within a unit, and is empty "
                f"{columns.units.where(columns.inexact[name])}. Imputing it anew in each period "
                "would be wrong. Fill it in from the unit's other rows, as with `groupby(...)"
                ".transform('first')`, and drop or impute the units that have none."
            )
    with_past = in_table(columns.rows, past, panel, places, list(uses.called_factors))
    return replace(columns, rows=with_past, time=timing.time)


def heaped_value(table: BuildTable, name: str) -> float | None:
    """A value that so many rows share that a flexible spread could shrink to 0 around them."""
    values, counts = table.rows.cells[name][~table.inexact[name]].unique(return_counts=True)
    is_heaped = len(counts) and counts.max() >= max(_HEAP_SHARE * counts.sum(), _HEAP_ROWS)
    return float(values[counts.argmax()]) if is_heaped else None


def default_family(table: BuildTable, name: str) -> str:
    labels, cells = table.rows.columns[name].labels, table.rows.cells[name]
    if len(cells[cells.isfinite()].unique()) == 2 and (
        labels or _labels_of_numbers(cells).are_codes
    ):
        return "bernoulli"
    if not table.rows.columns[name].is_factor:
        return "categorical" if labels else "normal"
    return "ordered" if labels and labels.ordered else "categorical"


def checked_family(table: BuildTable, name: str, family_name: str) -> Family:
    """The family, with the column's classes if it takes any. It must fit the column."""
    labels, cells = table.rows.columns[name].labels, table.rows.cells[name]
    misfit = f"The family {family_name!r} does not fit {name!r}"
    if family_name not in OF_CLASSES:
        family = Family(family_name)
        if (impossible := ~(family.gives(cells) | table.inexact[name])).any():
            first = float(cells[impossible][0])
            with_zeros = f", such as 'hurdle_{family_name}'" if first == 0 else ""
            raise DataError(
                f"{misfit}: it gives {family.values}, and the column is {first:g} "
                f"{table.units.where(impossible)}. Choose another family{with_zeros}."
            )
        if family.has_zeros and not ((cells == 0).any() and len(cells[cells > 0].unique()) > 1):
            raise DataError(
                f"{misfit}, which needs both zeros and two or more other values for it."
            )
        return family
    levels = labels.levels if labels else (0, 1)
    if len(levels) > (2 if family_name == "bernoulli" else _MAX_CLASSES):
        limit = "two" if family_name == "bernoulli" else f"at most {_MAX_CLASSES}"
        raise DataError(
            f"{misfit}, which has {len(levels):,} different values, as it takes {limit}. Merge "
            "some of them, or name another family in `families=`."
        )
    is_rising = labels and labels.numbers and list(labels.numbers) == sorted(labels.numbers)
    if family_name == "ordered" and labels and not (labels.ordered or is_rising):
        raise ModelError(
            f"{misfit}, whose labels {listing(levels)} have no order. Give them one with "
            "`pd.Categorical(column, categories=[...], ordered=True)`."
        )
    return Family(family_name, tuple(map(str, levels)))
