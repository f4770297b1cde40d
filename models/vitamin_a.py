"""Did vitamin A save the children who took it?

In Sommer and Zeger's (1991) trial in Sumatra, villages were assigned to vitamin A or to nothing,
and a fifth of the assigned children never got it. No control child could get it, so each child is
a complier or a never-taker, and in the control group nobody knows which.
"""

from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

COUNTS = pd.DataFrame(
    [
        (0, 0, 0, 74),
        (0, 0, 1, 11514),
        (1, 0, 0, 34),
        (1, 0, 1, 2385),
        (1, 1, 0, 12),
        (1, 1, 1, 9663),
    ],
    columns=["assigned", "received", "survived", "children"],
)


def load() -> pd.DataFrame:
    return COUNTS.copy()


def model(assigned, exclusion=True):
    share = pyro.sample("share", dist.Uniform(0, 1))
    # Survival, by whether a child is a complier and whether it is assigned.
    survival = pyro.sample("survival", dist.Beta(2, 2).expand([2, 2]).to_event(2))
    with cfpp.units():
        complier = pyro.sample("complier", dist.Bernoulli(share))
        received = pyro.deterministic("received", complier * assigned)
        # Under the exclusion restriction, assignment matters only through what is received.
        arm = received if exclusion else assigned
        pyro.sample("survived", dist.Bernoulli(survival[complier.long(), arm.long()]))


def complier_effect(exclusion: bool = True, **options):
    """Lives saved in each 1,000 compliers."""
    fit = cfpp.SCM(partial(model, exclusion=exclusion)).fit(
        load(), counts="children", target_accept=0.95, **options
    )
    return 1000 * cfpp.effect(fit.abduct(), "assigned", "survived", among={"complier": 1})


if __name__ == "__main__":
    for exclusion in (True, False):
        print(f"exclusion={exclusion}", cfpp.summary(complier_effect(exclusion, seed=0)), sep="\n")
