"""Step one, abduction: what is known of the units, and the noise that must lie behind it."""

import hashlib
from collections.abc import Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.distributions import constraints

from cfpp.data.design import SIMPLE_RANDOM
from cfpp.data.units import Units
from cfpp.errors import listing
from cfpp.handlers import sites
from cfpp.handlers.sites import Site
from cfpp.inference.units.unit_posterior import SharedDraws
from cfpp.noise import keyed
from cfpp.noise.families import Distribution
from cfpp.runtime.batcher import Draw
from cfpp.runtime.isolation import isolated
from cfpp.runtime.model_run import ModelRun, expression
from cfpp.runtime.repeated_questions import Question
from cfpp.runtime.tiles import Tile, cut
from cfpp.structure import validity
from cfpp.structure.evidence import IMPOSSIBLE, Evidence
from cfpp.structure.recent import Recent
from cfpp.structure.timeline import Timeline
from cfpp.structure.variables import Program, Target, Variable
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.problems import OVERFLOW, Problems


class Recoupling(NamedTuple):
    """Each level of `across` has its own score for a site's noise."""

    correlation: float
    across: Target


class Replicate(NamedTuple):
    """One of `total` abductions, over which the noise of some `sites` covers its prior evenly."""

    number: int
    total: int  # a prime
    sites: frozenset[str]


class Hidden(Protocol):
    """Draws of the unobserved cells that the evidence bears on, made a tile at a time."""

    cells: Mapping[str, Tensor]  # for each variable, a mask over (rows, ...)

    def fill(self, abduction: "Abduction", draws: slice, rows: slice) -> Mapping[str, Tensor]:
        """Arrays over (draws, rows, ...), whose other cells mean nothing."""


@dataclass(frozen=True, eq=False)
class Abduction:
    """What all the worlds of some units have in common: the values that are observed or inferred.

    Noise is not stored. `FactualDraw` recovers it from these values, one draw at a time, and
    draws everything else forward from noise that is keyed by `seed`.
    """

    program: Program
    evidence: Evidence
    chains: int
    draws: int  # in each chain
    seed: int
    params: Mapping[str, Tensor]
    shared: Mapping[str, Tensor] = field(default_factory=dict)  # posterior draws, draws first
    hidden: Hidden | None = None
    simulated: bool = False
    fitted: Evidence | None = None  # the table that the model was fitted to, if it is another
    fitted_units: bool = False  # the model was fitted to these units, which are taken for a sample
    # For simulated units, their table with the sites' columns too, which may show derived columns.
    source_table: Evidence | None = None
    # For simulated units whose arguments are those of selected ones: one over each one's chance.
    selection_weights: TiledArray | None = None
    # If these are simulated stand-ins for the population before selection: how many for each unit.
    stand_ins: int = 0
    undeclared: str = ""  # keywords of the fit's design that this other table may need too
    method: str = "exact"  # how the shared draws were made, which decides if R-hat means anything
    # Three ways for a site not to keep its noise in a changed world. `recoupled` is the user's
    # correlation between levels. `redrawn` sites get new noise in every unit, as mediation needs.
    # `uncoupled` sites get it, under the name given, only in units whose parents have changed.
    recoupled: Mapping[str, Recoupling] = field(default_factory=dict)
    redrawn: frozenset[str] = frozenset()
    uncoupled: Mapping[str, str] = field(default_factory=dict)
    masked_are_filler: bool = False  # so they are drawn anew, even where the mask stays false
    copies: int = 0  # if the rows are copies of one unit, how many; their noise is then stratified
    replicate: Replicate | None = None
    diagnostics: Any = None  # of the sampler that made them
    routes: Any = None  # how each unit was abducted
    chunks: Mapping[str, int] | None = None  # if set, arrays over units are lazy at any size
    by_row: "Abduction | None" = None  # if the units are histories, the same for the table's rows

    @property
    def timeline(self) -> Timeline:
        """For one whose units are histories."""
        assert self.by_row and self.by_row.evidence.timeline
        return self.by_row.evidence.timeline

    @property
    def units(self) -> Units:
        return self.evidence.units

    @property
    def reference_table(self) -> Evidence:
        """The table that the model was fitted to, or without a fit, that of these units."""
        return self.fitted or self.evidence

    @property
    def is_selected(self) -> bool:
        """Whether these units are in the table because of their own values."""
        return bool(self.evidence.design.selected) and not self.simulated

    @property
    def size(self) -> tuple[int, int]:
        return self.chains * self.draws, len(self.units)

    @property
    def shared_draws(self) -> SharedDraws:
        return SharedDraws(self.shared, self.params, self.size[0])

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
    def repeated_questions(self) -> Recent[Question]:
        """Each key stands for all that the answers depend on, but for the values that are set."""
        return Recent()

    @property
    def compile_key(self) -> Hashable:
        """Equal for abductions of one program that can share a question's compiled code.

        It must cover every field that `FactualDraw` and `CounterfactualDraw` read.
        """
        cells = frozenset(self.known), frozenset(self.observed), frozenset(self.complete)
        couplings = (*self.recoupled.items(),), self.redrawn, (*self.uncoupled.items(),)
        noise = self.key(), self.masked_are_filler, self.copies, self.replicate
        return cells, couplings, noise, (*self.params.items(),)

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
        """What every interval from this abduction leaves out."""
        sentences = []
        if self.params and self.method == "svi":
            # Pyro names a module's weight "module$$$weight". The module's name says enough.
            learned = dict.fromkeys(name.split("$$$")[0] for name in self.params)
            sentences.append(
                f"Intervals omit the uncertainty of what SVI learned as points: {listing(learned)}."
            )
        if tuned := [name for v in self.program.variables.values() if (name := v.hints.tuned)]:
            sentences.append(
                f"The lengths and variances of {listing(tuned)} were fitted as points, and "
                "intervals omit their uncertainty."
            )
        return " ".join(sentences)

    def as_if_simple_random(self) -> "Abduction":
        """The same, without the weights, clusters and selection that averages would inherit."""
        evidence = replace(self.evidence, design=SIMPLE_RANDOM, weights=None, clusters=None)
        return replace(self, evidence=evidence)

    def sites_to_redraw(self, names: set[str]) -> frozenset[str]:
        """The sample sites whose noise must be drawn anew, to give these sites fresh noise.

        Beside those among `names`, they are the unobserved parents that serve only one of them.
        """
        variables = self.program.variables
        seen = {*self.evidence.values, *self.evidence.bounds, *self.reference_table.values}
        behind = {p for name in names for p in variables[name].parents} - seen
        private = {
            p for p in behind if variables[p].per_unit and len(self.program.children[p]) == 1
        }
        # Where nothing is observed, only an equation's parent is surely its noise.
        private = {
            p for p in private if seen or variables[self.program.children[p][0]].kind != "sample"
        }
        return frozenset(k for k in names | private if variables[k].kind == "sample")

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


class ObservedCells(NamedTuple):
    """The key of an array that is 1 in the cells of a masked variable that the table gives."""

    variable: str


class SuppliedNoise(NamedTuple):
    """The key of an array that takes the place of a site's keyed noise, with its rows first."""

    site: str
    what: str = "noise"  # so that it differs from `ObservedCells`, as tuples


class Mechanism(NamedTuple):
    """A sample site's distribution in one world, and the cells that a mask leaves out there."""

    dist: Distribution
    masked_out: Tensor | None


class FactualDraw:
    """One draw of the world as it was: its values, its mechanisms, and the noise that links them.

    `values` has its rows first. Noise is laid out as in the model, and is recovered on demand.
    """

    def __init__(
        self, abduction: Abduction, draw: Draw, problems: Problems, names: Collection[str]
    ) -> None:
        self.abduction, self.draw, self.problems = abduction, draw, problems
        self.values = {k: draw.arrays[k] for k in names if k in abduction.complete}
        self.mechanisms: dict[str, Mechanism] = {}
        self.computed: dict[str, Tensor] = {}  # what deterministic sites came to, even if observed

    def run(self, visited: Collection[str]) -> None:
        """Run the model, to learn these sites' mechanisms and to fill in their unknown cells."""
        run = ModelRun(self.draw, self.abduction.params, self.values, visited, self._value)
        run.watch()
        run.execute()
        for name in visited:
            v = self.abduction.program.variables[name]
            self.problems.check_run(v, run, "factual")

    def _value(self, v: Variable, site: Site) -> Tensor:
        known = self.draw.arrays.get(v.name)
        if v.kind != "sample":
            value = self.computed[v.name] = expression(v, site, self.draw.n)
        else:
            dist = site["fn"]
            self.mechanisms[v.name] = Mechanism(dist, sites.masked_out(site))
            self.problems.check_parameters(v, dist, "factual")
            if v.name in self.abduction.complete:
                return self.draw.arrays[v.name]
            value = self.generate(v, dist, "noise" if known is None else "fill")
            self.problems.flag(v, OVERFLOW, "factual", ~value.isfinite())
            value = v.from_model(value, self.draw.n)
        return value if known is None else torch.where(known.isnan(), value, known)

    def prior_noise(self, v: Variable, dist: Distribution, purpose: str = "noise") -> Tensor:
        """Standard normals that depend only on the seed, `purpose`, site, draw and row."""
        if SuppliedNoise(v.name) in self.draw.arrays:
            return v.to_model(self.draw.arrays[SuppliedNoise(v.name)])
        abduction, shape = self.abduction, v.noise.shape(dist)
        noise = self.draw.normal(abduction.key(purpose, v.name), v, shape, abduction.copies)
        if abduction.replicate and v.name in abduction.replicate.sites:
            other = self.draw.normal(abduction.key("lattice", v.name), v, shape, 0)
            return keyed.along_lattice(noise, other, *abduction.replicate[:2])
        return noise

    def generate(self, v: Variable, dist: Distribution, purpose: str = "noise") -> Tensor:
        """The value that `dist` makes of the prior's noise."""
        if v.noise_problem:
            first_row = int(self.draw.rows[0]) if v.per_unit else 0
            key = self.abduction.key(purpose, v.name, f"{int(self.draw.position)} {first_row}")
            torch.default_generator.manual_seed(key % 2**63)
            return dist.sample().double()
        return v.noise.to_value(dist, self.prior_noise(v, dist, purpose))

    def to_explain(self, v: Variable) -> Tensor:
        """The value that the noise must explain, in which masked filler is replaced by draws."""
        dist, masked_out = self.mechanisms[v.name]
        value = v.to_model(self.values[v.name])
        if masked_out is not None:
            value = torch.where(masked_out, self.generate(v, dist, "masked"), value)
        support = validity.support(dist)
        if support is not constraints.real:
            self.problems.flag(v, IMPOSSIBLE, "support", ~validity.in_support(support, value))
        return value

    def recover_noise(self, v: Variable, value: Tensor) -> Tensor:
        """A draw of a site's noise, given that its factual mechanism made `value` of it."""
        dist = self.mechanisms[v.name].dist
        noise = v.noise.to_noise(dist, value, self.prior_noise(v, dist))
        self.problems.flag(v, IMPOSSIBLE, "noise", noise.isnan())
        return noise

    def noise(self, v: Variable, dist: Distribution) -> Tensor:
        """The noise that all worlds share. `dist` is the site's distribution in any of them."""
        if v.name in self.abduction.known:
            return self.recover_noise(v, self.to_explain(v))
        return self.prior_noise(v, dist)
