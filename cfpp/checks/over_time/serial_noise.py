"""Whether a unit's noise is independent from one period to the next."""

from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from cfpp.checks.over_time.draws import observed_sites, rows_of
from cfpp.checks.report import LEVEL, MIN_ROWS, Report, alarms, report
from cfpp.errors import joined
from cfpp.fit import Fit
from cfpp.formulas.building import quoted
from cfpp.plots.style import axes, colour, text
from cfpp.worlds.world import World

_LAGS, _DRAWS = (1, 2, 3), 20


def _autocorrelations(noise: np.ndarray, steps: int) -> tuple[float, float, int]:
    """From noise over (draws, units, periods): the median correlation, its p-value, and the pairs.

    Under the model, each draw of the noise is a set of independent standard normals.
    """
    later, earlier = noise[..., steps:], noise[..., :-steps]
    products, are_seen = np.nan_to_num(later * earlier), ~np.isnan(later * earlier)
    if (pairs := int(are_seen[0].sum())) < MIN_ROWS:
        return np.nan, np.nan, pairs
    sizes = [np.where(are_seen, part**2, 0).sum((1, 2)) for part in (later, earlier)]
    scores = products.sum((1, 2)) / np.sqrt((products**2).sum((1, 2)))
    correlations = products.sum((1, 2)) / np.sqrt(sizes[0] * sizes[1])
    return np.median(correlations), 2 * stats.norm.sf(abs(np.median(scores))), pairs


def noise_over_time(fit: Fit, level: float = LEVEL) -> Report:
    """Test each site's noise for correlation with the same unit's noise in earlier periods.

    Such correlation makes intervals too narrow, and may be a cause that also drives the treatment.

    Parameters
    ----------
    fit
        A fit to a long table.
    level
        The chance of a false alarm, over all the sites and lags.

    Returns
    -------
    Report
        For each site that has data, and for 1 to 3 periods back: the `correlation`, its p-value,
        and the number of `pairs` of observed cells.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is not to a long table.

    Examples
    --------
    >>> cfpp.checks.noise_over_time(long_fit).passed
    True
    """
    world, rows = World(rows_of(fit)), dict[tuple[str, int], tuple[float, float, int]]()
    for v in (v for v in observed_sites(world) if v.noise_shape == v.shape and not v.noise_problem):
        noise = world.state.values(v.name, draws=slice(_DRAWS), what="noise").cpu().numpy()
        is_empty = world.state.abduction.evidence.values[v.name].isnan().cpu().numpy()
        noise = np.where(is_empty, np.nan, noise.clip(-6, 6))
        rows |= {(v.name, steps): _autocorrelations(noise, steps) for steps in _LAGS}
    index = pd.MultiIndex.from_tuples(rows, names=["site", "lag"])
    table = pd.DataFrame(list(rows.values()), index, ["correlation", "p", "pairs"]).dropna()
    failed = table[alarms(table["p"], level)]

    def draw(ax: Any) -> Any:
        ax = axes(ax)
        for i, (site, of_site) in enumerate(table["correlation"].groupby("site", sort=False)):
            ax.plot(of_site.droplevel(0), "o-", color=colour(i), label=f" {text(site)}")
        ax.axhline(0, color="0.6", lw=0.8)
        ax.set(xlabel="periods back", ylabel="correlation of the noise", xticks=_LAGS)
        ax.legend(frameon=False)
        return ax

    if table.empty:
        return report(table, None, [f"No site has {MIN_ROWS} pairs of observed periods."], draw)
    sites = joined(map(repr, (failed if len(failed) else table).index.unique("site")))
    verdict = f"The noise of {sites} shows no correlation over time."
    if len(failed):
        site, steps = failed["p"].idxmin()
        unit = world.state.abduction.timeline.panel.timing.unit
        lasting = (
            f" Or give each unit a lasting effect, with `(1 | {quoted(unit)})` in a formula or "
            f"`cfpp.groups({unit!r})`."
            if unit
            else ""
        )
        verdict = (
            f"The noise of {sites} is correlated over time: for {site!r} by "
            f"{failed['correlation'][site, steps]:.2f} at lag {steps}. Let its mechanism read "
            f"`lag({site}, {steps})`, and start any plan once that lag has a value."
            f"{lasting}"
        )
    return report(table, failed.empty, [verdict], draw)
