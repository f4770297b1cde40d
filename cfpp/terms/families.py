"""The families of outcomes: each one's parameters, their links, and its distribution."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from cfpp.errors import ModelError, nearest
from cfpp.noise.families import Distribution
from cfpp.noise.hurdle import Hurdle
from cfpp.structure import validity

MEAN, ZERO = "mean", "zero"


class Parameter(NamedTuple):
    """One parameter of a family, with its typical value and spread on the scale of its link.

    One that `follows_formula` has the terms of the outcome's formula. Any other is positive, has a
    log link, and is the same for all units unless it has a formula of its own.
    """

    name: str
    centre: float
    scale: float
    follows_formula: bool = False


class _Base(NamedTuple):
    """A family of amounts: its link, its values, and its distribution given its predictors."""

    link: str
    values: str
    extras: tuple[str, ...]
    distribution: Callable[..., Distribution]


def _beta(logit: Tensor, log_precision: Tensor) -> Distribution:
    precision = log_precision.exp()
    return dist.Beta(logit.sigmoid() * precision, (-logit).sigmoid() * precision)


_BASES = {
    "normal": _Base("identity", "real", ("sigma",), lambda m, s: dist.Normal(m, s.exp())),
    "student": _Base(
        "identity", "real", ("sigma", "nu"), lambda m, s, nu: dist.StudentT(nu.exp(), m, s.exp())
    ),
    "lognormal": _Base("log", "positive", ("sigma",), lambda m, s: dist.LogNormal(m, s.exp())),
    "gamma": _Base("log", "positive", ("shape",), lambda m, k: dist.Gamma(k.exp(), (k - m).exp())),
    "weibull": _Base("log", "positive", ("shape",), lambda m, k: dist.Weibull(m.exp(), k.exp())),
    "beta": _Base("logit", "share", ("precision",), _beta),
    "poisson": _Base("log", "count", (), lambda m: dist.Poisson(m.exp())),
    "negative_binomial": _Base(
        "log", "count", ("shape",), lambda m, k: dist.NegativeBinomial(k.exp(), logits=m - k)
    ),
}
_LINKS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": torch.clone,
    "log": torch.log,
    "logit": torch.logit,
}
_EXTRAS = {"nu": (2.0, 0.3), "shape": (0.7, 0.6), "precision": (2.0, 0.6)}  # centre and scale
_VALUES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "real": ("numbers", lambda y: y.isfinite()),
    "positive": ("numbers above 0", lambda y: y > 0),
    "share": ("numbers strictly between 0 and 1", lambda y: (y > 0) & (y < 1)),
    "count": ("whole numbers from 0", lambda y: (y >= 0) & (y % 1 == 0)),
}
OF_CLASSES = ("bernoulli", "ordered", "categorical")
_WITH_ZEROS = ("hurdle_", "zero_inflated_")
NAMES = (
    *OF_CLASSES,
    *_BASES,
    *(form + k for form in _WITH_ZEROS for k, base in _BASES.items() if base.values != "real"),
)


def _logit(share: Tensor) -> float:
    return float(share.logit(eps=1e-3))


@dataclass(frozen=True)
class Family:
    """A family by name. One of classes also holds their labels, and its values are their codes."""

    name: str
    classes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.name not in NAMES:
            raise ModelError(f"There is no family {self.name!r}. {nearest(self.name, NAMES)}")

    @property
    def _base_name(self) -> str:
        return self.name.removeprefix("hurdle_").removeprefix("zero_inflated_")

    @property
    def has_zeros(self) -> bool:
        return self.name.startswith(_WITH_ZEROS)

    @property
    def link(self) -> str:
        return "logit" if self.name in OF_CLASSES else _BASES[self._base_name].link

    def location(self, y: Tensor) -> Tensor | None:
        """The outcome on the scale on which the first predictor shifts it, if it does just that."""
        if self.name == "lognormal":
            return y.log()
        return y if self.link == "identity" else None

    @property
    def spread(self) -> str | None:
        """The parameter that governs the spread, if there is one."""
        extras = () if self.name in OF_CLASSES else _BASES[self._base_name].extras
        return extras[0] if extras else None

    @property
    def values(self) -> str:
        """Those that it gives, in words."""
        if self.name in OF_CLASSES:
            return "its classes"
        words = _VALUES[_BASES[self._base_name].values][0]
        return f"zeros, and {words}" if self.has_zeros else words

    def gives(self, y: Tensor) -> Tensor:
        """A mask of the cells that hold a value that it can give. An empty cell holds none."""
        if self.name in OF_CLASSES:
            return torch.isin(y, torch.arange(len(self.classes)))
        is_possible = _VALUES[_BASES[self._base_name].values][1](y)
        return is_possible | (y == 0) if self.has_zeros else is_possible

    def _parameters_of_classes(self, y: Tensor) -> list[Parameter]:
        counts = y.long().bincount(minlength=len(self.classes)).double() + 0.5
        if self.name == "categorical":
            odds = (counts[1:] / counts[0]).log().tolist()
            return [Parameter(k, o, 1.0, True) for k, o in zip(self.classes[1:], odds, strict=True)]
        # The first cutpoint is 0, so that the intercept is the log odds of passing it.
        cutpoints = (counts.cumsum(0)[:-1] / counts.sum()).logit()
        widths = zip(self.classes[1:], cutpoints.diff().log().tolist(), strict=False)
        return [
            Parameter(MEAN, -float(cutpoints[0]), 1.0, True),
            *(Parameter(f"width[{label}]", centre, 0.4) for label, centre in widths),
        ]

    def parameters(self, y: Tensor) -> list[Parameter]:
        """In the order that `distribution` takes them, for an outcome with these values."""
        if self.name in OF_CLASSES:
            return self._parameters_of_classes(y)
        base, amounts = _BASES[self._base_name], y[y > 0] if self.has_zeros else y
        if base.values == "count":
            centre, scale = float(amounts.mean().log()), 1.0
        else:
            linked = _LINKS[base.link](amounts)
            centre, scale = float(linked.mean()), float(linked.std())
        extras = {**_EXTRAS, "sigma": (math.log(scale), 0.6)}
        parameters = [Parameter(MEAN, centre, scale, True)]
        parameters += [Parameter(name, *extras[name]) for name in base.extras]
        if self.has_zeros:
            parameters.append(Parameter(ZERO, _logit((y == 0).double().mean()), 1.0, True))
        return parameters

    def distribution(self, predictors: Sequence[Tensor]) -> Distribution:
        """Given each parameter on the scale of its link."""
        first, *others = predictors
        if self.name == "bernoulli" or (self.name == "ordered" and not others):
            return dist.Bernoulli(logits=first)
        if self.name == "categorical":
            logits = torch.broadcast_tensors(torch.zeros_like(first), *predictors)
            return dist.Categorical(logits=torch.stack(logits, -1))
        if self.name == "ordered":
            cutpoints = [torch.zeros_like(others[0])]
            for log_width in others:
                cutpoints.append(cutpoints[-1] + log_width.exp())
            return dist.OrderedLogistic(first, torch.stack(cutpoints, -1))
        base = _BASES[self._base_name]
        if not self.has_zeros:
            return base.distribution(*predictors)
        amounts, gate = base.distribution(*predictors[:-1]), predictors[-1]
        if self.name.startswith("zero_inflated_") and base.values == "count":
            return dist.ZeroInflatedDistribution(amounts, gate_logits=gate)
        return Hurdle(amounts, gate)  # for amounts with no zeros of their own, the two are one

    def log_likelihood(self, predictors: Sequence[Tensor], y: Tensor) -> Tensor:
        return validity.log_density(self.distribution(predictors), y)
