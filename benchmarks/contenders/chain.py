"""Eight nonlinear mechanisms in a chain. Each has three parameters, drawn from a posterior."""

import pyro
import pyro.distributions as dist
import torch

SCALE = 0.5


def mean(b, last, x):
    return b[..., 0] * torch.tanh(last) + b[..., 1] * torch.sin(x * last) + b[..., 2]


def model(x, steps=8):
    b = [pyro.sample(f"b{i}", dist.Normal(0.7, 0.2).expand([3]).to_event(1)) for i in range(steps)]
    with pyro.plate("rows", len(x), dim=-1):
        last = pyro.sample("t", dist.Normal(x, 1.0))
        for i in range(steps):
            last = pyro.sample(f"y{i}", dist.Normal(mean(b[i], last, x), SCALE))
    return last
