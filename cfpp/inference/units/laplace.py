"""Draws of a unit's free cells from Laplace's approximation around their mode.

They are exact if the posterior is Gaussian, and are otherwise corrected by Metropolis steps.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.inference.density.free_cells import from_standard
from cfpp.inference.units.unit_posterior import BlockPosterior
from cfpp.structure.variables import padded

STARTS = 32  # of a wide search for modes
_SPREADS = [1.0, 1.0, 3.0, 3.0, 10.0, 30.0, 300.0, 3000.0]  # of those, as multiples of the prior's
ANCHORS = 3  # draws of what is shared, under each of which that search is made
SAME_MODE = 0.5  # standard deviations, within which two searches have found one mode
NEGLIGIBLE = 12.0  # nats, by which a mode's mass is below the largest
_HOPELESS = 50.0  # the same for the height of a search that reached no mode
_MAX_ERROR = 2e-3  # in total variation, as estimated for each unit
_MAX_PROPOSALS = 48
_WIDEN = 1.1  # a proposal's scale over that of Laplace's approximation


class Mode(NamedTuple):
    """Each unit's mode, its log density and curvature there, and whether the search reached it."""

    x: Tensor
    value: Tensor
    root: Tensor  # R, with R @ R.T the covariance
    reached: Tensor

    def place(self, standard: Tensor) -> Tensor:
        """Points, from their offsets from the mode in standard deviations."""
        return from_standard(self.x, self.root, standard)

    @property
    def log_mass(self) -> Tensor:
        """Laplace's estimate of the log probability around the mode, up to a constant."""
        return self.value + torch.linalg.slogdet(self.root)[1]

    def distance_to(self, x: Tensor) -> Tensor:
        """How many standard deviations some points are from the mode."""
        offsets = torch.linalg.solve_ex(self.root, (x - self.x).unsqueeze(-1))[0]
        return offsets.norm(dim=(-2, -1))


def _newton_step(slope: Tensor, curvature: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The step, a root of the covariance, and whether the density is concave here."""
    if slope.shape[-1] == 1:
        concave, root = curvature[..., 0, 0] > 0, curvature.abs().clamp(min=1e-30).rsqrt()
    else:
        scale = curvature.diagonal(0, -2, -1).abs().clamp(min=1e-30).rsqrt()
        scaled = curvature * scale.unsqueeze(-1) * scale.unsqueeze(-2)
        factor, failed = torch.linalg.cholesky_ex(scaled)
        concave, eye = failed == 0, torch.eye(slope.shape[-1])
        root = torch.linalg.solve_triangular(
            torch.where(concave[..., None, None], factor, eye).mT, eye, upper=True
        )
        if not concave.all():
            values, vectors = torch.linalg.eigh(scaled[~concave].nan_to_num(0, 0, 0))
            root[~concave] = vectors * values.abs().clamp(min=1e-6).rsqrt().unsqueeze(-2)
        root = root * scale.unsqueeze(-1)
    whitened = (root * slope.unsqueeze(-1)).sum(-2)
    return (root * whitened.unsqueeze(-2)).sum(-1), root, concave


def find_mode(target: BlockPosterior, x: Tensor, iterations: int) -> Mode:
    """Newton's method, in which a step that goes downhill is tried again shorter."""
    value, slope, curvature = target.derivatives(x, 2)
    length = torch.ones_like(value)
    for i in range(iterations + 1):
        step, root, concave = _newton_step(slope, curvature)
        reached = concave & ((step * slope).sum(2) < 1e-3) & value.isfinite()
        if i == iterations or (reached | (length < 1e-12) | value.isinf()).all():
            break
        tried = x + length.unsqueeze(2) * step
        derivatives = target.derivatives(tried, 2)
        better = derivatives[0] >= value
        x, value, slope, curvature = (
            torch.where(padded(better, new.dim()), new, old)
            for new, old in zip([tried, *derivatives], [x, value, slope, curvature], strict=True)
        )
        length = torch.where(better, (length * 4).clamp(max=1), length / 8)
    return Mode(x, value, root, reached)


def gaussian(target: BlockPosterior, draws: int, thorough: bool) -> tuple[Tensor, Tensor]:
    """Draws that are exact if the log density is quadratic, and the rows in which it is."""
    x = torch.zeros(draws if target.varies else 1, *target.used.shape)
    value, slope, curvature = target.derivatives(x, 2)
    step, root, concave = _newton_step(slope, curvature)
    mode = Mode(step, value, root, concave)

    def is_quadratic(x: Tensor) -> Tensor:
        linear = (slope * x).sum(2)
        square = (x.unsqueeze(3) * curvature * x.unsqueeze(2)).sum((2, 3)) / 2
        miss = target.log_density(x) - (value + linear - square)
        return (miss.abs() < 1e-7 + 1e-11 * (value.abs() + square)).all(0)

    z = torch.randn(draws, *target.used.shape)
    x = mode.place(z)
    exact = concave.all(0) & is_quadratic(x)
    if thorough and exact.any():  # a second mode or a wall may lie far from the first
        exact &= is_quadratic(mode.place(-4 * z)) & is_quadratic(3 * target.prior(draws))
    return x, exact


def modes(target: BlockPosterior, count: int) -> Mode:
    """Searches from the prior, and far beyond it, where conflicting evidence may put a mode."""
    starts = target.prior(count)
    middle = starts.median(0).values
    spread = torch.tensor(_SPREADS).repeat(count)[:count]
    ends = find_mode(target, middle + (starts - middle) * spread[:, None, None], 15)
    # Newton's method creeps down an exponential wall, so searches still lost on one start again.
    lost = ~ends.reached & (ends.value < ends.value.amax(0) - 1e3) & (spread > 1)[:, None]
    return find_mode(target, torch.where(lost.unsqueeze(2), starts, ends.x), 40)


def single_mode(target: BlockPosterior, draws: int) -> tuple[Tensor, Tensor]:
    """A mode of each row, and the rows in which widely spread starts find no other that matters."""
    anchors = torch.linspace(0, draws - 1, ANCHORS if target.varies else 1).long()
    searches = modes(target.at(anchors.repeat_interleave(STARTS)), len(anchors) * STARTS)
    ends = Mode(*(a.unflatten(0, (len(anchors), STARTS)) for a in searches))
    place = ends.value.argmax(1, keepdim=True)
    highest = Mode(*(a.take_along_dim(padded(place, a.dim()), 1) for a in ends))
    is_no_rival = (
        (highest.distance_to(ends.x) < SAME_MODE)
        | (ends.reached & (ends.log_mass < highest.log_mass - NEGLIGIBLE))
        | (~ends.reached & (ends.value < highest.value - _HOPELESS))
    )
    # A start from the prior itself that stays impossible shows a hard boundary.
    possible = ends.value[:, :: len(_SPREADS)].isfinite().all(1, keepdim=True)
    return highest.x[0], (is_no_rival & highest.reached & possible).all(1).all(0)


def _degrees(slots: int) -> float:
    return 4.0 + 2 * slots


def _propose(mode: Mode, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    """Draws of a Student t at the mode, and their log density less its normalising constant."""
    df = _degrees(shape[2])
    z = (
        torch.randn(tuple(shape))
        * (df / torch.distributions.Chi2(df).sample((*shape[:2], 1))).sqrt()
    )
    return mode.place(_WIDEN * z), -(df + shape[2]) / 2 * (z.square().sum(2) / df).log1p()


def share_missed(shares: Tensor, weights: Tensor, proposals: int) -> Tensor:
    """The share of each row's posterior that independence Metropolis has yet to reach.

    The first axis is of points, which stand for these `shares` of the posterior. A point at which
    the posterior's density is `w` times the proposal's is reached at a rate of about `1 / w`.
    """
    return (shares * (1 - 1 / weights).clamp(min=0) ** proposals).sum(0)


def corrected(target: BlockPosterior, start: Tensor, draws: int) -> tuple[Tensor, Tensor]:
    """Independence Metropolis from a Student t at each draw's mode, and each row's likely error.

    The error is NaN in the rows where it is too large for the draws to be used.
    """
    mode = find_mode(target, start.expand(draws if target.varies else 1, -1, -1), 25)
    rows = len(target.used)
    log_weights: list[Tensor] = []
    x, current = mode.x, torch.full((draws, rows), -torch.inf)
    while True:
        for _ in range(4):
            tried, log_q = _propose(mode, (draws, *target.used.shape))
            weight = target.log_density(tried) - mode.value - log_q
            weight = weight.nan_to_num(-torch.inf, -torch.inf, -torch.inf)
            take = torch.rand(draws, rows).log() < weight - current
            x = torch.where(take.unsqueeze(2), tried, x)
            current = torch.where(take, weight, current)
            log_weights.append(weight)
        shares = torch.cat(log_weights).softmax(0)
        missed = share_missed(shares, shares * len(shares), len(log_weights))
        error = (missed + (~mode.reached).double().mean(0)).nan_to_num(1.0)
        is_accurate, is_hopeless = error < _MAX_ERROR, error > 0.5
        is_error_reliable = len(shares) >= min(400, 16 * draws)
        is_decided = is_error_reliable and (is_accurate | is_hopeless).all()
        if is_decided or len(log_weights) >= _MAX_PROPOSALS:
            return x, torch.where(is_accurate & current.isfinite().all(0), error, torch.nan)


def log_marginal(target: BlockPosterior, start: Tensor) -> tuple[Tensor, Tensor]:
    """The log density with the free cells integrated out, and its standard error.

    Both are over (draws, rows). It is exact for a Gaussian, and is otherwise found by importance
    sampling around the mode nearest to `start`.
    """
    mode, slots = find_mode(target, start, 25), start.shape[2]
    log_volume = torch.linalg.slogdet(mode.root)[1]
    z = 2 * torch.randn(start.shape)
    miss = target.log_density(mode.place(z)) - mode.value + z.square().sum(2) / 2
    if (miss.abs() < 1e-3).all():  # it is Gaussian
        exact = mode.value + log_volume + slots / 2 * math.log(2 * math.pi)
        return exact, torch.zeros_like(exact)
    df = _degrees(slots)
    log_norm = (
        math.lgamma((df + slots) / 2)
        - math.lgamma(df / 2)
        + slots / 2 * math.log(1 / (df * math.pi * _WIDEN**2))
    )
    weights = torch.stack(
        [
            target.log_density(x) - log_q
            for x, log_q in (_propose(mode, start.shape) for _ in range(32))
        ]
    )
    error = (weights.softmax(0).square().sum(0) - 1 / len(weights)).clamp(min=0).sqrt()
    return weights.logsumexp(0) - math.log(len(weights)) + log_volume - log_norm, error
