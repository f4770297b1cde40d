"""A small discrete model as tables: each way in which one unit's mechanisms could respond.

A *context* fixes the unit's noise, and so each variable's value for all values of its parents.
Under the quantile coupling a site has few such responses, whose probabilities are exact.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from cfpp.errors import DataError, QueryError, listing
from cfpp.noise.families import Distribution
from cfpp.structure import validity
from cfpp.structure.operators import closure
from cfpp.structure.variables import Target, Variable
from cfpp.worlds.plan import Output
from cfpp.worlds.simulator import Simulator, thinned
from cfpp.worlds.state import WorldState

MAX_SETTINGS = 2**20  # of one variable's parents, of the unobserved ones, or of a whole search
_MAX_LEVELS = 64
_MAX_CONTEXTS = 2**16
_DRAWS = 200
_SAMPLED_RESPONSES = 2**14  # for a coupling whose noise is not one number


def too_large(what: str) -> QueryError:
    return QueryError(
        f"An exact search for actual causes would take too long, as {what}. Name fewer "
        "`candidates`, observe more, or ask `attribute`, `what_if` or `causation` instead."
    )


@dataclass(frozen=True)
class Node:
    """A discrete variable of the unit. Its values are held as places among its `levels`.

    `chances` is over (draws, settings of the parents, levels). An argument has none.
    """

    variable: Variable
    levels: Tensor
    parents: tuple["Node", ...]
    chances: np.ndarray | None

    def setting(self, values: Mapping[str, Any]) -> Any:
        """The place of the parents' values among all their settings."""
        place = 0
        for parent in self.parents:
            place = place * len(parent.levels) + values[parent.variable.name]
        return place

    @property
    def is_exact(self) -> bool:
        """Whether the probabilities of its responses are."""
        is_by_quantile = self.variable.coupling == "same quantile"
        return self.variable.kind != "sample" or is_by_quantile or not self.parents


class Context(NamedTuple):
    """For each node, its actual value and its value for each setting of its parents."""

    values: tuple[int, ...]
    responses: tuple[tuple[int, ...], ...]


def _seen_values(state: WorldState, row: int) -> dict[str, Tensor]:
    evidence, variables = state.abduction.evidence, state.program.variables
    bounds = {k: ends[row] for k, ends in evidence.bounds.items() if variables[k].per_unit}
    if bounded := [name for name, ends in bounds.items() if not ends.isnan().all()]:
        raise QueryError(
            f"Actual causes need exact values, so give no interval for {listing(bounded)}."
        )
    cells = {k: values[row] for k, values in evidence.values.items() if variables[k].per_unit}
    return {name: value for name, value in cells.items() if not value.isnan().any()}


class TabulatedUnit:
    """One unit's discrete variables, among an outcome's causes and those of its evidence.

    Attributes
    ----------
    nodes
        The outcome's causes, with causes before effects.
    """

    def __init__(self, state: WorldState, row: int, outcome: Variable) -> None:
        self._state, self._variables = state, state.program.variables
        self._seen = _seen_values(state, row)
        program = state.program
        causes = program.ancestors([outcome.name])
        needed = program.ancestors([outcome.name, *self._clues(causes)])
        has_parameters = any(
            self._variables[k].kind == "sample" and not self._variables[k].per_unit for k in needed
        )
        self._draws = thinned(state.abduction, _DRAWS) if has_parameters else torch.zeros(1).long()
        self._nodes: dict[str, Node] = {}
        self._likelihoods: list[Node] = []  # of the observed sites that are no nodes
        for name in sorted(needed, key=program.order.__getitem__):
            if self._variables[name].per_unit:
                self._add(self._variables[name], name in causes, name == outcome.name)
        self.nodes = [node for name, node in self._nodes.items() if name in causes]

    def _clues(self, causes: set[str]) -> list[str]:
        """The observed sites that may say something about an unobserved cause."""
        sites = (v for v in self._variables.values() if v.kind == "sample" and v.per_unit)
        unseen = {v.name for v in sites} - self._seen.keys()
        ancestors = self._state.program.ancestors
        return [
            name
            for name in (self._seen if causes & unseen else ())
            if ancestors(self._variables[name].parents, cut=self._seen) & unseen
        ]

    def _nodes_behind(self, v: Variable) -> tuple[Node, ...]:
        def unlisted(name: str) -> Sequence[str]:
            is_passed = name not in self._nodes and self._variables[name].kind == "deterministic"
            return list(self._variables[name].parents) if is_passed else []

        behind = closure(v.parents, unlisted)
        return tuple(node for name, node in self._nodes.items() if name in behind)

    def _for_each_setting(self, v: Variable, parents: Sequence[Node], what: Any) -> Tensor:
        """Something of a site, over (draws, settings of its parents, ...)."""
        count = math.prod(len(parent.levels) for parent in parents)
        if count * len(self._draws) > 16 * MAX_SETTINGS or count > MAX_SETTINGS:
            raise too_large(f"the parents of {v.name!r} have {count:,} settings")
        fixed = (
            k for k in self._seen if self._variables[k].kind != "deterministic" and k != v.name
        )
        supplied = {name: self._seen[name][None, None] for name in fixed}
        grids = torch.meshgrid([p.levels for p in parents], indexing="ij") if parents else ()
        supplied |= {p.variable.name: g.reshape(1, -1) for p, g in zip(parents, grids, strict=True)}
        outputs = [Output(v.name, what)]
        simulator = Simulator(self._state, self._draws, count, outputs, sites=supplied)
        return torch.cat([simulator(draws, supplied)[0] for draws in simulator.spans()])

    def _densities(self, v: Variable, parents: Sequence[Node], values: Tensor) -> np.ndarray:
        def densities(law: Distribution, like: Tensor) -> Tensor:
            logs = [validity.log_density(law, value.expand(like.shape)) for value in values]
            return torch.stack(
                [log.reshape(*like.shape[: like.dim() - len(v.shape)], -1).sum(-1) for log in logs],
                -1,
            )

        result = self._for_each_setting(v, parents, densities).exp()
        # Torch keeps a probability of 0 a little above it.
        return torch.where((result < 1e-14) & v.discrete, 0, result).cpu().numpy()

    def _add(self, v: Variable, is_cause: bool, is_outcome: bool) -> None:
        parents = () if v.is_given else self._nodes_behind(v)
        if v.kind == "deterministic":
            return self._add_equation(v, parents, is_outcome)
        levels = None if v.shape else self._state.abduction.levels(Target(v))
        if v.is_given and v.name in self._seen:
            if (
                levels is not None
                and len(levels) > 1
                and v.name not in self._state.program.spec.groups
            ):
                self._nodes[v.name] = Node(v, levels, (), None)
        elif v.classes and not v.shape and not v.is_given:
            levels = torch.arange(v.classes, dtype=torch.float64)
            self._nodes[v.name] = Node(v, levels, parents, self._densities(v, parents, levels))
        elif v.name not in self._seen or (parents and is_cause):
            raise QueryError(
                f"Actual causes are searched among discrete variables, and {v.name!r} is not a "
                "single Bernoulli or categorical site. Such a variable must be observed, and have "
                "no discrete cause. Otherwise ask `attribute` or `what_if`."
            )
        elif parents:
            value = self._seen[v.name][None]
            self._likelihoods.append(Node(v, value, parents, self._densities(v, parents, value)))

    def _add_equation(self, v: Variable, parents: tuple[Node, ...], is_outcome: bool) -> None:
        """One that is no whole number, such as a linear predictor, is only a step on the way."""
        values = None if v.shape else self._for_each_setting(v, parents, "natural")
        if values is None or (values % 1).any() or len(values.unique()) > _MAX_LEVELS:
            if is_outcome or (parents and v.name in self._seen):
                raise QueryError(
                    f"Actual causes are searched among discrete variables, and {v.name!r} does not "
                    f"take up to {_MAX_LEVELS} whole values. Add a 0/1 site for the event, and "
                    "give the evidence on that."
                )
            return
        levels = values.unique()
        levels = torch.arange(2.0).double() if set(levels.tolist()) <= {0, 1} else levels
        chances = (values[..., None] == levels).double().cpu().numpy()
        self._nodes[v.name] = Node(v, levels, parents, chances)

    def _actual_values(self) -> tuple[dict[str, np.ndarray], np.ndarray, np.ndarray]:
        """Each way to fill in what was not seen: its values, its draw, and its probability."""
        draws = np.arange(len(self._draws))
        values, weights = dict[str, np.ndarray](), np.ones(len(draws))
        for node in (*self._nodes.values(), *self._likelihoods):
            name, count = node.variable.name, len(node.levels)
            chances = np.ones((len(draws), count))
            if node.chances is not None:
                chances = node.chances[draws, node.setting(values)]
            if name in self._seen and name in self._nodes:
                chances = chances * (node.levels == self._seen[name]).cpu().numpy()
            ways, levels = chances.nonzero()
            if len(ways) > MAX_SETTINGS:
                raise too_large("the unobserved variables have too many settings")
            values = {k: array[ways] for k, array in values.items()} | {name: levels}
            draws, weights = draws[ways], weights[ways] * chances[ways, levels]
        if not len(draws):
            raise DataError("This unit's values are impossible under the model.")
        weights = weights / np.bincount(draws, weights)[draws]
        return values, draws, weights / weights.sum()

    def contexts(self) -> dict[Context, float]:
        """Those that agree with the evidence, with their probabilities."""
        values, draws, weights = self._actual_values()
        contexts: dict[Context, float] = {}
        responses = {
            (node.variable.name, draw): _responses(node, draw)
            for node in self.nodes
            for draw in np.unique(draws).tolist()
        }
        work = 0
        for way, weight in enumerate(weights):
            actual = {name: int(array[way]) for name, array in values.items()}
            choices = [
                list(_agreeing(node, *responses[node.variable.name, draws[way]], actual))
                for node in self.nodes
            ]
            work += math.prod(map(len, choices))
            if work > MAX_SETTINGS or len(contexts) > _MAX_CONTEXTS:
                raise too_large("the evidence leaves too many ways for the noise to be")
            of_nodes = tuple(actual[node.variable.name] for node in self.nodes)
            for choice in itertools.product(*choices):
                context = Context(of_nodes, tuple(response for response, _ in choice))
                chance = weight * math.prod(chance for _, chance in choice)
                contexts[context] = contexts.get(context, 0.0) + chance
        return contexts


def _responses(node: Node, draw: int) -> tuple[np.ndarray, np.ndarray]:
    """Each response of a node, over (responses, settings), and its prior probability."""
    if node.chances is None:
        return np.arange(len(node.levels))[:, None], np.ones(len(node.levels))
    chances = node.chances[draw]
    if node.variable.kind != "sample":
        return chances.argmax(1)[None], np.ones(1)
    if node.is_exact:
        steps = (chances / chances.sum(1, keepdims=True)).cumsum(1)[:, :-1]
        ends = np.unique(np.r_[0, steps.ravel(), 1].round(14))
        quantiles = (ends[:-1] + ends[1:]) / 2
        return (steps < quantiles[:, None, None]).sum(2), np.diff(ends)
    v, probs = node.variable, torch.from_numpy(chances).expand(_SAMPLED_RESPONSES, -1, -1)
    law = dist.Bernoulli(probs[..., 1]) if v.family == "Bernoulli" else dist.Categorical(probs)
    sobol = torch.quasirandom.SobolEngine(math.prod(v.noise_shape), scramble=True, seed=draw)
    noise = torch.special.ndtri(sobol.draw(_SAMPLED_RESPONSES, dtype=torch.float64))
    noise = noise.reshape(-1, 1, *v.noise_shape).expand(v.noise.shape(law))
    drawn, counts = np.unique(v.noise.to_value(law, noise).long().cpu(), axis=0, return_counts=True)
    return drawn, counts / _SAMPLED_RESPONSES


def _agreeing(
    node: Node, responses: np.ndarray, chances: np.ndarray, actual: Mapping[str, int]
) -> Iterator[tuple[tuple[int, ...], float]]:
    """The responses that give a node its actual value, with their probabilities given that."""
    agrees = responses[:, node.setting(actual)] == actual[node.variable.name]
    if not agrees.any():
        raise QueryError(
            f"The value of {node.variable.name!r} is so unlikely that no sampled noise "
            "gives it. Give that site `cfpp.noise.Quantile()`, for which the search is exact."
        )
    shares = chances[agrees] / chances[agrees].sum()
    return zip(map(tuple, responses[agrees].tolist()), shares.tolist(), strict=True)
