"""A reading that is clipped at a limit, against the Tobit likelihood."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import cfpp
from cfpp.errors import DataError
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments, grid_moments

CLIPS = {
    "clamp": lambda true, limit: true.clamp(max=limit),
    "minimum": torch.minimum,
    "where": lambda true, limit: torch.where(true > limit, limit, true),
}


@pytest.mark.parametrize(("clip", "method"), [*((k, "svi") for k in CLIPS), ("clamp", "nuts")])
def test_a_fit_is_tobits(clip, method):
    def model(limit):
        mu = pyro.sample("mu", dist.Normal(0, 3))
        with cfpp.units():
            pyro.deterministic(
                "reading", CLIPS[clip](pyro.sample("true", dist.Normal(mu, 1)), limit)
            )

    rng = np.random.default_rng(0)
    limit = rng.choice([0.5, 1.0], 60)
    reading, grid = np.minimum(rng.normal(1, 1, 60), limit), np.linspace(-1, 3, 2001)
    table = pd.DataFrame({"limit": limit, "reading": reading})
    fit = cfpp.SCM(model).fit(table, method, **{**QUICK, "draws": 500})
    at, mu = reading[:, None], grid
    terms = np.where(at == limit[:, None], stats.norm.logsf(at, mu), stats.norm.logpdf(at, mu))
    exact = grid_moments(grid, terms.sum(0) + stats.norm.logpdf(grid, 0, 3))
    assert_moments(fit.posterior["mu"], *exact, bias=0.02)


def gauge(t):
    with cfpp.units():
        true = pyro.sample("true", dist.Normal(t, 1))
        pyro.deterministic("reading", (2 * true).clamp(min=0, max=2.2))


def test_both_limits_and_a_counterfactual():
    readings = np.array([0, 1, 2.2], dtype=np.float32)
    world = cfpp.SCM(gauge).abduct({"t": np.zeros(3), "reading": readings}, seed=0)
    for unit, exact in (0, stats.truncnorm(-np.inf, 0)), (2, stats.truncnorm(1.1, np.inf)):
        assert_moments(world["true"].sel(unit=unit), exact.mean(), exact.std())
    assert_always(world["true"].sel(unit=1), 0.5)
    assert_mean(world.do(t=1)["reading"].sel(unit=0) == 0, 2 * stats.norm.cdf(-1), within=0.1)


def test_one_clipped_row_in_a_long_table_is_found():
    readings = np.r_[np.full(700, 1.0), 2.2, np.full(1301, 1.0)]
    world = cfpp.SCM(gauge).abduct({"t": np.zeros(2002), "reading": readings}, draws=200, seed=0)
    assert_mean(world.unit(700, "true"), stats.truncnorm(1.1, np.inf).mean(), within=0.2)


def test_a_vector_of_readings():
    def model():
        true = pyro.sample("true", dist.Normal(0, 1).expand([2]).to_event(1))
        pyro.deterministic("reading", torch.relu(true))

    true = cfpp.SCM(model).abduct({"reading": np.array([[0.0, 0.7]] * 3)}, seed=0)["true"]
    assert_mean(true[:, :, 0, 0], -np.sqrt(2 / np.pi), within=0.2)
    assert_always(true[..., 1], 0.7)


def test_a_reading_beyond_its_limit_is_refused():
    with pytest.raises(DataError, match="cannot give 'reading' its value in row 1"):
        cfpp.SCM(gauge).abduct(pd.DataFrame({"t": 0.0, "reading": [1.0, 2.5]}))


@pytest.mark.parametrize("decimals", [4, 7, 12])
def test_a_limit_that_was_rounded_in_the_table(decimals):
    def model():
        pyro.deterministic("reading", pyro.sample("true", dist.Normal(0, 1)).clamp(max=np.log(3)))

    table = pd.DataFrame({"reading": [0.2, np.log(3), np.log(3)]}).round(decimals)
    if decimals == 4:
        with pytest.raises(DataError, match=r"is its limit 1\.09861229 after rounding"):
            cfpp.SCM(model).abduct(table)
    else:
        true = cfpp.SCM(model).abduct(table, seed=0).unit(1, "true")
        assert_mean(true, stats.truncnorm(np.log(3), np.inf).mean(), within=0.2)


def test_a_limit_that_is_unknown_is_refused():
    def race():
        event, censoring = (pyro.sample(name, dist.Exponential(1.0)) for name in ("event", "end"))
        pyro.deterministic("y", torch.minimum(event, censoring))

    def ceiling():
        limit = pyro.sample("limit", dist.Normal(1, 1))
        with cfpp.units():
            pyro.deterministic("y", pyro.sample("true", dist.Normal(0, 1)).clamp(max=limit))

    for model in (race, ceiling):
        with pytest.raises(DataError, match="a limit that is itself unknown"):
            cfpp.SCM(model).abduct(pd.DataFrame({"y": [0.8, 0.8, 0.3]}))


def test_a_clipped_term_beside_other_noise_is_solved_for_that_noise():
    def model():
        noise = pyro.sample("noise", dist.Normal(0, 1))
        pyro.deterministic("y", pyro.sample("gain", dist.Normal(0, 1)).relu() + noise)

    grid = np.linspace(-7, 7, 4001)
    exact = grid_moments(grid, stats.norm.logpdf(grid) + stats.norm.logpdf(1 - grid.clip(min=0)))
    assert_moments(cfpp.SCM(model).abduct({"y": 1.0}, seed=0)["gain"], *exact)
