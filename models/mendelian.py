"""Does an exposure cause a disease? Mendelian randomisation from summary statistics.

A unit is a genetic variant, with its association with the `exposure`, and with the `disease` in log
odds, whose standard error is `se`. The default table is simulated, with a true effect of 2.5 and a
few variants that act on the disease by another route.
"""

from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp


def load(n: int = 40) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    exposure, se = rng.uniform(0.01, 0.06, n), rng.uniform(0.02, 0.04, n)
    disease = rng.normal(2.5 * exposure + 0.15 * (np.arange(n) < 4), se)
    return pd.DataFrame({"exposure": exposure, "disease": disease, "se": se})


def model(exposure, se, form="inverse variance"):
    slope = pyro.sample("slope", dist.Normal(0, 20))
    excess = pyro.sample("excess", dist.LogNormal(0, 2))  # scatter, in standard errors
    # Egger's form lets all variants share a direct effect. Laplace errors fit a weighted median.
    direct = pyro.sample("direct", dist.Normal(0, 1)) if form == "Egger" else 0
    family = dist.Laplace if form == "median" else dist.Normal
    with cfpp.units():
        pyro.sample("disease", family(direct + slope * exposure, excess * se))


def answers(table: pd.DataFrame | None = None, **options) -> dict:
    table = load() if table is None else table
    raising = np.sign(table["exposure"])  # count the allele that raises the exposure
    table = table.assign(exposure=table["exposure"] * raising, disease=table["disease"] * raising)
    return {
        form: cfpp.SCM(partial(model, form=form)).fit(table, **options).posterior["slope"]
        for form in ("inverse variance", "Egger", "median")
    }


if __name__ == "__main__":
    for question, draws in answers(seed=0).items():
        print(cfpp.summary(draws.rename(question)))
