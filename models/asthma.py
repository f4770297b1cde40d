"""When should asthma treatment be stepped up? A long table, a rule, and blips. It is simulated.

A dose changes the symptoms that decide the next one, so no one regression gives the effect of a
plan. A dose helps most where symptoms are worst, and harms those who have next to none.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp


def model():
    a = pyro.sample("a", dist.Normal(0, 2))
    b = pyro.sample("b", dist.Normal(0, 2).expand([3]).to_event(1))
    with cfpp.units():
        before, dosed = cfpp.lag("symptoms"), cfpp.lag("dose")  # so the first visit's are given
        mean = b[0] * before + dosed * (b[1] + b[2] * before)
        symptoms = pyro.sample("symptoms", dist.Normal(mean, 1))
        pyro.sample("dose", dist.Bernoulli(logits=a * symptoms))


SCM = cfpp.SCM(model, unit="patient", time="visit")


def load(n: int = 3000) -> pd.DataFrame:
    visits = pd.MultiIndex.from_product([range(n), range(3)], names=["patient", "visit"])
    table = pd.DataFrame({"symptoms": np.random.default_rng(0).normal(size=3 * n)}, visits)
    return SCM.simulate(table, draws=1, seed=0).do(a=1, b=[0.6, -0.5, -0.5]).to_frame()


def answers(**options) -> dict:
    world = SCM.fit(load(), **options).abduct()
    never, as_needed = world.do(dose=0), world.do(dose=lambda v: v["symptoms"] > 0)
    still_ill = {"symptoms": pd.Interval(0, np.inf)}
    curves = {
        "always": cfpp.effect(world, "dose", "symptoms"),
        "as needed": cfpp.contrast(as_needed, never, "symptoms"),
        "first blip": cfpp.estimands.blip(world, "dose", 0, "symptoms"),
        "second blip, if still ill": cfpp.estimands.blip(world, "dose", 1, "symptoms", still_ill),
    }
    return {question: curve.sel(time=2) for question, curve in curves.items()}


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
