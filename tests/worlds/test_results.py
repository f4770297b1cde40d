"""Every result says what it rests on, and one unit's shows how much the coupling matters."""

import copy
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import xarray as xr
from scipy import stats

import cfpp
from cfpp import estimands
from tests.helpers import QUICK, Z


def study(dose):
    b = pyro.sample("b", dist.Normal(0, 1))
    with cfpp.units():
        m = pyro.sample("m", dist.Normal(b * dose, 1))
        pyro.sample("y", dist.Normal(m + dose, 1))


def confounded(dose):
    b = pyro.sample("b", dist.Normal(0, 1))
    with cfpp.units():
        u = pyro.sample("u", dist.Bernoulli(0.5))
        t = pyro.sample("t", dist.Bernoulli(0.3 + 0.4 * u))
        pyro.sample("y", dist.Normal(b * t + u + dose, 1))


@pytest.fixture(scope="module")
def world():
    rng = np.random.default_rng(0)
    table = {"dose": rng.random(20), "m": rng.normal(size=20), "y": rng.normal(size=20)}
    return cfpp.SCM(study).fit(table, "svi", 50, 2, seed=0, progress=False).abduct()


GAIN = pd.Interval(0, np.inf)
# Each sets the dose to `d`.
QUESTIONS = {
    "blip": lambda w, d: estimands.blip(w, ["dose"], "dose", "y", values=(0, d)),
    "causation": lambda w, d: cfpp.causation(w, "dose", "y", (0, d), event=GAIN),
    "conditional_effects": lambda w, d: estimands.conditional_effects(w, "dose", "y", (0, d)),
    "contrast": lambda w, d: cfpp.contrast(w.do(dose=d), w, "y"),
    "effect": lambda w, d: cfpp.effect(w, "dose", "y", (0, d)),
    "fairness": lambda w, d: estimands.fairness(w, "dose", "y", (0, d)),
    "mediation": lambda w, d: cfpp.mediation(w, "dose", "m", "y", (0, d), at=0),
    "potential_outcomes": lambda w, d: estimands.potential_outcomes(w, "dose", "y", (0, d)),
    "principal_strata": lambda w, d: cfpp.principal_strata(w, "dose", "m", "y", (0, d), taken=GAIN),
    "quantile_effect": lambda w, d: estimands.quantile_effect(w, "dose", "y", values=(0, d)),
    "response": lambda w, d: estimands.response(w, "dose", "y", (0, d)),
    "restricted_mean": lambda w, d: estimands.restricted_mean(w.do(dose=d), "y", 1),
    "shares": lambda w, d: estimands.shares(w, "dose", "y", (0, d), better="higher"),
    "spillover": lambda w, d: estimands.spillover(w, ["dose", "m"], ["m", "y"], values=(0, d)),
    "survival": lambda w, d: estimands.survival(w.do(dose=d), "y", [1]),
    "trajectory": lambda w, d: estimands.trajectory(w.do(dose=d), ["m", "y"]),
    "unit_effects": lambda w, d: estimands.unit_effects(w, "dose", "y", (0, d)),
    "path_effects": lambda w, d: estimands.path_effects(w, "dose", "y", values=(0, d)),
    "recourse": lambda w, d: estimands.recourse(w, "y", GAIN, {"dose": [d]}, 0),
    "attribute": lambda w, d: estimands.attribute(w.do(dose=d), "y", 0),
    "influence": lambda w, d: estimands.influence(w.do(dose=d), "y", samples=16),
    "what_if": lambda w, d: estimands.what_if(w, "y", 0, {"dose": d}),
    "a variable": lambda w, d: w.do(dose=d)["y"],
    "a natural value": lambda w, d: w.do(dose=d, y=0).natural("y"),
    "one unit": lambda w, d: w.do(dose=d).unit(0, "y"),
    "a dataset": lambda w, d: w.do(dose=d).to_dataset(),
    "a mean": lambda w, d: w.do(dose=d).mean("y"),
    "the mean of an array": lambda w, d: w.mean(w.do(dose=d)["y"]),
    "a rule": lambda w, d: w.do(dose=lambda v: v["dose"] * d).mean("y"),
    "a distribution": lambda w, d: w.do(dose=dist.Uniform(0, d)).mean("y"),
}


def shown(result):
    return repr(result if isinstance(result, pd.DataFrame) else cfpp.summary(result))


def test_no_estimand_is_left_out_of_these_tests():
    passes_on_anothers_result, gives_no_numbers = "coupling_sweep", "ignorability"
    for_long_tables = {"risk", "event_study"}  # see `tests/over_time`
    with_other_inputs = {"actual_causes", "change", "policy"}  # see `tests/why`
    parts = for_long_tables | with_other_inputs
    parts |= {"Policy", "WorldState", "TiledArray", "Population", "finish"}
    assert set(estimands.__all__) - parts - QUESTIONS.keys() == {
        passes_on_anothers_result,
        gives_no_numbers,
    }


@pytest.mark.parametrize("name", QUESTIONS)
def test_every_result_warns_of_extrapolation(world, name):
    assert "Extrapolation: 'dose'" in shown(QUESTIONS[name](world, 50.0))
    assert "Extrapolation" not in shown(QUESTIONS[name](world, 0.9))


def test_only_what_reaches_the_outcome_is_an_extrapolation(world):
    assert "Extrapolation" not in shown(world.do(dose=50, y=0)["y"])
    assert "'y'" not in shown(world.do(dose=50, y=50).to_dataset(["m"]))


@pytest.mark.parametrize("name", ["a variable", "one unit", "a dataset", "unit_effects", "what_if"])
def test_an_answer_about_units_names_its_couplings(world, name):
    assert "worlds: m (same quantile), y (same quantile)." in shown(QUESTIONS[name](world, 0.5))


def test_what_rests_on_no_coupling_names_none(world):
    people = cfpp.SCM(study).simulate({"dose": [0.0, 1.0]}, draws=5)
    for result in world["y"], world.do(m=0)["dose"], world.do(m=0).mean("y"), people.do(m=0)["y"]:
        assert "coupling" not in shown(result)


def test_an_unidentified_effect_says_so_in_every_form():
    table = {"dose": np.zeros(8), "t": [0, 1] * 4, "y": np.arange(8.0) / 4}
    world = cfpp.SCM(confounded).fit(table, **QUICK).abduct()
    for result in world.do(t=1).mean("y"), estimands.quantile_effect(world, "t", "y"):
        assert "does not identify" in shown(result)
    assert "does not identify" not in shown(world.do(dose=0).mean("y"))


def test_a_part_of_a_summary_keeps_its_notes(world):
    table = cfpp.summary(world.do(dose=0.5)["y"])
    for part in table[["mean", "5%"]].round(1), table["mean"], table.iloc[:2, :3], table.head():
        assert "Rests on a coupling" in repr(part)


def test_a_narrow_terminal_shows_every_column(world):
    table = cfpp.summary(1e-3 * cfpp.effect(world, "dose", "y", (0, 1)))
    with pd.option_context("display.width", 80, "display.max_columns", 0):
        header, _ = repr(table).splitlines()
    assert header.split() == list(table.dropna(axis=1).columns) != []


def test_every_dimension_has_a_coordinate():
    def vector():
        pyro.sample("v", dist.Normal(0, 1).expand([2, 3]).to_event(2))

    world = cfpp.SCM(vector).simulate(4, draws=2)
    for array in world["v"], world.noise("v"), world.mean("v"):
        assert set(array.dims) <= set(array.indexes)


@pytest.fixture(scope="module")
def patients():
    table = pd.DataFrame({"dose": [0.0, 1.0], "m": [3.0, 0.0], "y": [9.0, 1.0]}, ["ann", "bob"])
    return cfpp.SCM(cfpp.do(study, {"b": 2.0})).abduct(table, seed=0)


def assert_interval(table, mean, sd):
    error = Z * 2.11 * sd / 4000**0.5  # that of a normal's 5% quantile, from 4,000 draws
    expected = stats.norm.ppf([0.05, 0.95], mean, sd)
    np.testing.assert_allclose(table[["independent 5%", "independent 95%"]], expected, atol=error)


def test_one_units_interval_under_independent_noise(patients):
    """With new noise, m is N(2 dose, 1) and y is N(3 dose, 2)."""
    changed = patients.do(dose=1)
    for y in changed["y"].sel(unit="ann"), changed["y"].sel(unit=["ann"]), changed.unit("ann", "y"):
        table = cfpp.summary(y)
        assert table[["5%", "95%"]].iloc[0].tolist() == [12, 12]
        assert_interval(table.iloc[0], 3, 2**0.5)
        assert "With independent noise" in repr(table[["mean"]])
    assert_interval(cfpp.summary(changed["y"].sel(unit="bob")).iloc[0], 1, 1e-12)  # as in fact


def test_independent_noise_for_a_units_effect_curve_and_what_if(patients):
    effects = estimands.unit_effects(patients, "dose", "y", (0, 2))
    assert_interval(cfpp.summary(effects.sel(unit="ann")).iloc[0], 6 - 9, 2**0.5)
    assert_interval(cfpp.summary(effects.sel(unit="bob")).iloc[0], 6, 2)
    curve = estimands.response(patients, "dose", "y", [0, 2, 4], unit="ann")
    twice = estimands.response(patients, "dose", "y", [2, 2], unit="ann")
    assert_interval(cfpp.summary(twice).iloc[1], 6, 2**0.5)
    assert_interval(cfpp.summary(curve).iloc[2], 12, 2**0.5)
    assert_interval(cfpp.summary(curve.sel(dose=2)).iloc[0], 6, 2**0.5)
    assert_interval(cfpp.summary(estimands.what_if(patients, "y", "ann", {"m": 0})).iloc[1], 0, 1)


@pytest.mark.parametrize("zone", [None, "Europe/Paris"])
def test_a_unit_that_is_labelled_by_a_time(zone):
    times = pd.date_range("2020", periods=2, freq="h", tz=zone)
    table = pd.DataFrame({"dose": [0.0, 1.0], "y": [9.0, 1.0]}, times)
    world = cfpp.SCM(cfpp.do(study, {"b": 2.0})).abduct(table, seed=0)
    assert_interval(cfpp.summary(world.do(dose=2)["y"].isel(unit=1)).iloc[0], 6, 2**0.5)


def test_an_array_that_was_changed_gets_no_such_interval(patients):
    y = patients.do(dose=1)["y"].sel(unit="ann")
    in_place = copy.deepcopy(y)
    in_place += 1
    for other in y + 1, in_place, y.copy(data=y.values * 2), xr.concat([y, y], "again"):
        assert "ndependent" not in shown(other)


def test_such_an_array_can_still_be_pickled_and_written(patients, tmp_path):
    y = patients.do(dose=lambda v: v["dose"] + 1)["y"]
    assert pickle.loads(pickle.dumps(y)).identical(y)
    y.to_netcdf(tmp_path / "y.nc", engine="h5netcdf")
    assert "Rests on a coupling" in shown(xr.load_dataarray(tmp_path / "y.nc", engine="h5netcdf"))
