"""An outcome's mean under a plan, from the weighted units that followed it."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfpp.checks.over_time.followers import Followers, effective_size
from cfpp.errors import QueryError
from cfpp.estimands.period_means import history_scores, is_end
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.world import World


class WeightedMeans(NamedTuple):
    """Bootstrap `draws` over (draws, periods), and each period's `effective` number of units."""

    draws: np.ndarray
    effective: np.ndarray
    is_risk: bool
    is_share: bool  # the outcome is 0 or 1

    def sd(self, by_model: np.ndarray) -> np.ndarray:
        """The sampling error in each period, given the model's means.

        The bootstrap sees no error where no follower had the event. So for a share it is at least
        the binomial error at the model's mean, and for a risk that of Greenwood's formula.
        """
        variance = self.draws.var(0, ddof=1)
        with np.errstate(divide="ignore", invalid="ignore"):
            if self.is_risk:
                survival, events = 1 - by_model, np.diff(by_model, prepend=0).clip(min=0)
                terms = events / (survival * (survival + events) * self.effective)
                least = survival**2 * np.where(np.isfinite(terms), terms, 0).cumsum()
            else:
                least = by_model * (1 - by_model) / self.effective if self.is_share else 0
        return np.sqrt(np.maximum(variance, np.nan_to_num(least, posinf=0)))


def _averages(world: World, *arrays: Tensor) -> list[np.ndarray]:
    """Of arrays over (draws, units, periods), all under the same bootstrap."""
    tiled = (TiledArray.of(array.double()).map(Tensor.double, dims=("time",)) for array in arrays)
    return [mean.cpu().numpy() for mean in world.state.population().averages(*tiled)]


def _risk(followers: Followers, end: str, has_started: Tensor) -> WeightedMeans:
    """The weighted Aalen-Johansen estimator, which with one end is Kaplan and Meier's.

    Each period's hazards come from the followers who are still at risk. A weighted share of those
    who have had the end would be far noisier, and could fall over time.
    """
    world, ends = followers.world, followers.world.state.program.ends
    happened = {name: world.state.values(name) for name in ends}  # NaN unless it was at risk
    weights = torch.where(happened[ends[0]].isnan(), 0.0, followers.weights(ends[-1]))
    has_any_end = torch.stack([cells == 1 for cells in happened.values()]).any(0)
    started, at_risk, events, exits = _averages(
        world,
        has_started.expand_as(weights),
        weights,
        weights * (happened[end] == 1),
        weights * has_any_end,
    )
    entrants = np.diff(started, prepend=0, axis=1)
    # These are shares of the whole table. A risk divides by the share that has started.
    surviving, ended = np.zeros(len(started)), np.zeros(len(started))
    risks = np.empty_like(started)
    for t in range(started.shape[1]):
        surviving = surviving + entrants[:, t]
        with np.errstate(divide="ignore", invalid="ignore"):  # with no follower, it is unknown
            scale = np.where(surviving == 0, 0, surviving / at_risk[:, t])
            ended = ended + scale * events[:, t]
            surviving = scale * (at_risk[:, t] - exits[:, t])
        risks[:, t] = ended / started[:, t]
    return WeightedMeans(risks, effective_size(weights), is_risk=True, is_share=True)


def weighted_means(followers: Followers, outcome: str, event: Any) -> WeightedMeans:
    """The outcome's mean in each period, or for an end its risk."""
    world = followers.world
    scores = history_scores(world, outcome, event).read(*world.state.abduction.everything)
    if scores.dim() > 3:
        raise QueryError(f"{outcome!r} is a vector. Ask about one of its columns at a time.")
    name, has_value = world.state.target(outcome).variable.name, ~scores.isnan()
    if is_end(world, outcome):
        return _risk(followers, name, has_value)
    weights = torch.where(has_value, followers.weights(name), 0.0)
    totals, total_weights = _averages(world, weights * scores.nan_to_num(0), weights)
    with np.errstate(invalid="ignore"):
        means = totals / total_weights
    is_share = bool(((scores == 0) | (scores == 1) | ~has_value).all())
    return WeightedMeans(means, effective_size(weights), is_risk=False, is_share=is_share)
