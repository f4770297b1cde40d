"""Masks, scales, events and Deltas mean to cfpp what they mean to Pyro."""

from contextlib import ExitStack

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import cfpp
from cfpp.errors import ModelError, QueryError
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.density.revision import guesses
from cfpp.inference.density.unknowns import Unknowns
from cfpp.reading.reader import read_evidence
from cfpp.runtime.isolation import isolated
from tests.helpers import QUICK, assert_always, assert_mean, assert_moments

FEW = {"draws": 200, "chains": 2, "seed": 0}
ROWS = 5


class Nesting:
    """A random way to write one site of independent elements.

    Each axis is a plate or part of the event. A mask may stand before or after any `.to_event()`,
    and `poutine.mask` and `poutine.scale` around the whole. In a unit's site they vary by row too.
    """

    def __init__(self, rng, per_unit):
        self.rng, self.per_unit = rng, per_unit
        self.plates = tuple(rng.permutation([2, 3])[: rng.integers(2)].tolist())
        self.event = tuple(rng.permutation([4, 2])[: rng.integers(3)].tolist())
        self.shape = self.plates + self.event
        depths = range(len(self.event) + 1)
        self.masks = [self._mask(self.shape[: len(self.shape) - depth]) for depth in depths]
        self.outer_mask = self._mask(self.plates)
        scales = [None, 0.3, torch.tensor(rng.uniform(0.2, 3, self.plates))]
        self.scale = scales[rng.integers(3)]

    def _mask(self, shape):
        """None, a Boolean, or thresholds that `x` must pass."""
        return [None, None, True, torch.tensor(self.rng.normal(size=shape))][self.rng.integers(4)]

    def _by_row(self, mask, x):
        if not isinstance(mask, torch.Tensor):
            return mask
        return x.reshape(-1, *[1] * mask.dim()) > mask if self.per_unit else mask < 0.5

    def sample(self, name, family, x):
        batch = (len(x),) * self.per_unit + self.plates
        fn = family.expand(batch + self.event)
        for depth, mask in enumerate(self.masks):
            fn = fn.to_event(1) if depth else fn
            fn = fn if mask is None else fn.mask(self._by_row(mask, x))
        with ExitStack() as stack:
            for axis, size in enumerate(batch):
                stack.enter_context(pyro.plate(f"{name}_{axis}", size, dim=axis - len(batch)))
            if self.outer_mask is not None:
                stack.enter_context(poutine.mask(mask=self._by_row(self.outer_mask, x)))
            if self.scale is not None:
                stack.enter_context(poutine.scale(scale=self.scale))
            return pyro.sample(name, fn)


@pytest.mark.parametrize("seed", range(40))
def test_the_log_density_is_that_of_pyros_own_trace(seed):
    rng = np.random.default_rng(seed)
    location, spread, delta = (Nesting(rng, per_unit=False) for _ in range(3))
    outcome, count = (Nesting(rng, per_unit=True) for _ in range(2))

    def model(x):
        mu = location.sample("mu", dist.Normal(0.5, 2.0), x).mean()
        sigma = spread.sample("sigma", dist.Gamma(2.0, 1.0), x).mean()
        delta.sample("delta", dist.Delta(mu, log_density=-mu * sigma), x)
        outcome.sample("y", dist.Normal(mu, sigma), x)
        count.sample("k", dist.Poisson(sigma), x)

    data = {
        "x": np.linspace(-2, 2, ROWS),
        "y": rng.normal(size=(ROWS, *outcome.shape)),
        "k": rng.poisson(2, (ROWS, *count.shape)).astype(float),
    }
    program, _, evidence = read_evidence(cfpp.SCM(model)._spec, data)
    with isolated():
        unknowns = Unknowns(program, evidence, "all", guesses(program, evidence), {})
        potential = LogDensity(unknowns, {}, learn_params=False)
    mu, log_sigma = (torch.tensor(rng.normal(size=site.shape)) for site in (location, spread))
    values = {name: torch.tensor(data[name]) for name in "yk"}
    values |= {"mu": mu, "sigma": log_sigma.exp()}
    with isolated():
        trace = poutine.trace(poutine.condition(model, values)).get_trace(torch.tensor(data["x"]))
        expected = trace.log_prob_sum() + log_sigma.sum()  # the Jacobian, as in Pyro's own NUTS
    vector = torch.cat([mu.flatten(), log_sigma.flatten()]).numpy()
    assert potential.eager(vector)[0] == pytest.approx(float(expected), rel=1e-10)


def test_a_mask_inside_to_event_leaves_padding_out_of_a_fit():
    rng = np.random.default_rng(0)
    seen = np.arange(6) < rng.integers(1, 7, 40)[:, None]
    y = np.where(seen, rng.normal(5, 1, (40, 6)), 0.0)

    def model(seen):
        mu = pyro.sample("mu", dist.Normal(0.0, 10.0))
        with cfpp.units():
            pyro.sample("y", dist.Normal(mu, 1.0).expand(seen.shape).mask(seen > 0).to_event(1))

    fit, precision = cfpp.SCM(model).fit({"seen": seen * 1.0, "y": y}, **QUICK), seen.sum() + 0.01
    assert_moments(fit.posterior["mu"], y.sum() / precision, precision**-0.5)


def tilted(x):
    a = pyro.sample("a", dist.Normal(0.0, 1.0))
    pyro.sample("b", dist.Delta(a, log_density=-50 * (a - 2) ** 2))
    with cfpp.units():
        pyro.sample("y", dist.Normal(a * x, 1.0))


def test_a_deltas_log_density_counts():
    fit = cfpp.SCM(tilted).fit({"x": np.zeros(3), "y": np.zeros(3)}, **QUICK)
    assert_moments(fit.posterior["a"], 200 / 101, 101**-0.5)
    assert_always(fit.posterior["b"], fit.posterior["a"].values)


def test_a_deltas_log_density_weighs_a_units_latent():
    """The factor exp(u) moves a standard normal to N(1, 1), and y = 0 then leaves N(1/2, 1/2)."""

    def model():
        u = pyro.sample("u", dist.Normal(0.0, 1.0))
        pyro.sample("y", dist.Normal(pyro.sample("v", dist.Delta(u, log_density=u)), 1.0))

    world = cfpp.SCM(model).abduct({"y": 0.0}, seed=0)
    assert_moments(world["u"], 0.5, 0.5**0.5)
    with pytest.raises(QueryError, match="log_density"):
        world.do(u=1)["y"]


def enrolment(reach):
    with cfpp.units():
        with poutine.mask(mask=reach < 0.5):
            enrolled = pyro.sample("enrolled", dist.Bernoulli(reach))
        pyro.sample("visits", dist.Normal(10 * enrolled, 1))


ENROLLED = pd.DataFrame({"reach": 0.9, "enrolled": [0, 0, 1], "visits": [0.0, 0.0, 10.0]})


def test_an_observed_cell_under_a_mask_that_stays_false_keeps_its_value():
    changed = cfpp.SCM(enrolment).abduct(ENROLLED, **FEW).do(reach=0.6)
    assert (changed["enrolled"] == [0, 0, 1]).all() and (changed["visits"] == [0, 0, 10]).all()


def test_a_cell_whose_mask_turns_true_gets_fresh_noise():
    changed = cfpp.SCM(enrolment).abduct(ENROLLED, seed=0).do(reach=0.3)
    for unit in range(3):
        assert_mean(changed["enrolled"].sel(unit=unit), 0.3, within=0.1)


def kernel(a, b):
    return 100 * torch.exp(-((a[:, None] - b) ** 2) / 50)


def integrated_out(water):
    covariance = kernel(water, water) + 1e-4 * torch.eye(len(water))
    pyro.sample("crop", dist.MultivariateNormal(torch.zeros(len(water)), covariance))


def whitened(water):
    root = torch.linalg.cholesky(kernel(water, water) + 1e-4 * torch.eye(len(water)))
    with cfpp.units():
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
    with cfpp.units():
        pyro.sample("crop", dist.Normal(root @ z, 0.5))


FIELDS = {"water": np.linspace(-2, 2, 5), "crop": np.linspace(-6, 6, 5)}


@pytest.mark.parametrize("model", [integrated_out, whitened])
def test_a_do_that_changes_a_covariance_between_rows_is_refused(model):
    with pytest.raises(ModelError, match="interference=True"):
        cfpp.SCM(model).abduct(FIELDS, **FEW)
    world = cfpp.SCM(model, interference=True).simulate({"water": FIELDS["water"]}, **FEW)
    with pytest.raises(QueryError, match=r"'water'.*basis"):
        world.do(water=FIELDS["water"] + 0.5)


def test_a_gaussian_process_written_with_basis_functions_gives_its_exact_effect():
    """This follows the refusal's advice. The kernel is that of the basis, basis @ basis.T."""

    def basis(water):
        return 5 * torch.exp(-((water[:, None] - torch.linspace(-4, 4, 5)) ** 2) / 8)

    def model(water):
        weights = pyro.sample("weights", dist.Normal(0.0, 1.0).expand([5]).to_event(1))
        with cfpp.units():
            pyro.sample("crop", dist.Normal(basis(water) @ weights, 0.5))

    before, after = (basis(torch.tensor(FIELDS["water"] + step)).numpy() for step in (0, 0.5))
    solved = np.linalg.solve(before @ before.T + 0.25 * np.eye(5), FIELDS["crop"])
    world = cfpp.SCM(model).fit(FIELDS, **QUICK).abduct()
    gain = world.do(water=FIELDS["water"] + 0.5)["crop"] - world["crop"]
    for unit, exact in enumerate((after - before) @ before.T @ solved):
        assert_mean(gain.sel(unit=unit), exact, within=0.2)


def test_correlated_noise_between_rows_does_not_stop_a_do_on_the_mean():
    def model(place, water):
        covariance = kernel(place, place) + torch.eye(len(place))
        pyro.sample("crop", dist.MultivariateNormal(3 * water, covariance))

    fields = FIELDS | {"place": np.array([0.0, 3, 1, 7, 2])}
    world = cfpp.SCM(model, interference=True).abduct(fields, **FEW)
    assert_always(world.do(water=FIELDS["water"] + 0.5)["crop"] - world["crop"], 1.5)


def test_a_correlation_matrix_itself_may_be_a_site():
    """Pyro's `LKJ` cannot be expanded. Here a correlation has the variance 1/5."""

    def model():
        correlations = pyro.sample("R", dist.LKJ(2, 2.0))
        with cfpp.units():
            pyro.sample("y", dist.Normal(correlations[0, 1], 1e-3))

    y = cfpp.SCM(model).simulate(1, draws=400, chains=1, seed=0)["y"]
    assert_mean(y.squeeze("unit") ** 2, 0.2, within=0.06)
