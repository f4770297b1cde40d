"""Does tutoring raise the scores of the pupils who go to it?

In this simulated cluster trial, whole schools were assigned to offer tutoring, and only some of
their pupils went. It adds 0.8 to a score. Pupils who would go score higher anyway, and schools
differ both in their scores and in how many would go. Nobody could go in a control school, so there
it is not known who would have.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

SCHOOLS, PUPILS = 40, 25

rng = np.random.default_rng(0)
place = np.repeat(np.arange(SCHOOLS), PUPILS)
would_go = rng.logistic(rng.normal(0.4, 0.7, SCHOOLS)[place]) > 0
df = pd.DataFrame({"school": [f"S{i:02}" for i in place], "offered": place % 2})
df["went"] = df["offered"] * would_go
df["score"] = rng.normal(would_go + 0.8 * df["went"] + rng.normal(0, 0.4, SCHOOLS)[place], 1)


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


world = cfpp.SCM(model).fit(df, target_accept=0.9, seed=0).abduct()

of_the_offer = cfpp.effect(world, "offered", "score")
print(cfpp.summary(of_the_offer.rename("effect of the offer")).round(2))

compliers = cfpp.principal_strata(world, "offered", "went", "score").sel(stratum="complier")
print("Those who would go:")
print(cfpp.summary(compliers[["share", "effect"]]).round(2))
