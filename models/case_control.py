"""How much does a solvent raise the risk of a rare cancer? A case-control study, simulated.

A registry recorded half of the cases in a workforce, and 1 in 50 of the others as controls. About
half of the table is therefore ill, and a risk ratio taken from it as it stands is far too small.
The site `recorded` says how the table came about, and the answers are then for the whole workforce.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import cfpp

OF_CASES, OF_CONTROLS = 0.5, 0.02


def load(workers: int = 30_000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    age = rng.normal(size=workers)
    exposed = rng.logistic(age - 1) > 0
    ill = rng.logistic(-4 + 1.4 * exposed + 0.5 * age) > 0
    recorded = rng.random(workers) < np.where(ill, OF_CASES, OF_CONTROLS)
    return pd.DataFrame({"age": age, "exposed": exposed, "ill": ill})[recorded]


def model(age, exposed):
    b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    with cfpp.units():
        ill = pyro.sample("ill", dist.Bernoulli(logits=b[0] + b[1] * exposed + b[2] * age))
        pyro.sample("recorded", dist.Bernoulli(torch.where(ill == 1, OF_CASES, OF_CONTROLS)))


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), selected="recorded", **options).abduct()
    removed = cfpp.contrast(world.do(exposed=0), world, "ill", scale="ratio")
    return {
        "risk ratio": cfpp.effect(world, "exposed", "ill", scale="ratio"),
        "share of cases that the solvent accounts for": 1 - removed,
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
