"""Did job training raise earnings, and could we have told without an experiment?

The National Supported Work experiment gave training at random (LaLonde 1986). In Dehejia and
Wahba's (1999) sample of 445 men, the trained earned $1,794 more in 1978, and 11 more in 100 earned
anything at all.

LaLonde then replaced the control group with 15,992 men from the Current Population Survey. Few of
them resemble the trained men, who earned $8,498 less than they did. A flexible model finds a gain
of about $1,550, with a 90% interval from $450 to $2,650. With the family `hurdle_gamma` it finds
about $400 less. No method can tell from this table that nothing else confounds it.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from causaldata import cps_mixtape, nsw_mixtape

import cfpp

names = {"treat": "trained", "re78": "earnings"}
experiment = nsw_mixtape.load_pandas().data.rename(columns=names)
survey = cps_mixtape.load_pandas().data.rename(columns=names)


def model(trained):
    """Each arm has its own chance of no earnings, and its own spread of the rest."""
    with pyro.plate("arm", 2):
        idle = pyro.sample("idle", dist.Beta(1, 1))
        typical = pyro.sample("typical", dist.LogNormal(9, 2))
        shape = pyro.sample("shape", dist.LogNormal(0, 1))
    with cfpp.units():
        pay = dist.Gamma(shape[trained], shape[trained] / typical[trained])
        pyro.sample("earnings", dist.ZeroInflatedDistribution(pay, gate=idle[trained]))


world = cfpp.SCM(model).fit(experiment, seed=0).abduct()
dollars = cfpp.effect(world, "trained", "earnings")
share_earning = cfpp.effect(world, "trained", "earnings", event=pd.Interval(0, np.inf))
print(cfpp.summary(dollars.rename("in the experiment")).round(2))
print(cfpp.summary(share_earning.rename("share who earn anything")).round(2))

df = pd.concat([experiment[experiment["trained"] == 1], survey], ignore_index=True)
covariates = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
edges = [("trained", "earnings")]
edges += [(covariate, effect) for covariate in covariates for effect in ("trained", "earnings")]
fit = cfpp.SCM.from_graph(edges, df, treatments=["trained"]).fit(df, draws=100, seed=0)
against_survey = cfpp.effect(fit.abduct(), "trained", "earnings", among="treated")
print(cfpp.summary(against_survey.rename("against the survey")).round(2))
