"""Summing over a unit's discrete unknowns, and drawing them from their exact conditional.

This is variable elimination (Zhang and Poole 1994), with forward filtering and backward sampling.
A row is run once for each of a few configurations. Variables that never meet in a factor take
their values in step (they have one colour), so the configurations cover every factor's table
although they are far fewer than the joint states: a binary chain of any length needs four.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import networkx as nx
import torch
from torch import Tensor

Scope = tuple[int, ...]
MAX_TABLE = 2**15


class TooWide(Exception):
    """Summing would need a table of more than `MAX_TABLE` combinations."""

    def __init__(self, scope: Sequence[int], size: int) -> None:
        self.scope, self.size = scope, size


def _check(scope: Sequence[int], size: int) -> None:
    if size > MAX_TABLE:
        raise TooWide(scope, size)


def grid(sizes: Sequence[int]) -> Tensor:
    """Every combination of indices, over (combinations, variables)."""
    _check(range(len(sizes)), math.prod(sizes))
    combinations = list(itertools.product(*map(range, sizes)))
    return torch.tensor(combinations, dtype=torch.long).reshape(len(combinations), len(sizes))


@dataclass(frozen=True)
class Scheme:
    """The configurations at which to run a row, and the order in which to sum its unknowns out."""

    sizes: Sequence[int]
    configurations: Tensor  # (configurations, variables): the index of each variable's value
    lookups: Mapping[Scope, Tensor]  # for each factor, the configuration of each table entry
    order: Sequence[int]

    @staticmethod
    def of(sizes: Sequence[int], scopes: Sequence[Scope]) -> "Scheme":
        graph = nx.empty_graph(len(sizes))
        for scope in scopes:
            graph.add_edges_from(itertools.combinations(scope, 2))
        colour: dict[int, int] = {}
        widths: list[int] = []
        for v in sorted(graph, key=lambda v: (-math.frexp(sizes[v] - 1)[1], v)):
            taken = {colour.get(other) for other in graph[v]}
            fits = (c for c in range(len(widths)) if c not in taken)
            colour[v] = min(fits, key=lambda c: abs(widths[c] - sizes[v]), default=len(widths))
            if colour[v] == len(widths):
                widths.append(0)
            widths[colour[v]] = max(widths[colour[v]], sizes[v])
        _check(max(scopes, key=len), math.prod(widths))
        strides = [math.prod(widths[c + 1 :]) for c in range(len(widths))]
        by_colour = grid(widths)[:, [colour[v] for v in range(len(sizes))]]
        lookups = {
            scope: (
                grid([sizes[v] for v in scope])
                * torch.tensor([strides[colour[v]] for v in scope], dtype=torch.long)
            ).sum(1)
            for scope in scopes
        }
        order = []
        while graph:
            v = min(graph, key=lambda v: math.prod(sizes[other] for other in graph[v]))
            _check([v, *graph[v]], sizes[v] * math.prod(sizes[other] for other in graph[v]))
            graph.add_edges_from(list(itertools.combinations(graph[v], 2)))
            graph.remove_node(v)
            order.append(v)
        return Scheme(sizes, torch.minimum(by_colour, torch.tensor(sizes) - 1), lookups, order)

    def eliminate(
        self, terms: Mapping[Scope, Tensor]
    ) -> tuple[Tensor, list[tuple[int, Scope, Tensor]]]:
        """From terms over (draws, rows, configurations): the log total, and each step's table."""
        factors = []
        for scope, term in terms.items():
            whole = len(scope) == len(self.sizes) == 1
            table = term if whole else term[..., self.lookups[scope]]
            factors.append((scope, table.reshape(*term.shape[:2], *(self.sizes[v] for v in scope))))
        steps = []
        for v in self.order:
            meeting = [f for f in factors if v in f[0]]
            factors = [f for f in factors if v not in f[0]]
            union = sorted({v, *(other for scope, _ in meeting for other in scope)})
            parts = [
                table.reshape(
                    *table.shape[:2], *(self.sizes[u] if u in scope else 1 for u in union)
                )
                for scope, table in meeting
            ]
            table = sum(parts[1:], parts[0]).movedim(2 + union.index(v), -1)
            others = tuple(u for u in union if u != v)
            steps.append((v, others, table))
            factors.append((others, table.logsumexp(-1)))
        return sum((f[1] for f in factors[1:]), factors[0][1]), steps

    def draw(
        self,
        steps: Sequence[tuple[int, Scope, Tensor]],
        rows: Tensor,
        uniform: Callable[[int], Tensor],
    ) -> dict[int, Tensor]:
        """Each index over (draws, units), from cumulative tables at the units' `rows`."""
        drawn: dict[int, Tensor] = {}
        for v, others, below in reversed(steps):
            u = uniform(v)
            index = (torch.arange(len(below))[:, None], rows, *(drawn[other] for other in others))
            cumulative = below[index] if others else below[:, rows]
            drawn[v] = (cumulative < u.unsqueeze(-1)).sum(-1)
        return drawn
