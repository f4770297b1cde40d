"""Graphs: read from programs, and their implications checked by enumeration."""

import itertools
import json

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import cfpp
from cfpp import Graph
from cfpp.errors import QueryError

examples = settings(max_examples=120, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 10**6)


def parse(edges, confounded=""):
    return Graph([tuple(e) for e in edges.split()], [tuple(e) for e in confounded.split()])


def random_graph(rng, size=5, hidden=0.25):
    names = list("abcdef"[:size])
    pairs = list(itertools.combinations(names, 2))
    return Graph(
        [p for p in pairs if rng.random() < 0.5],
        [p for p in pairs if rng.random() < hidden],
        nodes=names,
    )


def distributions(graph, rng, treatment=()):
    """The observed distribution of a random binary model, and that under do(treatment)."""
    whole, tables = graph.to_networkx(), {}
    for node in whole:
        dims = [*whole.pred[node], node]
        tables[node] = xr.DataArray(
            rng.dirichlet([0.7, 0.7], [2] * (len(dims) - 1)) * 0.9 + 0.05, dims=dims
        )
    hidden = [node for node in whole if node not in graph.nodes]
    cut = [
        xr.DataArray(np.ones(2), dims=[node]) if node in treatment else table
        for node, table in tables.items()
    ]
    return [xr.dot(*factors, dim=hidden) for factors in (tables.values(), cut)]


def check_formula(graph, treatment, outcome, rng):
    found = graph.identify(treatment, outcome)
    if found:
        seen, done = distributions(graph, rng, treatment)
        exact = done.sum([d for d in done.dims if d not in (*treatment, *outcome)])
        xr.testing.assert_allclose(
            found.evaluate(seen), exact.transpose(*found.treatment, *found.outcome)
        )
        assert "P(" in found.formula
    return found


def has_hedge(graph, treatment, outcome):
    """By brute force: two nested confounded forests with one root set, of which only the larger
    meets the treatment."""
    dag, tied = graph.to_networkx(hidden=False), nx.Graph(graph.confounded)
    tied.add_nodes_from(dag)
    rest = dag.subgraph(set(dag) - set(treatment))
    above = set(outcome).union(*(nx.ancestors(rest, y) for y in outcome))
    subsets = [
        set(s)
        for k in range(1, 7)
        for s in itertools.combinations(dag, k)
        if nx.is_connected(tied.subgraph(s))
    ]
    return any(
        inner < outer
        and outer & set(treatment)
        and all(nx.descendants(dag.subgraph(outer), n) & inner for n in outer - inner)
        for inner in subsets
        if inner <= above
        for outer in subsets
    )


@examples
@given(seeds)
def test_identification_is_sound_and_complete(seed):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng, 6, 0.3)
    treatment = rng.choice(list("abcd"), rng.integers(1, 3), replace=False).tolist()
    outcome = ["f", "e"][: rng.integers(1, 3)]
    assert check_formula(graph, treatment, outcome, rng).identified != has_hedge(
        graph, treatment, outcome
    )


@pytest.mark.parametrize(
    ("graph", "formula"),
    [
        (parse("zx zy xy"), "Σ_{z} P(y | x, z) P(z)"),
        (parse("xm my", "xy"), "Σ_{m} P(m | x) Σ_{x'} P(x') P(y | x', m)"),
        (parse("wz zx xy", "wx wy"), "at any value of z"),  # the napkin
        (parse("xy", "xy"), None),
        (parse("zx xy", "xy"), None),
    ],
)
def test_textbook_graphs(graph, formula):
    found = check_formula(graph, ["x"], ["y"], np.random.default_rng(0))
    assert found.identified == bool(formula)
    assert formula is None or found.formula.endswith(formula)


@examples
@given(seeds)
def test_separation_and_adjustment(seed):
    rng = np.random.default_rng(seed)
    graph = random_graph(rng, hidden=0.15)
    seen, _ = distributions(graph, rng)

    def independent(a, b, given):
        p = seen.sum([d for d in seen.dims if d not in (a, b, *given)])
        return np.allclose(p * p.sum([a, b]) - p.sum(a) * p.sum(b), 0, atol=1e-13)

    given = [n for n in "bcd" if rng.random() < 0.5]
    assert graph.separated("a", "e", given) == independent("a", "e", given)
    assert all(independent(*claim) for claim in graph.independences())
    subsets = [set(s) for k in range(4) for s in itertools.combinations("abc", k)]
    valid = [s for s in subsets if not graph.adjustment_problems("d", "e", s)]
    minimal = [s for s in valid if not any(other < s for other in valid)]
    assert sorted(map(sorted, graph.adjustment_sets("d", "e"))) == sorted(map(sorted, minimal))
    seen, done = distributions(graph, rng, "d")
    for s in valid:
        p = seen.sum(list(set("abc") - s))
        adjusted = (p / p.sum("e") * p.sum(["d", "e"])).sum(list(s))
        np.testing.assert_allclose(adjusted - done.sum(list("abc")), 0, atol=1e-12)


def test_front_doors_instruments_and_districts():
    assert parse("xm my", "xy").front_doors("x", "y") == [({"m"}, set())]
    assert parse("xm my wx wm wy", "xy").front_doors("x", "y") == [({"m"}, {"w"})]
    assert parse("xm my xy", "xy").front_doors("x", "y") == []
    graph = parse("zx xy vx wv wy", "xy")
    assert graph.instruments("x", "y") == ["z"]
    assert graph.conditional_instruments("x", "y") == {"z": set(), "v": {"w"}}
    assert {"x", "y"} in graph.districts() and set(graph.fixable()) == set("zwvy")


def test_bad_adjustments_are_named():
    assert "'m' is a mediator" in parse("xm my").adjustment_problems("x", "y", "m")[0]
    assert "'c' is a collider" in parse("xc yc xy").adjustment_problems("x", "y", "c")[0]
    assert "'c' is a collider" in parse("xy", "xc cy").adjustment_problems("x", "y", "c")[0]
    with pytest.raises(QueryError, match="cycle"):
        parse("xy yx")


def test_single_world_and_twin_graphs():
    graph = parse("zx zy xm my")
    swig = graph.swig({"x": 1})
    assert swig.separated("x", "y(x=1)", "z") and not swig.separated("x", "y(x=1)")
    assert ("do(x=1)", "m(x=1)") in swig.edges
    twin = graph.twin("x")
    assert twin.separated("x", "y_cf", "z") and not twin.separated("y", "y_cf", ["z", "m", "m_cf"])
    assert all(g._repr_png_().startswith(b"\x89PNG") for g in (swig, twin))


def test_cladder_back_door_cases(reference):
    data = json.loads((reference / "cladder_cases.json").read_text())
    cases = [case for case in data["cases"] if case["query"] == "backadj"]
    assert len(cases) == 10
    for case in cases:
        graph = Graph(
            [edge.split("->") for edge in data["models"][str(case["model_id"])]["edges"].split(",")]
        )
        found = [
            not graph.adjustment_problems("X", "Y", case[key]) for key in ("cladder", "bad_set")
        ]
        assert found == [case["exact"]["cladder_set_valid"], case["exact"]["bad_set_valid"]]


def test_the_graph_of_a_program():
    def model(X, group):
        a = pyro.sample("a", dist.Normal(0, 1).expand([2]).to_event(1))
        with cfpp.units():
            u = pyro.sample("u", dist.Normal(0, 1))
            t = pyro.sample("t", dist.Bernoulli(logits=X[:, 0] + u))
            dose = pyro.deterministic("dose", 2 * t)
            pyro.sample("y", dist.Normal(dose + X[:, 1] + a[group] + u, torch.ones_like(X[:, 0])))

    scm = cfpp.SCM(model, columns={"X": ["age", "sex"]})
    table = pd.DataFrame({"age": [1.5, 2], "sex": [0, 1], "group": [0, 1], "t": [0, 1], "y": 0.0})
    seen = scm.graph(table)
    assert set(seen.edges) == {("age", "t"), ("t", "y"), ("sex", "y"), ("group", "y")}
    assert seen.confounded == [("t", "y")] and not seen.identify("t", "y")
    assert not seen.separated("age", "sex")  # arguments may be related
    whole = scm.graph()
    assert {("t", "dose"), ("dose", "y"), ("u", "y")} < set(whole.edges)
    assert {"u", "age"} in whole.adjustment_sets("t", "y")


def hidden_in_buffer(x):
    buffer = torch.zeros(2)
    buffer[:1].copy_(x)
    return buffer.sum()


@pytest.mark.parametrize(
    "route",
    [
        lambda x: x.item(),
        lambda x: 1.0 if x > 99 else 0.0,
        lambda x: torch.tensor([x, 1.0]).sum(),
        lambda x: float(np.exp(x.numpy())),
        hidden_in_buffer,
    ],
)
def test_an_edge_through_python_is_kept(route):
    def model():
        pyro.sample("y", dist.Normal(route(pyro.sample("x", dist.Normal(0, 1))), 1))

    assert cfpp.SCM(model).graph().edges == [("x", "y")]
