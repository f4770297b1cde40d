"""A file as people save it gives the clean file's answer, or a message that names the cause."""

import io

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from cfpp.errors import DataError

TABLE = pd.DataFrame({"dose": [5, 10] * 6, "t": ["no", "yes", "yes"] * 4, "y": np.arange(12) + 0.5})
CLEAN = TABLE.to_csv(index=False)


def model(dose):
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(dose * t, 1))


def sites_only():
    pyro.sample("y", dist.Normal(pyro.sample("t", dist.Bernoulli(0.5)), 1))


def untreated(text, model=model):
    world = cfpp.SCM(model).abduct(pd.read_csv(io.StringIO(text)), draws=2, seed=0)
    return world.do(t="no")["y"][0, 0]


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n\r\n"),
        CLEAN.replace("yes", "Yes"),
        CLEAN.replace(".5", ".5 "),
        TABLE.to_csv(quoting=1),
        CLEAN.replace("dose,t,y", " Dose, T ,Y "),
        CLEAN.replace("yes", " yes ", 2),
        CLEAN + ",,\n , ,\n",
    ],
)
def test_the_same_answer(text):
    np.testing.assert_allclose(untreated(text), TABLE["y"] - TABLE["dose"] * (TABLE["t"] == "yes"))


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (TABLE.to_csv(index=False, sep=";", decimal=","), "'dose'.*`sep=`"),
        (TABLE.to_csv(index=False, decimal=","), "'y'.*`decimal=`"),
        ("Trial of 2020,,\n" + CLEAN, "'dose'.*`skiprows=`"),
        (CLEAN.replace(",y\n", ', "y"\n'), "'y' and the data has"),
        (CLEAN.replace(",y\n", ",y\u200b\n"), "'y' and the data has"),
        (CLEAN.replace(",y\n", ",y (kg)\n"), r"'y' and the data has 'y \(kg\)'"),
        (CLEAN.replace("yes", "Yes", 1), "'t' has both"),
        (CLEAN.replace("no", "-"), "'t' has the text '-'"),
        (CLEAN.replace("3.5", "n.d."), "'y'.*'n.d.'"),
        (CLEAN + ",no,\n", "'dose' has no value in row 12"),
        (CLEAN + "90,,72\n,,\n", "'dose', 'y' is the sum"),
        (CLEAN + "90,,72\n", "'dose', 'y' is the sum"),
        *(
            (TABLE.assign(dose=TABLE["dose"].map(form.format)).to_csv(), "'dose' holds the text")
            for form in ("{} mg", "'{}", "USD {}")
        ),
    ],
)
def test_a_message_that_names_the_cause(text, says):
    with pytest.raises(DataError, match=says):
        untreated(text)


def test_a_table_with_no_known_column_is_not_taken_for_no_evidence():
    with pytest.raises(DataError, match=r"observes nothing.*`sep=`"):
        untreated(TABLE.to_csv(sep=";"), sites_only)
    assert cfpp.SCM(sites_only).abduct(TABLE[[]], draws=2)["y"].shape == (4, 2, 12)
