"""The log density of rows that read unknowns of earlier rows."""

from dataclasses import replace

import torch
from torch import Tensor

from cfpp.errors import DataError
from cfpp.inference.density.row_likelihood import Evaluation, RowLikelihood, State, Uniform
from cfpp.inference.density.terms import NEVER, Key
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.hidden_past.paths import Paths
from cfpp.inference.hidden_past.pending import PendingLags
from cfpp.inference.hidden_past.unknowns import ChainedUnknowns
from cfpp.structure.evidence import IMPOSSIBLE


class ChainLikelihood(RowLikelihood):
    """For some rows in their order, which cover whole runs.

    The pending lags are computed, one pass of the model scores all the edges, and the paths through
    them are summed. Only a run's total means anything, and not how it is shared among its rows.
    """

    def __init__(self, unknowns: ChainedUnknowns, rows: Tensor | None = None) -> None:
        self.unknowns, self.program, self.trellis = unknowns, unknowns.program, unknowns.trellis
        self.rows = rows = torch.arange(unknowns.roles.n) if rows is None else rows
        self.first = self.kind = torch.arange(len(rows))
        self._edges = edges = torch.isin(self.trellis.rows, rows).nonzero()[:, 0]
        self._edge_rows = torch.searchsorted(rows, self.trellis.rows[edges])
        self._of_edges = RowLikelihood(unknowns.of_edges, edges)
        self._pending = PendingLags(unknowns, edges, self._edge_rows)
        self._paths = Paths(self._edge_rows, self.trellis.before[edges], self.trellis.after[edges])
        self.active, self.passes = self._of_edges.active, self._of_edges.passes

    @property
    def width(self) -> int:
        return max(self._of_edges.width, len(self._edges))

    @property
    def is_only_branched(self) -> bool:
        """Whether a path through the trellis settles all the hidden cells."""
        unknowns = self._of_edges.unknowns
        return not (unknowns.summed or unknowns.free or unknowns.links or unknowns.bounded)

    def _spread(self, state: State) -> State:
        """With the free cells over the edges."""
        return replace(state, free={k: a[:, self._edge_rows] for k, a in state.free.items()})

    def _over_edges(self, state: State) -> State:
        """With the pending lags too."""
        if not self._pending.are_needed:
            return self._spread(state)
        by_value = {key: a for key, a in state.shared.items() if not isinstance(key, Key)}
        if latents := tuple(key.name for key in state.shared if isinstance(key, Key)):
            by_value |= self.shared_values(state, latents)
        return replace(self._spread(state), lags=self._pending(replace(state, shared=by_value)))

    def __call__(
        self,
        state: State,
        values: tuple[str, ...] = (),
        ceiling: tuple[str, float] | None = None,
    ) -> Evaluation:
        in_rows = ceiling if ceiling and ceiling[0] in self._of_edges.unknowns.summed else None
        evaluation = self._of_edges(self._over_edges(state), values, in_rows)
        terms = evaluation.rows[:, self._of_edges.kind]
        if ceiling and ceiling[0] in self.trellis.sizes:
            terms = torch.where(
                self.trellis.sizes[ceiling[0]][self._edges] > ceiling[1], NEVER, terms
            )
        return replace(evaluation, rows=self._paths.totals(terms))

    def far_quantile(self, state: State, name: str) -> float:
        """Always 0, as some states never occur. Only the posterior's mass then sets a cut-off."""
        return 0.0

    def shared_values(self, state: State, names: tuple[str, ...]) -> dict[str, Tensor]:
        return self._of_edges.shared_values(replace(state, free={}), names)

    def forward(self, state: State) -> dict[str, Tensor]:
        """A start for a search, in which the pending lags have their fillers."""
        drawn = self._of_edges.forward(self._spread(state))
        first_edges = torch.searchsorted(self._edge_rows, self.kind)
        return {k: a[:, first_edges] if k in state.free else a for k, a in drawn.items()}

    def draw_cells(self, state: State, uniform: Uniform) -> dict[str, Tensor]:
        """Every hidden cell, from its conditional given the evidence and the free coordinates."""
        over_edges = self._over_edges(state)
        evaluation = self._of_edges(over_edges)
        terms = evaluation.rows[:, self._of_edges.kind]
        self.check(replace(evaluation, rows=self._paths.totals(terms)))
        chosen = self._paths.draw(terms, lambda rows: uniform("path", self.rows[rows], ()))
        in_edges = self._of_edges.draw(
            over_edges, evaluation.cumulative_tables(), uniform, checked=False
        )
        draws = torch.arange(len(chosen))[:, None]
        drawn = {name: cells[draws % len(cells), chosen] for name, cells in in_edges.items()}
        for name, is_branched in self.trellis.branched.items():
            values = self.trellis.evidence.values[name][self._edges][chosen]
            drawn[name] = torch.where(is_branched[self.rows], values, drawn.get(name, values))
        return drawn

    def check(self, evaluation: Evaluation, in_every_draw: bool = False) -> None:
        self._of_edges.check(replace(evaluation, rows=torch.zeros(1, 1)))
        bad = ~(evaluation.rows > NEVER / 2)
        bad = bad.all(0) if in_every_draw else bad.any(0)
        if not bad.any():
            return
        runs, sources = self.trellis.runs, self.trellis.rows[self.passes.source]
        in_run = runs[sources] == runs[self.rows[bad][0]]
        failures = {
            name: int((~(term > NEVER / 2) & in_run).sum())
            for name, term in evaluation.terms.items()
            if self.program.variables[name].per_unit
        }
        where = f"{self.unknowns.evidence.units.at(self.rows[bad])} or just before"
        raise DataError(
            IMPOSSIBLE.format(name=repr(max(failures, key=failures.__getitem__)), where=where)
        )


def likelihood_of(
    unknowns: Unknowns, rows: Tensor | None = None, merge: bool = True
) -> RowLikelihood:
    """The kind of `RowLikelihood` that the unknowns need."""
    if isinstance(unknowns, ChainedUnknowns):
        return ChainLikelihood(unknowns, rows)
    return RowLikelihood(unknowns, rows, merge)
