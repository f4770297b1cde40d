"""Each fault in formulas, in a graph or in their table is named."""

import re

import numpy as np
import pandas as pd
import pyro.distributions as dist
import pytest

import cfpp
from cfpp.errors import CfppError
from tests.formulas.test_linear_terms import SVI, people

TABLE = people(60).assign(
    months=lambda d: 12 * d["age"],
    one=1,
    name=[f"person {i}" for i in range(60)],
    visits=np.arange(60) % 4,
    clinic=lambda d: d["region"].where(d.index != 7),
    day=pd.Timestamp("2020-01-01"),
)


@pytest.mark.parametrize(
    ("formulas", "options", "words"),
    [
        ("y ~ agee", {}, "no column 'agee'. Did you mean 'age'?"),
        (["y ~ t", "t ~ age", "age ~ y"], {}, "cycle: 't' -> 'y' -> 'age' -> 't'"),
        (["y ~ t", "y ~ age"], {}, "2 formulas for 'y'"),
        ("y ~ t + age + months", {}, "'months' of 'y', as it follows from 'age'"),
        ("y ~ t + one", {}, "'one' has fewer than two different values"),
        ("y ~ t + I(age > 0)", {}, "'I(age > 0)' of 'y', as it is the same in every row"),
        ("y ~ t + name", {}, "61 coefficients, and 60 rows"),
        ("y ~ s(t)", {}, "'y_s(t)', as its variable has only 2 values"),
        ("y ~ log(visits)", {}, "`log(visits)` of 'y ~ log(visits)' is not a finite number"),
        ("y ~ log(region)", {}, "'region' holds the labels"),
        ("y ~ I(region == 'West side')", {}, "no label 'West side'"),
        ("y ~ day", {}, "holds dates"),
        ("y ~ age**2", {}, "written `I(age ** 2)`"),
        ("y ~ (age - 40)**2", {}, "`40` is not a term"),
        ("y ~ age + (age - year)**2", {}, "written `I(( age - year ) ** 2)`"),
        ("y ~ I(age > 40 & t)", {}, "Put each comparison in brackets"),
        ("y ~ poly(age, 2, raw=True)", {}, "takes just a variable"),
        ("y ~ offset(age, k=1)", {}, "and nothing else"),
        ("y ~ (1 | name)", {}, "has just one row"),
        ("y ~ .", {}, "so list them"),
        ("y ~ gp(age, name)", {}, "'name', which has 60 levels in 60 rows"),
        (["visits ~ age", "sigma(visits) ~ gp(age)"], {}, "Many rows of 'visits' are exactly 0"),
        ("y ~ I(age^2)", {}, "For a power, write `**`"),
        ("y ~ 2:age", {}, "`2` is not a term"),
        ("y ~ lgo(age)", {}, "no function 'lgo'"),
        ("y ~ lag(age)", {}, "Pass `unit=` and `time=`"),
        ("y ~ s(age):t", {}, "Write `s(x, by=t)`"),
        ("y ~ s(age, year)", {}, "use `gp`"),
        ("y ~ s(age, bs='cr')", {}, "and nothing else"),
        ("y ~ t | region", {}, "brackets of its own"),
        ("y ~ t * (1 | region)", {}, "can only be added"),
        ("y ~ (1 | region/grade)", {}, "For nested groups"),
        ("y ~ region + (1 | region)", {}, "'region' names groups"),
        ("y ~ (1 | clinic)", {}, "'clinic' names groups, and is empty"),
        ("y ~ log(age", {}, "cannot be read"),
        ("y = age", {}, "needs one `~`"),
        ("y + t ~ age", {}, "one column"),
        ("log(age) ~ t", {}, "'lognormal'"),
        (["y ~ t", "shape(y) ~ t"], {}, "Its own are 'sigma'"),
        ("y ~ I(age + __import__('os').getpid())", {}, "no function"),
        ("y ~ t", {"families": {"y": "poisson"}}, "'poisson' does not fit 'y': it gives whole"),
        ("visits ~ t", {"families": {"visits": "gamma"}}, "such as 'hurdle_gamma'"),
        ("age ~ t", {"families": {"age": "hurdle_gamma"}}, "needs both zeros"),
        ("visits ~ t", {"families": {"visits": "bernoulli"}}, "4 different values"),
        ("region ~ t", {"families": {"region": "normal"}}, "it gives amounts"),
        ("region ~ t", {"families": {"region": "ordered"}}, "have no order"),
        ("y ~ t", {"families": {"y": "studnet"}}, "Did you mean 'student'?"),
        ("y ~ t", {"families": {"t": "bernoulli"}}, "'t', which has no formula"),
        ("y ~ t", {"priors": {"y_sigm": dist.HalfNormal(1)}}, "Did you mean 'y_sigma'?"),
        ("y ~ t", {"priors": {"y_sigma": dist.Normal(0, 1)}}, "must be positive"),
        ("y ~ t", {"priors": {"y_sigma": 3}}, "Give a Pyro distribution"),
    ],
)
def test_formulas(formulas, options, words):
    with pytest.raises(CfppError, match=re.escape(words)):
        cfpp.SCM.from_formulas(formulas, TABLE, **options)


@pytest.mark.parametrize(
    ("graph", "treatments", "words"),
    [
        (cfpp.Graph([("t", "y")], confounded=[("t", "y")]), [], "hidden common cause"),
        ([("u", "t"), ("u", "y"), ("t", "y")], [], "no column 'u'"),
        ([("t", "y"), ("y", "t")], [], "cycle"),
        ([("t", "y")], ["T"], "Did you mean 't'?"),
        ([], [], "no edges"),
    ],
)
def test_graphs(graph, treatments, words):
    with pytest.raises(CfppError, match=re.escape(words)):
        cfpp.SCM.from_graph(graph, TABLE, treatments)


@pytest.mark.parametrize("formula", ["y ~ t + age", "y ~ gp(t, age)"])
def test_the_table_of_the_fit_must_determine_the_terms_too(formula):
    with pytest.raises(CfppError, match=r"cannot determine .*'t'"):
        cfpp.SCM.from_formulas(formula, TABLE).fit(TABLE[TABLE["t"] == 1], **SVI)


@pytest.mark.parametrize(("column", "times"), [("y", 1000), ("age", 0.001)])
def test_the_table_of_the_fit_must_be_on_the_scale_of_the_priors(column, times):
    other = TABLE.assign(**{column: TABLE[column] * times})
    with pytest.raises(CfppError, match=f"'{column}' is on another scale"):
        cfpp.SCM.from_formulas("y ~ t + age", TABLE).fit(other, **SVI)


def test_a_precomputed_column_with_gaps_is_not_left_stale():
    table = people(200).assign(square=lambda d: (d["age"] ** 2).where(d.index % 20 > 0))
    world = cfpp.SCM.from_formulas("y ~ age + square", table).simulate(table, draws=5)
    with pytest.raises(CfppError, match="'square' is a function of 'age'"):
        world.do(age=30)
