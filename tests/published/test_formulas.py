"""Published analyses, written as formulas."""

import pandas as pd
import pytest

import cfpp
from tests.helpers import QUICK, assert_mean


def test_jobs_ii(reference):
    table = pd.read_csv(reference / "jobs2.csv")
    known = "depress1 + econ_hard + sex + age + occp + marital + nonwhite + educ + income"
    formulas = [f"job_seek ~ treat + {known}", f"depress2 ~ treat + job_seek + {known}"]
    world = cfpp.SCM.from_formulas(formulas, table).fit(table, **QUICK).abduct()
    effects = cfpp.mediation(world, "treat", "job_seek", "depress2")
    for name, exact in ("natural_indirect", -0.01373), ("natural_direct", -0.0368):
        sd = float(effects[name].std())
        assert_mean(effects[name], exact, within=0.2 * sd, bias=0.02 * sd)


@pytest.mark.filterwarnings("ignore:.*poor match for the posterior")  # SVI is for speed
def test_right_heart_catheterisation(reference):
    """The published figure is by weighting, with a linear logit on all 72 covariates."""
    table = pd.read_csv(reference / "rhc_72.csv.gz")
    known = " + ".join(f"`{name}`" for name in table.columns.drop(["RHC", "survival"]))
    scm = cfpp.SCM.from_formulas([f"RHC ~ {known}", f"survival ~ RHC + {known}"], table)
    fit = scm.fit(table, "svi", draws=250, seed=0, progress=False)
    by_weighting = cfpp.checks.ipw(fit, "RHC", "survival", "treated")
    assert by_weighting.attrs["estimate"] == pytest.approx(-0.06388, abs=2e-4)
    effect = cfpp.effect(fit.abduct(), "RHC", "survival", among="treated")
    assert abs(float(effect.mean()) + 0.06388) < float(effect.std()) < 0.016
