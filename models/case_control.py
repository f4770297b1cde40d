"""How much does a solvent raise the risk of a rare cancer?

In this simulated case-control study, a registry recorded half of the cases in a workforce, and 1 in
50 of the others as controls. About half of the table is therefore ill, and a risk ratio taken from
it as it stands would be under 2. The site `recorded` says how the table came about. The answers are
then for the whole workforce, in which the true risk ratio is 3.8.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import cfpp

OF_CASES, OF_CONTROLS = 0.5, 0.02

rng = np.random.default_rng(0)
workers = pd.DataFrame({"age": rng.normal(size=30_000)})
workers["exposed"] = rng.logistic(workers["age"] - 1) > 0
workers["ill"] = rng.logistic(-4 + 1.4 * workers["exposed"] + 0.5 * workers["age"]) > 0
df = workers[rng.random(len(workers)) < np.where(workers["ill"], OF_CASES, OF_CONTROLS)]


def model(age, exposed):
    b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    with cfpp.units():
        ill = pyro.sample("ill", dist.Bernoulli(logits=b[0] + b[1] * exposed + b[2] * age))
        pyro.sample("recorded", dist.Bernoulli(torch.where(ill == 1, OF_CASES, OF_CONTROLS)))


world = cfpp.SCM(model).fit(df, selected="recorded", draws=500, seed=0).abduct()

risk_ratio = cfpp.effect(world, "exposed", "ill", scale="ratio")
print(cfpp.summary(risk_ratio.rename("risk ratio")).round(2))

# The share of all cases that the solvent accounts for: the population attributable fraction.
attributable = 1 - cfpp.contrast(world.do(exposed=0), world, "ill", scale="ratio")
print(cfpp.summary(attributable.rename("attributable share")).round(2))
