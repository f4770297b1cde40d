"""Would the prisoner have died if one rifleman had held his fire? Pearl's firing squad.

The court orders the execution or does not, and both riflemen obey. The first is also nervous, and
one time in ten fires with no order. All we know is that the prisoner is dead.
"""

import pyro
import pyro.distributions as dist
import torch

import cfpp


def model():
    order = pyro.sample("order", dist.Bernoulli(0.5))
    nervous = pyro.sample("nervous", dist.Bernoulli(0.1))
    first = pyro.deterministic("first", torch.maximum(order, nervous))
    second = pyro.deterministic("second", order)
    pyro.deterministic("dead", torch.maximum(first, second))


def answers(**options) -> dict:
    world = cfpp.SCM(model).abduct({"dead": 1}, **options)
    return {
        "dead had the first held his fire": world.do(first=0)["dead"],
        "dead had there been no order": world.do(order=0)["dead"],
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
