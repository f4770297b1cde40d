"""`condition`, `twin_world` and `TwinWorldGuide` under stock Pyro inference."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats

import cfpp
from cfpp.errors import CfppError
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments, grid_moments
from tests.worlds.test_known_answers import confounded, firing_squad


@pytest.fixture(autouse=True)
def _fresh():
    pyro.set_rng_seed(0)
    with pyro.get_param_store().scope():
        yield


def train(model, guide, *args, steps=200, rate=0.01, **options):
    svi = SVI(
        model,
        guide,
        pyro.optim.ClippedAdam({"lr": rate, "lrd": 0.1 ** (1 / steps)}),
        Trace_ELBO(**options),
    )
    for _ in range(steps):
        svi.step(*args)
    return guide


def predict(model, *args, count=1000, **options):
    options |= {} if "posterior_samples" in options else {"num_samples": count}
    found = Predictive(model, **{"parallel": True} | options)(*args)
    return {name: values.detach().squeeze()[None].numpy() for name, values in found.items()}


SEEN = cfpp.condition(confounded, {"t": 1.0, "y": 3.0})


def test_one_guide_serves_every_intervention():
    twin = cfpp.twin_world(SEEN, do={"t": 0.0})
    guide = train(twin, cfpp.TwinWorldGuide(twin))
    assert_moments(
        predict(twin, guide=guide, count=500, parallel=False)["y_cf"], 7 / 6, 6**-0.5, 0.02
    )
    both = cfpp.twin_world(twin, do={"t": 2.0}, suffix="_two")
    found = predict(both, guide=guide)
    assert_moments(found["y_two"], 4 + 5 / 6, 6**-0.5, 0.02)
    assert_always(found["y_two"] - found["y_cf"], 2 * (1 + found["u"]), 1e-5)


def test_nuts_and_an_autoguide_see_only_the_factual_latent():
    twin = cfpp.twin_world(SEEN, do={"t": 0.0})
    mcmc = MCMC(NUTS(twin), 1000, 200, disable_progbar=True)
    mcmc.run()
    assert list(mcmc.get_samples()) == ["u"]
    assert_moments(predict(twin, posterior_samples=mcmc.get_samples())["y_cf"], 7 / 6, 6**-0.5)
    guide = train(
        twin, AutoNormal(twin), steps=300, rate=0.1, num_particles=30, vectorize_particles=True
    )
    assert_moments(predict(twin, guide=guide)["y_cf"], 7 / 6, 6**-0.5, 0.08)


def regression(t, y):
    b, sd = pyro.sample("b", dist.Normal(0, 5)), pyro.sample("sd", dist.HalfNormal(5))
    with pyro.plate("data", len(t)):
        pyro.sample("obs", dist.Normal(b * t, sd), obs=y)


T = torch.arange(200.0) % 2
Y = T + 2.12 * torch.tensor(np.random.default_rng(0).normal(size=200)).float()


def test_the_density_is_the_factual_one_counted_once():
    twin = cfpp.twin_world(regression, do={"t": 1.0})
    trace = poutine.trace(twin).get_trace(T, Y)
    factual = poutine.trace(poutine.replay(regression, trace)).get_trace(T, Y)
    assert_always(trace.log_prob_sum(), factual.log_prob_sum(), 1e-6)
    assert_always(trace.nodes["obs_cf"]["value"], Y + trace.nodes["b"]["value"] * (1 - T), 1e-5)
    halved = poutine.trace(poutine.replay(poutine.scale(twin, scale=0.5), trace)).get_trace(T, Y)
    assert_always(halved.log_prob_sum(), factual.log_prob_sum() / 2, 1e-6)


def test_the_fitted_sd_is_the_same_with_a_twin_world():
    twin, grid = cfpp.twin_world(regression, do={"t": 1.0}), np.linspace(1, 4, 500)
    guide = train(twin, cfpp.TwinWorldGuide(twin), T, Y)
    slopes = np.linspace(-1, 3, 300)[:, None, None]
    joint = (
        stats.norm.logpdf(Y, slopes * T.numpy(), grid[:, None]).sum(2)
        - slopes[..., 0] ** 2 / 50
        - grid**2 / 50
    )
    exact = grid_moments(np.broadcast_to(grid, joint.shape), joint)
    assert_moments(predict(twin, T, Y, guide=guide, return_sites=["sd"])["sd"], *exact, 0.05)


def test_discrete_latents_and_equations_need_no_inference():
    twin = cfpp.twin_world(cfpp.condition(firing_squad, {"dead": 1}), do={"a": 0})
    assert_always(predict(twin, count=20, parallel=False)["dead_cf"], 1)

    def model(a):
        pyro.deterministic("b", 3 * a + pyro.sample("u", dist.Normal(0, 1)))

    assert_always(
        predict(cfpp.twin_world(cfpp.condition(model, {"b": 2.5}), {"a": 2}), 1.0)["b_cf"], 5.5
    )
    bounded = cfpp.condition(model, {"b": pd.Interval(4, np.inf)})
    assert_mean(
        predict(bounded, torch.tensor(1.0))["u"], stats.truncnorm(1, np.inf).mean(), within=0.1
    )


def mixture():
    mu = pyro.sample("mu", dist.Normal(0, 1))
    with cfpp.units():
        z = pyro.sample("z", dist.Bernoulli(0.3))
        m = pyro.sample("m", dist.Normal(mu + 2 * z, 1))
        pyro.sample("y", dist.Normal(m, 1))


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_classes_and_missing_cells_under_stock_inference(method):
    data = {"m": torch.tensor([2.0, torch.nan, 0.0]), "y": torch.tensor([1.0, 3.0, torch.nan])}
    twin, grid = cfpp.twin_world(cfpp.condition(mixture, data), {"z": 0}), np.linspace(-5, 5, 1001)
    if method == "nuts":
        mcmc = MCMC(NUTS(twin), 1200, 200, disable_progbar=True)
        mcmc.run()
        assert set(mcmc.get_samples()) == {"mu", "m_free"}
        found = predict(
            twin, posterior_samples=mcmc.get_samples(), return_sites=["mu", "z", "y_cf"]
        )
    else:
        found = predict(
            twin,
            guide=train(twin, cfpp.TwinWorldGuide(twin), rate=0.03),
            return_sites=["mu", "z", "y_cf"],
        )
    none, one = (
        p * stats.norm.pdf([2, 3, 0], grid[:, None] + 2 * z, [1, 2**0.5, 1])
        for z, p in enumerate([0.7, 0.3])
    )
    exact, bias = np.log(none + one).sum(1) + stats.norm.logpdf(grid), 0.1 * (method == "svi")
    assert_moments(found["mu"], *grid_moments(grid, exact), bias)
    assert_mean(
        found["z"][..., 1],
        grid_moments((one / (none + one))[:, 1], exact)[0],
        within=0.15,
        bias=bias / 3,
    )
    assert_always(found["y_cf"][..., 0], 1 - 2 * found["z"][..., 0], 1e-6)


def test_a_guide_knows_its_units_by_their_values():
    seen = cfpp.condition(ability, {"y": SCORES[:3]})
    guide = train(seen, cfpp.TwinWorldGuide(seen), X[:3], steps=2)
    assert guide(X[:3].clone())["u"].shape == (3,)
    with pytest.raises(CfppError, match="amortised=True"):
        guide(X[3:6])


def test_composition_with_other_handlers():
    outside = poutine.condition(
        cfpp.twin_world(confounded, {"t": 0.0}),
        {"u": torch.tensor(1.0), "t": torch.tensor(1.0), "y": torch.tensor(4.0)},
    )
    assert_always(poutine.trace(outside).get_trace().nodes["y_cf"]["value"], 2)
    inside = cfpp.twin_world(
        cfpp.condition(cfpp.do(confounded, {"u": 1.0}), {"t": 1.0, "y": 4.0}), {"t": 0.0}
    )
    assert_always(poutine.trace(inside).get_trace().nodes["y_cf"]["value"], 2)
    with cfpp.condition({"u": 2.0}), poutine.trace() as inner:
        confounded()
    assert inner.trace.nodes["u"]["value"] == 2
    with pytest.raises(CfppError, match="Put that handler inside"):
        cfpp.do(cfpp.twin_world(SEEN, {"t": 0.0}), {"u": 1.0})()
    with pytest.raises(CfppError, match="Did you mean 'y'"):
        cfpp.condition(confounded, {"yy": 1.0})()
    with pytest.raises(CfppError, match="Wrap the model"), cfpp.condition({"dead": 1.0}):
        firing_squad()


def ability(x):
    b = pyro.sample("b", dist.Normal(0, 2))
    with cfpp.units():
        u = pyro.sample("u", dist.Normal(0, 1))
        pyro.sample("y", dist.Normal(b * x + 2 * u, 1))


X = torch.tensor(np.random.default_rng(1).normal(size=2000))
SCORES = X + 5**0.5 * torch.tensor(np.random.default_rng(2).normal(size=2000))
PRECISION = float(X @ X / 5 + 1 / 4)


def assert_ability(b, u):
    assert_moments(b, float(X @ SCORES / 5) / PRECISION, PRECISION**-0.5, 0.1)
    assert_moments(u - 0.4 * (3 - b), 0, 0.2**0.5, 0.03)


def test_the_amortised_guide_trains_on_minibatches_and_serves_unseen_units():
    batches = cfpp.twin_world(cfpp.condition(ability, {"y": SCORES}, batch_size=200), {"x": 0.0})
    guide = train(batches, cfpp.TwinWorldGuide(batches, amortised=True), X, steps=300, rate=0.003)
    whole = cfpp.condition(ability, {"y": SCORES})
    train(whole, guide.on(whole), X, steps=800, rate=0.002)
    unseen = cfpp.twin_world(cfpp.condition(ability, {"y": torch.tensor([3.0, 0.0])}), {"x": 0.0})
    found = predict(
        unseen, torch.ones(2), guide=guide.on(unseen), count=4000, return_sites=["b", "u", "y_cf"]
    )
    assert_ability(found["b"], found["u"][..., 0])
    assert_always(found["y_cf"][..., 0], 3 - found["b"], 1e-6)


@pytest.mark.filterwarnings("ignore:.*Pareto k")  # it adds up the small errors of 2,000 units
def test_the_amortised_guide_behind_fit():
    fit = cfpp.SCM(ability).fit({"x": X, "y": SCORES}, "svi", guide="amortised", **QUICK)
    world = fit.abduct({"x": 1.0, "y": 3.0}, method="svi", seed=0)
    assert_ability(fit.posterior["b"], world["u"])
    assert world.routes["route"].tolist() == ["amortised"] and world.routes["ess_share"].min() > 0.9
