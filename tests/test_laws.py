"""The laws of counterfactuals, on random models."""

from unittest import mock

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import cfpp
from tests.random_models import RandomModel

pytestmark = pytest.mark.filterwarnings("ignore::cfpp.errors.SlowPathWarning")
law = settings(max_examples=20, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 10**6)


def setting(seed):
    """A model, its table, the world abducted from it, and a world of other units' values."""
    model, rng = RandomModel(seed), np.random.default_rng(seed)
    scm = cfpp.SCM(model)
    prior = scm.simulate(7, draws=2, chains=1, seed=seed)
    table, others = prior.to_frame(draw=0), prior.to_frame(draw=1)
    table = table.drop(columns=model.names[-1:] * (rng.random() < 0.3))
    a, b = rng.choice(model.names, 2, replace=False).tolist()
    return model, table, scm.abduct(table, draws=5, chains=2, seed=seed), others, a, b


@law
@given(seeds)
def test_consistency(seed):
    _, table, world, others, a, b = setting(seed)
    for name in table:
        assert (world[name] == table[name].to_numpy()).all()
    xr.testing.assert_equal(world.do({a: world[a]}).to_dataset(), world.to_dataset())
    changed = world.do({b: others[b]})
    xr.testing.assert_allclose(
        changed.do({a: changed[a]}).to_dataset(), changed.to_dataset(), rtol=1e-12
    )


@law
@given(seeds)
def test_irrelevance(seed):
    model, _, world, others, a, _ = setting(seed)
    changed = world.do({a: others[a]})
    assert (changed[a] == others[a].to_numpy()).all()
    xr.testing.assert_equal(changed.natural(a), world[a])
    for name in set(model.names) - model.descendants(a):
        xr.testing.assert_equal(changed[name], world[name])


@law
@given(seeds)
def test_composition(seed):
    _, _, world, others, a, b = setting(seed)
    together = world.do({a: others[a], b: others[b]}).to_dataset()
    xr.testing.assert_equal(world.do({b: others[b]}).do({a: others[a]}).to_dataset(), together)
    overruled = world.do({a: lambda v: v[a], b: others[b]}).do({a: others[a]})
    xr.testing.assert_equal(overruled.to_dataset(), together)


@law
@given(seeds)
def test_a_counterfactual_world_leads_back_to_the_facts(seed):
    """Continuous noise is recovered exactly, so abducting from the other world reverses it."""
    model, table, world, others, a, _ = setting(seed)
    variables = world._facts.program.variables
    if (
        any(variables[k].discrete for k in model.descendants(a) - {a})
        or variables[a].kind != "sample"
    ):
        return
    there = cfpp.SCM(model).abduct(world.do({a: others[a]}).to_frame(), draws=1, chains=1)
    back = there.do({a: world.to_frame()[a]}).to_frame()
    np.testing.assert_allclose(
        back[list(table)].astype(float), table.astype(float), rtol=1e-7, atol=1e-9
    )


@law
@given(seeds)
def test_tiles_and_order_do_not_matter(seed):
    model, table, world, others, a, _ = setting(seed)
    whole = world.do({a: others[a]}).to_dataset()
    mean = world.mean(whole[model.names[-1]])
    with mock.patch("cfpp.program.tiles._TILE", 24):
        again = cfpp.SCM(model).abduct(table, draws=5, chains=2, seed=seed).do({a: others[a]})
        for name in reversed(model.names):
            xr.testing.assert_allclose(again[name], whole[name], rtol=1e-12)
        xr.testing.assert_allclose(again.mean(model.names[-1]), mean, rtol=1e-12)
