"""The built-in couplings, and the choice among them."""

from abc import abstractmethod

import pyro.distributions as pd
import torch
import torch.distributions as td
from torch import Tensor
from torch.nn.functional import logsigmoid

from cfpp.compiling.unbatched import anywhere, elementwise
from cfpp.errors import NoiseError
from cfpp.noise import scalar, special, vector
from cfpp.noise.base import Noise
from cfpp.noise.families import (
    Distribution,
    family,
    log_odds,
    log_probs,
    support_of,
    unwrap,
    widened,
)


def _is_one_hot(dist: Distribution) -> bool:
    return family(dist, (td.OneHotCategorical,)) is not None


def _class_of(dist: Distribution, value: Tensor) -> Tensor:
    if not _is_one_hot(dist):
        return value
    index = value.argmax(-1)
    return torch.where((value == _from_class(dist, index)).all(-1), index.double(), torch.nan)


def _from_class(dist: Distribution, index: Tensor) -> Tensor:
    if _is_one_hot(dist):
        return (index.unsqueeze(-1) == torch.arange(dist.event_shape[0])).double()
    return index.double()


class _SameQuantile(Noise):
    """The coupling in which a value keeps its quantile."""

    @staticmethod
    def _law(dist: Distribution) -> scalar.Law:
        return scalar.finite(log_probs(dist)) if _is_one_hot(dist) else scalar.law(dist)

    def shape(self, dist: Distribution) -> tuple[int, ...]:
        return tuple(dist.batch_shape)

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        return _from_class(dist, self._law(dist).quantile(noise))

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return self._law(dist).to_noise(_class_of(dist, value), fresh)

    def shortcut(self, before: Distribution, value: Tensor, after: Distribution) -> Tensor | None:
        if support_of(before).is_discrete or support_of(after).is_discrete:
            return None
        law = self._law(before)
        old, new = law.frame, self._law(after).frame
        if old is None or new is None or old.standard is not new.standard:
            return None
        if any(anywhere(a != b) for a, b in zip(old.shape, new.shape, strict=True)):
            return None
        if law.covers:
            value = torch.where(law.covers(value), value, torch.nan)
        return new.loc + new.scale * ((value - old.loc) / old.scale)


class _LargestGumbel(Noise):
    """The Gumbel-max coupling of classes (Oberst and Sontag 2019)."""

    @staticmethod
    def _log_probs(dist: Distribution) -> Tensor:
        if family(dist, (td.Categorical, td.OneHotCategorical)):
            return log_probs(dist)
        if family(dist, (td.Bernoulli,)):
            return torch.stack([logsigmoid(-log_odds(dist)), logsigmoid(log_odds(dist))], -1)
        raise NoiseError(f"Gumbel-max needs classes, which {type(dist).__name__} does not have")

    def shape(self, dist: Distribution) -> tuple[int, ...]:
        return (*dist.batch_shape, self._log_probs(dist).shape[-1])

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        scores = self._log_probs(dist) + elementwise(special.gumbel_quantile, noise)
        return _from_class(dist, scores.argmax(-1))

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        # A race of exponential clocks: the winner's time is Exponential(1) whoever wins,
        # and each other clock, having no memory, starts afresh from then.
        masses = self._log_probs(dist)
        won = _class_of(dist, value).unsqueeze(-1) == torch.arange(masses.shape[-1])
        log_clock = -elementwise(special.gumbel_quantile, fresh)
        log_used = masses + torch.where(won, log_clock, 0.0).sum(-1, keepdim=True)
        gumbel = -torch.where(won, log_used, torch.logaddexp(log_used, log_clock))
        possible = (won & (masses > -torch.inf)).any(-1, keepdim=True)
        return torch.where(possible, elementwise(special.gumbel_score, gumbel), torch.nan)


class _Fixed(Noise):
    """The coupling of a `Delta`, which ignores its noise."""

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        return dist.v.double().expand(noise.shape)

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        return torch.where((value - dist.v).abs() <= 1e-12 * dist.v.abs(), fresh, torch.nan)


def _peel(dist: Distribution) -> tuple[Distribution, td.ComposeTransform]:
    """The innermost distribution, and the transform from its values to those of `dist`."""
    transforms: list[td.Transform] = []
    while scalar.is_plain_transform(dist := widened(unwrap(dist))):
        transforms, dist = dist.transforms + transforms, dist.base_dist
    transform = td.ComposeTransform(transforms)
    if not transform.bijective:
        raise NoiseError("its transform is not one-to-one")
    return dist, transform


def _pull_back(base: Distribution, transform: td.ComposeTransform, value: Tensor) -> Tensor:
    inner = scalar.pull_back(transform, value.double())
    if not transform.parts or not support_of(base).is_discrete:
        return inner
    # An integer comes back from a transform only up to rounding.
    whole = inner.round()
    return torch.where(
        (inner - whole).abs() < (1e-6 * (1 + whole.abs())).clamp(max=0.01), whole, inner
    )


class _OfBase(Noise):
    """Looks through masks, expansions and transforms, and couples what is inside."""

    @abstractmethod
    def _rule(self, base: Distribution) -> Noise: ...

    def shape(self, dist: Distribution) -> tuple[int, ...]:
        base, transform = _peel(dist)
        whole = transform.inverse_shape(dist.batch_shape + dist.event_shape)
        batch = whole[: len(whole) - len(base.event_shape)]
        return (*batch, *self._rule(base).shape(base)[len(base.batch_shape) :])

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        base, transform = _peel(dist)
        return transform(self._rule(base).to_value(base, noise))

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        base, transform = _peel(dist)
        return self._rule(base).to_noise(base, _pull_back(base, transform, value), fresh)

    def shortcut(self, before: Distribution, value: Tensor, after: Distribution) -> Tensor | None:
        (old, inward), (new, outward) = _peel(before), _peel(after)
        rule = self._rule(old)
        if rule is not self._rule(new):
            return None
        moved = rule.shortcut(old, _pull_back(old, inward, value), new)
        return None if moved is None else outward(moved)


_QUANTILE, _GUMBEL, _CHOLESKY = _SameQuantile(), _LargestGumbel(), vector.Cholesky()
_DEFAULTS: dict[type, Noise] = {
    pd.OrderedLogistic: _QUANTILE,
    td.Categorical: _GUMBEL,
    td.OneHotCategorical: _GUMBEL,
    td.MultivariateNormal: _CHOLESKY,
    td.LowRankMultivariateNormal: _CHOLESKY,
    td.Dirichlet: vector.StickBreaking(),
    td.Multinomial: vector.Binomials(),
    pd.Delta: _Fixed(),
}
_NAMES = {_QUANTILE: "same quantile", _GUMBEL: "Gumbel-max"}


class Quantile(_OfBase):
    """A unit keeps its quantile: larger noise gives a larger value, or a later class."""

    def _rule(self, base: Distribution) -> Noise:
        return _QUANTILE

    @staticmethod
    def _sign(dist: Distribution) -> Tensor:
        """-1 where a transform turns the order of the base's values around."""
        base, transform = _peel(dist)
        if base.event_shape or transform.domain.event_dim:
            return torch.ones((), dtype=torch.float64)
        return scalar.direction(base, transform)

    def to_value(self, dist: Distribution, noise: Tensor) -> Tensor:
        return super().to_value(dist, self._sign(dist) * noise)

    def to_noise(self, dist: Distribution, value: Tensor, fresh: Tensor) -> Tensor:
        sign = self._sign(dist)
        return sign * super().to_noise(dist, value, sign * fresh)

    def shortcut(self, before: Distribution, value: Tensor, after: Distribution) -> Tensor | None:
        turned = anywhere(self._sign(before) != self._sign(after))
        return None if turned else super().shortcut(before, value, after)


class GumbelMax(_OfBase):
    """Each class has its own noise, so the order of the classes does not matter."""

    def _rule(self, base: Distribution) -> Noise:
        return _GUMBEL


class Default(_OfBase):
    """The coupling that a distribution gets unless another is chosen."""

    def _rule(self, base: Distribution) -> Noise:
        known = family(base, _DEFAULTS)
        return _DEFAULTS[known] if known else _QUANTILE


def describe(noise: Noise, dist: Distribution) -> str:
    """The coupling in a word or two."""
    if not isinstance(noise, _OfBase):
        return type(noise).__name__
    return _NAMES.get(noise._rule(_peel(dist)[0]), "component by component")
