"""A table of a posterior, with what a reader should know about it."""

import html
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import dask
import numpy as np
import pandas as pd
import xarray as xr

from cfpp.errors import QueryError
from cfpp.inference import arviz_bridge
from cfpp.runtime.tiles import check_size
from cfpp.worlds.lazy import chunks
from cfpp.worlds.results import under_independent_noise

_DIAGNOSTICS = ["mcse_mean", "mcse_sd", "ess_bulk", "ess_tail", "r_hat"]
_IN_CACHE = 2**16
_MAX_DIAGNOSED = 5000  # quantities; ArviZ takes some milliseconds over each


class _Column(pd.Series):
    """A column of a `Summary`, which keeps its notes."""

    _metadata: ClassVar[list[str]] = [*pd.Series._metadata, "notes"]
    notes: tuple[str, ...] = ()

    @property
    def _constructor(self) -> type:
        return _Column

    def __repr__(self) -> str:
        return "\n".join([super().__repr__(), *self.notes])


class Summary(pd.DataFrame):
    """A DataFrame that prints all its columns, and its `notes` below them."""

    _metadata: ClassVar[list[str]] = ["notes"]
    notes: tuple[str, ...] = ()

    @property
    def _constructor(self) -> type:
        return Summary

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        if isinstance(part, pd.Series) and self.notes:
            part = _Column(part)
        if isinstance(part, Summary | _Column):  # pandas passes `_metadata` on only sometimes
            part.notes = self.notes
        return part

    def _as_shown(self) -> pd.DataFrame:
        """Without the diagnostics that SVI lacks, and with whole effective sample sizes."""
        shown = pd.DataFrame(self)
        if not shown.columns.is_unique:  # several summaries side by side
            return shown
        for name in (column for column in self.columns if column in _DIAGNOSTICS):
            if shown[name].isna().all() and shown.shape[1] > 1:
                shown = shown.drop(columns=name)
            elif name.startswith("ess_") and shown[name].dtype.kind == "f":
                shown = shown.assign(**{name: shown[name].map("{:.0f}".format)})
        return shown

    def __repr__(self) -> str:
        # By default a narrow terminal hides or wraps the middle columns, where the interval is.
        with pd.option_context("display.max_columns", None, "display.expand_frame_repr", False):
            return "\n".join([repr(self._as_shown()), *self.notes])

    def _repr_html_(self) -> str | None:
        table = self._as_shown()._repr_html_()
        return table and table + "".join(f"<p>{html.escape(note)}</p>" for note in self.notes)


def notes_of(results: Sequence[Any]) -> tuple[str, ...]:
    """What some results say that they rest on, without repeats."""
    couplings = dict.fromkeys(result.attrs.get("couplings") for result in results)
    said = dict.fromkeys(result.attrs["note"] for result in results if result.attrs.get("note"))
    meaning = "Rests on a coupling, which says how a unit's luck carries over between worlds"
    return (
        *(f"{meaning}: {c}. No data can test it." for c in couplings if c),
        *(note for note in said if not any(note in longer and note != longer for longer in said)),
    )


def _rows(name: str, array: xr.DataArray) -> Iterator[str]:
    labels = (map(str, array[dim].values) for dim in array.dims[2:])
    return (f"{name}[{', '.join(at)}]" if at else name for at in itertools.product(*labels))


def _with_draws(x: xr.DataArray | xr.Dataset) -> dict[str, xr.DataArray]:
    if not isinstance(x, xr.DataArray | xr.Dataset):
        raise QueryError(f"Expected a DataArray or a Dataset, not a {type(x).__name__}.")
    arrays_by_name = {x.name or "x": x} if isinstance(x, xr.DataArray) else dict(x.data_vars)
    arrays = {
        str(k): v.transpose("chain", "draw", ...)
        for k, v in arrays_by_name.items()
        if {"chain", "draw"} <= set(v.dims)
    }
    if not arrays:
        raise QueryError("There are no draws here: no array has `chain` and `draw`.")
    return arrays


def flattened(x: xr.DataArray | xr.Dataset) -> tuple[list[str], np.ndarray]:
    """A name for each quantity, and their draws over (chain, draw, quantity)."""
    arrays_by_name = _with_draws(x)
    check_size(
        sum(v.size for v in arrays_by_name.values()), "These draws", "Select some with `.sel`."
    )
    draws = np.concatenate(
        [v.values.reshape(*v.shape[:2], -1) for v in arrays_by_name.values()], -1
    )
    names = [row for name, v in arrays_by_name.items() for row in _rows(name, v)]
    return names, draws.astype(float)


def _described(
    draws: np.ndarray, watched: np.ndarray, tails: Sequence[float]
) -> tuple[np.ndarray, np.ndarray]:
    """The figures of each quantity in a block, and the draws of those that are `watched`."""
    draws = draws.reshape(*draws.shape[:2], -1)
    pooled, step = draws.reshape(-1, draws.shape[2]), max(_IN_CACHE // draws[..., 0].size, 1)
    parts = [_figures(pooled[:, i : i + step], tails) for i in range(0, draws.shape[2], step)]
    return np.concatenate(parts, 1), draws[..., watched.ravel()].astype(float)


def _figures(pooled: np.ndarray, tails: Sequence[float]) -> np.ndarray:
    """Each column's mean, standard deviation, tails and share of NaN."""
    ordered = np.array(pooled.T, dtype=float, order="C")
    ordered.sort()  # NaN goes last
    known = ~np.isnan(ordered)
    count, rows = known.sum(1), np.arange(len(ordered))
    with np.errstate(all="ignore"):
        quantiles = []
        for place in (share * np.maximum(count - 1, 0) for share in tails):
            low, high = (ordered[rows, end(place).astype(int)] for end in (np.floor, np.ceil))
            quantiles.append(np.where(low == high, low, low + (high - low) * (place % 1)))
        mean = np.where(known, ordered, 0).sum(1) / count
        spread = np.square(np.where(known, ordered - mean[:, None], 0)).sum(1)
        sd = np.sqrt(spread / np.maximum(count - 1, 0))
    return np.stack([mean, sd, *quantiles, 1 - count / ordered.shape[1]])


def _statistics(array: xr.DataArray, watched: np.ndarray, tails: Sequence[float]) -> list[Any]:
    """`_described`, for one block of quantities after another."""
    data = array.data if array.ndim > 2 else array.data[..., None]
    watched = watched.reshape(data.shape[2:])
    if array.chunks is None:
        return [_described(data, watched, tails)]
    parts: list[Any] = []
    for span, group in chunks.with_every_draw(data):
        marks = np.split(watched[span], np.cumsum(group.chunks[2])[:-1])
        blocks = zip(group.to_delayed().ravel(), marks, strict=True)
        tasks = (dask.delayed(_described)(block, mark, tails) for block, mark in blocks)
        parts += chunks.compute(*tasks, what="Summarising")
    return parts


def _on_independent_noise(ends: np.ndarray, prob: float) -> str:
    if ends.shape[1] > 1:
        return "The 'independent' columns are the interval if each world had noise of its own."
    low, high = ends[:, 0]
    decimals = max(2 - math.floor(math.log10(high - low)), 0) if high > low else 2
    interval = f"the {100 * prob:.4g}% interval is {low:.{decimals}f} to {high:.{decimals}f}"
    return f"With independent noise in each world, {interval}."


def summary(x: xr.DataArray | xr.Dataset, prob: float = 0.9) -> Summary:
    """The mean, standard deviation, central interval and ArviZ's diagnostics of some draws.

    Parameters
    ----------
    x
        Draws over `(chain, draw, ...)`. A lazy array is read a chunk at a time.
    prob
        The probability of the interval.

    Returns
    -------
    pandas.DataFrame
        A row for each quantity, with nothing rounded, and notes below on what they rest on. Draws
        in which a group is empty (NaN) are left out, and the column `empty` gives their share. SVI
        has no R-hat or effective sample size, so those are NaN. One unit's counterfactual also
        gets the interval that it would have if worlds shared no noise.

    Raises
    ------
    cfpp.errors.QueryError
        If `x` has no array with the dimensions `chain` and `draw`.

    Examples
    --------
    >>> cfpp.summary(fit.posterior).index.tolist()
    ['b[0]', 'b[1]', 'b[2]']
    """
    if not 0 < prob < 1:
        raise QueryError(f"`prob` is a probability, such as 0.9, not {prob!r}.")
    arrays, tails = _with_draws(x), [(1 - prob) / 2, (1 + prob) / 2]
    index = [row for name, array in arrays.items() for row in _rows(name, array)]
    everything = [x, *(x.data_vars.values() if isinstance(x, xr.Dataset) else ())]
    from_svi = any(part.attrs.get("method") == "svi" for part in everything)
    sizes = [math.prod(array.shape[2:]) for array in arrays.values()]
    many = sum(sizes) > _MAX_DIAGNOSED
    marks = [np.arange(size) % (-(-size // 200) if many else 1) == 0 for size in sizes]
    parts = [
        p
        for a, mark in zip(arrays.values(), marks, strict=True)
        for p in _statistics(a, mark, tails)
    ]
    *figures, empty = np.concatenate([part[0] for part in parts], 1)
    columns = dict(zip(["mean", "sd", *(f"{100 * q:.4g}%" for q in tails)], figures, strict=True))
    watched = np.concatenate([part[1] for part in parts], 2)
    for name, measured in arviz_bridge.diagnostics(watched, markov=not from_svi).items():
        columns[name] = np.full(len(index), np.nan)
        columns[name][np.concatenate(marks)] = measured
    notes = []
    if many and not from_svi:
        notes.append(
            f"With so many rows, only {watched.shape[2]:,} evenly spaced ones have diagnostics. "
            "For others, select them before the summary."
        )
    if empty.any():
        columns["empty"] = empty
        meaning = x.attrs.get("empty", "with nobody in the group")
        notes.append(f"'empty' is the share of draws {meaning}; the other columns leave them out.")
    notes += notes_of(everything)
    if isinstance(x, xr.DataArray) and (independent := under_independent_noise(x)) is not None:
        ends = _figures(flattened(independent)[1].reshape(-1, len(index)), tails)[2:4]
        names = [f"independent {100 * tail:.4g}%" for tail in tails]
        columns |= dict(zip(names, ends, strict=True))
        notes.append(_on_independent_noise(ends, prob))
    table = Summary(columns, index=index)
    table.notes = tuple(notes)
    return table
