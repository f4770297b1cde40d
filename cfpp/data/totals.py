"""Whether a table's last row is the total of the others, as a spreadsheet's often is."""

import math
from collections.abc import Sequence

import numpy as np

_CHANCE = 5e-5  # below which a match is not taken for a coincidence
_TOLERANCE = 0.01  # relative, for a total that was rounded
_MAX_DECIMALS = 6


def _resolution(values: np.ndarray) -> float:
    """The largest step of which all the values are multiples, or 0 if they are not rounded."""
    for decimals in range(_MAX_DECIMALS + 1):
        scaled = values * 10**decimals
        if np.abs(scaled).max() < 2**53 and np.allclose(scaled, scaled.round(), 0, 1e-6):
            return float(np.gcd.reduce(scaled.round().astype(np.int64))) / 10**decimals
    return 0.0


def _chance_of_match(others: np.ndarray, last: float) -> float:
    """A generous bound on the chance that one more unit would come this close to the others' sum.

    It is the width of the match over the range in which the sum could fall. A value beyond all the
    others must also be the largest by luck, under a tail as heavy as Student's t with 3 degrees.
    """
    spread = max(others.std() * math.sqrt(len(others)), abs(last))
    if not spread:
        return 1.0
    width = max(_resolution(np.append(others, last)), 2 * abs(others.sum() - last))
    chance, largest = width / spread, np.abs(others).max()
    if abs(last) > largest:
        chance *= 3 * (largest / abs(last)) ** 3 / (len(others) + 1)
    return min(chance, 1.0)


def columns_ending_in_total(columns: Sequence[np.ndarray]) -> list[int]:
    """Which columns end in the sum of their other cells, if that is beyond what chance would give.

    The other columns may end in anything, as a row of totals may hold a mean or a blank.
    """
    chances = {}
    filled = [(i, column) for i, column in enumerate(columns) if not np.isnan(column[-1])]
    for i, column in filled:
        if math.isclose(np.nansum(column[:-1]), column[-1], rel_tol=_TOLERANCE):
            others = column[:-1][~np.isnan(column[:-1])]
            # With fewer than three terms, a unit may be the sum of others as it was made up so.
            chances[i] = _chance_of_match(others, column[-1]) if len(others) > 2 else 1.0
    telling = [i for i, chance in chances.items() if chance < 1]
    ways = math.comb(len(filled), len(telling))  # any of the columns might have matched
    log_chance = math.log(ways) + sum(math.log(max(chances[i], 1e-300)) for i in telling)
    return telling if log_chance < math.log(_CHANCE) else []
