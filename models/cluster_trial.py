"""Does tutoring raise the scores of the pupils who go to it? A cluster trial, simulated.

Whole schools were assigned to offer tutoring, and only some of their pupils went. Pupils who would
go score higher anyway, and schools differ both in their scores and in how many would go. Nobody
could go in a control school, so there it is not known who would have.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

SCHOOLS, PUPILS = 40, 25


def load() -> pd.DataFrame:
    rng = np.random.default_rng(0)
    school = np.repeat(np.arange(SCHOOLS), PUPILS)
    offered = school % 2
    keen = rng.logistic(rng.normal(0.4, 0.7, SCHOOLS)[school]) > 0
    went = offered * keen
    score = rng.normal(1.0 * keen + 0.8 * went + rng.normal(0, 0.4, SCHOOLS)[school], 1)
    names = [f"S{i:02}" for i in school]
    return pd.DataFrame({"school": names, "offered": offered, "went": went, "score": score})


def model(school):
    uptake = pyro.sample("uptake", dist.Normal(0, 2))
    b = pyro.sample("b", dist.Normal(0, 3).expand([3]).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(1).expand([2]).to_event(1))
    sd = pyro.sample("sd", dist.HalfNormal(2))
    with cfpp.groups("school"):
        offered = pyro.sample("offered", dist.Bernoulli(0.5))
        ethos = pyro.sample("ethos", dist.Normal(0, 1))
        quality = pyro.sample("quality", dist.Normal(0, 1))
    with cfpp.units():
        keen = pyro.sample("keen", dist.Bernoulli(logits=uptake + spread[0] * ethos[school]))
        went = pyro.deterministic("went", keen * offered[school])
        mean = b[0] + b[1] * keen + b[2] * went + spread[1] * quality[school]
        pyro.sample("score", dist.Normal(mean, sd))


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), target_accept=0.9, **options).abduct()
    strata = cfpp.principal_strata(world, "offered", "went", "score").sel(stratum="complier")
    return {
        "effect of the offer": cfpp.effect(world, "offered", "score"),
        "share who would go": strata["share"],
        "effect on those who would go": strata["effect"],
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
