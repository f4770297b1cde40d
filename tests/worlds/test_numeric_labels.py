"""Labels that are numbers count as those numbers, and not as their codes."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from cfpp import estimands
from cfpp.errors import QueryError
from tests.helpers import QUICK, assert_always, assert_mean

LEVELS = np.array([0, 5, 50])
CHANCES = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]])  # of each level, untreated and treated
TABLE = pd.DataFrame({"t": [0, 0, 1, 1], "pills": pd.Categorical([0, 5, 5, 50], LEVELS, True)})


def model():
    share = pyro.sample("share", dist.Beta(1, 1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(share))
        pyro.sample("pills", dist.Categorical(torch.tensor(CHANCES)[t.long()]))


@pytest.fixture(scope="module")
def fit():
    return cfpp.SCM(model, noise={"pills": cfpp.noise.Quantile()}).fit(TABLE, **QUICK)


def test_a_mean_by_name_or_of_the_array(fit):
    world = fit.abduct()
    assert_always(world.mean("pills", target="sample"), 15)
    assert_always(world.mean(world["pills"], target="sample"), 15)
    assert_always(world.mean(world["pills"] == 5, target="sample"), 0.5)
    assert_always(world.mean("pills", event=5, target="sample"), 0.5)
    assert cfpp.summary(world["pills"])["mean"].tolist() == [0, 5, 5, 50]


@pytest.mark.parametrize("chunks", [None, 2])
def test_arrays_hold_the_numbers_and_go_back_into_do(fit, chunks):
    world = fit.abduct(chunks=chunks)
    treated, untreated = world.do(t=1)["pills"], world.do(t=0)["pills"]
    assert (untreated.sel(unit=[0, 1]) == [0, 5]).all()
    sample_effect = cfpp.effect(world, "t", "pills", target="sample")
    assert_always(world.mean(treated - untreated, target="sample"), sample_effect)
    assert (world.do(pills=treated)["pills"] == treated).all()
    assert world.mean("t", by=world["pills"])["pills"].values.tolist() == [0, 5, 50]
    with pytest.raises(QueryError, match="level 1, which is not among 0, 5, 50"):
        world.do(pills=world["pills"] + 1)["pills"].compute()


def test_arviz_a_check_and_the_picture_get_the_numbers(fit):
    data = fit.to_arviz()
    assert data.observed_data["pills"].values.tolist() == [0, 5, 5, 50]
    assert np.unique(data.posterior_predictive["pills"]).tolist() == [0, 5, 50]
    assert cfpp.checks.predictive(fit, "pills", np.mean)["observed"].item() == 15
    ax = cfpp.plots.unit(fit.abduct().do(t=1), "pills", 1)
    assert [bar.get_height() for bar in ax.containers[1]] == [0, 0, 1]
    assert [label.get_text() for label in ax.get_xticklabels()] == ["0", "5", "50"]
    plt.close(ax.figure)


def test_two_classes_of_a_categorical_have_a_mean():
    def two():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Categorical(torch.stack([1 + 0 * t, 1 + 2 * t], -1)))

    assert_always(cfpp.effect(cfpp.SCM(two).simulate(5, draws=2), "t", "y"), 0.25)


def test_effects(fit):
    exact = (CHANCES[1] - CHANCES[0]) @ LEVELS
    assert_always(cfpp.effect(fit.abduct(), "t", "pills"), exact)
    assert_always(estimands.response(fit.abduct(), "t", "pills") - CHANCES @ LEVELS, 0)
    people = fit.simulate(200, seed=0)
    assert_mean(cfpp.effect(people, "t", "pills", target="sample"), exact, within=1)
    assert_mean(estimands.unit_effects(people, "t", "pills").mean("unit"), exact, within=1)
    upper = estimands.quantile_effect(people, "t", "pills", [0.75], target="sample")
    assert_always(upper.median(), 45)
    helped = estimands.shares(people, "t", "pills", better="higher", margin=10)["helped"]
    assert_mean(helped, 0.4, within=0.05)


def test_one_units_outcomes(fit):
    """The second unit's quantile is between 0.6 and 0.9, where the treated all take 50."""
    world = fit.abduct()
    assert_always(estimands.response(world, "t", "pills", unit=1) - [5, 50], 0)
    assert_always(estimands.what_if(world, "pills", 1) - [5, 50], 0)
    assert estimands.potential_outcomes(world, "t", "pills").loc[1].tolist() == [0, 5, 5, 50, 45]


def test_ranges_bins_and_weights(fit):
    world = fit.abduct()
    assert_always(cfpp.effect(world, "t", "pills", event=pd.Interval(10, 99)), 0.4)
    assert_always(world.mean("t", among={"pills": pd.Interval(1, 9)}, target="sample"), 0.5)
    assert_always(world.mean("t", by={"pills": [0, 9, 99]}, target="sample") - [1 / 3, 1], 0)
    assert_always(world.mean("t", weights="pills", target="sample"), 55 / 60)
    with pytest.raises(QueryError, match="none of 0, 5, 50"):
        world.mean("pills", event=pd.Interval(1, 2))


def test_a_vector_of_ratings():
    def items():
        pyro.sample("items", dist.Categorical(torch.ones(2, 3)).to_event(1))

    scm, table = cfpp.SCM(items, {"items": ["pills", "more"]}), TABLE.assign(more=TABLE["pills"])
    assert_always(scm.abduct(table, draws=2).mean("items", target="sample"), 15)
    world = scm.abduct(table.assign(more=pd.Categorical([1, 2, 3, 3])), draws=2)
    with pytest.raises(QueryError, match="one at a time, such as 'pills'"):
        world.mean("items")
    assert_always(world.mean("more", target="sample"), 2.25)


def test_words_have_no_mean():
    table = TABLE.assign(pills=["few", "many", "none", "few"])
    world = cfpp.SCM(model).abduct(table, seed=0)
    with pytest.raises(QueryError, match="event='none'"):
        world.mean("pills")
    assert_always(world.mean("pills", event="none", target="sample"), 0.25)
