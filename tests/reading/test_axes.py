"""An axis carries the labels of the column that indexes it, or of those that it multiplies."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from tests.helpers import QUICK, assert_always, assert_mean

STATES, COLUMNS = ["Iowa", "Ohio", "Utah"], ["age", "bmi", "dose"]


def table():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(300, 3)), columns=COLUMNS)
    rows = rows.assign(state=rng.choice(STATES, 300), era=rng.choice(["new", "old"], 300))
    return rows.assign(y=2.0 * (rows["state"] == "Ohio") - rows["bmi"] + rng.normal(size=300))


def labels_under(mean, shape=(3,)):
    def model(state, era, X):
        z = pyro.sample("z", dist.Normal(0, 3).expand(shape).to_event(len(shape)))
        with cfpp.units():
            pyro.sample("y", dist.Normal(mean(z, state, era, X), 1))

    z = cfpp.SCM(model, columns={"X": COLUMNS}).simulate(table(), draws=2, seed=0)["z"]
    return [z[dim].values.tolist() for dim in z.dims[2:]]


@pytest.mark.parametrize(
    ("mean", "labels"),
    [
        (lambda z, state, era, X: z[state], STATES),
        (lambda z, state, era, X: (1 + 2 * z.exp())[state], STATES),
        (lambda z, state, era, X: z.index_select(0, state), STATES),
        (lambda z, state, era, X: X @ z, COLUMNS),
        (lambda z, state, era, X: ((X - 1) / 2 * z).sum(-1), COLUMNS),
        (lambda z, state, era, X: torch.nn.functional.linear(X, z[None])[:, 0], COLUMNS),
        (lambda z, state, era, X: torch.einsum("nk,k->n", X, z), COLUMNS),
        (lambda z, state, era, X: X[:, [2, 0, 1]] @ z, ["dose", "age", "bmi"]),
        (lambda z, state, era, X: z.flip(0)[state], [0, 1, 2]),
        (lambda z, state, era, X: z.cumsum(0)[state], [0, 1, 2]),
        (lambda z, state, era, X: z[state] + X @ z, [0, 1, 2]),
    ],
)
def test_one_axis(mean, labels):
    assert labels_under(mean) == [labels]


def test_two_axes():
    assert labels_under(lambda z, state, era, X: z[era, state], (2, 3)) == [["new", "old"], STATES]
    assert labels_under(lambda z, state, era, X: (z[state] * X).sum(-1), (3, 3)) == [
        STATES,
        COLUMNS,
    ]


def test_a_posterior_is_read_and_set_by_label():
    def model(state, age, bmi):
        with pyro.plate("states", 3):
            z = pyro.sample("z", dist.Normal(0, 1))
            pyro.sample("unused", dist.Normal(0, 1))
        a = pyro.deterministic("a", 3 * z)
        b = pyro.sample("b", dist.Normal(0, 3).expand([2]).to_event(1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(a[state] + torch.stack([age, bmi], -1) @ b, 1))

    fit = cfpp.SCM(model).fit(table(), "svi", **QUICK)
    rows = cfpp.summary(fit.posterior)["mean"]
    assert_mean(fit.posterior["z"].sel(states="Ohio"), 2 / 3, bias=0.1)
    assert abs(rows["a[Ohio]"] - 2) < 0.3 and abs(rows["b[bmi]"] + 1) < 0.2
    assert not fit.posterior["unused"].isnull().any()
    assert_always(fit.abduct().do(b={"bmi": 5, "age": 0})["b"], [[[0, 5]] * 1000] * 4)
