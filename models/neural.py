"""What does a treatment do to costs, if we do not know the form of the mechanism?

A neural network gives the cost its centre, and a normalising flow gives it its shape. The data is
simulated. A hidden frailty, seen only through a noisy marker, drives both the treatment and a
skewed cost. The guide is amortised: a second network reads each unit's frailty from its evidence,
trains on minibatches, and serves people whom it has never seen.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.distributions.transforms import Spline

import cfpp


def cost(frailty, treated, luck):
    """The true mechanism."""
    return np.logaddexp(0, frailty + np.sin(frailty) - treated + 0.5 * luck + 1)


rng = np.random.default_rng(0)
frailty, blur, luck = rng.normal(size=(3, 3000))
df = pd.DataFrame({"marker": frailty + 0.3 * blur, "treated": rng.logistic(frailty) > 0})
df["cost"] = cost(frailty, df["treated"], luck)


class Model:
    def __init__(self):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            layers = torch.nn.Linear(2, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1)
            self.centre, self.flow = torch.nn.Sequential(*layers), Spline(1, count_bins=4, bound=4)

    def __call__(self):
        pyro.module("centre", self.centre)
        pyro.module("flow", self.flow)
        leaning = pyro.sample("leaning", dist.Normal(0, 2))
        sd = pyro.sample("sd", dist.HalfNormal(1))
        with cfpp.units():
            frailty = pyro.sample("frailty", dist.Normal(0, 1))
            pyro.sample("marker", dist.Normal(frailty, 0.3))
            treated = pyro.sample("treated", dist.Bernoulli(logits=leaning * frailty))
            centre = self.centre(torch.stack([frailty, treated], -1))
            shaped = dist.TransformedDistribution(dist.Normal(centre, sd).to_event(1), [self.flow])
            pyro.sample("cost", shaped)


# The flow works on vectors, so the cost is read as a vector of one column.
scm = cfpp.SCM(Model(), columns={"cost": ["cost"]})
# With thousands of latents a guide is never an exact match, and the fit warns of that.
fit = scm.fit(df, method="svi", guide="amortised", draws=100, seed=0)
average = cfpp.effect(fit.abduct(), "treated", "cost").squeeze()
print(cfpp.summary(average.rename("average effect")).round(2))

newcomer = fit.abduct({"marker": 1.0, "treated": 0, "cost": 2.5}, method="svi", seed=0)
for_newcomer = cfpp.effect(newcomer, "treated", "cost").squeeze()
print(cfpp.summary(for_newcomer.rename("for someone new")).round(2))
