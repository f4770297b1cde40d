"""The tables that every contender fits. All but NHEFS are simulated."""

import numpy as np
from scipy.special import expit

from benchmarks import nhefs as study


def nhefs():
    table = study.load()
    known = study.covariates(table)
    return {
        "X": known.to_numpy(float),
        "intensity": known["smokeintensity"].to_numpy(float),
        "t": table["qsmk"].to_numpy(float),
        "y": table["wt82_71"].to_numpy(float),
    }


def hierarchical(n=2000, groups=40):
    """Deaths in hospitals, whose effects are partially pooled."""
    rng = np.random.default_rng(1)
    group, x, t = rng.integers(groups, size=n), rng.normal(size=n), rng.random(n) < 0.5
    risk = expit(-1 + 0.6 * rng.normal(size=groups)[group] + 0.8 * x - 0.5 * t)
    return {"group": group, "x": x, "t": t * 1.0, "y": (rng.random(n) < risk) * 1.0}


def latent_class(n=2000):
    """A hidden class that drives both the treatment and the outcome."""
    rng = np.random.default_rng(2)
    x = rng.normal(size=n)
    c = rng.random(n) < expit(x - 0.5)
    t = rng.random(n) < expit(2 * c - 1)
    return {"x": x, "t": t * 1.0, "y": 4 * c + t + 0.5 * x + rng.normal(size=n)}


def unit_latent(n=500):
    """A continuous hidden confounder, with a noisy proxy."""
    rng = np.random.default_rng(3)
    u = rng.normal(size=n)
    t = rng.random(n) < expit(u)
    y = rng.poisson(np.exp(1 + 0.5 * t + 0.5 * u))
    return {"w": u + 0.7 * rng.normal(size=n), "t": t * 1.0, "y": y * 1.0}


TABLES = {f.__name__: f for f in (nhefs, hierarchical, latent_class, unit_latent)}
