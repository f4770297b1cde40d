"""Did making people choose raise organ donation? A difference in differences.

California changed its sign-up form in the third quarter of 2011 (Kessler and Roth 2014). Least
squares with state and quarter effects gives a change of -0.0225 in the sign-up rate.
"""

import pandas as pd
import pyro
import pyro.distributions as dist
from causaldata import organ_donations

import cfpp


def load() -> pd.DataFrame:
    raw = organ_donations.load_pandas().data
    return raw.assign(changed=(raw["State"] == "California") & (raw["Quarter_Num"] > 3))


def model(State, Quarter, changed):
    """The trends are parallel: without the change, every state moves alike between quarters."""
    with pyro.plate("states", 27):
        level = pyro.sample("level", dist.Normal(0.4, 0.5))
    with pyro.plate("quarters", 6):
        trend = pyro.sample("trend", dist.Normal(0, 0.1))
    shift = pyro.sample("shift", dist.Normal(0, 0.5))
    sd = pyro.sample("sd", dist.HalfNormal(0.1))
    with cfpp.units():
        pyro.sample("Rate", dist.Normal(level[State] + trend[Quarter] + shift * changed, sd))


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), **options).abduct()
    return {"in California": cfpp.effect(world, "changed", "Rate", among="treated")}


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
