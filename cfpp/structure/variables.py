"""A model's variables, and the program that they make up."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import networkx as nx
import torch
from torch import Tensor

from cfpp.data.labels import Labels
from cfpp.errors import UnknownNameError, unknown_name
from cfpp.handlers.hints import NO_HINTS, Hints
from cfpp.handlers.lags import Lag
from cfpp.noise import Default, Noise
from cfpp.structure.dependence import Lookup
from cfpp.structure.operators import NOTHING, OperatorGraph, Place, Sources, closure
from cfpp.structure.recent import Recent
from cfpp.structure.rows import Rows
from cfpp.structure.spec import Spec


@dataclass(frozen=True, eq=False)
class Variable:
    """Outside the model, a unit's variable has shape `(rows, *shape)`; see `to_model`."""

    name: str
    kind: str  # "argument", "constant", "sample", "deterministic" or "factor"
    per_unit: bool
    example: Tensor  # a value that the model accepts, for one unit, in the dtype that it expects
    axis: int | None = None  # where the model keeps its rows; None if it sees a single unit
    dims: tuple[str, ...] = ()
    groups: tuple[str, ...] = ()  # those of its `dims` that run over groups, by their argument
    # For a shared site: the argument that, less an offset, picks each row's part of its first axis.
    looked_up_by: tuple[str, int] | None = None
    parents: frozenset[str] = frozenset()
    reads: Sources = NOTHING  # the parents that it was seen to read, and by which route
    early_reads: frozenset[str] = frozenset()  # arguments that it takes as they were passed
    computed_indices: frozenset[Place] = frozenset()  # see `Program`
    argument: str | None = None  # the argument that carries it into the model
    observed_from: Sources | None = None  # set if `obs=` is an expression, not a bare argument
    columns: tuple[str, ...] = ()  # its columns in the table
    labels: Mapping[int | None, Labels] = field(default_factory=dict)  # by column; None for all
    lookups: Mapping[int | None, Lookup] = field(default_factory=dict)
    plates: tuple[tuple[str, int], ...] = ()  # their names and dims
    event_dim: int = 0
    family: str = ""
    support: Any = None  # the part of it that is the same for every unit and draw
    moving_support: bool = False  # the rest of it depends on other variables
    support_from: Sources = NOTHING  # those other variables
    elementwise: bool = True  # its elements are independent, given its parents
    scaled: bool = False  # its density is weighted by `poutine.scale`
    scaled_by: Sources | None = None  # set if that weight differs between rows
    total_from_data: bool = False  # a Multinomial, whose total in each row is the observed one
    discrete: bool = False
    seems_binary: bool = False  # it was 0 or 1 wherever it was tried, which proves nothing
    masked: bool = False  # the model leaves some of its cells out by a mask
    masked_in_event: bool = False  # that mask is inside `.to_event()`
    has_mean: bool = False  # its family gives a formula for the mean
    classes: int | None = None  # how many, if its values are codes rather than amounts
    ordered: bool = True
    noise: Noise = field(default_factory=Default)
    noise_shape: tuple[int, ...] = ()
    coupling: str = ""  # in words; empty if the noise is unknown
    noise_problem: str = ""
    hints: Hints = NO_HINTS
    over_time: bool = False  # it is a unit's whole history, and the first of its `dims` is time

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.example.shape)

    @property
    def cell_shape(self) -> tuple[int, ...]:
        """Its shape in one row of the table."""
        return self.shape[1:] if self.over_time else self.shape

    @property
    def is_site(self) -> bool:
        return self.kind not in ("argument", "constant")

    @property
    def in_words(self) -> str:
        """What a message calls it. The user never sees the name of a term's weights."""
        term = self.name.removesuffix("_weights")
        is_hidden = self.hints.auxiliary and term != self.name
        return f"the coefficients of {term!r}" if is_hidden else repr(self.name)

    @property
    def is_given(self) -> bool:
        """Whether the model takes it as given: it is an argument, or at most imputed."""
        return not self.is_site or self.hints.imputation

    @property
    def causes(self) -> frozenset[str]:
        """The parents through which an intervention reaches it."""
        return frozenset() if self.is_given else self.parents

    @property
    def grouping(self) -> str | None:
        """The argument whose groups it belongs to, if each row has just one of its values."""
        is_simple = len(self.groups) == 1 and self.dims[0] == self.groups[0] and not self.per_unit
        return self.groups[0] if is_simple else None

    def as_rows_see_it(self) -> "Variable":
        """For a variable with a `grouping`, one that has each row's own value of it."""
        if not self.grouping:
            return self
        return replace(
            self, per_unit=True, example=self.example[0], axis=0, dims=self.dims[1:], groups=()
        )

    def filler(self, rows: int) -> Tensor:
        """A stand-in for a value that nothing in the answer depends on."""
        value = self.example.to(torch.float64)
        return value.expand(rows, *self.shape) if self.per_unit else value

    def model_shape(self, rows: int) -> tuple[int, ...]:
        if self.axis is None:
            return self.shape
        return (*self.shape[: self.axis], rows, *self.shape[self.axis :])

    def to_model(self, value: Tensor) -> Tensor:
        """Move the rows to where the model keeps them, for values and for noise."""
        if not self.per_unit:
            return value
        return value[0] if self.axis is None else value.movedim(0, self.axis)

    def rows_first(self, value: Tensor) -> Tensor:
        """The inverse of `to_model`."""
        if not self.per_unit:
            return value
        return value.unsqueeze(0) if self.axis is None else value.movedim(self.axis, 0)

    def from_model(self, value: Tensor, rows: int) -> Tensor:
        """A value as float64 with the rows first, even if the model left it to broadcast."""
        value = value.double()
        return self.rows_first(value.expand(self.model_shape(rows))) if self.per_unit else value

    def by_row(self, terms: Tensor, rows: int) -> Tensor:
        """Terms over the leading axes of the value (its batch), as `(rows, terms in a row)`."""
        if not self.per_unit or self.axis is None:
            return terms.reshape(1, -1)
        if terms.dim() <= self.axis or terms.shape[self.axis] != rows:
            return terms.reshape(1, -1).expand(rows, -1)
        return terms.movedim(self.axis, 0).reshape(rows, -1)


class Target(NamedTuple):
    """What a name refers to: a variable, or one of its columns."""

    variable: Variable
    column: int | None = None

    @property
    def labels(self) -> Labels | None:
        """Its own, or for a vector whose columns all have the same numbers as labels, those."""
        by_column = self.variable.labels
        if (
            by_column
            and self.column is None
            and len(by_column) == math.prod(self.variable.cell_shape)
        ):
            first, *others = by_column.values()
            if first.amounts and all(labels == first for labels in others):
                return first
        return by_column.get(self.column)

    @property
    def levels(self) -> tuple[Any, ...]:
        """Its labels in the order of their codes, if it has any."""
        return self.labels.levels if self.labels else ()

    @property
    def shape(self) -> tuple[int, ...]:
        v = self.variable
        if self.column is None:
            return v.shape
        return v.shape[:1] if v.over_time else ()

    @property
    def dims(self) -> tuple[str, ...]:
        v = self.variable
        if self.column is None:
            return v.dims
        return v.dims[:1] if v.over_time else ()

    def as_rows_see_it(self) -> "Target":
        return self._replace(variable=self.variable.as_rows_see_it())

    def select(self, value: Tensor) -> Tensor:
        if self.column is None:
            return value
        return value.flatten(-len(self.variable.cell_shape))[..., self.column]


class Param(NamedTuple):
    """A `pyro.param` or a module's weight."""

    initial: Tensor
    constraint: Any
    weight: torch.nn.Parameter | None  # the attribute of a module that it stands for


@dataclass(frozen=True, eq=False)
class Program:
    """Everything that cfpp knows about a model, given the kind of table that it runs on."""

    spec: Spec
    variables: Mapping[str, Variable]  # arguments, then sites in the order that they run
    carriers: Mapping[str, Tensor]  # for each array argument, one unit's shape and dtype
    constants: Mapping[str, Any]  # arguments that were given one value for the whole table
    params: Mapping[str, Param]
    rows: Rows
    operators: OperatorGraph  # of the deterministic sites
    # The indices that may be out of range, by where they are used, with the variables behind them.
    computed_indices: Mapping[Place, frozenset[str]]
    branched: Sources = NOTHING  # what Python reads, so that it may steer the model
    loose_weights: bool = False  # a module's weights are trainable, and unknown to Pyro
    covariance_of_rows: Sources = NOTHING  # what a covariance matrix between the rows is made from
    writes: bool = False  # the model changes tensors in place
    escaped: Sources = NOTHING  # all that Python reads, whether or not it is in `branched`
    returns_more: bool = False  # it returns a value that is none of its variables
    integrates: bool = False  # it calls `terms.integrate`
    coords: Mapping[str, Any] = field(default_factory=dict)  # labels, by dimension
    # The groupings whose groups read each other, as in `u - u.mean()`, so that none can be added.
    closed_groups: frozenset[str] = frozenset()
    # If its variables are whole histories, the program of one period. Its own parents then take in
    # the lags, so they may form cycles, and it is never run.
    of_one_period: "Program | None" = None

    @property
    def is_long(self) -> bool:
        """Whether its variables are whole histories."""
        return self.of_one_period is not None

    @cached_property
    def findings(self) -> dict[str, Any]:
        """What the checks of an intervention have worked out of the model, to be used again."""
        return {}

    @cached_property
    def compiled_questions(self) -> Recent[Any]:
        """The code of the last few large questions, which serves other values and other units."""
        return Recent()

    @cached_property
    def scalar_arguments(self) -> frozenset[str]:
        """The arguments that are one Python number for the whole table."""
        return frozenset(name for name, v in self.variables.items() if v.kind == "constant")

    @cached_property
    def lagged(self) -> dict[Lag, Variable]:
        """The variable that each of the model's lags reads."""
        return {lag: self.target(lag.name).variable for lag in self.spec.lags}

    @cached_property
    def ends(self) -> list[str]:
        """The sites after whose first 1 nothing more happens to a unit, in the model's order."""
        timing = self.spec.timing
        named = {self.target(name).variable.name for name in (timing.ends if timing else ())}
        return [name for name in self.variables if name in named]

    @property
    def advice_on_returns(self) -> str:
        """For a message about a name that the model does not have."""
        if not self.returns_more:
            return ""
        return (
            " What the model only returns is not a variable. Name it, as in "
            '`y = pyro.deterministic("y", a + b * u)`, or give it noise with `pyro.sample`.'
        )

    def unknown_name(self, name: object) -> UnknownNameError:
        return UnknownNameError(f"{unknown_name(name, self.names)}{self.advice_on_returns}")

    @cached_property
    def _targets(self) -> dict[str, list[Target]]:
        by_name: dict[str, list[Target]] = {}
        named = [v for v in self.variables.values() if v.kind != "factor"]
        for v in named:
            by_name[v.name] = [Target(v)]
        for v in named:
            if v.argument:
                by_name.setdefault(v.argument, [Target(v)])
        for v in named:
            for i, column in enumerate(v.columns):
                target = Target(v, i if len(v.columns) > 1 or v.cell_shape == (1,) else None)
                others = by_name.setdefault(column, [])
                # A column that feeds two variables is one thing, unless the name means another.
                if all(column in t.variable.columns and t.variable is not v for t in others):
                    others.append(target)
        return by_name

    @property
    def names(self) -> list[str]:
        return [name for name in self._targets if name not in self.spec.lag_arguments]

    def targets(self, name: str) -> list[Target]:
        """Everything that a name refers to. A column may feed more than one variable."""
        if not isinstance(name, str) or name not in self._targets:
            raise self.unknown_name(name)
        return self._targets[name]

    def target(self, name: str) -> Target:
        return max(self.targets(name), key=lambda t: t.variable.is_site)

    @cached_property
    def carried(self) -> dict[str, Variable]:
        """The variable that each argument carries."""
        return {v.argument: v for v in self.variables.values() if v.argument}

    @cached_property
    def children(self) -> dict[str, list[str]]:
        children: dict[str, list[str]] = {name: [] for name in self.variables}
        for v in self.variables.values():
            for parent in v.parents:
                children[parent].append(v.name)
        return children

    @cached_property
    def order(self) -> dict[str, int]:
        """Causes before effects, and otherwise as in the model."""
        if self.of_one_period:
            return self.of_one_period.order
        graph = nx.DiGraph(self.children)
        place = {name: i for i, name in enumerate(self.variables)}
        return {n: i for i, n in enumerate(nx.lexicographical_topological_sort(graph, place.get))}

    @cached_property
    def width(self) -> int:
        """The most numbers that one unit needs at one site, by which tiles are sized."""
        if self.of_one_period:
            # A tile is stepped through time, and each step has a fixed cost in Python. So fewer
            # periods are counted than there are, which keeps one period's part of a tile large.
            periods = len(self.coords["time"])
            counted = max(min(periods, 8), min(periods // 16, 32), periods // 256)
            return self.of_one_period.width * counted
        sites = [v for v in self.variables.values() if v.per_unit and v.is_site]
        return max((max(math.prod(v.shape), math.prod(v.noise_shape), 1) for v in sites), default=1)

    @cached_property
    def _effects(self) -> dict[str, list[str]]:
        by_cause = self.children.items()
        return {name: [k for k in them if self.variables[k].causes] for name, them in by_cause}

    def descendants(self, names: Iterable[str], cut: Collection[str] = ()) -> set[str]:
        """These variables and all that they reach, along paths that enter none of `cut`.

        No path enters an imputation, which is no mechanism.
        """
        return closure(names, lambda name: [k for k in self._effects[name] if k not in cut])

    def ancestors(self, names: Iterable[str], cut: Collection[str] = ()) -> set[str]:
        """These variables and all that reach them, where those in `cut` have no parents."""
        return closure(names, lambda name: () if name in cut else self.variables[name].parents)

    def variables_of(self, sources: Sources) -> frozenset[str]:
        """The variables that these sites and arguments stand for."""
        sites = {source.name for source in sources if source.origin == "site"}
        return frozenset(
            sites | {self.carried[s.name].name for s in sources if s.origin == "argument"}
        )

    def read_as_argument(self, name: str) -> bool:
        """Whether other lines may use the argument that carries a site, rather than the site."""
        argument = self.variables[name].argument
        reads = (s for v in self.variables.values() for s in v.reads)
        return bool(self.branched) or any(s[:2] == ("argument", argument) for s in reads)

    def reads_early(self, site: str, parent: str) -> bool:
        """Whether a site may use the `obs=` argument of its parent before that has its value."""
        argument = self.variables[parent].argument
        if not argument:
            return False
        return bool(self.branched) or argument in self.variables[site].early_reads

    @cached_property
    def has_large_basis(self) -> bool:
        """Whether most of a run is work on the rows alone, which all draws can share."""
        return any(v.hints.basis for v in self.variables.values())

    def is_made_from_weights(self, v: Variable) -> bool:
        """Whether a site is a term's parameter, which is computed from auxiliary sites."""
        is_shared_equation = v.kind == "deterministic" and not v.per_unit
        return is_shared_equation and any(self.variables[k].hints.auxiliary for k in v.parents)

    @property
    def has_modules(self) -> bool:
        return any(param.weight is not None for param in self.params.values())

    def initial_params(self) -> dict[str, Tensor]:
        return {name: param.initial for name, param in self.params.items()}

    def feed(self, argument: str, value: Tensor) -> Tensor:
        """A variable's value, rows first, as the model expects that argument. Always a copy."""
        like = self.carriers[argument]
        value = value.reshape(len(value), *like.shape).to(like.dtype, copy=True)
        return value[0] if self.rows.one_unit else value


def padded(array: Tensor, rank: int) -> Tensor:
    """With axes of length 1 added on the right, so that it broadcasts along its leading axes."""
    return array[(..., *[None] * (rank - array.dim()))]
