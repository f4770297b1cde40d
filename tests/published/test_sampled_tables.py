"""Real tables that are no simple random sample, against the classical estimators."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from causaldata import castle, cps_mixtape, nsw_mixtape

import cfpp
from tests.helpers import QUICK, assert_mean


def castle_doctrine(state, year, post):
    with cfpp.groups("state"):
        a = pyro.sample("a", dist.Normal(0, 5))
    with cfpp.groups("year"):
        trend = pyro.sample("trend", dist.Normal(0, 1))
    b, sd = pyro.sample("b", dist.Normal(0, 1)), pyro.sample("sd", dist.HalfNormal(1))
    with cfpp.units():
        pyro.sample("l_homicide", dist.Normal(a[state] + trend[year] + b * post, sd))


@pytest.mark.parametrize(("method", "weights"), [("nuts", None), ("svi", None), ("nuts", "popwt")])
def test_castle_has_the_cluster_robust_interval(method, weights):
    """Cheng and Hoekstra (2013). The reference has the usual factor for few clusters."""
    table = castle.load_pandas().data.rename(columns={"sid": "state"})
    x = pd.get_dummies(table[["state", "year"]].astype(str), drop_first=True)
    x = x.assign(constant=1, post=table["post"]).to_numpy(float)
    w, y = table[weights].to_numpy(float) if weights else 1.0, table["l_homicide"].to_numpy(float)
    solver, (n, k) = np.linalg.solve(x.T * w @ x, x.T * w), x.shape
    sums = pd.Series(solver[-1] * (y - x @ solver @ y)).groupby(table["state"]).sum()
    error = np.sqrt((sums**2).sum() * 50 / 49 * (n - 1) / (n - k))
    fit = cfpp.SCM(castle_doctrine).fit(table, method, cluster="state", weights=weights, **QUICK)
    effect = cfpp.effect(fit.abduct(), "post", "l_homicide", (0, 1))
    assert_mean(effect, solver[-1] @ y, within=0.01)
    low, high = effect.quantile([0.05, 0.95])
    assert float(high - low) == pytest.approx(2 * 1.677 * error, rel=0.15)  # t with 49 degrees


def test_lalondes_treated_have_counterparts_although_most_controls_do_not():
    trained = nsw_mixtape.load_pandas().data.query("treat == 1")
    table = pd.concat([trained, cps_mixtape.load_pandas().data[::4]], ignore_index=True)
    columns = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]

    def model(treat, X):
        b = pyro.sample("b", dist.Normal(0, 10_000).expand([10]).to_event(1))
        sd = pyro.sample("sd", dist.HalfNormal(10_000))
        with cfpp.units():
            pyro.sample("re78", dist.Normal(b[0] + b[1] * treat + X @ b[2:], sd))

    fit = cfpp.SCM(model, {"X": columns}).fit(table, "svi", **{**QUICK, "draws": 200})
    assert cfpp.checks.overlap(fit, "treat").passed is False
    sections = cfpp.audit(fit, "treat", "re78", among="treated").sections
    assert sections["Overlap"].passed and "in the treated" in sections["Estimate"].verdict
    # The experiment's own estimate is $1,794.
    opinions = sections["Second opinions"].table
    assert (
        ((opinions["mean"] - 1794).abs() < 2 * opinions["sd"]).loc[["ipw", "doubly robust"]].all()
    )
