"""The `breadth` models in Pyro, fitted by cfpp with its default settings."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from protocol import serve, timed
from pyro_models import normal

import cfpp


def positive(name, *shape):
    return pyro.sample(name, dist.LogNormal(0.0, 1.0).expand(shape).to_event())


def dirichlet_index(X, t):
    b, sigma = normal("b", 2.0, 3), positive("sigma")
    w = pyro.sample("w", dist.Dirichlet(torch.ones(8)))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * (X @ w), sigma))


def correlated_outcomes(x, t):
    b, sigma = normal("b", 2.0, 3, 3), positive("sigma", 3)
    root = sigma[:, None] * pyro.sample("L", dist.LKJCholesky(3, 2.0))
    with cfpp.units():
        mean = b[0] + b[1] * t[:, None] + b[2] * x[:, None]
        pyro.sample("y", dist.MultivariateNormal(mean, scale_tril=root))


def censored_gamma(x, t):
    b, shape = normal("b", 2.0, 3), positive("shape")
    with cfpp.units():
        pyro.sample("y", dist.Gamma(shape, shape / torch.exp(b[0] + b[1] * t + b[2] * x)))


def random_slopes(group, t):
    b, z = normal("b", 2.0, 2), normal("z", 1.0, 30, 2)
    sigma, tau = positive("sigma"), positive("tau", 2)
    own = z @ (tau[:, None] * pyro.sample("L", dist.LKJCholesky(2, 2.0))).T
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + own[group, 0] + (b[1] + own[group, 1]) * t, sigma))


def mixture(t):
    b, sigma, steps = normal("b", 2.0), positive("sigma"), normal("steps", 0.2, 3)
    w = pyro.sample("w", dist.Dirichlet(torch.full([3], 5.0)))
    means = dist.transforms.OrderedTransform()(steps + torch.tensor([-4.0, 1.5, 1.5]))
    with cfpp.units():
        parts = dist.Normal(means + b * t[:, None], sigma)
        pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(w), parts))


def zero_inflated(x, t):
    a, b, size = normal("a", 2.0, 2), normal("b", 2.0, 3), positive("size")
    with cfpp.units():
        logits, gate = b[0] + b[1] * t + b[2] * x - size.log(), a[0] + a[1] * x
        pyro.sample("y", dist.ZeroInflatedNegativeBinomial(size, logits=logits, gate_logits=gate))


def item_response():
    slope, difficulty = normal("log_slope", 0.3, 15).exp(), normal("difficulty", 2.0, 15)
    with cfpp.units():
        ability = pyro.sample("ability", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Bernoulli(logits=slope * ability[:, None] - difficulty).to_event(1))


def hidden_markov():
    a, low, sigma = normal("a", 2.0, 2), normal("low", 1.0), positive("sigma")
    gap = pyro.sample("gap", dist.LogNormal(1.0, 0.3))
    with cfpp.units():
        last = cfpp.lag("state", initial=0)
        state = pyro.sample("state", dist.Bernoulli(logits=a[0] + a[1] * last))
        pyro.sample("y", dist.Normal(low + gap * state, sigma))


def ordinal(x, t):
    b, cuts = normal("b", 2.0, 2), dist.transforms.OrderedTransform()(normal("steps", 1.0, 4))
    with cfpp.units():
        pyro.sample("y", dist.OrderedLogistic(b[0] * t + b[1] * x, cuts))


def random_walk(period, t):
    b, level = normal("b", 2.0, 2), 0.1 * positive("tau") * normal("z", 1.0, 100).cumsum(0)
    with cfpp.units():
        pyro.sample("y", dist.Poisson(torch.exp(b[0] + b[1] * t + level[period])))


def curved_equation(x, t):
    b, sigma = normal("b", 2.0, 3), positive("sigma")
    with cfpp.units():
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        pyro.deterministic("y", b[0] + b[1] * t + b[2] * x + sigma * u + torch.tanh(u))


def gaussian_process(place, t):
    b, z, tau, length = normal("b", 2.0), normal("z", 1.0, 20), positive("tau"), positive("length")
    grid = torch.arange(20.0) / 5
    correlation = torch.exp(-(grid[:, None] - grid).abs() / length)
    field = tau * torch.linalg.cholesky(correlation) @ z
    with cfpp.units():
        pyro.sample("y", dist.Bernoulli(logits=b * t + field[place]))


def as_table(data, problem):
    """The table as an analyst would pass it, and what they would say of it."""
    if problem == "censored_gamma":
        pairs = zip(data["y"], data.pop("is_censored"), strict=True)
        data["y"] = [pd.Interval(y, np.inf) if is_censored else y for y, is_censored in pairs]
        return pd.DataFrame(data), {}
    if problem == "hidden_markov":
        long = pd.DataFrame(data["y"]).stack().rename_axis(["id", "period"]).rename("y")
        return long.reset_index(), {"unit": "id", "time": "period"}
    return data, {}


def nuts(data, problem, settings, seed):
    table, about = as_table(data, problem)
    scm = cfpp.SCM(globals()[problem], **about)
    seconds, fit = timed(lambda: scm.fit(table, seed=int(seed), progress=False))
    return {"seconds": seconds, **{name: draws.values for name, draws in fit.posterior.items()}}


if __name__ == "__main__":
    serve(globals())
