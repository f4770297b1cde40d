"""How much of a drug's effect on strokes comes from lowering blood pressure? The data is simulated.

Age raises both the pressure and the risk, so it confounds the mediator even in a trial.
"""

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp


def model():
    a = pyro.sample("a", dist.Normal(0, 20).expand([2]).to_event(1))
    b = pyro.sample("b", dist.Normal(0, 2).expand([4]).to_event(1))
    with cfpp.units():
        age = (pyro.sample("age", dist.Normal(65, 10)) - 65) / 10
        drug = pyro.sample("drug", dist.Bernoulli(0.5))
        pressure = pyro.sample("pressure", dist.Normal(150 + a[0] * drug + a[1] * age, 10))
        risk = b[0] + b[1] * drug + b[2] * (pressure - 150) / 10 + b[3] * age
        pyro.sample("stroke", dist.Bernoulli(logits=risk))


def load(n: int = 4000) -> pd.DataFrame:
    people = cfpp.SCM(model).simulate(n, draws=1, seed=0)
    return people.do(a=[-15, 5], b=[-1, -0.3, 0.7, 0.4]).to_frame()


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), **options).abduct()
    found = cfpp.mediation(world, "drug", "pressure", "stroke")
    return {name: found[name] for name in ("total", "natural_direct", "natural_indirect")}


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
