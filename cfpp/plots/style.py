"""What all the pictures share."""

import io
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import xarray as xr
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cfpp.errors import QueryError, size_in_words

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#666666")


def figure(width: float, height: float) -> Figure:
    return plt.figure(figsize=(width, height), layout="constrained")


def png(ax: Any) -> bytes:
    """The figure that holds these axes, which is then closed."""
    whole, buffer = np.ravel(np.array(ax, dtype=object))[0].figure, io.BytesIO()
    whole.savefig(buffer, format="png", dpi=90)
    plt.close(whole)
    return buffer.getvalue()


def panels(count: int = 1, height: float = 3.2) -> tuple[Figure, Any]:
    """A figure with `count` axes in a row.

    Parameters
    ----------
    count
        How many axes.
    height
        The figure's height, in inches.

    Returns
    -------
    tuple
        The figure, and its axes: an array of them if there are several.

    Examples
    --------
    >>> figure, (left, right) = cfpp.plots.panels(2)
    """
    whole = figure(5.2 * count + 0.8, height)
    return whole, whole.subplots(1, count)


def axes(ax: Axes | None, height: float = 3.2) -> Axes:
    ax = ax or panels(1, height)[1]
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def text(label: object) -> str:
    """A user's words as they are: to matplotlib two dollar signs are mathematics."""
    return str(label).replace("$", r"\$")


def colour(i: int) -> str:
    return COLOURS[i % len(COLOURS)]


def pooled(x: xr.DataArray) -> np.ndarray:
    """The draws of all chains on the first axis."""
    if not isinstance(x, xr.DataArray) or not {"chain", "draw"} <= set(x.dims):
        raise QueryError("A plot needs posterior draws: a DataArray with `chain` and `draw`.")
    if x.chunks and x.nbytes > 2**32:
        raise QueryError(
            f"These draws take {size_in_words(x.nbytes)}. Plot some, chosen with `.sel`."
        )
    values = x.transpose("chain", "draw", ...).values.astype(float)
    return values.reshape(-1, *values.shape[2:])


def positions(labels: xr.DataArray) -> np.ndarray:
    """A dimension's labels for an axis. Dates and periods become local dates without a zone."""
    index = labels.to_index()
    if isinstance(index, pd.PeriodIndex) or index.inferred_type == "period":
        return pd.PeriodIndex(index).to_timestamp().to_numpy()
    if index.inferred_type in ("datetime64", "datetime", "date"):
        return pd.DatetimeIndex(index).tz_localize(None).to_numpy()
    return labels.values


def label_axis(ax: Axes, at: np.ndarray) -> None:
    """Few and short ticks for dates, and whole ones for whole numbers."""
    if at.dtype.kind == "M":
        ax.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=8))
        ax.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))
    elif at.dtype.kind in "iu":
        ax.xaxis.set_major_locator(MaxNLocator(8, steps=[1, 2, 5, 10], integer=True))


def band(draws: np.ndarray, prob: float) -> np.ndarray:
    return np.nanquantile(draws, [(1 - prob) / 2, (1 + prob) / 2], axis=0)


def effect_label(x: xr.DataArray | xr.Dataset) -> str:
    outcome, treatment = x.attrs.get("outcome"), x.attrs.get("treatment")
    if "event" in x.attrs:
        outcome = f"P({x.attrs['event']})"
    if "risk_of" in x.attrs:
        outcome = f"the risk of {x.attrs['risk_of']}"
    if "scale" not in x.attrs:
        return text(x.attrs.get("quantity") or outcome or getattr(x, "name", None) or "")
    scale = "" if x.attrs["scale"] == "difference" else f" ({x.attrs['scale'].replace('_', ' ')})"
    return text(
        f"effect of {treatment} on {outcome}{scale}"
        if treatment
        else f"contrast in {outcome}{scale}"
    )


def no_effect(ax: Axes, x: xr.DataArray | xr.Dataset, vertical: bool = True) -> None:
    if "scale" in x.attrs:
        line = ax.axvline if vertical else ax.axhline
        line(float(x.attrs["scale"] != "difference"), color="0.6", lw=0.8, zorder=0)
