"""Testing the independences that a graph implies."""

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from cfpp.checks.bases import MAX_LEVELS, chi_square, functions_of, orthogonal, residual
from cfpp.checks.columns import MAX_MISSING, observed_table
from cfpp.checks.report import LEVEL, MIN_ROWS, Report, abduction_of, alarms, report
from cfpp.checks.sample import Sample
from cfpp.checks.verma_tests import p_value_of_constraint
from cfpp.errors import QueryError, counted, listing
from cfpp.fit import Fit
from cfpp.graph.equivalence import EquivalenceClass
from cfpp.graph.formulas import mentioned
from cfpp.graph.graph import Graph
from cfpp.plots.style import axes, colour, text
from cfpp.worlds.abduction import Abduction

# Two variables, and those given which they are independent.
Claim = tuple[str, str, tuple[str, ...]]


def _step(x: np.ndarray, residuals: np.ndarray) -> np.ndarray:
    """The threshold on `x` that a smooth fit missed most: where the running residual peaks."""
    levels, place = np.unique(x, return_inverse=True)
    sums = np.zeros((len(levels), residuals.shape[1]))
    np.add.at(sums, place, residuals)
    return (place > np.square(sums.cumsum(0)).sum(1).argmax()).astype(float)


def _basis(table: pd.DataFrame, given: tuple[str, ...]) -> tuple[np.ndarray, list[np.ndarray]]:
    """Many functions of the given columns, and those of the columns that are continuous."""
    parts = [np.ones((len(table), 1)), *(functions_of(table[name], 5) for name in given)]
    numbers = [
        table[name].to_numpy(dtype=float)[:, None]
        for name in given
        if table[name].dtype.kind in "iuf"
    ]
    parts += [(x - x.mean()) / (x.std() or 1) for x in numbers]
    # Steps and wiggles that both variables share would pass for dependence, so the pieces are many.
    pieces = int(
        min(np.sqrt(len(table)), len(table) / 8 / max(len(numbers), 1), 400 / max(len(numbers), 1))
    )
    continuous = [x[:, 0] for x in numbers if len(np.unique(x)) > MAX_LEVELS]
    if pieces > 5:  # with fewer, the polynomials above do as well
        for x in continuous:
            ranks = (stats.rankdata(x) - 0.5) / len(x) * pieces
            parts.append((1 - np.abs(ranks[:, None] - np.arange(pieces + 1))).clip(min=0))
    if len(given) <= 4:
        rough = [functions_of(table[name], 2) for name in given]
        parts += [
            (x[:, :, None] * y[:, None]).reshape(len(table), -1)
            for x, y in itertools.combinations(rough, 2)
        ]
    return orthogonal(np.concatenate(parts, 1)), continuous


def p_value_of_independence(
    table: pd.DataFrame, a: str, b: str, given: tuple[str, ...], sample: Sample
) -> float:
    """The covariance of the two variables' residuals, after a flexible regression on the others."""
    complete = table[[a, b, *given]].notna().all(axis=1).to_numpy()
    if 1 - complete.mean() > MAX_MISSING:
        return np.nan
    table, sample = table.loc[complete, [a, b, *given]], sample[complete]
    if len(table) < MIN_ROWS:
        return np.nan
    basis, continuous = _basis(table, given)
    ends = [functions_of(table[name], 1) for name in (a, b)]
    for x in continuous:
        steps = [_step(x, residual(y, basis)) for y in ends]
        basis = orthogonal(np.column_stack([basis, *steps]))
    left, right = (residual(y, basis, sample.weights) for y in ends)
    products = (left[:, :, None] * right[:, None]).reshape(len(table), -1)
    if len(table) < 3 * basis.shape[1] + 10 or np.abs(products).max() < 1e-9:
        return np.nan
    if not sample.is_simple:
        return sample.p_value_of_zero(products)
    products = orthogonal(products)
    return chi_square(np.full(len(table), np.sqrt(1 - basis.shape[1] / len(table))), products)


def _as_sampled(abduction: Abduction, graph: Graph) -> tuple[Sample, list[Claim]]:
    """The fitted rows' weights and clusters, and the graph's claims that should hold among them."""
    program, claims = abduction.program, graph.independences()
    # What the rows of a group have in common is allowed for as a cluster, and is not tested.
    groups = {
        column for name in program.spec.groups for column in (name, *program.carried[name].columns)
    }
    claims = [(a, b, given) for a, b, given in claims if groups.isdisjoint((a, b))]
    sample, is_still_selected = Sample.at_best(abduction, groups=True)
    if abduction.is_selected:
        selected = abduction.evidence.selection_site(program).name
        claims = [(a, b, given) for a, b, given in claims if selected not in (a, b, *given)]
        if is_still_selected:
            claims = [(a, b, w) for a, b, w in claims if graph.separated(a, b, (*w, selected))]
    return sample, claims


def as_tested(table: pd.DataFrame) -> pd.DataFrame:
    """With each column as floats, or as categories."""
    return table.reset_index(drop=True).apply(
        lambda c: c.astype(float) if c.dtype.kind in "biuf" else c.astype("category")
    )


def _missing_edge(graph: Graph, failed: Sequence[tuple[str, str]]) -> tuple[str, str]:
    """Among the pairs that failed, worst first: the edge that explains the most failures."""

    def still_failing(edge: tuple[str, str]) -> int:
        mended = Graph([*graph.edges, edge], graph.confounded, nodes=graph.nodes, given=graph.given)
        claims = [
            *mended.independences(),
            *((c.variable, c.outcome) for c in mended.verma_constraints()),
        ]
        return len({frozenset(claim[:2]) for claim in claims} & set(map(frozenset, failed)))

    edges = [
        (a, b) if graph.nodes.index(a) < graph.nodes.index(b) else (b, a) for a, b in failed[:5]
    ]
    return min(edges, key=still_failing) if len(edges) > 1 else edges[0]


def _fitted_table(abduction: Abduction) -> pd.DataFrame:
    """The fit's data, in which a variable that has one column also goes by its own name."""
    table = observed_table(abduction, abduction.program.variables)
    for name, v in abduction.program.variables.items():
        if name not in table and len(v.columns) == 1 and v.columns[0] in table:
            table[name] = table[v.columns[0]]
    return table


def _picture(p_values: pd.Series, threshold: float, ax: Any) -> Any:
    shown = p_values[:20]
    ax = axes(ax, 1.4 + 0.28 * len(shown))
    ax.plot(shown.clip(lower=1e-12), range(len(shown)), "o", color=colour(0))
    ax.axvline(threshold, color=colour(1), ls="--")
    names = [text(name if len(name) < 50 else name[:47] + "...") for name in shown.index]
    ax.set_yticks(range(len(shown)), names)
    ax.set(xscale="log", xlabel="p-value; left of the line is an alarm")
    ax.set_ylim(max(len(shown), 1) - 0.5, -0.5)
    return ax


def independences(source: Fit | pd.DataFrame, graph: Any = None, *, level: float = LEVEL) -> Report:
    """Test each independence that a graph implies, on the rows that have its variables.

    The test is of the covariance between two residuals, so it needs no family, and sees only
    dependence that is roughly monotone. Verma constraints are tested too, on discrete columns.

    Parameters
    ----------
    source, graph
        A fit, whose own graph is the default; or a table and a graph, which may be a list of edges
        or an oriented result of `discover`.
    level
        The chance of a false alarm, over all the tests.

    Returns
    -------
    Report
        A `p_value` and an `alarm` for each independence. The p-value is NaN where there are too
        few rows or too many missing cells, and `passed` is None if none could be tested.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is to a long table, or a table comes with no graph.

    Examples
    --------
    >>> cfpp.checks.independences(fit).passed
    True
    """
    if graph is not None and not isinstance(graph, Graph):
        graph = graph.graph() if isinstance(graph, EquivalenceClass) else Graph(graph)
    if isinstance(source, pd.DataFrame):
        if graph is None:
            raise QueryError("With a table, pass the graph too.")
        table, sample, claims = as_tested(source), Sample(), graph.independences()
        constraints = graph.verma_constraints()
    else:
        abduction, graph = abduction_of(source), graph or source.graph()
        table = _fitted_table(abduction)
        sample, claims = _as_sampled(abduction, graph)
        constraints = [] if abduction.is_selected else graph.verma_constraints()
    testable = [
        (a, b, given) for a, b, given in claims if all(name in table for name in (a, b, *given))
    ]
    names = [f"{a} ⊥ {b} | {', '.join(w)}" if w else f"{a} ⊥ {b}" for a, b, w in testable]
    p_values = [p_value_of_independence(table, *claim, sample) for claim in testable]
    for constraint in (c for c in constraints if mentioned(c.expression) <= set(table)):
        names.append(str(constraint))
        p_values.append(p_value_of_constraint(table, constraint, sample))
        testable.append((constraint.variable, constraint.outcome, ()))
    pairs = {name: claim[:2] for name, claim in zip(names, testable, strict=True)}
    tests = pd.DataFrame({"p_value": p_values}, names, dtype=float)
    tests = tests.sort_values("p_value", kind="stable")
    tests["alarm"] = alarms(tests["p_value"], level)
    failed, tested = tests.index[tests["alarm"]], int(tests["p_value"].notna().sum())
    notes = []
    if len(failed):
        cause, effect = _missing_edge(graph, [pairs[name] for name in failed])
        notes.append(
            f"The data contradicts {listing(failed)}: an edge or a hidden cause is missing. Try "
            f"adding {cause} -> {effect}."
        )
    elif tested:
        notes.append(f"The data agrees with the {counted(tested, 'independence')} tested.")
    elif not (claims or constraints):
        notes.append("The graph implies no independence to test.")
    if untested := len(claims) + len(constraints) - tested:
        notes.append(
            f"{counted(untested, 'independence')} could not be tested, for too few "
            "rows, too many missing cells, or a column that is absent or constant."
        )
    if constraints:
        notes.append(
            f"Those counts include {counted(len(constraints), 'Verma constraint')}, for which the "
            "columns must be discrete."
        )
    draw = partial(_picture, tests["p_value"].dropna(), level / max(tested, 1))
    return report(tests, not len(failed) if tested else None, notes, draw)
