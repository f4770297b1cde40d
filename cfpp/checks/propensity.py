"""Whether treated and untreated units can be compared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from cfpp.canvas import axes, colour, text
from cfpp.checks.report import LEVEL, Report, report
from cfpp.checks.study import Study
from cfpp.errors import QueryError, listing
from cfpp.fit import Fit

EXTREME = 0.02  # a chance of either treatment under which a unit has next to no counterparts
TOLERATED = 0.02  # share of such units
_IMBALANCE = 0.1


def overlap(fit: Fit, treatment: str, values: Sequence[Any] | None = None) -> Report:
    """The propensity in each arm, positivity, and the effective sample size after weighting.

    The propensity is the treatment's fitted mechanism. If the treatment is an argument, or has
    unobserved causes, it is a logistic regression on the covariates. `attrs["propensity"]` has each
    unit's.
    """
    study = Study(fit, treatment, values=values)
    e, weights, rows = study.propensity[0], study.weights(None)[0], {}
    extreme = np.minimum(e, 1 - e) < EXTREME
    for value, arm in zip(study.values, (~study.t, study.t), strict=True):
        own = weights[arm]
        rows[f"{treatment} = {value}"] = {
            "units": arm.sum(),
            "min": e[arm].min(),
            "median": np.median(e[arm]),
            "max": e[arm].max(),
            "extreme": extreme[arm].mean(),
            "effective_size": own.sum() ** 2 / (own**2).sum(),
        }
    table, passed = pd.DataFrame.from_dict(rows, orient="index"), extreme.mean() <= TOLERATED
    notes = [
        f"{extreme.mean():.1%} of units have under a {EXTREME:.0%} chance of one of the "
        "treatments.",
        "Overlap is good."
        if passed
        else "For them the effect is an extrapolation; consider `among='overlap'`.",
        study.note,
    ]

    def draw(ax: Axes | None) -> Axes:
        ax, edges = axes(ax), np.linspace(0, 1, 41)
        bars = [
            ax.stairs(
                sign * np.histogram(e[arm], edges)[0], edges, fill=True, color=colour(i), alpha=0.8
            )
            for i, (sign, arm) in enumerate(((-1, ~study.t), (1, study.t)))
        ]
        ax.legend(bars[::-1], list(map(text, rows))[::-1], frameon=False)
        ax.yaxis.set_major_formatter(lambda count, _: f"{abs(count):g}")
        ax.set(xlabel=text(f"chance of {list(rows)[1]}"), ylabel="units", xlim=(0, 1))
        return ax

    found = report(table, passed, notes, draw)
    found.attrs["propensity"] = dict(
        zip(study.facts.units.labels[study.rows].tolist(), e.tolist(), strict=True)
    )
    return found


def _difference(column: pd.Series, t: np.ndarray, weights: np.ndarray) -> float:
    """The absolute standardised mean difference, in Mahalanobis form for a factor."""
    known = column.notna().to_numpy()
    numeric = column.dtype.kind in "biuf"
    x = (
        column[known].to_numpy(dtype=float)[:, None]
        if numeric
        else pd.get_dummies(column[known]).to_numpy(dtype=float)
    )
    arms = t[known], ~t[known]
    if min(arm.sum() for arm in arms) < 2:
        return np.nan
    gap = np.subtract(*(np.average(x[arm], 0, weights[known][arm]) for arm in arms))
    spread = np.atleast_2d(sum(np.cov(x[arm].T, ddof=int(numeric)) for arm in arms) / 2)
    if not spread.any():
        return np.inf if np.abs(gap).max() > 1e-12 else 0.0
    return float(np.sqrt(max(gap @ np.linalg.pinv(spread, 1e-10, hermitian=True) @ gap, 0)))


def balance(
    fit: Fit,
    treatment: str,
    values: Sequence[Any] | None = None,
    *,
    among: str | None = None,
    covariates: pd.DataFrame | None = None,
) -> Report:
    """Absolute standardised mean differences between the arms, `before` and `after` weighting.

    `covariates` may give other columns of the same units, such as factors before they were coded.
    It fails where a difference after weighting is above 0.1, and also above what chance would
    leave.
    """
    study = Study(fit, treatment, values=values)
    columns, weights = study.covariates, study.weights(among)[0]
    if covariates is not None:
        columns = covariates.take(study.facts.units.positions(covariates.index, "`covariates`"))[
            study.rows
        ]
    if not columns.shape[1]:
        raise QueryError(f"The model has no observed covariate that comes before {treatment!r}.")
    table = pd.DataFrame(
        {
            label: {name: _difference(column, study.t, w) for name, column in columns.items()}
            for label, w in (("before", np.ones_like(weights)), ("after", weights))
        }
    )
    chance = np.sqrt(
        sum((weights[arm] ** 2).sum() / weights[arm].sum() ** 2 for arm in (study.t, ~study.t))
    )
    sizes = np.array(
        [
            1 if column.dtype.kind in "biuf" else max(column.nunique() - 1, 1)
            for _, column in columns.items()
        ]
    )
    over = table.index[table["after"] > _IMBALANCE]
    failed = table.index[
        table["after"]
        > np.maximum(_IMBALANCE, chance * np.sqrt(stats.chi2.isf(LEVEL / len(table), sizes)))
    ]
    failed = failed.drop(study.gaps, errors="ignore")
    notes = [
        f"{(table['before'] > _IMBALANCE).sum()} of {len(table)} differences are above "
        f"{_IMBALANCE} before weighting, and {len(over)} after."
    ]
    if len(over):
        notes.append(
            f"The propensity does not balance {listing(failed)}: give it more terms."
            if len(failed)
            else "That could be chance, or the doing of missing cells."
        )

    def draw(ax: Axes | None) -> Axes:
        shown = table.loc[table.max(axis=1).nlargest(40).index].sort_values("before")
        ax = axes(ax, max(2.4, 1.2 + 0.2 * len(shown)))
        for i, label in enumerate(("after", "before")):
            ax.plot(
                shown[label],
                range(len(shown)),
                "o",
                color=colour(i),
                mfc=[None, "w"][i],
                label=f"{label} weighting",
                clip_on=False,
            )
        ax.axvline(_IMBALANCE, color="0.5", ls="--", lw=1)
        ax.set_yticks(range(len(shown)), map(text, shown.index), fontsize="small")
        ax.set(
            xlabel="absolute standardised mean difference",
            xlim=(0, None),
            ylim=(-0.7, len(shown) - 0.3),
        )
        ax.legend(frameon=False, loc="lower right")
        return ax

    return report(table, not len(failed), [*notes, study.note], draw)
