"""Did a cash transfer buy support for the government? A regression discontinuity.

In Uruguay, households below an income score were paid (Manacorda, Miguel and Vigorito 2011). Least
squares with a parabola on each side gives a jump of 0.093 in support at the cutoff.
"""

import pandas as pd
import pyro
import pyro.distributions as dist
from causaldata import gov_transfers

import cfpp


def load() -> pd.DataFrame:
    raw = gov_transfers.load_pandas().data
    score = raw["Income_Centered"] * 50  # from -1 to 1
    return pd.DataFrame({"score": score, "paid": raw["Participation"], "support": raw["Support"]})


def model(score, paid):
    curves = pyro.sample("curves", dist.Normal(0, 5).expand([2, 3]).to_event(2))
    sd = pyro.sample("sd", dist.HalfNormal(1))
    with cfpp.units():
        level, slope, bend = curves[paid].unbind(-1)
        pyro.sample("support", dist.Normal(level + slope * score + bend * score**2, sd))


def answers(**options) -> dict:
    """The data compares like with like only at the cutoff, so the question is asked there."""
    at_cutoff = cfpp.SCM(model).fit(load(), **options).abduct({"score": 0, "paid": 0}, seed=0)
    return {"at the cutoff": cfpp.effect(at_cutoff, "paid", "support")}


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
