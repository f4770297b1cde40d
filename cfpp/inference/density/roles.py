"""Which cells the evidence bears on, and which unknowns each site depends on."""

from collections.abc import Callable, Collection, Mapping
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import DataError, listing
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable, padded

# For each site: the unknowns behind it, and in which rows.
UnknownsBehind = dict[str, dict[str, Tensor]]


def in_rows(cells: Tensor) -> Tensor:
    return cells.reshape(len(cells), -1).any(1)


def in_cells(rows: Tensor, shape: Collection[int]) -> Tensor:
    return padded(rows, 1 + len(shape)).expand(len(rows), *shape)


class Roles:
    """Masks over (rows, ...) for each site that belongs to units.

    An unobserved cell with nothing observed downstream needs no inference: its noise is as the
    prior has it. The others are `hidden`. With `learn`, so are the shared sites in `shared`.
    """

    def __init__(
        self, program: Program, evidence: Evidence, learn: str | None, factors: bool = True
    ) -> None:
        """`learn` is None, "relevant" for the shared sites that the evidence bears on, or "all".

        With `factors`, a unit's `pyro.factor` is part of the evidence.
        """
        self.program, self.evidence, self.learn, self.factors = program, evidence, learn, factors
        self.n = n = len(evidence.units)
        ordered = sorted(program.variables.values(), key=lambda v: program.order[v.name])
        self.sites = [v for v in ordered if v.is_site and v.per_unit]
        self.exact: dict[str, Tensor] = {}
        self.explained: dict[str, Tensor] = {}  # the exact cells that are not just taken as given
        self.interval: dict[str, Tensor] = {}
        self.hidden: dict[str, Tensor] = {}
        self.relevant: dict[str, Tensor] = {}  # rows in which a site's mechanism matters
        self.shared: list[Variable] = []  # shared sites whose mechanism matters
        none = torch.zeros(n, dtype=torch.bool)
        for v in reversed([v for v in ordered if v.is_site]):
            needed = none.clone()
            for child in program.children[v.name]:
                spreads = program.rows.interfere or not v.per_unit
                needed |= self.relevant[child].any() if spreads else self.relevant[child]
            if v.per_unit:
                self._unit_site(v, needed)
            else:
                self._shared_site(v, bool(needed.any()))
        self.shared.reverse()

    def _unit_site(self, v: Variable, needed: Tensor) -> None:
        nothing = torch.full((self.n, *v.shape), torch.nan)
        exact = ~self.evidence.values.get(v.name, nothing).isnan()
        interval = ~self.evidence.bounds.get(v.name, nothing[..., None])[..., 0].isnan()
        seen = in_rows(exact | interval) | (v.kind == "factor" and self.factors)
        timeline, given = self.evidence.timeline, self.evidence.given_rows(v.name)
        if timeline and v.name in timeline.needed_later:
            needed = needed | timeline.needed_later[v.name]
        if not v.elementwise:
            needed = needed | seen
            partly = in_rows(exact) & in_rows(~exact)
            if interval.any() or (partly.any() and v.support.event_dim):
                where = self.evidence.units.where(in_rows(interval) | partly)
                raise DataError(
                    f"{v.name!r} is partly observed, or an interval, {where}, and the elements of "
                    f"a {v.family} constrain each other. Give all of them or none, or write it as "
                    "scalar sites."
                )
        self.exact[v.name], self.interval[v.name] = exact, interval
        self.hidden[v.name] = ~exact & in_cells(needed, v.shape)
        self.explained[v.name], self.relevant[v.name] = exact, seen | needed
        if given is not None:
            self.explained[v.name] = exact & ~in_cells(given, v.shape)
            self.relevant[v.name] &= ~given

    def _shared_site(self, v: Variable, needed: bool) -> None:
        value = self.evidence.values.get(v.name)
        if v.grouping and v.kind == "sample" and value is not None and value.isnan().any():
            levels = np.array(self.program.coords[v.grouping], dtype=object)
            raise DataError(
                f"Site {v.name!r} has no value for the {v.grouping!r} "
                f"{listing(levels[in_rows(value.isnan()).cpu().numpy()])}. Fill in or drop those "
                "rows. If a level has no rows, call `.cat.remove_unused_categories()`."
            )
        if v.name in self.evidence.bounds or (
            value is not None and (v.kind != "sample" or value.isnan().any())
        ):
            raise DataError(
                f"{v.name!r} is shared by all units, so it can be observed only as a whole "
                "`pyro.sample` site. Observe the site it comes from, or change its prior."
            )
        pooled = v.name in self.program.rows.pooled
        wanted = self.learn == "all" and v.kind == "sample" and not (v.discrete or pooled)
        matters = needed or wanted or value is not None or v.kind == "factor"
        given = self.learn is None and (v.kind == "sample" or not (needed or pooled))
        self.relevant[v.name] = torch.full((self.n,), matters and not given)
        if matters and not given:
            self.shared.append(v)

    @cached_property
    def carries(self) -> Tensor:
        """The rows of a long table that have an unknown which a later row reads."""
        masks = self.evidence.timeline.needed_later.values() if self.evidence.timeline else ()
        return torch.stack([torch.zeros(self.n, dtype=torch.bool), *masks]).any(0)

    @property
    def are_coupled(self) -> bool:
        """Whether units bear on each other even when the shared latents are given."""
        return self.program.rows.are_coupled(v.name for v in self.shared)

    @cached_property
    def shared_latents(self) -> list[Variable]:
        unseen = (v for v in self.shared if v.name not in self.evidence.values)
        return [v for v in unseen if v.kind == "sample"]

    def unknowns_behind(
        self, pinned: Mapping[str, Tensor], parents: Callable[[Variable], Collection[str]]
    ) -> UnknownsBehind:
        """Follow unknowns through the deterministic sites whose value is not given or `pinned`."""
        by_site: UnknownsBehind = {}
        for v in self.sites:
            behind_site = by_site[v.name] = {}
            for name in (p for p in parents(v) if p in by_site):
                unknown = in_rows(self.hidden[name])
                behind = {name: unknown}
                if self.program.variables[name].kind != "sample":
                    fixed = pinned.get(name, torch.tensor(False))
                    behind = {k: rows & unknown & ~fixed for k, rows in by_site[name].items()}
                    behind[name] = unknown & fixed
                for k, rows in behind.items():
                    if rows.any():
                        behind_site[k] = behind_site[k] | rows if k in behind_site else rows
        return by_site
