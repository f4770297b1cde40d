"""Testing a Verma constraint on discrete data."""

import math

import numpy as np
import pandas as pd
import xarray as xr
from scipy import stats

from cfpp.checks.bases import MAX_LEVELS
from cfpp.checks.columns import MAX_MISSING
from cfpp.checks.sample import Sample
from cfpp.graph.formulas import REPLICATE, mentioned
from cfpp.graph.verma import VermaConstraint

_REPLICATES = 400
_ROWS_A_CELL, _MAX_CELLS = 5, 4096


def _joints(cells: np.ndarray, count: int, sample: Sample) -> np.ndarray:
    """The weight in each cell under a Bayesian bootstrap, over (replicates, cells)."""
    rng = np.random.default_rng(0)
    # Half a row in each cell keeps a rare condition from looking certain.
    prior = rng.gamma(0.5, size=(_REPLICATES, count))
    if sample.is_simple:
        return prior + rng.gamma(np.bincount(cells, minlength=count), size=prior.shape)
    clusters = np.arange(len(cells)) if sample.clusters is None else sample.clusters
    weights = sample.weights_of(len(cells))
    resampled = (rng.exponential(size=clusters.max() + 1)[clusters] for _ in prior)
    return prior + [np.bincount(cells, weights * by_row, count) for by_row in resampled]


def p_value_of_constraint(
    table: pd.DataFrame, constraint: VermaConstraint, sample: Sample
) -> float:
    """From the largest standardised gap in the formula. It is NaN unless the data are discrete."""
    names = sorted(mentioned(constraint.expression))
    is_complete = table[names].notna().all(axis=1).to_numpy()
    codes, levels = zip(
        *(pd.factorize(table.loc[is_complete, name]) for name in names), strict=True
    )
    shape = tuple(map(len, levels))
    count = math.prod(shape)
    is_too_fine = max(shape) > MAX_LEVELS or count > min(
        is_complete.sum() / _ROWS_A_CELL, _MAX_CELLS
    )
    if is_too_fine or min(shape) < 2 or 1 - is_complete.mean() > MAX_MISSING:
        return np.nan
    joints = _joints(np.ravel_multi_index(codes, shape), count, sample[is_complete])
    values = constraint.evaluate(xr.DataArray(joints.reshape(-1, *shape), dims=[REPLICATE, *names]))
    gaps = values - values.mean(constraint.variable)
    scores = abs(gaps.mean(REPLICATE)) / gaps.std(REPLICATE)
    # With two levels, the two gaps mirror each other and are one test.
    tests = scores.size / 2 if gaps.sizes[constraint.variable] == 2 else scores.size
    return min(2 * stats.norm.sf(float(scores.max())) * tests, 1.0)
