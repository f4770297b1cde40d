"""How strong a hidden confounder would have to be."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from cfpp.checks.among import read_among
from cfpp.checks.bases import design, orthogonal, residual
from cfpp.checks.columns import amounts, data_column, is_censored, observed_table
from cfpp.checks.complete_cases import covariates_of, groups_with_both_arms, outcome_column
from cfpp.checks.report import Report, abduction_of, outcome_in_words, report
from cfpp.checks.sample import Sample
from cfpp.errors import QueryError
from cfpp.estimands.effects import effect
from cfpp.estimands.treatments import levels_of
from cfpp.fit import Fit
from cfpp.plots.curves import curve
from cfpp.plots.style import band, pooled, text
from cfpp.worlds.scoring import codes_of
from cfpp.worlds.world import World


def _e_value_of(ratio: Any) -> Any:
    if not (np.asarray(ratio) > 0).all():
        raise QueryError("A risk ratio must be above 0. For a difference, use `tipping_point`.")
    ratio = np.maximum(ratio, 1 / np.asarray(ratio))
    return ratio + np.sqrt(ratio * (ratio - 1))


def e_value(
    ratio: float | xr.DataArray, interval: Sequence[float] | None = None, prob: float = 0.9
) -> Any:
    """VanderWeele and Ding's (2017) E-value.

    It is the least risk ratio that a hidden confounder would need, with both the treatment and the
    outcome, to explain a risk ratio away.

    Parameters
    ----------
    ratio
        A risk ratio, or draws of one from `effect(..., scale="ratio")`.
    interval
        The two ends of a number's interval.
    prob
        The probability of the interval that is taken from draws.

    Returns
    -------
    float or pandas.Series
        For a number alone, a number. Otherwise the E-values of the `estimate` (the median of the
        draws) and of the `interval`'s end that is nearer to 1.

    Raises
    ------
    cfpp.errors.QueryError
        If the ratio is not positive, or lies outside its interval.

    Examples
    --------
    >>> round(cfpp.checks.e_value(2.0), 2)
    3.41
    """
    if isinstance(ratio, xr.DataArray) and "draw" in ratio.dims:
        if ratio.attrs.get("scale", "ratio") != "ratio" or ratio.ndim != 2:
            raise QueryError("An E-value is for one risk ratio: use `effect(..., scale='ratio')`.")
        draws = pooled(ratio)
        ratio, interval = float(np.nanmedian(draws)), band(draws, prob).tolist()
    if interval is None:
        return _e_value_of(ratio) if np.ndim(ratio) else float(_e_value_of(float(ratio)))
    if not min(interval) <= ratio <= max(interval):
        raise QueryError("The interval must contain the estimate.")
    return pd.Series(
        {
            "estimate": float(_e_value_of(ratio)),
            "interval": float(_e_value_of(np.clip(1, min(interval), max(interval)))),
        }
    )


def _bias_scale(
    world: World, treatment: str, outcome: str, values: Sequence[Any], among: Any, weights: Any
) -> float:
    """Cinelli and Hazlett's ratio of residual standard deviations, for the contrast of `values`.

    It is that of the outcome given the treatment and covariates, over that of the treatment given
    the covariates, in the group's rows that have them all.
    """
    abduction = world.state.abduction
    target = abduction.program.target(treatment)
    if target.labels or target.variable.lookups or not target.variable.ordered:
        reference, treated = codes_of(target, values, "`values`").tolist()
        arms = pd.Series(data_column(abduction, treatment)).map({reference: 0.0, treated: 1.0})
        dose, change = arms.to_numpy(dtype=float), 1.0
    else:
        dose, change = amounts(abduction, treatment), abs(float(values[1]) - float(values[0]))
    if abduction.program.target(outcome).variable.name in abduction.evidence.bounds:
        # The exact cells alone would vary too little, so draws stand in for the censored ones.
        y = world.state.values(outcome, draws=slice(20)).cpu().numpy().T
    elif is_censored(abduction, outcome):
        raise QueryError(
            f"{outcome!r} is censored by a mask and a factor, so its residual variance is not "
            "known. Give the censored cells as bounds in the data instead, or pass `event=`."
        )
    else:
        y = outcome_column(abduction, outcome, None)[:, None]
    groupings = observed_table(abduction, groups_with_both_arms(abduction, treatment))
    covariates = covariates_of(abduction, treatment, outcome).join(groupings)
    rows = ~(np.isnan(dose) | np.isnan(y[:, 0]) | covariates.isna().any(axis=1).to_numpy())
    of_group = read_among(world, treatment, values, among, weights).weights
    masses = Sample.of(abduction).weights_of(len(rows)) * (1 if of_group is None else of_group)
    rows &= masses > 0
    x = design(covariates[rows]) if rows.any() else np.zeros((0, 0))
    if len(x) <= x.shape[1] + 1:
        raise QueryError(
            f"Too few rows have {treatment!r}, {outcome!r} and every covariate to leave any "
            "residual variance for a hidden confounder to explain."
        )
    root = np.sqrt(masses[rows] / masses[rows].mean())
    x = orthogonal(x * root[:, None])
    t_left, y_left = residual(dose[rows] * root, x), residual(y[rows] * root[:, None], x)
    t_spread = np.sqrt(np.square(t_left).mean())
    if t_spread <= 1e-9 * np.abs(dose[rows]).max():
        raise QueryError(
            f"{treatment!r} does not vary apart from the covariates, so it has no residual "
            "variance for a hidden confounder to explain."
        )
    y_left = residual(y_left, t_left[:, None] / t_spread)
    return max(change * float(np.sqrt(np.square(y_left).mean()) / t_spread), 1e-300)


class _Confounders(NamedTuple):
    """Hidden confounders of growing strength, with the words for that strength."""

    strength: np.ndarray
    bias: np.ndarray  # the most that each can cause
    tipping_points: np.ndarray  # the strengths that undo the estimate, and its interval
    needed: list[str]  # those two, in words
    with_both: str
    label: str


def _by_risk_ratio(log_ratios: np.ndarray) -> _Confounders:
    """VanderWeele and Ding's measure, for an estimate and the nearer end of its interval."""
    points = _e_value_of(np.exp(log_ratios))
    strength = np.linspace(1, max(1.3 * points[0], 1.5), 30)
    bias = np.log(strength**2 / (2 * strength - 1))
    needed = [f"a risk ratio of {point:.2f}" for point in points]
    label = "risk ratio with treatment and outcome"
    return _Confounders(strength, bias, points, needed, "with both", label)


def _by_variance_explained(differences: np.ndarray, bias_scale: float) -> _Confounders:
    """Cinelli and Hazlett's measure, for an estimate and the nearer end of its interval."""
    f_squared = (differences / bias_scale).clip(max=1e3) ** 2
    points = (np.sqrt(f_squared**2 + 4 * f_squared) - f_squared) / 2
    strength = np.linspace(0, np.clip(1.3 * points[0], 0.02, 0.99), 30)
    bias = bias_scale * strength / np.sqrt(1 - strength)
    needed = [f"to account for {point:.1%}" for point in points]
    label = "share of residual variance explained"
    return _Confounders(strength, bias, points, needed, "of the residual variance of both", label)


def tipping_point(
    fit: Fit,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
    prob: float = 0.9,
    hold: str | Sequence[str] = (),
    among: Any = None,
    weights: Any = None,
    target: str = "population",
) -> Report:
    """The effect that hidden confounders of growing strength would leave, at their most harmful.

    For a binary outcome, strength is the confounder's risk ratio with both treatment and outcome,
    as for the E-value. Otherwise it is the share of both their residual variances that the
    confounder explains, by the linear formula of Cinelli and Hazlett (2020).

    Parameters
    ----------
    fit, treatment, outcome, values, event, hold, among, weights, target
        The fit, and the effect as in `cfpp.effect`.
    prob
        The probability of the interval.

    Returns
    -------
    Report
        The effect's `median`, `low` and `high` at each strength. `attrs["estimate"]` is the
        strength that explains the median away (the robustness value or E-value), and
        `attrs["interval"]` the one that brings the interval to no effect. It passes if the
        interval excludes no effect; how strong a confounder is plausible is yours to judge.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is to a long table, or the covariates leave no variance for a confounder to
        explain.

    Examples
    --------
    >>> cfpp.checks.tipping_point(fit, "t", "y").passed
    True
    """
    y, world = abduction_of(fit).program.target(outcome), fit.abduct()
    zero_or_one = y.variable.classes == 2 and (not y.labels or y.labels.are_codes)
    binary = event is not None or zero_or_one
    values = levels_of(world, treatment, values)
    options = {"event": event, "among": among, "weights": weights, "target": target}
    estimate = effect(
        world,
        treatment,
        outcome,
        values,
        hold,
        scale="ratio" if binary else "difference",
        **options,
    )
    draws = np.log(pooled(estimate)) if binary else pooled(estimate)
    sizes = np.abs([np.median(draws), np.clip(0, *band(draws, prob))])
    if binary:
        confounder = _by_risk_ratio(sizes)
    else:
        scale = _bias_scale(world, treatment, outcome, values, among, weights)
        confounder = _by_variance_explained(sizes, scale)
    strength, bias, points, needed, with_both, label = confounder
    left = draws[:, None] - np.sign(np.median(draws)) * bias
    left = np.exp(left) if binary else left
    table = pd.DataFrame(
        np.c_[np.median(left, 0), band(left, prob).T],
        pd.Index(strength, name="strength"),
        ["median", "low", "high"],
    )
    notes = [
        f"To explain the estimate away, a hidden confounder would need {needed[0]} {with_both} "
        f"{treatment!r} and {outcome_in_words(outcome, event)}."
    ]
    if sizes[1]:
        notes.append(f"To bring the {prob:.0%} interval to no effect, it would need {needed[1]}.")
    else:
        notes.append("The interval includes no effect already.")

    def draw(ax: Any) -> Any:
        ax = curve(
            xr.DataArray(
                left[None],
                {"strength": strength},
                ["chain", "draw", "strength"],
                attrs=estimate.attrs,
            ),
            prob=prob,
            ax=ax,
        )
        ax.axvline(points[0], color="0.3", ls="--", lw=1)
        ax.set(xlabel=f"hidden confounder's {label}", ylabel="effect that is left")
        if event is not None:
            ax.set_ylabel(text(f"ratio that is left in\n{outcome_in_words(outcome, event)}"))
        return ax

    result = report(table, sizes[1] > 0, notes, draw)
    result.attrs |= {"estimate": float(points[0]), "interval": float(points[1])}
    return result
