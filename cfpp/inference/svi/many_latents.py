"""SVI on a long table whose units have continuous unknowns of their own.

A guide for all of them would be too large to hold, and its small error in each unit would add up
to a large one in the parameters. So the unknowns are integrated out of each row, the default guide
is fitted to the shared parameters alone, and the unknowns are drawn later, by `tiled_cells`.
"""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfpp.inference.density.adaptive_integrals import AdaptiveIntegrals
from cfpp.inference.density.free_cells import Quadrature
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.density.revision import TOTAL_ERROR, few
from cfpp.inference.density.row_likelihood import State
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.inference.svi import default, gaussian, minibatches, pyro_elbo
from cfpp.inference.svi.encoder import Encoder
from cfpp.inference.units import row_modes, tiled_cells
from cfpp.inference.units.unit_posterior import SharedDraws, batches_of_rows
from cfpp.runtime.isolation import isolated

_HELD = 2**27  # draws times cells, above which they are not held even for a short table
_PILOT_ROWS = 5000
_PILOT_DRAWS = 6
_ORDERS = 3, 5, 7, 10, 14, 20, 28, 40
_MAX_POINTS = 10**8  # over all the rows
_MAX_FITS = 4


class _Pilot(NamedTuple):
    """A first estimate of the parameters, which says where each row's unknowns lie."""

    vector: np.ndarray  # the shared latents, unconstrained, and then the params that are learned
    estimate: SharedDraws  # the same, as one draw
    likely: SharedDraws  # about as far from it, and from each other, as the fit's draws will be
    encoder: Encoder | None


def obstacle(unknowns: Unknowns) -> str:
    """Why a table cannot be fitted in this way, if it cannot."""
    return minibatches.obstacle(unknowns) or row_modes.obstacle(unknowns)


def is_wanted(unknowns: Unknowns, options: SamplerOptions) -> bool:
    """Whether the units' unknowns are too many for a guide, or minibatches were asked for."""
    is_amortised = options.guide in pyro_elbo.AMORTISED
    if options.method != "svi" or not (options.guide is None or is_amortised):
        return False
    if not unknowns.free or unknowns.are_integrated:
        return False
    is_asked = not is_amortised and unknowns.roles.n > (options.batch_size or np.inf)
    held = options.chains * options.draws * int(unknowns.free_counts.sum())
    if not (is_asked or unknowns.roles.n > minibatches.LONG or held > _HELD):
        return False
    why = obstacle(unknowns)
    if why and is_asked:
        raise minibatches.refusal(why)
    return not why


def _as_draws(log_density: LogDensity, vectors: np.ndarray, seed: int) -> SharedDraws:
    state = log_density.state(torch.from_numpy(vectors))
    shared = log_density.shared_values(state, len(vectors), seed)
    return SharedDraws(shared, state.params, len(vectors))


def _pilot(
    unknowns: Unknowns, params: dict[str, Tensor], learn_params: bool, options: SamplerOptions
) -> _Pilot:
    """A mean-field fit to a sample of the rows, after the amortised guide if that was asked for."""
    rng, encoder = np.random.default_rng(options.seed), None
    if options.guide is not None:
        params, encoder = pyro_elbo.trained_on_minibatches(unknowns, options)
    n = unknowns.roles.n
    rows = torch.from_numpy(np.sort(rng.permutation(n)[:_PILOT_ROWS]))
    log_density = LogDensity(unknowns, params, learn_params, rows)
    start = gaussian.warm_start(log_density, log_density.density(), rng, lambda: None)
    shared, cells, _ = log_density.sizes
    # A mean-field scale is that of one parameter given all the rest, so it is doubled.
    scale, share = 2 * start.scale[:shared], len(rows) / n
    error, spread = rng.normal(size=shared), rng.normal(size=(_PILOT_DRAWS, shared))
    vectors = np.tile(start.x, (_PILOT_DRAWS, 1))
    vectors[:, :shared] += scale * (error * (1 - share) ** 0.5 + spread * share**0.5)
    return _Pilot(
        np.delete(start.x, slice(shared, shared + cells)),
        _as_draws(log_density, start.x[None], options.seed),
        _as_draws(log_density, vectors, options.seed),
        encoder,
    )


def _integrated(unknowns: Unknowns, quadrature: Quadrature) -> Unknowns:
    if (quadrature.order**unknowns.free_counts).sum() > _MAX_POINTS:
        why = f"integrating them out would take over {_MAX_POINTS:,} points to be accurate"
        raise row_modes.cannot_tile(unknowns, why)
    return unknowns.with_plan(integrates=True, quadrature=quadrature)


def _log_likelihoods(unknowns: Unknowns, quadrature: Quadrature, given: SharedDraws) -> Tensor:
    """The log likelihood of all the rows that have free cells, in a few of the draws."""
    integrated, shared = _integrated(unknowns, quadrature), few(given.shared)
    totals = torch.zeros(max(map(len, shared.values()), default=1))
    points = quadrature.order ** int(unknowns.free_counts.max())
    for rows in batches_of_rows(unknowns, torch.arange(unknowns.roles.n), points):
        integrals = AdaptiveIntegrals(integrated, rows)
        for draw in range(len(totals)):
            state = State({k: a[draw, None] for k, a in shared.items()}, given.params, {})
            totals[draw] += integrals(state).rows.sum()
    return totals


def _agree(totals: Tensor, others: Tensor, rows: int) -> bool:
    """Whether two log likelihoods give the same posterior.

    They must differ by the same amount in each draw. Params do not vary between draws, and a row's
    error moves them by about that error, so its mean must be small beside their standard error.
    """
    gaps = totals - others
    return bool(
        gaps.std(correction=0) < TOTAL_ERROR and gaps.mean().abs() < TOTAL_ERROR * rows**0.5
    )


def _accurate(
    unknowns: Unknowns, placed_at: SharedDraws, tested_at: SharedDraws
) -> tuple[Quadrature, Tensor]:
    """The first quadrature that the next order does not change, and that one's log likelihoods."""
    gaussians = row_modes.row_gaussians(placed_at, unknowns)
    coarse = _log_likelihoods(unknowns, Quadrature(gaussians, _ORDERS[0]), tested_at)
    for order, next_order in itertools.pairwise(_ORDERS):
        fine = _log_likelihoods(unknowns, Quadrature(gaussians, next_order), tested_at)
        if _agree(coarse, fine, unknowns.roles.n):
            return Quadrature(gaussians, order), fine
        coarse = fine
    raise row_modes.cannot_tile(unknowns, "the posterior is too far from Gaussian to integrate")


def _shared_vectors(
    integrated: Unknowns,
    params: Mapping[str, Tensor],
    learn_params: bool,
    start: np.ndarray,
    options: SamplerOptions,
) -> tuple[np.ndarray, SharedDraws, Diagnostics]:
    """The default guide's fit from a `start`: its mean vector, its draws, and how it went."""
    log_density = minibatches.Minibatches(integrated, dict(params), learn_params, options)
    log_density.centre = start
    if not log_density.serves():
        raise row_modes.cannot_tile(integrated, "the model cannot be compiled for minibatches")
    vectors, diagnostics = default.fit(log_density, options)
    return vectors.mean(0), _as_draws(log_density, vectors, options.seed), diagnostics


def fit(
    unknowns: Unknowns, params: dict[str, Tensor], learn_params: bool, options: SamplerOptions
) -> tuple[tiled_cells.TiledCells, Diagnostics, Encoder | None]:
    """Fit, place each row's points again at the result, and go on until that changes nothing."""
    pilot = _pilot(unknowns, params, learn_params, options)
    start, given = pilot.vector, pilot.estimate
    with isolated(options.seed), torch.no_grad():
        quadrature, _ = _accurate(unknowns, pilot.estimate, pilot.likely)
    for _ in range(_MAX_FITS):
        integrated = _integrated(unknowns, quadrature)
        start, given, diagnostics = _shared_vectors(
            integrated, given.params, learn_params, start, options
        )
        with isolated(options.seed), torch.no_grad():
            as_fitted = _log_likelihoods(unknowns, quadrature, given)
            quadrature, exact = _accurate(unknowns, given, given)
            if _agree(as_fitted, exact, unknowns.roles.n):
                cells = tiled_cells.around(quadrature.gaussians, given, unknowns, options.seed)
                return cells, diagnostics, pilot.encoder
    raise row_modes.cannot_tile(unknowns, "the fit moves each time that those values are found")
