"""The change that a failed noise check suggests makes it pass."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

import cfpp
from cfpp.errors import QueryError, UnknownNameError
from tests.helpers import QUICK

OUTCOMES = {
    "student": lambda rng, x, g: x + rng.standard_t(2.5, len(x)),
    "gamma": lambda rng, x, g: rng.gamma(2, np.exp(x / 5)),
    "lognormal": lambda rng, x, g: rng.lognormal(x / 5, 0.8),
    "ordered": lambda rng, x, g: np.searchsorted([-2, 2], rng.logistic(x / 4)) - 1,
    "hurdle_gamma": lambda rng, x, g: (rng.logistic(x + 1) > 0) * rng.gamma(2, 500, len(x)),
    "negative_binomial": lambda rng, x, g: rng.negative_binomial(1.5, 1 / (1 + np.exp(x / 4))),
    "sigma(y) ~ x": lambda rng, x, g: rng.normal(x, np.exp(x / 4)),
    "s(x)": lambda rng, x, g: rng.normal(x + 0.3 * x**2),
    "(1 | g)": lambda rng, x, g: rng.normal(x + 0.6 * rng.normal(size=30)[g]),
}


@pytest.mark.parametrize("remedy", OUTCOMES)
def test_following_the_advice(remedy):
    rng = np.random.default_rng(0)
    x, g = rng.uniform(-2, 2, 900), rng.integers(0, 30, 900)
    table = pd.DataFrame({"x": x, "g": g, "y": OUTCOMES[remedy](rng, x, g)})

    def checked(formulas, families=None):
        return cfpp.checks.noise(
            cfpp.SCM.from_formulas(formulas, table, families).fit(table, **QUICK)
        )

    verdict = checked("y ~ x").verdict
    assert remedy in verdict
    if "~" in remedy:
        assert checked(["y ~ x", remedy]).passed
    elif "(" in remedy:
        assert checked(f"y ~ x + {remedy}").passed
    else:
        assert checked("y ~ x", ast.literal_eval(re.search("families=(.*?)`", verdict)[1])).passed


def test_a_student_t_is_not_advised_for_skewed_noise():
    """The treatment stretches a long upper tail, so most of its effect is outside the bulk."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": rng.integers(0, 2, 1500)})
    table["y"] = rng.normal(size=1500) + (1 + table["t"]) * rng.lognormal(0, 1.3, 1500)
    difference = table.groupby("t")["y"].mean().diff()[1]
    fit = cfpp.SCM.from_formulas("y ~ t", table).fit(table, **QUICK)
    verdict = cfpp.checks.noise(fit).verdict
    assert "skewed noise" in verdict and "families=" not in verdict

    misled = cfpp.SCM.from_formulas("y ~ t", table, {"y": "student"}).fit(table, **QUICK)
    opinions = cfpp.audit(misled, "t", "y").sections["Second opinions"]
    assert opinions.passed is False and "normal family" in opinions.verdict
    assert opinions.table["mean"]["ipw"] == pytest.approx(difference, abs=0.1)
    assert cfpp.audit(fit, "t", "y").sections["Second opinions"].passed


def test_subgroups_of_a_column_that_is_imputed_or_not_read():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"t": rng.integers(0, 2, 300), "score": rng.integers(-1, 2, 300) * 1.0})
    table = table.assign(y=rng.normal(table["t"] + table["score"]), site=rng.integers(0, 2, 300))
    table.loc[:19, "score"] = np.nan

    def effects(table, by):
        fit = cfpp.SCM.from_formulas("y ~ t + score", table).fit(table, **QUICK)
        return cfpp.effect(fit.abduct(), "t", "y", by=by)

    with pytest.raises(QueryError, match=r"empty cells are imputed.*astype"):
        effects(table, "score")
    assert effects(table.astype({"score": "category"}), "score").sizes["score"] == 3
    with pytest.raises(UnknownNameError, match=re.escape("`by=table['site']`")):
        effects(table, "site")
    assert effects(table, table["site"]).sizes["site"] == 2
