"""A small question that is asked again is answered from a trace, with the very same numbers."""

import itertools
import pickle

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr

import cfpp
from cfpp.errors import QueryError
from cfpp.runtime import compiled_batcher
from cfpp.worlds import replay


def model(x):
    b = pyro.sample("b", dist.Normal(1, 0.2))
    with cfpp.units():
        dose = pyro.sample("dose", dist.Normal(x + 3, 0.3))
        visits = pyro.sample("visits", dist.Poisson(b.exp() * dose))
        pyro.sample("y", dist.StudentT(5.0, torch.tanh(dose * b) + visits, 1.0))


def new_world():
    return cfpp.SCM(model).simulate({"x": np.linspace(0, 1, 5)}, draws=20, seed=0)


@pytest.fixture
def runs(monkeypatch):
    """An item for each time that the model is replayed."""
    counted, three_steps = [], replay.three_steps
    monkeypatch.setattr(replay, "three_steps", lambda *a: counted.append(1) or three_steps(*a))
    return counted


def test_later_answers_run_no_model_and_equal_first_ones(runs):
    world, doses = new_world(), [1.0, 2.0, 2.5, 0.3, 7.0, 1.0]
    answers = [world.do(dose=dose).unit(2, "y") for dose in doses]
    assert len(runs) == 3
    for dose, answer in zip(doses, answers, strict=True):
        xr.testing.assert_identical(answer, new_world().do(dose=dose).unit(2, "y"))


def test_another_question_never_gets_this_ones_answer():
    world = new_world()
    questions = [
        lambda w: w.do(dose=4.0).unit(3, "y"),
        lambda w: w.do(dose=4.0).unit(2, "visits"),
        lambda w: w.do(x=4.0).unit(2, "y"),
        lambda w: w.do(dose=4.0, visits=0).unit(2, "y"),
        lambda w: w.do(dose=4.0, b=0.5).unit(2, "y"),
        lambda w: w.do(dose=np.arange(1.0, 6)).unit(2, "y"),
        lambda w: w.do(dose=lambda v: v["dose"] + 1).unit(2, "y"),
    ]
    for question in questions:
        for dose in 1.0, 2.0, 3.0:
            world.do(dose=dose).unit(2, "y")
        xr.testing.assert_identical(question(world), question(new_world()))


def test_a_fault_is_still_named_and_the_world_can_be_sent_away():
    world = new_world()
    for dose in 1.0, 2.0, 3.0:
        world.do(dose=dose).unit(2, "y")
    with pytest.raises(QueryError, match=r"'visits'.*invalid parameter"):
        world.do(dose=-1.0).unit(2, "y")
    assert not pickle.loads(pickle.dumps(world.state.abduction.repeated_questions))._values


def test_a_value_that_python_reads_is_not_frozen():
    def stepped(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(x + (10 if x.max() > 5 else 0), 1.0))

    world = cfpp.SCM(stepped).abduct({"x": np.zeros(1), "y": np.zeros(1)}, draws=5, seed=0)
    answers = [float(world.do(x=x)["y"].mean()) for x in (1.0, 2.0, 3.0, 4.0, 6.0)]
    assert answers == [1, 2, 3, 4, 16]


def test_a_size_that_python_reads_is_not_frozen():
    def crowding(x):
        count = len(x[x > 0.5])
        with cfpp.units():
            pyro.sample("y", dist.Normal(x + count, 1.0))

    scm = cfpp.SCM(crowding, interference=True)
    world = scm.abduct({"x": np.zeros(4), "y": np.zeros(4)}, draws=5, seed=0)
    answers = [float(world.do(x=x)["y"].mean()) for x in (0.1, 0.2, 0.3, 0.4, 0.75)]
    assert answers == pytest.approx([0.1, 0.2, 0.3, 0.4, 4.75])


def test_a_coupling_that_leaves_torch_is_not_frozen():
    class Stepped(cfpp.noise.Noise):
        def to_value(self, d, z):
            return torch.as_tensor(np.floor(d.loc.numpy())) + z

        def to_noise(self, d, value, fresh):
            return value - d.loc.floor()

    def plain(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(x.floor() + 0 * x, 1.0))

    scm = cfpp.SCM(plain, noise={"y": Stepped()})
    world = scm.abduct({"x": np.zeros(2), "y": np.zeros(2)}, draws=1, chains=1, seed=0)
    assert [float(world.do(x=x)["y"].mean()) for x in (2.1, 2.2, 2.3, 9.0)] == [2, 2, 2, 9]


def test_a_large_question_is_compiled_once_for_all_values_and_units(monkeypatch):
    def curved(x):
        with cfpp.units():
            t = pyro.sample("t", dist.Normal(x, 1))
            pyro.sample("y", dist.Normal(t * x.exp(), 1))

    made, compile_code = [], compiled_batcher.Compiled
    monkeypatch.setattr(replay, "_WORTH_COMPILING", 0)
    monkeypatch.setattr(compiled_batcher, "Compiled", lambda *a: made.append(a) or compile_code(*a))
    rng = np.random.default_rng(0)
    tables = [dict(zip("xty", rng.normal(size=(3, 40)), strict=True)) for _ in range(2)]
    fit = cfpp.SCM(curved).fit(tables[0], draws=5, progress=False)
    for table, t in itertools.product(tables, (0.0, 2.0)):
        exact = table["y"] + (t - table["t"]) * np.exp(table["x"])
        np.testing.assert_allclose(fit.abduct(table, seed=0).do(t=t)["y"][0, 0], exact)
    assert len(made) == 1
    # With no outcome the noise is drawn, so neither the code above nor another seed's will serve.
    unseen = {name: tables[0][name] for name in "xt"}
    first, second = (fit.abduct(unseen, seed=seed).do(t=0.0)["y"] for seed in (0, 1))
    assert len(made) == 3 and (first != second).all()
