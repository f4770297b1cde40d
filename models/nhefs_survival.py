"""Did quitting smoking help people to survive the next ten years?

In NHEFS, 76.2% of the quitters and 82.0% of the others were alive after 120 months. Quitters were
older. Hernán and Robins (Causal Inference: What If, chapter 17) weight that away, and find 80.7%
and 80.5%. Run it with `python -m models.nhefs_survival`.
"""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from causaldata import nhefs

import cfpp

FACTORS = ["sex", "race", "education", "exercise", "active"]
AMOUNTS = ["age", "smokeintensity", "smokeyrs", "wt71"]


def covariates(raw: pd.DataFrame) -> pd.DataFrame:
    """Indicators of the factors, and the standardised amounts with their squares."""
    z = (raw[AMOUNTS] - raw[AMOUNTS].mean()) / raw[AMOUNTS].std()
    factors = pd.get_dummies(raw[FACTORS].astype("category"), drop_first=True)
    return factors.join(z).join(z.add_suffix("²") ** 2)


def load() -> tuple[pd.DataFrame, list[str]]:
    """A death is known to the month. The others lived for more than 120."""
    raw = nhefs.load_pandas().data
    month = ((raw["yrdth"] - 83) * 12 + raw["modth"]).where(raw["death"] == 1)
    months = [pd.Interval(m - 1, m) if m > 0 else pd.Interval(120, np.inf) for m in month]
    known = covariates(raw)
    return known.assign(quit=raw["qsmk"], months=months), list(known)


def model(covariates, quit):
    b = pyro.sample("b", dist.Normal(0, 1).expand([covariates.shape[-1]]).to_event(1))
    log_scale = pyro.sample("log_scale", dist.Normal(6, 2).expand([2]).to_event(1))
    shape = pyro.sample("shape", dist.LogNormal(0, 1).expand([2]).to_event(1))
    with cfpp.units():
        pyro.sample("months", dist.Weibull((log_scale[quit] + covariates @ b).exp(), shape[quit]))


def fit(**options) -> cfpp.Fit:
    table, names = load()
    return cfpp.SCM(model, {"covariates": names}).fit(table, **options)


if __name__ == "__main__":
    world = fit(seed=0).abduct()
    for quit in (0, 1):
        alive = cfpp.estimands.survival(world.do(quit=quit), "months", 120)
        print(f"quit={quit}", cfpp.summary(alive), sep="\n")
