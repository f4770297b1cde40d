"""The change that a failed noise check suggests makes it pass."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

import cfpp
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
