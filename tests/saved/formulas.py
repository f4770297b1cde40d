"""The study in `format_2_formulas.nc`, which has every kind of term."""

import numpy as np
import pandas as pd
import pyro.distributions as dist

import cfpp

FORMULAS = [
    "t ~ s(age, k=5) + region + (1 + age | clinic)",
    "m ~ gp(age, region, by=t)",
    "sigma(m) ~ t",
    "y ~ t * scale(m) + poly(bmi, 2) + offset(log(age))",
]


def fitted():
    rng, n = np.random.default_rng(0), 80
    table = pd.DataFrame({"age": rng.uniform(20, 70, n), "bmi": rng.normal(25, 3, n)})
    table = table.assign(region=rng.choice(["east", "west"], n), clinic=rng.integers(0, 5, n))
    table = table.assign(t=rng.integers(0, 2, n), y=rng.poisson(1.5, n))
    table["m"] = rng.normal(np.sin(table["age"] / 8) + table["t"], 0.3)
    table.loc[:2, "bmi"] = np.nan
    priors = {"y_coefficients[t]": dist.StudentT(3, 0, 1)}
    scm = cfpp.SCM.from_formulas(FORMULAS, table, {"y": "hurdle_poisson"}, priors)
    return scm.fit(table, draws=16, chains=2, seed=0, progress=False)


def answers(fit):
    world = fit.abduct()
    return {
        "m": world.do(age=90, t=1)["m"][0, :4, :5].values.tolist(),
        "t": world.do(age=30).mean("t")[0, :4].values.tolist(),
        "y": cfpp.effect(world, "t", "y")[0, :4].values.tolist(),
    }
