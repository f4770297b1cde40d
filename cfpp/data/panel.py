"""Which unit and period each row of a long table is."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch

from cfpp.data.cells import to_numbers
from cfpp.data.labels import find_groups
from cfpp.data.table import Table, readings
from cfpp.data.time_grid import TimeGrid, read_times
from cfpp.data.timing import Timing
from cfpp.data.units import Units
from cfpp.errors import DataError, QueryError, counted, listing, nearest

MAX_CELLS = 50_000_000  # units times periods


def with_unit_and_time(table: Table, timing: Timing) -> Table:
    """The table with those two as columns, even if they were in its index, and no blank row."""
    if table.units.single or (not table.entries and not any(table.units.index.names)):
        raise DataError(
            "The model is for a long table, which needs a row for each period, identified by "
            f"{listing(timing.columns)}. To make one for new units, use "
            "`pd.MultiIndex.from_product`."
        )
    table, index = table.respelled([[name] for name in timing.columns]), table.units.index
    for name in (name for name in timing.columns if name not in table):
        if name not in index.names:
            known = [*table.entries, *filter(None, index.names)]
            raise DataError(
                f"The table has no column {name!r}, which `unit` or `time` names. "
                f"{nearest(name, known)}{table.misread}"
            )
        level = pd.Series(index.get_level_values(name), index)
        table = replace(table, entries={**table.entries, name: level})
    return table.without_blank_rows()


@dataclass(frozen=True, eq=False)
class Panel:
    """The units of a long table and the periods that it spans, with the place of each row.

    Arrays over (units, periods) are laid out by it.
    """

    timing: Timing
    units: Units
    grid: TimeGrid
    periods: range  # their numbers on the grid
    row_units: np.ndarray  # positions among the `units`
    row_periods: np.ndarray  # positions among the `periods`
    spans: tuple[np.ndarray, np.ndarray]  # those of each unit's first row, and of its last

    @staticmethod
    def of(table: Table, timing: Timing, fitted: "Panel | None" = None) -> "Panel":
        """Other units than those `fitted` are put on the same grid, and followed for as long."""
        units, row_units = _units(table, timing.unit)
        what = f"The time {timing.time!r}"
        times = read_times(table.column(timing.time), what)
        if (is_empty := np.asarray(times.isna())).any():
            raise DataError(
                f"{what} is empty {table.units.where(is_empty)}. Fill in or drop those rows."
            )
        grid = fitted.grid if fitted else TimeGrid.of(times, row_units, timing.step)
        numbers = grid.periods_of(times)
        if (is_off := np.isnan(numbers)).any():
            raise DataError(
                f"{what} is {times[is_off][0]} {table.units.where(is_off)}, which is off the grid "
                f"that runs from {grid.origin} in steps of {grid.step_in_words}. If a period is "
                "shorter than that, pass `step=` beside `time=`. Otherwise round the times to the "
                "grid, or number each unit's visits."
            )
        first, stop = int(numbers.min()), int(numbers.max()) + 1
        periods = range(first, max(stop, fitted.periods.stop) if fitted and timing.unit else stop)
        if len(units) * len(periods) > MAX_CELLS:
            raise DataError(
                f"The table spans {len(periods):,} periods for {len(units):,} units, and the limit "
                f"on their product is {MAX_CELLS:,}. Count each unit's time from its own start, or "
                "use longer periods."
            )
        row_periods = numbers.astype(int) - first
        by_unit = pd.Series(row_periods).groupby(row_units)
        spans = by_unit.min().to_numpy(copy=True), by_unit.max().to_numpy(copy=True)
        panel = Panel(timing, units, grid, periods, row_units, row_periods, spans)
        panel._refuse_duplicates(table)
        return panel

    def _refuse_duplicates(self, table: Table) -> None:
        cells = self.row_units * len(self.periods) + self.row_periods
        if (is_repeated := np.bincount(cells)[cells] > 1).any():
            pair = " and ".join(map(repr, self.timing.columns))
            several = "" if self.timing.unit else " If these are several series, pass `unit=` too."
            raise DataError(
                f"The same {pair} occurs more than once, {table.units.where(is_repeated)}. Keep "
                f"one row for each, or combine them with `groupby`.{several}"
            )

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.units), len(self.periods)

    @cached_property
    def times(self) -> pd.Index:
        return self.grid.times_of(self.periods)

    def since_start(self, units: slice = slice(None)) -> torch.Tensor:
        """Over (units, periods): the periods since the unit's first row, negative before it."""
        return torch.arange(len(self.periods)) - torch.from_numpy(self.spans[0][units])[:, None]

    def is_after_last_row(self, units: slice = slice(None)) -> torch.Tensor:
        """A mask over (units, periods)."""
        return torch.arange(len(self.periods)) > torch.from_numpy(self.spans[1][units])[:, None]

    def repeated(self, order: np.ndarray, units: Units) -> "Panel":
        """For `units` that repeat these, in this `order`."""
        return replace(self, units=units, spans=(self.spans[0][order], self.spans[1][order]))

    def table_for(self, count: int) -> Table:
        """A row for each period of this many new units, with nothing else."""
        if self.timing.unit is None and count > 1:
            raise DataError(
                "The model is of one series, and each draw is a new series. Ask for 1 unit."
            )
        levels = [self.times] if self.timing.unit is None else [range(count), self.times]
        index = pd.MultiIndex.from_product(levels, names=self.timing.columns)
        return readings(index.to_frame(index=False))[0]

    def where(self, cells: Any) -> str:
        """Name the first cells at which a mask over (units, periods, ...) holds."""
        units, periods = np.nonzero(np.asarray(cells).reshape(*self.shape, -1).any(2))
        places = [f"{self.times[period]}" for period in periods[:3]]
        if not self.units.single:
            labels = self.units.index[units[:3]].tolist()
            places = [f"{time} for unit {k!r}" for time, k in zip(places, labels, strict=True)]
        more = f" and {len(units) - 3:,} more" if len(units) > 3 else ""
        return f"at time {', '.join(places)}{more}"

    def periods_within(self, time: Any, what: str) -> range:
        """The numbers of the periods at a date. As in pandas, "2020-03" is all of that month."""
        is_year = isinstance(time, str) and len(time) == 4
        given = read_times([f"{time}-01" if is_year else time], what)
        self.grid.periods_of(given)  # which refuses another kind of time
        label = time if isinstance(time, str) else self.grid.as_its_own(given)[0]
        start, stop = self.times.slice_locs(label, label)
        return range(self.periods.start + start, self.periods.start + stop)

    def _as_one_time(self, time: Any, what: str) -> Any:
        """Text such as "2020-03" as the one period that lies within it."""
        if self.grid.is_numeric or not isinstance(time, str):
            return time
        if len(periods := self.periods_within(time, what)) > 1:
            raise QueryError(
                f"{what} has the time {time!r}, which spans {len(periods)} periods. Give the date "
                f"of each, or in `do` use a rule that tests `v.time == {time!r}`."
            )
        if not periods:
            raise QueryError(
                f"{what} has the time {time!r}, but the table has {self}. To reach further, add "
                "empty rows for those times to the table."
            )
        return self.times[periods.start - self.periods.start]

    def positions(self, times: Any, what: str) -> np.ndarray:
        """Where some times that a user gives stand among the periods."""
        try:
            given = read_times([self._as_one_time(time, what) for time in times], what)
            places = self.grid.periods_of(given) - self.periods.start
        except DataError as error:
            raise QueryError(str(error)) from None
        if (is_unknown := ~((places >= 0) & (places < len(self.periods)))).any():
            raise QueryError(
                f"{what} has the time {given[is_unknown][0]}, but the periods run from "
                f"{self.times[0]} to {self.times[-1]} in steps of {self.grid.step_in_words}. To "
                "reach further, add empty rows for those times to the table."
            )
        return places.astype(int)

    def __str__(self) -> str:
        return (
            f"{counted(len(self.periods), 'period')}, from {self.times[0]} to {self.times[-1]} in "
            f"steps of {self.grid.step_in_words}"
        )


def _units(table: Table, name: str | None) -> tuple[Units, np.ndarray]:
    """The units, and each row's place among them.

    They are in the order of their labels, so that the order of the rows does not matter.
    """
    if name is None:
        return Units(pd.Index([0]), single=True), np.zeros(len(table.units), int)
    cells = pd.Series(table.column(name))
    labels = find_groups(cells, name)
    codes = to_numbers(cells, labels, f"Column {name!r}", table.units).values
    if (is_empty := np.isnan(codes)).any():
        raise DataError(f"The unit {name!r} is empty {table.units.where(is_empty)}. Fill it in.")
    used, row_units = np.unique(codes.astype(int), return_inverse=True)
    index = pd.Index(labels.levels, name=name, tupleize_cols=False)[used]
    return Units(index, noun="unit"), row_units
