"""Simulated tables for a dozen common kinds of model."""

import numpy as np
from scipy.special import expit


def _design(seed, n):
    """A generator, a covariate and a treatment."""
    rng = np.random.default_rng(seed)
    return rng, rng.normal(size=n), (rng.random(n) < 0.5) * 1.0


def dirichlet_index(n=1000):
    """Eight exposures act through one weighted sum."""
    rng, _, t = _design(1, n)
    exposures = rng.normal(size=(n, 8))
    y = 1 + t + 2 * exposures @ (np.arange(1, 9) / 36) + rng.normal(size=n)
    return {"X": exposures, "t": t, "y": y}


def correlated_outcomes(n=1000):
    rng, x, t = _design(2, n)
    noise = rng.multivariate_normal(np.zeros(3), 0.5 + 0.5 * np.eye(3), n)
    return {"x": x, "t": t, "y": np.c_[np.ones(n), t, x] @ rng.normal(size=(3, 3)) + noise}


def censored_gamma(n=1000):
    """About a third of the times are known only to be over `y`."""
    rng, x, t = _design(3, n)
    time, limit = rng.gamma(2.5, np.exp(0.5 * t + 0.3 * x) / 2.5), rng.uniform(0, 4, n)
    return {"x": x, "t": t, "y": np.minimum(time, limit), "is_censored": time > limit}


def random_slopes(n=2000, groups=30):
    rng, _, t = _design(4, n)
    group = rng.integers(groups, size=n)
    own = rng.multivariate_normal([0, 0], [[0.25, 0.1], [0.1, 0.16]], groups)[group]
    return {"group": group, "t": t, "y": 1 + t + own[:, 0] + own[:, 1] * t + 2 * rng.normal(size=n)}


def mixture(n=1000):
    rng, _, t = _design(5, n)
    return {"t": t, "y": rng.choice([-4, 0, 4], n, p=[0.3, 0.5, 0.2]) + t + rng.normal(size=n)}


def zero_inflated(n=2000):
    rng, x, t = _design(6, n)
    counts = rng.poisson(rng.gamma(3, np.exp(1.2 + 0.4 * t + 0.3 * x) / 3))
    return {"x": x, "t": t, "y": counts * (rng.random(n) > expit(x / 2 - 1)) * 1.0}


def item_response(n=300, items=15):
    rng = np.random.default_rng(7)
    logits = rng.lognormal(0, 0.3, items) * rng.normal(size=(n, 1)) - rng.normal(size=items)
    return {"y": (rng.random((n, items)) < expit(logits)) * 1.0}


def hidden_markov(n=50, periods=20):
    """Over (units, periods). Every unit starts after a period in state 0."""
    rng, state, columns = np.random.default_rng(8), np.zeros(n), []
    for _ in range(periods):
        state = (rng.random(n) < expit(-1.5 + 3 * state)) * 1.0
        columns.append(3 * state + rng.normal(size=n))
    return {"y": np.stack(columns, 1)}


def ordinal(n=2000):
    rng, x, t = _design(9, n)
    grade = np.searchsorted([-1.5, -0.3, 0.7, 2], t + x / 2 + rng.logistic(size=n))
    return {"x": x, "t": t, "y": grade}


def random_walk(n=1000, periods=100):
    rng, _, t = _design(10, n)
    period, level = np.arange(n) % periods, np.cumsum(0.1 * rng.normal(size=periods))
    return {"period": period, "t": t, "y": rng.poisson(np.exp(level[period] + t / 2)) * 1.0}


def curved_equation(n=1000):
    """The noise enters through a function with no closed inverse."""
    rng, x, t = _design(11, n)
    u = rng.normal(size=n)
    return {"x": x, "t": t, "y": 1 + t + x / 2 + u + np.tanh(u)}


def gaussian_process(n=400, places=20):
    rng, _, t = _design(12, n)
    place = np.arange(n) % places
    return {"place": place, "t": t, "y": (rng.random(n) < expit(np.sin(place / 3) + t)) * 1.0}


TABLES = {
    table.__name__: table
    for table in (
        *(dirichlet_index, correlated_outcomes, censored_gamma, random_slopes, mixture),
        *(zero_inflated, item_response, hidden_markov, ordinal, random_walk, curved_equation),
        gaussian_process,
    )
}
