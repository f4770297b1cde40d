"""The model and data behind the committed file of format 2. They must stay as they are."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

DESIGN = {"counts": "n", "weights": "w", "cluster": "ward", "selected": "recorded"}


def model(ward, x):
    b = pyro.sample("b", dist.Normal(0, 1).expand([3]).to_event(1))
    with cfpp.groups("ward"):
        u = pyro.sample("u", dist.Normal(0, 0.5))
        t = pyro.sample("t", dist.Bernoulli(0.5))
    with cfpp.units():
        y = pyro.sample("y", dist.Bernoulli(logits=b[0] + b[1] * t[ward] + b[2] * x + u[ward]))
        pyro.sample("recorded", dist.Bernoulli(0.3 + 0.6 * y))


def table():
    row = np.arange(48)
    columns = {"ward": 100 + row // 4, "t": row // 4 % 2, "x": row // 2 % 2, "y": row % 2}
    return pd.DataFrame(columns).assign(n=row * 7 % 5, w=1 + row % 3, notes="private")


def answers(fit):
    world = fit.abduct()
    return {
        "b": fit.posterior["b"],
        "effect": cfpp.effect(world, "t", "y"),
        "among the selected": world.do(t=1).mean("y", target="sample"),
        "new ward": fit.simulate(pd.DataFrame({"ward": [7], "x": 1}), seed=3)["u"].sel(ward=7),
    }
