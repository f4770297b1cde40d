"""A verdict says what was asked, and is "OK" only if something was tested."""

import re

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import special

import cfpp
from cfpp import checks

SVI = {"method": "svi", "draws": 200, "seed": 0, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")


@pytest.fixture(autouse=True)
def _closed():
    yield
    plt.close("all")


def relapse(drug):
    rate = pyro.sample("rate", dist.HalfNormal(1).expand([2]).to_event(1))
    with cfpp.units():
        pyro.sample("years", dist.Exponential(rate[drug]))


def trial(n):
    drug = np.arange(n) % 2
    return pd.DataFrame({"drug": drug, "years": np.random.default_rng(0).exponential(5 + 5 * drug)})


def test_the_headline_names_the_event():
    fit = cfpp.SCM(relapse).fit(trial(800), **SVI)
    page = cfpp.audit(fit, "drug", "years", event=pd.Interval(0, 5))
    assert page.title.endswith("on the probability of years in (0, 5]")
    headline = page.sections["Estimate"].verdict
    change = re.search(r"changes the probability of years in \(0, 5\] by (\S+)", headline)
    # The years themselves rise. The standard error of a difference in shares is under 1 / √800.
    assert float(change[1]) == pytest.approx(np.exp(-1) - np.exp(-0.5), abs=4 / np.sqrt(800))
    assert "years in (0, 5]" in page.sections["Hidden confounding"].verdict


def test_a_handful_of_rows_passes_no_check():
    page = cfpp.audit(cfpp.SCM(relapse).fit(trial(8), **SVI), "drug", "years")
    for name in (
        "Implied independences",
        "Predictive check",
        "Noise",
        "Overlap",
        "Balance",
        "Second opinions",
    ):
        assert page.sections[name].passed is None and f"[Not checked] {name}" in repr(page)
        assert name.lower() in page.abstract.partition("could not test")[2]


def test_independences_that_cannot_be_tested():
    chain = cfpp.Graph([("a", "b"), ("b", "c")])
    table = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 3)), columns=list("abc"))
    assert checks.independences(table, chain).passed
    assert checks.independences(table, cfpp.Graph([("a", "b")])).passed is None
    for untestable in (table[:10], table[["a", "b"]], table.assign(c=table["c"][:100])):
        report = checks.independences(untestable, chain)
        assert report.passed is None and "could not be tested" in report.verdict


def test_a_statistic_that_cannot_vary_tests_nothing():
    assert checks.predictive(cfpp.SCM(relapse).fit(trial(100), **SVI), "years", len).passed is None


def test_a_model_that_learned_nothing_has_no_range_to_leave():
    def known(dose):
        with cfpp.units():
            pyro.sample("y", dist.Normal(dose, 1))

    world = cfpp.SCM(known).abduct({"dose": [0.1, 0.7], "y": [0.0, 1.0]}, draws=4, seed=0)
    assert checks.extrapolation(world.do(dose=50)).passed is None


@pytest.mark.parametrize("weight", [0, 1])
def test_an_outcome_that_causes_its_own_missingness(weight):
    def model(t):
        p = pyro.sample("p", dist.Beta(1, 1).expand([2]).to_event(1))
        with cfpp.units():
            y = pyro.sample("y", dist.Bernoulli(p[t]))
            pyro.sample("seen", dist.Bernoulli(logits=1.0 - t - (y if weight else 0)))

    rng = np.random.default_rng(0)
    t = rng.integers(2, size=300)
    y = rng.binomial(1, 0.3 + 0.2 * t)
    seen = rng.random(300) < special.expit(1 - t - weight * y)
    fit = cfpp.SCM(model).fit({"t": t, "y": np.where(seen, y, np.nan), "seen": seen}, **SVI)
    sections = cfpp.audit(fit, "t", "y").sections
    assert sections["Graph and identification"].passed == (not weight)
    assert sections["Second opinions"].passed is (None if weight else True)
    assert ("this is biased" in checks.ipw(fit, "t", "y").attrs["note"]) == bool(weight)


def test_summaries_side_by_side_and_statistics_named_by_numbers():
    table = pd.DataFrame({"y": np.random.default_rng(0).exponential(size=300)})
    fit = cfpp.SCM.from_formulas("y ~ 1", table).fit(table, **SVI)
    summary = cfpp.summary(fit.posterior)
    for keys in None, ["first", "second"]:
        assert repr(pd.concat([summary, summary], axis=1, keys=keys)).count("95%") == 2
    report = cfpp.checks.predictive(fit, "y", {0.01: lambda y: np.quantile(y, 0.01)})
    assert report.verdict.endswith("do not reproduce its 0.01.")


def test_a_large_effect_is_written_without_an_exponent():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": rng.integers(0, 2, 100)})
    table["y"] = rng.normal(12_300 * table["t"], 10)
    fit = cfpp.SCM.from_formulas("y ~ t", table).fit(table, **SVI)
    assert "changes 'y' by 12,300 on average" in cfpp.audit(fit, "t", "y").abstract
