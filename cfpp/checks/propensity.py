"""Whether treated and untreated units can be compared."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from cfpp.checks.columns import MAX_MISSING
from cfpp.checks.report import LEVEL, Report, report, too_few_rows
from cfpp.checks.study import EXTREME, TOLERATED, Study
from cfpp.errors import QueryError, listing
from cfpp.fit import Fit
from cfpp.plots.style import axes, colour, text

_IMBALANCE = 0.1


def _no_covariates(treatment: str) -> str:
    return f"The model has no observed covariate that comes before {treatment!r}."


def _share_in_words(share_alone: float, kind: str | None) -> str:
    """How many of the units asked about have next to no chance of a treatment."""
    who, some, every = "the units", "one of the treatments", "each treatment"
    if kind in ("treated", "untreated"):
        who, some, every = f"the {kind}", "the other treatment", "the other treatment"
    elif kind:
        who = "the units, weighted for overlap,"
    if not share_alone:
        return f"All {who} have at least a {EXTREME:.0%} chance of {every}."
    return f"{share_alone:.1%} of {who} have under a {EXTREME:.0%} chance of {some}."


def overlap(
    fit: Fit, treatment: str, values: Sequence[Any] | None = None, *, among: Any = None
) -> Report:
    """The propensity in each arm, positivity, and the effective sample size after weighting.

    The propensity is the treatment's fitted mechanism. If the treatment is an argument, or has
    unobserved causes, it is a logistic regression on the covariates.

    Parameters
    ----------
    fit, treatment, values
        The fit, and the two arms as in `cfpp.effect`.
    among
        The units that need counterparts in the other arm, as in `ipw`.

    Returns
    -------
    Report
        A row for each arm. `attrs["propensity"]` has each unit's. `passed` is None if the rows are
        too few, or there is no covariate in which the arms could differ.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is to a long table, or its rows do not have both arms.

    Examples
    --------
    >>> cfpp.checks.overlap(fit, "t").passed
    True
    """
    study = Study(fit, treatment, values=values, among=among)
    e, base, kind, rows = study.propensity, study.base_weights, study.among.kind, {}
    weights, extreme = base * study.weights(e), study.alone(e)
    for value, arm in zip(study.values, (~study.t, study.t), strict=True):
        rows[f"{treatment} = {value}"] = {
            "units": arm.sum(),
            "min": e[arm].min(),
            "median": np.median(e[arm]),
            "max": e[arm].max(),
            "extreme": np.average(extreme[arm], weights=base[arm]),
            "effective_size": weights[arm].sum() ** 2 / (weights[arm] ** 2).sum(),
        }
    table = pd.DataFrame.from_dict(rows, orient="index")
    share_alone = study.share_alone(e)
    share = _share_in_words(share_alone, kind)
    passed: bool | None
    if share_alone > TOLERATED and study.advice_on_clusters:
        passed, verdict = False, f"{share} {study.advice_on_clusters}"
    elif share_alone > TOLERATED and kind != "overlap":
        passed = False
        takers = "`effect` and `audit`" if study.has_mechanism else "`checks.ipw`"
        verdict = (
            f"{share} For them the effect is an extrapolation. To give them next to no weight, "
            f"pass `among='overlap'` to {takers}."
        )
    elif not study.covariates.shape[1]:
        passed, verdict = None, _no_covariates(treatment)
    elif shortage := too_few_rows(len(e), "the overlap"):
        passed, verdict = None, shortage
    else:
        passed, verdict = True, f"{share} Overlap is good."

    def draw(ax: Axes | None) -> Axes:
        ax, edges = axes(ax), np.linspace(0, 1, 41)
        # Each arm is scaled to its own tallest bar, so that a small one shows beside a large one.
        heights = [np.histogram(e[arm], edges, weights=base[arm])[0] for arm in (~study.t, study.t)]
        bars = [
            ax.stairs(sign * height / height.max(), edges, fill=True, color=colour(i), alpha=0.8)
            for i, (sign, height) in enumerate(zip((-1, 1), heights, strict=True))
        ]
        names = [f"{name} ({row['units']:,} units)" for name, row in rows.items()]
        ax.legend(bars[::-1], list(map(text, names))[::-1], frameon=False)
        ax.set(
            xlabel=text(f"chance of {list(rows)[1]}"),
            ylabel="density within each arm",
            xlim=(0, 1),
            yticks=[],
        )
        return ax

    result = report(table, passed, [verdict, study.note], draw)
    result.attrs["propensity"] = dict(
        zip(study.abduction.units.labels[study.rows].tolist(), e.tolist(), strict=True)
    )
    return result


def _standardised_difference(column: pd.Series, t: np.ndarray, weights: np.ndarray) -> float:
    """The absolute standardised mean difference, in Mahalanobis form for a factor."""
    known = column.notna().to_numpy()
    numeric = column.dtype.kind in "biuf"
    x = (
        column[known].to_numpy(dtype=float)[:, None]
        if numeric
        else pd.get_dummies(column[known]).to_numpy(dtype=float)
    )
    arms = t[known], ~t[known]
    if min(arm.sum() for arm in arms) < 2 or column.nunique() < 2:
        return np.nan
    gap = np.subtract(*(np.average(x[arm], 0, weights[known][arm]) for arm in arms))
    spread = np.atleast_2d(sum(np.cov(x[arm].T, ddof=int(numeric)) for arm in arms) / 2)
    if not spread.any():
        return np.inf if np.abs(gap).max() > 1e-12 else 0.0
    return float(np.sqrt(max(gap @ np.linalg.pinv(spread, 1e-10, hermitian=True) @ gap, 0)))


def _design_effect(column: pd.Series, study: Study, weights: np.ndarray) -> float:
    """By what factor clusters raise the variance of a difference between the arms, if they do."""
    if study.sample.clusters is None:
        return 1.0
    x = pd.get_dummies(column.to_frame(), dtype=float).astype(float)
    in_arm = weights / np.where(study.t, weights[study.t].sum(), -weights[~study.t].sum())
    terms = (x - x.mean()).fillna(0).to_numpy() * in_arm[:, None]
    alone, together = (np.square(a).sum() for a in (terms, study.sample.by_cluster(terms)))
    return max(together / alone, 1.0) if alone else 1.0


def _balance_verdict(
    table: pd.DataFrame, limits: np.ndarray, columns: pd.DataFrame
) -> tuple[bool | None, list[str]]:
    compared, above = table["after"].notna(), table > _IMBALANCE
    notes = []
    if compared.any():
        notes.append(
            f"Covariates whose standardised mean difference is above {_IMBALANCE}: "
            f"{above['before'].sum()} before weighting and {above['after'].sum()} after, out of "
            f"{compared.sum()}."
        )
    if not compared.all():
        notes.append(
            f"{listing(table.index[~compared])} could not be compared, being constant or all but "
            "missing in an arm."
        )
    unbalanced, has_gaps = table["after"] > limits, columns.isna().mean() > MAX_MISSING
    if len(failed := table.index[unbalanced & ~has_gaps]):
        return False, [
            *notes,
            f"The propensity does not balance {listing(failed)}: give it more terms.",
        ]
    if unbalanced.any():
        names = listing(table.index[unbalanced])
        return None, [*notes, f"The arms differ in {names}, but missing cells may be the cause."]
    if not compared.any():
        return None, notes
    if shortage := too_few_rows(int(columns.loc[:, compared].count().max()), "the balance"):
        return None, [shortage]
    if above["after"].any():
        notes.append("What is left could be chance.")
    return True, notes


def balance(
    fit: Fit,
    treatment: str,
    values: Sequence[Any] | None = None,
    *,
    among: Any = None,
    covariates: pd.DataFrame | None = None,
) -> Report:
    """Absolute standardised mean differences between the arms, `before` and `after` weighting.

    It fails where a difference after weighting is above 0.1, and also above what chance would
    leave.

    Parameters
    ----------
    fit, treatment, values
        The fit, and the two arms as in `cfpp.effect`.
    among
        The population to weight to, as in `ipw`.
    covariates
        Other columns of the same units, such as factors before they were coded.

    Returns
    -------
    Report
        A row for each covariate, from the units that have it. It is NaN for one that is constant,
        or all but missing in an arm. `passed` is None if no difference could be judged.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is to a long table, or there is no covariate.

    Examples
    --------
    >>> list(cfpp.checks.balance(fit, "t").index)
    ['age']
    """
    study = Study(fit, treatment, values=values, among=among)
    columns, weights = study.covariates, study.base_weights * study.weights(study.propensity)
    if covariates is not None:
        columns = covariates.take(
            study.abduction.units.positions(covariates.index, "`covariates`")
        )[study.rows]
    if not columns.shape[1]:
        raise QueryError(_no_covariates(treatment))
    table = pd.DataFrame(
        {
            label: {
                name: _standardised_difference(column, study.t, w)
                for name, column in columns.items()
            }
            for label, w in (("before", study.base_weights), ("after", weights))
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
    chance = chance * np.sqrt([_design_effect(c, study, weights) for _, c in columns.items()])
    limits = np.maximum(_IMBALANCE, chance * np.sqrt(stats.chi2.isf(LEVEL / len(table), sizes)))
    passed, notes = _balance_verdict(table, limits, columns)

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

    return report(table, passed, [*notes, study.note], draw)
