"""Formulas against least squares, whose answer is theirs up to a weak prior."""

import numpy as np
import pandas as pd
import patsy
import pyro
import pyro.distributions as dist
import pytest
import statsmodels.formula.api as smf
import torch

import cfpp
from tests.helpers import QUICK, assert_always, assert_moments

SVI = {"method": "svi", "draws": 100, "chains": 2, "seed": 0, "progress": False}


def people(n=600, seed=0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(
        {
            "age": rng.uniform(20, 70, n),
            "year": rng.integers(1995, 2020, n),
            "region": rng.choice(["east", "north", "west"], n),
            "grade": rng.choice([1, 2, 5], n),
            "t": rng.integers(0, 2, n),
        }
    )
    mean = table.eval("t * (year - 2000) / 5 + (age - 40) ** 2 / 200 + (region == 'west') * grade")
    return table.assign(y=rng.normal(mean))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("y ~ t * year + age + I(age**2)", None),
        ("y ~ region * C(grade) + t:np.log(age)", None),
        ("y ~ 0 + region + region:age", None),
        ("y ~ I(-age**2 / (2 + t)) + I((age > 50) & (region == 'west'))", None),
        ("y ~ t + offset(year / 10)", "I(y - year / 10) ~ t"),
    ],
)
def test_coefficients_are_those_of_least_squares(ours, theirs):
    table = people()
    posterior = cfpp.SCM.from_formulas(ours, table).fit(table, **QUICK).posterior
    exact = smf.ols(theirs or ours, table).fit()
    coefficients = posterior["y_coefficients"]
    assert coefficients.sizes["y_term"] == len(exact.params)
    # The two name their terms differently, so they are paired by size.
    for name, mean in exact.params.items():
        gaps = abs(coefficients.mean(("chain", "draw")) - mean)
        gaps += abs(coefficients.std(("chain", "draw")) - exact.bse[name])
        assert_moments(coefficients[..., gaps.values.argmin()], mean, exact.bse[name], bias=0.03)


@pytest.mark.parametrize("formula", ["y ~ region:C(grade)", "y ~ poly(age, 3) + scale(year) * t"])
def test_other_codings_span_what_they_should(formula):
    table = people()
    fit = cfpp.SCM.from_formulas(formula, table).fit(table, **QUICK)
    exact = smf.ols(formula.replace("poly(age, 3)", "age + I(age**2) + I(age**3)"), table).fit()
    changes = {k: x for k, x in {"age": 60.0, "grade": 5, "year": 2015}.items() if k in formula}
    rows = pd.concat([table[:1], table[:1].assign(**changes)])
    step = np.diff(patsy.dmatrix(exact.model.data.model_spec, rows), axis=0)
    moved = fit.abduct(table[:1]).do(changes)["y"] - table["y"][0]
    test = exact.t_test(step)
    assert_moments(moved[..., 0], test.effect.item(), test.sd.item(), bias=0.03)


def test_coefficients_carry_the_names_of_their_terms_and_levels():
    table = people().rename(columns={"age": "age (years)"})
    scm = cfpp.SCM.from_formulas("y ~ t * region + log(`age (years)`) + C(grade)", table)
    labels = scm.fit(table, **SVI).posterior["y_term"].values.tolist()
    assert labels == [
        *("Intercept", "t", "region[north]", "region[west]", "log(age (years))"),
        *("grade[2]", "grade[5]", "t:region[north]", "t:region[west]"),
    ]
    assert "y_coefficients[t:region[west]] ~ Normal(0, " in str(scm)


def test_an_intervention_moves_every_term_that_reads_the_column():
    table = people(80)
    scm = cfpp.SCM.from_formulas(["t ~ age", "y ~ t:age + log(age) + I(age**2)"], table)
    fit = scm.fit(table, **SVI)
    world, b = fit.abduct().do(age=40), fit.posterior["y_coefficients"]
    age, t, y = (table[k].rename_axis("unit").to_xarray() for k in ("age", "t", "y"))
    moved = b.sel(y_term="t:age") * (world["t"] * 40 - t * age)
    moved = moved + b.sel(y_term="log(age)", drop=True) * np.log(40 / age)
    moved = moved + b.sel(y_term="I(age ** 2)", drop=True) * (1600 - age**2)
    assert (world["t"] != t).any()
    assert_always(world["y"] - y - moved, 0)


@pytest.mark.parametrize(("of_x", "of_y"), [(1e-9, 1e7), (1e8, 1e-12)])
def test_units_of_measure_change_nothing(of_x, of_y):
    table = people()
    exact = smf.ols("y ~ t + age", table).fit()
    scaled = table.assign(age=table["age"] * of_x, y=table["y"] * of_y)
    b = cfpp.SCM.from_formulas("y ~ t + age", scaled).fit(scaled, **QUICK).posterior
    slope = b["y_coefficients"].sel(y_term="age") * of_x / of_y
    assert_moments(slope, exact.params["age"], exact.bse["age"], bias=0.02)


def test_priors_are_the_ones_that_are_given():
    table = people(30)
    priors = {
        "y_coefficients": dist.Normal(3, 0.5),
        "y_coefficients[age]": dist.Uniform(1, 2),
        "y_sigma": dist.Gamma(4, 2),
    }
    scm = cfpp.SCM.from_formulas("y ~ t + age + region", table, priors=priors)
    prior = scm.simulate(table, seed=0)
    for term, mean, sd in ("t", 3, 0.5), ("age", 1.5, 12**-0.5), ("region[west]", 3, 0.5):
        assert_moments(prior["y_coefficients"].sel(y_term=term), mean, sd)
    assert_moments(prior["y_sigma"], 2, 1)
    assert "y_coefficients[age] ~ Uniform(1, 2)" in str(scm)


def test_the_table_fixes_the_levels_once():
    table = people(90)
    fit = cfpp.SCM.from_formulas("y ~ t + region + C(grade)", table).fit(table, **SVI)
    west = table[table["region"] == "west"]
    reordered = west.astype({"region": pd.CategoricalDtype(["west", "east"]), "grade": str})
    moved = fit.abduct(reordered).do(region="east", grade=5)["y"]
    assert_always(moved - fit.abduct().do(region="east", grade=5)["y"].sel(unit=west.index), 0)
    with pytest.raises(cfpp.errors.CfppError, match="3"):
        fit.abduct().do(grade=3)


def test_a_table_as_people_keep_it_gives_the_same_fit():
    table = people(90)
    kept = table.astype({"t": "category", "age": object, "year": "Int64"}).rename(columns=str.upper)
    kept = kept.astype({"REGION": pd.CategoricalDtype(["east", "north", "south", "west"])})
    kept = kept.set_axis(range(5, 95)).reindex(range(96))
    clean, other = (
        cfpp.SCM.from_formulas("y ~ t * region + age + year", data).fit(data, **SVI).posterior
        for data in (table, kept)
    )
    assert_always(other["y_coefficients"] - clean["y_coefficients"], 0, 1e-6)


def test_the_model_runs_under_plain_pyro():
    table = people(40).assign(g=np.arange(40) % 4)
    scm = cfpp.SCM.from_formulas(["t ~ s(age)", "y ~ gp(age, by=t) + region + (1 | g)"], table)
    arguments = {"age": torch.tensor([30.0, 50.0]), "region": torch.tensor([2, 0]), "g": [0, 3]}
    trace = pyro.poutine.trace(cfpp.do(scm.model, {"t": 1.0})).get_trace(**arguments)
    assert trace.nodes["y"]["value"].shape == (2,)
    assert trace.log_prob_sum().isfinite()
    assert set(scm.graph().edges) == {
        ("age", "t"),
        *((k, "y") for k in ("age", "t", "region", "g")),
    }
