"""From a causal graph, to formulas with a flexible mechanism for each variable that has parents."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from cfpp.data.panel import Panel
from cfpp.data.timing import Timing
from cfpp.errors import ModelError, nearest
from cfpp.formulas.building import quoted
from cfpp.formulas.table import (
    BuildTable,
    Uses,
    default_family,
    heaped_value,
    read_columns,
    table_with,
)
from cfpp.graph.graph import Graph
from cfpp.reading.long_models import with_time_as_number
from cfpp.terms.families import Family

_BY_HAND = (
    "A flexible mechanism cannot tell a hidden cause from noise. Write the model by hand, with "
    "that cause as a latent site and `cfpp.terms` for its functions, or try `cfpp.bounds`."
)


class _Cause(NamedTuple):
    """A parent's column, and the term for it: that column, or a lag of it."""

    name: str
    term: str


def _parents(graph: Graph, initial: Mapping[str, Any]) -> dict[str, list[_Cause]]:
    for name in graph.nodes:
        if not isinstance(name, str) or "`" in name:
            raise ModelError(
                f"The variable {name!r} must be named by text, with no backtick in it."
            )
    parents = {n: [_Cause(a, quoted(a)) for a, b in graph.edges if b == n] for n in graph.nodes}
    for cause, effect, steps in graph.lagged:
        start = f", initial={np.asarray(initial[cause]).item()!r}" if cause in initial else ""
        parents[effect].append(_Cause(cause, f"lag({quoted(cause)}, {steps}{start})"))
    lagged = [cause for cause, _, _ in graph.lagged]
    for name in initial:
        if name not in lagged:
            raise ModelError(
                f"`initial` names {name!r}, which no edge lags. {nearest(name, lagged)}"
            )
    # Variables without parents are taken as given, and so may be related in any way.
    for a, b in graph.confounded:
        if parents[a] or parents[b]:
            raise ModelError(
                f"In the graph, {a!r} and {b!r} have a hidden common cause. {_BY_HAND}"
            )
    if not (graph.edges or graph.lagged):
        raise ModelError("The graph has no edges. Give them as pairs: `[('x', 'y'), ('t', 'y')]`.")
    return {node: causes for node, causes in parents.items() if causes}


def _is_discrete(table: BuildTable, name: str) -> bool:
    cells = table.rows.cells[name]
    return table.rows.columns[name].is_factor or len(cells[cells.isfinite()].unique()) == 2


def _right_sides(
    table: BuildTable, causes: Sequence[_Cause], treatments: Sequence[str], is_heaped: bool
) -> list[str]:
    """For the mean, and for the spread. That of an outcome that `is_heaped` stays simple."""
    if len(causes) == 1 and _is_discrete(table, causes[0].name):  # a coefficient for each level
        return [causes[0].term] * 2
    by = [term for name, term in causes if name in treatments]
    others = [term for name, term in causes if name not in treatments] or by
    keyword = ""
    if by:
        keyword = f", by={by[0]}" if len(by) == 1 else f", by=[{', '.join(by)}]"
    spread = [
        term for k in treatments for name, term in causes if name == k and _is_discrete(table, k)
    ]
    spread += [] if is_heaped else [f"gp({', '.join(term for _, term in causes)})"]
    return [f"gp({', '.join(others)}{keyword})", " + ".join(spread)]


def formulas_of(
    graph: Any,
    data: Any,
    treatments: str | Sequence[str],
    families: Mapping[str, str],
    timing: Timing | None,
    initial: Mapping[str, Any],
) -> list[str]:
    graph = graph if isinstance(graph, Graph) else Graph(getattr(graph, "edges", graph))
    parents = _parents(graph, initial)
    treatments = [treatments] if isinstance(treatments, str) else list(treatments)
    causes = list(dict.fromkeys(edge[0] for edge in (*graph.edges, *graph.lagged)))
    for name in treatments:
        if name not in causes:
            raise ModelError(
                f"`treatments` names {name!r}, which causes nothing in the graph. "
                f"{nearest(name, causes)}"
            )
    names = list(dict.fromkeys([*causes, *parents]))
    table = table_with(data, names, timing, f" Is it hidden? {_BY_HAND}")
    table = with_time_as_number(table, Panel.of(table, timing)) if timing else table
    named = {name: str(family).casefold() for name, family in families.items()}
    columns, formulas = read_columns(table, names, Uses(parents, named)), []
    for outcome, of_outcome in parents.items():
        is_heaped = heaped_value(columns, outcome) is not None
        mean, spread = _right_sides(columns, of_outcome, treatments, is_heaped)
        formulas.append(f"{quoted(outcome)} ~ {mean}")
        if (
            spread
            and Family(named.get(outcome) or default_family(columns, outcome)).spread == "sigma"
        ):
            formulas.append(f"sigma({quoted(outcome)}) ~ {spread}")
    return formulas
