"""How the fitted rows were sampled, as the checks need it: a weight and a cluster for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse, stats
from torch import Tensor

from cfpp.checks.bases import chi_square, orthogonal
from cfpp.errors import QueryError
from cfpp.noise.families import Distribution
from cfpp.structure import validity
from cfpp.worlds import clusters
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.plan import Output
from cfpp.worlds.world import World

_NO_CHANCE = 1e-9  # of selection. Torch gives a probability of 0 as about 1e-16.


class NoWeightsForSelection(QueryError):
    """Some units could not have been selected, so that no weights make the rows stand for all."""


def _weights_against_selection(abduction: Abduction) -> np.ndarray:
    """One over each row's chance of selection given its own values (Horvitz and Thompson 1952)."""
    v, world = abduction.evidence.selection_site(abduction.program), World(abduction)

    def chance(dist: Distribution, value: Tensor) -> Tensor:
        return validity.log_density(dist, torch.ones_like(value)).exp()

    if v.kind != "sample":
        raise NoWeightsForSelection(
            f"{v.name!r} is a condition, which a unit meets or fails for certain, so no weighting "
            "of the rows stands for those that failed it. If every unit has some chance, write it "
            "as a `Bernoulli` site."
        )
    output = [Output(v.name, chance)]
    (in_population,) = world.population_world().state.compute(output, slice(5))
    if in_population.min() <= _NO_CHANCE:
        raise NoWeightsForSelection(
            f"Some units have no chance of being selected by {v.name!r}, so no weighting of the "
            "rows stands for the population. Only the model speaks for those units."
        )
    return (1 / world.state.compute(output, slice(50))[0]).mean(0).cpu().numpy()


def is_evenly_sampled(abduction: Abduction) -> bool:
    """Whether every unit of the population had the same chance of being in the table."""
    return abduction.evidence.weights is None and not abduction.is_selected


@dataclass(frozen=True)
class Sample:
    """Rows with their `weights` and `clusters`. Either is None if all are alike, or independent."""

    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None

    @staticmethod
    def of(abduction: Abduction, *, groups: bool = True, selection: bool = True) -> "Sample":
        """With `groups`, the model's groups are clusters too: if they cross, the fewest are taken.

        With `selection`, the weights undo any selection, or else `NoWeightsForSelection` is raised.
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

    @staticmethod
    def at_best(abduction: Abduction, *, groups: bool) -> tuple["Sample", bool]:
        """With weights against any selection if there are some, and whether selection is left."""
        try:
            return Sample.of(abduction, groups=groups), False
        except NoWeightsForSelection:
            return Sample.of(abduction, groups=groups, selection=False), True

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
