"""A causal graph as a picture, causes on the left."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import Any

import networkx as nx
import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import FancyArrowPatch

from cfpp.plots.style import colour, figure, text

_MERGE = 4  # given nodes with the same children, from which they are drawn as one
_LAG_BEND = 0.3


def _merged(dag: Any, given: Collection[str]) -> tuple[Any, set[str]]:
    alike = defaultdict(list)
    for node in given:
        alike[frozenset(dag.succ[node])].append(node)
    names = {
        n: f"{members[0]}, {members[1]}\nand {len(members) - 2} more"
        for members in alike.values()
        if len(members) >= _MERGE
        for n in members
    }
    return nx.relabel_nodes(dag, names), {names.get(n, n) for n in given}


def _layout(dag: Any) -> dict[str, np.ndarray]:
    places: dict[str, np.ndarray] = {}
    for x, layer in enumerate(nx.topological_generations(dag)):
        layer = sorted(layer, key=lambda n: -np.mean([places[p][1] for p in dag.pred[n]] or [0]))
        for i, node in enumerate(layer):  # odd layers sit higher, so that no edge hides another
            places[node] = np.array(
                [x, (len(layer) - 1) / 2 - i + 0.6 * (x % 2) * (len(layer) % 2)]
            )
    return places


def draw(
    dag: Any,
    confounded: Sequence[tuple[str, str]],
    given: Collection[str],
    partial: Collection[str],
    lagged: Sequence[tuple[str, str, int]],
    ax: Axes | None,
) -> Axes:
    dag, grey = _merged(
        dag, [n for n in given if not any(n in pair for pair in (*confounded, *lagged))]
    )
    places = _layout(dag)
    corners = np.array([*places.values(), np.zeros(2)])
    low, high = corners.min(0) - 0.6, corners.max(0) + 0.6
    longest = max((len(line) for node in dag for line in str(node).split("\n")), default=1)
    ax = ax or figure(*(high - low) * (max(1.5, 0.11 * longest + 0.6), 0.9)).subplots()
    boxes = {}
    for node, place in places.items():
        style = {
            "boxstyle": "round,pad=0.4",
            "fc": "0.92" if node in {*grey, *given} else "white",
            "ec": "0.3",
            "ls": ":" if node in partial else "-",
        }
        boxes[node] = ax.text(
            place[0], place[1], text(node), ha="center", va="center", bbox=style, zorder=3
        ).get_bbox_patch()

    def arrow(a: str, b: str, bend: float, **style: Any) -> None:
        ends: dict[str, Any] = {
            "patchA": boxes[a],
            "patchB": boxes[b],
            "connectionstyle": f"arc3,rad={bend}",
        }
        ax.add_artist(
            FancyArrowPatch(
                tuple(places[a]),
                tuple(places[b]),
                mutation_scale=14,
                zorder=4,
                clip_on=False,
                **ends,
                **style,
            )
        )

    for a, b, is_undirected in dag.edges(data="is_undirected"):
        line = {"arrowstyle": "-", "linestyle": ":"} if is_undirected else {"arrowstyle": "-|>"}
        arrow(a, b, 0.18 if places[b][0] - places[a][0] > 1 else 0, color="0.2", **line)
    for a, b in confounded:
        arrow(a, b, -0.45, arrowstyle="<|-|>", color=colour(1), linestyle="--")
    delays = defaultdict(list)
    for a, b, steps in sorted(lagged):
        delays[a, b].append(str(steps))
    for (a, b), of_edge in delays.items():
        (x, y), (dx, dy) = (places[a] + places[b]) / 2, places[b] - places[a]
        if a == b:
            loop = {"connectionstyle": "arc3,rad=-2.2", "arrowstyle": "-|>", "color": colour(0)}
            ax.annotate("", (x + 0.09, y + 0.14), (x - 0.09, y + 0.14), arrowprops=loop)
        else:
            arrow(a, b, -_LAG_BEND, arrowstyle="-|>", color=colour(0))
        top = (x, y + 0.55) if a == b else (x - _LAG_BEND * dy / 2, y + _LAG_BEND * dx * 0.8)
        box = {"fc": "white", "ec": "none", "pad": 0.5}
        ax.text(
            *top, ", ".join(of_edge), color=colour(0), ha="center", va="center", bbox=box, zorder=5
        )
        low, high = np.minimum(low, np.subtract(top, 0.2)), np.maximum(high, np.add(top, 0.2))
    ax.set(xlim=(low[0], high[0]), ylim=(low[1], high[1] + 0.4 * bool(confounded)))
    ax.axis("off")
    return ax


def draw_class(
    nodes: Sequence[str],
    directed: Sequence[tuple[str, str]],
    undirected: Sequence[tuple[str, str]],
    ax: Axes | None,
) -> Axes:
    dag = nx.empty_graph(nodes, nx.DiGraph)
    dag.add_edges_from(directed)
    for a, b in undirected:  # any direction without a cycle will do to lay them out
        dag.add_edge(*((b, a) if nx.has_path(dag, b, a) else (a, b)), is_undirected=True)
    return draw(dag, (), (), (), (), ax)
