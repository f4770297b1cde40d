"""Which shared variables belong to groups, and whether the groups are separate from each other."""

from dataclasses import replace

from cfpp.reading.analysis import Analysis
from cfpp.reading.axes import numbered_along, runs_along
from cfpp.structure import rules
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


def _groups_are_separate(program: Program, analysis: Analysis, grouping: str) -> bool:
    """Whether, by rule, a group's sites reach only that group and the rows that look it up."""
    axes, graph = _group_axes(program, grouping), analysis.graph
    if any(source in axes for source in program.escaped):
        return False
    lookups = {
        use.result: (use.table, use.axis)
        for use in analysis.capture.tracer.index_uses
        if analysis.direct_source(use) == (Source("argument", grouping), 0)
        and use.table is not None
        and use.axis is not None
    }

    def seed(node: Node) -> Marks | None:
        if node.operator == "variable" and node.source in axes:
            return numbered(node.shape, [axes[node.source]])
        # A row's own lookup uses the marks up, if the table that it reads has them in place.
        if node in lookups and (table := lookups[node][0]) in propagation.marks:
            own = numbered(table.shape, [lookups[node][1] % len(table.shape)])
            return 0 if stays_in_place(propagation.marks[table], own) else MANY
        return None

    mechanisms = {name: site.nodes.mechanism for name, site in analysis.capture.sites.items()}
    propagation = rules.Propagation(OneOf(), seed)
    marks = propagation.of(graph.behind(mechanisms.values()), mechanisms.values())
    for name, node in mechanisms.items():
        axis = axes.get(Source("site", name))
        if not stays_in_place(marks[node], 0 if axis is None else numbered(node.shape, [axis])):
            return False
    return True


def with_groups_read(program: Program, analysis: Analysis) -> Program:
    """The program with its groups' deterministic sites, and its `closed_groups`."""
    groups = program.spec.groups
    for grouping in groups:
        program = _with_equations_grouped(program, analysis, grouping)
    closed = frozenset(k for k in groups if not _groups_are_separate(program, analysis, k))
    return replace(program, closed_groups=closed)
