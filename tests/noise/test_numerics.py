"""Keyed random numbers, root finding, and the ways out of vmap."""

import mpmath as mp
import numpy as np
import pytest
import torch
from scipy import special as sp
from scipy import stats
from torch.func import vmap

from cfpp.compiling.unbatched import anywhere, elementwise, whole_batch
from cfpp.noise import keyed, special
from cfpp.noise.solve import solve

from .helpers import ALARM, assert_close, assert_law, assert_standard_normal, t

KEY = keyed.key(0, "test")


def grid(draws, rows):
    return torch.arange(draws)[:, None], torch.arange(rows)


def test_neighbouring_draws_rows_elements_and_keys_are_independent():
    u = keyed.uniform(KEY, *grid(200, 200), (2,))
    assert_law(u, stats.uniform.cdf)
    keys = [keyed.key(1, "test"), keyed.key(0, "tests"), keyed.key(0, "te", "st"), KEY + 1]
    pairs = [(u, keyed.uniform(key, *grid(200, 200), (2,))) for key in keys]
    pairs += [(u[::2], u[1::2]), (u[:, ::2], u[:, 1::2]), (u[..., 0], u[..., 1])]
    pairs += [(u[:100, 100:], u[100:, :100].transpose(0, 1)), (u[1::2, :-1], u[::2, 1:])]
    for a, b in pairs:
        cells = ((a * 8).long() * 8 + (b * 8).long()).flatten().bincount(minlength=64)
        assert stats.chisquare(cells).pvalue > ALARM
    assert u.unique().numel() == u.numel()


def test_keyed_normals():
    assert_standard_normal(keyed.normal(KEY, *grid(10_000, 2), (2,)))


def test_a_tile_equals_its_part_of_the_whole():
    whole = keyed.normal(KEY, *grid(9, 50), (2, 3))
    draws, rows = torch.tensor([7, 2]), torch.tensor([49, 0, 13, 13])
    part = whole[draws][:, rows]
    assert torch.equal(keyed.normal(KEY, draws[:, None], rows, (2, 3)), part)
    assert torch.equal(keyed.normal(KEY, draws[:, None].int(), rows.int(), (2, 3)), part)
    assert torch.equal(vmap(lambda draw: keyed.normal(KEY, draw, rows, (2, 3)))(draws), part)


def test_the_stream_is_splitmix64():
    # The first outputs of the reference generator from state 0.
    known = [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4, 0x06C45D188009454F]
    found = keyed.uniform(0, torch.tensor(0), torch.arange(1, 4))
    assert found.tolist() == [((bits >> 12) + 0.5) / 2**52 for bits in known]


def test_numpy_scalars_give_the_same_key():
    assert keyed.key(np.int64(0), np.str_("test")) == KEY


@pytest.mark.parametrize(
    ("function", "low"), [(torch.asinh, -torch.inf), (lambda x: x.log() / 10, 0.0)]
)
def test_solve_finds_roots_of_any_size(function, low):
    roots = t([1e-200, 1e-5, 0.3, 7, 1e9, 1e250] if low == 0 else [-1e250, -3, 0, 1e-5, 7, 1e99])

    def find(target):
        return solve(function, target, t(low), t(torch.inf), whole=False)

    found = find(function(roots))
    assert_close(found, roots, 1e-11, 0.0 if low == 0 else 1e-14)
    assert_close(vmap(find)(function(roots)), found, 1e-14)
    assert_close(torch.stack([find(function(root)) for root in roots]), found, 1e-14)


def test_solve_gives_the_smallest_integer_that_reaches_the_target():
    targets = t([-5, 0, 0.5, 1, 4, 1e12])
    found = solve(lambda k: (k / 3).floor(), targets, t(-1), t(1e300), whole=True)
    assert found.tolist() == [0, 0, 3, 3, 12, 3e12]


def test_solve_keeps_a_failure_to_its_own_element():
    found = solve(lambda x: x * t([1, torch.nan, 1]), t([2, 2, torch.nan]), t(0), t(9), whole=False)
    assert_close(found[0], 2.0)
    assert found[1:].isnan().all()


@pytest.mark.parametrize(
    ("low", "high"),
    [
        *[(-1, 2), (-np.inf, np.inf), (-np.inf, -50), (50, np.inf), (9, 10), (-60.5, -60)],
        *[(0, 1e-20), (-1e-9, 1e-9), (3, 3 + 1e-12), (-40, -40 + 1e-6), (1, 1 + 1e-4)],
    ],
)
def test_log_between(low, high):
    with mp.workdps(60):
        mass = mp.ncdf(-low) - mp.ncdf(-high) if low > 0 else mp.ncdf(high) - mp.ncdf(low)
        assert_close(elementwise(special.log_between, low, high), float(mp.log(mass)), 0, 1e-8)


def test_log_between_of_an_empty_interval():
    found = elementwise(special.log_between, t([1, 2, np.inf, -np.inf]), t([1, 1, np.inf, -np.inf]))
    assert (found == -np.inf).all()


@pytest.mark.parametrize("x", [0, 1e-300, -1e-14, 1e-9, 1e-5, -1e-3, 0.4, -30, -1e6])
def test_gradient_in_a_location(x):
    z = t(x).requires_grad_()
    (slope,) = torch.autograd.grad(elementwise(sp.log_ndtr, z), z)
    assert_close(slope, float(mp.npdf(x) / mp.ncdf(x)), 1e-6)


@pytest.mark.parametrize("x", [1e-200, 1e-9, 1e-3, 2.5, 1e9])
def test_gradient_in_a_positive_parameter(x):
    a = t(x).requires_grad_()
    (slope,) = torch.autograd.grad(elementwise(sp.gammaln, a), a)
    assert_close(slope, sp.digamma(x), 1e-6)


def test_gradient_with_broadcasting_under_vmap():
    a, b = (torch.rand(shape).add(0.5).requires_grad_() for shape in [(3, 4), (2, 1)])
    weights = torch.randn(4, 2, 3)
    found = vmap(lambda a: elementwise(sp.xlogy, a, b), 1)(a)
    exact = torch.xlogy(a.T[:, None], b)
    assert_close(found, exact)
    slopes = [torch.autograd.grad((y * weights).sum(), (a, b)) for y in (found, exact)]
    for ours, torchs in zip(*slopes, strict=True):
        assert_close(ours, torchs, 1e-7, 1e-8)


def test_an_infinite_input_has_no_gradient():
    low, high = t([-np.inf, 0]).requires_grad_(), t([0, np.inf]).requires_grad_()
    elementwise(special.log_between, low, high).sum().backward()
    assert_close(low.grad, [0, -2 * stats.norm.pdf(0)], 1e-7)
    assert_close(high.grad, [2 * stats.norm.pdf(0), 0], 1e-7)


@pytest.mark.parametrize("depth", [0, 1, 2])
def test_the_whole_batch_is_visible_at_any_depth(depth):
    x, seen = torch.arange(24.0).reshape(2, 3, 4), []

    def look(part):
        seen.extend([whole_batch(part), anywhere(part == 23), anywhere(part > 23)])
        return part

    for _ in range(depth):
        look = vmap(look)
    look(x)
    assert torch.equal(seen[0], x.reshape(-1, *x.shape[depth:]))
    assert seen[1:] == [True, False]
