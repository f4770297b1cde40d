"""Can a flexible model recover an experiment's answer from survey controls?

LaLonde (1986) replaced the control group of the National Supported Work experiment with men from
the Current Population Survey. In Dehejia and Wahba's (1999) sample, the experiment found that
training raised 1978 earnings by $1,794. The 185 trained men earned $8,498 less than the 15,992
from the survey, of whom few resemble them. Run it with `python -m models.lalonde_cps`.
"""

import pandas as pd
from causaldata import cps_mixtape, nsw_mixtape

import cfpp

COVARIATES = ["age", "educ", "black", "hisp", "marr", "nodegree", "re74", "re75"]
EDGES = [("treat", "re78"), *((x, effect) for x in COVARIATES for effect in ("treat", "re78"))]


def load() -> pd.DataFrame:
    experiment, survey = nsw_mixtape.load_pandas().data, cps_mixtape.load_pandas().data
    return pd.concat([experiment[experiment["treat"] == 1], survey], ignore_index=True)


def answers(**options) -> dict:
    """The effect on the trained: by default, and with a family for earnings that are often zero."""
    table, effects = load(), {}
    for family in ("normal", "hurdle_gamma"):
        scm = cfpp.SCM.from_graph(EDGES, table, treatments=["treat"], families={"re78": family})
        world = scm.fit(table, **options).abduct()
        effects[family] = cfpp.effect(world, "treat", "re78", among="treated")
    return effects


if __name__ == "__main__":
    for family, draws in answers(seed=0, draws=250).items():
        print(cfpp.summary(draws.rename(family)))
