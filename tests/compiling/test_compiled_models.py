"""Fits and worlds use compiled code where it is right, and say why where they cannot."""

from contextlib import suppress

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
import xarray as xr
from scipy import stats

import cfpp
from cfpp.compiling.formulas import FORMULAS
from cfpp.compiling.toolchain import Compiler
from cfpp.errors import QueryError, SlowPathWarning
from cfpp.inference.mcmc import nuts
from tests.helpers import QUICK, assert_moments, grid_moments, trial


def regression(x):
    b = pyro.sample("b", dist.Normal(0, 5).expand([4]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=b[3] * x))
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x, 1.0))


def test_a_second_fit_compiles_nothing(monkeypatch):
    cfpp.SCM(regression).fit(trial(200, 0), **QUICK)
    monkeypatch.setattr(Compiler, "build", lambda *_: pytest.fail("it compiled again"))
    again = trial(200, 1)
    again.iloc[:20] = again.iloc[20:40].to_numpy()  # fewer distinct rows, too
    fit = cfpp.SCM(regression).fit(again.assign(y=again["y"] + 10), **QUICK)
    assert abs(fit.posterior["b"][..., 0].mean() - 11) < 0.5


def test_a_long_wait_for_a_partly_compiled_model_is_explained(monkeypatch):
    def model(x):
        b = pyro.sample("b", dist.Normal(0, 1).expand([2]).to_event(1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(b.sort().values[0] * x, 1))

    monkeypatch.setattr("cfpp.inference.mcmc.nuts._PATIENCE", 0)
    with pytest.raises(SlowPathWarning, match="partly compiled, because it uses 'sort'"):
        cfpp.SCM(model).fit(trial(), **QUICK)


def varied(x, group):
    a = pyro.sample("a", dist.Normal(0, 0.3).expand([3]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        dose = pyro.sample("dose", dist.Gamma(2 + t, torch.exp(a[group])))
        fever = pyro.sample("fever", dist.StudentT(4.0, dose, 1 + t))
        grade = pyro.sample("grade", dist.Categorical(logits=a * fever[:, None]))
        pyro.sample("visits", dist.Poisson(F.softplus(a[grade] + dose)))


@pytest.fixture
def always_compiled(monkeypatch):
    def switch():
        monkeypatch.setattr("cfpp.worlds.replay._WORTH_COMPILING", 0)
        monkeypatch.setattr("cfpp.runtime.compiled_batcher._PIECE", 64)
        monkeypatch.setattr("cfpp.runtime.compiled_batcher._PIECE_ROWS", 16)
        monkeypatch.setattr("cfpp.runtime.tiles.TILE", 2000)

    return switch


def test_compiled_worlds_equal_eager_ones(always_compiled, monkeypatch):
    table = trial(101)[["x"]].assign(group=np.arange(101) % 3)
    data = cfpp.SCM(varied).simulate(table, draws=1, chains=1, seed=0).to_frame()
    data.loc[::7, "visits"] = np.nan
    fit = cfpp.SCM(varied).fit(data, "svi", 37, 1, seed=0, progress=False)
    worlds = [fit.abduct().do(t=1), fit.simulate(seed=1), fit.abduct().do(x=lambda v: v["x"] + 1)]
    expected = [world.to_dataset() for world in worlds]
    always_compiled()
    # With this, any tile of units that the compiled code did not answer would fail.
    monkeypatch.setattr(
        "cfpp.worlds.replay.raise_first",
        lambda results, rows, *_: len(rows) == 1 or pytest.fail("not compiled"),
    )
    for world, eager in zip(worlds, expected, strict=True):
        for name, values in world.to_dataset().items():
            np.testing.assert_allclose(values, eager[name], rtol=1e-9)


def test_a_chain_that_magnifies_rounding_is_still_compiled(always_compiled):
    def model(x):
        with cfpp.units():
            last = pyro.sample("start", dist.Normal(x, 1))
            for _ in range(22):
                last = 5 * torch.sin(last) + torch.tanh(last)
            pyro.deterministic("end", last)

    world = cfpp.SCM(model).simulate({"x": np.linspace(0.1, 0.9, 16)}, draws=20, seed=0)
    expected = world["end"]
    always_compiled()
    assert abs(world["end"] - expected).median() < 1e-4  # a SlowPathWarning would be an error


def test_a_trace_that_differs_from_the_model_is_not_used(always_compiled, monkeypatch):
    def model(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(x.atan(), 1))

    world = cfpp.SCM(model).abduct({"x": np.zeros(9), "y": np.ones(9)}, draws=5, seed=0)
    always_compiled()
    monkeypatch.setitem(FORMULAS, "atan", "atan({0}) * 1.000001")
    with pytest.warns(SlowPathWarning, match="other numbers"):
        np.testing.assert_allclose(world.do(x=0.5)["y"], 1 + np.arctan(0.5), rtol=1e-12)


def test_kept_code_is_not_used_where_python_takes_another_branch(always_compiled):
    def model(x, level):
        with cfpp.units():
            pyro.sample("y", dist.Normal(x * level if level > 1 else x - level, 1))

    x, noise = np.random.default_rng(0).normal(size=(2, 50))
    world = cfpp.SCM(model).abduct({"x": x, "level": 2.0, "y": 2 * x + noise}, draws=10, seed=0)
    always_compiled()
    for level, mean in (3.0, 3 * x), (0.5, x - 0.5), (4.0, 4 * x):
        assert abs(world.do(level=level)["y"] - mean - noise).max() < 1e-9


def test_a_rule_that_leaves_torch_is_not_frozen_at_one_point_of_a_grid(always_compiled):
    def model(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(pyro.sample("t", dist.Normal(x, 1)), 1))

    world = cfpp.SCM(model).abduct({k: np.zeros(9) for k in "xty"}, draws=5, seed=0)
    grid = xr.DataArray([1.0, 2.0], dims="dose")
    always_compiled()
    with pytest.warns(SlowPathWarning, match="`tolist`"):
        y = world.do(x=grid, t=lambda v: torch.tensor(v["x"].tolist()))["y"]
    np.testing.assert_allclose(y - grid, 0)


def test_a_compiled_world_still_names_its_fault(always_compiled):
    def model(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(0.0, x))

    world = cfpp.SCM(model).simulate({"x": np.arange(1.0, 61)}, draws=50, seed=0)
    always_compiled()
    with pytest.raises(QueryError, match="invalid parameter in row 30"):
        world.do(x=np.where(np.arange(60) == 30, -1.0, 1.0))["y"]


def test_a_world_that_cannot_be_compiled_says_why(always_compiled):
    def model(x):
        parts = dist.Normal(torch.stack([x, x + 5], -1), 1.0)
        with cfpp.units():
            pyro.sample("y", dist.MixtureSameFamily(dist.Categorical(torch.ones(len(x), 2)), parts))

    world = cfpp.SCM(model).abduct({"x": np.zeros(9), "y": np.arange(9.0)}, draws=5, seed=0)
    always_compiled()
    with pytest.warns(SlowPathWarning, match="found by a search"):
        moved = world.do(x=1)["y"]
    np.testing.assert_allclose(moved - np.arange(9.0), 1)


class Reached(BaseException):
    """The sampler was about to start."""


def is_all_compiled(monkeypatch, model, table):
    """Whether NUTS would run with no Python. A trace that differs from the model is an error."""

    def sample(*_, machine_code, **__):
        raise Reached(machine_code)

    monkeypatch.setattr(nuts, "sample", sample)
    with pytest.raises(Reached) as reached:
        cfpp.SCM(model).fit(table, **QUICK)
    return reached.value.args[0] is not None


def with_constrained_parameters(x):
    shares = pyro.sample("shares", dist.Dirichlet(torch.ones(4)))
    walk = pyro.sample("steps", dist.Normal(0, 1).expand([50]).to_event(1)).cumsum(0)
    cuts = dist.transforms.OrderedTransform()(walk[:3])
    pair, triple = (pyro.sample(f"root{k}", dist.LKJCholesky(k, 2.0)) for k in (2, 3))
    with cfpp.units():
        pyro.sample("grade", dist.OrderedLogistic(x * shares[0] + walk[-1], cuts))
        pyro.sample("two", dist.MultivariateNormal(x[:, None] * shares[:2], scale_tril=pair))
        pyro.sample("three", dist.MultivariateNormal(torch.zeros(3), triple @ triple.T))
        pyro.sample("again", dist.MultivariateNormal(cuts, precision_matrix=triple @ triple.T))


def with_equations(x):
    b = pyro.sample("b", dist.LogNormal(0, 0.3))
    with cfpp.units():
        u, v = pyro.sample("u", dist.Normal(0, 1)), pyro.sample("v", dist.Gamma(2.0, b))
        first = pyro.deterministic("first", b * u + u.tanh())
        pyro.deterministic("second", x * first + u + v + v**3)
        pyro.deterministic("clipped", pyro.sample("w", dist.Normal(x, b)).clamp(min=0))


@pytest.mark.parametrize("model", [with_constrained_parameters, with_equations])
def test_ordinary_models_need_no_python(monkeypatch, model):
    world = cfpp.SCM(model).simulate({"x": np.linspace(-1, 1, 40)}, draws=1, chains=1, seed=0)
    seen = {"x", "grade", "two", "three", "again", "first", "second", "clipped"} & set(world.names)
    assert is_all_compiled(monkeypatch, model, {name: world[name].values[0, 0] for name in seen})


def test_censoring_needs_no_python(monkeypatch):
    families = {
        "normal": lambda a, b: dist.Normal(a, b),
        "log_normal": lambda a, b: dist.LogNormal(a, b),
        "gamma": lambda a, b: dist.Gamma(a, b),
        "weibull": lambda a, b: dist.Weibull(a, b),
        "student": lambda a, b: dist.StudentT(2 + a, 0.0, b),
        "logistic": lambda a, b: dist.Logistic(a, b),
    }

    def model():
        a, b = (pyro.sample(name, dist.LogNormal(0, 0.3)) for name in "ab")
        with cfpp.units():
            for name, family in families.items():
                pyro.sample(name, family(a, b))

    cells = [0.5, pd.Interval(1, np.inf), pd.Interval(0.2, 0.7), pd.Interval(-np.inf, 2.0)]
    assert is_all_compiled(monkeypatch, model, pd.DataFrame(dict.fromkeys(families, cells)))


def test_chains_ask_the_model_where_a_factorisation_fails():
    """The model has its own way out, so a failure does not make the point impossible."""

    def model():
        rho = pyro.sample("rho", dist.Normal(0, 1))
        with suppress(torch.linalg.LinAlgError):
            torch.linalg.cholesky(torch.eye(2) + rho * (1 - torch.eye(2)) / 1.5)
        with cfpp.units():
            pyro.sample("y", dist.Normal(rho, 3.0))

    fit = cfpp.SCM(model).fit({"y": np.zeros(1)}, **QUICK)
    assert_moments(fit.posterior["rho"], 0, 0.9**0.5)
    assert (abs(fit.posterior["rho"]) > 1.5).mean() > 0.05  # it is 0.11


def test_a_nutpie_that_takes_no_c_is_called_through_python(monkeypatch):
    def model():
        mean = pyro.sample("mean", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(mean, 1.0))

    monkeypatch.delattr("nutpie.compile_pymc.CompiledPyMCModel")
    with pytest.warns(SlowPathWarning, match="this nutpie takes no C function"):
        fit = cfpp.SCM(model).fit({"y": np.ones(3)}, **QUICK)
    assert_moments(fit.posterior["mean"], 0.75, 0.5)


@pytest.mark.parametrize("has_effect", [False, True])
def test_narrow_intervals_are_compiled_and_count_as_their_middles(has_effect):
    def model():
        shape = pyro.sample("shape", dist.LogNormal(1, 0.5))
        with cfpp.units():
            time = pyro.sample(
                "time", dist.LogNormal(shape.log(), 1) if has_effect else dist.Gamma(shape, 1)
            )
            if has_effect:
                pyro.sample("cost", dist.Normal(time, 1.0))

    times = np.linspace(1, 6, 9)
    cells = [pd.Interval(t, t + 10.0**-k) for k, t in enumerate(times, 2)]
    fit = cfpp.SCM(model).fit(pd.DataFrame({"time": cells, "cost": times}), **QUICK)
    grid = np.linspace(0.3, 15, 600)
    law = stats.lognorm(1, scale=grid[:, None]) if has_effect else stats.gamma(grid[:, None])
    log_posterior = law.logpdf(times).sum(1) + stats.lognorm(0.5, scale=np.e).logpdf(grid)
    assert_moments(fit.posterior["shape"], *grid_moments(grid, log_posterior))
