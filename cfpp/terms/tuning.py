"""Fitting the lengths and variances of kernels as points, by the marginal likelihood.

The rows are cut into batches that are small enough for an exact Gaussian process, and the batches'
marginal likelihoods are added. So the cost does not grow with the table. A likelihood that is not
normal is stood in for by one normal pseudo-observation for each row and predictor, which is updated
as tuning goes on (conjugate-computation variational inference; Khan and Lin 2017).
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.terms.expectations import expected
from cfpp.terms.families import Family
from cfpp.terms.hyperparameters import Hyperparameters, LatentPredictor, PseudoObservations
from cfpp.terms.kernel import Kernel

_BATCH, _BATCHES = 800, 8
MOST_ROWS = _BATCH * _BATCHES
_STEPS, _STEPS_PER_BATCH = 110, 25
_RATE = 0.1
_MEMORIES = 0.8, 0.99  # Adam's, of the gradient and of its square
# The share of the steps for which a spread is kept simple, lest it take the mean's bends for noise.
_SPREAD_WAITS = 0.6
_LONGEST_MOVE = 1.0  # of a predictor on a log or logit scale, in one visit to its batch
_PRECISIONS = 1e-6, 1e6  # the range of a pseudo-observation's, in units of its predictor's scale


class Tuned(NamedTuple):
    """Each predictor's kernels, and the pseudo-observations, over (rows, predictors)."""

    kernels: list[list[Kernel]]
    precisions: Tensor
    values: Tensor  # less the prior mean


def tuning_order(gates: Tensor) -> Tensor:
    """Rows in a random order, in which those of a small arm come early, and so together."""
    is_open = (gates.abs() > 1e-9).double()
    rarity = (is_open / is_open.sum(0).clamp(min=1)).amax(1)
    waits = torch.empty_like(rarity).exponential_(generator=torch.Generator().manual_seed(0))
    return (waits / rarity).argsort()


def _batches(predictors: Sequence[LatentPredictor]) -> list[Tensor]:
    """Runs of the rows. Each is sorted by arm, so that an arm's part is one block of its matrix."""
    kernel, inputs = next(process for predictor in predictors for process in predictor.processes)
    arms = (kernel.gates_at(inputs).abs() > 1e-9).unique(dim=0, return_inverse=True)[1]
    runs = torch.arange(len(arms)).tensor_split(math.ceil(len(arms) / _BATCH))
    return [rows[arms[rows].argsort(stable=True)] for rows in runs]


class _Adam:
    """Steps uphill on some tensors. `torch.optim` would take seconds to import torch's compiler."""

    def __init__(self, leaves: Sequence[Tensor]) -> None:
        self.leaves, self.steps = leaves, 0
        self.moments = [(torch.zeros_like(leaf), torch.zeros_like(leaf)) for leaf in leaves]

    def step(self, rate: float) -> None:
        self.steps += 1
        first_memory, second_memory = _MEMORIES
        for leaf, (first, second) in zip(self.leaves, self.moments, strict=True):
            assert leaf.grad is not None
            first.lerp_(leaf.grad, 1 - first_memory)
            second.lerp_(leaf.grad.square(), 1 - second_memory)
            size = (second / (1 - second_memory**self.steps)).sqrt() + 1e-8
            leaf.data += rate * first / (1 - first_memory**self.steps) / size
            leaf.grad = None


def _pseudo_observations(
    family: Family, y: Tensor, means: Tensor, variances: Tensor, k: int, scale: float
) -> tuple[Tensor, Tensor]:
    """The precisions and values that stand in for the likelihood, as predictor `k` sees it."""
    low, high = (end / scale**2 for end in _PRECISIONS)
    if k == 0 and (location := family.location(y)) is not None:
        # The secant of the score is never negative, as the curvature is for an outlier.
        gaps = ((location - means[:, 0]).square() + variances[:, 0] + 1 / high).sqrt()
        means, variances = means.clone(), variances.clone()
        means[:, 0], variances[:, 0] = location - gaps, 0.0
        gradient = expected(family, y, means, variances.sqrt().diag_embed(), ()).gradient
        return (gradient[:, 0] / gaps).clamp(low, high), location
    _, gradient, curvature = expected(family, y, means, variances.sqrt().diag_embed(), [k])
    # A floor in proportion to the gradient keeps a row that is far from its optimum finite.
    precisions = curvature[:, 0, k].maximum(gradient[:, k].abs() / 50).clamp(low, high)
    return precisions, means[:, k] + gradient[:, k] / precisions


def _dispersion(gaps: Tensor, means: Tensor, variances: Tensor, seen: PseudoObservations) -> float:
    """How many times a normal likelihood overstates what the rows say of a log spread.

    With skewed or heavy-tailed noise, a flexible spread would otherwise swell around single rows,
    and the mean would then ignore them. `gaps` are mean squared residuals. The spread has these
    `means` and `variances`, from which each row's own pseudo-observation is taken out.
    """
    leverages = (variances * seen.precisions).clamp(max=0.9)
    log_spreads = means - leverages / (1 - leverages) * (seen.values - means)
    ratios = (gaps.log() - 2 * log_spreads).softmax(0) * len(gaps)
    return max(float(ratios.var()) / 2, 1.0)


def tune(family: Family, y: Tensor, predictors: Sequence[LatentPredictor]) -> Tuned:
    """For at most `MOST_ROWS` rows, which are taken into batches in the order that they have."""
    batches, learned = _batches(predictors), list(map(Hyperparameters, predictors))
    optimisers = [_Adam(hyperparameters.leaves) for hyperparameters in learned]
    prior_means = torch.stack([predictor.mean for predictor in predictors], 1)
    means, location = prior_means.clone(), family.location(y)
    is_shifted = location is not None
    variances, precisions, values = (torch.zeros_like(means) for _ in range(3))
    dispersions = torch.ones(len(batches), len(predictors))
    steps = _STEPS + _STEPS_PER_BATCH * len(batches)
    for step in range(steps):
        rows, dispersion = batches[step % len(batches)], dispersions[step % len(batches)]
        for k, (hyperparameters, optimiser) in enumerate(zip(learned, optimisers, strict=True)):
            scale = predictors[k].scale
            precisions[rows, k], targets = _pseudo_observations(
                family, y[rows], means[rows], variances[rows], k, scale
            )
            values[rows, k] = targets - prior_means[rows, k]
            seen = PseudoObservations(rows, precisions[rows, k] / dispersion[k], values[rows, k])
            if not optimiser.leaves or (is_shifted and k and step < _SPREAD_WAITS * steps):
                shifts, spreads = hyperparameters.linear_posterior(seen)
            else:
                if optimiser.steps == 0:
                    for kernel in hyperparameters.kernels:
                        kernel.point_uphill(seen, scale)
                shifts, spreads = hyperparameters.posterior(seen)
                log_prior = hyperparameters.log_prior(precisions[:, k] / dispersion[k])
                (log_prior / len(batches)).backward()
                optimiser.step(_RATE * min(1, 4 * (1 - step / steps)))
            moves = prior_means[rows, k] + shifts - means[rows, k]
            if k or not is_shifted:  # Newton's step may overshoot on a log or logit scale
                moves = moves.clamp(-_LONGEST_MOVE, _LONGEST_MOVE)
                spreads = spreads.clamp(max=4 * _LONGEST_MOVE**2)
            means[rows, k] += moves
            variances[rows, k] = spreads
            if location is not None and k == 1 and optimiser.leaves and family.name != "student":
                gaps = (location[rows] - means[rows, 0]).square() + variances[rows, 0]
                dispersion[k] = _dispersion(
                    gaps, prior_means[rows, k] + shifts, spreads, seen._replace(values=targets)
                )
    with torch.no_grad():
        kernels = [
            [
                kernel.final(precisions[:, k], float(dispersions[:, k].mean()), len(batches))
                for kernel in h.kernels
            ]
            for k, h in enumerate(learned)
        ]
    return Tuned(kernels, precisions, values)
