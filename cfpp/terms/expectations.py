"""A row's log likelihood and its derivatives, averaged over normal linear predictors."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import torch
from scipy import stats
from torch import Tensor

from cfpp.terms.families import Family

_LEAST_NODES = 32


class Expected(NamedTuple):
    """Over (rows,), (rows, predictors) and (rows, some predictors, predictors)."""

    log_likelihood: Tensor
    gradient: Tensor
    curvature: Tensor  # minus the second derivatives


@cache
def _nodes(count: int) -> Tensor:
    """Evenly spread points whose mean, covariance and skew are exactly a standard normal's."""
    size = max(_LEAST_NODES, 2 ** (4 * count).bit_length()) // 2
    grid = stats.qmc.Sobol(count, scramble=False).random(size) + 0.5 / size
    grid[:, 0] = (1 + grid[:, 0]) / 2  # the mirror image supplies the other half
    half = torch.special.ndtri(torch.from_numpy(grid))
    root = torch.linalg.cholesky(half.T @ half / size)
    half = torch.linalg.solve_triangular(root.T, half, upper=True, left=False)
    return torch.cat([half, -half])


def expected(
    family: Family, y: Tensor, means: Tensor, roots: Tensor, curvature_of: Sequence[int]
) -> Expected:
    """For predictors with these `means`, and with Cholesky factors `roots` of their covariance."""
    nodes = _nodes(means.shape[1])
    points = means[:, None, :] + nodes @ roots.mT
    with torch.enable_grad():
        predictors = [part.clone().requires_grad_() for part in points.unbind(-1)]
        values = family.log_likelihood(predictors, y[:, None].expand(points.shape[:2]))
        slopes = torch.autograd.grad(values.sum(), predictors, create_graph=True)
        bends = [
            torch.autograd.grad(
                slopes[k].sum(), predictors, retain_graph=True, materialize_grads=True
            )
            for k in curvature_of
        ]

    def averaged(parts: Sequence[Tensor]) -> Tensor:
        return torch.stack([part.detach().mean(1) for part in parts], 1)

    curvature = [-averaged(row) for row in bends]
    stacked = torch.stack(curvature, 1) if curvature else means.new_zeros(len(y), 0, 0)
    return Expected(values.detach().mean(1), averaged(slopes), stacked)
