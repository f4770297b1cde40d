"""From a causal graph, to formulas with a flexible mechanism for each variable that has parents."""

from collections.abc import Mapping, Sequence
from typing import Any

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
from cfpp.terms.families import Family

_BY_HAND = (
    "A flexible mechanism cannot tell a hidden cause from noise. Write the model by hand, with "
    "that cause as a latent site and `cfpp.terms` for its functions, or try `cfpp.bounds`."
)


def _parents(graph: Graph) -> dict[str, list[str]]:
    parents = {node: [a for a, b in graph.edges if b == node] for node in graph.nodes}
    for name in (n for n in graph.nodes if not isinstance(n, str) or "`" in n):
        raise ModelError(f"The variable {name!r} must be named by text, with no backtick in it.")
    # Variables without parents are taken as given, and so may be related in any way.
    for a, b in (pair for pair in graph.confounded if parents[pair[0]] or parents[pair[1]]):
        raise ModelError(f"In the graph, {a!r} and {b!r} have a hidden common cause. {_BY_HAND}")
    if not graph.edges:
        raise ModelError("The graph has no edges. Give them as pairs: `[('x', 'y'), ('t', 'y')]`.")
    return {node: causes for node, causes in parents.items() if causes}


def _is_discrete(table: BuildTable, name: str) -> bool:
    cells = table.rows.cells[name]
    return table.rows.columns[name].is_factor or len(cells[cells.isfinite()].unique()) == 2


def _right_sides(
    table: BuildTable, causes: Sequence[str], treatments: Sequence[str], is_heaped: bool
) -> list[str]:
    """For the mean, and for the spread. That of an outcome that `is_heaped` stays simple."""
    if len(causes) == 1 and _is_discrete(table, causes[0]):  # a coefficient for each level is exact
        return [quoted(causes[0])] * 2
    by = [quoted(name) for name in causes if name in treatments]
    others = [quoted(name) for name in causes if name not in treatments] or by
    keyword = f", by={by[0]}" if len(by) == 1 else f", by=[{', '.join(by)}]" if by else ""
    spread = [quoted(name) for name in treatments if name in causes and _is_discrete(table, name)]
    spread += [] if is_heaped else [f"gp({', '.join(map(quoted, causes))})"]
    return [f"gp({', '.join(others)}{keyword})", " + ".join(spread)]


def formulas_of(
    graph: Any, data: Any, treatments: str | Sequence[str], families: Mapping[str, str]
) -> list[str]:
    graph = graph if isinstance(graph, Graph) else Graph(getattr(graph, "edges", graph))
    parents = _parents(graph)
    treatments = [treatments] if isinstance(treatments, str) else list(treatments)
    causes = list(dict.fromkeys(cause for cause, _ in graph.edges))
    for name in (name for name in treatments if name not in causes):
        raise ModelError(
            f"`treatments` names {name!r}, which is no cause in the graph. {nearest(name, causes)}"
        )
    names = list(dict.fromkeys([*causes, *parents]))
    table = table_with(data, names, f" Is it hidden? {_BY_HAND}")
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
