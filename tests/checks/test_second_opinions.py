"""Estimators that skip the outcome model: their widths, and the rows that they may use."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import special

import cfpp
from cfpp import checks
from cfpp.errors import QueryError
from tests.helpers import Z, assert_always

SVI = {"method": "svi", "draws": 200, "seed": 0, "progress": False}
ESTIMATORS = [checks.ipw, checks.doubly_robust, checks.matched, checks.stratified]
pytestmark = pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")


def vector(name, size):
    return pyro.sample(name, dist.Normal(0, 5).expand([size]).to_event(1))


def treatment_is_a_site(x):
    a = vector("a", 2)
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=a[0] + a[1] * x))
        pyro.sample("y", dist.Normal(5 * x + t, 1))


def treatment_is_an_argument(x, t):
    b = vector("b", 3)
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * x + b[2] * t, 1))


def study(n=1000, slope=0.5):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    t = 1 * (rng.random(n) < special.expit(slope * x))
    return pd.DataFrame({"x": x, "t": t, "y": 5 * x + t + rng.normal(size=n)})


def sandwich(x, t, y):
    """IPW and its standard error with an estimated propensity (Lunceford and Davidian 2004)."""
    beta = np.zeros(x.shape[1])
    for _ in range(20):
        e = special.expit(x @ beta)
        information = (x.T * e * (1 - e)) @ x
        beta += np.linalg.solve(information, x.T @ (t - e))
    treated, untreated = (w / w.sum() for w in (t / e, (1 - t) / (1 - e)))
    on, off = treated * (y - treated @ y), untreated * (y - untreated @ y)
    slope = (on * (1 - e) + off * e) @ x
    influence = on - off - (t - e) * (x @ np.linalg.solve(information, slope))
    return (treated - untreated) @ y, np.linalg.norm(influence)


@pytest.fixture(scope="module", params=[treatment_is_a_site, treatment_is_an_argument])
def confounded(request):
    return cfpp.SCM(request.param).fit(study(), **SVI)


def test_ipw_has_the_sandwich_standard_error(confounded):
    table = study()
    estimate, error = sandwich(np.c_[np.ones(1000), table["x"]], *table[["t", "y"]].to_numpy().T)
    draws = checks.ipw(confounded, "t", "y")
    assert abs(draws.attrs["estimate"] - estimate) < 0.05 * error
    # A propensity that is not refitted makes it four times as wide.
    assert float(draws.std()) == pytest.approx(error, rel=Z / np.sqrt(2 * draws.size))


@pytest.mark.parametrize("estimator", ESTIMATORS[1:])
def test_the_others_are_near_the_efficiency_bound(confounded, estimator):
    bound = np.sqrt((2 + 2 * np.exp(0.5**2 / 2)) / 1000)  # from E[1 / e + 1 / (1 - e)]
    # Strata and pairs give up a little efficiency.
    assert 0.85 * bound < estimator(confounded, "t", "y").std() < 1.5 * bound


def test_poor_overlap_is_noted():
    fit = cfpp.SCM(treatment_is_an_argument).fit(study(slope=3), **SVI)
    for estimator in ESTIMATORS[:3]:
        assert "no counterpart" in estimator(fit, "t", "y").attrs["note"]
    assert "note" not in checks.ipw(fit, "t", "y", "overlap").attrs
    assert "note" not in checks.ipw(fit, "t", "y", trim=0.05).attrs


@pytest.fixture(scope="module", params=["labels", "codes"])
def missing_class(request):
    def model():
        a = vector("a", 3)
        with cfpp.units():
            kind = pyro.sample("kind", dist.Categorical(logits=0 * a))
            t = pyro.sample("t", dist.Bernoulli(logits=a[kind]))
            pyro.sample("y", dist.Normal(torch.tensor([0.0, 3, 6])[kind] + t, 1))

    rng = np.random.default_rng(0)
    kind = rng.integers(3, size=500)
    t = 1 * (rng.random(500) < special.expit(kind - 1))
    cells = pd.Series(np.array(list("abc"))[kind] if request.param == "labels" else kind)
    table = pd.DataFrame({"kind": cells.mask(rng.random(500) < 0.3), "t": t})
    table["y"] = rng.normal(3 * kind + t)
    return table, cfpp.SCM(model).fit(table, **SVI)


@pytest.mark.parametrize("estimator", ESTIMATORS)
def test_a_missing_class_is_not_a_class(missing_class, estimator):
    table, fit = missing_class
    complete = table.dropna()
    means = complete.groupby(["kind", "t"])["y"].mean().unstack()
    standardised = (means[1] - means[0]) @ complete["kind"].value_counts(normalize=True)
    draws = estimator(fit, "t", "y")
    assert draws.attrs["estimate"] == pytest.approx(standardised, abs=1e-3)
    assert f"{len(table) - len(complete)} rows left out for missing 'kind'" in draws.attrs["note"]


def masked(t, seen):
    b = vector("b", 2)
    with cfpp.units(), poutine.mask(mask=seen == 1):
        pyro.sample("y", dist.Normal(b[0] + b[1] * t, 1))


def test_filler_under_a_mask_is_not_data():
    rng = np.random.default_rng(0)
    t, seen = rng.integers(2, size=(2, 400))
    table = pd.DataFrame({"t": t, "seen": seen, "y": np.where(seen, rng.normal(t), -999)})
    fit, means = cfpp.SCM(masked).fit(table, **SVI), table[seen == 1].groupby("t")["y"].mean()
    assert_always(checks.ipw(fit, "t", "y").attrs["estimate"], means[1] - means[0])
    for report in (
        checks.predictive(fit, "y", np.mean),
        checks.prior_predictive(cfpp.SCM(masked), table, "y", np.mean, seed=0),
    ):
        assert report.passed
        assert_always(report["observed"], table["y"][seen == 1].mean())
    assert_always(checks.predictive(fit, "y", np.mean, by="t")["observed"].iloc[1:], means)
    assert checks.noise(fit).passed


def test_censoring_times_are_not_outcomes():
    def censored(t, ended, y):
        rate = (vector("b", 2)[t] / 5).exp()
        with cfpp.units():
            with poutine.mask(mask=ended == 1):
                pyro.sample("y", dist.Exponential(rate), obs=y)
            pyro.factor("survived", -rate * y * (1 - ended))

    rng = np.random.default_rng(0)
    t = rng.integers(2, size=200)
    y = rng.exponential(1 + t)
    fit = cfpp.SCM(censored).fit({"t": t, "ended": 1.0 * (y < 2), "y": y.clip(max=2)}, **SVI)
    with pytest.raises(QueryError, match="censored"):
        checks.ipw(fit, "t", "y")
    with pytest.raises(QueryError, match="censored"):
        checks.predictive(fit, "y")


def test_numeric_labels_keep_their_scale():
    def rating(t):
        logits = vector("b", 6).reshape(2, 3)
        with cfpp.units():
            pyro.sample("y", dist.Categorical(logits=logits[t]))

    rng = np.random.default_rng(0)
    t = rng.integers(2, size=200)
    y = np.array([1, 2, 10])[rng.binomial(2, 0.3 + 0.4 * t)]
    fit = cfpp.SCM(rating).fit(pd.DataFrame({"t": t, "y": pd.Categorical(y, ordered=True)}), **SVI)
    assert_always(checks.ipw(fit, "t", "y").attrs["estimate"], y[t == 1].mean() - y[t == 0].mean())


@pytest.mark.parametrize("every", [1, 4])
def test_the_tipping_point_is_the_robustness_value(every):
    table = study()
    table["y"] = table["y"].where(table.index % every == 0)
    x, t, y = table.dropna().to_numpy().T
    design = np.c_[np.ones_like(x), x, t]
    coefficients, (squares,), *_ = np.linalg.lstsq(design, y)
    # Cinelli and Hazlett (2020): f is the t statistic over the root of the degrees of freedom.
    f = coefficients[2] / np.sqrt(squares * np.linalg.inv(design.T @ design)[2, 2])
    fit = cfpp.SCM(treatment_is_an_argument).fit(table, **SVI)
    # The posterior median stands in for the coefficient, and has Monte Carlo error.
    assert checks.tipping_point(fit, "t", "y").attrs["estimate"] == pytest.approx(
        (np.sqrt(f**4 + 4 * f**2) - f**2) / 2, abs=0.02
    )
