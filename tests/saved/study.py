"""The model and data behind the committed files. They must stay as they are."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import cfpp

OPTIONS = {
    "columns": {"X": ["age", "bmi"], "y": "days/ill"},
    "noise": {"arm": cfpp.noise.Quantile()},
}


def model(X, clinic):
    b = pyro.sample("b", dist.Normal(0, 2).expand([2]).to_event(1))
    with pyro.plate("clinics", 2):
        level = pyro.sample("level", dist.Normal(0, 2))
    gains = pyro.param("gains", torch.zeros(3))
    with cfpp.units():
        frailty = pyro.sample("frailty", dist.Normal(0, 1))
        arm = pyro.sample("arm", dist.Categorical(logits=frailty[:, None] * torch.arange(3.0)))
        pyro.sample("y", dist.Normal(level[clinic] + X @ b + gains[arm] + frailty, 1))


def table(n=24):
    rng = np.random.default_rng(0)
    arms = pd.Categorical.from_codes(np.arange(n) % 4 - 1, ["none", "low", "high"], True)
    days = [pd.Interval(2, np.inf), None, *rng.normal(size=n - 2)]
    columns = {"age": rng.normal(size=n), "bmi": pd.array(np.arange(n) % 3, "Int64"), "arm": arms}
    columns |= {"clinic": ["east", "west"] * (n // 2), "days/ill": days, "notes": "private"}
    return pd.DataFrame(columns, pd.Index([f"p{i}" for i in range(n)], name="patient"))


def answers(fit):
    world, new = fit.abduct(), table(6).iloc[2:].assign(age=0.5)
    return {
        "b": fit.posterior["b"],
        "y": world.do(arm="high")["y"],
        "arm": world["arm"],
        "effect": cfpp.effect(world, "arm", "y", values=("none", "high"), by="clinic"),
        "simulated": fit.simulate(seed=3)["y"],
        "new": fit.abduct(new, seed=2, method="svi")["frailty"],
    }
