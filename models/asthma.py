"""When should asthma treatment be stepped up? Two visits, a rule, and blips. The data is simulated.

The first dose changes the symptoms that decide the second, so no one regression gives the effect of
a plan. The second dose helps only those who still have symptoms, and harms the others.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp


def model():
    a = pyro.sample("a", dist.Normal(0, 2).expand([2]).to_event(1))
    b = pyro.sample("b", dist.Normal(0, 2).expand([2]).to_event(1))
    c = pyro.sample("c", dist.Normal(0, 2).expand([3]).to_event(1))
    with cfpp.units():
        start = pyro.sample("start", dist.Normal(0, 1))
        first = pyro.sample("first", dist.Bernoulli(logits=a[0] * start))
        middle = pyro.sample("middle", dist.Normal(b[0] * start + b[1] * first, 1))
        second = pyro.sample("second", dist.Bernoulli(logits=a[1] * middle))
        pyro.sample("end", dist.Normal(c[0] * middle + c[1] * first + c[2] * second * middle, 1))


def load(n: int = 3000) -> pd.DataFrame:
    people = cfpp.SCM(model).simulate(n, draws=1, seed=0)
    return people.do(a=[1, 1], b=[0.6, -1], c=[0.8, -0.3, -1]).to_frame()


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), **options).abduct()
    never, doses = world.do(first=0, second=0), ["first", "second"]
    as_needed = world.do(first=1, second=lambda v: v["middle"] > 0)
    still_ill = {"middle": pd.Interval(0, np.inf)}
    return {
        "both doses": cfpp.contrast(world.do(first=1, second=1), never, "end"),
        "the second as needed": cfpp.contrast(as_needed, never, "end"),
        "first blip": cfpp.estimands.blip(world, doses, "first", "end"),
        "second blip, if still ill": cfpp.estimands.blip(world, doses, "second", "end", still_ill),
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
