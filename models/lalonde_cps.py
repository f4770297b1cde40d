"""Can a flexible model recover an experiment's answer from survey controls?

LaLonde (1986) replaced the control group of the National Supported Work experiment with men from
the Current Population Survey. In Dehejia and Wahba's (1999) sample, the experiment found that
training raised 1978 earnings by $1,794. The 185 trained men earned $8,498 less than the 15,992
from the survey, of whom few resemble them.

With its defaults, `from_graph` finds $1,556 (90%: $443 to $2,655). With a hurdle for the zeros it
finds $1,142 ($211 to $2,296). Both intervals hold the experiment's figure, but the family moves the
estimate by $400, and no method can tell from this table that nothing else confounds it. Run it with
`python -m models.lalonde_cps`, which takes about two minutes.
"""

import pandas as pd
import xarray as xr
from causaldata import cps_mixtape, nsw_mixtape

import cfpp

COVARIATES = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
EDGES = [("treat", "re78"), *((x, effect) for x in COVARIATES for effect in ("treat", "re78"))]


def load() -> pd.DataFrame:
    experiment, survey = nsw_mixtape.load_pandas().data, cps_mixtape.load_pandas().data
    return pd.concat([experiment[experiment["treat"] == 1], survey], ignore_index=True)


def effect_on_the_trained(table: pd.DataFrame, family: str = "normal", **options) -> xr.DataArray:
    scm = cfpp.SCM.from_graph(EDGES, table, treatments=["treat"], families={"re78": family})
    return cfpp.effect(scm.fit(table, **options).abduct(), "treat", "re78", among="treated")


if __name__ == "__main__":
    for family in ("normal", "hurdle_gamma"):
        draws = effect_on_the_trained(load(), family, seed=0, draws=250)
        print(cfpp.summary(draws.rename(family)))
