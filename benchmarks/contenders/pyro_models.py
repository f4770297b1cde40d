"""The models that cfpp and Pyro both fit, unchanged."""

import pyro
import pyro.distributions as dist
import torch


def normal(name, sd, *shape):
    return pyro.sample(name, dist.Normal(0.0, sd).expand(shape).to_event())


def nhefs(X, intensity, t=None, y=None):
    k = X.shape[-1]
    a0, a = normal("a0", 2.5), normal("a", 1.0, k)
    b0, b, gain = normal("b0", 10.0), normal("b", 5.0, k), normal("gain", 10.0, 2)
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("rows", len(X)):
        t = pyro.sample("t", dist.Bernoulli(logits=a0 + X @ a), obs=t)
        mean = b0 + X @ b + t * (gain[0] + gain[1] * intensity)
        pyro.sample("y", dist.Normal(mean, sigma), obs=y)


def nhefs_guide(X, intensity, t=None, y=None):
    k = X.shape[-1]
    for name, shape in {
        "a0": (),
        "a": (k,),
        "b0": (),
        "b": (k,),
        "gain": (2,),
        "sigma": (),
    }.items():
        loc = pyro.param(f"{name} loc", torch.zeros(shape))
        scale = pyro.param(f"{name} scale", torch.full(shape, 0.1), dist.constraints.positive)
        family = dist.LogNormal if name == "sigma" else dist.Normal
        pyro.sample(name, family(loc, scale).to_event())


def hierarchical(group, x, t, y=None):
    b, z = normal("b", 2.0, 3), normal("z", 1.0, 40)
    tau = pyro.sample("tau", dist.HalfNormal(1.0))
    with pyro.plate("rows", len(x)):
        pyro.sample("y", dist.Bernoulli(logits=b[0] + tau * z[group] + b[1] * x + b[2] * t), obs=y)


def latent_class(x, t=None, y=None):
    a, b = normal("a", 2.0, 4), normal("b", 2.0, 3)
    gap = pyro.sample("gap", dist.LogNormal(1.0, 0.5))
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0))
    with pyro.plate("rows", len(x)):
        c = pyro.sample("c", dist.Bernoulli(logits=a[0] + a[1] * x))
        t = pyro.sample("t", dist.Bernoulli(logits=a[2] + a[3] * c), obs=t)
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x + gap * c, sigma), obs=y)


def unit_latent(w, t=None, y=None):
    a, b = normal("a", 2.0, 2), normal("b", 1.0, 3)
    with pyro.plate("rows", len(w)):
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        pyro.sample("w", dist.Normal(u, 0.7), obs=w)
        t = pyro.sample("t", dist.Bernoulli(logits=a[0] + a[1] * u), obs=t)
        pyro.sample("y", dist.Poisson(torch.exp(b[0] + b[1] * t + b[2] * u)), obs=y)
