"""Laplace's approximation for every row of a long table, at one value of what is shared."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import biject_to

from cfpp.errors import DataError, FitError, listing
from cfpp.inference.density.free_cells import RowGaussians
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.units import laplace
from cfpp.inference.units.unit_posterior import SharedDraws, UnitPosterior, posteriors_of_rows
from cfpp.structure.variables import Program, padded

MAX_CELLS = 4  # free cells of one row
_NEWTON_STEPS = 80
_PRIOR_STARTS = 3
_DISTANCES = [1.3**k for k in range(32)]  # from a mode, in standard deviations, up to 3,400
_ALWAYS_SEARCHED = 300  # evenly spaced rows, and as many that the model explains worst


def obstacle(unknowns: Unknowns) -> str:
    """Why the rows' free cells cannot each be given a Gaussian, if they cannot."""
    if unknowns.roles.are_coupled:
        return "the units affect each other"
    if unknowns.evidence.has_hidden_lags:
        return "some rows read unknowns of earlier rows"
    if unknowns.rough:
        return f"the evidence on {listing(unknowns.rough)} jumps as a unit's unknowns change"
    if (most := int(unknowns.free_counts.max())) > MAX_CELLS:
        return f"a row has {most} continuous unknowns, and the limit is {MAX_CELLS}"
    return ""


def cannot_tile(unknowns: Unknowns, why: str) -> FitError:
    return FitError(
        f"For a large table, or with `batch_size`, SVI draws {listing(unknowns.free)} from around "
        f"each unit's most likely value. That fails here, because {why}. Fit by NUTS, on a sample "
        "of the rows if they are too many, and abduct any others a part at a time."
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


def _rises_again(target: UnitPosterior, mode: laplace.Mode, elsewhere: Tensor) -> Tensor:
    """The rows whose density goes up again on the way out from their mode.

    It is followed both ways along each cell, and along the line to a point `elsewhere`.
    """
    slots = mode.x.shape[2]
    lines = [*torch.eye(slots), *([elsewhere - mode.x] if slots > 1 else [])]
    distances = torch.tensor(_DISTANCES)[:, None, None]
    rises = torch.zeros(len(target.used), dtype=torch.bool)
    for line in (line.expand_as(mode.x) for line in lines):
        sds_long = torch.linalg.solve_ex(mode.root, line.unsqueeze(3))[0].norm(dim=2)
        for step in line / sds_long, -line / sds_long:
            heights = target.log_density(mode.x + distances * step)
            lowest = torch.cat([mode.value, heights[:-1]]).cummin(0).values
            rises |= (heights > lowest + 1e-6 * (1 + heights.abs())).any(0)
    return rises


def _largest_mode(target: UnitPosterior, known: laplace.Mode) -> tuple[laplace.Mode, Tensor]:
    """Search from far and wide: each row's mode of most mass, and whether another one matters.

    Unlike `laplace.single_mode`, it ranks modes by mass, and ignores searches that reach none.
    """
    pairs = zip(known, laplace.modes(target, laplace.STARTS), strict=True)
    modes = laplace.Mode(*(torch.cat(pair) for pair in pairs))
    masses = modes.log_mass.where(modes.reached, -torch.inf)
    largest_mass, place = masses.max(0, keepdim=True)
    largest = laplace.Mode(*(a.take_along_dim(padded(place, a.dim()), 0) for a in modes))
    is_elsewhere = largest.distance_to(modes.x) > laplace.SAME_MODE
    is_rival = is_elsewhere & (masses > largest_mass - laplace.NEGLIGIBLE)
    return largest, is_rival.any(0)


class _Modes:
    """The best mode so far of every row: its Gaussian, its height, and whether it was reached."""

    def __init__(self, unknowns: Unknowns) -> None:
        n, slots = unknowns.roles.n, int(unknowns.free_counts.max())
        self.gaussians = RowGaussians(torch.zeros(n, slots), torch.zeros(n, slots, slots))
        self.heights = torch.full([n], torch.inf)  # it stays so in a row with no free cell
        self.reached = torch.ones(n, dtype=torch.bool)

    def of(self, target: UnitPosterior) -> laplace.Mode:
        rows = target.likelihood.rows
        gaussians = self.gaussians.of(rows, target.used.shape[1])
        parts = gaussians.centre, self.heights[rows], gaussians.root, self.reached[rows]
        return laplace.Mode(*(part[None] for part in parts))

    def keep(self, target: UnitPosterior, mode: laplace.Mode) -> None:
        rows, slots = target.likelihood.rows, target.used.shape[1]
        self.gaussians.centre[rows, :slots] = mode.x[0]
        self.gaussians.root[rows, :slots, :slots] = mode.root[0]
        self.heights[rows], self.reached[rows] = mode.value[0], mode.reached[0]


def row_gaussians(given: SharedDraws, unknowns: Unknowns) -> RowGaussians:
    """The Gaussian at each row's one mode, in the middle of the draws of what is shared.

    A wide search of every row would take too long. It is kept for those in which a quick look
    shows a sign of another mode, and for a sample of the rest.
    """
    middle = SharedDraws(_middle(unknowns.program, given.shared), given.params, 1)
    rows, units = unknowns.free_counts.nonzero()[:, 0], unknowns.evidence.units
    modes, is_searched = _Modes(unknowns), torch.zeros(unknowns.roles.n, dtype=torch.bool)
    for target in posteriors_of_rows(middle, unknowns, rows, len(_DISTANCES) // 2):
        starts = target.prior(_PRIOR_STARTS)
        best = target.log_density(starts).argmax(0)[None, :, None]
        mode = laplace.find_mode(target, starts.take_along_dim(best, 0), _NEWTON_STEPS)
        modes.keep(target, mode)
        is_doubtful = _rises_again(target, mode, starts.mean(0, keepdim=True)) | ~mode.reached[0]
        is_searched[target.likelihood.rows] = is_doubtful
    is_searched[rows[torch.linspace(0, len(rows) - 1, _ALWAYS_SEARCHED).long()]] = True
    is_searched[modes.heights.argsort()[:_ALWAYS_SEARCHED]] = True
    for target in posteriors_of_rows(middle, unknowns, is_searched.nonzero()[:, 0], laplace.STARTS):
        mode, has_rival = _largest_mode(target, modes.of(target))
        modes.keep(target, mode)
        if has_rival.any():
            with_rivals = units.at(target.likelihood.rows[has_rival])
            raise cannot_tile(unknowns, f"the posterior has several modes {with_rivals}")
    if (is_impossible := modes.heights == -torch.inf).any():
        raise DataError(
            f"No values of {listing(unknowns.free)} were found that make the evidence possible "
            f"{units.where(is_impossible)}. Check the data. If it is right, use `method='nuts'`."
        )
    if not modes.reached.all():
        raise cannot_tile(unknowns, f"no such value was found {units.where(~modes.reached)}")
    return modes.gaussians
