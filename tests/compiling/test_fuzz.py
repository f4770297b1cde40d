"""Random programs give the same when compiled as in torch.

Rounding must not hide a fault or look like one. So each program is made of operators that are
exact, and functions that round are applied only to what those give.
"""

import mpmath
import numpy as np
import pytest
import torch
import torch.nn.functional as F

from tests.compiling.test_compiling import BINARY, EDGES, UNARY, compiled

pytestmark = pytest.mark.usefixtures("each_compiler")

SHAPE = 3, 37
ORDER = torch.arange(37) * 5 % 37
EXACT = [
    *(torch.add, torch.sub, torch.mul, torch.div),
    lambda a, b: torch.where(a < b, -a, b),
    lambda a, b: a.floor() * (b > 0),
    lambda a, b: a * -0.0,
    lambda a, b: (a.nan_to_num(0.0).clamp(-9, 9).long() * -3).double(),
    lambda a, b: a[:, ORDER] + b[:1],
    lambda a, b: a.flip(0).roll(3, 1),
    lambda a, b: F.pad(a[:, 2:], (1, 1), value=2.5),
    lambda a, b: torch.cat([a[:2], b.T.contiguous().T[2:]]),
    lambda a, b: a.gather(0, b.argmax(0, True).expand(SHAPE)),
    lambda a, b: a.scatter(1, b.argmin(1, True), b[:, :1]),
    lambda a, b: a.T.reshape(SHAPE).triu(2),
]
ROUNDING = [*(lambda a, b, f=f: f(a) for f in UNARY.values()), *BINARY, torch.atan2]


def inputs(rng):
    """Ordinary numbers, with awkward ones among them."""
    numbers = np.where(rng.random((2, *SHAPE)) < 0.3, rng.choice(EDGES, (2, *SHAPE)), 0)
    return list(torch.tensor(np.where(numbers == 0, rng.normal(0, 3, numbers.shape), numbers)))


def program(seed):
    def run(*given):
        rng, values = np.random.default_rng(seed), list(given)

        def applied(functions):
            a, b = (values[i] for i in rng.integers(len(values), size=2))
            return functions[rng.integers(len(functions))](a, b)

        for _ in range(14):
            values.append(applied(EXACT))
        return [applied(ROUNDING) for _ in range(10)]

    return run


@pytest.mark.parametrize("seed", range(8))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    run = compiled(program(seed), *inputs(rng))
    for given in (inputs(rng) for _ in range(5)):
        expected = program(seed)(*given)
        torch.testing.assert_close(run(*given), expected, rtol=1e-11, atol=1e-13, equal_nan=True)


def test_the_gamma_functions_beside_their_poles():
    """Torch's own `digamma` loses digits there."""
    near = torch.tensor(
        [s * 10.0**-k - n for s in (1, -1) for k in range(1, 14) for n in (0, 1, 7)],
        dtype=torch.float64,
    )
    x = torch.cat([near, torch.linspace(-30.3, 30, 500).double()])
    value, slope = compiled(lambda x: [x.lgamma(), x.digamma()], x + 1)(x)
    for result, exact in (value, lambda x: mpmath.loggamma(x).real), (slope, mpmath.digamma):
        np.testing.assert_allclose(result, [float(exact(a)) for a in x.tolist()], 1e-12, 1e-13)
