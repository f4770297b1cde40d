"""The study in `format_2_long.nc`: a long table with dates, gaps, an end and a running total."""

import numpy as np
import pandas as pd
from scipy.special import expit

import cfpp

FORMULAS = [
    "L ~ lag(L) + lag(A) + age",
    "A ~ L + lag(cummean(A), initial=0)",
    "died ~ L + cumsum(A)",
]


def table(units, seed=0):
    rng, rows = np.random.default_rng(seed), []
    for unit, age in enumerate(rng.normal(size=units)):
        level, doses = rng.normal(), []
        for month in pd.date_range("2024-01-01", periods=4, freq="MS"):
            level = rng.normal(0.7 * level - doses[-1] + 0.3 * age) if doses else level
            doses.append(int(rng.random() < expit(level)))
            died = int(rng.random() < expit(-2 + 0.5 * level - 0.3 * sum(doses)))
            rows.append((f"p{unit}", month, age, level, doses[-1], died))
            if died:
                break
    return pd.DataFrame(rows, columns=["id", "month", "age", "L", "A", "died"])


def scm_of(data, formulas=FORMULAS):
    return cfpp.SCM.from_formulas(formulas, data, unit="id", time="month", ends="died")


def fitted():
    data = table(40)
    data = data.drop(data.index[(data["month"] == "2024-02-01") & (data["died"] == 0)][:4])
    return scm_of(data).fit(data, draws=16, chains=2, warmup=200, seed=0, progress=False)


def answers(fit):
    world = fit.abduct().do(A=lambda v: v["L"] > 0)
    return {
        "L": world.do(died=0)["L"][0, :3, :5].values.tolist(),
        "risk": cfpp.estimands.risk(world, "died")[0, :4].values.tolist(),
    }
