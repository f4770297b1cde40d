"""The default variational guide: a Gaussian that keeps the posterior's correlations.

Its covariance starts from the curvature of the log density, so the stochastic steps that follow
work in units of posterior standard deviations, whatever the units of the data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch

from cfpp.errors import FitError
from cfpp.inference import optimise
from cfpp.inference.density.log_density import Density, LogDensity, at_each

_PAIRS = 4  # of antithetic draws, in the warm start
_SHORT_ROUNDS, _LONG_ROUNDS = [20, 40, 80], [300] * 12  # steps of L-BFGS, between rescalings
_MAX_DENSE = 3000  # shared dimensions, of which the guide keeps a full covariance matrix
_MAX_LEARNED = 60  # shared dimensions, up to which correlations are also refined by the steps


@dataclass(frozen=True)
class Start:
    """A mean-field Gaussian to start from, and the standard normals that it was fitted on."""

    x: np.ndarray  # the latents' means, then the learned params
    scale: np.ndarray  # their conditional standard deviations, then the params' step sizes
    noise: np.ndarray


def warm_start(
    log_density: LogDensity,
    density: Density,
    rng: np.random.Generator,
    tick: Callable[[], object],
    pilot: Start | None = None,
) -> Start:
    """A mean-field fit on a few fixed draws, by L-BFGS. Unlike the mode, it exists in a funnel."""
    d = log_density.sizes.latents
    x, scale = (
        (pilot.x, pilot.scale.copy()) if pilot else (log_density.centre, log_density.scale.copy())
    )
    noise = rng.normal(size=(_PAIRS, d))
    noise = np.concatenate([noise, -noise]) / np.sqrt((noise**2).mean(0)) if d else noise[:1]

    def elbo(variational: np.ndarray) -> tuple[float, np.ndarray]:
        tick()
        log_sd = variational[len(x) :].clip(max=50)
        shifts = np.pad(noise * np.exp(log_sd), [(0, 0), (0, len(x) - d)])
        values, slopes = at_each(density, variational[: len(x)] + shifts)
        in_log_sd = (slopes * shifts).mean(0)[:d] + 1
        return values.mean() + log_sd.sum(), np.concatenate([slopes.mean(0), in_log_sd])

    variational = np.concatenate([x, np.log(np.minimum(scale[:d], 1))])
    for _ in range(20):
        if np.isfinite(elbo(variational)[0]):
            break
        variational[len(x) :] -= 1
    # A network would never settle here, so it is left to the stochastic steps that follow.
    rounds = _SHORT_ROUNDS if log_density.program.has_modules else _SHORT_ROUNDS + _LONG_ROUNDS
    for steps in rounds:
        variational, gain = optimise.quasi_newton(
            elbo, variational, np.concatenate([scale, np.ones(d)]), steps
        )
        if d < len(x):
            scale = optimise.natural_scale(density, variational[: len(x)], scale)
        scale[:d] = np.exp(variational[len(x) :])
        if gain < 0.01:
            break
    return Start(variational[: len(x)], scale, noise)


def _inverse_root(matrices: np.ndarray) -> np.ndarray:
    """R with R @ R.T = inv(matrix). A direction that curves the wrong way keeps its scale."""
    values, vectors = np.linalg.eigh((matrices + matrices.swapaxes(-1, -2)) / 2)
    return vectors / np.sqrt(np.where(values > 1e-10, values, 1.0))[..., None, :]


class Whitening:
    """A linear map from standard normals to the latents, with the posterior's covariance.

    Units are independent given what is shared, so the curvature is an arrowhead matrix. It takes
    one difference of gradients for each shared coordinate, and one for each slot of a row.

    From standard normals `s` and `z`, the shared latents are `root @ s`, and the free cells of row
    `r` are `follow[r] @ s + local[r] @ z[r]`. `row` and `slot` say where each free cell belongs.
    """

    def __init__(self, log_density: LogDensity, density: Density, start: Start) -> None:
        d = log_density.sizes.latents
        self.scale = start.scale[:d]
        coupled = log_density.unknowns.roles.are_coupled
        self.shared = s = d if coupled else log_density.sizes.shared
        if s > _MAX_DENSE:
            raise FitError(
                f"The default guide keeps all the correlations of {s:,} shared parameters, and its "
                f"limit is {_MAX_DENSE:,}. Pass another, such as "
                "`guide=AutoLowRankMultivariateNormal`."
            )
        runs = log_density.unknowns.runs[log_density.rows]
        rows = [runs[mask.nonzero()[:, 0]] for mask in log_density.free.values() if not coupled]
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
        of_units = self.local[self.row, self.slot, self.slot][: count - self.shared]
        return (
            np.log(self.scale[:count]).sum()
            + np.linalg.slogdet(self.root)[1]
            + np.log(of_units).sum()
        )

    def _by_row(self, matrices: np.ndarray, flat: np.ndarray) -> np.ndarray:
        padded = np.zeros((*self.shape, len(flat)))
        padded[self.row, self.slot] = flat.T
        return (matrices @ padded)[self.row, self.slot].T

    def forward(self, z: np.ndarray) -> np.ndarray:
        """For vectors over (draws, dim), as is `backward`."""
        shared, of_units = z[:, : self.shared], z[:, self.shared :]
        x = shared @ self.root.T
        if of_units.size:
            x = np.hstack([x, shared @ self.follow.T + self._by_row(self.local, of_units)])
        return self.scale * x

    def backward(self, slope: np.ndarray) -> np.ndarray:
        slope = slope * self.scale
        shared, of_units = slope[:, : self.shared] @ self.root, slope[:, self.shared :]
        if not of_units.size:
            return shared
        return np.hstack(
            [shared + of_units @ self.follow, self._by_row(self.local.swapaxes(1, 2), of_units)]
        )


class Draws(NamedTuple):
    """Draws from a `Gaussian`, each a row, with what their gradient needs."""

    noise: np.ndarray
    offsets: np.ndarray  # from the mean, in whitened coordinates
    whitened: np.ndarray
    x: np.ndarray
    log_q: np.ndarray


class Gaussian:
    """The guide's family: a Gaussian over the first `d` latents, around a `Whitening`.

    Its parameters are one vector. In whitened coordinates they are a shift, log scales, and the
    lower part of a unit triangle that correlates the first `k`. At zero it is the starting guess.
    """

    def __init__(self, whitening: Whitening, centre: np.ndarray, d: int) -> None:
        self.whitening, self.centre, self.d, self.k = whitening, centre[:d], d, whitening.learned
        self._below = np.tril_indices(self.k, -1)
        self.sizes = d, d, len(self._below[0])
        self._padding = [(0, 0), (0, len(whitening.scale) - d)]
        self._log_det = whitening.log_det(d)

    def _unpacked(self, variational: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        d, triangle = self.d, np.eye(self.k)
        triangle[self._below] = variational[2 * d :]
        return variational[:d], variational[d : 2 * d], triangle

    def draw(self, variational: np.ndarray, noise: np.ndarray) -> Draws:
        """From standard normals over (draws, d)."""
        d, k, (shift, log_sd, triangle) = self.d, self.k, self._unpacked(variational)
        offsets = np.exp(log_sd) * np.hstack([noise[:, :k] @ triangle.T, noise[:, k:]])
        whitened = shift + offsets
        x = self.centre + self.whitening.forward(self._padded(whitened))[:, :d]
        log_q = -0.5 * (np.square(noise).sum(1) + d * np.log(2 * np.pi))
        return Draws(noise, offsets, whitened, x, log_q - log_sd.sum() - self._log_det)

    def _padded(self, vectors: np.ndarray) -> np.ndarray:
        return np.pad(vectors, self._padding) if self._padding[1][1] else vectors

    def gradient(
        self,
        variational: np.ndarray,
        draws: Draws,
        in_x: np.ndarray,
        in_log_q: np.ndarray,
        in_whitened: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """An objective's gradient in the parameters, from its gradients in the draws' fields.

        This is the path-derivative estimator (Roeder, Wu and Duvenaud 2017), whose variance is
        zero where the guide is exact.
        """
        k, (_, log_sd, triangle) = self.k, self._unpacked(variational)
        sd, precision_offsets = np.exp(log_sd), draws.noise.copy()
        if k:
            precision_offsets[:, :k] = scipy.linalg.blas.dtrsm(
                1.0, triangle, precision_offsets[:, :k], side=1, lower=1
            )
        pull = self.whitening.backward(self._padded(in_x))[:, : self.d] + in_whitened
        pull = pull - in_log_q[:, None] * precision_offsets / sd
        below = ((pull * sd)[:, :k].T @ draws.noise[:, :k])[self._below]
        return np.concatenate([pull.sum(0), (pull * draws.offsets).sum(0), below])
