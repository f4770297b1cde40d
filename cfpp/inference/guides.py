"""Pyro guides over the latent sites of a collapsed model."""

import itertools
import math
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from cfpp.errors import FitError
from cfpp.inference import gaussian
from cfpp.inference.encoder import Encoder, evidence_of, log_normal
from cfpp.inference.latents import Collapsed, laid_out, latents, outer_shape
from cfpp.inference.potential import Potential
from cfpp.inference.terms import free_shape
from cfpp.program.isolation import isolated

_SERIAL = itertools.count()
_PILOT_ROWS = 5000
_MAX_CONTEXT = 40  # shared dimensions that the encoder sees


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float64))


class _Whiten(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, whitening: gaussian.Whitening) -> Tensor:
        ctx.whitening = whitening
        return torch.from_numpy(whitening.forward(z.detach().cpu().numpy())).to(z.device)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.from_numpy(ctx.whitening.backward(grad.cpu().numpy())).to(grad.device), None


class Correlated(nn.Module):
    """The default guide of `fit`, for stock SVI. It starts close to the answer."""

    def __init__(self, model: Collapsed, rows: Tensor | None = None) -> None:
        super().__init__()
        self.prefix = f"TwinWorldGuide{next(_SERIAL)}"  # so that it never meets another's values
        points = model.program.initial_points()
        self.pilot = pilot = Potential(model.unknowns, points, False, rows)
        d = pilot.dim if rows is None else pilot.sizes[0]
        if pilot.dim:
            density, rng = pilot.density(), np.random.default_rng(0)
            self.start = gaussian.warm_start(pilot, density, rng, lambda: None)
            self.whitening = gaussian.Whitening(pilot, density, self.start)
        k = self.whitening.learned if d else 0
        self.shift, self.log_sd, self.triangle = _zeros(d), _zeros(d), _zeros(k, k)
        with torch.no_grad():
            self.log_sd.fill_(math.log(len(pilot.joint.rows) / model.n) / 2)

    def _correlated(self, particles: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draws of the leading coordinates, their log density, and their whitened values."""
        d, k = len(self.shift), len(self.triangle)
        noise = torch.randn(particles, d, dtype=torch.float64)
        if not d:
            return noise, noise.sum(1), noise
        lower = self.triangle.tril(-1) / math.sqrt(max(k, 1)) + torch.eye(k, dtype=torch.float64)
        offset = self.log_sd.exp() * torch.cat([noise[:, :k] @ lower.T, noise[:, k:]], 1)
        z = self.shift + offset
        x = _Whiten.apply(nn.functional.pad(z, (0, self.pilot.dim - d)), self.whitening)
        # The density with the parameters held fixed, whose gradient vanishes at an exact fit.
        held = (z - self.shift.detach()) / self.log_sd.detach().exp()
        first = torch.linalg.solve_triangular(lower.detach().T, held[:, :k], upper=True, left=False)
        log_q = log_normal(torch.cat([first, held[:, k:]], 1)).sum(1) - self.log_sd.detach().sum()
        return (torch.tensor(self.start.x) + x)[:, :d], log_q - self.whitening.log_det(d), z

    def draw(self, potential: Potential, particles: int) -> tuple[Tensor, Tensor]:
        """Vectors of the latents over (particles, dim), and their log density."""
        if potential.sizes[:2] != self.pilot.sizes[:2] or (
            potential.free and not potential.unknowns.evidence.equals(self.pilot.unknowns.evidence)
        ):
            raise FitError(
                "This guide holds the unknowns of the units that it was made for. For minibatches "
                "or other units, use `TwinWorldGuide(twin, amortised=True)`."
            )
        return self._correlated(particles)[:2]

    def forward(self, model: Collapsed) -> dict[str, Tensor]:
        pyro.module(self.prefix, self)
        potential, outer, made, values = (
            model.potential(model.rows()),
            outer_shape(),
            dict[str, Any](),
            {},
        )
        x, log_q = self.draw(potential, math.prod(outer))
        for site in latents(potential):
            value, jacobian = site.value(x)
            log_q = log_q - jacobian * (model.n / site.rows if site.variable.per_unit else 1)
            point = dist.Delta(laid_out(value, outer, site.event_dim), event_dim=site.event_dim)
            with site.plates(made):
                values[site.name] = pyro.sample(site.name, point)
        pyro.factor(f"{self.prefix}_density", log_q.reshape(outer), has_rsample=True)
        return values


class Amortised(Correlated):
    """A network gives each unit's Gaussian, from its evidence and the draw of what is shared."""

    def __init__(self, model: Collapsed) -> None:
        unknowns = model.unknowns
        if model.program.spec.interference or not unknowns.free:
            raise FitError(
                "The amortised guide is for independent units with continuous unknowns of their "
                "own, and this model has none. Use the default guide."
            )
        rows = torch.linspace(0, model.n - 1, min(model.n, _PILOT_ROWS)).long()
        super().__init__(model, rows)
        variables, evidence = model.program.variables, unknowns.evidence
        shapes = {name: free_shape(variables[name]) for name in unknowns.free}
        inputs = [k for k in {**evidence.values, **evidence.bounds} if variables[k].per_unit]
        features = evidence_of(unknowns, rows[:1], inputs, [*evidence.bounds]).shape[1]
        context = min(len(self.shift), _MAX_CONTEXT)
        with isolated(int(torch.randint(2**31, ()))), torch.no_grad():
            self.encoder = Encoder(shapes, inputs, [*evidence.bounds], features, context)
            cells = self.encoder.cells(unknowns, rows)

            def by_row(flat: np.ndarray) -> Tensor:
                free = self.pilot.state(torch.tensor(flat)[None]).free.values()
                return torch.cat([a.reshape(len(rows), -1) for a in free], 1).where(
                    cells, torch.nan
                )

            means = sds = torch.full(cells.shape, torch.nan)
            if self.pilot.dim:
                means, sds = by_row(self.start.x), by_row(self.start.scale)
            self.encoder.calibrate(unknowns, rows, means, sds)

    def draw(self, potential: Potential, particles: int) -> tuple[Tensor, Tensor]:
        shared, log_q, whitened = self._correlated(particles)
        self.encoder.whitened = whitened
        free, log_own = self.encoder.encode(potential.unknowns, potential.joint.rows, whitened)
        x = torch.cat([shared, *(free[name][:, mask] for name, mask in potential.free.items())], 1)
        return x, log_q + log_own.sum(1) * potential.unknowns.roles.n / len(potential.joint.rows)
