"""Which operation is better for kidney stones?

In Charig and others' (1986) series, open surgery did worse overall, but better for small stones and
better for large ones. That is Simpson's paradox. Surgeons chose it for the large stones, so the
answer by size is the causal one: open surgery cures about 5 more in 100.
"""

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

df = pd.DataFrame(
    {
        "large": [0, 0, 0, 0, 1, 1, 1, 1],
        "open": [0, 0, 1, 1, 0, 0, 1, 1],
        "cured": [0, 1, 0, 1, 0, 1, 0, 1],
        "patients": [36, 234, 6, 81, 25, 55, 71, 192],
    }
)


def model(large):
    choice = pyro.sample("choice", dist.Beta(1, 1).expand([2]).to_event(1))
    cure = pyro.sample("cure", dist.Beta(1, 1).expand([2, 2]).to_event(2))
    with cfpp.units():
        opened = pyro.sample("open", dist.Bernoulli(choice[large]))
        pyro.sample("cured", dist.Bernoulli(cure[large, opened.long()]))


world = cfpp.SCM(model).fit(df, counts="patients", seed=0).abduct()

as_seen = world.mean("cured", by="open")
print(cfpp.summary(as_seen).round(3))
by_size = cfpp.effect(world, "open", "cured", by="large")
print(cfpp.summary(by_size).round(3))
effect = cfpp.effect(world, "open", "cured")
print(cfpp.summary(effect).round(3))
