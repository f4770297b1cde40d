"""Formulas, graphs, files, plots and checks of a long table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib import dates

import cfpp
from cfpp import checks, estimands
from cfpp.errors import DataError, ModelError, QueryError, StorageError
from tests.helpers import QUICK, assert_always
from tests.over_time.test_plans import from_given
from tests.saved import long as saved

LONG = {"unit": "id", "time": "month", "ends": "died"}


@pytest.fixture(scope="module")
def table():
    return saved.table(600)


@pytest.fixture(scope="module")
def fit(table):
    return saved.scm_of(table).fit(table, **QUICK)


def test_terms_of_the_past_are_the_columns_that_pandas_makes(table, fit):
    by_unit = table.groupby("id")
    earlier = by_unit["A"].cumsum() - table["A"]
    flat = table.assign(l=by_unit["L"].shift(), a=by_unit["A"].shift(), total=by_unit["A"].cumsum())
    flat["share"] = (earlier / by_unit.cumcount()).fillna(0)
    for formula, rows in (
        ("L ~ l + a + age", flat.dropna()),
        ("A ~ L + share", flat),
        ("died ~ L + total", flat),
    ):
        name = f"{formula.split()[0]}_coefficients"
        theirs = cfpp.SCM.from_formulas(formula, rows).fit(rows, **QUICK).posterior[name].values
        gaps = fit.posterior[name].values.mean((0, 1)) - theirs.mean((0, 1))
        assert (abs(gaps) < 0.15 * theirs.std((0, 1))).all()


def test_a_lag_of_labels_is_a_factor():
    moods = pd.DataFrame({"t": range(60), "mood": ["low", "fair", "high"] * 20})
    moods["y"] = np.random.default_rng(0).normal(5 * (moods["mood"].shift() == "high"), 0.1)
    scm = cfpp.SCM.from_formulas("y ~ lag(mood, initial='fair')", moods, time="t")
    effects = cfpp.effect(scm.fit(moods, **QUICK).abduct(), "mood", "y", ("low", "high"))
    assert_always(effects.mean(("chain", "draw")), [0] + [5] * 59, 0.05)


@pytest.mark.parametrize(
    ("formula", "keywords", "words"),
    [
        ("L ~ lag(L)", {}, "Pass `unit=` and `time=`"),
        ("L ~ lag(log(L))", LONG, "log\\(lag\\(x\\)\\)"),
        ("L ~ cumsum(L)", LONG, "write `lag\\(x\\)`"),
        ("L ~ lag(L)", LONG, "'died', which has no formula"),
    ],
)
def test_a_formula_that_misreads_the_past_is_refused(table, formula, keywords, words):
    with pytest.raises(ModelError, match=words):
        cfpp.SCM.from_formulas(formula, table, **keywords)


def test_a_baseline_covariate_is_not_imputed_period_by_period(table):
    with pytest.raises(DataError, match="never changes within a unit"):
        saved.scm_of(table.assign(age=table["age"].mask(table["id"] == "p3")))


def test_flexible_mechanisms_from_a_graph_with_lags():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(2, 100, 4))
    for t in range(1, 4):
        y[:, t] = rng.normal(np.sin(2 * y[:, t - 1]) + x[:, t - 1], 0.1)
    rows = pd.DataFrame(
        {"id": np.arange(400) // 4, "t": np.arange(400) % 4, "x": x.ravel(), "y": y.ravel()}
    )
    scm = cfpp.SCM.from_graph([("x", "y", 1), ("y", "y", 1)], rows, unit="id", time="t")
    changed = scm.fit(rows, draws=25, seed=0, progress=False).abduct().do(x={0: 0})["y"]
    second = y[:, 1] - x[:, 0]
    third = y[:, 2] + np.sin(2 * second) - np.sin(2 * y[:, 1])
    errors = changed.mean(("chain", "draw"))[:, 1:3] - np.c_[second, third]
    assert np.median(abs(errors), 0).max() < 0.08


def test_the_graph_shows_each_lag_once(fit):
    graph = fit.graph()
    assert {("L", "L", 1), ("A", "L", 1), ("cummean(A)", "A", 1)} < set(graph.lagged)
    assert set(graph.nodes) == {"age", "L", "A", "died", "cumsum(A)", "cummean(A)"}
    with pytest.raises(QueryError, match="unrolled"):
        graph.identify("A", "died")
    assert graph.unrolled(2).identify(["A[0]", "A[1]"], "died[1]")
    assert cfpp.SCM(from_given, time="t").graph().lagged == [("y", "mean", 1)]


def test_a_saved_long_fit_gives_its_answers():
    path = Path(saved.__file__).with_name("format_2_long.nc")
    expected = json.loads(path.with_suffix(".json").read_text())
    for name, values in saved.answers(cfpp.load(path)).items():
        assert_always(values, expected[name], 1e-6)


def test_a_hand_written_long_fit_saves_and_knows_its_model(tmp_path):
    from tests.over_time.test_hidden_states import DOSES, decaying, markov

    fit = cfpp.SCM(decaying, time="t").fit(DOSES, **QUICK)
    fit.save(path := tmp_path / "fit.nc")
    assert_always(cfpp.load(path, decaying).abduct().do(dose=1)["y"], fit.abduct().do(dose=1)["y"])
    for other in markov, cfpp.SCM(decaying, time="t", step=0.5):
        with pytest.raises(StorageError):
            cfpp.load(path, other)


def test_arviz_gets_histories(table):
    some = table[table["id"] < "p15"]
    groups = saved.scm_of(some).fit(some, **QUICK).to_arviz()
    assert groups.log_likelihood["history"].shape == (4, 1000, some["id"].nunique())
    assert groups.observed_data["L"].dims == ("unit", "time")
    assert groups.posterior_predictive["L"].dims == ("chain", "draw", "unit", "time")


@pytest.mark.parametrize("as_periods", [False, True])
def test_plots_have_a_date_axis(table, as_periods):
    some = table[:60].assign(
        month=lambda t: t["month"].dt.to_period("M") if as_periods else t["month"]
    )
    world = saved.scm_of(some).fit(some, **QUICK).abduct()
    for ax in (
        cfpp.plots.curve(estimands.risk(world, "died")),
        cfpp.plots.unit(world.do(A=1), "L", "p1"),
    ):
        assert isinstance(ax.xaxis.get_major_locator(), dates.AutoDateLocator)
        assert ax.get_xlabel() == "month" and ax.collections


def test_a_right_model_passes_the_audit_of_a_plan(fit):
    fit = cfpp.Fit(fit.scm, checks.over_time.draws.rows_of(fit), fit._posterior, fit._table)
    sections = cfpp.audit(fit, "A", "died", plan=lambda v: v["L"] > 0).sections
    for name in "Estimate", "Natural course", "Positivity", "Second opinion", "Noise over time":
        assert sections[name].passed, sections[name].verdict
    with pytest.raises(QueryError, match="natural_course"):
        checks.balance(fit, "A")


def test_the_checks_catch_a_model_that_forgets_the_past(table):
    fit = saved.scm_of(table, ["L ~ age", "A ~ L", "died ~ L + A"]).fit(table, **QUICK)
    assert "The noise of 'L' is correlated" in checks.noise_over_time(fit).verdict
    assert "'L'" in checks.natural_course(fit).verdict and not checks.natural_course(fit).passed
    assert checks.marginal_structural(fit, {"A": 1}, "L").passed is False


def test_weights_of_a_plan_that_reads_the_natural_value(fit):
    """It is the natural course, so everyone follows it with a weight of 1."""
    report = checks.plan_positivity(fit, {"A": lambda v: v["A"]})
    assert_always(report["effective"], report["followers"])
    against = checks.plan_positivity(fit, {"A": lambda v: v["L"] < 0})
    assert against.passed is False and against["rare"].max() > 0.02
