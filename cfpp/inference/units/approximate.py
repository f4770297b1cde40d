"""NUTS and SVI on other units' free cells, for every draw of what is shared at once."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.inference.mcmc import nuts as nutpie
from cfpp.inference.units.laplace import Mode
from cfpp.inference.units.unit_posterior import UnitPosterior

_STEPS = 150


def _effective_share(target: UnitPosterior, propose: Any, draws: int) -> tuple[Tensor, Tensor]:
    """A draw from a guide, and the share of its draws that importance weights would keep.

    Weights compare only within a draw of what is shared, so each gets several proposals.
    """
    some, repeats = torch.linspace(0, draws - 1, 8).long(), 64
    many = target.at(some.repeat_interleave(repeats))
    x, log_q = propose(many, some.repeat_interleave(repeats))
    weights = (many.log_density(x) - log_q).unflatten(0, (len(some), repeats)).softmax(1)
    share = (1 / weights.square().sum(1) / repeats).nan_to_num(0.0).mean(0)
    return propose(target, torch.arange(draws))[0], share


def svi(target: UnitPosterior, mode: Mode, draws: int) -> tuple[Tensor, Tensor]:
    """A full-rank Gaussian for each draw and row, refined from the Laplace approximation."""
    guides, rows, slots = mode.x.shape
    particles = draws if target.varies else 64
    shift = torch.zeros(guides, rows, slots, requires_grad=True)
    raw = torch.zeros(guides, rows, slots, slots, requires_grad=True)
    optimiser = torch.optim.Adam([shift, raw])

    def propose(_: UnitPosterior, which: Tensor, z: Tensor | None = None) -> tuple[Tensor, Tensor]:
        which = which % guides
        z = torch.randn(len(which), rows, slots) if z is None else z
        log_sd = raw[which].diagonal(0, 2, 3)
        offset = shift[which] + log_sd.exp() * z + (raw[which].tril(-1) * z.unsqueeze(2)).sum(3)
        log_q = -0.5 * z.square().sum(2) - log_sd.sum(2)
        return Mode(*(a[which] for a in mode)).place(offset), log_q

    for step in range(_STEPS):
        optimiser.param_groups[0]["lr"] = 0.08 * 0.03 ** (step / _STEPS)
        optimiser.zero_grad()
        noise = torch.randn(particles, rows, slots)
        for z in (noise, -noise):
            with torch.enable_grad():
                x, _ = propose(target, torch.arange(particles), z)
                factor = (raw.tril(-1) + torch.diag_embed(raw.diagonal(0, 2, 3).exp())).detach()
                # The path-derivative gradient estimator, as in `svi.gaussian`, whose variance
                # is zero where the guide is exact. `pull` is minus the gradient of log q.
                pull = torch.linalg.solve((mode.root @ factor).mT, z.unsqueeze(3)).squeeze(3)
                (-x * (target.derivatives(x, 1)[1] + pull)).sum().backward()
        optimiser.step()
    return _effective_share(target, propose, draws)


def encoded(target: UnitPosterior, encoder: Any, draws: int) -> tuple[Tensor, Tensor]:
    """Draws from a trained amortised guide."""

    def propose(target: UnitPosterior, which: Tensor) -> tuple[Tensor, Tensor]:
        free, log_q = encoder.propose(target.likelihood.unknowns, target.likelihood.rows, which)
        return target.pack(free), log_q

    return _effective_share(target, propose, draws)


def nuts(target: UnitPosterior, mode: Mode, draws: int) -> tuple[Tensor, Tensor]:
    """One chain over all draws and rows together, of which the last state is kept.

    A second chain is run only for `r_hat`, which is pooled over the draws.
    """
    shape = (draws, *target.used.shape)

    # The caller holds the lock on Pyro's global state and waits, while one sampler thread works.
    @torch.no_grad()
    def density(z: np.ndarray) -> tuple[float, np.ndarray]:
        value, slope = target.derivatives(mode.place(torch.tensor(z).reshape(shape)), 1)
        return value.sum().item(), (mode.root * slope.unsqueeze(3)).sum(2).flatten().cpu().numpy()

    z, _ = nutpie.sample(
        lambda: density,
        lambda rng: rng.normal(size=shape).ravel() / 2,
        int(np.prod(shape)),
        draws=20,
        chains=2,
        warmup=60,
        target_accept=0.8,
        seed=int(torch.randint(2**31, ())),
        parallel=False,
        progress=False,
    )
    chains = torch.from_numpy(z).reshape(2, -1, *shape)
    within = chains.var(1).mean((0, 1))
    r_hat = (chains.flatten(0, 1).var(0).mean(0) / within).sqrt().amax(1)
    return mode.place(chains[0, -1]), r_hat
