"""Compiled code gives what torch gives, for values and for gradients."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F
import xarray as xr

import cfpp
from cfpp.compiling.compiled import Compiled
from cfpp.compiling.formulas import FORMULAS
from cfpp.compiling.toolchain import Compiler
from cfpp.compiling.tracing import Diverted, Untraceable
from cfpp.errors import QueryError, SlowPathWarning
from cfpp.noise import keyed
from cfpp.noise.scalar import law
from tests.helpers import QUICK, trial

SHAPE = 4, 6, 35
GROUPS = torch.arange(50) % 7 % 6
MASK = torch.arange(35) % 3 == 0
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, 1e-300, 30.0, 800.0, -800.0, np.inf, -np.inf, np.nan]


def written(x):
    buffer = torch.zeros(SHAPE, dtype=x.dtype)
    before, view = buffer + x, buffer[1]
    buffer[:, 1:] += x[:, :-1]
    buffer[..., MASK] = 2.0
    buffer[0, GROUPS[:3]] = x[1, :3]
    return before * buffer + view + x.clone().mul_(2).transpose_(0, 1).sum(0)[:, None]


UNARY = {
    name: getattr(torch, name)
    for name, code in FORMULAS.items()
    if hasattr(torch, name) and "{1}" not in code
} | {"softplus": F.softplus, "silu": F.silu, "logsigmoid": F.logsigmoid}
UNARY |= {"ndtri": lambda x: torch.special.ndtri(x.clamp(-1, 1) ** 41)}
UNARY |= {"fraction": lambda x: x % 1, "nan_to_num": torch.nan_to_num}
BINARY = [
    *(torch.add, torch.sub, torch.rsub, torch.mul, torch.div, torch.pow, torch.xlogy),
    *(torch.maximum, torch.minimum, torch.logaddexp, torch.special.xlog1py, torch.clamp),
    *(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge),
    *(torch.logical_and, torch.logical_or, torch.logical_xor),
    lambda a, b: ((a > 0) & (b > 0)) ^ (~(a > 1) | (b > 1)),
    lambda a, b: (a > 0) + (b > 0),
    lambda a, b: torch.where(a > b, a, 3.0).masked_fill(b > 0, -1.5),
]
STRUCTURES = {
    "views": lambda x: x.permute(2, 0, 1)[3::4, 1:].exp().unsqueeze(1).expand(-1, 2, -1, -1),
    "reshapes": lambda x: (x.sin() + x[0, :, :1]).reshape(12, -1).T.reshape(5, -1)[1:, 3:],
    "diagonal": lambda x: (x * 2)[:, :, :6].diagonal(0, 1, 2).diag_embed().tril(),
    "sums": lambda x: x.sum((0, 2))[:, None] * x.mean(1, keepdim=True) + x[:2].prod(0),
    "uniform sums": lambda x: x[0, 0].exp().expand(SHAPE).sum((0, 1)),
    "extremes": lambda x: x.amax(1) - x.amin((0, 1)) + x.max() + x.max(1).values,
    "tests": lambda x: x[:, 0] * (x > 1).any(1) + (x > -2).all(2).sum() + x.long().sum(1),
    "softmax": lambda x: x.softmax(1) + x.log_softmax(-1) + x.logsumexp(0),
    "running": lambda x: x.cumsum(1) + x.cumprod(0) + x.cumsum(2) + x.logcumsumexp(1),
    "products": lambda x: (x @ x[0, 0]).T @ x[:, 0] + (x @ x.mT).sum() + x[0, 0] @ x[1, 1],
    "layers": lambda x: torch.addmv(
        x[0, :, 0], F.linear(x[0], x[1], x[2, :, 0]).tanh(), x[1, 1, :6]
    ),
    "joins": lambda x: torch.cat([x, torch.stack([x[:, 0], x[:, 1].exp()], 1), x[:, :0]], 1),
    "lookups": lambda x: x[:, GROUPS].sum(0) * x[0].index_select(0, GROUPS) + x[..., MASK].sum(),
    "gathers": lambda x: x.gather(1, GROUPS[:35].expand(4, 9, 35)).flip(0).roll(2, 2),
    "pads": lambda x: F.pad(x, (1, 2), value=1.5).repeat(1, 2, 1),
    "moving lookups": lambda x: x[0][(x[1, 0] > 0).long()] + x.sort(1).values[0, 0],
    "linear algebra": lambda x: torch.linalg.cholesky(x @ x.mT).logdet(),
    "likelihood": lambda x: dist.Bernoulli(logits=x).log_prob(MASK.double()),
    "writes": written,
}


def compiled(function, *examples):
    return Compiled(function, examples).runner()


def normals(seed, shape=SHAPE):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def with_gradient(function):
    def both(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        value = function(*inputs)
        if not value.requires_grad:
            return [value]
        total = (value * normals(0, value.shape)).sum()
        return [value.detach(), *torch.autograd.grad(total, inputs, materialize_grads=True)]

    return both


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=1e-11, atol=1e-12, equal_nan=True)


@pytest.mark.parametrize("name", STRUCTURES)
def test_structures(name):
    function = with_gradient(STRUCTURES[name])
    assert_same(compiled(function, normals(1))(normals(2)), function(normals(2)))


def test_every_formula_with_its_gradient():
    def everything(a, b):
        unary = (part for f in UNARY.values() for part in with_gradient(f)(a))
        return [*unary, *(part for f in BINARY for part in with_gradient(f)(a, b))]

    assert len(UNARY) > 30
    run = Compiled(everything, [normals(1), normals(2)]).runner()
    assert_same(run(normals(3) * 2, normals(4)), everything(normals(3) * 2, normals(4)))


def test_every_formula_at_the_edges():
    def everything(a, b):
        return [*(f(a) for f in UNARY.values()), *(f(a, b) for f in BINARY)]

    a, b = torch.cartesian_prod(*[torch.tensor(EDGES, dtype=torch.float64)] * 2).T
    assert_same(Compiled(everything, [a * 0, b * 0]).runner()(a, b), everything(a, b))


@pytest.mark.parametrize("seed", range(5))
def test_random_chains_of_views(seed):
    def chain(x):
        rng = np.random.default_rng(seed)
        for _ in range(40):
            axis = int(rng.integers(x.dim()))
            size = int(rng.choice([d for d in range(1, 9) if x.numel() % d == 0]))
            kept = x.shape[axis] - (x.shape[axis] > 20)
            x = [
                x.movedim(axis, 0),
                x.reshape(size, -1),
                x.reshape(-1, size, 1),
                x + x.select(axis, -1).unsqueeze(axis).sin(),
                x.narrow(axis, -kept, kept),
                x * 0.9,
            ][rng.integers(6)]
        return x

    function = with_gradient(chain)
    assert_same(Compiled(function, [normals(1)]).runner()(normals(2)), function(normals(2)))


COUNTS = {
    "Bernoulli": lambda a, b: dist.Bernoulli(logits=4 * a),
    "Poisson": lambda a, b: dist.Poisson((2 + 2 * a).exp()),
    "Binomial": lambda a, b: dist.Binomial((3 + 2 * b).exp().floor(), logits=3 * a),
    "NegativeBinomial": lambda a, b: dist.NegativeBinomial((1 + 2 * b).exp(), logits=2 * a),
}


@pytest.mark.parametrize("family", COUNTS)
def test_the_shortcuts_for_counts(family):
    def there_and_back(a, b, rows):
        with pyro.validation_enabled(False):
            own, z = law(COUNTS[family](a, b)), keyed.normal(-7, rows % 3, rows, [2])
        k = own.quantile(2 * z[:, 0])
        return z, k, own.to_noise(k, z[:, 1])

    given = normals(1, 20_000), normals(2, 20_000), torch.arange(20_000) * 2**25
    run = Compiled(there_and_back, [t[:].flip(0) for t in given]).runner()
    torch.testing.assert_close(run(*given), [*there_and_back(*given)], rtol=0, atol=1e-7)


def test_a_decision_of_pythons_is_never_frozen():
    run = compiled(lambda x: [x.exp() if x.sum() > 0 else x], torch.ones(3).double())
    assert_same(run(torch.full((3,), 2.0).double()), [torch.full((3,), 2.0).double().exp()])
    with pytest.raises(Diverted):
        run(-torch.ones(3).double())


def test_a_failed_factorisation_raises():
    run = compiled(lambda x: [torch.linalg.cholesky(x)], torch.eye(2).double())
    with pytest.raises(Diverted):
        run(-torch.eye(2).double())


def test_a_write_that_outlives_the_call_is_refused():
    outer = torch.zeros(3)
    with pytest.raises(Untraceable, match="outlives"):
        Compiled(lambda x: [outer.add_(x)], [torch.ones(3)])


def test_threads_share_no_buffers():
    graph = Compiled(lambda x: [written(x)], [normals(0)])
    with ThreadPoolExecutor(4) as pool:
        for i, found in enumerate(pool.map(lambda i: graph.runner()(normals(i)), range(200))):
            assert_same(found, [written(normals(i))])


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
