"""Each family against its own maximum likelihood, written out with SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import cfpp
from tests.helpers import QUICK, assert_always, assert_mean

N = 1500
exp, expit = np.exp, special.expit
# Each takes the linear predictor and two further parameters.
LAWS = {
    "student": lambda m, a: stats.t(4 * exp(a[1]), m, exp(a[0])),
    "lognormal": lambda m, a: stats.lognorm(exp(a[0]), scale=exp(m)),
    "gamma": lambda m, a: stats.gamma(exp(a[0]), scale=exp(m - a[0])),
    "weibull": lambda m, a: stats.weibull_min(exp(a[0]), scale=exp(m)),
    "beta": lambda m, a: stats.beta(expit(m) * 5 * exp(a[0]), expit(-m) * 5 * exp(a[0])),
    "poisson": lambda m, a: stats.poisson(exp(m)),
    "negative_binomial": lambda m, a: stats.nbinom(exp(a[0]), expit(a[0] - m)),
    "bernoulli": lambda m, a: stats.bernoulli(expit(m)),
}
TRUTH = np.array([0.5, 0.7, 0.3, 0.0, -0.6, 0.8])  # two coefficients, two others, two for zeros


def log_likelihood(family, theta, t, y):
    law = LAWS[family.removeprefix("hurdle_").removeprefix("zero_inflated_")]
    law, zero = law(theta[0] + theta[1] * t, theta[2:4]), expit(theta[4] + theta[5] * t)
    is_count = hasattr(law.dist, "logpmf")
    log_density = law.logpmf if is_count else law.logpdf
    if family.startswith("zero_inflated"):
        return np.log(zero * (y == 0) + (1 - zero) * exp(log_density(y))).sum()
    if family.startswith("hurdle"):
        above = log_density(np.where(y == 0, 1, y)) - law.logsf(0) + np.log1p(-zero)
        return np.where(y == 0, np.log(zero), above).sum()
    return log_density(y).sum()


def mean_of(family, theta, t):
    law = LAWS[family.removeprefix("hurdle_").removeprefix("zero_inflated_")]
    law, kept = law(theta[0] + theta[1] * t, theta[2:4]), expit(-theta[4] - theta[5] * t)
    if family.startswith("hurdle"):
        return kept * law.mean() / law.sf(0)
    return law.mean() * (kept if family.startswith("zero") else 1)


def drawn(family, rng):
    t = rng.integers(0, 2, N)
    law = LAWS[family.removeprefix("hurdle_").removeprefix("zero_inflated_")]
    law = law(TRUTH[0] + TRUTH[1] * t, TRUTH[2:4])
    y = law.ppf(rng.uniform(law.cdf(0) if family.startswith("hurdle") else 0, 1, N))
    if family.startswith(("hurdle", "zero")):
        y = y * (rng.random(N) > expit(TRUTH[4] + TRUTH[5] * t))
    return pd.DataFrame({"t": t, "y": y})


WITH_ZEROS = ["hurdle_gamma", "hurdle_lognormal", "hurdle_poisson", "hurdle_negative_binomial"]


@pytest.mark.parametrize("family", [*LAWS, *WITH_ZEROS, "zero_inflated_poisson"])
def test_the_effect_is_that_of_maximum_likelihood(family):
    table = drawn(family, np.random.default_rng(0))
    t, y = table.to_numpy().T
    theta = optimize.minimize(lambda theta: -log_likelihood(family, theta, t, y), TRUTH).x
    fit = cfpp.SCM.from_formulas("y ~ t", table, {"y": family}).fit(table, **QUICK)
    world = fit.abduct()
    effect, exact = (
        cfpp.effect(world, "t", "y"),
        mean_of(family, theta, 1) - mean_of(family, theta, 0),
    )
    sd = float(effect.std())
    assert_mean(effect, exact, within=0.4 * sd, bias=0.15 * sd)
    slope = fit.posterior["y_coefficients"].sel(y_term="t")
    assert_mean(slope, theta[1], bias=0.15 * float(slope.std()))
    # Whoever was untreated would, if treated, be a draw from the treated arm.
    moved = fit.abduct(table[t == 0][:300], seed=0).do(t=1)["y"].values[:, ::20]
    assert abs(moved.mean() - y[t == 1].mean()) < 4.5 * y[t == 1].std() * (1 / 300 + 2 / N) ** 0.5
    assert_always(fit.abduct(table[:50]).do(t=table["t"][:50])["y"][0, 0], y[:50])


@pytest.mark.parametrize("ordered", [True, False])
def test_classes_follow_from_the_column(ordered):
    rng, levels = np.random.default_rng(0), ["low", "mid", "high", "top"]
    t = rng.integers(0, 2, 3000)
    codes = np.searchsorted([-0.5, 0.6, 2.0], rng.logistic(1.2 * t))
    table = pd.DataFrame({"t": t, "y": pd.Categorical.from_codes(codes, levels, ordered)})
    scm = cfpp.SCM.from_formulas("y ~ t", table)
    assert f"family: {'ordered' if ordered else 'categorical'}" in str(scm)
    world = scm.fit(table, **QUICK).abduct()
    for code, level in enumerate(levels):
        effect = cfpp.effect(world, "t", "y", event=level)
        exact = (codes[t == 1] == code).mean() - (codes[t == 0] == code).mean()
        assert abs(float(effect.mean()) - exact) < (0.045 if ordered else 0.003)


def test_a_spread_has_a_formula_of_its_own():
    rng = np.random.default_rng(0)
    t = np.arange(4000) % 2
    table = pd.DataFrame({"t": t, "y": rng.normal(t, 1 + 2 * t)})
    fit = cfpp.SCM.from_formulas(["y ~ t", "sigma(y) ~ t"], table).fit(table, **QUICK)
    mean, sd = (table.groupby("t")["y"].agg(k) for k in ("mean", "std"))
    lucky = fit.abduct({"t": 0, "y": 2.0}).do(t=1)["y"]
    assert_mean(lucky, mean[1] + (2 - mean[0]) * sd[1] / sd[0], within=0.1, bias=0.01)


def test_two_numbers_can_be_classes_and_still_be_amounts_to_their_children():
    rng = np.random.default_rng(0)
    dose = rng.choice([10, 30], 400)
    table = pd.DataFrame({"x": rng.normal(size=400), "dose": dose, "y": rng.normal(dose / 10, 0.1)})
    scm = cfpp.SCM.from_formulas(["dose ~ x", "y ~ dose"], table, {"dose": "bernoulli"})
    fit = scm.fit(table, **QUICK)
    assert abs(float(fit.posterior["y_coefficients"].sel(y_term="dose").mean()) - 0.1) < 0.003
    assert abs(float(cfpp.effect(fit.abduct(), "dose", "y", (10, 30)).mean()) - 2) < 0.05


def test_censored_times_count_as_intervals():
    rng = np.random.default_rng(0)
    t = np.arange(600) % 2
    time = np.exp(1 + 0.5 * t) * rng.weibull(2, 600)
    table = pd.DataFrame({"t": t, "y": [x if x < 4 else pd.Interval(4, np.inf) for x in time]})
    fit = cfpp.SCM.from_formulas("y ~ t", table, {"y": "weibull"}).fit(
        table, "svi", seed=0, progress=False
    )
    slope = fit.posterior["y_coefficients"].sel(y_term="t")
    assert abs(float(slope.mean()) - 0.5) < 3 * float(slope.std()) < 0.18  # cut off, it is 0.29
