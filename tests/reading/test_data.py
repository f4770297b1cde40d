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
from cfpp.data.totals import columns_ending_in_total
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
        CLEAN.rename(columns={"age": " Age", "g": "G", "t": " t ", "y": "Y"}),
        CLEAN.assign(AGE=0, Y=0, B=0),
        CLEAN.assign(g=["a", "\u00e9 ", " b", "e\u0301"]),
        CLEAN.assign(g=pd.Categorical(["a", "\u00e9 ", "b ", "e\u0301"])),
        CLEAN.reindex([0, 9, 1, 2, 3, 8]),
        pl.from_pandas(CLEAN).with_columns(g=pl.Series(list("acbc"), dtype=pl.Categorical)),
        pl.from_pandas(CLEAN).with_columns(g=pl.Series(list("zxyx"), dtype=pl.Enum(list("zyx")))),
        pa.table(CLEAN.to_dict("list") | {"g": pa.array(list("acbc")).dictionary_encode()}),
        pa.Table.from_pandas(CLEAN.assign(g=pd.Categorical(list("zxyx"), list("zyx")))),
        CLEAN.to_dict("list") | {"g": pl.Series(list("acbc"), dtype=pl.Categorical)},
        pl.from_pandas(CLEAN).with_columns(
            g=pl.Series(["1", "10", "2", "10"], dtype=pl.Categorical)
        ),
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


def test_an_index_may_have_the_name_of_a_variable():
    world = cfpp.SCM(model).abduct(CLEAN.set_index("t", drop=False), **FEW)
    assert world.to_dataset()["t_label"].values.tolist() == [0, 1, 0, 1]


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
        (CLEAN.assign(g=["a", "A ", "b", "c"]), r"'a' and 'A'"),
        (CLEAN.assign(y=["1,5", "2", "3", "4"]), r"'y' holds numbers.*'1,5'.*decimal="),
        (CLEAN.assign(age=["1,5", "2,5", "3,5", "1,5"]), r"'age' holds numbers"),
        (CLEAN.assign(age=["20", "n/a", "3", "4"]), r"'age' holds numbers.*'n/a'"),
        (CLEAN.assign(age=["low", "mid", "high", "low"]), r"'age' .* enters arithmetic"),
        (CLEAN.astype({"age": "category"}), r"'age' is categorical.*astype\(float\)"),
        (CLEAN.assign(y=["a", "b", "a", "b"]), r"'y' holds the labels"),
        (CLEAN.assign(age=pd.Timestamp("2020")), r"'age' holds dates"),
        (CLEAN.rename(columns={"y": "Y"}).assign(**{"y ": 0}), r"'y' and the data has 'Y'"),
        (CLEAN.rename(columns={"age": "Age"}).assign(AGE=0), r"'age' and the data has 'Age'"),
        (CLEAN.drop(columns="age"), r"argument 'age' has no column"),
        (CLEAN.drop(columns=["t", "y"]), r"observes nothing"),
        (CLEAN.assign(b=1), r"column 'b'.* is shared"),
        (CLEAN.iloc[:0], r"no rows"),
        (pd.concat([CLEAN, CLEAN[["y"]]], axis=1), r"several columns named 'y'"),
        (CLEAN.to_dict("list") | {"yy": [1, 2, 3, 4]}, r"no variable 'yy'. Did you mean 'y'"),
        (CLEAN.to_dict("list") | {"y": [1, 2, 3]}, r"'y' has 3 values, but the data has 4"),
        (CLEAN.to_dict("list") | {"y": np.ones((4, 1))}, r"'y' has shape \(4, 1\).*ravel"),
        (CLEAN.to_dict("list") | {"age": np.ones((4, 1))}, r"'age' has shape \(n, 1\)"),
        (CLEAN.to_numpy(), r"Pass a DataFrame"),
    ],
)
def test_bad_tables_are_refused_before_sampling(table, message, monkeypatch):
    monkeypatch.setattr("cfpp.inference.sampling.fit", None)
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


def test_an_untidy_table_is_fitted_saved_and_abducted_as_the_clean_one_is(tmp_path):
    def with_a_matrix(X, T=3):
        b = pyro.sample("b", dist.Normal(0, 1).expand([2]).to_event(1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(X @ b + T * pyro.sample("t", dist.Bernoulli(0.5)), 9))

    scm = cfpp.SCM(with_a_matrix, columns={"X": ["age", "g"]})
    untidy = CLEAN.rename(columns={"age": "Age ", "y": "Y"}).reindex([0, 1, 7, 2, 3])
    clean_fit = scm.fit(CLEAN, "svi", **QUICK)
    scm.fit(untidy, "svi", **QUICK).save(tmp_path / "fit.nc")
    loaded = cfpp.load(tmp_path / "fit.nc", scm)
    assert loaded.abduct().do(age=1)["y"].equals(clean_fit.abduct().do(age=1)["y"])
    assert loaded.abduct(untidy, 0).do(t=1)["y"].equals(clean_fit.abduct(CLEAN, 0).do(t=1)["y"])


def test_a_header_is_not_respelled_if_it_names_another_variable():
    def upper_and_lower(X):
        with cfpp.units():
            pyro.sample("x", dist.Normal(X, 1))

    with pytest.raises(CfppError, match="argument 'X' has no column"):
        cfpp.SCM(upper_and_lower).abduct(pd.DataFrame({"x": [1.0, 2.0]}))


def test_without_a_plate_a_header_does_not_turn_a_parameter_into_data():
    def no_plate(age):
        pyro.sample("y", dist.Normal(age * pyro.sample("t", dist.Normal(0, 1)), 1))

    with pytest.raises(CfppError, match=r"'t' and the data has 'T'.*cfpp.units"):
        cfpp.SCM(no_plate).fit(CLEAN.rename(columns={"t": "T"}))


def test_a_blank_row_is_a_unit_if_the_model_takes_nothing_as_given():
    def observed_by_argument(y=None):
        with cfpp.units():
            pyro.sample("y", dist.Normal(0, 1), obs=y)

    world = cfpp.SCM(observed_by_argument).abduct(pd.DataFrame({"y": [1, None, 2]}), **FEW)
    assert world["y"].sizes["unit"] == 3


def ordinary_column(rng):
    n = rng.integers(4, 40)
    kinds = [
        rng.normal(0, 4, n).round(),
        rng.normal(0, 4, n).round(1),
        rng.poisson(rng.uniform(0.05, 3), n),
        rng.lognormal(0, 1.5, n).round(),
    ]
    return kinds[rng.integers(len(kinds))].astype(float)


def test_a_last_row_that_is_the_sum_by_chance_is_a_unit():
    rng = np.random.default_rng(0)
    columns = (ordinary_column(rng) for _ in range(20_000))
    coincidences = [column for column in columns if np.isclose(column[:-1].sum(), column[-1])]
    assert len(coincidences) > 200
    assert not any(columns_ending_in_total([column]) for column in coincidences)


@pytest.mark.parametrize("rows", [20, 500])
def test_a_total_is_known_for_what_it_is(rows):
    rng = np.random.default_rng(0)
    for column in rng.poisson(3, rows), rng.normal(70, 9, rows).round(1), rng.normal(size=rows):
        assert columns_ending_in_total([np.append(column, column.sum()).astype(float)])


@pytest.mark.parametrize("first", [False, True])
def test_a_total_may_be_rounded_beside_a_mean_and_at_either_end(first):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame({"age": rng.uniform(20, 60, 30), "g": 0, "y": rng.normal(9, 2, 30)})
    total = pd.DataFrame({"age": rows["age"].mean(), "g": 0, "y": rows["y"].sum().round()}, ["all"])
    with pytest.raises(CfppError, match=r"row of 'y' is the sum.*'all'"):
        cfpp.SCM(model).abduct(pd.concat([total, rows] if first else [rows, total]))
