"""Flexible mechanisms: against exact posteriors, against NUTS, and against known truths."""

import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
from scipy import special

import cfpp
from cfpp.estimands import conditional_effects
from cfpp.formulas.expressions import Expression
from cfpp.storage import files, formula_models
from tests.helpers import assert_always, assert_moments
from tests.saved import formulas as saved
from tests.terms.test_gaussian_process import written_out

OPTIONS = {"seed": 0, "progress": False}
EDGES = [("a", "t"), ("a", "y"), ("b", "y"), ("t", "y")]


def covariates(n, rng):
    table = pd.DataFrame({"a": rng.uniform(-2, 2, n), "b": rng.uniform(-2, 2, n)})
    return table.assign(t=(rng.logistic(table["a"] / 2) > 0).astype(int))


def means(draws):
    return draws.mean(("chain", "draw")).values


@pytest.fixture(scope="module")
def study():
    """The spread doubles under treatment, so a unit's own effect grows with its luck."""
    rng = np.random.default_rng(0)
    table, luck = covariates(500, rng), rng.normal(size=500)
    a, b = table["a"], table["b"]
    outcomes = [
        np.sin(2 * a) + t * (1 + b**2 / 2) + 0.2 * (1 + t) * np.exp(b / 3) * luck for t in (0, 1)
    ]
    table["y"] = np.where(table["t"], outcomes[1], outcomes[0])
    return table, outcomes, cfpp.SCM.from_graph(EDGES, table, ["t"]).fit(table, **OPTIONS)


def test_conditional_effects_and_unit_counterfactuals_are_near_the_truth(study):
    table, outcomes, fit = study
    world, truth = fit.abduct(), (1 + table["b"] ** 2 / 2).to_numpy()
    effects = conditional_effects(world, "t", "y")
    assert np.sqrt(np.mean((means(effects) - truth) ** 2)) < 0.13
    low, high = effects.quantile([0.025, 0.975], ("chain", "draw")).values
    assert ((low < truth) & (truth < high)).mean() > 0.8
    own = outcomes[1] - outcomes[0]
    # With one spread for all, the error would be at least that of the expected effect.
    assert np.std(means(cfpp.estimands.unit_effects(world, "t", "y")) - own) < 0.6 * np.std(
        own - truth
    )
    assert "fitted as points" in str(cfpp.summary(cfpp.effect(world, "t", "y")))


def test_a_draw_is_one_function_in_every_world_and_for_new_units(study):
    table, _, fit = study
    world = fit.abduct(table[:20])
    there = world.do(a=1.3, b=-0.4, t=1)["y"]
    for draw in (0, 700):  # from there, back to where each unit was
        moved = pd.DataFrame({"a": 1.3, "b": -0.4, "t": 1, "y": there[0, draw]})
        back = fit.abduct(moved).do({k: table[k][:20] for k in "abt"})["y"]
        assert_always(back[0, draw], table["y"][:20], 1e-7)
    through_t = world.do(a=1.3)
    assert_always(through_t["y"] - world.do(a=1.3, t=through_t["t"])["y"], 0, 1e-7)


def test_the_audit_and_arviz_take_it(study):
    sections = cfpp.audit(study[2], "t", "y").sections
    assert sections["Noise"].passed and sections["Convergence"].passed
    assert study[2].to_arviz()["log_likelihood"]["y"].shape == (4, 1000, 500)


def test_with_a_known_spread_the_posterior_is_the_exact_gaussian_process():
    rng = np.random.default_rng(1)
    table = covariates(150, rng)
    table["y"] = rng.normal(np.sin(2 * table["a"]) + table["t"] * table["b"], 0.2)
    priors = {
        "y_sigma": dist.LogNormal(np.log(0.2), 1e-5),
        "y_coefficients[Intercept]": dist.Normal(0, 2),
        "y_coefficients[t]": dist.Normal(0, 3),
    }
    fit = cfpp.SCM.from_formulas("y ~ gp(a, b, by=t)", table, priors=priors).fit(table, **OPTIONS)
    kernel = fit.scm.model.sites["y"].processes[0].process.basis.kernel
    seen, asked = table[["a", "b", "t"]].to_numpy(), np.array([[0.5, -1, 0], [0.5, -1, 1]])

    def covariance(u, v):
        centred = [x[:, 2] - table["t"].mean() for x in (u, v)]
        return written_out(kernel, u, v) + 4 + 9 * np.outer(*centred)

    gain = np.linalg.solve(covariance(seen, seen) + 0.04 * np.eye(150), covariance(seen, asked)).T
    step, left = np.array([-1, 1]), covariance(asked, asked) - gain @ covariance(seen, asked)
    found = conditional_effects(fit.abduct({"a": 0.5, "b": -1, "t": 0}), "t", "y")
    assert_moments(found, step @ gain @ table["y"], (step @ left @ step) ** 0.5, bias=0.1)


def outcome_of(family, linear, rng):
    if family == "ordered":
        return np.searchsorted([-1, 0.3, 1.5], rng.logistic(linear))
    if family == "categorical":
        return (np.outer(linear, [0, 1, -0.5]) + rng.gumbel(size=(len(linear), 3))).argmax(1)
    if family == "student":
        return linear + 0.3 * rng.standard_t(3, len(linear))
    if family == "hurdle_gamma":
        return (rng.logistic(linear) > 0) * rng.gamma(3, np.exp(linear / 2))
    if family == "negative_binomial":
        return rng.negative_binomial(3, special.expit(-linear))
    return (rng.logistic(linear) > 0).astype(int)


@pytest.mark.parametrize(
    "family",
    ["bernoulli", "ordered", "categorical", "student", "negative_binomial", "hurdle_gamma"],
)
def test_a_mechanism_that_is_fitted_alone_agrees_with_nuts_on_the_same_model(family):
    rng = np.random.default_rng(0)
    table = covariates(300, rng)
    table["y"] = outcome_of(family, np.sin(2 * table["a"]) + table["t"] * table["a"] / 2, rng)
    fit = cfpp.SCM.from_formulas("y ~ gp(a, by=t)", table, {"y": family}).fit(table, **OPTIONS)
    assert fit.diagnostics.method == "variational"
    with warnings.catch_warnings():  # of hundreds of weights, the worst is near the limit of R-hat
        warnings.simplefilter("ignore", cfpp.errors.FitWarning)
        by_nuts = cfpp.SCM(lambda a, t: fit.scm.model(a=a, t=t)).fit(table, **OPTIONS)
    units, event = (
        pd.DataFrame({"a": [-1.5, 0.0, 1.0], "t": 0}),
        1 if family == "categorical" else None,
    )
    ours, exact = (
        conditional_effects(f.abduct(units), "t", "y", event=event) for f in (fit, by_nuts)
    )
    sd = exact.std(("chain", "draw"))
    assert cfpp.summary(exact)["ess_bulk"].min() > 400
    assert (abs(means(ours) - means(exact)) < 0.2 * sd).all()
    assert (abs(ours.std(("chain", "draw")) / sd - 1) < 0.15).all()


def test_a_dose_has_its_own_curve_beside_a_mechanism_for_the_sampler():
    rng = np.random.default_rng(0)
    table = covariates(500, rng).assign(dose=lambda d: rng.normal(50 + 5 * d["a"], 10))
    table["y"] = rng.normal(
        table["a"] ** 2 + np.tanh((table["dose"] - 50) / 10) * (1 + table["b"]), 0.3
    )
    table["z"] = rng.normal(2 * table["y"])
    scm = cfpp.SCM.from_formulas(["z ~ y", "dose ~ a", "y ~ gp(a, b, by=dose)"], table)
    world = scm.fit(table, **OPTIONS).abduct()
    truth = 2 * np.tanh(1) * (1 + table["b"])
    assert np.std(means(conditional_effects(world, "dose", "y", (40, 60))) - truth) < 0.15
    effect = cfpp.effect(world, "dose", "z", (40, 60), target="sample")
    assert abs(float(effect.mean()) - 2 * truth.mean()) < 3.5 * float(effect.std()) < 0.6


def test_empty_cells_are_imputed_as_nuts_would_on_the_same_model(tmp_path):
    rng, n = np.random.default_rng(0), 300
    table = covariates(n, rng).assign(a=lambda d: rng.normal(d["t"] - 0.5 + d["b"] / 2))
    table["y"] = rng.normal(table["a"] + table["t"] + np.sin(2 * table["b"]), 0.5)
    # Missing at random given the outcome, so that the complete rows are biased.
    table["a"] = table["a"].mask(rng.random(n) < 0.6 * special.expit(2 * table["y"] - 2))
    table["t"] = table["t"].mask(table.index % 20 == 0)
    fit = cfpp.SCM.from_formulas(["t ~ a", "y ~ t + a + gp(b)"], table).fit(table, **OPTIONS)
    assert fit.diagnostics.method == "variational"
    by_nuts = cfpp.SCM(lambda b: fit.scm.model(b=b)).fit(table, **OPTIONS)
    for name in ("y_coefficients", "t_coefficients", "a_coefficients", "y_sigma"):
        ours, exact = fit.posterior[name], by_nuts.posterior[name]
        sd = exact.std(("chain", "draw"))
        # With a third of the information missing, 24 completions leave an error of 0.15 sd.
        assert (abs(means(ours) - means(exact)) < 0.6 * sd).all()
        assert (abs(ours.std(("chain", "draw")) / sd - 1) < 0.25).all()
    ours, exact = (f.abduct()["a"][..., table["a"].isna().to_numpy()] for f in (fit, by_nuts))
    assert np.std(means(ours) - means(exact)) < 0.15
    fit.save(tmp_path / "fit.nc")
    loaded = cfpp.load(tmp_path / "fit.nc")
    assert_always(loaded.abduct().do(t=1)["y"] - fit.abduct().do(t=1)["y"], 0, 1e-8)


def test_an_empty_input_may_lie_on_either_side_of_a_curve():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": rng.normal(size=300)})
    table["y"] = rng.normal(table["a"] ** 2, 0.2)
    empty = table.index[table["y"].between(1, 2)][::3]
    table.loc[empty, "a"] = np.nan
    imputed = cfpp.SCM.from_formulas("y ~ gp(a)", table).fit(table, **OPTIONS).abduct()["a"]
    imputed = imputed.sel(unit=empty)
    assert np.std(means(abs(imputed)) - table["y"][empty] ** 0.5) < 0.05
    assert (abs(means(imputed > 0) - 0.5) < 0.45).all()


@pytest.mark.parametrize("design", [{"weights": "w"}, {"cluster": "g"}])
def test_with_a_design_the_sampler_fits_it(design):
    rng = np.random.default_rng(0)
    table = covariates(400, rng).assign(g=np.arange(400) // 8, w=rng.uniform(0.5, 2, 400))
    table["y"] = rng.normal(np.sin(2 * table["a"]) + table["t"], 0.5)
    fit = cfpp.SCM.from_formulas("y ~ t + gp(a)", table).fit(table, **OPTIONS, **design)
    effect = cfpp.effect(fit.abduct(), "t", "y")
    assert fit.diagnostics.method == "nuts"
    assert abs(float(effect.mean()) - 1) < 3.5 * float(effect.std()) < 0.25


def test_skewed_noise_does_not_pull_the_effect_towards_that_on_the_mode():
    """In a trial the difference in means is unbiased. A spread that chased outliers halved it."""
    ratios = []
    for rng in map(np.random.default_rng, range(3)):
        table = covariates(400, rng).assign(t=np.arange(400) % 2)
        table["y"] = rng.lognormal(0.7 * table["t"] + table["a"] / 3, 1.2)
        fit = cfpp.SCM.from_graph(EDGES[1:], table, ["t"]).fit(table, draws=100, **OPTIONS)
        crude = table.groupby("t")["y"].mean().diff()[1]
        ratios.append(float(cfpp.effect(fit.abduct(), "t", "y").mean()) / crude)
    assert abs(np.mean(ratios) - 1) < 0.2


def test_an_outcome_that_is_mostly_zero_keeps_a_simple_spread():
    rng = np.random.default_rng(0)
    table = covariates(400, rng).assign(t=np.arange(400) % 2)
    table["y"] = (rng.random(400) < 0.05 + 0.15 * table["t"]) * rng.gamma(2, 500, 400)
    fit = cfpp.SCM.from_graph(EDGES[1:], table, ["t"]).fit(table, draws=100, **OPTIONS)
    effect, arms = cfpp.effect(fit.abduct(), "t", "y"), table.groupby("t")["y"]
    error = np.hypot(*arms.sem())
    assert abs(float(effect.mean()) - arms.mean().diff()[1]) < 0.5 * error
    assert 0.8 < float(effect.std()) / error < 1.2


def test_counts_are_repeated_rows():
    rng = np.random.default_rng(0)
    table = covariates(40, rng).assign(y=rng.integers(0, 2, 40), n=rng.integers(1, 9, 40))
    scm = cfpp.SCM.from_graph(EDGES[1:], table, ["t"])
    repeated = table.loc[table.index.repeat(table["n"])]
    fits = scm.fit(table, counts="n", **OPTIONS), scm.fit(repeated, **OPTIONS)
    assert_always(
        fits[0].posterior["y_coefficients"] - fits[1].posterior["y_coefficients"], 0, 1e-6
    )


def test_a_saved_fit_is_small_and_needs_no_model(study, tmp_path):
    table, _, fit = study
    fit.save(path := tmp_path / "fit.nc")
    assert path.stat().st_size < 1.5e6
    for loaded in cfpp.load(path), cfpp.load(path, cfpp.SCM.from_graph(EDGES, table, ["t"])):
        assert str(loaded) == str(fit) and str(loaded.scm) == str(fit.scm)
        before, after = (f.abduct(table[:9]).do(b=1, t=1)["y"] for f in (fit, loaded))
        assert_always(after - before, 0, 1e-8)
    with pytest.raises(cfpp.errors.StorageError, match="has its own model"):
        cfpp.load(path, cfpp.SCM.from_formulas("y ~ t", table))


def test_loading_runs_no_code_from_a_formula(tmp_path):
    contents, marker = (
        files.read(Path(saved.__file__).with_name("format_2_formulas.nc")),
        tmp_path / "ran",
    )
    model = formula_models.from_data(contents["formulas"])
    mechanism = model.mechanisms[-1]
    code = Expression(f"__import__('pathlib').Path({str(marker)!r}).touch()")
    predictors = replace(mechanism.predictors[0], offsets=(code,)), *mechanism.predictors[1:]
    mechanisms = *model.mechanisms[:-1], replace(mechanism, predictors=predictors)
    contents["formulas"] = formula_models.as_data(replace(model, mechanisms=mechanisms))
    files.write(tmp_path / "changed.nc", contents, {})
    with pytest.raises(cfpp.errors.StorageError, match="no function"):
        cfpp.load(tmp_path / "changed.nc")
    assert not marker.exists()


def test_a_file_of_format_2_keeps_its_answers():
    path = Path(saved.__file__).with_name("format_2_formulas.nc")
    recorded = json.loads(path.with_suffix(".json").read_text())
    for name, answer in saved.answers(cfpp.load(path)).items():
        assert_always(answer, recorded[name], 1e-6)
