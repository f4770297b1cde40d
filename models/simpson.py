"""Which operation is better for kidney stones? Simpson's paradox.

In Charig and others' (1986) series, open surgery did worse overall, and better for small stones and
for large ones. Surgeons chose it for the large stones, so the answer by size is the causal one.
"""

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

# Large stone, open surgery: the failures and the successes.
COUNTS = {(0, 1): (6, 81), (0, 0): (36, 234), (1, 1): (71, 192), (1, 0): (25, 55)}


def load() -> pd.DataFrame:
    rows = [
        (*k, y) for k, own in COUNTS.items() for y, count in enumerate(own) for _ in range(count)
    ]
    return pd.DataFrame(rows, columns=["large", "open", "cured"])


def model(large):
    choice = pyro.sample("choice", dist.Beta(1, 1).expand([2]).to_event(1))
    cure = pyro.sample("cure", dist.Beta(1, 1).expand([2, 2]).to_event(2))
    with cfpp.units():
        opened = pyro.sample("open", dist.Bernoulli(choice[large]))
        pyro.sample("cured", dist.Bernoulli(cure[large, opened.long()]))


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), **options).abduct()
    seen = world.mean("cured", by="open")
    return {
        "as it looks": seen.sel(open=1) - seen.sel(open=0),
        "the effect": cfpp.effect(world, "open", "cured"),
        "by size": cfpp.effect(world, "open", "cured", by="large"),
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
