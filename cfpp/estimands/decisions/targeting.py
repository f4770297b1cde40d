"""Whom to treat: a small tree on covariates, and what it would gain."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing, rounded
from cfpp.estimands.conditional import conditional_effects
from cfpp.estimands.decisions.optimism import out_of_sample
from cfpp.estimands.decisions.trees import Branch, Tree, TreeSearch
from cfpp.estimands.outcomes import scalar_scoring
from cfpp.estimands.treatments import levels_of, names_in
from cfpp.worlds import clusters
from cfpp.worlds.arrays import align, by_unit
from cfpp.worlds.intervention import Readable
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import codes_of, own_scale
from cfpp.worlds.simulator import thinned
from cfpp.worlds.world import World

_MAX_UNITS, _MAX_QUESTIONS, _MAX_DEPTH = 200_000, 600, 4
_CUTS = 31  # of a feature, at the most
_WORK = 2**29  # units times questions squared, for one tree
_PERTURBED = 60  # draws, each of which gives two trees
_FEW_LABELS = 7  # of which every subset is a question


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
    _levels: Mapping[str, Sequence[Any]]  # of the treatment and the features, which fix their codes

    def __deepcopy__(self, memo: Any) -> "Policy":
        return self

    def __call__(self, v: Mapping[str, Tensor]) -> Tensor:
        """Each unit's treatment, from the variables `v` that `do` gives to a rule."""
        for name, levels in self._levels.items():
            if isinstance(v, Readable) and v.levels(name)[: len(levels) or None] != levels:
                raise QueryError(
                    f"This policy was chosen where {name!r} had other labels. Use it on worlds "
                    "of the same fit, such as `fit.abduct(new_units)`."
                )

        def follow(tree: Tree) -> Tensor:
            if not isinstance(tree, Branch):
                return torch.tensor(self._codes[tree], dtype=torch.float64)
            question = self._questions[tree.question]
            return torch.where(question(v[question.feature]), follow(tree.yes), follow(tree.no))

        return follow(self._tree)

    def lines(self) -> list[str]:
        """The tree as indented text.

        Returns
        -------
        list of str
            A line for each question and each decision.
        """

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
            return (
                f"{rounded(float(draws.mean()))} (90% interval: {rounded(low)} to {rounded(high)})"
            )

        sentences = [
            f"It treats {self.share:.0%} of the units. The mean gain over treating no one is "
            f"{in_words(self.gain)}.",
            "The gain over the better of treating everyone and treating no one is "
            f"{in_words(self.gain_from_targeting)}.",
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
    if not v.per_unit or target.shape or v.name in world.state.reached():
        raise QueryError(f"{name!r} must have one value for each unit, which no `do` has changed.")
    if cells is None or target.select(cells).isnan().any():
        raise QueryError(
            f"{name!r} is not observed for every unit. Leave it out, or choose the policy on the "
            "units that have it, as in `fit.abduct(table.dropna())`."
        )
    if not v.is_given and program.order[v.name] > program.order[t.name]:
        raise QueryError(
            f"A rule for {treatment!r} cannot read {name!r}, which comes after it in the model. "
            f"Put that site first, or add a formula such as `{treatment} ~ {name}`."
        )
    return target.select(cells)


def _shortest_between(low: float, high: float) -> float:
    """A round number from `low` up to but not including `high`."""
    rounded = (float(f"{(low + high) / 2:.{digits}g}") for digits in range(1, 17))
    return next((number for number in rounded if low <= number < high), low)


def _about_labels(name: str, levels: Sequence[Any]) -> list[Question]:
    """Each way to part a few labels in two. Of many, each one against the rest."""
    codes, questions = range(len(levels)), []
    for size in range(1, len(levels) // 2 + 1 if len(levels) <= _FEW_LABELS else 2):
        for part in itertools.combinations(codes, size):
            if 2 * size < len(levels) or 0 in part:  # the other half is the same question
                words = " or ".join(str(levels[code]) for code in part)
                questions.append(
                    Question(name, f"{name} is {words}", f"{name} is not {words}", None, part)
                )
    return questions


def _questions(world: World, name: str, values: Tensor, cuts: int) -> list[Question]:
    labels = world.state.target(name).labels
    if labels:
        codes = list(range(len(labels.levels)))
        if not (labels.ordered or labels.numbers):
            return _about_labels(name, labels.levels)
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
    if isinstance(cost, str) and cost not in world:
        raise QueryError(
            f"The model has no {cost!r}. Pass the column itself, as `table[{cost!r}]`."
        )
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


def _clusters(world: World, features: Collection[str]) -> np.ndarray | None:
    """The sets of units that were sampled together, or None if the tree may ask which set it is."""
    abduction, program = world.state.abduction, world.state.program
    clusterings = clusters.inherited(abduction)
    if not clusterings:
        return np.arange(len(abduction.units))
    if any(program.target(name).variable.name in program.spec.groups for name in features):
        return None
    if any(clustering.name in features for clustering in clusterings):
        return None
    codes = (c.codes.read(slice(0, 1), slice(0, len(abduction.units)))[0] for c in clusterings)
    return min((c.unique(return_inverse=True)[1] for c in codes), key=torch.max).cpu().numpy()


def _corrected(
    gain: xr.DataArray,
    world: World,
    net: xr.DataArray,
    search: TreeSearch,
    treats: np.ndarray,
    choose: Callable[[np.ndarray], np.ndarray],
    sampled: np.ndarray | None,
) -> xr.DataArray:
    """Draws of a tree's gain, centred on the estimate that is free of optimism, and widened."""
    abduction, draws = world.state.abduction, thinned(world.state.abduction, _PERTURBED)
    rng = np.random.default_rng(abduction.key("policy") % 2**63)
    rewards = search.weights * net.mean(("chain", "draw")).values
    some = net.isel(draw=draws[draws < abduction.draws].tolist()).values.reshape(len(draws), -1)
    expected, sd = out_of_sample(choose, rewards, search.weights * some - rewards, sampled, rng)
    # The trees that were chosen again may treat many more than ours, which can lose only so much.
    at_stake = (search.weights * np.abs(some)).mean(0) @ treats
    shift = np.clip(expected, -at_stake, at_stake) - rewards @ treats
    return gain + shift + min(sd, at_stake) * rng.normal(size=gain.shape)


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
        The most questions that are asked of a unit. A question cuts a number at one of up to 31
        quantiles, parts up to 7 labels in any way, or sets one of more labels against the rest. Up
        to a depth of 2, all such trees are tried.

    Returns
    -------
    Policy
        It prints itself, is a rule for `do`, and has draws of its `gain`.

    Raises
    ------
    cfpp.errors.QueryError
        If a feature comes from the treatment or has empty cells, or the units are too many.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> rule = cfpp.estimands.policy(world, "t", "y", ["age"], better="higher", depth=1)
    >>> round(rule.share, 2)
    1.0
    >>> under_the_policy = world.do(t=rule)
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
    weights = Population(abduction).typical_weights()[0].cpu().numpy()
    answers = torch.stack([question(columns[question.feature]) for question in questions], 1)
    search = TreeSearch(answers.double().cpu().numpy(), weights / weights.sum())
    tree = search.best(search.weights * net.mean(("chain", "draw")).values, depth, limit)
    treats, sampled = search.treated(tree), _clusters(world, columns)
    target = "sample" if sampled is None else "population"
    gain, of_all = world.mean(net * treats, target=target), limit * world.mean(net, target=target)

    def choose(rewards: np.ndarray) -> np.ndarray:
        return search.treated(search.best(rewards, depth, limit))

    if isinstance(tree, Branch):  # to treat all or none involves no targeting
        gain = _corrected(gain, world, net, search, treats, choose, sampled)
    about = {k: effects.attrs[k] for k in ("method", "couplings", "note") if k in effects.attrs}
    reference, treated = codes_of(world.state.target(treatment), values, "`values`").tolist()
    return Policy(
        gain.rename("gain").drop_attrs().assign_attrs(about, quantity="gain over treating no one"),
        (gain - of_all.clip(min=0))
        .rename("gain")
        .drop_attrs()
        .assign_attrs(about, quantity="gain from targeting"),
        by_unit(abduction, torch.from_numpy(treats)).rename("treats"),
        float(search.weights @ treats),
        tree,
        questions,
        (reference, treated),
        (f"{treatment} = {values[0]}", f"{treatment} = {values[1]}"),
        {name: world.state.target(name).levels for name in (treatment, *columns)},
    )
