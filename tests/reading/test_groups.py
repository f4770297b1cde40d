"""Groups: their labels, their own data, and those that a fit did not see."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from scipy import special, stats

import cfpp
from cfpp.errors import CfppError, DataError
from tests.helpers import (
    QUICK,
    assert_always,
    assert_mean,
    assert_moments,
    grid_moments,
    linear_posterior,
)

NAMES = ["Ash", "Elm", "Fir", "Oak", "Yew", "ivy"]


def table(labels=NAMES):
    rng, school = np.random.default_rng(0), np.arange(36) % 6
    y = rng.normal(size=6)[school] + school % 2 + rng.normal(size=36)
    return pd.DataFrame({"school": pd.Series(labels).take(school).array, "t": school % 2, "y": y})


def trial(school):
    b = pyro.sample("b", dist.Normal(0, 2))
    with cfpp.groups("school"):
        u = pyro.sample("u", dist.Normal(0, 1))
        t = pyro.sample("t", dist.Bernoulli(0.5))
        level = pyro.deterministic("level", u + b * t)
    with cfpp.units():
        pyro.sample("y", dist.Normal(level[school], 1))


@pytest.fixture(scope="module")
def fit():
    return cfpp.SCM(trial).fit(table(), **QUICK)


def exact_posterior():
    design = np.c_[table()["t"], np.eye(6)[np.arange(36) % 6]]
    mean, covariance = linear_posterior(design, table()["y"], 1, np.r_[2, np.ones(6)])
    return mean, np.sqrt(covariance.diagonal())


@pytest.mark.parametrize(
    "labels",
    [
        NAMES,
        [101, 7, 205, 3, 4, 2**60 + 1],
        [1.0, 2.0, 5.0, 4.0, 3.0, 9.0],
        ["12A", "7", "007", "1.1", "1.10", "B"],
        pd.Categorical(NAMES, NAMES[::-1]),
        pd.date_range("2020", periods=6),
    ],
)
def test_any_labels_name_the_dimension(labels, tmp_path):
    fit = cfpp.SCM(trial).fit(table(labels), "svi", **QUICK)
    mean, sd = exact_posterior()
    for i, label in enumerate(labels):
        assert_moments(fit.posterior["u"].sel(school=label), mean[1 + i], sd[1 + i], bias=0.03)
    assert fit.posterior["level"].dims == ("chain", "draw", "school")
    assert_always(
        fit.abduct().mean("y", among={"school": labels[2]}, target="sample"),
        table()["y"][2::6].mean(),
    )
    fit.save(tmp_path / "fit.nc")
    assert cfpp.load(tmp_path / "fit.nc", trial).posterior.identical(fit.posterior)


def test_a_groups_treatment_is_set_and_asked_about(fit):
    world, (mean, sd) = fit.abduct(), exact_posterior()
    assert_moments(cfpp.effect(world, "t", "y"), mean[0], sd[0])
    assert_always(world.mean("y", among={"t": 1}, target="sample"), table()["y"][1::2].mean())
    assert_always(cfpp.effect(world, "t", "y", among="treated"), fit.posterior["b"].values)
    only_oak = pd.Series(np.array(NAMES) == "Oak", NAMES)[::-1]
    assert_always(world.do(t=only_oak)["t"].sel(school=NAMES), [[[0, 0, 0, 1, 0, 0]] * 1000] * 4)
    assert fit.graph().identify("t", "y") and "groups: 6 of 'school'" in str(fit)


def test_a_groups_latent_that_decides_its_treatment_confounds_it():
    def confounded(school):
        with cfpp.groups("school"):
            u = pyro.sample("u", dist.Normal(0, 1))
            t = pyro.sample("t", dist.Bernoulli(logits=u))
        with cfpp.units():
            pyro.sample("y", dist.Normal(u[school] + t[school], 1))

    fit = cfpp.SCM(confounded).fit(table(), **QUICK)
    assert not fit.graph().identify("t", "y")
    assert "does not identify" in cfpp.effect(fit.abduct(), "t", "y").attrs["note"]
    # A new group's treatment is evidence on its latent.
    u = fit.abduct(pd.DataFrame({"school": ["New"], "t": 1}), seed=0)["u"].sel(school="New")
    grid = np.linspace(-6, 6, 2001)
    assert_moments(u, *grid_moments(grid, stats.norm.logpdf(grid) + special.log_expit(grid)))


def test_groups_are_resampled_whole(fit):
    means = table().groupby("school")["y"].mean()
    assert_moments(fit.abduct().mean("y"), means.mean(), means.sem() * stats.t(5).std())


def test_a_new_group_is_drawn_from_the_prior_and_shared_by_its_rows(fit):
    world = fit.simulate(pd.DataFrame({"school": ["New", "Oak", "New", "Other"]}), seed=0)
    assert_moments(world["u"].sel(school="New"), 0, 1)
    assert_always(world["u"].sel(school=NAMES), fit.posterior["u"].sel(school=NAMES).values)
    assert_mean(world["t"].sel(school="New"), 0.5, within=0.1)
    y = world.do(t=0)["y"]
    assert_mean(y.sel(unit=0) * y.sel(unit=2), 1, within=0.5)
    assert_mean(y.sel(unit=0) * y.sel(unit=3), 0, within=0.5)


def test_a_new_group_is_abducted_from_its_rows(fit):
    rows = pd.DataFrame(
        {"school": ["A", "Oak", "A", "B", "A"], "t": [1, 1, 1, 0, None], "y": [3, 0, 2, -1, None]}
    )
    world, b = fit.abduct(rows, seed=0), fit.posterior["b"]
    assert_moments(world["u"].sel(school="A") - (5 - 2 * b) / 3, 0, 3**-0.5)
    assert_moments(world["u"].sel(school="B"), -0.5, 2**-0.5)
    assert_always(world.do(t=0).unit(0, "y"), 3 - b.values)
    assert_moments(world.unit(4, "y") - b - (5 - 2 * b) / 3, 0, (4 / 3) ** 0.5)
    # An unknown treatment is abducted too.
    world = fit.abduct(pd.DataFrame({"school": ["A"], "y": [2.5]}), seed=0)
    odds = stats.norm.pdf(2.5, b, 2**0.5) / stats.norm.pdf(2.5, 0, 2**0.5)
    assert_mean(world["t"].sel(school="A") - odds / (1 + odds), 0, within=0.1)


def test_a_new_group_with_binary_outcomes_and_a_missing_covariate():
    def model(ward):
        with cfpp.groups("ward"):
            u = pyro.sample("u", dist.Normal(0, 2))
        with cfpp.units():
            x = pyro.sample("x", dist.Normal(0, 1))
            pyro.sample("y", dist.Bernoulli(dist.Normal(0, 1).cdf(u[ward] + x)))

    fit = cfpp.SCM(model).fit(pd.DataFrame({"ward": [1, 2], "x": 0.0, "y": [0, 1]}), **QUICK)
    world = fit.abduct(pd.DataFrame({"ward": 9, "x": [0.0, None, None], "y": 1}), seed=0)
    grid = np.linspace(-8, 10, 2001)
    exact = (
        stats.norm.logpdf(grid, 0, 2)
        + stats.norm.logcdf(grid)
        + 2 * stats.norm.logcdf(grid / 2**0.5)
    )
    assert_moments(world["u"].sel(ward=9), *grid_moments(grid, exact))


def test_crossed_and_nested_groups():
    def model(school, teacher):
        with cfpp.groups("school"):
            u = pyro.sample("u", dist.Normal(0, 1))
            with cfpp.groups("teacher"):
                both = pyro.sample("both", dist.Normal(u, 1))
        with cfpp.groups("teacher"):
            v = pyro.sample("v", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(both[teacher, school] + v[teacher], 1))

    fit = cfpp.SCM(model).fit(table().assign(teacher=np.arange(36) // 12), "svi", **QUICK)
    assert fit.posterior["both"].dims == ("chain", "draw", "teacher", "school")
    world = fit.abduct(pd.DataFrame({"school": ["New"], "teacher": [8], "y": [4.0]}), seed=0)
    for site in (world["u"].sel(school="New"), world["v"].sel(teacher=8)):
        assert_moments(site, 1, 0.75**0.5)
    assert_moments(world["both"].sel(school="New", teacher=8), 2, 1)


def test_under_plain_pyro_a_group_is_its_code():
    trace = poutine.trace(trial).get_trace(torch.tensor([0, 3, 3, 1]))
    assert trace.nodes["u"]["value"].shape == (4,)
    conditioned = cfpp.condition(trial, {"y": torch.tensor([0.0, 2, 2, 1])})
    assert poutine.trace(conditioned).get_trace(torch.tensor([0, 2, 2, 2])).nodes["u"][
        "value"
    ].shape == (3,)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(t=np.arange(36) // 18), "differs within 'Ash'"),
        (
            lambda d: d.assign(t=d["t"].where(d["school"] != "Oak")),
            "no value for the 'school' 'Oak'",
        ),
        (lambda d: d.assign(school=d["school"].where(d.index != 4)), "no value in row 4"),
        (lambda d: d.replace({"school": {"ivy": "oak"}}), "both 'Oak' and 'oak'"),
        (lambda d: d.drop(columns="school"), "no column 'school'"),
    ],
)
def test_bad_tables_of_groups_are_refused(change, message):
    with pytest.raises(DataError, match=message):
        cfpp.SCM(trial).fit(change(table()))


def test_doubtful_new_groups_are_refused(fit):
    with pytest.raises(DataError, match="spell them alike"):
        fit.abduct(pd.DataFrame({"school": ["OAK"]}))
    with pytest.raises(DataError, match="gives a fitted group another 't'"):
        fit.abduct(pd.DataFrame({"school": ["Oak"], "t": 0}))

    def centred(school):
        with cfpp.groups("school"):
            u = pyro.sample("u", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal((u - u.mean())[school], 1))

    with pytest.raises(DataError, match="ties its groups together"):
        cfpp.SCM(centred).fit(table(), "svi", **QUICK).simulate(pd.DataFrame({"school": ["New"]}))


def test_misplaced_groups_are_refused():
    def inside(school):
        with cfpp.units(), cfpp.groups("school"):
            pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(0, 1)), 1))

    def misspelt(school):
        with cfpp.groups("schol"):
            pyro.sample("u", dist.Normal(0, 1))

    for model, message in (inside, "Close that plate"), (misspelt, "Did you mean 'school'"):
        with pytest.raises(CfppError, match=message):
            cfpp.SCM(model).fit(table())


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (lambda year: 0.1 * year, "does arithmetic with it"),
        (lambda year: 1.0 * (year == 2001), "compares it with 2001"),
        (lambda year: torch.tensor([0.0, 1.0])[year], "ties its groups together"),
    ],
)
def test_a_groups_code_is_no_amount(extra, message):
    def model(year):
        with cfpp.groups("year"):
            u = pyro.sample("u", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(u[year] + extra(year), 1))

    with pytest.raises(DataError, match=message):
        fit = cfpp.SCM(model).fit(pd.DataFrame({"year": [2000, 2001], "y": 0.0}), **QUICK)
        fit.simulate(pd.DataFrame({"year": [2002]}))


def test_a_dict_of_columns_with_random_slopes():
    def model(data):
        with cfpp.groups("school"):
            z = pyro.sample("z", dist.Normal(0, 1).expand([2]).to_event(1))
        with cfpp.units():
            mean = z[data["school"], 0] + z[data["school"], 1] * data["t"]
            pyro.sample("y", dist.Normal(mean, 1), obs=data["y"])

    fit = cfpp.SCM(model).fit(table(), "svi", **QUICK)
    world = fit.abduct(pd.DataFrame({"school": ["New"], "t": 1, "y": 3.0}), seed=0)
    assert_moments(world["z"].sel(school="New")[..., 1], 1, (2 / 3) ** 0.5)


def test_a_frame_has_its_groups_sites_and_a_value_must_name_every_group(fit):
    assert fit.abduct().to_frame()["t"].tolist() == table()["t"].tolist()
    with pytest.raises(CfppError, match="one value for each of 'Ash'"):
        fit.abduct().do(t={"Oak": 1})


def test_a_fitted_day_in_another_form_is_no_new_group():
    fit = cfpp.SCM(trial).fit(table(pd.date_range("2020", periods=6)), "svi", **QUICK)
    for day in ("2020-01-03", pd.Timestamp("2020-01-03").date()):
        with pytest.raises(DataError, match="spell them alike"):
            fit.simulate(pd.DataFrame({"school": [day]}))


def test_the_headers_of_groups_may_differ_in_case_and_spaces(fit):
    untidy = cfpp.SCM(trial).fit(table().rename(columns={"school": "School", "t": " T"}), **QUICK)
    assert_always(untidy.posterior["b"], fit.posterior["b"].values)
    with pytest.raises(DataError, match=r"the data has 't \(assigned\)'"):
        cfpp.SCM(trial).fit(table().rename(columns={"t": "t (assigned)"}))
