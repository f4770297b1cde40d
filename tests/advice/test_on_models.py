"""Advice on how to write a model."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import cfpp
from tests.advice import FEW, advises
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments, linear_posterior

TABLE = pd.DataFrame({"x": [1.0, 2.0, 4.0, 5.0], "y": [1.5, 4.5, 8.0, 9.5]})


def gain(model, table=TABLE, outcome="y", **options):
    """What raising `x` by 1 does to each unit's outcome."""
    world = cfpp.SCM(model, **options).abduct(table, **FEW)
    return world.do(x=table["x"] + 1)[outcome] - world[outcome]


def doubling(x):
    with cfpp.units():
        pyro.sample("y", dist.Normal(2 * x, 1))


def slope(x):
    b = pyro.sample("b", dist.Normal(0, 5))
    with cfpp.units():
        pyro.sample("y", dist.Normal(b * x, 1))


def assert_slope(draws, table=TABLE):
    mean, covariance = linear_posterior(table[["x"]].to_numpy(), table["y"].to_numpy(), 1, 5)
    assert_moments(draws, mean[0], covariance[0, 0] ** 0.5)


def test_a_constant_outside_the_model_or_real_interference():
    def centred(x, centre=None):
        with cfpp.units():
            pyro.sample("y", dist.Normal(2 * (x - (centre or x.mean())), 1))

    with advises(r"compute it outside the model.*interference=True"):
        gain(centred)
    assert_always(gain(lambda x: centred(x, 3.0)), 2)
    world = cfpp.SCM(centred, interference=True).abduct(TABLE, **FEW)
    moved = world.do(x=TABLE["x"] + [4, 0, 0, 0])["y"] - world["y"]
    assert_always(moved - [6, -2, -2, -2], 0)


def test_independent_elements_go_in_the_plate():
    def joint(x):
        pyro.sample("y", dist.MultivariateNormal(2 * x, torch.eye(len(x))))

    with advises(r"put it inside `with cfpp.units\(\):`"):
        gain(joint)
    assert_always(gain(doubling), 2)


def test_models_that_are_mended_by_writing_one_site_in_the_plate():
    def as_factor(x, y):
        with cfpp.units():
            pyro.factor("fit", dist.Normal(2 * x, 1).log_prob(y))

    def from_torch(x):
        with cfpp.units():
            pyro.sample("y", torch.distributions.Normal(2 * x, 1))

    def subsampled(x):
        with pyro.plate("rows", len(x), subsample_size=2) as rows:
            pyro.sample("y", dist.Normal(2 * x[rows], 1))

    def fixed_size(x):
        with pyro.plate("rows", 3):
            pyro.sample("y", dist.Normal(2 * x, 1))

    def own_noise(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(2 * x + torch.randn(len(x)), 1))

    def by_obs_mask(x, y):
        with cfpp.units():
            pyro.sample("y", dist.Normal(2 * x, 1), obs=y, obs_mask=x > 1)

    def latent_in_obs(x, y):
        with cfpp.units():
            shift = pyro.sample("shift", dist.Normal(2 * x, 1))
            pyro.sample("residual", dist.Normal(0, 1), obs=y - shift)

    for model, words in {
        as_factor: "Write what it scores as a `pyro.sample` site",
        from_torch: "Take it from `pyro.distributions`",
        subsampled: "Remove `subsample_size`",
        fixed_size: r"Use `with cfpp.units\(\):` for the rows",
        own_noise: "Draw them with `pyro.sample`",
        by_obs_mask: "Remove the mask, and leave the unobserved cells of the table empty",
        latent_in_obs: "Move that part into the distribution",
    }.items():
        with advises(words):
            gain(model)

    def with_a_latent(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(pyro.sample("shift", dist.Normal(2 * x, 1)), 1))

    assert_always(gain(with_a_latent), 2)
    assert_always(gain(doubling, TABLE.assign(y=[None, 4.5, 8, 9.5])), 2)


def test_the_value_that_sample_returns():
    def logged(x, pay, returned=False):
        with cfpp.units():
            log_pay = pyro.sample("log_pay", dist.Normal(x, 1), obs=pay.log())
            pyro.sample("y", dist.Normal(3 * (log_pay if returned else pay.log()), 1))

    table = TABLE.assign(pay=[2.0, 9, 5, 7])
    with advises(r"use the value that `pyro.sample\('log_pay', ...\)` returns"):
        gain(logged, table)
    assert_always(gain(lambda x, pay: logged(x, pay, True), table), 3)
    world = cfpp.SCM(lambda x, pay: logged(x, pay, True)).abduct(table, **FEW)
    with advises("Intervene on that site, on its own scale"):
        world.do(pay=1)
    assert_always(world.do(log_pay=0)["y"] - world["y"] + 3 * np.log(table["pay"].values), 0)


def test_a_site_for_each_step():
    def series(x, name="y".format):
        with cfpp.units():
            level = x
            for k in range(2):
                level = pyro.sample(name(k), dist.Normal(2 * level, 1))

    with advises("put the step in the name"):
        gain(series)
    assert_always(gain(lambda x: series(x, "y{}".format), TABLE[["x"]], "y1"), 4)


def test_a_subgroup_by_where():
    def on_some_rows(x):
        with pyro.plate("some", len(x) - 1):
            pyro.sample("z", dist.Normal(2 * x[1:], 1))

    def by_where(x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(torch.where(x > 3, 2 * x, 0), 1))

    with advises("for a subgroup, use `torch.where`"):
        cfpp.SCM(on_some_rows).simulate(TABLE)
    assert_always(gain(by_where) - [0, 0, 2, 2], 0)


def test_a_coupling_of_ones_own():
    class Rotation(cfpp.noise.Noise):
        """Von Mises with no concentration to speak of is uniform, so a unit keeps its offset."""

        def to_value(self, dist, noise):
            return (dist.loc + 2 * np.pi * torch.special.ndtr(noise)) % (2 * np.pi) - np.pi

        def to_noise(self, dist, value, fresh):
            return torch.special.ndtri((value + np.pi - dist.loc) % (2 * np.pi) / (2 * np.pi))

    def heading(x):
        with cfpp.units():
            pyro.sample("y", dist.VonMises(x / 10, 1e-9))

    table = TABLE.assign(y=TABLE["y"] / 10)
    with advises(r"noise=\{'y': \.\.\.\}"):
        gain(heading, table)
    assert_always(gain(heading, table, noise={"y": Rotation()}), 0.1)


def test_parameters_above_the_plate_with_priors_or_by_svi():
    def one_unit():
        pyro.sample("y", dist.Normal(pyro.sample("b", dist.Normal(0, 5)), 1))

    def as_point(x):
        b = pyro.param("advised_b", torch.tensor(0.0))
        with cfpp.units():
            pyro.sample("y", dist.Normal(b * x, 1))

    with advises("leave the parameters above it"):
        cfpp.SCM(one_unit).fit(TABLE)
    with advises(r"Give them priors.*method='svi'"):
        cfpp.SCM(as_point).fit(TABLE)
    assert_slope(cfpp.SCM(slope).fit(TABLE, **QUICK).posterior["b"])
    least_squares = TABLE["x"] @ TABLE["y"] / (TABLE["x"] @ TABLE["x"])
    assert_always(
        cfpp.SCM(as_point).fit(TABLE, "svi", **QUICK).params["advised_b"], least_squares, 1e-3
    )


def test_a_module_is_registered_or_frozen():
    line = torch.nn.Linear(1, 1, bias=False)

    def with_module(x, register=False):
        if register:
            pyro.module("advised_line", line)
        a = pyro.sample("a", dist.Normal(0, 1e-3))
        with cfpp.units():
            pyro.sample("y", dist.Normal(a + line(x[:, None])[:, 0], 1))

    def effect_of(model):
        fit = cfpp.SCM(model).fit(TABLE, "svi", **QUICK)
        return cfpp.effect(fit.abduct(), "x", "y", values=(2, 3))

    with advises(r"pyro.module.*requires_grad_\(False\)"):
        effect_of(with_module)
    least_squares = TABLE["x"] @ TABLE["y"] / (TABLE["x"] @ TABLE["x"])
    assert_always(effect_of(lambda x: with_module(x, True)), least_squares, 0.01)
    line.requires_grad_(False)
    assert_always(effect_of(with_module), line.weight.item(), 1e-6)


def test_counts_in_place_of_one_scale_for_all():
    def mixed(scale=3.0):
        p = pyro.sample("p", dist.Beta(1, 1))
        with cfpp.units(), pyro.poutine.scale(scale=scale):
            pyro.sample("y", dist.Bernoulli(pyro.sample("kind", dist.Bernoulli(p))))

    table = pd.DataFrame({"y": [0, 1, 1, 1], "count": 3})
    with advises("Remove the scale.*`counts=`"):
        cfpp.SCM(mixed).fit(table)
    fit = cfpp.SCM(lambda: mixed(1.0)).fit(table, counts="count", **QUICK)
    assert_mean(fit.posterior["p"], 10 / 14, within=0.03)


def test_rounded_evidence_as_an_interval_or_with_noise():
    def rounded(x):
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            pyro.deterministic("y", pyro.sample("exact", dist.Normal(b * x, 1)).round())

    with advises("`pandas.Interval`"):
        cfpp.SCM(rounded).fit(pd.DataFrame({"x": [1.0], "y": [2.0]}), **QUICK)
    fit = cfpp.SCM(rounded).fit(
        pd.DataFrame({"x": [1.0], "exact": [pd.Interval(1.5, 2.5)]}), **QUICK
    )
    grid = np.linspace(1.5, 2.5, 1001)
    assert_mean(fit.posterior["b"], np.average(grid, weights=np.exp(-(grid**2) / 4)) / 2, 0.15)


def test_a_point_mass_as_a_bernoulli_times_an_amount():
    def inflated():
        spent = dist.ZeroInflatedDistribution(dist.Normal(3, 1), gate=torch.tensor(0.5))
        pyro.sample("y", dist.Normal(pyro.sample("spent", spent), 1))

    def in_two_parts():
        buys = pyro.sample("buys", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(buys * pyro.sample("amount", dist.Normal(3, 1)), 1))

    with advises("a Bernoulli site times a continuous one"):
        cfpp.SCM(inflated).abduct({"y": 1.5})
    odds = np.exp(-(1.5**2) / 4) / 2**0.5 / np.exp(-(1.5**2) / 2)
    buys = cfpp.SCM(in_two_parts).abduct({"y": 1.5}, seed=0)["buys"]
    assert_mean(buys, odds / (1 + odds), within=0.1)


def test_part_of_a_simplex_as_scalar_sites():
    def shares():
        pyro.sample("share", dist.Dirichlet(torch.tensor([1.0, 2.0, 3.0])))

    def by_breaking():
        first = pyro.sample("a", dist.Beta(1, 5))
        pyro.deterministic("b", (1 - first) * pyro.sample("rest", dist.Beta(2, 3)))

    with advises("write it as scalar sites"):
        cfpp.SCM(shares).abduct({"share": [[0.5, None, None]]})
    assert_mean(cfpp.SCM(by_breaking).abduct({"a": 0.5}, seed=0)["b"], 0.2, within=0.03)


def test_an_unbounded_count_is_given_an_interval():
    def thinned():
        eggs = pyro.sample("eggs", dist.Geometric(1e-4))
        pyro.sample("weight", dist.Normal(eggs, 1))

    def as_an_amount():
        pyro.sample("weight", dist.Normal(pyro.sample("eggs", dist.Exponential(1e-4)), 1))

    with advises(r"a continuous amount.*below 3,000.*`pandas.Interval`"):
        cfpp.SCM(thinned).abduct({"weight": 2990.0}, **FEW)
    world = cfpp.SCM(thinned).abduct({"weight": 2990.0, "eggs": pd.Interval(0, 2999)}, seed=0)
    assert_moments(world["eggs"], 2990, 1)
    assert_moments(cfpp.SCM(as_an_amount).abduct({"weight": 5000.0}, seed=0)["eggs"], 5000, 1)


def test_units_that_affect_each_other_are_fitted_together():
    def crowd(x):
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            u = pyro.sample("u", dist.Normal(0, 1))
            pyro.sample("y", dist.Normal(b * 0 * x + u.mean(), 1))

    scm = cfpp.SCM(crowd, interference=True)
    fit = scm.fit(TABLE, **QUICK)
    with advises(r"Fit the model to these units, and use `fit.abduct\(\)`"):
        fit.abduct(TABLE)
    assert_moments(fit.abduct()["u"].mean("unit"), TABLE["y"].mean() / 2, 8**-0.5)


def test_shared_evidence_is_fitted_or_set():
    fit = cfpp.SCM(slope).fit(TABLE, **QUICK)
    with advises("Refit with this evidence, or set it with `do`"):
        fit.abduct({"x": [1.0, 2.0], "b": 3.0})
    assert_mean(fit.abduct({"x": 2.0}, seed=0).do(b=3)["y"], 6, within=0.2)
    refitted = cfpp.SCM(slope).fit(TABLE.to_dict("list") | {"b": 3.0}, **QUICK)
    assert_mean(refitted.abduct({"x": 2.0}, seed=0)["y"], 6, within=0.2)
