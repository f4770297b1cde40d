"""Empty cells of a covariate are imputed, and the imputation is no mechanism."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import special

import cfpp
from tests.helpers import QUICK, assert_always


@pytest.fixture(scope="module")
def study():
    rng, n = np.random.default_rng(0), 1200
    age = rng.normal(size=n)
    bmi, smokes = rng.normal(age, 0.7), rng.logistic(age) > 0
    t = rng.logistic(bmi) > 0
    whole = pd.DataFrame({"age": age, "bmi": bmi, "smokes": np.where(smokes, "yes", "no"), "t": t})
    whole["y"] = rng.normal(t + age + bmi + smokes)
    # Missing at random given the outcome, so that the complete rows are biased.
    table = whole.assign(
        bmi=whole["bmi"].mask(rng.random(n) < 0.8 * special.expit(2 * (whole["y"] - 2))),
        smokes=whole["smokes"].mask(rng.random(n) < 0.1),
    )
    scm = cfpp.SCM.from_formulas(["t ~ bmi", "y ~ t + age + bmi + smokes"], table)
    return whole, table, scm.fit(table, **QUICK)


def test_the_fit_is_near_that_of_the_whole_table(study):
    whole, table, fit = study
    exact, complete = (smf.ols("y ~ t + age + bmi + smokes", k).fit() for k in (whole, table))
    world = fit.abduct()
    found = world.do(t=0, age=0, bmi=1, smokes="no").mean("y")
    truth, biased = (k.params["Intercept"] + k.params["bmi"] for k in (exact, complete))
    assert abs(float(found.mean()) - truth) < 0.07 < abs(biased - truth) / 2
    empty = table["bmi"].isna().to_numpy()
    assert np.std(world["bmi"].mean(("chain", "draw"))[empty] - whole["bmi"][empty]) < 0.62


def test_no_intervention_flows_through_it(study):
    _, table, fit = study
    world, slope = fit.abduct(), fit.posterior["y_coefficients"].sel(y_term="age", drop=True)
    older = world.do(age=table["age"] + 1)
    assert_always(older["bmi"] - world["bmi"], 0)
    assert_always(older["y"] - world["y"] - slope, 0)
    both = world.do(age=5, bmi=lambda v: v["bmi"] + 1)
    assert_always(both["bmi"] - world["bmi"], 1)
    assert ("age", "bmi") not in fit.graph().edges
    assert set(fit.graph().given) == {"age", "bmi", "smokes"}


def test_simulated_units_keep_the_cells_that_are_known(study):
    _, table, fit = study
    for world in fit.simulate(seed=0), fit.simulate(table[:40], seed=0):
        bmi, known = world["bmi"].values[0, :, :40], table["bmi"][:40].notna()
        assert_always(bmi[:, known] - table["bmi"][:40][known].to_numpy(), 0)
        assert (bmi[:, ~known].std(0) > 0.5).all()


def test_the_audit_and_a_file_take_it(study, tmp_path):
    _, _, fit = study
    assert cfpp.audit(fit, "t", "y").sections["Noise"].passed
    fit.save(tmp_path / "fit.nc")
    loaded = cfpp.load(tmp_path / "fit.nc")
    assert_always(loaded.abduct().do(t=1)["y"][:, :5] - fit.abduct().do(t=1)["y"][:, :5], 0)


@pytest.mark.parametrize(("levels", "term"), [([1, 2], "s"), ([1, 2, 3], "I(s == 2)")])
def test_codes_are_imputed_as_classes(levels, term):
    rng = np.random.default_rng(0)
    s = rng.choice(levels, 300)
    table = pd.DataFrame({"s": np.where(rng.random(300) < 0.4, np.nan, s)})
    table["y"] = rng.normal(2 * (s == 2), 0.5)
    fit = cfpp.SCM.from_formulas(f"y ~ {term}", table).fit(table, **QUICK)
    assert set(np.unique(fit.abduct()["s"])) == set(levels)
    assert abs(float(fit.posterior["y_coefficients"][..., 1].mean()) - 2) < 0.2


def test_an_imputed_count_stays_in_the_range_of_its_logarithm():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"w": rng.exponential(3, 100).round(), "t": np.arange(100) % 2})
    table = table.assign(y=rng.normal(np.log1p(table["w"])), w=table["w"].mask(table.index < 20))
    world = cfpp.SCM.from_formulas("y ~ t * log(w + 1)", table).simulate(table, draws=50, seed=0)
    assert cfpp.estimands.conditional_effects(world, "t", "y").notnull().all()
    scm = cfpp.SCM.from_formulas("y ~ t * log(w + 1)", table, {"w": "normal"})
    with pytest.raises(cfpp.errors.QueryError, match="keeps it in range"):
        cfpp.estimands.conditional_effects(scm.simulate(table, draws=50, seed=0), "t", "y")
