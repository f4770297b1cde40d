"""Verma constraints: independences that hold only once some variables are reweighted away.

A variable's *reachable closure* is the least set around it whose distribution under an intervention
on all the rest is identified (Shpitser, Evans and Richardson 2018). That distribution depends only
on the set's parents, although its formula may mention other variables.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import xarray as xr

from cfpp.graph.formulas import Formula, evaluated, free, written
from cfpp.graph.identification import derive
from cfpp.graph.mixed import Mixed, Nodes


@dataclass(frozen=True)
class VermaConstraint:
    """A formula in the observed distribution, which does not depend on one of its variables.

    Attributes
    ----------
    variable
        The one on which the formula does not depend.
    outcome
        The variable that it would reach, if the constraint failed.
    """

    variable: str
    outcome: str
    expression: Formula

    @property
    def formula(self) -> str:
        return written(self.expression, {name: name for name in free(self.expression)})

    def evaluate(self, joint: xr.DataArray) -> xr.DataArray:
        """The formula, which is constant along the dimension `variable` if the graph is right.

        Parameters
        ----------
        joint
            The observed probabilities, with a dimension for each variable.

        Returns
        -------
        xarray.DataArray
            Over the variables that the formula does not sum over.
        """
        return evaluated(self.expression, joint)

    def __repr__(self) -> str:
        return f"{self.formula} does not depend on {self.variable}"


def _reachable_closure(graph: Mixed, node: str) -> Nodes:
    while True:
        district = next(d for d in graph.districts() if node in d)
        kept = graph.only(district).ancestors([node])
        if kept == graph.nodes:
            return kept
        graph = graph.only(kept)


def constraints(graph: Mixed, order: Sequence[str]) -> list[VermaConstraint]:
    """One for each pair that has such a constraint, and that no set separates."""
    by_pair: dict[Nodes, VermaConstraint] = {}
    for node in reversed(order):
        closure = _reachable_closure(graph, node)
        inputs = closure.union(*(graph.dag.pred[member] for member in closure))
        formula = derive(graph, order, graph.nodes - closure, closure)
        for other in (other for other in order if other in free(formula) - inputs):
            if graph.separator([other], [node], graph.nodes) is None:
                by_pair.setdefault(frozenset([other, node]), VermaConstraint(other, node, formula))
    return sorted(by_pair.values(), key=lambda c: (order.index(c.outcome), order.index(c.variable)))
