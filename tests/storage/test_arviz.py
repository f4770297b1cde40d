"""Both lines of ArviZ take what cfpp gives, and give cfpp the same figures."""

import datetime
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from scipy import stats

import cfpp
from cfpp.inference import arviz_bridge
from tests.helpers import QUICK, trial

BRIEF = {"method": "svi", "draws": 30, "chains": 2, "max_steps": 50, "seed": 0, "progress": False}
rough = pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")


def model(x, uses_t=True):
    b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        pyro.sample("y", dist.Normal(b[0] + b[1] * t * uses_t + b[2] * x, 1.0))


@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning")
def test_arviz_takes_a_fit_and_its_answers():
    az, fit = arviz_bridge.arviz(), cfpp.SCM(model).fit(trial(), **QUICK)
    worse = cfpp.SCM(lambda x: model(x, False)).fit(trial(), **QUICK)
    data = {"right": fit.to_arviz(), "wrong": worse.to_arviz()}
    assert az.compare(data, var_name="y").index[0] == "right"
    effect = cfpp.effect(fit.abduct(), "t", "y", by={"x": 2})
    ours, theirs = cfpp.summary(effect), az.summary(effect, round_to="none")
    for column in ("mean", "sd", "mcse_mean", "ess_bulk", "r_hat"):
        np.testing.assert_allclose(ours[column], theirs[column], rtol=1e-6)
    az.plot_forest(effect.to_dataset())
    (az.plot_ppc if arviz_bridge.is_old() else az.plot_ppc_dist)(data["right"], var_names="y")
    assert len(plt.get_fignums()) >= 2
    plt.close("all")


@pytest.mark.parametrize("k", [0.3, 0.9])
def test_pareto_k(k):
    ratios = stats.genpareto(k).ppf(np.linspace(0, 1, 4002)[1:-1])
    assert arviz_bridge.pareto_k(np.log(ratios)) == pytest.approx(k, abs=0.07)


def test_the_effective_sample_size_of_an_autoregression():
    """With correlation 0.5, a third of the draws count. The estimate has an error of about 4%."""
    draws = np.random.default_rng(0).normal(size=(4, 5000, 1))
    for i in range(1, 5000):
        draws[:, i] += 0.5 * draws[:, i - 1]
    found = arviz_bridge.diagnostics(draws)
    assert found["ess_bulk"] == pytest.approx(20_000 / 3, rel=0.15)
    assert 20_000 / 3 < found["ess_tail"] < 20_000 and found["r_hat"] < 1.01


def clinics(clinic):
    centre = pyro.sample("centre", dist.Normal(0, 2))
    spread = pyro.sample("spread", dist.HalfNormal(1.5))
    with pyro.plate("clinics", 3):
        level = pyro.sample("level", dist.Normal(centre, spread))
    shares = pyro.sample("shares", dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])))
    busy = pyro.sample("busy", dist.Bernoulli(0.25))
    pyro.factor("soft_limit", -(centre**4) / 100)
    pyro.sample("survey", dist.Normal(centre, 3), obs=torch.tensor(1.0))
    with cfpp.units():
        pyro.sample("grade", dist.Categorical(shares))
        pyro.sample("visits", dist.Poisson((level[clinic] + busy / 10).exp()))
        pyro.sample("wait", dist.Normal(level[clinic], 1))


VISITS = pd.DataFrame(
    {
        "clinic": [0, 1, 2] * 4,
        "grade": list("abcc") * 3,
        "visits": [3, np.nan, 0, 5, 2, 1, 4, 1, np.nan, 2, 2, 0],
        "wait": [1.0, 0.0, -1.0] * 4,
    }
)


@pytest.fixture(scope="module")
def clinic_fit():
    with warnings.catch_warnings(action="ignore", category=cfpp.errors.FitWarning):
        return cfpp.SCM(clinics).fit(VISITS, **QUICK | {"draws": 100, "chains": 2})


@rough
@pytest.mark.parametrize("column", [None, "wait"])
def test_the_log_prior_is_each_shared_latents_density_given_its_parents(clinic_fit, column):
    """It has no Jacobian and no observed site, whether or not a unit has latents."""

    def with_latents(clinic):
        clinics(clinic)
        with cfpp.units():
            pyro.sample("z", dist.Normal(pyro.sample("u", dist.Normal(0, 1)), 1))

    fit = clinic_fit
    if column:
        fit = cfpp.SCM(with_latents, columns={"z": column}).fit(VISITS, **BRIEF)
    centre, spread, level, shares, busy = (
        fit.posterior[name].values for name in ("centre", "spread", "level", "shares", "busy")
    )
    expected = {
        "centre": stats.norm(0, 2).logpdf(centre),
        "spread": stats.halfnorm(0, 1.5).logpdf(spread),
        "level": stats.norm(centre[..., None], spread[..., None]).logpdf(level).sum(2),
        "shares": np.apply_along_axis(stats.dirichlet([1, 2, 3]).logpdf, 2, shares),
        "busy": stats.bernoulli(0.25).logpmf(busy),
        "soft_limit": -(centre**4) / 100,
    }
    log_prior = fit.to_arviz().log_prior
    assert set(log_prior.data_vars) == set(expected)
    for name, density in expected.items():
        np.testing.assert_allclose(log_prior[name], density, rtol=1e-9, atol=1e-12)


@pytest.mark.skipif(arviz_bridge.is_old(), reason="ArviZ 0.23 has no `psense_summary`")
def test_prior_sensitivity_finds_the_prior_that_fights_the_data():
    def two_priors(x):
        free, pinned = (
            pyro.sample("free", dist.Normal(0, 50)),
            pyro.sample("pinned", dist.Normal(0, 0.1)),
        )
        with cfpp.units():
            pyro.sample("y", dist.Normal(free + pinned * x, 1))

    x = np.array([-1.0, 1.0] * 50)
    data = cfpp.SCM(two_priors).fit({"x": x, "y": 1 + x}, **QUICK).to_arviz()
    sensitivity = arviz_bridge.arviz().psense_summary(data)["prior"]
    assert sensitivity["free"] < 0.05 < sensitivity["pinned"]  # ArviZ's own threshold


@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning")
def test_discrete_sites_are_integers_and_arviz_plots_them(clinic_fit, tmp_path):
    az, data = arviz_bridge.arviz(), clinic_fit.to_arviz()
    clinic_fit.save(tmp_path / "fit.nc")
    saved = az.from_netcdf(str(tmp_path / "fit.nc"))
    counted = VISITS["visits"].dropna()
    for group in (data.observed_data, data.posterior_predictive, saved.observed_data):
        kinds = {name: array.dtype.kind for name, array in group.data_vars.items()}
        assert kinds == {"grade": "i", "visits": "i", "wait": "f"}
        assert group["visits_unit"].values.tolist() == counted.index.tolist()
    assert data.observed_data["visits"].values.tolist() == counted.tolist()
    assert data.log_likelihood["visits"].dims == data.posterior_predictive["visits"].dims
    assert data.posterior["busy"].dtype.kind == "i"
    for group in (data.posterior, data.sample_stats, data.log_prior, saved.posterior):
        assert set(group.dims) <= set(group.coords)
    az.plot_rank(data, var_names=["level", "shares"])
    if arviz_bridge.is_old():
        az.plot_ppc(data, var_names="visits", num_pp_samples=5)
    else:
        az.plot_ppc_rootogram(data, var_names="visits")
        assert len(az.psense_summary(data, var_names=["level", "shares"])) == 6
    plt.close("all")


def test_counts_that_are_observed_in_part_of_a_row_keep_their_gaps():
    def pairs():
        rate = pyro.sample("rate", dist.Gamma(2, 1))
        with cfpp.units():
            pyro.sample("n", dist.Poisson(rate).expand([2]).to_event(1))

    counts = np.array([[1, 2], [np.nan, 3], [0, 4]])
    data = cfpp.SCM(pairs).fit({"n": counts}, **QUICK).to_arviz()
    np.testing.assert_array_equal(data.observed_data["n"], counts)
    assert data.posterior_predictive["n"].dtype == data.observed_data["n"].dtype


def awkward_names(x):
    with pyro.plate("per/arm", 2):
        slope = pyro.sample("mg/l", dist.Normal(0, 1))
    shift = pyro.sample("mg|l", dist.Normal(10, 1))
    with cfpp.units():
        pyro.sample("ill", dist.Bernoulli(logits=x))
        pyro.sample("cases/day", dist.Normal(slope.sum() * x + shift, 1))


LABELS = {
    "periods": (pd.period_range("2021Q1", periods=2, freq="Q"), ["2021Q1", "2021Q2"]),
    "time zones": (
        pd.date_range("2021", periods=2, tz="Asia/Tokyo"),
        ["2021-01-01 00:00:00+09:00", "2021-01-02 00:00:00+09:00"],
    ),
    "times": (pd.date_range("2021", periods=2), list(pd.date_range("2021", periods=2))),
    "dates": ([datetime.date(2021, 1, 1), datetime.date(2021, 1, 2)], ["2021-01-01", "2021-01-02"]),
    "mixed": ([1, "1"], ["1", "'1'"]),
    "intervals": (pd.interval_range(0, 2), ["(0, 1]", "(1, 2]"]),
    "levels": (
        pd.MultiIndex.from_arrays(
            [pd.period_range("2021", periods=2), [1, "a"]], names=["d/m", "k"]
        ),
        [0, 1],
    ),
}


@rough
@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("kind", LABELS)
def test_any_names_and_labels_can_be_written_and_read_back(kind, tmp_path):
    index, labels = LABELS[kind]
    ill = pd.Categorical([datetime.date(2020, 1, 1), datetime.date(2020, 1, 2)])
    table = pd.DataFrame({"x": [0.0, 1.0], "ill": ill, "cases/day": [9.0, 12.0]}).set_axis(index)
    fit = cfpp.SCM(awkward_names).fit(table, **BRIEF)
    data = fit.to_arviz()
    data.to_netcdf(str(tmp_path / "arviz.nc"), engine="h5netcdf")
    (data.to_datatree() if arviz_bridge.is_old() else data).to_zarr(tmp_path / "arviz.zarr")
    fit.save(tmp_path / "fit.nc")
    for name, engine in [("arviz.nc", "h5netcdf"), ("arviz.zarr", "zarr"), ("fit.nc", "h5netcdf")]:
        with xr.open_datatree(tmp_path / name, engine=engine) as tree:
            assert tree["observed_data"]["unit"].to_index().tolist() == labels
            assert tree["observed_data"]["cases|day"].values.tolist() == [9, 12]
            assert tree["posterior"]["mg|l_"].dims == ("chain", "draw", "per|arm")
            np.testing.assert_array_equal(tree["posterior"]["mg|l_"], fit.posterior["mg/l"])
            np.testing.assert_array_equal(tree["posterior"]["mg|l"], fit.posterior["mg|l"])
    for chunks in (None, 1):
        draws = fit.abduct(chunks=chunks)["cases/day"]
        cfpp.to_parquet(draws, tmp_path / f"{chunks}")
        means = (
            pd.read_parquet(tmp_path / f"{chunks}").groupby("unit", sort=False)["cases/day"].mean()
        )
        assert means.tolist() == [9, 12]
        assert list(map(str, means.index)) == list(map(str, labels))
