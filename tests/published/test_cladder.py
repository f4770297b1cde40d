"""The CLadder benchmark (Jin et al. 2023), against the answers that enumeration gives."""

import json

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from tests.helpers import Z

PARTS = 4


def network(nodes):
    def model():
        values = {}
        for name, node in nodes.items():
            p = torch.tensor(node["p1"], dtype=torch.float64)[
                tuple(values[k].long() for k in node["parents"])
            ]
            values[name] = pyro.sample(name, dist.Bernoulli(p))

    return cfpp.SCM(model)


def answer(scm, case):
    """Independent arrays of draws, whose means add up to the answer."""

    def given(*rows):
        return scm.abduct(pd.DataFrame(list(rows)), draws=2500, seed=0)

    query = case["query"]
    if query == "det-counterfactual":
        return [given(case["evidence"]).do(X=case["action"])["Y"] == case["outcome_value"]]
    if query in ("correlation", "exp_away"):
        rows = [{"X": 1}, {"X": 0}] if query == "correlation" else [{"X": 1, "V3": 1}, {"V3": 1}]
        y = given(*rows)["Y"]
        return [y.sel(unit=0), -y.sel(unit=1)]
    world = given({"X": 1} if query == "ett" else {})
    if query == "marginal":
        return [world["Y"]]
    if query in ("ate", "ett"):
        return [world.do(X=1)["Y"] - world.do(X=0)["Y"]]
    direct = query == "nde"
    other = world.do(X=int(not direct))
    mediators = {name: other[name] for name in case["mediators"]}
    return [world.do(mediators, X=int(direct))["Y"] - world.do(X=0)["Y"]]


@pytest.mark.parametrize("part", range(PARTS))
def test_every_numeric_case(reference, part):
    data = json.loads((reference / "cladder_cases.json").read_text())
    cases = [case for case in data["cases"] if case["query"] != "backadj"]
    assert len(cases) == 590
    for case in cases[part::PARTS]:
        terms = [
            t.values.astype(float)
            for t in answer(network(data["models"][str(case["model_id"])]["nodes"]), case)
        ]
        error = np.sqrt(sum(t.var() / t.size for t in terms))
        assert abs(sum(t.mean() for t in terms) - case["exact"]) <= Z * error + 3 / terms[0].size, (
            case
        )
