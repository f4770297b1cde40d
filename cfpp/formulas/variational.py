"""The posterior of one mechanism, as the closest normal distribution over its weights.

Natural-gradient steps on the evidence lower bound (Khan and Lin 2017) each take one pass over the
rows. For a normal outcome with a known spread, one step gives the exact posterior.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.errors import FitError
from cfpp.formulas.columns import ColumnValues
from cfpp.formulas.model import Mechanism
from cfpp.formulas.predictors import Whitened
from cfpp.noise import keyed
from cfpp.terms.basis import row_chunks
from cfpp.terms.expectations import expected

_CHUNK = 2**22  # rows times weights
_KEPT = 2**26  # as many, up to which the features stay in memory between passes
_MAX_PASSES = 60
_SETTLED = 0.2  # a gain in the bound, in nats
_SHORTEST_STEP = 1 / 32


@dataclass(frozen=True)
class Approximation:
    """The weights' mean, and each row's curvature, from which their precision is rebuilt.

    That is far smaller than the precision or the draws, so it is what a file holds.
    """

    outcome: str
    mean: Tensor
    curvatures: Tensor  # over (rows, predictors, predictors)


class Natural(NamedTuple):
    """A normal distribution's precision, and that times its mean, with the rows' curvatures."""

    precision: Tensor
    shift: Tensor
    curvatures: Tensor

    def towards(self, other: "Natural", step: float) -> "Natural":
        return Natural(*(a.lerp(b, step) for a, b in zip(self, other, strict=True)))


class _Assessed(NamedTuple):
    """A distribution's mean and bound, and where a whole natural-gradient step would take it."""

    mean: Tensor
    bound: float
    target: Natural
    distance: float  # what a Newton step in the mean should still gain


class MechanismRows:
    """A mechanism whose prior is normal, with the rows in which its outcome is observed."""

    def __init__(self, mechanism: Mechanism, rows: ColumnValues) -> None:
        self.mechanism, self.rows = mechanism, mechanism.observed_in(rows)
        self.y = self.rows.cells[mechanism.outcome]
        widths = [part.features.shape[1] for part in self._whitened(slice(1))]
        ends = torch.tensor([0, *widths]).cumsum(0).tolist()
        self.size, self.places = ends[-1], list(map(slice, ends, ends[1:]))
        self._chunks = row_chunks(len(self.y), self.size + 256 * len(widths), _CHUNK)
        fits = len(self.y) * self.size <= _KEPT
        self._kept = [self._whitened(chunk) for chunk in self._chunks] if fits else None

    def _whitened(self, chunk: slice) -> list[Whitened]:
        return [
            predictor.whitened(self.rows.take(chunk)) for predictor in self.mechanism.predictors
        ]

    def _pass(self) -> Iterator[tuple[slice, list[Whitened]]]:
        return zip(self._chunks, self._kept or map(self._whitened, self._chunks), strict=True)

    def _pairs(self) -> Iterator[tuple[int, int]]:
        return ((j, k) for j in range(len(self.places)) for k in range(j + 1))

    def _prior(self) -> Natural:
        count = len(self.places)
        curvatures = torch.zeros(len(self.y), count, count)
        return Natural(torch.eye(self.size), torch.zeros(self.size), curvatures)

    def _add(
        self,
        total: Natural,
        chunk: slice,
        parts: list[Whitened],
        curvatures: Tensor,
        shifts: Tensor,
    ) -> None:
        """Add some rows' normal pseudo-likelihoods, to the precision's lower triangle of blocks."""
        total.curvatures[chunk] = curvatures
        for j, k in self._pairs():
            weighted = parts[j].features * curvatures[:, j, k, None]
            total.precision[self.places[j], self.places[k]] += weighted.T @ parts[k].features
        for k, place in enumerate(self.places):
            total.shift[place] += shifts[:, k] @ parts[k].features

    def given(self, curvatures: Tensor, shifts: Tensor) -> Natural:
        """The posterior under these normal pseudo-likelihoods."""
        total = self._prior()
        for chunk, parts in self._pass():
            self._add(total, chunk, parts, curvatures[chunk], shifts[chunk])
        return total

    def assess(self, natural: Natural) -> _Assessed | None:
        """None if it is no distribution, or if it makes the rows impossible."""
        root, failure = torch.linalg.cholesky_ex(natural.precision)
        if failure:
            return None
        covariance, count = torch.cholesky_inverse(root), len(self.places)
        mean, target = torch.cholesky_solve(natural.shift[:, None], root)[:, 0], self._prior()
        divergence = (
            covariance.trace() + mean @ mean - self.size
        ) / 2 + root.diagonal().log().sum()
        bound, gradient = -float(divergence), -mean
        for chunk, parts in self._pass():
            moves = torch.stack(
                [p.features @ mean[at] for p, at in zip(parts, self.places, strict=True)], 1
            )
            spreads = torch.stack([part.variance for part in parts], 1).diag_embed()
            for j, k in self._pairs():
                products = parts[j].features @ covariance[self.places[j], self.places[k]]
                spreads[:, j, k] += (products * parts[k].features).sum(1)
            spreads.diagonal(dim1=1, dim2=2).mul_(1 + 1e-8).add_(1e-300)
            roots, failures = torch.linalg.cholesky_ex(spreads)
            means = moves + torch.stack([part.mean for part in parts], 1)
            rows = expected(self.mechanism.family, self.y[chunk], means, roots, range(count))
            if failures.any() or not all(part.isfinite().all() for part in rows):
                return None
            bound += float(rows.log_likelihood.sum())
            shifts = rows.gradient + (rows.curvature @ moves[..., None])[..., 0]
            self._add(target, chunk, parts, rows.curvature, shifts)
            for k, place in enumerate(self.places):
                gradient[place] += rows.gradient[:, k] @ parts[k].features
        return _Assessed(mean, bound, target, float(gradient @ covariance @ gradient) / 2)

    def draws(
        self, mean: Tensor, precision: Tensor, numbers: Tensor, seed: int
    ) -> dict[str, Tensor]:
        """The mechanism's shared sites in the draws with these `numbers`."""

        def noise(purpose: str, size: int) -> Tensor:
            key, parts = keyed.key(seed, "approximation", purpose), numbers.split(256)
            return torch.cat([keyed.normal(key, part, torch.tensor(0), (size,)) for part in parts])

        root, standard = torch.linalg.cholesky(precision), noise(self.mechanism.outcome, self.size)
        weights = mean + torch.linalg.solve_triangular(root, standard, upper=False, left=False)
        sites: dict[str, Tensor] = {}
        for predictor, place in zip(self.mechanism.predictors, self.places, strict=True):
            sites |= predictor.sites_at(weights[:, place], noise)
        return sites


class Optimised(NamedTuple):
    """Where the steps ended, how many passes they took, and whether they had settled."""

    mean: Tensor
    natural: Natural
    passes: int
    converged: bool


def optimise(rows: MechanismRows, natural: Natural) -> Optimised:
    """From a first distribution, which may have been fitted to other rows."""
    if (current := rows.assess(natural)) is None:
        raise FitError(
            f"The mechanism of {rows.mechanism.outcome!r} has no finite likelihood where its fit "
            "starts. Look for extreme values in its columns, or choose another family."
        )
    step, passes, gain = 1.0, 1, torch.inf
    while (
        passes < _MAX_PASSES and step >= _SHORTEST_STEP and max(gain, current.distance) > _SETTLED
    ):
        proposal = natural.towards(current.target, step)
        assessed, passes = rows.assess(proposal), passes + 1
        if assessed and assessed.bound > current.bound - _SETTLED / 2:
            gain = (assessed.bound - current.bound) / step
            natural, current, step = proposal, assessed, min(1.4 * step, 1)
        else:
            step /= 2
    converged = current.distance < 5 * _SETTLED
    return Optimised(current.mean, natural, passes, converged)
