"""The weighted second opinion on a risk, against a life table of the plan's followers."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from tests.helpers import QUICK


def cohort(units, hazard, periods=8, latest_start=0):
    """Treatment is a fair lottery, so all who have followed a plan have the same weight."""
    rng, rows = np.random.default_rng(0), []
    for unit in range(units):
        for t in range(rng.integers(latest_start + 1), periods):
            treated, left = int(rng.random() < 0.8), int(rng.random() < 0.05)
            died = np.nan if left else int(rng.random() < hazard * (2 - treated))
            rows.append((unit, t, treated, left, died))
            if left or died:
                break
    return pd.DataFrame(rows, columns=["id", "t", "treated", "left", "died"])


def second_opinion(table, plan):
    def model():
        hazard = pyro.sample("hazard", dist.Uniform(0, 0.5))
        with cfpp.units():
            treated = pyro.sample("treated", dist.Bernoulli(0.8))
            pyro.sample("left", dist.Bernoulli(0.05))
            pyro.sample("died", dist.Bernoulli(hazard * (2 - treated)))

    fit = cfpp.SCM(model, unit="id", time="t", ends=["left", "died"]).fit(table, **QUICK)
    return cfpp.checks.marginal_structural(fit, {"treated": plan}, "died")


def assert_within_bootstrap_error(report, expected):
    np.testing.assert_array_less(abs(report["weighted"] - expected), 0.2 * report["sd"])


def test_it_is_the_cumulative_incidence_among_followers():
    table = cohort(600, 0.1)
    followers = table[table.groupby("id")["treated"].cummin() == 1].fillna(0)
    hazards = followers.groupby("t")[["left", "died"]].mean()
    at_risk = (1 - hazards.sum(axis=1)).cumprod().shift(fill_value=1)
    report = second_opinion(table, 1)
    assert_within_bootstrap_error(report, (at_risk * hazards["died"]).cumsum())
    assert report.passed and report["weighted"].is_monotonic_increasing
    assert report["effective"].tolist() == pytest.approx(followers.groupby("t").size().tolist())


def test_late_entrants_count_from_their_start():
    table = cohort(600, 0.1, latest_start=3)
    started = table.groupby("id")["t"].min().value_counts().reindex(range(8), fill_value=0).cumsum()
    as_it_was = second_opinion(table, lambda v: v["treated"])
    assert_within_bootstrap_error(as_it_was, table.groupby("t")["died"].sum().cumsum() / started)


def test_no_event_among_a_few_followers_is_no_alarm():
    table = cohort(600, 0.005)
    is_follower = table.groupby("id")["treated"].cummax() == 0
    table = table[~table["id"].isin(table.loc[is_follower & (table["died"] == 1), "id"])]
    report = second_opinion(table, 0)
    risk, followers = report.loc[0, ["model", "effective"]]
    assert report.passed and report["weighted"][0] == 0
    assert report["sd"][0] == pytest.approx((risk * (1 - risk) / followers) ** 0.5)
