"""Answers along a dose, a time or a coupling."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from cfpp.errors import QueryError
from cfpp.estimands.sensitivity import CORRELATIONS, coupling_sweep
from cfpp.plots.style import (
    axes,
    band,
    colour,
    effect_label,
    label_axis,
    no_effect,
    pooled,
    positions,
    text,
)
from cfpp.worlds.world import World

_MAX_LINES = 12


def _lines(x: Any, along: str | None) -> tuple[str, dict[str, xr.DataArray]]:
    if isinstance(x, xr.Dataset):
        named = {name: array for name, array in x.data_vars.items() if "draw" in array.dims}
    else:
        named = {"": x} if isinstance(x, xr.DataArray) else dict(x)
    other_dims = [
        str(d) for a in named.values() for d in getattr(a, "dims", ()) if d not in ("chain", "draw")
    ]
    along = along or (other_dims[-1] if other_dims else None)
    if along is None or not all(along in getattr(a, "dims", ()) for a in named.values()):
        raise QueryError(
            "A curve needs a dimension to run along. For single estimates use `plots.effects`."
        )
    lines = {}
    for name, array in named.items():
        others = [d for d in array.dims if d not in ("chain", "draw", along)]
        for place in np.ndindex(*(array.sizes[d] for d in others)):
            part = array.isel(dict(zip(others, place, strict=True)))
            labels = [str(name), *(f"{d} = {part[d].item()}" for d in others)]
            lines[", ".join(filter(None, labels))] = part
            if len(lines) > _MAX_LINES:
                raise QueryError(f"That is more than {_MAX_LINES} curves. Select some with `.sel`.")
    return along, lines


def curve(
    x: xr.DataArray | xr.Dataset | Mapping[str, xr.DataArray],
    along: str | None = None,
    prob: float = 0.9,
    ax: Axes | None = None,
) -> Axes:
    """Posterior means with their bands: a dose-response curve, a trajectory, a risk or survival.

    Parameters
    ----------
    x
        Draws over `(chain, draw, ...)`. Each variable of a Dataset, entry of a dict, and place
        along a further dimension gives a curve.
    along
        The dimension that the curves run along. By default it is the last.
    prob
        The probability of the bands.
    ax
        The axes to draw on. By default there is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    cfpp.errors.QueryError
        If there is no dimension to run along, or there are too many curves.

    Examples
    --------
    >>> risks = {"always": histories.do(dose=1), "never": histories.do(dose=0)}
    >>> ax = cfpp.plots.curve({k: cfpp.estimands.risk(w, "died") for k, w in risks.items()})
    """
    (along, lines), ax, marks = _lines(x, along), axes(ax), []
    for i, line in enumerate(lines.values()):
        draws, at = pooled(line), positions(line[along])
        kept = ~np.isnan(draws).all(0)
        mean, ends = np.nanmean(draws[:, kept], 0), band(draws[:, kept], prob)
        if at.dtype.kind in "iufM" and len(at) > 2:
            marks += ax.plot(at[kept], mean, color=colour(i))
            label_axis(ax, at)
            ax.fill_between(at[kept], *ends, color=colour(i), alpha=0.2, lw=0)
        else:  # levels, with nothing between them
            places = np.flatnonzero(kept) + 0.1 * (i - (len(lines) - 1) / 2)
            ax.vlines(places, *ends, color=colour(i))
            marks += ax.plot(places, mean, "o", color=colour(i))
            ax.set_xticks(range(len(at)), map(text, line.indexes.get(along, at)))
            ax.set_xlim(-0.5, len(at) - 0.5)
    if any(lines):
        ax.legend(marks, list(map(text, lines)), frameon=False)
    ax.set(
        xlabel=text(line.attrs.get("time", along) if along == "time" else along),
        ylabel=effect_label(line),
    )
    ax.set_title(
        f"posterior mean and {prob:.0%} interval", loc="right", fontsize="small", color="0.4"
    )
    no_effect(ax, line, vertical=False)
    return ax


def coupling(
    world: World,
    query: Callable[[World], Any],
    sites: str | Sequence[str],
    across: str,
    correlations: Sequence[float] = CORRELATIONS,
    ax: Axes | None = None,
) -> Any:
    """Plot how an answer changes as the worlds share less of their noise.

    Parameters
    ----------
    world, query, sites, across, correlations
        As in `estimands.coupling_sweep`.
    ax
        The axes to draw on. By default there is a new figure.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The sweep that is shown, with a dimension `correlation`.
    """
    swept = coupling_sweep(world, query, sites, across, correlations)
    names = sites if isinstance(sites, str) else ", ".join(sites)
    curve(swept, "correlation", ax=ax).set_xlabel(
        text(f"correlation of the noise of {names} across {across}")
    )
    return swept
