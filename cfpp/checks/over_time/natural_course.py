"""Whether the model, left to itself, gives the course that was observed."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from cfpp.checks.over_time.draws import axes_over_time, observed_sites, rows_of
from cfpp.checks.report import LEVEL, Report, alarms, report
from cfpp.errors import counted, joined, rounded
from cfpp.estimands.period_means import is_end, means_over_time
from cfpp.fit import Fit
from cfpp.plots.style import colour
from cfpp.worlds.simulation import for_other_units, simulated
from cfpp.worlds.world import World


def _course(factual: World, natural: World, name: str) -> pd.DataFrame:
    """Each draw completes the table, and simulates another from the same parameters."""
    labels = factual.state.target(name).labels
    event = labels.levels[-1] if labels and not (labels.numbers or is_end(factual, name)) else None

    def means(world: World) -> pd.DataFrame:
        everyone = world.state.population(target="sample")
        (course,) = means_over_time([world], name, everyone, event, any_starts=True)
        return pd.DataFrame(course.values[0])

    seen, replicated = means(factual), means(natural)
    gaps = seen - replicated
    spread = gaps.std().where(gaps.std() > 1e-9 * seen.abs().max())  # a given period has none
    columns = {
        "observed": seen.mean(),
        "model": replicated.mean(),
        "low": replicated.quantile(0.025),
        "high": replicated.quantile(0.975),
        "p": 2 * stats.t.sf((gaps.mean() / spread).abs(), gaps.count() - 1),
    }
    return pd.DataFrame(columns).set_axis(factual.state.abduction.timeline.panel.times)


def natural_course(fit: Fit, variable: str | None = None, level: float = LEVEL) -> Report:
    """Compare each period's observed means and risks with those of simulated histories.

    The histories are simulated from the start with no intervention, so errors that build up over
    time show. Unobserved cells of the table are filled in from the posterior.

    Parameters
    ----------
    fit
        A fit to a long table.
    variable
        The site to plot. By default it is the one that is furthest off. All that have data are
        tested.
    level
        The chance of a false alarm, over all the sites and periods.

    Returns
    -------
    Report
        For each site and period: the `observed` mean, or for an end its risk; the `model`'s, with
        a 95% interval from `low` to `high`; and the p-value.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is not to a long table.

    Examples
    --------
    >>> cfpp.checks.natural_course(long_fit).passed
    True
    """
    rows = rows_of(fit)
    replicates = for_other_units(rows, rows.evidence.of_arguments(rows.program))
    factual, natural = World(rows), World(simulated(replace(replicates, seed=rows.seed)))
    names = [v.name for v in observed_sites(factual)]
    names += [name for name in (*rows.program.ends, variable) if name and name not in names]
    table = pd.concat(
        {name: _course(factual, natural, name) for name in names}, names=["site", "time"]
    )
    failed = table.index[alarms(table["p"], level)]
    shown = variable or table["p"].fillna(1).idxmin()[0]

    def draw(ax: Any) -> Any:
        ax, at = axes_over_time(
            ax, factual, f"risk of {shown}" if is_end(factual, shown) else shown
        )
        course = table.loc[shown]
        ax.fill_between(at, course["low"], course["high"], color=colour(1), alpha=0.2, lw=0)
        ax.plot(at, course["model"], color=colour(1), label="natural course")
        ax.plot(at, course["observed"], "o", color=colour(0), ms=4, label="observed")
        ax.legend(frameon=False)
        return ax

    if not np.isfinite(table["p"]).any():
        return report(table, None, ["No site has data in a period in which it is modelled."], draw)
    verdict = f"The natural course of {joined(map(repr, names))} matches the data in every period."
    if len(failed):
        site, time = table["p"].idxmin()
        worst = table.loc[site, time]
        verdict = (
            f"The natural course of {joined(map(repr, failed.unique('site')))} departs from the "
            f"data in {counted(len(failed.unique('time')), 'period')}. At time {time}, {site!r} is "
            f"{rounded(worst['observed'])} and the model gives {rounded(worst['model'])}. Start "
            f"with the mechanism of {min(failed.unique('site'), key=names.index)!r}: let it change "
            "with time, or read more of the past."
        )
    return report(table, not len(failed), [verdict], draw)
