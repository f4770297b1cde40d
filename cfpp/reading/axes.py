"""Labels for the axes of shared variables, from the way that the model uses those axes.

An axis takes the labels of a column that indexes it, or the names of the columns that it
multiplies. To follow an axis through the model, its positions are numbered, and the numbers are
carried through the operators (`structure.rules`).
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from cfpp.reading.analysis import Analysis
from cfpp.structure import rules
from cfpp.structure.dependence import marks_of_sources
from cfpp.structure.marks import Marks, OneOf, SetsOfSources, numbered, with_rank
from cfpp.structure.operators import Node, OperatorGraph, Source
from cfpp.structure.variables import Program, Variable


class _LabelledAxis(NamedTuple):
    """An axis of some tensor in the model, and what its positions stand for."""

    node: Node
    axis: int
    labels: tuple[Any, ...]


def _variable_of(program: Program, source: Source) -> Variable | None:
    if source.origin == "argument":
        return program.carried[source.name]
    return program.variables[source.name] if source.origin == "site" else None


def numbered_along(
    graph: OperatorGraph, axes: Mapping[Source, int], wanted: Collection[Node]
) -> dict[Node, Marks]:
    """The marks of some nodes, when these variables are numbered along these axes."""

    def seed(node: Node) -> Marks | None:
        if node.operator == "variable" and node.source in axes:
            return numbered(node.shape, [axes[node.source]])
        return None

    return rules.Propagation(OneOf(), seed).of(graph.behind(wanted), wanted)


def runs_along(marks: Marks, node: Node, axis: int) -> bool:
    """Whether each position on a node's axis comes from that same position, and from no other."""
    return bool(torch.as_tensor(marks == numbered(node.shape, [axis % len(node.shape)])).all())


def _indexed_axes(program: Program, analysis: Analysis) -> Iterator[_LabelledAxis]:
    for use in analysis.capture.tracer.index_uses:
        direct = analysis.direct_source(use)
        if use.table is None or use.axis is None or direct is None or direct[1] != 0:
            continue
        v = _variable_of(program, direct[0])
        labels = v and v.labels.get(direct[0].column, v.labels.get(None))
        if labels and len(labels.levels) == use.size:
            yield _LabelledAxis(use.table, use.axis, labels.levels)


def _factor_pairs(graph: OperatorGraph) -> Iterator[tuple[tuple[Node, int], tuple[Node, int]]]:
    """Each product of data with something else: both factors, with the axis that they share."""
    for node in graph.nodes:
        if node.operator in rules.PRODUCTS:
            left, right = (node.arguments[name] for name in rules.PRODUCTS[node.operator])
            factors = (left, -1), (right, -2 if len(right.shape) > 1 else -1)
        elif node.operator == "mul" and len(node.inputs) == 2:
            factors = (node.inputs[0], -1), (node.inputs[1], -1)
        else:
            continue
        for (data, axis), (other, other_axis) in (factors, factors[::-1]):
            is_data = data.sources and all(s.origin == "argument" for s in data.sources)
            if is_data and len(data.shape) > 1 and other.shape and other.sources:
                yield (data, axis), (other, other_axis)


def _multiplied_axes(program: Program, analysis: Analysis) -> Iterator[_LabelledAxis]:
    pairs, lattice = list(_factor_pairs(analysis.graph)), SetsOfSources()
    marks = marks_of_sources(analysis.graph, {data for (data, _), _ in pairs}, lattice)

    def column_name(of_position: Marks) -> str | None:
        sources = [s for s in lattice.sources(of_position) if s.origin == "argument"]
        if len(sources) != 1:
            return None
        v = program.carried[sources[0].name]
        return v.columns[sources[0].column or 0] if len(v.columns) == v.example.numel() else None

    for (data, axis), (other, other_axis) in pairs:
        by_position = with_rank(marks[data], len(data.shape)).unbind(axis)
        names = tuple(map(column_name, by_position))
        if None not in names and len(set(names)) == data.shape[axis] == other.shape[other_axis]:
            yield _LabelledAxis(other, other_axis, names)


def _shared_axes(program: Program) -> Iterator[tuple[Source, int, str, int]]:
    """Each axis of a shared site or a param: its owner, place, dimension and length."""
    for v in program.variables.values():
        for axis, dim in enumerate(v.dims if v.is_site and not v.per_unit else ()):
            yield Source("site", v.name), axis, dim, v.shape[axis]
    for name, param in program.params.items():
        for axis, length in enumerate(param.initial.shape if param.weight is None else ()):
            yield Source("param", name), axis, f"{name}_dim_{axis}", length


def _coords(program: Program, analysis: Analysis) -> dict[str, tuple[Any, ...]]:
    """The labels of each dimension, unless its uses disagree on them."""
    uses = [*_indexed_axes(program, analysis), *_multiplied_axes(program, analysis)]
    candidates = defaultdict(set)
    for source, axis, dim, length in _shared_axes(program):
        fitting = [use for use in uses if len(use.labels) == length]
        if fitting and dim not in program.spec.groups:
            marks = numbered_along(analysis.graph, {source: axis}, {use.node for use in fitting})
            for use in fitting:
                if runs_along(marks[use.node], use.node, use.axis):
                    candidates[dim].add(use.labels)
    return {dim: labels.pop() for dim, labels in candidates.items() if len(labels) == 1}


def with_axes_labelled(program: Program, analysis: Analysis) -> Program:
    """The program with its `coords`."""
    of_groups = {name: labels.levels for name, labels in program.spec.groups.items()}
    hinted = {v.hints.dim: v.hints.labels for v in program.variables.values() if v.hints.dim}
    return replace(program, coords=_coords(program, analysis) | hinted | of_groups)
