"""What can be learned in spite of missing cells: m-graphs (Mohan and Pearl 2021).

An indicator is a node whose value decides whether another node is observed. The conditions here
are sufficient: what meets them is recoverable from the rows that are observed.
"""

from collections.abc import Collection, Mapping

import networkx as nx

from cfpp.graph.mixed import Mixed, Nodes

Indicators = Mapping[str, Collection[str]]  # of each partly observed node


def indicators_of(nodes: Collection[str], indicators: Indicators) -> Nodes:
    return frozenset(indicator for node in nodes for indicator in indicators.get(node, ()))


def complete_cases_suffice(
    graph: Mixed, nodes: Collection[str], given: Collection[str], indicators: Indicators
) -> bool:
    """Whether P(nodes | given) is the same in the rows that have all of them as in the others."""
    selecting = indicators_of([*nodes, *given], indicators)
    if not selecting:
        return True
    if selecting & set(nodes):
        return False
    return graph.separated(nodes, selecting, set(given) - selecting)


def tied_to_own_indicator(graph: Mixed, nodes: Nodes, indicators: Indicators) -> Nodes:
    """The nodes that still predict their own missingness given all the others.

    Without any, the joint distribution of `nodes` is recoverable, even if one node causes
    another's missingness.
    """
    known = nodes | indicators_of(nodes, indicators)
    return frozenset(
        node
        for node in nodes
        if (selecting := indicators_of([node], indicators))
        and not graph.separated([node], selecting, known - selecting - {node})
    )


def _with_causes_of_missingness(graph: Mixed, nodes: Nodes, indicators: Indicators) -> Nodes:
    """These nodes, and the others that explain why they are missing."""
    while True:
        selecting = indicators_of(nodes, indicators)
        more = graph.ancestors(selecting) - indicators_of(graph.nodes, indicators) - nodes
        if not more:
            return nodes
        nodes |= more


def obstacles(graph: Mixed, nodes: Nodes, indicators: Indicators) -> Nodes:
    """The partly observed nodes that keep the distribution of `nodes` from being recovered.

    It is factorised from the back: a node is set aside if the complete cases give its distribution
    given the rest. That covers dropout that depends on earlier measurements.
    """
    order = list(nx.topological_sort(graph.dag))[::-1]
    left = _with_causes_of_missingness(graph, nodes, indicators)
    while tied := tied_to_own_indicator(graph, left, indicators):
        before = left
        for node in order:
            if node in left and complete_cases_suffice(graph, [node], left - {node}, indicators):
                left -= {node}
        if left == before:
            return tied
    return frozenset()


def effect_obstacles(
    graph: Mixed, treatment: Nodes, outcome: Nodes, indicators: Indicators
) -> Nodes:
    """The partly observed nodes that keep an effect, identified in full data, from being recovered.

    Adjustment needs only the outcome given the treatment and covariates, and the covariates'
    distribution. So it allows a treatment that causes its own missingness.
    """
    relevant = graph.ancestors(treatment | outcome)
    blocking = obstacles(graph, relevant, indicators)
    if not blocking:
        return blocking
    back = graph.without_edges(out_of=treatment)
    before = _with_causes_of_missingness(graph, relevant, indicators) - outcome
    before -= graph.descendants(treatment)
    for covariates in (back.separator(treatment, outcome, before), before):
        if (
            covariates is not None
            and back.separated(treatment, outcome, covariates)
            and complete_cases_suffice(graph, outcome, treatment | covariates, indicators)
            and not obstacles(graph, covariates, indicators)
        ):
            return frozenset()
    return blocking
