"""The special functions in C, against SciPy and against differences of their own values."""

import numpy as np
import pytest
import torch
from scipy import special as sp

from cfpp.compiling import unbatched
from cfpp.compiling.compiled import Compiled
from cfpp.compiling.formulas import EXACT
from cfpp.noise import special
from tests.compiling.test_compiling import compiled

pytestmark = pytest.mark.usefixtures("each_compiler")

RNG, N = np.random.default_rng(0), 2000
POSITIVE = np.r_[np.exp(RNG.normal(0, 2, N - 200)), 10 ** RNG.uniform(-100, 100, 200)]
REAL, NORMAL = POSITIVE * RNG.choice([-1, 1], N), RNG.normal(0, 2, N)
SCORES = RNG.normal(0, 1, N) * RNG.choice([1, 4, 60], N)
SHAPES = np.exp(RNG.uniform(-4, 11, N))
GAMMAS = SHAPES * np.exp(SCORES / np.sqrt(1 + SHAPES))
UPPER = np.where(RNG.random(N) < 0.2, np.inf, SCORES + 0.05 + np.exp(RNG.normal(-1, 2, N)))
ARGUMENTS = {
    sp.ndtr: [NORMAL],
    sp.ndtri: [sp.ndtr(-abs(NORMAL))],
    sp.log_ndtr: [SCORES],
    special.from_tails: [sp.log_ndtr(SCORES), sp.log_ndtr(-SCORES)],
    special.log_between: [SCORES, UPPER],
    special.truncated_normal: [SCORES, UPPER, NORMAL],
    special.gamma_score: [GAMMAS, SHAPES],
    special.inverse_gamma_score: [1 / GAMMAS, SHAPES],
    special.student_score: [REAL, SHAPES],
    special.exponential_score: [REAL],
    special.exponential_quantile: [SCORES],
    special.gumbel_score: [SCORES],
    special.half_normal_score: [SCORES],
    special.half_cauchy_score: [REAL],
    **{law[0]: [REAL] for law in (special.laplace, special.logistic, special.cauchy)},
}


def value_and_slopes(function):
    def run(*inputs):
        inputs = [x.detach().requires_grad_() for x in inputs]
        value = unbatched.elementwise(function, *inputs)
        return [value.detach(), *torch.autograd.grad(value.sum(), inputs)]

    return run


def test_every_function_with_a_form_in_c_is_tested():
    assert {unbatched._FUNCTIONS[number] for number in EXACT} == ARGUMENTS.keys()


@pytest.mark.parametrize("function", ARGUMENTS, ids=lambda f: f.__name__)
def test_values_and_slopes(function):
    inputs = [*map(torch.tensor, ARGUMENTS[function])]
    program = Compiled(value_and_slopes(function), inputs)
    (value, *slopes), (exact, *differences) = (
        program.runner()(*inputs),
        value_and_slopes(function)(*inputs),
    )
    assert not program.foreign
    np.testing.assert_allclose(value, exact, rtol=1e-9, atol=1e-10)
    for x, slope, difference in zip(inputs, slopes, differences, strict=True):
        # A difference over a relative step of 1e-6 has the value's rounding, magnified.
        slack = 1e-4 * difference.abs() + 1e-6 * (1 + exact.abs()) / x.abs()
        assert not (abs(slope - difference) > slack)[exact.abs() < 1e5].any()


def test_huge_shapes():
    """Both laws are then all but normal, with Cornish and Fisher's first correction."""
    z, shape = torch.tensor(NORMAL), torch.tensor(10 ** RNG.uniform(5.5, 13, N))
    gamma, student = shape + z * shape.sqrt() + (z**2 - 1) / 3, z + (z**3 + z) / (4 * shape)
    for function, x in (special.gamma_score, gamma), (special.student_score, student):
        score = compiled(lambda *a, f=function: [unbatched.elementwise(f, *a)], x, shape)(x, shape)
        assert (abs(score[0] - z) < 1e-8 + (1 + abs(z) ** 3) / shape / 4).all()


@pytest.mark.parametrize("name", ["exp", "expm1", "log", "log1p", "tanh"])
def test_elementary_functions_keep_their_digits(name):
    function = getattr(torch, name)
    x = torch.tensor(np.r_[REAL, RNG.uniform(-750, 750, N), 10 ** RNG.uniform(-323, 308, N)])
    result = compiled(lambda x: [function(x)], x)(x)
    torch.testing.assert_close(result, [function(x)], rtol=1e-15, atol=1e-323, equal_nan=True)
