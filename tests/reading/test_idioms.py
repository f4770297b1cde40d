"""Ways of writing Pyro that published models use, each against its answer in closed form."""

import functools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine
from pyro.infer import SVI, Predictive, Trace_ELBO
from pyro.nn import PyroModule, PyroParam, PyroSample

import cfpp
from cfpp.errors import DataError, ModelError, QueryError
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments

FEW = {"draws": 5, "chains": 1, "seed": 0}
X, Y = np.array([-1.0, 0.5, 2.0, 3.0]), np.array([-1.5, 2.0, 3.0, 5.5])
TABLE = pd.DataFrame({"x": X, "y": Y})
# The slope's posterior, under a standard normal prior and standard normal noise.
MEAN, SD = X @ Y / (1 + X @ X), (1 + X @ X) ** -0.5


def assert_right_fit(fit, model, tmp_path, outcome="y"):
    assert_moments(fit.posterior["slope"], MEAN, SD)
    fit.save(tmp_path / "fit.nc")
    for world in fit.abduct(), cfpp.load(tmp_path / "fit.nc", model).abduct():
        last = world.do(slope=0)[outcome].isel(unit=-1, missing_dims="ignore")
        assert_always(last + fit.posterior["slope"] * X[-1], Y[-1])


def with_a_dict(study):
    slope = pyro.sample("slope", dist.Normal(0, 1))
    with pyro.plate("rows", len(study["x"])):
        pyro.sample("y", dist.Normal(slope * study["x"], study.get("sd", 1)), obs=study.get("y"))


@pytest.mark.parametrize("data", [TABLE.assign(notes="text"), {"study": {"x": X, "y": Y, "sd": 1}}])
def test_an_argument_that_is_a_dict_of_columns(data, tmp_path):
    fit = cfpp.SCM(with_a_dict).fit(data, **QUICK)
    assert_right_fit(fit, with_a_dict, tmp_path)
    assert_mean(fit.simulate({"x": [1.0, 1.0]}, seed=0)["y"].isel(unit=0), MEAN, within=0.1)


def test_a_dict_that_lacks_a_column_or_is_read_whole():
    with pytest.raises(DataError, match="no column 'x'"):
        cfpp.SCM(with_a_dict).fit(TABLE.rename(columns={"x": "dose"}))
    with pytest.raises(ModelError, match="Look each up by name"):
        cfpp.SCM(lambda study: study["x"] * len(study)).fit(TABLE)


class Patient(PyroModule):
    def __init__(self, prior=None):
        super().__init__()
        self.slope = PyroSample(prior or dist.Normal(0.0, 1.0))

    def forward(self):
        x = pyro.sample("x", dist.Normal(0.0, 3.0))
        luck = pyro.sample("luck", dist.Normal(0.0, 0.6))
        pyro.sample("y", dist.Normal(self.slope * x + luck, 0.8))


def test_a_module_for_one_unit_shares_its_priors(tmp_path):
    assert_right_fit(cfpp.SCM(Patient()).fit(TABLE, **QUICK), Patient(), tmp_path)


def test_a_prior_that_is_first_read_inside_the_units_and_the_way_forward():
    patient = Patient()

    def model():
        with cfpp.units():
            patient()

    class Study(Patient):
        def forward(self):
            self.slope  # noqa: B018
            with cfpp.units():
                super().forward()

    with pytest.raises(ModelError, match="first read inside the plate"):
        cfpp.SCM(model).fit(TABLE)
    with pytest.raises(ModelError, match="does not say whether all units share it"):
        cfpp.SCM(Patient(lambda self: dist.Normal(0.0, 1.0))).fit(TABLE)
    assert_moments(cfpp.SCM(Study()).fit(TABLE, **QUICK).posterior["slope"], MEAN, SD)


def row_by_row(x, y):
    slope = pyro.sample("slope", dist.Normal(0, 1))
    for i in pyro.plate("rows", len(x)):
        pyro.sample(f"y_{i}", dist.Normal(slope * x[i], 1), obs=y[i])


def test_a_site_for_each_row(tmp_path):
    fit = cfpp.SCM(row_by_row).fit(TABLE, **QUICK)
    assert_right_fit(fit, row_by_row, tmp_path, "y_3")
    assert_mean(fit.abduct().do(x=X + 1)["y_0"], Y[0] + MEAN, within=0.05)
    with pytest.raises(ModelError, match="limited to 500 rows"):
        cfpp.SCM(row_by_row).fit(TABLE.sample(501, replace=True, ignore_index=True, random_state=0))


def test_a_vector_that_is_transformed_onto_a_bounded_support():
    def model(x):
        with cfpp.units():
            base = dist.Normal(x[:, None] * torch.tensor([1.0, 2.0]), 1.0).to_event(1)
            pyro.sample("size", dist.TransformedDistribution(base, dist.transforms.ExpTransform()))

    world = cfpp.SCM(model).abduct({"x": np.zeros(3), "size": np.ones((3, 2))}, **FEW)
    assert_always(np.log(world.do(x=1)["size"]) - [1, 2], 0)


def test_a_mask_that_is_updated_in_place():
    def model(leaves):
        level = pyro.sample("level", dist.Normal(0, 1))
        with cfpp.units():
            present = torch.ones(len(leaves), dtype=torch.bool)
            for week in range(2):
                with poutine.mask(mask=present):
                    pyro.sample(f"y_{week}", dist.Normal(level, 1))
                present &= leaves > week

    table = pd.DataFrame({"leaves": [0, 1, 2], "y_0": [1.0, 2, 3], "y_1": [99.0, 4, 2]})
    assert_moments(cfpp.SCM(model).fit(table, **QUICK).posterior["level"], 12 / 6, 6**-0.5)


def test_a_multinomial_whose_total_is_in_the_data():
    def model(tilt, votes):
        shares = pyro.sample("shares", dist.Dirichlet(torch.ones(2)))
        tilted = shares.log() + tilt[:, None] * torch.tensor([1.0, 0.0])
        with cfpp.units():
            pyro.sample("tally", dist.Multinomial(logits=tilted, validate_args=False), obs=votes)

    fit = cfpp.SCM(model).fit({"tilt": [0.0, 0], "votes": np.array([[3, 1], [5, 2]])}, **QUICK)
    assert_mean(fit.posterior["shares"][..., 0], 9 / 13, within=0.03)
    assert_always(fit.abduct().do(tilt=50)["tally"] - [[4, 0], [7, 0]], 0)
    assert "log_likelihood" in fit.to_arviz()
    with pytest.raises(QueryError, match="comes from its observed counts"):
        fit.simulate()["tally"]


@pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")
@pytest.mark.parametrize("optimiser", [None, pyro.optim.Adam({"lr": 1e-4})])
def test_a_guide_with_a_wide_float32_network(optimiser):
    encoder = torch.nn.Linear(400, 2)
    weights = torch.nn.init.zeros_(encoder.weight).clone()

    def model(answers):
        with cfpp.units():
            skill = pyro.sample("skill", dist.Normal(0, 1))
            pyro.sample(
                "a", dist.Normal(skill[:, None].expand(-1, 400), 2).to_event(1), obs=answers
            )

    def guide(answers):
        loc, log_scale = pyro.module("encoder", encoder)(answers).unbind(-1)
        with cfpp.units():
            pyro.sample("skill", dist.Normal(loc, log_scale.exp()))

    options = {"guide": guide, "optimiser": optimiser, "max_steps": 500, "progress": False}
    fit = cfpp.SCM(model).fit({"answers": np.ones((20, 400))}, "svi", 100, 1, seed=0, **options)
    skill = fit.abduct()["skill"]  # exactly N(100 / 101, 1 / 101); untrained, it is near N(0, 1)
    assert float(skill.mean()) == pytest.approx(100 / 101, abs=0.05)
    assert float(skill.std()) == pytest.approx(101**-0.5, rel=0.2)
    assert torch.equal(encoder.weight, weights)


@pytest.mark.parametrize("local", [False, True])
def test_a_constrained_parameter_of_a_module(local):
    class Spread(PyroModule):
        def __init__(self):
            super().__init__()
            self.sd = PyroParam(torch.tensor(1.0), constraint=dist.constraints.positive)

        def forward(self):
            with cfpp.units():
                pyro.sample("y", dist.Normal(0, self.sd))

    with pyro.settings.context(module_local_params=local):
        fit = cfpp.SCM(Spread()).fit(TABLE, "svi", **QUICK)
        assert pyro.settings.get("module_local_params") == local
    assert fit.params["sd"] == pytest.approx(np.sqrt(np.mean(Y**2)), rel=0.01)


def test_a_twin_world_of_a_model_that_is_given_its_size():
    seen = {"x": torch.tensor(X), "y": torch.tensor(Y)}
    twin = cfpp.twin_world(pyro.condition(given_its_size, seen), do={"x": 1.0})
    changed = Predictive(twin, {"slope": torch.tensor([2.0])})(4)["y_cf"]
    np.testing.assert_allclose(changed.flatten(), Y + 2 * (1 - X))


def test_a_twin_world_guide_meets_float32_data():
    def model(x, y):
        slope = pyro.sample("slope", dist.Normal(torch.zeros(1), 1.0).to_event(1))
        with pyro.plate("rows", len(x)):
            pyro.sample("y", dist.Normal(x @ slope, 1.0), obs=y)

    data = torch.tensor(X[:, None]).float(), torch.tensor(Y).float()
    guide = cfpp.TwinWorldGuide(twin := cfpp.twin_world(model, do={"x": torch.zeros(1)}))
    with pyro.get_param_store().scope():
        pyro.set_rng_seed(0)
        SVI(twin, guide, pyro.optim.Adam({"lr": 0.001}), Trace_ELBO()).step(*data)
        draws = Predictive(twin, guide=guide, num_samples=200)(*data)["y_cf"].reshape(200, 4)
    error = X[-1] * SD / np.sqrt(200)
    assert float(draws[:, -1].mean()) == pytest.approx(Y[-1] - MEAN * X[-1], abs=4 * error)


def overwriting(x):
    growth = pyro.sample("slope", dist.Normal(0, 1)).mul(x).exp()
    growth *= 2  # which autograd had kept, for the slope of `exp`
    with cfpp.units():
        pyro.sample("y", dist.Normal((growth / 2).log(), 1))


def through_numpy(x):
    slope = pyro.sample("slope", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(np.log(np.exp(slope)) * x, 1))


@pytest.mark.filterwarnings("ignore::cfpp.errors.SlowPathWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize("model", [overwriting, through_numpy])
def test_code_that_autograd_would_refuse(model):
    fit = cfpp.SCM(model).fit(TABLE, "svi", 1000, 1, seed=0, progress=False)
    assert_moments(fit.posterior["slope"], MEAN, SD, bias=0.05)


def test_what_is_only_returned_and_the_way_forward():
    def model(name):
        return lambda: name(2 * pyro.sample("u", dist.Normal(0, 1)))

    with pytest.raises(ValueError, match="only returns is not a variable"):
        cfpp.SCM(model(lambda y: y)).abduct({"y": 2.0})
    named = model(lambda y: pyro.deterministic("y", y))
    assert_always(cfpp.SCM(named).abduct({"y": 2.0}, **FEW)["u"], 1)


def test_a_hidden_markov_family_shows_the_rewrite():
    def model(x, y):
        step, eye = dist.Normal(torch.zeros(1), 1).to_event(1), torch.eye(1)
        with cfpp.units():
            seen = dist.Normal(x[:, None, None], 1).to_event(1)
            pyro.sample("y", dist.GaussianHMM(step, eye, step, eye, seen, duration=3), obs=y)

    world = cfpp.SCM(model).abduct({"x": X, "y": np.zeros((4, 3, 1))}, **FEW)
    with pytest.raises(ValueError, match="Write the steps as sites"):
        world.do(x=0)["y"]


def given_its_size(count):
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    with pyro.plate("rows", count):
        pyro.sample("y", dist.Normal(slope * pyro.sample("x", dist.Normal(0.0, 3.0)), 1.0))


def test_a_fit_of_a_model_that_is_given_its_size():
    conditioned = pyro.condition(given_its_size, {"x": torch.tensor(X), "y": torch.tensor(Y)})
    for model, data in [
        (conditioned, {"count": 4}),
        (functools.partial(conditioned, 4), {}),
        (given_its_size, {"count": 4, **TABLE}),
    ]:
        assert_moments(cfpp.SCM(model).fit(data, **QUICK).posterior["slope"], MEAN, SD)
    with pytest.raises(DataError, match="'count' is the size of a plate"):
        cfpp.SCM(given_its_size).fit(TABLE)


def test_a_list_of_scalar_tensors():
    data = {"x": list(torch.tensor(X)), "y": list(torch.tensor(Y))}
    assert_moments(cfpp.SCM(row_by_row).fit(data, **QUICK).posterior["slope"], MEAN, SD)
