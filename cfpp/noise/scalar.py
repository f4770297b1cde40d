"""Each scalar family as a `Law`: a map from values to normal scores, and back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import pyro.distributions as pd
import torch
import torch.distributions as td
from scipy import special as sp
from torch import Tensor

from cfpp.compiling.unbatched import anywhere, elementwise
from cfpp.errors import NoiseError
from cfpp.noise import compiled_scores, counts, special
from cfpp.noise.families import (
    Distribution,
    family,
    has_own,
    limits,
    log_odds,
    log_probs,
    support_of,
    unwrap,
    widened,
    within,
)
from cfpp.noise.hurdle import Hurdle
from cfpp.noise.solve import solve

Map = Callable[[Tensor], Tensor]

# A bare CDF has few digits left in a tail of 1e-12, so scores beyond this are not trusted.
_CDF_REACH = 7.0

compiled_scores.register()


class Frame(NamedTuple):
    """A law as `loc + scale * standard`, where the standard law may have shape parameters."""

    standard: object
    loc: Tensor | float
    scale: Tensor
    shape: tuple[Tensor, ...]


@dataclass(frozen=True)
class Law:
    """A scalar distribution as maps between its values and standard normal scores."""

    score: Map  # the normal score of P(X <= x)
    quantile: Map  # the smallest x whose score reaches z
    below: Map | None = None  # the normal score of P(X < x), for a law with atoms
    covers: Map | None = None  # whether x is in the continuous part, for a law that has one
    whole: bool = False  # whether all its values are integers
    frame: Frame | None = None
    quick_noise: Callable[[Tensor, Tensor], Tensor] | None = None  # `to_noise`, but cheaper
    # `score`, but with no work spent outside a mask, where its result means nothing.
    score_within: Callable[[Tensor, Tensor], Tensor] | None = None

    def to_noise(self, value: Tensor, fresh: Tensor) -> Tensor:
        """The score of a value. An atom covers a range of scores, and `fresh` picks one."""
        if self.quick_noise:
            return self.quick_noise(value, fresh)
        high = self.score(value)
        exact = torch.where(self.covers(value), high, torch.nan) if self.covers else torch.nan
        if self.below is None:
            return torch.as_tensor(exact)
        low = self.below(value)
        return torch.where(
            low < high, elementwise(special.truncated_normal, low, high, fresh), exact
        )


def _log_ndtr(z: Tensor) -> Tensor:
    return elementwise(sp.log_ndtr, z)


def _from_tails(log_below: Tensor, log_above: Tensor) -> Tensor:
    return elementwise(special.from_tails, log_below, log_above)


def _root(score: Map, z: Tensor, low: Tensor, high: Tensor, *, whole: bool) -> Tensor:
    """A quantile by search, with the gradient of an implicit function, not that of the search."""
    with torch.no_grad():
        x = solve(score, z, low, high, whole=whole)
        if whole:
            return x
        step = 1e-7 * torch.where(low < 0, x.abs().clamp(min=1e-3), x)
        run = (2 * step / (score(x + step) - score(x - step))).nan_to_num(0, 0, 0)
    miss = (score(x) - z).nan_to_num(0, 0, 0)
    return x - (miss - miss.detach()) * run


def _scaled(
    score: special.Function,
    quantile: special.Function,
    loc: Tensor | float,
    scale: Tensor,
    *shape: Tensor,
) -> Law:
    def score_within(x: Tensor, mask: Tensor) -> Tensor:
        return elementwise(score, torch.where(mask, (x - loc) / scale, torch.inf), *shape)

    return Law(
        lambda x: elementwise(score, (x - loc) / scale, *shape),
        lambda z: loc + scale * elementwise(quantile, z, *shape),
        frame=Frame(score, loc, scale, shape),
        score_within=score_within,
    )


def _whole(score: Map, quantile: Map) -> Law:
    return Law(
        lambda x: score(x.floor()),
        lambda z: quantile(z).detach(),
        lambda x: score(x.ceil() - 1),
        whole=True,
    )


def _count(
    score: special.Function,
    quantile: special.Function,
    noise: special.Function,
    *args: Tensor | float,
) -> Law:
    of_count = _whole(
        lambda k: elementwise(score, k, *args), lambda z: elementwise(quantile, z, *args)
    )
    return replace(of_count, quick_noise=lambda k, fresh: elementwise(noise, k, fresh, *args))


def _of_family(family: counts.Count, *args: Tensor | float) -> Law:
    return _count(family.score, family.quantile, family.noise, *args)


def _normal(d: Distribution) -> Law:
    return Law(
        lambda x: (x - d.loc) / d.scale,
        lambda z: d.loc + d.scale * z,
        frame=Frame(td.Normal, d.loc, d.scale, ()),
    )


def _uniform(d: Distribution) -> Law:
    """Each tail is measured from its own end, where it keeps its digits."""
    width = d.high - d.low

    def score(x: Tensor) -> Tensor:
        tail = elementwise(sp.ndtri, (torch.minimum(x - d.low, d.high - x) / width).clamp(min=0))
        return torch.where(x - d.low < d.high - x, tail, -tail)

    def quantile(z: Tensor) -> Tensor:
        inset = width * elementwise(sp.ndtr, torch.where(z < 0, z, -z))
        return torch.where(z < 0, d.low + inset, d.high - inset)

    return Law(score, quantile, frame=Frame(td.Uniform, d.low, width, ()))


def _beta(a: Tensor, b: Tensor) -> Law:
    return Law(
        lambda x: elementwise(special.beta_score, x, 1 - x, a, b),
        lambda z: elementwise(special.beta_quantile, z, a, b),
    )


def _kumaraswamy(d: Distribution) -> Law:
    a, b = d.concentration1, d.concentration0
    return Law(
        lambda x: elementwise(special.kumaraswamy_score, x, a, b),
        lambda z: elementwise(special.kumaraswamy_quantile, z, a, b),
    )


def binomial(count: Tensor, logit: Tensor) -> Law:
    return _of_family(counts.BINOMIAL, count, logit)


def _negative_binomial(failures: Tensor | float, logit: Tensor) -> Law:
    return _of_family(counts.NEGATIVE_BINOMIAL, failures, logit)


def _bernoulli(d: Distribution) -> Law:
    parts = counts.bernoulli_score, counts.bernoulli_quantile, counts.bernoulli_noise
    return _count(*parts, log_odds(d))


def finite(log_masses: Tensor, values: Tensor | None = None) -> Law:
    """The law of `values` (by default 0, 1, ...), with masses along the last axis."""
    points, whole = torch.arange(log_masses.shape[-1]).double(), True
    if values is not None:
        points, order = values.double().sort()
        log_masses = log_masses.gather(-1, order.expand(log_masses.shape)).log_softmax(-1)
        whole = not anywhere(points % 1 != 0)
    slack = 0.0 if whole else 1e-12 * points.abs().amax(-1, keepdim=True)  # for rounding
    below = log_masses.logcumsumexp(-1)[..., :-1]
    above = log_masses.flip(-1).logcumsumexp(-1).flip(-1)[..., 1:]
    end = torch.full_like(log_masses[..., :1], torch.inf)
    edges = torch.cat([_from_tails(below, above), end], -1)

    def last_edge(passed: Tensor) -> Tensor:
        return torch.where(passed, edges, -torch.inf).amax(-1)

    return Law(
        lambda x: last_edge(points - slack <= x.unsqueeze(-1)),
        lambda z: torch.where(edges < z.unsqueeze(-1), torch.inf, points).amin(-1),
        lambda x: last_edge(points + slack < x.unsqueeze(-1)),
        whole=whole,
    )


def _above_zero(count: Law, log_above: Tensor) -> Law:
    """The law of a count, given that it is not zero, which has the log probability `log_above`."""
    odds_of_zero = (-log_above.expm1()).log() - log_above

    def score(x: Tensor) -> Tensor:
        z = elementwise(special.deflate, count.score(x.clamp(min=1)), 1, odds_of_zero)
        return torch.where(x >= 1, z, -torch.inf)

    def quantile(z: Tensor) -> Tensor:
        return count.quantile(elementwise(special.inflate, z, 1, odds_of_zero)).clamp(min=1)

    return _whole(score, quantile)


def _hurdle(d: Distribution) -> Law:
    base = law(d.base_dist)
    positive = _above_zero(base, d.log_above_zero) if base.whole else base
    return _with_zeros(positive, d.gate_logits)


def _with_zeros(base: Law, gate: Tensor) -> Law:
    """A law with a further atom at zero, whose log odds are `gate`."""

    def score(x: Tensor) -> Tensor:
        return elementwise(special.inflate, base.score(x), torch.where(x >= 0, 1, -1), gate)

    def below(x: Tensor) -> Tensor:
        inner = (base.below or base.score)(x)
        return elementwise(special.inflate, inner, torch.where(x > 0, 1, -1), gate)

    def quantile(z: Tensor) -> Tensor:
        zero = torch.zeros((), dtype=torch.float64)
        positive, negative = z > score(zero), z <= below(zero)
        inner = elementwise(special.deflate, z, torch.where(positive, 1, -1), gate)
        is_zero = ~(positive | negative)
        return torch.where(is_zero, 0.0, base.quantile(torch.where(is_zero, 0.0, inner)))

    return Law(score, quantile, below, base.covers, base.whole)


def _mixture(d: Distribution) -> Law:
    parts, log_weights = law(d.component_distribution), log_probs(d.mixture_distribution)
    if parts.below and not parts.whole:
        raise NoiseError("the components of a mixture must be continuous, or have integer values")

    def mixed(part_score: Map) -> Map:
        def score(x: Tensor) -> Tensor:
            z = part_score(x.unsqueeze(-1))
            return _from_tails(*((log_weights + _log_ndtr(s)).logsumexp(-1) for s in (z, -z)))

        return score

    def quantile(z: Tensor) -> Tensor:
        ends = parts.quantile(z.detach().unsqueeze(-1))
        low = ends.amin(-1) - int(parts.whole)
        return _root(mixed(parts.score), z, low, ends.amax(-1), whole=parts.whole)

    def covers(x: Tensor) -> Tensor:
        assert parts.covers
        return (parts.covers(x.unsqueeze(-1)) & (log_weights > -torch.inf)).any(-1)

    if parts.below:
        return Law(mixed(parts.score), quantile, mixed(parts.below), whole=True)
    return Law(mixed(parts.score), quantile, covers=covers)


def _continuous(dist: Distribution) -> tuple[Law, Map]:
    marginal = law(dist)
    if marginal.below or not marginal.covers:
        raise NoiseError("its base is not continuous")
    return marginal, marginal.covers


def _folded(d: Distribution) -> Law:
    base, covers = _continuous(d.base_dist)

    def score(x: Tensor) -> Tensor:
        x = x.clamp(min=0)
        left, right = base.score(-x), base.score(x)
        # Close to 0 the two scores share their digits, and the density gives the mass between.
        close = right - left < 1e-6
        small = torch.where(close, x, 1.0)
        between = elementwise(special.log_between, left, right)
        log_below = torch.where(close, small.log() + d.log_prob(small / 2), between)
        return _from_tails(log_below, torch.logaddexp(_log_ndtr(left), _log_ndtr(-right)))

    def quantile(z: Tensor) -> Tensor:
        zero = z.new_zeros(d.batch_shape)
        return _root(score, z, zero, zero + torch.inf, whole=False)

    return Law(score, quantile, covers=lambda x: (x >= 0) & (covers(x) | covers(-x)))


def pull_back(transform: td.Transform, value: Tensor) -> Tensor:
    """The inverse of a transform, or NaN outside its range, where torch may clamp or reflect."""
    if isinstance(transform, td.ComposeTransform):
        for part in reversed(transform.parts):
            value = pull_back(part, value)
        return value
    inside = within(transform.codomain, value)
    try:
        inner = transform.inv(torch.where(inside, value, 0.5))  # splines raise at NaN
    except (NotImplementedError, KeyError):  # Pyro's flows raise KeyError
        raise NoiseError("its transform has no inverse") from None
    if transform.codomain.event_dim:
        inside = inside.flatten(-transform.codomain.event_dim).all(-1)
        inside = inside[(..., *[None] * transform.domain.event_dim)]
    return torch.where(inside, inner, torch.nan)


def direction(base: Distribution, transform: td.Transform) -> Tensor:
    """1 where a transform of a scalar distribution is increasing, and -1 where it is decreasing."""
    try:
        return torch.as_tensor(transform.sign, dtype=torch.float64)
    except NotImplementedError:
        z, quantile = torch.ones(base.batch_shape, dtype=torch.float64), law(base).quantile
        return torch.where(transform(quantile(z)) < transform(quantile(-z)), -1, 1).double()


def _transformed(d: Distribution) -> Law:
    (base, covers), transform = _continuous(d.base_dist), td.ComposeTransform(d.transforms)
    if not transform.bijective:
        raise NoiseError("its transform is not one-to-one")
    sign = direction(d.base_dist, transform)

    def score(x: Tensor) -> Tensor:
        # A value outside the range of the transform has all of the mass on one side.
        median = transform(base.quantile(x.new_zeros(d.batch_shape))).detach()
        outside = pull_back(transform, x.detach().expand_as(x + median)).isnan()
        z = sign * base.score(transform.inv(torch.where(outside, median, x)))
        return torch.where(outside, (x.detach() - median) * torch.inf, z)

    return Law(
        score,
        lambda z: transform(base.quantile(sign * z)),
        covers=lambda x: covers(pull_back(transform, x)),
    )


def _enumerated(d: Distribution) -> Law:
    values = d.enumerate_support(expand=False)
    return finite(d.log_prob(values).double().movedim(0, -1), values.movedim(0, -1))


def _from_cdf(d: Distribution) -> Law:
    support = support_of(d)
    (low, high), whole = limits(support), support.is_discrete

    def score(x: Tensor) -> Tensor:
        inside = d.cdf(torch.minimum(torch.maximum(x, low), high)).double().clamp(0, 1)
        return torch.where(x < low, -torch.inf, elementwise(sp.ndtri, inside))

    def quantile(z: Tensor) -> Tensor:
        z = torch.where(z.abs() < _CDF_REACH, z, torch.nan)
        return _root(score, z, low - int(whole), high.expand(d.batch_shape), whole=whole)

    if whole:
        return _whole(score, quantile)
    return Law(score, quantile, covers=lambda x: score(x).abs() < _CDF_REACH)


_LAWS: dict[type, Callable[[Distribution], Law]] = {
    td.Normal: _normal,
    td.StudentT: lambda d: _scaled(
        special.student_score, special.student_quantile, d.loc, d.scale, d.df
    ),
    td.Cauchy: lambda d: _scaled(*special.cauchy, d.loc, d.scale),
    td.Laplace: lambda d: _scaled(*special.laplace, d.loc, d.scale),
    pd.Logistic: lambda d: _scaled(*special.logistic, d.loc, d.scale),
    td.Gumbel: lambda d: _scaled(special.gumbel_score, special.gumbel_quantile, d.loc, d.scale),
    td.Uniform: _uniform,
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
            special.inverse_gamma_score,
            special.inverse_gamma_quantile,
            0.0,
            d.rate,
            d.concentration,
        ),
    ),
    td.Beta: lambda d: _beta(d.concentration1, d.concentration0),
    td.Kumaraswamy: _kumaraswamy,
    pd.FoldedDistribution: _folded,
    td.Bernoulli: _bernoulli,
    td.Categorical: lambda d: finite(log_probs(d)),
    pd.Empirical: lambda d: finite(d.log_weights, d.enumerate_support()),
    td.Binomial: lambda d: binomial(d.total_count, log_odds(d)),
    pd.BetaBinomial: lambda d: _of_family(
        counts.BETA_BINOMIAL, d.total_count, d.concentration1, d.concentration0
    ),
    td.Poisson: lambda d: _of_family(counts.POISSON, d.rate),
    td.NegativeBinomial: lambda d: _negative_binomial(d.total_count, log_odds(d)),
    pd.GammaPoisson: lambda d: _negative_binomial(d.concentration, -d.rate.double().log()),
    td.Geometric: lambda d: _negative_binomial(1.0, -log_odds(d)),
    pd.ZeroInflatedDistribution: lambda d: _with_zeros(
        law(d.base_dist), log_odds(d, ("gate", "gate_logits"))
    ),
    Hurdle: _hurdle,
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
    dist = widened(unwrap(dist))
    known = family(dist, _LAWS)
    if known:
        marginal = _LAWS[known](dist)
        if marginal.below or marginal.covers:
            return marginal
        return replace(marginal, covers=lambda x: within(dist.support, x))
    if dist.has_enumerate_support:
        return _enumerated(dist)
    if has_own(dist, "cdf"):
        return _from_cdf(dist)
    raise NoiseError(f"{type(dist).__name__} has neither a CDF nor a finite support")
