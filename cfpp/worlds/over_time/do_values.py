"""Lining up what a user passes to `do` with the units and periods of a long table."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cfpp.data.panel import Panel
from cfpp.errors import QueryError
from cfpp.structure.variables import Target


def _is_among(labels: pd.Index, panel: Panel, dim: str) -> bool:
    if dim == "unit":
        return not panel.units.single and bool(pd.Index(panel.units.labels).isin(labels).all())
    try:
        panel.positions(labels, "")
    except QueryError:
        return False
    return True


def _from_pandas(series: pd.Series, panel: Panel, what: str) -> xr.DataArray:
    """Its index holds units, times or both. The name says which, or else the labels must."""
    names = {
        "unit": "unit",
        "time": "time",
        panel.timing.unit or "unit": "unit",
        panel.timing.time: "time",
    }
    dims = [names.get(name) for name in series.index.names]
    if dims == [None]:
        fitting = [dim for dim in ("unit", "time") if _is_among(series.index, panel, dim)]
        dims = [*fitting] if len(fitting) == 1 else dims
    if None in dims or len(set(dims)) < len(dims) or not series.index.is_unique:
        raise QueryError(
            f"{what} has an index that does not say whether it holds units or times, each once. "
            f"Name it with `.rename_axis({panel.timing.time!r})`. For a column of the table, use "
            f"`table.set_index({panel.timing.columns!r})[column]`."
        )
    if isinstance(series.dtype, pd.api.extensions.ExtensionDtype):
        series = series.astype(object)
    array = xr.DataArray.from_series(series.rename_axis(dims))
    if len(dims) == 2:  # a unit without a row is left alone
        array = array.reindex(unit=pd.Index(panel.units.labels).unique())
    return array


def _from_array(values: np.ndarray, target: Target, panel: Panel, what: str) -> xr.DataArray:
    (units, periods), (_, *own_dims), own_shape = panel.shape, target.dims, target.shape[1:]
    layouts = {
        (): (),
        ("time",): (periods,),
        ("unit", "time"): (units, periods),
    }
    readings = [
        (*dims, *own_dims)
        for dims, shape in layouts.items()
        if values.shape == (*shape, *own_shape) and not (panel.units.single and "unit" in dims)
    ]
    if not values.shape:
        return xr.DataArray(values)
    if not readings:
        raise QueryError(
            f"{what} has shape {values.shape}. Give one value, or one for each of the {periods:,} "
            "periods with NaN for those that are left alone, or a dict of values by time. For a "
            "value for each unit, pass a Series by their labels."
        )
    return xr.DataArray(values, dims=readings[0])


def on_the_periods(array: xr.DataArray, panel: Panel, what: str) -> xr.DataArray:
    """With every period, in order and without labels. Those that it does not have are NaN."""
    if panel.timing.time in array.dims and "time" not in array.dims:
        array = array.rename({panel.timing.time: "time"})
    if panel.timing.unit in array.dims and "unit" not in array.dims:
        array = array.rename({panel.timing.unit: "unit"})
    if "time" not in array.dims:
        return array
    if "time" in array.coords:
        places = pd.Index(panel.positions(array.indexes["time"], what))
        if not places.is_unique:
            raise QueryError(f"{what} has a time more than once. Give each period one value.")
        array = array.assign_coords(time=places).reindex(time=range(len(panel.periods)))
    elif array.sizes["time"] != len(panel.periods):
        raise QueryError(f"{what} has {array.sizes['time']} periods, and the table has {panel}.")
    return array.drop_vars("time", errors="ignore")


def as_labelled(value: Any, target: Target, panel: Panel, what: str) -> xr.DataArray:
    """A constant, an array, a dict or a Series, as a DataArray on the panel's periods."""
    if isinstance(value, Mapping):
        value = pd.Series(value).rename_axis("time")
    if isinstance(value, pd.Series):
        value = _from_pandas(value, panel, what)
    elif not isinstance(value, xr.DataArray):
        is_listed = isinstance(value, list | tuple)
        value = _from_array(np.asarray(value, object if is_listed else None), target, panel, what)
    return on_the_periods(value, panel, what)
