"""The causal graph that users hold."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import networkx as nx

from cfpp.errors import QueryError, listing, unknown_name
from cfpp.graph.formulas import Probability, product, total
from cfpp.graph.identification import ID, Hedge, Identification, derive
from cfpp.graph.mixed import Mixed, Nodes

Names = str | Collection[str]
_MAX_SETS = 1000
_MAX_MEDIATORS = 12


def _subsets(nodes: Sequence[str]) -> Iterator[tuple[str, ...]]:
    return (s for size in range(1, len(nodes) + 1) for s in itertools.combinations(nodes, size))


class Graph:
    """A causal graph over observed variables.

    Parameters
    ----------
    edges
        Pairs `(cause, effect)`.
    confounded
        Pairs, or larger groups, that share an unobserved cause: the bidirected edges.
    nodes
        Variables with no edges, or the order in which to list them.
    given
        Variables taken as given, which may be related to each other in any way.
    groups
        Names that stand for several nodes, as a matrix does for its columns.
    """

    def __init__(
        self,
        edges: Iterable[tuple[str, str]],
        confounded: Iterable[Collection[str]] = (),
        *,
        nodes: Iterable[str] = (),
        given: Collection[str] = (),
        groups: Mapping[str, Collection[str]] | None = None,
    ) -> None:
        edges, confounded = list(edges), list(confounded)
        nodes, given = ([n] if isinstance(n, str) else list(n) for n in (nodes, given))
        if any(isinstance(edge, str) or len(edge) < 2 for edge in (*edges, *confounded)):
            raise QueryError(
                "Give edges as pairs of names, as in `Graph([('x', 'y')], confounded=[('x', "
                "'y')])`."
            )
        dag = nx.empty_graph([*nodes, *given], nx.DiGraph)
        dag.add_edges_from(edges)
        dag.add_nodes_from(node for group in confounded for node in group)
        if not nx.is_directed_acyclic_graph(dag):
            raise QueryError(
                f"The edges form a cycle: {listing(a for a, _ in nx.find_cycle(dag))}. Give each "
                "time its own node."
            )
        self.nodes: list[str] = list(nx.lexicographical_topological_sort(dag, list(dag).index))
        self.edges: list[tuple[str, str]] = list(dag.edges)
        pairs = (
            pair for group in confounded for pair in itertools.combinations(self._listed(group), 2)
        )
        self.confounded: list[tuple[str, str]] = list(dict.fromkeys(pairs))
        self.given, self._groups = self._listed(given), dict(groups or {})
        self._mixed = Mixed(
            dag, tuple(frozenset(g) for g in (*self.confounded, self.given) if len(g) > 1)
        )

    def _listed(self, nodes: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(set(nodes), key=self.nodes.index))

    def _sets(self, *parts: Names) -> list[Nodes]:
        found = []
        for part in parts:
            names = [
                n
                for name in ([part] if isinstance(part, str) else part)
                for n in ([name] if name in self.nodes else self._groups.get(name, [name]))
            ]
            for name in (name for name in names if name not in self.nodes):
                raise unknown_name(name, self.nodes)
            found.append(frozenset(names))
        if twice := [n for a, b in itertools.combinations(found, 2) for n in a & b]:
            raise QueryError(f"{listing(twice)} is given twice. The sets must not overlap.")
        return found

    def _pair(self, treatment: str, outcome: str) -> tuple[str, str]:
        t, y = self._sets(treatment, outcome)
        if len(t) != 1 or len(y) != 1:
            raise QueryError(
                "This takes one treatment and one outcome. For several, use `identify`."
            )
        return next(iter(t)), next(iter(y))

    def separated(self, a: Names, b: Names, given: Names = ()) -> bool:
        """Whether the graph implies that `a` and `b` are independent given some others."""
        return self._mixed.separated(*self._sets(a, b, given))

    def districts(self) -> list[set[str]]:
        """The groups that bidirected edges connect."""
        return [set(district) for district in self._mixed.districts()]

    def fixable(self) -> list[str]:
        """The variables with no descendant in their own district, whose whole effect is
        identified."""
        own = {node: district for district in self._mixed.districts() for node in district}
        return [n for n in self.nodes if own[n] & self._mixed.descendants([n]) == {n}]

    def independences(self) -> list[tuple[str, str, tuple[str, ...]]]:
        """Each pair that can be separated, with a minimal set that does it."""
        pairs = (
            p
            for p in itertools.combinations(self.nodes, 2)
            if p not in self.edges and not set(p) <= set(self.given)
        )
        found = ((a, b, self._mixed.separator([a], [b], self.nodes)) for a, b in pairs)
        return [(a, b, self._listed(given)) for a, b, given in found if given is not None]

    def adjustment_sets(self, treatment: str, outcome: str) -> list[set[str]]:
        """The minimal sets that meet the back-door criterion, smallest first. There may be none."""
        t, y = self._pair(treatment, outcome)
        allowed = self._mixed.nodes - self._mixed.descendants([t])
        found = list(
            itertools.islice(
                self._mixed.without_edges(out_of=[t]).separators(t, y, allowed), _MAX_SETS + 1
            )
        )
        if len(found) > _MAX_SETS:
            raise QueryError(f"There are over {_MAX_SETS} minimal sets. `identify` gives one.")
        return [set(s) for s in sorted(found, key=lambda s: (len(s), self._listed(s)))]

    def adjustment_problems(self, treatment: str, outcome: str, given: Names) -> list[str]:
        """What is wrong with adjusting for these variables. Nothing, if they meet the back-door
        criterion."""
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        given = self._sets(treatment, outcome, given)[2]
        after, back = graph.descendants([t]), graph.without_edges(out_of=[t])
        problems, before = [], given - after
        for name in self._listed(given & after):
            if name in graph.ancestors([y]):
                problems.append(
                    f"{name!r} is a mediator: adjusting for it removes part of the effect."
                )
            elif not back.separated([name], [y], before):
                problems.append(
                    f"{name!r} is a collider, caused by {t!r} and tied to {y!r}: adjusting for it "
                    "can make up an effect."
                )
            else:
                problems.append(f"{name!r} is caused by {t!r}, so it is no confounder.")
        if not back.separated([t], [y], before):
            opening = [n for n in self._listed(before) if back.separated([t], [y], before - {n})]
            opening = opening or [n for n in self._listed(before) if back.separated([t], [y], ())]
            problems += [
                f"{n!r} is a collider: adjusting for it opens a back-door path." for n in opening
            ]
            problems += [f"A back-door path from {t!r} to {y!r} is left open."] * (not opening)
        return problems

    def front_doors(self, treatment: str, outcome: str) -> list[tuple[set[str], set[str]]]:
        """Minimal sets of mediators that meet the front-door criterion, each with what it must be
        given."""
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        between = self._listed((graph.descendants([t]) & graph.ancestors([y])) - {t, y})
        if len(between) > _MAX_MEDIATORS:
            raise QueryError(
                f"There are over {_MAX_MEDIATORS} mediators to choose among. Use `identify`."
            )
        covariates = self._listed(graph.ancestors([t, y]) - graph.descendants([t]))
        # All the covariates together may open a path that a few of them do not.
        choices = [(), *itertools.islice(_subsets(covariates), 255), covariates]
        found: list[tuple[set[str], set[str]]] = []
        for mediators in (
            m for m in _subsets(between) if not any(set(m) >= known for known, _ in found)
        ):
            cut = graph.without_edges(out_of=mediators)
            if y in cut.descendants([t]):
                continue
            back = graph.without_edges(out_of=[t])
            fits = (
                w
                for w in choices
                if back.separated([t], mediators, w) and cut.separated(mediators, [y], [t, *w])
            )
            found += [(set(mediators), set(w)) for w in itertools.islice(fits, 1)]
        return found

    def instruments(self, treatment: str, outcome: str, given: Names = ()) -> list[str]:
        """The variables that, given some others, are tied to the treatment and to the outcome only
        through it."""
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        given = self._sets(treatment, outcome, given)[2]
        after, back = graph.descendants([t, y]), graph.without_edges(out_of=[t])
        candidates = () if given & after else (n for n in self.nodes if n not in after | given)
        return [
            z
            for z in candidates
            if not graph.separated([z], [t], given) and back.separated([z], [y], given)
        ]

    def conditional_instruments(self, treatment: str, outcome: str) -> dict[str, set[str]]:
        """Each instrument, with a minimal set that it must be given."""
        (t, y), graph = self._pair(treatment, outcome), self._mixed
        before, back = graph.nodes - graph.descendants([t, y]), graph.without_edges(out_of=[t])
        found = {z: back.separator([z], [y], before) for z in self._listed(before)}
        return {
            z: set(w) for z, w in found.items() if w is not None and z in self.instruments(t, y, w)
        }

    def identify(self, treatment: Names, outcome: Names) -> Identification:
        """Whether P(outcome | do(treatment)) follows from the observed distribution, and how."""
        graph, sets = self._mixed, self._sets(treatment, outcome)
        t, y = map(self._listed, sets)
        if not graph.descendants(t) & sets[1]:
            return Identification(t, y, "the treatment does not reach the outcome", Probability(y))
        found = graph.without_edges(out_of=t).separator(t, y, graph.nodes - graph.descendants(t))
        if found is not None:
            w = self._listed(found)
            adjusted = product([Probability(y, (*t, *w)), *[Probability(w)] * bool(w)])
            return Identification(t, y, "back door" if w else "no confounding", total(w, adjusted))
        try:
            return Identification(t, y, ID, derive(graph, self.nodes, *sets))
        except Hedge as hedge:
            return Identification(t, y, f"unobserved causes tie {listing(hedge.args, 10)} together")

    def swig(self, do: Names | Mapping[str, Any]) -> "Graph":
        """The single-world graph: each set variable splits into its natural value and a node
        `do(...)`."""
        (split,) = self._sets(do if isinstance(do, str) else list(do))
        shown = {
            n: f"{n}={do[n]}" if isinstance(do, Mapping) and n in do else n
            for n in self._listed(split)
        }
        cut = self._mixed.without_edges(into=split)
        names = {}
        for node in self.nodes:
            behind = cut.ancestors(self._mixed.dag.pred[node])
            fixed = [label for n, label in shown.items() if n in behind]
            names[node] = f"{node}({', '.join(fixed)})" if fixed else node
        edges = [(f"do({shown[a]})" if a in split else names[a], names[b]) for a, b in self.edges]
        confounded = [(names[a], names[b]) for a, b in self.confounded]
        return Graph(
            edges,
            confounded,
            nodes=[*names.values(), *(f"do({s})" for s in shown.values())],
            given=[names[n] for n in self.given],
        )

    def twin(self, do: Names | Mapping[str, Any], suffix: str = "_cf") -> "Graph":
        """The twin network: a copy of all that the intervention reaches, sharing noise with the
        original."""
        (fixed,) = self._sets(do if isinstance(do, str) else list(do))
        reached = self._mixed.descendants(fixed)
        copy = {n: n + suffix if n in reached else n for n in self.nodes}
        edges = [(copy[a], copy[b]) for a, b in self.edges if b in reached - fixed]
        shared = [{n, copy[n]} for n in reached - fixed]
        shared += [{*pair, *(copy[n] for n in pair if n not in fixed)} for pair in self.confounded]
        given = [*self.given, *(copy[n] for n in self.given if n not in fixed)]
        return Graph(
            [*self.edges, *edges], shared, nodes=[*self.nodes, *copy.values()], given=given
        )

    def to_networkx(self, hidden: bool = True) -> Any:
        """A `DiGraph`. With `hidden`, each unobserved cause is a node whose attribute `hidden` is
        true."""
        graph = nx.DiGraph(self._mixed.dag)
        for cause in self._mixed.hidden if hidden else ():
            graph.add_node(name := f"U({', '.join(self._listed(cause))})", hidden=True)
            graph.add_edges_from((name, child) for child in cause)
        return graph

    def plot(self, ax: Any = None) -> Any:
        """Draw it with matplotlib. Dashed arcs are unobserved causes, and grey nodes are taken as
        given."""
        from cfpp.graph.drawing import draw  # matplotlib is slow to import

        return draw(self._mixed.dag, self.confounded, self.given, ax)

    def _repr_png_(self) -> bytes:
        from cfpp.canvas import png

        return png(self.plot())

    def __repr__(self) -> str:
        lines = [
            f"{', '.join(parents)} -> {n}"
            for n in self.nodes
            if (parents := self._listed(self._mixed.dag.pred[n]))
        ]
        lines += [f"{a} <-> {b}" for a, b in self.confounded]
        lines += [f"given: {', '.join(self.given)}"] * bool(self.given)
        return "\n  ".join([f"Graph of {len(self.nodes)} variables", *lines])
