"""Whether a column is a function of two continuous columns, whatever its formula."""

import numpy as np
from scipy import optimize, spatial, stats

from cfpp.data.derived.column import Column

_POINTS = 400  # with more, a neighbourhood would be so small that rounding hid its shape
_NEIGHBOURS, _NEIGHBOURHOODS = 16, 24
_HOPELESS = 6  # after this many misses from the start, the rest are not tried


def _powers(a: np.ndarray, b: np.ndarray, degree: int) -> np.ndarray:
    """A polynomial's terms in the standardised inputs: 1, a, b, then higher powers."""
    a, b = ((x - x.mean()) / (x.std() or 1) for x in (a, b))
    return np.column_stack([a ** (d - k) * b**k for d in range(degree + 1) for k in range(d + 1)])


def is_smooth_surface(column: Column, first: Column, second: Column) -> bool:
    """Whether a cubic fits most small neighbourhoods up to rounding. The rest may hold a kink."""
    points = np.column_stack([first.values, second.values, column.values])[:_POINTS]
    points = np.unique(points, axis=0)  # a repeated row would fit itself
    if len(points) < 3 * _NEIGHBOURS:
        return False
    ranks = stats.rankdata(points[:, :2], axis=0)
    centres = np.random.default_rng(0).choice(len(points), _NEIGHBOURHOODS, replace=False)
    fits: list[bool] = []
    for rows in spatial.KDTree(ranks).query(ranks[centres], _NEIGHBOURS)[1]:
        a, b, values = points[rows].T
        design = _powers(a, b, 3)
        coefficients, _, rank, _ = np.linalg.lstsq(design, values)
        miss = np.sqrt(np.square(values - design @ coefficients).sum() / (len(rows) - rank))
        slopes = np.abs(np.linalg.lstsq(design[:, :3], values)[0][1:])
        rounding = column.precision + sum(
            slope * part.precision_as_input / (x.std() or np.inf)
            for slope, part, x in zip(slopes, (first, second), (a, b), strict=True)
        )
        middle_range = np.subtract(*np.percentile(values, [75, 25]))
        if middle_range > 2 * rounding:  # where the column is flat, anything fits
            fits.append(miss <= 0.45 * rounding + 0.005 * middle_range)
        if len(fits) == _HOPELESS and not any(fits):
            return False
    return len(fits) >= _NEIGHBOURHOODS / 4 and bool(np.mean(fits) >= 0.5)


def has_sharp_boundary(column: Column, first: Column, second: Column) -> bool:
    """Whether a quadratic curve in the two inputs parts the low values from the high, without
    exception. In under 100 rows, or with few on one side, a correlate may do that by chance."""
    rows = slice(0, 1000)
    values, a, b = column.values[rows], first.values[rows], second.values[rows]
    cut = min(column.levels[:-1], key=lambda level: abs((values > level).mean() - 0.5))
    high = values > cut
    crossings = (np.count_nonzero(np.diff(high[x.argsort()])) for x in (a, b))
    if len(values) < 100 or min(high.sum(), (~high).sum()) < 15 or min(crossings) < 15:
        return False
    design, side = _powers(a, b, 2), np.where(high, 1.0, -1.0)
    guess = design @ np.linalg.lstsq(design, side)[0]
    # Divided by the number of low rows, this is the area under the guess's ROC curve.
    lows_outranked = stats.rankdata(guess)[high].mean() - (high.sum() + 1) / 2
    if lows_outranked < 0.95 * (~high).sum():  # far from parted, so spare the linear program
        return False
    margins = -side[:, None] * design
    nothing = np.zeros(design.shape[1])
    return bool(
        optimize.linprog(nothing, margins, -np.ones(len(side)), bounds=(None, None)).success
    )
