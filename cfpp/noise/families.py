"""What a distribution object is: its family, its wrappers and its exact probabilities."""

from collections.abc import Callable, Container
from functools import cache
from typing import Any

import torch
import torch.distributions as td
from pyro.distributions import MaskedDistribution, OrderedLogistic
from pyro.distributions.torch_distribution import ExpandedDistribution
from torch import Tensor
from torch.nn.functional import logsigmoid, pad

# Families differ in their attributes, which no static type describes.
Distribution = Any

_DEFINING = ("log_prob", "sample", "rsample")


def _is_builtin(cls: type) -> bool:
    return cls.__module__.partition(".")[0] in ("torch", "pyro", "cfpp")


@cache
def _redefines(cls: type) -> bool:
    return not _is_builtin(cls) and any(method in vars(cls) for method in _DEFINING)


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


def _with_tensors(held: Any, change: Callable[[Tensor], Tensor], users_too: bool) -> Any:
    """A distribution with `change` applied to its tensors: itself if none changes, else a copy."""
    if isinstance(held, Tensor):
        return change(held)
    if isinstance(held, list):
        items = [_with_tensors(item, change, users_too) for item in held]
        return held if all(a is b for a, b in zip(items, held, strict=True)) else items
    if not isinstance(held, td.Distribution | td.Transform) or isinstance(held, torch.nn.Module):
        return held
    if not (users_too or _is_builtin(type(held))):
        return held
    before = {k: v for k, v in vars(held).items() if k != "_inv"}  # which points back to `held`
    after = {k: _with_tensors(part, change, users_too) for k, part in before.items()}
    if all(after[k] is before[k] for k in before):
        return held
    copy = object.__new__(type(held))
    vars(copy).update(dict.fromkeys(vars(held)) | after)
    return copy


def widened(held: Any) -> Any:
    """A library's distribution with its parameters in float64."""
    return _with_tensors(held, lambda t: t.double() if t.is_floating_point() else t, False)


def with_own_tensors(dist: Distribution) -> Distribution:
    """A copy of a distribution that shares no parameter with the model."""
    return _with_tensors(dist, Tensor.clone, users_too=True)


def is_self_contained(held: Any) -> bool:
    """Whether a distribution's methods run only library code, on tensors that it holds already."""
    if isinstance(held, list | tuple):
        return all(map(is_self_contained, held))
    if not isinstance(held, td.Distribution | td.Transform):
        return not callable(held)
    parts = [part for name, part in vars(held).items() if name != "_inv"]
    plain = _is_builtin(type(held)) and not isinstance(held, torch.nn.Module)
    return plain and not type(held).__name__.startswith("_Inverse") and is_self_contained(parts)


def support_of(dist: Distribution) -> Any:
    """The support, or the real line for a user's family that declares none."""
    try:
        return dist.support or td.constraints.real
    except NotImplementedError:
        return td.constraints.real


def given_probs(dist: Distribution, names: tuple[str, str] = ("probs", "logits")) -> Tensor | None:
    """`dist.probs` if it was built from them. Torch's logits for 0 and 1 are clamped."""
    first = next((name for name in vars(dist) if name in names), None)
    return getattr(dist, first).double() if first == names[0] else None


def log_odds(dist: Distribution, names: tuple[str, str] = ("probs", "logits")) -> Tensor:
    probs, logits = given_probs(dist, names), vars(dist).get(names[1])
    if probs is None:
        return getattr(dist, names[1]).double()
    if logits is None:
        return probs.logit()
    # `expand` forgets which of the two was given. Logits that yield the probs were not clamped.
    sound = logits.sigmoid() == probs
    return torch.where(sound, logits, torch.where(sound, 0.5, probs).logit())


def _ordered_log_probs(dist: Distribution, pick: Callable[[Tensor], Tensor]) -> Tensor:
    """Of the classes that `pick` takes from a last axis, which it keeps.

    Pyro subtracts CDFs, which loses the upper tail.
    """
    cuts, predictor = dist.cutpoints.double(), dist.predictor.unsqueeze(-1)
    gaps = (-(cuts[..., :-1] - cuts[..., 1:]).expm1()).log()
    upper, lower = pick(pad(cuts, (0, 1))), pick(pad(cuts, (1, 0)))
    number = pick(torch.arange(cuts.shape[-1] + 1, dtype=torch.float64))
    below = torch.where(number < cuts.shape[-1], logsigmoid(upper - predictor), 0.0)
    above = torch.where(number > 0, logsigmoid(predictor - lower), 0.0)
    return below + above + pick(pad(gaps, (1, 1)))


def log_prob_of_class(dist: Distribution, index: Tensor) -> Tensor:
    """Under a categorical or ordered distribution."""

    def pick(by_class: Tensor) -> Tensor:
        is_chosen = index.unsqueeze(-1) == torch.arange(by_class.shape[-1])
        return torch.where(is_chosen, by_class, 0.0).sum(-1, keepdim=True)

    is_ordered = family(dist, (OrderedLogistic,))
    return (_ordered_log_probs(dist, pick) if is_ordered else pick(log_probs(dist))).squeeze(-1)


def log_probs(dist: Distribution) -> Tensor:
    """Log probabilities of the classes of a categorical, one-hot or multinomial distribution."""
    if family(dist, (OrderedLogistic,)):
        return _ordered_log_probs(dist, lambda every_class: every_class)
    dist = getattr(dist, "_categorical", dist)
    probs = given_probs(dist)
    if probs is None:
        return dist.logits.double().log_softmax(-1)
    none = probs == 0  # whose logarithm would make every gradient NaN
    return torch.where(none, -torch.inf, torch.where(none, 1.0, probs).log()).log_softmax(-1)


def limits(support: Any) -> tuple[Tensor, Tensor]:
    """The lower and upper end of a scalar support."""
    while hasattr(support, "base_constraint"):
        support = support.base_constraint
    if support is td.constraints.boolean:
        support = td.constraints.integer_interval(0, 1)
    low = torch.as_tensor(getattr(support, "lower_bound", -torch.inf), dtype=torch.float64)
    high = torch.as_tensor(getattr(support, "upper_bound", torch.inf), dtype=torch.float64)
    return low, high


def within(support: Any, value: Tensor) -> Tensor:
    """Whether a value is a number between the ends of a support, or on one of them."""
    low, high = limits(support)
    inside = value.isfinite()
    if support is not td.constraints.real:
        inside = inside & (value >= low) & (value <= high)
    return inside
