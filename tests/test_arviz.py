"""Both lines of ArviZ take what cfpp gives, and give cfpp the same figures."""

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
from scipy import stats

import cfpp
from cfpp import arviz_bridge
from tests.helpers import QUICK, trial


def model(x, uses_t=True):
    b = pyro.sample("b", dist.Normal(0, 5).expand([3]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        pyro.sample("y", dist.Normal(b[0] + b[1] * t * uses_t + b[2] * x, 1.0))


@pytest.mark.filterwarnings("ignore::matplotlib.MatplotlibDeprecationWarning")
def test_arviz_takes_a_fit_and_its_answers():
    az, fit = arviz_bridge.arviz(), cfpp.SCM(model).fit(trial(), **QUICK)
    worse = cfpp.SCM(lambda x: model(x, False)).fit(trial(), **QUICK)
    data = {"right": fit.to_arviz(), "wrong": worse.to_arviz()}
    assert az.compare(data, var_name="y").index[0] == "right"
    effect = cfpp.effect(fit.abduct(), "t", "y", by={"x": 2})
    ours, theirs = cfpp.summary(effect), az.summary(effect, round_to="none")
    for column in ("mean", "sd", "mcse_mean", "ess_bulk", "r_hat"):
        np.testing.assert_allclose(ours[column], theirs[column], rtol=1e-6)
    az.plot_forest(effect.to_dataset())
    (az.plot_ppc if arviz_bridge.is_old() else az.plot_ppc_dist)(data["right"], var_names="y")
    assert len(plt.get_fignums()) >= 2
    plt.close("all")


@pytest.mark.parametrize("k", [0.3, 0.9])
def test_pareto_k(k):
    ratios = stats.genpareto(k).ppf(np.linspace(0, 1, 4002)[1:-1])
    assert arviz_bridge.pareto_k(np.log(ratios)) == pytest.approx(k, abs=0.07)


def test_the_effective_sample_size_of_an_autoregression():
    """With correlation 0.5, a third of the draws count. The estimate has an error of about 4%."""
    draws = np.random.default_rng(0).normal(size=(4, 5000, 1))
    for i in range(1, 5000):
        draws[:, i] += 0.5 * draws[:, i - 1]
    found = arviz_bridge.diagnostics(draws)
    assert found["ess_bulk"] == pytest.approx(20_000 / 3, rel=0.15)
    assert 20_000 / 3 < found["ess_tail"] < 20_000 and found["r_hat"] < 1.01
