"""The regular grid of times on which the periods of a long table lie."""

import datetime
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pandas.tseries.frequencies import to_offset

from cfpp.data.labels import is_blank, tidy
from cfpp.errors import DataError, counted, listing

MAX_PERIODS = 100_000
_ROUNDING = 1e-6  # of a step


def read_times(values: Any, what: str) -> pd.Index:
    """Numbers, dates or periods, however a table keeps them. An empty cell stays empty."""
    cells = pd.Series(values).reset_index(drop=True)
    if cells.dtype.kind in "OUS" and not isinstance(cells.dtype, pd.PeriodDtype):
        codes, distinct = pd.factorize(cells.astype(object))
        read = _from_objects([None if is_blank(cell) else tidy(cell) for cell in distinct], what)
        return read.take(codes) if (codes >= 0).all() else read.insert(len(read), None).take(codes)
    if cells.dtype.kind in "biuf":
        numbers = cells.to_numpy(float, na_value=np.nan)
        return pd.Index(numbers.astype(np.int64) if (numbers % 1 == 0).all() else numbers)
    if cells.dtype.kind == "m":
        raise DataError(f"{what} holds durations. Convert them to numbers, as with `.dt.days`.")
    if isinstance(cells.dtype, pd.PeriodDtype):
        return pd.PeriodIndex(cells).rename(None)
    return pd.DatetimeIndex(cells).rename(None)


def _from_objects(cells: list[Any], what: str) -> pd.Index:
    known = [cell for cell in cells if cell is not None]
    with suppress(ValueError, TypeError):
        if known and all(isinstance(cell, pd.Period) for cell in known):
            return pd.PeriodIndex(cells)
        if known and all(isinstance(cell, datetime.date | np.datetime64) for cell in known):
            return pd.DatetimeIndex(cells)
        return read_times(np.array([np.nan if c is None else float(c) for c in cells]), what)
    with suppress(ValueError, TypeError):
        return pd.to_datetime(cells, format="ISO8601")
    raise DataError(
        f"{what} holds {listing(known, 3)}, but times must be all numbers, or all dates written as "
        "in 2024-03-31. Convert it to numbers, or to dates with `pd.to_datetime(column, "
        "format=...)`."
    )


def _commonest_gap(positions: np.ndarray, units: np.ndarray) -> tuple[float, int] | None:
    """The usual gap between a unit's rows, or the least of several, and a row where one starts."""
    order = np.lexsort((positions, units))
    gaps = np.diff(positions[order]).astype(float)
    follows = (np.diff(units[order]) == 0) & (gaps > 0)
    if not follows.any():
        return _commonest_gap(positions, np.zeros_like(units)) if units.any() else None
    gaps, starts = gaps[follows], order[:-1][follows]
    sizes = np.log(gaps).round(6)
    distinct, counts = np.unique(sizes, return_counts=True)
    first = int((sizes == distinct[counts.argmax()]).argmax())
    return float(gaps[first]), int(starts[first])


def _step_of_dates(times: pd.DatetimeIndex, units: np.ndarray) -> tuple[Any, int]:
    """Months if most dates have one day of the month, and otherwise days or a duration."""
    local = times.tz_localize(None)
    on_the_clock = _commonest_gap(local.as_unit("us").asi8, units)
    if on_the_clock is None:
        return pd.offsets.Day(), 0
    gap, row = pd.Timedelta(on_the_clock[0], "us"), on_the_clock[1]
    if gap % pd.Timedelta(days=1):
        return to_offset(gap), row
    distinct = local.unique()
    usual_day = int(np.bincount(distinct.day).argmax())
    are_ends = distinct.is_month_end.mean() > 0.5
    if gap.days < 28 or not (are_ends or (distinct.day == usual_day).mean() > 0.5):
        return pd.offsets.Day(gap.days), row
    months = round(gap.days / 30.44)
    if are_ends:
        return pd.offsets.MonthEnd(months), int(local.is_month_end.argmax())
    usual = local.day == usual_day
    return pd.DateOffset(months=months), row if usual[row] else int(usual.argmax())


def _refuse_calendar_gaps(times: pd.Index) -> None:
    """Refuse gaps that may be the calendar's, which would be taken for periods that all skipped."""
    distinct = times.unique().sort_values()
    if isinstance(distinct, pd.DatetimeIndex):
        days = distinct.tz_localize(None).normalize().unique()
        gaps = np.diff(days.to_numpy()) / np.timedelta64(1, "D")
        if len(days) == len(distinct) > 5 and np.median(gaps) == 1 and days.day_of_week.max() < 5:
            raise DataError(
                "The times are days, and none is at a weekend. Beside `time=`, pass `step='B'` if "
                "Monday follows Friday, or `step='D'` if weekends are periods that were not seen."
            )
    elif distinct.dtype.kind == "i" and len(set(np.diff(distinct))) > 1:
        text = distinct.astype(str)
        layout = {6: "%Y%m", 8: "%Y%m%d"}.get(len(text[0]))
        if layout and pd.to_datetime(text, format=layout, errors="coerce").notna().all():
            raise DataError(
                f"Times such as {distinct[0]} look like dates, and as numbers they have gaps. "
                f"Convert them with `pd.to_datetime(column, format={layout!r})`, or if they are "
                "numbers, pass `step=1` beside `time=`."
            )


@dataclass(frozen=True)
class TimeGrid:
    """Times that are a `step` apart, of which the `origin` is period 0.

    The step is a number for numbers, a count for pandas' periods, and an offset for dates.
    """

    origin: Any
    step: Any

    @staticmethod
    def of(times: pd.Index, units: np.ndarray, step: float | str | None) -> "TimeGrid":
        """The grid of a table's rows, from its first time. `step` is the one declared, if any."""
        is_dated = isinstance(times, pd.DatetimeIndex)
        if step is not None and isinstance(step, str) != is_dated:
            kind = "text such as '7D' or 'MS'" if is_dated else "a number"
            raise DataError(f"For these times `step` is {kind}, not {step!r}.")
        if step is not None:
            try:
                return TimeGrid(times.min(), to_offset(step) if is_dated else step)
            except ValueError:
                raise DataError(
                    f"`step={step!r}` is not a frequency that pandas knows. Give one such as '7D'."
                ) from None
        _refuse_calendar_gaps(times)
        size: Any
        if is_dated:
            size, row = _step_of_dates(times, units)
        else:
            positions = times.asi8 if isinstance(times, pd.PeriodIndex) else times.to_numpy()
            size, row = _commonest_gap(positions, units) or (1.0, 0)
            size = int(size) if size % 1 == 0 else float(f"{size:.12g}")
        on_grid = TimeGrid(times[row], size).periods_of(times)
        return TimeGrid(times[np.nanargmin(on_grid)], size)

    @property
    def is_numeric(self) -> bool:
        return not isinstance(self.origin, pd.Timestamp | pd.Period)

    @property
    def step_in_words(self) -> str:
        if isinstance(self.origin, pd.Timestamp):
            months = self.step.kwds.get("months")
            return counted(months, "month") if months else self.step.freqstr
        return f"{self.step:g}"

    def _refuse_too_many(self, periods: float) -> None:
        if abs(periods) > MAX_PERIODS:
            raise DataError(
                f"The times span about {abs(periods):,.0f} periods of {self.step_in_words}, and "
                f"the limit is {MAX_PERIODS:,}. Look for a wrong time, or use longer periods."
            )

    def _dates(self, low: pd.Timestamp, high: pd.Timestamp) -> tuple[pd.DatetimeIndex, int]:
        """The grid's dates from the origin out to `low` and `high`, and the first one's number."""
        length = self.origin + self.step - self.origin
        self._refuse_too_many(max(high - self.origin, self.origin - low) / length)
        later = pd.date_range(self.origin, max(high, self.origin), freq=self.step)
        earlier = pd.date_range(self.origin, min(low, self.origin), freq=-1 * self.step)
        return earlier[:0:-1].append(later), 1 - len(earlier) if len(earlier) else 0

    def _suits(self, times: pd.Index) -> bool:
        if isinstance(self.origin, pd.Period):
            return isinstance(times, pd.PeriodIndex) and times.freq == self.origin.freq
        if isinstance(self.origin, pd.Timestamp):
            is_dated = isinstance(times, pd.DatetimeIndex)
            return is_dated and (times.tz is None) == (self.origin.tz is None)
        return times.dtype.kind in "iuf"

    def as_its_own(self, times: pd.Index) -> pd.Index:
        """Dates as periods or in the grid's time zone, where that is how the grid has them."""
        if isinstance(times, pd.DatetimeIndex) and isinstance(self.origin, pd.Period):
            return times.tz_localize(None).to_period(self.origin.freq)
        if isinstance(times, pd.DatetimeIndex) and getattr(self.origin, "tz", None):
            return (
                times.tz_convert(self.origin.tz) if times.tz else times.tz_localize(self.origin.tz)
            )
        return times

    def periods_of(self, times: pd.Index) -> np.ndarray:
        """The number of each time's period, or NaN if it is off the grid."""
        times = self.as_its_own(times)
        if not self._suits(times):
            raise DataError(
                f"The time {times[0]} is not of the same kind as the table's first, {self.origin}. "
                "Give times as the table that was fitted has them."
            )
        if isinstance(self.origin, pd.Timestamp):
            dates, first = self._dates(times.min(), times.max())
            places = dates.get_indexer(times)
            return np.where(places < 0, np.nan, places + first)
        if isinstance(self.origin, pd.Period):
            periods = (times.asi8 - self.origin.ordinal) / self.step
        else:
            periods = (times.to_numpy() - self.origin) / self.step
        self._refuse_too_many(np.abs(periods).max())
        return np.where(np.abs(periods - periods.round()) < _ROUNDING, periods.round(), np.nan)

    def times_of(self, periods: range) -> pd.Index:
        if isinstance(self.origin, pd.Timestamp):
            first = self.origin + periods.start * self.step if periods.start else self.origin
            return pd.DatetimeIndex(
                pd.date_range(first, periods=len(periods), freq=self.step).array
            )
        steps = np.array(periods) * self.step
        if isinstance(self.origin, pd.Period):
            return pd.PeriodIndex.from_ordinals(self.origin.ordinal + steps, freq=self.origin.freq)
        return pd.Index((self.origin + steps).round(10))

    def numbers_of(self, periods: range) -> np.ndarray:
        """What a model gets for each period's time: that number, or for a date the period's."""
        return np.array(self.times_of(periods) if self.is_numeric else periods, dtype=float)
