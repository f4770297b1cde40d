"""Serial correlation: the orders that a table's rows have, and a test along each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from cfpp.checks.bases import legendre, orthogonal, residual
from cfpp.checks.report import MIN_ROWS

_MAX_LAG = 12
_TREND_DEGREE = 5
_MAX_KEYS = 4  # arguments that are tried as times, and as groups
_DATES = ("datetime64", "datetime", "date", "period", "timedelta64", "timedelta", "time")
_LOPSIDED = 1e-3  # the chance of so many more rises than falls, in rows that are not sorted


@dataclass(frozen=True, eq=False)
class Ordering:
    """The rows in a sequence, within each group."""

    name: str
    rows: np.ndarray
    groups: np.ndarray  # of each of `rows`
    times: np.ndarray  # the rank of each of `rows` in time
    exogenous: bool  # by a calendar or an argument, so that the noise had no part in it

    def pairs(self, lag: int) -> tuple[np.ndarray, np.ndarray]:
        """The earlier and the later rows that are this many steps apart in one group."""
        same_group = self.groups[:-lag] == self.groups[lag:]
        return self.rows[:-lag][same_group], self.rows[lag:][same_group]

    @cached_property
    def trend(self) -> np.ndarray:
        """A basis of what is removed before the test, over the table's rows.

        Rows may have been sorted by a column that the model does not read. If the noise causes that
        column, it drifts smoothly along them, which is no fault of the model.
        """
        place = np.empty(len(self.rows))
        place[self.rows] = (self.times + 0.5) / (self.times.max() + 1)
        degree = 0 if self.exogenous else min(_TREND_DEGREE, len(place) // MIN_ROWS)
        return orthogonal(np.column_stack([np.ones(len(place)), *legendre(place, degree)]))


def _along(name: str, times: pd.Index, groups: np.ndarray, argument: bool = False) -> Ordering:
    ranks = pd.factorize(times, sort=True, use_na_sentinel=False)[0]
    # Ties must not keep the table's own order, which may follow the outcome.
    rows = np.lexsort((np.random.default_rng(0).permutation(len(times)), ranks, groups))
    return Ordering(
        name, rows, groups[rows], ranks[rows], argument or times.inferred_type in _DATES
    )


def _counts_periods(column: pd.Series) -> bool:
    """Whether a column's values are numbers, mostly an even step apart, as periods are."""
    if np.asarray(column).dtype.kind not in "iuf":
        return False
    steps = np.diff(np.unique(column))
    return len(steps) > 1 and np.isclose(steps, np.median(steps), rtol=0.15, atol=0).mean() > 0.8


def _candidates(index: pd.Index, arguments: pd.DataFrame) -> Iterator[Ordering]:
    one_group = np.zeros(len(index), dtype=int)
    by_size = arguments.nunique().sort_values(ascending=False, kind="stable")
    columns = [arguments[name] for name in by_size.index[by_size > 1]]
    factors = [c for c in columns if isinstance(c.dtype, pd.CategoricalDtype)][:_MAX_KEYS]
    groupings = {f" within each {c.name!r}": c.cat.codes.to_numpy() for c in factors}
    groupings = {"": one_group, **groupings}
    for column in list(filter(_counts_periods, columns))[:_MAX_KEYS]:
        for within, groups in groupings.items():
            if pd.MultiIndex.from_arrays([column, groups]).is_unique:
                yield _along(f"{column.name!r}{within}", pd.Index(column), groups, argument=True)
                break
    if isinstance(index, pd.MultiIndex):
        for level, name in enumerate(index.names):
            others = [codes for i, codes in enumerate(index.codes) if i != level]
            groups = np.unique(np.stack([one_group, *others]), axis=1, return_inverse=True)[1]
            label = f"level {level}" if name is None else repr(name)
            yield _along(f"{label} within each group", index.get_level_values(level), groups)
    for within, groups in groupings.items():
        if not isinstance(index, pd.RangeIndex | pd.MultiIndex) and index.nunique() > 1:
            yield _along(f"the index{within}", index, groups)
        yield _along(f"the row order{within}", pd.RangeIndex(len(index)), groups)


def orderings(index: pd.Index, arguments: pd.DataFrame) -> list[Ordering]:
    """Each evident order of the rows, once.

    Time may be an argument that counts periods, the index or one of its levels, or the position of
    the row. It may run through the whole table, or within each class of a categorical argument.
    """
    distinct: dict[bytes, Ordering] = {}
    for ordering in _candidates(index, arguments):
        neighbours = np.sort(ordering.pairs(1), axis=0)
        if neighbours.size:
            key = neighbours[:, neighbours[0].argsort()].tobytes()
            if key not in distinct or ordering.exogenous > distinct[key].exogenous:
                distinct[key] = ordering
    return list(distinct.values())


class Steps:
    """Whether each column of the data rises or falls from one row to the next in an ordering."""

    def __init__(self, ordering: Ordering, columns: Mapping[str, np.ndarray]) -> None:
        earlier, later = ordering.pairs(1)
        table = np.column_stack([np.zeros(len(ordering.rows)), *columns.values()])
        changes = table[later] - table[earlier]
        rises, falls = (changes > 0).astype(float), (changes < 0).astype(float)
        # A sort by several keys leaves a column sorted only where the earlier keys stay the same.
        # Those may be no column (the constant in front), any one, or all that seldom change.
        steady = 1 - rises - falls
        blocks = np.c_[steady, steady[:, steady.mean(0) > 2 / 3].all(1)]
        blocks = blocks[:, blocks.mean(0) > 1 / 3]
        one_way = ((rises.T @ blocks > 0) != (falls.T @ blocks > 0)).any(1)
        up, down = rises.sum(0), falls.sum(0)
        self.count = len(changes)
        self.table = pd.DataFrame(
            {
                "sorted": one_way,
                "lopsided": 2 * stats.binom.cdf(np.minimum(up, down), up + down, 0.5) < _LOPSIDED,
                "net": np.abs(up - down),
            },
            ["", *columns],
        )

    def sort_key(self, consequences: list[str]) -> str | None:
        """The column among these that the rows seem to be sorted by, if any.

        An outcome may also rise because time does. Then another column follows the order as well.
        """
        other_net = self.table["net"].drop(consequences).max()
        if other_net == self.count:
            return None
        for name, column in self.table.loc[consequences].iterrows():
            if column["sorted"] or (column["lopsided"] and column["net"] > other_net):
                return str(name)
        return None


def serial_test(noise: np.ndarray, ordering: Ordering, observed: np.ndarray) -> float:
    """The p-value of the rank autocorrelations among the `observed` rows.

    Half of the level goes to the shortest lag that has enough pairs.
    """
    count = int(observed.sum())
    if count < MIN_ROWS:
        return np.nan
    basis = orthogonal(ordering.trend[observed])
    trend, scores = np.zeros((len(noise), basis.shape[1])), np.zeros(len(noise))
    trend[observed] = basis
    (ranks,) = legendre((stats.rankdata(noise[observed]) - 0.5) / count, 1)
    scores[observed] = residual(ranks, basis)
    p_values = []
    for lag in range(1, min(_MAX_LAG, len(noise) // 4) + 1):
        earlier, later = ordering.pairs(lag)
        both = observed[earlier] & observed[later]
        earlier, later = earlier[both], later[both]
        if len(earlier) < MIN_ROWS - 1:
            continue
        # Removing the trend leaves neighbours' residuals a little negatively correlated.
        expected = -np.mean(scores[observed] ** 2) * np.sum(trend[earlier] * trend[later]) / count
        statistic = (scores[earlier] @ scores[later] - expected) / np.sqrt(len(earlier))
        p_values.append(2 * stats.norm.sf(abs(statistic)))
    if not p_values:
        return np.nan
    first, *others = p_values
    return min(1.0, 2 * first, *(2 * len(others) * p for p in others))
