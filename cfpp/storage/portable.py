"""Names, labels and attributes in forms that ArviZ, netCDF and Zarr all accept."""

import os
import re
from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from cfpp.errors import QueryError


def labels_as_text(labels: Iterable[Any]) -> np.ndarray:
    """Labels as strings. Where two would read alike, as 1 and "1" do, all are their `repr`."""
    labels = list(labels)
    texts = [str(label) for label in labels]
    quoted = [repr(label) for label in labels]
    return np.array(texts if len(set(texts)) >= len(set(quoted)) else quoted, dtype=object)


def _coordinate(coordinate: xr.Variable) -> xr.Variable:
    """Numbers, and times without a zone, stay as they are. Other labels become text."""
    if isinstance(coordinate.dtype, np.dtype) and coordinate.dtype.kind in "biufmM":
        return coordinate
    labels = coordinate.to_index() if coordinate.ndim == 1 else coordinate.values.flat
    return xr.Variable(coordinate.dims, labels_as_text(labels).reshape(coordinate.shape))


def _attribute(value: Any) -> Any:
    """netCDF holds text, numbers other than booleans, and lists of either."""
    if isinstance(value, list | tuple):
        are_numbers = all(type(item) in (int, float) for item in value)
        return list(value) if are_numbers else labels_as_text(value).tolist()
    return value if type(value) in (int, float) else str(value)


def _attributes(attrs: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: _attribute(value) for key, value in attrs.items()}


def _new_names(names: set[Hashable]) -> dict[Hashable, str]:
    """netCDF and Zarr take `/` for a path into a group, and Zarr takes a backslash for one too."""
    renamed: dict[Hashable, str] = {}
    for name in sorted(names, key=str):
        new_name = re.sub(r"[/\\]", "|", str(name))
        if new_name != name:
            while new_name in names or new_name in renamed.values():
                new_name += "_"
            renamed[name] = new_name
    return renamed


def _portable(data: xr.Dataset, renamed: Mapping[Hashable, str]) -> xr.Dataset:
    labels = {name: _coordinate(coord.variable) for name, coord in data.coords.items()}
    positions = {dim: np.arange(size) for dim, size in data.sizes.items() if dim not in labels}
    data = data.assign_coords({**labels, **positions}).copy()
    data.attrs = _attributes(data.attrs)
    for variable in data.variables.values():
        variable.attrs = _attributes(variable.attrs)
    return data.rename({name: new for name, new in renamed.items() if name in data.variables})


def portable_groups(groups: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """The groups that hold anything, with a coordinate on every dimension, and fit to be written.

    A name that has to change does so in the same way in every group.
    """
    renamed = _new_names(
        {name for data in groups.values() for name in (*data.variables, *data.dims)}
    )
    return {group: _portable(data, renamed) for group, data in groups.items() if data}


def as_dataset(x: xr.DataArray | xr.Dataset) -> xr.Dataset:
    if not isinstance(x, xr.DataArray | xr.Dataset):
        raise QueryError(f"Expected a DataArray or a Dataset, not a {type(x).__name__}.")
    return x.to_dataset(name=x.name or "value") if isinstance(x, xr.DataArray) else x


def to_zarr(x: xr.DataArray | xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write draws to a new Zarr store, one chunk at a time, for `xarray.open_zarr`.

    xarray's own `to_zarr` loses a variable with `/` in its name, and fails on some labels. Here
    `/` becomes `|`, and labels other than numbers and times without a zone become text.

    Parameters
    ----------
    x
        The draws, in memory or lazy.
    path
        Where to write. It must not hold a store already.

    Raises
    ------
    cfpp.errors.QueryError
        If `x` is neither a DataArray nor a Dataset.

    Examples
    --------
    >>> cfpp.to_zarr(world.do(t=1)["y"], "treated.zarr")
    """
    data = as_dataset(x)
    _portable(data, _new_names({*data.variables, *data.dims})).to_zarr(path, consolidated=False)
