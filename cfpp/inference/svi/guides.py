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
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.density.terms import free_shape
from cfpp.inference.svi import gaussian
from cfpp.inference.svi.encoder import Encoder, evidence_of
from cfpp.inference.svi.latents import Collapsed, laid_out, latents, outer_shape
from cfpp.runtime.isolation import isolated

_SERIAL = itertools.count()
_PILOT_ROWS = 5000
_MAX_CONTEXT = 40  # shared dimensions that the encoder sees


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float64))


class _GaussianDraws(torch.autograd.Function):
    """Lets torch differentiate through `gaussian.Gaussian`."""

    @staticmethod
    def forward(
        ctx: Any, params: Tensor, noise: Tensor, family: gaussian.Gaussian
    ) -> tuple[Tensor, ...]:
        ctx.family, ctx.params = family, params.detach().cpu().numpy()
        ctx.draws = draws = family.draw(ctx.params, noise.cpu().numpy())
        return tuple(torch.tensor(a) for a in (draws.x, draws.log_q, draws.whitened))

    @staticmethod
    def backward(ctx: Any, *slopes: Tensor) -> tuple[Tensor, None, None]:
        arrays = (slope.cpu().numpy() for slope in slopes)
        return torch.tensor(ctx.family.gradient(ctx.params, ctx.draws, *arrays)), None, None


class Correlated(nn.Module):
    """The Gaussian family of `fit`'s default guide, as a Pyro guide that starts near the answer.

    With `rows`, it starts from a pilot fit to those rows, and covers only the shared latents.
    """

    def __init__(self, model: Collapsed, rows: Tensor | None = None) -> None:
        super().__init__()
        self.prefix = f"TwinWorldGuide{next(_SERIAL)}"  # so that it never meets another's values
        params = model.program.initial_params()
        self.pilot = pilot = LogDensity(model.unknowns, params, False, rows)
        d, sizes = pilot.dim if rows is None else pilot.sizes.shared, (0, 0, 0)
        if pilot.dim:
            density, rng = pilot.density(), np.random.default_rng(0)
            self.start = gaussian.warm_start(pilot, density, rng, lambda: None)
            whitening = gaussian.Whitening(pilot, density, self.start)
            self.family = gaussian.Gaussian(whitening, self.start.x, d)
            sizes = self.family.sizes
        self.shift, self.log_sd, self.triangle = map(_zeros, sizes)
        with torch.no_grad():
            self.log_sd.fill_(math.log(len(pilot.likelihood.rows) / model.n) / 2)

    def _correlated(self, particles: int) -> tuple[Tensor, Tensor, Tensor]:
        """Draws of the leading coordinates, their log density, and their whitened values."""
        noise = torch.randn(particles, len(self.shift), dtype=torch.float64)
        if not len(self.shift):
            return noise, noise.sum(1), noise
        # Scaled so that one learning rate suits the triangle and the rest alike.
        triangle = self.triangle / math.sqrt(max(self.family.k, 1))
        return _GaussianDraws.apply(
            torch.cat([self.shift, self.log_sd, triangle]), noise, self.family
        )

    def draw(self, log_density: LogDensity, particles: int) -> tuple[Tensor, Tensor]:
        """Vectors of the latents over (particles, dim), and their log density."""
        if log_density.sizes[:2] != self.pilot.sizes[:2] or (
            log_density.free
            and not log_density.unknowns.evidence.equals(self.pilot.unknowns.evidence)
        ):
            raise FitError(
                "This guide holds the unknowns of the units that it was made for. For minibatches "
                "or other units, use `TwinWorldGuide(twin, amortised=True)`."
            )
        return self._correlated(particles)[:2]

    def forward(self, model: Collapsed) -> dict[str, Tensor]:
        pyro.module(self.prefix, self)
        log_density = model.log_density(model.rows())
        outer = outer_shape()
        made = dict[str, Any]()
        values = {}
        x, log_q = self.draw(log_density, math.prod(outer))
        for site in latents(log_density):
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
        if model.program.rows.interfere or not unknowns.free:
            raise FitError(
                "The amortised guide needs independent units with continuous unknowns of their "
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

    def draw(self, log_density: LogDensity, particles: int) -> tuple[Tensor, Tensor]:
        shared, log_q, whitened = self._correlated(particles)
        self.encoder.whitened = whitened
        free, log_q_of_rows = self.encoder.encode(
            log_density.unknowns, log_density.likelihood.rows, whitened
        )
        x = torch.cat(
            [shared, *(free[name][:, mask] for name, mask in log_density.free.items())], 1
        )
        all_rows, batch_rows = log_density.unknowns.roles.n, len(log_density.likelihood.rows)
        return x, log_q + log_q_of_rows.sum(1) * all_rows / batch_rows
