"""The noise check finds serial correlation along each evident order, and sorting makes none."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import signal, stats

import cfpp
from cfpp import checks
from cfpp.checks.serial import orderings, serial_test

SVI = {"method": "svi", "draws": 50, "seed": 0, "progress": False}
pytestmark = pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")


def plain():
    mean = pyro.sample("mean", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(mean, 1))


def with_time(period):
    slope = pyro.sample("slope", dist.Normal(0, 0.01))
    with cfpp.units():
        pyro.sample("y", dist.Normal(slope * period, 1))


def with_person(person):
    level = pyro.sample("level", dist.Normal(0, 0.1).expand([20]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(level[person], 1))


def with_both(person, period):
    level = pyro.sample("level", dist.Normal(0, 0.1).expand([20]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(level[person] + 1e-3 * period, 1))


def panel(people, correlation):
    """Standard normal outcomes, autoregressive within each person, one period after another."""
    periods = 300 // people
    shocks = np.random.default_rng(0).normal(size=(periods + 50, people))
    y = signal.lfilter([np.sqrt(1 - correlation**2)], [1, -correlation], shocks, axis=0)[50:]
    period, person = np.divmod(np.arange(300), people)
    dates = pd.date_range("2000", periods=periods, freq="MS")[period]
    return pd.DataFrame({"person": person, "period": period, "date": dates, "y": y.ravel()})


def shuffled(table):
    return table.sample(frac=1, random_state=0, ignore_index=True)


@pytest.mark.parametrize(
    ("model", "people", "arrange", "along"),
    [
        (plain, 1, lambda d: d, "the row order"),
        (plain, 1, lambda d: shuffled(d).set_index("date"), "the index"),
        (plain, 1, lambda d: d.set_index("date").to_period().sort_values("y"), "the index"),
        (with_time, 1, shuffled, "'period'"),
        (plain, 20, lambda d: shuffled(d).set_index(["person", "date"]), "'date' within each"),
        (with_person, 20, lambda d: d, "the row order within each 'person'"),
        (with_both, 20, shuffled, "'period' within each 'person'"),
    ],
)
def test_each_evident_order(model, people, arrange, along):
    report = checks.noise(cfpp.SCM(model).fit(arrange(panel(people, 0.6)), **SVI))
    assert report.passed is False and f"serially correlated along {along}" in report.verdict
    assert report.plot()[1].get_xlabel().startswith("previous noise")
    plt.close("all")
    assert checks.noise(cfpp.SCM(model).fit(arrange(panel(people, 0.0)), **SVI)).passed


@pytest.mark.parametrize("keys", [["y"], ["person", "y"]])
def test_rows_sorted_by_the_outcome_raise_no_alarm(keys):
    table = panel(20, 0.0).sort_values(keys, ignore_index=True)
    report = checks.noise(cfpp.SCM(with_person).fit(table, **SVI))
    assert report.passed and "not tested for serial correlation" in report.verdict


@pytest.mark.parametrize("index", [pd.RangeIndex(60), pd.date_range("2000", periods=60)])
def test_the_rate_of_false_alarms(index):
    (ordering,) = orderings(index, pd.DataFrame())
    noises = np.random.default_rng(0).normal(size=(400, 60))
    alarms = sum(
        serial_test(noise, ordering, np.ones(len(ordering.rows), dtype=bool)) < 0.1
        for noise in noises
    )
    assert 0 < alarms <= stats.binom.isf(1e-4, 400, 0.1)


def test_missing_cells_do_not_hide_a_correlation():
    table = panel(1, 0.5)
    table["y"] = table["y"].where(np.random.default_rng(0).random(300) < 0.5)
    assert "serially correlated" in checks.noise(cfpp.SCM(plain).fit(table, **SVI)).verdict
