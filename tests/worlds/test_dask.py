"""Lazy worlds give what worlds in memory give, under every scheduler."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import dask
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from pyro.poutine.runtime import _PYRO_STACK

import cfpp
from cfpp import estimands
from cfpp.errors import CfppError, QueryError, SlowPathWarning


def make_model():
    """A local function, which workers get by value, as they would one from a notebook's cell."""

    def model(x):
        b = pyro.sample("b", dist.Normal(1, 0.3).expand([3]).to_event(1))
        with cfpp.units():
            frail = pyro.sample("frail", dist.Bernoulli(0.4))
            z = pyro.sample("z", dist.Bernoulli(logits=x))
            d = pyro.sample("d", dist.Bernoulli(logits=2 * z - frail))
            m = pyro.sample("m", dist.Normal(b[0] * d + x, 1 + frail))
            y = pyro.sample("y", dist.Gamma(3.0, 3 / (b[1] * m / 3 + b[2] * z).exp()))
            pyro.sample("well", dist.Bernoulli(logits=y - 3))
            pyro.sample("pair", dist.Normal(y[:, None], 1.0).expand([len(x), 2]).to_event(1))

    return model


@pytest.fixture(scope="module")
def fit():
    scm = cfpp.SCM(make_model(), {"pair": ["left", "right"]})
    x = pd.DataFrame({"x": np.linspace(-1, 1, 90)}, [f"p{i}" for i in range(90)])
    data = scm.simulate(x, draws=1, chains=1, seed=0).to_frame().drop(columns="frail")
    data.loc[data.index[::9], "well"] = np.nan
    return scm.fit(data, "svi", draws=20, chains=2, seed=0, progress=False)


def gain(w):
    return w.do(z=1)["y"] - w.do(z=0)["y"]


def compliers(w):
    return (w.do(z=1)["d"] == 1) & (w.do(z=0)["d"] == 0)


DOSES = xr.DataArray([0.0, 1.0, 2.0], {"dose": [0, 1, 2]})
QUESTIONS = {
    "variables": lambda w: w.do(z=1).to_dataset(),
    "a column": lambda w: w.do(m=DOSES)["right"],
    "noise": lambda w: w.noise("d"),
    "natural": lambda w: w.do(z=1, d=0).natural("d"),
    "a rule": lambda w: w.do(m=lambda v: v["m"] - v["m"].mean())["y"],
    "a random value": lambda w: w.do(z=dist.Bernoulli(0.3))["y"],
    "nested": lambda w: w.do(z=1, m=w.do(z=0)["m"])["y"],
    "nested, one unit": lambda w: w.do(z=1, m=w.do(z=0)["m"]).unit("p7", "y"),
    "nested, with a rule": lambda w: w.do(z=lambda v: 1 - v["z"], m=w.do(z=0)["m"]).mean("y"),
    "effect": lambda w: cfpp.effect(w, "z", "y", among="overlap", by={"x": 3}),
    "hidden groups": lambda w: cfpp.effect(w, "z", "y", by="frail", among={"d": 1}),
    "arrays": lambda w: w.mean(gain(w), among=compliers(w), weights=w["y"]),
    "clusters": lambda w: w.mean("y", among=compliers(w), cluster="frail"),
    "by a lazy array": lambda w: w.mean("y", by=compliers(w).rename("complier")),
    "mediation": lambda w: cfpp.mediation(w, "z", "m", "y"),
    "strata": lambda w: cfpp.principal_strata(w, "z", "d", "y"),
    "causation": lambda w: cfpp.causation(w, "z", "well"),
    "shares": lambda w: estimands.shares(w, "z", "y", better="higher", margin=1),
    "quantiles": lambda w: estimands.quantile_effect(w, "z", "y"),
    "unit effects": lambda w: estimands.unit_effects(w, "z", "y"),
    "survival": lambda w: estimands.survival(w.do(z=1), "y", [1, 2]),
    "fairness": lambda w: estimands.fairness(w, "z", lambda table: table["m"]),
    "table": lambda w: estimands.potential_outcomes(w, "z", "y"),
    "summary": lambda w: cfpp.summary(w.do(m=DOSES).to_dataset(["pair", "b"])),
}


def assert_same(found, expected):
    if isinstance(expected, pd.DataFrame):
        pd.testing.assert_frame_equal(found, expected, rtol=1e-9, atol=1e-12)
    else:
        xr.testing.assert_allclose(found.compute(), expected, rtol=1e-9, atol=1e-12)
        assert found.attrs == expected.attrs


@pytest.mark.parametrize("name", QUESTIONS)
def test_chunks_change_no_answer(fit, name):
    expected = QUESTIONS[name](fit.abduct())
    for chunks in (50, {"draw": 15}):
        assert_same(QUESTIONS[name](fit.abduct(chunks=chunks)), expected)


@pytest.mark.parametrize("name", ["a column", "nested", "a rule", "arrays"])
def test_compiled_chunks_change_no_answer(fit, name, monkeypatch):
    expected = QUESTIONS[name](fit.abduct())
    monkeypatch.setattr("cfpp.worlds.replay._WORTH_COMPILING", 0)
    assert_same(QUESTIONS[name](fit.abduct(chunks=44)), expected)


def test_what_is_lazy(fit, monkeypatch):
    assert fit.abduct()["y"].chunks is None and fit.abduct(chunks=40)["b"].chunks is None
    assert fit.simulate(chunks=40)["y"].chunks == ((2,), (20,), (40, 40, 10))
    assert cfpp.effect(fit.abduct(chunks="auto"), "z", "y").chunks is None
    monkeypatch.setattr("cfpp.worlds.lazy.chunks._LARGE", 8 * 40 * 90 - 1)
    assert fit.abduct()["y"].chunks
    with pytest.raises(CfppError, match="'unit' or 'draw'"):
        fit.abduct(chunks={"units": 5})


def test_a_summary_is_that_of_pandas(fit):
    x = gain(fit.abduct()).where(compliers(fit.abduct()))
    table, pooled = cfpp.summary(x.chunk(unit=25)), pd.DataFrame(x.values.reshape(40, 90))
    for column, expected in {
        "mean": pooled.mean(),
        "sd": pooled.std(),
        "5%": pooled.quantile(0.05),
        "empty": pooled.isna().mean(),
    }.items():
        np.testing.assert_allclose(table[column], expected)


def test_a_long_summary_diagnoses_some_rows():
    draws = np.random.default_rng(0).normal(size=(2, 50, 6000))
    table = cfpp.summary(xr.DataArray(draws, dims=["chain", "draw", "unit"]))
    alone = cfpp.summary(xr.DataArray(draws[..., 30], dims=["chain", "draw"]))
    np.testing.assert_allclose(table.iloc[30], alone.iloc[0])
    assert table["r_hat"].count() == 200 and "only 200" in table.notes[0]


def test_a_summary_of_an_array_divided_by_draws(fit, monkeypatch):
    expected = cfpp.summary(gain(fit.abduct()))
    monkeypatch.setattr("cfpp.worlds.lazy.chunks._LARGE", 50_000)
    with pytest.warns(SlowPathWarning, match="divided by draws"):
        assert_same(cfpp.summary(gain(fit.abduct(chunks={"draw": 10}))), expected)


@pytest.mark.parametrize("chunks", [None, 50])
def test_a_rule_keeps_the_values_that_it_was_made_with(fit, chunks):
    world, worlds = fit.abduct(chunks=chunks), []
    for shift in (1, 2, 3):
        worlds.append(world.do(m=lambda v: v["m"] + shift))  # noqa: B023
    shifts = [(own["m"] - world["m"]).mean() for own in worlds]
    np.testing.assert_allclose(shifts, [1, 2, 3])


def test_a_model_that_changes_under_a_lazy_array_is_refused(monkeypatch):
    def model(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(float(os.environ["SLOPE"]) * x, 1))

    monkeypatch.setenv("SLOPE", "2")  # unlike a variable, this is beyond the world's own copy
    y = cfpp.SCM(model).simulate({"x": np.arange(9.0)}, draws=5, chunks=4)["y"]
    monkeypatch.setenv("SLOPE", "7")
    with pytest.raises(QueryError, match="has changed since"):
        y.compute()


def test_faults_in_a_chunk_are_named(fit):
    world = fit.abduct(chunks=20)
    with pytest.raises(QueryError, match="missing in row 'p55'"):
        world.do(m=world["m"].where(world["m"].unit != "p55"))["y"].compute()
    with pytest.raises(QueryError, match="True or False"):
        world.mean("y", among=world["m"])


def test_what_cannot_fit_in_memory_is_refused_at_once():
    def model():
        with cfpp.units():
            pyro.sample("y", dist.Normal(0, 1))

    y = cfpp.SCM(model).simulate(100_000, draws=250_000, seed=0)["y"]
    with pytest.raises(QueryError, match=r"745\.1 GiB.*`\.sel`"):
        y.compute()
    with pytest.raises(QueryError, match=r"745\.1 GiB"):
        cfpp.plots.effects(y)


def test_threads_do_not_mix_their_sites(fit):
    expected = [gain(fit.abduct(seed=seed)) for seed in range(4)]
    with dask.config.set(num_workers=4), ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda seed: gain(fit.abduct(seed=seed, chunks=15)).compute(), range(4))
        for ours, theirs in zip(found, expected, strict=True):
            assert_same(ours, theirs)
    assert not _PYRO_STACK


def test_a_progress_bar(fit, capsys):
    cfpp.effect(fit.abduct(chunks=50), "z", "y")
    assert "Averaging" in capsys.readouterr().err
    with dask.config.set({"cfpp.progress": False}):
        cfpp.effect(fit.abduct(chunks=50), "z", "y")
    assert not capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("chunks", [None, 25, {"draw": 8}])
def test_zarr_and_parquet(fit, tmp_path, chunks):
    expected, lazy = (
        w.do(z=1).to_dataset(["y", "pair"]) for w in (fit.abduct(), fit.abduct(chunks=chunks))
    )
    lazy.to_zarr(tmp_path / "draws.zarr")
    stored = xr.open_zarr(tmp_path / "draws.zarr")
    xr.testing.assert_allclose(stored.compute(), expected)
    assert_same(fit.abduct().mean(stored["y"]), fit.abduct().mean(expected["y"]))
    cfpp.to_parquet(lazy, tmp_path / "draws")
    table = pd.read_parquet(tmp_path / "draws").set_index(["chain", "draw", "unit", "pair_dim_0"])
    pd.testing.assert_frame_equal(
        table.sort_index(), expected.to_dataframe().sort_index(), check_index_type=False
    )
    with pytest.raises(QueryError, match="exists"):
        cfpp.to_parquet(lazy, tmp_path / "draws")


def test_a_cluster_gives_the_same_even_if_a_worker_is_killed(fit, tmp_path):
    names = ["variables", "nested", "arrays", "strata", "summary"]
    expected = [QUESTIONS[name](fit.abduct()) for name in names]
    trigger = tmp_path / "killed"

    def kill_once(block, block_id=None):
        if block_id[2] == 5 and not trigger.exists():
            trigger.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    options = {"host": "127.0.0.1", "dashboard_address": None, "threads_per_worker": 2}
    with LocalCluster(n_workers=2, **options) as cluster, Client(cluster):
        for name, answer in zip(names, expected, strict=True):
            assert_same(QUESTIONS[name](fit.abduct(chunks=30)), answer)
        world = fit.abduct(chunks=10)
        y = gain(world)
        found = world.mean(y.copy(data=y.data.map_blocks(kill_once, meta=y.data._meta)))
    assert trigger.exists()
    assert_same(found, fit.abduct().mean(gain(fit.abduct())))


@pytest.mark.parametrize("chunks", [None, 2])
def test_zarr_keeps_a_name_with_a_slash_and_an_index_of_periods(chunks, tmp_path):
    def ill():
        pyro.sample("days/year", dist.Normal(pyro.sample("t", dist.Bernoulli(0.5)), 1))

    table = pd.DataFrame({"t": 0, "days/year": [1.0, 2, 4]}, pd.period_range("2020", periods=3))
    world = cfpp.SCM(ill).abduct(table, draws=2, chunks=chunks).do(t=1)
    cfpp.to_zarr(world.to_dataset(), tmp_path / "draws")
    written = xr.open_zarr(tmp_path / "draws", consolidated=False)["days|year"]
    assert (written == [2, 3, 5]).all() and written["unit"].values[0] == "2020-01-01"
    assert "same quantile" in written.attrs["couplings"]
