"""Between tensors and the labelled arrays that users pass and get."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.data.cells import to_numbers
from cfpp.data.labels import Labels
from cfpp.data.table import as_cells
from cfpp.data.units import Units
from cfpp.errors import DataError, QueryError, listing
from cfpp.structure.variables import Program, Target, Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy.tiled_array import DaskInput, TiledArray


def own_coords(program: Program, target: Target) -> dict[str, Any]:
    """Labels for a variable's own axes: its columns, or those that the model gives them."""
    v = target.variable
    coords = {dim: program.coords[dim] for dim in target.dims if dim in program.coords}
    if v.per_unit and len(v.columns) > 1 and len(v.cell_shape) == 1 and target.column is None:
        coords[v.dims[-1]] = v.columns
    return {
        dim: list(labels) if isinstance(labels, tuple) else labels for dim, labels in coords.items()
    }


def labelled(
    abduction: Abduction,
    values: Tensor | da.Array,
    name: str,
    dims: Sequence[str],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any] | None = None,
) -> xr.DataArray:
    """A tensor over (draws, *dims), or a Dask array, as a DataArray over (chain, draw, *dims)."""
    data: Any = values
    if isinstance(values, Tensor):
        data = values.reshape(abduction.chains, abduction.draws, *values.shape[1:]).cpu().numpy()
    all_coords = {
        "chain": np.arange(abduction.chains),
        "draw": np.arange(abduction.draws),
        **coords,
    }
    if "unit" in dims:
        all_coords |= abduction.units.coords(abduction.program.names)
    sizes = zip(dims, data.shape[2:], strict=True)
    all_coords |= {dim: np.arange(size) for dim, size in sizes if dim not in all_coords}
    attrs = {"abduction": abduction.identity, "method": abduction.method, **(attrs or {})}
    attrs |= {"note": abduction.caveat} if abduction.caveat else {}
    array = xr.DataArray(data, all_coords, ("chain", "draw", *dims), name, attrs)
    return array.squeeze("unit") if "unit" in dims and abduction.units.single else array


def add_note(result: Any, *sentences: str) -> Any:
    """The result, with those of the sentences added to its note that it does not have yet."""
    note = result.attrs.get("note", "")
    if new := [sentence for sentence in dict.fromkeys(sentences) if sentence not in note]:
        result.attrs["note"] = " ".join([note, *new]).strip()
    return result


def by_unit(abduction: Abduction, values: Tensor, *dims: str) -> xr.DataArray:
    """An array over (units, *dims), with no draws."""
    array = xr.DataArray(
        values.cpu().numpy(), abduction.units.coords(abduction.program.names), ["unit", *dims]
    )
    return array.squeeze("unit") if abduction.units.single else array


def variable_array(
    abduction: Abduction,
    target: Target,
    values: Any,
    name: str,
    grid: Mapping[str, Any],
    row: int | None = None,
) -> xr.DataArray:
    v = target.variable
    values = values[:, 0] if v.per_unit and row is not None else values
    dims = (("unit",) if v.per_unit and row is None else ()) + target.dims + tuple(grid)
    coords = own_coords(abduction.program, target)
    coords |= {"unit": abduction.units.labels[row]} if v.per_unit and row is not None else {}
    amounts = target.labels.amounts if target.labels else None
    attrs = {"categories": list(target.labels.levels)} if target.labels and not amounts else {}
    if v.example.dtype == torch.long and isinstance(values, da.Array):
        may_have_fractions = v.kind == "deterministic" or any(a % 1 for a in amounts or ())
        values = values if may_have_fractions or v.over_time else values.astype(int)
    elif v.example.dtype == torch.long and not (values % 1).any():
        values = values.long()
    return labelled(abduction, values, name, dims, {**coords, **grid}, attrs)


def columns(v: Variable, values: Tensor) -> dict[str, Any]:
    """Values over (draws, rows, ...) as a table's columns, with labels rather than codes."""
    cells = values.flatten(0, 1).reshape(-1, v.example.numel()).cpu().numpy()
    places = [f"{v.name}{list(i) or ''}" for i in np.ndindex(v.shape)]
    by_name: dict[str, Any] = {}
    for i, name in enumerate(v.columns if len(v.columns) == len(places) else places):
        column, labels = cells[:, i], v.labels.get(i, v.labels.get(None))
        missing = np.isnan(column)
        if labels and np.isin(column[~missing], range(len(labels.levels))).all():
            codes = np.where(missing, -1, column).astype(int)
            by_name[name] = pd.Categorical.from_codes(codes, labels.levels, labels.ordered)
        elif v.example.dtype == torch.long and not (column % 1 != 0).any():
            by_name[name] = column.astype(int)
        else:  # which includes whole numbers with gaps, as an integer cannot be NaN
            by_name[name] = column
    return by_name


def codes_of_amounts(values: Tensor, labels: Labels, what: str) -> Tensor:
    """The codes of values of a variable whose labels are numbers. NaN stays NaN."""
    codes = torch.full_like(values, torch.nan)
    for code, amount in enumerate(labels.amounts or ()):
        codes[values == amount] = code
    if (unknown := codes.isnan() & ~values.isnan()).any():
        value = float(values[unknown][0])
        raise QueryError(
            f"{what} has the level {value:g}, which is not among {listing(labels.levels, 12)}."
        )
    return codes


@dataclass(frozen=True)
class Aligned:
    """Something that the user passed, over (draws or 1, units or 1, *own shape, *extra)."""

    values: Any  # or a Dask array over (chain, draw, units, ...)
    extra: dict[str, Any] = field(default_factory=dict)  # further dimensions, and their labels

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.values, da.Array)

    def tiled(self, what: str, units: Units | None = None) -> TiledArray:
        if not self.is_lazy:
            return TiledArray.of(self.numbers(None, what), units=units)
        if self.values.dtype.kind not in "biuf":
            raise QueryError(f"{what} is lazy, so it must hold numbers, not {self.values.dtype}.")
        source = DaskInput(self.values)
        return TiledArray("", source.read, inputs=(source,))

    def numbers(self, labels: Labels | None, what: str) -> Tensor:
        """As the model sees them, with codes in place of labels."""
        if len(self.values) > 1 and self.values.dtype.kind != "O":  # draws, which are many
            if labels and labels.amounts:
                return codes_of_amounts(self.numbers(None, what), labels, what)
            labels = None
        if labels is None and self.values.dtype == np.float64 and self.values.flags.writeable:
            return torch.from_numpy(np.ascontiguousarray(self.values))
        try:
            numbers = to_numbers(self.values, labels, what, None)
        except DataError as error:
            raise QueryError(str(error)) from None
        return torch.from_numpy(numbers.values)


def _places(given: pd.Index, labels: Sequence[Any], what: str) -> np.ndarray:
    """Where each of an axis's labels stands among those given, which may just be positions."""
    places = given.get_indexer(list(labels)) if given.is_unique else np.array([-1])
    if len(given) == len(labels) and (places >= 0).all():
        return places
    if given.equals(pd.RangeIndex(len(labels))):
        return np.arange(len(labels))
    raise QueryError(
        f"{what} has the labels {listing(given)}, and needs one value for each of "
        f"{listing(labels)}."
    )


def _from_xarray(
    abduction: Abduction,
    array: xr.DataArray,
    what: str,
    value_dims: Sequence[str],
    shape: tuple[int, ...],
) -> Aligned:
    source = array.attrs.get("abduction", abduction.identity)
    by_draw = "chain" in array.dims or "draw" in array.dims
    sizes = array.sizes.get("chain"), array.sizes.get("draw")
    if by_draw and sizes != (abduction.chains, abduction.draws):
        raise QueryError(
            f"{what} has {sizes[0]} chains of {sizes[1]} draws, but this world has "
            f"{abduction.chains} of {abduction.draws}. Use all the draws of a world of the same "
            "units, or none."
        )
    is_of_units = "unit" in array.dims or abduction.units.single
    if by_draw and is_of_units and source != abduction.identity:
        raise QueryError(
            f"{what} comes from another abduction, whose noise is not this world's. "
            "Derive both worlds from one call of `abduct` or `simulate`."
        )
    if "unit" in array.dims:
        labels = pd.Index(abduction.units.labels)
        if "unit" in array.coords and not array.indexes["unit"].equals(labels):
            array = array.isel(
                unit=abduction.units.by_labels().positions(array.indexes["unit"], what)
            )
        if array.sizes["unit"] != len(labels):
            raise QueryError(f"{what} has {array.sizes['unit']} units, not {len(labels)}.")
    for dim in (d for d in value_dims if d in array.indexes and d in abduction.program.coords):
        array = array.isel({dim: _places(array.indexes[dim], abduction.program.coords[dim], what)})
    extra = [str(d) for d in array.dims if d not in ("chain", "draw", "unit", *value_dims)]
    order = ["chain", "draw", "unit", *value_dims, *extra]
    lazy = array.chunks is not None and by_draw and "unit" in array.dims
    array = array.expand_dims([d for d in order if d not in array.dims]).transpose(*order)
    if any(have not in (1, want) for have, want in zip(array.shape[3:], shape, strict=False)):
        raise QueryError(f"{what} does not have the variable's own shape, {shape}.")
    values = array.data if lazy else array.values.reshape(-1, *array.shape[2:])
    return Aligned(values, {d: array[d].values for d in extra})


def align(
    abduction: Abduction,
    value: Any,
    what: str,
    value_dims: Sequence[str] = (),
    shape: tuple[int, ...] = (),
) -> Aligned:
    """Line up a constant, one value for each unit, or a DataArray, with these units."""
    if isinstance(value, xr.DataArray):
        return _from_xarray(abduction, value, what, value_dims, shape)
    value = pd.Series(value) if isinstance(value, Mapping) else value
    cells, n = as_cells(value), len(abduction.units)
    is_labelled, repeats = isinstance(value, pd.Series | pd.DataFrame), abduction.units.repeats
    labels = abduction.program.coords.get(value_dims[0], ()) if value_dims else ()
    if is_labelled and labels and cells.ndim == len(shape):
        cells = cells.take(_places(value.index, labels, what), axis=0)
    elif shape and cells.shape == shape:
        pass  # one value for all units
    elif is_labelled:
        cells = cells.take(abduction.units.positions(value.index, what), axis=0)
    elif repeats and cells.shape[:1] == (len(repeats.table),):
        if len(repeats.table) == n and (repeats.counts != 1).any():
            raise QueryError(
                f"{what} may have a value for each row, or for each unit, as there are {n} of "
                "both. Pass a Series with the table's index, or an array from a world."
            )
        cells = cells.take(repeats.source, axis=0)
    values = np.asarray(
        cells, dtype=object if isinstance(cells.dtype, pd.api.extensions.ExtensionDtype) else None
    )
    if values.shape in ((), shape):
        return Aligned(values.reshape(1, 1, *(values.shape or [1] * len(shape))))
    if values.shape == (n, *shape):
        return Aligned(values[None])
    if values.shape == (n,) and math.prod(shape) == 1:
        return Aligned(values.reshape(1, n, *shape))
    raise QueryError(
        f"{what} has shape {values.shape}. Give one value for all "
        f"units{f', of shape {shape}' if shape else ''}, or one for each, of shape {(n, *shape)}. "
        "For a grid of values, pass a DataArray with a dimension of its own."
    )
