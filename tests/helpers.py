"""Comparing draws with exact answers, by tolerances that come from the draws themselves."""

import numpy as np
import pandas as pd

from cfpp.inference import arviz_bridge

# With this many standard errors a right answer fails about once in 150,000 comparisons.
Z = 4.5


def mcse(draws):
    values = np.asarray(draws, dtype=float)[..., None]
    return np.nan_to_num(arviz_bridge.diagnostics(values, only=["mcse_mean"])["mcse_mean"][0])


def assert_mean(draws, exact, within=None, bias=0.0):
    """`within` is the nearest wrong answer's distance: the draws must be able to reject it."""
    error = Z * mcse(draws) + bias + 1e-9 * abs(exact)
    assert within is None or error < within, f"too noisy ({error:.3g}) to reject a wrong answer"
    assert abs(float(np.mean(np.asarray(draws, dtype=float))) - exact) <= error


def assert_moments(draws, mean, sd, bias=0.0):
    """`bias` allows for an approximation, as a share of the standard deviation."""
    draws = np.asarray(draws, dtype=float)
    assert_mean(draws, mean, within=(0.3 + bias) * sd, bias=bias * sd)
    assert_mean((draws - mean) ** 2, sd**2, within=(0.4 + 2 * bias) * sd**2, bias=2 * bias * sd**2)


def assert_always(draws, exact, tolerance=1e-9):
    np.testing.assert_allclose(
        np.asarray(draws, dtype=float), exact, rtol=tolerance, atol=tolerance
    )


def grid_moments(grid, log_density):
    """The mean and standard deviation of an unnormalised density on a fine grid."""
    weights = np.exp(log_density - log_density.max())
    weights /= weights.sum()
    mean = (weights * grid).sum()
    return mean, np.sqrt((weights * (grid - mean) ** 2).sum())


def linear_posterior(design, y, noise_sd, prior_sd):
    """The exact posterior of regression coefficients with Normal(0, prior_sd) priors."""
    precision = design.T @ design / noise_sd**2 + np.diag(
        np.ones(design.shape[1]) / np.square(prior_sd)
    )
    covariance = np.linalg.inv(precision)
    return covariance @ design.T @ y / noise_sd**2, covariance


def trial(n=200, seed=0):
    """A confounded study in which t raises y by 2."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    t = (rng.random(n) < 1 / (1 + np.exp(-x))).astype(int)
    return pd.DataFrame({"x": x, "t": t, "y": 1 + 2 * t + x + rng.normal(size=n)})


QUICK = {"draws": 1000, "chains": 4, "warmup": 300, "seed": 1, "progress": False}
