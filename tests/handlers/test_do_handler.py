"""`cfpp.do` under stock Pyro."""

import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import Predictive

import cfpp
from cfpp.errors import CfppError
from tests.helpers import assert_always, assert_moments

X = torch.tensor([1.0, 2.0, 3.0])


def model(x, t=None):
    with cfpp.units():
        pyro.sample("treated", dist.Bernoulli(0.5), obs=t)
        dose = pyro.sample("dose", dist.Normal(x, 1e-9))
        double = pyro.deterministic("double", 2 * dose)
        return pyro.sample("y", dist.Normal(double + (0 if t is None else t), 1e-9))


def test_function_decorator_and_context_manager():
    assert_always(cfpp.do(model, {"dose": 5})(X), [10] * 3, 1e-6)
    assert_always(cfpp.do({"double": 5})(model)(X), [5] * 3, 1e-6)
    with cfpp.do(data={"dose": lambda v: v["dose"] + 1}):
        assert_always(model(X), 2 * X + 2, 1e-6)
    assert_always(cfpp.do(model, {"x": 0})(X), [0] * 3, 1e-6)
    assert_always(cfpp.do(model, {"t": 1})(X, torch.zeros(3)), 2 * X + 1, 1e-6)


def test_the_trace_holds_the_set_value_and_no_density():
    trace = poutine.trace(cfpp.do(model, {"treated": 1, "dose": 5})).get_trace(X)
    trace.compute_log_prob()
    assert trace.nodes["dose"]["value"].tolist() == [5] * 3
    assert trace.nodes["dose"]["log_prob_sum"] == trace.nodes["treated"]["log_prob_sum"] == 0


def test_predictive_returns_a_stochastic_intervention():
    pyro.set_rng_seed(0)
    y = Predictive(cfpp.do(model, {"dose": dist.Normal(3.0, 1.0)}), num_samples=400)(X)["y"]
    assert_moments(y.T, 6, 2)


def test_the_later_intervention_wins_and_condition_does_not_undo_it():
    assert_always(cfpp.do(cfpp.do(model, {"dose": 1}), {"dose": 2})(X), [4] * 3, 1e-6)
    with cfpp.do({"dose": 1}), cfpp.do({"dose": 2}):
        assert_always(model(X), [4] * 3, 1e-6)
    seen = {"dose": X + 1}
    assert_always(poutine.condition(cfpp.do(model, {"dose": 1}), seen)(X), [2] * 3, 1e-6)
    assert_always(cfpp.do(poutine.condition(model, seen), {"dose": 1})(X), [2] * 3, 1e-6)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"Dose": 1}, "Did you mean 'dose'"),
        ({"treated": 7}, "support"),
        ({"dose": torch.ones(3, 1)}, r"shape \(3, 1\)"),
        ({"dose": lambda v: v["y"]}, "so far"),
    ],
)
def test_mistakes_are_refused(data, message):
    with pytest.raises(CfppError, match=message):
        cfpp.do(model, data)(X)


def test_a_site_that_other_lines_read_as_an_argument_is_refused():
    with pytest.raises(CfppError, match="Intervene on 't' instead"):
        cfpp.do(model, {"treated": 1})(X, torch.zeros(3))


def test_an_unsized_plate_does_not_share_one_draw():
    assert len(poutine.trace(model).get_trace(X).nodes["treated"]["value"]) == 3

    def closed():
        with cfpp.units():
            pyro.sample("y", dist.Normal(X + pyro.sample("u", dist.Normal(0, 1)), 1))

    with pytest.raises(CfppError, match=r"cfpp.units\(len"):
        closed()
