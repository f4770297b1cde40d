"""Did vitamin A save the children who took it?

In Sommer and Zeger's (1991) trial in Sumatra, villages were assigned to vitamin A or to nothing,
and a fifth of the assigned children never got it. No control child could get it, so each child is
a complier or a never-taker, and in the control group nobody knows which. The vitamin saved about
3 in 1,000 compliers. Without the exclusion restriction, the interval includes 0.
"""

from functools import partial

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

df = pd.DataFrame(
    {
        "assigned": [0, 0, 1, 1, 1, 1],
        "received": [0, 0, 0, 0, 1, 1],
        "survived": [0, 1, 0, 1, 0, 1],
        "children": [74, 11514, 34, 2385, 12, 9663],
    }
)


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


if __name__ == "__main__":
    saved_in_1000 = {}
    for exclusion in True, False:
        scm = cfpp.SCM(partial(model, exclusion=exclusion))
        world = scm.fit(df, counts="children", target_accept=0.95, seed=0).abduct()
        effect = cfpp.effect(world, "assigned", "survived", among={"complier": 1})
        saved_in_1000[exclusion] = 1000 * effect
        print(cfpp.summary(saved_in_1000[exclusion].rename(f"exclusion={exclusion}")).round(2))
