"""Policies and recourse, against enumeration and simulation."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import stats

import cfpp
from cfpp import estimands, plots
from cfpp.errors import QueryError
from cfpp.estimands.decisions.trees import TreeSearch
from tests.helpers import assert_always, assert_mean


@pytest.mark.parametrize("budget", [1, 0.3])
@pytest.mark.parametrize("seed", range(3))
def test_no_tree_of_two_levels_does_better(seed, budget):
    rng = np.random.default_rng(seed)
    answers, rewards = rng.random((40, 4)) < 0.4, rng.normal(size=40)
    search = TreeSearch(answers.astype(float), np.full(40, 1 / 40))
    stumps = [np.where(a, yes, no) for a in answers.T for yes in (0, 1) for no in (0, 1)]
    trees = [np.where(a, *pair) for a in answers.T for pair in itertools.product(stumps, repeat=2)]
    gains = [search.treated(search.best(rewards, depth, budget)) for depth in (1, 2, 3)]
    for treated, options in zip(gains, (stumps, trees), strict=False):
        best = max(tree @ rewards for tree in options if tree.mean() <= budget)
        assert treated @ rewards == pytest.approx(best)
    assert gains[2].mean() <= budget and gains[2] @ rewards >= gains[1] @ rewards


def known(x, region, price):
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(t * x * (region == 1) + 0 * price, 1))


@pytest.fixture(scope="module")
def people():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=2000), "region": rng.choice(["e", "n", "w"], 2000)})
    table["price"] = rng.choice([0.2, 5.0], 2000)
    return table, cfpp.SCM(known).simulate(table, draws=100, chains=2, seed=0)


def test_a_policy_finds_the_units_that_gain_and_is_a_rule(people):
    table, world = people
    policy = estimands.policy(world, "t", "y", ["x", "region"], better="higher", cost=0.5)
    net = table["x"] * (table["region"] == "n") - 0.5
    assert (policy.treats.values == (net > 0)).mean() > 0.99
    assert_mean(policy.gain, net.clip(lower=0).mean(), within=0.01, bias=0.002)
    assert_always(world.do(t=policy)["t"][0, 0], policy.treats)
    assert "if region is n" in str(policy) and plots.policy(policy).get_title("left")
    without_east = cfpp.SCM(known).simulate(table.query("region != 'e'"), draws=1)
    with pytest.raises(QueryError, match="'region' had other labels"):
        without_east.do(t=policy)["t"]
    harm = estimands.policy(world, "t", "y", ["x", "region"], better="lower", budget=0.05)
    assert 0.04 < harm.share <= 0.05 and table["x"][harm.treats.values].max() < -1
    dear = estimands.policy(world, "t", "y", ["x", "region", "price"], "higher", "price", depth=3)
    assert table["price"][dear.treats.values].unique().tolist() == [0.2]
    with pytest.raises(QueryError, match="not known when the treatment is chosen"):
        estimands.policy(world, "t", "y", ["y"], "higher")
    with pytest.raises(QueryError, match="largest share"):
        estimands.policy(world, "t", "y", "x", "higher", budget=100)


def interactions(X):
    b = pyro.sample("b", dist.Normal(0, 5).expand([7]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(t * (b[0] + X @ b[1:]), 1))


def test_without_heterogeneity_targeting_does_not_look_real():
    """The plain posterior of the chosen tree's gain is above 0 in about half of such tables."""
    names, scores = list("uvwxzq"), []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame(rng.integers(0, 4, (400, 6)) - 1.5, columns=names)
        table = table.assign(t=rng.integers(0, 2, 400), y=rng.normal(size=400))
        fit = cfpp.SCM(interactions, {"X": names}).fit(
            table, "svi", 200, 1, seed=seed, progress=False
        )
        policy = estimands.policy(fit.abduct(), "t", "y", names, "higher")
        assert policy.gain_from_targeting.quantile(0.025) < 0
        scores.append(float(policy.gain.mean() / policy.gain.std()))
    assert abs(np.mean(scores)) < 3 / np.sqrt(len(scores))  # the true gain of any tree is 0


def loan(age):
    slope = pyro.sample("slope", dist.Normal(1, 0.1))
    with cfpp.units():
        income = pyro.sample("income", dist.Normal(age / 10, 1))
        savings = pyro.sample("savings", dist.Normal(slope * income, 1))
        score = pyro.sample("score", dist.Normal(income + savings, 0.5))
        pyro.deterministic("approved", score > 10)


APPLICANT = {"age": 30.0, "income": 3.0, "savings": 3.0, "score": 6.0}


def test_recourse_counts_what_follows_downstream():
    world = cfpp.SCM(loan).abduct(APPLICANT, draws=500, seed=0)
    actions, cost = {"income": (3, 9), "savings": (3, 9)}, {"income": 1, "savings": 1}
    options = estimands.recourse(world, "approved", 1, actions, cost=cost)
    assert [list(changes) for changes in options["changes"]] == [["income"], ["savings"]]
    sure_slope = np.quantile(world["slope"], 0.1)
    assert options["cost"].tolist() == pytest.approx([4 / (1 + sure_slope), 4], rel=0.01)
    reached = world.do(options["changes"][0])["approved"].mean()
    assert 0.9 <= options["probability"][0] == pytest.approx(float(reached))
    assert "income = 5." in plots.recourse(options).get_yticklabels()[0].get_text()
    assert estimands.recourse(world, "approved", 0, actions, cost=cost)["changes"].tolist() == [{}]
    both = estimands.recourse(
        world, "approved", 1, {"income": (3, 4), "savings": [5, 6.5]}, cost=cost
    )
    assert both["changes"][0] == pytest.approx({"income": 3.5, "savings": 6.5}, abs=0.01)


def test_without_recourse_it_gives_the_nearest_miss():
    world = cfpp.SCM(loan).abduct(APPLICANT, draws=500, seed=0)
    goal = pd.Interval(10, np.inf)
    options = estimands.recourse(world, "score", goal, {"income": (2, 4)}, cost={"income": 2})
    assert options.empty and "The nearest miss is income = 4, with 0.0%" in repr(options)
    assert options.attrs["nearest_miss"]["cost"] == 2
    assert "nearest miss" in plots.recourse(options).get_title()
    with pytest.raises(QueryError, match="no default cost"):
        estimands.recourse(world, "score", goal, {"income": (2, 4)})
    with pytest.raises(QueryError, match="Leave 'score' out"):
        estimands.recourse(world, "savings", goal, {"score": [7]}, cost={"score": 1})


def test_actions_offered_at_90_percent_succeed_that_often():
    def model(effort):
        with cfpp.units():
            luck = pyro.sample("luck", dist.Normal(0, 1))
            pyro.deterministic("passed", effort + luck > 1)

    world = cfpp.SCM(model).abduct(
        {"effort": [0.0, 0.7, -1.2], "passed": [0] * 3}, draws=20, seed=0
    )
    for unit, effort in enumerate([0.0, 0.7, -1.2]):
        best = estimands.recourse(world, "passed", 1, {"effort": (-2, 6)}, unit).iloc[0]
        exact = 1 - stats.norm.cdf(1 - best["changes"]["effort"]) / stats.norm.cdf(1 - effort)
        assert 0.9 <= exact < 0.93 and best["probability"] == pytest.approx(exact, abs=0.012)


def test_holding_a_side_effect_is_an_action():
    def model(x):
        with cfpp.units():
            side = pyro.sample("side", dist.Bernoulli(0.01 + 0.98 * x))
            pyro.deterministic("y", x * (1 - side))

    world = cfpp.SCM(model).abduct({"x": [0, 1], "side": [0, 1]}, draws=20, seed=0)
    options = estimands.recourse(world, "y", 1, {"x": [0, 1], "side": [0, 1]}, 0)
    assert options.to_dict("records") == [
        {"changes": {"x": 1, "side": 0}, "cost": 1, "probability": 1}
    ]
    with pytest.raises(QueryError, match="recoupled world"):
        estimands.attribute(world.recouple({"side": 0}, "x"), "y", 0)


def test_few_draws_of_the_parameters_leave_a_wider_margin():
    def model(x):
        slope = pyro.sample("slope", dist.Normal(1, 0.3))
        with cfpp.units():
            pyro.deterministic("y", slope * x)

    world = cfpp.SCM(model).simulate({"x": [1.0]}, draws=200, chains=1, seed=0)
    best = estimands.recourse(world, "y", pd.Interval(1, np.inf), {"x": (0, 5)}, 0, {"x": 1}).iloc[
        0
    ]
    assert best["probability"] == pytest.approx(0.935) and best["changes"]["x"] % 1


def test_treating_no_one_gains_nothing(people):
    policy = estimands.policy(people[1], "t", "y", "x", "higher", cost=10)
    assert policy.lines() == ["for everyone: t = 0"] and (policy.gain == 0).all()


def test_a_policy_on_groups_is_for_those_groups():
    def model(clinic, age):
        with cfpp.groups("clinic"):
            slope = pyro.sample("slope", dist.Normal(0, 2))
        with cfpp.units():
            t = pyro.sample("t", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(t * slope[clinic] + 0 * age, 1))

    rng, codes = np.random.default_rng(0), np.arange(600) % 6
    table = pd.DataFrame({"clinic": [*"abcdef"] * 100, "age": rng.uniform(20, 70, 600)})
    table["t"] = rng.integers(0, 2, 600)
    table["y"] = rng.normal(table["t"] * np.where(codes % 2, -2, 2))
    world = cfpp.SCM(model).fit(table, "svi", 100, 2, seed=0, progress=False).abduct()
    policy = estimands.policy(world, "t", "y", "clinic", "higher", depth=1)
    assert policy.lines()[0] == "if clinic is a or c or e: t = 1"
    assert abs(policy.gain.mean() - 1) < 3 * policy.gain.std() < 0.2
    by_age = estimands.policy(world, "t", "y", "age", "higher", budget=0.05)
    assert abs(by_age.gain.mean()) < 2.3 * by_age.share


def test_a_covariate_that_was_imputed_in_the_fit_can_be_a_feature():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=300), "t": rng.integers(0, 2, 300)})
    table["y"] = rng.normal(table["t"] * table["x"], 0.2)
    table.loc[:2, "x"] = np.nan
    fit = cfpp.SCM.from_formulas("y ~ t * x", table).fit(table, seed=0, progress=False)
    with pytest.raises(QueryError, match="dropna"):
        estimands.policy(fit.abduct(), "t", "y", "x", "higher")
    world = fit.abduct(table.dropna())
    policy = estimands.policy(world, "t", "y", "x", "higher", depth=1)
    assert (policy.treats.values == (table["x"].dropna() > 0)).mean() > 0.93
    assert_always(world.do(t=policy)["t"][0, 0], policy.treats)
