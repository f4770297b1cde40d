"""Nonlinear mechanisms in a chain, each with three parameters."""

import pyro
import pyro.distributions as dist
import torch

SCALE = 0.5
FAMILIES = {
    "Normal": lambda eta: dist.Normal(eta, SCALE),
    "Bernoulli": lambda eta: dist.Bernoulli(logits=eta - 1),
    "Poisson": lambda eta: dist.Poisson(eta.exp()),
    "NegativeBinomial": lambda eta: dist.NegativeBinomial(5.0, logits=eta - 1.5),
    "Gamma": lambda eta: dist.Gamma(1 + eta.exp(), 2.0),  # a moving shape, which is the hard case
}


def predictor(b, last, x):
    return b[..., 0] * torch.tanh(last) + b[..., 1] * torch.sin(x * last) + b[..., 2]


def model(x, family="Normal", steps=8):
    b = [pyro.sample(f"b{i}", dist.Normal(0.7, 0.1).expand([3]).to_event(1)) for i in range(steps)]
    with pyro.plate("rows", len(x)):
        last = pyro.sample("t", dist.Normal(x, 1.0))
        for i in range(steps):
            last = pyro.sample(f"y{i}", FAMILIES[family](predictor(b[i], last, x)))
