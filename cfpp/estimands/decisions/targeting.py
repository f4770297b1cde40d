"""Whom to treat: a small tree on covariates, and what it would gain."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.conditional import conditional_effects
from cfpp.estimands.decisions.trees import Branch, Tree, TreeSearch
from cfpp.estimands.outcomes import scalar_scoring
from cfpp.estimands.treatments import levels_of, names_in
from cfpp.worlds.arrays import align, by_unit
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import codes_of, own_scale
from cfpp.worlds.simulator import thinned
from cfpp.worlds.world import World

_MAX_UNITS, _MAX_QUESTIONS, _MAX_DEPTH = 200_000, 600, 4
_CUTS = 31  # of a feature, at the most
_WORK = 2**29  # units times questions squared, for one tree
_PERTURBED = 60  # draws, each of which gives two trees
_NUDGE = 0.5  # as if a fifth of the data were held out


class Question(NamedTuple):
    """Whether a feature is at most a `threshold`, or else has one of some `codes`."""

    feature: str
    yes: str  # in words
    no: str
    threshold: float | None = None
    codes: tuple[int, ...] = ()

    def __call__(self, values: Tensor) -> Tensor:
        if self.threshold is not None:
            return values <= self.threshold
        return (values[..., None] == torch.tensor(self.codes)).any(-1)


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A tree that says whom to treat. It prints itself, and is a rule for `do`.

    Attributes
    ----------
    gain
        Over `(chain, draw)`: its mean gain for a unit over treating no one, net of any cost, and
        free of the optimism of having been chosen.
    gain_from_targeting
        The same, over the better of treating no one and treating all. Under a budget, "all" is as
        many as it allows, chosen at random.
    treats
        Over `unit`: whether it treats each one.
    share
        The share of the population that it treats.
    """

    gain: xr.DataArray
    gain_from_targeting: xr.DataArray
    treats: xr.DataArray
    share: float
    _tree: Tree
    _questions: Sequence[Question]
    _codes: tuple[float, float]  # of the reference, and of the treatment
    _words: tuple[str, str]

    def __deepcopy__(self, memo: Any) -> "Policy":
        return self

    def __call__(self, v: Mapping[str, Tensor]) -> Tensor:
        def follow(tree: Tree) -> Tensor:
            if not isinstance(tree, Branch):
                return torch.tensor(self._codes[tree], dtype=torch.float64)
            question = self._questions[tree.question]
            return torch.where(question(v[question.feature]), follow(tree.yes), follow(tree.no))

        return follow(self._tree)

    def lines(self) -> list[str]:
        """The tree as indented text."""

        def written(tree: Tree, indent: str) -> Iterator[str]:
            assert isinstance(tree, Branch)
            question = self._questions[tree.question]
            for condition, below in (question.yes, tree.yes), (question.no, tree.no):
                if isinstance(below, Branch):
                    yield from [f"{indent}if {condition}:", *written(below, indent + "    ")]
                else:
                    yield f"{indent}if {condition}: {self._words[below]}"

        if isinstance(self._tree, Branch):
            return list(written(self._tree, ""))
        return [f"for everyone: {self._words[self._tree]}"]

    def __repr__(self) -> str:
        def in_words(draws: xr.DataArray) -> str:
            low, high = np.quantile(draws, [0.05, 0.95])
            return f"{float(draws.mean()):.3g} (90%: {low:.3g} to {high:.3g})"

        sentences = [
            f"It treats {self.share:.0%}, and gains {in_words(self.gain)} over treating no one.",
            f"Targeting accounts for {in_words(self.gain_from_targeting)} of that.",
            self.gain.attrs.get("note", ""),
        ]
        return "\n".join([*self.lines(), *filter(None, sentences)])


def _covariate(world: World, name: str, treatment: str, outcome: str) -> Tensor:
    """Its factual values. It must be known for every unit before the treatment is chosen."""
    program, target = world.state.program, world.state.target(name)
    t, y = (program.target(k).variable for k in (treatment, outcome))
    v, cells = target.variable, world.state.abduction.evidence.values.get(target.variable.name)
    if v.name in program.descendants([t.name, y.name]):
        raise QueryError(
            f"{name!r} comes from the treatment or the outcome, so it is not known when the "
            "treatment is chosen. Use covariates alone."
        )
    if v.is_site and program.order[v.name] > program.order[t.name]:
        raise QueryError(
            f"A rule for {treatment!r} cannot read {name!r}, which comes after it in the model. "
            "Put that site first, or give the treatment a mechanism that follows it."
        )
    if not v.per_unit or target.shape or v.name in world.state.reached():
        raise QueryError(f"{name!r} must have one value for each unit, which no `do` has changed.")
    if cells is None or target.select(cells).isnan().any():
        raise QueryError(f"{name!r} is not observed for every unit. Fill it in, or leave it out.")
    return target.select(cells)


def _shortest_between(low: float, high: float) -> float:
    """A round number from `low` up to but not including `high`."""
    rounded = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 17))
    return next((number for number in rounded if low <= number < high), low)


def _questions(world: World, name: str, values: Tensor, cuts: int) -> list[Question]:
    labels = world.state.target(name).labels
    if labels:
        codes = list(range(len(labels.levels)))
        if not (labels.ordered or labels.numbers):
            asked = codes[:1] if len(codes) == 2 else codes
            levels = {code: labels.levels[code] for code in asked}
            return [
                Question(name, f"{name} is {k}", f"{name} is not {k}", None, (c,))
                for c, k in levels.items()
            ]
        order = sorted(codes, key=labels.numbers.__getitem__) if labels.numbers else codes
        ends = [(labels.levels[order[i]], tuple(order[: i + 1])) for i in range(len(order) - 1)]
        return [Question(name, f"{name} <= {k}", f"{name} > {k}", None, c) for k, c in ends]
    cells = values.cpu().numpy()
    distinct = np.unique(cells)
    lows = distinct[:-1]
    if len(lows) > cuts:
        lows = np.unique(np.quantile(cells, np.arange(1, cuts + 1) / (cuts + 1), method="lower"))
        lows = lows[lows < distinct[-1]]
    highs = distinct[np.searchsorted(distinct, lows) + 1]
    thresholds = [
        a if b - a == 1 else _shortest_between(a, b)
        for a, b in zip(lows.tolist(), highs.tolist(), strict=True)
    ]
    return [Question(name, f"{name} <= {k:.12g}", f"{name} > {k:.12g}", k) for k in thresholds]


def _costs(world: World, cost: Any, treatment: str, outcome: str) -> xr.DataArray:
    abduction = world.state.abduction
    if isinstance(cost, str):
        costs = own_scale(world.state.target(cost))(_covariate(world, cost, treatment, outcome))
    else:
        aligned = align(abduction, cost, "`cost`")
        if aligned.extra or aligned.is_lazy or len(aligned.values) > 1:
            raise QueryError("`cost` is a number, a column's name, or one number for each unit.")
        costs = aligned.numbers(None, "`cost`")[0].expand(len(abduction.units))
    if not costs.isfinite().all():
        raise QueryError(f"`cost` is missing {abduction.units.where(~costs.isfinite())}.")
    return by_unit(abduction, costs)


def _out_of_sample(
    search: TreeSearch, rewards: np.ndarray, deviations: np.ndarray, depth: int, budget: float
) -> tuple[float, float]:
    """The gain of trees that are chosen as ours was, and the further variance of that estimate.

    Posterior `deviations` of the rewards stand in for their sampling error. A tree that is chosen
    on `rewards + a * deviation` is independent of `rewards - deviation / a`, on which it is judged
    (data fission; Leiner et al. 2023). The variance is Stein's, for how much the choice moves.
    """
    up, down = (
        np.array(
            [search.treated(search.best(rewards + nudge * d, depth, budget)) for d in deviations]
        )
        for nudge in (_NUDGE, -_NUDGE)
    )
    # How far each deviation's change of tree gains under each deviation.
    responses = (up.astype(float) - down) @ deviations.T / (2 * _NUDGE)
    gain = (up.mean(0) + down.mean(0)) / 2 @ rewards - responses.diagonal().mean()
    products = (responses * responses.T)[~np.eye(len(deviations), dtype=bool)]
    return gain, max(products.mean(), 0) if len(products) else 0.0


def _check_options(world: World, better: str, budget: float | None, depth: int) -> None:
    if better not in ("higher", "lower"):
        raise QueryError(f"`better` is 'higher' or 'lower', not {better!r}.")
    if budget is not None and not (isinstance(budget, Real) and 0 <= float(budget) <= 1):
        raise QueryError(
            f"`budget` is the largest share of units to treat, from 0 to 1, not {budget!r}."
        )
    if depth not in range(1, _MAX_DEPTH + 1):
        raise QueryError(f"`depth` is a whole number from 1 to {_MAX_DEPTH}, not {depth!r}.")
    if not 1 < len(world.state.units) <= _MAX_UNITS or world.state.abduction.is_selected:
        raise QueryError(
            f"A policy is chosen on 2 to {_MAX_UNITS:,} units that were not `selected`. Abduct a "
            "random sample of the population, which needs only the covariates."
        )


def policy(
    world: World,
    treatment: str,
    outcome: str,
    features: str | Sequence[str],
    better: str,
    cost: Any = 0,
    budget: float | None = None,
    depth: int = 2,
    *,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> Policy:
    """Choose whom to treat by a small tree on covariates, and say what that would gain.

    It rests on each unit's expected effect given its covariates, and so on no coupling.

    Parameters
    ----------
    world, treatment, outcome, values, event
        As in `effect`.
    features
        The covariates that the tree may ask about.
    better
        Whether a `"higher"` or a `"lower"` outcome is better.
    cost
        What treating a unit costs, in the outcome's units: a number, the name of a covariate, or
        one number for each unit.
    budget
        The largest share of the units that may be treated.
    depth
        The most questions that are asked of a unit. Up to 2, the tree is the best there is, with
        cuts at up to 31 quantiles of each feature.

    Returns
    -------
    Policy
        It prints itself, is a rule for `do`, and has draws of its `gain`.
    """
    values = levels_of(world, treatment, values)
    _check_options(world, better, budget, depth)
    scalar_scoring(world, outcome, event)
    abduction, limit = world.state.abduction, 1.0 if budget is None else budget
    columns = {name: _covariate(world, name, treatment, outcome) for name in names_in(features)}
    room = min((_WORK / len(abduction.units)) ** 0.5, _MAX_QUESTIONS / 2)
    cuts = int(np.clip(room / max(len(columns), 1), 3, _CUTS))
    questions = [q for name, cells in columns.items() for q in _questions(world, name, cells, cuts)]
    if not 0 < len(questions) <= _MAX_QUESTIONS:
        raise QueryError(
            f"The features {listing(columns)} give {len(questions):,} ways to split the units, and "
            f"there must be 1 to {_MAX_QUESTIONS}. Use features that vary, with few labels."
        )
    costs = _costs(world, cost, treatment, outcome)
    effects = conditional_effects(world, treatment, outcome, values, event=event)
    net = (effects if better == "higher" else -effects) - costs.values
    population, chosen = Population(abduction), thinned(abduction, _PERTURBED)
    shares = population.typical_weights()[0].cpu().numpy()
    shares = shares / shares.sum()
    rewards = shares * net.mean(("chain", "draw")).values
    weights = torch.cat([population.weights(slice(k, k + 1)) for k in chosen.tolist()])
    some = net.isel(draw=chosen[chosen < abduction.draws].tolist()).values.reshape(weights.shape)
    deviations = (weights / weights.sum(1, keepdim=True)).cpu().numpy() * some - rewards
    answers = torch.stack([question(columns[question.feature]) for question in questions], 1)
    search = TreeSearch(answers.double().cpu().numpy(), shares)
    tree = search.best(rewards, depth, limit)
    treats = search.treated(tree)

    honest, variance = _out_of_sample(search, rewards, deviations, depth, limit)
    apparent, of_all = world.mean(net * treats), limit * world.mean(net)
    luck = np.random.default_rng(abduction.key("policy") % 2**63).normal(size=apparent.shape)
    gain = apparent + (honest - treats @ rewards) + variance**0.5 * luck
    about = {k: effects.attrs[k] for k in ("method", "couplings", "note") if k in effects.attrs}
    reference, treated = codes_of(world.state.target(treatment), values, "`values`").tolist()
    return Policy(
        gain.rename("gain").drop_attrs().assign_attrs(about, quantity="gain over treating no one"),
        (gain - of_all.clip(min=0))
        .rename("gain")
        .drop_attrs()
        .assign_attrs(about, quantity="gain from targeting"),
        by_unit(abduction, torch.from_numpy(treats)).rename("treats"),
        float(shares @ treats),
        tree,
        questions,
        (reference, treated),
        (f"{treatment} = {values[0]}", f"{treatment} = {values[1]}"),
    )
