"""Attribution: `python -m benchmarks.root_causes PYTHON`, with DoWhy's `PYTHON`."""

import sys
import time

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import cfpp
from benchmarks.run import call, show

VARIABLES, ROWS, ANOMALIES = 20, 2000, 5
NAMES = [f"x{i}" for i in range(VARIABLES)]


def linear_graph(rng):
    """A chain, so that all reach the last, with a further parent for most."""
    weights = np.diag(rng.uniform(0.6, 1, VARIABLES - 1), -1)
    for child in range(2, VARIABLES):
        weights[child, rng.integers(child - 1)] = rng.uniform(-0.5, 0.5)
    return weights


def model_of(weights):
    def model():
        slopes = pyro.sample("slopes", dist.Normal(torch.zeros(VARIABLES, 3), 5).to_event(2))
        sds = pyro.sample("sds", dist.HalfNormal(torch.full([VARIABLES], 5.0)).to_event(1))
        with cfpp.units():
            values = []
            for i, name in enumerate(NAMES):
                parents = enumerate(np.flatnonzero(weights[i]), 1)
                mean = sum((slopes[i, k] * values[parent] for k, parent in parents), slopes[i, 0])
                values.append(pyro.sample(name, dist.Normal(mean, sds[i])))

    return model


def against_dowhy(python):
    """Both fit linear mechanisms, and are timed on attribution alone, from cold."""
    rng = np.random.default_rng(0)
    weights = linear_graph(rng)
    totals = np.linalg.inv(np.eye(VARIABLES) - weights)
    table = pd.DataFrame(rng.normal(size=(ROWS, VARIABLES)) @ totals.T, columns=NAMES)
    noise = rng.normal(size=(ANOMALIES, VARIABLES))
    noise[range(ANOMALIES), rng.integers(VARIABLES, size=ANOMALIES)] += 8
    anomalies = pd.DataFrame(noise @ totals.T, columns=NAMES)
    fit = cfpp.SCM(model_of(weights)).fit(table, seed=0, progress=False)
    start, world = time.perf_counter(), fit.abduct(anomalies)
    shares = [cfpp.estimands.attribute(world, NAMES[-1], unit) for unit in anomalies.index]
    means = [share.mean(("chain", "draw")).sel(variable=NAMES).values for share in shares]
    ours = {"seconds": time.perf_counter() - start, "shares": np.array(means)}
    arrays = {"table": table.to_numpy(), "anomalies": anomalies.to_numpy(), "edges": weights != 0}
    show("contender", "seconds for an anomaly", "root mean square error of the shares")
    for name, run in (
        ("cfpp", ours),
        ("DoWhy", call("anomalies", "dowhy_shares", arrays, python=python)),
    ):
        error = np.sqrt(np.mean((run["shares"] - noise * totals[-1]) ** 2))
        show(name, run["seconds"] / ANOMALIES, f"{error:.4f}")


if __name__ == "__main__":
    against_dowhy(sys.argv[1])
