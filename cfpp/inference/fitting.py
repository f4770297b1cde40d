"""Draws of everything unknown at once, by NUTS or SVI."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import DataError, FitError
from cfpp.inference import abduction, default_svi, guided, health, minibatches, nuts
from cfpp.inference.health import Diagnostics
from cfpp.inference.options import Options
from cfpp.inference.planning import guesses, replanned
from cfpp.inference.potential import Potential
from cfpp.inference.unknowns import Unknowns
from cfpp.program.evidence import Evidence
from cfpp.program.facts import Facts
from cfpp.program.tiles import check_size
from cfpp.program.variables import Program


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
    # Threads that keep coming back to Python lose more in waiting for it than they gain.
    crowded = potential.hindrance and potential.joint.width < 20_000
    x, stats = nuts.sample(
        potential.density,
        potential.nearby,
        potential.dim,
        draws=options.draws,
        chains=options.chains,
        warmup=options.warmup,
        target_accept=options.target_accept,
        seed=options.seed,
        parallel=potential.route == "traced" and not crowded,
        progress=options.progress,
        native=potential.native,
        hindrance=potential.hindrance,
    )
    return x.reshape(-1, potential.dim), stats


def _sample(potential: Potential, options: Options) -> Posterior:
    count, stats, guide = options.chains * options.draws, dict[str, np.ndarray](), None
    check_size(
        count * potential.dim,
        f"{count:,} draws of {potential.dim:,} unknowns",
        "Use fewer draws; or fit a sample of the rows, and abduct the others a part at a time.",
    )
    potential.centre  # noqa: B018  (impossible evidence is refused here, before any sampling)
    diagnostics = Diagnostics("exact")
    if not potential.dim:
        x = np.zeros((count, 0))
    elif options.method == "nuts":
        x, stats = _nuts(potential, options)
    elif options.guide is None:
        x, diagnostics = default_svi.fit(potential, options)
    else:
        x, diagnostics, guide = guided.fit(potential, options)
    state = potential.state(torch.from_numpy(x))
    shared = potential.shared_values(state, count, options.seed)
    if stats:
        free = {name: state.free[name][:, mask] for name, mask in potential.unknowns.free.items()}
        watched = {
            k: a.unflatten(0, (options.chains, -1)).cpu().numpy()
            for k, a in (shared | free).items()
        }
        diagnostics = health.of_chains(watched, stats)
    return Posterior(
        potential.unknowns, shared, state.free, state.points, diagnostics, stats, guide
    )


def refuse_rough(unknowns: Unknowns) -> None:
    if unknowns.rough:
        name, why = next(iter(unknowns.rough.items()))
        raise DataError(
            f"Cannot sample by gradients given the deterministic site {name!r}: {why}. Write it "
            "with comparisons of a noise of its own (`u < p`), as a `pyro.sample` site, or give "
            "the quantity before rounding a `pandas.Interval` as evidence."
        )


def fit(program: Program, evidence: Evidence, learn: str, options: Options) -> Posterior:
    """Sample, probe the model again at the posterior, and resample if that changes the plan."""
    points = program.initial_points()
    unknowns = Unknowns(program, evidence, learn, guesses(program, evidence), points)
    for _ in range(6):
        refuse_rough(unknowns)
        potential = minibatches.chosen(unknowns, points, learn == "all", options)
        posterior = _sample(potential or Potential(unknowns, points, learn == "all"), options)
        better = replanned(unknowns, posterior.shared, posterior.points, posterior.free)
        if better is None:
            return posterior
        unknowns = better
    raise FitError(
        "The model's structure keeps changing with its parameters. Simplify its equations."
    )


def facts_of(posterior: Posterior, chains: int, draws: int, seed: int) -> Facts:
    unknowns, method = posterior.unknowns, posterior.diagnostics.method
    given = unknowns.program, unknowns.evidence, chains, draws, seed, posterior.points
    facts = Facts(*given, posterior.shared, method=method, diagnostics=posterior.diagnostics)
    return abduction.with_hidden(facts, unknowns, posterior.free, method)
