"""Searching a table for derived columns, at a cost that grows about as the table does.

Trying every column against every pair of others would take cubic time. So a few matrix products
first rank the likely inputs of each column, and only the best few get the exact tests.
"""

from collections.abc import Iterator, Sequence
from enum import IntEnum
from typing import Literal, NamedTuple

import numpy as np
from scipy import stats

from cfpp.data.derived import functions, indicators, lags
from cfpp.data.derived.column import Column, standardised

_ROWS = 5000  # in a longer table, functions are looked for in a random sample of this many
_ROW_PAIRS = 512  # on which the screening compares the columns
_SOURCES_TRIED, _PARTNERS_TRIED = 4, 3  # for each suspect, by the exact tests


class Direction(IntEnum):
    """How sure it is that a column was computed from its partner, and not the partner from it.

    Three columns may each be a function of the other two. Then a product is taken to be the one
    that was computed, and failing that, the column that depends most on the source.
    """

    UNLIKELY = 0
    LIKELY = 1
    SURE = 2


class Derivation(NamedTuple):
    """How one column follows from a source, perhaps with a partner, by their positions."""

    column: int
    source: int
    how: Literal["function", "lag", "exclusion"]
    partner: int | None = None
    direction: Direction = Direction.SURE


def evident_among(comparisons: int) -> float:
    """The evidence that counts, so that about one table in 20,000 shows something by chance."""
    return 10 + float(np.log(max(comparisons, 1)))


def derivations(
    columns: Sequence[Column],
    suspects: Sequence[int],
    sources: Sequence[int],
    keys: Sequence[np.ndarray],
) -> list[Derivation]:
    """The ways in which the columns `suspects` evidently follow from the columns `sources`.

    `keys` holds the codes of the table's columns that may group its rows or put them in order.
    """
    suspects = [i for i in suspects if len(columns[i].levels) > 1]
    sources = [j for j in sources if len(columns[j].levels) > 1]
    if not (suspects and sources):
        return []
    evident = evident_among(len(suspects) * len(sources))
    derived = list(FunctionSearch(columns, suspects, sources, evident).run())
    for i, j in indicators.exclusions(columns, suspects, sources, evident):
        derived.append(Derivation(i, j, "exclusion"))
    for lag in lags.lags(columns, suspects, sources, keys, evident):
        derived.append(Derivation(lag.column, lag.source, "lag"))
    return list(dict.fromkeys(derived))


class FunctionSearch:
    """Holds a shuffled sample of the rows, with each column's ranks for the screening."""

    def __init__(
        self,
        columns: Sequence[Column],
        suspects: Sequence[int],
        sources: Sequence[int],
        evident: float,
    ) -> None:
        rows = np.random.default_rng(0).permutation(len(columns[0].values))[:_ROWS]
        self.columns = [column[rows] for column in columns]
        self.suspects, self.sources, self.evident = np.array(suspects), np.array(sources), evident
        self.ranks = np.array([column.codes for column in self.columns], dtype=np.float32).T.copy()
        first = np.arange(min(len(rows), _ROW_PAIRS))
        self.gaps = self._gaps(first, (first + 1) % len(rows))
        self.extremity = standardised(np.abs(self.ranks[first] - np.median(self.ranks[first], 0)))

    def _gaps(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """How far apart some pairs of rows are in each column.

        The product of two such vectors is a distance correlation, which sees any dependence.
        """
        return standardised(np.abs(self.ranks[rows] - self.ranks[others]))

    def _gaps_given(self, anchor: int) -> np.ndarray:
        """The same for rows that are neighbours in one column, evenly over its levels."""
        column = self.columns[anchor]
        order = column.codes.argsort(kind="stable")
        codes = column.codes[order]
        place_in_level = np.arange(len(order)) - np.searchsorted(codes, codes)
        places = np.flatnonzero(place_in_level[:-1] < max(np.bincount(codes).min(), 32))
        places = places[:: -(-len(places) // _ROW_PAIRS)]
        return self._gaps(order[places], order[places + 1])

    def run(self) -> Iterator[Derivation]:
        anchors: dict[int, list[int]] = {}  # a likely input, and the suspects that it may explain
        for i in self.suspects.tolist():
            closeness = self.gaps[:, i] @ self.gaps
            likeliest = _best(closeness, self.sources[self.sources != i], _SOURCES_TRIED)
            alone = [j for j in likeliest if self._is_function(i, j)]
            yield from (Derivation(i, j, "function") for j in alone)
            if len(self.sources) > _SOURCES_TRIED:
                # The right source may show only given its partner, so partners are tried too.
                others = np.delete(np.arange(len(closeness)), i)
                likeliest += _best(closeness, others, 2)
                # Where a source flips the partner's sign, only their sizes are related.
                likeliest += _best(self.extremity[:, i] @ self.extremity, others, 1)
            for anchor in set(likeliest) - set(alone):
                anchors.setdefault(anchor, []).append(i)
        for anchor, suspects in anchors.items():
            yield from self._with_partners(anchor, suspects)

    def _with_partners(self, anchor: int, suspects: list[int]) -> Iterator[Derivation]:
        gaps = self._gaps_given(anchor)
        is_source = anchor in self.sources
        pool = np.arange(len(self.columns)) if is_source else self.sources
        # Less than one unrelated column in the pool should pass by chance. But very few pairs of
        # rows say nothing, and then the exact tests are cheap.
        by_chance = stats.norm.isf(0.5 / len(pool)) / np.sqrt(len(gaps))
        floor = max(0.2, by_chance) if len(gaps) >= 50 else -np.inf
        for i, closeness in zip(suspects, gaps[:, suspects].T @ gaps, strict=True):
            candidates = pool[(pool != i) & (pool != anchor) & (closeness[pool] > floor)]
            for other in _best(closeness, candidates, _PARTNERS_TRIED):
                source, partner = (anchor, other) if is_source else (other, anchor)
                if self._needs_both(i, source, partner):
                    direction = self._direction(i, source, partner)
                    yield Derivation(i, source, "function", partner, direction)

    def _is_function(self, i: int, j: int) -> bool:
        column, source = self.columns[i], self.columns[j]
        if functions.of_one(column, source) < self.evident:
            return False
        # If each cluster has a dose of its own, then all that belongs to a cluster can be looked up
        # from the dose. Such a column must also have the shape of a function.
        if len(source.levels) > 3 and not source.is_label and self._names_clusters(source):
            return functions.of_one(column, source, lookup=False) >= self.evident
        return True

    def _names_clusters(self, source: Column) -> bool:
        return any(
            label.is_label
            and len(label.levels) >= len(source.levels)
            and functions.of_one(source, label) > 0
            for label in self.columns
        )

    def _needs_both(self, i: int, j: int, k: int) -> bool:
        column, source, partner = (self.columns[index] for index in (i, j, k))
        if functions.of_two(column, source, partner) < self.evident:
            return False
        # In a discontinuity the treatment follows from the running variable, and so does their
        # product. The running variable follows from the treatment and its own square. Only the
        # product is derived from the treatment.
        is_product = functions.as_product(column, source, partner) >= self.evident
        if functions.of_one(column, partner) >= self.evident:
            return is_product and functions.of_one(source, partner) >= self.evident
        may_be_running_variable = not column.is_discrete and source.is_discrete
        if may_be_running_variable and functions.of_one(source, column) >= self.evident:
            flat = (np.ptp(column.values[source.values == level]) == 0 for level in source.levels)
            return is_product or any(flat)
        return True

    def _direction(self, i: int, j: int, k: int) -> Direction:
        column, source, partner = (self.columns[index] for index in (i, j, k))
        if functions.as_product(column, source, partner) >= self.evident:
            return Direction.SURE
        if functions.as_product(partner, source, column) >= self.evident:
            return Direction.UNLIKELY
        if functions.of_two(partner, source, column) < self.evident:
            return Direction.SURE
        closer = self.gaps[:, j] @ self.gaps[:, i] > self.gaps[:, j] @ self.gaps[:, k]
        return Direction.LIKELY if closer else Direction.UNLIKELY


def _best(scores: np.ndarray, among: np.ndarray, count: int) -> list[int]:
    return among[np.argsort(-scores[among], kind="stable")[:count]].tolist()
