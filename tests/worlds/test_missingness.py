"""Missing cells in the graph: what is still identified, and what that assumes."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from pyro import poutine

import cfpp
from cfpp.reading.reader import read_evidence
from cfpp.worlds.soundness.missingness import missingness_graph, missingness_problem

STUDY = [("x", "t"), ("x", "y"), ("t", "y")]


@pytest.mark.parametrize(
    ("edges", "confounded", "missing", "culprits"),
    [
        ([("y", "r")], [], {"y": "r"}, ("y",)),
        ([], [("y", "r")], {"y": "r"}, ("y",)),
        ([("r", "y")], [], {"y": "r"}, ("y",)),
        ([("x", "r")], [], {"x": "r"}, ("x",)),
        ([("t", "r"), ("y", "r")], [], {"t": "r"}, ("t",)),
        ([("m", "y"), ("m", "r"), ("m", "s")], [], {"y": "r", "m": "s"}, ("y",)),
        ([("t", "r"), ("x", "r")], [], {"y": "r"}, ()),
        ([("t", "r")], [], {"t": "r"}, ()),
        ([("y", "r")], [], {"x": "r"}, ()),
        ([("y", "z"), ("z", "r")], [], {"y": "r"}, ()),
        ([("y", "r"), ("x", "s")], [], {"x": "r", "y": "s"}, ()),
        ([("w", "y"), ("w", "r")], [], {"w": "r"}, ()),
        ([("t", "m"), ("m", "y"), ("m", "s"), ("r", "s")], [], {"m": "r", "y": "s"}, ()),
    ],
)
def test_textbook_m_graphs(edges, confounded, missing, culprits):
    answer = cfpp.Graph(STUDY + edges, confounded, missing=missing).identify("t", "y")
    assert answer.not_recoverable == culprits
    assert answer.identified == (not culprits)


@pytest.mark.parametrize("causes", [(), ("t",), ("x", "t"), ("y",), ("t", "y"), ("z",)])
def test_complete_cases_against_exact_probabilities(causes):
    rng, names = np.random.default_rng(0), ["x", "t", "y", "z", "r"]
    edges = [*STUDY, ("y", "z"), *((cause, "r") for cause in causes)]
    cells = pd.DataFrame(itertools.product([0, 1], repeat=5), columns=names)
    weights = np.ones(len(cells))
    for name in names:
        parents = cells[[a for a, b in edges if b == name]].to_numpy()
        chance = rng.uniform(0.1, 0.9, 8)[parents.astype(int) @ 2 ** np.arange(parents.shape[1])]
        weights *= np.where(cells[name], chance, 1 - chance)
    joint = weights.reshape([2] * 5).sum(3)
    everyone, complete = (p / p.sum(2, keepdims=True) for p in (joint.sum(3), joint[..., 1]))
    graph = cfpp.Graph(edges, nodes=names, missing={"y": "r"})
    assert graph.complete_cases_suffice("y", ["t", "x"]) == np.allclose(everyone, complete)


def survey(cause, masked=False):
    """A study whose site `status` depends on one variable, or on nothing."""

    def model():
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            v = {"nothing": 0.0, "u": pyro.sample("u", dist.Normal(0, 1))}
            v["x"] = pyro.sample("x", dist.Normal(0, 1))
            v["t"] = pyro.sample("t", dist.Bernoulli(logits=v["x"]))
            outcome = dist.Normal(b * v["t"] + v["x"] + v["u"], 1)
            if masked:
                status = pyro.sample("status", dist.Bernoulli(logits=b + v[cause]))
                with poutine.mask(mask=status == 0):
                    pyro.sample("y", outcome)
            else:
                v["y"] = pyro.sample("y", outcome)
                pyro.sample("status", dist.Binomial(2, logits=b + v[cause]))

    return model


def read(model, gap, levels=2, stray=0):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(200, 2)), columns=["x", "y"])
    table["t"], table["status"] = rng.integers(2, size=200), rng.integers(levels, size=200)
    if gap:
        table[gap] = table[gap].mask((table["status"] > 0) | (table.index < stray))
    program, _, evidence = read_evidence(cfpp.SCM(model)._spec, table)
    return program, evidence


@pytest.mark.parametrize(
    ("gap", "cause", "identified"),
    [
        ("y", "y", False),
        ("y", "u", False),
        ("x", "x", False),
        ("y", "x", True),
        ("y", "nothing", True),
        ("t", "t", True),
        ("x", "y", True),
        (None, "y", True),
    ],
)
@pytest.mark.parametrize(("levels", "stray"), [(2, 0), (3, 10)])
def test_an_indicator_is_recognised(gap, cause, identified, levels, stray):
    program, evidence = read(survey(cause), gap, levels, stray)
    problem = missingness_problem(program, evidence, ["t"], ["y"])
    assert problem is None if identified else f"whether {gap!r} is missing ('status')" in problem


@pytest.mark.parametrize(("cause", "identified"), [("x", True), ("u", False)])
def test_a_mask_is_not_a_cause(cause, identified):
    answer = missingness_graph(*read(survey(cause, masked=True), "y")).identify("t", "y")
    assert answer.identified == identified
    assert ("missing at random" in answer.assumption) == identified


def test_without_an_indicator_the_assumption_is_stated():
    graph = missingness_graph(*read(survey("y"), "y", levels=1, stray=50))
    assert graph.missing == {"y": ()}
    assert "'y' is missing at random" in repr(graph.identify("t", "y"))
