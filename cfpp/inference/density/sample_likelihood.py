"""The likelihood of a row, given that it came to be in the table."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from cfpp.inference.density.equations import Link
from cfpp.inference.density.integrals import RowIntegrals
from cfpp.inference.density.row_likelihood import Evaluation, State
from cfpp.inference.density.terms import NEVER
from cfpp.inference.density.unknowns import Unknowns

Search = tuple[int, int, int]  # a root that is searched for: its part, link and readout


class SampleLikelihood:
    """Each row's log likelihood, less the log of its chance of selection if there was any.

    Attributes
    ----------
    parts
        The likelihood of the rows' evidence, and then any of their selection alone.
    kind
        For each of the rows, its place among the distinct ones.
    """

    def __init__(self, unknowns: Unknowns, rows: Tensor, merge: bool = True) -> None:
        self.parts = [RowIntegrals(unknowns, rows, merge)]
        self.kind = self.parts[0].kind
        if selection := unknowns.sampling.selection:
            self.parts.append(RowIntegrals(selection, rows, merge))
            # Rows with the same evidence have the same arguments, and so the same chance.
            places = torch.zeros(int(self.kind.max()) + 1, dtype=torch.long)
            self._chance_of_kind = places.index_put((self.kind,), self.parts[1].kind)

    @property
    def width(self) -> int:
        return sum(part.likelihood.width for part in self.parts)

    @property
    def searches(self) -> dict[Search, Link]:
        """The roots that take Newton's method, each with its link."""
        return {
            (at, i, j): link
            for at, part in enumerate(self.parts)
            for i, link in enumerate(part.unknowns.links)
            for j in range(len(link.readouts))
            if not link.affine
        }

    def __call__(
        self,
        state: State,
        roots: Mapping[Search, Tensor] | None = None,
        values: tuple[str, ...] = (),
    ) -> Evaluation:
        """As for `RowLikelihood`, with `roots` and `steps` by `Search`."""

        def roots_of(at: int) -> Any:
            return None if roots is None else {k[1:]: a for k, a in roots.items() if k[0] == at}

        evaluation = self.parts[0](state, roots_of(0), values)
        steps = {(0, *key): step for key, step in evaluation.steps.items()}
        if len(self.parts) == 1:
            return replace(evaluation, steps=steps)
        selection = self.parts[1](replace(state, free={}), roots_of(1))
        steps |= {(1, *key): step for key, step in selection.steps.items()}
        log_chance = selection.rows[:, self._chance_of_kind]
        rows = torch.where(log_chance > NEVER / 2, evaluation.rows - log_chance, NEVER)
        return replace(evaluation, rows=rows, steps=steps)
