"""What each value of a model is computed from: by column, as an index, and as a label's code."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

import torch

from cfpp.structure import rules
from cfpp.structure.marks import Marks, SetsOfSources, compact
from cfpp.structure.operators import NOTHING, Node, OperatorGraph, Place, Source, Sources

_KEEP_VALUES = {"_to_copy", "clone", "alias", "detach", "expand", "select", "slice", "unbind"}


class Lookup(NamedTuple):
    """An argument that, less `offset`, indexes an axis of length `size`."""

    offset: int
    size: int


def _own_marks(lattice: SetsOfSources, node: Node, kept: Collection[Source] | None = None) -> Marks:
    """A variable's marks: one for each column if it has columns, and only the `kept` if given."""
    (source,) = node.sources
    early = {Source("early", source.name)} if node.arguments.get("early") else set()

    def mark(column: int | None) -> int:
        sources = {source._replace(column=column), *early}
        return lattice.mark(frozenset(s for s in sources if kept is None or s in kept))

    if not node.arguments.get("has_columns"):
        return mark(None)
    marks = torch.tensor([mark(column) for column in range(node.shape[-1])])
    return compact(marks.reshape(*[1] * (len(node.shape) - 1), -1))


def marks_of_sources(
    graph: OperatorGraph, wanted: Collection[Node], lattice: SetsOfSources
) -> dict[Node, Marks]:
    """For each element of these nodes, the variables and columns that reach it directly."""

    def seed(node: Node) -> Marks | None:
        if node.operator == "variable":
            return _own_marks(lattice, node)
        return None if node.inputs else lattice.mark(node.sources)

    return rules.Propagation(lattice, seed).of(graph.behind(wanted), wanted)


def sources_of(graph: OperatorGraph, wanted: Collection[Node]) -> dict[Node, Sources]:
    """The variables, and the columns of arguments, that reach each of these nodes directly."""
    lattice = SetsOfSources()
    marks = marks_of_sources(graph, wanted, lattice)
    return {node: lattice.sources(marks[node]) for node in wanted}


def offset_from_variable(index: Node) -> int | None:
    """`k`, if a node is no more than a variable, or a column of one, less the whole number `k`."""
    offset = 0.0
    while index.operator != "variable":
        other = index.arguments.get("other")
        if index.operator in ("add", "sub") and isinstance(other, int | float):
            offset += other * index.arguments["alpha"] * (1 if index.operator == "sub" else -1)
        elif index.operator not in _KEEP_VALUES and index.operator not in rules.RESHAPES:
            return None
        index = index.inputs[0]
    return int(offset) if offset % 1 == 0 else None


class CodeUses(NamedTuple):
    """What a model does with the codes of labels, other than index by them or test for one."""

    in_arithmetic: Mapping[Source, str]  # with the first site that such a code reaches
    read_by_python: Sources
    compared: Mapping[Source, list[tuple[float, Place | None]]]  # with plain numbers


def _numbers(operand: object) -> list[float]:
    """The distinct values of an operand, if it is a constant."""
    if isinstance(operand, Node) and operand.value is not None and not operand.sources:
        return operand.value.unique().tolist()
    return [operand] if isinstance(operand, int | float) else []


def uses_of_codes(
    graph: OperatorGraph,
    coded: Collection[Source],
    mechanisms: Mapping[str, Sequence[Node]],
    read_by_python: Iterable[Node],
) -> CodeUses:
    """Follow the `coded` variables to the `mechanisms`, in which a code would count as a number.

    A deterministic site that is not among the mechanisms passes its codes on.
    """
    lattice, compared = SetsOfSources(), dict[Source, list[tuple[float, Place | None]]]()

    def seed(node: Node) -> Marks | None:
        if node.operator == "variable" and not node.inputs:
            return _own_marks(lattice, node, coded)
        if node.operator not in ("eq", "ne", "isin", *rules.COMPARISONS):
            return None
        left, right, *_ = node.arguments.values()
        for code, other in ((left, right), (right, left)):
            if not node.in_library and isinstance(code, Node) and offset_from_variable(code) == 0:
                for source in lattice.sources(propagation.marks[code]):
                    compared.setdefault(source, []).extend((n, node.place) for n in _numbers(other))
        return None if node.operator in rules.COMPARISONS else 0

    escaped = list(read_by_python)
    wanted = [*escaped, *(node for nodes in mechanisms.values() for node in nodes)]
    propagation = rules.Propagation(lattice, seed, through_indices=False)
    marks = propagation.of(graph.behind(wanted), wanted)
    in_arithmetic: dict[Source, str] = {}
    for site, nodes in mechanisms.items():
        for source in NOTHING.union(*(lattice.sources(marks[node]) for node in nodes)):
            if source != Source("site", site):  # a site's density reads its own value
                in_arithmetic.setdefault(source, site)
    read = NOTHING.union(*(lattice.sources(marks[node]) for node in escaped))
    return CodeUses(in_arithmetic, read, compared)
