"""Giving posterior draws the width that sampling weights or clusters call for.

A posterior has the covariance inv(H), where H is the curvature of its log density. The sampling
error of its mean is the sandwich inv(H) (J + P) inv(H), where J is the sum over the clusters of the
outer products of their weighted scores, and P is the prior's part of H. Without clusters, each row
is one. The draws are moved about their mean by the linear map that turns the one covariance into
the other (Müller 2013; Williams and Savitsky 2021).

Two corrections matter when the clusters are few. A fit leans towards each cluster (its leverage),
so scores at the posterior mean are too small. Averaging J over the draws gives that part back, and
leaves the model's own width to a parameter that only one cluster informs, such as its intercept.
And as J is itself an estimate, the width is raised to that of Student's t, with Satterthwaite's
degrees of freedom (Bell and McCaffrey 2002).
"""

import math

import numpy as np
from scipy import linalg, stats

from cfpp.errors import FitError, counted, joined, listing
from cfpp.inference.cluster_scores import ClusterLikelihoods, Curvatures, Scores
from cfpp.inference.density.log_density import LogDensity

MAX_PARAMETERS = 1000
_FEW_CLUSTERS = 10
_FEW_FOR_ONE = 3  # effective clusters behind one parameter
_LEAST_DEGREES = 3  # of freedom
# The quantile of Student's t that is matched, between those of 90% and 95% intervals.
_MATCHED = 0.9625
# Noise can leave a matrix with eigenvalues at or below zero, where about 1 is expected.
_LEAST_CURVATURE, _LEAST_VARIANCE = 0.02, 1e-6
_PROBES = 8, 200  # the fewest and the most draws at which derivatives are taken
_WORK = 4 * 10**7  # such draws times parameters times rows


def check_adjustable(log_density: LogDensity, draws: int) -> None:
    """Refuse, before any sampling, a model whose draws could not be adjusted."""
    what, count = f"With {log_density.unknowns.evidence.design},", log_density.sizes.shared
    if log_density.choices:
        raise FitError(
            f"{what} the width of the posterior comes from its gradient, but a discrete site has "
            f"none. Give {joined(map(repr, log_density.choices))} a continuous prior, or a fixed "
            "value."
        )
    program, shared = log_density.program, log_density.unknowns.roles.shared
    pooled = [v.name for v in shared if v.kind != "deterministic" and v.name in program.rows.pooled]
    if pooled:
        raise FitError(
            f"{what} each row must have a likelihood of its own, but many rows share one term in "
            f"{listing(pooled)}. Write a term for each row, inside `with cfpp.units():`."
        )
    if count > MAX_PARAMETERS:
        raise FitError(
            f"{what} the limit is {MAX_PARAMETERS:,} shared parameters, and the model has "
            f"{count:,}. If most are effects of the clusters, those allow for the clusters "
            "already. Otherwise leave them out."
        )
    if draws < 4 * count:
        raise FitError(
            f"{what} a model with {counted(count, 'shared parameter')} needs at least "
            f"{4 * count:,} draws in all. Raise `draws`."
        )
    if count and log_density.route == "numeric":
        raise FitError(
            f"{what} the width of the posterior comes from its gradient, which the model loses. "
            "Write it in torch, without `.item()`, `.numpy()` or `.detach()`."
        )


def _power(matrix: np.ndarray, exponent: float, floor: float) -> np.ndarray:
    """Of a symmetric matrix, whose eigenvalues are first raised to `floor`."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * values.clip(min=floor) ** exponent @ vectors.T


def _effective_clusters(information: np.ndarray) -> np.ndarray:
    """Along each direction, the number of equal clusters that would share it as unevenly."""
    return information.sum(1) ** 2 / np.square(information).sum(1).clip(min=1e-300)


def _too_few_clusters(
    clusters: ClusterLikelihoods, centre: np.ndarray, root: np.ndarray
) -> list[str]:
    """What to say if the clusters are too few, in all or for one parameter."""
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
    # Each parameter moves by its standard deviation, and the others as they follow it. The whole
    # curvature is then 1, so the clusters' information is their share of it.
    covariance = root @ root.T
    information = clusters.information(centre, covariance / np.sqrt(covariance.diagonal()))
    information = information[:, clusters.declared]
    rests_on_few = (_effective_clusters(information) < _FEW_FOR_ONE) & (information.sum(1) > 0.5)
    sizes = {site: math.prod(shape) for site, shape in log_density.shared.items()}
    sites = dict.fromkeys(np.repeat(list(sizes), list(sizes.values()))[rests_on_few].tolist())
    # A site with a value for each cluster or group is meant to rest on one.
    variables = log_density.program.variables
    doubtful = [k for k in sites if sizes[k] < clusters.count - 1 and not variables[k].groups]
    if not doubtful:
        return []
    return [
        f"Too few clusters of {name!r} inform {joined(variables[k].in_words for k in doubtful)}, "
        "as when only one or two are treated, or hold a level of a factor or an extreme value. An "
        "interval that depends on that part of the model may be too narrow. If yours does, model "
        "the dependence within clusters, as with `cfpp.groups`."
    ]


def _whitened(
    clusters: ClusterLikelihoods, draws: np.ndarray, probes: np.ndarray
) -> tuple[np.ndarray, Curvatures]:
    """A root of inv(H), and the curvatures in the coordinates of its columns, in which H is 1."""
    try:  # the draws' own covariance is too noisy for H, but gives steps of the right size
        basis = linalg.cholesky(np.atleast_2d(np.cov(draws.T)), lower=True)
    except linalg.LinAlgError:
        raise FitError(
            "The draws do not vary in every parameter, so they cannot be given the width of "
            f"{clusters.log_density.unknowns.evidence.design}. Use NUTS or the default guide."
        ) from None
    curvatures = clusters.curvatures(probes, basis)
    whitening = _power(curvatures.whole.mean(0), -0.5, _LEAST_CURVATURE)
    return basis @ whitening, Curvatures(*(whitening @ part @ whitening for part in curvatures))


def _at_least_the_models(sandwich: np.ndarray, curvatures: Curvatures) -> np.ndarray:
    """The sandwich, kept from falling below the model's own variance where it cannot be trusted.

    It takes the log density to be quadratic. With next to no events in an arm that is far from so,
    and the scores are all but zero. The curvature then varies between draws by as much as its mean,
    whereas with k events its variance is 1 / k. The floor is twice that variance, up to 1, as a
    share of what the model itself implies under these weights.
    """
    deviations = curvatures.whole - curvatures.whole.mean(0)
    variances, directions = np.linalg.eigh((deviations @ deviations).mean(0))
    share_root = directions * np.sqrt((2 * variances).clip(0, 1)) @ directions.T
    floor = share_root @ (curvatures.squared_weights + curvatures.prior) @ share_root
    return sandwich + _power(floor - sandwich, 1, 0)


def _student_scaling(
    clusters: ClusterLikelihoods,
    centre: np.ndarray,
    root: np.ndarray,
    scores: Scores,
    sandwich: np.ndarray,
) -> np.ndarray:
    """The matrix that widens whitened draws for the error in J.

    Only J's part at the posterior mean is estimated from the clusters. Along each direction, that
    share of the variance is multiplied by the squared ratio of t's quantile to the normal's.
    """
    estimated = scores.means.T @ scores.means
    directions = np.linalg.eigh(scores.products - estimated)[1]  # from least leverage to most
    degrees = _effective_clusters(clusters.information(centre, root @ directions)) - 1
    ratios = stats.t.ppf(_MATCHED, degrees.clip(min=_LEAST_DEGREES)) / stats.norm.ppf(_MATCHED)
    part, whole = (np.diag(directions.T @ matrix @ directions) for matrix in (estimated, sandwich))
    shares = (part / whole.clip(min=_LEAST_VARIANCE)).clip(0, 1)
    return directions * np.sqrt(1 + shares * (ratios**2 - 1)) @ directions.T


def adjusted(log_density: LogDensity, x: np.ndarray) -> tuple[np.ndarray, list[str]]:
    """Vectors of the whole table's density with the design-based width, and any doubts."""
    size = log_density.sizes.shared
    if not size:
        return x, []
    draws, clusters = x[:, :size], ClusterLikelihoods(log_density, x[0, size:].copy())
    pairs = np.clip(_WORK // (clusters.width * size), *_PROBES) // 2
    probed = np.linspace(0, len(draws) - 1, 2 * pairs).astype(int)

    # A draw is `centre + root @ z`, and the sandwich is wanted as the covariance of z.
    centre = draws.mean(0)
    root, curvatures = _whitened(clusters, draws, draws[probed])
    z = np.linalg.solve(root, (draws - centre).T).T
    scores = clusters.scores(draws[probed], root)

    # What leverage takes from the scores grows with the true width, so J is taken again at that.
    widening = _power(scores.products + curvatures.prior, 0.5, _LEAST_VARIANCE)
    sandwich = (
        clusters.scores(centre + z[probed] @ widening @ root.T, root).products + curvatures.prior
    )
    sandwich = _at_least_the_models(sandwich, curvatures)
    z = (
        z
        @ _power(sandwich, 0.5, _LEAST_VARIANCE)
        @ _student_scaling(clusters, centre, root, scores, sandwich)
    )
    return np.hstack([centre + z @ root.T, x[:, size:]]), _too_few_clusters(clusters, centre, root)
