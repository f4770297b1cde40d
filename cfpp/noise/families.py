"""What a distribution object is: its family, its wrappers and its exact probabilities."""

from collections.abc import Container
from typing import Any

import torch
import torch.distributions as td
from pyro.distributions import MaskedDistribution
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor

# Families differ in their attributes, which no static type describes.
Distribution = Any

_DEFINING = ("log_prob", "sample", "rsample")


def _redefines(cls: type) -> bool:
    ours = cls.__module__.partition(".")[0] in ("torch", "pyro")
    return not ours and any(method in vars(cls) for method in _DEFINING)


def family(dist: Distribution, known: Container[type]) -> type | None:
    """The nearest known class of `dist`, unless a subclass has changed what it means."""
    for cls in type(dist).__mro__:
        if cls in known:
            return cls
        if _redefines(cls):
            break
    return None


def has_own(dist: Distribution, method: str) -> bool:
    """Whether `method` was written for this distribution, not inherited from another law."""
    for cls in type(dist).__mro__:
        if method in vars(cls):
            return cls is not td.Distribution
        if _redefines(cls):
            break
    return False


def unwrap(dist: Distribution) -> Distribution:
    """Remove the wrappers that change only shapes or masks."""
    while family(dist, (td.Independent, MaskedDistribution, ExpandedDistribution)):
        dist = dist.base_dist
    return dist


def given_probs(dist: Distribution) -> Tensor | None:
    """`dist.probs` if it was built from them. Torch's logits for 0 and 1 are clamped."""
    first = next((name for name in vars(dist) if name in ("probs", "logits")), None)
    return dist.probs.double() if first == "probs" else None


def log_odds(dist: Distribution) -> Tensor:
    probs = given_probs(dist)
    return dist.logits.double() if probs is None else probs.log() - (-probs).log1p()


def log_probs(dist: Distribution) -> Tensor:
    """Log probabilities of the classes of a categorical, one-hot or multinomial distribution."""
    dist = getattr(dist, "_categorical", dist)
    probs = given_probs(dist)
    return (dist.logits.double() if probs is None else probs.log()).log_softmax(-1)


def limits(support: Any) -> tuple[Tensor, Tensor]:
    """The lower and upper end of a scalar support."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if support is td.constraints.boolean:
        support = td.constraints.integer_interval(0, 1)
    low = torch.as_tensor(getattr(support, "lower_bound", -torch.inf), dtype=torch.float64)
    high = torch.as_tensor(getattr(support, "upper_bound", torch.inf), dtype=torch.float64)
    return low, high
