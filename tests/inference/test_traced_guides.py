"""A guide of the user's is compiled where it can be, and gives the posterior either way."""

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
    verdicts, compiled = [], traced_guides.compiled

    def watched(in_pyro, *others):
        function = compiled(in_pyro, *others)
        verdicts.append(function is not in_pyro)
        return function

    monkeypatch.setattr(traced_guides, "compiled", watched)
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
