"""Published analyses of mediation and of treatment over time, through the public API."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from tests.helpers import assert_mean

OPTIONS = {"method": "svi", "draws": 250, "seed": 0, "progress": False}


def flat(name, *shape):
    return pyro.sample(name, dist.Normal(0, 300).expand(shape).to_event(len(shape)))


def test_jobs_ii(reference):
    """Against least squares, and the intervals of the R package `mediation`."""
    raw = pd.read_csv(reference / "jobs2.csv")
    known = ["depress1", "econ_hard", "sex", "age", "occp", "marital", "nonwhite", "educ", "income"]
    covariates = pd.get_dummies(raw[known], drop_first=True).assign(one=1)

    def model(C, treat):
        a, b, slopes = flat("a", C.shape[1]), flat("b", C.shape[1]), flat("slopes", 3)
        sd = pyro.sample("sd", dist.HalfNormal(5).expand([2]).to_event(1))
        with cfpp.units():
            m = pyro.sample("job_seek", dist.Normal(C @ a + slopes[0] * treat, sd[0]))
            pyro.sample("depress2", dist.Normal(C @ b + slopes[1] * treat + slopes[2] * m, sd[1]))

    table = covariates.join(raw[["treat", "job_seek", "depress2"]])
    fit = cfpp.SCM(model, {"C": list(covariates)}).fit(table, **OPTIONS | {"draws": 1000})
    found = cfpp.mediation(fit.abduct(), "treat", "job_seek", "depress2")
    # The published ends come from 1,000 simulations, so each has an error of 0.07 standard
    # deviations.
    for name, mean, ends in (
        ("natural_indirect", -0.01373, (-0.0318, 0.0033)),
        ("natural_direct", -0.0368, (-0.119, 0.047)),
    ):
        sd = float(found[name].std())
        assert_mean(found[name], mean, within=0.2 * sd, bias=0.02 * sd)
        np.testing.assert_allclose(found[name].quantile([0.025, 0.975]), ends, atol=0.3 * sd)


@pytest.mark.parametrize(
    ("name", "exact", "crude"), [("naimi2017", 50.025, 60.96), ("whatif_table20_1", 0, -13.3)]
)
def test_the_g_formula(reference, name, exact, crude):
    cells = pd.read_csv(reference / f"{name}.csv").rename(columns={"mean_y": "y"})
    table = cells.loc[cells.index.repeat(cells["n"])].reset_index(drop=True)

    def model():
        p = pyro.sample("p", dist.Beta(1, 1).expand([7]).to_event(1))
        means = flat("means", 2, 2, 2)
        with cfpp.units():
            a0 = pyro.sample("a0", dist.Bernoulli(p[0])).long()
            l1 = pyro.sample("l1", dist.Bernoulli(p[1 + a0])).long()
            a1 = pyro.sample("a1", dist.Bernoulli(p[3 + 2 * a0 + l1])).long()
            pyro.sample("y", dist.Normal(means[a0, l1, a1], 1))

    world = cfpp.SCM(model).fit(table, **OPTIONS).simulate(5000, seed=0)
    assert_mean(
        cfpp.contrast(world.do(a0=1, a1=1), world.do(a0=0, a1=0), "y"),
        exact,
        within=0.3,
        bias=0.001,
    )
    seen = world.mean("y", by=["a0", "a1"])
    assert_mean(seen.sel(a0=1, a1=1) - seen.sel(a0=0, a1=0), crude, within=0.3, bias=0.04)
