"""Studies whose tables are no simple random sample."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from scipy import special

import cfpp

NODES, MASSES = np.polynomial.hermite_e.hermegauss(60)  # of a standard normal covariate
MASSES = MASSES / MASSES.sum()


def coefficients(count, mean=0.0, sd=1.0):
    return pyro.sample("b", dist.Normal(torch.as_tensor(mean), sd).expand([count]).to_event(1))


def regression(t, x):
    b, sd = coefficients(4), pyro.sample("sd", dist.LogNormal(0, 0.3))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * x + t * (b[2] + b[3] * x), sd))


def weighted_survey(rng, fitted):
    """About 500 of 4,000 people, whose chance of being asked rises with `x` and with `y`."""
    b, sd = rng.normal(size=4), rng.lognormal(0, 0.3)
    x, t = rng.normal(size=4000), rng.random(4000) < 0.5
    y = rng.normal(b[0] + b[1] * x + t * (b[2] + b[3] * x), sd)
    chance = 0.03 + 0.2 * special.expit(x + y - b[0])
    table = pd.DataFrame({"t": t, "x": x, "y": y, "w": 1 / chance})[rng.random(4000) < chance]
    world = fitted(regression, table, weights="w").abduct()
    return {
        "Weighted survey: average effect": (cfpp.effect(world, "t", "y"), b[2]),
        "Weighted survey: mean under treatment": (world.do(t=1).mean("y"), b[0] + b[2]),
    }


def random_intercepts(school, x):
    b, sd = coefficients(4), pyro.sample("sd", dist.LogNormal(0, 0.3))
    spread = pyro.sample("spread", dist.LogNormal(-0.5, 0.3))
    with cfpp.groups("school"):
        u = pyro.sample("u", dist.Normal(0, spread))
        t = pyro.sample("t", dist.Bernoulli(0.5))
    with cfpp.units():
        mean = b[0] + b[1] * x + t[school] * (b[2] + b[3] * x) + u[school]
        pyro.sample("y", dist.Normal(mean, sd))


def cluster_trial(rng, fitted):
    """Sixteen schools of 5 to 40 pupils, and a new one of which five pupils are seen."""
    b, sd, spread = rng.normal(size=4), rng.lognormal(0, 0.3), rng.lognormal(-0.5, 0.3)
    school = np.repeat(np.arange(17), [*rng.integers(5, 41, 16), 6])
    x, t = rng.normal(size=len(school)), school % 2
    mean = b[0] + b[1] * x + t * (b[2] + b[3] * x) + rng.normal(0, spread, 17)[school]
    table = pd.DataFrame({"school": school, "t": t, "x": x, "y": rng.normal(mean, sd)})
    old, new = table[school < 16], table[school == 16]
    robust, fit = fitted(regression, old, cluster="school"), fitted(random_intercepts, old)
    pupil, truth = new.index[-1], new["y"].iloc[-1]
    unseen = fit.abduct(new.drop(columns="y"), seed=fit.seed)
    seen = fit.abduct(new.assign(y=new["y"].where(new.index != pupil)), seed=fit.seed)
    return {
        "Cluster trial, by `cluster=`": (cfpp.effect(robust.abduct(), "t", "y"), b[2]),
        "Cluster trial, by `cfpp.groups`": (cfpp.effect(fit.abduct(), "t", "y"), b[2]),
        "A pupil in a new school": (unseen.unit(pupil, "y"), truth),
        "The same, given five classmates": (seen.unit(pupil, "y"), truth),
    }


RISK_PRIOR = [-3.5, 1.0, 0.5]


def recorded_by_illness(t, x):
    b = coefficients(3, RISK_PRIOR, 0.4)
    with cfpp.units():
        ill = pyro.sample("ill", dist.Bernoulli(logits=b[0] + b[1] * t + b[2] * x))
        pyro.sample("recorded", dist.Bernoulli(0.04 + 0.56 * ill))


def case_control(rng, fitted):
    """Of 6,000 people, 60% of the cases and 4% of the others."""
    b, x = rng.normal(RISK_PRIOR, 0.4), rng.normal(size=6000)
    t = rng.logistic(x - 0.5) > 0
    ill = rng.logistic(b[0] + b[1] * t + b[2] * x) > 0
    table = pd.DataFrame({"t": t, "x": x, "ill": ill})[rng.random(6000) < 0.04 + 0.56 * ill]
    world = fitted(recorded_by_illness, table, selected="recorded").abduct()
    off, on = (MASSES @ special.expit(b[0] + b[1] * arm + b[2] * NODES) for arm in (0, 1))
    return {
        "Case-control: risk ratio": (cfpp.effect(world, "t", "ill", scale="ratio"), on / off),
        "Case-control: risk difference": (cfpp.effect(world, "t", "ill"), on - off),
    }


SURVIVAL_PRIOR = [2.0, -0.4, 0.5]  # the log scale, the effect on it, and the log shape


def enrolled_if_alive(t, entry):
    b = coefficients(3, SURVIVAL_PRIOR, 0.25)
    with cfpp.units():
        age = pyro.sample("age", dist.Weibull((b[0] + b[1] * t).exp(), b[2].exp()))
        pyro.deterministic("enrolled", age > entry)


def delayed_entry(rng, fitted):
    """Of 300 people, those who live to their age of entry are followed for six years."""
    b, t, entry = rng.normal(SURVIVAL_PRIOR, 0.25), rng.random(300) < 0.5, rng.uniform(0, 6, 300)
    age = np.exp(b[0] + b[1] * t) * rng.weibull(np.exp(b[2]), 300)
    cells = [
        a if a < end else pd.Interval(end, np.inf) for a, end in zip(age, entry + 6, strict=True)
    ]
    table = pd.DataFrame({"t": t, "entry": entry, "age": cells})[age > entry]
    world = fitted(enrolled_if_alive, table, selected="enrolled").abduct()
    lost = np.exp(b[0]) * np.expm1(b[1]) * special.gamma(1 + np.exp(-b[2]))
    alive = np.exp(-((5 / np.exp(b[0])) ** np.exp(b[2])))
    return {
        "Delayed entry: effect on the mean age": (cfpp.effect(world, "t", "age"), lost),
        "Delayed entry: survival": (cfpp.estimands.survival(world.do(t=0), "age", 5.0), alive),
    }
