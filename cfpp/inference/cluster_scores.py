"""Each cluster's weighted log likelihood near a fit, and its derivatives, for the sandwich."""

from typing import NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from cfpp.errors import FitError
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.density.terms import NEVER, Key
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import spans
from cfpp.structure.evidence import Evidence, is_nested
from cfpp.structure.variables import Program, Variable

# Differences are taken over these many posterior standard deviations, so as to see across a kink.
_SLOPE_STEP, _CURVATURE_STEP = 0.1, 0.5


class Scores(NamedTuple):
    """The slopes of the clusters' log likelihoods at some draws."""

    means: np.ndarray  # over (clusters, parameters)
    products: np.ndarray  # the mean, over the draws, of the sum of their outer products


class Curvatures(NamedTuple):
    """Minus the Hessians of parts of the log density."""

    whole: np.ndarray  # at each of some draws; the others are means over those
    squared_weights: np.ndarray  # of the clusters' total, had each row the square of its weight
    prior: np.ndarray


def _clusters_of_groups(
    program: Program, evidence: Evidence, v: Variable, unused: int
) -> np.ndarray:
    """The cluster of each of a site's groups, or for each a code of its own from `unused` on."""
    codes = np.arange(unused, unused + v.shape[0])
    groups = evidence.lookups_of(program, v)
    if (
        groups is not None
        and evidence.clusters is not None
        and is_nested(groups, evidence.clusters)
    ):
        codes[groups.cpu().numpy()] = evidence.clusters.cpu().numpy()
    return codes


class ClusterLikelihoods:
    """Functions of the shared parameters, at points over (points, parameters).

    The log density is made of the rows' terms, the groups' terms, and the prior. A group here is
    any part of a site that rows look up, such as a random effect. Its terms count with the cluster
    that its rows lie in. Otherwise it is a cluster of its own, and so is each row.

    Attributes
    ----------
    count
        The number of clusters that have any weight.
    declared
        Which clusters are the table's own, and not just a group's terms.
    width
        About how many numbers one point takes.
    """

    def __init__(self, log_density: LogDensity, params: np.ndarray) -> None:
        """`params` is the rest of the density's vector, which stays as it is."""
        self.log_density, self._params = log_density, torch.from_numpy(params)
        program, evidence = log_density.program, log_density.unknowns.evidence
        n, distinct = len(evidence.units), log_density.sample.kind.cpu().numpy()
        weights = np.ones(n) if evidence.weights is None else evidence.weights.cpu().numpy()
        clusters = np.arange(n) if evidence.clusters is None else evidence.clusters.cpu().numpy()
        self.count = len(np.unique(clusters[weights > 0]))
        self.width = max(log_density.sample.width, n)
        self.declared, shared = slice(int(clusters.max()) + 1), log_density.unknowns.roles.shared
        self._group_sites = [v for v in shared if evidence.lookups_of(program, v) is not None]
        by_grouping, unused = dict[object, np.ndarray](), self.declared.stop
        for v in (v for v in self._group_sites if (v.looked_up_by, v.shape[0]) not in by_grouping):
            by_grouping[v.looked_up_by, v.shape[0]] = _clusters_of_groups(
                program, evidence, v, unused
            )
            unused += v.shape[0]
        of_groups = np.concatenate(
            [clusters[:0], *(by_grouping[v.looked_up_by, v.shape[0]] for v in self._group_sites)]
        )
        terms = np.r_[distinct, distinct.max() + 1 + np.arange(len(of_groups))]
        entries = np.r_[weights, np.ones(len(of_groups))], (np.r_[clusters, of_groups], terms)
        self._squared_weights = np.bincount(terms, np.r_[weights**2, np.ones(len(of_groups))])
        self._sums = sparse.csr_array(entries)  # over (clusters, terms)

    def _terms(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Those of the distinct rows and the groups over (points, terms), and the prior's."""
        log_density = self.log_density
        vectors = torch.cat([x, self._params.expand(len(x), -1)], 1)
        evaluation = log_density.sample(log_density.state(vectors))
        keys = (Key("group_terms", v.name) for v in self._group_sites)
        of_groups = [evaluation.results[key].expand(len(x), -1) for key in keys]
        terms = torch.cat([evaluation.rows.expand(len(x), -1), *of_groups], 1)
        if not (terms > NEVER / 2).all():
            raise FitError(
                f"With {log_density.unknowns.evidence.design}, the likelihood must be smooth "
                "around the fit, but some rows are impossible near it. Use a family whose support "
                "does not depend on the parameters."
            )
        return terms, evaluation.shared - sum(part.sum(1) for part in of_groups)

    def _values(self, points: np.ndarray) -> np.ndarray:
        """Over (points, clusters)."""
        with isolated(), torch.no_grad():
            parts = (
                torch.from_numpy(points[part]) for part in spans(slice(0, len(points)), self.width)
            )
            return np.concatenate(
                [(self._sums @ self._terms(x)[0].cpu().numpy().T).T for x in parts]
            )

    def _gradients(self, points: np.ndarray) -> np.ndarray:
        """Of the three totals of `Curvatures`, over (3, points, parameters)."""
        weights = torch.from_numpy(np.stack([self._sums.sum(0), self._squared_weights], 1))
        parts = []
        for part in spans(slice(0, len(points)), self.width):
            with isolated(), torch.enable_grad():
                x = torch.from_numpy(points[part]).requires_grad_()
                terms, prior = self._terms(x)
                # The zero gives a gradient even to a total that no parameter reaches.
                totals = torch.cat([(terms @ weights).sum(0), prior.sum()[None]]) + 0 * x.sum()
                parts.append(
                    [torch.autograd.grad(t, x, retain_graph=True)[0].cpu().numpy() for t in totals]
                )
        return np.concatenate(parts, 1)

    def curvatures(self, draws: np.ndarray, basis: np.ndarray) -> Curvatures:
        """In the coordinates of the columns of `basis`, as are `scores`."""
        wholes, means = [], np.zeros((3, *basis.shape))
        for i, draw in enumerate(draws):
            step = _SLOPE_STEP * (-1) ** i  # so that the errors of one-sided differences cancel
            gradients = self._gradients(np.vstack([draw, draw + step * basis.T]))
            falls = (gradients[:, :1] - gradients[:, 1:]) @ basis / step
            falls = (falls + falls.swapaxes(1, 2)) / 2
            wholes.append(falls[0] + falls[2])
            means += falls / len(draws)
        return Curvatures(np.array(wholes), squared_weights=means[1], prior=means[2])

    def scores(self, draws: np.ndarray, basis: np.ndarray) -> Scores:
        means, products = np.zeros((self._sums.shape[0], len(basis))), np.zeros(basis.shape)
        for i, draw in enumerate(draws):
            step = _SLOPE_STEP * (-1) ** i
            values = self._values(np.vstack([draw, draw + step * basis.T]))
            slopes = (values[1:] - values[0]).T / step
            means += slopes / len(draws)
            products += slopes.T @ slopes / len(draws)
        return Scores(means, products)

    def information(self, centre: np.ndarray, directions: np.ndarray) -> np.ndarray:
        """Each cluster's curvature along each column, over (directions, clusters)."""
        steps = _CURVATURE_STEP * directions.T
        here, ahead, behind = map(self._values, (centre[None], centre + steps, centre - steps))
        return ((2 * here - ahead - behind) / _CURVATURE_STEP**2).clip(min=0)
