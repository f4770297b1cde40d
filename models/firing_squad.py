"""Would the prisoner have died if one rifleman had held his fire?

This is Pearl's firing squad. The court orders the execution or does not, and both riflemen obey.
The first is also nervous, and one time in ten fires with no order. All we know is that the prisoner
is dead. He would have died anyway with a probability of 10 in 11.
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


world = cfpp.SCM(model).abduct({"dead": 1}, seed=0)

fire_held = world.do(first=0)["dead"]
no_order = world.do(order=0)["dead"]
print(f"Dead had the first held his fire: {fire_held.mean():.2f}")
print(f"Dead had there been no order: {no_order.mean():.2f}")
