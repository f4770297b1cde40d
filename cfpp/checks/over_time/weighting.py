"""Checks that rest on the units that followed a plan: positivity, and a weighted second opinion."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import stats

from cfpp.checks.over_time.draws import axes_over_time, rows_of
from cfpp.checks.over_time.followers import Followers, effective_size
from cfpp.checks.over_time.weighted_means import weighted_means
from cfpp.checks.report import LEVEL, MIN_ROWS, Report, alarms, report
from cfpp.checks.study import EXTREME, TOLERATED
from cfpp.errors import QueryError, joined, rounded
from cfpp.estimands.period_means import is_end, means_over_time
from cfpp.fit import Fit
from cfpp.plots.style import colour
from cfpp.worlds.world import World


def _followers(fit: Fit, plan: Mapping[str, Any]) -> Followers:
    if not (isinstance(plan, Mapping) and plan):
        raise QueryError("`plan` is a dict as for `do`, such as `{'treated': 1}`.")
    return Followers(World(rows_of(fit)), plan)


def plan_positivity(fit: Fit, plan: Mapping[str, Any]) -> Report:
    """Whether, in each period, the units that have followed a plan could all go on following it.

    Parameters
    ----------
    fit
        A fit to a long table.
    plan
        What `do` takes, for Bernoulli or categorical sites.

    Returns
    -------
    Report
        For each treatment and period: the number of `followers` up to and including it, their
        `effective` number once weighted, and the weighted share of those so far for whom the
        planned value is `rare`, with a chance under 2%.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is not to a long table, or the plan sets a site that is not Bernoulli or
        categorical.

    Examples
    --------
    >>> report = cfpp.checks.plan_positivity(long_fit, {"dose": 0})
    >>> len(report)
    4
    """
    followers, parts = _followers(fit, plan), {}
    times = followers.world.state.abduction.timeline.panel.times
    for name, choices in followers.choices.items():
        before = torch.where(choices.taken.isnan(), 0.0, followers.weights(name))
        after = before * followers.ratios[name]
        is_rare = choices.planned > choices.natural / EXTREME
        rare = (before * (choices.planned * is_rare).nan_to_num(0).sum(3)).sum(1) / before.sum(1)
        columns = {
            "followers": (after > 0).sum(1).median(0).values.cpu().numpy(),
            "effective": effective_size(after),
            "rare": rare.nanmedian(0).values.cpu().numpy(),
        }
        parts[name] = pd.DataFrame(columns, times)[
            (~choices.taken.isnan()).any(0).any(0).cpu().numpy()
        ]
    table, notes = pd.concat(parts, names=["treatment", "time"]), []
    if (is_rare := table["rare"] > TOLERATED).any():
        name, time = table.index[is_rare][0]
        notes.append(
            f"At time {time}, {table['rare'][name, time]:.0%} of the units that have followed the "
            f"plan have under a {EXTREME:.0%} chance of the {name!r} that it asks for."
        )
    if (is_thin := table["effective"] < MIN_ROWS).any():
        time = table.index[is_thin].get_level_values("time").min()
        notes.append(
            f"By time {time}, the effective number of units that follow the plan is under "
            f"{MIN_ROWS}."
        )

    def draw(ax: Any) -> Any:
        ax, at = axes_over_time(ax, followers.world, "units that follow the plan")
        last = table.loc[list(parts)[-1]].reindex(times)
        for i, column in enumerate(["followers", "effective"]):
            ax.plot(at, last[column], "o-", color=colour(i), ms=4, label=column)
        ax.set_yscale("symlog")
        ax.legend(frameon=False)
        return ax

    if notes:
        advice = "From there the answer rests on the model's form. Try a plan nearer to practice."
        return report(table, False, [*notes, advice], draw)
    verdict = (
        "Enough units follow the plan in every period. After weighting, their effective number is "
        f"never below {table['effective'].min():.0f}."
    )
    return report(table, True, [verdict], draw)


def _agreement(table: pd.DataFrame, level: float) -> tuple[bool | None, list[str]]:
    """Whether the model and the weighted means agree in every period, and the verdict."""
    tested = table.dropna(subset="p")
    if tested.empty:
        return None, ["Too few units follow the plan to weight them."]
    agrees = not alarms(tested["p"], level).any()
    time = tested.index[-1] if agrees else tested["p"].idxmin()
    row = tested.loc[time]
    notes = [
        f"Weighting {'agrees' if agrees else 'disagrees'} with the model. At time {time} it gives "
        f"{rounded(row['weighted'])} (sd {rounded(row['sd'])}), where the model gives "
        f"{rounded(row['model'])}."
    ]
    if not agrees:
        notes.append("A mechanism may be wrong, so try interactions or more lags.")
    if thin := int((table["effective"] < MIN_ROWS).sum()):
        notes.append(f"Too few units follow the plan in {thin} of the periods.")
    return agrees, notes


def marginal_structural(
    fit: Fit, plan: Mapping[str, Any], outcome: str, *, event: Any = None, level: float = LEVEL
) -> Report:
    """Compare the model's answer under a plan with one by inverse-probability weighting.

    That is a saturated marginal structural model. It uses the treatments' mechanisms and no
    other, except that unobserved cells are filled in from the posterior.

    Parameters
    ----------
    fit, plan
        As in `plan_positivity`.
    outcome, event
        As in `effect`. For an end, its risk is compared with a weighted Kaplan-Meier estimate.
    level
        The chance of a false alarm, over all the periods.

    Returns
    -------
    Report
        For each period: the `model`'s mean, the `weighted` one with its `sd`, the `effective`
        number of followers, and the p-value of the gap, if they are at least 20.

    Raises
    ------
    cfpp.errors.QueryError
        As `plan_positivity` does, and if a treatment has no mechanism in the first period.

    Examples
    --------
    >>> cfpp.checks.marginal_structural(long_fit, {"dose": 0}, "level").passed
    True
    """
    followers = _followers(fit, plan)
    if unweighable := followers.unweighable():
        raise QueryError(
            f"The model takes {joined(map(repr, unweighable))} as given in the first period, so "
            "there is no probability to weight by. Start the plan in the second period, or give "
            "the lags an `initial=`."
        )
    world = followers.world
    abduction, population = world.state.abduction, world.state.population()
    weighted = weighted_means(followers, outcome, event)
    (by_model,) = means_over_time([world.do(plan)], outcome, population, event, any_starts=True)
    model = by_model.values[0]
    table = pd.DataFrame({"model": np.nanmean(model, 0), "weighted": weighted.draws.mean(0)})
    table["sd"] = weighted.sd(table["model"].to_numpy())
    table["effective"] = weighted.effective
    spread = np.hypot(table["sd"], model.std(0)).where(lambda sd: sd > 0)
    p_values = 2 * stats.norm.sf(((table["model"] - table["weighted"]) / spread).abs())
    table["p"] = np.where(table["effective"] >= MIN_ROWS, p_values, np.nan)
    table = table.set_axis(abduction.timeline.panel.times.rename("time"))

    def draw(ax: Any) -> Any:
        ax, at = axes_over_time(
            ax, world, f"risk of {outcome}" if is_end(world, outcome) else outcome
        )
        ax.plot(at, table["model"], color=colour(1), label="model")
        ax.errorbar(
            at,
            table["weighted"],
            1.96 * table["sd"],
            fmt="o",
            color=colour(0),
            ms=4,
            label="weighted",
        )
        ax.legend(frameon=False)
        return ax

    return report(table, *_agreement(table, level), draw)
