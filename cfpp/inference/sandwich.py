"""Giving posterior draws the width that sampling weights or clusters call for.

A posterior has the covariance inv(H), where H is the curvature of its log density. The sampling
error of its mean is the sandwich inv(H) (J + P) inv(H), where J is the sum over the clusters of the
outer products of their weighted scores, and P is the prior's part of H. Without clusters, each row
is one. The draws are moved about their mean by the linear map that turns the one covariance into
the other (Müller 2013; Williams and Savitsky 2021).

Two corrections matter when the clusters are few. J is averaged over the draws and not taken at
their mean, which gives back what each cluster's own pull on the fit takes from its score. A
parameter that only one cluster informs, such as that cluster's intercept, thus keeps the model's
own width. And the draws get the tails of Student's t, with Satterthwaite's degrees of freedom
(Bell and McCaffrey 2002).
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy import linalg, sparse

from cfpp.errors import FitError, listing
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.density.terms import NEVER
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import spans

MAX_PARAMETERS = 1000
_FEW_CLUSTERS = 10
_FEW_FOR_ONE = 3  # effective clusters behind one parameter
_LEAST_DEGREES = 3  # of freedom, below which a t has no variance
_STEP = 0.1  # posterior standard deviations, which is long enough to see across a kink
_PROBES = 8, 200  # the fewest and the most draws at which derivatives are taken
_WORK = 4 * 10**7  # such draws times parameters times rows


def check_adjustable(log_density: LogDensity, draws: int) -> None:
    """Refuse, before any sampling, a model whose draws could not be adjusted."""
    what, count = f"With {log_density.unknowns.evidence.design},", log_density.sizes[0]
    if log_density.choices:
        raise FitError(
            f"{what} the width of the posterior comes from its slopes, and the shared discrete "
            f"{listing(log_density.choices)} has none. Give it a continuous prior, or fix it."
        )
    if count > MAX_PARAMETERS:
        raise FitError(
            f"{what} the limit is {MAX_PARAMETERS:,} shared parameters, and the model has "
            f"{count:,}. If most are effects of the clusters, those allow for the clusters "
            "already. Otherwise leave them out."
        )
    if draws < 4 * count:
        raise FitError(
            f"{what} {count} shared parameters need at least {4 * count:,} draws in all. Raise "
            "`draws`."
        )
    if count and log_density.route == "numeric":
        raise FitError(
            f"{what} the width of the posterior comes from its gradient, which the model loses. "
            "Write it in torch, without `.item()`, `.numpy()` or `.detach()`."
        )


class _Moments(NamedTuple):
    """Averages over some draws, in some basis of the parameters."""

    curvature: np.ndarray  # H
    of_prior: np.ndarray  # P
    of_scores: np.ndarray  # J
    scores: np.ndarray  # each cluster's, over (clusters, parameters)


class _Clusters:
    """The weighted log likelihood of each cluster, as a function of the shared parameters."""

    def __init__(self, log_density: LogDensity, params: np.ndarray) -> None:
        """`params` is the rest of the density's vector, which stays as it is."""
        self.log_density, self.params = log_density, torch.from_numpy(params)
        evidence, kind = log_density.unknowns.evidence, log_density.sample.kind.cpu().numpy()
        weights = np.ones(len(kind)) if evidence.weights is None else evidence.weights.cpu().numpy()
        codes = (
            np.arange(len(kind)) if evidence.clusters is None else evidence.clusters.cpu().numpy()
        )
        self._members = sparse.csr_array((weights, (codes, kind)))
        self.count = int((self._members.sum(1) > 0).sum())
        self.work = max(log_density.sample.width, len(codes))

    def _at(self, points: np.ndarray, slopes: bool) -> tuple[np.ndarray, np.ndarray]:
        """Values over (points, clusters); and the gradients of their total and of the prior."""
        log_density, values, gradients = self.log_density, [], []
        for part in spans(slice(0, len(points)), self.work):
            with isolated(), torch.set_grad_enabled(slopes):
                x = torch.from_numpy(points[part]).requires_grad_(slopes)
                vectors = torch.cat([x, self.params.expand(len(x), -1)], 1)
                evaluation = log_density.sample(log_density.state(vectors))
                rows = evaluation.rows.expand(len(x), -1)
                if not (rows > NEVER / 2).all():
                    raise FitError(
                        f"With {log_density.unknowns.evidence.design}, the likelihood must be "
                        "smooth around the fit, but some rows are impossible near it. Use a "
                        "family whose support does not depend on the parameters."
                    )
                if slopes:
                    totals = (rows * log_density.weights).sum(), evaluation.shared.sum()
                    gradients.append(np.stack([_gradient(total, x) for total in totals]))
            values.append((self._members @ rows.detach().cpu().numpy().T).T)
        return np.concatenate(values), np.concatenate(gradients or [np.zeros((2, 0, 0))], 1)

    def moments(self, draws: np.ndarray, basis: np.ndarray, curvatures: bool) -> _Moments:
        """By differences along the columns of `basis`. Without `curvatures`, those are zero."""
        size = len(basis)
        of_rows, of_prior, of_scores = np.zeros((3, size, size))
        mean_scores = np.zeros((self._members.shape[0], size))
        for i, draw in enumerate(draws):
            step = _STEP * (-1) ** i  # so that the errors of one-sided differences cancel
            values, gradients = self._at(np.vstack([draw, draw + step * basis.T]), curvatures)
            scores = (values[1:] - values[0]).T / step
            of_scores += scores.T @ scores / len(draws)
            mean_scores += scores / len(draws)
            if curvatures:
                falls = (gradients[:, :1] - gradients[:, 1:]) @ basis / step / len(draws)
                of_rows, of_prior = of_rows + falls[0], of_prior + falls[1]
        return _Moments(
            _symmetric(of_rows + of_prior), _symmetric(of_prior), of_scores, mean_scores
        )

    def effective_numbers(
        self, centre: np.ndarray, directions: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Along each column: how many clusters share the information, and how much there is."""
        steps = 0.5 * directions.T
        at_centre, ahead, behind = (
            self._at(points, slopes=False)[0]
            for points in (centre[None], centre + steps, centre - steps)
        )
        information = ((2 * at_centre - ahead - behind) / 0.5**2).clip(min=0)
        total = information.sum(1)
        return total**2 / np.square(information).sum(1).clip(min=1e-300), total


def _gradient(total: torch.Tensor, x: torch.Tensor) -> np.ndarray:
    if not total.requires_grad:
        return np.zeros(x.shape)
    return torch.autograd.grad(total, x, retain_graph=True, materialize_grads=True)[0].cpu().numpy()


def _symmetric(matrix: np.ndarray) -> np.ndarray:
    return (matrix + matrix.T) / 2


def _power(matrix: np.ndarray, exponent: float, floor: float) -> np.ndarray:
    """Of a symmetric matrix, whose eigenvalues are first raised to `floor`."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(min=floor) ** exponent @ vectors.T


def _too_few_clusters(clusters: _Clusters, centre: np.ndarray, root: np.ndarray) -> list[str]:
    """What to say if the clusters are too few, in all or for one parameter.

    `root @ root.T` is the posterior's own covariance.
    """
    log_density = clusters.log_density
    name = log_density.unknowns.evidence.design.cluster
    if name is None:
        return []
    if clusters.count < _FEW_CLUSTERS:
        return [
            f"There are only {clusters.count} clusters in {name!r}, which is too few to show how "
            f"clusters vary: that takes about {_FEW_CLUSTERS}. Intervals are rough. Model the "
            "dependence with `cfpp.groups` and an informed prior instead."
        ]
    covariance = root @ root.T
    numbers, shares = clusters.effective_numbers(
        centre, covariance / np.sqrt(covariance.diagonal())
    )
    sizes = {site: math.prod(shape) for site, shape in log_density.shared.items()}
    owners = np.repeat(list(sizes), list(sizes.values()))
    # A site with a value for each cluster is meant to rest on one.
    doubtful = [
        str(site)
        for site in dict.fromkeys(owners[(numbers < _FEW_FOR_ONE) & (shares > 0.5)])
        if sizes[site] < clusters.count - 1
    ]
    if not doubtful:
        return []
    return [
        f"Too few clusters of {name!r} inform {listing(doubtful)}, as when only one or two are "
        "treated. Its interval cannot allow for their dependence, and may be too narrow. Model "
        "that dependence, as with an effect for each cluster and period."
    ]


def adjusted(log_density: LogDensity, x: np.ndarray, seed: int) -> tuple[np.ndarray, list[str]]:
    """Vectors of the whole table's density with the design-based width, and any doubts."""
    size = log_density.sizes[0]
    if not size:
        return x, []
    draws, clusters = x[:, :size], _Clusters(log_density, x[0, size:].copy())
    centre, count = draws.mean(0), np.clip(_WORK // (clusters.work * size), *_PROBES)
    chosen = np.linspace(0, len(draws) - 1, count // 2 * 2).astype(int)
    try:
        basis = linalg.cholesky(np.atleast_2d(np.cov(draws.T)), lower=True)
    except linalg.LinAlgError:
        raise FitError(
            "The draws do not vary in every parameter, so they cannot be given the width of "
            f"{log_density.unknowns.evidence.design}. Use `method='nuts'` or the default guide."
        ) from None
    first = clusters.moments(draws[chosen], basis, curvatures=True)

    # In the coordinates z, the curvature is the identity: a draw is `centre + root @ z`.
    whitening = _power(first.curvature, -0.5, floor=0.02)
    root = basis @ whitening
    z = np.linalg.solve(root, (draws - centre).T).T

    def sandwich(moments: _Moments) -> np.ndarray:
        return whitening @ (moments.of_scores + first.of_prior) @ whitening

    # What a cluster's pull takes from its score grows with the true width, so it is found again.
    widened = centre + z[chosen] @ _power(sandwich(first), 0.5, floor=1e-6) @ root.T
    covariance = sandwich(clusters.moments(widened, basis, curvatures=False))
    z = z @ _power(covariance, 0.5, floor=1e-6)

    # The directions in which the clusters' pull is strongest are those with the fewest of them.
    at_mean = whitening @ first.scores.T @ first.scores @ whitening
    directions = np.linalg.eigh(whitening @ first.of_scores @ whitening - at_mean)[1]
    numbers = clusters.effective_numbers(centre, root @ directions)[0]
    degrees = (numbers - 1).clip(min=_LEAST_DEGREES)
    estimated, whole = ((directions * (m @ directions)).sum(0) for m in (at_mean, covariance))
    share = (estimated / whole.clip(min=1e-6)).clip(0, 1)  # of the variance, which is itself unsure
    chi_squares = np.random.default_rng(seed).chisquare(degrees, z.shape)
    z = (z @ directions * np.sqrt(1 + share * (degrees / chi_squares - 1))) @ directions.T

    vectors = np.hstack([centre + z @ root.T, x[:, size:]])
    return vectors, _too_few_clusters(clusters, centre, root)
