"""A table of a posterior, with what a reader should know about it."""

import html
from collections.abc import Iterator
from typing import ClassVar

import numpy as np
import pandas as pd
import xarray as xr

from cfpp import arviz_bridge
from cfpp.errors import QueryError


class Summary(pd.DataFrame):
    """A DataFrame that prints its `notes` below itself."""

    _metadata: ClassVar[list[str]] = ["notes"]
    notes: tuple[str, ...] = ()

    @property
    def _constructor(self) -> type:
        return Summary

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.notes])

    def _repr_html_(self) -> str | None:
        table = super()._repr_html_()
        return table and table + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)


def _rows(name: str, array: xr.DataArray) -> Iterator[str]:
    labels = [array[dim].values for dim in array.dims[2:]]
    for index in np.ndindex(array.shape[2:]):
        place = ", ".join(str(own[i]) for own, i in zip(labels, index, strict=True))
        yield f"{name}[{place}]" if index else name


def flattened(x: xr.DataArray | xr.Dataset) -> tuple[list[str], np.ndarray]:
    """A name for each quantity, and their draws over (chain, draw, quantity)."""
    if not isinstance(x, xr.DataArray | xr.Dataset):
        raise QueryError(f"Expected a DataArray or a Dataset, not a {type(x).__name__}.")
    found = {x.name or "x": x} if isinstance(x, xr.DataArray) else dict(x.data_vars)
    found = {
        k: v.transpose("chain", "draw", ...)
        for k, v in found.items()
        if {"chain", "draw"} <= set(v.dims)
    }
    if not found:
        raise QueryError("There are no draws here: no array has `chain` and `draw`.")
    draws = np.concatenate([v.values.reshape(*v.shape[:2], -1) for v in found.values()], -1)
    return [row for name, v in found.items() for row in _rows(str(name), v)], draws.astype(float)


def summary(x: xr.DataArray | xr.Dataset, prob: float = 0.9) -> Summary:
    """The mean, standard deviation, central interval and ArviZ's diagnostics of some draws.

    Nothing is rounded. Draws in which a group is empty (NaN) are left out, and the column `empty`
    gives their share. SVI has no R-hat or effective sample size, so those are NaN.
    """
    if not 0 < prob < 1:
        raise QueryError(f"`prob` is a probability, such as 0.9, not {prob!r}.")
    index, draws = flattened(x)
    pooled = pd.DataFrame(draws.reshape(-1, draws.shape[-1]))
    tails = [(1 - prob) / 2, (1 + prob) / 2]
    columns = {"mean": pooled.mean(), "sd": pooled.std()}
    columns |= {f"{100 * q:.4g}%": pooled.quantile(q) for q in tails}
    everything = [x, *(x.data_vars.values() if isinstance(x, xr.Dataset) else ())]
    from_svi = any(part.attrs.get("method") == "svi" for part in everything)
    columns |= arviz_bridge.diagnostics(draws, markov=not from_svi)
    notes = []
    if pooled.isna().any(axis=None):
        columns["empty"] = pooled.isna().mean()
        meaning = x.attrs.get("empty", "with nobody in the group")
        notes.append(f"'empty' is the share of draws {meaning}; the other columns leave them out.")
    for rests_on in dict.fromkeys(part.attrs.get("couplings") for part in everything):
        if rests_on:
            notes.append(f"Rests on a coupling that data cannot identify, for: {rests_on}.")
    said = dict.fromkeys(part.attrs["note"] for part in everything if part.attrs.get("note"))
    notes += [
        note for note in said if not any(note in longer and note != longer for longer in said)
    ]
    table = Summary({name: np.asarray(column) for name, column in columns.items()}, index=index)
    table.notes = tuple(notes)
    return table
