"""Draws of everything unknown at once, by NUTS or SVI."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import FitError
from cfpp.inference import sandwich
from cfpp.inference.density.as_sampled import unknowns_as_sampled
from cfpp.inference.density.free_cells import CellDraws
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.density.revision import Drawn, few, guesses, settled
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.diagnostics import Diagnostics, of_chains
from cfpp.inference.mcmc import nuts
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.inference.svi import default, many_latents, minibatches, pyro_elbo
from cfpp.inference.units import routes
from cfpp.inference.units.unit_posterior import SharedDraws
from cfpp.runtime.tiles import check_size
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program

Start = Callable[[np.random.Generator], np.ndarray]
_SCOUTS, _SCOUT_WARMUP, _SCOUT_DRAWS = 12, 150, 30
_NEGLIGIBLE = 15.0  # nats


@dataclass(frozen=True)
class Posterior:
    """Arrays with the draws of all chains on their first axis."""

    unknowns: Unknowns
    shared: Mapping[str, Tensor]
    free: Mapping[str, CellDraws]
    params: Mapping[str, Tensor]
    diagnostics: Diagnostics
    stats: Mapping[str, np.ndarray] = field(default_factory=dict)
    guide: Any = None
    # For the mechanisms that were fitted alone, the little that their draws can be made again from.
    completions: tuple[Any, ...] = ()


def _scouted(log_density: LogDensity, options: SamplerOptions) -> Start:
    """Starts where short chains have ended, but for those in a mode that has next to no mass.

    A differential equation has many such modes, in which its cycles miss those of the data.
    """
    short = replace(
        options, chains=_SCOUTS, warmup=_SCOUT_WARMUP, draws=_SCOUT_DRAWS, progress=False
    )
    x, stats = _nuts(log_density, short, partial(log_density.nearby, density=log_density.density()))
    levels, best = stats["lp"].mean(1), stats["lp"].mean(1).argmax()
    is_rival = levels > levels[best] - _NEGLIGIBLE - 3 * stats["lp"][best].std()
    ends = x.reshape(_SCOUTS, _SCOUT_DRAWS, -1)[is_rival, -1]
    return lambda rng: rng.choice(ends)


def _nuts(
    log_density: LogDensity, options: SamplerOptions, start: Start
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    # Threads that keep coming back to Python lose more in waiting for it than they gain.
    crowded = log_density.hindrance and log_density.sample.width < 20_000
    unknowns = log_density.unknowns
    are_rows_apart = not (unknowns.roles.are_coupled or unknowns.evidence.has_hidden_lags)
    x, stats = nuts.sample(
        log_density.density,
        start,
        log_density.dim,
        draws=options.draws,
        chains=options.chains,
        warmup=options.warmup,
        target_accept=options.target_accept,
        is_diagonal=options.mass_matrix == "diagonal",
        shared_dim=log_density.sizes.shared if are_rows_apart else None,
        seed=options.seed,
        parallel=log_density.route == "traced" and not crowded,
        progress=options.progress,
        machine_code=log_density.machine_code,
        hindrance=log_density.hindrance,
    )
    return x.reshape(-1, log_density.dim), stats


def _way_round_size(unknowns: Unknowns, options: SamplerOptions) -> str:
    if not unknowns.free:
        return "Use fewer draws."
    was_tried = many_latents.is_wanted(unknowns, options)
    if why := many_latents.obstacle(unknowns) or (was_tried and many_latents.NOT_COMPILED):
        return (
            f"The units' unknowns cannot be drawn on demand, because {why}. Use fewer draws; or "
            "fit a sample of the rows, and abduct the others a part at a time."
        )
    return (
        "Use fewer draws; or pass `method='svi'` and no `guide`, which draws the units' unknowns "
        "on demand and does not store them."
    )


def _sample(log_density: LogDensity, options: SamplerOptions) -> Posterior:
    count, stats, guide = options.chains * options.draws, dict[str, np.ndarray](), None
    check_size(
        count * log_density.dim,
        f"{count:,} draws of {log_density.dim:,} unknowns",
        _way_round_size(log_density.unknowns, options),
    )
    log_density.centre  # noqa: B018  (impossible evidence is refused here, before any sampling)
    if needs_sandwich := log_density.unknowns.evidence.design.needs_sandwich:
        sandwich.check_adjustable(log_density, count)
    diagnostics = Diagnostics("exact")
    if not log_density.dim:
        x = np.zeros((count, 0))
    elif options.method == "nuts":
        start = (
            _scouted(log_density, options) if log_density.program.integrates else log_density.nearby
        )
        x, stats = _nuts(log_density, options, start)
    elif options.guide is None:
        x, diagnostics = default.fit(log_density, options)
    else:
        x, diagnostics, guide = pyro_elbo.fit(log_density, options)
    state = log_density.state(torch.from_numpy(x))
    shared = log_density.shared_values(state, count, options.seed)
    if stats:
        free = {name: state.free[name][:, mask] for name, mask in log_density.free.items()}
        variables = log_density.program.variables
        watched = {
            variables[k].in_words: a.unflatten(0, (options.chains, -1)).cpu().numpy()
            for k, a in (shared | free).items()
        }
        diagnostics = of_chains(watched, stats)
    posterior = Posterior(
        log_density.unknowns, shared, state.free, state.params, diagnostics, stats, guide
    )
    return _with_design_width(posterior, log_density, x, options) if needs_sandwich else posterior


def _with_design_width(
    posterior: Posterior, log_density: LogDensity, x: np.ndarray, options: SamplerOptions
) -> Posterior:
    """The posterior whose vectors are `x`, as wide as its weights and clusters make it."""
    if isinstance(log_density, minibatches.Minibatches):
        log_density = LogDensity(
            log_density.unknowns, log_density.params, bool(log_density.transforms)
        )
    x, doubts = sandwich.adjusted(log_density, x)
    shared = log_density.shared_values(log_density.state(torch.from_numpy(x)), len(x), options.seed)
    problems = (*posterior.diagnostics.problems, *doubts)
    return replace(
        posterior, shared=shared, diagnostics=replace(posterior.diagnostics, problems=problems)
    )


def _with_free_cells(posterior: Posterior, options: SamplerOptions) -> Posterior:
    """Draws of the cells that were integrated out, within each draw of what is shared."""
    plan, shared, params = posterior.unknowns, posterior.shared, posterior.params
    probed = guesses(plan.program, plan.evidence) | few(shared)
    unknowns = Unknowns(plan.program, plan.evidence, None, probed, params, plan.tops)
    given = SharedDraws(shared, params, options.chains * options.draws)
    free, _ = routes.sample(given, unknowns, "auto", options.progress, options.seed)
    return replace(posterior, free=free)


def fit(program: Program, evidence: Evidence, learn: str, options: SamplerOptions) -> Posterior:
    """Sample, probe the model again at the posterior, and resample if that changes the plan."""
    params = program.initial_params()
    probed, integrate = guesses(program, evidence), evidence.design.needs_sandwich
    if evidence.has_hidden_lags and options.guide is not None:
        raise FitError(
            "Some rows of this long table read unknowns of earlier rows, which only NUTS and the "
            "default guide allow for. Leave `guide` out."
        )
    unknowns = unknowns_as_sampled(program, evidence, learn, probed, params, integrate)
    if unknowns.are_integrated and isinstance(options.guide, str):
        raise FitError(
            f"With {evidence.design}, the units' latents are integrated out, so there is nothing "
            "for the amortised guide to learn. Leave `guide` out."
        )

    def sample(unknowns: Unknowns) -> tuple[Posterior, Drawn]:
        is_tiled = many_latents.is_wanted(unknowns, options)
        if is_tiled and (fitted := many_latents.fit(unknowns, params, learn == "all", options)):
            cells, diagnostics = fitted
            posterior = Posterior(
                unknowns, cells.given.shared, cells, cells.given.params, diagnostics
            )
        else:
            batches = minibatches.chosen(unknowns, params, learn == "all", options)
            posterior = _sample(batches or LogDensity(unknowns, params, learn == "all"), options)
        return posterior, (posterior.shared, posterior.params, posterior.free)

    posterior = settled(unknowns, sample)
    return _with_free_cells(posterior, options) if posterior.unknowns.are_integrated else posterior
