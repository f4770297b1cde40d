"""Compiled code gives what torch gives, for values and for gradients."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch.nn.functional as F

from cfpp.compiling.compiled import Compiled
from cfpp.compiling.formulas import FORMULAS, POWERS
from cfpp.compiling.tracing import Diverted, Untraceable, repeat
from cfpp.noise import keyed
from cfpp.noise.scalar import law

pytestmark = pytest.mark.usefixtures("each_compiler")

SHAPE = 4, 6, 35
GROUPS = torch.arange(50) % 7 % 6
MASK = torch.arange(35) % 3 == 0
EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, 2.5, -3.0, 1e-300, 30.0, 800.0, -800.0, np.inf, -np.inf, np.nan]
EDGES += [-1e-14, 5e-324, 709.7, -745.0, 1e15 + 0.5, -1e300]


def written(x):
    buffer = torch.zeros(SHAPE, dtype=x.dtype)
    before, view = buffer + x, buffer[1]
    buffer[:, 1:] += x[:, :-1]
    buffer[..., MASK] = 2.0
    buffer[0, GROUPS[:3]] = x[1, :3]
    return before * buffer + view + x.clone().mul_(2).transpose_(0, 1).sum(0)[:, None]


def triangles(x):
    matrices = x @ x.mT
    lower, upper = torch.linalg.cholesky(matrices), torch.linalg.cholesky(matrices, upper=True)
    solve = torch.linalg.solve_triangular
    solved = solve(lower, x[0], upper=False) + solve(
        upper[0] / 9, x, upper=True, unitriangular=True
    )
    solved = solved + solve(lower, x.mT, upper=False, left=False).mT
    return solved + torch.cholesky_solve(x, upper, upper=True) + torch.cholesky_inverse(lower) @ x


UNARY = {
    name: getattr(torch, name)
    for name, code in FORMULAS.items()
    if hasattr(torch, name) and "{1}" not in code
} | {"softplus": F.softplus, "silu": F.silu, "logsigmoid": F.logsigmoid}
UNARY |= {"ndtri": lambda x: torch.special.ndtri(x.clamp(-1, 1) ** 41)}
UNARY |= {f"power {p}": lambda x, p=p: x**p for p in (*POWERS, 2, 1.7)}
UNARY |= {"log_ndtr": torch.special.log_ndtr, "logit with eps": lambda x: x.logit(0.0)}
UNARY |= {"fraction": lambda x: x % 1, "nan_to_num": torch.nan_to_num}
BINARY = [
    *(torch.add, torch.sub, torch.rsub, torch.mul, torch.div, torch.pow, torch.xlogy, torch.atan2),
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
    "moving rows": lambda x: (
        x[x[0].argmax(0).clamp(max=3) - 2, :, x[1, 0].argmin(0, True)]
        + x[:, GROUPS[:35], x[0].argmax(0)].sum()
    ),
    "moving gathers": lambda x: (
        x.gather(1, x.argmin(1, True)) + x.index_select(1, x[0, :, :6].argmax(0))
    ),
    "moving writes": lambda x: x.scatter(2, x.argmax(2, True), 2.0).index_add(
        1, x[0, :, :6].argmax(0), x
    ),
    "nothing": lambda x: x + x[..., :0].log().sum(-1, True) + x[:, GROUPS[:0]].sum(),
    "norms": lambda x: x.norm(dim=1) + x.norm() + x.min(),
    "triangles": triangles,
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
    program = Compiled(function, [normals(1)])
    assert_same(program.runner()(normals(2)), function(normals(2)))
    assert set(program.foreign) <= {
        "sort",
        "_linalg_slogdet",
        "_linalg_solve_ex",
        "linalg_lu_solve",
    }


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


def test_an_index_out_of_range_is_never_read():
    run = compiled(lambda x, i: [x[i]], normals(0, 5), torch.tensor([0, 1]))
    assert_same(run(normals(0, 5), torch.tensor([-5, 4])), [normals(0, 5)[[0, 4]]])
    for index in 5, -6, 2**50:
        with pytest.raises(Diverted):
            run(normals(0, 5), torch.tensor([0, index]))


def collatz_steps(start):
    def step(count, n):
        following = torch.where(n / 2 % 1 == 0, n / 2, (3 + 0 * start) * n + 1).sort().values
        return count + 1, following, (following != 1).all()

    count, _ = repeat(step, [torch.zeros((), dtype=torch.float64), start])
    return [count + start * 0]


def test_a_loop_takes_as_many_rounds_as_its_inputs_need():
    """With an operator in it that is left to torch."""
    run = compiled(collatz_steps, torch.tensor([6.0]).double())
    counts = [run(torch.tensor([n]).double())[0].item() for n in (2, 6, 27, 97)]
    assert counts == [1, 8, 111, 118]


def test_a_decision_within_a_loop_is_not_frozen():
    def halving(x):
        return repeat(lambda x: (x / 2 if x > 4 else x - 1, x > 1), [x])

    with pytest.raises(Untraceable, match="middle of a loop"):
        Compiled(halving, [torch.tensor(9.0).double()])


def test_a_write_that_outlives_the_call_is_refused():
    outer = torch.zeros(3)
    with pytest.raises(Untraceable, match="outlives"):
        Compiled(lambda x: [outer.add_(x)], [torch.ones(3)])


def test_threads_share_no_buffers():
    graph = Compiled(lambda x: [written(x)], [normals(0)])
    with ThreadPoolExecutor(4) as pool:
        for i, found in enumerate(pool.map(lambda i: graph.runner()(normals(i)), range(200))):
            assert_same(found, [written(normals(i))])


def test_a_size_that_depends_on_values_is_checked():
    run = compiled(lambda x: [x + len(x[x > 0])], torch.ones(3).double())
    assert_same(run(torch.full((3,), 2.0).double()), [torch.full((3,), 5.0).double()])
    with pytest.raises(Diverted):
        run(-torch.ones(3).double())
