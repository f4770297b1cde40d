"""Did making people choose raise organ donation?

California changed its sign-up form in the third quarter of 2011 (Kessler and Roth 2014). A
difference in differences, by least squares with state and quarter effects, gives a change of
-0.0225 in the sign-up rate.

A state's quarters are not independent. With one treated state `cluster="State"` cannot allow for
that, and says so. The model therefore has a term for it, which the other states measure.
"""

import pyro
import pyro.distributions as dist
from causaldata import organ_donations

import cfpp

df = organ_donations.load_pandas().data
df["late"] = df["Quarter_Num"] > 3
df["changed"] = (df["State"] == "California") & df["late"]


def model(State, Quarter, late, changed):
    """Without the change, states move alike between quarters, but for a chance drift of each."""
    spread = pyro.sample("spread", dist.HalfNormal(0.1))
    with cfpp.groups("State"):
        level = pyro.sample("level", dist.Normal(0.4, 0.5))
        drift = pyro.sample("drift", dist.Normal(0, 1))
    with cfpp.groups("Quarter"):
        trend = pyro.sample("trend", dist.Normal(0, 0.1))
    shift = pyro.sample("shift", dist.Normal(0, 0.5))
    sd = pyro.sample("sd", dist.HalfNormal(0.1))
    with cfpp.units():
        usual = level[State] + trend[Quarter] + spread * drift[State] * (late - 0.5)
        pyro.sample("Rate", dist.Normal(usual + shift * changed, sd))


world = cfpp.SCM(model).fit(df, seed=0).abduct()
effect = cfpp.effect(world, "changed", "Rate", among="treated", target="sample")
print(cfpp.summary(effect.rename("in California")).round(3))
