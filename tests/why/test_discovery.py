"""Equivalence classes, Verma constraints, and one adjustment set among many."""

import itertools
import math

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from scipy.special import expit

import cfpp
from cfpp import checks
from cfpp.errors import DataError, QueryError

VERMA = cfpp.Graph([("a", "b"), ("b", "c"), ("a", "c"), ("c", "d")], [("b", "d")])


@pytest.fixture(scope="module")
def mixed():
    rng, n = np.random.default_rng(0), 1500
    age, region = rng.normal(size=n), rng.choice(["east", "north", "west"], n)
    fitness = rng.normal(-age)
    treated = rng.random(n) < expit(1.5 * age + 2 * (region == "north"))
    columns = {"fitness": fitness, "age": age, "region": region}
    return pd.DataFrame(
        columns | {"t": np.where(treated, "yes", "no"), "y": rng.normal(2 * treated)}
    )


def test_a_class_is_oriented_only_as_far_as_the_data_go(mixed):
    result = cfpp.discover(mixed, resamples=3)
    assert set(result.directed) == {("age", "t"), ("region", "t"), ("t", "y")}
    assert result.undirected == [("fitness", "age")]
    assert result.stability.query("edge != ''")["survives"].tolist() == [1] * 4
    assert "fitness -- age  (in 100% of resamples)" in repr(result) and result.plot()
    with pytest.raises(QueryError, match="the direction of 'fitness -- age'"):
        cfpp.SCM.from_graph(result, mixed)
    oriented = result.orient([("age", "fitness")])
    assert "fitness ~ gp(age)" in str(cfpp.SCM.from_graph(oriented, mixed))
    assert checks.independences(mixed, oriented).passed
    by_time = cfpp.discover(mixed, [["age", "region"], ["fitness", "t"], ["y"]], resamples=0)
    assert set(by_time.edges) == set(oriented.edges)
    with pytest.raises(DataError, match="empty cell, the most in 'y'"):
        cfpp.discover(mixed.assign(y=mixed["y"].where(mixed["age"] > -1)))


def test_an_orientation_may_not_make_a_new_collider(mixed):
    chain = cfpp.discover(mixed[["age", "t", "y"]], resamples=0)
    assert not chain.directed
    with pytest.raises(QueryError, match="would make a collider"):
        chain.orient([("age", "t"), ("y", "t")])


def test_a_hidden_cause_shows_as_a_conflict():
    a, d, hidden, *noise = np.random.default_rng(0).normal(size=(5, 1500))
    table = pd.DataFrame({"a": a, "b": a + hidden + noise[0], "c": d + hidden + noise[1], "d": d})
    result = cfpp.discover(table, resamples=0)
    assert result.conflicts == [("b", "c")] and "both ways" in repr(result)


def test_the_verma_graph_has_one_constraint_and_no_independence():
    assert not VERMA.independences()
    (constraint,) = VERMA.verma_constraints()
    assert repr(constraint).endswith("does not depend on a") and constraint.outcome == "d"
    assert not cfpp.Graph(VERMA.edges).verma_constraints()


def random_joint(graph, rng):
    """Of binary variables, with a binary hidden cause for each bidirected edge."""
    hidden = {f"u{i}": pair for i, pair in enumerate(graph.confounded)}
    factors = []
    for node in (*hidden, *graph.nodes):
        parents = [a for a, b in graph.edges if b == node] + [
            u for u in hidden if node in hidden[u]
        ]
        chances = rng.uniform(0.05, 0.95, [2] * len(parents))
        factors.append(xr.DataArray(np.stack([1 - chances, chances]), dims=[node, *parents]))
    return math.prod(factors).sum(list(hidden))


def test_constraints_hold_in_random_models_and_fail_with_one_more_edge():
    rng, count = np.random.default_rng(0), 0
    for _ in range(150):
        pairs = list(itertools.combinations("abcde", 2))
        edges, confounded = ([p for p in pairs if rng.random() < share] for share in (0.3, 0.2))
        edges += itertools.pairwise("abcde")
        graph = cfpp.Graph(edges, confounded, nodes=["a", "b", "c", "d", "e"])
        for constraint in graph.verma_constraints():
            pair = tuple(sorted([constraint.variable, constraint.outcome]))
            for model, holds in (
                (graph, True),
                (cfpp.Graph([*edges, pair], confounded, nodes=graph.nodes), False),
            ):
                gaps = constraint.evaluate(random_joint(model, rng)).diff(constraint.variable)
                assert (abs(gaps).max() < 1e-12) == holds
            count += 1
    assert count > 10


def verma_table(seed, direct):
    rng, n = np.random.default_rng(seed), 3000
    hidden, a = rng.normal(size=n), rng.random(n) < 0.5
    b = rng.random(n) < expit(2 * a + 2 * hidden - 1)
    c = rng.random(n) < expit(2 * b - a - 0.5)
    d = rng.random(n) < expit(c + 2 * hidden + direct * a - 0.5)
    return pd.DataFrame({"a": a, "b": b, "c": c, "d": d})


def test_a_constraint_is_tested_and_the_missing_edge_is_named():
    p_values = [checks.independences(verma_table(k, 0), VERMA)["p_value"].item() for k in range(60)]
    assert (np.array(p_values) < 0.1).sum() <= 14  # the 99.9% point of Binomial(60, 0.1)
    report = checks.independences(verma_table(0, 1.0), VERMA)
    assert report.passed is False and "Try adding a -> d" in report.verdict
    assert checks.independences(verma_table(0, 0).assign(b=np.arange(3000.0)), VERMA).passed is None


def test_one_adjustment_set_among_thousands():
    edges = [e for i in range(12) for e in [(f"a{i}", "t"), (f"a{i}", f"b{i}"), (f"b{i}", "y")]]
    graph = cfpp.Graph([*edges, ("t", "y")])
    chosen = graph.adjustment_set("t", "y")
    assert len(chosen) == 12 and not graph.adjustment_problems("t", "y", chosen)
    assert len(graph.adjustment_sets("t", "y", limit=5)) == 5
    assert cfpp.Graph([("t", "y")], [("t", "y")]).adjustment_set("t", "y") is None
