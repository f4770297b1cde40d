"""Advice on how to mend a table."""

import io

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch

import cfpp
from tests.advice import FEW, advises
from tests.helpers import assert_always, assert_mean

TABLE = pd.DataFrame({"x": [0.5, 2.0, 4.0], "y": [1.5, 4.5, 7.5]})
NOISE = np.array([0.5, 0.5, -0.5])


def doubling(x):
    with cfpp.units():
        pyro.sample("y", dist.Normal(2 * x, 1))


def by_class(x):
    with cfpp.units():
        pyro.sample("y", dist.Normal(torch.tensor([1.0, 4.0, 8.0])[x], 1))


def noise(table, model=doubling, **options):
    return cfpp.SCM(model, **options).abduct(table, **FEW).noise("y")[0, 0].values


def test_options_of_read_csv():
    for text, option, value in [
        (TABLE.to_csv(sep=";"), "sep", ";"),
        (TABLE.to_csv(decimal=","), "decimal", ","),
        ("A title,,\n" + TABLE.to_csv(), "skiprows", 1),
        (TABLE.to_csv() + "3,1,n.d.\n", "na_values", "n.d."),
    ]:
        with advises(f"`{option}=`"):
            noise(pd.read_csv(io.StringIO(text)))
        assert_always(noise(pd.read_csv(io.StringIO(text), **{option: value}))[:3], NOISE)


def test_a_column_is_mapped():
    for column, name in ("x", "dose"), ("y", "y (kg)"):
        table = TABLE.rename(columns={column: name})
        with advises(f"columns={{'{column}': "):
            noise(table)
        assert_always(noise(table, columns={column: name}), NOISE)


def test_an_argument_with_gaps_becomes_a_site():
    def with_a_site():
        with cfpp.units():
            pyro.sample("y", dist.Normal(2 * pyro.sample("x", dist.Normal(0, 1)), 1))

    table = TABLE.assign(x=[None, 2.0, 4.0])
    with advises("drop those rows, or make it a `pyro.sample` site"):
        noise(table)
    assert_always(noise(table.dropna()), NOISE[1:])
    x = cfpp.SCM(with_a_site).abduct(table, seed=0)["x"].sel(unit=0)
    assert_mean(x, 2 * 1.5 / 5, within=0.1)


def test_categories_in_arithmetic():
    column = TABLE["x"].astype("category")
    with advises(r"astype\(float\).*rename_categories\(range\(3\)\)"):
        noise(TABLE.assign(x=column))
    assert_always(noise(TABLE.assign(x=column.astype(float))), NOISE)
    codes = column.cat.rename_categories(range(3))
    assert_always(noise(TABLE.assign(x=codes)), TABLE["y"] - [0, 2, 4])
    with advises("'x' has no value in row 0"):  # `.cat.codes` would have made it -1
        noise(TABLE.assign(x=codes.mask(TABLE["x"] < 1)))


def test_words_are_given_an_order():
    words = pd.Series(["low", "mid", "high"])
    with advises(r"pd.Categorical\(column, categories=\[\.\.\.\], ordered=True\)"):
        noise(TABLE.assign(x=words))
    ordered = pd.Categorical(words, categories=["low", "mid", "high"], ordered=True)
    assert_always(noise(TABLE.assign(x=ordered)), TABLE["y"] - [0, 2, 4])


def test_an_index_is_coded():
    table = TABLE.assign(x=[10, 20, 30])
    with advises(r"astype\('category'\)"):
        noise(table, by_class)
    assert_always(noise(table.astype({"x": "category"}), by_class), NOISE)


def test_spellings_are_merged_or_kept_apart():
    table = pd.DataFrame({"x": ["a", "A", "b", "c"], "y": 0.0})
    with advises(r"str.lower.*astype\('category'\)"):
        noise(table, by_class)
    assert_always(noise(table.assign(x=table["x"].str.lower()), by_class), [-1, -1, -4, -8])
    assert_always(noise(table[:3].astype({"x": "category"}), by_class), [-4, -1, -8])


def test_all_the_labels_are_listed():
    table = TABLE.assign(x=["a", "c", "c"])
    with advises("List them all"):
        noise(table, by_class)
    listed = table.assign(x=pd.Categorical(table["x"], categories=["a", "b", "c"]))
    assert_always(noise(listed, by_class), TABLE["y"] - [1, 8, 8])


def test_amounts_and_dates_are_converted():
    with advises("Convert it to numbers"):
        noise(TABLE.assign(x=["0.5 mg", "2 mg", "4 mg"]))
    stays = pd.to_timedelta(TABLE["x"], "D")
    with advises("Convert it to a number, such as days"):
        noise(TABLE.assign(x=stays))
    assert_always(noise(TABLE.assign(x=stays / pd.Timedelta(days=1))), NOISE)


def test_lists_are_spread_over_columns():
    def summed(x):
        doubling(x.sum(-1))

    with advises("Spread it over several columns"):
        noise(TABLE.assign(x=[[0, 0.5], [1, 1], [3, 1]]), summed)
    spread = TABLE[["y"]].assign(a=[0, 1, 3], b=[0.5, 1, 1])
    assert_always(noise(spread, summed, columns={"x": ["a", "b"]}), NOISE)


def test_a_tall_array_is_flattened():
    tall = {"x": TABLE[["x"]].to_numpy(), "y": TABLE["y"].to_numpy()}
    with advises(r"`.ravel\(\)` in the data or `.squeeze\(-1\)` in the model"):
        noise(tall)
    assert_always(noise(tall | {"x": tall["x"].ravel()}), NOISE)
    assert_always(noise(tall, lambda x: doubling(x.squeeze(-1))), NOISE)


def test_a_total_is_dropped_or_moved():
    rows = pd.concat([TABLE] * 4, ignore_index=True)
    table = pd.concat([rows, rows.sum().to_frame("total").T])
    with advises(r"drop it \(its label is 'total'\). If it is a unit, move it to the middle"):
        noise(table)
    assert_always(noise(table.drop("total")), np.tile(NOISE, 4))
    assert_always(noise(table.iloc[np.roll(range(13), 5)])[4], 4 * NOISE.sum())
