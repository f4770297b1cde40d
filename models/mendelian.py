"""Does an exposure cause a disease?

This is Mendelian randomisation from summary statistics. A unit is a genetic variant. The table has
its association with the `exposure`, and with the `disease` in log odds, whose standard error is
`se`. Pass the path of a CSV file with those three columns. Without one, the table is simulated,
with a true effect of 2.5, and four variants that act on the disease by another route.
"""

import sys
from functools import partial

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist

import cfpp

if len(sys.argv) > 1:
    df = pd.read_csv(sys.argv[1])
else:
    rng = np.random.default_rng(0)
    df = pd.DataFrame({"exposure": rng.uniform(0.01, 0.06, 40), "se": rng.uniform(0.02, 0.04, 40)})
    df["disease"] = rng.normal(2.5 * df["exposure"] + 0.15 * (df.index < 4), df["se"])

# Count the allele that raises the exposure.
df["disease"] *= np.sign(df["exposure"])
df["exposure"] = df["exposure"].abs()


def model(exposure, se, form="inverse variance"):
    slope = pyro.sample("slope", dist.Normal(0, 20))
    excess = pyro.sample("excess", dist.LogNormal(0, 2))  # scatter, in standard errors
    # Egger's form lets all variants share a direct effect. Laplace errors fit a weighted median.
    direct = pyro.sample("direct", dist.Normal(0, 1)) if form == "Egger" else 0
    family = dist.Laplace if form == "median" else dist.Normal
    with cfpp.units():
        pyro.sample("disease", family(direct + slope * exposure, excess * se))


slopes = {}
for form in "inverse variance", "Egger", "median":
    slopes[form] = cfpp.SCM(partial(model, form=form)).fit(df, seed=0).posterior["slope"]
    print(cfpp.summary(slopes[form].rename(form)).round(2))
