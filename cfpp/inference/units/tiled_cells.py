"""The free cells of more units than memory holds, drawn anew for each tile that is asked for.

A row's Gaussian gives proposals, and a few steps of independence Metropolis correct them to the
row's posterior within each draw of what is shared. The noise is keyed by draw and row, so a cell
has the same value in whichever tile it is drawn.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from cfpp.inference.density.adaptive_integrals import AdaptiveIntegrals, gauss_hermite
from cfpp.inference.density.free_cells import CellDraws, Quadrature, RowGaussians
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.units import laplace, row_modes
from cfpp.inference.units.unit_posterior import (
    SharedDraws,
    UnitPosterior,
    batches_of_rows,
    posteriors_of_rows,
)
from cfpp.noise import keyed
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import allocate, cut

# Proposals are logistic, for their heavy tails. This scale best covers a standard normal.
_SCALE = 0.65
_STEPS = 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48
_ROW_ERROR = 0.01  # in total variation, for any one unit
_MEAN_ERROR = 0.1  # the same over all the units, in standard errors of an average over them
_ORDER_BY_SLOTS = {1: 15, 2: 9, 3: 7, 4: 5}  # of the quadrature that estimates those
_UNRESOLVED = 0.01  # a variance over its points, below which a posterior lies between them
_KEPT = 2**24  # draws times cells, up to which they are drawn once and kept


def _log_proposal(standard: Tensor) -> Tensor:
    scaled = standard / _SCALE
    return (logsigmoid(scaled) + logsigmoid(-scaled) - math.log(_SCALE)).sum(-1)


def _errors(given: SharedDraws, unknowns: Unknowns, gaussians: RowGaussians) -> Tensor:
    """Each row's error after each number of `_STEPS`, averaged over a few draws."""
    states = given.few_states()
    errors = torch.zeros(unknowns.roles.n, len(_STEPS), dtype=torch.float32)
    for slots, order in _ORDER_BY_SLOTS.items():
        standard, log_weights = gauss_hermite(slots, order)
        log_normal = torch.distributions.Normal(0.0, 1.0).log_prob(standard).sum(1)
        proposal_shares = (log_weights - log_normal + _log_proposal(standard)).exp()[:, None]
        integrated = unknowns.with_plan(quadrature=Quadrature(gaussians, order))
        alike = (unknowns.free_counts == slots).nonzero()[:, 0]
        for rows in batches_of_rows(unknowns, alike, len(standard)):
            integrals = AdaptiveIntegrals(integrated, rows)
            for state in states:
                shares = next(integrals.terms(state)).rows.softmax(0)
                weights = shares / proposal_shares
                missed = torch.stack([laplace.share_missed(shares, weights, k) for k in _STEPS], 1)
                variances = shares.T @ standard.square() - (shares.T @ standard).square()
                missed[variances.amin(1) < _UNRESOLVED] = 1.0
                errors[rows] += missed.nan_to_num(1.0).float() / len(states)
    return errors


def _steps_needed(given: SharedDraws, unknowns: Unknowns, gaussians: RowGaussians) -> int:
    """The fewest steps of Metropolis after which neither a unit nor an average shows the start."""
    errors, units = _errors(given, unknowns, gaussians), int((unknowns.free_counts > 0).sum())
    are_enough = (errors.amax(0) < _ROW_ERROR) & (errors.sum(0) < _MEAN_ERROR * units**0.5)
    if not are_enough.any():
        worst = errors[:, -1] >= min(_ROW_ERROR, float(errors[:, -1].max()))
        where = unknowns.evidence.units.where(worst)
        raise row_modes.cannot_tile(
            unknowns,
            f"the posterior is far from Gaussian, or moves much with the parameters, {where}",
        )
    return _STEPS[int(are_enough.nonzero()[0])]


@dataclass(frozen=True)
class Recipe:
    """All that the cells' draws are made from, beside the model, the table and what is shared."""

    gaussians: RowGaussians
    steps: int
    seed: int

    def saved(self) -> dict[str, Any]:
        arrays = {"centre": self.gaussians.centre, "root": self.gaussians.root}
        return arrays | {"steps": self.steps, "seed": self.seed}

    @staticmethod
    def restored(saved: Mapping[str, Any]) -> "Recipe":
        return Recipe(RowGaussians(saved["centre"], saved["root"]), saved["steps"], saved["seed"])


class TiledCells(Mapping[str, CellDraws]):
    """Each site's free cells, as an array over (draws, rows, ...) that is drawn when indexed."""

    def __init__(self, given: SharedDraws, unknowns: Unknowns, recipe: Recipe) -> None:
        self.given, self.unknowns, self.recipe = given, unknowns, recipe
        self._last: tuple[Tensor, Tensor, dict[str, Tensor]] | None = None

    def __reduce__(self) -> Any:
        return TiledCells, (self.given, self.unknowns, self.recipe)  # without what is drawn

    def __iter__(self) -> Iterator[str]:
        return iter(self.unknowns.free)

    def __len__(self) -> int:
        return len(self.unknowns.free)

    def __getitem__(self, name: str) -> CellDraws:
        if name not in self.unknowns.free:
            raise KeyError(name)
        return _OfSite(self, name)

    def tile(self, draws: Tensor, rows: Tensor) -> dict[str, Tensor]:
        """Every site's cells in these draws and rows. The sites of a tile are asked for in turn."""
        with isolated(), torch.no_grad():
            # One unit is quick to draw, and need not wait for all the others.
            if len(rows) > 1 and self._are_few:
                return {name: cells[draws[:, None], rows] for name, cells in self._all.items()}
            last = self._last
            if not (last and torch.equal(last[0], draws) and torch.equal(last[1], rows)):
                self._last = last = draws, rows, self._drawn(draws, rows)
            return last[2]

    @property
    def _are_few(self) -> bool:
        return self.given.draws * self.unknowns.free_size <= _KEPT

    @cached_property
    def _all(self) -> dict[str, Tensor]:
        return self._drawn(torch.arange(self.given.draws), torch.arange(self.unknowns.roles.n))

    def _drawn(self, draws: Tensor, rows: Tensor) -> dict[str, Tensor]:
        distinct, places = rows.unique(return_inverse=True)
        free = {
            name: allocate((len(draws), len(distinct), *mask.shape[1:]), f"{name!r}").zero_()
            for name, mask in self.unknowns.free.items()
        }
        given = self.given._replace(shared={k: cut(a, draws) for k, a in self.given.shared.items()})
        for target in posteriors_of_rows(given, self.unknowns, distinct, len(draws)):
            columns = torch.searchsorted(distinct, target.likelihood.rows)
            for name, cells in target.unpack(self._metropolis(target, draws)).items():
                free[name][:, columns] = cells
        return free if torch.equal(distinct, rows) else {k: a[:, places] for k, a in free.items()}

    def _metropolis(self, target: UnitPosterior, draws: Tensor) -> Tensor:
        """Points over (draws, rows, slots). The first possible proposal is always accepted."""
        rows, slots = target.likelihood.rows, target.used.shape[1]
        gaussians = self.recipe.gaussians.of(rows, slots)
        points = gaussians.centre.expand(len(draws), -1, -1)
        log_weight = torch.full((len(draws), len(rows)), -torch.inf)
        for step in range(self.recipe.steps):
            key = keyed.key(self.recipe.seed, "metropolis", f"{step} {slots}")
            uniforms = keyed.uniform(key, draws[:, None], rows[None], (slots + 1,))
            # For a uniform u, log u - log(1 - u) is logistic, and their sum is its log density.
            log_u, log_rest = uniforms[..., :slots].log(), (1 - uniforms[..., :slots]).log()
            proposed = gaussians.place(_SCALE * (log_u - log_rest))
            weight = target.log_density(proposed) - (log_u + log_rest).sum(2)
            is_accepted = uniforms[..., slots].log() < weight - log_weight
            points = torch.where(is_accepted.unsqueeze(2), proposed, points)
            log_weight = torch.where(is_accepted, weight, log_weight)
        # Where no proposal was possible the point is still the mode, which must be so itself.
        if log_weight.isinf().any() and (is_stuck := target.log_density(points).isinf()).any():
            where = self.unknowns.evidence.units.at(rows[is_stuck.any(0)])
            raise row_modes.cannot_tile(self.unknowns, f"some draws rule that value out {where}")
        return points


@dataclass(frozen=True)
class _OfSite:
    """One site's part of some `TiledCells`. It is indexed by draws, or by draws and rows."""

    cells: TiledCells
    name: str

    def __len__(self) -> int:
        return self.cells.given.draws

    def __getitem__(self, index: Any) -> Tensor:
        draws, rows = index if isinstance(index, tuple) else (index, slice(None))
        rows = _positions(rows, self.cells.unknowns.roles.n)
        return self.cells.tile(_positions(draws, len(self)), rows)[self.name]


def _positions(index: slice | Tensor, length: int) -> Tensor:
    return torch.arange(*index.indices(length)) if isinstance(index, slice) else index


def from_gaussians(
    gaussians: RowGaussians, given: SharedDraws, unknowns: Unknowns, seed: int
) -> TiledCells:
    """Cells whose proposals come from these Gaussians."""
    recipe = Recipe(gaussians, _steps_needed(given, unknowns, gaussians), seed)
    return TiledCells(given, unknowns, recipe)


def of_other_units(given: SharedDraws, unknowns: Unknowns, seed: int) -> TiledCells:
    """The cells of units that do not update what is shared."""
    if why := row_modes.obstacle(unknowns):
        raise row_modes.cannot_tile(unknowns, why)
    with isolated(seed), torch.no_grad():
        return from_gaussians(row_modes.row_gaussians(given, unknowns), given, unknowns, seed)
