"""What tuning learns of one linear predictor's prior, with the gradient of the objective in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.terms.kernel import Correlations, Kernel

_POOLING = 1.0  # the prior sd of log lengths about their part's mean
_VAGUE = 1.5  # that of the mean itself, and of log amplitudes, about where they start
_TURN = 0.5  # a unit step in a direction's slope, over the inverse length that it starts with
_OCCAM = 1.5  # above 1, so that an index must explain more than lengths alone could
# The prior variance that is left for a column's slope, over that slope's sampling variance: in a
# part whose direction the data has settled, and in any part.
_DOUBT_IN_DIRECTION, _DOUBT = 12.0, 0.15
# In a part with an index: a column's own inverse length over its slope in the index, and the least
# variance of the Matérn kernel over that of the smooth one.
_DEPARTURE, _ROUGH_SHARE = 0.7, 0.2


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


class PseudoObservations(NamedTuple):
    """Normal observations of a predictor, less its prior mean, that stand in for a likelihood."""

    rows: Tensor
    precisions: Tensor
    values: Tensor


class _Part(NamedTuple):
    """One part of a kernel, in the `run` of a batch's rows outside which its gate is 0."""

    run: slice
    gates: Tensor | None  # the products of the rows' gates, unless all are 1
    rows: Tensor  # in units of its lengths
    variances: Tensor
    correlations: Correlations


class _LearnedKernel:
    """A kernel's directions, and its lengths and amplitudes as logs of ratios to their start."""

    def __init__(self, start: Kernel, inputs: Tensor) -> None:
        self.start, self.inputs = start, inputs
        self.is_read, self.squared_gates = start.inverse_lengths > 0, start.gates_at(inputs) ** 2
        self.lengths = torch.zeros_like(start.inverse_lengths, requires_grad=True)
        self.directions = torch.zeros_like(start.directions, requires_grad=True)
        self.amplitudes = torch.zeros_like(start.variances, requires_grad=True)

    def point_uphill(self, seen: PseudoObservations, scale: float) -> None:
        """Start each direction along the slope of a ridge regression. At 0 it could not move."""
        for k, (gate, scaled) in enumerate(self.start.parts(self.inputs[seen.rows])):
            x = torch.cat([scaled[:, :-1], torch.ones(len(gate), 1)], 1) * gate[:, None]
            precision = x.T * seen.precisions @ x + torch.eye(x.shape[1]) / scale**2
            slopes = torch.linalg.solve(precision, x.T @ (seen.precisions * seen.values))[:-1]
            self.directions.data[k] = (
                slopes / slopes.square().mean().sqrt().clamp(min=1e-300) / _TURN
            )

    def kernel(self) -> Kernel:
        start, has_several = self.start, self.is_read.sum(1, keepdim=True) > 1
        return replace(
            start,
            inverse_lengths=start.inverse_lengths * (-self.lengths).exp(),
            directions=_TURN * start.inverse_lengths * has_several * self.directions,
            variances=start.variances * (2 * self.amplitudes).exp(),
        )

    def _direction_precisions(self, kernel: Kernel, precisions: Tensor) -> Tensor:
        """For each part, about the precision that the rows give each slope of its direction."""
        variance_of_slope = 3 * kernel.variances[:, 0] + kernel.variances[:, 1]
        return variance_of_slope * (precisions @ self.squared_gates)

    def log_prior(self, precisions: Tensor) -> Tensor:
        """With the Occam factor of the directions, which as points would otherwise fit noise."""
        counts, kernel = self.is_read.sum(1), self.kernel()
        means = (self.lengths * self.is_read).sum(1) / counts.clamp(min=1)
        squares = ((self.lengths - means[:, None]) * self.is_read / _POOLING).square().sum()
        squares = squares + (means.square().sum() + self.amplitudes.square().sum()) / _VAGUE**2
        signal = kernel.directions.square().sum(1) * self._direction_precisions(kernel, precisions)
        return -(squares + _OCCAM * (counts * signal.log1p()).sum()) / 2

    def final(self, precisions: Tensor, dispersion: float, batches: int) -> Kernel:
        """With lengths short enough for the posterior to allow for tuning's own errors.

        Those are a direction that is a little off, a column that was wrongly ignored, and bends
        away from an index that the table shows and one of its `batches` does not. If the likelihood
        overstates its precision by a `dispersion`, the prior is made as much tighter.
        """
        kernel = self.kernel()
        precision = self._direction_precisions(kernel, precisions / dispersion).clamp(min=1)
        signal = kernel.directions.square().sum(1) * precision
        is_settled, unseen = signal / (1 + signal), 1 - 1 / batches
        errors = (_DOUBT + _DOUBT_IN_DIRECTION * is_settled) / precision
        squares = kernel.inverse_lengths**2 + errors[:, None] * self.is_read
        squares = squares + unseen * (_DEPARTURE * kernel.directions) ** 2
        rough, smooth = kernel.variances.unbind(1)
        rough = rough.maximum(_ROUGH_SHARE * unseen * is_settled * smooth)
        variances = torch.stack([rough, smooth], 1) / dispersion
        return replace(kernel, inverse_lengths=squares.sqrt(), variances=variances)

    def parts(self, rows: Tensor) -> Iterator[_Part]:
        kernel = self.kernel()
        for k, (gate, scaled) in enumerate(kernel.parts(self.inputs[rows])):
            if len(places := (gate.abs() > 1e-9).nonzero()):
                run = slice(int(places[0]), int(places[-1]) + 1)
                is_plain = bool(((gate[run] - 1).abs() < 1e-9).all())
                gates = None if is_plain else gate[run].outer(gate[run])
                correlations = Correlations.between(scaled[run].detach(), scaled[run].detach())
                yield _Part(run, gates, scaled[run], kernel.variances[k], correlations)


class Hyperparameters:
    """One predictor's kernels, and the log sds of its penalised terms."""

    def __init__(self, predictor: LatentPredictor) -> None:
        self.predictor = predictor
        self.kernels = [
            _LearnedKernel(k.untuned(predictor.scale), x) for k, x in predictor.processes
        ]
        self.sds = torch.zeros(len(predictor.penalised), requires_grad=True)
        self.leaves = [x for k in self.kernels for x in (k.lengths, k.directions, k.amplitudes)]
        self.leaves += [self.sds] if predictor.penalised else []

    def log_prior(self, precisions: Tensor) -> Tensor:
        """`precisions` are those of all the rows' pseudo-observations."""
        of_sds = -(self.sds / _VAGUE).square().sum() / 2
        return sum((kernel.log_prior(precisions) for kernel in self.kernels), of_sds)

    def _features(self, rows: Tensor) -> Tensor:
        """All that is linear in standard normal weights."""
        predictor, features = self.predictor, [self.predictor.features[rows]]
        for (shapes, codes), log_sd in zip(predictor.penalised, self.sds, strict=True):
            shapes = shapes[rows] * predictor.scale / 2 * log_sd.exp()
            if codes is not None:
                shapes = shapes * (codes[rows, None] == codes[rows].unique())
            features.append(shapes)
        return torch.cat(features, 1)

    def linear_posterior(self, seen: PseudoObservations) -> tuple[Tensor, Tensor]:
        """The mean and variance at these rows, if the predictor had its fixed features alone."""
        features = self.predictor.features[seen.rows]
        precision = torch.eye(features.shape[1]) + features.T * seen.precisions @ features
        gains = torch.linalg.solve(precision, features.T).T
        return gains @ (features.T @ (seen.precisions * seen.values)), (gains * features).sum(1)

    def posterior(self, seen: PseudoObservations) -> tuple[Tensor, Tensor]:
        """The mean and variance at these rows. The leaves gain the log likelihood's gradient."""
        features = self._features(seen.rows)
        parts = [part for kernel in self.kernels for part in kernel.parts(seen.rows)]
        with torch.no_grad():
            covariance, roots = features @ features.T, seen.precisions.sqrt()
            for part in parts:
                of_part = part.correlations.covariance(part.variances)
                covariance[part.run, part.run] += (
                    of_part if part.gates is None else of_part * part.gates
                )
            covariance.mul_(roots).mul_(roots[:, None]).diagonal().add_(1)
            inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance.T)).T
            variances = (1 - inverse.diagonal()).clamp(min=0) / seen.precisions
            solved = inverse.mul_(roots).mul_(roots[:, None]) @ seen.values
            slopes = inverse.addr_(solved, solved, beta=-0.5, alpha=0.5)  # in the covariance
            tensors, gradients = list[Tensor](), list[Tensor]()
            if features.requires_grad:
                tensors, gradients = [features], [2 * slopes @ features]
            for part in parts:
                of_part = slopes[part.run, part.run]
                of_part = of_part.contiguous() if part.gates is None else of_part * part.gates
                tensors += [part.rows, part.variances]
                gradients += part.correlations.gradients(part.rows, part.variances, of_part)
        torch.autograd.backward(tensors, gradients)
        return seen.values - solved / seen.precisions, variances
