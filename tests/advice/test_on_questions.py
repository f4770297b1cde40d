"""Advice on how to put a question."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from scipy import stats

import cfpp
from cfpp import estimands
from tests.advice import advises
from tests.helpers import assert_always, assert_mean


def model():
    x, t = pyro.sample("x", dist.Normal(0, 1)), pyro.sample("t", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(x + 2 * t, 1))
    pyro.sample("grade", dist.Categorical(torch.stack([1 + t, 1 + 0 * t, 1 + 0 * t], -1)))


@pytest.fixture(scope="module")
def people():
    return cfpp.SCM(model).simulate(200, draws=100, seed=0)


def test_what_to_compare_and_what_to_count(people):
    with advises(r"values=\(0, 1\)"):
        cfpp.effect(people, "x", "y")
    assert_always(cfpp.effect(people, "x", "y", values=(0, 1)), 1)
    with advises("event=2"):
        cfpp.effect(people, "t", "grade")
    assert_always(cfpp.effect(people, "t", "grade", event=2), 1 / 4 - 1 / 3)
    with advises(r"event=pd.Interval\(0, np.inf\)"):
        cfpp.effect(people, "t", "y", event=0)
    positive = cfpp.effect(people, "t", "y", event=pd.Interval(0, np.inf))
    assert_mean(positive, stats.norm.cdf(2**0.5) - 0.5, within=0.02)
    with advises("Say which values count, with `event=`"):
        cfpp.causation(people, "t", "y")
    both = cfpp.causation(people, "t", "y", event=pd.Interval(0, np.inf))
    assert_mean(both["necessity_and_sufficiency"], stats.norm.cdf(2**0.5) - 0.5, within=0.02)


def test_another_scale(people):
    with advises("scale='difference'"):
        cfpp.effect(people, "t", "y", scale="ratio")
    assert_always(cfpp.effect(people, "t", "y", scale="difference"), 2)


def test_bins(people):
    with advises(r"by=\{'x': 5\}"):
        people.mean("y", by="x")
    assert_always(cfpp.effect(people, "t", "y", by={"x": 5}), 2)
    with advises("Use infinite edges"):
        people.mean("y", by={"x": [-1, 0, 1]})
    upper = people.mean("x", by={"x": [-np.inf, 0, np.inf]})[..., 1]
    assert_mean(upper, (2 / np.pi) ** 0.5, within=0.05)


def test_a_rule_for_some_units_and_a_distribution_for_chance(people):
    with advises(r"`world\[name\].where\(keep, value\)`, or use a rule"):
        people.do(t=[1.0] * 100 + [np.nan] * 100)
    some = people.do(t=people["t"].where(np.arange(200) >= 100, 1))["t"]
    assert (some[..., :100] == 1).all() and (some == people["t"])[..., 100:].all()
    ruled = people.do(t=lambda v: torch.where(v["x"] > 0, 1, v["t"]))
    assert_mean(ruled.mean("t"), 0.75, within=0.02)
    with advises("Return a distribution instead"):
        people.do(t=lambda v: torch.rand(len(v["t"])) < 0.25)["y"]
    assert_mean(people.do(t=lambda v: dist.Bernoulli(0.25)).mean("y"), 0.5, within=0.05)


def test_a_constant_outside_a_rule(people):
    with advises(r"Compute the constant \(a mean, a median\) outside the rule"):
        people.do(x=lambda v: v["x"] - v["x"].min())
    assert_always(cfpp.contrast(people.do(x=lambda v: v["x"] + 3), people, "y"), 3)


def test_a_grid_as_a_data_array(people):
    with advises("pass a DataArray with a dimension of its own"):
        people.do(x=[0, 1, 2])
    curve = people.do(x=xr.DataArray([0, 1, 2], {"level": [0, 1, 2]})).mean("y")
    assert_always(curve.diff("level"), 1)


def test_worlds_of_one_abduction(people):
    other = cfpp.SCM(model).simulate(200, draws=100, seed=1)
    with advises("Derive them from one world"):
        cfpp.contrast(other.do(t=1), people.do(t=0), "y")
    with advises("Derive both worlds from one call"):
        people.do(t=other["t"])
    assert_always(cfpp.contrast(people.do(t=1), people.do(t=0), "y"), 2)


def test_a_categorical_is_recoupled_by_its_quantile(people):
    with advises(r"choose `cfpp.noise.Quantile\(\)`"):
        people.recouple({"grade": 0}, across="t")
    scm = cfpp.SCM(model, noise={"grade": cfpp.noise.Quantile()})
    world = scm.abduct({"t": 0, "grade": 2}, seed=0).recouple({"grade": 0}, across="t")
    assert_mean(world.do(t=1)["grade"] == 2, 1 / 4, within=0.05)


def test_a_predictor_with_a_fixed_cut_off(people):
    with advises("Compute its means, ranks and cut-offs once"):
        estimands.fairness(people, "t", lambda table: table["y"] - table["y"].mean())
    assert_always(estimands.fairness(people, "t", lambda table: table["y"] - 1)["gap"], 2)


def test_a_series_by_the_tables_index():
    table = pd.DataFrame({"x": 0.0, "t": 0, "y": [1.0, 2.0]}, ["ann", "bob"])
    world, doses = cfpp.SCM(model).abduct(table, draws=2), pd.Series([10, 20])
    with advises("Give it the table's own index, or pass an array in row order"):
        world.do(x=doses)
    for mended in doses.set_axis(table.index), doses.to_numpy():
        assert_always(world.do(x=mended)["y"] - [11, 22], 0)


def test_bounds_with_labels():
    table = pd.DataFrame({"t": ["no", "yes", "yes", "yes"], "y": [0, 1, 1, 0]})
    with advises(r"values=\{'t': \('no', 'yes'\)\}"):
        cfpp.bounds.effect(table, "t", "y", draws=0)
    ends = cfpp.bounds.effect(table, "t", "y", values={"t": ("no", "yes")}, draws=0)["effect"]
    assert_always(ends - [-0.25, 0.75], 0)
