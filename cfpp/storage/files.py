"""One netCDF file: ArviZ's groups, and a group of our own with everything that `load` reads."""

import json
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from cfpp.errors import StorageError
from cfpp.storage import values

FORMAT = 1
PathLike = str | os.PathLike[str]


def _storable(data: xr.Dataset) -> xr.Dataset:
    """With the names and labels that netCDF allows. These groups are only for other readers."""
    data = data.drop_attrs()
    worded = {k: c.values for k, c in data.coords.items() if c.dtype.kind not in "iuf"}
    data = data.assign_coords({k: (data[k].dims, [str(x) for x in c]) for k, c in worded.items()})
    names = {*data.variables, *data.dims}
    return data.rename({name: str(name).replace("/", "|") for name in names if "/" in str(name)})


def write(path: PathLike, contents: Mapping[str, Any], groups: Mapping[str, xr.Dataset]) -> None:
    writer, target = values.Writer(), Path(path)
    text = np.frombuffer(json.dumps(writer(contents)).encode(), np.uint8)
    arrays = {"contents": text, **{f"array_{i}": a for i, a in enumerate(writer.arrays)}}
    own = xr.Dataset({name: (f"{name}_size", array) for name, array in arrays.items()})
    for array in own.data_vars.values():
        array.encoding["fletcher32"] = bool(array.size)
    tree = xr.DataTree.from_dict(
        {"/": xr.Dataset(attrs={"cfpp_format": FORMAT}), "cfpp": own}
        | {name: _storable(data) for name, data in groups.items() if data}
    )
    if not target.parent.is_dir():
        raise StorageError(f"There is no folder {str(target.parent)!r} to save in.")
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".cfpp") as folder:
        draft = Path(folder, "fit.nc")
        tree.to_netcdf(draft, engine="h5netcdf")
        with draft.open("rb+") as written:
            os.fsync(written.fileno())
        draft.replace(target)


def read(path: PathLike) -> dict[str, Any]:
    name = repr(os.fspath(path))
    with Path(path).open("rb") as file:
        try:
            with xr.open_dataset(file, engine="h5netcdf") as root:
                version = root.attrs.get("cfpp_format")
            if version == FORMAT:
                own = xr.load_dataset(file, engine="h5netcdf", group="cfpp", decode_cf=False)
                arrays = [own[f"array_{i}"].values for i in range(len(own) - 1)]
                return values.read(json.loads(own["contents"].values.tobytes()), arrays)
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise StorageError(
                f"{name} is damaged, cut short, or not a netCDF file. Copy it again, or refit."
            ) from error
    if version is None:
        raise StorageError(f"{name} was not written by `fit.save`, so it holds no fit.")
    raise StorageError(
        f"{name} has format {version}, and this cfpp reads up to format {FORMAT}. Upgrade cfpp."
    )
