"""One unit's probabilities vary between draws only as the parameters do."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import cfpp
from cfpp import estimands
from cfpp.errors import QueryError
from tests.helpers import QUICK, assert_mean

LATTICE = 1 / 127  # the most by which a mean over one noise can miss


def risks(t):
    p = pyro.sample("p", dist.Beta(1, 1).expand([2]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Bernoulli(p[t]))


@pytest.fixture(scope="module")
def fit():
    table = pd.DataFrame({"t": [1, 0] * 500, "y": [1, 0, 0, 0, 1, 1, 0, 0, 0, 0] * 100})
    return cfpp.SCM(risks).fit(table, **QUICK)


def assert_close(draws, exact, tolerance=LATTICE):
    np.testing.assert_allclose(draws, exact, atol=tolerance)


def test_each_draw_is_the_closed_form_at_its_parameters(fit):
    """Unit 0 was treated and fell ill. Unit 1 was not treated, and stayed well."""
    world, (p0, p1) = fit.abduct(), np.moveaxis(fit.posterior["p"].values, -1, 0)
    ill_anyway = np.minimum(p0 / p1, 1)
    case = cfpp.causation(world, "t", "y", unit=0)
    assert_close(case["necessity"], 1 - ill_anyway)
    assert case["sufficiency"].isnull().all() and "averaged over" in repr(cfpp.summary(case))
    assert_close(cfpp.causation(world, "t", "y", unit=1)["sufficiency"], (p1 - p0) / (1 - p0))
    both = np.stack([ill_anyway, np.ones_like(p0)], -1)
    assert_close(estimands.response(world, "t", "y", unit=0), both)
    assert_close(estimands.what_if(world, "y", 0), both[..., ::-1])
    alone = fit.abduct({"t": 1, "y": 1}, seed=0)
    assert_close(cfpp.causation(alone, "t", "y")["necessity"], 1 - ill_anyway)
    assert_close(estimands.response(alone, "t", "y"), both)
    assert_close(estimands.shares(alone, "t", "y", better="lower")["harmed"], 1 - ill_anyway)


def test_under_independent_noise_it_is_the_plain_risk(fit):
    table = cfpp.summary(estimands.response(fit.abduct(), "t", "y", unit=0))
    plain = np.quantile(fit.posterior["p"][..., 0], [0.05, 0.95])
    assert_close(table[["independent 5%", "independent 95%"]].iloc[0], plain)


def test_a_recoupled_world(fit):
    world = fit.abduct().recouple({"y": 0}, across="t")
    necessity = cfpp.causation(world, "t", "y", unit=0)["necessity"]
    assert_close(necessity, 1 - fit.posterior["p"][..., 0])


def test_a_hidden_class_is_averaged_over():
    """Given y = 1 under t = 1, the class is 1 with odds 0.8 to 0.4."""

    def model():
        kind, t = pyro.sample("kind", dist.Bernoulli(0.5)), pyro.sample("t", dist.Bernoulli(0.5))
        risk = torch.tensor([[0.4, 0.4], [0.2, 0.8]])[kind.long(), t.long()]
        pyro.sample("y", dist.Bernoulli(risk))

    world = cfpp.SCM(model).abduct({"t": 1, "y": 1}, draws=200, seed=0)
    necessity = cfpp.causation(world, "t", "y")["necessity"]
    assert_mean(necessity, 2 / 3 * 0.75, within=0.01)
    assert necessity.std() < 0.02


def test_the_noise_of_an_equation_is_averaged_over():
    def model():
        t, u = pyro.sample("t", dist.Bernoulli(0.5)), pyro.sample("u", dist.Uniform(0, 1))
        pyro.deterministic("y", (u < 0.2 + 0.3 * t).double())

    world = cfpp.SCM(model).abduct({"t": 1, "y": 1}, draws=50, seed=0)
    assert_close(estimands.response(world, "t", "y", [0]), 0.4)


def test_an_event_of_a_unit_whose_outcome_is_missing():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("t", dist.Bernoulli(0.5)), 1))

    world = cfpp.SCM(model).abduct(pd.DataFrame({"t": [0, 1], "y": [None, 2]}), draws=50, seed=0)
    chance = estimands.response(world, "t", "y", [1], unit=0, event=pd.Interval(0, np.inf))
    assert_close(chance, stats.norm.cdf(1))


def test_a_latent_that_a_sampler_drew_is_held():
    def model():
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            u, t = pyro.sample("u", dist.Normal(b, 1)), pyro.sample("t", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Bernoulli(logits=u + t))

    world = cfpp.SCM(model).fit({"t": [1, 0, 1], "y": [1, 0, 0]}, **QUICK).abduct()
    u, case = world["u"].sel(unit=0), cfpp.causation(world, "t", "y", unit=0)
    assert_close(case["necessity"], 1 - stats.logistic.cdf(u) / stats.logistic.cdf(u + 1))
    assert "one draw of its latents" in case.attrs["note"]


def textbook():
    x, t = pyro.sample("x", dist.Normal(0, 1)), pyro.sample("t", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Bernoulli(0.2 + 0.2 * t + 0.2 * (x > 0)))


CASES = pd.DataFrame({"x": [-1.0, -3.0], "t": 1, "y": 1})


def test_under_a_rule_the_whole_table_is_run_again():
    """The rule moves x above 0 for the first unit, whose risk untreated is then 0.4 as in fact."""
    world = cfpp.SCM(textbook).abduct(CASES, draws=100, seed=0)
    ruled = world.do(x=lambda v: v["x"] + 2)
    assert_close(estimands.response(ruled, "t", "y", [0], unit=0), 1)
    chance = estimands.response(ruled, "t", "y", [0], unit=1)[..., 0]
    assert_mean(chance, 0.5, within=0.02)
    assert chance.std() < 0.08 and "widen" in chance.attrs["note"]


def test_a_value_from_another_world_keeps_its_own_noise():
    world = cfpp.SCM(textbook).abduct(CASES[["t", "y"]], seed=0)
    nested = estimands.response(world.do(x=world["x"]), "t", "y", [0], unit=0)
    assert_mean(nested[..., 0], 0.6, within=0.05)
    assert "0 or 1" in nested.attrs["note"]


def test_a_unit_is_not_a_group(fit):
    with pytest.raises(QueryError, match="`unit` names one unit"):
        cfpp.causation(fit.abduct(), "t", "y", unit=0, by="t")


def test_the_curve_at_one_simulated_profile_is_a_mean():
    def model(x, t):
        with cfpp.units():
            pyro.sample("y", dist.Normal(x + 2 * t, 5))

    profile = cfpp.SCM(model).simulate(pd.DataFrame({"x": [3.0], "t": [0]}), draws=5)
    assert_close(estimands.response(profile, "t", "y", [0, 1]) - [3, 5], 0, 1e-9)
