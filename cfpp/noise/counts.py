"""Normal scores, quantiles and noise of the laws of counts, on flat NumPy arrays.

Inverting a CDF is slow, so probabilities are added up, each from the one before. Far tails and near
ties are left to the scores.
"""

from abc import ABC, abstractmethod

import numpy as np
import torch
from scipy import special as sp

from cfpp.compiling.unbatched import shortcut
from cfpp.noise import special
from cfpp.noise.solve import LARGEST
from cfpp.noise.special import Array, from_tails, normal_cdf, patch

_BLOCK = 2**14  # elements that are scanned together, so that they stay in the cache
_STRIDE = 8  # steps of a scan, after which the elements that are done are dropped
_MAX_STEPS = 256  # of a scan
_SMALL = 40  # a count that is reached from zero sooner than by a CDF
_TIE = 1e-9  # a probability this close to a step of the CDF is left to the scores


def _within(z: Array, k: Array, top: Array | float = np.inf) -> Array:
    return np.where(k < 0, -np.inf, np.where(k >= top, np.inf, z))


def _ndtri(p: Array) -> Array:
    return torch.special.ndtri(torch.from_numpy(p)).numpy()


class Count(ABC):
    """A family. Its public methods take its parameters last; the others take `_terms`."""

    quick_cdf = True

    @abstractmethod
    def score(self, k: Array, *parameters: Array) -> Array:
        """The normal score of P(X <= k)."""

    @abstractmethod
    def _moments(self, *parameters: Array) -> tuple[Array, Array, Array | float]:
        """The mean, the variance and the largest value."""

    @abstractmethod
    def _log_first(self, *parameters: Array) -> Array:
        """log P(0)."""

    def _log_mass(self, k: Array, *parameters: Array) -> Array:
        """log P(k) / P(0), for a family with a quick CDF."""
        raise NotImplementedError

    def _terms(self, *parameters: Array) -> list[Array]:
        return list(parameters)

    @abstractmethod
    def _ratio(self, k: Array | int, *terms: Array) -> Array:
        """P(k + 1) / P(k)."""

    def _at(self, k: Array, *parameters: Array) -> Array:
        """P(X <= k) and P(k), or NaN."""
        if not self.quick_cdf:
            return np.full((2, len(k)), np.nan)
        log_mass = self._log_first(*parameters) + self._log_mass(k, *parameters)
        return np.stack([normal_cdf(self.score(k, *parameters)), np.exp(log_mass)])

    def _scan(self, start: Array | int, gap: Array, mass: Array, terms: list[Array]) -> Array:
        """The steps from `start` until `gap` is used up. NaN at a tie, or if they are too many."""
        steps, left = np.full(len(gap), np.nan), np.arange(len(gap))
        for done in range(0, _MAX_STEPS, _STRIDE):
            gaps = np.empty((_STRIDE + 1, len(left)))
            gaps[0] = gap
            for i in range(_STRIDE):
                mass *= self._ratio(start + (done + i), *terms)
                np.subtract(gaps[i], mass, out=gaps[i + 1])
            past, near = (
                np.add.reduce((gaps[:-1] > edge).view(np.uint8), dtype=np.uint8)
                for edge in (_TIE, -_TIE)
            )
            steps[left] = np.where((past == near) & (past < _STRIDE), past + float(done), np.nan)
            keep = np.flatnonzero(past == _STRIDE)
            if not keep.size:
                break
            left, gap, mass = left[keep], gaps[-1][keep], mass[keep]
            start = start if isinstance(start, int) else start[keep]
            terms = [a[keep] for a in terms]
        return steps

    def _from_zero(self, z: Array, *parameters: Array) -> Array:
        mass = np.exp(self._log_first(*parameters))
        steps = self._scan(0, normal_cdf(z) - mass, mass.copy(), self._terms(*parameters))
        return np.where(mass > 1e-250, steps, np.nan)

    def _from_guess(self, z: Array, *parameters: Array) -> Array:
        """Starts just below the quantile of a gamma law with the same three moments."""
        mean, variance, top = self._moments(*parameters)
        sd = np.sqrt(variance)
        skew = (2 * variance / mean - 1) / sd
        bend = z - skew / 6
        guess = mean + sd * bend * (1 + skew * bend / 6 + (skew * bend) ** 2 / 108)
        start = np.clip(np.floor(guess - 1 - np.minimum(0.02 * sd * skew**2, 100)), 0, top)
        below, mass = self._at(start, *parameters)
        gap = normal_cdf(z) - below
        scanned = start + self._scan(start, gap, mass.copy(), self._terms(*parameters))
        return np.where(
            ((gap + mass > _TIE) | (start == 0)) & np.isfinite(gap + mass), scanned, np.nan
        )

    def _searched(self, z: Array, *parameters: Array) -> Array:
        # Cantelli's inequality brackets the quantile.
        mean, variance, top = self._moments(*parameters)
        odds = np.exp(np.minimum((sp.log_ndtr(z) - sp.log_ndtr(-z)) / 2, 600))
        low = np.fmax(np.floor(mean - np.sqrt(variance) / odds) - 1, -1)
        high = np.fmin(np.ceil(mean + np.sqrt(variance) * odds), top)
        return special.search(self.score, z, low, high, *parameters, whole=True)

    def quantile(self, z: Array, *parameters: Array) -> Array:
        result, mean = np.full_like(z, np.nan), self._moments(*parameters)[0]
        for start in range(0, len(z), _BLOCK):
            block, size, *given = (
                a[start : start + _BLOCK] for a in (result, mean, z, *parameters)
            )
            plain = np.abs(given[0]) < 5
            small = plain & (size < (_SMALL if self.quick_cdf else _MAX_STEPS / 2))
            patch(block, small, self._from_zero, *given)
            patch(block, plain & ~small & (size < 1e5), self._from_guess, *given)
        return patch(result, np.isnan(result) & ~np.isnan(z + mean), self._searched, z, *parameters)

    def _summed(self, k: Array, *parameters: Array) -> Array:
        """`_at`, from zero. Sorted by `k`, the elements that a step concerns are together."""
        order = k.astype(np.uint8).argsort(kind="stable")
        mass, terms = np.exp(self._log_first(*parameters)), self._terms(*parameters)
        sound, mass, terms = mass > 1e-250, mass[order], [a[order] for a in terms]
        below = mass.copy()
        for j, first in enumerate(np.bincount(k.astype(np.intp)).cumsum()[:-1].tolist()):
            mass[first:] *= self._ratio(j, *(a[first:] for a in terms))
            below[first:] += mass[first:]
        sums = np.empty((2, len(k)))
        sums[0, order], sums[1, order] = below, mass
        return sums if sound.all() else np.where(sound, sums, np.nan)

    def _plain_noise(self, k: Array, fresh: Array, *parameters: Array) -> Array:
        """NaN where a sum of probabilities has too few digits to place the value."""
        whole = (k >= 0) & (k == np.floor(k))
        small = whole & (k < 2 * _SMALL)
        sums = np.full((2, len(k)), np.nan)
        for chosen, way in ((small, self._summed), (whole & ~small & (k < 1e5), self._at)):
            if chosen.any():
                selected = slice(None) if chosen.all() else chosen
                sums[:, selected] = way(*(a[selected] for a in (k, *parameters)))
        (below, mass), share = sums, normal_cdf(-fresh)
        p = below - share * mass
        sound = (np.minimum(share, 1 - share) * mass > _TIE * below) & (p < 0.9999)
        return np.where(sound & (p > 1e-3 * below + 1e-250), _ndtri(p), np.nan)

    def _careful_noise(self, k: Array, fresh: Array, *parameters: Array) -> Array:
        low, high = (self.score(j, *parameters) for j in (np.ceil(k) - 1, np.floor(k)))
        return special.truncated_normal(low, high, fresh)

    def noise(self, k: Array, fresh: Array, *parameters: Array) -> Array:
        """A score among those of the value `k`, at the quantile `fresh`."""
        given = k, fresh, *parameters
        z = np.empty_like(k)
        for block in (slice(start, start + _BLOCK) for start in range(0, len(k), _BLOCK)):
            z[block] = self._plain_noise(*(a[block] for a in given))
        return patch(z, np.isnan(z), self._careful_noise, *given)


class _Poisson(Count):
    """The Poisson distribution, given its rate."""

    def score(self, k: Array, *parameters: Array) -> Array:
        return _within(-special.gamma_score(parameters[0], np.maximum(k, 0) + 1), k)

    def _moments(self, *parameters: Array) -> tuple[Array, Array, float]:
        return parameters[0], parameters[0], LARGEST

    def _log_first(self, *parameters: Array) -> Array:
        return -parameters[0]

    def _log_mass(self, k: Array, *parameters: Array) -> Array:
        return k * np.log(parameters[0]) - sp.gammaln(k + 1)

    def _ratio(self, k: Array | int, *terms: Array) -> Array:
        return terms[0] * (1 / (k + 1))


class _Trials(Count):
    """A count of successes in trials that each have a given log odds."""

    def _ratio(self, k: Array | int, *terms: Array) -> Array:
        first, change = terms
        return (first + k * change) * (1 / (k + 1))


class _Binomial(_Trials):
    """The binomial distribution, given its trials and log odds."""

    def score(self, k: Array, *parameters: Array) -> Array:
        n, logit = parameters
        p, q = sp.expit(logit), sp.expit(-logit)
        return _within(special.beta_score(q, p, np.maximum(n - k, 1), np.maximum(k, 0) + 1), k, n)

    def _moments(self, *parameters: Array) -> tuple[Array, Array, Array]:
        n, logit = parameters
        mean = n / (1 + np.exp(-logit))
        return mean, mean / (1 + np.exp(logit)), n

    def _log_first(self, *parameters: Array) -> Array:
        n, logit = parameters
        return np.where(n == 0, 0, n * sp.log_expit(-logit))

    def _log_mass(self, k: Array, *parameters: Array) -> Array:
        n, logit = parameters
        return k * logit - np.log1p(n) - sp.betaln(k + 1, n - k + 1)

    def _terms(self, *parameters: Array) -> list[Array]:
        odds = np.exp(parameters[1])
        return [parameters[0] * odds, -odds]


class _NegativeBinomial(_Trials):
    """The negative binomial distribution of the successes before `r` failures."""

    def score(self, k: Array, *parameters: Array) -> Array:
        r, logit = parameters
        z = special.beta_score(sp.expit(-logit), sp.expit(logit), r, np.maximum(k, 0) + 1)
        return _within(z, k, np.where(r == 0, 0, np.inf))

    def _moments(self, *parameters: Array) -> tuple[Array, Array, float]:
        odds = np.exp(parameters[1])
        return parameters[0] * odds, parameters[0] * odds * (1 + odds), LARGEST

    def _log_first(self, *parameters: Array) -> Array:
        return -parameters[0] * torch.from_numpy(parameters[1]).exp().log1p_().numpy()

    def _log_mass(self, k: Array, *parameters: Array) -> Array:
        r, logit = parameters
        return k * sp.log_expit(logit) - np.log(k + r) - sp.betaln(k + 1, r)

    def _terms(self, *parameters: Array) -> list[Array]:
        p = torch.from_numpy(parameters[1]).sigmoid().numpy()
        return [parameters[0] * p, p]


class _BetaBinomial(Count):
    """The beta-binomial distribution, whose CDF has no closed form."""

    quick_cdf = False

    def score(self, k: Array, *parameters: Array) -> Array:
        """Sums every probability, relative to that of 0, in blocks that bound the memory."""
        below, above = np.where(k >= 0, 0, -np.inf), np.where(k >= 0, -np.inf, 0)
        last, top = np.zeros_like(k), int(np.nan_to_num(parameters[0]).max(initial=0))
        block = 1 + 2**16 // (1 + k.size)
        for start in range(0, top, block):
            j = np.arange(start, min(start + block, top))[:, None]
            masses = last + np.log(self._ratio(j, *parameters)).cumsum(0)
            for total, side in ((below, j + 1 <= k), (above, j + 1 > k)):
                part = np.logaddexp.reduce(masses, where=side, initial=-np.inf)
                np.logaddexp(total, part, out=total)
            last = masses[-1]
        return from_tails(sp.log_expit(below - above), sp.log_expit(above - below))

    def _moments(self, *parameters: Array) -> tuple[Array, Array, Array]:
        n, a, b = parameters
        mean = n * a / (a + b)
        return mean, mean * b * (a + b + n) / ((a + b) * (a + b + 1)), n

    def _log_first(self, *parameters: Array) -> Array:
        n, a, b = parameters
        # With huge concentrations this difference has too few digits, so the scores take over.
        return np.where(a + b < 1e4, sp.betaln(a, n + b) - sp.betaln(a, b), -np.inf)

    def _ratio(self, k: Array | int, *terms: Array) -> Array:
        n, a, b = terms
        return np.where(k < n, (n - k) * (k + a) / ((k + 1) * (n - k - 1 + b)), 0)


POISSON, BINOMIAL = _Poisson(), _Binomial()
NEGATIVE_BINOMIAL, BETA_BINOMIAL = _NegativeBinomial(), _BetaBinomial()


def bernoulli_score(k: Array, logit: Array) -> Array:
    return _within(from_tails(sp.log_expit(-logit), sp.log_expit(logit)), k, 1)


def bernoulli_quantile(z: Array, logit: Array) -> Array:
    def careful(z: Array, logit: Array) -> Array:
        return z > bernoulli_score(np.zeros_like(z), logit)

    above, p = normal_cdf(-z), torch.from_numpy(logit).sigmoid().numpy()
    tie = np.abs(above - p) <= _TIE * p + special.UNDERFLOW
    return patch((above < p).astype(float), tie, careful, z, logit)


def bernoulli_noise(k: Array, fresh: Array, logit: Array) -> Array:
    """`truncated_normal` over the scores of `k`, which span one whole tail."""

    def careful(k: Array, fresh: Array, logit: Array) -> Array:
        low, high = (bernoulli_score(j, logit) for j in (np.ceil(k) - 1, np.floor(k)))
        return special.truncated_normal(low, high, fresh)

    sign = 1 - 2 * k
    share = normal_cdf(sign * fresh)
    tail = share * torch.from_numpy(-sign * logit).sigmoid_().numpy()
    plain = (tail > special.UNDERFLOW) & (share < 0.9999) & (np.abs(sign) == 1)
    return patch(sign * _ndtri(tail), ~plain, careful, k, fresh, logit)


def _in_c(family: Count, parameters: str, *terms: str) -> None:
    """`terms` are P(0) and the two terms of the ratio, from the parameters, which are letters."""

    def formulas(first: int) -> list[str]:
        return [
            t.format_map({k: f"{{{first + i}}}" for i, k in enumerate(parameters)}) for t in terms
        ]

    n = len(parameters)
    rest = ", ".join(f"{{{n + i}}}" for i in range(1, 5))
    shortcut(family.quantile, _UPPER.format("-{0}"), *formulas(1), f"count_at({rest})")
    rest = ", ".join(f"{{{n + i}}}" for i in range(2, 6))
    steps = f"count_share({{0}}, {rest})", f"ndtri({{{n + 6}}})"
    shortcut(family.noise, _UPPER.format("{1}"), *formulas(2), *steps)


_UPPER = ".5 * erfc({} * .70710678118654752)"  # the normal law's upper tail
_in_c(POISSON, "r", "exp(-{r})", "{r}", "0.")
_in_c(BINOMIAL, "nl", "exp({n} * log_sigmoid(-{l}))", "{n} * exp({l})", "-exp({l})")
_in_c(NEGATIVE_BINOMIAL, "rl", "exp({r} * log_sigmoid(-{l}))", "{r} * sigmoid({l})", "sigmoid({l})")
shortcut(
    bernoulli_quantile,
    _UPPER.format("{0}") + " / sigmoid({1})",
    "(fabs({2} - 1) > 1e-9) & (fabs({0}) < 30) ? ({2} < 1 ? 1. : 0.) : NAN",
)
shortcut(
    bernoulli_noise,
    _UPPER.format("(2 * {0} - 1) * {1}") + " * sigmoid((2 * {0} - 1) * {2})",
    "({3} > 1e-280) & ({3} < 1 - 1e-6) & ({0} * (1 - {0}) == 0) ? {3} : NAN",
    "(1 - 2 * {0}) * ndtri({4})",
)
