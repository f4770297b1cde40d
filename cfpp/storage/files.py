"""One netCDF file: ArviZ's groups, and a group of our own with everything that `load` reads."""

import io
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

FORMAT = 2
PathLike = str | os.PathLike[str]


def _replace(target: Path, content: memoryview) -> None:
    """Write a file, which takes the place of any other only once it is whole."""
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".cfpp") as folder:
        draft = Path(folder, "fit.nc")
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)


def write(path: PathLike, contents: Mapping[str, Any], groups: Mapping[str, xr.Dataset]) -> None:
    """Save `contents` for `read`, and beside them `groups`, which are only for other readers."""
    writer, target = values.Writer(), Path(path)
    if not target.parent.is_dir():
        raise StorageError(f"There is no folder {str(target.parent)!r} to save in.")
    text = np.frombuffer(json.dumps(writer(contents)).encode(), np.uint8)
    arrays = {"contents": text, **{f"array_{i}": a for i, a in enumerate(writer.arrays)}}
    cfpp_group = xr.Dataset({name: (f"{name}_size", array) for name, array in arrays.items()})
    for array in cfpp_group.data_vars.values():
        array.encoding["fletcher32"] = bool(array.size)
    root = xr.Dataset(attrs={"cfpp_format": FORMAT})
    tree = xr.DataTree.from_dict({"/": root, "cfpp": cfpp_group, **groups})
    # HDF5 can crash the process after a write that fails, so it never writes to a disk.
    in_memory = io.BytesIO()
    tree.to_netcdf(in_memory, engine="h5netcdf")
    try:
        _replace(target, in_memory.getbuffer())
    except OSError as error:
        error.add_note(
            f"The fit was not saved to {str(target)!r}. It is unharmed, as is any file that was "
            "there, so you can save it elsewhere."
        )
        raise


def _from_format_1(contents: Mapping[str, Any]) -> dict[str, Any]:
    """Format 1 had no sampling design, and took a `poutine.scale` as a weight on the density."""
    return {**contents, "design": {"keywords": {}, "counts": None, "scales_as_in_pyro": True}}


def read(path: PathLike) -> dict[str, Any]:
    name = repr(os.fspath(path))
    with Path(path).open("rb") as file:
        try:
            with xr.open_dataset(file, engine="h5netcdf") as root:
                version = root.attrs.get("cfpp_format")
            if version in range(1, FORMAT + 1):
                group = xr.load_dataset(file, engine="h5netcdf", group="cfpp", decode_cf=False)
                arrays = [group[f"array_{i}"].values for i in range(len(group) - 1)]
                contents = values.read(json.loads(group["contents"].values.tobytes()), arrays)
                return _from_format_1(contents) if version == 1 else contents
        except (OSError, ValueError, KeyError, RuntimeError) as error:
            raise StorageError(
                f"{name} is damaged, cut short, or not a netCDF file. Copy it again, or refit."
            ) from error
    if version is None:
        raise StorageError(f"{name} was not written by `fit.save`, so it holds no fit.")
    raise StorageError(
        f"{name} has format {version}, and this cfpp reads up to format {FORMAT}. Upgrade cfpp."
    )
