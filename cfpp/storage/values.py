"""Nested values as JSON and a list of flat numeric arrays, with no pickle.

A value that JSON lacks is a list whose first item says what it is. Lists are tagged too.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import torch

from cfpp.errors import StorageError


class Writer:
    """Turns values into JSON, and collects the flat arrays that it refers to by number."""

    def __init__(self) -> None:
        self.arrays: list[np.ndarray] = []

    def _numbers(self, array: np.ndarray) -> list[Any]:
        self.arrays.append(array.ravel().astype(np.uint8 if array.dtype == bool else array.dtype))
        return ["numbers", len(self.arrays) - 1, array.dtype.name, array.shape]

    def _arrow(self, cells: Any) -> list[Any]:
        try:
            table = pa.Table.from_pandas(pd.DataFrame({"cells": cells}), preserve_index=False)
        except (pa.ArrowException, TypeError):
            raise StorageError(
                f"A value of the data or its index, such as {cells[0]!r}, cannot be saved. Turn it "
                "into text or a number, and fit again."
            ) from None
        with pa.ipc.new_stream(sink := pa.BufferOutputStream(), table.schema) as stream:
            stream.write_table(table)
        return ["arrow", self._numbers(np.frombuffer(sink.getvalue(), np.uint8))]

    def _cells(self, cells: Any) -> list[Any]:
        """An array of NumPy's or of pandas'."""
        if isinstance(cells, pd.Categorical):
            return ["categorical", self(cells.codes), self(cells.categories), cells.ordered]
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "biuf":
            return self._numbers(cells)
        if isinstance(cells, np.ndarray) and cells.dtype.kind in "OUS":
            return ["objects", [self(cell) for cell in cells.ravel().tolist()], cells.shape]
        return self._arrow(cells)

    def __call__(self, value: Any) -> Any:
        if isinstance(value, np.number | np.bool_ | np.str_):
            value = value.item()
        match value:
            case None | bool() | int() | float() | str():
                return value
            case list() | tuple():
                return ["list" if isinstance(value, list) else "tuple", *map(self, value)]
            case Mapping():
                return ["dict", *map(self, value.items())]
            case torch.Tensor():
                return ["tensor", self._numbers(value.detach().cpu().numpy())]
            case pd.Interval():
                return ["interval", self(value.left), self(value.right), value.closed]
            case pd.MultiIndex():
                levels = [value.get_level_values(i) for i in range(value.nlevels)]
                return ["levels", *map(self, levels)]
            case pd.Index() | pd.Series():
                plain = isinstance(value.dtype, np.dtype)
                cells = self._cells(value.to_numpy() if plain else value.array)
                return [
                    "index" if isinstance(value, pd.Index) else "column",
                    cells,
                    self(value.name),
                ]
            case np.ndarray():
                return self._cells(value)
        return ["missing"] if value is pd.NA else ["cell", self._arrow([value])]


def read(item: Any, arrays: list[np.ndarray]) -> Any:
    """The inverse of `Writer`."""

    def decoded(part: Any) -> Any:
        return read(part, arrays)

    match item:
        case ["list", *parts]:
            return list(map(decoded, parts))
        case ["tuple", *parts]:
            return tuple(map(decoded, parts))
        case ["dict", *pairs]:
            return dict(map(decoded, pairs))
        case ["numbers", place, dtype, shape]:
            return arrays[place].astype(dtype).reshape(shape)
        case ["tensor", numbers]:
            return torch.from_numpy(decoded(numbers))
        case ["objects", cells, shape]:
            return np.fromiter(map(decoded, cells), object, len(cells)).reshape(shape)
        case ["categorical", codes, categories, ordered]:
            return pd.Categorical.from_codes(decoded(codes), decoded(categories), ordered)
        case ["arrow", numbers]:
            return pa.ipc.open_stream(decoded(numbers).tobytes()).read_pandas()["cells"].array
        case ["cell", cells]:
            return decoded(cells)[0]
        case ["interval", left, right, closed]:
            return pd.Interval(decoded(left), decoded(right), closed)
        case ["levels", *levels]:
            return pd.MultiIndex.from_arrays(list(map(decoded, levels)))
        case ["index" | "column" as kind, cells, name]:
            cells, make = decoded(cells), pd.Index if kind == "index" else pd.Series
            options = {"tupleize_cols": False} if kind == "index" else {}
            return make(cells, dtype=cells.dtype, name=decoded(name), **options)
        case ["missing"]:
            return pd.NA
    return item
