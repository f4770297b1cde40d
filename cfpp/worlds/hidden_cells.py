"""The hidden cells of a world, drawn exactly when a tile is needed."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cfpp.inference.density.free_cells import CellDraws
from cfpp.inference.density.row_likelihood import RowLikelihood, State
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.hidden_past.likelihood import ChainLikelihood, likelihood_of
from cfpp.noise import keyed
from cfpp.runtime.tiles import TILE, cut, spans
from cfpp.worlds.abduction import Abduction

_DRAWS_TOGETHER, _MOST_TILES = 32, 16


def _width(likelihood: RowLikelihood, abduction: Abduction) -> int:
    """The numbers that one draw is counted as, when the draws are cut into runs."""
    if not isinstance(likelihood, ChainLikelihood):
        return likelihood.width
    if likelihood.is_only_branched and not abduction.shared:
        return 1  # one evaluation serves all draws
    # Each run steps through the periods in Python, so a long series takes larger runs.
    return max(min(likelihood.width, TILE // _DRAWS_TOGETHER), likelihood.width // _MOST_TILES)


class HiddenCells:
    """Discrete, solved and bounded cells, given the shared draws and any sampled `free` cells."""

    def __init__(self, unknowns: Unknowns, free: Mapping[str, CellDraws]) -> None:
        self.unknowns, self.free = unknowns, free
        roles = unknowns.roles
        cells = {
            v.name: roles.hidden[v.name] | roles.interval[v.name]
            for v in roles.sites
            if v.kind == "sample"
        }
        self.cells: Mapping[str, Tensor] = {
            name: mask for name, mask in cells.items() if mask.any()
        }
        self._likelihoods: dict[tuple[int, int], RowLikelihood] = {}
        self._tables: tuple[object, list[Any]] = (None, [])
        self._last: tuple[object, Mapping[str, Tensor]] = (None, {})

    def __reduce__(self) -> Any:
        return HiddenCells, (self.unknowns, self.free)  # without what it has at hand

    def fill(self, abduction: Abduction, draws: slice, rows: slice) -> Mapping[str, Tensor]:
        # Worlds that are compared ask for the same tile in turn.
        if self._last[0] != (abduction.identity, draws, rows):
            if (rows.start, rows.stop) not in self._likelihoods:
                likelihood = likelihood_of(self.unknowns, torch.arange(rows.start, rows.stop))
                self._likelihoods = {(rows.start, rows.stop): likelihood}
            likelihood = self._likelihoods[rows.start, rows.stop]
            # Few distinct rows make small tables, which are worked out for many tiles at once.
            runs = spans(slice(0, abduction.size[0]), _width(likelihood, abduction))
            parts = [
                self._draw(
                    abduction,
                    likelihood,
                    run,
                    slice(max(run.start, draws.start), min(run.stop, draws.stop)),
                    rows,
                )
                for run in runs
                if run.start < draws.stop and draws.start < run.stop
            ]
            drawn = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
            self._last = (abduction.identity, draws, rows), drawn
        return self._last[1]

    def _state(self, abduction: Abduction, draws: slice, rows: slice) -> State:
        shared = {name: cut(values, draws) for name, values in abduction.shared.items()}
        return State(
            shared, abduction.params, {name: a[draws, rows] for name, a in self.free.items()}
        )

    def _draw(
        self, abduction: Abduction, likelihood: RowLikelihood, run: slice, draws: slice, rows: slice
    ) -> dict[str, Tensor]:
        positions = torch.arange(draws.start, draws.stop)[:, None]

        def uniform(purpose: str, units: Tensor, shape: tuple[int, ...]) -> Tensor:
            key = abduction.key("hidden", purpose)
            return keyed.uniform(key, positions, units, shape, abduction.copies)

        state = self._state(abduction, draws, rows)
        if isinstance(likelihood, ChainLikelihood):
            return likelihood.draw_cells(state, uniform)
        if self.unknowns.summed and self._tables[0] != (run, rows):
            self._tables = (run, rows), likelihood.tables(self._state(abduction, run, rows))
        within = slice(draws.start - run.start, draws.stop - run.start)
        tables = [
            [(*step[:2], cut(step[2], within)) for step in steps] for steps in self._tables[1]
        ]
        drawn = likelihood.draw(state, tables, uniform)
        return {name: a.expand(len(positions), *a.shape[1:]) for name, a in drawn.items()}
