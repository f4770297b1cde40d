"""Sampling weights and clusters, against the sandwich estimators that NumPy gives."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import optimize, special, stats

import cfpp
from cfpp import checks
from cfpp.errors import FitError, FitWarning, ModelError, QueryError
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments


def line(t, x):
    b = pyro.sample("b", dist.Normal(0, 30).expand([3]).to_event(1))
    sd = pyro.sample("sd", dist.HalfNormal(10))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x, sd))


def least_squares(table, weights=1.0, clusters=None):
    """The coefficient of `t`, and its sandwich standard error."""
    x, w = np.c_[np.ones(len(table)), table["t"], table["x"]], np.ones(len(table)) * weights
    solver = np.linalg.solve(x.T * w @ x, x.T * w)
    y = table["y"].to_numpy()
    influence = pd.Series(solver[1] * (y - x @ solver @ y))
    sums = influence if clusters is None else influence.groupby(np.asarray(clusters)).sum()
    return solver[1] @ y, np.sqrt((sums**2).sum())


def survey(seed=0):
    """High outcomes of the treated are oversampled, so the unweighted effect is far too large."""
    rng = np.random.default_rng(seed)
    x, t = rng.normal(size=6000), rng.random(6000) < 0.5
    y = t + x + rng.normal(size=6000)
    chance = 0.04 + 0.3 * special.expit(3 * (y - 1) * t - 1)
    table = pd.DataFrame({"t": t * 1, "x": x, "y": y, "w": 1 / chance})
    return table[rng.random(6000) < chance].reset_index(drop=True)


def schools(count, size=15, seed=0):
    rng = np.random.default_rng(seed)
    school = np.repeat(np.arange(count), size)
    t, x = school % 2, rng.normal(size=len(school))
    y = t + x + rng.normal(size=count)[school] + rng.normal(size=len(school))
    return pd.DataFrame({"school": school, "t": t, "x": x, "y": y})


@pytest.mark.parametrize("method", ["nuts", "svi"])
@pytest.mark.parametrize("scale", [1e-4, 1e6])
def test_weights_of_any_scale_give_the_sandwich(method, scale):
    table = survey()
    fit = cfpp.SCM(line).fit(table.assign(w=table["w"] * scale), method, weights="w", **QUICK)
    estimate, error = least_squares(table, table["w"].to_numpy())
    assert abs(least_squares(table)[0] - estimate) > 2 * error
    assert_moments(cfpp.effect(fit.abduct(), "t", "y"), estimate, error, bias=0.03)
    mean, shares = np.average(table["y"], weights=table["w"]), table["w"] / table["w"].sum()
    error = np.sqrt(((shares * (table["y"] - mean)) ** 2).sum())
    assert_moments(fit.abduct().mean("y"), mean, error, bias=0.02)


def test_the_sandwich_may_be_narrower_than_the_weighted_posterior():
    """A rare arm that was oversampled has small weights, but its rows are as many as they are."""
    table = schools(400, 1).assign(w=lambda d: np.where(d["t"], 1.0, 20.0))
    fit = cfpp.SCM(line).fit(table, weights="w", **QUICK)
    assert_moments(
        fit.posterior["b"][..., 1], *least_squares(table, table["w"].to_numpy()), bias=0.03
    )


def test_weights_in_minibatches():
    table = survey()
    fit = cfpp.SCM(line).fit(table, "svi", weights="w", batch_size=200, **QUICK)
    assert_moments(
        fit.posterior["b"][..., 1], *least_squares(table, table["w"].to_numpy()), bias=0.05
    )


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_clusters_give_the_cluster_robust_width(method):
    table = schools(120)
    fit = cfpp.SCM(line).fit(table, method, cluster="school", **QUICK)
    estimate, error = least_squares(table, clusters=table["school"])
    assert error > 2 * least_squares(table)[1]
    assert_moments(fit.posterior["b"][..., 1], estimate, error, bias=0.04)
    assert "cluster='school' (120 clusters)" in str(fit)
    means = table.groupby("school")["y"].mean()
    assert_moments(fit.abduct().mean("y"), means.mean(), means.sem(), bias=0.02)
    assert_moments(checks.doubly_robust(fit, "t", "y"), estimate, error, bias=0.1)


def test_few_clusters_get_students_t():
    """With equal clusters, the exact interval is that of a t test on their means."""
    table = schools(12).assign(x=0.0)
    world = cfpp.SCM(line).fit(table, cluster="school", **{**QUICK, "draws": 3000}).abduct()
    means = table.groupby("school")["y"].mean()
    exact = stats.ttest_ind(means[1::2], means[::2]).confidence_interval(0.9)
    low, high = cfpp.effect(world, "t", "y").quantile([0.05, 0.95])
    without_correction = (
        2 * 1.645 * least_squares(table.assign(x=np.arange(180) % 3), clusters=table["school"])[1]
    )
    assert float(high - low) == pytest.approx(exact.high - exact.low, rel=0.08)
    assert exact.high - exact.low > 1.15 * without_correction
    assert_moments(world.mean("y"), means.mean(), means.sem() * stats.t(11).std())


def test_too_few_clusters_are_said_to_be():
    with pytest.warns(FitWarning, match="only 4 clusters in 'school'"):
        fit = cfpp.SCM(line).fit(schools(4), cluster="school", **QUICK)
    assert "only 4 of the clusters" in fit.abduct().mean("y").attrs["note"]
    one_treated = schools(30).assign(t=lambda d: (d["school"] == 3) * 1)
    with pytest.warns(FitWarning, match="Too few clusters of 'school' inform 'b'"):
        cfpp.SCM(line).fit(one_treated, cluster="school", **QUICK)


def test_an_average_within_one_cluster_resamples_its_rows():
    table = schools(12, 40)
    world = cfpp.SCM(line).fit(table, cluster="school", **QUICK).abduct()
    within = table["y"][:40]
    mean = world.mean("y", by=table["school"]).sel(school=0)
    assert_moments(mean, within.mean(), within.std(ddof=0) / 41**0.5)


def test_a_question_cannot_add_clusters_or_repeat_weights():
    table = schools(20).assign(w=np.arange(300) % 3 + 1)
    world = cfpp.SCM(line).fit(table, **QUICK).abduct()
    with pytest.raises(QueryError, match="Name the column when you fit"):
        cfpp.effect(world, "t", "y", cluster=table["school"])
    assert world.mean("y", cluster=table["school"]).std() > 1.5 * world.mean("y").std()
    world = cfpp.SCM(line).fit(table, cluster="school", weights="w", **QUICK).abduct()
    for cluster in ("school", table["school"]):
        assert_always(world.do(t=1).mean("y", cluster=cluster), world.do(t=1).mean("y").values)
    for weights in ("w", table["w"] * 7):
        with pytest.raises(QueryError, match="count twice"):
            world.mean("y", weights=weights)


def with_gaps(t):
    b = pyro.sample("b", dist.Normal(0, 30).expand([3]).to_event(1))
    with cfpp.units():
        x = pyro.sample("x", dist.Normal(0, 1))
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x, 1))


def test_weights_are_on_each_rows_likelihood_with_its_missing_cells_integrated_out():
    table = survey()[::2].reset_index(drop=True)
    table.loc[::3, "x"] = np.nan
    t, x, y, w = (table[name].to_numpy() for name in "txyw")

    def by_row(b):
        marginal = stats.norm.logpdf(y, b[0] + b[1] * t, np.hypot(1, b[2]))
        return np.where(np.isnan(x), marginal, stats.norm.logpdf(y, b[0] + b[1] * t + b[2] * x))

    def scores(b):
        return np.stack([(by_row(b + h) - by_row(b - h)) / 2e-4 for h in 1e-4 * np.eye(3)], 1)

    best = optimize.minimize(lambda b: -np.average(by_row(b), weights=w), np.ones(3)).x
    bread = np.linalg.inv(
        [w @ (scores(best + h) - scores(best - h)) / 2e-4 for h in 1e-4 * np.eye(3)]
    )
    errors = np.sqrt(np.square(w[:, None] * scores(best) @ bread).sum(0))
    fit = cfpp.SCM(with_gaps).fit(table, weights="w", **QUICK)
    for i in range(3):
        assert_moments(fit.posterior["b"][..., i], best[i], errors[i], bias=0.06)
    b = fit.posterior["b"].values.T
    given_y = b[2] * (y[0] - b[0] - b[1] * t[0]) / (1 + b[2] ** 2)
    imputed = fit.abduct().unit(0, "x").values.T
    assert_moments(((imputed - given_y) * np.hypot(1, b[2])).T, 0, 1)


def test_what_cannot_be_adjusted_is_refused():
    def many_latents(x):
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            u = pyro.sample("u", dist.Normal(0, 1).expand([5]).to_event(1))
            pyro.sample("y", dist.Normal(b * x + u.sum(-1), 1))

    def switched(x):
        on = pyro.sample("on", dist.Bernoulli(0.5))
        with cfpp.units():
            pyro.sample("y", dist.Normal(on * x, 1))

    with pytest.raises(ModelError, match=r"a row has 5 such cells.*cfpp.groups"):
        cfpp.SCM(many_latents).fit(schools(12), cluster="school")
    with pytest.raises(FitError, match="Give 'on' a continuous prior"):
        cfpp.SCM(switched).fit(schools(12), cluster="school")


def of_schools(school):
    """The treatment acts on a property of the school, which may be observed or latent."""
    b = pyro.sample("b", dist.Normal(0, 30).expand([2]).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(3))
    with cfpp.groups("school"):
        t = pyro.sample("t", dist.Bernoulli(0.5))
        level = pyro.sample("level", dist.Normal(b[0] + b[1] * t, spread))
    with cfpp.units():
        pyro.sample("y", dist.Normal(level[school], 0.1))


def with_pupils(by_school, observed):
    table = by_school.reset_index(drop=True).rename_axis("school").reset_index()
    table = table.loc[table.index.repeat(2)].assign(level=lambda d: d["y"])
    return table if observed else table.drop(columns="level")


@pytest.mark.parametrize("observed", [True, False])
def test_a_groups_own_sites_are_weighted(observed):
    by_school = survey()[:120]
    fit = cfpp.SCM(of_schools).fit(with_pupils(by_school, observed), weights="w", **QUICK)
    exact = least_squares(by_school.assign(x=np.arange(120) // 2 % 2), by_school["w"].to_numpy())
    assert_moments(fit.posterior["b"][..., 1], *exact, bias=0.12)


@pytest.mark.parametrize("observed", [True, False])
def test_a_groups_own_sites_count_with_their_cluster(observed):
    by_school = schools(40, 4).rename(columns={"school": "district"})
    by_school["y"] -= by_school["x"]
    fit = cfpp.SCM(of_schools).fit(with_pupils(by_school, observed), cluster="district", **QUICK)
    means = by_school.groupby(["t", "district"])["y"].mean().groupby("t")
    assert_moments(
        fit.posterior["b"][..., 1], means.mean().diff()[1], np.hypot(*means.sem()), bias=0.05
    )


def test_a_likelihood_of_all_the_rows_together_is_refused():
    def pooled(t, y):
        b = pyro.sample("b", dist.Normal(0, 1))
        pyro.factor("all", dist.Normal(b * t, 1).log_prob(y).sum())
        with cfpp.units():
            pyro.sample("x", dist.Normal(0, 1))

    with pytest.raises(FitError, match="many rows share one term in 'all'"):
        cfpp.SCM(pooled).fit(survey(), weights="w")


def test_few_clusters_leave_a_mean_under_a_log_link_finite():
    def rates(t):
        b = pyro.sample("b", dist.Normal(0, 3).expand([2]).to_event(1))
        with cfpp.units():
            pyro.sample("y", dist.Poisson((b[0] + b[1] * t).exp()))

    table = schools(10).assign(y=lambda d: np.random.default_rng(0).poisson(np.exp(d["y"] / 2)))
    fit = cfpp.SCM(rates).fit(table, cluster="school", **QUICK)
    ratio, log_sd = (
        cfpp.effect(fit.abduct(), "t", "y", scale="ratio"),
        fit.posterior["b"][..., 1].std(),
    )
    crude = table.groupby("t")["y"].mean()
    assert_mean(ratio, float(crude[1] / crude[0] * np.exp(log_sd**2 / 2)), within=0.1, bias=0.02)


def test_clusters_that_the_fit_did_not_have_are_never_taken_in_silence():
    table = schools(20).assign(pair=np.arange(300) // 3)
    fit = cfpp.SCM(line).fit(table, cluster="pair", **QUICK)
    with pytest.raises(QueryError, match="after the fit"):
        cfpp.effect(fit.abduct(table, cluster="school"), "t", "y")
    others = fit.abduct(table[30:], cluster="school")
    assert (
        "does not allow for clusters such as 'school'"
        in cfpp.effect(others, "t", "y").attrs["note"]
    )
    world = cfpp.SCM(line).fit(table, cluster="school", **QUICK).abduct()
    assert_always(world.mean("y", cluster=table["pair"]), world.mean("y").values)


def test_a_subgroup_of_one_cluster_beside_a_larger_one():
    table = schools(12, 40)
    world = cfpp.SCM(line).fit(table, cluster="school", **QUICK).abduct()
    first, within = (table["school"] == 0).rename("first"), table["y"][:40]
    assert_moments(
        world.mean("y", by=first).sel(first=True), within.mean(), within.std(ddof=0) / 41**0.5
    )


def test_bins_are_equally_full_in_the_population():
    table = pd.DataFrame({"t": 0, "x": np.arange(1.0, 9), "w": [5, 5, 1, 1, 1, 1, 1, 1]})
    world = cfpp.SCM(line).simulate(table, weights="w", draws=10, seed=0)
    assert world.mean("y", by={"x": 2})["x"].values.tolist() == ["1 to 2", "2 to 8"]


def in_a_plain_plate(school, t):
    b = pyro.sample("b", dist.Normal(0, 30).expand([2]).to_event(1))
    spread = pyro.sample("spread", dist.HalfNormal(3))
    with pyro.plate("schools", 160):
        z = pyro.sample("z", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + (spread * z)[school], 0.7))


def test_random_effects_in_a_plain_plate_count_with_their_cluster():
    by_school = schools(40, 4).rename(columns={"school": "district"})
    by_school["y"] -= by_school["x"]
    fit = cfpp.SCM(in_a_plain_plate).fit(with_pupils(by_school, False), cluster="district", **QUICK)
    means = by_school.groupby(["t", "district"])["y"].mean().groupby("t")
    exact = means.mean().diff()[1], np.hypot(*means.sem())
    assert_moments(fit.posterior["b"][..., 1], *exact, bias=0.08)


@pytest.mark.parametrize("design", [{"weights": "w"}, {"cluster": "ward"}])
def test_an_arm_with_no_events_keeps_its_width(design):
    def arms(t):
        risk = pyro.sample("risk", dist.Beta(1, 1).expand([2]).to_event(1))
        with cfpp.units():
            pyro.sample("y", dist.Bernoulli(torch.where(t == 1, risk[1], risk[0])))

    row = np.arange(200)
    table = pd.DataFrame({"t": row % 2, "y": (row % 10 == 0) * 1, "w": 1.0, "ward": row // 4})
    risk = cfpp.SCM(arms).fit(table, **design, **QUICK).posterior["risk"][..., 1]
    assert_mean(risk < stats.beta(1, 101).ppf(0.9), 0.9, within=0.06, bias=0.02)


def test_the_fitted_table_given_again_without_its_weights_has_a_note():
    table = survey()
    fit = cfpp.SCM(line).fit(table, "svi", weights="w", **QUICK)
    assert "pass `weights='w'` with it" in fit.abduct(table).mean("y").attrs["note"]
    assert "note" not in fit.abduct(table, weights="w").mean("y").attrs
    assert "note" not in fit.simulate(table[["t", "x"]]).mean("y").attrs
