"""The audit judges the estimate that is reported, on the table as it was sampled."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import special

import cfpp
from cfpp import checks
from tests.helpers import QUICK
from tests.inference.test_sandwich import line, schools, survey

FEWER = {**QUICK, "draws": 500}


def failed(audit):
    """The checks that did not pass, but for two that need not."""
    ignored = "Hidden confounding", "Implied independences"
    return [k for k, section in audit.sections.items() if not section.passed and k not in ignored]


def random_intercept(school, t, x):
    b = pyro.sample("b", dist.Normal(0, 3).expand([3]).to_event(1))
    spread, sd = (pyro.sample(name, dist.HalfNormal(2)) for name in ("spread", "sd"))
    with cfpp.groups("school"):
        u = pyro.sample("u", dist.Normal(0, spread))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x + u[school], sd))


def test_a_cluster_trial_passes_once_its_clusters_are_declared():
    table = schools(30).sample(frac=1, random_state=0).reset_index(drop=True)
    for fit in (
        cfpp.SCM(random_intercept).fit(table, **QUICK),
        cfpp.SCM(line).fit(table, cluster="school", **FEWER),
    ):
        audit = cfpp.audit(fit, "t", "y")
        assert not failed(audit)
        assert audit.sections["Overlap"].passed and audit.sections["Second opinions"].passed
    audit = cfpp.audit(cfpp.SCM(line).fit(table, **FEWER), "t", "y")
    assert failed(audit) == ["Noise"]
    assert "alike within each level of 'school'" in audit.sections["Noise"].verdict


@pytest.mark.parametrize(
    ("arrange", "name"),
    [
        (lambda d: d.set_index("school"), "'school'"),
        (lambda d: d.set_index(["school", d.index]), "'school'"),
        (lambda d: d.set_axis(d["school"].to_numpy()).drop(columns="school"), "the index"),
        (lambda d: d.assign(school="S" + d["school"].astype(str)), "'school'"),
    ],
)
def test_an_ignored_grouping_is_found_wherever_it_is_kept(arrange, name):
    table = arrange(schools(30).sample(frac=1, random_state=0))
    report = checks.noise(cfpp.SCM(line).fit(table, "svi", **FEWER))
    assert report.loc[("y", "clustering", name), "alarm"]
    report.plot()


def test_other_columns_are_not_taken_for_clusters():
    rng = np.random.default_rng(0)
    age = rng.integers(20, 60, 600)
    table = schools(600, 1).assign(age=age, y=lambda d: d["y"] + (age - 40) / 20)
    table = table.assign(band=pd.qcut(table["y"], 8).astype(str), desk=rng.integers(0, 40, 600))
    report = checks.noise(cfpp.SCM(line).fit(table, "svi", **FEWER))
    assert report.passed and ("y", "clustering", "'desk'") in report.index


def test_clusters_of_the_declared_clusters_are_found():
    table = schools(80, 6).assign(district=lambda d: d["school"] // 8)
    table["y"] += 2 * np.random.default_rng(1).normal(size=10)[table["district"]]
    report = checks.noise(cfpp.SCM(line).fit(table, "svi", cluster="school", **FEWER))
    assert "alike within each level of 'district'" in report.verdict


def test_groups_that_are_alike_within_a_larger_grouping_are_found():
    table = schools(80, 6).assign(district=lambda d: d["school"] // 8)
    table["y"] += 2 * np.random.default_rng(1).normal(size=10)[table["district"]]
    report = checks.noise(cfpp.SCM(random_intercept).fit(table, **QUICK))
    assert "The noise of 'u' is alike within each level of 'district'" in report.verdict
    report.plot()


def test_a_weighted_survey_passes_only_with_its_weights():
    table = survey()
    fit = cfpp.SCM(line).fit(table, weights="w", **FEWER)
    audit = cfpp.audit(fit, "t", "y")
    assert not failed(audit) and audit.sections["Second opinions"].passed
    for estimator in (checks.ipw, checks.doubly_robust):
        estimate = estimator(fit, "t", "y")
        assert abs(estimate.attrs["estimate"] - 1) < 2.5 * estimate.std() < 0.4
    assert checks.ipw(cfpp.SCM(line).fit(table, **FEWER), "t", "y").mean() > 1.3


@pytest.fixture(scope="module")
def few_treated():
    """Most controls are nothing like the treated, and the effect differs among them."""
    rng = np.random.default_rng(0)
    x = rng.normal(-1, 1.5, 4000).clip(max=2)
    t = rng.random(4000) < special.expit(1.5 * x - 2.5)
    table = pd.DataFrame({"x": x, "t": t, "high": x > 0, "y": x + t * x + rng.normal(size=4000)})

    def model(t, x, high):
        b = pyro.sample("b", dist.Normal(0, 3).expand([4]).to_event(1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(b[0] + b[1] * x + t * (b[2] + b[3] * x), 1))

    return cfpp.SCM(model).fit(table, "svi", **{**QUICK, "draws": 100})


@pytest.mark.parametrize("among", ["treated", {"t": 1}, {"high": 1}])
def test_the_audit_is_about_the_group_asked_about(few_treated, among):
    audit = cfpp.audit(few_treated, "t", "y", among=among)
    effect = cfpp.effect(few_treated.abduct(), "t", "y", among=among)
    assert f"by {float(effect.mean()):.3g} on average" in audit.sections["Estimate"].verdict
    assert not failed(audit) and audit.sections["Overlap"].passed
    opinions = audit.sections["Second opinions"].table["mean"]
    assert len(opinions) == 5 and (opinions - float(effect.mean())).abs().max() < 0.25


def test_the_audit_takes_the_other_options(few_treated):
    assert cfpp.audit(few_treated, "t", "y").sections["Overlap"].passed is False
    by_high = cfpp.audit(few_treated, "t", "y", by="high").sections
    assert by_high["Overlap"].passed is False
    assert by_high["Overlap"].verdict.startswith("For high = 0:")
    assert "For high = 1: All the units" in by_high["Overlap"].verdict
    assert len(by_high["Estimate"].table) == 2
    above = pd.Interval(0.5, np.inf)
    ratio = cfpp.audit(few_treated, "t", "y", among="treated", event=above, scale="ratio").sections
    assert "multiplies the probability of y in (0.5, inf] by" in ratio["Estimate"].verdict
    assert ratio["Second opinions"].passed
    by_outcome = cfpp.audit(few_treated, "t", "y", among={"y": above}).sections
    assert by_outcome["Second opinions"].passed is None
    assert "'y', which 't' affects" in by_outcome["Second opinions"].verdict


def test_a_small_arm_is_as_tall_as_a_large_one_in_the_picture(few_treated):
    heights = [
        abs(bars.get_data().values).max()
        for bars in checks.overlap(few_treated, "t").plot().patches
    ]
    assert heights[0] == heights[1]


@pytest.mark.parametrize("skewed", [False, True])
def test_an_average_that_differs_in_simulated_units_is_flagged(skewed):
    def model(t):
        b = pyro.sample("b", dist.Normal(0, 2).expand([3]).to_event(1))
        sd = pyro.sample("sd", dist.HalfNormal(2))
        with cfpp.units():
            x = pyro.sample("x", dist.Normal(b[0], sd))
            pyro.sample("y", dist.Normal(b[1] + b[2] * t * (x > 0), 0.3))

    rng = np.random.default_rng(0)
    x, t = rng.exponential(size=800) - 1 if skewed else rng.normal(size=800), np.arange(800) % 2
    table = pd.DataFrame({"x": x, "t": t, "y": t * (x > 0) + rng.normal(0, 0.3, 800)})
    report = checks.simulated_effect(cfpp.SCM(model).fit(table, "svi", **FEWER), "t", "y")
    assert report.passed is not skewed
    assert report["abducted"].item() == pytest.approx((x > 0).mean(), abs=0.04)
    report.plot()
