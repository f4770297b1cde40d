"""Graphs with directed and bidirected edges, and separation in them."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import networkx as nx

Nodes = frozenset[str]


@dataclass(frozen=True)
class Mixed:
    """Each of `hidden` is the set of children of one unobserved cause."""

    dag: Any
    hidden: tuple[Nodes, ...]

    @cached_property
    def nodes(self) -> Nodes:
        return frozenset(self.dag)

    @cached_property
    def explicit(self) -> Any:
        """A DAG in which each unobserved cause is a node, named by the set of its children."""
        whole = nx.DiGraph(self.dag)
        whole.add_edges_from((cause, child) for cause in self.hidden for child in cause)
        return whole

    def ancestors(self, nodes: Iterable[str]) -> Nodes:
        return frozenset().union(*({n, *nx.ancestors(self.dag, n)} for n in nodes))

    def descendants(self, nodes: Iterable[str]) -> Nodes:
        return frozenset().union(*({n, *nx.descendants(self.dag, n)} for n in nodes))

    def only(self, nodes: Collection[str]) -> "Mixed":
        return Mixed(
            self.dag.subgraph(nodes).copy(), tuple(c & frozenset(nodes) for c in self.hidden)
        )

    def without_observing(self, nodes: Iterable[str]) -> "Mixed":
        """The latent projection, in which paths through these nodes become edges."""
        dag, hidden = self.dag.copy(), self.hidden
        for node in nodes:
            children = frozenset(dag.succ[node])
            dag.add_edges_from(itertools.product(list(dag.pred[node]), children))
            dag.remove_node(node)
            hidden = tuple(c - {node} | children if node in c else c for c in (*hidden, children))
        return Mixed(dag, tuple(cause for cause in hidden if len(cause) > 1))

    def without_edges(self, *, into: Collection[str] = (), out_of: Collection[str] = ()) -> "Mixed":
        dag = self.dag.copy()
        dag.remove_edges_from([(a, b) for a, b in self.dag.edges if a in out_of or b in into])
        return Mixed(dag, tuple(cause - frozenset(into) for cause in self.hidden))

    def separated(self, a: Collection[str], b: Collection[str], given: Collection[str]) -> bool:
        return nx.is_d_separator(self.explicit, set(a), set(b), set(given))

    def separator(
        self, a: Collection[str], b: Collection[str], among: Collection[str]
    ) -> Nodes | None:
        """A minimal separating set, if there is one."""
        allowed = set(among) - {*a, *b}
        separating = nx.find_minimal_d_separator(self.explicit, set(a), set(b), restricted=allowed)
        return None if separating is None else frozenset(separating)

    def districts(self) -> list[Nodes]:
        joined = nx.empty_graph(self.dag)
        for cause in self.hidden:
            nx.add_path(joined, cause)
        return [frozenset(part) for part in nx.connected_components(joined)]

    def separators(self, a: str, b: str, among: Collection[str]) -> Iterator[Nodes]:
        """Every minimal separating set drawn from `among`, at a polynomial cost for each."""
        whole = self.explicit
        moral = nx.moral_graph(
            whole.subgraph({a, b} | nx.ancestors(whole, a) | nx.ancestors(whole, b))
        )
        for node in [n for n in moral if n not in (a, b, *among)]:
            moral.add_edges_from(list(itertools.combinations(moral[node], 2)))
            moral.remove_node(node)

        def nearest(side: set[str]) -> Nodes | None:
            """The separator that lies closest to a connected set around `a`."""
            blocked = side.union(*(moral[n] for n in side))
            if b in blocked:
                return None
            beyond = nx.node_connected_component(moral.subgraph(set(moral) - blocked), b)
            return frozenset(nx.node_boundary(moral, beyond))

        waiting, seen = [nearest({a})], set[Nodes]()
        while waiting:
            candidate = waiting.pop()
            if candidate is not None and candidate not in seen:
                seen.add(candidate)
                yield candidate
                side = nx.node_connected_component(moral.subgraph(set(moral) - candidate), a)
                waiting += [nearest(side | {node}) for node in candidate]
