"""The laws of counterfactuals, on random models."""

from unittest import mock

import numpy as np
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import cfpp
from cfpp.runtime.compiled_batcher import CompiledBatcher
from tests.random_models import RandomModel

pytestmark = pytest.mark.filterwarnings("ignore::cfpp.errors.SlowPathWarning")
law = settings(max_examples=14, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 10**6)


def setting(seed, model=None):
    """A model, its table, the world abducted from it, and a world of other units' values."""
    model, rng = model or RandomModel(seed), np.random.default_rng(seed)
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
    model = RandomModel(seed)
    a, child = model.make_reversible(np.random.default_rng(seed))
    _, table, world, others, *_ = setting(seed, model)
    changed = world.do({a: others[a]}).to_frame()
    assert (changed[child] != table[child]).equals(changed[a] != table[a])
    there = cfpp.SCM(model).abduct(changed, draws=2, chains=1)
    back = there.do({a: table[a]}).to_dataset()
    for name in table:
        np.testing.assert_allclose(back[name][0, -1], table[name], rtol=1e-7, atol=1e-9)


@law
@given(seeds)
def test_tiles_and_order_do_not_matter(seed):
    model, table, world, others, a, _ = setting(seed)
    whole = world.do({a: others[a]}).to_dataset()
    mean = world.mean(whole[model.names[-1]])
    with mock.patch("cfpp.runtime.tiles.TILE", 24):
        again = cfpp.SCM(model).abduct(table, draws=5, chains=2, seed=seed).do({a: others[a]})
        for name in reversed(model.names):
            xr.testing.assert_allclose(again[name], whole[name], rtol=1e-12)
        xr.testing.assert_allclose(again.mean(model.names[-1]), mean, rtol=1e-12)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "check",
    [
        test_consistency,
        test_irrelevance,
        test_composition,
        test_a_counterfactual_world_leads_back_to_the_facts,
    ],
)
def test_the_laws_hold_in_compiled_code(check, seed, monkeypatch):
    compiled, call = [], CompiledBatcher.__call__

    def watched(self, tile):
        answers = call(self, tile)
        if tile.size[0] > 1:  # a single draw is never compiled
            compiled.append(answers is not None)
        return answers

    monkeypatch.setattr("cfpp.worlds.replay._WORTH_COMPILING", 0)
    monkeypatch.setattr(CompiledBatcher, "__call__", watched)
    check.hypothesis.inner_test(seed)
    assert compiled and all(compiled)
