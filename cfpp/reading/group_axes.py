"""Which shared variables belong to groups, and whether the groups are separate from each other."""

from dataclasses import replace
from typing import NamedTuple

from cfpp.reading.analysis import Analysis
from cfpp.reading.axes import numbered_along, runs_along
from cfpp.structure import rules
from cfpp.structure.dependence import offset_from_variable
from cfpp.structure.marks import MANY, Marks, OneOf, numbered
from cfpp.structure.operators import Node, Source
from cfpp.structure.rows import stays_in_place
from cfpp.structure.variables import Program


def _group_axes(program: Program, grouping: str) -> dict[Source, int]:
    shared = (v for v in program.variables.values() if grouping in v.groups)
    return {Source("site", v.name): v.dims.index(grouping) for v in shared}


def _with_equations_grouped(program: Program, analysis: Analysis, grouping: str) -> Program:
    """A shared deterministic site that is computed group by group belongs to the groups too."""
    variables, size = dict(program.variables), len(program.spec.groups[grouping].levels)
    equations = {
        k: node for k, node in analysis.graph.equations.items() if not variables[k].per_unit
    }
    marks = numbered_along(analysis.graph, _group_axes(program, grouping), equations.values())
    for name, node in equations.items():
        v = variables[name]
        for axis, length in enumerate(v.shape):
            if length == size and runs_along(marks[node], node, axis):
                dims = (*v.dims[:axis], grouping, *v.dims[axis + 1 :])
                variables[name] = replace(v, dims=dims, groups=(*v.groups, grouping))
                break
    return replace(program, variables=variables)


def _axis_looked_up(node: Node, grouping: str) -> int | None:
    """If a node takes each row's own group from a table, the table's axis that it does so on."""
    if node.operator not in rules.GATHERS:
        return None
    keys = node.arguments.get("indices") if node.operator == "index" else rules.indices_of(node)
    for place, key in enumerate(keys or ()):
        if key and key.sources == {Source("argument", grouping)} and offset_from_variable(key) == 0:
            dim = node.arguments.get("dim")
            return place if dim is None else dim % len(node.arguments["self"].shape)
    return None


def _groups_are_separate(program: Program, analysis: Analysis, grouping: str) -> bool:
    """Whether, by rule, a group's sites reach only that group and the rows that look it up."""
    axes, graph = _group_axes(program, grouping), analysis.graph
    if any(source in axes for source in program.escaped):
        return False

    def seed(node: Node) -> Marks | None:
        if node.operator == "variable" and node.source in axes:
            return numbered(node.shape, [axes[node.source]])
        # A row's own lookup uses the marks up, if the table that it reads has them in place.
        if (axis := _axis_looked_up(node, grouping)) is not None:
            table = node.arguments.get("self") or node.arguments["weight"]
            is_in_place = stays_in_place(propagation.marks[table], numbered(table.shape, [axis]))
            return 0 if is_in_place else MANY
        return None

    mechanisms = {name: site.nodes.mechanism for name, site in analysis.capture.sites.items()}
    propagation = rules.Propagation(OneOf(), seed)
    marks = propagation.of(graph.behind(mechanisms.values()), mechanisms.values())
    for name, node in mechanisms.items():
        axis = axes.get(Source("site", name))
        if not stays_in_place(marks[node], 0 if axis is None else numbered(node.shape, [axis])):
            return False
    return True


class _Lookup(NamedTuple):
    """An argument's value, less `offset`, used as the index along one axis of a table."""

    table: Node
    axis: int
    size: int
    argument: str
    offset: int


def _with_lookups(program: Program, analysis: Analysis) -> Program:
    """Random effects need not be in `cfpp.groups`, so any site that rows look up is noted."""
    lookups = [
        _Lookup(use.table, use.axis, use.size, direct[0].name, direct[1])
        for use in analysis.capture.tracer.index_uses
        if (direct := analysis.direct_source(use)) and use.table and use.axis is not None
        if direct[0].origin == "argument" and not program.carried[direct[0].name].shape
    ]
    variables = dict(program.variables)
    for name, v in program.variables.items():
        has_a_term_for_each = v.elementwise or v.event_dim < len(v.shape)
        if v.kind != "sample" or v.per_unit or not (v.shape and has_a_term_for_each):
            continue
        keys = {(v.grouping, 0)} if v.grouping else set()
        of_its_size = [lookup for lookup in lookups if lookup.size == v.shape[0]]
        if not keys and of_its_size:
            tables = [lookup.table for lookup in of_its_size]
            marks = numbered_along(analysis.graph, {Source("site", name): 0}, tables)
            keys = {
                (lookup.argument, lookup.offset)
                for lookup in of_its_size
                if runs_along(marks[lookup.table], lookup.table, lookup.axis)
            }
        if len(keys) == 1:
            variables[name] = replace(v, looked_up_by=keys.pop())
    return replace(program, variables=variables)


def with_groups_read(program: Program, analysis: Analysis) -> Program:
    """The program with its groups' deterministic sites, its lookups and its `closed_groups`."""
    groups = program.spec.groups
    for grouping in groups:
        program = _with_equations_grouped(program, analysis, grouping)
    closed = frozenset(k for k in groups if not _groups_are_separate(program, analysis, k))
    return replace(_with_lookups(program, analysis), closed_groups=closed)
