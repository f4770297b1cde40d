"""Logistic regressions, refitted under many sets of weights at once."""

import numpy as np
import torch
from scipy import special

_RIDGE = 0.01  # keeps the coefficients finite where the data is separated
_MAX_DRAWS = 400  # of a mechanism, from which its span is found


def _chances(betas: np.ndarray, x: np.ndarray, offset: np.ndarray | float) -> np.ndarray:
    """Over (sets of coefficients, rows). Torch's sigmoid is several times as fast as SciPy's."""
    return torch.from_numpy(offset + betas @ x.T).sigmoid_().numpy()


def logistic(
    x: np.ndarray,
    t: np.ndarray,
    weights: np.ndarray,
    offset: np.ndarray | float = 0.0,
    ridge: np.ndarray | float = _RIDGE,
) -> np.ndarray:
    """Fitted probabilities for each row of `weights`, of which the others vary about the first.

    The columns of `x` have mean square 1.
    """
    ridge, beta = np.broadcast_to(ridge, x.shape[1]), np.zeros(x.shape[1])
    for _ in range(50):
        p = special.expit(offset + x @ beta)
        curvature = x.T @ (x * (weights[0] * p * (1 - p))[:, None]) + np.diag(ridge)
        step = np.linalg.solve(curvature, x.T @ (weights[0] * (t - p)) - ridge * beta)
        beta += step / np.abs(step).max(initial=1)
        if np.abs(step).max(initial=0) < 1e-12:
            break
    # Reweighting changes the curvature little, so the one matrix serves every draw. Short steps
    # still converge where it is three times as large. Each cuts the error to 0.4, so 25 suffice.
    inverse, betas = np.linalg.inv(curvature), np.tile(beta, (len(weights), 1))
    for _ in range(25):
        residuals = t - _chances(betas, x, offset)
        step = ((weights * residuals) @ x - ridge * betas) @ inverse
        betas += 0.6 * step / np.abs(step).max(1, keepdims=True, initial=1)
        if np.abs(step).max(initial=0) < 1e-4:
            break
    return _chances(betas, x, offset)


def refit_mechanism(
    log_odds: np.ndarray, t: np.ndarray, weights: np.ndarray, extra: np.ndarray
) -> np.ndarray:
    """A mechanism of any form, refitted under each row of `weights`.

    Its posterior draws of the log odds, over (draws, rows), vary in just the directions that its
    parameters can move them. So the refit is a logistic regression on the principal components of
    those draws and on the columns of `extra`, with the posterior mean as offset. For a mechanism
    that is logistic and linear, that is its maximum-likelihood fit.
    """
    log_odds = log_odds[:: -(-len(log_odds) // _MAX_DRAWS)]
    offset = log_odds.mean(0)
    deviations = (log_odds - offset) / np.sqrt(len(log_odds))
    variance = special.expit(offset) * special.expit(-offset)
    # In units of a posterior standard deviation, a parameter that the data decides has an
    # information near 1. The ridge leaves those free, and holds the rest near the posterior mean.
    information, directions = np.linalg.eigh((deviations * variance) @ deviations.T)
    components = deviations.T @ directions[:, information > _RIDGE / 10]
    mean_squares = np.square(components).mean(0)
    x = np.c_[components / np.sqrt(mean_squares), extra]
    ridge = _RIDGE / np.r_[mean_squares, np.ones(extra.shape[1])]
    return logistic(x, t, weights, offset, ridge)
