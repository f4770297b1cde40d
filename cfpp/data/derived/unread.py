"""Derived columns whose second input is in the table, although the model does not read it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from cfpp.data.derived import functions
from cfpp.data.derived.column import Column
from cfpp.data.derived.search import Direction, FunctionSearch, evident_among


@dataclass(frozen=True)
class UnreadColumns:
    """The numeric columns that the model does not read, by name, in a sample of the `rows`.

    A saved fit holds none of them, but only what they had `shown`: the names of a derived column,
    its source and the unread column.
    """

    rows: np.ndarray = field(default_factory=lambda: np.arange(0))
    cells: dict[str, np.ndarray] = field(default_factory=dict)
    shown: Sequence[tuple[str, str, str]] = ()

    def moved(self, places: np.ndarray) -> "UnreadColumns":
        """For the table in which each row has gone to its entry in `places`, or is gone at -1."""
        kept = places[self.rows] >= 0
        cells = {name: column[kept] for name, column in self.cells.items()}
        return UnreadColumns(places[self.rows[kept]], cells, self.shown)

    def derivations(
        self, columns: Sequence[Column], suspects: Sequence[int], sources: Sequence[int]
    ) -> Iterator[tuple[int, int, str]]:
        """Each suspect that follows from a source and an unread column, as BMI does from weight."""
        if not self.cells:
            return
        names = list(self.cells)
        pool = [*(column[self.rows] for column in columns), *map(Column, self.cells.values())]
        suspects, sources = (
            [i for i in at if len(pool[i].levels) > 1] for at in (suspects, sources)
        )
        if not (suspects and sources):
            return
        evident = evident_among(len(suspects) * len(sources) * len(names))
        search = FunctionSearch(pool, suspects, sources, evident)
        for column, source, _, partner, direction in search.run():
            # The unread column may be the one that was computed from the other two.
            if partner is None or partner < len(columns) or direction == Direction.UNLIKELY:
                continue
            # A few levels may only name groups, and all that belongs to a group can be looked up.
            inputs = pool[source], pool[partner]
            if (
                not pool[partner].is_discrete
                or functions.as_product(pool[column], *inputs) >= evident
            ):
                yield column, source, names[partner - len(columns)]
