"""Bounds, against linear programs over the units' possible types."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linprog

import cfpp
from cfpp.errors import DataError
from models import vitamin_a
from tests.helpers import assert_always, assert_moments

examples = settings(max_examples=40, deadline=None, derandomize=True, database=None)
PAIRS = list(itertools.product((0, 1), repeat=2))


def extremes(objective, facts, shares):
    """The least and greatest mean of `objective` over all shares that give the same facts."""
    facts = np.array([*facts, np.ones(len(shares))], dtype=float)
    return [
        sign * linprog(sign * np.array(objective, float), A_eq=facts, b_eq=facts @ shares).fun
        for sign in (1, -1)
    ]


@examples
@given(st.integers(0, 10**6))
def test_balke_pearl_and_manski(seed):
    types, shares = (
        list(itertools.product(PAIRS, PAIRS)),
        np.random.default_rng(seed).dirichlet(np.full(16, 0.2)),
    )
    cells = [(z, x, y) for z in (0, 1) for x, y in PAIRS]
    facts = [[takes[z] == x and gives[x] == y for takes, gives in types] for z, x, y in cells]
    table = pd.DataFrame(cells, columns=list("zxy")).assign(n=1000 * np.array(facts) @ shares)
    effects = [gives[1] - gives[0] for _, gives in types]
    found = cfpp.bounds.effect(table, "x", "y", "z", counts="n", draws=0)
    assert_always(found["effect"], extremes(effects, facts, shares), 1e-6)
    plain = cfpp.bounds.effect(table[table["z"] == 0], "x", "y", counts="n", draws=0)
    assert_always(plain["effect"], extremes(effects, facts[:4], shares), 1e-6)


@examples
@given(st.integers(0, 10**6))
def test_tian_pearl(seed):
    types, shares = (
        [(x, y) for x in (0, 1) for y in PAIRS],
        np.random.default_rng(seed).dirichlet(np.full(8, 0.5)),
    )
    seen = [[own == x and gives[x] == y for own, gives in types] for x, y in PAIRS]
    tried = [[gives[x] == y for _, gives in types] for x, y in PAIRS]
    tables = [
        pd.DataFrame(PAIRS, columns=["x", "y"]).assign(n=np.array(f) @ shares)
        for f in (seen, tried)
    ]
    for facts, data in ((seen + tried, tables), (seen, tables[:1])):
        found = cfpp.bounds.causation("x", "y", *data, counts="n", draws=0)
        for name, who, base in (
            ("necessity", [1], seen[3]),
            ("sufficiency", [0], seen[0]),
            ("necessity_and_sufficiency", [0, 1], [1] * 8),
        ):
            objective = [own in who and gives == (0, 1) for own, gives in types]
            assert_always(found[name] * (base @ shares), extremes(objective, facts, shares), 1e-6)


def test_an_experiment_alone():
    trial = pd.DataFrame(PAIRS, columns=["t", "y"]).assign(n=[70, 30, 40, 60])
    found = cfpp.bounds.causation("t", "y", experimental=trial, counts="n", draws=0)
    assert_always(found["necessity"], [0.5, 1])


def test_the_published_bounds(reference):
    found = cfpp.bounds.effect(
        vitamin_a.df, "received", "survived", "assigned", counts="children", draws=0
    )
    np.testing.assert_allclose(found["effect"], [-0.1946, 0.0054], atol=5e-5)
    studies = dict(list(pd.read_csv(reference / "tian_pearl.csv").groupby("study")))
    found = cfpp.bounds.causation("x", "y", **studies, counts="count", draws=0)
    np.testing.assert_allclose(
        found.to_dataarray(), [[1, 1], [0.0021, 0.0309], [0.002, 0.016]], atol=5e-5
    )


def test_posterior_uncertainty_and_limits():
    table = pd.DataFrame({"t": ["no", "yes"] * 50, "y": [0, 1, 1, 1] * 25})
    options = {"values": {"t": ("no", "yes")}, "seed": 0}
    upper = cfpp.bounds.effect(table, "t", "y", **options)["effect"].sel(bound="upper")
    share = 75.5 / 101  # of units whose outcome equals their treatment: a Beta posterior
    assert_moments(upper, share, np.sqrt(share * (1 - share) / 102))
    scaled = cfpp.bounds.effect(
        table.assign(y=2 + 3.5 * table["y"]), "t", "y", limits=(2, 5.5), **options
    )
    assert_always(scaled["effect"].sel(bound="upper"), 3.5 * upper)


def test_a_broken_instrument_has_no_bounds():
    table = pd.DataFrame({"z": [0, 0, 1, 1], "x": 0, "y": [0, 0, 1, 1]}).loc[np.arange(400) % 4]
    found = cfpp.bounds.effect(table, "x", "y", "z", seed=0)
    assert found["effect"].isnull().all() and (found["inequality"] > 1.8).all()
    assert "instrumental inequality fails" in repr(cfpp.summary(found))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": [0, 2.5]}, "limits"),
        ({"y": [0, None]}, "complete rows"),
        ({"t": ["a", "b"]}, "values="),
    ],
)
def test_bad_tables(change, message):
    with pytest.raises(DataError, match=message):
        cfpp.bounds.effect(pd.DataFrame({"t": [0, 1], "y": [0, 1]}).assign(**change), "t", "y")
