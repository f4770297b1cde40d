"""A fit to a long table, cut down to as many draws as a check can hold of every cell."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr
from matplotlib.axes import Axes

from cfpp.errors import QueryError
from cfpp.fit import Fit
from cfpp.plots.style import axes, label_axis, positions, text
from cfpp.structure.variables import Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.world import World

_CELLS = 2**23  # draws times units times periods
_FEWEST_DRAWS, _MOST_DRAWS = 20, 400


def rows_of(fit: Fit) -> Abduction:
    """The fit's abduction, with few draws."""
    if not (isinstance(fit, Fit) and fit._abduction.evidence.timeline):
        raise QueryError(
            "This check takes a Fit to a long table: see `unit=` and `time=` of `SCM`."
        )
    abduction = fit._abduction
    cells = math.prod(abduction.evidence.timeline.panel.shape)  # type: ignore[union-attr]
    draws = min(max(_CELLS // cells, _FEWEST_DRAWS), _MOST_DRAWS, abduction.size[0])
    return replace(abduction, chains=1, draws=draws, fitted_units=True)


def observed_sites(world: World) -> list[Variable]:
    """The sample sites that have data, with one value in each period."""
    observed, variables = world.state.abduction.evidence.values, world.state.program.variables
    sites = (v for v in variables.values() if v.kind == "sample" and not v.is_given)
    return [v for v in sites if v.dims == ("time",) and v.name in observed]


def axes_over_time(ax: Any, world: World, label: str) -> tuple[Axes, np.ndarray]:
    """Axes that run over the world's periods, and where those lie."""
    panel, ax = world.state.abduction.timeline.panel, axes(ax)
    at = positions(xr.DataArray(panel.times))
    ax.plot(at, np.full(len(at), np.nan))
    label_axis(ax, at)
    ax.set(xlabel=text(panel.timing.time), ylabel=text(label))
    return ax, at
