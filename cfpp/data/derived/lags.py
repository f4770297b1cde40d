"""Whether a column holds another's value from an earlier or later row of the same group."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from cfpp.data.derived.column import Column, standardised

_STEPS = (*range(1, 15), 24, -1, -2)  # a negative step is a lead
_SCREENED_ROWS, _CHECKED_ROWS = 256, 5000
_SLIPS = 0.1  # the share of cells that may not match, as after rows that were dropped


class Arrangement(NamedTuple):
    """The rows one group after another, each in the order of time."""

    keys: tuple[int, ...]  # which of the table's keys give it
    rows: np.ndarray
    groups: np.ndarray  # the group of each of `rows`


class Lag(NamedTuple):
    """A column that is a lag of a source, and the table's keys that arrange it so."""

    column: int
    source: int
    keys: tuple[int, ...]


def lags(
    columns: Sequence[Column],
    suspects: Sequence[int],
    sources: Sequence[int],
    keys: Sequence[np.ndarray],
    evident: float,
) -> Iterator[Lag]:
    """Each suspect that is a source's lag, first difference or running total.

    `keys` are as in `Table.keys`.
    """
    yield from _by_values(columns, suspects, sources, evident)
    for arrangement in _arrangements(keys, len(columns[0].values)):
        for step in _STEPS:
            later, earlier = _row_pairs(arrangement, step)
            if len(later) < max(len(arrangement.rows) / 4, 4):
                continue
            for i, j in _correlated(columns, suspects, sources, later, earlier):
                evidence = _evidence(columns[i], columns[j], later, earlier, arrangement)
                if evidence >= evident:
                    yield Lag(i, j, arrangement.keys)
        for i, j in _differences(columns, suspects, sources, arrangement, evident):
            yield Lag(i, j, arrangement.keys)
        # A running total is a column of which the source is the difference.
        for j, i in _differences(columns, sources, suspects, arrangement, evident):
            yield Lag(i, j, arrangement.keys)


def _by_values(
    columns: Sequence[Column], suspects: Sequence[int], sources: Sequence[int], evident: float
) -> Iterator[Lag]:
    """If a source hardly ever repeats a value, its values show a lag in any order of rows."""
    for j in sources:
        source = columns[j]
        if len(source.levels) < max(0.9 * source.known.sum(), 4):
            continue
        gap = np.median(np.diff(source.levels))
        for i in suspects:
            column = columns[i]
            # A few values are looked up first, so that a wide table costs little.
            probes = column.levels[:: max(len(column.levels) // 8, 1)]
            if 3 * len(column.levels) < len(source.levels) or not _among(probes, source).any():
                continue
            shared = _among(column.levels, source).sum()
            in_own_row = np.unique(column.values[column.values == source.values]).size
            moved = shared - in_own_row
            # Two columns of ranks have all their values in common. A lag lacks the last.
            if shared < len(source.levels) and moved >= 0.45 * len(column.levels):
                chance = min(max(source.precision, column.precision) / gap, 1)
                if -stats.binom.logsf(moved - 1, len(column.levels), chance) >= evident:
                    yield Lag(i, j, ())


def _among(values: np.ndarray, source: Column) -> np.ndarray:
    return source.levels.take(source.levels.searchsorted(values), mode="clip") == values


def _arrangements(keys: Sequence[np.ndarray], n: int) -> Iterator[Arrangement]:
    """The rows as they come; by each key; and by each two keys that tell all the rows apart."""
    one_group = np.zeros(n, dtype=int)
    yield Arrangement((), np.arange(n), one_group)
    sizes = [int(key.max()) + 1 for key in keys]
    for k, key in enumerate(keys):
        rows = key.argsort(kind="stable")
        yield Arrangement((k,), rows, one_group if sizes[k] == n else key[rows])
    for g, t in itertools.permutations(range(len(keys)), 2):
        if max(sizes[g], sizes[t]) < n <= sizes[g] * sizes[t]:
            cells = keys[g].astype(np.int64) * sizes[t] + keys[t]
            if len(np.unique(cells[:_CHECKED_ROWS])) == min(n, _CHECKED_ROWS):
                rows = cells.argsort()
                yield Arrangement((g, t), rows, keys[g][rows])


def _row_pairs(arrangement: Arrangement, step: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that have another `step` places before them in their group, and those others."""
    rows, groups, size = arrangement.rows, arrangement.groups, abs(step)
    together = groups[size:] == groups[:-size]
    later, earlier = rows[size:][together], rows[:-size][together]
    return (later, earlier) if step > 0 else (earlier, later)


def _correlated(
    columns: Sequence[Column],
    suspects: Sequence[int],
    sources: Sequence[int],
    later: np.ndarray,
    earlier: np.ndarray,
) -> Iterator[tuple[int, int]]:
    """Each suspect with the source that it follows most closely, if that is worth checking."""
    sample = np.random.default_rng(0).permutation(len(later))[:_SCREENED_ROWS]

    def ranks(chosen: Sequence[int], rows: np.ndarray) -> np.ndarray:
        return standardised(np.array([columns[i].codes[rows] for i in chosen], np.float32).T)

    closeness = ranks(suspects, later[sample]).T @ ranks(sources, earlier[sample])
    for i in np.flatnonzero(closeness.max(1) > 0.55).tolist():
        yield suspects[i], sources[int(closeness[i].argmax())]


def _differences(
    columns: Sequence[Column],
    changes: Sequence[int],
    levels: Sequence[int],
    arrangement: Arrangement,
    evident: float,
) -> Iterator[tuple[int, int]]:
    """Each of `changes` that is how far one of `levels` has moved since the row before."""
    later, earlier = _row_pairs(arrangement, 1)
    if len(later) < max(len(arrangement.rows) / 4, 4):
        return
    sample = np.random.default_rng(0).permutation(len(later))[:_SCREENED_ROWS]

    def cells(chosen: Sequence[int], rows: np.ndarray) -> np.ndarray:
        return np.nan_to_num(np.array([columns[i].values[rows[sample]] for i in chosen]).T)

    moves = stats.rankdata(cells(levels, later) - cells(levels, earlier), axis=0)
    closeness = standardised(stats.rankdata(cells(changes, later), axis=0)).T @ standardised(moves)
    for k in np.flatnonzero(closeness.max(1) > 0.8).tolist():
        i, j = changes[k], levels[int(closeness[k].argmax())]
        previous = Column(columns[j].values - columns[i].values)
        if len(previous.levels) > 1 and (
            _evidence(previous, columns[j], later, earlier, arrangement) >= evident
        ):
            yield i, j


def _evidence(
    column: Column,
    source: Column,
    later: np.ndarray,
    earlier: np.ndarray,
    arrangement: Arrangement,
) -> float:
    """The evidence that `column` in the later rows is `source` in the earlier, perhaps rescaled."""
    usable = source.known[later] & source.known[earlier]
    later, earlier = later[usable][:_CHECKED_ROWS], earlier[usable][:_CHECKED_ROWS]
    values, lagged, current = column.values[later], source.values[earlier], source.values[later]
    if (values == column.values[earlier]).all():  # it belongs to the group, and not to a period
        return 0.0
    matches = _matches(column, values, lagged)
    if not arrangement.keys and (later > earlier).all():
        # The table does not show its groups, but a group's first row usually has a lag of 0.
        first_rows = ~matches & (values == 0) & np.r_[True, matches[:-1]]
        values, lagged, current, matches = (
            a[~first_rows] for a in (values, lagged, current, matches)
        )
    switches = lagged != current  # only these rows tell a lag from a copy
    if not switches.any() or min(matches.mean(), matches[switches].mean()) < 1 - _SLIPS:
        return 0.0
    # The chance of a match if the column only followed the source in its own row.
    context = (
        np.unique(current, return_inverse=True)[1] if source.is_discrete else np.zeros(1, dtype=int)
    )
    context = np.broadcast_to(context, values.shape)
    level = np.unique(values, return_inverse=True)[1]
    _, kind, counts = np.unique(
        context * len(values) + level, return_inverse=True, return_counts=True
    )
    surprise = -np.log(counts[kind] / np.bincount(context)[context])
    # Sorted rows repeat one coincidence many times, and it counts once.
    is_new = np.r_[True, (np.diff(lagged) != 0) | (np.diff(current) != 0)]
    return float(surprise[matches & is_new].sum() - np.log(10) * (~matches).sum())


def _matches(column: Column, values: np.ndarray, lagged: np.ndarray) -> np.ndarray:
    """Where the values equal the lagged ones, up to rounding, or up to a shift and a scale."""
    tolerance = 0.0 if column.is_discrete else column.precision / 2
    tolerance += 1e-9 * np.ptp(column.levels)
    same = np.abs(values - lagged) <= tolerance
    if np.ptp(lagged) == 0 or np.ptp(values) == 0:
        return same
    # Medians, so that the cells that do not match do not move the line.
    line = stats.siegelslopes(values[:200], lagged[:200]) if np.ptp(lagged[:200]) else (1, 0)
    rescaled = np.abs(values - line[0] * lagged - line[1]) <= 2 * tolerance
    return rescaled if line[0] > 0 and rescaled.sum() > same.sum() else same
