"""Estimates with their intervals."""

from collections.abc import Sequence

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from cfpp.errors import rounded
from cfpp.estimands.summary import flattened
from cfpp.plots.style import axes, band, colour, effect_label, no_effect, panels, text

_MAX_NAMED = 30


def effects(x: xr.DataArray | xr.Dataset, prob: float = 0.9, ax: Axes | None = None) -> Axes:
    """Estimates with their intervals.

    One is drawn as a distribution, a few as a forest plot, and many as a caterpillar in rank order.

    Parameters
    ----------
    x
        Draws over `(chain, draw, ...)`, such as the result of `effect`.
    prob
        The probability of the intervals.
    ax
        The axes to draw on. By default there is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    cfpp.errors.QueryError
        If an array lacks `chain` and `draw`, or takes over 4 GiB.

    Examples
    --------
    >>> ax = cfpp.plots.effects(cfpp.effect(world, "t", "y"))
    """
    names, values = flattened(x)
    draws = values.reshape(-1, len(names))
    if isinstance(x, xr.DataArray) and x.ndim > 2:  # the axis label has the name already
        names = [name[len(str(x.name or "x")) + 1 : -1] for name in names]
    empty = np.isnan(draws).all(0)
    names = [f"{name} (empty)" if none else name for name, none in zip(names, empty, strict=True)]
    places, draws = np.flatnonzero(~empty), draws[:, ~empty]
    mean, (low, high) = np.nanmean(draws, 0), band(draws, prob)
    ax = axes(ax, max(2.2, 1.2 + 0.32 * len(names)) if 1 < len(names) <= _MAX_NAMED else 3.2)
    if len(names) == 1 and len(places):
        ax.hist(draws[~np.isnan(draws)], 35, density=True, color=colour(0), alpha=0.7)
        ax.plot([low[0], high[0]], [0, 0], color="k", lw=4, clip_on=False, zorder=3)
        ax.text(
            0.07,
            0.97,
            f"mean {rounded(mean[0])}\n{prob:.0%}: {rounded(low[0])} to {rounded(high[0])}",
            va="top",
            transform=ax.transAxes,
        )
        ax.set(xlabel=effect_label(x), ylabel="posterior density")
        ax.margins(y=0.22)  # room for the text
    elif len(names) <= _MAX_NAMED:
        ax.hlines(places, low, high, color=colour(0))
        ax.hlines(places, *band(draws, 0.5), color=colour(0), lw=3.5)
        ax.plot(mean, places, "o", color=colour(0), mfc="w")
        ax.set_yticks(range(len(names)), map(text, names))
        ax.set_ylabel(text(", ".join(map(str, x.dims[2:]))) if isinstance(x, xr.DataArray) else "")
        ax.set(
            ylim=(len(names) - 0.5, -0.5),
            xlabel=f"{effect_label(x)}, with 50% and {prob:.0%} intervals".lstrip(", "),
        )
    else:
        order, ranks = mean.argsort(), np.arange(1, len(mean) + 1)
        ax.vlines(
            ranks,
            low[order],
            high[order],
            color=colour(0),
            alpha=0.35,
            lw=min(2, 300 / len(mean) + 0.3),
        )
        ax.plot(ranks, mean[order], color=colour(0))
        ax.set(xlabel=f"rank by posterior mean, with {prob:.0%} intervals", ylabel=effect_label(x))
    no_effect(ax, x, vertical=len(names) <= _MAX_NAMED)
    return ax


def _renamed(ax: Axes, names: Sequence[str]) -> None:
    ax.set_yticks(range(len(names)), [text(name.replace("_", " ")) for name in names])


def strata(x: xr.Dataset, prob: float = 0.9, ax: Sequence[Axes] | None = None) -> Sequence[Axes]:
    """Each principal stratum's share, beside its effect.

    Parameters
    ----------
    x
        The result of `cfpp.principal_strata`.
    prob
        The probability of the intervals.
    ax
        Two axes to draw on. By default there is a new figure.

    Returns
    -------
    sequence of matplotlib.axes.Axes
        Those of the shares, and those of the effects.
    """
    left, right = panels(2, 2.8)[1] if ax is None else ax
    effects(x["share"].drop_attrs().assign_attrs(quantity="share of units"), prob, left)
    effects(x["effect"], prob, right)
    if x["share"].ndim == 3:
        names = x["stratum"].values.tolist()
        _renamed(left, names)
        for i, name in enumerate(names):
            if (x["share"].sel(stratum=name) == 0).all():
                names[i] += " (empty)"
            elif x["effect"].sel(stratum=name).isnull().all():
                names[i] += " (not defined)"
        _renamed(right, names)
    return left, right


def mediation(x: xr.Dataset, prob: float = 0.9, ax: Axes | None = None) -> Axes:
    """The total effect, and each way of splitting it.

    Parameters
    ----------
    x
        The result of `cfpp.mediation`.
    prob
        The probability of the intervals.
    ax
        The axes to draw on. By default there is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> ax = cfpp.plots.mediation(cfpp.mediation(world, "t", "m", "y"))
    """
    ax = effects(x, prob, ax)
    if all(array.ndim == 2 for array in x.data_vars.values()):
        _renamed(ax, list(map(str, x.data_vars)))
        if len(x.data_vars) == 8:  # all of them, with a line between each way of splitting
            for row in 0.5, 2.5, 4.5, 5.5:
                ax.axhline(row, color="0.88", lw=0.8, zorder=0)
    return ax


def bounds(x: xr.Dataset, prob: float = 0.9, ax: Axes | None = None) -> Axes:
    """A bar between two bounds, and a line for their own uncertainty.

    Parameters
    ----------
    x
        A result of `cfpp.bounds`.
    prob
        The probability of the intervals.
    ax
        The axes to draw on. By default there is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Examples
    --------
    >>> ax = cfpp.plots.bounds(cfpp.bounds.effect(df, "t", "cured", seed=0))
    """
    with_bounds = {str(name): array for name, array in x.data_vars.items() if "bound" in array.dims}
    ax = axes(ax, 1.4 + 0.5 * len(with_bounds))
    for i, array in enumerate(with_bounds.values()):
        draws = array.transpose(..., "bound").values.reshape(-1, 2)
        draws = draws[~np.isnan(draws).any(1)]
        if len(draws):
            ax.plot(
                [band(draws, prob)[0, 0], band(draws, prob)[1, 1]], [i, i], color=colour(0), lw=1
            )
            ax.plot(
                draws.mean(0),
                [i, i],
                color=colour(0),
                lw=9,
                marker="|",
                ms=16,
                solid_capstyle="butt",
            )
    _renamed(ax, list(with_bounds))
    ax.axvline(0, color="0.6", lw=0.8, zorder=0)
    ax.set(
        ylim=(len(with_bounds) - 0.5, -0.5),
        xlabel=f"what the data allows, with {prob:.0%} intervals for the ends"
        if "draw" in x.dims
        else "what the data allows",
    )
    return ax
