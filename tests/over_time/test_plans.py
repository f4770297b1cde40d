"""What `do` takes over time, what is given at the start, and what ends do."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr

import cfpp
from cfpp.errors import QueryError
from cfpp.worlds import replay
from tests.helpers import assert_always, assert_mean, assert_moments
from tests.over_time.processes import NAMES, BinaryProcess, with_gaps
from tests.over_time.test_tables import ALWAYS, TABLE, world_of

NAN = np.nan
BY_ROW = TABLE.set_index(["id", "t"])["dose"]


@pytest.mark.parametrize(
    ("plan", "doses"),
    [
        ([NAN, 0, 1], [[0, 0, 1], [0, 0, 1]]),
        ({2: 1}, [[0, 1, 1], [0, 0, 1]]),
        (pd.Series({0: 1}), [[1, 1, 0], [1, 0, 1]]),
        (pd.Series({1: 1, 2: 0}).rename_axis("id"), [[1, 1, 1], [0, 0, 0]]),
        (1 - BY_ROW, [[1, 0, 1], [1, 1, 0]]),
        (xr.DataArray([1, NAN], {"time": [0, 2]}), [[1, 1, 0], [1, 0, 1]]),
        (lambda v: v.lag("dose", initial=1) == 0, [[0, 1, 0], [0, 1, 0]]),
        (lambda v: v.lag("y", 2, initial=0) > 1, [[0, 0, 0], [0, 0, 1]]),
        (lambda v: 1 if v.time == 0 else v["dose"], [[1, 1, 0], [1, 0, 1]]),
    ],
)
def test_the_forms_of_a_plan(plan, doses):
    assert_always(world_of(TABLE).do(dose=plan)["dose"][0, 0], doses)


def test_a_later_plan_wins_only_where_it_has_values():
    assert_always(world_of(TABLE).do(dose=1).do(dose={1: 0})["dose"][0, 0], [[1, 0, 1]] * 2)


def test_a_grid_of_plans_keeps_its_dimension():
    plans = xr.DataArray(
        [[1, 1, 1], [NAN, NAN, NAN]], {"plan": ["always", "as it was"]}, ["plan", "time"]
    )
    outcomes = world_of(TABLE).do(dose=plans)["y"][0, 0]
    assert_always(outcomes.sel(plan="always"), ALWAYS)
    assert_always(outcomes.sel(plan="as it was"), TABLE["y"].to_numpy().reshape(2, 3))


@pytest.mark.parametrize(
    ("plan", "words"),
    [
        (lambda v: v.lag("y", initial=0) > v.lag("y", initial=0).mean(), "looks across units"),
        (lambda v: 1 if v["size"].max() > 1 else 0, "looks across units"),
        (lambda v: v["y"] > 0, "not among the variables so far"),
        (lambda v: v.lag("dose"), "initial=0"),
        (lambda v: v["size"], "cannot take in unit 2 at time 0"),
        (pd.Series({1: 1, 2: 0}), "units or times"),
        ({7: 1}, "the periods run from 0 to 2"),
        ([1, 0, 1, 0], "each of the 3 periods"),
    ],
)
def test_a_plan_that_has_no_one_meaning_is_refused(plan, words):
    with pytest.raises(QueryError, match=words):
        world_of(TABLE).do(dose=plan)["y"]


def test_a_random_plan_is_drawn_anew_in_each_period():
    scm = cfpp.SCM(world_of(TABLE).state.program.spec.model, unit="id", time="t")
    doses = scm.abduct(TABLE, seed=0).do(dose=dist.Bernoulli(0.3))["dose"].sel(unit=1)
    assert_mean(doses.prod("time"), 0.3**3, within=0.1)


def test_a_grace_period():
    def model(level):
        with cfpp.units():
            pyro.sample("A", dist.Bernoulli(0.5))

    def within_two_periods(v):
        must = (v.lag("level", 2, initial=0) > 0) | (v.lag("A", initial=0) == 1)
        may = (v["level"] > 0) | (v.lag("level", initial=0) > 0)
        return torch.where(must, 1, torch.where(may, v["A"], 0))

    table = pd.DataFrame({"t": range(5), "level": [0, 1, 0, 0, 0]})
    world = cfpp.SCM(model, time="t").simulate(table, seed=0).do(A=within_two_periods)
    for time, share in enumerate([0, 0.5, 0.75, 1, 1]):
        assert_mean(world["A"].sel(time=time), share, within=0.1)


def from_given(dose):
    with cfpp.units():
        mean = pyro.deterministic("mean", 0.5 * cfpp.lag("y") + dose)
        pyro.sample("y", dist.Normal(mean, 1))


def test_without_initial_the_first_value_is_given():
    world = world_of(TABLE, from_given, ends=())
    assert_always(world.do(dose=[NAN, 1, 1])["y"][0, 0], [[0.5, 1, 0], [2, 1, 3.5]])
    assert_always(world.do(y={0: 0})["y"][0, 0], [[0, 0.75, -1.125], [0, -1, 2.5]])
    assert world["mean"].sel(time=0).isnull().all() and world.noise("y").sel(time=0).isnull().all()
    refusal = "in units 1, 2 at time 0, where it is taken as given, as its mechanism reads 'y' from"
    with pytest.raises(QueryError, match=refusal):
        world.do(dose=1)["y"]
    simulated = cfpp.SCM(from_given, unit="id", time="t").simulate(TABLE, seed=0)["y"].sel(unit=2)
    assert_always(simulated.sel(time=0), 2)
    assert_moments(simulated.sel(time=1), 1, 1)


def mortal(x):
    with cfpp.units():
        before = pyro.sample("before", dist.Normal(cfpp.lag("before", initial=0) + x, 1))
        pyro.sample("died", dist.Bernoulli(0.2))
        pyro.sample("after", dist.Normal(before, 1))


DIED = pd.DataFrame({"id": [1, 2, 2, 2], "t": [0, 0, 1, 2], "died": [1, 0, 0, 0], "before": 1.0})


def test_who_lives_longer_gets_fresh_noise_that_worlds_share():
    world = cfpp.SCM(mortal, unit="id", time="t", ends="died").abduct(DIED.assign(x=2), seed=0)
    assert_always(world["before"][0, 0, 0], [1, NAN, NAN])
    assert world["after"].sel(unit=1).isnull().all()
    saved = world.do(died=0)
    assert_moments(saved.unit(1, "before").sel(time=2), 5, 2**0.5)
    assert_always((saved.do(x=3)["after"] - saved["after"])[0, 0], [[1, 2, 3]] * 2)


@pytest.mark.parametrize(
    ("x", "mean"), [([4, 1, 1, 1], 9), ([1, 1, 2, 3], 6), ([4, 1, 2, 3], None)]
)
def test_an_argument_of_added_periods_follows_from_the_unit_or_the_period(x, mean):
    world = cfpp.SCM(mortal, unit="id", time="t", ends="died").abduct(DIED.assign(x=x), seed=0)
    assert_always(world["before"][0, 0, 1], 1)
    if mean is None:
        with pytest.raises(QueryError, match="'x' is needed at time 1 for unit 1"):
            world.do(died=0)["before"]
        world, mean = world.do(x={1: 2, 2: 0}), 3
    assert_moments(world.do(died=0).unit(1, "before").sel(time=2), mean, 2**0.5)


def test_rows_that_stop_without_their_arguments_have_no_values_and_no_average():
    world = world_of(DIED.assign(x=[4, 1, 2, 3], died=0), mortal)
    assert_always(world["before"][0, 0, 0], [1, NAN, NAN])
    with pytest.raises(QueryError, match="list it in `ends`"):
        world.mean("before")


def test_compiled_lazy_and_single_units_give_the_same_draws(monkeypatch):
    rng = np.random.default_rng(0)
    process = BinaryProcess(rng)
    table = with_gaps(process.table(rng, 12), rng)
    scm = cfpp.SCM(process.model, unit="id", time="t", ends="Y")

    def world(**options):
        return scm.abduct(table, 20, 2, seed=0, **options).do(A=lambda v: v.lag("L", initial=1))

    eager = world().to_dataset(NAMES)
    assert_always(world().unit(3, "L"), eager["L"].sel(unit=3))
    assert world(chunks=5)["L"].chunks[2] == (5, 5, 3)
    assert_always(world(chunks=5)["L"], eager["L"])
    monkeypatch.setattr(replay, "_WORTH_COMPILING", 0)
    assert_always(world().to_dataset(NAMES).to_array(), eager.to_array())
