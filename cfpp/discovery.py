"""Finding a graph's equivalence class by the PC algorithm, which causal-learn runs."""

import itertools
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import networkx as nx
import numpy as np
import pandas as pd

from cfpp.checks.bases import MAX_LEVELS
from cfpp.checks.columns import MAX_MISSING
from cfpp.checks.independence import as_tested, p_value_of_independence
from cfpp.checks.sample import Sample
from cfpp.data.cells import to_numbers
from cfpp.data.labels import find_labels
from cfpp.data.table import readings
from cfpp.errors import DataError, QueryError, listing, nearest
from cfpp.estimands.treatments import names_in
from cfpp.formulas.table import cells_of
from cfpp.graph.equivalence import Edge, EquivalenceClass

_MAX_COLUMNS, _FEWEST_ROWS = 30, 50
_MAX_TESTS = 20_000  # in one run


def _columns(data: Any) -> pd.DataFrame:
    """Numbers and categories, read as a model would read them."""
    table, columns = readings(data)[0].without_blank_rows(), {}
    if not 2 <= len(table.entries) <= _MAX_COLUMNS or len(table.units) < _FEWEST_ROWS:
        raise DataError(
            f"`discover` takes 2 to {_MAX_COLUMNS} columns and at least {_FEWEST_ROWS} rows, not "
            f"{len(table.entries)} and {len(table.units)}. Pass the columns that matter."
        )
    for name in table.entries:
        cells = cells_of(table, name)
        labels = find_labels(cells, name)
        column = pd.Series(to_numbers(cells, labels, f"Column {name!r}", table.units).values)
        is_factor = labels is not None and not labels.numbers
        if labels and labels.numbers:
            column = column.map(dict(enumerate(labels.numbers)))
        if column.nunique() < 2 or (is_factor and column.nunique() > MAX_LEVELS):
            raise DataError(
                f"Column {name!r} must vary, and have at most {MAX_LEVELS} labels. Leave it out, "
                "or merge its rare labels."
            )
        columns[name] = column.astype("category") if is_factor else column
    frame = as_tested(pd.DataFrame(columns))
    if (share := frame.isna().any(axis=1).mean()) > MAX_MISSING:
        raise DataError(
            f"{share:.0%} of the rows have an empty cell, the most in "
            f"{frame.isna().sum().idxmax()!r}. Leave that column out, or drop those rows if they "
            "are missing completely at random."
        )
    return frame.dropna()


def _tier_of(tiers: Sequence[str | Sequence[str]], names: Sequence[str]) -> dict[str, int]:
    if isinstance(tiers, str | Mapping) or len(tiers) == 1:
        raise QueryError("`tiers` is a list of two or more lists of columns, earliest first.")
    tier_of: dict[str, int] = {}
    for tier, members in enumerate(tiers):
        for name in names_in(members):
            if name not in names:
                raise QueryError(
                    f"`tiers` names {name!r}, which is not a column. {nearest(name, names)}"
                )
            if tier_of.setdefault(name, tier) != tier:
                raise QueryError(f"{name!r} is in two of the `tiers`. Keep it in one.")
    return tier_of


def _pc(
    table: pd.DataFrame, tier_of: Mapping[str, int], level: float
) -> tuple[set[Edge], set[Edge], set[Edge]]:
    """The edges both ways round; those that have an arrowhead; and those that were not testable."""
    try:
        from causallearn.graph.GraphNode import GraphNode
        from causallearn.search.ConstraintBased.PC import pc
        from causallearn.utils.cit import CIT_Base, register_ci_test
        from causallearn.utils.PCUtils.BackgroundKnowledge import BackgroundKnowledge
    except ImportError:
        raise ImportError(
            "`discover` needs causal-learn. Install it with `pip install causal-learn`."
        ) from None
    names, untested = list(table), set[Edge]()

    @cache
    def p_value(a: str, b: str, given: tuple[str, ...]) -> float:
        if p_value.cache_info().currsize > _MAX_TESTS:
            raise DataError(
                f"These columns are so entwined that they need over {_MAX_TESTS:,} tests. Pass "
                "fewer of them."
            )
        result = p_value_of_independence(table, a, b, given, Sample())
        if np.isnan(result):  # which leaves the edge in
            untested.add((a, b))
        return 0.0 if np.isnan(result) else result

    class MixedColumnsTest(CIT_Base):
        """The test of `checks.independences`, as causal-learn calls one."""

        method = "cfpp"

        def __call__(self, x: int, y: int, given: Sequence[int] = ()) -> float:
            return p_value(
                names[min(x, y)], names[max(x, y)], tuple(names[k] for k in sorted(given))
            )

    register_ci_test("cfpp", MixedColumnsTest)
    knowledge = BackgroundKnowledge()
    for name, tier in tier_of.items():
        knowledge.add_node_to_tier(GraphNode(name), tier)
    # With this priority, an edge to which two colliders give two directions keeps both.
    options = {"uc_priority": 1, "background_knowledge": knowledge, "show_progress": False}
    # The test reads the table itself, so causal-learn needs only its shape.
    ends = pc(np.zeros(table.shape), level, "cfpp", node_names=names, **options).G.graph
    pairs = list(itertools.permutations(range(len(names)), 2))
    edges = {(names[a], names[b]) for a, b in pairs if ends[b, a]}
    return edges, {(names[a], names[b]) for a, b in pairs if ends[b, a] == 1}, untested & edges


def _in_conflict(arrows: set[Edge]) -> set[Edge]:
    """The arrows that point both ways, and those of the rest that lie on a cycle."""
    both_ways = {(a, b) for a, b in arrows if (b, a) in arrows}
    parts = nx.strongly_connected_components(nx.DiGraph(arrows - both_ways))
    part_of = {node: i for i, part in enumerate(parts) for node in part}
    return both_ways | {(a, b) for a, b in arrows - both_ways if part_of[a] == part_of[b]}


def discover(
    table: Any,
    tiers: Sequence[str | Sequence[str]] | None = None,
    *,
    level: float = 0.01,
    resamples: int = 20,
    seed: int = 0,
) -> EquivalenceClass:
    """Find the graphs that agree with a table's independences, by the PC algorithm.

    It assumes independent rows, no hidden common cause, and dependence that is roughly monotone. It
    needs the extra `discovery`.

    Parameters
    ----------
    table
        Its columns may hold numbers or labels. All of them are used.
    tiers
        Lists of columns in order of time. No column causes one in an earlier list, whatever the
        data suggest. A column that is in none may come at any time.
    level
        The p-value under which two columns count as dependent.
    resamples
        How many random halves of the rows it is run on again, to see which edges survive.
    seed
        For those halves.

    Returns
    -------
    EquivalenceClass
        Its `undirected` edges may point either way. Once you `orient` them, it can be given to
        `SCM.from_graph`.

    Raises
    ------
    cfpp.errors.DataError
        If the table has too many columns, too few rows or many empty cells.

    Examples
    --------
    >>> found = cfpp.discover(df[["t", "m"]], tiers=[["t"], ["m"]], resamples=0)
    >>> found.edges
    [('t', 'm')]
    """
    if not 0 < level < 1 or not isinstance(resamples, int) or resamples < 0:
        raise QueryError("`level` is between 0 and 1, and `resamples` a whole number from 0.")
    frame = _columns(table)
    names, rng = list(frame), np.random.default_rng(seed)
    tier_of = _tier_of(tiers or (), names)
    edges, arrows, untested = _pc(frame, tier_of, level)
    resampled = []
    for _ in range(resamples):
        of_half, its_arrows, _ = _pc(frame.sample(frac=0.5, random_state=rng), tier_of, level)
        its_arrows -= _in_conflict(its_arrows)
        resampled.append({edge: edge in its_arrows for edge in of_half})
    conflicts = _in_conflict(arrows)
    by_tiers = {(a, b) for a, b in edges if tier_of.get(a, np.inf) < tier_of.get(b, -np.inf)}
    arrows = (arrows - conflicts) | by_tiers
    pairs = [pair for pair in itertools.combinations(names, 2) if pair in edges]
    directed = [edge for edge in itertools.permutations(names, 2) if edge in arrows]
    undirected = [pair for pair in pairs if not {pair, pair[::-1]} & arrows]
    doubtful = [pair for pair in undirected if {pair, pair[::-1]} & conflicts]
    notes = []
    if untested:
        notes.append(
            f"Some tests of {listing(map(' -- '.join, sorted(untested)))} could not be made, for "
            "too few rows or an exact relation, so such an edge may be spurious."
        )
    return EquivalenceClass(names, directed, undirected, doubtful, resampled, notes)
