"""Average effects, and the summaries of them."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from scipy import special, stats

import cfpp
from cfpp.errors import QueryError
from cfpp.inference.arviz_bridge import arviz, is_old
from cfpp.noise.means import mean_of
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments


def modified():
    x = pyro.sample("x", dist.Bernoulli(0.5))
    t = pyro.sample("t", dist.Bernoulli(0.2 + 0.6 * x))
    pyro.sample("y", dist.Normal(t * (1 + 2 * x), 1))
    pyro.sample("sick", dist.Bernoulli(0.2 - 0.1 * t))
    pyro.sample("grade", dist.Categorical(logits=torch.stack([t, t * 0, -t], -1)))


def simulate(model, n=2000):
    return cfpp.SCM(model).simulate(n, draws=50, seed=0)


@pytest.fixture(scope="module")
def world():
    return simulate(modified)


@pytest.fixture(scope="module")
def table(world):
    return world.to_frame().iloc[:200].assign(grade=lambda d: np.array(["a", "b", "c"])[d["grade"]])


@pytest.fixture(scope="module")
def sample(table):
    return cfpp.SCM(modified).abduct(table, seed=0)


@pytest.mark.parametrize(
    ("among", "exact"),
    [(None, 2), ("treated", 2.6), ("untreated", 1.4), ("overlap", 2), ({"x": 1}, 3)],
)
def test_who_is_averaged_over(world, among, exact):
    assert_mean(cfpp.effect(world, "t", "y", among=among), exact, within=0.05)


def test_overlap_weights_favour_the_undecided():
    def model():
        x = pyro.sample("x", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(x * pyro.sample("t", dist.Bernoulli(0.5 + 0.4 * x)), 1))

    assert_mean(cfpp.effect(simulate(model), "t", "y", among="overlap"), 0.09 / 0.34, within=0.02)


@pytest.mark.parametrize(
    ("scale", "exact"), [("difference", -0.1), ("ratio", 0.5), ("odds_ratio", 4 / 9)]
)
def test_scales(world, scale, exact):
    assert_always(cfpp.effect(world, "t", "sick", scale=scale), exact)


def test_holding_a_caused_covariate_flips_the_sign():
    def model():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(2 * t, 1)) - 0.5 * t, 1))

    world = simulate(model, 20)
    assert_always(cfpp.effect(world, "t", "y"), 1.5)
    assert_always(cfpp.effect(world, "t", "y", hold=["x"]), -0.5)


def test_confounding_is_removed():
    def model():
        severity = pyro.sample("severity", dist.Normal(0, 1))
        t = pyro.sample("t", dist.Bernoulli(logits=-1 + 2 * severity))
        pyro.sample("y", dist.Normal(10 - 2 * t + 1.5 * severity, 2))

    world, grid = simulate(model), np.linspace(-8, 8, 2001)
    weights = [stats.norm.pdf(grid) * special.expit(sign * (2 * grid - 1)) for sign in (1, -1)]
    crude = -2 + 1.5 * (np.average(grid, weights=weights[0]) - np.average(grid, weights=weights[1]))
    assert_mean(world.mean("y", by="t").diff("t")[..., 0], crude, within=0.1)
    assert_always(cfpp.effect(world, "t", "y"), -2)


def test_the_population_mean_has_the_bootstraps_spread(sample, table):
    y, n = table["y"], len(table)
    assert_always(sample.mean("y", target="sample"), y.mean())
    assert_moments(sample.mean("y"), y.mean(), y.std(ddof=0) / np.sqrt(n + 1))
    pairs = y.groupby(np.arange(n) // 4).mean()
    assert_moments(
        sample.mean("y", cluster=np.arange(n) // 4),
        y.mean(),
        pairs.std(ddof=0) / np.sqrt(n / 4 + 1),
    )
    assert_always(
        sample.mean("y", weights=table["x"] + 1, target="sample"),
        np.average(y, weights=table["x"] + 1),
    )


def test_all_worlds_share_the_weights(sample):
    a, b = sample.do(t=1), sample.do(t=0)
    assert_always(a.mean("y") - b.mean("y"), sample.mean(a["y"] - b["y"]))
    assert_always(cfpp.contrast(a, b, "y"), 1 + 2 * sample.mean("x"))


def learner():
    """As `modified`, with a parameter that bears only on `x`, so that it can be fitted."""
    share = pyro.sample("share", dist.Beta(1, 1))
    with cfpp.units():
        x = pyro.sample("x", dist.Bernoulli(share))
        t = pyro.sample("t", dist.Bernoulli(0.2 + 0.6 * x))
        pyro.sample("sick", dist.Bernoulli(0.2 - 0.1 * t))
        pyro.sample("grade", dist.Categorical(logits=torch.stack([t, t * 0, -t], -1)))


@pytest.fixture(scope="module")
def fit(table):
    return cfpp.SCM(learner).fit(table, **QUICK)


def test_a_named_group_gets_the_models_mean_and_a_mask_its_own_values(fit, table):
    fitted = fit.abduct()
    named = cfpp.effect(fitted, "t", "sick", among={"x": 1})
    assert_always(named, -0.1)
    assert named.attrs["couplings"] == ""
    assert_always(
        cfpp.effect(fitted, "t", "grade", event="c"), special.softmax([1, 0, -1])[2] - 1 / 3
    )
    masked = cfpp.effect(fitted, "t", "sick", among=table["x"] == 1)
    assert masked.std() > 0.01 and masked.attrs["couplings"] == "sick (same quantile)"
    # Of the untreated sick, half would have recovered; the model's mean would say a tenth.
    assert_mean(cfpp.effect(fitted, "t", "sick", among={"t": 0, "sick": 1}), -0.5, within=0.05)
    assert "Rests on a coupling" in repr(cfpp.summary(masked))


@pytest.mark.parametrize("pairs", [2, 14, 15, 100])
def test_units_that_were_not_fitted_keep_their_outcomes_however_they_look(fit, pairs):
    """Treatment cures half of the untreated sick, and saved 1 in 9 of the treated well."""
    chosen = pd.DataFrame({"x": 0, "t": [0, 1] * pairs, "sick": [1, 0] * pairs})
    for world in fit.abduct(chosen, seed=0), cfpp.SCM(learner).abduct(chosen, seed=0):
        effect = cfpp.effect(world, "t", "sick")
        assert_mean(effect, -(1 / 2 + 1 / 9) / 2, within=0.1)
        assert effect.attrs["couplings"] == "sick (same quantile)"
    assert_always(cfpp.effect(fit.abduct(chosen[["x", "t"]], seed=0), "t", "sick"), -0.1)


class PositivePoisson(dist.Poisson):
    """It inherits a `.mean` that is not its own."""

    def log_prob(self, value):
        return super().log_prob(value) - torch.log(-torch.expm1(-self.rate))

    def sample(self, sample_shape=()):
        value = super().sample(sample_shape)
        while (value == 0).any():
            value = torch.where(value == 0, super().sample(sample_shape), value)
        return value


def test_a_mean_is_trusted_only_if_it_was_written_for_the_family():
    rate = torch.ones(2)
    weights = dist.Categorical(torch.ones(2))
    assert mean_of(dist.Poisson(rate).mask(rate > 0).to_event(1)).tolist() == [1, 1]
    assert mean_of(dist.MixtureSameFamily(weights, dist.Poisson(rate))) == 1
    assert mean_of(PositivePoisson(rate)) is None
    assert mean_of(dist.MixtureSameFamily(weights, PositivePoisson(rate))) is None
    assert mean_of(dist.ZeroInflatedDistribution(PositivePoisson(rate), gate=rate / 2)) is None
    assert mean_of(dist.VonMises(3 * rate, rate)) is None


def test_a_subclass_with_another_law_is_averaged_by_its_values():
    class Tripled(dist.Exponential):
        def log_prob(self, value):
            return dist.Exponential(self.rate / 3).log_prob(value)

        def cdf(self, value):
            return dist.Exponential(self.rate / 3).cdf(value)

        def icdf(self, share):
            return dist.Exponential(self.rate / 3).icdf(share)

        def rsample(self, sample_shape=()):
            return dist.Exponential(self.rate / 3).rsample(sample_shape)

    def model():
        pyro.sample("y", Tripled(1 / (1 + pyro.sample("t", dist.Bernoulli(0.5)))))

    assert_mean(cfpp.effect(simulate(model, 200), "t", "y"), 3, within=1)


def test_an_infinite_mean_is_refused_and_the_advice_works():
    def model():
        pyro.sample("y", dist.Pareto(1 + pyro.sample("t", dist.Bernoulli(0.5)), 0.8))

    world = simulate(model)
    with pytest.raises(QueryError, match=r"'y' has no finite mean.*quantile_effect.*event="):
        cfpp.effect(world, "t", "y")
    median = cfpp.estimands.quantile_effect(world, "t", "y", [0.5])[..., 0]
    assert_mean(median, 2 ** (1 / 0.8), within=0.1, bias=0.005)
    over_four = cfpp.effect(world, "t", "y", event=pd.Interval(4, np.inf))
    assert_mean(over_four, 0.5**0.8 - 0.25**0.8, within=0.02)


def test_masked_filler_is_not_averaged_as_if_it_were_an_outcome():
    def masked(t, seen):
        with cfpp.units(), pyro.poutine.mask(mask=seen > 0):
            pyro.sample("y", dist.Normal(5 + t, 1))

    table = pd.DataFrame({"t": [0, 1, 0], "seen": [1, 1, 0], "y": [4.0, 7.0, -99.0]})
    world = cfpp.SCM(masked).abduct(table, seed=0)
    for ask in lambda: world.mean("y"), lambda: cfpp.effect(world, "t", "y", target="sample"):
        with pytest.raises(QueryError, match=r"mask leaves 'y' out of the model in row 2"):
            ask()
    assert_always(world.mean("y", among={"seen": 1}, target="sample"), 5.5)
    emptied = table.assign(seen=1, y=[4.0, 7.0, None])
    assert_mean(cfpp.SCM(masked).abduct(emptied, seed=0).mean("y", target="sample"), 16 / 3, 0.1)


def test_masked_filler_is_not_averaged_through_a_descendant_or_an_array():
    def masked(t, seen):
        with cfpp.units():
            with pyro.poutine.mask(mask=seen > 0):
                y = pyro.sample("y", dist.Normal(5 + t, 1))
            pyro.sample("cost", dist.Normal(2 * y, 1))
            pyro.deterministic("reported", seen * y)

    table = pd.DataFrame({"t": [0, 1, 0], "seen": [1, 1, 0], "y": [4.0, 7.0, -99.0]})
    world = cfpp.SCM(masked).abduct(table, seed=0)
    for ask in [
        lambda: cfpp.effect(world, "t", "cost"),
        lambda: cfpp.estimands.shares(world, "t", "cost", better="higher"),
        lambda: world.mean(world["y"]),
        lambda: world.mean(world.do(t=1)["y"] - world.do(t=0)["y"]),
    ]:
        with pytest.raises(QueryError, match=r"mask leaves 'y' out of the model in row 2"):
            ask()
    assert "stay masked keep their values" in world.do(t=1)["cost"].attrs["note"]
    assert_always(cfpp.effect(world, "t", "cost", among={"seen": 1}), 2)
    assert_always(cfpp.effect(world, "t", "reported", target="sample"), 2 / 3)
    assert_mean(world.mean(world.do(seen=1)["y"], target="sample"), 16 / 3, within=0.1)


def test_subgroups_and_labelled_outcomes(sample, table):
    effect = cfpp.effect(sample, "t", "y", by=["x", "grade"])
    assert effect["grade"].values.tolist() == ["a", "b", "c"]
    assert_always(effect.sel(x=1), 3)
    with pytest.raises(QueryError, match="event='c'"):
        cfpp.effect(sample, "t", "grade")
    bins = pd.cut(table["y"], [-9, 0, 9])
    assert_always(
        sample.mean("y", by=bins, target="sample") - table.groupby(bins)["y"].mean().to_numpy(), 0
    )


def test_an_event_can_be_a_range(world):
    exact = stats.norm.cdf([1, 3]).mean() - 0.5
    assert_mean(cfpp.effect(world, "t", "y", event=pd.Interval(0, np.inf)), exact, within=0.02)


def test_a_family_with_no_mean_keeps_its_values():
    def model():
        pyro.sample("y", dist.Cauchy(3 * pyro.sample("t", dist.Bernoulli(0.5)), 1))

    assert_always(cfpp.effect(simulate(model, 20), "t", "y"), 3, 1e-6)


def test_empty_groups(sample):
    with pytest.raises(QueryError, match="empty in every draw"):
        cfpp.effect(sample, "t", "y", among={"x": 5})
    world = simulate(modified, 2)
    means = world.mean("y", among={"x": 1})
    table = cfpp.summary(means)
    assert table["empty"].item() == (world["x"] == 0).all("unit").mean() > 0
    assert table["mean"].item() == pytest.approx(np.nanmean(means))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"treatment": "y", "outcome": "sick"}, "values="),
        ({"scale": "log"}, "'ratio'"),
        ({"scale": "odds_ratio"}, "between 0 and 1"),
        ({"among": "compliers"}, "'treated'"),
        ({"among": np.arange(200)}, "True or False"),
        ({"target": "all"}, "'sample'"),
        ({"hold": "t"}, "cannot be held"),
        ({"event": 1.0}, "continuous"),
    ],
)
def test_bad_questions_are_refused(sample, options, message):
    with pytest.raises(QueryError, match=message):
        cfpp.effect(sample, **{"treatment": "t", "outcome": "y"} | options)


def test_worlds_of_different_abductions_are_not_compared(sample, world):
    with pytest.raises(QueryError, match="different abductions"):
        cfpp.contrast(sample, world, "y")


def test_the_summary_is_arvizs_and_unrounded(sample):
    effect = 1e-4 * cfpp.effect(sample, "t", "y", by="t")
    ours, theirs = cfpp.summary(effect), arviz().summary(effect, round_to="none")
    shared = ["mean", "sd", "mcse_mean", "mcse_sd", "ess_bulk", "r_hat"]
    shared += ["ess_tail"] * is_old()  # ArviZ 1 looks at other tails than 5% and 95%
    assert ours.index.tolist() == theirs.index.tolist() == ["effect[0]", "effect[1]"]
    np.testing.assert_allclose(ours[shared], theirs[shared], rtol=1e-9)
    np.testing.assert_allclose(ours["95%"], effect.quantile(0.95, ["chain", "draw"]))


def test_users_words_stay_text_in_html():
    x = xr.DataArray(
        np.ones((1, 5)), dims=["chain", "draw"], name="<i>", attrs={"couplings": "<b>"}
    )
    shown = cfpp.summary(x)._repr_html_()
    assert "<b>" not in shown and "<i>" not in shown and "&lt;b&gt;" in shown
