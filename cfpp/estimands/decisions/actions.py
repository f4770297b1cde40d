"""What one unit may change, and what each change costs."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from cfpp.errors import QueryError, listing, nearest
from cfpp.structure.variables import Target
from cfpp.worlds.scoring import own_scale, selection_of
from cfpp.worlds.world import World

_FEW = 12  # whole numbers in a range, which are then all tried


def _round_steps(low: float, high: float, count: int) -> np.ndarray:
    """Nearly even steps between two ends, with no more digits than their spacing calls for."""
    steps = np.linspace(low, high, count)
    if high > low:
        decimals = 1 - math.floor(math.log10((high - low) / count))
        steps[1:-1] = steps[1:-1].round(decimals)
    return steps


@dataclass(frozen=True)
class Action:
    """A variable that may be set: to one of some `codes`, or else anywhere between two `ends`.

    `now` is the unit's own value, and `price` the cost of one unit of change, or of another word.
    """

    name: str
    target: Target
    now: float
    price: float
    codes: np.ndarray | None
    ends: tuple[float, float]
    is_whole: bool

    def tried(self, count: int, within: tuple[float, float] | None = None) -> np.ndarray:
        """Its codes, or about `count` even steps in its range or a part of it.

        The unit's own value is a choice only for a site, which it holds against other changes.
        """
        values = self.codes
        if values is None:
            low, high = np.clip(within or self.ends, *self.ends)
            values = np.union1d(_round_steps(low, high, count), np.clip(self.now, low, high))
            values = np.unique(values.round()) if self.is_whole else values
        return values[values != self.now] if self.target.variable.is_given else values

    def value(self, code: float) -> Any:
        """As `do` takes it."""
        if labels := self.target.labels:
            return labels.levels[int(code)]
        return int(code) if self.is_whole else float(code)

    def cost(self, codes: np.ndarray) -> np.ndarray:
        labels = self.target.labels
        if not labels:
            return self.price * np.abs(codes - self.now)
        if labels.numbers is None and not labels.ordered:
            return self.price * (codes != self.now)
        amounts = np.array(labels.numbers or range(len(labels.levels)))
        return self.price * np.abs(amounts[codes.astype(int)] - amounts[int(self.now)])


def _range_of(allowed: Any, name: str, is_whole: bool) -> tuple[float, float] | None:
    if (
        isinstance(allowed, tuple)
        and len(allowed) == 2
        and all(isinstance(k, Real) for k in allowed)
    ):
        allowed = pd.Interval(*sorted(allowed), closed="both")
    if not isinstance(allowed, pd.Interval):
        return None
    low, high = float(allowed.left), float(allowed.right)
    if not math.isfinite(high - low):
        raise QueryError(f"The range of {name!r} must have two finite ends.")
    low = low if allowed.closed_left else math.nextafter(low, high)
    high = high if allowed.closed_right else math.nextafter(high, low)
    return (math.ceil(low), math.floor(high)) if is_whole else (low, high)


def _default_price(world: World, name: str) -> float:
    """One for a standard deviation in the table, or for another word or step of a factor."""
    abduction, target = world.state.abduction, world.state.target(name)
    if target.labels and target.labels.numbers is None:
        return 1.0
    seen = own_scale(target)(abduction.seen(target))
    if target.variable.classes == 2 or set(seen.tolist()) == {0, 1}:
        return 1.0
    if len(seen.unique()) < 2:
        raise QueryError(
            f"No table shows how {name!r} varies, so a change in it has no default cost. Give the "
            f"cost of one unit of change, as in `cost={{{name!r}: 1}}`."
        )
    return 1 / float(seen.std())


def _action(world: World, row: int, name: str, allowed: Any, price: float) -> Action:
    target = world.state.target(name)
    if target.shape or not target.variable.per_unit:
        raise QueryError(
            f"{name!r} does not have one value for each unit, so it cannot be an action."
        )
    values = world.state.values(name, row)
    if (values != values.flatten()[0]).any():
        raise QueryError(
            f"This unit's {name!r} is not known, so a change in it has no cost. Observe it."
        )
    is_indicator = set(world.state.abduction.seen(target).tolist()) == {0, 1}
    is_whole = (
        target.variable.discrete or is_indicator or not target.variable.example.is_floating_point()
    )
    ends, codes = _range_of(allowed, name, is_whole and not target.labels), None
    if ends is None or target.labels:
        listed = [allowed] if isinstance(allowed, str | Real) else allowed
        chosen = pd.Interval(*ends, closed="both") if ends else list(listed)
        if ends and not (target.labels and target.labels.numbers):
            raise QueryError(f"{name!r} has words as labels. List those that are allowed.")
        codes = np.unique(selection_of(target, chosen, f"`actions[{name!r}]`").cpu().numpy())
        is_whole = not (codes % 1).any()
    elif is_whole and ends[1] - ends[0] < _FEW:
        codes = np.arange(ends[0], ends[1] + 1, dtype=float)
    if codes is not None and not len(codes):
        raise QueryError(f"`actions[{name!r}]` allows no value.")
    ends = (codes.min(), codes.max()) if codes is not None else ends
    assert ends
    action = Action(name, target, float(values.flatten()[0]), price, codes, ends, is_whole)
    for end in ends:
        world.do({name: action.value(end)})  # which refuses what cannot be set, or not alone
    return action


def actions_of(
    world: World, row: int, actions: Mapping[str, Any], cost: Mapping[str, float] | Callable | None
) -> list[Action]:
    if not (isinstance(actions, Mapping) and actions):
        raise QueryError(
            "`actions` is a dict of what each variable may be: a list of values, or a range as "
            "`(low, high)`."
        )
    if not (cost is None or callable(cost) or isinstance(cost, Mapping)):
        raise QueryError("`cost` is a dict of the cost of one unit of each change, or a function.")
    if isinstance(cost, Mapping):
        if unknown := [name for name in cost if name not in actions]:
            hint = nearest(unknown[0], list(actions))
            raise QueryError(
                f"`cost` names {unknown[0]!r}, which is not among the `actions`. {hint}"
            )
        if unpriced := [k for k in actions if not (isinstance(cost.get(k), Real) and cost[k] >= 0)]:
            raise QueryError(f"`cost` needs a number, of 0 or more, for {listing(unpriced)} too.")
        prices = dict(cost)
    else:
        prices = {name: 0 if cost else _default_price(world, name) for name in actions}
    return [_action(world, row, name, allowed, prices[name]) for name, allowed in actions.items()]


def changes_in_words(changes: Mapping[str, Any]) -> str:
    values = {name: f"{x:.4g}" if isinstance(x, float) else x for name, x in changes.items()}
    return ", ".join(f"{name} = {value}" for name, value in values.items()) or "no change"
