"""Verma constraints: independences that hold only once some variables are reweighted away.

They are found as by Tian and Pearl (2002): by turns, sum out what does not lead to a pair of
variables, and keep only the factor of the later one's district. What is left depends only on that
district and its parents, although its formula may mention the earlier variable too.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd
import xarray as xr

from cfpp.graph.formulas import Formula, Probability, evaluated, free, total, written
from cfpp.graph.identification import factor_of, in_order
from cfpp.graph.mixed import Mixed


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
        """The formula, as text."""
        return written(self.expression, {name: name for name in free(self.expression)})

    def evaluate(self, joint: xr.DataArray | pd.Series) -> xr.DataArray:
        """The formula, which is constant along the dimension `variable` if the graph is right.

        Parameters
        ----------
        joint
            The observed probabilities, with a dimension for each variable, or as
            `table.value_counts()` gives them.

        Returns
        -------
        xarray.DataArray
            Over the variables that the formula does not sum over.
        """
        table = joint.to_xarray().fillna(0) if isinstance(joint, pd.Series) else joint
        return evaluated(self.expression, table)

    def __repr__(self) -> str:
        return f"{self.formula} does not depend on {self.variable}"


def _constraint(graph: Mixed, order: Sequence[str], earlier: str, later: str) -> "Formula | None":
    formula: Formula = Probability(tuple(order))
    part = graph
    while True:
        above = part.ancestors({earlier, later} & part.nodes)
        formula, part = total(in_order(part.nodes - above, order), formula), part.only(above)
        district = next(d for d in part.districts() if later in d)
        if district == part.nodes:
            inputs = district.union(*(graph.dag.pred[member] for member in district))
            return formula if earlier in free(formula) - inputs else None
        formula, part = factor_of(district, formula, part, graph, order), part.only(district)


def constraints(graph: Mixed, order: Sequence[str]) -> list[VermaConstraint]:
    """One for each pair that has such a constraint, and that no set separates."""
    if not graph.hidden:
        return []
    result = []
    for a, b in itertools.combinations(order, 2):
        is_tied = graph.dag.has_edge(a, b) or any({a, b} <= cause for cause in graph.hidden)
        if is_tied or graph.separator([a], [b], graph.nodes) is not None:
            continue
        if formula := _constraint(graph, order, a, b):
            result.append(VermaConstraint(a, b, formula))
    return result
