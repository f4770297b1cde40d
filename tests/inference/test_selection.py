"""Case-control sampling, truncation and delayed entry, against posteriors on a grid."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import special, stats

import cfpp
from cfpp import checks, estimands
from cfpp.errors import DataError, ModelError, QueryError
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments, grid_moments

FEWER = {**QUICK, "draws": 500}
KEPT = np.array([0.02, 0.9])  # the chance that a control, and a case, is recorded


def case_control(exposed):
    risk = pyro.sample("risk", dist.Beta(1, 1).expand([2]).to_event(1))
    with cfpp.units():
        ill = pyro.sample("ill", dist.Bernoulli(risk[exposed]))
        pyro.sample("recorded", dist.Bernoulli(KEPT[0] + (KEPT[1] - KEPT[0]) * ill))


CELLS = np.array([[300, 140], [90, 160]])  # by exposure and illness
STUDY = pd.DataFrame({"exposed": [0, 0, 1, 1], "ill": [0, 1, 0, 1], "n": CELLS.ravel()})


def exact_risks(size=200_000):
    """Draws from each arm's posterior, by its inverse distribution function."""
    grid = np.linspace(1e-4, 0.2, 20_001)
    among_recorded = KEPT[1] * grid / (KEPT[1] * grid + KEPT[0] * (1 - grid))
    rng, risks = np.random.default_rng(0), []
    for controls, cases in CELLS:
        below = stats.binom.pmf(cases, cases + controls, among_recorded).cumsum()
        risks.append(np.interp(rng.random(size), below / below[-1], grid))
    return np.array(risks)


@pytest.fixture(scope="module")
def fit():
    rows = STUDY.loc[STUDY.index.repeat(STUDY["n"])].sample(frac=1, random_state=0)
    return cfpp.SCM(case_control).fit(rows.reset_index(drop=True), selected="recorded", **FEWER)


def test_case_control_gives_the_populations_risk_ratio(fit):
    risks = exact_risks()
    ratio = risks[1] / risks[0]
    assert_moments(
        cfpp.effect(fit.abduct(), "exposed", "ill", scale="ratio"), ratio.mean(), ratio.std()
    )
    assert "selected='recorded'" in str(fit)


def share_exposed(risks):
    recorded = np.random.default_rng(1).gamma(CELLS.sum(1)[:, None], size=risks.shape)
    people = recorded / (KEPT[0] + np.diff(KEPT) * risks)
    return people[1] / people.sum(0)


def test_the_arguments_are_weighted_back_to_the_population(fit):
    risks = exact_risks()
    share = share_exposed(risks)
    assert_moments(fit.abduct().mean("exposed"), share.mean(), share.std())
    for target in ("population", "sample"):
        assert_mean(fit.simulate(seed=0).mean("exposed", target=target), share.mean(), within=0.01)
    assert_mean(fit.abduct().mean("ill"), (share * risks[1] + (1 - share) * risks[0]).mean(), 0.002)
    assert_always(fit.abduct().mean("ill", target="sample"), 300 / 690)


def test_probabilities_of_causation_are_the_populations(fit):
    risks = exact_risks()
    result = cfpp.causation(fit.abduct(), "exposed", "ill")
    assert_mean(result["necessity_and_sufficiency"], (risks[1] - risks[0]).mean(), within=0.003)
    assert_mean(result["necessity"], (1 - risks[0] / risks[1]).mean(), within=0.03)


def test_what_belongs_to_the_selected_units_is_not_passed_off_as_the_populations(fit):
    world = fit.abduct()
    for question in (
        lambda **target: world.mean(world.do(exposed=1)["ill"], **target),
        lambda **target: world.mean("ill", among=np.arange(690) < 300, **target),
        lambda **target: world.do(exposed=np.arange(690) % 2).mean("ill", **target),
    ):
        with pytest.raises(QueryError, match="target='sample'"):
            question()
        assert 0.2 < question(target="sample").mean() < 0.7


def test_the_checks_allow_for_selection(fit):
    weighted = CELLS / KEPT
    risks = weighted[:, 1] / weighted.sum(1)
    assert checks.ipw(fit, "exposed", "ill").attrs["estimate"] == pytest.approx(np.diff(risks)[0])
    assert checks.predictive(fit, "ill", by="exposed").passed and checks.noise(fit).passed
    with pytest.raises(QueryError, match="oversampled"):
        checks.matched(fit, "exposed", "ill")
    groups = fit.to_arviz()
    assert_mean(groups["posterior_predictive"]["ill"].mean("unit"), 300 / 690, within=0.05)
    at_best = sum(
        stats.binom.logpmf(c[1], c.sum(), c[1] / c.sum()) - np.log(special.comb(c.sum(), c[1]))
        for c in CELLS
    )
    assert_mean(groups["log_likelihood"]["ill"].sum("unit"), at_best - 1, within=0.5, bias=0.05)


@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_selection_with_counts(method):
    fit = cfpp.SCM(case_control).fit(STUDY, method, counts="n", selected="recorded", **FEWER)
    risks = exact_risks()
    assert_moments(fit.posterior["risk"][..., 1], risks[1].mean(), risks[1].std(), bias=0.05)
    share = share_exposed(risks)
    assert_moments(fit.abduct().mean("exposed"), share.mean(), share.std(), bias=0.05)


def test_selection_on_a_continuous_site_is_integrated():
    """With a probit on a normal, the chance of selection is a normal distribution function."""

    def model():
        mu = pyro.sample("mu", dist.Normal(0, 3))
        with cfpp.units():
            y = pyro.sample("y", dist.Normal(mu, 1))
            pyro.sample("kept", dist.Bernoulli(dist.Normal(0, 1).cdf(4 * y)))

    rng = np.random.default_rng(0)
    y = rng.normal(-0.5, 1, 400)
    y = y[rng.normal(size=400) < 4 * y]
    fit, grid = cfpp.SCM(model).fit({"y": y}, selected="kept", **QUICK), np.linspace(-3, 2, 2001)
    exact = stats.norm.logpdf(y[:, None], grid).sum(0) + stats.norm.logpdf(grid, 0, 3)
    exact -= len(y) * stats.norm.logcdf(4 * grid / np.hypot(1, 4))
    assert_moments(fit.posterior["mu"], *grid_moments(grid, exact))


def test_a_count_that_is_seen_only_if_it_is_not_zero():
    def model():
        rate = pyro.sample("rate", dist.LogNormal(0, 1))
        with cfpp.units():
            pyro.deterministic("seen", pyro.sample("visits", dist.Poisson(rate)) > 0)

    visits, grid = np.repeat([1, 2, 3], [40, 15, 5]), np.linspace(0.05, 3, 2001)
    fit = cfpp.SCM(model).fit({"visits": visits}, selected="seen", **QUICK)
    exact = stats.poisson.logpmf(visits[:, None], grid).sum(0) - 60 * np.log1p(-np.exp(-grid))
    assert_moments(
        fit.posterior["rate"], *grid_moments(grid, exact + stats.lognorm.logpdf(grid, 1))
    )


def delayed_entry(entry):
    rate = pyro.sample("rate", dist.Gamma(2, 2))
    with cfpp.units():
        age = pyro.sample("age", dist.Exponential(rate))
        pyro.deterministic("enrolled", age > entry)


def test_delayed_entry_with_censoring():
    """Only the time after entry counts, so the posterior is a Gamma."""
    rng = np.random.default_rng(0)
    entry, lived = rng.uniform(0, 2, 80), rng.exponential(2, 80)
    ages = [
        e + t if t < 2 else pd.Interval(e + 2, np.inf) for e, t in zip(entry, lived, strict=True)
    ]
    table = pd.DataFrame({"entry": entry, "age": ages})
    fit = cfpp.SCM(delayed_entry).fit(table, selected="enrolled", **FEWER)
    shape, rate = 2 + (lived < 2).sum(), 2 + lived.clip(max=2).sum()
    assert_moments(fit.posterior["rate"], shape / rate, shape**0.5 / rate)
    assert_mean(estimands.survival(fit.abduct(), "age", 1.0), (rate / (rate + 1)) ** shape, 0.02)
    assert checks.predictive(fit, "age").passed
    with pytest.raises(QueryError, match="does not follow its prior"):
        checks.noise(fit)
    with pytest.raises(DataError, match=r"cannot give 'enrolled' its value in row 3"):
        early = table.assign(entry=np.where(table.index == 3, 50, entry), age=entry + lived)
        cfpp.SCM(delayed_entry).fit(early, selected="enrolled", **FEWER)


def test_an_interval_is_narrowed_by_what_else_is_known():
    def model(entry):
        with cfpp.units():
            pyro.deterministic("enrolled", pyro.sample("age", dist.Uniform(0, 10)) > entry)

    table = pd.DataFrame({"entry": [4.0, 1.0], "age": [pd.Interval(2, 6)] * 2, "enrolled": 1})
    ages = cfpp.SCM(model).abduct(table, seed=0)["age"]
    assert_moments(ages.sel(unit=0), 5, 2 / 12**0.5)
    assert_moments(ages.sel(unit=1), 4, 4 / 12**0.5)


def test_too_many_sites_behind_the_selection_are_refused():
    def model():
        mu = pyro.sample("mu", dist.Normal(0, 1))
        with cfpp.units():
            x = pyro.sample("x", dist.Normal(mu, 1).expand([5]).to_event(1))
            pyro.sample("kept", dist.Bernoulli(logits=x.sum(-1)))

    with pytest.raises(ModelError, match="Pass covariates as arguments"):
        cfpp.SCM(model).fit({"x": np.ones((9, 5))}, selected="kept")
