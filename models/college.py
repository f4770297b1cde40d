"""What does a year of school add to wages, when ability drives both?

Card (1995) used growing up near a college as an instrument. With the controls below, least squares
gives 0.071 in log wages and two-stage least squares 0.124 (Cunningham, Causal Inference: The
Mixtape).
"""

import pyro
import pyro.distributions as dist
from causaldata import close_college

import cfpp

CONTROLS = ["exper", "black", "south", "married", "smsa"]
df = close_college.load_pandas().data.dropna(subset=CONTROLS)


def model(controls, nearc4):
    a = pyro.sample("a", dist.Normal(0, 20).expand([6]).to_event(1))
    b = pyro.sample("b", dist.Normal(0, 10).expand([6]).to_event(1))
    nearness = pyro.sample("nearness", dist.Normal(0, 1))
    per_year = pyro.sample("per_year", dist.Normal(0, 0.5))
    confounding = pyro.sample("confounding", dist.Normal(0, 1))
    sd = pyro.sample("sd", dist.HalfNormal(3).expand([2]).to_event(1))
    with cfpp.units():
        # All that shapes schooling besides the controls and the instrument. It is never observed.
        ability = pyro.sample("ability", dist.Normal(0, 1))
        expected = a[0] + controls @ a[1:] + nearness * nearc4
        years = pyro.deterministic("educ", expected + sd[0] * ability)
        wage = b[0] + controls @ b[1:] + per_year * years + confounding * ability
        pyro.sample("lwage", dist.Normal(wage, sd[1]))


fit = cfpp.SCM(model, columns={"controls": CONTROLS}).fit(df, target_accept=0.95, seed=0)
effect = cfpp.effect(fit.abduct(), "educ", "lwage", values=(12, 13))
print(cfpp.summary(effect.rename("a 13th year")).round(3))
