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
from cfpp.inference.potential import Density, Potential

_PAIRS = 4  # of antithetic draws, in the warm start
_MAX_DENSE = 3000
_MAX_LEARNED = 60  # shared dimensions, up to which correlations are also refined by the steps


@dataclass(frozen=True)
class Start:
    x: np.ndarray  # the latents' means, then the points
    scale: np.ndarray  # their conditional standard deviations, then the points' step sizes
    noise: np.ndarray


def warm_start(
    potential: Potential, density: Density, rng: np.random.Generator, tick: Callable[[], object]
) -> Start:
    """A mean-field fit on a few fixed draws, by L-BFGS. Unlike the mode, it exists in a funnel."""
    d, x, scale = potential.dim - potential.sizes[2], potential.centre, potential.scale.copy()
    noise = rng.normal(size=(_PAIRS, d))
    noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(0)) if d else noise[:1]

    def elbo(params: np.ndarray) -> tuple[float, np.ndarray]:
        tick()
        log_sd = params[len(x) :].clip(max=50)
        shifts = np.pad(noise * np.exp(log_sd), [(0, 0), (0, len(x) - d)])
        values, slopes = map(
            np.array, zip(*(density(params[: len(x)] + s) for s in shifts), strict=True)
        )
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
            torch.cat([torch.zeros(0, dtype=torch.long), *rows]).numpy(), return_inverse=True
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
        padded = np.zeros(self.shape)
        padded[self.row, self.slot] = flat
        return (matrices @ padded[..., None])[self.row, self.slot, 0]

    def forward(self, z: np.ndarray) -> np.ndarray:
        shared, own = z[: self.shared], z[self.shared :]
        return self.scale * np.concatenate(
            [self.root @ shared, self.follow @ shared + self._by_row(self.local, own)]
        )

    def backward(self, slope: np.ndarray) -> np.ndarray:
        shared, own = np.split(slope * self.scale, [self.shared])
        return np.concatenate(
            [shared @ self.root + own @ self.follow, self._by_row(self.local.swapaxes(1, 2), own)]
        )


class Gaussian:
    """Parameters: a shift, log scales and a unit triangle in whitened space, then the points."""

    def __init__(
        self, potential: Potential, density: Density, start: Start, rng: np.random.Generator
    ) -> None:
        self.density, self.start, self.rng = density, start, rng
        self.whitening = Whitening(potential, density, start)
        self.d = d = len(self.whitening.scale)
        self.k = self.whitening.learned
        self._below = np.tril_indices(self.k, -1)
        self.initial = np.concatenate([np.zeros(2 * d + len(self._below[0])), start.x[d:]])
        triangle = np.full(len(self._below[0]), 0.3 / max(self.k, 1) ** 0.5)
        self.scale = np.concatenate([np.full(d, 0.5), np.full(d, 0.3), triangle, start.scale[d:]])
        self._log_det = self.whitening.log_det(d)

    def draw(
        self, params: np.ndarray, noise: np.ndarray
    ) -> tuple[np.ndarray, float, np.ndarray, np.ndarray]:
        """A vector, its log density under the guide, its whitened offset, and the triangle."""
        d, k = self.d, self.k
        shift, log_sd, below, points = np.split(params, [d, 2 * d, 2 * d + len(self._below[0])])
        triangle = np.eye(k)
        triangle[self._below] = below
        offset = np.exp(log_sd) * np.concatenate([triangle @ noise[:k], noise[k:]])
        x = np.concatenate([self.start.x[:d] + self.whitening.forward(shift + offset), points])
        log_q = -0.5 * (noise @ noise + d * np.log(2 * np.pi)) - log_sd.sum() - self._log_det
        return x, log_q, offset, triangle

    def elbo(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        """From two antithetic pairs, with the gradient that vanishes where the guide is exact."""
        d, k, sd = self.d, self.k, np.exp(params[self.d : 2 * self.d])
        fresh = self.rng.normal(size=(2, d))
        values, slopes = [], []
        for noise in [*fresh, *-fresh] if d else fresh[:1]:
            x, log_q, offset, triangle = self.draw(params, noise)
            value, slope = self.density(x)
            if not np.isfinite(value):
                continue
            own = (
                scipy.linalg.solve_triangular(triangle.T, noise[:k], check_finite=False)
                if k
                else noise[:0]
            )
            pull = self.whitening.backward(slope[:d]) + np.concatenate([own, noise[k:]]) / sd
            values.append(value - log_q)
            slopes.append(
                np.concatenate(
                    [
                        pull,
                        pull * offset,
                        np.outer((pull * sd)[:k], noise[:k])[self._below],
                        slope[d:],
                    ]
                )
            )
        return (
            (float(np.mean(values)), np.mean(slopes, 0))
            if values
            else (-np.inf, np.zeros_like(params))
        )

    def sample(self, params: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Vectors at which the data is possible, and their log density under the guide."""
        found: list[tuple[np.ndarray, float]] = []
        for _ in range(20 * count):
            x, log_q, _, _ = self.draw(params, self.rng.normal(size=self.d))
            if not self.d or np.isfinite(self.density(x)[0]):
                found.append((x, log_q))
            if len(found) == count:
                return np.array([x for x, _ in found]), np.array([log_q for _, log_q in found])
        raise FitError("SVI ended where the data is nearly always impossible. Use `method='nuts'`.")
