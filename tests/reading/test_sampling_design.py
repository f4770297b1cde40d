"""The columns that say how a table was sampled: as people keep them, and when they are bad."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro import poutine

import cfpp
from cfpp.errors import CfppError
from tests.helpers import QUICK, assert_always

TABLE = pd.DataFrame(
    {"x": [0.0, 1, 2, 3], "y": [1, 0, 1, 1], "n": [3, 1, 2, 7], "ward": list("abab")},
    list("pqrs"),
)


def model(x):
    with cfpp.units():
        y = pyro.sample("y", dist.Bernoulli(0.5))
        pyro.sample("kept", dist.Bernoulli(0.1 + 0.8 * y))
        pyro.sample("amount", dist.Normal(y, 1))
        pyro.deterministic("twice", 2 * y)
        pyro.deterministic("large", x > 1)


def mean_of_y(table, **design):
    world = cfpp.SCM(model).abduct(table, draws=5, seed=0, **design)
    return world.mean("y", target="sample")


@pytest.mark.parametrize("keyword", ["counts", "weights"])
@pytest.mark.parametrize(
    "table",
    [
        TABLE,
        TABLE.astype({"n": "Int64"}),
        TABLE.astype({"n": "float32"}),
        TABLE.astype({"n": str}),
        TABLE.astype({"n": "category"}),
        TABLE.rename(columns={"n": " N "}),
        TABLE.set_index(["ward", "n"]),
        TABLE.reindex([*"pqrs", "blank"]),
        {name: TABLE[name].to_numpy() for name in ("x", "y", "n")},
    ],
)
def test_a_column_as_people_keep_it(table, keyword):
    assert_always(mean_of_y(table, **{keyword: "n"}), 12 / 13)


@pytest.mark.parametrize(
    ("column", "design", "message"),
    [
        ([3, -1, 2, 7], {"counts": "n"}, "is -1 in row 'q'.*not negative"),
        ([3, None, 2, 7], {"counts": "n"}, "no value in row 'q'"),
        ([3, 1.5, 2, 7], {"counts": "n"}, "is 1.5 in row 'q'.*`weights=`"),
        ([3, "few", 2, 7], {"counts": "n"}, "must be a number, but is 'few'"),
        ([0, 0, 0, 0], {"counts": "n"}, "0 in every row"),
        ([3, 1e8, 2, 7], {"counts": "n"}, "limit is 10,000,000"),
        ([3, -1, 2, 7], {"weights": "n"}, "not negative"),
        ([3, np.inf, 2, 7], {"weights": "n"}, "must be finite"),
        ([3, None, 2, 7], {"weights": "n"}, "no value in row 'q'"),
        (["a", " ", "b", "b"], {"cluster": "n"}, "no value in row 'q'"),
        (["a", "A", "b", "b"], {"cluster": "n"}, "both 'a' and 'A'"),
        ([1, 1, 1, 1], {"cluster": "n"}, "one cluster"),
        ([3, 0, 2, 0], {"cluster": "ward", "counts": "n"}, "one cluster"),
        ([3, 1, 2, 7], {"weights": ""}, "is empty"),
        ([3, 1, 2, 7], {"cluster": "wrd"}, "no column.*Did you mean 'ward'"),
        ([3, 1, 2, 7], {"weights": TABLE["n"]}, "name of one column"),
        ([3, 1, 2, 7], {"weights": "n", "counts": "n"}, "both"),
        ([3, 1, 2, 7], {"selected": "amount"}, "0 or 1"),
        ([3, 1, 2, 7], {"selected": "twice"}, "0 or 1"),
        ([3, 1, 2, 7], {"selected": "x"}, "0 or 1"),
        ([3, 1, 2, 7], {"selected": "large"}, "arguments alone"),
        ([3, 1, 2, 7], {"selected": "y"}, "it is 0 in row 'q'"),
        ([3, 1, 2, 7], {"selected": "kep"}, "Did you mean 'kept'"),
    ],
)
def test_a_bad_column_is_refused(column, design, message):
    with pytest.raises(CfppError, match=message):
        mean_of_y(TABLE.assign(n=column), **design)


def test_a_row_of_total_counts_is_refused():
    table = pd.DataFrame({"x": 1.0, "y": [1, 0, 1, None], "n": [3, 1, 2, 6]})
    with pytest.raises(CfppError, match="last row of the counts"):
        mean_of_y(table, counts="n")


def scaled_model(by_x, by_y):
    def with_scales(n):
        p = pyro.sample("p", dist.Beta(1, 1))
        with cfpp.units():
            with poutine.scale(scale=by_x(n)):
                x = pyro.sample("x", dist.Normal(0, 1))
            with poutine.scale(scale=by_y(n, p)):
                pyro.sample("y", dist.Bernoulli(p * x.sigmoid()))

    return with_scales


@pytest.mark.parametrize(
    ("by_x", "by_y", "message"),
    [
        (lambda n: n / 2, lambda n, p: n / 2, "is 1.5 in rows.*`weights=`"),
        (lambda n: 1.0, lambda n, p: n, "not applied to 'x'"),
        (lambda n: n + 1, lambda n, p: n, "different scales"),
        (lambda n: n, lambda n, p: n / p, "depends on 'p'"),
    ],
)
def test_a_scale_that_is_no_count_is_refused(by_x, by_y, message):
    with pytest.raises(CfppError, match=message):
        cfpp.SCM(scaled_model(by_x, by_y)).fit(TABLE)


def test_a_scale_that_the_model_holds_is_about_the_fitted_table_alone():
    counts = torch.tensor([3.0, 1, 2, 7])
    fit = cfpp.SCM(scaled_model(lambda n: counts, lambda n, p: counts)).fit(TABLE, **QUICK)
    assert_always(fit.abduct().mean("y", target="sample"), 12 / 13)
    assert_always(fit.abduct(TABLE).mean("y", target="sample"), 3 / 4)


def test_a_model_of_a_fixed_size_cannot_repeat_its_rows():
    def four_rows():
        p = pyro.sample("p", dist.Beta(1, 1))
        with pyro.plate("rows", 4):
            pyro.sample("y", dist.Bernoulli(p))

    with pytest.raises(CfppError, match="written for 4 rows"):
        cfpp.SCM(four_rows).fit(TABLE, counts="n")


def test_weights_that_are_also_the_scale_are_refused():
    with pytest.raises(CfppError, match="count twice"):
        cfpp.SCM(scaled_model(lambda n: n, lambda n, p: n)).fit(TABLE, weights="n")
