"""How evident it is that a column is a function of one other column, or of two.

No single test serves every kind of column, so the strongest of these counts:

- a *lookup*: equal inputs always give equal values;
- a *curve*: in the order of the input, the values turn only a few times, whereas noise of any size
  makes them turn all the time;
- a *formula*: a common expression fits to the last digit, which shows even in a few rows;
- for two continuous inputs, a smooth *surface* or a sharp *boundary*.
"""

from collections.abc import Iterator

import numpy as np
from scipy import special

from cfpp.data.derived import surfaces
from cfpp.data.derived.column import Column, complete_rows

_CURVE_ROWS = 30  # in fewer, a close correlate is often in perfect order by chance
_FIRST_ROWS = 40  # in which most formulas can be ruled out


def of_one(column: Column, source: Column, lookup: bool = True) -> float:
    """The evidence that `column` is a function of `source`. Unless `lookup`, it needs a shape."""
    column, source = complete_rows(column, source)
    if len(column.levels) < 2 or len(source.levels) < 2:
        return 0.0
    everyone = np.zeros(len(column.values), dtype=int)
    if source.is_discrete and lookup:
        evidence = _lookup(column, source.codes, everyone)
    else:
        evidence = _curves(column, source, everyone)
    if len(column.values) < 2 * _CURVE_ROWS and not source.is_label:
        evidence = max(
            evidence, _common_curve(column, source), _bare_product(column, source, source)
        )
    return evidence


def of_two(column: Column, first: Column, second: Column) -> float:
    """The evidence that `column` is a function of both, if it is no function of either alone."""
    column, first, second = complete_rows(column, first, second)
    if min(len(part.levels) for part in (column, first, second)) < 2:
        return 0.0
    if first.is_discrete and second.is_discrete:
        cells = first.codes * len(second.levels) + second.codes
        evidence = min(_lookup(column, cells, part.codes) for part in (first, second))
    elif first.is_discrete or second.is_discrete:
        groups, axis = (first, second) if first.is_discrete else (second, first)
        # Each turn of the whole that the groups explain away might have been luck.
        explained = np.log(2) * len(_turns(column.values[axis.values.argsort()]))
        evidence = min(_curves(column, axis, groups.codes), explained)
    elif column.is_discrete:
        evidence = np.inf if surfaces.has_sharp_boundary(column, first, second) else 0.0
    else:
        evidence = np.inf if surfaces.is_smooth_surface(column, first, second) else 0.0
    formulas = (form(column, first, second) for form in (as_product, _as_sum, _as_ratio))
    return max(evidence, *formulas)


def as_product(column: Column, first: Column, second: Column) -> float:
    """The evidence that `column` is their product, perhaps with any of them centred or scaled."""
    column, first, second = complete_rows(column, first, second)
    if _as_sum(column, first, second):
        return 0.0
    a, b = first.values, second.values
    return max(_formula(column, [a, b, a * b], first, second), _bare_product(column, first, second))


def _as_sum(column: Column, first: Column, second: Column) -> float:
    return _formula(column, [first.values, second.values], first, second)


def _as_ratio(column: Column, first: Column, second: Column) -> float:
    with np.errstate(all="ignore"):
        ratios = first.values / second.values, second.values / first.values
    return max(_formula(column, [ratio], first, second) for ratio in ratios)


def _bare_product(column: Column, first: Column, second: Column) -> float:
    """An exact product has no coefficient to fit, so a handful of rows is enough."""
    values = column.values
    enough_rows = len(values) >= 12 or len(column.levels) > 2
    is_a_factor = np.array_equal(values, first.values) or np.array_equal(values, second.values)
    exact = np.allclose(values, first.values * second.values, rtol=1e-6, atol=0)
    return np.inf if exact and enough_rows and not is_a_factor else 0.0


def _lookup(column: Column, cells: np.ndarray, groups: np.ndarray) -> float:
    """The evidence that `column` is constant in each cell, and not random within the `groups`."""
    _, first_rows, cell_of_row = np.unique(cells, return_index=True, return_inverse=True)
    if (
        np.abs(column.values - column.values[first_rows][cell_of_row]) > _float_error(column)
    ).any():
        return 0.0
    # Every row but the first of its cell repeats a value that has this share of its group.
    value_in_group = groups * len(column.levels) + column.codes[first_rows][cell_of_row]
    _, kind, counts = np.unique(value_in_group, return_inverse=True, return_counts=True)
    surprise = -np.log(counts[kind] / np.bincount(groups)[groups])
    return float(surprise.sum() - surprise[first_rows].sum())


def _float_error(column: Column) -> float:
    return 1e-9 * float(np.ptp(column.levels))


def _turns(values: np.ndarray) -> np.ndarray:
    """The positions at which a sequence changes from rising to falling, or back."""
    steps = np.diff(values)
    moves = np.flatnonzero(np.abs(steps) > 1e-9 * np.ptp(values))
    reverses = np.diff(np.sign(steps[moves])) != 0
    return (moves[:-1] + moves[1:])[reverses] / 2


def _curves(column: Column, axis: Column, groups: np.ndarray) -> float:
    """The evidence that within every group, `column` is a curve along `axis`."""
    evidence, squared_sizes = 0.0, 0
    for rows in _members(groups):
        if np.ptp(column.values[rows]) <= _float_error(column):
            continue
        strength = _curve(column.values[rows], axis.values[rows], axis.precision_as_input > 0)
        if strength is None:
            return 0.0
        evidence += strength
        squared_sizes += len(rows) ** 2
    # The chance that noise swaps no neighbours falls with the square of a group's size.
    return evidence if squared_sizes >= _CURVE_ROWS**2 else 0.0


def _members(groups: np.ndarray) -> Iterator[np.ndarray]:
    order = groups.argsort(kind="stable")
    yield from np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)


def _curve(values: np.ndarray, axis: np.ndarray, axis_is_rounded: bool) -> float | None:
    """The evidence for a curve with a few turns that lie well apart, or None if it is not one."""
    order = np.lexsort([values, axis])
    values, starts = values[order], np.flatnonzero(np.diff(axis[order], prepend=-np.inf))
    lows, highs = values[starts], values[np.r_[starts[1:], len(values)] - 1]
    heights = (lows + highs) / 2
    allowed = 1e-3 * np.ptp(values)
    if axis_is_rounded and len(heights) > 1:  # equal inputs may have differed, by up to a step
        steps = np.pad(np.abs(np.diff(heights)), 1, "edge")
        allowed = allowed + 2 * np.maximum(steps[:-1], steps[1:])
    turns = _turns(heights)
    if (highs - lows > allowed).any() or (np.diff(turns) < max(3, len(heights) / 30)).any():
        return None
    # The orders that these values could come in, less those that have as few turns.
    counts = np.unique(heights if len(turns) else values, return_counts=True)[1]
    orders = special.gammaln(counts.sum() + 1) - special.gammaln(counts + 1).sum()
    as_simple = np.log(2) + len(turns) * np.log(len(heights)) + len(counts) * np.log1p(len(turns))
    return max(float(orders - as_simple), 0.0)


def _common_curve(column: Column, source: Column) -> float:
    """The evidence for a cubic, logarithm, root, reciprocal or exponential, perhaps clipped."""
    clipped = np.zeros(len(column.values), dtype=bool)
    for end in column.levels[[0, -1]]:
        clipped |= (column.values == end) & ((column.values == end).sum() > 2)
    if len(_turns(column.values[source.values.argsort()])) == 0 and (~clipped).sum() > 2:
        column, source = column[~clipped], source[~clipped]
    x = source.values
    with np.errstate(all="ignore"):
        forms = [[x], [x, x**2], [x, x**2, x**3]]
        forms += [[term] for term in (np.log(x), np.log1p(x), np.sqrt(x), 1 / x, np.exp(x))]
    return max(_formula(column, terms, source) for terms in forms)


def _fitted(terms: list[np.ndarray], values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standardised terms as columns, and by how much their least squares miss each value."""
    design = np.column_stack([(t - t.mean()) / (t.std() or 1) for t in terms])
    centred = values - values.mean()
    return design, centred - design @ np.linalg.lstsq(design, centred)[0]


def _formula(column: Column, terms: list[np.ndarray], *inputs: Column) -> float:
    """The evidence that `column` is a constant plus a weighted sum of `terms`, up to rounding."""
    if not all(np.isfinite(term).all() and np.ptp(term) for term in terms):
        return 0.0
    relative = sum(part.precision_as_input / part.spread for part in inputs)
    spread, tolerance = column.spread, column.precision + 3 * relative * column.spread
    if tolerance > spread / 10:
        return 0.0
    # No formula misses the first rows by less than their own best one does.
    first = slice(_FIRST_ROWS)
    if _fitted([term[first] for term in terms], column.values[first])[1].std() > tolerance:
        return 0.0
    design, misses = _fitted(terms, column.values)
    if np.abs(misses).max() > tolerance:
        return 0.0
    spare_points = len(np.unique(design, axis=0)) - len(terms) - 1
    # A correlate is nearer to the formula than a random column would be, so this counts half.
    return max(spare_points, 0) * float(np.log(spread / tolerance)) / 2
