"""What data alone can say about an effect, with no model: the tightest bounds, and their
uncertainty.

Each draw takes the probabilities of the table's cells from a Dirichlet posterior, whose prior is
worth one row in all. `draws=0` gives the plug-in values.
"""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from cfpp.data.cells import to_numbers
from cfpp.data.labels import Labels
from cfpp.data.table import Table, readings
from cfpp.errors import DataError, QueryError, nearest
from cfpp.options import check_positive, new_seed
from cfpp.structure.spec import labels_in

__all__ = ["causation", "effect"]

_SLACK = 1e-12  # many real tables lie exactly on the edge of what is possible
Values = Mapping[str, Sequence[Any]] | None


def _table(data: Any, *names: str | None) -> Table:
    """The data without its blank rows, and with its headers spelt as `names` are."""
    sought = [name for name in names if name]
    return readings(data)[0].respelled([[name] for name in sought], sought).without_blank_rows()


def _column(table: Table, name: str, pair: Sequence[Any] | None = None) -> np.ndarray:
    if name not in table:
        raise DataError(f"The data has no column {name!r}. {nearest(name, list(table.entries))}")
    categories = labels_in(table, name).get(None)
    if pair is None and categories and not categories.numbers:
        raise DataError(
            f"Column {name!r} has labels. Say which is 0 and which is 1, as in "
            f"`values={{{name!r}: {categories.levels[:2]!r}}}`."
        )
    if pair is not None and categories and len(categories.levels) > 2:
        raise DataError(
            f"Column {name!r} has more than two labels. Keep the rows with the two to compare."
        )
    labels = None if pair is None else Labels(tuple(pair))
    values = to_numbers(table.column(name), labels, f"Column {name!r}", table.units).values
    if values.ndim > 1 or not np.isfinite(values).all():
        raise DataError(
            f"Column {name!r} has no single finite value "
            f"{table.units.where(~np.isfinite(values) | (values.ndim > 1))}. Bounds need complete "
            "rows."
        )
    return values


def _refuse_outside(table: Table, name: str, bad: np.ndarray, rule: str) -> None:
    if bad.any():
        raise DataError(f"Column {name!r} {rule}, and is not {table.units.where(bad)}.")


def _binary(table: Table, name: str, values: Values, hint: str = "") -> np.ndarray:
    if not isinstance(values or {}, Mapping):
        raise QueryError("`values` maps a column to its two labels, as in `{'t': ('no', 'yes')}`.")
    column = _column(table, name, (values or {}).get(name))
    _refuse_outside(table, name, (column != 0) & (column != 1), f"must be 0 or 1{hint}")
    return column.astype(int)


def _weights(table: Table, counts: str | None) -> np.ndarray:
    weights = np.ones(len(table.units)) if counts is None else _column(table, counts)
    _refuse_outside(table, counts or "", weights < 0, "must be a count")
    return weights


class _Sampler:
    """Dirichlet draws of a table's cell probabilities, or with no draws, its plain shares."""

    def __init__(self, draws: int, chains: int, seed: int | None) -> None:
        check_positive(draws=draws or 1, chains=chains)
        self.shape, self.seed = (chains, draws) if draws else (), new_seed(seed)
        self._rng = np.random.default_rng(self.seed)

    def shares(self, cells: np.ndarray, prior: np.ndarray | float) -> np.ndarray:
        """Probabilities over (*cells, *draws)."""
        if not self.shape:
            return cells / cells.sum()
        drawn = self._rng.dirichlet((cells + prior).ravel(), self.shape)
        return np.moveaxis(drawn, -1, 0).reshape(*cells.shape, *self.shape)

    def table(self, x: np.ndarray, y: np.ndarray, weights: np.ndarray, what: str) -> np.ndarray:
        """P(x, y) over (2, 2, *draws)."""
        if not weights.sum():
            raise DataError(f"There are no rows {what}.")
        return self.shares(np.bincount(2 * x + y, weights, 4).reshape(2, 2), 0.25)

    def result(
        self, bounds: Mapping[str, tuple[Any, Any]], possible: Any, failure: str
    ) -> xr.Dataset:
        """NaN in the draws that contradict the assumptions."""
        dims, possible = ("chain", "draw")[: len(self.shape)], np.broadcast_to(possible, self.shape)
        coords = {
            "bound": ["lower", "upper"],
            **{d: np.arange(n) for d, n in zip(dims, self.shape, strict=True)},
        }
        arrays = {
            name: (
                (*dims, "bound"),
                np.where(
                    possible[..., None],
                    np.stack(np.broadcast_arrays(*ends, possible)[:2], -1),
                    np.nan,
                ),
            )
            for name, ends in bounds.items()
        }
        attrs: dict[str, Any] = {"seed": self.seed, "empty": f"in which {failure}"}
        if not possible.all():
            share = (
                f"With probability {1 - possible.mean():.3g}, " if self.shape else "In this table "
            )
            attrs["note"] = f"{share}{failure}, and there are no bounds."
        return xr.Dataset(arrays, coords, attrs)


def _balke_pearl_lower(p: np.ndarray) -> np.ndarray:
    """Balke and Pearl's (1997) bound, from P(x, y | z) over (z, x, y, ...)."""
    terms = []
    for a, b in itertools.permutations(p):
        terms += [
            a[1, 1] + b[0, 0] - 1,
            a[1, 1] + a[0, 0] - 1,
            a[1, 1] - b[1, 1] - b[0, 1] - a[1, 0] - a[0, 1],
            a[0, 0] - a[1, 0] - a[0, 1] - b[1, 0] - b[0, 0],
        ]
    return np.max(terms, 0)


def effect(
    data: Any,
    treatment: str,
    outcome: str,
    instrument: str | None = None,
    *,
    limits: tuple[float, float] | None = None,
    counts: str | None = None,
    values: Values = None,
    draws: int = 1000,
    chains: int = 4,
    seed: int | None = None,
) -> xr.Dataset:
    """Bounds on the average effect that hold under any hidden confounding.

    They are Manski's, or with an instrument Balke and Pearl's. They need no model.

    Parameters
    ----------
    data
        A table with no empty cell in the columns that are named.
    treatment, outcome, instrument
        Columns of 0 and 1. The instrument must be random, and affect the outcome only through the
        treatment.
    limits
        The least and greatest possible outcome, for one that is not binary. Not with an instrument.
    counts
        A column that says how many units each row stands for.
    values
        A dict from each column with labels to the two that stand for 0 and 1.
    draws, chains, seed
        As in `SCM.fit`. The draws are independent, and carry the table's sampling error.

    Returns
    -------
    xarray.Dataset
        `effect` over `(chain, draw, bound)`. With an instrument, also `inequality`: Pearl's
        instrumental inequality, which a valid instrument keeps at 1 or less. Above that the bounds
        are NaN.

    Raises
    ------
    cfpp.errors.DataError
        If a column is missing, has an empty cell, or is not 0 or 1.

    Examples
    --------
    >>> cfpp.bounds.effect(df, "t", "cured", seed=0)["effect"].dims
    ('chain', 'draw', 'bound')
    """
    table = _table(data, treatment, outcome, instrument, counts)
    sampler = _Sampler(draws, chains, seed)
    x, weights = _binary(table, treatment, values), _weights(table, counts)
    if instrument is not None:
        if limits is not None:
            raise QueryError(
                "With an instrument the outcome must be 0 or 1, so it takes no `limits`."
            )
        y, z = _binary(table, outcome, values), _binary(table, instrument, values)
        p = np.stack(
            [sampler.table(x, y, weights * (z == i), f"with {instrument!r} = {i}") for i in (0, 1)]
        )
        inequality = p.max(0).sum(1).max(0)
        ends = _balke_pearl_lower(p), -_balke_pearl_lower(p[:, :, ::-1])
        result = sampler.result(
            {"effect": ends}, inequality <= 1 + _SLACK, "the instrumental inequality fails"
        )
        return result.assign(inequality=(result["effect"].dims[:-1], inequality))
    if limits is None:
        y, limits = _binary(table, outcome, values, " (or give its range as `limits`)"), (0, 1)
    else:
        if not (np.isfinite(limits).all() and limits[0] < limits[1]):
            raise QueryError("`limits` are two finite numbers; an unbounded outcome has no bounds.")
        y = _column(table, outcome)
        _refuse_outside(
            table, outcome, (y < limits[0]) | (y > limits[1]), f"must be within {limits}"
        )
    # The prior sits at the limits, as the data cannot rule them out.
    corners = np.array(list(itertools.product((0, 1), limits)), dtype=float)
    cells, kind = np.unique(np.concatenate([corners, np.c_[x, y]]), axis=0, return_inverse=True)
    p = sampler.shares(
        np.bincount(kind[4:], weights, len(cells)), np.bincount(kind[:4], minlength=len(cells)) / 4
    )
    treated, seen = cells.T
    low, high = (
        np.tensordot(np.where(treated == 1, seen - b, a - seen), p, 1)
        for a, b in (limits, limits[::-1])
    )
    return sampler.result({"effect": (low, high)}, True, "")


def causation(
    cause: str,
    outcome: str,
    observational: Any = None,
    experimental: Any = None,
    *,
    counts: str | None = None,
    values: Values = None,
    draws: int = 1000,
    chains: int = 4,
    seed: int | None = None,
) -> xr.Dataset:
    """Tian and Pearl's (2000) bounds on the probabilities of causation, under any coupling.

    Parameters
    ----------
    cause, outcome
        Columns of 0 and 1.
    observational, experimental
        A table in which units chose the cause, and one in which it was assigned at random. Give
        either, or both from the same population. With an experiment alone, the questions are about
        its own units.
    counts, values, draws, chains, seed
        As in `bounds.effect`.

    Returns
    -------
    xarray.Dataset
        `necessity`, `sufficiency` and `necessity_and_sufficiency`, over `(chain, draw, bound)`.
        They are NaN where the two tables cannot come from one population.

    Raises
    ------
    cfpp.errors.DataError
        If a column is missing or is not 0 or 1, or the experiment lacks an arm.
    cfpp.errors.QueryError
        If neither table is given.

    Examples
    --------
    >>> cfpp.bounds.causation("t", "cured", observational=df, seed=0)["necessity"].dims
    ('chain', 'draw', 'bound')
    """
    if observational is None and experimental is None:
        raise QueryError("Give `observational` data, `experimental` data, or both.")
    sampler = _Sampler(draws, chains, seed)

    def joint(data: Any) -> np.ndarray:
        table = _table(data, cause, outcome, counts)
        x, weights = _binary(table, cause, values), _weights(table, counts)
        if data is experimental and not ((weights * x).sum() and (weights * (1 - x)).sum()):
            raise DataError(f"The experiment needs rows with each value of {cause!r}.")
        return sampler.table(x, _binary(table, outcome, values), weights, "in the table")

    if experimental is None:
        p = joint(observational)
        ends = {
            "necessity": (0, 1),
            "sufficiency": (0, 1),
            "necessity_and_sufficiency": (0, p[1, 1] + p[0, 0]),
        }
        return sampler.result(ends, True, "")
    trial = joint(experimental)
    p = trial if observational is None else joint(observational)
    (without, under), y = trial[:, 1] / trial.sum(1), p[:, 1].sum(0)
    with np.errstate(divide="ignore", invalid="ignore"):
        necessity = (y - without) / p[1, 1], (1 - without - p[0, 0]) / p[1, 1]
        sufficiency = (under - y) / p[0, 0], (under - p[1, 1]) / p[0, 0]
    both = (
        np.max([0 * y, under - without, y - without, under - y], 0),
        np.min([under, 1 - without, p[1, 1] + p[0, 0], under - without + p[1, 0] + p[0, 1]], 0),
    )
    possible = np.all(
        [
            (risk >= p[i, 1] - _SLACK) & (risk <= 1 - p[i, 0] + _SLACK)
            for i, risk in enumerate((without, under))
        ],
        0,
    )
    limits_by_name = {
        name: tuple(np.where(base > 0, np.clip(end, 0, 1), np.nan) for end in ends)
        for name, ends, base in (
            ("necessity", necessity, p[1, 1]),
            ("sufficiency", sufficiency, p[0, 0]),
        )
    }
    return sampler.result(
        {**limits_by_name, "necessity_and_sufficiency": both},
        possible,
        "the two tables contradict each other",
    )
