"""Draws of everything unknown at once, by NUTS or SVI."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from cfpp.errors import DataError, FitError
from cfpp.inference import gaussian, health, nuts, optimise
from cfpp.inference.health import Diagnostics
from cfpp.inference.joint import State
from cfpp.inference.planning import guesses, replanned
from cfpp.inference.potential import Potential
from cfpp.inference.terms import NEVER
from cfpp.inference.unknowns import Unknowns
from cfpp.noise import keyed
from cfpp.program.evidence import Evidence
from cfpp.program.isolation import isolated
from cfpp.program.tiles import spans
from cfpp.program.variables import Program


@dataclass(frozen=True)
class Options:
    method: str
    draws: int
    chains: int
    seed: int
    progress: bool = False
    guide: Any = None
    warmup: int = 600
    target_accept: float = 0.85
    max_steps: int = 20_000
    batch_size: int | None = None


@dataclass(frozen=True)
class Posterior:
    """Arrays with the draws of all chains on their first axis."""

    unknowns: Unknowns
    shared: Mapping[str, Tensor]
    free: Mapping[str, Tensor]
    points: Mapping[str, Tensor]
    diagnostics: Diagnostics
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    guide: Any = None


def _nuts(potential: Potential, options: Options) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    x, stats = nuts.sample(
        potential.density,
        potential.nearby,
        potential.dim,
        draws=options.draws,
        chains=options.chains,
        warmup=options.warmup,
        target_accept=options.target_accept,
        seed=options.seed,
        parallel=potential.route == "traced",
        progress=options.progress,
    )
    return x.reshape(-1, potential.dim), stats


def _default_svi(potential: Potential, options: Options) -> tuple[np.ndarray, Diagnostics]:
    rng, density = np.random.default_rng(options.seed), potential.density()
    with tqdm(desc="SVI", unit=" steps", disable=not options.progress, mininterval=0.5) as bar:
        start = gaussian.warm_start(potential, density, rng, bar.update)
        guide = gaussian.Gaussian(potential, density, start, rng)
        climb = optimise.adam(
            guide.elbo,
            guide.initial,
            guide.scale,
            options.max_steps,
            tolerance(potential),
            bar.update,
        )
    x, ratios = guide.sample(climb.x, options.chains * options.draws)
    return x, health.of_guide(ratios, climb.values, climb.converged)


def tolerance(potential: Potential) -> float:
    """A gain in the ELBO too small to wait for. A network can gain a little for ever."""
    modules = any(point.in_module for point in potential.program.points.values())
    return 0.05 + 2e-3 * potential.unknowns.roles.n * modules


def constrained(potential: Potential, state: State, count: int, seed: int) -> dict[str, Tensor]:
    """The shared latents' values in each draw, with the discrete ones drawn from their conditional."""
    names = tuple(v.name for v in potential.unknowns.roles.shared_latents)
    choices = max(map(len, potential.choices.values()), default=1)
    parts = []
    with isolated(), torch.no_grad():
        for part in spans(slice(0, count), potential.joint.width * choices) if names else ():
            size = part.stop - part.start
            shared = {k: a[part].repeat_interleave(choices, 0) for k, a in state.shared.items()}
            shared |= {
                k: a.repeat(size, *[1] * (a.dim() - 1)) for k, a in potential.choices.items()
            }
            free = {k: a[part].repeat_interleave(choices, 0) for k, a in state.free.items()}
            if not potential.choices:
                parts.append(
                    potential.joint.shared_values(State(shared, state.points, free), names)
                )
                continue
            found = potential.joint(State(shared, state.points, free), values=names)
            total = (found.shared + found.rows @ potential.joint.counts).nan_to_num(
                NEVER, NEVER, NEVER
            )
            below = total.expand(size * choices).reshape(size, choices).softmax(1).cumsum(1)[:, :-1]
            u = keyed.uniform(
                keyed.key(seed, "choice"), torch.arange(part.start, part.stop), torch.tensor(0)
            )
            chosen = torch.arange(size) * choices + (below < u[:, None]).sum(1)
            parts.append(
                {
                    name: found.found[name].expand(size * choices, *found.found[name].shape[1:])[
                        chosen
                    ]
                    for name in names
                }
            )
    return {name: torch.cat([part[name] for part in parts]) for name in names}


def _sample(potential: Potential, options: Options) -> Posterior:
    count, stats = options.chains * options.draws, {}
    potential.centre  # noqa: B018  (impossible evidence is refused here, before any sampling)
    diagnostics = Diagnostics("exact")
    if not potential.dim:
        x = np.zeros((count, 0))
    elif options.method == "nuts":
        x, stats = _nuts(potential, options)
    elif options.guide is None:
        x, diagnostics = _default_svi(potential, options)
    else:
        raise NotImplementedError
    state = potential.state(torch.from_numpy(x))
    shared = constrained(potential, state, count, options.seed)
    if stats:
        free = {name: state.free[name][:, mask] for name, mask in potential.unknowns.free.items()}
        watched = {
            k: a.unflatten(0, (options.chains, -1)).numpy() for k, a in (shared | free).items()
        }
        diagnostics = health.of_chains(watched, stats)
    return Posterior(potential.unknowns, shared, state.free, state.points, diagnostics, stats)


def fit(program: Program, evidence: Evidence, learn: str, options: Options) -> Posterior:
    """Sample, then look at the model again from the posterior, and resample if that changes the plan."""
    points = program.initial_points()
    unknowns = Unknowns(program, evidence, learn, guesses(program, evidence), points)
    for _ in range(6):
        if unknowns.rough:
            name, why = next(iter(unknowns.rough.items()))
            raise DataError(
                f"Cannot sample by gradients given the deterministic site {name!r}: {why}. Write it "
                "with comparisons of a noise of its own (`u < p`), as a `pyro.sample` site, or give "
                "the quantity before rounding a `pandas.Interval` as evidence."
            )
        posterior = _sample(Potential(unknowns, points, learn == "all"), options)
        better = replanned(unknowns, posterior.shared, posterior.points, posterior.free)
        if better is None:
            return posterior
        unknowns = better
    raise FitError(
        "The model's structure keeps changing with its parameters. Simplify its equations."
    )
