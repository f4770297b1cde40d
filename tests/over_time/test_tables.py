"""Long tables as people keep them, and those that are refused."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from cfpp.errors import DataError, ModelError, QueryError
from tests.helpers import assert_always


def stock(size):
    with cfpp.units():
        dose = pyro.sample("dose", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(0.5 * cfpp.lag("y", initial=0) + size * dose, 1))
        pyro.sample("died", dist.Bernoulli(0.01))


TABLE = pd.DataFrame(
    {"id": [1, 1, 1, 2, 2, 2], "t": [0, 1, 2] * 2, "size": [1, 1, 1, 2, 2, 2], "died": 0}
).assign(dose=[0, 1, 0, 0, 0, 1], y=[0.5, 1.0, -1.0, 2.0, 0.0, 3.0])
ALWAYS = np.array([[1.5, 1.5, 0.25], [4, 3, 4.5]])


def world_of(table, model=stock, **keywords):
    scm = cfpp.SCM(model, **{"unit": "id", "time": "t", "ends": "died"} | keywords)
    return scm.abduct(table, draws=3, chains=1, seed=0)


TIMES = {
    "years": [1990, 1995, 2000],
    "fractions": [0.1, 0.2, 0.30000000000000004],
    "days": pd.date_range("2020-02-28", periods=3),
    "weeks": pd.date_range("2020-02-28", periods=3, freq="7D"),
    "hours": pd.date_range("2021-03-28", periods=3, freq="h", tz="Europe/London"),
    "days across a change of clocks": pd.date_range("2021-03-27", periods=3, tz="Europe/London"),
    "months": pd.to_datetime(["2020-01-15", "2020-02-15", "2020-03-15"]),
    "ends of months": pd.date_range("2020-01-31", periods=3, freq="ME"),
    "quarters": pd.period_range("2019Q4", periods=3, freq="Q"),
}


@pytest.mark.parametrize("kind", TIMES)
def test_any_regular_times_label_the_periods(kind):
    times = pd.Index(TIMES[kind])
    world = world_of(TABLE.assign(t=times.take(TABLE["t"])))
    assert_always(world.do(dose=1)["y"][0, 0], ALWAYS)
    if kind != "fractions":
        assert world["y"].indexes["time"].equals(times)
        assert world.mean("y").indexes["time"].equals(times)
    from_second = world.do(dose={times[1]: 1, times[2]: 1})["y"]
    by_rule = world.do(dose=lambda v: (v.time >= times[1]) | (v["dose"] == 1))["y"]
    assert_always(from_second[0, 0], [[0.5, 1, 0], [2, 2, 4]])
    assert_always(by_rule, from_second)


KEPT = {
    "shuffled": TABLE.sample(frac=1, random_state=0),
    "in the index": TABLE.set_index(["id", "t"]),
    "one in the index": TABLE.set_index("t"),
    "headers in capitals": TABLE.rename(columns=str.upper),
    "text": TABLE.astype({"id": str, "t": str}),
    "dates as text": TABLE.assign(t=["2020-01-01", "2020-02-01", "2020-03-01"] * 2),
    "categories": TABLE.astype({"id": "category", "t": "category"}),
    "nullable": TABLE.convert_dtypes(),
    "a blank row": TABLE.reindex([0, 1, 2, 99, 3, 4, 5]),
    "a dict": {name: column.to_numpy() for name, column in TABLE.items()},
}


@pytest.mark.parametrize("how", KEPT)
def test_a_table_gives_one_answer_however_it_is_kept(how):
    assert_always(world_of(KEPT[how]).do(dose=1)["y"][0, 0], ALWAYS)


def test_a_row_that_is_left_out_is_a_row_that_is_empty():
    emptied = TABLE.astype(float)
    emptied.loc[1, ["size", "died", "dose", "y"]] = np.nan
    assert_always(world_of(TABLE.drop(1))["y"], world_of(emptied)["y"])


def test_a_frame_of_a_world_is_a_table_for_it():
    assert_always(world_of(world_of(TABLE).to_frame()).do(dose=1)["y"][0, 0], ALWAYS)


@pytest.mark.parametrize(
    ("table", "words"),
    [
        (TABLE.assign(t=[0, 1, 1, 0, 1, 2]), "more than once, in rows 1, 2"),
        (TABLE.assign(t=[0, 2, 4, 0, 2, 3]), "is 3 in row 5, which is off the grid.*`step=`"),
        (TABLE.assign(t=[0, 1, None, 0, 1, 2]), "is empty in row 2"),
        (TABLE.assign(t=["1/2/20", "1/3/20", "1/4/20"] * 2), "pd.to_datetime"),
        (TABLE.assign(t=[0, 1, 2, 0, 1, 10**7]), "limit is 100,000"),
        (TABLE.assign(died=[0, 1, 0, 0, 0, 0]), "after its end, at time 2 for unit 1"),
        (TABLE.drop(columns="t"), "no column 't'"),
        (TABLE.assign(size=[1, 2, 3, 4, 5, 6]).drop(1), "'size' is needed at time 1 for unit 1"),
    ],
)
def test_a_bad_table_is_refused_with_its_rows(table, words):
    with pytest.raises(DataError, match=words):
        world_of(table)


def test_a_declared_step_makes_periods_of_the_gaps():
    assert world_of(TABLE.assign(t=[0, 2, 4, 0, 2, 3]), step=1)["y"].sizes["time"] == 5


def lagging(*arguments, **keywords):
    def model():
        with cfpp.units():
            pyro.sample("y", dist.Normal(cfpp.lag(*arguments, **keywords), 1))

    return model


def test_mistakes_with_lags_name_their_fix():
    with pytest.raises(ModelError, match="unit="):
        cfpp.SCM(lagging("y")).abduct(TABLE)
    with pytest.raises(ModelError, match="Did you mean 'y'"):
        world_of(TABLE, lagging("Y"), ends=())
    with pytest.raises(ModelError, match="write `initial=`"):
        world_of(TABLE, lagging("y", 0), ends=())
    with pytest.raises(DataError, match="no exact value at time 0 for unit 1"):
        world_of(TABLE.assign(y=TABLE["y"].mask(TABLE.index == 0)), lagging("y"), ends=())
    with pytest.raises(ModelError, match="must be a site of a unit that is 0 or 1"):
        world_of(TABLE, ends="y")


def test_a_total_needs_a_start():
    def model():
        with cfpp.units():
            total = pyro.deterministic("total", cfpp.lag("total") + 1)
            pyro.sample("y", dist.Normal(total, 1))

    with pytest.raises(ModelError, match="initial=0"):
        world_of(TABLE, model, ends=())


def test_a_column_of_lags_is_refused_in_favour_of_lag():
    def model(dose, last_dose):
        with cfpp.units():
            pyro.sample("y", dist.Normal(dose + last_dose, 1))

    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.arange(30).repeat(5), "t": np.tile(range(5), 30), "y": 0.0})
    table["dose"] = rng.normal(size=150)
    table["last_dose"] = table.groupby("id")["dose"].shift(fill_value=0)
    for scm in cfpp.SCM(model), cfpp.SCM(model, unit="id", time="t"):
        with pytest.raises(QueryError, match=r"`cfpp\.lag`"):
            scm.abduct(table, draws=2).do(dose=0)
