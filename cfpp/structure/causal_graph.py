"""A program's graph, over the variables of a unit that are observed."""

from collections.abc import Collection, Mapping

from cfpp.graph.graph import Graph
from cfpp.handlers.lags import arguments_for
from cfpp.structure.evidence import Evidence
from cfpp.structure.operators import closure
from cfpp.structure.variables import Program, Variable


def observed_in(program: Program, evidence: Evidence) -> set[str]:
    return {*evidence.values, *evidence.bounds} | {
        k for k, v in program.variables.items() if not v.is_site
    }


def hidden_causes_of_groups(program: Program, observed: Collection[str]) -> set[str]:
    """The groups' latents that reach a group's own data.

    Other latents of a group confound nothing, as the argument that names the group stands for them.
    """
    with_data = [name for name in observed if program.variables[name].grouping]
    return {k for k in program.ancestors(with_data) if program.variables[k].groups} - set(observed)


def _nodes(v: Variable) -> tuple[str, ...]:
    """An argument made of named columns is a node for each."""
    return v.columns if v.kind == "argument" and v.shape == (len(v.columns),) else (v.name,)


def graph_of(
    program: Program,
    observed: Collection[str] | None = None,
    missing: Mapping[str, Collection[str]] | None = None,
) -> Graph:
    """Paths through the other variables become edges, and their common noise a bidirected edge.

    `missing` gives the indicators of each partly observed site.
    """
    variables, missing = program.variables, missing or {}
    with_data = {
        k
        for k, v in variables.items()
        if v.grouping and (observed is None or k in observed)
        if not (v.hints.auxiliary or program.is_made_from_weights(v))
    }
    tied = program.descendants({*with_data, *hidden_causes_of_groups(program, with_data)})
    passed_through = program.rows.pooled | {k for k in tied if variables[k].groups}
    of_units = [
        v for k, v in variables.items() if (v.per_unit or k in with_data) and v.kind != "factor"
    ]
    # An argument that only gives a site its data, or a row its count, is no variable of its own.
    if program.spec.counted or any(v.observed_from for v in of_units):
        of_units = [v for v in of_units if v.is_site or program.children[v.name]]
    kept = {v.name for v in of_units if observed is None or v.name in observed}
    for v in program.lagged.values():  # each lag starts from a node, unless it only counts periods
        its_lags = arguments_for([lag for lag, source in program.lagged.items() if source is v])
        if v.kind != "deterministic" or v.parents.difference(its_lags):
            kept.add(v.name)
    edges: list[tuple[str, str]] = []
    children: dict[str, list[str]] = {}
    for v in (v for v in of_units if not v.is_given and v.name in kept):

        def unseen(name: str) -> list[str]:
            return [
                p
                for p in variables[name].parents
                if p not in kept and (variables[p].per_unit or p in passed_through)
            ]

        for step in (variables[name] for name in sorted(closure([v.name], unseen))):
            if step is not v and step.kind == "sample":
                children.setdefault(step.name, []).append(v.name)
            for parent in (variables[name] for name in sorted(step.parents & kept)):
                if step.masked and parent.name in missing.get(v.name, ()):
                    continue  # a mask hides the value, and does not cause it
                read = {s.column for s in step.reads if s[:2] == ("argument", parent.argument)}
                every = program.branched or len(_nodes(parent)) == 1
                edges += [
                    (n, v.name)
                    for i, n in enumerate(_nodes(parent))
                    if (every or i in read) and n != v.name
                ]
    of_lags = program.spec.lag_arguments
    lags = {lag.argument: (v, lag.steps) for lag, v in program.lagged.items() if v.name in kept}
    lagged = [(n, b, lags[a][1]) for a, b in edges if a in lags for n in _nodes(lags[a][0])]
    shown = [v for v in of_units if v.name in kept and v.name not in of_lags]
    sites = {v.name for v in shown if not v.is_given}
    without_data = sites - set(observed) if lagged and observed is not None else set()
    with_noise = {v.name for v in shown if v.kind == "sample"}.union(*children.values())
    aliases = {
        name: _nodes(v)
        for v in shown
        for name in (v.name, v.argument, *v.columns)
        if name and name not in _nodes(v)
    }
    return Graph(
        [*(edge for edge in edges if edge[0] not in of_lags), *lagged],
        [group for group in children.values() if len(group) > 1],
        nodes=[n for v in shown for n in _nodes(v)],
        given=[n for v in shown if v.is_given for n in _nodes(v) if n not in sites],
        groups=aliases,
        missing=missing,
        hidden=without_data & with_noise,
        computed=without_data - with_noise,
    )
