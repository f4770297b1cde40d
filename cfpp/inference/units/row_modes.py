"""Laplace's approximation for every row of a long table, at one value of what is shared."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import biject_to

from cfpp.errors import FitError, listing
from cfpp.inference.density.free_cells import RowGaussians
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.units import laplace
from cfpp.inference.units.unit_posterior import SharedDraws, posteriors_of_rows
from cfpp.structure.variables import Program

MAX_CELLS = 4  # free cells of one row
_NEWTON_STEPS = 80
_PRIOR_STARTS = 3
_SEARCHED_ROWS = 300  # of each of two kinds, in which other modes are looked for


def obstacle(unknowns: Unknowns) -> str:
    """Why the rows' free cells cannot each be given a Gaussian, if they cannot."""
    if unknowns.roles.are_coupled:
        return "the units affect each other"
    if unknowns.evidence.has_hidden_lags:
        return "some rows read unknowns of earlier rows"
    if unknowns.rough:
        return f"{listing(unknowns.rough)} jumps as they change"
    if (most := int(unknowns.free_counts.max())) > MAX_CELLS:
        return f"a row has {most} continuous unknowns, and the limit is {MAX_CELLS}"
    return ""


def cannot_tile(unknowns: Unknowns, why: str) -> FitError:
    return FitError(
        f"With this many units, {listing(unknowns.free)} must be drawn a tile at a time, from "
        f"around each unit's most likely value. That fails here, because {why}. Fit a sample of "
        "the rows by NUTS, and abduct the others a part at a time."
    )


def _middle(program: Program, shared: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One draw in the middle of these, which is in every site's support."""
    middle = {}
    for name, draws in shared.items():
        v = program.variables[name]
        if v.discrete or v.moving_support or len(draws) == 1:
            middle[name] = draws.median(0, keepdim=True).values
        else:
            transform = biject_to(v.support)
            middle[name] = transform(transform.inv(draws).mean(0, keepdim=True))
    return middle


def row_gaussians(given: SharedDraws, unknowns: Unknowns) -> RowGaussians:
    """The Gaussian at each row's mode, in the middle of the draws of what is shared."""
    n, slots = unknowns.roles.n, int(unknowns.free_counts.max())
    middle = SharedDraws(_middle(unknowns.program, given.shared), given.params, 1)
    gaussians = RowGaussians(torch.zeros(n, slots), torch.zeros(n, slots, slots))
    heights, is_lost = torch.full([n], torch.inf), torch.zeros(n, dtype=torch.bool)
    for target in posteriors_of_rows(middle, unknowns, torch.arange(n), _PRIOR_STARTS):
        starts = target.prior(_PRIOR_STARTS)
        best = target.log_density(starts).argmax(0)[None, :, None]
        mode = laplace.find_mode(target, starts.take_along_dim(best, 0), _NEWTON_STEPS)
        rows, count = target.likelihood.rows, starts.shape[2]
        gaussians.centre[rows, :count] = mode.x[0]
        gaussians.root[rows, :count, :count] = mode.root[0]
        heights[rows], is_lost[rows] = mode.value[0], ~mode.reached[0]
    if is_lost.any():
        where = unknowns.evidence.units.where(is_lost)
        raise cannot_tile(unknowns, f"no such value was found {where}")
    _refuse_other_modes(middle, unknowns, heights)
    return gaussians


def _refuse_other_modes(middle: SharedDraws, unknowns: Unknowns, heights: Tensor) -> None:
    """Search widely in some evenly spaced rows, and in those that the model explains worst.

    A second mode comes from the model's form, or from evidence that conflicts with the prior.
    """
    rows = unknowns.free_counts.nonzero()[:, 0]
    spaced = rows[torch.linspace(0, len(rows) - 1, _SEARCHED_ROWS).long()]
    searched = torch.cat([spaced, heights.argsort()[:_SEARCHED_ROWS]]).unique()
    has_several = torch.zeros(len(heights), dtype=torch.bool)
    for target in posteriors_of_rows(middle, unknowns, searched, 32):
        has_several[target.likelihood.rows] = ~laplace.single_mode(target, 1)[1]
    if has_several.any():
        where = unknowns.evidence.units.where(has_several)
        raise cannot_tile(unknowns, f"the posterior has several modes or a wall {where}")
