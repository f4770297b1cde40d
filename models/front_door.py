"""Does smoking cause cancer, if something hidden causes both?

The front-door criterion gives the answer, as smoking acts only through tar. The shares are Pearl's
invented ones (Causality, section 3.3.3), among 8,000 people. Smokers have far more cancer. Yet
45.25% would have it if everyone smoked, and 49.75% if nobody did.
"""

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

df = pd.DataFrame(
    {
        "smokes": [0, 0, 1, 1, 0, 0, 1, 1],
        "tar": [0, 0, 0, 0, 1, 1, 1, 1],
        "cancer": [0, 1, 0, 1, 0, 1, 0, 1],
        "people": [3420, 380, 20, 180, 190, 10, 570, 3230],
    }
)


def model():
    share = pyro.sample("share", dist.Beta(1, 1))
    tarring = pyro.sample("tarring", dist.Beta(1, 1).expand([2]).to_event(1))
    risk = pyro.sample("risk", dist.Beta(1, 1).expand([2, 2]).to_event(2))
    with cfpp.units():
        # Whatever makes a person smoke may cause cancer too, but it causes tar only by smoking.
        inclined = pyro.sample("inclined", dist.Bernoulli(share))
        smokes = pyro.deterministic("smokes", inclined)
        tar = pyro.sample("tar", dist.Bernoulli(tarring[smokes.long()]))
        pyro.sample("cancer", dist.Bernoulli(risk[inclined.long(), tar.long()]))


world = cfpp.SCM(model).fit(df, counts="people", seed=0).abduct()

as_seen = world.mean("cancer", by="smokes")
print(cfpp.summary(as_seen).round(3))
effect = cfpp.effect(world, "smokes", "cancer")
print(cfpp.summary(effect).round(3))
