"""The default variational guide: a Gaussian that keeps the posterior's correlations.

Its covariance starts from the curvature of the log density, so the stochastic steps that follow
work in units of posterior standard deviations, whatever the units of the data.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.linalg
import torch

from cfpp.errors import FitError
from cfpp.inference import optimise
from cfpp.inference.potential import Density, Potential, at_each

_PAIRS = 4  # of antithetic draws, in the warm start
_MAX_DENSE = 3000
_MAX_LEARNED = 60  # shared dimensions, up to which correlations are also refined by the steps


@dataclass(frozen=True)
class Start:
    x: np.ndarray  # the latents' means, then the points
    scale: np.ndarray  # their conditional standard deviations, then the points' step sizes
    noise: np.ndarray


def warm_start(
    potential: Potential,
    density: Density,
    rng: np.random.Generator,
    tick: Callable[[], object],
    pilot: Start | None = None,
) -> Start:
    """A mean-field fit on a few fixed draws, by L-BFGS. Unlike the mode, it exists in a funnel."""
    d = potential.dim - potential.sizes[2]
    x, scale = (
        (pilot.x, pilot.scale.copy()) if pilot else (potential.centre, potential.scale.copy())
    )
    noise = rng.normal(size=(_PAIRS, d))
    noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(0)) if d else noise[:1]

    def elbo(params: np.ndarray) -> tuple[float, np.ndarray]:
        tick()
        log_sd = params[len(x) :].clip(max=50)
        shifts = np.pad(noise * np.exp(log_sd), [(0, 0), (0, len(x) - d)])
        values, slopes = at_each(density, params[: len(x)] + shifts)
        return values.mean() + log_sd.sum(), np.concatenate(
            [slopes.mean(0), (slopes * shifts).mean(0)[:d] + 1]
        )

    params = np.concatenate([x, np.log(np.minimum(scale[:d], 1))])
    for _ in range(20):
        if np.isfinite(elbo(params)[0]):
            break
        params[len(x) :] -= 1
    modules = potential.program.has_modules
    for steps in [20, 40, 80] + [300] * (0 if modules else 12):
        params, gain = optimise.quasi_newton(
            elbo, params, np.concatenate([scale, np.ones(d)]), steps
        )
        if d < len(x):
            scale = optimise.natural_scale(density, params[: len(x)], scale)
        scale[:d] = np.exp(params[len(x) :])
        if gain < 0.01:
            break
    return Start(params[: len(x)], scale, noise)


def _inverse_root(matrices: np.ndarray) -> np.ndarray:
    """R with R @ R.T = inv(matrix). A direction that curves the wrong way keeps its scale."""
    values, vectors = np.linalg.eigh((matrices + matrices.swapaxes(-1, -2)) / 2)
    return vectors / np.sqrt(np.where(values > 1e-10, values, 1.0))[..., None, :]


class Whitening:
    """A linear map from standard normals to the latents, with the posterior's covariance.

    Units are independent given what is shared, so the curvature is an arrowhead matrix. It takes
    one difference of gradients for each shared coordinate, and one for each slot of a row.
    """

    def __init__(self, potential: Potential, density: Density, start: Start) -> None:
        d = potential.dim - potential.sizes[2]
        self.scale = start.scale[:d]
        coupled = potential.program.spec.interference or any(
            v.pooled for v in potential.unknowns.roles.shared
        )
        self.shared = s = d if coupled else potential.sizes[0]
        if s > _MAX_DENSE:
            raise FitError(
                f"The default guide keeps all the correlations of {s:,} shared parameters, and its "
                f"limit is {_MAX_DENSE:,}. Pass another, such as "
                "`guide=AutoLowRankMultivariateNormal`."
            )
        rows = [mask.nonzero()[:, 0] for mask in potential.free.values() if not coupled]
        self.row = np.unique(
            torch.cat([torch.zeros(0, dtype=torch.long), *rows]).cpu().numpy(), return_inverse=True
        )[1]
        order = self.row.argsort(kind="stable")
        self.slot = np.empty_like(self.row)
        self.slot[order] = np.arange(len(order)) - np.searchsorted(self.row[order], self.row[order])
        self.shape = (self.row.max(initial=-1) + 1, self.slot.max(initial=-1) + 1)
        points = start.x + np.pad(start.noise * self.scale, [(0, 0), (0, len(start.x) - d)])
        slopes = [density(x)[1] for x in points]

        def curvature(direction: np.ndarray) -> np.ndarray:
            step = np.pad(1e-3 * self.scale * direction, (0, len(start.x) - d))
            moved = [(density(x + step), slope) for x, slope in zip(points, slopes, strict=True)]
            changes = [before - after for (value, after), before in moved if np.isfinite(value)]
            return np.mean(changes, 0)[:d] * self.scale / 1e-3 if changes else direction * 1.0

        columns = np.array([curvature(np.arange(d) == i) for i in range(s)]).reshape(s, d)
        blocks = np.tile(np.eye(self.shape[1]), (self.shape[0], 1, 1))
        for j in range(self.shape[1]):
            blocks[self.row, self.slot, j] = curvature(np.pad(self.slot == j, (s, 0)))[s:]
        self.local = _inverse_root(blocks)
        cross = np.zeros((*self.shape, s))
        cross[self.row, self.slot] = columns[:, s:].T
        half = self.local.swapaxes(1, 2) @ cross
        self.root = _inverse_root(columns[:, :s] - np.einsum("ris,rit->st", half, half))
        self.follow = -(self.local @ half)[self.row, self.slot] @ self.root
        # A triangular root keeps the slots that a row does not have apart from those it has.
        self.local = np.linalg.cholesky(self.local @ self.local.swapaxes(1, 2))

    @property
    def learned(self) -> int:
        """How many leading coordinates have their correlations refined by stochastic steps."""
        return self.shared if self.shared <= _MAX_LEARNED else 0

    def log_det(self, count: int) -> float:
        """Of the map to the first `count` coordinates, which include all the shared ones."""
        own = self.local[self.row, self.slot, self.slot][: count - self.shared]
        return (
            np.log(self.scale[:count]).sum() + np.linalg.slogdet(self.root)[1] + np.log(own).sum()
        )

    def _by_row(self, matrices: np.ndarray, flat: np.ndarray) -> np.ndarray:
        padded = np.zeros((*self.shape, len(flat)))
        padded[self.row, self.slot] = flat.T
        return (matrices @ padded)[self.row, self.slot].T

    def forward(self, z: np.ndarray) -> np.ndarray:
        """For vectors over (draws, dim), as is `backward`."""
        shared, own = z[:, : self.shared], z[:, self.shared :]
        x = shared @ self.root.T
        if own.size:
            x = np.hstack([x, shared @ self.follow.T + self._by_row(self.local, own)])
        return self.scale * x

    def backward(self, slope: np.ndarray) -> np.ndarray:
        slope = slope * self.scale
        shared, own = slope[:, : self.shared] @ self.root, slope[:, self.shared :]
        if not own.size:
            return shared
        return np.hstack([shared + own @ self.follow, self._by_row(self.local.swapaxes(1, 2), own)])


class Gaussian:
    """Parameters: a shift, log scales and a unit triangle in whitened space, then the points."""

    def __init__(
        self, potential: Potential, density: Density, start: Start, rng: np.random.Generator
    ) -> None:
        self.start, self.rng = start, rng
        self.whitening = Whitening(potential, density, start)
        self.d = d = len(self.whitening.scale)
        self.k = self.whitening.learned
        self._below = np.tril_indices(self.k, -1)
        self.initial = np.concatenate([np.zeros(2 * d + len(self._below[0])), start.x[d:]])
        triangle = np.full(len(self._below[0]), 0.3 / max(self.k, 1) ** 0.5)
        self.scale = np.concatenate([np.full(d, 0.5), np.full(d, 0.3), triangle, start.scale[d:]])
        self._log_det = self.whitening.log_det(d)

    def _draw(
        self, params: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Vectors, their log density under the guide, their whitened offsets, and the triangle."""
        d, k, end = self.d, self.k, 2 * self.d + len(self._below[0])
        shift, log_sd, triangle = params[:d], params[d : 2 * d], np.eye(k)
        triangle[self._below] = params[2 * d : end]
        offset = np.exp(log_sd) * np.hstack([noise[:, :k] @ triangle.T, noise[:, k:]])
        x = np.empty((len(noise), len(self.start.x)))
        x[:, :d], x[:, d:] = self.start.x[:d] + self.whitening.forward(shift + offset), params[end:]
        log_q = -0.5 * (np.square(noise).sum(1) + d * np.log(2 * np.pi))
        return x, log_q - log_sd.sum() - self._log_det, offset, triangle

    def elbo(self, params: np.ndarray, density: Density) -> tuple[float, np.ndarray]:
        """From two antithetic pairs, with the gradient that vanishes where the guide is exact."""
        d, k, sd = self.d, self.k, np.exp(params[self.d : 2 * self.d])
        fresh = self.rng.normal(size=(2, d))
        noise = np.vstack([fresh, -fresh]) if d else fresh[:1]
        x, log_q, offset, triangle = self._draw(params, noise)
        values, slopes = at_each(density, x)
        if not (possible := np.isfinite(values)).any():
            return -np.inf, np.zeros_like(params)
        own, shares = noise.copy(), possible / possible.sum()
        if k:
            own[:, :k] = scipy.linalg.blas.dtrsm(1.0, triangle, noise[:, :k], side=1, lower=1)
        pull = (self.whitening.backward(slopes[:, :d]) + own / sd) * shares[:, None]
        below = ((pull * sd)[:, :k].T @ noise[:, :k])[self._below]
        slope = np.concatenate([pull.sum(0), (pull * offset).sum(0), below, shares @ slopes[:, d:]])
        return float((values - log_q)[possible].mean()), slope

    def sample(self, params: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Vectors, and their log density under the guide."""
        return self._draw(params, self.rng.normal(size=(count, self.d)))[:2]
