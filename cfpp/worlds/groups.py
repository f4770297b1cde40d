"""Splitting units into subgroups: by the values of something, or by bins of them."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.program.facts import Facts
from cfpp.program.stream import Stream
from cfpp.worlds import chunks


class Split(NamedTuple):
    name: str
    levels: np.ndarray
    codes: Stream  # each unit's place among the levels


def where(facts: Facts, bad: Tensor, rows: slice) -> str:
    """Name the units at which a mask over some rows holds."""
    mask = torch.zeros(len(facts.units), dtype=torch.bool)
    mask[rows] = bad
    return facts.units.where(mask)


def by_bins(name: str, values: Tensor, bins: Any) -> Split:
    """A number of equally full bins, or their edges."""
    edges = np.asarray(bins, dtype=float)
    if not edges.ndim:
        edges = np.unique(np.quantile(values[:50].cpu().numpy(), np.linspace(0, 1, int(bins) + 1)))
        edges[[0, -1]] = values.min(), values.max()
    if len(edges) < 2 or (np.diff(edges) <= 0).any():
        raise QueryError(f"The bins of {name!r} need at least two edges, in rising order.")
    if values.min() < edges[0] or values.max() > edges[-1]:
        raise QueryError(
            f"The bins of {name!r} must cover its values, from {values.min():g} to "
            f"{values.max():g}. Use infinite edges, or leave units out with `among`."
        )
    labels = [f"{low:.4g} to {high:.4g}" for low, high in itertools.pairwise(edges)]
    labels = (
        labels
        if len(set(labels)) == len(labels)
        else [f"{a!r} to {b!r}" for a, b in itertools.pairwise(edges.tolist())]
    )
    codes = torch.bucketize(values.contiguous(), torch.tensor(edges[1:-1]))
    return Split(name, np.array(labels), Stream.of(codes))


def _factorised(facts: Facts, values: Any, what: str, limit: float) -> tuple[np.ndarray, Stream]:
    """The distinct values, and each unit's place among them."""
    if not isinstance(values, Stream):
        values = values.cpu().numpy() if isinstance(values, Tensor) else values
        codes, found = pd.factorize(values.ravel(), sort=True)
        codes = torch.from_numpy(codes.reshape(values.shape))
        _refuse_gaps(facts, codes < 0, slice(0, len(facts.units)), what)
        return found, Stream.of(codes)

    def distinct(draws: slice, rows: slice) -> chunks.Sums:
        tile = values.read(draws, rows)
        _refuse_gaps(facts, tile.isnan(), rows, what)
        seen = tile.unique().tolist()
        return dict.fromkeys(seen[: int(min(len(seen), limit + 1))], torch.ones(()))

    found = np.array(sorted(chunks.total(facts, [values], distinct, "Finding groups")))
    levels = torch.from_numpy(found)
    return found, values.map(lambda tile: torch.searchsorted(levels, tile.contiguous()))


def _refuse_gaps(facts: Facts, gaps: Tensor, rows: slice, what: str) -> None:
    if gaps.any():
        missing = where(facts, gaps.any(0), rows)
        raise QueryError(f"{what} has no value {missing}. Give every unit a group.")


def by_values(
    facts: Facts, name: str, values: Any, order: pd.Index | None, what: str, limit: float
) -> Split:
    """For an array or a stream over (draws or 1, units). With `order`, the values are its codes."""
    found, codes = _factorised(facts, values, what, limit)
    if len(found) > limit:
        raise QueryError(
            f"{what} splits {name!r} into {len(found):,} groups or more, and the limit is "
            f"{limit:,}. Bin it, as with `by={{{name!r}: 5}}`."
        )
    if order is not None:
        found = order[found.astype(int)]
        found = np.asarray(found.astype(str) if isinstance(found, pd.IntervalIndex) else found)
    elif found.dtype.kind == "f" and not (found % 1).any():
        found = found.astype(int)
    return Split(name, found, codes)
