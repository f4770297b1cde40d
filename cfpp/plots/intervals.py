"""Estimates with their intervals."""

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from cfpp.estimands.summary import flattened
from cfpp.plots.canvas import axes, band, colour, effect_label, no_effect, text

_MAX_NAMED = 30


def effects(x: xr.DataArray | xr.Dataset, prob: float = 0.9, ax: Axes | None = None) -> Axes:
    """One estimate as a distribution, a few as a forest, or many as a caterpillar in rank order."""
    names, values = flattened(x)
    draws = values.reshape(-1, len(names))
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
            f"mean {mean[0]:.3g}\n{prob:.0%}: {low[0]:.3g} to {high[0]:.3g}",
            va="top",
            transform=ax.transAxes,
        )
        ax.set(xlabel=effect_label(x), ylabel="posterior density")
    elif len(names) <= _MAX_NAMED:
        ax.hlines(places, low, high, color=colour(0))
        ax.hlines(places, *band(draws, 0.5), color=colour(0), lw=3.5)
        ax.plot(mean, places, "o", color=colour(0), mfc="w")
        ax.set_yticks(range(len(names)), map(text, names))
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
