"""Each row's likelihood with its free cells integrated out, at points around their posterior.

This is adaptive Gauss-Hermite quadrature (Liu and Pierce 1994). It needs far fewer points than
`RowIntegrals`, but holds only while the shared parameters stay near those at which the points were
placed. So it suits a long table, which leaves them little room.
"""

import copy
import math
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfpp.inference.density.free_cells import RowGaussians, by_site, side_by_side
from cfpp.inference.density.row_likelihood import Evaluation, RowLikelihood, State
from cfpp.inference.density.terms import NEVER
from cfpp.inference.density.unknowns import Unknowns


@cache
def gauss_hermite(slots: int, order: int) -> tuple[Tensor, Tensor]:
    """Points over (points, slots), and the logs of their weights under a standard normal.

    With no slot there is one point, which has one unused coordinate.
    """
    line, weights = np.polynomial.hermite_e.hermegauss(order if slots else 1)
    places = np.indices([len(line)] * max(slots, 1)).reshape(max(slots, 1), -1).T
    log_weights = np.log(weights / weights.sum())[places].sum(1)
    return torch.from_numpy(line[places]), torch.from_numpy(log_weights)


class _Group(NamedTuple):
    """The rows that have one number of free cells, and so the same points."""

    places: Tensor  # among all the rows
    slots: int  # that number
    is_free: Tensor  # the rows' masks, side by side
    likelihood: RowLikelihood
    gaussians: RowGaussians
    log_volume: Tensor  # of each row's root


class AdaptiveIntegrals:
    """The log likelihood of some rows, by the quadrature in the unknowns' plan.

    It is used like `RowIntegrals`, but no rows are merged, and it takes one draw at a time.
    """

    def __init__(self, unknowns: Unknowns, rows: Tensor) -> None:
        assert unknowns.plan.quadrature
        self.unknowns = unknowns
        self._of_table, self.order = unknowns.plan.quadrature
        self.likelihood = RowLikelihood(unknowns, rows, merge=False)
        is_free = side_by_side(unknowns.free, rows)
        counts = is_free.sum(1)
        self._groups = []
        for slots in counts.unique().tolist():
            places = (counts == slots).nonzero()[:, 0]
            is_all = len(places) == len(rows)
            likelihood = self.likelihood if is_all else RowLikelihood(unknowns, rows[places], False)
            placed = self._gaussians(rows[places], slots)
            self._groups.append(_Group(places, slots, is_free[places], likelihood, *placed))
        self.kind = torch.arange(len(rows))
        self._back = torch.cat([group.places for group in self._groups]).argsort()

    def _gaussians(self, rows: Tensor, slots: int) -> tuple[RowGaussians, Tensor]:
        gaussians = self._of_table.of(rows, max(slots, 1))
        return gaussians, torch.linalg.slogdet(gaussians.root[:, :slots, :slots])[1]

    def cells(self, rows: Tensor) -> dict[Hashable, Tensor]:
        """As for `RowLikelihood`, with the rows' Gaussians."""
        cells: dict[Hashable, Tensor] = {}
        for group in self._groups:
            of_group = rows[group.places]
            gaussians, log_volume = self._gaussians(of_group, group.slots)
            placing = {"centre": gaussians.centre, "root": gaussians.root, "volume": log_volume}
            cells |= {(group.slots, "placing", key): a for key, a in placing.items()}
            cells |= {
                (group.slots, "data", k): a for k, a in group.likelihood.cells(of_group).items()
            }
        return cells

    def with_cells(self, cells: Mapping[Hashable, Tensor]) -> "AdaptiveIntegrals":
        def replaced(group: _Group) -> _Group:
            centre, root, volume = (
                cells[group.slots, "placing", key] for key in ("centre", "root", "volume")
            )
            data = {key[2]: a for key, a in cells.items() if key[:2] == (group.slots, "data")}  # type: ignore[index]
            return group._replace(
                likelihood=group.likelihood.with_cells(data),
                gaussians=RowGaussians(centre, root),
                log_volume=volume,
            )

        other = copy.copy(self)
        other._groups = [replaced(group) for group in self._groups]
        return other

    def terms(self, state: State, values: tuple[str, ...] = ()) -> Iterator[Evaluation]:
        """For each group, an evaluation whose `rows` are the sum's terms, over (points, rows)."""
        for group in self._groups:
            standard, log_weights = gauss_hermite(group.slots, self.order)
            free = by_site(
                self.unknowns.free, group.is_free, group.gaussians.place(standard[:, None])
            )
            evaluation = group.likelihood(replace(state, free=free), values)
            log_normal = -0.5 * (standard.square().sum(1) + group.slots * math.log(2 * math.pi))
            at_points = torch.where(evaluation.rows > NEVER, evaluation.rows, NEVER)
            terms = at_points + (log_weights - log_normal)[:, None] + group.log_volume
            yield replace(evaluation, rows=terms)

    def __call__(self, state: State, values: tuple[str, ...] = ()) -> Evaluation:
        """As for `RowLikelihood`."""
        by_group = list(self.terms(state, values))
        integrals = torch.cat([group.rows.logsumexp(0) for group in by_group])
        integrals = integrals[self._back] if len(by_group) > 1 else integrals
        return replace(by_group[0], rows=integrals[None], shared=by_group[0].shared[:1])
