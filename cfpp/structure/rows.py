"""How a model treats the rows of a table, and the analysis that finds it out."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.structure import rules
from cfpp.structure.marks import MANY, UNKNOWN, Marks, OneOf, numbered
from cfpp.structure.operators import Node, OperatorGraph, Source


class RowKind(Enum):
    """What is known of the way that a model's rows relate to each other."""

    ONE_UNIT = auto()  # the model describes a single unit, and the rows are copies of it
    INDEPENDENT = auto()  # by rule, any of the rows get the same answers alone as with the rest
    BRANCHING = auto()  # Python takes each row's own branch, so rows that differ are run apart
    POSITIONAL = auto()  # by rule no row reads another, but the model needs the table as it is
    UNPROVEN = auto()  # the rules cannot tell, and a probe saw no row read another
    INTERFERING = auto()  # the user has declared that rows may read each other


@dataclass(frozen=True)
class Rows:
    """Everything that cfpp knows of how a model treats rows, and what it may do as a result."""

    kind: RowKind
    size: int | None = None  # the only number of rows that the model runs on, if there is one
    in_plate: bool = False  # without a plate over its rows, a model relies on broadcasting
    pooled: frozenset[str] = frozenset()  # shared sites that are computed from the rows' values
    sized: frozenset[str] = frozenset()  # shared sites that differ if some rows are left out

    @property
    def one_unit(self) -> bool:
        return self.kind is RowKind.ONE_UNIT

    @property
    def interfere(self) -> bool:
        return self.kind is RowKind.INTERFERING

    @property
    def run_apart(self) -> bool:
        """Whether one run of the model may see only some of the rows, even of a whole tile."""
        return self.kind in (RowKind.ONE_UNIT, RowKind.BRANCHING)

    def can_split(self, sites: Iterable[str] = ()) -> bool:
        """Whether the units' sites, and these shared ones, can be run on some of the rows."""
        separate = self.run_apart or self.kind is RowKind.INDEPENDENT
        return separate and (self.pooled | self.sized).isdisjoint(sites)

    def are_coupled(self, sites: Iterable[str]) -> bool:
        """Whether the units bear on each other: directly, or through one of these shared sites."""
        return self.interfere or not self.pooled.isdisjoint(sites)


class SiteNodes(NamedTuple):
    """The part of a graph that stands for one site."""

    mechanism: Node  # its log density, or if it has none its value
    weight: Node | None  # from `poutine.scale`


@dataclass
class RowAnalysis:
    """What the rules say of the rows. If all its fields are empty, the rows are independent."""

    # The units' sites that read other rows, each with the operator to blame.
    mixing: dict[str, Node] = field(default_factory=dict)
    pooled: dict[str, Node] = field(default_factory=dict)  # likewise for shared sites
    maybe_pooled: set[str] = field(default_factory=set)  # shared sites past an unknown operator
    unproven: bool = False  # an operator that has no rule was applied to the rows
    positional: bool = False  # a row's mechanism depends on its place in the table


def stays_in_place(marks: Marks, expected: Marks) -> bool | None:
    """Whether each element comes from no other than the `expected` one; None if that is unknown."""
    given: Tensor = torch.as_tensor(marks)
    if ((given == MANY) | ((given > 0) & (given != expected))).any():
        return False
    return None if (given == UNKNOWN).any() else True


def _is_own_row(marks: Marks, shape: Sequence[int], axis: int | None) -> bool:
    """Whether no element is known to come from a row other than its place along `axis`."""
    return stays_in_place(marks, 0 if axis is None else numbered(shape, [axis])) is not False


def _depends_on_position(node: Node, rows: int) -> bool:
    """Whether a node takes in a constant that differs between rows, other than their numbers."""
    indices = rules.indices_of(node)
    for constant in node.inputs:
        value = constant.value
        if value is None or value.layout != torch.strided or rows not in value.shape:
            continue
        if constant in indices and torch.equal(value.flatten().long(), torch.arange(rows)):
            continue
        if (value != value.narrow(value.shape.index(rows), 0, 1)).any():
            return True
    return False


class _RowMarks:
    """Marks each element with the row that it comes from. `axes` is as in `analyse_rows`."""

    def __init__(self, axes: Mapping[Source, int], rows: int, through_zeros: bool) -> None:
        self.axes, self.rows, self.through_zeros = axes, rows, through_zeros
        self._numbers: dict[tuple[int, int], Marks] = {}  # one copy, so that a join is quick

    def _in_place(self, node: Node, marks: Marks) -> bool:
        axes = [None, *(axis for axis, length in enumerate(node.shape) if length == self.rows)]
        return any(_is_own_row(marks, node.shape, axis) for axis in axes)

    def _of_library(self, node: Node) -> Marks | None:
        """For an operator with no rule inside a `log_prob` of torch's or Pyro's own.

        Their contract is that the elements of a batch are independent. So if every input still has
        its rows in place, nothing is mixed here, and only the marks that fit the result go on.
        """
        given = {source: self._propagation.marks[source] for source in node.inputs}
        if not all(self._in_place(*pair) for pair in given.items()):
            return None
        unknown = any((torch.as_tensor(marks) == UNKNOWN).any() for marks in given.values())
        alike = (marks for source, marks in given.items() if source.shape == node.shape)
        return UNKNOWN if unknown else reduce(OneOf().join, (0, *alike))

    def _is_beyond_rules(self, node: Node) -> bool:
        """Whether the rules would call an operator mixing only for want of knowing more.

        That is so for an index made by an operator with no rule, as in `x[torch.where(mask)[0]]`,
        and for a product with a diagonal matrix.
        """
        if node.operator in rules.PRODUCTS:
            return any(factor.operator == "diag_embed" for factor in node.inputs)
        indices = (self._propagation.marks[index] for index in rules.indices_of(node))
        return any(isinstance(marks, int) and marks == UNKNOWN for marks in indices)

    def _seed(self, node: Node) -> Marks | None:
        if node.in_library and node.inputs and not rules.has_rule(node):
            return self._of_library(node)
        if self._is_beyond_rules(node):
            marks = (self._propagation.marks[source] for source in node.inputs)
            return UNKNOWN if any(torch.as_tensor(m).any() for m in marks) else 0
        if node.operator != "variable" or (axis := self.axes.get(node.source)) is None:
            return None
        key = len(node.shape), axis
        if key not in self._numbers:
            self._numbers[key] = numbered(node.shape, [axis])
        return self._numbers[key]

    def propagation(self) -> rules.Propagation:
        self._propagation = rules.Propagation(OneOf(), self._seed, through_zeros=self.through_zeros)
        return self._propagation

    def culprit(self, nodes: Sequence[Node]) -> Node:
        """The operator at which the rows first left their places, on the way to the last node."""
        blamed: dict[Node, Node] = {}
        for node, marks in self.propagation().run(nodes):
            earlier = [blamed[source] for source in node.inputs if source in blamed]
            in_place = not earlier if node.operator == "write" else self._in_place(node, marks)
            if not in_place:
                blamed[node] = earlier[0] if earlier else node
        return blamed.get(nodes[-1], nodes[-1])


def analyse_rows(
    graph: OperatorGraph,
    sites: Mapping[str, SiteNodes],
    axes: Mapping[Source, int],
    rows: int,
    through_zeros: bool,
) -> RowAnalysis:
    """Which sites read other rows than their own.

    `axes` says where each variable of a unit has its `rows`. See `Propagation` for `through_zeros`.
    """
    wanted = [node for site in sites.values() for node in site if node]
    nodes, row_marks = graph.behind(wanted), _RowMarks(axes, rows, through_zeros)
    marks = row_marks.propagation().of(nodes, wanted)
    analysis = RowAnalysis(positional=any(_depends_on_position(node, rows) for node in nodes))
    # A slice that is empty here, such as a long lag, may not be so on a longer table.
    analysis.unproven = any(node.sources and not (node.size or node.in_library) for node in nodes)
    for name, (mechanism, weight) in sites.items():
        axis = axes.get(Source("site", name))
        if (torch.as_tensor(marks[mechanism]) == UNKNOWN).any():
            analysis.unproven = True
            if axis is None:
                analysis.maybe_pooled.add(name)
        if not _is_own_row(marks[mechanism], mechanism.shape, axis):
            culprits = analysis.pooled if axis is None else analysis.mixing
            culprits[name] = row_marks.culprit(graph.behind([mechanism]))
            if analysis.mixing:
                break
        if weight and not _is_own_row(marks[weight], weight.shape, axis):
            analysis.positional = True  # weights may be normalised over the table
    return analysis
