"""How the fitted rows were sampled, as the checks need it: a weight and a cluster for each."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse, stats
from torch import Tensor

from cfpp.checks.bases import chi_square, orthogonal
from cfpp.errors import QueryError, listing
from cfpp.estimands.treatments import treatment_group
from cfpp.noise.families import Distribution
from cfpp.structure import validity
from cfpp.worlds import clusters
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.plan import Output
from cfpp.worlds.population import Population
from cfpp.worlds.world import World

KINDS = ("treated", "untreated", "overlap")
_NO_CHANCE = 1e-9  # of selection. Torch gives a probability of 0 as about 1e-16.


class NoWeightsForSelection(QueryError):
    """Some units could not have been selected, so that no weights make the rows stand for all."""


def _weights_against_selection(abduction: Abduction) -> np.ndarray:
    """One over each row's chance of selection given its own values (Horvitz and Thompson 1952)."""
    name = abduction.evidence.design.selected or ""
    v, world = abduction.program.target(name).variable, World(abduction)

    def chance(dist: Distribution, value: Tensor) -> Tensor:
        return validity.log_density(dist, torch.ones_like(value)).exp()

    if v.kind == "sample":
        output = [Output(v.name, chance)]
        (in_population,) = world.to_average().state.compute(output, slice(5))
        if in_population.min() > _NO_CHANCE:
            return (1 / world.state.compute(output, slice(50))[0]).mean(0).cpu().numpy()
    raise NoWeightsForSelection(
        f"Some units have no chance of being selected by {name!r}, so no weighting of the rows "
        "stands for the population. Only the model speaks for those units."
    )


@dataclass(frozen=True)
class Sample:
    """Rows with their `weights` and `clusters`. Either is None if all are alike, or independent."""

    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None

    @staticmethod
    def of(abduction: Abduction, *, groups: bool = True, selection: bool = True) -> "Sample":
        """`groups` count as clusters, and the weights undo any `selection`, unless those are false.

        Of groupings that cross, it takes the one with the fewest levels.
        """
        evidence = abduction.evidence
        weights = None if evidence.weights is None else evidence.weights.cpu().numpy()
        if selection and abduction.is_selected:
            weights = _weights_against_selection(abduction) * (1 if weights is None else weights)
            weights = weights / weights.mean()
        declared = clusters.declared_clusters(abduction).values()
        codes = (
            min(declared, key=lambda c: int(c.max()), default=None) if groups else evidence.clusters
        )
        return Sample(weights, None if codes is None else codes.cpu().numpy())

    @property
    def is_simple(self) -> bool:
        return self.weights is None and self.clusters is None

    def __getitem__(self, rows: np.ndarray) -> "Sample":
        return Sample(*(None if a is None else a[rows] for a in (self.weights, self.clusters)))

    def weights_of(self, count: int) -> np.ndarray:
        """With a mean of 1."""
        return np.ones(count) if self.weights is None else self.weights / self.weights.mean()

    def by_cluster(self, terms: np.ndarray) -> np.ndarray:
        """The sums of some terms, over (rows, ...), within each cluster."""
        if self.clusters is None:
            return terms
        codes = np.unique(self.clusters, return_inverse=True)[1]
        return sparse.csr_array((np.ones(len(codes)), (codes, np.arange(len(codes))))) @ terms

    def p_value_of_zero(self, terms: np.ndarray) -> float:
        """That terms over (rows, columns) all have a weighted mean of 0, by the sandwich."""
        sums = self.by_cluster(terms * self.weights_of(len(terms))[:, None])
        basis = orthogonal(sums)
        if len(sums) <= basis.shape[1]:
            return np.nan
        return chi_square(np.ones(len(sums)), basis)

    def p_value_of_no_slope(self, scores: np.ndarray, basis: np.ndarray) -> float:
        """That standardised scores are unrelated to the columns of an `orthogonal` basis."""
        if self.is_simple:
            return chi_square(scores, basis)
        return self.p_value_of_zero(scores[:, None] * basis)

    def p_value_of_standard(self, scores: Sequence[np.ndarray]) -> float:
        """That several scores, uncorrelated and of variance 1 if all is well, have a mean of 0."""
        if not self.is_simple:
            return self.p_value_of_zero(np.stack(scores, 1))
        return stats.chi2.sf(sum(s.sum() ** 2 for s in scores) / len(scores[0]), len(scores))


class Group(NamedTuple):
    """Who a comparison is about: one of the `KINDS` or everyone, and a further weight for each."""

    kind: str | None = None
    weights: np.ndarray | None = None  # over all the table's units, with 0 for those left out

    def within(self, members: np.ndarray) -> "Group":
        return self._replace(weights=members * (1.0 if self.weights is None else self.weights))


def refuse_affected(world: World, treatment: str, population: Population) -> None:
    """Refuse a group that is chosen by something that the treatment affects."""
    name = world.state.target(treatment).variable.name
    if caused := sorted(population.named & (world.state.program.descendants([name]) - {name})):
        raise QueryError(
            f"The group is chosen by {listing(caused)}, which {treatment!r} affects, so its two "
            "arms cannot be compared. Only the model speaks for it."
        )


def group_of(
    world: World, treatment: str, values: Sequence[Any], among: Any, weights: Any = None
) -> Group:
    """From `among` and `weights`, as `cfpp.effect` takes them."""
    if isinstance(among, Group):
        return among
    kind = None
    if isinstance(among, dict) and list(values).count(among.get(treatment)) == 1:
        kind = "treated" if among[treatment] == values[1] else "untreated"
        among = {name: value for name, value in among.items() if name != treatment} or None
    elif isinstance(among, str):
        if among not in KINDS:
            raise QueryError(f"`among` is a mask, a dict, or one of {listing(KINDS)}.")
        kind, among = among, None
    if among is None and weights is None:
        return Group(kind)
    unweighted = World(world.state.abduction.as_if_simple_random())
    population = treatment_group(unweighted, treatment, values, among, weights=weights)
    drawn = population.fixed_weights(
        slice(0, min(20, world.state.abduction.size[0])), slice(0, len(world.state.units))
    )
    if (drawn != drawn[0]).any():
        raise QueryError("The group is not known in every row, so the data alone cannot find it.")
    refuse_affected(world, treatment, population)
    return Group(kind, drawn[0].cpu().numpy())
