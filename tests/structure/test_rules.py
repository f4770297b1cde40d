"""The rules on operators never miss a parent, and never call a model that mixes rows row-wise."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch

import cfpp
from cfpp.reading.probe import RowsInteract
from cfpp.reading.reader import read_evidence
from cfpp.runtime.isolation import isolated
from cfpp.structure.rows import RowKind
from tests.structure.random_expressions import MIXING, ROW_WISE, STEPS, RandomExpression

COLUMNS = {"left": ["a", "b", "c"], "right": ["d", "e", "f"]}
TABLE = pd.DataFrame(np.random.default_rng(0).normal(size=(30, 6)), columns=list("abcdef"))


def program_of(expression, interference=False):
    def model(left, right):
        with cfpp.units():
            pyro.deterministic("y", expression(left, right), event_dim=0)

    return read_evidence(cfpp.SCM(model, COLUMNS, interference=interference)._spec, TABLE)[0]


def kind_of(expression):
    try:
        return program_of(expression).rows.kind
    except RowsInteract:
        return "refused"


def columns_read(expression):
    reads = program_of(expression, interference=True).variables["y"].reads
    return {source.column + 3 * (source.name == "right") for source in reads}


@pytest.mark.parametrize("batch", range(10))
def test_on_random_expressions(batch):
    mixing = 0
    for seed in range(30 * batch, 30 * batch + 30):
        expression = RandomExpression(seed)
        with isolated():
            columns, mixes = expression.true_dependence()
        assert columns <= columns_read(expression), expression.steps
        if mixes:
            assert kind_of(expression) in ("refused", RowKind.UNPROVEN), expression.steps
        if expression.names <= ROW_WISE.keys():
            assert kind_of(expression) in (RowKind.INDEPENDENT, RowKind.POSITIONAL), (
                expression.steps
            )
        mixing += mixes
    assert mixing >= 3


@pytest.mark.parametrize("name", ROW_WISE)
def test_each_row_wise_step_may_be_run_in_parts(name):
    # A constant matrix over the rows could be any other, so its model keeps the whole table.
    expected = RowKind.POSITIONAL if name == "identity" else RowKind.INDEPENDENT
    assert kind_of(lambda a, b: STEPS[name](a, b).sum(1)) is expected


@pytest.mark.parametrize("name", MIXING)
def test_each_mixing_step_is_refused_at_its_own_line(name):
    line = MIXING[name].__code__.co_firstlineno + 2 * (name == "lagged in place")
    with pytest.raises(RowsInteract, match=f"over rows, random_expressions.py:{line} "):
        program_of(lambda a, b: STEPS[name](a, b)[:, 0])


@pytest.mark.parametrize(
    ("name", "columns"),
    [
        ("flip", {2}),
        ("cat", {2}),
        ("written", {5}),
        ("through a view", {0}),
        ("columns", {2}),
        ("pad", set()),
        ("own cell", {0, 1, 2, 3, 4, 5}),
        ("by mask", {0, 3}),
        ("mean", {0, 3}),
    ],
)
def test_parents_are_no_more_than_the_columns_that_matter(name, columns):
    assert columns_read(lambda a, b: STEPS[name](a, b)[:, 0]) == columns


def test_a_row_that_depends_on_its_place_is_not_moved():
    assert kind_of(lambda a, b: a[:, 0] * (torch.arange(len(a)) == 10)) is RowKind.POSITIONAL
    assert kind_of(lambda a, b: a[:, 0] / len(a)) is RowKind.POSITIONAL
