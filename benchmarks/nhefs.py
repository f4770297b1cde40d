"""The NHEFS cohort, with the models of Hernán and Robins (Causal Inference: What If)."""

import pandas as pd
from causaldata import nhefs_complete

FACTORS = ["sex", "race", "education", "exercise", "active"]
AMOUNTS = ["age", "smokeintensity", "smokeyrs", "wt71"]
COVARIATES = " + ".join([*FACTORS, *(f"poly({name}, 2)" for name in AMOUNTS)])
FORMULAS = [f"qsmk ~ {COVARIATES}", f"wt82_71 ~ qsmk + qsmk:smokeintensity + {COVARIATES}"]


def load():
    """The cohort, by each person's study number."""
    raw = nhefs_complete.load_pandas().data
    return raw.set_index(raw["seqn"].astype(int))[[*FACTORS, *AMOUNTS, "qsmk", "wt82_71"]]


def covariates(table):
    """Indicators of the factors, and the standardised amounts with their squares."""
    z = (table[AMOUNTS] - table[AMOUNTS].mean()) / table[AMOUNTS].std()
    factors = pd.get_dummies(table[FACTORS].astype("category"), drop_first=True)
    return factors.join(z).join(z.add_suffix("²") ** 2)
