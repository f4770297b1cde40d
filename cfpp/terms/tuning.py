"""Fitting the lengths and variances of kernels as points, by the marginal likelihood.

The rows are cut into batches that are small enough for an exact Gaussian process, and the batches'
marginal likelihoods are added. So the cost does not grow with the table. A likelihood that is not
normal is stood in for by one normal pseudo-observation for each row and predictor, which is updated
as tuning goes on (conjugate-computation variational inference; Khan and Lin 2017).
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.terms.expectations import expected
from cfpp.terms.families import Family
from cfpp.terms.kernel import Correlations, Kernel

_BATCH, _BATCHES = 800, 8
MOST_ROWS = _BATCH * _BATCHES
_STEPS, _STEPS_PER_BATCH = 100, 20
_RATE = 0.15
_POOLING = 1.0  # the prior sd of log lengths about their part's mean
_VAGUE = 1.5  # that of the mean itself, and of log amplitudes, about where they start
_LONGEST_MOVE = 1.0  # of a predictor on a log or logit scale, in one visit to its batch
_PRECISIONS = 1e-6, 1e6  # the range of a pseudo-observation's, in units of its predictor's scale


class Penalised(NamedTuple):
    """Features with normal weights of unknown sd: one set for each of `codes`, or one for all."""

    features: Tensor
    codes: Tensor | None = None


@dataclass(frozen=True)
class LatentPredictor:
    """A linear predictor's prior at the rows that are used for tuning."""

    scale: float
    mean: Tensor
    features: Tensor  # whose weights are standard normal
    processes: Sequence[tuple[Kernel, Tensor]] = ()  # each with its inputs
    penalised: Sequence[Penalised] = ()


class Tuned(NamedTuple):
    """Each predictor's kernels, and the pseudo-observations, over (rows, predictors)."""

    kernels: list[list[Kernel]]
    precisions: Tensor
    targets: Tensor  # less the prior mean


def tuning_order(gates: Tensor, generator: torch.Generator) -> Tensor:
    """Rows in a random order, in which those of a small arm come early, and so together."""
    is_open = (gates.abs() > 1e-9).double()
    rarity = (is_open / is_open.sum(0).clamp(min=1)).amax(1)
    return (torch.empty_like(rarity).exponential_(generator=generator) / rarity).argsort()


class _Part(NamedTuple):
    """One part of a kernel, in the `run` of a batch's rows outside which its gate is 0."""

    run: slice
    gates: Tensor | None  # the products of the rows' gates, unless all are 1
    rows: Tensor  # in units of its lengths
    variances: Tensor
    correlations: Correlations


def _batches(predictors: Sequence[LatentPredictor]) -> list[Tensor]:
    """Runs of the rows. Each is sorted by arm, so that an arm's part is one block of its matrix."""
    kernel, inputs = next(process for predictor in predictors for process in predictor.processes)
    is_open = torch.stack([gate.abs() > 1e-9 for gate, _ in kernel.parts(inputs)], 1)
    arms = is_open.unique(dim=0, return_inverse=True)[1]
    runs = torch.arange(len(arms)).tensor_split(math.ceil(len(arms) / _BATCH))
    return [rows[arms[rows].argsort(stable=True)] for rows in runs]


class _Hyperparameters:
    """One predictor's kernels and penalties, as logs of their ratios to where they start."""

    def __init__(self, predictor: LatentPredictor) -> None:
        self.predictor = predictor
        kernels = [kernel for kernel, _ in predictor.processes]
        self.lengths = [torch.zeros_like(k.inverse_lengths, requires_grad=True) for k in kernels]
        self.amplitudes = [torch.zeros_like(k.variances, requires_grad=True) for k in kernels]
        self.sds = torch.zeros(len(predictor.penalised), dtype=torch.float64, requires_grad=True)

    def kernels(self) -> list[Kernel]:
        parts = zip(self.predictor.processes, self.lengths, self.amplitudes, strict=True)
        return [
            replace(
                kernel,
                inverse_lengths=kernel.inverse_lengths * (-lengths).exp(),
                variances=kernel.variances * (2 * amplitudes).exp(),
            )
            for (kernel, _), lengths, amplitudes in parts
        ]

    def log_prior(self) -> Tensor:
        squares = (self.sds / _VAGUE).square().sum()
        parts = zip(self.predictor.processes, self.lengths, self.amplitudes, strict=True)
        for (kernel, _), lengths, amplitudes in parts:
            is_read = kernel.inverse_lengths > 0
            means = (lengths * is_read).sum(1, True) / is_read.sum(1, True).clamp(min=1)
            squares = squares + ((lengths - means) * is_read / _POOLING).square().sum()
            squares = squares + (means.square().sum() + amplitudes.square().sum()) / _VAGUE**2
        return -squares / 2

    def _features(self, rows: Tensor, kernels: Sequence[Kernel]) -> Tensor:
        """All that is linear in standard normal weights."""
        predictor, features = self.predictor, [self.predictor.features[rows]]
        for kernel, (_, inputs) in zip(kernels, predictor.processes, strict=True):
            features.append(kernel.linear_features(inputs[rows]))
        for (shapes, codes), log_sd in zip(predictor.penalised, self.sds, strict=True):
            shapes = shapes[rows] * predictor.scale / 2 * log_sd.exp()
            features.append(
                shapes if codes is None else shapes * (codes[rows, None] == codes[rows].unique())
            )
        return torch.cat(features, 1)

    def _parts(self, rows: Tensor, kernels: Sequence[Kernel]) -> Iterator[_Part]:
        for kernel, (_, inputs) in zip(kernels, self.predictor.processes, strict=True):
            for (gate, scaled), variances in zip(
                kernel.parts(inputs[rows]), kernel.variances, strict=True
            ):
                places = (gate.abs() > 1e-9).nonzero()[:, 0]
                if not len(places):
                    continue
                run = slice(int(places[0]), int(places[-1]) + 1)
                is_plain = bool(((gate[run] - 1).abs() < 1e-9).all())
                gates = None if is_plain else gate[run].outer(gate[run])
                correlations = Correlations.between(*[scaled[run].detach()] * 2)
                yield _Part(run, gates, scaled[run], variances[:2], correlations)

    def condition(self, rows: Tensor, precisions: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The posterior mean and variance at these rows, given their pseudo-observations.

        It also adds the gradient of their log marginal likelihood to the hyperparameters.
        """
        kernels = self.kernels()
        features, parts = self._features(rows, kernels), list(self._parts(rows, kernels))
        if not features.requires_grad:
            precision = torch.eye(features.shape[1]) + features.T * precisions @ features
            gains = torch.linalg.solve(precision, features.T).T
            return gains @ (features.T @ (precisions * targets)), (gains * features).sum(1)
        with torch.no_grad():
            covariance, roots = features @ features.T, precisions.sqrt()
            for part in parts:
                of_part = part.correlations.covariance(part.variances)
                covariance[part.run, part.run] += (
                    of_part if part.gates is None else of_part * part.gates
                )
            covariance.mul_(roots).mul_(roots[:, None]).diagonal().add_(1)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance.T)).T
            variances = (1 - inverse.diagonal()).clamp(min=0) / precisions
            solved = inverse.mul_(roots).mul_(roots[:, None]) @ targets
            slopes = inverse.addr_(solved, solved, beta=-0.5, alpha=0.5)  # in the covariance
            tensors, gradients = [features], [2 * slopes @ features]
            for part in parts:
                of_part = slopes[part.run, part.run]
                of_part = of_part.contiguous() if part.gates is None else of_part * part.gates
                tensors += [part.rows, part.variances]
                gradients += part.correlations.gradients(part.rows, part.variances, of_part)
        torch.autograd.backward(tensors, gradients)
        return targets - solved / precisions, variances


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


def tune(family: Family, y: Tensor, predictors: Sequence[LatentPredictor]) -> Tuned:
    """For at most `MOST_ROWS` rows, which are taken into batches in the order that they have."""
    batches = _batches(predictors)
    learned = [_Hyperparameters(predictor) for predictor in predictors]
    leaves = [leaf for h in learned for leaf in (*h.lengths, *h.amplitudes, h.sds)]
    moments = [(torch.zeros_like(leaf), torch.zeros_like(leaf)) for leaf in leaves]
    prior_means = torch.stack([predictor.mean for predictor in predictors], 1)
    means = prior_means.clone()
    variances, precisions, targets = (torch.zeros_like(means) for _ in range(3))
    steps = _STEPS + _STEPS_PER_BATCH * len(batches)
    for step in range(steps):
        rows = batches[step % len(batches)]
        for k, (predictor, hyperparameters) in enumerate(zip(predictors, learned, strict=True)):
            precisions[rows, k], values = _pseudo_observations(
                family, y[rows], means[rows], variances[rows], k, predictor.scale
            )
            targets[rows, k] = values - prior_means[rows, k]
            shifts, spread = hyperparameters.condition(rows, precisions[rows, k], targets[rows, k])
            moves = prior_means[rows, k] + shifts - means[rows, k]
            if k or family.location(y[:1]) is None:
                moves = moves.clamp(-_LONGEST_MOVE, _LONGEST_MOVE)
                spread = spread.clamp(max=4 * _LONGEST_MOVE**2)
            means[rows, k] += moves
            variances[rows, k] = spread
            (hyperparameters.log_prior() / len(batches)).backward()
        _adam_step(leaves, moments, step, _RATE * min(1, 2.5 * (1 - step / steps)))
    with torch.no_grad():
        return Tuned([h.kernels() for h in learned], precisions, targets)


def _adam_step(
    leaves: Sequence[Tensor], moments: Sequence[tuple[Tensor, Tensor]], step: int, rate: float
) -> None:
    """Uphill. `torch.optim` would import torch's compiler, which takes seconds."""
    with torch.no_grad():
        for leaf, (first, second) in zip(leaves, moments, strict=True):
            assert leaf.grad is not None
            first.lerp_(leaf.grad, 0.2)
            second.lerp_(leaf.grad.square(), 0.05)
            size = (second / (1 - 0.95 ** (step + 1))).sqrt() + 1e-8
            leaf += rate * first / (1 - 0.8 ** (step + 1)) / size
            leaf.grad = None
