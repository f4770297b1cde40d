"""Draws as a long table on disk."""

import os
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import xarray as xr
from pandas.api.types import infer_dtype

from cfpp.errors import QueryError
from cfpp.storage.portable import as_dataset, labels_as_text
from cfpp.worlds.lazy import chunks


def _write(block: xr.Dataset, dims: list[str], folder: Path) -> xr.DataArray:
    """Each `_place_` coordinate holds the positions along a dimension."""
    name = "-".join(f"{int(block[f'_place_{dim}'][0]):09}" for dim in dims)
    rows = block.drop_vars([f"_place_{dim}" for dim in dims]).to_dataframe(dims).reset_index()
    rows.to_parquet(folder / f"part-{name}.parquet", index=False)
    return xr.DataArray(np.zeros([1] * len(dims)), dims=dims)


def _write_parts(table: xr.Dataset, folder: Path) -> None:
    """One file for each chunk."""
    dims = list(dict.fromkeys(str(dim) for array in table.data_vars.values() for dim in array.dims))
    table = table.assign_coords({f"_place_{d}": (d, np.arange(table.sizes[d])) for d in dims})
    if not any(array.chunks for array in table.data_vars.values()):
        _write(table, dims, folder)
        return
    table = table.unify_chunks()
    counts = [len(table.chunksizes.get(dim, [0])) for dim in dims]
    table = table.chunk({dim: table.chunksizes.get(dim, -1) for dim in dims})
    done = xr.DataArray(da.zeros(counts, chunks=1), dims=dims)
    chunks.compute(table.map_blocks(_write, [dims, folder], template=done).data, what="Writing")


def _without_mixed_labels(table: xr.Dataset) -> xr.Dataset:
    """A Parquet column has one type, so labels of several types become text."""
    mixed = {
        name: (coord.dims, labels_as_text(coord.values))
        for name, coord in table.coords.items()
        if coord.ndim == 1 and infer_dtype(coord.values).startswith("mixed")
    }
    return table.assign_coords(mixed)


def to_parquet(x: xr.DataArray | xr.Dataset, path: str | os.PathLike[str]) -> None:
    """Write draws to a new folder of Parquet files, one chunk at a time.

    There is a row for each chain, draw, unit and so on, and a column for each of those and for each
    variable. `pandas.read_parquet(path)` reads the folder as one table. For Zarr, use `to_zarr`.

    Parameters
    ----------
    x
        The draws, in memory or lazy. Labels of mixed types are written as text.
    path
        A folder that is new or empty. If the writing fails, it is left empty.

    Raises
    ------
    cfpp.errors.QueryError
        If the folder has files in it.

    Examples
    --------
    >>> cfpp.to_parquet(fit.posterior, "draws")
    >>> len(pd.read_parquet("draws"))
    1200
    """
    table = as_dataset(x)
    folder = Path(path).absolute()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise QueryError(
            f"{str(path)!r} exists, and its rows would mix with these. Use a new folder."
        )
    folder.mkdir(parents=True, exist_ok=True)
    # Some of the parts would read as a whole table, so they stay hidden until all are written.
    with tempfile.TemporaryDirectory(dir=folder, prefix=".", ignore_cleanup_errors=True) as hidden:
        draft = Path(hidden)
        draft.chmod(folder.stat().st_mode)  # a cluster's workers may run as another user
        _write_parts(_without_mixed_labels(table), draft)
        for part in list(draft.iterdir()):
            part.rename(folder / part.name)
