"""Pyro guides over the latent sites of a collapsed model."""

import itertools
import math
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from cfpp.errors import FitError, listing
from cfpp.inference import gaussian
from cfpp.inference.joint import State
from cfpp.inference.latents import Collapsed, laid_out, latents, outer_shape
from cfpp.inference.potential import Potential
from cfpp.inference.terms import free_shape
from cfpp.inference.unknowns import Unknowns
from cfpp.program.isolation import isolated

_SERIAL = itertools.count()
_PILOT_ROWS = 5000
_WIDTH = 64
_MAX_CONTEXT = 40  # shared dimensions that the encoder sees


def _zeros(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.zeros(shape, dtype=torch.float64))


def _log_normal(z: Tensor) -> Tensor:
    return -0.5 * (z.square() + math.log(2 * math.pi))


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
        log_q = _log_normal(torch.cat([first, held[:, k:]], 1)).sum(1) - self.log_sd.detach().sum()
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
        self.shapes = {name: free_shape(variables[name]) for name in unknowns.free}
        self.inputs = [k for k in {**evidence.values, **evidence.bounds} if variables[k].per_unit]
        raw = self._evidence(unknowns, torch.arange(model.n))
        self.centre = raw.nanmean(0).nan_to_num()
        self.spread = (raw - self.centre).square().nanmean(0).sqrt().nan_to_num().clamp(min=1e-12)
        self.spread = torch.where(self.spread > 1e-12, self.spread, 1.0)
        self.context = min(len(self.shift), _MAX_CONTEXT)
        cells = sum(map(math.prod, self.shapes.values()))
        size, out = 2 * raw.shape[1] + self.context, 2 * cells + cells * (cells - 1) // 2
        with isolated(int(torch.randint(2**31, ()))), torch.no_grad():
            self.direct = nn.Linear(size, out)
            self.deep = nn.Sequential(
                nn.Linear(size, _WIDTH),
                nn.SiLU(),
                nn.Linear(_WIDTH, _WIDTH),
                nn.SiLU(),
                nn.Linear(_WIDTH, out),
            )
            for weight in (*self.direct.parameters(), *self.deep[-1].parameters()):
                weight.zero_()
            self._calibrate(self._cells(unknowns, rows), raw[rows])
        self.whitened = torch.zeros(0)  # the shared draws of the last call

    def _calibrate(self, cells: Tensor, raw: Tensor) -> None:
        """Scale the outputs by the pilot fit, and start the direct path at its best linear map."""

        def spread_out(flat: np.ndarray) -> Tensor:
            state: State = self.pilot.state(torch.tensor(flat)[None])
            return torch.where(
                cells,
                torch.cat([a.reshape(len(cells), -1) for a in state.free.values()], 1),
                torch.nan,
            )

        means, sds = (
            (spread_out(self.start.x), spread_out(self.start.scale))
            if self.pilot.dim
            else (cells / 0.0 * 0,) * 2
        )
        self.loc, self.sd = means.nanmean(0).nan_to_num(), sds.nanmean(0).nan_to_num(1.0)
        self.range = ((means - self.loc).square().nanmean(0).nan_to_num() + self.sd**2).sqrt()
        features = self._features(raw)
        for i, own in enumerate(cells.T):
            design = torch.cat([features[own], torch.ones(int(own.sum()), 1)], 1)
            wanted = (means[own, i] - self.loc[i]) / self.range[i]
            fitted = torch.linalg.solve(
                design.T @ design + torch.eye(design.shape[1]), design.T @ wanted
            )
            self.direct.weight[i, : features.shape[1]], self.direct.bias[i] = (
                fitted[:-1],
                fitted[-1],
            )

    def _evidence(self, unknowns: Unknowns, rows: Tensor) -> Tensor:
        evidence, parts = unknowns.evidence, [torch.zeros(len(rows), 0, dtype=torch.float64)]
        for name in self.inputs:
            blank = torch.full(
                (len(rows), *unknowns.program.variables[name].shape), torch.nan, dtype=torch.float64
            )
            parts.append(evidence.values[name][rows] if name in evidence.values else blank)
            if name in self.pilot.unknowns.evidence.bounds:
                ends = (
                    evidence.bounds[name][rows]
                    if name in evidence.bounds
                    else torch.stack([blank] * 2, -1)
                )
                parts.append(ends.nan_to_num(torch.nan, torch.nan, torch.nan))
        return torch.cat([part.reshape(len(rows), part[0].numel()) for part in parts], 1)

    def _features(self, raw: Tensor) -> Tensor:
        return torch.cat(
            [((raw - self.centre) / self.spread).nan_to_num(), raw.isnan().double()], 1
        )

    def _cells(self, unknowns: Unknowns, rows: Tensor) -> Tensor:
        if unseen := [name for name in unknowns.free if name not in self.shapes]:
            raise FitError(
                f"The encoder was never trained on units with {listing(unseen)} unobserved. "
                "Abduct them with `method='auto'`."
            )
        masks = (
            unknowns.free[name][rows]
            if name in unknowns.free
            else torch.zeros(len(rows), *shape, dtype=torch.bool)
            for name, shape in self.shapes.items()
        )
        return torch.cat([mask.reshape(len(rows), -1) for mask in masks], 1)

    def encode(
        self, unknowns: Unknowns, rows: Tensor, context: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """The free cells over (particles, rows, ...), and the log density of each row."""
        cells, features = (
            self._cells(unknowns, rows),
            self._features(self._evidence(unknowns, rows)),
        )
        size, width = (len(context), len(rows)), cells.shape[1]
        inputs = torch.cat(
            [features.expand(*size, -1), context[:, None, : self.context].expand(*size, -1)], 2
        )
        loc, log_sd, below = (self.direct(inputs) + self.deep(inputs)).tensor_split(
            [width, 2 * width], 2
        )
        loc, sd = self.loc + self.range * loc, self.sd * log_sd.clamp(-15, 15).exp()
        lower = torch.eye(width, dtype=torch.float64).repeat(*size, 1, 1)
        i, j = torch.tril_indices(width, width, -1)
        lower[..., i, j] = below * (cells[:, i] & cells[:, j])
        x = loc + sd * (lower @ torch.randn(*size, width, 1, dtype=torch.float64)).squeeze(3)
        held = ((x - loc.detach()) / sd.detach()).unsqueeze(3)
        noise = torch.linalg.solve_triangular(lower.detach(), held, upper=False).squeeze(3)
        log_q = ((_log_normal(noise) - sd.detach().log()) * cells).sum(2)
        parts = (x * cells).split([math.prod(shape) for shape in self.shapes.values()], 2)
        return {
            k: part.reshape(*size, *shape)
            for (k, shape), part in zip(self.shapes.items(), parts, strict=True)
        }, log_q

    def propose(
        self, unknowns: Unknowns, rows: Tensor, draws: Tensor
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Other units' free cells, under some of the draws that the guide made last."""
        return self.encode(unknowns, rows, self.whitened[draws])

    def draw(self, potential: Potential, particles: int) -> tuple[Tensor, Tensor]:
        shared, log_q, self.whitened = self._correlated(particles)
        free, log_own = self.encode(potential.unknowns, potential.joint.rows, self.whitened)
        x = torch.cat([shared, *(free[name][:, mask] for name, mask in potential.free.items())], 1)
        return x, log_q + log_own.sum(1) * potential.unknowns.roles.n / len(potential.joint.rows)
