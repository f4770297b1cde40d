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
from cfpp.arviz_bridge import arviz, is_old
from cfpp.errors import QueryError
from tests.helpers import assert_always, assert_mean, assert_moments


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


def test_a_named_group_gets_the_models_mean_and_a_mask_its_own_values(sample, table):
    named = cfpp.effect(sample, "t", "sick", among={"x": 1})
    assert_always(named, -0.1)
    assert named.attrs["couplings"] == ""
    masked = cfpp.effect(sample, "t", "sick", among=table["x"] == 1)
    assert masked.std() > 0.01 and masked.attrs["couplings"] == "sick (same quantile)"
    # Of the untreated sick, half would have recovered; the model's mean would say a tenth.
    assert_mean(cfpp.effect(sample, "t", "sick", among={"t": 0, "sick": 1}), -0.5, within=0.05)
    assert "Rests on a coupling" in repr(cfpp.summary(masked))


def test_subgroups_and_labelled_outcomes(sample, table):
    effect = cfpp.effect(sample, "t", "y", by=["x", "grade"])
    assert effect["grade"].values.tolist() == ["a", "b", "c"]
    assert_always(effect.sel(x=1), 3)
    assert_always(
        cfpp.effect(sample, "t", "grade", event="c"), special.softmax([1, 0, -1])[2] - 1 / 3
    )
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
