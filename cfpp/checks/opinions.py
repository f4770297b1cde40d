"""Estimates of an average effect that do not use the outcome model.

Their draws come from a Bayesian bootstrap of the rows, so intervals include the sampling variation
of the outcomes. `attrs["estimate"]` is the plain estimate. `values` and `event` are as in
`cfpp.effect`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr
from scipy import spatial, stats

from cfpp.checks.columns import design, observed_table
from cfpp.checks.study import Study
from cfpp.errors import QueryError
from cfpp.estimands.treatments import names_in
from cfpp.fit import Fit

_WEAK = 10


def _mean(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        return (weights * values).sum(-1) / weights.sum(-1)


def _difference(study: Study, weights: np.ndarray) -> np.ndarray:
    return _mean(study.y, weights * study.t) - _mean(study.y, weights * ~study.t)


def ipw(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: str | None = None,
    *,
    trim: float | Sequence[float] = 0.0,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """Inverse-probability weighting, stabilised by making each arm's weights sum to 1.

    `among` is None, `"treated"`, `"untreated"` or `"overlap"`. `trim` leaves out the units whose
    propensity is within that of 0 or 1, which changes the population. A list of thresholds gives a
    sweep, along `trim`.
    """
    study, cuts = Study(fit, treatment, outcome, values, event), np.atleast_1d(trim)
    if not ((cuts >= 0) & (cuts < 0.5)).all():
        raise QueryError("`trim` is from 0 to under 0.5.")
    weights, edge = (
        study.bootstrap * study.weights(among),
        np.minimum(study.propensity[0], 1 - study.propensity[0]),
    )
    found = np.stack([_difference(study, weights * (edge >= cut)) for cut in cuts], 1)
    if np.isnan(found).all():
        raise QueryError("Trimming leaves one of the arms empty. Lower `trim`.")
    return (
        study.labelled(found, "ipw", trim=cuts)
        if np.ndim(trim)
        else study.labelled(found[:, 0], "ipw")
    )


def stratified(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: str | None = None,
    *,
    strata: int = 10,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """Differences within equally full strata of the propensity, averaged. Some confounding remains
    within each."""
    study = Study(fit, treatment, outcome, values, event)
    levels, stratum = np.unique(study.score, return_inverse=True)
    if len(levels) > strata:  # units of equal propensity stay together
        stratum = (stats.rankdata(study.score) - 0.5) * strata // len(stratum)
    members = [stratum == k for k in np.unique(stratum)]
    if any(study.t[own].all() or not study.t[own].any() for own in members):
        raise QueryError(
            "A stratum has only one of the treatments. Use fewer `strata`, or look at "
            "`checks.overlap`."
        )
    differences = np.stack([_difference(study, study.bootstrap * own) for own in members], 1)
    sizes = np.stack([(study.bootstrap * study.tilt(among)[0] * own).sum(1) for own in members], 1)
    return study.labelled(_mean(differences, sizes), "stratified")


def _regressions(study: Study) -> tuple[np.ndarray, np.ndarray]:
    """Each unit's prediction from a linear regression in its own arm, and the gap between the
    arms'."""
    x = study.design
    off, on = (x @ np.linalg.lstsq(x[arm], study.y[arm], 1e-6)[0] for arm in (~study.t, study.t))
    return np.where(study.t, on, off), on - off


def matched(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: str | None = None,
    *,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """Nearest-neighbour matching on the propensity, with replacement and ties, and a regression for
    what differs in a pair.

    Matching anew in each resample gives wrong intervals, so the draws reweight each unit's fixed
    share of the estimate.
    """
    study = Study(fit, treatment, outcome, values, event)
    if among not in (None, "treated", "untreated"):
        raise QueryError("For matching, `among` is None, 'treated' or 'untreated'.")
    asked = np.ones_like(study.t) if among is None else study.t == (among == "treated")
    score, used = study.score, np.zeros(len(asked))
    for arm in (study.t, ~study.t):
        points, group, sizes = np.unique(score[arm], return_inverse=True, return_counts=True)
        nearest = spatial.KDTree(points[:, None]).query(score[asked & ~arm, None])[1]
        used[arm] = (np.bincount(nearest, minlength=len(points)) / sizes)[group]
    own, gap = _regressions(study)
    parts = asked * gap + (2 * study.t - 1) * (asked + used) * (study.y - own)
    return study.labelled((study.bootstrap @ parts) / (study.bootstrap @ asked), "matched")


def doubly_robust(
    fit: Fit,
    treatment: str,
    outcome: str,
    among: str | None = None,
    *,
    values: Sequence[Any] | None = None,
    event: Any = None,
) -> xr.DataArray:
    """A linear regression in each arm, corrected by weighting its residuals. It is right if either
    part is."""
    study = Study(fit, treatment, outcome, values, event)
    (own, gap), weights = _regressions(study), study.bootstrap * study.weights(among)
    counted = (
        study.t == (among == "treated") if among in ("treated", "untreated") else study.tilt(among)
    )
    correction = _mean(study.y - own, weights * study.t) - _mean(study.y - own, weights * ~study.t)
    return study.labelled(_mean(gap, study.bootstrap * counted) + correction, "doubly_robust")


def wald(
    fit: Fit,
    treatment: str,
    outcome: str,
    instrument: str,
    given: Sequence[str] = (),
    *,
    event: Any = None,
) -> xr.DataArray:
    """A 0/1 instrument's effect on the outcome over its effect on the treatment, adjusting linearly
    for `given`.

    `attrs["strength"]` is the first stage's robust F statistic. Under 10 the instrument is weak,
    and the summary says so.
    """
    study, given = Study(fit, instrument, outcome, event=event, adjusts=False), names_in(given)
    program = study.facts.program
    after = program.descendants(
        program.target(k).variable.name
        for k in (treatment, outcome)
        if program.target(k).column is None
    )
    for name in given:
        if name in (instrument, treatment, outcome) or program.target(name).variable.name in after:
            raise QueryError(
                f"{name!r} cannot be given: it must come before the treatment and the instrument."
            )
    taken = study.column(treatment)[study.rows]
    x = observed_table(study.facts, {program.target(name).variable.name for name in given})[
        study.rows
    ]
    x = x[
        [column for column in x if column in given or program.target(column).variable.name in given]
    ]
    if np.isnan(taken).any() or x.isna().any(axis=None):
        raise QueryError(f"The Wald ratio needs {treatment!r} and what is given in every row.")
    x = design(x.reset_index(drop=True))
    z, t, y = (a - x @ (x.T @ a) / len(a) for a in (study.t.astype(float), taken, study.y))
    slope = z @ t / (z @ z)
    strength = (z @ t) ** 2 / max(np.sum((z * (t - slope * z)) ** 2), 1e-300)
    weak = (
        f"The instrument is weak (F = {strength:.1f}), so this interval cannot be trusted."
        * int(strength < _WEAK)
    )
    found = study.labelled((study.bootstrap @ (z * y)) / (study.bootstrap @ (z * t)), "wald", weak)
    return found.assign_attrs(treatment=treatment, strength=strength)
