"""The form of an equation in its unknown, and solving it on the unknown's own scale."""

import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import stats

import cfpp
from cfpp.errors import DataError
from cfpp.reading.reader import read_evidence
from cfpp.structure.forms import EquationForm, Form
from tests.helpers import assert_always, assert_mean

FEW = {"draws": 5, "chains": 1, "seed": 0}


def _buffer(u, b):
    out = torch.zeros(2)
    out[0], out[1] = u, 3 * u
    return out.sum() + b


@pytest.mark.parametrize(
    ("function", "form"),
    [
        (lambda u, b: b.exp(), Form.CONSTANT),
        (lambda u, b: (b * u - u / 3 + 1) / b.cos(), Form.AFFINE),
        (lambda u, b: torch.where(b > 0, u, -2 * u), Form.AFFINE),
        (lambda u, b: torch.stack([u, b]) @ torch.tensor([2.0, 1.0]), Form.AFFINE),
        (_buffer, Form.AFFINE),
        (lambda u, b: b * (b * u).exp(), Form.MONOTONE),
        (lambda u, b: u**3 + u - (-u).sigmoid(), Form.MONOTONE),
        (lambda u, b: u.clamp(max=1e9), Form.MONOTONE),
        (lambda u, b: u - 1e-9 * (u - 1e9).relu(), Form.GENERAL),
        (lambda u, b: u + b * u.tanh(), Form.GENERAL),
        (lambda u, b: u * u, Form.GENERAL),
        (lambda u, b: u**2, Form.GENERAL),
        (lambda u, b: b / u, Form.GENERAL),
        (lambda u, b: torch.where(u > 1e9, -u, u), Form.GENERAL),
        (lambda u, b: (u > b).double() + 2.0 * (u < -1), Form.THRESHOLD),
        (lambda u, b: u.floor() + (u > b), Form.STEPWISE),
        (lambda u, b: torch.fft.fft(u[None]).real[0], Form.UNKNOWN),
        (lambda u, b: torch.linalg.pinv(u[None, None])[0, 0], Form.UNKNOWN),
        (lambda u, b: u + float(b), Form.UNKNOWN),
    ],
)
def test_the_form_in_an_unknown(function, form):
    def model():
        b, u = pyro.sample("b", dist.Normal(0, 1)), pyro.sample("u", dist.Normal(0, 1))
        pyro.deterministic("y", function(u, b))

    program = read_evidence(cfpp.SCM(model)._spec, {})[0]
    assert EquationForm(program, program.variables["y"]).form_in(["u"]).form is form


def income(net, unit=1.0):
    def model():
        gross = pyro.sample("gross", dist.Normal(50_000.0 * unit, 15_000.0 * unit))
        pyro.deterministic("net", net(gross / unit) * unit)

    return cfpp.SCM(model)


@pytest.mark.parametrize("unit", [1e-9, 1.0, 1e4])
def test_a_kink_is_solved_on_any_scale(unit):
    world = income(lambda g: g - 0.4 * (g - 50_000).relu(), unit).abduct(
        {"net": 68_000 * unit}, **FEW
    )
    assert_always(world["gross"] / (80_000 * unit), 1)


@pytest.mark.parametrize(
    "net",
    [
        lambda g: (g - 50_000).abs(),
        lambda g: g - 10 * (g > 60_001),
        lambda g: g - 1.5 * (g - 60_001).clamp(0, 10),
        lambda g: g + 4000 * (g / 2000).sin() * (-(((g - 70_000) / 5000) ** 2)).exp(),
    ],
    ids=["fold", "notch", "taper", "ripple"],
)
def test_an_equation_that_turns_where_its_prior_lies_is_refused(net):
    with pytest.raises(DataError, match="not monotone in 'gross'"):
        income(net).abduct({"net": 40_000.0}, **FEW)


def test_a_value_that_an_equation_jumps_over_is_impossible():
    with pytest.raises(DataError, match="impossible"):
        income(lambda g: g + 1000 * (g > 60_000)).abduct({"net": 60_500.0}, **FEW)["gross"]


def test_an_amount_that_is_zero_near_zero_is_not_taken_for_a_class():
    def model():
        gross = pyro.sample("gross", dist.Normal(50_000.0, 1000.0))
        tax = pyro.deterministic("tax", (gross - 40_000).relu())
        pyro.sample("reported", dist.Normal(tax, 1000.0))

    assert_mean(cfpp.SCM(model).abduct({"reported": 12_000.0}, seed=0)["tax"], 11_000, within=100)


def test_thresholds_far_from_zero_are_all_found():
    def model():
        gross = pyro.sample("gross", dist.Normal(50_000.0, 15_000.0))
        band = pyro.deterministic("band", (gross > 40_000).double() + (gross > 70_000))
        pyro.sample("guess", dist.Normal(band, 1.0))

    prior = pd.Series(stats.norm(50_000, 15_000).cdf([-1e9, 40_000, 70_000, 1e9])).diff()[1:]
    weights = prior.to_numpy() * stats.norm.pdf(2, [0, 1, 2])
    band = cfpp.SCM(model).abduct({"guess": 2.0}, seed=0)["band"]
    assert_mean(band, weights @ [0, 1, 2] / weights.sum(), within=0.05)


@pytest.mark.parametrize("frozen", [torch.Tensor.detach, torch.no_grad()(lambda x: 1 * x)])
def test_an_equation_whose_slope_is_lost_is_refused(frozen):
    with pytest.raises(DataError, match="slope in 'gross' is lost"):
        income(lambda g: g + frozen(3 * g)).abduct({"net": 0.0}, **FEW)


@pytest.mark.parametrize("sd", [1e-12, 1e-9, 1e-6, 1e9])
@pytest.mark.parametrize("curve", [lambda z: z + z**3, torch.exp, torch.tanh])
def test_a_curve_is_solved_in_any_unit(curve, sd):
    def model():
        pyro.deterministic("y", sd * curve(pyro.sample("u", dist.Normal(0.0, sd)) / sd))

    seen = sd * float(curve(torch.tensor(2.0, dtype=torch.float64)))
    assert_always(cfpp.SCM(model).abduct({"y": seen}, **FEW)["u"] / sd, 2)
