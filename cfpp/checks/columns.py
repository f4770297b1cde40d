"""A unit's variables as columns, and bases of functions of them."""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from scipy import linalg, stats

from cfpp.program.facts import Facts
from cfpp.worlds import arrays

MAX_LEVELS = 12
MAX_MISSING = 0.05  # of a column; with more, its complete rows may be far from a random sample


def observed_table(facts: Facts, names: Iterable[str]) -> pd.DataFrame:
    """The data of these variables. An index or an unordered class is categorical."""
    table = {}
    for v in (facts.program.variables[name] for name in names if name in facts.evidence.values):
        classes = (v.classes or 0) > 2 or bool(v.lookups)
        for name, column in (
            arrays.columns(v, facts.evidence.values[v.name][None]).items() if v.per_unit else ()
        ):
            table[name] = pd.Categorical(column) if classes and not v.shape else column
    return pd.DataFrame(table, index=pd.RangeIndex(len(facts.units)))


def design(table: pd.DataFrame) -> np.ndarray:
    """Orthogonal columns of mean square 1 that span a constant, the numbers and the categories'
    indicators."""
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
    return linalg.orth(columns, 1e-9) * np.sqrt(len(columns))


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
    """For independent scores of mean 0 and variance 1, against orthogonal columns of mean square
    1."""
    return (
        stats.chi2.sf(np.sum((scores @ basis) ** 2) / len(scores), basis.shape[1])
        if basis.shape[1]
        else 1.0
    )
