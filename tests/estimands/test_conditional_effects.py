"""Conditional effects against closed forms."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import special

import cfpp
from cfpp.estimands import conditional_effects
from tests.helpers import assert_always, assert_mean

TABLE = pd.DataFrame({"x": [-1.0, 0.0, 2.0], "t": [0, 1, 1], "m": [1, 0, 1], "y": [1, 0, 1]})
X = TABLE["x"].to_numpy()


def direct(x):
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        pyro.sample("y", dist.Bernoulli(logits=x + t))


def mediated(x):
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        m = pyro.sample("m", dist.Bernoulli(logits=x + 2 * t))
        pyro.sample("y", dist.Normal(m * (1 + t) + x, 1))


def with_a_latent(x):
    with cfpp.units():
        u = pyro.sample("u", dist.Normal(x, 1))
        t = pyro.sample("t", dist.Bernoulli(logits=u))
        pyro.sample("y", dist.Normal(t * u, 0.1))


def test_it_ignores_the_units_own_outcome_and_rests_on_no_coupling():
    effects = conditional_effects(cfpp.SCM(direct).abduct(TABLE, draws=5), "t", "y")
    assert effects.dims == ("chain", "draw", "unit") and not effects.attrs["couplings"]
    assert_always(effects - (special.expit(X + 1) - special.expit(X)), 0)


def test_a_mediator_is_averaged_out_unless_it_is_held():
    world = cfpp.SCM(mediated).abduct(TABLE, draws=200, seed=0)
    effects = conditional_effects(world, "t", "y")
    for unit, exact in enumerate(2 * special.expit(X + 2) - special.expit(X)):
        assert_mean(effects[..., unit], exact, within=0.01)
    assert float(effects.std(("chain", "draw")).max()) < 0.05  # one unit's own has 0.7
    assert_always(conditional_effects(world, "t", "y", hold="m") - TABLE["m"].to_numpy(), 0)


def test_a_latent_is_not_learned_from_the_outcome_or_the_treatment():
    world = cfpp.SCM(with_a_latent).abduct(TABLE, draws=200, seed=0)
    effects = conditional_effects(world, "t", "y")
    for unit, exact in enumerate(X):
        assert_mean(effects[..., unit], exact, within=0.02)


def test_a_latent_is_averaged_out_given_the_covariates_that_it_causes():
    def model():
        with cfpp.units():
            u = pyro.sample("u", dist.Bernoulli(0.5))
            pyro.sample("m", dist.Bernoulli(0.2 + 0.6 * u))
            pyro.sample("y", dist.Normal(pyro.sample("t", dist.Bernoulli(0.5)) * u, 0.3))

    effects = conditional_effects(cfpp.SCM(model).abduct(TABLE, draws=200, seed=0), "t", "y")
    for unit, exact in enumerate([0.8, 0.2, 0.8]):
        assert_mean(effects[..., unit], exact, within=0.02)
    assert float(effects.std(("chain", "draw")).max()) < 0.1  # one unit's own has 0.4


def test_a_covariate_that_an_earlier_intervention_moved_brings_its_coupling():
    world = cfpp.SCM(mediated).abduct(TABLE, draws=5, seed=0)
    assert not conditional_effects(world, "m", "y").attrs["couplings"]
    assert conditional_effects(world.do(x=0), "m", "y").attrs["couplings"] == "t (same quantile)"


def test_a_lazy_world_gives_the_same():
    eager, lazy = (cfpp.SCM(mediated).abduct(TABLE, draws=9, seed=0, chunks=k) for k in (None, 2))
    assert_always(conditional_effects(lazy, "t", "y") - conditional_effects(eager, "t", "y"), 0)


def test_the_plot_aligns_the_covariate_by_its_index():
    table = pd.DataFrame({"x": np.linspace(-2, 2, 50), "t": 0}, index=np.arange(50)[::-1] * 2)
    effects = conditional_effects(cfpp.SCM(direct).abduct(table, draws=5), "t", "y")
    ax = cfpp.plots.conditional_effects(effects, table["x"].sort_index())
    x, y = ax.lines[0].get_data()
    assert_always(y, special.expit(x + 1) - special.expit(x))
    ax = cfpp.plots.conditional_effects(effects, np.where(table["x"] > 0, "$high$", "low"))
    assert_always(ax.lines[1].get_ydata(), [y[x > 0].mean(), y[x < 0].mean()])
    with pytest.raises(cfpp.errors.CfppError, match="covariate"):
        cfpp.plots.conditional_effects(effects, table["x"][:10])
