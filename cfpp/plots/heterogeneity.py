"""How an effect varies with a covariate."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes

from cfpp.data.table import as_cells
from cfpp.data.units import Units
from cfpp.errors import QueryError
from cfpp.plots.style import axes, band, colour, effect_label, no_effect, pooled, text

_BINS = 12
_MAX_LEVELS = 30


def _by_unit(effects: xr.DataArray, covariate: Any) -> pd.Series:
    """The covariate in the order of the units: by label if it has an index, else by position."""
    if isinstance(covariate, str) or np.ndim(cells := as_cells(covariate)) != 1:
        raise QueryError('`covariate` is a column, as in `df["age"]`.')
    if isinstance(covariate, pd.Series):
        units = effects["unit"].to_index()
        if not covariate.index.equals(units) and covariate.index.is_unique:
            covariate = covariate[covariate.index.isin(units)]
            if len(covariate) == units.nunique():
                return covariate.reindex(units).reset_index(drop=True)
        cells = covariate.iloc[Units(units).positions(covariate.index, "`covariate`")]
    if len(cells) != effects.sizes["unit"]:
        raise QueryError(
            f"`covariate` has {len(cells):,} values, and there are {effects.sizes['unit']:,} units."
        )
    return pd.Series(cells).reset_index(drop=True).infer_objects()


def conditional_effects(
    effects: xr.DataArray, covariate: Any, prob: float = 0.9, ax: Axes | None = None
) -> Axes:
    """Each unit's effect against a covariate, with the average effect in each of its bins.

    The other covariates are as the units have them, so a trend may be owed to any that goes with
    this one.

    Parameters
    ----------
    effects
        From `estimands.conditional_effects`, or any draws over `(chain, draw, unit)`.
    covariate
        A column for those units, such as `df["age"]`. It need not be in the model.
    prob
        The probability in each average's interval.
    ax
        The axes to draw on.

    Returns
    -------
    matplotlib.axes.Axes
        With a dot for each unit's posterior mean. Units whose covariate is empty are left out.

    Raises
    ------
    cfpp.errors.QueryError
        If the covariate does not have a value for each unit, or has too many labels.

    Examples
    --------
    >>> effects = cfpp.estimands.conditional_effects(world, "t", "y")
    >>> ax = cfpp.plots.conditional_effects(effects, df["age"])
    """
    draws = pooled(effects)
    if set(effects.dims) != {"chain", "draw", "unit"}:
        raise QueryError("This plot needs draws over `(chain, draw, unit)`.")
    x = _by_unit(effects, covariate).dropna()
    is_amount = x.dtype.kind in "iuf" and x.nunique() > _BINS
    if not 0 < (_BINS if is_amount else x.nunique()) <= _MAX_LEVELS:
        raise QueryError(f"`covariate` must hold numbers, or from 1 to {_MAX_LEVELS} labels.")
    bins = pd.qcut(x.astype(float), _BINS, duplicates="drop") if is_amount else x
    members = x.groupby(bins, observed=True).groups
    averages = np.stack([draws[:, rows].mean(1) for rows in members.values()], 1)
    ax = axes(ax)
    if is_amount:
        places, dots = np.array([x[rows].mean() for rows in members.values()]), x.to_numpy(float)
    else:
        places = np.arange(len(members))
        dots = x.groupby(bins, observed=True).ngroup() + np.linspace(-0.15, 0.15, len(x))
        ax.set_xticks(places, map(text, members))
    ax.plot(dots, draws.mean(0)[x.index], ".", ms=3, alpha=0.3, color=colour(0), label="each unit")
    ax.vlines(places, *band(averages, prob), color=colour(1))
    label = f"average, with {prob:.0%} interval"
    ax.plot(places, averages.mean(0), "o", color=colour(1), label=label)
    ax.set(xlabel=text(getattr(covariate, "name", None) or ""), ylabel=effect_label(effects))
    ax.legend(frameon=False, fontsize="small")
    no_effect(ax, effects, vertical=False)
    return ax
