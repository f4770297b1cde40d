"""The result of abduction: everything that all of its worlds have in common."""

import hashlib
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import listing
from cfpp.noise import keyed
from cfpp.program.evidence import Evidence
from cfpp.program.isolation import isolated
from cfpp.program.tiles import Tile, cut
from cfpp.program.variables import Program, Target


class Recoupling(NamedTuple):
    """Each level of `across` has its own score for a site's noise."""

    correlation: float
    across: Target


class Hidden(Protocol):
    """Draws of the unobserved cells that the evidence bears on, made a tile at a time."""

    cells: Mapping[str, Tensor]  # for each variable, a mask over (rows, ...)

    def fill(self, facts: "Facts", draws: slice, rows: slice) -> Mapping[str, Tensor]:
        """Arrays over (draws, rows, ...), whose other cells mean nothing."""


@dataclass(frozen=True, eq=False)
class Facts:
    """Values that are observed or inferred. All else is drawn forward from keyed noise."""

    program: Program
    evidence: Evidence
    chains: int
    draws: int  # in each chain
    seed: int
    points: Mapping[str, Tensor]
    shared: Mapping[str, Tensor] = field(default_factory=dict)  # posterior draws, draws first
    hidden: Hidden | None = None
    simulated: bool = False
    fitted: Evidence | None = None  # the table that the model was fitted to, if it is another
    method: str = "exact"  # how the shared draws were made, which decides if R-hat means anything
    recoupled: Mapping[str, Recoupling] = field(default_factory=dict)
    redrawn: frozenset[str] = frozenset()  # sites that get new noise in every changed world
    diagnostics: Any = None  # of the sampler that made them
    routes: Any = None  # how each unit was abducted
    chunks: Mapping[str, int] | None = None  # if set, arrays over units are lazy at any size

    @property
    def units(self) -> Units:
        return self.evidence.units

    @property
    def size(self) -> tuple[int, int]:
        return self.chains * self.draws, len(self.units)

    @property
    def everything(self) -> tuple[slice, slice]:
        return slice(0, self.size[0]), slice(0, self.size[1])

    @cached_property
    def stored(self) -> dict[str, Tensor]:
        """Arrays over (draws or 1, ...), with NaN in the cells that are not observed."""
        given = {name: value[None] for name, value in self.evidence.values.items()}
        constants = (v for v in self.program.variables.values() if v.kind == "constant")
        return {v.name: v.example.double()[None] for v in constants} | given | dict(self.shared)

    @cached_property
    def _hidden_cells(self) -> Mapping[str, Tensor]:
        return self.hidden.cells if self.hidden else {}

    @cached_property
    def known(self) -> set[str]:
        """The variables with any cell that is observed or inferred."""
        return {*self.stored, *self._hidden_cells}

    @cached_property
    def observed(self) -> set[str]:
        """The variables with every cell observed."""
        return {name for name, value in self.evidence.values.items() if not value.isnan().any()}

    @cached_property
    def complete(self) -> set[str]:
        """The variables with no cell that is left to the noise."""
        none = torch.tensor(False)
        seen = {name: ~value.isnan().any(0) for name, value in self.stored.items()}
        return {
            k for k in self.known if (seen.get(k, none) | self._hidden_cells.get(k, none)).all()
        }

    @cached_property
    def identity(self) -> str:
        """Equal for abductions that have the same noise."""
        digest = hashlib.blake2b(
            repr((self.seed, self.size, self.simulated)).encode(), digest_size=8
        )
        for value in self.stored.values():
            digest.update(value[:2].contiguous().cpu().numpy().tobytes())
        return digest.hexdigest()

    @property
    def caveat(self) -> str:
        """What every interval from these facts leaves out."""
        if not (self.points and self.method == "svi"):
            return ""
        return (
            f"Intervals omit the uncertainty of what SVI learned as points: {listing(self.points)}."
        )

    def noise_of(self, names: set[str]) -> frozenset[str]:
        """The sample sites among these, and the unobserved ones that serve only one of them as
        noise."""
        variables, seen = (
            self.program.variables,
            {
                *self.evidence.values,
                *self.evidence.bounds,
                *(self.fitted.values if self.fitted else ()),
            },
        )
        behind = {p for name in names for p in variables[name].parents} - seen
        own = {p for p in behind if variables[p].per_unit and len(self.program.children[p]) == 1}
        # Where nothing is observed, only an equation's parent is surely its noise.
        own = {p for p in own if seen or variables[self.program.children[p][0]].kind != "sample"}
        return frozenset(k for k in names | own if variables[k].kind == "sample")

    def levels(self, target: Target, limit: int = 12) -> Tensor | None:
        """The few whole values that a variable takes, by its family, its labels or its data."""
        v = target.variable
        count = v.classes or (len(target.labels.levels) if target.labels else 0)
        if count or v.example.dtype == torch.bool:
            return torch.arange(count or 2, dtype=torch.float64)
        seen = self.seen(target).unique()
        if (
            (v.kind == "sample" and not v.discrete)
            or not 0 < len(seen) <= limit
            or (seen % 1).any()
        ):
            return None
        binary = v.kind != "sample" and ((seen == 0) | (seen == 1)).all()
        return torch.arange(2, dtype=torch.float64) if binary else seen

    def seen(self, target: Target) -> Tensor:
        """A variable's observed values, here and in the fit."""
        tables = (e.values for e in (self.fitted, self.evidence) if e)
        parts = [
            target.select(t[target.variable.name]).flatten()
            for t in tables
            if target.variable.name in t
        ]
        values = torch.cat([torch.zeros(0, dtype=torch.float64), *parts])
        return values[~values.isnan()]

    def key(self, *purpose: str) -> int:
        # Data simulated with one seed may be abducted with the same seed; their noise must differ.
        return keyed.key(self.seed, "simulate" if self.simulated else "abduct", *purpose)

    def tile(self, draws: slice, rows: slice, names: Iterable[str]) -> Tile:
        unit: dict[Hashable, Any] = {}
        shared: dict[Hashable, Any] = {}
        names = set(names)
        for name in sorted(names & self.stored.keys()):
            if self.program.variables[name].per_unit:
                unit[name] = cut(self.stored[name], draws, rows)
            else:
                shared[name] = cut(self.stored[name], draws)
        if self.hidden and (wanted := names & self._hidden_cells.keys()):
            with isolated(), torch.no_grad():
                drawn = self.hidden.fill(self, draws, rows)
            for name in sorted(wanted & drawn.keys()):
                cells = self._hidden_cells[name][rows]
                unit[name] = torch.where(cells, drawn[name], unit.get(name, torch.nan))
        positions = torch.arange(draws.start, draws.stop)
        return Tile(positions, torch.arange(rows.start, rows.stop)[None], unit, shared)
