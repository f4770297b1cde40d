"""Smooths and group terms: their priors, their answers, and that they sample cleanly."""

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest
import statsmodels.formula.api as smf

import cfpp
from tests.helpers import assert_always, assert_mean, assert_moments

DEFAULTS = {"seed": 0, "progress": False}  # a divergence would warn, which fails a test


@pytest.mark.parametrize(
    ("curve", "n", "noise"),
    [(np.zeros_like, 300, 1.0), (lambda x: np.sin(3 * x), 2000, 0.1), (np.square, 60, 1.0)],
)
def test_a_smooth_finds_its_curve(curve, n, noise):
    rng = np.random.default_rng(0)
    x = rng.uniform(-2, 2, n)
    table = pd.DataFrame({"x": x, "y": rng.normal(curve(x), noise)})
    world = cfpp.SCM.from_formulas("y ~ s(x)", table).fit(table, **DEFAULTS).abduct()
    grid = np.linspace(-1.8, 1.8, 13)
    found = cfpp.estimands.response(world, "x", "y", grid)
    mean, sd = found.mean(("chain", "draw")).values, found.std(("chain", "draw")).values
    assert (abs(mean - curve(grid)) < 3.5 * sd).all()
    assert sd.max() < 6 * noise / n**0.5
    beyond = cfpp.estimands.response(world, "x", "y", [3, 5, 7])
    assert_always(beyond.diff("x", 2), 0, 1e-4)


def test_a_smooth_for_each_arm():
    rng = np.random.default_rng(0)
    x, t = rng.uniform(-2, 2, 800), rng.choice(["drug", "placebo"], 800)
    table = pd.DataFrame({"x": x, "t": t, "y": rng.normal((t == "drug") * x**2, 0.3)})
    world = cfpp.SCM.from_formulas("y ~ s(x, by=t)", table).fit(table, **DEFAULTS).abduct()
    effects = cfpp.estimands.conditional_effects(world, "t", "y", ("placebo", "drug"))
    assert np.std(effects.mean(("chain", "draw")).values - x**2) < 0.08


@pytest.mark.parametrize(("groups", "size", "sd"), [(4, 100, 3.0), (8, 3, 0.0), (60, 40, 0.1)])
def test_random_intercepts_have_their_exact_posterior(groups, size, sd):
    rng = np.random.default_rng(0)
    g = np.repeat(np.arange(groups), size)
    table = pd.DataFrame({"g": g, "y": rng.normal(sd * rng.normal(size=groups)[g])})
    priors = {
        "y_coefficients[Intercept]": dist.Normal(0, 5),
        "y_g_sd": dist.HalfNormal(2),
        "y_sigma": dist.LogNormal(0, 1e-3),
    }
    fit = cfpp.SCM.from_formulas("y ~ (1 | g)", table, priors=priors).fit(table, **DEFAULTS)
    means, tau = table.groupby("g")["y"].mean().to_numpy(), np.linspace(0, 12, 12001)
    within, of_mean = tau**2 + 1 / size, tau**2 + 1 / size + 25 * groups
    log_p = (groups - 1) * np.log(within) + groups * means.var() / within + tau**2 / 4
    weights = np.exp(-(log_p + np.log(of_mean) + groups * means.mean() ** 2 / of_mean) / 2)
    exact = np.average(tau, weights=weights)
    assert_mean(fit.posterior["y_g_sd"], exact, within=0.2 * exact)


def test_random_slopes_agree_with_restricted_maximum_likelihood():
    rng = np.random.default_rng(0)
    g, x = np.repeat(np.arange(80), 15), rng.normal(size=1200)
    u = rng.multivariate_normal([0, 0], [[1, 0.4], [0.4, 0.36]], 80)[g]
    table = pd.DataFrame({"g": g, "x": x, "y": rng.normal(u[:, 0] + (2 + u[:, 1]) * x, 0.7)})
    fit = cfpp.SCM.from_formulas("y ~ x + (1 + x | g)", table).fit(table, **DEFAULTS)
    exact = smf.mixedlm("y ~ x", table, groups="g", re_formula="~x").fit()
    slope, (a, b) = fit.posterior["y_coefficients"].sel(y_term="x"), np.diag(exact.cov_re) ** 0.5
    assert_moments(slope, exact.params["x"], exact.bse["x"], bias=0.05)
    for name, value in {"sd": a, "x_sd": b, "correlation": exact.cov_re.iloc[0, 1] / a / b}.items():
        draws = fit.posterior[f"y_g_{name}"]
        assert abs(float(draws.mean()) - value) < 0.6 * float(draws.std())
    newcomer = fit.simulate(pd.DataFrame({"g": ["new"], "x": [2.0]}), seed=0)["y"]
    spread = (np.array([1, 2]) @ exact.cov_re @ [1, 2] + exact.scale) ** 0.5
    assert_moments(newcomer[..., 0], exact.params.iloc[:2] @ [1, 2], spread, bias=0.03)


def test_the_samplers_coordinates_leave_the_prior_as_it_is_printed():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 3)), columns=["a", "b", "y"]).assign(g=[0, 1] * 100)
    priors = {f"y_g{k}_sd": dist.LogNormal(np.log(sd), 1e-6) for k, sd in {"": 1, "_b": 3}.items()}
    prior = cfpp.SCM.from_formulas("y ~ (a + b | g)", table, priors=priors).simulate(table, seed=0)
    for pair in range(3):  # LKJ(2) in three dimensions
        assert_moments(prior["y_g_correlation"][..., pair], 0, 6**-0.5)
    first, last = prior["y_g"][..., 0], prior["y_g_b"][..., 0]
    assert_moments(last, 0, 3)
    assert_mean(first * last * prior["y_g_correlation"][..., 1], 3 / 6, within=0.2)


def test_between_the_two_amounts_of_a_by_the_curves_are_mixed():
    table = pd.DataFrame(
        {
            "x": np.random.default_rng(0).normal(size=40),
            "dose": [0, 10] * 20,
            "y": np.sin(range(40)),
        }
    )
    world = cfpp.SCM.from_formulas("y ~ s(x, by=dose)", table).simulate(table, draws=5, seed=0)
    none, half, whole = (world.do(dose=dose)["y"] for dose in (0, 5, 10))
    assert_always(half - (none + whole) / 2, 0, 1e-6)
