"""Did job training raise earnings, when many people earn nothing?

The National Supported Work experiment (LaLonde 1986; Dehejia and Wahba's sample of 445 men) gave
training at random. In 1978 the trained earned $1,794 more, and 11 more in 100 earned anything.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from causaldata import nsw_mixtape

import cfpp


def load() -> pd.DataFrame:
    raw = nsw_mixtape.load_pandas().data
    return pd.DataFrame({"trained": raw["treat"], "earnings": raw["re78"]})


def model(trained):
    """Each arm has its own chance of no earnings, and its own spread of the rest."""
    with pyro.plate("arm", 2):
        idle = pyro.sample("idle", dist.Beta(1, 1))
        typical = pyro.sample("typical", dist.LogNormal(9, 2))
        shape = pyro.sample("shape", dist.LogNormal(0, 1))
    with cfpp.units():
        pay = dist.Gamma(shape[trained], shape[trained] / typical[trained])
        pyro.sample("earnings", dist.ZeroInflatedDistribution(pay, gate=idle[trained]))


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), **options).abduct()
    anything = pd.Interval(0, np.inf)
    return {
        "dollars": cfpp.effect(world, "trained", "earnings"),
        "share earning": cfpp.effect(world, "trained", "earnings", event=anything),
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
