"""Labels, calendars and precomputed columns in a long table."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from cfpp.errors import DataError, ModelError, QueryError
from tests.helpers import QUICK, assert_always


def treated(x):
    with cfpp.units():
        a = pyro.sample("a", dist.Bernoulli(0.5))
        pyro.deterministic("y", a + x)


SCM = cfpp.SCM(treated, unit="id", time="t")


def visits(units, periods, **columns):
    index = pd.MultiIndex.from_product([range(units), range(periods)], names=["id", "t"])
    return pd.DataFrame(columns, index).reset_index()


def test_a_rule_compares_with_labels():
    world = SCM.abduct(visits(1, 4, x=[0, 2, 0, 1], a=["no", "no", "yes", "no"]), draws=1)
    once_high = world.do(a=lambda v: (v["x"] > 1) | (v.lag("a", initial="no") == "yes"))
    assert_always(once_high["a"][0, 0, 0], [0, 1, 1, 1])
    assert_always(world.do(a=lambda v: v["a"] != "yes")["a"][0, 0, 0], [1, 1, 0, 1])
    with pytest.raises(QueryError, match="no level 'Yes!'"):
        world.do(a=lambda v: v["a"] == "Yes!")
    with pytest.raises(QueryError, match="where a number is needed"):
        world.do(a=lambda v: v["x"] == "high")


def test_a_flat_table_does_too_and_truth_is_no_label():
    table = pd.DataFrame({"x": [0.0, 2.0], "a": ["drug", "placebo"]})
    world = cfpp.SCM(treated).abduct(table, draws=1)
    swapped = world.do(a=lambda v: torch.where(v["a"] == "drug", 1, 0))
    assert_always(swapped["a"][0, 0], [1, 0])
    with pytest.raises(QueryError, match="True or False, but its labels are 'drug', 'placebo'"):
        world.do(a=lambda v: v["x"] > 1)["y"]
    assert (torch.ones(2) == "text") is False


def test_a_model_that_compares_a_code_with_text_is_refused():
    def model(sex):
        with cfpp.units():
            pyro.sample("y", dist.Normal(2.0 * (sex == "m"), 1))

    with pytest.raises(ModelError, match="compares 'sex' with the text 'm'"):
        cfpp.SCM(model).simulate({"sex": ["f", "m"]})


@pytest.mark.parametrize("is_staggered", [False, True])
@pytest.mark.parametrize(
    "summary",
    [
        lambda a: a.cumsum(),
        lambda a: a.cumsum() - a,
        lambda a: a.expanding().mean().round(3),
        lambda a: a.shift(fill_value=0).cummax(),
    ],
)
def test_a_column_that_sums_up_the_past_is_refused(summary, is_staggered):
    table = visits(20, 6, a=np.random.default_rng(0).integers(0, 2, 120))
    if is_staggered:
        table["a"] = (table["t"] >= np.array([2, 3, 4, 99])[table["id"] % 4]).astype(int)
    world = SCM.abduct(table.assign(x=table.groupby("id")["a"].transform(summary)), draws=1)
    with pytest.raises(QueryError, match=r"column 'x' .* keep its factual value"):
        world.do(a=0)
    assert_always(cfpp.effect(world, "a", "y", hold="x"), 1)


@pytest.mark.parametrize(
    "times, step, periods",
    [
        ([202011, 202012, 202101], 1, 91),
        (pd.bdate_range("2024-01-01", periods=8), "B", 8),
        (pd.bdate_range("2024-01-01", periods=8), "D", 10),
    ],
)
def test_gaps_that_may_be_the_calendars_need_a_step(times, step, periods):
    table = pd.DataFrame({"t": times, "x": 1.0})
    with pytest.raises(DataError, match="pass `step="):
        cfpp.SCM(treated, time="t").simulate(table)
    world = cfpp.SCM(treated, time="t", step=step).simulate(table, draws=1)
    assert world["a"].sizes["time"] == periods


def test_a_list_is_never_read_by_unit():
    world = SCM.simulate(visits(3, 4, x=0.0), draws=1)
    with pytest.raises(QueryError, match="pass a Series"):
        world.do(a=[1, 0, 0])
    with pytest.raises(DataError, match=r"groupby\('id'\)"):
        world.mean("y", among=visits(3, 4).set_index(["id", "t"]).assign(m=True)["m"])


def test_year_effects_beside_a_lag_start_from_the_first_modelled_year():
    table, rng = visits(40, 4), np.random.default_rng(0)
    levels = [rng.normal(size=40)]
    for shift in (1, 3, 2):
        levels.append(rng.normal(0.5 * levels[-1] + shift, 0.05))
    table["y"] = np.stack(levels, 1).ravel()
    scm = cfpp.SCM.from_formulas("y ~ lag(y) + C(t)", table, unit="id", time="t")
    coefficients = scm.fit(table, **QUICK).posterior["y_coefficients"].mean(("chain", "draw"))
    assert coefficients["y_term"].values.tolist() == ["Intercept", "lag(y)", "t[2]", "t[3]"]
    np.testing.assert_allclose(coefficients, [1, 0.5, 2, 1], atol=0.06)


@pytest.mark.parametrize("labels", [(1, 2), ("alive", "dead")])
def test_an_end_with_labels(labels):
    def model():
        with cfpp.units():
            pyro.sample("died", dist.Bernoulli(0.2))

    table = visits(2, 2, died=pd.Categorical(np.array(labels)[[0, 1, 0, 0]]))
    scm = cfpp.SCM(model, unit="id", time="t", ends="died")
    assert_always(cfpp.estimands.risk(scm.simulate(table, draws=2), "died")[0, 0], [0.2, 0.36])
    with pytest.raises(DataError, match=f"first {labels[1]!r} in 'died'"):
        scm.abduct(table.assign(t=[1, 0, 0, 1]))
