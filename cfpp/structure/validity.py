"""Checks on distributions that, unlike torch's own validation, can be batched and traced."""

from collections.abc import Iterator
from typing import Any

import pyro.distributions as pd
import torch
import torch.distributions as td
from torch import Tensor
from torch.distributions import constraints
from torch.nn.functional import logsigmoid

from cfpp.noise.families import (
    Distribution,
    family,
    given_probs,
    limits,
    log_odds,
    log_prob_of_class,
    log_probs,
    support_of,
    unwrap,
)

COUNTS = constraints.independent(constraints.nonnegative_integer, 1)  # with any total
_PARTS = ("base_dist", "_categorical", "mixture_distribution", "component_distribution")


def _scalar(constraint: Any) -> Any:
    while isinstance(constraint, constraints.independent):
        constraint = constraint.base_constraint
    return constraint


def parameter_checks(dist: Distribution, nan: bool = False) -> Iterator[Tensor]:
    """Whether the parameters are valid, as masks whose leading axes are those of the batch.

    Parameters that may be any number are checked for NaN only if `nan` is set.
    """
    held = vars(dist)
    try:
        rules = dist.arg_constraints
    except NotImplementedError:
        rules = {}
    for name, constraint in rules.items():
        derived = name in ("probs", "logits") and (name == "probs") == (given_probs(dist) is None)
        matrix = name in ("covariance_matrix", "precision_matrix")  # these fail when factorised
        if name in held and not (derived or matrix or constraints.is_dependent(constraint)):
            value = torch.as_tensor(held[name])
            if name == "probs":  # 0 and 1 are allowed; classes are normalised already
                yield (value >= 0) & (value <= 1)
            elif name == "logits":
                if nan:
                    yield ~value.isnan()
            elif name == "total_count" and constraint.is_discrete:
                yield value >= 0
            elif _scalar(constraint) not in (constraints.lower_cholesky, constraints.real):
                yield constraint.check(value)
    if isinstance(dist, td.Uniform):
        yield dist.low < dist.high
    if isinstance(dist, td.Binomial):
        yield dist.total_count % 1 == 0
    for part in _PARTS:
        if part in held:
            yield from parameter_checks(held[part], nan)
    for name in ("_dirichlet", "_beta", "_gamma"):
        if name in held:
            yield from parameter_checks(held[name])


def support(dist: Distribution) -> Any:
    """The support of one element, or of one event where the elements belong together."""
    base = unwrap(dist)
    if isinstance(base, pd.ZeroInflatedDistribution) and not base.support.is_discrete:
        return constraints.nonnegative if hasattr(base.support, "lower_bound") else constraints.real
    if isinstance(base, td.MixtureSameFamily):
        inner = support(base.component_distribution)
        low, high = limits(inner)
        if low.dim() or high.dim():  # the components' supports differ, and the density decides
            return constraints.nonnegative_integer if inner.is_discrete else constraints.real
        return inner
    return _scalar(support_of(base))


def in_support(constraint: Any, value: Tensor) -> Tensor:
    if constraint is constraints.simplex:  # shares are often saved with few digits
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < 1e-4)
    if isinstance(constraint, constraints.multinomial):
        whole = ((value >= 0) & (value % 1 == 0)).all(-1)
        return whole & (value.sum(-1) == constraint.upper_bound)
    return constraint.check(value)


def log_density(dist: Distribution, value: Tensor) -> Tensor:
    """The log density of each element or event: -inf where the value is impossible.

    Torch alone clamps probabilities of 0 and 1, and ignores the support.
    """
    base = unwrap(dist)
    possible = in_support(support(base), value)
    for _ in range(len(base.event_shape) - support(base).event_dim):
        possible = possible.all(-1)
    if family(base, (td.Multinomial, td.OneHotCategorical)):  # torch's own cannot be batched
        classes = torch.where(value > 0, value * log_probs(base), 0.0) - (value + 1).lgamma()
        result = classes.sum(-1) + (value.sum(-1) + 1).lgamma()
    elif family(base, (td.Categorical, pd.OrderedLogistic)):
        result = log_prob_of_class(base, torch.where(possible, value, 0).long())
    elif isinstance(base, pd.ZeroInflatedDistribution) and not base.support.is_discrete:
        # Pyro adds the base's density at 0 to the point mass there.
        zero, odds = value == 0, log_odds(base, ("gate", "gate_logits"))
        rest = log_density(base.base_dist, torch.where(zero, 1.0, value))
        result = torch.where(zero, logsigmoid(odds), logsigmoid(-odds) + rest)
    else:
        result = base.log_prob(value)
    if family(base, (td.Bernoulli, td.Binomial)) and given_probs(base) is not None:
        odds, count = log_odds(base), getattr(base, "total_count", 1)
        possible = possible & ((odds != -torch.inf) | (value == 0))
        possible = possible & ((odds != torch.inf) | (value == count))
    if support(base) is constraints.real:
        return result
    return torch.where(possible, result, -torch.inf)


def describe(constraint: Any) -> str:
    """A support, in words."""
    if constraint is constraints.boolean:
        return "0 or 1"
    if constraint.event_dim:
        if isinstance(constraint, constraints.independent):
            return f"{describe(constraint.base_constraint)} in each cell"
        names = {constraints.simplex: "shares that sum to 1", constraints.one_hot: "one-hot"}
        total = getattr(constraint, "upper_bound", None)
        return names.get(constraint, f"counts that sum to {total}" if total else str(constraint))
    low, high = (float(end.flatten()[0]) for end in limits(constraint))
    what = "a whole number" if constraint.is_discrete else "a number"
    if high < torch.inf:
        return f"{what} from {low:g} to {high:g}"
    if low == -torch.inf:
        return what
    is_strict = isinstance(constraint, constraints.greater_than)
    return f"{what} above {low:g}" if is_strict else f"{what} from {low:g}"
