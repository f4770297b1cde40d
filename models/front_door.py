"""Does smoking cause cancer, if something hidden causes both? The front door.

The shares are Pearl's invented ones (Causality, section 3.3.3), among 8,000 people. Smokers have
far more cancer, yet making everyone smoke would give 45.25% and making nobody smoke 49.75%.
"""

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

# Smokes, has tar in the lungs: how many have no cancer, and how many have it.
COUNTS = {(0, 0): (3420, 380), (1, 0): (20, 180), (0, 1): (190, 10), (1, 1): (570, 3230)}


def load() -> pd.DataFrame:
    rows = [
        (*k, y) for k, own in COUNTS.items() for y, count in enumerate(own) for _ in range(count)
    ]
    return pd.DataFrame(rows, columns=["smokes", "tar", "cancer"])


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


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), **options).abduct()
    seen = world.mean("cancer", by="smokes")
    return {
        "smokers against the rest": seen.sel(smokes=1) - seen.sel(smokes=0),
        "the effect of smoking": cfpp.effect(world, "smokes", "cancer"),
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
