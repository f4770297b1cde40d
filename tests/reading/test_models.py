"""Models as people already write them."""

import math

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import cfpp
from cfpp.errors import DataError, ModelError, NoiseError, QueryError, SlowPathWarning
from tests.helpers import assert_always, assert_mean, assert_moments, trial

DF = trial(40)
FEW = {"draws": 6, "chains": 1, "seed": 0}
N = len(DF)
X32 = torch.tensor(DF["x"].to_numpy()).float()
W32 = torch.tensor([1.0, 2.0])
NET = torch.nn.Linear(2, 1).requires_grad_(False)
NET.weight.copy_(W32[None])


def own_plate(x, t=None, y=None):
    with pyro.plate("data", len(x)):
        t = pyro.sample("t", dist.Bernoulli(logits=x), obs=t)
        pyro.sample("y", dist.Normal(x + 2 * t, 1), obs=y)


def no_plate(x, t, y):
    pyro.sample("t", dist.Bernoulli(0.5), obs=t)
    pyro.sample("obs", dist.Normal(x + 2 * t, 1), obs=y)


def by_name_no_plate(x):
    t = pyro.sample("t", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(x + 2 * t, 1))


def outcome_first(x, t, y):
    mean = x + 2 * t
    with pyro.plate("data", x.shape[0]):
        pyro.sample("likelihood", dist.Normal(mean, 1), obs=y)
        pyro.sample("assignment", dist.Bernoulli(logits=x), obs=t.float())


def float32_constants(x, t):
    with cfpp.units():
        pyro.sample("y", dist.Normal(torch.stack([x, t], -1).float() @ W32, torch.ones(1)))


def frozen_module(x, t):
    with cfpp.units():
        pyro.sample("y", dist.Normal(NET(torch.stack([x, t], -1)).squeeze(), 1))


def index_and_mask(x, t):
    with cfpp.units():
        pyro.sample("y", dist.Normal(torch.where(t == 1, x + 1, x) + W32[t], 1))


def boolean_use(x, t):
    with cfpp.units():
        pyro.sample("y", dist.Normal(torch.where(t, x + 2, x), 1))


def in_place(x, t):
    x += 2 * t
    mean = torch.zeros(len(x))
    mean[:] = x
    with cfpp.units():
        pyro.sample("y", dist.Normal(mean, 1))


def branching(x, t):
    with cfpp.units():
        pyro.sample("y", dist.Normal(x + 2, 1) if t == 1 else dist.Normal(x, 1))


def through_numpy(x, t):
    with cfpp.units():
        pyro.sample("y", dist.Normal(x + torch.from_numpy(2 * t.numpy()), 1))


def written_size(t):
    with pyro.plate("data", N):
        pyro.sample("y", dist.Normal(X32 + 2 * t, 1))


def written_size_no_arguments():
    with pyro.plate("data", N):
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(X32 + 2 * t, 1))


def plate_indices(x, t, y):
    with pyro.plate("data", len(y)) as i:
        pyro.sample("y", dist.Normal(x[i] + 2 * t[i], 1), obs=y[i])


def rows_as_event(x, t, y):
    pyro.sample("y", dist.Normal(x + 2 * t, 1).to_event(1), obs=y)


def column_vectors(x, t, y):
    with pyro.plate("data", len(x), dim=-2):
        pyro.sample("y", dist.Normal((x + 2 * t)[:, None], 1), obs=y[:, None])


def with_assert(x, t, y, link="identity", weights=None):
    assert (y < 1e6).all() and link == "identity" and weights is None
    with cfpp.units():
        pyro.sample("y", dist.Normal(x + 2 * t, torch.ones_like(y)), obs=y)


def textbook():
    x, t = pyro.sample("x", dist.Normal(0, 1)), pyro.sample("t", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(torch.tensor([x, t]) @ W32, 1))


def textbook_with_python():
    x, t = pyro.sample("x", dist.Normal(0, 1)), pyro.sample("t", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(math.sinh(math.asinh(x)) + (2 if t.item() else 0), 1))


class AsModule(pyro.nn.PyroModule):
    def forward(self, x, t, y=None):
        with pyro.plate("data", len(x)):
            return pyro.sample("obs", dist.Normal(x + 2 * t, 1), obs=y)


STYLES = [
    *(own_plate, no_plate, by_name_no_plate, outcome_first, float32_constants, frozen_module),
    *(index_and_mask, boolean_use, in_place, branching, through_numpy, written_size),
    *(written_size_no_arguments, plate_indices, rows_as_event, column_vectors, with_assert),
    *(textbook, textbook_with_python, AsModule(), poutine.scale(own_plate, scale=1.0)),
]


@pytest.mark.parametrize("model", STYLES, ids=lambda m: getattr(m, "__name__", type(m).__name__))
def test_every_style_gives_the_same_counterfactual(model):
    table = DF.copy()
    world = cfpp.SCM(model).abduct(table, **FEW)
    exact = (DF["y"] + 2 * (1 - DF["t"])).to_numpy()
    assert_always(world.do(t=1)["y"].values.reshape(6, N) - exact, 0, 1e-12)
    # A treatment that differs between draws has to be batched.
    other = world.do(t=dist.Bernoulli(0.5))
    assert_always(
        other["y"].values.reshape(6, N) - 2 * other["t"].values[0] - (exact - 2), 0, 1e-12
    )
    assert (world["y"].values.reshape(6, N) == DF["y"].to_numpy()).all()
    pd.testing.assert_frame_equal(table, DF)


def test_a_chain_read_through_arguments():
    def model(t, m, y):
        with pyro.plate("data", len(t)):
            pyro.sample("y_obs", dist.Normal(3 * m, 1), obs=y)
            pyro.sample("m_obs", dist.Normal(2 * t, 1), obs=m)
            pyro.sample("t_obs", dist.Normal(0, 1), obs=t)

    world = cfpp.SCM(model).abduct({"t": [0, 1], "m": [1, 1], "y": [5, 7]}, **FEW)
    for shifted in (world.do(t=lambda v: v["t"] + 1), world.do(t_obs=[1, 2])):
        assert_always(shifted["y"] - world["y_obs"], 6)
    assert_moments(cfpp.SCM(model).simulate(1, seed=0)["y"][..., 0], 0, np.sqrt(36 + 9 + 1))


def test_matrix_columns_and_groups():
    def model(X, group):
        beta = pyro.sample("beta", dist.Normal(0, 1).expand([2]).to_event(1))
        with pyro.plate("groups", len(torch.unique(group))):
            a = pyro.sample("a", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(X @ beta + a[group], 1))

    table = DF.assign(group=np.resize(["north", "south", "east"], N))
    world = cfpp.SCM(model, columns={"X": ["x", "t"]}).simulate(table, **FEW)
    assert_always(world.do(t=1)["y"] - world.do(t=0)["y"] - world["beta"].isel(beta_dim_0=1), 0)
    moved = world.do(group="north")["y"] - world.do(group="east")["y"]
    assert_always(moved - world["a"].sel(groups="north") + world["a"].sel(groups="east"), 0)
    assert_always(world.do(X=[1, 5]).do(x=2)["X"], np.broadcast_to([2, 5], (1, 6, N, 2)))
    assert world["X"]["X_dim_0"].values.tolist() == ["x", "t"]
    assert_always(world["t"] - DF["t"].to_numpy(), 0)


def test_inner_plates_and_event_dimensions():
    def model(x):
        with cfpp.units():
            with pyro.plate("visit", 3):
                y = pyro.sample("y", dist.Normal(x * torch.arange(3.0)[:, None], 1))
            mean = torch.stack([y.sum(0), x], -1)
            pyro.sample("z", dist.MultivariateNormal(mean, torch.tensor([[1, 0.5], [0.5, 1]])))

    scm = cfpp.SCM(model, columns={"y": ["y0", "y1", "y2"], "z": ["za", "zb"]})
    table = scm.simulate(DF, **FEW).to_frame()
    world = scm.abduct(table, **FEW)
    moved = world.do(x=table["x"] + 1)
    assert moved["y"].dims == ("chain", "draw", "unit", "visit")
    assert_always(moved["y"] - world["y"] - np.arange(3), 0)
    assert_always(moved["z"] - world["z"] - np.array([3, 1]), 0)
    assert_always(world.do(y1=0)["za"] - (table["za"] - table["y1"]).to_numpy(), 0)


def test_a_cluster_is_a_unit():
    def couple():
        with cfpp.units():
            t = pyro.sample("t", dist.Bernoulli(0.5).expand([2]).to_event(1))
            pyro.sample("y", dist.Normal(2 * t + t.flip(-1), 1).to_event(1))

    world = cfpp.SCM(couple).abduct({"t": [[0, 0], [0, 1]], "y": [[1, 1], [2, 2]]}, **FEW)
    assert_always(world.do(t=[1, 0])["y"][0, 0], [[3, 2], [3, 1]])


def test_one_unit_with_a_vector_argument():
    def model(doses):
        total = 0.0
        for k, dose in enumerate(doses):
            total = pyro.sample(f"y{k}", dist.Normal(0.5 * total + dose, 1))

    world = cfpp.SCM(model).abduct({"doses": [0, 0], "y0": 0, "y1": 0}, **FEW).do(doses=[1, 1])
    assert_always(world["y0"], 1)
    assert_always(world["y1"], 1.5)


def test_a_default_is_kept_and_can_be_set():
    def model(dose=2.0):
        pyro.sample("y", dist.Normal(3 * dose, 1))

    world = cfpp.SCM(model).abduct({"y": 7}, **FEW)
    assert_always(world["dose"], 2)
    assert_always(world.do(dose=2.5)["y"], 8.5)


def test_an_integer_parent_does_not_truncate_a_scale():
    def model():
        c = pyro.sample("c", dist.Categorical(torch.ones(3)))
        pyro.sample("y", dist.Normal(c, 2.5))

    assert_always(cfpp.SCM(model).abduct({"c": 1, "y": 6}, **FEW).noise("y"), 2)


def test_a_branch_not_taken_is_still_a_cause():
    def model():
        x, w = pyro.sample("x", dist.Normal(0, 1)), pyro.sample("w", dist.Normal(0, 1))
        pyro.sample("y", dist.Normal(w if x > 50 else 0.0, 1))

    world = cfpp.SCM(model).abduct({"x": 60, "w": 1, "y": 1.5}, **FEW)
    assert_always(world.do(w=3)["y"], 3.5)
    assert_always(world.do(x=0)["y"], 0.5)


def test_the_slow_path_says_why():
    def model():
        x = pyro.sample("x", dist.Normal(0, 1))
        pyro.sample("y", dist.Delta(torch.tensor(math.exp(x.item()))))

    world = cfpp.SCM(model).simulate(1, draws=600, chains=1, seed=0)
    with pytest.warns(SlowPathWarning, match="Python reads a value"):
        assert_always(np.log(world["y"]) - world["x"], 0)


def test_masked_cells_are_filler():
    def model(works, wage):
        with cfpp.units(), poutine.mask(mask=works.bool()):
            pyro.sample("wage", dist.LogNormal(works, 1), obs=wage)

    world = cfpp.SCM(model).abduct({"works": [0, 1], "wage": [0, 3]}, seed=0)
    assert_always(world["wage"] - [0, 3], 0)
    assert_moments(np.log(world.do(works=1)["wage"].sel(unit=0)), 1, 1)
    assert_always(world.do(works=1)["wage"].sel(unit=1), 3)


def centred(x):
    with cfpp.units():
        pyro.sample("y", dist.Normal(x - x.mean(), 1))


def rows(expression):
    def model(x):
        with cfpp.units():
            t = pyro.sample("t", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(expression(x, t), 1))

    return model


EDGE = torch.zeros(N, N)
EDGE[17, 33] = 1


@pytest.mark.parametrize(
    "expression",
    [
        lambda x, t: x - x.mean(),
        lambda x, t: x / x.max(),
        lambda x, t: x - x.min().item(),
        lambda x, t: t.mean() + x,
        lambda x, t: t.roll(1),
        lambda x, t: x.cumsum(0),
        lambda x, t: EDGE @ t,
    ],
)
def test_rows_that_reach_other_rows_are_refused(expression):
    with pytest.raises(ModelError, match=r"outside the model.*interference=True"):
        cfpp.SCM(rows(expression)).abduct(DF)


def test_centring_is_refused_for_one_unit_too():
    with pytest.raises(ModelError, match="outside the model"):
        cfpp.SCM(centred).abduct({"x": 1, "y": 2})


def test_a_prior_made_from_the_rows_is_refused():
    def model(x):
        b = pyro.sample("b", dist.Normal(0, x.std()))
        with cfpp.units():
            pyro.sample("y", dist.Normal(b * x, 1))

    with pytest.raises(ModelError, match="prior of 'b'"):
        cfpp.SCM(model).abduct(DF)


def test_declared_interference_spills_over():
    world = cfpp.SCM(rows(lambda x, t: 2 * t + t.roll(1)), interference=True).abduct(DF, **FEW)
    flipped = DF["t"].where(DF.index != 5, 1 - DF["t"])
    change = (world.do(t=flipped)["y"] - world["y"]).values[0, 0] * (flipped[5] - DF["t"][5])
    assert_always(change, 2.0 * (DF.index == 5) + (DF.index == 6))
    assert cfpp.effect(world, "t", "y").attrs["target"] == "sample"


def test_a_pooled_summary_sees_every_row(monkeypatch):
    def model(x):
        with cfpp.units():
            y = pyro.sample("y", dist.Normal(x, 1))
        pyro.deterministic("total", y.sum())

    monkeypatch.setattr("cfpp.runtime.tiles.TILE", 16)
    world = cfpp.SCM(model).abduct(DF, **FEW).do(x=0)
    assert_always(world["total"], (DF["y"] - DF["x"]).sum())


def test_a_transformed_observation():
    def model(t, y, z, stale=False):
        with cfpp.units():
            log_y = pyro.sample("log_y", dist.Normal(t, 1), obs=y.log())
            pyro.sample("z", dist.Normal(y if stale else log_y, 1), obs=z)

    data = {"t": [0, 0], "y": [1, np.e], "z": [5, 5]}
    world = cfpp.SCM(model).abduct(data, **FEW)
    assert_always(world.do(t=1)["log_y"] - [1, 2], 0)
    assert_always(world.do(t=1)["z"], 6)
    with pytest.raises(QueryError, match="Read 'log_y' instead"):
        world.do(t=1)["y"]
    with pytest.raises(QueryError, match="Intervene on that site"):
        world.do(y=2)
    with pytest.raises(QueryError, match="'z' reads its factual value"):
        cfpp.SCM(model).abduct(data | {"stale": True}, **FEW).do(t=1)


def test_one_matrix_for_covariates_and_outcome():
    def model(data):
        with cfpp.units():
            pyro.sample("outcome", dist.Normal(2 * data[:, 0], 1), obs=data[:, 1])

    world = cfpp.SCM(model, columns={"data": ["t", "y"]}).abduct(DF, **FEW)
    assert_always(world.do(t=1)["outcome"] - (DF["y"] + 2 * (1 - DF["t"])).to_numpy(), 0)


def test_a_reached_factor_is_refused():
    def model(x, t, y):
        with cfpp.units():
            pyro.sample("x", dist.Normal(0, 1), obs=x)
            pyro.factor("score", -((y - t) ** 2))

    world = cfpp.SCM(model).abduct(DF, **FEW)
    assert_always(world.do(x=1)["x"], 1)
    with pytest.raises(QueryError, match="factor 'score'"):
        world.do(t=1)


@pytest.mark.parametrize(
    ("made", "name"),
    [(DF["x"] ** 2, "x"), ((DF["x"] - 3) ** 2 / 100, "x"), (DF["x"] * DF["t"], "t")],
)
def test_a_precomputed_square_or_product_is_not_left_stale(made, name):
    def model(x, t, extra):
        with cfpp.units():
            pyro.sample("y", dist.Normal(x + t + extra, 1))

    world = cfpp.SCM(model).abduct(DF.assign(extra=made), **FEW)
    with pytest.raises(QueryError, match=f"'extra' is .* '{name}'.*inside the model"):
        world.do({name: 1})
    assert_always(world.do({name: 1, "extra": 0})["extra"], 0)


def test_unknown_noise_matters_only_when_reached():
    def model():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        angle = pyro.sample("angle", dist.VonMises(t, 2.0))
        pyro.sample("y", dist.Normal(angle, 1))

    world = cfpp.SCM(model).abduct({"t": 0, "angle": 0.5, "y": 1}, **FEW)
    assert_always(world.do(angle=1.5)["y"], 2)
    with pytest.raises(NoiseError, match=r"reaches 'angle'.*noise="):
        world.do(t=1)["y"]
    drawn = cfpp.SCM(model).abduct({"t": 0}, draws=100, seed=0)
    assert_mean(np.cos(drawn["angle"]), 0.697775, within=0.2)
    assert (drawn["angle"] == drawn.do(y=0)["angle"]).all()


def test_a_coupling_of_ones_own():
    class Mirrored(cfpp.noise.Noise):
        def to_value(self, dist, noise):
            return dist.loc + torch.where(dist.loc > 0, -noise, noise)

        def to_noise(self, dist, value, fresh):
            return torch.where(dist.loc > 0, dist.loc - value, value - dist.loc)

    world = cfpp.SCM(rows(lambda x, t: t), noise={"y": Mirrored()}).abduct({"x": 0, "t": 0, "y": 3})
    assert_always(world.do(t=1)["y"], -2)


def hidden_noise(x):
    with cfpp.units():
        pyro.sample("y", dist.Normal(x + torch.randn(len(x)), 1))


def sometimes():
    if pyro.sample("t", dist.Bernoulli(0.5)):
        pyro.sample("y", dist.Normal(0, 1))


def own_cause(y):
    with cfpp.units():
        pyro.sample("y", dist.Normal(0.5 * y, 1), obs=y)


def subsampled(x):
    with pyro.plate("data", len(x), subsample_size=5) as i:
        pyro.sample("y", dist.Normal(x[i], 1))


def wrong_size():
    with pyro.plate("data", 100):
        pyro.sample("y", dist.Normal(0, 1))


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (hidden_noise, "draws random numbers"),
        (sometimes, "same sites"),
        (own_cause, "among its own causes"),
        (subsampled, "subsample_size"),
        (wrong_size, "100"),
        (lambda: pyro.sample("y", torch.distributions.Normal(0, 1)), "pyro.distributions"),
        (lambda: pyro.sample("draw", dist.Normal(0, 1)), "Rename"),
        (lambda y: pyro.sample("y", dist.Normal(0, 1), obs=y, obs_mask=y > 0), "obs_mask"),
    ],
)
def test_models_that_are_not_causal_models_are_refused(model, message):
    with pytest.raises((ModelError, DataError), match=message):
        cfpp.SCM(model).abduct(DF)


def test_an_invalid_parameter_names_the_site_and_rows():
    def model(dose):
        with cfpp.units():
            pyro.sample("y", dist.Bernoulli(0.3 + 0.1 * dose))

    world = cfpp.SCM(model).abduct(pd.DataFrame({"dose": [0, 5], "y": [1, 0]}, ["ann", "bob"]))
    with pytest.raises(QueryError, match="'y' has an invalid parameter in row 'bob'"):
        world.do(dose=lambda v: v["dose"] + 3)["y"]


def masked_write(t):
    mean = torch.zeros(len(t))
    mean[t] = 2.0
    return mean


@pytest.mark.parametrize("dtype", [bool, int])
@pytest.mark.parametrize(
    "expression",
    [lambda t: 2 - 2.0 * ~t, masked_write, lambda t: 2 * W32[t] - 2, lambda t: 2 * (t & t)],
)
def test_a_binary_column_means_the_same_however_it_is_used(expression, dtype):
    def model(t):
        with cfpp.units():
            pyro.sample("y", dist.Normal(expression(t), 1))

    world = cfpp.SCM(model).simulate(DF.astype({"t": dtype}), **FEW)
    assert_always(world["y"] - world.noise("y") - 2 * DF["t"].to_numpy(), 0)


def test_a_column_can_be_a_mask():
    def model(t):
        with cfpp.units(), poutine.mask(mask=t):
            pyro.sample("y", dist.Normal(2 * t, 1))

    world = cfpp.SCM(model).abduct(DF[DF["t"] == 1], **FEW)
    assert_always(world.do(t=0)["y"] - world["y"], -2)


def test_a_series_that_reads_its_own_data_is_not_left_stale():
    def model(t, y):
        with cfpp.units():
            pyro.sample(
                "obs", dist.Normal(0.5 * y[:, :-1] + t[:, None], 1).to_event(1), obs=y[:, 1:]
            )

    world = cfpp.SCM(model).abduct({"t": np.zeros(5), "y": np.arange(20.0).reshape(5, 4)})
    with pytest.raises(QueryError, match=r"for its own past use `cfpp\.lag`"):
        world.do(t=1)


def test_data_held_outside_the_model_is_not_left_stale():
    def model(t):
        with pyro.plate("data", N):
            pyro.sample("y", dist.Normal(3 * X32.double() + t, 1))
            pyro.sample("m", dist.Normal(2 * t, 1), obs=X32)

    with pytest.raises(QueryError, match="'y' reads its factual value through an array outside"):
        cfpp.SCM(model).abduct(DF).do(t=1)
