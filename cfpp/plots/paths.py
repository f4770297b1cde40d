"""One unit's path over time, in several worlds; and a synthetic control."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from cfpp.errors import QueryError
from cfpp.estimands.period_means import history_scores, is_end
from cfpp.plots.style import axes, band, colour, label_axis, panels, pooled, positions, text
from cfpp.synthetic import SyntheticControl
from cfpp.worlds.world import World

_FEWEST_ALIVE = 0.1  # the share of draws, under which a path is no longer drawn


def _draws(world: World, outcome: str, unit: Any) -> np.ndarray:
    """Over (draws, periods)."""
    if world.state.target(outcome).dims != ("time",) or world.state.grid:
        raise QueryError(
            f"This plot needs one value of {outcome!r} for each period of a long table. "
            "Otherwise select from `world.unit(...)`, and use `plots.curve`."
        )
    if not is_end(world, outcome):
        return pooled(world.unit(unit, outcome))
    row, draws = world.state.units.position(unit), slice(0, world.state.abduction.size[0])
    return history_scores(world, outcome).read(draws, slice(row, row + 1))[:, 0].cpu().numpy()


def _path(ax: Axes, at: np.ndarray, draws: np.ndarray, shade: str, prob: float | None) -> Any:
    """The mean with a band of probability `prob`, and a dot wherever the value is known."""
    is_shown = (~np.isnan(draws)).mean(0) >= _FEWEST_ALIVE
    at, draws = at[is_shown], draws[:, is_shown]
    mean = np.nanmean(draws, 0)
    if prob:
        ax.fill_between(at, *band(draws, prob), color=shade, alpha=0.2, lw=0)
    is_known = np.ptp(draws, axis=0) <= 1e-9 * np.abs(mean)
    ax.plot(at[is_known], mean[is_known], "o", color=shade, ms=4)
    label_axis(ax, at)
    return ax.plot(at, mean, color=shade)[0]


def history(
    worlds: World | Mapping[str, World],
    outcome: str,
    unit: Any = None,
    ax: Axes | None = None,
    *,
    prob: float = 0.9,
) -> Axes:
    """One unit's path in each world: dots where it is known, and a mean with a band where not.

    A path is of the draws in which the unit has not ended, and stops once those are under a tenth.
    For a 0/1 variable it is the probability of a 1, and for an end that of having had it.

    Parameters
    ----------
    worlds
        A dict of worlds of a long table by their labels, or one, to show beside the factual one.
    outcome
        A variable with one value in each period.
    unit
        The unit's label, unless there is only one.
    ax
        The axes to draw on. By default there is a new figure.
    prob
        The probability of the band.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    cfpp.errors.QueryError
        If the outcome does not have one value in each period of a long table.

    Examples
    --------
    >>> ax = cfpp.plots.history(histories.do(dose=1), "level", unit=7)
    """
    if isinstance(worlds, World):
        worlds = {"factual": worlds.factual, "counterfactual": worlds}
    paths = [_draws(world, outcome, unit) for world in worlds.values()]
    first, ax = next(iter(worlds.values())), axes(ax)
    panel = first.state.abduction.timeline.panel
    is_binary = first.state.target(outcome).variable.classes == 2
    at = positions(xr.DataArray(panel.times))
    lines = [
        _path(ax, at, draws, colour(i), None if is_binary else prob)
        for i, draws in enumerate(paths)
    ]
    ax.legend(lines, list(map(text, worlds)), frameon=False)
    event = f"{outcome} by then" if is_end(first, outcome) else outcome
    label = f"P({event})" if is_binary else outcome
    ax.set(xlabel=text(panel.timing.time), ylabel=text(label))
    ax.set_title("" if unit is None else text(f"unit {unit}"))
    return ax


def synthetic_control(
    result: SyntheticControl,
    placebos: pd.DataFrame | None = None,
    ax: Sequence[Axes] | None = None,
    *,
    prob: float = 0.9,
) -> Sequence[Axes]:
    """The unit beside its synthetic control; and their gap, which before treatment is the residual.

    Parameters
    ----------
    result
        What `cfpp.synthetic_control` returned.
    placebos
        What its `placebos()` returned, to draw each donor's gap in grey.
    ax
        Two axes to draw on. By default there is a new figure.
    prob
        The probability of the bands.

    Returns
    -------
    sequence of matplotlib.axes.Axes
        Those of the outcomes, and those of the gap.
    """
    levels, gaps = (axes(one) for one in (panels(2)[1] if ax is None else ax))
    at, time = positions(result.observed["time"]), text(result.observed.attrs["time"])
    observed = levels.plot(at, result.observed, "o-", color=colour(0), ms=3)[0]
    synthetic = _path(levels, at, pooled(result.synthetic), colour(1), prob)
    levels.legend([observed, synthetic], [text(result.treated), "synthetic control"], frameon=False)
    if placebos is not None:
        for donor, gap in placebos.attrs["gaps"].items():
            if donor != result.treated:
                gaps.plot(at, gap, color="0.8", lw=0.6, zorder=0)
    _path(gaps, at, pooled(result.observed - result.synthetic), colour(0), prob)
    gaps.axhline(0, color="0.5", lw=0.8)
    levels.set(xlabel=time, ylabel=text(result.observed.name))
    gaps.set(xlabel=time, ylabel="residual, then effect")
    for one in (levels, gaps):
        one.axvline(positions(result.effect["time"])[0], color="0.5", lw=0.8, ls="--")
    return levels, gaps
