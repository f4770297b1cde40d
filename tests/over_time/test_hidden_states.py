"""Fits and abductions in which rows read unknowns of earlier rows."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special, stats

import cfpp
from cfpp.errors import DataError, FitWarning, ModelError, QueryError
from cfpp.inference.hidden_past import trellis
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments, grid_moments


def edges_of(world):
    return len(world.state.abduction.by_row.hidden.unknowns.trellis.rows)


def smoothed(start, move, likelihoods):
    """The forward-backward algorithm: each period's chances, and the log likelihood."""
    forward, total = [], 0.0
    for seen in likelihoods:
        joint = (forward[-1] @ move if forward else start) * seen
        forward.append(joint / joint.sum())
        total += np.log(joint.sum())
    chances = [forward[-1]]
    for filtered in forward[-2::-1]:
        chances.insert(0, filtered * (move @ (chances[0] / (filtered @ move).clip(1e-300))))
    return np.array(chances), total


MOVE = np.array([[0.8, 0.15, 0.05], [0.1, 0.7, 0.2], [0.2, 0.1, 0.7]])


def markov():
    gap = pyro.sample("gap", dist.Normal(2, 1))
    with cfpp.units():
        state = pyro.sample(
            "state", dist.Categorical(torch.tensor(MOVE)[cfpp.lag("state", initial=0)])
        )
        pyro.sample("y", dist.Normal(gap * state, 1))


def test_a_hidden_markov_model_has_the_posterior_of_the_forward_algorithm():
    y = np.random.default_rng(0).normal(np.repeat([0, 3, 1.5, 0, 3], 8))
    fit = cfpp.SCM(markov, time="t").fit(pd.DataFrame({"t": range(40), "y": y}), **QUICK)
    grid = np.linspace(0.2, 4.5, 150)
    chances, totals = zip(
        *(smoothed(MOVE[0], MOVE, stats.norm.pdf(y[:, None], g * np.arange(3))) for g in grid),
        strict=True,
    )
    log_posterior = np.array(totals) + stats.norm.logpdf(grid, 2)
    assert_moments(fit.posterior["gap"], *grid_moments(grid, log_posterior))
    exact, states = np.tensordot(special.softmax(log_posterior), chances, 1), fit.abduct()["state"]
    for time in 8, 17, 24:
        assert_mean(states.sel(time=time) == 1, exact[time, 1], within=0.1)


def herd():
    with cfpp.units():
        kept = pyro.sample("kept", dist.Binomial(cfpp.lag("stock", initial=30), 0.7))
        stock = pyro.deterministic("stock", kept + pyro.sample("born", dist.Poisson(3.0)))
        pyro.sample("seen", dist.Binomial(stock, 0.5))


def test_a_stock_of_hidden_counts_is_exact_and_linear_in_the_periods():
    def world(periods, draws):
        table = pd.DataFrame(
            {"t": range(periods), "seen": np.resize([11, 9, np.nan, 4, 7], periods)}
        )
        return cfpp.SCM(herd, time="t").abduct(table, draws, 1, seed=0)

    sizes = np.arange(80)
    move = stats.binom.pmf(sizes, sizes[:, None], 0.7) @ stats.poisson.pmf(
        sizes - sizes[:, None], 3
    )
    seen = np.nan_to_num(stats.binom.pmf(np.c_[[11, 9, np.nan, 4, 7]], sizes, 0.5), nan=1)
    stocks = world(5, 2000)["stock"]
    for time, chances in enumerate(smoothed(move[30], move, seen)[0]):
        assert_moments(stocks.sel(time=time), *grid_moments(sizes, np.log(chances + 1e-300)))
    short, medium, long = (edges_of(world(periods, 1)) for periods in (5, 10, 15))
    assert long - medium <= 1.05 * (medium - short)


def test_a_running_total_of_a_few_empty_cells_has_few_states():
    def model():
        with cfpp.units():
            dose = pyro.sample("dose", dist.Bernoulli(0.5))
            total = pyro.deterministic("total", cfpp.lag("total", initial=0) + dose)
            pyro.sample("y", dist.Normal(total, 1))

    table = pd.DataFrame({"t": range(30), "dose": [np.nan] * 20 + [0] * 10, "y": np.nan})
    table.loc[29, "y"] = 14.0
    world = cfpp.SCM(model, time="t").abduct(table, seed=0)
    totals = np.arange(21)
    exact = grid_moments(
        totals, stats.binom.logpmf(totals, 20, 0.5) + stats.norm.logpdf(14, totals)
    )
    assert_moments(world["total"].sel(time=29), *exact)
    assert edges_of(world) < 1000  # of a million histories


def decaying():
    memory = pyro.sample("memory", dist.Beta(2, 2))
    with cfpp.units():
        dose = pyro.sample("dose", dist.Bernoulli(0.5))
        level = pyro.deterministic("level", memory * cfpp.lag("level", initial=0) + 2 * dose)
        pyro.sample("y", dist.Normal(level, 0.5))


DOSES = pd.DataFrame(
    {"t": range(6), "dose": [1, np.nan, 0, np.nan, 1, 0], "y": [2.1, 3, 2.2, 1, 2.5, 1.7]}
)


def test_a_total_that_depends_on_a_parameter_is_summed_over_whole_histories():
    grid, totals = np.linspace(0.005, 0.995, 199), []
    for first, second in (0, 0), (0, 1), (1, 0), (1, 1):
        level, total = 0, stats.beta.logpdf(grid, 2, 2)
        for dose, y in zip([1, first, 0, second, 1, 0], DOSES["y"], strict=True):
            level = grid * level + 2 * dose
            total = total + stats.norm.logpdf(y, level, 0.5)
        totals.append(total)
    fit = cfpp.SCM(decaying, time="t").fit(DOSES, **QUICK)
    assert_moments(fit.posterior["memory"], *grid_moments(grid, special.logsumexp(totals, 0)))


def test_too_many_histories_are_refused(monkeypatch):
    monkeypatch.setattr(trellis, "MAX_EDGES", 1000)
    with pytest.raises(DataError, match="'dose' must be summed over from period to period"):
        cfpp.SCM(decaying, time="t").fit(pd.DataFrame({"t": range(40), "y": 1.0}))


def test_impossible_histories_name_their_row():
    def once_ill():
        with cfpp.units():
            ill = pyro.sample("ill", dist.Bernoulli(0.2 + 0.8 * cfpp.lag("ill", initial=0)))
            pyro.sample("test", dist.Bernoulli(0.9 * ill))

    table = pd.DataFrame({"t": range(4), "test": [1, 0, 0, 0], "ill": [np.nan] * 3 + [0]})
    with pytest.raises(DataError, match=r"impossible.*period 3"):
        cfpp.SCM(once_ill, time="t").abduct(table)


def lasting(id):
    slope = pyro.sample("slope", dist.Normal(0, 1))
    with cfpp.groups("id"):
        level = pyro.sample("level", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(level[id] + slope + 0.5 * cfpp.lag("y", initial=0), 1))


def exact_levels(y, slope_sd):
    """The law of `level + slope`, given one unit's three periods."""
    spread = np.linalg.inv(np.eye(3) - 0.5 * np.eye(3, k=-1))[~np.isnan(y)]
    prior, slopes = 1 + slope_sd**2, spread.sum(1)
    gain = prior * np.linalg.solve(prior * np.outer(slopes, slopes) + spread @ spread.T, slopes)
    return gain @ y[~np.isnan(y)], np.sqrt(prior * (1 - gain @ slopes))


@pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")  # SVI is judged by its answer here
@pytest.mark.parametrize("method", ["nuts", "svi"])
def test_a_lasting_latent_with_an_empty_cell(method):
    y = np.array([1.0, np.nan, 4.0])
    table = pd.DataFrame({"id": "a", "t": range(3), "y": y})
    fit = cfpp.SCM(lasting, unit="id", time="t").fit(table, method, **QUICK)
    total = fit.posterior["level"].squeeze("id") + fit.posterior["slope"]
    assert_moments(total, *exact_levels(y, 1), bias=0.05 * (method == "svi"))
    new = fit.abduct(table.assign(id="b"), seed=0)
    mean, sd = exact_levels(y, 0)
    assert_moments(new["level"].sel(id="b") + (1 - sd**2) * fit.posterior["slope"], mean, sd)


def test_a_moving_average_is_solved_period_by_period():
    def model():
        theta = pyro.sample("theta", dist.Uniform(-1, 1))
        with cfpp.units():
            shock = pyro.sample("shock", dist.Normal(0, 1))
            pyro.deterministic("y", shock + theta * cfpp.lag("shock", initial=0))

    y, grid = np.array([1.2, 1.5, -0.3, -1.4, -0.2, 0.9]), np.linspace(-0.999, 0.999, 400)
    shock, total = 0, 0
    for value in y:
        shock = value - grid * shock
        total = total + stats.norm.logpdf(shock)
    fit = cfpp.SCM(model, time="t").fit(pd.DataFrame({"t": range(6), "y": y}), **QUICK)
    assert_moments(fit.posterior["theta"], *grid_moments(grid, total))
    assert_always(fit.abduct().do(shock={0: 0})["y"].sel(time=2), -0.3)


def test_a_censored_cell_is_read_by_the_next_row():
    def model():
        with cfpp.units():
            pyro.sample("y", dist.Normal(cfpp.lag("y", initial=0), 1))

    table = pd.DataFrame({"t": [0, 1], "y": [pd.Interval(1, np.inf), 0.5]})
    first = cfpp.SCM(model, time="t").abduct(table, seed=0)["y"].sel(time=0)
    law = stats.truncnorm(0.75 / 0.5**0.5, np.inf, 0.25, 0.5**0.5)
    assert_moments(first, law.mean(), law.std())


def test_an_integral_with_too_few_steps_is_caught():
    def model(speed):
        start = pyro.sample("start", dist.Normal(1, 0.1))
        with cfpp.units():
            before = cfpp.lag("x", initial=start)
            x = pyro.deterministic(
                "x", cfpp.terms.integrate(lambda x: -speed * x, before, 1, steps=2)
            )
            pyro.sample("y", dist.Normal(x, 1))

    scm, table = cfpp.SCM(model, time="t"), pd.DataFrame({"t": range(3), "speed": 0.3, "y": 0.5})
    world = scm.abduct(table, draws=500, seed=0)
    assert_always(
        world["x"] / world["start"], np.broadcast_to(np.exp([-0.3, -0.6, -0.9]), (4, 500, 3)), 1e-4
    )
    with pytest.raises(QueryError, match="at time 1, as the state changes too fast"):
        world.do(speed={1: 3})["y"]
    with pytest.warns(FitWarning, match="Raise `steps`"):
        scm.fit(table.assign(speed=3), **QUICK)


def test_weights_with_continuous_gaps_are_refused():
    table = pd.DataFrame(
        {"id": [0, 0, 1, 1], "t": [0, 1] * 2, "y": [np.nan, 1, 2, 3], "w": [1, 1, 2, 2]}
    )
    with pytest.raises(ModelError, match="cannot be done across periods"):
        cfpp.SCM(lasting, unit="id", time="t").fit(table, weights="w")
