"""Estimators of an average effect that do not use the outcome model.

Their draws come from a Bayesian bootstrap of the rows or clusters, with the propensity refitted in
each, so intervals have the width of the estimator's sampling error. Each has a form
`..._of(study)`, by which an audit shares one refit among them all.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import spatial, special, stats

from cfpp.checks.bases import legendre, orthogonal
from cfpp.checks.sample import is_evenly_sampled
from cfpp.checks.study import Study
from cfpp.errors import QueryError
from cfpp.fit import Fit


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (weights * values).sum(-1) / weights.sum(-1)


def _difference(study: Study, values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return _mean(values, weights * study.t) - _mean(values, weights * ~study.t)


def _score(study: Study) -> np.ndarray:
    """The log odds of treatment, rounded so that equal units have equal ones."""
    return special.logit(study.refitted[0]).round(8)


def _curves_of(score: np.ndarray) -> np.ndarray:
    """A basis of smooth functions of the score, with a constant."""
    ranks = (stats.rankdata(score) - 0.5) / len(score)
    return np.column_stack([np.ones(len(score)), score, *legendre(ranks, 3)])


def _regressions(
    study: Study, x: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's residual from a linear regression in its own arm, and the gap between the arms'.

    With `weights` over (draws, rows), the regressions follow each draw's, to first order.
    """
    predictions = []
    for arm in (~study.t, study.t):
        root = np.sqrt(study.base_weights[arm])
        solver = np.linalg.pinv(x[arm] * root[:, None], 1e-6)
        coefficients = solver @ (study.y[arm] * root)
        if weights is not None:
            residuals = study.y[arm] - x[arm] @ coefficients
            coefficients = coefficients + (weights[:, arm] * residuals / root) @ solver.T
        predictions.append(coefficients @ x.T)
    untreated, treated = predictions
    return study.y - np.where(study.t, treated, untreated), treated - untreated


def _shift_from_refitting(study: Study, residuals: np.ndarray) -> np.ndarray:
    """How far refitting the propensity would move each draw of an estimator that conditions on it.

    Forming strata or pairs anew would add noise of its own. To first order, the shift is the one
    in the weighted difference of what the score leaves unexplained (Abadie and Imbens 2016).
    """
    refitted, fixed = (
        _difference(study, residuals, study.bootstrap * study.weights(propensity))
        for propensity in (study.refitted, study.refitted[0])
    )
    return refitted - fixed


def ipw(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: Any = None,
    *,
    trim: float | Sequence[float] = 0.0,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """Inverse-probability weighting, stabilised by making each arm's weights sum to 1.

    Parameters
    ----------
    fit, treatment, outcome, values, event
        The fit, and the effect as in `cfpp.effect`.
    among
        None for everyone; `"treated"`, `"untreated"` or `"overlap"`; or a mask or a dict, as in
        `cfpp.effect`, that the treatment does not affect.
    trim
        Leave out the units whose propensity is within this of 0 or 1, which changes the
        population. A list of thresholds gives a sweep, along a dimension `trim`.

    Returns
    -------
    xarray.DataArray
        Bootstrap draws over `(chain, draw)`. `attrs["estimate"]` is the plain estimate, and
        `attrs["note"]` says which rows are left out, and whether the graph or poor overlap
        shows a bias.

    Raises
    ------
    cfpp.errors.QueryError
        If the outcome is censored, the covariates all but determine the treatment, or trimming
        empties an arm.

    Notes
    -----
    It assumes that the covariates include every confounder, and that each unit could have had
    either treatment.

    Examples
    --------
    >>> round(float(cfpp.checks.ipw(fit, "t", "y").mean()))
    2
    """
    return ipw_of(Study(fit, treatment, outcome, values, event, among), trim)


def ipw_of(study: Study, trim: float | Sequence[float] = 0.0) -> xr.DataArray:
    cuts = np.atleast_1d(trim)
    if not ((cuts >= 0) & (cuts < 0.5)).all():
        raise QueryError("`trim` is from 0 to under 0.5.")
    study.judge_overlap(trim=cuts.min())
    weights = study.bootstrap * study.weights(study.refitted)
    edge = np.minimum(study.refitted, 1 - study.refitted)
    estimates = np.stack([_difference(study, study.y, weights * (edge >= cut)) for cut in cuts], 1)
    if np.isnan(estimates[0]).all():
        raise QueryError("Trimming leaves one of the arms empty. Lower `trim`.")
    if np.ndim(trim):
        return study.labelled(estimates, "ipw", trim=cuts)
    return study.labelled(estimates[:, 0], "ipw")


def stratified(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: Any = None,
    *,
    strata: int = 10,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """Differences within equally full strata of the propensity, averaged.

    Parameters
    ----------
    fit, treatment, outcome, among, values, event
        As in `ipw`.
    strata
        How many. Some confounding remains within each, and more if they are few.

    Returns
    -------
    xarray.DataArray
        As for `ipw`.

    Raises
    ------
    cfpp.errors.QueryError
        As `ipw` does, and if a stratum has only one of the treatments.

    Notes
    -----
    It assumes that the covariates include every confounder, and that each unit could have had
    either treatment.

    Examples
    --------
    >>> round(float(cfpp.checks.stratified(fit, "t", "y", strata=5).mean()))
    2
    """
    return stratified_of(Study(fit, treatment, outcome, values, event, among), strata)


def stratified_of(study: Study, strata: int = 10) -> xr.DataArray:
    study.judge_overlap()
    score = _score(study)
    levels, stratum = np.unique(score, return_inverse=True)
    if len(levels) > strata:  # units of equal propensity stay together
        mass = np.bincount(stratum, study.base_weights * study.tilt(study.refitted[0]))
        stratum = ((mass.cumsum() - mass / 2) * strata // mass.sum()).clip(max=strata - 1)[stratum]
    members = [stratum == k for k in np.unique(stratum)]
    if any(study.t[rows].all() or not study.t[rows].any() for rows in members):
        raise QueryError(
            "A stratum has only one of the treatments. Look at `checks.overlap`, and use "
            "`checks.ipw` with `among='overlap'` for the units that could have had either."
        )
    counts = study.bootstrap * study.tilt(study.refitted)
    differences = [_difference(study, study.y, study.bootstrap * rows) for rows in members]
    sizes = [counts[:, rows].sum(1) for rows in members]
    estimates = _mean(np.stack(differences, 1), np.stack(sizes, 1))
    residuals, _ = _regressions(study, _curves_of(score))
    return study.labelled(estimates + _shift_from_refitting(study, residuals), "stratified")


def matched(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: Any = None,
    *,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """Nearest-neighbour matching on the propensity, with a regression for what differs in a pair.

    Matching is with replacement and with ties. Matching anew in each resample gives wrong
    intervals, so the draws reweight each unit's fixed share of the estimate.

    Parameters
    ----------
    fit, treatment, outcome, values, event
        As in `ipw`.
    among
        As in `ipw`, but not `"overlap"`.

    Returns
    -------
    xarray.DataArray
        As for `ipw`.

    Raises
    ------
    cfpp.errors.QueryError
        As `ipw` does, and if the rows have sampling weights.

    Notes
    -----
    It assumes that the covariates include every confounder, and that each unit could have had
    either treatment.

    Examples
    --------
    >>> round(float(cfpp.checks.matched(fit, "t", "y").mean()))
    2
    """
    return matched_of(Study(fit, treatment, outcome, values, event, among))


def matched_of(study: Study) -> xr.DataArray:
    if (kind := study.among.kind) == "overlap":
        raise QueryError("For matching, `among` cannot be 'overlap'. Use `checks.ipw`.")
    if not is_evenly_sampled(study.abduction):
        raise QueryError(
            "Matching would pick the oversampled units as neighbours too often. Use `checks.ipw` "
            "or `checks.doubly_robust`, which allow for how the rows were sampled."
        )
    study.judge_overlap()
    asked = np.ones_like(study.t) if kind is None else study.t == (kind == "treated")
    score, times_used = _score(study), np.zeros(len(asked))
    for arm in (study.t, ~study.t):
        points, group = np.unique(score[arm], return_inverse=True)
        nearest = spatial.KDTree(points[:, None]).query(score[asked & ~arm, None])[1]
        wanted = np.bincount(nearest, study.base_weights[asked & ~arm], len(points))
        times_used[arm] = (wanted / np.bincount(group, study.base_weights[arm]))[group]
    # What the score explains cancels within a pair, so it must not count as noise in the draws.
    residuals, gap = _regressions(study, orthogonal(np.c_[study.design, _curves_of(score)]))
    shares = asked * gap + (2 * study.t - 1) * (asked + times_used) * residuals
    estimates = (study.bootstrap @ shares) / (study.bootstrap @ asked)
    return study.labelled(estimates + _shift_from_refitting(study, residuals), "matched")


def doubly_robust(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: Any = None,
    *,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """A linear regression in each arm, corrected by weighting its residuals.

    It is right if either the regressions or the propensity are.

    Parameters
    ----------
    fit, treatment, outcome, among, values, event
        As in `ipw`.

    Returns
    -------
    xarray.DataArray
        As for `ipw`.

    Raises
    ------
    cfpp.errors.QueryError
        As `ipw` does.

    Notes
    -----
    It assumes that the covariates include every confounder, and that each unit could have had
    either treatment.

    Examples
    --------
    >>> round(float(cfpp.checks.doubly_robust(fit, "t", "y").mean()))
    2
    """
    return doubly_robust_of(Study(fit, treatment, outcome, values, event, among))


def doubly_robust_of(study: Study) -> xr.DataArray:
    study.judge_overlap()
    weights = study.bootstrap * study.weights(study.refitted)
    residuals, gap = _regressions(study, study.design, study.bootstrap)
    if study.among.kind in ("treated", "untreated"):
        counts = study.t == (study.among.kind == "treated")
    else:
        counts = study.tilt(study.refitted)
    estimates = _mean(gap, study.bootstrap * counts) + _difference(study, residuals, weights)
    return study.labelled(estimates, "doubly_robust")
