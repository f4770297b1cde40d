"""SVI on minibatches finds the posterior of the whole table."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from cfpp.errors import QueryError
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.svi import minibatches
from tests.helpers import assert_moments, linear_posterior, trial

OPTIONS = {"method": "svi", "seed": 0, "progress": False}


def linear(X):
    b = pyro.sample("b", dist.Normal(0, 10).expand([3]).to_event(1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(X @ b, 1.0))


def test_a_long_table_with_a_rare_column():
    rng, n = np.random.default_rng(0), 120_000
    X = np.c_[np.ones(n), 50 + 10 * rng.normal(size=n), np.arange(n) < 12]  # most batches have none
    y = X @ [1, 0.1, 3] + rng.normal(size=n)
    fit = cfpp.SCM(linear).fit({"X": X, "y": y}, **OPTIONS)
    mean, covariance = linear_posterior(X, y, 1.0, 10.0)
    for i in range(3):
        assert_moments(fit.posterior["b"][..., i], mean[i], covariance[i, i] ** 0.5, bias=0.05)


def incomplete(x):
    b = pyro.sample("b", dist.Normal(0, 2).expand([4]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=b[3] * x))
        pyro.sample("y", dist.Normal(b[0] + b[1] * t + b[2] * x, 1.0))


def test_the_batches_add_up_to_the_table(monkeypatch):
    table = trial(1003).astype({"y": object})
    table.loc[::5, "t"] = np.nan
    table.loc[:2, "y"] = [pd.Interval(1, np.inf), np.nan, pd.Interval(-1, 0)]
    made, original = [], minibatches.chosen
    monkeypatch.setattr(minibatches, "chosen", lambda *a: made.append(original(*a)) or made[-1])
    fit = cfpp.SCM(incomplete).fit(table, batch_size=300, **OPTIONS)
    whole, x = LogDensity(made[0].unknowns, {}, True), np.array([1.0, 2.0, 0.5, 0.7])
    for ours, theirs in zip(made[0].density()(x), whole.eager(x), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-7)
    expected = cfpp.SCM(incomplete).fit(table, **OPTIONS).posterior["b"][..., 1]
    assert_moments(fit.posterior["b"][..., 1], expected.mean().item(), expected.std().item(), 0.08)


def latent():
    mu = pyro.sample("mu", dist.Normal(0, 1))
    with cfpp.units():
        pyro.sample("y", dist.Normal(pyro.sample("u", dist.Normal(mu, 1)), 1))


def test_draws_that_cannot_be_held_are_refused_before_sampling():
    with pytest.raises(QueryError, match=r"6\.0 GiB.*fewer draws.*method='svi'"):
        cfpp.SCM(latent).fit(trial()[["y"]], draws=1_000_000)
