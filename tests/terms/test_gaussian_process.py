"""The basis against the kernel that it stands for, and the terms in hand-written models."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.spatial import distance

import cfpp
from cfpp.terms.basis import Basis
from cfpp.terms.kernel import Correlations, Kernel
from tests.helpers import QUICK, assert_always


def rows(n, seed):
    rng = np.random.default_rng(seed)
    return torch.tensor(np.c_[rng.normal(size=(n, 2)), rng.integers(0, 2, n)])


def written_out(kernel, a, b):
    """For two covariates and a 0/1 treatment."""
    a, b = (np.asarray(x) for x in (a, b))
    total, gates = 0, [1, np.outer(1 - a[:, 2], 1 - b[:, 2]), np.outer(a[:, 2], b[:, 2])]
    for k, (gate, (rough, smooth)) in enumerate(zip(gates, kernel.variances.numpy(), strict=True)):
        stretch = np.c_[np.diag(kernel.inverse_lengths[k].numpy()), kernel.directions[k].numpy()]
        r = distance.cdist(*(x / kernel.spreads.numpy() @ stretch for x in (a, b)))
        matern = (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r)
        total = total + gate * (rough * matern + smooth * np.exp(-(r**2) / 2))
    return total


@pytest.fixture(scope="module")
def basis():
    inducing = rows(25, 0)
    return Basis(Kernel.initial(inducing, [[2]], 2.0), inducing, 3000)


def test_standard_normal_weights_give_the_kernels_covariance(basis):
    inputs = torch.cat([basis.inducing, 2 * rows(30, 1) * torch.tensor([1, 1, 0.5])])
    features = basis.at_fixed_rows(inputs, torch.eye(basis.size).double()).numpy()
    found, exact = features.T @ features, written_out(basis.kernel, inputs, inputs)
    np.testing.assert_allclose(found[:25, :25], exact[:25, :25], atol=1e-8)
    left = np.diag(exact - exact[:, :25] @ np.linalg.solve(exact[:25, :25], exact[:25]))[25:]
    ratios = np.square(features[25:, 25:]).sum(0) / left
    assert abs(np.log(ratios)).max() < 0.4
    np.testing.assert_allclose(basis.whitened(inputs)[1][25:], left, rtol=1e-6)


def test_every_way_of_evaluating_it_gives_one_function(basis):
    weights = torch.randn(300, basis.size, generator=torch.Generator().manual_seed(0)).double()
    inputs = rows(12, 2).repeat(300, 1, 1)
    inputs[::2, :4, 2] = 1 - inputs[::2, :4, 2]  # two values, many values, and one
    inputs[:, 4:8, 0] += torch.linspace(0, 1, 300)[:, None]
    plain = torch.stack([basis([x], w) for x, w in zip(inputs, weights, strict=True)])
    with torch.no_grad():
        batched = torch.vmap(lambda x, w: basis([x[:, :1], inputs[0, :, 1:2], x[:, 2:]], w))
        assert_always(batched(inputs, weights) - plain, 0, 1e-8)
        assert_always(basis([inputs[7]], weights[7]) - plain[7], 0, 1e-8)


def test_the_gradients_for_tuning_are_autograds():
    x, variances = rows(9, 0).requires_grad_(), torch.tensor([0.7, 1.9]).double().requires_grad_()
    slopes = rows(9, 1) @ rows(9, 1).T
    total = (slopes * Correlations.between(x, x).covariance(variances)).sum()
    with torch.no_grad():
        by_hand = Correlations.between(x, x).gradients(x, variances, slopes)
    for ours, exact in zip(by_hand, torch.autograd.grad(total, [x, variances]), strict=True):
        assert_always(ours - exact, 0, 1e-6)


def test_the_terms_serve_a_hand_written_model():
    rng, n = np.random.default_rng(0), 400
    table = pd.DataFrame({"a": rng.uniform(-2, 2, n), "x": rng.uniform(-2, 2, n)})
    table = table.assign(t=rng.integers(0, 2, n), school=rng.choice(list("abcdefgh"), n))
    effect, of_school = np.sin(2 * table["x"]), table["school"].map(ord) % 3 / 2
    table["y"] = rng.normal(effect * table["t"] + table["a"] ** 2 / 2 + of_school, 0.3)
    line = cfpp.terms.linear("line", table["t"], centre=1.0)
    curve = cfpp.terms.smooth("curve", table["a"])
    schools = cfpp.terms.group_effects("u", "school", table)
    surface = cfpp.terms.gaussian_process("f", table[["x", "t"]], table["y"], by="t")

    def model(a, x, t, school):
        terms = [term.sample() for term in (line, curve, schools, surface)]
        sd = pyro.sample("sd", dist.HalfNormal(1))
        with cfpp.units():
            mean = terms[0](t) + terms[1](a) + terms[2](school) + terms[3](x, t)
            pyro.sample("y", dist.Normal(mean, sd))

    fit = cfpp.SCM(model).fit(table, **QUICK | {"warmup": 600})
    effects = cfpp.estimands.conditional_effects(fit.abduct(), "t", "y")
    assert np.std(effects.mean(("chain", "draw")) - effect) < 0.12
    assert abs(float(fit.posterior["sd"].mean()) - 0.3) < 0.04
    assert "'f' were fitted as points" in effects.attrs["note"]


def test_a_gaussian_process_of_a_latent():
    function = cfpp.terms.gaussian_process("f", pd.Series(np.linspace(-3, 3, 50), name="u"))

    def model(t):
        f = function.sample()
        with cfpp.units():
            pyro.sample("y", dist.Normal(f(pyro.sample("u", dist.Normal(t, 1))), 0.1))

    world = cfpp.SCM(model).simulate({"t": np.zeros(3)}, draws=20, seed=0)
    moved = world.do(t=1)
    assert_always(moved["y"] - world.do(u=moved["u"])["y"], 0)
    assert float(abs(moved["y"] - world["y"]).mean()) > 0.1
