"""Tables as people keep them give the clean answer, or a message that names the cause."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from cfpp.errors import CfppError, QueryError
from tests.helpers import QUICK, assert_always

CLEAN = pd.DataFrame(
    {"age": [20.0, 30, 120, 50], "g": [0, 2, 1, 2], "t": [0, 1, 0, 1], "y": [1.5, 2, 3, 4]}
)
EXACT = (
    CLEAN["y"] + (1 - CLEAN["t"]) * (CLEAN["age"] ** 2 + np.array([1, 5, 9])[CLEAN["g"]])
).to_numpy()
FEW = {"draws": 3, "chains": 1, "seed": 0}


def model(age, g):
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(t * (age**2 + torch.tensor([1, 5, 9])[g]), 1))


def learner(age, g):
    b = pyro.sample("b", dist.Normal(0, 1).expand([3]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(b[g] * t + age / 100, 1))


@pytest.mark.parametrize(
    "table",
    [
        CLEAN.astype({"age": "int8", "g": "float32", "t": bool}),
        CLEAN.convert_dtypes().astype({"t": "boolean"}),
        CLEAN.convert_dtypes(dtype_backend="pyarrow"),
        CLEAN.astype(object),
        CLEAN.astype(str),
        CLEAN.astype({"g": "category", "t": "category", "y": "category"}),
        CLEAN.assign(g=["a", "c", "b", "c"]),
        CLEAN.assign(g=pd.Categorical(["z", "x", "y", "x"], ["z", "y", "x"])),
        CLEAN.assign(g=pd.Categorical([10, 30, 20, 30])),
        CLEAN.assign(note=["a", None, [1], 2.0], when=pd.Timestamp("2020")).iloc[:, ::-1],
        CLEAN.set_axis([7, 7, 3, 3]),
        CLEAN.set_axis(pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", None])),
        CLEAN.set_axis(pd.date_range("2020", periods=4)),
        pl.from_pandas(CLEAN),
        pa.Table.from_pandas(CLEAN),
        CLEAN.to_dict("list"),
        {name: torch.tensor(column.to_numpy()) for name, column in CLEAN.items()},
        dict(CLEAN.items()) | {"y": CLEAN["y"][::-1]},
    ],
)
def test_other_forms_of_a_table(table):
    assert_always(cfpp.SCM(model).abduct(table, **FEW).do(t=1)["y"] - EXACT, 0)


@pytest.mark.parametrize("unit", [CLEAN.iloc[2], CLEAN.iloc[2].to_dict()])
def test_one_unit_has_no_unit_dimension(unit):
    y = cfpp.SCM(model).abduct(unit, **FEW).do(t=1)["y"]
    assert y.dims == ("chain", "draw")
    assert_always(y, EXACT[2])


def test_an_odd_index_stays_as_coordinates():
    index = pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "visit"])
    world = cfpp.SCM(model).abduct(CLEAN.set_axis(index), **FEW)
    y = world["y"]
    assert y["unit"].values.tolist() == [0, 1, 2, 3]
    assert y["site"].values.tolist() == ["a", "a", "b", "b"]
    assert world.to_frame().index.equals(index)
    assert_always(world.do(age=pd.Series([1, 2, 3, 4], index)[::-1])["age"] - [1, 2, 3, 4], 0)
    assert len(cfpp.summary(y)) == 4


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (CLEAN.assign(t=[0, 2, 0, 3]), r"'t' is 2 in rows 1, 3, .* 0 or 1"),
        (CLEAN.assign(y=[1, np.inf, 2, 3]), r"'y' is inf in row 1"),
        (CLEAN.assign(age=[1, 2, np.nan, 3]), r"'age' has no value in row 2.*argument"),
        (CLEAN.assign(g=[0, -1, 1, 1]), r"'g' is -1 in row 1.*index from 0 to 2"),
        (CLEAN.assign(g=[0, 3, 1, 1]), r"'g' as an index"),
        (CLEAN.assign(g=[0, 0.5, 1, 1]), r"'g' as an index"),
        (CLEAN.assign(g=["a", "b", "a", "b"]), r"'g' has 2 label.*3 classes"),
        (CLEAN.assign(g=["a", "b", "c", "cc"]), r"'g' has 4 labels"),
        (CLEAN.assign(g=["a", "A ", "b", "c"]), r"'a' and 'A '"),
        (CLEAN.assign(y=["1,5", "2", "3", "4"]), r"'y' holds numbers.*'1,5'.*decimal="),
        (CLEAN.assign(age=["1,5", "2,5", "3,5", "1,5"]), r"'age' holds numbers"),
        (CLEAN.assign(age=["20", "n/a", "3", "4"]), r"'age' holds numbers.*'n/a'"),
        (CLEAN.assign(age=["low", "mid", "high", "low"]), r"'age' .* enters arithmetic"),
        (CLEAN.astype({"age": "category"}), r"'age' is categorical.*astype\(float\)"),
        (CLEAN.assign(y=["a", "b", "a", "b"]), r"'y' holds the labels"),
        (CLEAN.assign(age=pd.Timestamp("2020")), r"'age' holds dates"),
        (CLEAN.rename(columns={"y": "Y"}), r"'y' and the data has 'Y'"),
        (CLEAN.rename(columns={"t": " t "}), r"'t' and the data has ' t '"),
        (CLEAN.rename(columns={"age": "Age"}), r"'Age'"),
        (CLEAN.drop(columns="age"), r"argument 'age' has no column"),
        (CLEAN.drop(columns=["t", "y"]), r"observes nothing"),
        (CLEAN.assign(b=1), r"column 'b'.* is shared"),
        (CLEAN.iloc[:0], r"no rows"),
        (pd.concat([CLEAN, CLEAN[["y"]]], axis=1), r"several columns named 'y'"),
        (CLEAN.to_dict("list") | {"yy": [1, 2, 3, 4]}, r"no variable 'yy'. Did you mean 'y'"),
        (CLEAN.to_dict("list") | {"y": [1, 2, 3]}, r"'y' has 3 values, but there are 4"),
        (CLEAN.to_dict("list") | {"y": np.ones((4, 1))}, r"'y' has shape \(4, 1\).*ravel"),
        (CLEAN.to_dict("list") | {"age": np.ones((4, 1))}, r"'age' has shape \(n, 1\)"),
        (CLEAN.to_numpy(), r"Pass a DataFrame"),
    ],
)
def test_bad_tables_are_refused_before_sampling(table, message, monkeypatch):
    monkeypatch.setattr("cfpp.inference.fitting.fit", None)
    with pytest.raises(CfppError, match=message):
        cfpp.SCM(learner).fit(table)


def test_labels_are_fixed_at_the_fit():
    table = CLEAN.assign(g=["a", "c", "b", "c"], t=["untreated", "treated"] * 2)
    fit = cfpp.SCM(learner).fit(table, "svi", **QUICK)
    world = fit.abduct({"age": 30, "g": "c", "t": "treated", "y": 1})
    assert world["g"].attrs["categories"] == ["a", "b", "c"]
    assert (world["g"] == 2).all()
    assert_always(world.do(t="untreated")["y"] - 1 - fit.posterior["b"].sel(b_dim_0="c"), 0)
    assert fit.abduct().to_frame()["g"].tolist() == table["g"].tolist()
    with pytest.raises(CfppError, match=r"level 'd'.*not seen"):
        fit.abduct(table.assign(g="d"))
    with pytest.raises(QueryError, match="Did you mean 'treated'"):
        world.do(t="Treated")
    with pytest.raises(QueryError, match=r"values=\('treated', 'untreated'\)"):
        cfpp.effect(world, "t", "y")


def test_an_ordered_family_needs_an_order():
    def graded(x):
        with cfpp.units():
            pyro.sample("grade", dist.OrderedLogistic(x, torch.tensor([-1.0, 1.0])))

    table = pd.DataFrame({"x": 0.0, "grade": ["low", "mid", "high"]})
    with pytest.raises(CfppError, match="ordered=True"):
        cfpp.SCM(graded).abduct(table)
    table["grade"] = pd.Categorical(table["grade"], table["grade"], ordered=True)
    world = cfpp.SCM(graded).abduct(table, seed=0)
    raised = world.do(x=dist.Uniform(0, 2))["grade"]
    assert (raised >= world["grade"]).all() and (raised > world["grade"]).any()
