"""Units' unknowns that are integrated out of a fit, and drawn a tile at a time afterwards."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import cfpp
from cfpp.errors import DataError, FitError, QueryError
from cfpp.inference.svi import many_latents, minibatches
from cfpp.inference.units import tiled_cells
from cfpp.runtime import tiles
from tests.helpers import assert_always, assert_mean, assert_moments, grid_moments

OPTIONS = {"method": "svi", "draws": 500, "seed": 0, "progress": False}
ROWS = 600


def ability(x):
    b = pyro.sample("b", dist.Normal(0, 2))
    with cfpp.units():
        u = pyro.sample("u", dist.Normal(0, 1))
        pyro.sample("y", dist.Normal(b * x + 2 * u, 1))


def scores():
    rng = np.random.default_rng(0)
    x = rng.normal(2, 0.5, ROWS)
    return pd.DataFrame({"x": x, "y": x + 5**0.5 * rng.normal(size=ROWS)})


@pytest.fixture(scope="module")
def fit():
    return cfpp.SCM(ability).fit(scores(), batch_size=200, **OPTIONS)


def assert_ability(b, u, table):
    """Given b, each u is Normal(0.4 * (y - b * x), sqrt(0.2))."""
    residuals = u - 0.4 * (table["y"].to_numpy() - b.values[..., None] * table["x"].to_numpy())
    assert_moments(residuals[..., 0], 0, 0.2**0.5)
    # Draws that did not move with b would make this sd more than twice as large.
    assert_moments(residuals.mean("unit"), 0, (0.2 / len(table)) ** 0.5)
    assert_mean((residuals**2).mean("unit"), 0.2, within=0.003, bias=0.0008)


def test_a_linear_model_has_its_closed_form(fit):
    table, world = scores(), fit.abduct()
    precision = table["x"] @ table["x"] / 5 + 1 / 4
    assert_moments(fit.posterior["b"], table["x"] @ table["y"] / 5 / precision, precision**-0.5)
    assert_ability(fit.posterior["b"], world["u"], table)
    assert set(world.routes["route"]) == {"tiled"}
    shift = world.do(x=0)["y"] - world["y"]
    assert_always(shift, -fit.posterior["b"].values[..., None] * table["x"].to_numpy())


def test_a_cell_is_the_same_in_any_tile_and_after_saving(fit, tmp_path, monkeypatch):
    whole = fit.abduct()["u"]
    monkeypatch.setattr(tiled_cells, "_KEPT", 0)
    assert_always(fit.abduct(chunks={"unit": 250, "draw": 300})["u"].compute(), whole)
    assert_always(fit.abduct().unit(77, "u"), whole.sel(unit=77))
    fit.save(tmp_path / "fit.nc")
    assert (tmp_path / "fit.nc").stat().st_size < whole.nbytes / 10
    assert_always(cfpp.load(tmp_path / "fit.nc", ability).abduct()["u"], whole)


def test_the_log_likelihood_has_the_latents_integrated_out():
    table = scores()
    fit = cfpp.SCM(ability).fit(table, batch_size=200, **OPTIONS | {"draws": 10})
    means = fit.posterior["b"].values[..., None] * table["x"].to_numpy()
    exact = stats.norm.logpdf(table["y"], means, 5**0.5)
    assert_always(fit.to_arviz()["log_likelihood"]["y"], exact, 1e-6)


def test_other_units_beyond_the_limit_of_memory(fit, monkeypatch):
    table = scores()[::-1].reset_index(drop=True) + 1
    with monkeypatch.context() as patch:
        patch.setattr(tiled_cells, "_KEPT", 0)
        patch.setattr(tiles, "MAX_BYTES", 8 * ROWS * 2000 - 1)
        with pytest.raises(QueryError, match="method='svi'"):
            fit.abduct(table)
        world = fit.abduct(table, method="svi", seed=0)
    assert set(world.routes["route"]) == {"tiled"}
    assert_ability(fit.posterior["b"], world["u"], table)


def test_a_unit_that_moves_far_with_the_parameters_is_refused(fit, monkeypatch):
    """With this `x`, one standard deviation of `b` moves the unit's `u` by 400 of its own."""
    table = scores()
    table.loc[7, ["x", "y"]] = 10_000, 10_000 * float(fit.posterior["b"].mean())
    monkeypatch.setattr(tiles, "MAX_BYTES", 8 * ROWS * 2000 - 1)
    with pytest.raises(FitError, match=r"moves much with the parameters, in row 7\b"):
        fit.abduct(table, method="svi", seed=0)


def test_skewed_posteriors_and_an_outlier():
    def model():
        sd = pyro.sample("sd", dist.HalfNormal(2))
        with cfpp.units():
            pyro.sample("y", dist.Poisson(pyro.sample("u", dist.Normal(0, sd)).exp()))

    rng = np.random.default_rng(0)
    y = np.r_[0, 400, rng.poisson(np.exp(1.2 * rng.normal(size=ROWS)))]
    fit = cfpp.SCM(model).fit({"y": y}, batch_size=300, **OPTIONS)
    sds, us = np.linspace(0.9, 1.6, 200), np.linspace(-9, 8, 3000)
    priors = stats.norm.logpdf(us, 0, sds[:, None])
    joint = {k: priors + stats.poisson.logpmf(k, np.exp(us)) for k in set(y)}
    marginal = {k: special.logsumexp(terms, 1) for k, terms in joint.items()}
    of_sd = sum(marginal[k] for k in y) + stats.norm.logpdf(sds, 0, 2)
    assert_moments(fit.posterior["sd"], *grid_moments(sds, of_sd), bias=0.03)
    u = fit.abduct()["u"]
    for count in 0, 400:
        of_u = special.logsumexp(joint[count] + (of_sd - marginal[count])[:, None], 0)
        mean, sd = grid_moments(us, of_u)
        assert_moments(u[..., list(y).index(count)], mean, sd)
        if not count:  # the mode, which an uncorrected Gaussian would give, is 0.12 higher
            assert_mean(u[..., y == 0].mean("unit"), mean, within=0.02, bias=0.003)


def test_rows_with_different_empty_cells():
    def model():
        b = pyro.sample("b", dist.Normal(0, 2))
        with cfpp.units():
            x, z = pyro.sample("x", dist.Normal(0, 1)), pyro.sample("z", dist.Normal(0, 2))
            t = pyro.sample("t", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(b * (x + z) + 0.5 * t, 2))

    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROWS, 2)) * [1, 2], columns=["x", "z"])
    table["t"] = rng.integers(2, size=ROWS).astype(float)
    table["y"] = table["x"] + table["z"] + table["t"] / 2 + 2 * rng.normal(size=ROWS)
    table.loc[::3, "x"] = table.loc[::4, "z"] = table.loc[::5, "t"] = np.nan
    fit = cfpp.SCM(model).fit(table, batch_size=250, **OPTIONS)
    bs = np.linspace(0.5, 1.5, 400)[:, None]
    known, variance = table[["x", "z"]].sum(axis=1), table["x"].isna() + 4 * table["z"].isna()
    centred, sds = table["y"].to_numpy() - bs * known.to_numpy(), (4 + bs**2 * [variance]) ** 0.5
    densities = sum(
        stats.norm.pdf(centred, t / 2, sds) * (table["t"] != 1 - t).values for t in (0, 1)
    )
    of_b = np.log(densities).sum(1) + stats.norm.logpdf(bs[:, 0], 0, 2)
    assert_moments(fit.posterior["b"], *grid_moments(bs[:, 0], of_b), bias=0.03)
    world, b = fit.abduct(), fit.posterior["b"]
    assert world.routes["route"][[1, 3, 5, 12]].tolist() == [
        "closed form",
        "tiled",
        "enumeration",
        "tiled",
    ]
    gain = 4 * b / (4 + 5 * b**2)  # row 12 has neither x nor z
    residual = world.unit(12, "z") - gain * (table["y"][12] - table["t"][12] / 2)
    assert_moments(residual / (4 - 4 * b * gain) ** 0.5, 0, 1)


@pytest.mark.parametrize("guide", [None, "amortised"])
def test_a_long_table_takes_tiles_unasked_and_learns_params(guide, monkeypatch):
    def model(x):
        b = pyro.param("b", torch.tensor(0.0))
        with cfpp.units():
            u = pyro.sample("u", dist.Normal(0, 1))
            pyro.sample("y", dist.Normal(b * x + 2 * u, 1))

    monkeypatch.setattr(minibatches, "LONG", ROWS - 1)
    monkeypatch.setattr(many_latents, "fits_in_memory", lambda count: False)
    table = scores()
    fit = cfpp.SCM(model).fit(table, guide=guide, max_steps=800, **OPTIONS)
    standard_error = (5 / (table["x"] @ table["x"])) ** 0.5
    assert (
        abs(fit.params["b"] - table["x"] @ table["y"] / (table["x"] @ table["x"]))
        < standard_error / 20
    )
    assert set(fit.abduct().routes["route"]) == {"tiled"}


def test_a_few_units_with_two_modes_are_refused():
    def model(rare):
        b = pyro.sample("b", dist.Normal(0, 2))
        with cfpp.units():
            u = pyro.sample("u", dist.Normal(0.2, 1))
            pyro.sample("y", dist.Normal(b + (1 - rare) * u + rare * u**2, 0.15))

    table = pd.DataFrame({"rare": 0.0, "y": np.random.default_rng(0).normal(0.2, 1, 5000)})
    table.loc[[1001, 2503]] = 1.0
    with pytest.raises(FitError, match=r"several modes in rows 1001.* 2503.*Fit by NUTS"):
        cfpp.SCM(model).fit(table, batch_size=250, **OPTIONS)


def test_gamma_latents_give_the_negative_binomial():
    def model():
        rate = pyro.sample("rate", dist.LogNormal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Poisson(rate * pyro.sample("g", dist.Gamma(2.0, 2.0))))

    y = np.random.default_rng(0).negative_binomial(2, 0.5, ROWS)
    fit = cfpp.SCM(model).fit({"y": y}, batch_size=300, **OPTIONS)
    rates, rate = np.linspace(1.4, 2.8, 500), fit.posterior["rate"].values[..., None]
    of_rate = stats.nbinom.logpmf(y[:, None], 2, 2 / (2 + rates)).sum(0) + stats.lognorm.logpdf(
        rates, 1
    )
    assert_moments(rate[..., 0], *grid_moments(rates, of_rate), bias=0.03)
    # Given the rate, each latent is Gamma(2 + y, 2 + rate).
    ranks = stats.gamma.cdf(fit.abduct()["g"] * (2 + rate), 2 + y)
    assert_mean(ranks.mean(2), 0.5, within=0.003, bias=0.001)
    assert_mean((ranks < 0.02).mean(2), 0.02, within=0.003, bias=0.001)


def test_impossible_evidence_outside_the_pilot_is_named(monkeypatch):
    def model(x):
        b = pyro.sample("b", dist.Normal(0, 2))
        with cfpp.units():
            pyro.sample("y", dist.Normal(b * x + pyro.sample("u", dist.Normal(0, 2)), 1))
            pyro.sample("w", dist.Uniform(0, x + 10))

    monkeypatch.setattr(many_latents, "_PILOT_ROWS", 50)
    table = scores().assign(w=np.where(np.arange(ROWS) == 7, 100, 1.0))
    with pytest.raises(DataError, match=r"possible in row 7\b"):
        cfpp.SCM(model).fit(table, batch_size=200, **OPTIONS)


def test_a_vector_latent_behind_an_observed_equation():
    def model(t):
        with cfpp.units():
            u = pyro.sample("u", dist.Normal(0, 1).expand([2]).to_event(1))
            pyro.deterministic("y", u[..., 0] + t * u[..., 1] + pyro.sample("e", dist.Normal(0, 1)))

    world = cfpp.SCM(model).abduct({"t": [1.0, 0.0, 2.0], "y": [3.0, 1.0, 0.0]}, seed=0)
    assert_moments(world.do(t=0)["y"][..., 0], 2, (2 / 3) ** 0.5)


def test_too_many_unknowns_in_a_row_are_refused_at_once():
    def model(x):
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            u = pyro.sample("u", dist.Normal(0, 1).expand([5]).to_event(1))
            pyro.sample("y", dist.Normal(b * x + u.sum(-1), 1))

    with pytest.raises(FitError, match="a row has 5 continuous unknowns, and the limit is 4"):
        cfpp.SCM(model).fit(scores(), batch_size=200, **OPTIONS)
