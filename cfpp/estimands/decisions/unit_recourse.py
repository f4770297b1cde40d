"""The cheapest changes that would bring one unit's outcome into a goal."""

import itertools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.decisions.actions import Action, actions_of, changes_in_words
from cfpp.estimands.one_unit import copies_of
from cfpp.estimands.outcomes import same_units, scalar_scoring
from cfpp.estimands.summary import Summary, notes_of
from cfpp.structure.variables import Target
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.plan import Output
from cfpp.worlds.results import finish
from cfpp.worlds.scoring import Scoring, event_in_words, own_scale
from cfpp.worlds.simulator import Simulator, checked_causes, inputs_of, thinned
from cfpp.worlds.state import WorldState
from cfpp.worlds.world import World

_VERSIONS = 2000  # of the unit's parameters and noise
_COPIES = (2, 5, 11, 31, 127, 509, 2039)  # primes, as stratified noise needs
_BATCH = 64  # candidates that are run at once
_GRID = 256  # points over the ranges of the actions that change together
_REFINEMENTS, _LEAST_SAVING = 10, 1e-4
_MAX_CANDIDATES = 50_000
_MARGIN = 2.0  # Monte Carlo standard errors, by which a probability must pass the confidence


class Option(NamedTuple):
    """Some changes, as a code for each action or NaN, and what would come of them."""

    codes: np.ndarray
    cost: float
    probability: float
    error: float  # the probability's Monte Carlo standard error
    shortfall: float  # the outcome's mean distance from the goal


class _UnitVersions:
    """Many draws of one unit's parameters and noise, on which changes are tried."""

    def __init__(
        self,
        state: WorldState,
        row: int,
        target: Target,
        goal: Scoring,
        causes: Collection[str],
        actions: Sequence[Action],
    ) -> None:
        self._goal, self._target = goal, target
        of_units = (v for v in state.program.variables.values() if v.per_unit)
        inputs = [v for v in of_units if v.name in causes and v.kind != "deterministic"]
        draws = thinned(state.abduction, _VERSIONS)
        if len(draws) > _VERSIONS * 0.9:
            self._copies, of_unit = 1, inputs_of(state, inputs, row)
        else:
            self._copies = next(count for count in _COPIES if count * len(draws) >= _VERSIONS)
            of_unit = inputs_of(WorldState(copies_of(state.abduction, row, self._copies)), inputs)
        self._of_unit = {key: array[draws] for key, array in of_unit.items()}
        self._actions = [
            Intervention(a.name, a.target, torch.zeros(1, 1), is_partial=True) for a in actions
        ]
        rows = _BATCH * self._copies
        asked = [Output(self._target.variable.name)]
        self._simulator = Simulator(state, draws, rows, asked, actions=self._actions, calls=16)

    def _distances(self, values: Tensor) -> Tensor:
        if isinstance(goal := self._goal.event, pd.Interval):
            return (goal.left - values).clamp(min=0) + (values - goal.right).clamp(min=0)
        assert goal is not None
        scale = own_scale(self._target)
        return (scale(values)[..., None] - scale(goal)).abs().amin(-1)

    def outcomes(self, codes: np.ndarray) -> np.ndarray:
        """For a batch of candidates, the last three fields of each one's `Option`."""
        padded = torch.from_numpy(np.resize(codes, (_BATCH, codes.shape[1])))
        settings = dict(zip(self._actions, padded.repeat(self._copies, 1).T[:, None], strict=True))
        parts = []
        for draws in self._simulator.spans():
            unit = {k: a[draws].repeat_interleave(_BATCH, 1) for k, a in self._of_unit.items()}
            parts += self._simulator(draws, unit | settings)
        values = self._target.select(torch.cat(parts)).unflatten(1, (self._copies, _BATCH))
        by_draw = self._goal(values).mean(1)
        chance, versions = by_draw.mean(0), len(values) * self._copies
        # Copies share their draw's parameters, so with few draws it is those that limit precision.
        variance = by_draw.var(0, correction=int(len(values) > 1)) / len(values)
        error = torch.maximum(variance, chance * (1 - chance) / versions).sqrt()
        results = torch.stack([chance, error, self._distances(values).mean((0, 1))])
        return results[:, : len(codes)].cpu().numpy()


class _Search:
    """Tries candidates from the cheapest, and remembers the one that came nearest."""

    def __init__(
        self, versions: _UnitVersions, actions: Sequence[Action], cost: Any, confidence: float
    ) -> None:
        self._versions, self._actions, self._confidence = versions, actions, confidence
        self._cost = cost if callable(cost) else None
        self.nearest: Option | None = None

    def changes(self, codes: np.ndarray) -> dict[str, Any]:
        pairs = zip(self._actions, codes, strict=True)
        return {action.name: action.value(code) for action, code in pairs if not np.isnan(code)}

    def _costs(self, candidates: np.ndarray, changed: Sequence[int]) -> np.ndarray:
        if self._cost is None or not changed:
            parts = (self._actions[i].cost(candidates[:, i]) for i in changed)
            return sum(parts, np.zeros(len(candidates)))
        now = {action.name: action.value(action.now) for action in self._actions}
        costs = np.array([self._cost(now | self.changes(codes)) for codes in candidates], float)
        if not (costs >= 0).all():
            raise QueryError(
                "`cost` must give a number of 0 or more, or infinity for what is not allowed."
            )
        return costs

    def _cheapest(self, values: Mapping[int, np.ndarray], ceiling: float) -> Option | None:
        """On the grid of some actions' `values`, the cheapest that is sure enough."""
        combinations = list(itertools.product(*values.values()))
        candidates = np.full((len(combinations), len(self._actions)), np.nan)
        candidates[:, list(values)] = np.reshape(combinations, (len(combinations), len(values)))
        costs = self._costs(candidates, list(values))
        order = costs.argsort(kind="stable")[: (costs < ceiling).sum()]
        for start in range(0, len(order), _BATCH):
            batch = order[start : start + _BATCH]
            results = self._versions.outcomes(candidates[batch])
            for option in map(Option, candidates[batch], costs[batch], *results):
                if option.probability - _MARGIN * option.error >= self._confidence - 1e-12:
                    return option
                options = [self.nearest or option, option]
                self.nearest = min(options, key=lambda o: (-o.probability, o.shortfall, o.cost))
        return None

    def best(self, changed: Sequence[int], ceiling: float) -> Option | None:
        """The cheapest option that changes just these actions, if it costs under the `ceiling`."""
        actions = {i: self._actions[i] for i in changed}
        count = _points(list(actions.values()))
        best = self._cheapest({i: action.tried(count) for i, action in actions.items()}, ceiling)
        return best and self._refined(best, actions, count)

    def _refined(self, best: Option, actions: Mapping[int, Action], count: int) -> Option:
        """Search a grid around the best so far, and make it finer whenever it has none better."""
        steps = {i: np.ptp(a.ends) / (count - 1) for i, a in actions.items() if a.codes is None}
        count = max(count, 5)
        if not steps:
            return best
        for _ in range(_REFINEMENTS):
            near = {i: best.codes[[i]] for i in actions}
            for i, step in steps.items():
                near[i] = actions[i].tried(count, (best.codes[i] - step, best.codes[i] + step))
            if cheaper := self._cheapest(near, best.cost * (1 - _LEAST_SAVING)):
                best = cheaper
            else:
                steps = {i: step / 3 for i, step in steps.items()}
        return best


def _points(actions: Sequence[Action]) -> int:
    """How many values are tried in each range, when these actions change together."""
    ranges = sum(action.codes is None for action in actions)
    return int(np.clip(round(_GRID ** (1 / max(ranges, 1))), 3, _BATCH))


def _subsets(actions: Sequence[Action]) -> list[tuple[int, ...]]:
    """Every set of the actions, by their positions, from the smallest."""
    places, subsets, total = range(len(actions)), [], 0
    by_size = (itertools.combinations(places, size) for size in range(len(places) + 1))
    for subset in itertools.chain.from_iterable(by_size):
        chosen = [actions[i] for i in subset]
        total += max(math.prod(len(action.tried(_points(chosen))) for action in chosen), _BATCH)
        if total > _MAX_CANDIDATES:
            raise QueryError(
                f"These actions have over {_MAX_CANDIDATES:,} combinations. Allow fewer variables, "
                "or list fewer values for each."
            )
        subsets.append(subset)
    return subsets


def _as_event(goal: Any, outcome: Target) -> Any:
    """A pair of numbers is a range, as it is in `actions`."""
    if isinstance(goal, tuple) and len(goal) == 2 and all(isinstance(end, Real) for end in goal):
        return pd.Interval(*sorted(goal), closed="both")
    is_continuous = outcome.variable.kind == "sample" and not outcome.variable.discrete
    if goal is None or (is_continuous and not isinstance(goal, pd.Interval)):
        raise QueryError("Give the `goal` as a range, such as `(600, np.inf)`, or as a label.")
    return goal


def recourse(
    world: World,
    outcome: str,
    goal: Any,
    actions: Mapping[str, Any],
    unit: Any = None,
    cost: Mapping[str, float] | Callable[[dict[str, Any]], float] | None = None,
    confidence: float = 0.9,
) -> pd.DataFrame:
    """The cheapest changes that would have brought one unit's outcome into a goal.

    What a change causes downstream counts, and the unit keeps its own noise.

    Parameters
    ----------
    world, outcome
        As in `effect`.
    goal
        A value or label, a list of them, or a range as in `actions`.
    actions
        For each variable that may be set: a list of its allowed values, or a range as
        `(low, high)` or a `pandas.Interval`. No other variable is set.
    unit
        The unit's label, unless the world has only one.
    cost
        For each action, the cost of one unit of change, or of another label. Or a function from a
        dict of all their values, new or not, to the cost. By default a standard deviation of the
        table costs 1, and so does another label.
    confidence
        The least probability with which a change must reach the goal.

    Returns
    -------
    pandas.DataFrame
        The `changes` as a dict for `do`, with their `cost` and `probability`, cheapest first. There
        is a row for each set of variables that does better than any part of it. If nothing allowed
        will do, it is empty and says so, and `attrs["nearest_miss"]` has those three.

    Raises
    ------
    cfpp.errors.QueryError
        If an action is no cause of the outcome, its present value is not known, or the actions have
        too many combinations.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> patient = fit.abduct({"age": 0.0, "t": 0, "m": 0.0, "y": 0.0}, seed=0)
    >>> ways = cfpp.estimands.recourse(patient, "y", (1, np.inf), {"t": [0, 1]})
    >>> list(ways["changes"][0])
    ['t']
    """
    same_units(world)
    if not (isinstance(confidence, float | int) and 0 < confidence <= 1):
        raise QueryError(f"`confidence` is a probability above 0, such as 0.9, not {confidence!r}.")
    goal = _as_event(goal, world.state.target(outcome))
    scoring, row = scalar_scoring(world, outcome, goal), world.state.units.position(unit)
    allowed, target = actions_of(world, row, actions, cost), world.state.target(outcome)
    causes = checked_causes(world.state, outcome, "recourse")
    movers = causes - {target.variable.name}
    if idle := [action.name for action in allowed if action.target.variable.name not in movers]:
        raise QueryError(
            f"Leave {listing(idle)} out of `actions`, which may hold only causes of {outcome!r}."
        )
    subsets = _subsets(allowed)
    versions = _UnitVersions(world.state, row, target, scoring, causes, allowed)
    search = _Search(versions, allowed, cost, confidence)
    best: dict[frozenset[int], Option] = {}
    for subset in subsets:
        of_parts = (option.cost for changed, option in best.items() if changed < set(subset))
        if option := search.best(subset, min(of_parts, default=math.inf)):
            best[frozenset(subset)] = option

    def described(option: Option) -> dict[str, Any]:
        changes = search.changes(option.codes)
        return {
            "changes": changes,
            "cost": float(option.cost),
            "probability": float(option.probability),
        }

    options = sorted(best.values(), key=lambda option: option.cost)
    table = Summary(list(map(described, options)), columns=["changes", "cost", "probability"])
    notes = []
    about: dict[str, Any] = {"outcome": outcome, "confidence": confidence}
    if not options:
        assert search.nearest
        options = [search.nearest]
        miss = about["nearest_miss"] = described(search.nearest)
        notes.append(
            f"Nothing allowed gives {event_in_words(outcome, goal)} with a probability of "
            f"{confidence:.0%}. The nearest miss is {changes_in_words(miss['changes'])}, with "
            f"{miss['probability']:.1%}."
        )
    shown = [world.do(search.changes(option.codes)) for option in options]
    finish(table, [world, *shown], outcome, notes=notes, event=goal, **about)
    table.notes = notes_of([table])
    return table
