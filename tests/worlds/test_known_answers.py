"""Small cases whose answers are known exactly. Each stands for a kind of fault."""

import queue

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import cfpp
from cfpp.errors import DataError, QueryError, UnknownNameError
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments


def response(family):
    def model():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", family(t))

    return model


def abduct(model, evidence, **options):
    return cfpp.SCM(model).abduct(evidence, seed=0, **options)


def additive(x):
    t = pyro.sample("t", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(2 * t + x, 1))


def test_normal_noise_is_kept():
    world = abduct(additive, {"x": 0, "t": 0, "y": 1.5})
    assert world["y"].dims == ("chain", "draw")
    assert (world.do(t=1)["y"] == 3.5).all()
    assert (world.do(t=0)["y"] == 1.5).all()
    assert_always(world.noise("y"), 1.5)


def test_log_normal_noise_is_kept():
    world = abduct(response(lambda t: dist.LogNormal(2 * t, 1)), {"t": 0, "y": 1.5})
    assert_always(world.do(t=1)["y"], 1.5 * np.exp(2))


def test_bernoulli_noise_is_drawn_given_the_outcome():
    model = response(lambda t: dist.Bernoulli(0.3 + 0.3 * t))
    assert_mean(abduct(model, {"t": 1, "y": 1}).do(t=0)["y"] == 0, 0.5, within=0.1)
    assert (abduct(model, {"t": 1, "y": 0}).do(t=0)["y"] == 0).all()


def test_poisson_keeps_its_quantile():
    y = abduct(response(lambda t: dist.Poisson(2 + 2 * t)), {"t": 0, "y": 5}).do(t=1)["y"]
    low, high = stats.poisson.cdf([4, 5], 2)
    shares = np.diff(stats.poisson.cdf(np.arange(-1, 12), 4).clip(low, high)) / (high - low)
    assert set(np.unique(y)) == {7, 8, 9}
    for k in (7, 8, 9):
        assert_mean(y == k, shares[k], within=0.04)


def test_gamma_keeps_its_quantile():
    world = abduct(response(lambda t: dist.Gamma(2 + 2 * t, 1)), {"t": 0, "y": 5})
    assert_always(world.do(t=1)["y"], stats.gamma.isf(stats.gamma.sf(5, 2), 4))


@pytest.mark.parametrize(
    ("noise", "shares"),
    [({}, (0.4, 0.9 / 6.5, 3 / 6.5)), ({"y": cfpp.noise.Quantile()}, (0.4, 0.6, 0))],
)
def test_categorical_couplings(noise, shares):
    table = torch.tensor([[0.5, 0.3, 0.2], [0.2, 0.3, 0.5]])
    scm = cfpp.SCM(response(lambda t: dist.Categorical(table[t.long()])), noise=noise)
    y = scm.abduct({"t": 0, "y": 0}, seed=0).do(t=1)["y"]
    for k, share in enumerate(shares):
        assert_mean(y == k, share, within=0.05)


@pytest.mark.parametrize(
    ("family", "seen", "moved"),
    [
        (lambda t: dist.Normal(t, 1), 30, 31),
        (lambda t: dist.Normal(t, 1), -3000, -2999),
        (lambda t: dist.Exponential(1 + t), 900, 450),
        (lambda t: dist.Gamma(2 + 2 * t, 1), 450, stats.gamma.isf(stats.gamma.sf(450, 2), 4)),
        (lambda t: dist.Weibull(1 + t, 2), 40, 80),
    ],
)
def test_far_tails(family, seen, moved):
    assert_always(abduct(response(family), {"t": 0, "y": seen}, draws=5).do(t=1)["y"], moved)


def test_deterministic_sites_follow_an_intervention():
    def model():
        mu = pyro.sample("mu", dist.Normal(0, 1))
        with cfpp.units():
            r = pyro.sample("r", dist.Normal(mu, 1))
            pyro.deterministic("q", pyro.deterministic("s", 2 * r) + 1)

    r = np.array([0.3, -1.0, 2.0])
    fit = cfpp.SCM(model).fit(
        pd.DataFrame({"r": r, "s": 2 * r, "q": 2 * r + 1}), **QUICK | {"draws": 1000}
    )
    assert_always(fit.abduct().do(r=5)["q"], 11)
    assert_always(fit.abduct().do(s=5)["q"], 6)
    assert_moments(fit.posterior["mu"], r.sum() / 4, 0.5)


def test_a_long_plan_runs_the_model_twice():
    runs = queue.SimpleQueue()  # which cannot be copied, so the world's model shares it

    def model():
        runs.put(1)
        total = 0.0
        for k in range(24):
            dose = pyro.sample(f"dose_{k}", dist.Bernoulli(0.5))
            total = pyro.sample(f"total_{k}", dist.Normal(total + dose, 1))

    doses = [f"dose_{k}" for k in range(24)]
    world = abduct(model, dict.fromkeys(doses, 0) | {"total_23": 1.25})
    assert_always(world.do(dict.fromkeys(doses, 1))["total_23"], 25.25)
    seen = dict.fromkeys(doses, 0) | {f"total_{k}": 1.25 * (k + 1) / 24 for k in range(24)}
    world = abduct(model, seen)
    before = runs.qsize()
    assert_always(world.do(dict.fromkeys(doses, 1))["total_23"], 25.25)
    assert runs.qsize() - before == 2


def test_wrong_interventions_are_refused():
    world = abduct(additive, {"x": 0, "t": 0, "y": 1.5})
    with pytest.raises(UnknownNameError, match="Did you mean 't'"):
        world.do(T=1)
    with pytest.raises(QueryError, match=r"support of 't' \(Bernoulli\) is 0 or 1"):
        world.do(t=7)


def test_a_structural_equation_is_inverted():
    def model(a):
        pyro.deterministic("b", 3 * a + pyro.sample("u", dist.Normal(0, 1)))

    assert_always(abduct(model, {"a": 1, "b": 2.5}).do(a=2)["b"], 5.5)


def test_a_discrete_result_conditions_its_cause():
    def model():
        pyro.deterministic("lamp", 1 - pyro.sample("coin", dist.Bernoulli(0.3)))

    assert_always(abduct(model, {"lamp": 0})["coin"], 1)


def mediated():
    t = pyro.sample("t", dist.Bernoulli(0.5))
    m = pyro.sample("m", dist.Normal(t, 1))
    pyro.sample("y", dist.Normal(t + 2 * m + t * m, 1))


def test_a_missing_mediator_still_responds():
    world = abduct(mediated, {"t": 0, "y": 1.5, "m": np.nan})
    assert_moments(world.do(t=1)["y"], 6.1, np.sqrt(0.2))


def confounded():
    u = pyro.sample("u", dist.Normal(0, 1))
    t = pyro.sample("t", dist.Normal(u, 1))
    pyro.sample("y", dist.Normal(t * (1 + u) + u, 1))


@pytest.mark.parametrize("method", ["auto", "nuts", "svi"])
def test_a_hidden_confounder(method):
    world = abduct(confounded, {"t": 1, "y": 3}, method=method)
    assert_moments(world.do(t=0)["y"], 7 / 6, np.sqrt(1 / 6))
    assert world.routes["route"].tolist() == ["closed form" if method == "auto" else method]


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_missing_cell_adds_nothing(method):
    def model():
        mu = pyro.sample("mu", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(mu, 1))

    fit = cfpp.SCM(model).fit({"y": [2, np.nan]}, method, seed=0, progress=False)
    assert_moments(fit.posterior["mu"], 1, np.sqrt(0.5))
    assert_moments(fit.abduct()["y"].sel(unit=1), 1, np.sqrt(1.5))


def test_interval_evidence():
    seen = {"t": 0, "y": pd.Interval(1, np.inf)}
    y = abduct(response(lambda t: dist.Normal(2 * t, 1)), seen).do(t=1)["y"]
    exact = stats.truncnorm(1, np.inf, loc=2)
    assert_moments(y, exact.mean(), exact.std())


def firing_squad():
    order = pyro.sample("order", dist.Bernoulli(0.5))
    a, b = pyro.deterministic("a", order), pyro.deterministic("b", order)
    pyro.deterministic("dead", torch.maximum(a, b))


def test_the_firing_squad():
    assert_always(abduct(firing_squad, {"dead": 1}).do(a=0)["dead"], 1)
    with pytest.raises(DataError, match=r"impossible.*'dead'.*this unit"):
        abduct(firing_squad, {"dead": 1, "order": 0})
