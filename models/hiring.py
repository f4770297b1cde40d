"""Is a hiring score fair to a group? `do` and "ignorable given the CV" disagree, even in sign.

The data is simulated. Membership raises the CV by 2, and the panel marks members down by 0.5. So
its whole effect on the score is 1.5, and its effect with the CV held is -0.5.
"""

import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp


def model():
    b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    with cfpp.units():
        member = pyro.sample("member", dist.Bernoulli(0.5))
        cv = pyro.sample("cv", dist.Normal(b[0] * member, 1))
        pyro.sample("score", dist.Normal(b[1] * cv + b[2] * member, 1))


def load(n: int = 2000) -> pd.DataFrame:
    return cfpp.SCM(model).simulate(n, draws=1, seed=0).do(b=[2, 1, -0.5]).to_frame()


def answers(**options) -> dict:
    world = cfpp.SCM(model).fit(load(), **options).abduct()
    blind = cfpp.estimands.fairness(world, "member", lambda table: table["cv"])
    return {
        "do": cfpp.effect(world, "member", "score"),
        "with the CV held": cfpp.effect(world, "member", "score", hold="cv"),
        "gap in a score from the CV alone": blind["gap"],
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
