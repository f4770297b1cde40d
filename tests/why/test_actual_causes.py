"""Actual causes: the textbook cases, and random models against a plain search."""

import itertools
from collections import defaultdict

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from cfpp import estimands, plots
from cfpp.errors import DataError, QueryError


def coin(name, chance=0.5):
    return pyro.sample(name, dist.Bernoulli(chance))


def causes(model, evidence, outcome, **options):
    table = estimands.actual_causes(cfpp.SCM(model).abduct(evidence, draws=4), outcome, **options)
    return table.set_index(table["cause"].map(" ".join))


def stones():
    suzy, billy = coin("suzy"), coin("billy")
    suzy_hits = pyro.deterministic("suzy_hits", suzy)
    billy_hits = pyro.deterministic("billy_hits", billy * (1 - suzy_hits))
    pyro.deterministic("shatters", torch.maximum(suzy_hits, billy_hits))


def test_the_first_stone_to_hit_is_the_cause():
    table = causes(stones, {"suzy": 1, "billy": 1}, "shatters")
    assert set(table.index) == {"suzy", "suzy_hits"}
    assert table.loc["suzy"].tolist() == [("suzy",), ("billy_hits",), 1, 0.5]
    assert plots.actual_causes(table).get_yticklabels()[0].get_text() == "suzy"


def test_where_the_evidence_is_open_the_probability_is_exact():
    def model():
        suzy_hits = coin("suzy_hits", 0.6 * coin("suzy"))
        billy_hits = coin("billy_hits", 0.5 * coin("billy") * (1 - suzy_hits))
        pyro.deterministic("shatters", torch.maximum(suzy_hits, billy_hits))

    throws = {"suzy": 1, "billy": 1}
    chances = causes(model, throws, "shatters", event=1, candidates=list(throws))["probability"]
    assert chances.to_dict() == pytest.approx({"suzy": 0.6, "billy": 0.2})
    assert causes(model, throws | {"shatters": 1}, "shatters")["probability"]["suzy"] == 0.75
    with pytest.raises(QueryError, match="leaves open"):
        causes(model, throws, "shatters")


@pytest.mark.parametrize(
    ("burns", "expected"),
    [(torch.minimum, {"lightning": 1, "match": 1}), (torch.maximum, {"lightning match": 0.5})],
)
def test_the_forest_fire(burns, expected):
    def model():
        pyro.deterministic("fire", burns(coin("lightning"), coin("match")))

    assert (
        causes(model, {"lightning": 1, "match": 1}, "fire")["responsibility"].to_dict() == expected
    )


def test_the_doctors_show_that_causation_is_not_transitive():
    def model():
        monday = coin("monday")
        tuesday = pyro.deterministic("tuesday", 1 - monday)
        pyro.deterministic("alive", 1 - monday * tuesday)

    assert "monday" in causes(model, {"monday": 1}, "tuesday").index
    assert causes(model, {"monday": 1}, "alive").index.tolist() == ["tuesday"]


def election(voters):
    def model():
        pyro.deterministic("wins", sum(coin(f"v{i}") for i in range(voters)) > voters / 2)

    return model


@pytest.mark.parametrize(("ayes", "count", "responsibility"), [(6, 6, 1), (11, 462, 1 / 6)])
def test_votes(ayes, count, responsibility):
    table = causes(election(11), {f"v{i}": int(i < ayes) for i in range(11)}, "wins")
    assert len(table) == count
    np.testing.assert_allclose(table["responsibility"], responsibility)


def test_what_is_too_large_or_not_discrete_is_refused():
    with pytest.raises(QueryError, match="would take too long"):
        causes(election(25), {f"v{i}": 1 for i in range(25)}, "wins")

    def model():
        coin("y", pyro.sample("x", dist.Normal(coin("a"), 1)).sigmoid())

    with pytest.raises(QueryError, match="'x' is not a single Bernoulli"):
        causes(model, {"a": 1, "x": 0.3, "y": 1}, "y")


def test_a_continuous_clue_and_a_covariate_inform_the_search():
    def model(age):
        with cfpp.units():
            a = coin("a", 0.5)
            pyro.sample("marker", dist.Normal(a, 1))
            coin("y", torch.where(a == 1, 0.8, age / 100))

    table = causes(model, {"age": [20.5], "marker": [1.0], "y": [1]}, "y")
    was_present = 0.8 / (0.8 + 0.205 * np.exp(-0.5))
    assert table["probability"]["a"] == pytest.approx(was_present * (1 - 0.205 / 0.8))


def test_labels_under_gumbel_max():
    def model():
        arm = coin("arm")
        probs = torch.where(arm == 1, torch.tensor([0.2, 0.2, 0.6]), torch.tensor([0.4, 0.4, 0.2]))
        pyro.sample("grade", dist.Categorical(probs))

    table = causes(model, {"arm": 1, "grade": 2}, "grade")
    assert table["probability"]["arm"] == pytest.approx(1 - 0.2 / 0.6, abs=0.01)
    assert "is sampled" in table.attrs["note"]


def by_definition(tables, seen):
    """Four binary variables, each a function of all before it and of one of five equal noises."""

    def values(noise, fixed):
        made = []
        for i, table in enumerate(tables):
            made.append(fixed.get(i, int(noise[i] < table[tuple(made)])))
        return made

    chances, total = defaultdict(int), 0
    for noise in itertools.product(range(5), repeat=4):
        actual, minimal = values(noise, {}), []
        if any(actual[i] != value for i, value in seen.items()):
            continue
        total += 1
        subsets = [set(s) for size in range(4) for s in itertools.combinations(range(3), size)]
        for cause in subsets:
            settings = (
                {i: actual[i] for i in w} | {i: 1 - actual[i] for i in cause} for w in subsets
            )
            works = any(values(noise, fixed)[3] != actual[3] for fixed in settings)
            if works and not any(smaller < cause for smaller in minimal):
                minimal.append(cause)
                chances[" ".join(f"x{i}" for i in sorted(cause))] += 1
    return {cause: count / total for cause, count in chances.items()}


@pytest.mark.parametrize("seed", range(4))
def test_random_models_agree_with_the_definition(seed):
    rng = np.random.default_rng(seed)
    tables = [rng.integers(1, 5, [2] * i) for i in range(4)]

    def model():
        made = []
        for i, table in enumerate(tables):
            made.append(coin(f"x{i}", torch.tensor(table / 5)[tuple(made)]).long())

    seen = {3: 1, int(rng.integers(3)): int(rng.integers(2))}
    table = causes(model, {f"x{i}": value for i, value in seen.items()}, "x3")
    assert table["probability"].to_dict() == pytest.approx(by_definition(tables, seen))


def test_impossible_evidence_is_refused():
    with pytest.raises(DataError):
        causes(stones, {"suzy": 1, "billy": 1, "shatters": 0}, "shatters")


def test_an_argument_with_one_known_level_is_not_called_no_cause():
    def model(dose):
        with cfpp.units():
            pyro.deterministic("y", coin("a") * (dose >= 2))

    assert "Not searched: 'dose'" in causes(model, {"dose": [2], "a": [1]}, "y").attrs["note"]
    with pytest.raises(QueryError, match="several levels"):
        causes(model, {"dose": [2], "a": [1]}, "y", candidates="dose")
    assert "dose" in causes(model, {"dose": [2, 0], "a": [1, 1]}, "y", unit=0).index
