"""Draws of the free cells of a long table's rows, within each draw of what is shared.

Rows that read each other's unknowns make a run, whose cells are drawn together.
"""

from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import FitError, listing
from cfpp.inference.density.revision import refuse_rough
from cfpp.inference.density.row_likelihood import RowLikelihood, State
from cfpp.inference.density.terms import finite_or_impossible
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.hidden_past.likelihood import likelihood_of
from cfpp.inference.units.blocks import FreeCells, draws_from, slots_of
from cfpp.inference.units.unit_posterior import BlockPosterior, SharedDraws
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import allocate, check_size

_BATCH = 2**22  # draws times runs times the square of their slots


@dataclass(frozen=True)
class _RunPosterior(BlockPosterior):
    """Each block is a run, and all of them have the same number of free cells."""

    likelihood: RowLikelihood
    row_blocks: Tensor
    cells: FreeCells

    def _state(self, x: Tensor) -> State:
        return State(self.shared, self.params, self.cells.unpack(x))

    def prior(self, particles: int) -> Tensor:
        noise = torch.randn(particles, *self.used.shape)
        return self.cells.packed_into(noise, self.likelihood.forward(self._state(noise)))

    def log_density(self, x: Tensor) -> Tensor:
        by_row = self.likelihood(self._state(x)).rows
        value = x.new_zeros(x.shape[:2]).index_add(1, self.row_blocks, by_row)
        return finite_or_impossible(value)


def _draws_of(
    given: SharedDraws, unknowns: Unknowns, runs: Tensor
) -> tuple[Tensor, dict[str, Tensor]]:
    """The rows of some runs, and their free cells."""
    rows = torch.isin(unknowns.runs, runs).nonzero()[:, 0]
    row_blocks = torch.searchsorted(runs, unknowns.runs[rows])
    masks = {name: mask[rows] for name, mask in unknowns.free.items()}
    used, places = slots_of(FreeCells.blocks(masks, row_blocks), len(runs))
    cells, likelihood = FreeCells(masks, places), likelihood_of(unknowns, rows)
    target = _RunPosterior(given.shared, given.params, used, likelihood, row_blocks, cells)

    def where(blocks: Tensor) -> str:
        return unknowns.evidence.units.where(torch.isin(unknowns.runs, runs[blocks]))

    return rows, cells.unpack(draws_from(target, given.draws, listing(masks), where))


def sample(
    given: SharedDraws, unknowns: Unknowns, method: str, seed: int
) -> tuple[dict[str, Tensor], pd.DataFrame]:
    """As `routes.sample`."""
    if not unknowns.free:
        return {}, pd.DataFrame()
    if method != "auto":
        raise FitError(
            f"`method={method!r}` cannot draw unknowns that affect later periods. Use "
            "`method='auto'`."
        )
    refuse_rough(unknowns)
    free = {
        name: allocate((given.draws, *mask.shape), f"The draws of {name!r}").zero_()
        for name, mask in unknowns.free.items()
    }
    sizes = FreeCells.blocks(unknowns.free, unknowns.runs).bincount()
    with isolated(seed), torch.no_grad():
        for size in sizes[sizes > 0].unique().tolist():
            what = f"Drawing the {size:,} unknowns of one unit's history together"
            check_size(8 * given.draws * size**2, what, "Use fewer draws, or fit to these units.")
            runs_at_once = max(_BATCH // (given.draws * size**2), 1)
            for runs in (sizes == size).nonzero()[:, 0].split(runs_at_once):
                rows, drawn = _draws_of(given, unknowns, runs)
                for name, cells in drawn.items():
                    free[name][:, rows] = cells
    sampled = torch.isin(unknowns.runs, sizes.nonzero()).nonzero()[:, 0]
    return free, pd.DataFrame({"route": "jointly over time"}, index=sampled.numpy())
