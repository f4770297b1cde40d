"""Does a vaccine protect the partner too? The data is simulated.

One person's vaccine reaches the other's risk, so the unit is the couple, and each site is a pair.
"""

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

COLUMNS = {"vaccinated": ["vaccinated_a", "vaccinated_b"], "ill": ["ill_a", "ill_b"]}


def model():
    b = pyro.sample("b", dist.Normal(0, 2).expand([3]).to_event(1))
    with cfpp.units():
        vaccinated = pyro.sample("vaccinated", dist.Bernoulli(0.5).expand([2]).to_event(1))
        risk = b[0] + b[1] * vaccinated + b[2] * vaccinated.flip(-1)
        pyro.sample("ill", dist.Bernoulli(logits=risk).to_event(1))


def load(n: int = 3000) -> pd.DataFrame:
    return cfpp.SCM(model, COLUMNS).simulate(n, draws=1, seed=0).do(b=[0, -2, -0.7]).to_frame()


def answers(**options) -> dict:
    world = cfpp.SCM(model, COLUMNS).fit(load(), **options).abduct()
    found = cfpp.estimands.spillover(world, "vaccinated", "ill")
    return {
        "one's own vaccine": found["direct"].sel(coverage=0),
        "the partner's": found["spillover"],
        "both": found["overall"],
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
