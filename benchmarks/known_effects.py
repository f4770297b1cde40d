"""Tables whose units' effects and counterfactuals are known."""

import os
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special


class Study(NamedTuple):
    """A table with covariates, `t` and `y`; the units to score; and their conditional effects."""

    table: pd.DataFrame
    scored: pd.DataFrame
    truth: np.ndarray


def reference(name):
    return Path(os.environ["CFPP_REFERENCE_DATA"], name)


def acic():
    """Five sets of the 2016 Atlantic Causal Inference Conference (Dorie et al. 2019)."""
    x = pd.read_csv(reference("acic2016/x.csv.gz"))
    for number in range(1, 6):
        drawn = pd.read_csv(reference(f"acic2016/zymu_{number}.csv.gz"))
        table = x.assign(t=drawn["z"], y=drawn["y1"].where(drawn["z"] == 1, drawn["y0"]))
        yield Study(table, x, (drawn["mu1"] - drawn["mu0"]).to_numpy())


def ihdp():
    """The 87 sets of Hill's (2011) simulation, each scored on its held-out rows."""
    sets = dict(np.load(reference("ihdp.npz")))
    x = pd.DataFrame(sets["x"]).add_prefix("x")
    for number, is_held_out in enumerate(sets["test"].T.astype(bool)):
        table = x.assign(t=sets["t"], y=sets["y"][:, number])[~is_held_out]
        yield Study(table, x[is_held_out], (sets["mu1"] - sets["mu0"])[is_held_out, number])


def long_table(rows, seed=0):
    """20 covariates, of which five confound and two change the effect."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, 20))
    t = rng.random(rows) < special.expit(0.6 * x[:, 0] - 0.5 * x[:, 1] + 0.4 * np.sin(2 * x[:, 2]))
    effect = 1 + np.tanh(x[:, 0]) + 0.5 * x[:, 3]
    mean = np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] / 2 + np.abs(x[:, 4]) + t * effect
    table = pd.DataFrame(x).add_prefix("x").assign(t=t, y=rng.normal(mean))
    return Study(table, table.drop(columns=["t", "y"])[:2000], effect[:2000])


GRAPH = [("a", "b"), ("c", "b"), ("a", "m"), ("b", "m"), ("b", "y"), ("c", "y"), ("m", "y")]
QUESTIONS = {"b": 1, "a": 0.5}  # each is set for every unit, and `y` is scored
NOISES = ("additive", "spread", "multiplicative", "inside")


def nonlinear_graph(noise, seed, rows=1000):
    """A table from `GRAPH`, in which `b` is 0 or 1, and each unit's `y` under each question."""
    rng = np.random.default_rng(seed)

    def random_function(count):
        slopes, phases = rng.normal(size=(count, 6)), rng.uniform(0, 2 * np.pi, 6)
        return lambda *x: np.cos(np.stack(x, 1) @ slopes + phases).sum(1) / np.sqrt(3)

    def random_mechanism(count):
        f, g, u = random_function(count), random_function(count), rng.normal(size=rows)
        return {
            "additive": lambda *x: f(*x) + 0.5 * u,
            "spread": lambda *x: f(*x) + 0.5 * np.exp(0.6 * g(*x)) * u,
            "multiplicative": lambda *x: np.exp(0.5 * f(*x) + 0.3 * u),
            "inside": lambda *x: 2 * np.tanh(0.7 * f(*x) + 0.4 * u),
        }[noise]

    odds, luck = random_function(2), rng.logistic(size=rows)
    m_of, y_of = random_mechanism(2), random_mechanism(3)
    roots = {"a": rng.normal(size=rows), "c": rng.normal(size=rows)}

    def world(**do):
        values = roots | {name: np.full(rows, value) for name, value in do.items()}
        values.setdefault("b", (odds(values["a"], values["c"]) > luck).astype(int))
        values["m"] = m_of(values["a"], values["b"])
        return values | {"y": y_of(values["b"], values["c"], values["m"])}

    return pd.DataFrame(world()), {name: world(**{name: x})["y"] for name, x in QUESTIONS.items()}
