"""Interventions of every kind, and what a world gives back."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr

import cfpp
from cfpp.errors import DataError, QueryError
from tests.helpers import assert_always, assert_mean, assert_moments

TABLE = pd.DataFrame(
    {"x": [1.0, -2, 3], "t": [0, 1, 0], "m": [0.5, 2, -1], "y": [1.5, 4, 0]}, ["ann", "bob", "cy"]
)
RUNS = queue.SimpleQueue()  # which cannot be copied, so a world's model shares it


def model(x):
    RUNS.put("start")
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        m = pyro.sample("m", dist.Normal(t + x, 1))
        RUNS.put("past m")
        pyro.sample("y", dist.Normal(t + 2 * m + t * m, 1))


def outcome(t, m):
    noise = TABLE["y"] - (TABLE["t"] + 2 * TABLE["m"] + TABLE["t"] * TABLE["m"])
    return t + 2 * m + t * m + noise.to_numpy()


def mediator(t):
    return (TABLE["m"] - TABLE["t"]).to_numpy() + t


@pytest.fixture(scope="module")
def world():
    return cfpp.SCM(model).abduct(TABLE, seed=0)


def test_a_series_is_aligned_by_index(world):
    t = pd.Series({"cy": 1, "dee": 0, "bob": 0, "ann": 1})
    assert_always(
        world.do(t=t)["y"] - outcome(np.array([1, 0, 1]), mediator(np.array([1, 0, 1]))), 0
    )
    for same in (lambda v: t, t.to_dict()):
        assert_always(world.do(t=same)["t"] - [1, 0, 1], 0)
    with pytest.raises(DataError, match="no value in row 'bob'"):
        world.do(t=t.drop("bob"))


def test_a_nested_counterfactual(world):
    assert_always(world.do(t=1, m=world.do(t=0)["m"])["y"] - outcome(1, mediator(0)), 0)
    with pytest.raises(QueryError, match="another abduction"):
        world.do(m=cfpp.SCM(model).abduct(TABLE, seed=1)["m"])


def test_a_grid_keeps_its_dimension(world):
    doses = xr.DataArray([0.0, 1, 2], {"dose": [0.0, 1, 2]})
    both = world.do(m=doses, t=xr.DataArray([0, 1], {"arm": ["no", "yes"]}))
    y = both["y"]
    assert set(y.dims) == {"chain", "draw", "unit", "dose", "arm"}
    assert_always(y.sel(dose=2, arm="yes") - outcome(1, 2), 0)
    assert both["x"].dims == ("chain", "draw", "unit")
    assert_always(both.mean("y", target="sample").sel(dose=1, arm="no"), outcome(0, 1).mean())
    assert "dose" not in both.do(m=0)["y"].dims


def test_a_stochastic_intervention_shares_its_noise(world):
    drawn = world.do(m=dist.Normal(5, 2))
    assert_moments(drawn["m"].sel(unit="ann"), 5, 2)
    assert_mean((drawn["m"].sel(unit="ann") - 5) * (drawn["m"].sel(unit="bob") - 5), 0, within=1)
    assert_always(drawn.do(t=1)["y"] - outcome(1, drawn["m"].values), 0)
    assert_always(
        world.do(m=dist.Normal(torch.tensor([6, 7, 8.0]), 2))["m"] - drawn["m"] - [1, 2, 3], 0
    )
    assert_always(
        world.do(m=lambda v: dist.Normal(v["x"], 2))["m"] - drawn["m"] + 5 - world["x"], 0
    )


def test_a_rule_reads_the_natural_value_and_the_history(world):
    shifted = world.do(m=100).do(t=1, m=lambda v: v["m"] + v["t"])
    assert_always(shifted.natural("m") - mediator(1), 0)
    assert_always(shifted["y"] - outcome(1, mediator(1) + 1), 0)
    assert_always(world.do(t=lambda v: 1 if v["x"] > 0 else 0)["t"] - [1, 0, 1], 0)
    assert_always(world.do(x=lambda v: v["x"].mean())["x"], TABLE["x"].mean())


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"t": lambda v: v["y"]}, "not among the variables so far"),
        ({"t": lambda v: v["t"] + 1}, "'t' a value that it cannot take in row 'bob'"),
        ({"t": dist.Normal(0, 1)}, "cannot take"),
        ({"m": lambda v: torch.randn(3)}, "random numbers"),
        ({"m": [1, 2]}, r"shape \(2,\)"),
        ({"m": np.ones((3, 1))}, r"shape \(3, 1\)"),
        ({"m": [1, np.nan, 2]}, "missing in row 'bob'"),
        ({"m": np.inf}, "finite"),
        ({"m": "high"}, "must be a number"),
    ],
)
def test_bad_values_are_refused(world, values, message):
    with pytest.raises(QueryError, match=message):
        world.do(values)["y"]


def test_a_rule_across_units_is_refused_where_units_run_alone():
    def textbook():
        pyro.sample("x", dist.Normal(0, 1))

    with pytest.raises(QueryError, match="across units"):
        cfpp.SCM(textbook).abduct(TABLE).do(x=lambda v: v["x"] - v["x"].mean())


def test_worlds_compute_only_what_is_needed(world):
    while not RUNS.empty():
        RUNS.get()
    changed = world.do(t=1)
    repr(changed), changed["x"], world["y"], changed["t"], world.do(y=0)["m"]
    assert RUNS.empty()
    changed["m"]
    assert [RUNS.get() for _ in range(RUNS.qsize())] == ["start", "start"]


def test_results_do_not_alias_the_world(world):
    values = np.zeros(3)
    changed = world.do(m=values)
    values += 1
    world["m"].values[:] = 99
    assert_always(changed["m"], 0)
    assert_always(world["m"] - TABLE["m"].to_numpy(), 0)


def test_simulation_uses_fresh_noise_and_only_arguments():
    scm = cfpp.SCM(model)
    world = scm.simulate(TABLE, seed=0)
    assert_mean(world["t"].sel(unit="bob"), 1 / (1 + np.exp(2)), within=0.05)
    assert_moments(world.do(t=1)["m"].sel(unit="cy"), 4, 1)
    unseeded = scm.simulate(TABLE)
    xr.testing.assert_identical(unseeded["y"], scm.simulate(TABLE, seed=unseeded.seed)["y"])
    assert not (unseeded["y"] == scm.simulate(TABLE)["y"]).any()


def test_a_shared_variable_can_be_set():
    def hierarchy():
        mu = pyro.sample("mu", dist.Normal(0, 1))
        a = pyro.sample("a", dist.Normal(mu, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(a, 1))

    world = cfpp.SCM(hierarchy).simulate(2, draws=10, seed=0)
    assert world["a"].dims == ("chain", "draw")
    assert_always(world.do(mu=3)["y"] - world["y"] + world["mu"], 3)
    assert_always(world.do(mu=lambda v: v["mu"] + 1)["y"] - world["y"], 1)
    with pytest.raises(QueryError, match="shared by all units"):
        world.do(a=[1, 2])


def test_threads_do_not_mix(world):
    with ThreadPoolExecutor(4) as pool:
        for m, y in enumerate(pool.map(lambda m: world.do(m=m)["y"], range(24))):
            assert_always(y - outcome(TABLE["t"].to_numpy(), m), 0)
