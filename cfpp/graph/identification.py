"""The ID algorithm of Shpitser and Pearl (2006), which is complete."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial

import xarray as xr

from cfpp.graph.formulas import (
    Formula,
    Probability,
    Ratio,
    evaluated,
    free,
    product,
    total,
    written,
)
from cfpp.graph.mixed import Mixed, Nodes

ID = "ID algorithm"


@dataclass(frozen=True)
class Identification:
    """Whether an interventional distribution follows from the observed one, and by what formula.

    It is true if it does. Like every such formula, it needs each condition in it to have happened.

    Attributes
    ----------
    method
        How it is identified, or why it is not.
    assumption
        What the answer assumes about missing cells, as a sentence. It is empty if there are none.
    not_recoverable
        The variables whose missing cells are all that keeps it from being identified.
    """

    treatment: tuple[str, ...]
    outcome: tuple[str, ...]
    method: str
    expression: "Formula | None" = None
    assumption: str = ""
    not_recoverable: tuple[str, ...] = ()

    @property
    def identified(self) -> bool:
        return self.expression is not None

    @property
    def by_adjustment(self) -> bool:
        """Whether adjusting for some covariates, or none, is enough."""
        return self.identified and self.method != ID

    @property
    def formula(self) -> str | None:
        if self.expression is None:
            return None
        named = {*self.treatment, *self.outcome}
        spare = sorted(free(self.expression) - named)
        text = written(self.expression, {name: name for name in (*named, *spare)})
        return f"{text}, at any value of {', '.join(spare)}" if spare else text

    def evaluate(self, joint: xr.DataArray) -> xr.DataArray:
        """The formula, given the observed probabilities with a dimension for each variable."""
        if self.expression is None:
            raise ValueError(str(self))
        table, kept = evaluated(self.expression, joint), [*self.treatment, *self.outcome]
        table = table.mean([d for d in table.dims if d not in kept])
        return (
            table * xr.ones_like(joint.sum([d for d in joint.dims if d not in kept]))
        ).transpose(*kept)

    def __bool__(self) -> bool:
        return self.identified

    def __repr__(self) -> str:
        query = f"P({', '.join(self.outcome)} | do({', '.join(self.treatment)}))"
        if not self:
            return f"{query} is not identified: {self.method}."
        return f"{query} = {self.formula}  ({self.method})\n{self.assumption}".rstrip()


class Hedge(Exception):
    """The variables of a confounded structure that no formula gets past."""


def in_order(nodes: Iterable[str], order: Sequence[str]) -> tuple[str, ...]:
    return tuple(sorted(nodes, key=order.index))


def _conditional(node: str, p: Formula, g: Mixed, graph: Mixed, order: Sequence[str]) -> Formula:
    """Of `node` given those before it, under the distribution `p` over the nodes of `g`."""
    before = [n for n in in_order(g.nodes, order) if order.index(n) < order.index(node)]
    if isinstance(p, Probability) and not p.given:
        needed = before
        for other in before:
            rest = [n for n in needed if n != other]
            needed = rest if graph.separated([node], [other], rest) else needed
        return Probability((node,), tuple(needed))
    after = in_order(g.nodes - {node, *before}, order)
    return Ratio(total(after, p), total((node, *after), p))


def factor_of(district: Nodes, p: Formula, g: Mixed, graph: Mixed, order: Sequence[str]) -> Formula:
    """A district's factor of the distribution `p` over `g`, which is a part of the `graph`."""
    return product([_conditional(node, p, g, graph, order) for node in in_order(district, order)])


def derive(graph: Mixed, order: Sequence[str], treatment: Nodes, outcome: Nodes) -> Formula:
    """The formula for an effect, or a `Hedge`. The short names are those of the paper."""
    listed = partial(in_order, order=order)

    def identify(y: Nodes, x: Nodes, p: Formula, g: Mixed) -> Formula:
        if not x:
            return total(listed(g.nodes - y), p)
        if (above := g.ancestors(y)) != g.nodes:
            return identify(y, x & above, total(listed(g.nodes - above), p), g.only(above))
        if idle := g.nodes - x - g.without_edges(into=x).ancestors(y):
            return identify(y, x | idle, p, g)
        parts = sorted(
            g.only(g.nodes - x).districts(), key=lambda part: order.index(listed(part)[0])
        )
        if len(parts) > 1:
            return total(
                listed(g.nodes - y - x), product([identify(s, g.nodes - s, p, g) for s in parts])
            )
        district = next(d for d in g.districts() if parts[0] <= d)
        if district == g.nodes:
            raise Hedge(*listed(district))
        factor = factor_of(district, p, g, graph, order)
        if district == parts[0]:
            return total(listed(district - y), factor)
        return identify(y, x & district, factor, g.only(district))

    return identify(outcome, treatment, Probability(listed(graph.nodes)), graph)
