"""The likelihood of a row, given that it came to be in the table."""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from cfpp.inference.density.adaptive_integrals import AdaptiveIntegrals
from cfpp.inference.density.integrals import RowIntegrals
from cfpp.inference.density.row_likelihood import Evaluation, State
from cfpp.inference.density.terms import NEVER
from cfpp.inference.density.unknowns import Unknowns


class SampleLikelihood:
    """Each row's log likelihood, less the log of its chance of selection if there was any.

    Attributes
    ----------
    evidence, selection
        The likelihood of the rows' evidence, and any of their selection alone.
    kind
        For each of the rows, its place among the distinct ones, as in `RowLikelihood`.
    """

    def __init__(self, unknowns: Unknowns, rows: Tensor, merge: bool = True) -> None:
        self.evidence: RowIntegrals | AdaptiveIntegrals
        if unknowns.plan.quadrature:
            self.evidence = AdaptiveIntegrals(unknowns, rows)
        else:
            self.evidence = RowIntegrals(unknowns, rows, merge)
        self.kind, self.selection = self.evidence.kind, None
        if unknowns.plan.selection:
            self.selection = RowIntegrals(unknowns.plan.selection, rows, merge)
            # Rows with the same evidence have the same arguments, and so the same chance.
            places = torch.zeros(int(self.kind.max()) + 1, dtype=torch.long)
            self._chance_of_kind = places.index_put((self.kind,), self.selection.kind)

    @property
    def _parts(self) -> list[RowIntegrals | AdaptiveIntegrals]:
        return [self.evidence, self.selection] if self.selection else [self.evidence]

    @property
    def width(self) -> int:
        return sum(part.likelihood.width for part in self._parts)

    def with_cells(self, cells: Mapping[Hashable, Tensor]) -> "SampleLikelihood":
        """For a minibatch, as in `RowLikelihood`. There is then no selection."""
        other = copy.copy(self)
        other.evidence = self.evidence.with_cells(cells)
        return other

    def __call__(self, state: State, values: tuple[str, ...] = ()) -> Evaluation:
        """As for `RowLikelihood`."""
        evidence = self.evidence(state, values)
        if self.selection is None:
            return evidence
        log_chance = self.selection(replace(state, free={})).rows[:, self._chance_of_kind]
        rows = torch.where(log_chance > NEVER / 2, evidence.rows - log_chance, NEVER)
        return replace(evidence, rows=rows)
