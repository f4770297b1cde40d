"""Published analyses of long tables."""

import numpy as np
import pandas as pd
from scipy import integrate

import cfpp
from models import g_formula, lynx_hare
from tests.helpers import QUICK


def test_the_risks_of_pygformulas_example(reference):
    table = pd.read_csv(reference / "gformula_competing.csv")
    risks = g_formula.final_risks(table, method="svi", draws=100, chains=1, seed=0, progress=False)
    np.testing.assert_allclose([r.mean() for r in risks.values()], [0.423, 0.589, 0.214], atol=0.01)


def test_proposition_99(reference):
    table = pd.read_csv(reference / "prop99.csv", sep=";")
    names = {"unit": "State", "time": "Year", "seed": 0, "progress": False}
    study = cfpp.synthetic_control(table, "treated", "PacksPerCapita", **names)
    low, high = np.quantile(study.effect.mean("time"), [0.05, 0.95])
    assert low < -19.6 < high < 0
    assert study.treated == "California"
    assert study.effect["time"].values.tolist() == list(range(1989, 2001))


def test_lynxes_and_hares():
    fit = lynx_hare.scm.fit(lynx_hare.df, **QUICK)
    for name, mean in {"alpha": 0.547, "beta": 0.0277, "gamma": 0.8, "delta": 0.0241}.items():
        assert abs(fit.posterior[name].mean() - mean) < fit.posterior[name].std() / 4

    draw = fit.posterior.isel(chain=0, draw=0)
    alpha, beta, gamma, delta = (float(draw[k]) for k in ("alpha", "beta", "gamma", "delta"))

    def rates(_, state, cull):
        return state * [alpha - beta * state[1], delta * state[0] - gamma - cull]

    states = [draw["start"].values]
    for _ in range(20):
        cull = 0.3 * (states[-1][1] > 30)
        states.append(
            integrate.solve_ivp(rates, (0, 1), states[-1], args=[cull], rtol=1e-9).y[:, -1]
        )
    culled = fit.abduct().do(cull=lambda v: 0.3 * (v.lag("state", initial=0)[:, 1] > 30))
    np.testing.assert_allclose(culled["state"][0, 0], states, rtol=1e-3)
