"""Each picture draws the numbers that it is given, under the user's own words."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from cfpp import estimands, plots
from cfpp.errors import QueryError
from tests.estimands.test_estimands import BINARY, compliance, simulate
from tests.worlds.test_known_answers import mediated

PAY = r"pay in $ (net of $\nothing$)"


@pytest.fixture(autouse=True)
def _rendered():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()  # fails if a user's words are read as mathematics
    plt.close("all")


@pytest.fixture(scope="module")
def world():
    def model(x):
        with cfpp.units():
            pyro.sample(PAY, dist.Normal(pyro.sample("t", dist.Bernoulli(0.5)) * x, 1))

    table = pd.DataFrame({"x": np.arange(40.0), "t": ["_off", "on"] * 20, PAY: 1.0})
    return cfpp.SCM(model).abduct(table, draws=50, seed=0)


def words(labels):
    return [label.get_text().replace(r"\$", "$") for label in labels]


def test_one_unit(world):
    ax = plots.unit(world.do(t="on"), PAY, 4)
    assert [line.get_xdata()[0] for line in ax.lines] == [1, 5]
    assert words([ax.xaxis.label, *ax.get_legend().texts]) == [PAY, "factual", "counterfactual"]
    (ends,) = ax.collections[0].get_segments()  # with independent noise it is N(4, 1)
    np.testing.assert_allclose(ends[:, 0], [4 - 1.645, 4 + 1.645], atol=4.5 * 2.11 / 200**0.5)
    assert ax.get_xlim()[1] > ends[1, 0] and "independent noise" in ax.texts[0].get_text()
    assert words(plots.unit(world.do(t="on"), "t", 4).get_xticklabels()) == ["_off", "on"]
    with pytest.raises(QueryError, match="no unit 99"):
        plots.unit(world, PAY, 99)


def test_forest_and_caterpillar(world):
    forest = plots.effects(cfpp.effect(world, "t", PAY, ("_off", "on"), by="t", target="sample"))
    np.testing.assert_allclose(forest.lines[0].get_xdata(), [19, 20])
    assert words(forest.get_yticklabels()) == ["_off", "on"]
    caterpillar = plots.effects(estimands.unit_effects(world, "t", PAY, ("on", "_off")))
    np.testing.assert_allclose(caterpillar.lines[0].get_ydata(), np.arange(-39, 1), atol=1e-9)


def test_curves(world):
    ax = plots.curve({"_one": estimands.response(world.do(t="on"), "x", PAY, [0, 1, 5], unit=2)})
    np.testing.assert_allclose(ax.lines[0].get_xydata(), [[0, 1], [1, 2], [5, 6]])
    assert words([ax.xaxis.label, ax.yaxis.label, *ax.get_legend().texts]) == ["x", PAY, "_one"]
    swept = plots.coupling(simulate(BINARY, 200), lambda w: cfpp.causation(w, "t", "y"), "y", "t")
    np.testing.assert_allclose(
        plt.gca().lines[0].get_ydata(), swept["necessity"].mean(["chain", "draw"])
    )


def test_strata_mediation_and_bounds():
    _, right = plots.strata(cfpp.principal_strata(simulate(compliance, 200), "z", "d", "y"))
    assert words(right.get_yticklabels())[-1] == "defier (empty)"
    found = cfpp.mediation(simulate(mediated, 200), "t", "m", "y")
    np.testing.assert_allclose(
        plots.mediation(found).lines[0].get_xdata(), found.mean().to_dataarray()
    )
    ax = plots.bounds(cfpp.bounds.effect({"t": [0, 1, 1, 1], "y": [0, 1, 1, 0]}, "t", "y", draws=0))
    np.testing.assert_allclose(ax.lines[1].get_xdata(), [-0.25, 0.75])


def test_the_what_if_widget():
    def model(dose):
        with cfpp.units():
            pyro.sample("y", dist.Normal(2 * dose, 1))

    table = pd.DataFrame({"dose": [1, 3], "y": [2.5, 4.0]}, ["<b>ann</b>", "$bob$"])
    world = cfpp.SCM(model).abduct(table, draws=10, seed=0)
    unit, slider, words, picture = cfpp.plots.what_if(world, "dose", "y", [0, 1, 2, 5]).children
    first = picture.value
    assert words.value == "With dose = 0, y would have been 0.5. In fact y was 2.5."
    unit.label, slider.label = "$bob$", "5"
    assert words.value == "With dose = 5, y would have been 8.0. In fact y was 4."
    assert picture.value != first


def test_the_widget_names_the_event_and_claims_no_unseen_fact():
    def model(dose):
        with cfpp.units():
            pyro.sample("y", dist.Bernoulli(0.5 * dose))

    table = pd.DataFrame({"dose": [1, 1, 2], "y": [None, "died", "lived"]})
    world = cfpp.SCM(model).abduct(table, draws=10, seed=0).do(dose=0)
    unit, _, words, _ = cfpp.plots.what_if(world, "dose", "y", [0, 2], event="lived").children
    assert words.value.endswith(
        "that y is lived would have been 0.00. In fact y was not known exactly."
    )
    unit.value = 2
    assert words.value.endswith("In fact y was lived.")


@pytest.mark.parametrize(("levels", "what"), [([0, 1], "the chance that y is 1"), ([1, 2], "y")])
def test_the_widget_speaks_of_a_chance_only_for_a_0_1_outcome(levels, what):
    def model():
        pyro.sample("y", dist.Bernoulli(0.2 + 0.2 * pyro.sample("t", dist.Bernoulli(0.5))))

    table = pd.DataFrame({"t": [1, 0], "y": pd.Categorical(levels[::-1])})
    words = cfpp.plots.what_if(cfpp.SCM(model).abduct(table, draws=10), "t", "y").children[2]
    assert words.value.startswith(f"With t = 0, {what} would have been")
