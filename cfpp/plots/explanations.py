"""Pictures of why an outcome came about, and of what to do."""

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from cfpp.errors import QueryError, rounded
from cfpp.estimands.decisions.actions import changes_in_words
from cfpp.estimands.decisions.targeting import Policy
from cfpp.plots.intervals import effects
from cfpp.plots.style import axes, band, colour, pooled, text

_MOST_ROWS = 15


def _named_rows(ax: Axes | None, names: list[str]) -> Axes:
    ax = axes(ax, 1.3 + 0.34 * max(len(names), 1))
    ax.set_yticks(range(len(names)), list(map(text, names)))
    ax.set_ylim(max(len(names), 1) - 0.5, -0.5)
    return ax


def waterfall(shares: xr.DataArray, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
    """Shares laid end to end, largest first, each with its interval.

    Parameters
    ----------
    shares
        The result of `attribute`, `influence` or `change`. Beyond 15, the smallest are added up.
    ax
        The axes to draw on. By default there is a new figure.
    prob
        The probability of the intervals.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    cfpp.errors.QueryError
        If `shares` is no such result.

    Examples
    --------
    >>> ax = cfpp.plots.waterfall(cfpp.estimands.attribute(world, "y", unit=7))
    """
    if getattr(shares, "dims", ()) != ("chain", "draw", "variable"):
        raise QueryError("`waterfall` takes the result of `attribute`, `influence` or `change`.")
    order = np.abs(pooled(shares).mean(0)).argsort()[::-1]
    draws, names = pooled(shares)[:, order], shares["variable"].values[order].tolist()
    if len(names) > _MOST_ROWS:
        shown = _MOST_ROWS - 1
        draws = np.c_[draws[:, :shown], draws[:, shown:].sum(1)]
        names = [*names[:shown], f"{len(names) - shown} others"]
    means, start, rows = draws.mean(0), shares.attrs.get("start", 0.0), np.arange(len(names))
    lefts = start + means.cumsum() - means
    labels = [f"{name} ({rounded(mean, '+')})" for name, mean in zip(names, means, strict=True)]
    ax = _named_rows(ax, labels)
    ax.use_sticky_edges = False
    ax.barh(rows, means, 0.6, lefts, color=[colour(int(mean > 0)) for mean in means], alpha=0.8)
    ax.hlines(rows, *(lefts + band(draws, prob)), color="0.15", lw=1.2)
    ax.vlines(lefts[1:], rows[:-1], rows[1:], color="0.6", lw=0.6)
    for end, place in ("start", start), ("end", start + means.sum()):
        ax.axvline(place, color="0.6", lw=0.8, ls="--", zorder=0)
        label = (
            f"{shares.attrs.get(f'{end}_label', 'total' if end == 'end' else '')} {rounded(place)}"
        )
        ax.text(
            place, 1.01, text(label), ha="center", size="small", transform=ax.get_xaxis_transform()
        )
    ax.set_xlabel(text(f"{shares.attrs.get('quantity', 'share')}, with {prob:.0%} intervals"))
    return ax


def actual_causes(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The likeliest causes, each with its probability and its degree of responsibility.

    Parameters
    ----------
    table
        The result of `actual_causes`.
    ax
        The axes to draw on. By default there is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    shown = table[:_MOST_ROWS]
    ax, rows = _named_rows(ax, [" and ".join(cause) for cause in shown["cause"]]), range(len(shown))
    ax.barh(rows, shown["probability"], 0.6, color=colour(0), label="probability of being a cause")
    ax.plot(
        shown["responsibility"], rows, "D", color=colour(1), label="responsibility", clip_on=False
    )
    ax.set(xlim=(0, 1), xlabel=text(f"for {table.attrs.get('outcome', 'the outcome')}"))
    ax.legend(frameon=False, ncols=2, loc="lower center", bbox_to_anchor=(0.5, 1))
    return ax


def recourse(table: pd.DataFrame, ax: Axes | None = None) -> Axes:
    """The cost of each way to the goal, with its probability; or else the nearest miss.

    Parameters
    ----------
    table
        The result of `recourse`.
    ax
        The axes to draw on. By default there is a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    is_miss = "nearest_miss" in table.attrs
    shown = pd.DataFrame([table.attrs["nearest_miss"]]) if is_miss else table[:_MOST_ROWS]
    ax = _named_rows(ax, list(map(changes_in_words, shown["changes"])))
    bars = ax.barh(range(len(shown)), shown["cost"], 0.6, color=colour(int(is_miss)))
    ax.bar_label(bars, [f" {probability:.0%}" for probability in shown["probability"]])
    ax.margins(x=0.12)
    ax.set_xlabel(text(f"cost, and the probability of {table.attrs.get('event', 'the goal')}"))
    ax.set_title("Nothing allowed is enough: the nearest miss" if is_miss else "", size="medium")
    return ax


def policy(result: Policy, ax: Axes | None = None, *, prob: float = 0.9) -> Axes:
    """A policy's gain, and how much of that comes from targeting, under its tree.

    Parameters
    ----------
    result
        What `estimands.policy` returned.
    ax
        The axes to draw on. By default there is a new figure.
    prob
        The probability of the intervals.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    gains = {"over treating no one": result.gain, "from targeting": result.gain_from_targeting}
    lines = result.lines()
    ax = effects(
        xr.Dataset(gains, attrs={"quantity": "gain"}), prob, axes(ax, 2 + 0.2 * len(lines))
    )
    ax.axvline(0, color="0.6", lw=0.8, zorder=0)
    ax.set_title(text("\n".join(lines)), loc="left", family="monospace", size="small")
    return ax
