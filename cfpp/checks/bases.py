"""Bases of functions of columns, and regressions and tests against them."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import linalg, stats

MAX_LEVELS = 12  # of a column whose values each get an indicator


def design(table: pd.DataFrame) -> np.ndarray:
    """Orthogonal columns of mean square 1 that span a constant, the numbers and the categories'
    indicators. No cell may be missing."""
    assert not table.isna().any(axis=None), "a missing label would pass for a class of its own"
    columns = (
        pd.get_dummies(table, dtype=float).to_numpy(dtype=float)
        if table.shape[1]
        else np.zeros((len(table), 0))
    )
    return orthogonal(
        np.c_[
            np.ones(len(table)),
            (columns - columns.mean(0)) / np.where(np.ptp(columns, axis=0) > 0, columns.std(0), 1),
        ]
    )


def orthogonal(columns: np.ndarray) -> np.ndarray:
    """Orthogonal columns of mean square 1, with the same span."""
    return linalg.orth(columns, 1e-9) * np.sqrt(len(columns))


def residual(
    values: np.ndarray, basis: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """What a regression on orthogonal columns of mean square 1 leaves."""
    if weights is None:
        return values - basis @ (basis.T @ values) / len(basis)
    weighted = basis.T * weights
    return values - basis @ np.linalg.lstsq(weighted @ basis, weighted @ values)[0]


def legendre(u: np.ndarray, degree: int) -> Iterator[np.ndarray]:
    """Polynomials that have mean 0 and variance 1, and are uncorrelated, for uniform `u`."""
    for k in range(1, degree + 1):
        yield np.sqrt(2 * k + 1) * np.polynomial.Legendre.basis(k)(2 * u - 1)


def functions_of(column: pd.Series, degree: int = 3) -> np.ndarray:
    """Indicators of a column's few values, or else low polynomials of its ranks."""
    if isinstance(column.dtype, pd.CategoricalDtype) or column.nunique() <= MAX_LEVELS:
        return pd.get_dummies(column, dtype=float).to_numpy()
    return np.stack(list(legendre((stats.rankdata(column) - 0.5) / len(column), degree)), 1)


def chi_square(scores: np.ndarray, basis: np.ndarray) -> float:
    """The p-value of regressing independent standardised scores on an `orthogonal` basis."""
    return (
        stats.chi2.sf(np.sum((scores @ basis) ** 2) / len(scores), basis.shape[1])
        if basis.shape[1]
        else 1.0
    )
