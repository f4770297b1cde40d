"""Each check fires on a model broken in its way, and seldom on a right one."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import special, stats

import cfpp
from cfpp import checks
from cfpp.errors import QueryError
from cfpp.inference.arviz_bridge import arviz
from tests.helpers import assert_always

SVI = {"method": "svi", "draws": 200, "seed": 0, "progress": False}


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


def vector(name, size):
    return pyro.sample(name, dist.Normal(0, 5).expand([size]).to_event(1))


def model(x, w):
    a, b, sd = vector("a", 2), vector("b", 3), pyro.sample("sd", dist.HalfNormal(5))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=a[0] + a[1] * x))
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x, sd))
        pyro.sample("k", dist.Poisson((0.3 * w).exp()))


def study(seed=0, n=600, logit=lambda x: x, extra=lambda d, e: e):
    rng = np.random.default_rng(seed)
    d = pd.DataFrame({"x": rng.normal(size=n), "w": rng.normal(size=n)})
    d["t"], d["k"] = rng.random(n) < special.expit(logit(d["x"])), rng.poisson(np.exp(0.3 * d["w"]))
    return d.assign(y=2 * d["t"] + d["x"] + extra(d, rng.normal(size=n)))


def fitted(**options):
    return cfpp.SCM(model).fit(study(**options), **SVI)


@pytest.fixture(scope="module")
def right():
    return fitted()


def test_false_alarms_and_coverage_on_a_right_model():
    count, level, alarms, misses = 20, 0.1, [], []
    for seed in range(count):
        fit = fitted(seed=seed, n=300, logit=lambda x: 0.7 * x)
        found = [
            checks.noise(fit, level=level),
            checks.independences(fit, level=level),
            checks.overlap(fit, "t"),
            checks.balance(fit, "t"),
        ]
        found += [checks.predictive(fit, name, level=level) for name in "yk"]
        alarms.append([report.passed is False for report in found])
        estimates = [
            method(fit, "t", "y") for method in (checks.ipw, checks.doubly_robust, checks.matched)
        ]
        misses.append([not 0.05 < (draws < 2).mean() < 0.95 for draws in estimates])
    assert (np.sum(np.c_[alarms, misses], 0) <= stats.binom.isf(0.001, count, level)).all()


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (lambda d, e: np.exp(e), "'y' does not follow its family"),
        (lambda d, e: e * np.exp(0.4 * d["x"]), "spread that changes with 'x'"),
        (lambda d, e: e + 0.4 * d["w"], "shifts with 'w'"),
        (lambda d, e: e + 0.4 * d["x"] ** 2, "shifts with 'x'"),
        (lambda d, e: e + 0.5 * (d["k"] - np.exp(0.3 * d["w"])), "correlated with that of"),
    ],
)
def test_the_noise_check_names_the_fault(extra, words):
    found = checks.noise(fitted(extra=extra))
    assert not found.passed and words in found.verdict
    assert "noise of" in found.plot()[0].get_ylabel()


def test_predictive_checks(right):
    skewed = fitted(extra=lambda d, e: np.exp(e))
    assert "skewness" in checks.predictive(skewed, "y").verdict
    assert not checks.predictive(skewed, "y", np.max, whole=True).passed
    uneven = fitted(extra=lambda d, e: e * (1 + 2 * d["t"]))
    assert checks.predictive(uneven, "y", np.mean).passed
    assert "std (t = 0)" in checks.predictive(uneven, "y", np.std, by="t").verdict
    # Replicates that echoed the data would have no spread.
    row = checks.predictive(right, "y", np.mean).iloc[0]
    assert row["95%"] - row["5%"] == pytest.approx(3.29 * np.sqrt(2 / 600), rel=0.15)
    for name in "tyk":
        assert checks.predictive(right, name).plot().get_xlabel() == name
    scm = cfpp.SCM(model)
    assert checks.prior_predictive(scm, study(), "y", seed=0).passed
    assert not checks.prior_predictive(
        scm, study().assign(y=lambda d: d["y"] + 500), "y", seed=0
    ).passed


def test_an_equation_gets_fresh_noise():
    def equation():
        mu = pyro.sample("mu", dist.Normal(0, 5))
        with cfpp.units():
            pyro.deterministic("y", mu + pyro.sample("u", dist.Normal(0, 1)))

    assert "its sd" in checks.predictive(cfpp.SCM(equation).fit(study(), **SVI), "y").verdict


def test_implied_independences(right):
    assert "w ⊥ y | x" in checks.independences(right).index
    assert (
        "'w ⊥ y | x'" in checks.independences(fitted(extra=lambda d, e: e + 0.4 * d["w"])).verdict
    )
    assert not checks.independences(study(), cfpp.Graph([("x", "t"), ("t", "y")])).passed


def test_overlap_and_balance():
    poor = fitted(logit=lambda x: 4 * x)
    found = checks.overlap(poor, "t")
    assert not found.passed and (found["effective_size"] < found["units"]).all()
    assert found.plot().get_xlabel() == "chance of t = 1"
    assert not checks.extrapolation(poor.abduct().do(t=1)).passed
    bent = checks.balance(
        fitted(n=3000, logit=lambda x: 0.5 * x),
        "t",
        covariates=study(n=3000, logit=lambda x: 0.5 * x)[["x", "y"]],
    )
    assert bent.loc["x", "before"] > 0.4 and bent.loc["x", "after"] < 0.05 and "'y'" in bent.verdict
    assert not bent.passed and len(bent.plot().lines) == 3


def test_extrapolation_is_flagged(right):
    world = right.abduct()
    assert checks.extrapolation(world.do(x=lambda v: v["x"] + 0.1)).passed
    assert not checks.extrapolation(world.do(x=9)).passed
    assert not checks.extrapolation(world.do(k=9)).passed
    assert "Extrapolation: 'x'" in repr(cfpp.summary(cfpp.effect(world, "x", "y", (0, 9))))
    assert "note" not in cfpp.effect(world, "x", "y", (0, 1)).attrs


@pytest.mark.parametrize(
    "method", [checks.ipw, checks.doubly_robust, checks.matched, checks.stratified]
)
def test_second_opinions_follow_the_group(method):
    fit = fitted(n=6000, extra=lambda d, e: e + 2 * d["t"] * d["x"])
    grid = np.linspace(-8, 8, 801)
    shift = 2 * np.average(grid, weights=stats.norm.pdf(grid) * special.expit(grid))
    for among, exact in ((None, 2), ("treated", 2 + shift), ("untreated", 2 - shift)):
        draws = method(fit, "t", "y", among)
        assert abs(draws.mean() - exact) < 4 * draws.std() < shift
        assert draws.std() > 2 / np.sqrt(6000) * 0.9  # the outcomes' own noise alone gives this


def test_a_sweep_over_trimming(right):
    swept = checks.ipw(right, "t", "y", trim=[0, 0.1, 0.3])
    assert_always(swept.sel(trim=0), checks.ipw(right, "t", "y"))
    assert swept.sel(trim=0.3).std() < swept.sel(trim=0).std() * 1.5 and swept.dims[-1] == "trim"


@pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")
@pytest.mark.parametrize("power", [1.5, 0.02])
def test_an_instrument(power):
    def confounded(z):
        a, b = vector("a", 2), vector("b", 1)
        with cfpp.units():
            u = pyro.sample("u", dist.Bernoulli(0.5))
            pyro.sample(
                "y",
                dist.Normal(
                    b[0] * pyro.sample("t", dist.Normal(a[0] + a[1] * z + u, 1)) + 2 * u, 1
                ),
            )

    rng = np.random.default_rng(0)
    z, u = rng.integers(2, size=(2, 1000))
    t = power * z + u + rng.normal(size=1000)
    table = pd.DataFrame({"z": z, "t": t, "y": t + 2 * u + rng.normal(size=1000)})
    fit = cfpp.SCM(confounded).fit(table, **SVI)
    found, means = checks.wald(fit, "t", "y", "z"), table.groupby("z").mean().diff().iloc[1]
    assert_always(found.attrs["estimate"], means["y"] / means["t"])
    assert found.attrs["strength"] == pytest.approx(
        stats.ttest_ind(t[z == 1], t[z == 0], equal_var=False)[0] ** 2, rel=0.01
    )
    assert ("weak" in found.attrs.get("note", "")) == (power < 1)
    assert (
        "this is biased"
        in checks.ipw(
            cfpp.SCM(confounded).fit(table.assign(t=(t > 1) * 1.0), **SVI), "t", "y", values=(0, 1)
        ).attrs["note"]
    )
    with pytest.raises(QueryError, match="cannot be given"):
        checks.wald(fit, "t", "y", "z", given="t")
    assert fit.graph().instruments("t", "y") == ["z"]
    assert "rests on the model's form and priors" in repr(
        cfpp.summary(cfpp.effect(fit.abduct(), "t", "y", (0, 1)))
    )


def test_e_values_and_tipping_points(right):
    assert checks.e_value(2) == checks.e_value(0.5) == pytest.approx(2 + 2**0.5)
    np.testing.assert_allclose(checks.e_value(3.9, (1.8, 8.7)), [7.26, 3.0], atol=0.005)
    assert checks.e_value(1.5, (0.9, 2))["interval"] == 1
    with pytest.raises(QueryError, match="scale='ratio'"):
        checks.e_value(cfpp.effect(right.abduct(), "t", "y"))
    found = checks.tipping_point(right, "t", "y")
    assert np.interp(found.attrs["estimate"], found.index, found["median"]) == pytest.approx(
        0, abs=0.01
    )
    ratio = cfpp.effect(right.abduct(), "x", "t", (0, 1), scale="ratio")
    binary = checks.tipping_point(right, "x", "t", (0, 1))
    assert_always([binary.attrs["estimate"], binary.attrs["interval"]], checks.e_value(ratio), 1e-4)
    assert np.interp(binary.attrs["estimate"], binary.index, binary["median"]) == pytest.approx(
        1, abs=0.01
    )


def test_the_audit(right, tmp_path):
    page = cfpp.audit(right, "t", "y")
    assert all(section.passed for section in page.sections.values()), page
    wrong = cfpp.audit(
        fitted(n=3000, logit=lambda x: x - 1.5, extra=lambda d, e: e + 3 * d["t"] * d["x"]),
        "t",
        "y",
    )
    assert not wrong.sections["Second opinions"].passed and not wrong.sections["Noise"].passed
    assert cfpp.audit(right, "x", "y", (0, 1)).sections["Balance"].passed is None

    def marked(group):
        b = vector("b", 2)
        with cfpp.units():
            pyro.sample(
                "<img src=x>$", dist.Normal(b[group] * pyro.sample("<i>$", dist.Bernoulli(0.5)), 1)
            )

    table = pd.DataFrame(
        {"group": ["<u>", "&"] * 300, "<i>$": study()["t"], "<img src=x>$": study()["y"]}
    )
    cfpp.audit(cfpp.SCM(marked).fit(table, **SVI), "<i>$", "<img src=x>$").save(
        tmp_path / "audit.html"
    )
    saved = (tmp_path / "audit.html").read_text(encoding="utf-8")
    assert "&lt;i&gt;$" in saved and not any(
        raw in saved for raw in ("<i>", "<u>", "<img src=x", "http")
    )


@pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")
@pytest.mark.parametrize("counted", [False, True])
def test_the_log_likelihood_integrates_out_what_is_missing(counted):
    def hidden():
        mu = pyro.sample("mu", dist.Normal(0, 1))
        with cfpp.units():
            m = pyro.sample("m", dist.Normal(mu, 1))
            if counted:
                m = m + pyro.sample("z", dist.Bernoulli(0.3))
            pyro.sample("y", dist.Poisson(m.exp()) if counted else dist.Normal(m, 1))

    fit = cfpp.SCM(hidden).fit({"m": [0.5, np.nan, 1.0], "y": [1, 3, np.nan]}, **SVI)
    mu, grid = fit.posterior["mu"].values[..., None], np.linspace(-8, 8, 1601)

    def likelihood(y, m):
        return (
            sum(p * stats.poisson.pmf(y, np.exp(m + z)) for z, p in enumerate([0.7, 0.3]))
            if counted
            else stats.norm.pdf(y, m)
        )

    exact = [
        stats.norm.pdf(0.5, mu) * likelihood(1, 0.5),
        (stats.norm.pdf(grid, mu) * likelihood(3, grid)).sum(-1, keepdims=True) / 100,
        stats.norm.pdf(1, mu),
    ]
    miss = fit.to_arviz().log_likelihood["row"].values - np.log(np.concatenate(exact, -1))
    assert np.abs(miss.mean((0, 1))).max() < (0.01 if counted else 1e-6) and miss.std() < 0.05


def test_right_heart_catheterisation(reference):
    table = pd.read_csv(reference / "rhc_72.csv.gz")

    def crude(X, RHC):
        p = pyro.sample("p", dist.Beta(1, 1).expand([2]).to_event(1))
        with cfpp.units():
            pyro.sample("survival", dist.Bernoulli(p[RHC] + 0 * X.sum(-1)))

    fit = cfpp.SCM(crude, {"X": list(table)[2:]}).fit(table, **SVI)
    for among, published in (("treated", -0.06388), (None, -0.0633), ("overlap", -0.0658)):
        draws = checks.ipw(fit, "RHC", "survival", among)
        assert draws.attrs["estimate"] == pytest.approx(published, abs=6e-5)
        assert abs(draws.mean() - published) < 0.2 * draws.std()
    factors, exact = (
        pd.read_csv(reference / "rhc_50.csv.gz"),
        pd.read_csv(reference / "rhc_smd.csv", index_col=0),
    )
    assert (factors["rhc"] == table["RHC"]).all()
    found = checks.balance(fit, "RHC", covariates=factors[exact.index])
    np.testing.assert_allclose(found["before"], exact["smd_published"], atol=6e-4)
    assert (found["before"] > 0.1).sum() == 32


def linear(x, t):
    b = vector("b", 4)
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * x + (t == 1) * (b[2] + b[3] * x), 1))


def test_strata_of_a_discrete_confounder():
    rng = np.random.default_rng(0)
    x = rng.random(800) < 0.92
    t = rng.random(800) < 0.2 + 0.6 * x
    table = pd.DataFrame({"x": x, "t": t, "y": t + 5 * x + rng.normal(size=800)})
    gaps = table.groupby(["x", "t"])["y"].mean().unstack().diff(axis=1)[True]
    fit = cfpp.SCM(linear).fit(table, **SVI)
    for strata in (2, 10):
        assert_always(
            checks.stratified(fit, "t", "y", strata=strata).attrs["estimate"],
            np.where(x, gaps.iloc[1], gaps.iloc[0]).mean(),
        )
    with pytest.raises(QueryError, match="all but determine"):
        checks.ipw(cfpp.SCM(linear).fit(table.assign(t=x), **SVI), "t", "y")


def test_second_opinions_are_compared_on_the_rows_that_they_use():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1500)
    t = np.where(x + rng.normal(size=1500) > 0.5, 2, rng.integers(2, size=1500))
    y = np.where(
        x + rng.normal(size=1500) > 1, np.nan, (t == 1) * (1 + 2 * x) + rng.normal(size=1500)
    )
    fit = cfpp.SCM(linear).fit({"x": x, "t": t, "y": y}, **SVI)
    section = cfpp.audit(fit, "t", "y", (0, 1)).sections["Second opinions"]
    assert section.passed and "left out" in section.verdict
    found = arviz().loo(fit.to_arviz())
    assert found.n_data_points == np.isfinite(y).sum() and not found.warning


def test_a_shared_step_is_not_taken_for_dependence():
    graph, alarms = cfpp.Graph([("age", "a"), ("age", "c")]), 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        age = rng.uniform(40, 90, 1000)
        table = pd.DataFrame({k: 3 * (age >= 65) + rng.normal(size=1000) for k in "ac"}).assign(
            age=age
        )
        alarms += not checks.independences(table, graph, level=0.05).passed
    assert alarms <= stats.binom.isf(0.001, 100, 0.05)
