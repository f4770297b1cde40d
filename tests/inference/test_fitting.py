"""NUTS and SVI against exact posteriors."""

import random
import warnings
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import autoguide
from scipy import stats

import cfpp
from cfpp.errors import CfppError, FitWarning, ModelError, SlowPathWarning
from cfpp.inference import diagnostics
from cfpp.inference.arviz_bridge import arviz, is_old
from cfpp.inference.density.log_density import Sizes
from tests.helpers import (
    QUICK,
    assert_always,
    assert_moments,
    grid_moments,
    linear_posterior,
    trial,
)

DF = trial()
FULL = QUICK | {"draws": 1000}


def regression(x, t):
    b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x, 1))


MEAN, COVARIANCE = linear_posterior(np.c_[np.ones(len(DF)), DF[["t", "x"]]], DF["y"], 1, 5)


def assert_exact(b, mean=MEAN, covariance=COVARIANCE, bias=0.0):
    # The sum and the difference show whether correlations were kept.
    for weights in (*np.eye(len(mean)), np.ones(len(mean)), np.resize([1, -1], len(mean))):
        assert_moments(
            b.values @ weights, mean @ weights, np.sqrt(weights @ covariance @ weights), bias
        )


@pytest.fixture(scope="module")
def fit():
    return cfpp.SCM(regression).fit(DF, **FULL)


def test_nuts_is_exact(fit):
    assert_exact(fit.posterior["b"])
    assert fit.diagnostics["r_hat"] < 1.01 and not fit.diagnostics.problems


def test_a_seed_repeats_a_fit_and_global_state_is_untouched(fit):
    pyro.param("mine", torch.ones(1))
    states = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate()
    again = cfpp.SCM(regression).fit(DF, **FULL)
    assert again.posterior.equals(fit.posterior)
    assert again.abduct().do(t=1)["y"].dtype == np.float64
    cfpp.SCM(regression).fit(DF, "svi", guide=None, **QUICK).simulate()["y"]
    assert torch.equal(states[0], torch.get_rng_state()) and states[2] == random.getstate()
    assert (states[1] == np.random.get_state()[1]).all()
    assert torch.get_default_dtype() == torch.float32 and dist.is_validation_enabled()
    assert list(pyro.get_param_store()) == ["mine"]
    pyro.clear_param_store()


def test_other_units_and_simulation(fit):
    b = fit.posterior["b"].values
    world = fit.abduct({"x": 1.0, "t": 0, "y": 10.0})
    assert_always(world.do(t=1)["y"] - b[..., 1], 10)
    assert_moments(fit.simulate({"x": [2.0], "t": [1]}, seed=0)["y"][..., 0] - b @ [1, 1, 2], 0, 1)
    assert_moments(fit.simulate(seed=0)["y"][..., 3] - b @ [1, *DF.loc[3, ["t", "x"]]], 0, 1)
    with pytest.raises(CfppError, match="do not update"):
        fit.abduct({"x": 1.0, "t": 0, "b": [1, 2, 3]})


def test_arviz_takes_the_fit(fit):
    data = fit.to_arviz()
    mean = fit.posterior["b"].values @ np.c_[np.ones(len(DF)), DF[["t", "x"]]].T
    assert_always(data.log_likelihood["y"], stats.norm.logpdf(DF["y"], mean))
    assert_always(data.observed_data["y"], DF["y"])
    assert_moments((data.posterior_predictive["y"] - mean)[..., 0], 0, 1)
    assert not data.sample_stats["diverging"].any()
    assert 2 < getattr(arviz().loo(data), "p_loo" if is_old() else "p") < 4


def dollars(income, t):
    a = pyro.sample("a", dist.Normal(0, 1e5))
    b = pyro.sample("b", dist.Normal(0, torch.tensor([10, 1e5])).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(a + b[0] * income + b[1] * t, 3000))


RICH = pd.DataFrame({"income": 5e4 + 1e4 * DF["x"], "t": DF["t"], "y": 2e4 + 3000 * DF["y"]})


@pytest.mark.parametrize(
    "options",
    [
        {"method": "nuts"},
        {"method": "svi"},
        {"method": "svi", "guide": autoguide.AutoMultivariateNormal},
    ],
)
def test_unscaled_columns(options):
    posterior = cfpp.SCM(dollars).fit(RICH, **options, **FULL).posterior
    exact = linear_posterior(
        np.c_[np.ones(len(DF)), RICH[["income", "t"]]], RICH["y"], 3000, [1e5, 10, 1e5]
    )
    bias = 0.15 * ("guide" in options)
    assert_moments(posterior["a"], exact[0][0], np.sqrt(exact[1][0, 0]), bias)
    assert_exact(posterior["b"], exact[0][1:], exact[1][1:, 1:], bias)


def test_an_unscaled_column_under_a_log_link():
    def counts(income):
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("k", dist.Poisson((b * income).exp()))

    table = RICH.assign(k=np.random.default_rng(0).poisson(np.exp(2e-5 * RICH["income"])))
    grid = np.linspace(1e-5, 3e-5, 2001)
    exact = grid_moments(
        grid, stats.poisson.logpmf(table["k"], np.exp(np.outer(grid, table["income"]))).sum(1)
    )
    for method in ("nuts", "svi"):
        assert_moments(
            cfpp.SCM(counts).fit(table, method, **FULL).posterior["b"], *exact, bias=0.02
        )


def own_guide(x, t):
    loc = pyro.param("loc", torch.zeros(3))
    root = pyro.param("root", torch.eye(3), dist.constraints.lower_cholesky)
    pyro.sample("b", dist.MultivariateNormal(loc, scale_tril=root))


@pytest.mark.parametrize("guide", [None, own_guide, autoguide.AutoMultivariateNormal(regression)])
def test_svi_keeps_correlations(guide):
    fit = cfpp.SCM(regression).fit(DF, "svi", guide=guide, **FULL)
    assert_exact(fit.posterior["b"], bias=0.1 * (guide is not None))
    assert cfpp.summary(fit.posterior)["r_hat"].isna().all()


def test_svi_learns_points_and_leaves_the_module_alone():
    net = torch.nn.Linear(2, 1)
    before = net.weight.clone()

    def model(X):
        sd = pyro.param("sd", torch.tensor(1.0), dist.constraints.positive)
        with cfpp.units():
            pyro.sample("y", dist.Normal(pyro.module("net", net)(X).squeeze(-1), sd))

    scm = cfpp.SCM(model, columns={"X": ["t", "x"]})
    fit = scm.fit(DF, "svi", **QUICK)
    design = np.c_[np.ones(len(DF)), DF[["t", "x"]]]
    least, squares = np.linalg.lstsq(design, DF["y"])[:2]
    effect = cfpp.effect(fit.abduct(), "t", "y")
    assert_always(effect, least[1], 5e-3)
    assert_always(fit.params["sd"], np.sqrt(squares[0] / len(DF)), 5e-3)
    assert "omit the uncertainty" in repr(cfpp.summary(effect)) and "omit" in repr(fit)
    assert torch.equal(net.weight, before) and net.weight.grad is None
    with pytest.raises(ModelError, match="NUTS cannot learn"):
        scm.fit(DF)


def test_nuts_with_a_latent_for_each_of_some_hundreds_of_units():
    def model():
        mu = pyro.sample("mu", dist.Normal(0, 10))
        with cfpp.units():
            pyro.sample("y", dist.Normal(mu + pyro.sample("u", dist.Normal(0, 1)), 0.5))

    y = np.random.default_rng(0).normal(3, 1.25**0.5, 210)
    precision = len(y) / 1.25 + 0.01
    fit = cfpp.SCM(model).fit({"y": y}, seed=1, progress=False)
    assert_moments(fit.posterior["mu"], y.sum() / 1.25 / precision, precision**-0.5)


def test_a_hierarchical_model():
    def schools(school):
        mu, tau = pyro.sample("mu", dist.Normal(0, 5)), pyro.sample("tau", dist.HalfNormal(2))
        with pyro.plate("schools", int(school.max()) + 1):
            a = pyro.sample("a", dist.Normal(mu, tau))
        with cfpp.units():
            pyro.sample("y", dist.Normal(a[school], 1))

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"school": np.arange(240) % 12})
    table["y"] = rng.normal(1, 1.5, 12)[table["school"]] + rng.normal(size=240)
    means, grid = table.groupby("school")["y"].mean(), np.linspace(0.01, 6, 600)
    marginal = [
        stats.multivariate_normal.logpdf(means, cov=25 + np.eye(12) * (tau**2 + 1 / 20))
        for tau in grid
    ]
    exact = grid_moments(grid, marginal + stats.halfnorm.logpdf(grid, scale=2))
    assert_moments(cfpp.SCM(schools).fit(table, **FULL).posterior["tau"], *exact)
    with warnings.catch_warnings(action="ignore", category=FitWarning):  # Pareto k is near 0.7
        fit = cfpp.SCM(schools).fit(table, "svi", **FULL)
    assert_moments(fit.posterior["tau"], *exact, bias=0.15)
    moved = fit.abduct({"school": 2, "y": 0.0}).do(school=0)["y"]
    assert_always(moved - fit.posterior["a"][..., 0] + fit.posterior["a"][..., 2], 0)


def test_a_support_that_depends_on_a_parameter():
    def model():
        top = pyro.sample("top", dist.Exponential(0.2))
        inner = pyro.sample("inner", dist.Uniform(0, top))
        with cfpp.units():
            pyro.sample("y", dist.Normal(inner, 1))

    grid = np.linspace(0.01, 80, 8000)
    likelihood = (stats.norm.cdf(grid, 3, 0.5) - stats.norm.cdf(0, 3, 0.5)) / grid
    fit = cfpp.SCM(model).fit({"y": [3.0] * 4}, **FULL | {"draws": 4000, "target_accept": 0.97})
    assert_moments(
        np.log(fit.posterior["top"]), *grid_moments(np.log(grid), np.log(likelihood) - 0.2 * grid)
    )


@pytest.mark.parametrize(
    ("expression", "reason"),
    [
        (lambda mu: mu if mu > 0 else 2 * mu, "reads the value of 'mu'"),
        (lambda mu: mu.item() * (1 if mu > 0 else 2), "gradient is lost"),
    ],
)
def test_a_model_that_cannot_be_traced(expression, reason):
    def model():
        mu = pyro.sample("mu", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(expression(mu), 1))

    with pytest.warns((SlowPathWarning, FitWarning)) as caught:
        fit = cfpp.SCM(model).fit(
            {"y": [0.3]}, **QUICK | {"chains": 1, "draws": 1500, "warmup": 60}
        )
    assert reason in str(caught[0].message)
    grid = np.linspace(-5, 5, 2001)
    exact = stats.norm.logpdf(grid) + stats.norm.logpdf(0.3, np.where(grid > 0, grid, 2 * grid))
    assert_moments(fit.posterior["mu"], *grid_moments(grid, exact))


def test_a_branch_on_a_column_is_still_traced():
    def model(x, t):
        b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(b[0] + b[2] * x + (b[1] if t else 0), 1))

    assert_exact(cfpp.SCM(model).fit(DF, "svi", **FULL).posterior["b"])


def two_modes():
    mu = pyro.sample("mu", dist.Normal(0, 3))
    with cfpp.units():
        pyro.sample("y", dist.Normal(mu**2, 0.1))


def funnel():
    tau = pyro.sample("tau", dist.LogNormal(0, 3))
    a = pyro.sample("a", dist.Normal(0, tau).expand([8]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(a.sum(), 50))


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (two_modes, {"chains": 8, "draws": 100}, "chains disagree about 'mu'"),
        (two_modes, {"chains": 1, "draws": 30}, "ESS"),
        (funnel, {}, "diverged"),
        *[(funnel, {"method": "svi", "draws": 2000, "seed": s}, "poor match") for s in range(3)],
        (two_modes, {"method": "svi", "max_steps": 50}, "not converged"),
        (
            two_modes,
            {"method": "svi", "guide": autoguide.AutoDelta},
            "about 0.00 of the posterior's",
        ),
    ],
)
def test_a_doubtful_fit_says_so(model, options, message):
    with pytest.warns(FitWarning, match=message):
        fit = cfpp.SCM(model).fit({"y": [4.0] * 5}, **QUICK | options)
    assert message in repr(fit)


def test_a_mean_field_guide_is_found_too_narrow():
    with pytest.warns(FitWarning, match="too narrow"):
        fit = cfpp.SCM(regression).fit(DF, "svi", guide=autoguide.AutoNormal, **FULL)
    precision = np.linalg.inv(COVARIANCE)
    exact = np.linalg.eigvals(precision / np.diag(precision)).min() ** 0.5
    assert fit.diagnostics["sd_ratio"] == pytest.approx(exact, rel=0.12)


def test_an_outcome_with_no_column_is_pointed_out():
    def model():
        p, b = pyro.sample("p", dist.Beta(1, 1)), pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("weight", dist.Normal(b * pyro.sample("t", dist.Bernoulli(p)), 1))

    with pytest.warns(FitWarning, match=r"'weight' has no data.*'b' will stay at the prior"):
        cfpp.SCM(model).fit(DF, "svi", **QUICK)


def test_what_cannot_be_fitted_is_refused():
    with pytest.raises(ModelError, match=r"cfpp.units\(\)"):
        cfpp.SCM(
            lambda: pyro.sample("y", dist.Normal(pyro.sample("mu", dist.Normal(0, 1)), 1))
        ).fit(DF)
    net = torch.nn.Linear(1, 1)
    with pytest.raises(ModelError, match=r"pyro\.module"):
        cfpp.SCM(lambda x: pyro.sample("y", dist.Normal(net(x[:, None])[:, 0], 1))).fit(DF, "svi")

    def never(t):
        p = pyro.sample("p", dist.Beta(1, 1))
        with cfpp.units():
            pyro.sample("d", dist.Bernoulli(p * t))

    with pytest.raises(CfppError, match=r"impossible.*'d'.*row 1"):
        cfpp.SCM(never).fit({"t": [1, 0], "d": [1, 1]})


@pytest.mark.parametrize(("method", "shown"), [("nuts", "NUTS: 100%"), ("svi", "SVI: ")])
def test_progress_is_shown(method, shown, capsys):
    cfpp.SCM(regression).fit(DF, method, **FULL | {"progress": True})
    assert shown in capsys.readouterr().err


@pytest.mark.parametrize("fault", [lambda x: x + 1, lambda x: 3 * x, np.sort])
def test_one_bad_element_among_thousands_is_found(fault):
    draws = np.random.default_rng(0).normal(size=(4, 400, 3000))
    stats = {"diverging": np.zeros((4, 400)), "lp": draws[..., 0]}
    draws[2, :, 1234] = fault(draws[2, :, 1234])
    assert diagnostics.of_chains({"u": draws}, stats)["r_hat"] > 1.05


@pytest.mark.parametrize(("draws", "limit"), [(100, 0.5), (1000, 2 / 3), (10_000, 0.7)])
def test_the_limit_of_pareto_k_depends_on_the_number_of_draws(draws, limit, monkeypatch):
    rng, log_density = np.random.default_rng(0), SimpleNamespace(sizes=Sizes(1, 0, 0))
    x, log_ratios = rng.normal(size=(draws, 1)), rng.normal(0, 0.5, draws)
    climb = SimpleNamespace(converged=True, values=np.zeros(1))
    for k, is_doubted in ((limit - 0.01, False), (limit + 0.01, True)):
        monkeypatch.setattr("cfpp.inference.arviz_bridge.pareto_k", lambda _, k=k: k)
        verdict = diagnostics.of_guide(log_density, x, np.zeros(draws), (log_ratios, -x), climb)
        assert (f"should be under {limit:.2f}" in str(verdict)) == is_doubted


@pytest.mark.parametrize(
    ("shift", "opening"), [(0.4, "This fit needs more draws."), (2, "This fit cannot be trusted")]
)
def test_a_warning_is_as_grave_as_the_chains_are_apart(shift, opening):
    draws = np.random.default_rng(0).normal(size=(4, 1000))
    stats = {"diverging": np.zeros(draws.shape, bool), "lp": draws.copy()}
    assert diagnostics.of_chains({"mu": draws}, stats).warning == ""
    draws[0] += shift
    assert diagnostics.of_chains({"mu": draws}, stats).warning.startswith(opening)
