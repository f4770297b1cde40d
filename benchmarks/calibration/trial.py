"""A trial with non-compliance and a mediator. The true values come from quadrature."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import special

import cfpp

ROWS, RARE = 300, 0.07
# Prior means and standard deviations. Assignment is sure to raise uptake, so there are compliers.
PRIORS = {
    "a": ([-1.0, 2.5, 0.0], [0.5, 0.4, 0.7]),
    "c": ([0.0] * 3, [1.0] * 3),
    "b": ([0.0] * 6, [1.0] * 6),
    "e": ([0.0] * 3, [0.7] * 3),
    "log_sd": ([0.0] * 2, [0.3] * 2),
}


def uptake(p, x, z):
    return p["a"][0] + p["a"][1] * z + p["a"][2] * x


def mediator(p, x, d):
    return p["c"][0] + p["c"][1] * d + p["c"][2] * x


def outcome(p, x, rare, d, m):
    b = p["b"]
    return b[0] + b[1] * x + b[2] * m + d * (b[3] + b[4] * x + b[5] * rare)


def event(p, x, d):
    return p["e"][0] + p["e"][1] * d + p["e"][2] * x


def model(x, rare, z):
    p = {
        k: pyro.sample(k, dist.Normal(*map(torch.tensor, prior)).to_event(1))
        for k, prior in PRIORS.items()
    }
    with cfpp.units():
        d = pyro.sample("d", dist.Bernoulli(logits=uptake(p, x, z)))
        m = pyro.sample("m", dist.Normal(mediator(p, x, d), p["log_sd"][0].exp()))
        pyro.sample("y", dist.Normal(outcome(p, x, rare, d, m), p["log_sd"][1].exp()))
        pyro.sample("event", dist.Bernoulli(logits=event(p, x, d)))


def simulate(rng):
    """A table, and the true answers."""
    p = {name: rng.normal(*prior) for name, prior in PRIORS.items()}
    x, rare, z = rng.normal(size=ROWS), rng.random(ROWS) < RARE, rng.random(ROWS) < 0.5
    d = rng.random(ROWS) < special.expit(uptake(p, x, z))
    noise = rng.normal(size=(2, ROWS)) * np.exp(p["log_sd"])[:, None]
    happened = rng.random(ROWS) < special.expit(event(p, x, d))

    def under(d):
        m = mediator(p, x, d) + noise[0]
        return m, outcome(p, x, rare, d, m) + noise[1]

    m, y = under(d)
    table = pd.DataFrame({"x": x, "rare": rare, "z": z, "d": d, "m": m, "y": y, "event": happened})
    grid, weights = np.polynomial.hermite_e.hermegauss(60)
    takes = [special.expit(uptake(p, grid, arm)) for arm in (0, 1)]

    def effect(who=1.0, rare=RARE):
        means = [outcome(p, grid, rare, d, mediator(p, grid, d)) for d in (0, 1)]
        return np.average(means[1] - means[0], weights=weights * who)

    risks = [np.average(special.expit(event(p, grid, d)), weights=weights) for d in (0, 1)]
    return table, {
        "Average effect": effect(),
        "Average effect on a binary outcome": risks[1] - risks[0],
        "Effect on the treated": effect(takes[0] + takes[1]),
        "Effect in a subgroup of about 21": effect(rare=1),
        "Natural indirect effect": p["b"][2] * p["c"][1],
        "Complier effect": effect(takes[1] - takes[0]),
        "One unit's counterfactual": under(~d)[1][0],
    }


def trial(rng, fitted):
    table, truths = simulate(rng)
    fit = fitted(model, table)
    world = fit.abduct()
    answers = [
        cfpp.effect(world, "d", "y"),
        cfpp.effect(world, "d", "event"),
        cfpp.effect(world, "d", "y", among="treated"),
        cfpp.effect(world, "d", "y", among={"rare": 1}),
        cfpp.mediation(world, "d", "m", "y")["natural_indirect"],
        cfpp.principal_strata(world, "z", "d", "y")["effect"].sel(stratum="complier"),
        world.do(d=~table["d"]).unit(0, "y"),
    ]
    return dict(zip(truths, zip(answers, truths.values(), strict=True), strict=True))
