"""Splitting units into subgroups: by the values of something, or by bins of them."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy import chunks
from cfpp.worlds.lazy.tiled_array import TiledArray


class Split(NamedTuple):
    """One way of dividing the units into subgroups."""

    name: str
    levels: np.ndarray
    codes: TiledArray  # each unit's place among the levels


def where(abduction: Abduction, bad: Tensor, rows: slice) -> str:
    """Name the units at which a mask over some rows holds."""
    mask = torch.zeros(len(abduction.units), dtype=torch.bool)
    mask[rows] = bad
    return abduction.units.where(mask)


def by_bins(abduction: Abduction, name: str, values: Tensor, bins: Any, weights: Any) -> Split:
    """A number of bins that are equally full, by any `weights` of the units, or their edges."""
    edges = np.asarray(bins, dtype=float)
    if not edges.ndim:
        some, options = values[:50], dict[str, Any]()
        if weights is not None:
            options = {
                "weights": weights.expand(some.shape).cpu().numpy(),
                "method": "inverted_cdf",
            }
        edges = np.unique(
            np.quantile(some.cpu().numpy(), np.linspace(0, 1, int(bins) + 1), **options)
        )
        edges[[0, -1]] = values.min(), values.max()
    if len(edges) < 2 or (np.diff(edges) <= 0).any():
        raise QueryError(f"The bins of {name!r} need at least two edges, in rising order.")
    if values.min() < edges[0] or values.max() > edges[-1]:
        raise QueryError(
            f"The bins of {name!r} must cover its values, from {values.min():g} to "
            f"{values.max():g}. Use infinite edges, or leave units out with `among`."
        )
    labels = [f"{low:.4g} to {high:.4g}" for low, high in itertools.pairwise(edges)]
    if len(set(labels)) < len(labels):  # four digits do not tell the edges apart
        labels = [f"{low!r} to {high!r}" for low, high in itertools.pairwise(edges.tolist())]
    codes = torch.bucketize(values.contiguous(), torch.tensor(edges[1:-1]))
    return Split(name, np.array(labels), TiledArray.of(codes, units=abduction.units))


def _factorised(
    abduction: Abduction, values: Any, what: str, limit: float
) -> tuple[np.ndarray, TiledArray]:
    """The distinct values, and each unit's place among them."""
    if not isinstance(values, TiledArray):
        values = values.cpu().numpy() if isinstance(values, Tensor) else values
        codes, uniques = pd.factorize(values.ravel(), sort=True)
        codes = torch.from_numpy(codes.reshape(values.shape))
        _refuse_gaps(abduction, codes < 0, slice(0, len(abduction.units)), what)
        return uniques, TiledArray.of(codes, units=abduction.units)

    def distinct(draws: slice, rows: slice) -> chunks.Sums:
        tile = values.read(draws, rows)
        _refuse_gaps(abduction, tile.isnan(), rows, what)
        seen = tile.unique().tolist()
        return dict.fromkeys(seen[: int(min(len(seen), limit + 1))], torch.ones(()))

    uniques = np.array(sorted(chunks.total(abduction, [values], distinct, "Finding groups")))
    levels = torch.from_numpy(uniques)
    return uniques, values.map(lambda tile: torch.searchsorted(levels, tile.contiguous()))


def _refuse_gaps(abduction: Abduction, gaps: Tensor, rows: slice, what: str) -> None:
    if gaps.any():
        missing = where(abduction, gaps.any(0), rows)
        raise QueryError(f"{what} has no value {missing}. Give every unit a group.")


def by_values(
    abduction: Abduction, name: str, values: Any, order: pd.Index | None, what: str, limit: float
) -> Split:
    """For values over (draws or 1, units). With `order`, the values are its codes."""
    levels, codes = _factorised(abduction, values, what, limit)
    if len(levels) > limit:
        cause = ""
        if name in abduction.evidence.values and abduction.evidence.values[name].isnan().any():
            cause = (
                " Its empty cells are imputed, with another number in each draw. If its values are "
                "classes, convert it with `.astype('category')` before you build the model."
            )
        raise QueryError(
            f"{what} splits {name!r} into {len(levels):,} groups or more, and the limit is "
            f"{limit:,}. Bin it, as with `by={{{name!r}: 5}}`.{cause}"
        )
    if order is not None:
        levels = order[levels.astype(int)]
        levels = np.asarray(levels.astype(str) if isinstance(levels, pd.IntervalIndex) else levels)
    elif levels.dtype.kind == "f" and not (levels % 1).any():
        levels = levels.astype(int)
    return Split(name, levels, codes)
