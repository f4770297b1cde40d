"""Normal scores and quantiles of the standard laws, on flat NumPy arrays.

The score of `x` is the standard normal value with the same cumulative probability. It is always
computed from the logarithm of the smaller tail, so it stays finite where a CDF rounds to 0 or 1.
"""

from collections.abc import Callable

import numpy as np
import torch
from scipy import special as sp

from cfpp.compiling.unbatched import with_slope
from cfpp.noise.solve import LARGEST, solve

Array = np.ndarray
Function = Callable[..., Array]

_LOG2 = np.log(2.0)
UNDERFLOW = 1e-280  # smaller tails are summed as logarithms
_HUGE_SHAPE = 1e5  # past this, SciPy cuts the series for the tails of a gamma law short


def from_tails(log_below: Array, log_above: Array) -> Array:
    score = sp.ndtri_exp(np.minimum(log_below, log_above))
    return np.where(log_below < log_above, score, -score)


def _log_minus(larger: Array, smaller: Array) -> Array:
    return larger + np.log(-np.expm1(smaller - larger))


def normal_cdf(z: Array) -> Array:
    """By torch, whose kernel is several times as fast as SciPy's."""
    return torch.from_numpy(z * -np.sqrt(0.5)).erfc_().mul_(0.5).numpy()


def _tails(z: Array) -> tuple[Array, Array]:
    small = sp.ndtr(-np.abs(z))
    return np.where(z < 0, small, 1 - small), np.where(z < 0, 1 - small, small)


def truncated_normal(low: Array, high: Array, fresh: Array) -> Array:
    """Move standard normal draws into (low, high]. An empty interval gives NaN."""

    def far(low: Array, high: Array, fresh: Array) -> Array:
        u, v, log = sp.log_ndtr(fresh), sp.log_ndtr(-fresh), sp.log_ndtr
        return from_tails(*(np.logaddexp(v + log(s * low), u + log(s * high)) for s in (1, -1)))

    # Each tail of the result is a weighted mean of the same tail at the two ends.
    u, v = _tails(fresh)
    below, above = (v * a + u * b for a, b in zip(_tails(low), _tails(high), strict=True))
    tail = np.minimum(below, above)
    z = patch(np.copysign(sp.ndtri(tail), below - above), tail < UNDERFLOW, far, low, high, fresh)
    return np.where(low < high, np.clip(z, np.nextafter(low, np.inf), high), np.nan)


def log_between(low: Array, high: Array) -> Array:
    """The log probability that a standard normal is in (low, high]."""
    middle, width = (low + high) / 2, high - low
    near, far = np.where(middle > 0, -low, high), np.where(middle > 0, -high, low)
    wide = _log_minus(sp.log_ndtr(near), sp.log_ndtr(far))
    narrow = np.log(width) + _log_normal_density(middle)
    return np.where(
        low < high, np.where(width * (1 + np.abs(middle)) < 1e-5, narrow, wide), -np.inf
    )


def _log_normal_density(z: Array) -> Array:
    return -(z**2 + np.log(2 * np.pi)) / 2


# The step of a difference could be wider than the interval, so these two have exact slopes.
def _slope_of_log_between(i: int, low: Array, high: Array) -> Array:
    size = np.exp(_log_normal_density(high if i else low) - log_between(low, high))
    return size if i else -size


def _slope_of_truncated_normal(i: int, low: Array, high: Array, fresh: Array) -> Array:
    """The result's CDF is the mean of those at the ends, weighted by the two tails of `fresh`."""
    log_weights = sp.log_ndtr(-fresh), sp.log_ndtr(fresh), log_between(low, high)
    log_rise = _log_normal_density((low, high, fresh)[i]) + log_weights[i]
    return np.exp(log_rise - _log_normal_density(truncated_normal(low, high, fresh)))


with_slope(log_between, _slope_of_log_between)
with_slope(truncated_normal, _slope_of_truncated_normal)


def patch(result: Array, where: Array, function: Function, *arrays: Array) -> Array:
    """Recompute some elements by a slower or more careful function."""
    if where.any():
        selected = slice(None) if where.all() else np.flatnonzero(where)
        result[selected] = function(*(a[selected] for a in arrays))
    return result


def search(
    score: Function, z: Array, low: Array | float, high: Array | float, *args: Array, whole: bool
) -> Array:
    bounds = (torch.as_tensor(b, dtype=torch.float64) for b in (low, high))
    root = solve(
        lambda x: torch.from_numpy(score(x.numpy(), *args)), torch.tensor(z), *bounds, whole=whole
    )
    return root.numpy()


def _invert(
    quick: Array, trusted: Array, score: Function, low: float, high: float, z: Array, *args: Array
) -> Array:
    """Keep a library's quantiles where they can be trusted, and solve for the rest."""

    def careful(z: Array, *args: Array) -> Array:
        return search(score, z, low, high, *args, whole=False)

    return patch(quick, np.isfinite(z) & ~(trusted & np.isfinite(quick)), careful, z, *args)


def _fraction(first: Array, term: Callable[[int], tuple[Array, Array | float]]) -> Array:
    """log(first + a1 / (b1 + a2 / (b2 + ...))) by Lentz's method, which is quick in a far tail."""
    value, c, d = first.copy(), first.copy(), np.zeros_like(first)
    for i in range(1, 2000):
        a, b = term(i)
        d, c = 1 / (b + a * d), b + a / c
        value *= c * d
        if i > 2 and not (np.abs(c * d - 1) > 1e-15).any():
            break
    return np.log(value)


def _log_gamma_below(x: Array, a: Array) -> Array:
    def term(i: int) -> tuple[Array, Array]:
        return (i // 2 * x if i % 2 == 0 else -(a + i // 2) * x), a + i

    return sp.xlogy(a, x) - x - sp.gammaln(a) - _fraction(a, term)


def _log_gamma_above(x: Array, a: Array) -> Array:
    x = np.minimum(x, LARGEST)
    tail = _fraction(x + 1 - a, lambda i: (i * (a - i), x + 2 * i + 1 - a))
    return sp.xlogy(a, x) - x - sp.gammaln(a) - tail


def _log_beta_below(x: Array, a: Array, b: Array) -> Array:
    def term(i: int) -> tuple[Array, float]:
        m = i // 2
        top = m * (b - m) if i % 2 == 0 else -(a + m) * (a + b + m)
        return top * x / ((a + i - 1) * (a + i)), 1.0

    front = sp.xlogy(a, x) + sp.xlog1py(b, -x) - np.log(a) - sp.betaln(a, b)
    return front - _fraction(np.ones_like(x), term)


def _tail_score(tail: Array, log_tail: Function, *args: Array) -> Array:
    return patch(sp.ndtri(tail), tail < UNDERFLOW, lambda *a: sp.ndtri_exp(log_tail(*a)), *args)


def gamma_score(x: Array, a: Array) -> Array:
    def upper(x: Array, a: Array) -> Array:
        return -_tail_score(sp.gammaincc(a, x), _log_gamma_above, x, a)

    def saddlepoint(x: Array, a: Array) -> Array:  # Barndorff-Nielsen's r*, good to a ** -1.5
        d = (x - a) / a
        r = np.sign(d) * np.sqrt(2 * a * (d - np.where(d < -0.5, np.log(x / a), np.log1p(d))))
        return r + np.log(d * np.sqrt(a) / r) / r

    x = np.maximum(x, 0)
    below = sp.gammainc(a, x)
    z = patch(_tail_score(below, _log_gamma_below, x, a), below > 0.99, upper, x, a)
    huge = (a > _HUGE_SHAPE) & (np.abs(x - a) > 4 * np.sqrt(a)) & np.isfinite(z)
    return patch(z, huge, saddlepoint, x, a)


def _central_gamma_quantile(z: Array, a: Array) -> Array:
    """Halley's method in log x, from Wilson and Hilferty's cube root. NaN if it has not settled."""
    p, log_gamma = normal_cdf(z), sp.gammaln(a)
    lowest = np.exp((np.log(p * a) + log_gamma) / a)
    x = np.maximum(a * (1 - 1 / (9 * a) + z / (3 * np.sqrt(a))) ** 3, lowest)
    result, left = np.full_like(z, np.nan), np.arange(len(z))
    for _ in range(4):
        step = (sp.gammainc(a, x) - p) * np.exp(x + log_gamma - a * np.log(x))
        x = x * np.exp(-step / (1 - step * (a - x) / 2))
        settled = step**2 * (1 + a) < 1e-10
        result[left] = np.where(settled, x, np.nan)
        keep = np.flatnonzero(~settled)
        left, x, a, p, log_gamma = (array[keep] for array in (left, x, a, p, log_gamma))
    return result


def gamma_quantile(z: Array, a: Array) -> Array:
    x = np.full_like(z, np.nan)
    patch(x, (np.abs(z) < 3) & (a > 0.2) & (a < 1e4), _central_gamma_quantile, z, a)
    left = np.isnan(x)
    patch(x, left & (z <= 0), lambda z, a: sp.gammaincinv(a, sp.ndtr(z)), z, a)
    patch(x, left & (z > 0), lambda z, a: sp.gammainccinv(a, sp.ndtr(-z)), z, a)
    return _invert(x, np.abs(z) < np.where(a > _HUGE_SHAPE, 4, 30), gamma_score, 0.0, LARGEST, z, a)


def inverse_gamma_score(x: Array, a: Array) -> Array:
    return -gamma_score(1 / x.clip(min=0), a)


def inverse_gamma_quantile(z: Array, a: Array) -> Array:
    return 1 / gamma_quantile(-z, a)


def beta_score(x: Array, rest: Array, a: Array, b: Array) -> Array:
    """`rest` is 1 - x, which the caller may know more precisely than a subtraction would."""

    def upper(rest: Array, b: Array, a: Array) -> Array:
        return -_tail_score(sp.betainc(b, a, rest), _log_beta_below, rest, b, a)

    def upper_near_zero(x: Array, a: Array, b: Array) -> Array:
        return -sp.ndtri(sp.betaincc(a, b, x))

    x, rest = np.clip(x, 0, 1), np.clip(rest, 0, 1)
    flip = x > rest  # work with whichever of the two keeps its digits
    x, rest = np.where(flip, rest, x), np.where(flip, x, rest)
    a, b = np.where(flip, b, a), np.where(flip, a, b)
    below = sp.betainc(a, b, x)
    z = patch(_tail_score(below, _log_beta_below, x, a, b), below > 0.999, upper, rest, b, a)
    z = patch(z, (below > 0.999) & (x < 1e-5) & (z < 35), upper_near_zero, x, a, b)
    return np.where(flip, -z, z)


def beta_quantile(z: Array, a: Array, b: Array) -> Array:
    def score(x: Array, a: Array, b: Array) -> Array:
        return beta_score(x, 1 - x, a, b)

    x, tail = np.full_like(z, np.nan), sp.ndtr(-np.abs(z))
    patch(x, z <= 0, sp.betaincinv, a, b, tail)
    patch(x, z > 0, sp.betainccinv, a, b, tail)
    return _invert(x, np.abs(z) < 8, score, 0.0, 1.0, z, a, b)


def _log_complement(log_p: Array) -> Array:
    return np.where(log_p < -1, np.log1p(-np.exp(log_p)), np.log(-np.expm1(log_p)))


def kumaraswamy_score(x: Array, a: Array, b: Array) -> Array:
    power = a * np.log(np.clip(x, 0, 1))
    above = b * _log_complement(power)
    return from_tails(np.where(power < -400, power + np.log(b), _log_complement(above)), above)


def kumaraswamy_quantile(z: Array, a: Array, b: Array) -> Array:
    power = np.where(z < -28, sp.log_ndtr(z) - np.log(b), _log_complement(sp.log_ndtr(-z) / b))
    return np.exp(power / a)


def student_score(x: Array, df: Array) -> Array:
    def log_tail(x: Array, df: Array) -> Array:
        # Past 1e100 the tail is a pure power, and the square of x would overflow.
        near = np.minimum(np.abs(x), 1e100)
        log_near = _log_beta_below(df / (df + near**2), df / 2, np.full_like(df, 0.5)) - _LOG2
        return log_near - df * np.log(np.abs(x) / near)

    return -np.sign(x) * _tail_score(sp.stdtr(df, -np.abs(x)), log_tail, x, df)


def student_quantile(z: Array, df: Array) -> Array:
    size = np.abs(z)
    x = np.abs(sp.stdtrit(df, sp.ndtr(-size)))
    return np.sign(z) * _invert(x, (size < 6) & (x < 1e90), student_score, 0.0, LARGEST, size, df)


def _symmetric(log_above: Function, inverse: Function) -> tuple[Function, Function]:
    return (
        lambda x: -np.sign(x) * sp.ndtri_exp(log_above(np.abs(x))),
        lambda z: np.sign(z) * inverse(sp.log_ndtr(-np.abs(z))),
    )


laplace = _symmetric(lambda x: -x - _LOG2, lambda tail: -tail - _LOG2)
logistic = _symmetric(lambda x: -np.logaddexp(0, x), lambda tail: np.log1p(-np.exp(tail)) - tail)
cauchy = _symmetric(
    lambda x: np.log(np.arctan2(1, x) / np.pi), lambda tail: 1 / np.tan(np.pi * np.exp(tail))
)


def exponential_score(x: Array) -> Array:
    x = np.maximum(x, 0)
    return from_tails(np.log(-np.expm1(-x)), -x)


def exponential_quantile(z: Array) -> Array:
    return -sp.log_ndtr(-z)


def gumbel_score(x: Array) -> Array:
    log_below = -np.exp(-x)
    return from_tails(log_below, np.where(x > 40, -x, np.log(-np.expm1(log_below))))


def gumbel_quantile(z: Array) -> Array:
    return patch(-np.log(-sp.log_ndtr(z)), z > 9, exponential_quantile, z)


def half_normal_score(x: Array) -> Array:
    x = np.maximum(x, 0)
    return from_tails(np.log(sp.erf(x / np.sqrt(2))), _LOG2 + sp.log_ndtr(-x))


def half_normal_quantile(z: Array) -> Array:
    upper = -sp.ndtri_exp(sp.log_ndtr(-z) - _LOG2)
    return np.where(z < 0, np.sqrt(2) * sp.erfinv(sp.ndtr(z)), upper)


def half_cauchy_score(x: Array) -> Array:
    x = np.maximum(x, 0)
    return from_tails(np.log(np.arctan(x) * 2 / np.pi), np.log(np.arctan2(1, x) * 2 / np.pi))


def half_cauchy_quantile(z: Array) -> Array:
    x = np.tan(np.pi / 2 * sp.ndtr(-np.abs(z)))
    return np.where(z < 0, x, 1 / x)


def inflate(z: Array, side: Array, logit: Array) -> Array:
    """The score after adding an atom of log odds `logit` below (`side` 1) or above (-1) it."""
    near, far = (sp.log_expit(-logit) + sp.log_ndtr(s * z) for s in (side, -side))
    return side * from_tails(np.logaddexp(near, sp.log_expit(logit)), far)


def deflate(z: Array, side: Array, logit: Array) -> Array:
    """The inverse of `inflate`."""
    near, atom = sp.log_ndtr(side * z), sp.log_expit(logit)
    tails = _log_minus(near, np.minimum(atom, near * (1 + 1e-15))), sp.log_ndtr(-side * z)
    return side * from_tails(*(tail - sp.log_expit(-logit) for tail in tails))
