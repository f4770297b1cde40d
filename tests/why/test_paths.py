"""Path-specific effects, against Wright's rule and a nested counterfactual by hand."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from cfpp import estimands
from cfpp.errors import QueryError
from tests.helpers import assert_always, assert_mean
from tests.why.test_shares import linear


@pytest.mark.parametrize("seed", range(3))
def test_wrights_rule(seed):
    weights = np.tril(np.random.default_rng(seed).normal(size=(4, 4)), -1)
    world = linear(weights.tolist()).simulate(20, draws=5, seed=0)
    effects = estimands.path_effects(world, "x0", "x3", values=(0, 1))
    assert effects.sizes["path"] == 4
    for path in effects["path"].values:
        steps = [int(name[1]) for name in path.split(" → ")]
        assert_always(effects.sel(path=path), weights[steps[1:], steps[:-1]].prod())
    together = estimands.path_effects(world, "x0", "x3", ["x0 -> x3", ["x0", "x2", "x3"]], (0, 1))
    assert_always(together, weights[3, 0] + weights[3, 2] * weights[2, 0])


def witness():
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        w = pyro.sample("w", dist.Normal(t, 1 + t))
        m = pyro.sample("m", dist.Normal(w, 1))
        pyro.sample("y", dist.Normal(w * m, 1))


def test_a_recanting_witness_is_named_and_keeps_its_noise():
    world = cfpp.SCM(witness).simulate(500, draws=100, seed=0)
    split = estimands.path_effects(world, "t", "y", ["t -> w -> m -> y"])
    assert_mean(split[..., 0], 2 - 1, within=0.2)  # E[w(0) w(1)] is 2, and 0 with other noise
    assert "recanting witness" in split.attrs["note"]
    assert split.attrs["couplings"] == "w (same quantile)"
    whole = estimands.path_effects(world, "t", "y", {"all": ["t -> w -> m -> y", "t -> w -> y"]})
    assert_mean(whole.sel(path="all"), 5 - 1, within=0.2)
    assert not whole.attrs["couplings"]
    with pytest.raises(QueryError, match="no path 't → m → y'"):
        estimands.path_effects(world, "t", "y", ["t -> m -> y"])


def test_fairness_may_allow_a_path():
    world = linear([[], [2], [5, 3]]).simulate(30, draws=5, seed=0)
    of_site = estimands.fairness(world, "x0", "x2", (0, 1), allowed=["x0 -> x1 -> x2"])
    assert_always(of_site["gap"], 5)

    def score(table):
        return table["x1"] + 10 * table["x2"]

    assert_always(estimands.fairness(world, "x0", score, (0, 1), allowed=["x0 -> x1"])["gap"], 110)
