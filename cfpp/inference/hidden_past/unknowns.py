"""The unknowns of a long table whose rows read unknowns of earlier rows."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cfpp.errors import DataError, ModelError, listing
from cfpp.inference.density.roles import Roles, in_rows
from cfpp.inference.density.unknowns import MAX_COUNT, LikelihoodPlan, Unknowns, first_top
from cfpp.inference.hidden_past.trellis import DeadEnd, Trellis, trellis_of
from cfpp.runtime.isolation import isolated
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program


def _possible_trellis(roles: Roles, tops: Mapping[str, int]) -> Trellis:
    """The cut-offs are raised until every row has an edge."""
    counts = [v.name for v in roles.sites if v.discrete and v.classes is None]
    top = max([first_top(roles.evidence, counts), *tops.values()])
    while True:
        try:
            return trellis_of(roles, tops)
        except DeadEnd as end:
            if not counts or top == MAX_COUNT:
                where = roles.evidence.units.at(end.row)
                raise DataError(
                    f"The evidence is impossible {where}: no values of the unit's earlier unknowns "
                    "allow it. Check the data, or widen the model."
                ) from None
        top = min(2 * top, MAX_COUNT)
        tops = {v.name: top for v in roles.sites}


class ChainedUnknowns(Unknowns):
    """The masks are over the table's rows. The work is planned for the edges of a `trellis`.

    Each edge is a row of an ordinary table, whose unknowns are `of_edges`.
    """

    growth = 1.25  # it is small, as the number of edges grows with a power of the cut-off

    def _classify(
        self, shared: Mapping[str, Tensor], params: Mapping[str, Tensor], tops: Mapping[str, int]
    ) -> None:
        with isolated():
            self.trellis = trellis = _possible_trellis(self.roles, tops)
        of_edges = Unknowns(self.program, trellis.evidence, self.roles.learn, shared, params, tops)
        self.of_edges = of_edges
        first_edges = torch.searchsorted(trellis.rows, torch.arange(self.roles.n))

        def by_row(masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: mask[first_edges] for name, mask in masks.items()}

        self.free, self.confined = by_row(of_edges.free), by_row(of_edges.confined)
        self.bounded, self.tested = by_row(of_edges.bounded), by_row(of_edges.tested)
        self.summed = by_row(of_edges.summed)
        for name, cells in trellis.branched.items():
            self.summed[name] = self.summed.get(name, cells) | cells
        self.links, self.domains = of_edges.links, of_edges.domains
        self.tops = {**of_edges.tops, **trellis.tops}
        self.rough = {**of_edges.rough, **self._rough_in_lags()}
        if self.are_integrated:
            raise ModelError(
                f"With {self.evidence.design}, each unit's likelihood is needed with its "
                f"unobserved {listing(self.free)} integrated out, which cannot be done across "
                "periods. Use `cfpp.groups` for clusters, and pass `weights=` only to the "
                "question; or fill in those cells."
            )

    def _rough_in_lags(self) -> dict[str, str]:
        """The observed equations that jump with a lag which is pending."""
        rough = {}
        for lag, providers in self.trellis.providers.items():
            for name in self.program.descendants([lag.argument]) & self.of_edges.tested.keys():
                is_equation = self.program.variables[name].kind == "deterministic"
                if is_equation and (in_rows(self.of_edges.tested[name]) & (providers >= 0)).any():
                    rough[name] = f"it reads a lag of {lag.name!r} that is not observed"
        return rough

    @property
    def runs(self) -> Tensor:
        return self.trellis.runs

    @property
    def of_independent_rows(self) -> Unknowns:
        return self.of_edges

    @property
    def signature(self) -> list[object]:
        return [*self.of_edges.signature, self.tops]


def unknowns_of(
    program: Program,
    evidence: Evidence,
    learn: str | None,
    shared: Mapping[str, Tensor],
    params: Mapping[str, Tensor],
    tops: Mapping[str, int] | None = None,
    plan: LikelihoodPlan | None = None,
) -> Unknowns:
    """The kind of `Unknowns` that the evidence needs."""
    kind = ChainedUnknowns if evidence.has_hidden_lags else Unknowns
    return kind(program, evidence, learn, shared, params, tops, plan)
