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
from cfpp.errors import DataError, QueryError
from cfpp.program.facts import Facts
from cfpp.program.stream import DaskInput, Stream
from cfpp.program.variables import Program, Target, Variable


def own_coords(program: Program, v: Variable) -> dict[str, Any]:
    """Labels for a variable's own axes: its columns, or the groups that index it."""
    if len(v.columns) > 1 and len(v.shape) == 1:
        return {v.dims[0]: list(v.columns)}
    for other in program.variables.values() if not v.per_unit else ():
        for column, lookup in other.lookups.items():
            labels = other.labels.get(column)
            if lookup.table == v.name and labels and len(labels.levels) == v.shape[0]:
                return {v.dims[0]: list(labels.levels)}
    return {}


def labelled(
    facts: Facts,
    values: Tensor | da.Array,
    name: str,
    dims: Sequence[str],
    coords: Mapping[str, Any],
    attrs: Mapping[str, Any] | None = None,
) -> xr.DataArray:
    """A tensor over (draws, *dims), or a Dask array, as a DataArray over (chain, draw, *dims)."""
    data: Any = values
    if isinstance(values, Tensor):
        data = values.reshape(facts.chains, facts.draws, *values.shape[1:]).cpu().numpy()
    found = {"chain": np.arange(facts.chains), "draw": np.arange(facts.draws), **coords}
    if "unit" in dims:
        found |= facts.units.coords()
    attrs = {"abduction": facts.identity, "method": facts.method, **(attrs or {})}
    attrs |= {"note": facts.caveat} if facts.caveat else {}
    array = xr.DataArray(data, found, ("chain", "draw", *dims), name, attrs)
    return array.squeeze("unit") if "unit" in dims and facts.units.single else array


def by_unit(facts: Facts, values: Tensor, *dims: str) -> xr.DataArray:
    """An array over (units, *dims), with no draws."""
    array = xr.DataArray(values.cpu().numpy(), facts.units.coords(), ["unit", *dims])
    return array.squeeze("unit") if facts.units.single else array


def variable_array(
    facts: Facts,
    target: Target,
    values: Any,
    name: str,
    grid: Mapping[str, Any],
    row: int | None = None,
) -> xr.DataArray:
    v = target.variable
    values = values[:, 0] if v.per_unit and row is not None else values
    dims = ("unit",) * (v.per_unit and row is None) + target.dims + tuple(grid)
    coords = own_coords(facts.program, v) if target.column is None else {}
    coords |= {"unit": facts.units.labels[row]} if v.per_unit and row is not None else {}
    attrs = {"categories": list(target.labels.levels)} if target.labels else {}
    if v.example.dtype == torch.long and isinstance(values, da.Array):
        values = values if v.kind == "deterministic" else values.astype(int)
    elif v.example.dtype == torch.long and not (values % 1).any():
        values = values.long()
    return labelled(facts, values, name, dims, {**coords, **grid}, attrs)


def columns(v: Variable, values: Tensor) -> dict[str, Any]:
    """Values over (draws, rows, ...) as a table's columns, with labels rather than codes."""
    cells = values.flatten(0, 1).reshape(-1, v.example.numel()).cpu().numpy()
    places = [f"{v.name}{list(i) or ''}" for i in np.ndindex(v.shape)]
    found: dict[str, Any] = {}
    for i, name in enumerate(v.columns if len(v.columns) == len(places) else places):
        column, labels = cells[:, i], v.labels.get(i, v.labels.get(None))
        if labels and np.isin(column, range(len(labels.levels))).all():
            found[name] = pd.Categorical.from_codes(
                column.astype(int), labels.levels, labels.ordered
            )
        else:
            found[name] = column.astype(int) if v.example.dtype == torch.long else column
    return found


@dataclass(frozen=True)
class Aligned:
    """Something that the user passed, over (draws or 1, units or 1, *own shape, *extra)."""

    values: Any  # or a Dask array over (chain, draw, units, ...)
    extra: dict[str, Any] = field(default_factory=dict)  # further dimensions, and their labels

    @property
    def is_lazy(self) -> bool:
        return isinstance(self.values, da.Array)

    def stream(self, what: str) -> Stream:
        if not self.is_lazy:
            return Stream.of(self.numbers(None, what))
        if self.values.dtype.kind not in "biuf":
            raise QueryError(f"{what} is lazy, so it must hold numbers, not {self.values.dtype}.")
        source = DaskInput(self.values)
        return Stream("", source.read, inputs=(source,))

    def numbers(self, labels: Labels | None, what: str) -> Tensor:
        labels = None if len(self.values) > 1 and self.values.dtype.kind != "O" else labels
        if labels is None and self.values.dtype == np.float64 and self.values.flags.writeable:
            return torch.from_numpy(np.ascontiguousarray(self.values))
        try:
            numbers = to_numbers(self.values, labels, what, None)
        except DataError as error:
            raise QueryError(str(error)) from None
        return torch.from_numpy(numbers.values)


def _from_xarray(
    facts: Facts, array: xr.DataArray, what: str, own: Sequence[str], shape: tuple[int, ...]
) -> Aligned:
    source = array.attrs.get("abduction", facts.identity)
    by_draw = "chain" in array.dims or "draw" in array.dims
    sizes = array.sizes.get("chain"), array.sizes.get("draw")
    if by_draw and sizes != (facts.chains, facts.draws):
        raise QueryError(
            f"{what} has {sizes[0]} chains of {sizes[1]} draws, but this world has {facts.chains} "
            f"of {facts.draws}. Use all the draws of a world of the same units, or none."
        )
    if (
        by_draw
        and source != facts.identity
        and "unit" in array.dims + ("unit",) * facts.units.single
    ):
        raise QueryError(
            f"{what} comes from another abduction, whose noise is not this world's. "
            "Derive both worlds from one call of `abduct` or `simulate`."
        )
    if "unit" in array.dims:
        labels = pd.Index(facts.units.labels)
        if "unit" in array.coords and not array.indexes["unit"].equals(labels):
            array = array.isel(
                unit=type(facts.units)(labels).positions(array.indexes["unit"], what)
            )
        if array.sizes["unit"] != len(labels):
            raise QueryError(f"{what} has {array.sizes['unit']} units, not {len(labels)}.")
    extra = [str(d) for d in array.dims if d not in ("chain", "draw", "unit", *own)]
    order = ["chain", "draw", "unit", *own, *extra]
    lazy = array.chunks is not None and by_draw and "unit" in array.dims
    array = array.expand_dims([d for d in order if d not in array.dims]).transpose(*order)
    if any(have not in (1, want) for have, want in zip(array.shape[3:], shape, strict=False)):
        raise QueryError(f"{what} does not have the variable's own shape, {shape}.")
    values = array.data if lazy else array.values.reshape(-1, *array.shape[2:])
    return Aligned(values, {d: array[d].values for d in extra})


def align(
    facts: Facts, value: Any, what: str, own: Sequence[str] = (), shape: tuple[int, ...] = ()
) -> Aligned:
    """Line up a constant, one value for each unit, or a DataArray, with these units."""
    if isinstance(value, xr.DataArray):
        return _from_xarray(facts, value, what, own, shape)
    value = pd.Series(value) if isinstance(value, Mapping) else value
    cells, n = as_cells(value), len(facts.units)
    if isinstance(value, pd.Series | pd.DataFrame) and not (shape and cells.shape == shape):
        cells = cells.take(facts.units.positions(value.index, what), axis=0)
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
        f"units{f', of shape {shape}' * bool(shape)}, or one for each, of shape {(n, *shape)}. "
        "For a grid of values, pass a DataArray with a dimension of its own."
    )
