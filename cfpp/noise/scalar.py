"""Each scalar family as a `Law`: a map from values to normal scores, and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyro.distributions as pd
import torch
import torch.distributions as td
from scipy import special as sp
from torch import Tensor
from torch.nn.functional import logsigmoid

from cfpp.batching import elementwise
from cfpp.errors import NoiseError
from cfpp.noise import special
from cfpp.noise.families import (
    Distribution,
    family,
    has_own,
    limits,
    log_odds,
    log_probs,
    unwrap,
)
from cfpp.noise.solve import LARGEST, solve

Map = Callable[[Tensor], Tensor]

# A bare CDF has few digits left in a tail of 1e-12, so scores beyond this are not trusted.
_CDF_REACH = 7.0


class Frame(NamedTuple):
    """A law as `loc + scale * standard`, where the standard law may have shape parameters."""

    standard: object
    loc: Tensor | float
    scale: Tensor
    shape: tuple[Tensor, ...]


@dataclass(frozen=True)
class Law:
    score: Map  # the normal score of P(X <= x)
    quantile: Map  # the smallest x whose score reaches z
    below: Map | None = None  # the normal score of P(X < x), for a law with atoms
    frame: Frame | None = None

    def to_noise(self, value: Tensor, fresh: Tensor) -> Tensor:
        """The score of a value. An atom covers a range of scores, and `fresh` picks one."""
        high = self.score(value)
        if self.below is None:
            return high
        return elementwise(special.truncated_normal, self.below(value), high, fresh)


def _log_ndtr(z: Tensor) -> Tensor:
    return elementwise(sp.log_ndtr, z)


def _from_tails(log_below: Tensor, log_above: Tensor) -> Tensor:
    return elementwise(special.from_tails, log_below, log_above)


def _scaled(
    score: special.Function,
    quantile: special.Function,
    loc: Tensor | float,
    scale: Tensor,
    *shape: Tensor,
) -> Law:
    return Law(
        lambda x: elementwise(score, (x - loc) / scale, *shape),
        lambda z: loc + scale * elementwise(quantile, z, *shape),
        frame=Frame(score, loc, scale, shape),
    )


def _whole(score: Map, quantile: Map) -> Law:
    return Law(lambda k: score(k.round()), quantile, lambda k: score(k.round() - 1))


def _count(score: special.Function, quantile: special.Function, *args: Tensor | float) -> Law:
    return _whole(lambda k: elementwise(score, k, *args), lambda z: elementwise(quantile, z, *args))


def _normal(d: Distribution) -> Law:
    return Law(
        lambda x: (x - d.loc) / d.scale,
        lambda z: d.loc + d.scale * z,
        frame=Frame(td.Normal, d.loc, d.scale, ()),
    )


def _inverse_gamma_score(x: special.Array, a: special.Array) -> special.Array:
    return -special.gamma_score(1 / x.clip(min=0), a)


def _inverse_gamma_quantile(z: special.Array, a: special.Array) -> special.Array:
    return 1 / special.gamma_quantile(-z, a)


def _beta(a: Tensor | float, b: Tensor) -> Law:
    return Law(
        lambda x: elementwise(special.beta_score, x, 1 - x, a, b),
        lambda z: elementwise(special.beta_quantile, z, a, b),
    )


def _kumaraswamy(d: Distribution) -> Law:
    base = _beta(1.0, d.concentration0)
    return Law(
        lambda x: base.score(x.clamp(min=0) ** d.concentration1),
        lambda z: base.quantile(z) ** (1 / d.concentration1),
    )


def binomial(count: Tensor, logit: Tensor) -> Law:
    return _count(special.binomial_score, special.binomial_quantile, count, logit)


def _negative_binomial(failures: Tensor | float, logit: Tensor) -> Law:
    return _count(
        special.negative_binomial_score, special.negative_binomial_quantile, failures, logit
    )


def _bernoulli(d: Distribution) -> Law:
    logit = log_odds(d)
    edge = _from_tails(logsigmoid(-logit), logsigmoid(logit))
    return _whole(
        lambda k: torch.where(k < 0, -torch.inf, torch.where(k < 1, edge, torch.inf)),
        lambda z: (z > edge).double(),
    )


def finite(log_masses: Tensor, values: Tensor | None = None) -> Law:
    """The law of increasing `values` (by default 0, 1, ...), with masses along the last axis."""
    points = torch.arange(log_masses.shape[-1]).double() if values is None else values
    below = log_masses.logcumsumexp(-1)[..., :-1]
    above = log_masses.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:]
    end = torch.full_like(log_masses[..., :1], torch.inf)
    edges = torch.cat([_from_tails(below, above), end], -1)

    def last_edge(passed: Tensor) -> Tensor:
        return torch.where(passed, edges, -torch.inf).amax(-1)

    return Law(
        lambda x: last_edge(points <= x.unsqueeze(-1)),
        lambda z: points[(edges < z.unsqueeze(-1)).sum(-1)],
        lambda x: last_edge(points < x.unsqueeze(-1)),
    )


def _zero_inflated(d: Distribution) -> Law:
    base = law(d.base_dist)
    if not hasattr(d.base_dist.support, "lower_bound"):
        raise NoiseError("a zero-inflated distribution needs a base that is never negative")
    given_logits = next(n for n in vars(d) if n in ("gate", "gate_logits")) == "gate_logits"
    log_open = logsigmoid(-d.gate_logits) if given_logits else (-d.gate).log1p()

    def inflate(z: Tensor) -> Tensor:
        return -elementwise(sp.ndtri_exp, log_open + _log_ndtr(-z))

    def score(x: Tensor) -> Tensor:
        return torch.where(x < 0, -torch.inf, inflate(base.score(x)))

    def below(x: Tensor) -> Tensor:
        # Without atoms of its own the base gives the narrowest range that holds its score.
        edge = inflate(base.below(x)) if base.below else score(x) - 1e-15 * (1 + score(x).abs())
        return torch.where(x <= 0, -torch.inf, edge)

    def quantile(z: Tensor) -> Tensor:
        log_above = _log_ndtr(-z) - log_open
        closed = log_above >= 0
        inner = torch.where(closed, 0.0, -elementwise(sp.ndtri_exp, log_above))
        return torch.where(closed, 0.0, base.quantile(inner))

    return Law(score, quantile, below)


def _mixture(d: Distribution) -> Law:
    parts, log_weights = law(d.component_distribution), log_probs(d.mixture_distribution)
    whole = d.component_distribution.support.is_discrete

    def mixed(part_score: Map) -> Map:
        def score(x: Tensor) -> Tensor:
            z = part_score(x.unsqueeze(-1))
            return _from_tails(*((log_weights + _log_ndtr(s)).logsumexp(-1) for s in (z, -z)))

        return score

    def quantile(z: Tensor) -> Tensor:
        ends = parts.quantile(z.unsqueeze(-1))
        return solve(mixed(parts.score), z, ends.amin(-1) - int(whole), ends.amax(-1), whole=whole)

    if parts.below and not whole:
        raise NoiseError("the components of a mixture must be all continuous or all discrete")
    return Law(mixed(parts.score), quantile, parts.below and mixed(parts.below))


def _folded(d: Distribution) -> Law:
    base = law(d.base_dist)

    def score(x: Tensor) -> Tensor:
        left, right = base.score(-x.clamp(min=0)), base.score(x.clamp(min=0))
        log_above = torch.logaddexp(_log_ndtr(left), _log_ndtr(-right))
        # The mass between -x and x, as a difference within whichever tail is smaller.
        flip = left + right > 0
        inner = _log_ndtr(torch.where(flip, -right, left))
        outer = _log_ndtr(torch.where(flip, -left, right))
        return _from_tails(outer + (-(inner - outer).expm1()).log(), log_above)

    return Law(score, lambda z: solve(score, z, z * 0, z * 0 + LARGEST, whole=False))


def _transformed(d: Distribution) -> Law:
    base, transform = law(d.base_dist), td.ComposeTransform(d.transforms)
    if not transform.bijective or base.below:
        raise NoiseError("its transform is not one-to-one and continuous")
    try:
        sign = transform.sign
    except NotImplementedError:
        raise NoiseError("its transform does not say whether it is increasing") from None
    low, high = limits(d.support)
    return Law(
        lambda x: sign * base.score(transform.inv(torch.minimum(torch.maximum(x, low), high))),
        lambda z: transform(base.quantile(sign * z)),
    )


def _enumerated(d: Distribution) -> Law:
    values = d.enumerate_support(expand=False)
    ordered, order = values.flatten().double().sort()
    return finite(d.log_prob(values).double().movedim(0, -1)[..., order].log_softmax(-1), ordered)


def _from_cdf(d: Distribution) -> Law:
    low, high = limits(d.support)
    whole = d.support.is_discrete

    def score(x: Tensor) -> Tensor:
        inside = d.cdf(torch.minimum(torch.maximum(x, low), high)).double().clamp(0, 1)
        return torch.where(x < low, -torch.inf, torch.special.ndtri(inside))

    def trusted(x: Tensor) -> Tensor:
        z = score(x)
        return torch.where(z.abs() < _CDF_REACH, z, torch.nan)

    def quantile(z: Tensor) -> Tensor:
        z = torch.where(z.abs() < _CDF_REACH, z, torch.nan).expand(
            torch.broadcast_shapes(z.shape, d.batch_shape)
        )
        start = (low - int(whole)).clamp(min=-LARGEST)
        return solve(score, z, start, high.clamp(max=LARGEST), whole=whole)

    found = _whole(score, quantile)
    return found if whole else replace(found, score=trusted, below=None)


_LAWS: dict[type, Callable[[Distribution], Law]] = {
    td.Normal: _normal,
    td.StudentT: lambda d: _scaled(
        special.student_score, special.student_quantile, d.loc, d.scale, d.df
    ),
    td.Cauchy: lambda d: _scaled(*special.cauchy, d.loc, d.scale),
    td.Laplace: lambda d: _scaled(*special.laplace, d.loc, d.scale),
    pd.Logistic: lambda d: _scaled(*special.logistic, d.loc, d.scale),
    td.Gumbel: lambda d: _scaled(special.gumbel_score, special.gumbel_quantile, d.loc, d.scale),
    td.Uniform: lambda d: _scaled(special.uniform_score, sp.ndtr, d.low, d.high - d.low),
    td.Exponential: lambda d: _scaled(
        special.exponential_score, special.exponential_quantile, 0.0, 1 / d.rate
    ),
    td.HalfNormal: lambda d: _scaled(
        special.half_normal_score, special.half_normal_quantile, 0.0, d.scale
    ),
    td.HalfCauchy: lambda d: _scaled(
        special.half_cauchy_score, special.half_cauchy_quantile, 0.0, d.scale
    ),
    td.Gamma: lambda d: _scaled(
        special.gamma_score, special.gamma_quantile, 0.0, 1 / d.rate, d.concentration
    ),
    **dict.fromkeys(
        (td.InverseGamma, pd.InverseGamma),
        lambda d: _scaled(
            _inverse_gamma_score, _inverse_gamma_quantile, 0.0, d.rate, d.concentration
        ),
    ),
    td.Beta: lambda d: _beta(d.concentration1, d.concentration0),
    td.Kumaraswamy: _kumaraswamy,
    pd.FoldedDistribution: _folded,
    td.Bernoulli: _bernoulli,
    td.Categorical: lambda d: finite(log_probs(d)),
    td.Binomial: lambda d: binomial(d.total_count, log_odds(d)),
    pd.BetaBinomial: lambda d: _count(
        special.beta_binomial_score,
        special.beta_binomial_quantile,
        d.total_count,
        d.concentration1,
        d.concentration0,
    ),
    td.Poisson: lambda d: _count(special.poisson_score, special.poisson_quantile, d.rate),
    td.NegativeBinomial: lambda d: _negative_binomial(d.total_count, log_odds(d)),
    pd.GammaPoisson: lambda d: _negative_binomial(d.concentration, -d.rate.double().log()),
    td.Geometric: lambda d: _negative_binomial(1.0, -log_odds(d)),
    pd.ZeroInflatedDistribution: _zero_inflated,
    td.MixtureSameFamily: _mixture,
    td.TransformedDistribution: _transformed,
}


def is_plain_transform(dist: Distribution) -> bool:
    """Whether `dist` is a transformed distribution that has no rule of its own."""
    return family(dist, _LAWS) is td.TransformedDistribution


def law(dist: Distribution) -> Law:
    """The law of a scalar distribution: by its family, else by its finite support or its CDF."""
    if dist.event_shape:
        raise NoiseError(f"{type(dist).__name__} is not a scalar distribution")
    dist = unwrap(dist)
    known = family(dist, _LAWS)
    if known:
        return _LAWS[known](dist)
    if dist.has_enumerate_support:
        return _enumerated(dist)
    if has_own(dist, "cdf"):
        return _from_cdf(dist)
    raise NoiseError(f"{type(dist).__name__} has neither a CDF nor a finite support")
