"""A table of counts gives the answers of the table with its rows repeated."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import xarray as xr
from pyro import poutine
from scipy import stats

import cfpp
from cfpp import checks, estimands
from cfpp.errors import QueryError
from tests.helpers import QUICK, Z, assert_always, assert_mean, assert_moments, mcse


def chain(z):
    a, c, b = (pyro.sample(k, dist.Normal(0, 2).expand([3]).to_event(1)) for k in "acb")
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=a[0] + a[1] * z))
        m = pyro.sample("m", dist.Bernoulli(logits=c[0] + c[1] * t))
        pyro.sample("y", dist.Bernoulli(logits=b[0] + b[1] * t + b[2] * m))


def counted():
    table = pd.DataFrame(itertools.product([0, 1], repeat=4), columns=list("ztmy"))
    return table.assign(n=[60, 11, 14, 9, 4, 7, 0, 13, 21, 3, 6, 4, 15, 17, 22, 54])


def repeated(table):
    return table.loc[table.index.repeat(table["n"])].reset_index(drop=True)


@pytest.fixture(scope="module")
def fits():
    scm, options = cfpp.SCM(chain), {**QUICK, "draws": 500}
    return scm.fit(counted(), counts="n", **options), scm.fit(repeated(counted()), **options)


def assert_same_distribution(a, b):
    a, b = (np.asarray(draws, dtype=float) for draws in (a, b))
    for power in (1, 2):
        ours, theirs = (a - b.mean()) ** power, (b - b.mean()) ** power
        error = Z * np.hypot(mcse(ours), mcse(theirs))
        assert abs(ours.mean() - theirs.mean()) <= error < 0.5 * b.std() ** power


QUESTIONS = {
    "effect": lambda w: cfpp.effect(w, "t", "y"),
    "on the treated": lambda w: cfpp.effect(w, "t", "y", among="treated", scale="ratio"),
    "in the sample": lambda w: cfpp.effect(w, "t", "y", target="sample"),
    "by": lambda w: cfpp.effect(w, "t", "y", by="z").sel(z=1),
    "mean": lambda w: w.mean("y"),
    "mean of an array": lambda w: w.mean(w.do(t=1)["y"] > w["y"]),
    "necessity": lambda w: cfpp.causation(w, "t", "y")["necessity"],
    "helped": lambda w: estimands.shares(w, "t", "y", better="higher")["helped"],
    "compliers": lambda w: cfpp.principal_strata(w, "z", "t", "y")["share"].sel(stratum="complier"),
    "indirect": lambda w: cfpp.mediation(w, "t", "m", "y")["natural_indirect"],
}


@pytest.mark.parametrize("question", QUESTIONS)
def test_every_estimand_is_that_of_the_repeated_rows(fits, question):
    assert_same_distribution(*(QUESTIONS[question](fit.abduct()) for fit in fits))


def test_so_are_the_second_opinions(fits):
    by_counts, by_rows = (checks.ipw(fit, "t", "y") for fit in fits)
    assert by_counts.attrs["estimate"] == pytest.approx(by_rows.attrs["estimate"], abs=1e-3)
    assert_same_distribution(by_counts, by_rows)


def test_the_order_of_repeated_rows_is_no_serial_correlation(fits):
    assert checks.noise(fits[0]).passed


def test_units_keep_the_label_of_their_row(fits):
    world, table = fits[0].abduct(), counted()
    assert "counts='n' (16 rows)" in str(fits[0]) and "260 units" in str(fits[0])
    assert_always(world["y"].sel(unit=15), 1)
    assert world["y"].sel(unit=15).sizes["unit"] == 54
    assert_always(world.unit(7, "m"), 1)
    with pytest.raises(QueryError, match="count of 0"):
        world.unit(6, "y")
    by_name = world.mean("y", among={"z": 1})
    mask = table["z"] == 1
    for by_row in (mask[::-1], mask.to_numpy(), xr.DataArray(mask.rename_axis("unit"))):
        assert_always(world.mean("y", among=by_row), by_name.values)


def two_arms(t):
    p = pyro.sample("p", dist.Beta(1, 1).expand([2]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Bernoulli(p[t]))


def scaled(t, n):
    p = pyro.sample("p", dist.Beta(1, 1).expand([2]).to_event(1))
    with pyro.plate("rows", len(t)), poutine.scale(scale=n):
        pyro.sample("y", dist.Bernoulli(p[t]))


def four_cells(*counts):
    return pd.DataFrame({"t": [0, 0, 1, 1], "y": [0, 1, 0, 1], "n": counts})


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_million_units(method):
    table = four_cells(720_000, 80_000, 150_000, 50_000)
    world = cfpp.SCM(two_arms).fit(table, method, counts="n", **QUICK).abduct()
    sd = np.hypot(stats.beta(80_001, 720_001).std(), stats.beta(50_001, 150_001).std())
    assert_moments(cfpp.effect(world, "t", "y"), 0.15, sd)
    assert_moments(world.mean("y"), 0.13, np.sqrt(0.13 * 0.87 / 1e6))


def test_averages_by_row_and_by_unit_share_their_bootstrap():
    table = four_cells(1500, 300, 3, 400)
    world = cfpp.SCM(two_arms).fit(table, counts="n", **{**QUICK, "draws": 500}).abduct()
    assert_always(world.mean(world["y"]), world.mean("y").values)
    rows = cfpp.SCM(two_arms).fit(repeated(table), **{**QUICK, "draws": 500}).abduct()
    assert_same_distribution(*(w.mean(w.do(t=1)["y"] - w["y"]) for w in (world, rows)))


def test_a_scale_by_row_is_a_count():
    table = four_cells(90, 10, 6, 14)
    fit = cfpp.SCM(scaled).fit(table, **QUICK)
    assert_moments(fit.posterior["p"][..., 1], 15 / 22, stats.beta(15, 7).std())
    assert_mean(fit.abduct().mean("y"), 24 / 120, within=0.05)
    assert "poutine.scale" in str(fit) and fit.graph().nodes == ["t", "y"]
    assert_mean(fit.abduct(four_cells(1, 3, 0, 0)).mean("y", target="sample"), 0.75)
    assert fit.simulate(table[["t"]])["y"].sizes["unit"] == 4
    again = cfpp.SCM(scaled).fit(table, counts="n", **QUICK)
    assert_always(again.posterior["p"], fit.posterior["p"].values)


def test_each_unit_of_a_row_has_latents_of_its_own():
    def frail():
        mu = pyro.sample("mu", dist.Normal(0, 10))
        with cfpp.units():
            pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(mu, 1)), 1))

    table = pd.DataFrame({"y": [0.0, 4.0], "n": [15, 5]})
    fit, precision = cfpp.SCM(frail).fit(table, counts="n", **QUICK), 20 / 2 + 0.01
    assert_moments(fit.posterior["mu"], 10 / precision, precision**-0.5)


def test_counts_in_abduct_and_simulate():
    def known(t):
        with cfpp.units():
            pyro.sample("y", dist.Bernoulli(0.2 + 0.4 * t))

    table, scm = four_cells(50, 10, 10, 30), cfpp.SCM(known)
    assert_moments(scm.simulate(table, counts="n", seed=0).mean("y"), 0.36, np.sqrt(19.2) / 100)
    necessity = cfpp.causation(scm.abduct(table, counts="n", seed=0), "t", "y", target="sample")
    assert_moments(necessity["necessity"], 2 / 3, np.sqrt(2 / 9 / 30))


def test_an_array_is_ambiguous_if_the_counts_add_up_to_the_number_of_rows():
    table = four_cells(0, 1, 0, 3)
    world = cfpp.SCM(two_arms).simulate(table, counts="n", draws=5, seed=0)
    with pytest.raises(QueryError, match="for each row, or for each unit"):
        world.mean(np.arange(4))
    assert_always(world.mean(pd.Series(np.arange(4))), 2.5)
