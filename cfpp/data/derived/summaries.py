"""Whether a column of a long table sums up another's history, as "ever treated" does."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from cfpp.data.derived.column import FLOAT_ERROR, Column

_CHECKED_ROWS = 20_000
_FEWEST_ROWS = 5  # that tell a summary from its source


def _summaries(source: pd.Series, units: np.ndarray) -> Iterator[pd.Series]:
    """The running total, mean, maximum and minimum; and each of them, and the source, lagged."""
    by_unit = source.groupby(units)
    totals = by_unit.cumsum()
    running = [totals, totals / (by_unit.cumcount() + 1), by_unit.cummax(), by_unit.cummin()]
    yield from running
    for series in (source, *running):
        yield series.groupby(units).shift()


def _is_summary(column: Column, summary: pd.Series, source: pd.Series, units: np.ndarray) -> bool:
    """It must match in every row, and not merely by being constant within each unit."""
    is_usable = column.known & summary.notna().to_numpy()
    values, summary = column.values[is_usable], summary[is_usable]
    rounding = column.precision if (column.levels % 1).any() else 0
    if not np.allclose(values, summary, rtol=FLOAT_ERROR, atol=rounding):
        return False
    moves = summary.groupby(units[is_usable]).diff().abs() > 0
    return (summary != source[is_usable]).sum() >= _FEWEST_ROWS and moves.sum() >= _FEWEST_ROWS


def summaries(
    columns: Sequence[Column], suspects: Sequence[int], sources: Sequence[int], units: np.ndarray
) -> Iterator[tuple[int, int]]:
    """Each suspect with a source that it sums up. The rows run unit by unit, in order of time."""
    rows = np.arange(min(len(units), _CHECKED_ROWS))
    units, candidates = units[rows], {i: columns[i][rows] for i in suspects}
    for j in (j for j in sources if candidates and len(columns[j].levels) > 1):
        source = pd.Series(columns[j].values[rows])
        for summary in _summaries(source, units):
            for i, column in candidates.items():
                if _is_summary(column, summary, source, units):
                    yield i, j
