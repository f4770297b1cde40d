"""SVI on a long table whose units have continuous unknowns of their own.

A guide for all of them would be too large to hold, and its small error in each unit would add up
to a large one in the parameters. So the unknowns are integrated out of each row, the default guide
is fitted to the shared parameters alone, and the unknowns are drawn later, by `tiled_cells`.
"""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfpp.inference.density.adaptive_integrals import AdaptiveIntegrals
from cfpp.inference.density.free_cells import Quadrature
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.density.revision import TOTAL_ERROR
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.inference.svi import default, gaussian, minibatches, pyro_elbo
from cfpp.inference.units import row_modes
from cfpp.inference.units.tiled_cells import TiledCells, from_gaussians
from cfpp.inference.units.unit_posterior import SharedDraws, batches_of_rows
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import fits_in_memory

_HELD = 2**30 // 8  # draws times cells: above 1 GiB, the default guide does not hold them
_PILOT_ROWS = 5000
_PILOT_DRAWS = 6
_ORDERS = 3, 5, 7, 10, 14, 20, 28, 40, 56
_MAX_POINTS = 10**8  # over all the rows
_MAX_FITS = 4
NOT_COMPILED = "the model cannot be compiled for minibatches"


class _Pilot(NamedTuple):
    """A first estimate of the parameters, which says where each row's unknowns lie."""

    vector: np.ndarray  # the shared latents, unconstrained, and then the params that are learned
    estimate: SharedDraws  # the same, as one draw
    test_draws: SharedDraws  # about as far from it, and from each other, as the fit's will be


def obstacle(unknowns: Unknowns) -> str:
    """Why a table cannot be fitted in this way, if it cannot."""
    return minibatches.obstacle(unknowns) or row_modes.obstacle(unknowns)


def _is_asked(unknowns: Unknowns, options: SamplerOptions) -> bool:
    return options.guide is None and unknowns.roles.n > (options.batch_size or np.inf)


def is_wanted(unknowns: Unknowns, options: SamplerOptions) -> bool:
    """Whether the units' unknowns are too many for the guide, or minibatches were asked for."""
    if options.method != "svi" or not unknowns.free or unknowns.are_integrated:
        return False
    held = options.chains * options.draws * int(unknowns.free_counts.sum())
    if options.guide is not None:
        return options.guide in pyro_elbo.AMORTISED and not fits_in_memory(held)
    return _is_asked(unknowns, options) or unknowns.roles.n > minibatches.LONG or held > _HELD


def _as_draws(log_density: LogDensity, vectors: np.ndarray, seed: int) -> SharedDraws:
    state = log_density.state(torch.from_numpy(vectors))
    shared = log_density.shared_values(state, len(vectors), seed)
    return SharedDraws(shared, state.params, len(vectors))


def _pilot(
    unknowns: Unknowns, params: dict[str, Tensor], learn_params: bool, options: SamplerOptions
) -> _Pilot:
    """A mean-field fit to a sample of the rows. The amortised guide first trains any params."""
    rng = np.random.default_rng(options.seed)
    if options.guide is not None and params:
        params = pyro_elbo.params_from_minibatches(unknowns, options)
    n = unknowns.roles.n
    rows = torch.from_numpy(np.sort(rng.permutation(n)[:_PILOT_ROWS]))
    log_density = LogDensity(unknowns, params, learn_params, rows)
    start = gaussian.warm_start(log_density, log_density.density(), rng, lambda: None)
    shared, cells, _ = log_density.sizes
    # A mean-field scale is that of one parameter given all the rest, so it is doubled.
    scale, share = 2 * start.scale[:shared], len(rows) / n
    # The whole table's posterior is off the pilot's centre, and narrower by the root of the share.
    offset = rng.normal(size=shared) * (1 - share) ** 0.5
    spread = rng.normal(size=(_PILOT_DRAWS, shared)) * share**0.5
    vectors = np.tile(start.x, (_PILOT_DRAWS, 1))
    vectors[:, :shared] += scale * (offset + spread)
    return _Pilot(
        np.delete(start.x, slice(shared, shared + cells)),
        _as_draws(log_density, start.x[None], options.seed),
        _as_draws(log_density, vectors, options.seed),
    )


def _log_likelihoods(unknowns: Unknowns, quadrature: Quadrature, given: SharedDraws) -> Tensor:
    """The log likelihood of all the rows that have free cells, in a few of the draws."""
    integrated = unknowns.with_plan(integrates=True, quadrature=quadrature)
    states = given.few_states()
    totals = torch.zeros(len(states))
    points = quadrature.order ** int(unknowns.free_counts.max())
    for rows in batches_of_rows(unknowns, torch.arange(unknowns.roles.n), points):
        integrals = AdaptiveIntegrals(integrated, rows)
        totals += torch.stack([integrals(state).rows.sum() for state in states])
    return totals


def _agree(totals: Tensor, others: Tensor, rows: int) -> bool:
    """Whether two log likelihoods, each summed over the rows in some draws, give the same fit."""
    gaps = totals - others
    has_same_shape = gaps.std(correction=0) < TOTAL_ERROR
    # Params are the same in each draw, so that says nothing of them. The mean error of a row moves
    # a param by about as much, and must be small beside a standard error of 1 / sqrt(rows).
    has_same_params = gaps.mean().abs() / rows < TOTAL_ERROR / rows**0.5
    return bool(has_same_shape and has_same_params)


def _coarsest_accurate(
    unknowns: Unknowns, placed_at: SharedDraws, tested_at: SharedDraws
) -> tuple[Quadrature, Tensor]:
    """The first quadrature that agrees with the next order, and the next one's log likelihoods."""
    gaussians = row_modes.row_gaussians(placed_at, unknowns)
    coarse = _log_likelihoods(unknowns, Quadrature(gaussians, _ORDERS[0]), tested_at)
    for order, next_order in itertools.pairwise(_ORDERS):
        if (order**unknowns.free_counts).sum() > _MAX_POINTS:
            why = f"integrating them out would take over {_MAX_POINTS:,} points to be accurate"
            raise row_modes.cannot_tile(unknowns, why)
        finer = _log_likelihoods(unknowns, Quadrature(gaussians, next_order), tested_at)
        if _agree(coarse, finer, unknowns.roles.n):
            return Quadrature(gaussians, order), finer
        coarse = finer
    raise row_modes.cannot_tile(unknowns, "the posterior is too far from Gaussian to integrate")


def _settled_fit(
    unknowns: Unknowns, params: dict[str, Tensor], learn_params: bool, options: SamplerOptions
) -> tuple[TiledCells, Diagnostics] | None:
    """Fit, place each row's points again at the result, and go on until that changes nothing.

    None if the model cannot be compiled.
    """
    pilot = _pilot(unknowns, params, learn_params, options)
    start, given = pilot.vector, pilot.estimate
    with isolated(options.seed), torch.no_grad():
        quadrature, _ = _coarsest_accurate(unknowns, pilot.estimate, pilot.test_draws)
    for _ in range(_MAX_FITS):
        integrated = unknowns.with_plan(integrates=True, quadrature=quadrature)
        batches = minibatches.Minibatches(integrated, dict(given.params), learn_params, options)
        batches.centre = start
        if not batches.serves():
            return None
        vectors, diagnostics = default.fit(batches, options)
        start, given = vectors.mean(0), _as_draws(batches, vectors, options.seed)
        del batches  # it holds a copy of the table
        with isolated(options.seed), torch.no_grad():
            as_fitted = _log_likelihoods(unknowns, quadrature, given)
            quadrature, finer = _coarsest_accurate(unknowns, given, given)
            if _agree(as_fitted, finer, unknowns.roles.n):
                cells = from_gaussians(quadrature.gaussians, given, unknowns, options.seed)
                return cells, diagnostics
    raise row_modes.cannot_tile(unknowns, "the fit moves each time that those values are found")


def fit(
    unknowns: Unknowns, params: dict[str, Tensor], learn_params: bool, options: SamplerOptions
) -> tuple[TiledCells, Diagnostics] | None:
    """The units' cells, which hold the draws of what is shared too, and how the fit went.

    None if the model's form does not allow it. That is an error if minibatches were asked for.
    """
    why = obstacle(unknowns)
    fitted = None if why else _settled_fit(unknowns, params, learn_params, options)
    if fitted is None and _is_asked(unknowns, options):
        raise minibatches.refusal(why or NOT_COMPILED)
    return fitted
