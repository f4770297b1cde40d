"""Small factorisations, triangular solves and running totals, as calls of `c/routines.h`."""

import math
from collections.abc import Sequence

import numpy as np
import torch

from cfpp.compiling.loops import Array, Load, Loops, NoRule, Routine, constant, packed_array

_MAX_SIZE = 64  # of a matrix. Beyond it, LAPACK gains more than a call into torch costs.
RUNNING = {
    "cumsum": "x[k] + last",
    "cumprod": "x[k] * last",
    "logcumsumexp": "log_add_exp(x[k], last)",
}


def _copy(loops: Loops, array: Array, shape: Sequence[int]) -> Array:
    return loops.store(packed_array(shape), array)


def _each(array: Array, block: int) -> Load:
    """A packed array as blocks of this many numbers."""
    assert array.load
    return array.load._replace(strides=(block,))


def _sizes(*sizes: int) -> Load:
    """Sizes are passed in, so that other data can use the same code."""
    return _each(constant(torch.tensor(sizes)), 0)


def transposed(matrices: Array) -> Array:
    rank = len(matrices.shape)
    shape = (*matrices.shape[:-2], matrices.shape[-1], matrices.shape[-2])
    return matrices.spread(shape, [*range(rank - 2), rank - 1, rank - 2])


def cholesky(loops: Loops, matrices: Array) -> tuple[Array, Array]:
    """The lower factors, and for each a number that is 0 unless the factorisation failed."""
    *batch, size, _ = matrices.shape
    if size > _MAX_SIZE:
        raise NoRule
    factors, failures = _copy(loops, matrices, matrices.shape), packed_array(batch)
    loads = [_each(factors, size**2), _each(failures, 1), _sizes(size)]
    loops.steps.append(Routine("*{1} = cholesky({0}, *{2});", loads, math.prod(batch)))
    return factors, failures


def solve_triangular(
    loops: Loops, a: Array, b: Array, is_upper: bool, has_unit_diagonal: bool = False
) -> Array:
    """The `x` for which `a @ x` is `b`. Their leading axes broadcast."""
    batch, (size, columns) = np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), b.shape[-2:]
    if size > _MAX_SIZE:
        raise NoRule
    x, a = _copy(loops, b, (*batch, size, columns)), _copy(loops, a, (*batch, size, size))
    options = _sizes(size, columns, is_upper, has_unit_diagonal)
    code = "solve_triangular({0}, {1}, {2}[0], {2}[1], {2}[2], {2}[3]);"
    loads = [_each(x, size * columns), _each(a, size**2), options]
    loops.steps.append(Routine(code, loads, math.prod(batch)))
    return x


def running(loops: Loops, name: str, array: Array, axis: int) -> Array:
    """One of `RUNNING`, along an axis."""
    # With that axis first, each slice is made from the one before it, in one long loop.
    rank, length = len(array.shape), array.shape[axis]
    order = [axis, *(a for a in range(rank) if a != axis)]
    shape = [array.shape[a] for a in order]
    totals = _copy(loops, array.spread(shape, [order.index(a) for a in range(rank)]), shape)
    count = math.prod(shape)
    code = (
        "double *x = {0}; int64_t width = {1}[0], count = {1}[1];\n"
        "for (int64_t k = width; k < count; k++) {{ double last = x[k - width]; "
        f"x[k] = {RUNNING[name]}; }}}}"
    )
    loops.steps.append(Routine(code, [_each(totals, 0), _sizes(count // length, count)], 1))
    return totals.spread(array.shape, order)
