"""Whether an indicator excludes another column, as the dummies of one factor exclude each other."""

from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

from cfpp.data.derived.column import Column


def exclusions(
    columns: Sequence[Column], suspects: Sequence[int], sources: Sequence[int], evident: float
) -> Iterator[tuple[int, int]]:
    """Each suspect, with a source, that is an indicator and is never on where that source is.

    An indicator is on at the higher of its two values, and an amount is on above 0.
    """
    indicators = [i for i, column in enumerate(columns) if len(column.levels) == 2]
    wanted = set(suspects)
    if not wanted.intersection(indicators):
        return
    on = np.array([columns[i].codes == 1 for i in indicators])
    packed, counts = np.packbits(on, axis=1), on.sum(1)

    def excluded_by(active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which indicators are never on in these rows, and for which that is beyond chance."""
        disjoint = np.count_nonzero(packed & np.packbits(active), axis=1) == 0
        beyond_chance = disjoint.copy()
        if disjoint.any():
            chance = stats.hypergeom.logpmf(0, len(active), active.sum(), counts[disjoint])
            beyond_chance[disjoint] = -chance >= evident
        return disjoint, beyond_chance

    for j in sources:
        source = columns[j]
        is_amount = len(source.levels) > 2 and source.levels[0] == 0 and not source.is_label
        if not (len(source.levels) == 2 or is_amount):
            continue
        disjoint, rivals = excluded_by(source.known & (source.codes > 0))
        overlapping = ~disjoint & (np.array(indicators) != j)
        # In a difference in differences the treatment is one state in some years. It excludes the
        # other states, but is no level of their factor, as one of their fellows does overlap it.
        of_other_factor = np.zeros_like(rivals)
        for k in np.flatnonzero(rivals):
            of_other_factor[k] = (excluded_by(on[k])[1] & overlapping).any()
        crossed = on[of_other_factor].any(0)
        for k in np.flatnonzero(rivals & ~of_other_factor):
            if indicators[k] in wanted and not (on[k] & crossed).any():
                yield indicators[k], j
