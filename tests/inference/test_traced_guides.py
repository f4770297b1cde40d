"""A guide of the user's is compiled where it can be, and gives the posterior either way."""

import itertools
import random

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal

import cfpp
from cfpp.inference.svi import traced_guides
from tests.helpers import assert_moments


def model():
    mean = pyro.sample("mean", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(mean, 1.0))


def location_and_scale():
    scale = pyro.param("scale", torch.tensor(1.0), constraint=dist.constraints.positive)
    return pyro.param("loc", torch.tensor(0.0)), scale


def plain():
    pyro.sample("mean", dist.Normal(*location_and_scale()))


def by_score_function():
    pyro.sample("mean", dist.Normal(*location_and_scale()).has_rsample_(False))


def with_numpy_noise():
    loc, scale = location_and_scale()
    z = np.random.default_rng().normal()
    value = loc + scale * z
    pyro.sample("mean", dist.Delta(value, log_density=-0.5 * z**2 - scale.log()))


@pytest.fixture
def are_compiled(monkeypatch):
    """For each ELBO, whether it was."""
    verdicts, compiled = [], traced_guides.sped_up

    def watched(in_pyro, *others):
        function = compiled(in_pyro, *others)
        verdicts.append(function is not in_pyro)
        return function

    monkeypatch.setattr(traced_guides, "sped_up", watched)
    return verdicts


def fitted(guide, **options):
    return cfpp.SCM(model).fit(
        {"y": np.ones(3)}, "svi", 1000, 1, guide=guide, seed=0, progress=False, **options
    )


@pytest.mark.parametrize("guide", [plain, AutoNormal])
def test_a_reparameterised_guide_is_compiled(are_compiled, guide):
    assert_moments(fitted(guide).posterior["mean"], 0.75, 0.5, bias=0.1)
    assert are_compiled == [True]


@pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")
@pytest.mark.parametrize("guide", [by_score_function, with_numpy_noise])
def test_a_guide_whose_trace_would_differ_is_left_to_pyro(are_compiled, guide):
    draws = fitted(guide, max_steps=20).posterior["mean"]
    assert are_compiled == [False] and len(np.unique(draws)) == draws.size


@pytest.mark.parametrize("counter", [itertools.count, lambda: np.zeros(1), list])
def test_a_guide_that_counts_its_steps_is_left_to_pyro(counter):
    state = counter()

    def guide():
        if isinstance(state, list):
            state.append(None)
        elif isinstance(state, np.ndarray):
            state[0] += 1
        else:
            next(state)

    assert traced_guides.Guide(guide, guide).has_state()
    assert not traced_guides.Guide(lambda: None, guide).has_state()


@pytest.mark.parametrize("toss", [random.random, np.random.rand])
def test_a_guide_that_tosses_a_coin_outside_torch_is_left_to_pyro(toss):
    assert traced_guides.Guide(toss).has_state()


@pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")
def test_a_warm_up_ends_and_an_optimiser_may_replace_its_parameters():
    steps = []

    def warming_up():
        loc, scale = location_and_scale()
        steps.append(None)
        pyro.sample("mean", dist.Normal(loc, scale * 0 + 0.01 if len(steps) < 50 else scale))

    class Replacing(torch.optim.SGD):
        def step(self):
            for param in self.param_groups[0]["params"]:
                param.data = param.data - 0.005 * param.grad

    for guide in warming_up, plain:
        fit = fitted(guide, optimiser=pyro.optim.PyroOptim(Replacing, {}), max_steps=400)
        assert_moments(fit.posterior["mean"], 0.75, 0.5, bias=0.3)
