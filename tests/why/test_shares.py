"""Shapley shares, against closed forms and enumeration."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from cfpp import estimands, plots
from cfpp.errors import QueryError
from tests.helpers import assert_always, assert_mean

FEW = {"draws": 50, "chains": 2, "seed": 0}


def linear(weights):
    """Each variable is standard noise plus its row of `weights` times those before it."""

    def model():
        with cfpp.units():
            values = []
            for i, row in enumerate(weights):
                mean = sum(w * value for w, value in zip(row, values, strict=False) if w)
                values.append(pyro.sample(f"x{i}", dist.Normal(mean + 0.0, 1.0)))

    return cfpp.SCM(model)


def random_weights(count, seed):
    rng = np.random.default_rng(seed)
    weights = np.tril(rng.uniform(0.3, 1, (count, count)) * (rng.random((count, count)) < 0.3), -2)
    weights += np.diag(rng.choice([-0.8, 0.9], count - 1), -1)
    return weights, np.linalg.inv(np.eye(count) - weights)


def shapley(value, count):
    """By its definition, as a mean over all orders."""
    shares, orders = np.zeros(count), list(itertools.permutations(range(count)))
    for order in orders:
        for place, player in enumerate(order):
            shares[player] += value(set(order[: place + 1])) - value(set(order[:place]))
    return shares / len(orders)


def test_the_shares_of_a_chains_variance():
    world = linear([[], [2], [0, 3]]).simulate(10, **FEW)
    shares = estimands.influence(world, "x2")
    for name, exact in {"x0": 36, "x1": 9, "x2": 1}.items():
        assert_mean(shares.sel(variable=name), exact, within=0.05 * exact + 0.1)
    grouped = estimands.influence(world, "x2", groups={"late": ["x1", "x2"]})
    assert_mean(grouped.sel(variable="late"), 10, within=0.5)
    assert plots.waterfall(shares).get_yticklabels()[0].get_text().startswith("x0")


@pytest.mark.parametrize("count", [3, 6, 14])
def test_in_a_linear_model_a_share_is_the_noise_times_its_total_effect(count):
    weights, totals = random_weights(count, count)
    noise = np.random.default_rng(0).normal(size=count) * 3
    unit = {f"x{i}": value for i, value in enumerate(totals @ noise)}
    shares = estimands.attribute(linear(weights.tolist()).abduct(unit, **FEW), f"x{count - 1}")
    assert_always(shares, np.broadcast_to(totals[-1] * noise, shares.shape), 1e-7)
    assert shares["monte_carlo_error"].max() < 1e-7
    assert ("orders are sampled" in shares.attrs.get("note", "")) == (count > 12)


def product(count):
    def model():
        with cfpp.units():
            causes = [pyro.sample(f"x{i}", dist.Normal(1.0, 1.0)) for i in range(count)]
            pyro.deterministic("y", causes[0] * causes[1] * causes[2] + sum(causes[3:]))

    return cfpp.SCM(model)


@pytest.mark.parametrize("count", [3, 13])
def test_an_interaction_is_shared_as_by_enumeration(count):
    values = [3.0, -1.0, 2.0] + [1.0] * (count - 3)
    world = product(count).abduct({f"x{i}": x for i, x in enumerate(values)}, **FEW)
    shares = estimands.attribute(world, "y")
    exact = shapley(lambda inside: np.prod([values[i] for i in inside]), 3)
    for i in range(3):
        assert_mean(shares[..., i], exact[i], within=0.2)
    error, spread = shares["monte_carlo_error"][:3], shares.std(("chain", "draw"))[:3]
    np.testing.assert_allclose(error, spread, rtol=0.4)


def test_a_discrete_unit_with_a_hidden_cause():
    def model():
        with cfpp.units():
            a = pyro.sample("a", dist.Bernoulli(0.2))
            b = pyro.sample("b", dist.Bernoulli(0.5))
            pyro.deterministic("y", torch.maximum(a, b))

    world = cfpp.SCM(model).abduct({"y": 1}, draws=500, seed=0)
    shares = estimands.attribute(world, "y")

    def of_unit(a, b):
        return shapley(lambda s: 1 - (1 - (a if 0 in s else 0.2)) * (1 - (b if 1 in s else 0.5)), 2)

    exact = (0.1 * of_unit(1, 0) + 0.4 * of_unit(0, 1) + 0.1 * of_unit(1, 1)) / 0.6
    assert_mean(shares.sel(variable="a"), exact[0], within=0.03)
    assert_mean(shares.sum("variable"), 0.4, within=0.01)


def regression(X):
    b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b[0] + X @ b[1:], 1))


def regression_fit(seed, shift=0.0, intercept=0.0):
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"u": rng.normal(shift, size=800), "w": rng.normal(size=800)})
    table["y"] = rng.normal(intercept + 2 * table["u"] - table["w"])
    scm = cfpp.SCM(regression, {"X": ["u", "w"]})
    return table, scm.fit(table, "svi", draws=100, chains=2, seed=seed, progress=False)


def test_each_column_is_compared_with_the_fitted_table():
    table, fit = regression_fit(0)
    shares = estimands.attribute(fit.abduct({"u": 3.0, "w": 0.0, "y": 10.0}), "y")
    b = fit.posterior["b"].values
    assert_mean(shares.sel(variable="u") / b[..., 1], 3 - table["u"].mean(), within=0.05)
    assert_always(shares.sel(variable="y"), 10 - b[..., 0] - 3 * b[..., 1], 1e-7)
    assert shares.attrs["couplings"] == "y (same quantile)"


def test_a_change_is_split_between_a_column_and_a_mechanism():
    (first, before), (second, after) = regression_fit(0), regression_fit(1, 1.0, -3.0)
    shares = estimands.change(before.abduct(), after.abduct(), "y")
    old, new = (fit.posterior["b"].values.mean((0, 1)) for fit in (before, after))
    means = [np.r_[1, table[["u", "w"]].mean()] for table in (first, second)]
    of_u, of_y = (old + new)[1] / 2 * (means[1] - means[0])[1], (new - old) @ sum(means) / 2
    assert_mean(shares.sel(variable="u"), of_u, within=0.1)
    assert_mean(shares.sel(variable="y"), of_y, within=0.1)
    assert_mean(shares.sum("variable"), second["y"].mean() - first["y"].mean(), 0.1, 0.01)
    with pytest.raises(QueryError, match="as they are"):
        estimands.change(before.abduct(), after.abduct().do(u=0), "y")


def test_mechanisms_that_share_a_vector_of_parameters_get_shares_of_their_own():
    def model():
        p = pyro.sample("p", dist.Uniform(0, 1).expand([3]).to_event(1))
        with cfpp.units():
            m = pyro.sample("m", dist.Bernoulli(p[0]))
            pyro.sample("y", dist.Bernoulli(torch.where(m == 1, p[2], p[1])))

    chances = [0.2, 0.1, 0.5], [0.6, 0.1, 0.9]
    before, after = (cfpp.SCM(model).abduct({"p": p, "m": [0, 1]}, **FEW) for p in chances)

    def mean(changed):
        m, y = (chances[k in changed] for k in range(2))
        return m[0] * y[2] + (1 - m[0]) * y[1]

    shares = estimands.change(before, after, "y")
    for name, exact in zip("my", shapley(mean, 2), strict=True):
        assert_mean(shares.sel(variable=name), exact, within=0.01)


def test_a_derived_column_must_move_with_its_source():
    def model(x, square):
        with cfpp.units():
            pyro.sample("y", dist.Normal(x + square, 1))

    x = np.linspace(0, 3, 60)
    world = cfpp.SCM(model).abduct({"x": x, "square": x**2, "y": x + x**2}, **FEW)
    with pytest.raises(QueryError, match="put them in one of the `groups`"):
        estimands.attribute(world, "y", 0)
    shares = estimands.attribute(world, "y", 0, groups={"size": ["x", "square"]})
    assert_mean(shares.sel(variable="size"), -(x + x**2).mean(), within=0.3)
    with pytest.raises(QueryError, match="One row does not show"):
        estimands.attribute(cfpp.SCM(model).abduct({"x": 1, "square": 2, "y": 0}), "y")
    with pytest.raises(QueryError, match="one value for all units"):
        estimands.influence(world.do(x=x, square=x**2), "y")


def test_a_change_in_an_equation_is_its_own_and_independent_columns_stay_so():
    def with_slope(slope):
        def model(u, w):
            with cfpp.units():
                mean = pyro.deterministic("mean", slope * u * w + 3 * (u + w) + slope)
                pyro.sample("y", dist.Normal(mean, 1))

        return cfpp.SCM(model)

    u, w = (grid.ravel() for grid in np.meshgrid(*[np.linspace(-2, 2, 30)] * 2))
    table = {"u": u, "w": w, "y": np.random.default_rng(0).normal(3 * (u + w))}
    before, after = (with_slope(slope).abduct(table, **FEW) for slope in (0, 2))
    shares = estimands.change(before, after, "y")
    assert_mean(shares.sel(variable="mean"), 2, within=0.15)
    assert_mean(shares.sel(variable="u"), 0, within=0.15)


def test_two_fits_with_one_seed_are_still_independent():
    table, before = regression_fit(0)
    after = before.scm.fit(table.assign(y=table["y"] + 1), "svi", 100, 2, seed=0, progress=False)
    share = estimands.change(before.abduct(), after.abduct(), "y").sel(variable="y")
    assert share.std() == pytest.approx((2 / 800) ** 0.5, rel=0.25)
