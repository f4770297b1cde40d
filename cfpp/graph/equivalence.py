"""The graphs that some data cannot tell apart."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import networkx as nx
import pandas as pd

from cfpp.errors import QueryError, listing
from cfpp.graph.graph import Graph

Edge = tuple[str, str]


@dataclass(frozen=True, eq=False, repr=False)
class EquivalenceClass:
    """Graphs with the same edges, some of which may point either way. It comes from `discover`.

    Attributes
    ----------
    nodes
        The variables.
    directed
        The edges, as `(cause, effect)`, that point the same way in all of the graphs.
    undirected
        The other edges.
    conflicts
        Those of the `undirected` to which the tests gave both directions, as a hidden cause does.
    """

    nodes: Sequence[str]
    directed: Sequence[Edge]
    undirected: Sequence[Edge]
    conflicts: Sequence[Edge]
    # For each resample, both `(a, b)` and `(b, a)` of each edge, and whether it points that way.
    _resampled: Sequence[Mapping[Edge, bool]]
    _notes: Sequence[str] = ()

    @property
    def stability(self) -> pd.DataFrame:
        """For each edge that was ever found, the shares of the resamples that have it.

        `survives` counts it in any direction, `forward` from `first` to `second`, and `backward`
        the other way. `edge` is "->", "--" or, if only resamples have it, "".
        """
        marks = dict.fromkeys(self.directed, "->") | dict.fromkeys(self.undirected, "--")
        for a, b in itertools.combinations(self.nodes, 2):
            if (b, a) not in marks and any((a, b) in edges for edges in self._resampled):
                marks.setdefault((a, b), "")
        rows = []
        for (a, b), mark in marks.items():
            seen = [
                ((a, b) in e, e.get((a, b), False), e.get((b, a), False)) for e in self._resampled
            ]
            rows.append((a, mark, b, *pd.DataFrame(seen, columns=range(3)).mean()))
        return pd.DataFrame(
            rows, columns=["first", "edge", "second", "survives", "forward", "backward"]
        )

    def orient(self, edges: Iterable[Edge]) -> "EquivalenceClass":
        """Say which way some edges point.

        Parameters
        ----------
        edges
            Pairs `(cause, effect)`, from among the `undirected` ones.

        Returns
        -------
        EquivalenceClass
            Once no edge is undirected, it can be given to `SCM.from_graph`.

        Raises
        ------
        cfpp.errors.QueryError
            If an edge is not undirected, or its direction would make a collider that the data did
            not show.
        """
        directed, undirected = list(self.directed), list(self.undirected)
        for edge in edges:
            if isinstance(edge, str) or not ({tuple(edge), tuple(edge)[::-1]} & set(undirected)):
                if tuple(edge) in directed:
                    continue
                raise QueryError(
                    f"{edge!r} is not among the undirected edges, which are {listing(undirected)}. "
                    "Give a list of pairs. To overrule the data, pass `tiers`, or write a `Graph`."
                )
            cause, effect = edge
            undirected = [pair for pair in undirected if set(pair) != {cause, effect}]
            self._refuse_new_collider(directed, cause, effect)
            directed.append((cause, effect))
        Graph(directed)  # which refuses a cycle
        conflicts = [pair for pair in self.conflicts if pair in undirected]
        return replace(self, directed=directed, undirected=undirected, conflicts=conflicts)

    def _refuse_new_collider(self, directed: Sequence[Edge], cause: str, effect: str) -> None:
        skeleton, doubtful = nx.Graph([*self.directed, *self.undirected]), nx.Graph(self.conflicts)
        for other in (a for a, b in directed if b == effect and not skeleton.has_edge(a, cause)):
            if effect not in doubtful:
                raise QueryError(
                    f"With {other} -> {effect}, the edge {cause} -> {effect} would make a collider "
                    "that the data did not show. Turn one of them, or write a `Graph` yourself."
                )

    @property
    def edges(self) -> list[Edge]:
        """All the edges, as `(cause, effect)`. It is an error while any is undirected."""
        if self.undirected:
            raise QueryError(
                "The data do not give the direction of "
                f"{listing(map(' -- '.join, self.undirected))}. Give it with `.orient([(cause, "
                "effect), ...])`, or pass `tiers`."
            )
        return list(self.directed)

    def graph(self) -> Graph:
        """The one graph that is left, once every edge is directed.

        Returns
        -------
        Graph
            It has no hidden causes.

        Raises
        ------
        cfpp.errors.QueryError
            If an edge is still undirected.
        """
        return Graph(self.edges, nodes=self.nodes)

    def plot(self, ax: Any = None) -> Any:
        """Draw the graphs as one, with a dotted line for each undirected edge.

        Parameters
        ----------
        ax
            The axes to draw on. By default there is a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on.
        """
        from cfpp.plots.causal_graph import draw_class  # matplotlib is slow to import

        return draw_class(self.nodes, self.directed, self.undirected, ax)

    def __repr__(self) -> str:
        lines = [
            f"{a} {mark} {b}" + (f"  (in {share:.0%} of resamples)" if self._resampled else "")
            for a, mark, b, share in self.stability.iloc[:, :4].itertuples(index=False)
            if mark
        ]
        notes = ["This assumes that no two variables have a hidden common cause.", *self._notes]
        if self.conflicts:
            notes.append(
                f"The tests point {listing(map(' -- '.join, self.conflicts))} both ways, which "
                "suggests that there is one."
            )
        return (
            "\n  ".join([f"Equivalence class of {len(self.nodes)} variables", *lines])
            + "\n"
            + " ".join(notes)
        )
