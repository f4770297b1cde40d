"""A column that follows from the one being set is refused, and one that does not is left alone."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import interpolate, special, stats

import cfpp
from cfpp.data.derived import functions
from cfpp.errors import QueryError
from tests.helpers import assert_always

FEW = {"draws": 2, "chains": 1, "seed": 0}


def additive(X):
    with cfpp.units():
        pyro.sample("y", dist.Normal(X.sum(-1), 1))


def world_of(table, ignored=()):
    """The outcome is the sum of the columns, so every effect is known."""
    columns = [name for name in table if name not in ignored]
    return cfpp.SCM(additive, {"X": columns}).abduct(table.assign(y=0.0), **FEW)


def effect(world, values=(0, 1), **options):
    return cfpp.effect(world, "t", "y", values, target="sample", **options)


def doses(rows=300, seed=0):
    rng = np.random.default_rng(seed)
    columns = {"t": rng.uniform(1, 5, rows), "x": rng.normal(3, 0.7, rows)}
    return pd.DataFrame(columns | {"w": rng.normal(size=rows), "sex": rng.integers(0, 2, rows)})


def spline_basis(x):
    return interpolate.BSpline.basis_element([1, 2, 2.5, 3, 4], False)(x)


FUNCTIONS = {
    "log": lambda d: np.log(d.t),
    "log in float32": lambda d: np.log(d.t).astype("float32"),
    "rounded root": lambda d: np.sqrt(d.t).round(1),
    "hinge": lambda d: (d.t - 3).clip(lower=0),
    "spline": lambda d: np.nan_to_num(spline_basis(d.t)),
    "sine": lambda d: np.sin(4 * d.t).round(3),
    "threshold": lambda d: 1 * (d.t > 4),
    "band": lambda d: 1 * d.t.between(2, 3),
    "whole part": lambda d: np.floor(d.t),
    "rank": lambda d: d.t.rank(),
    "centred square": lambda d: ((d.t - 3) ** 2).round(2),
    "sum": lambda d: (d.t + d.x).round(1),
    "product": lambda d: (d.t * d.w).round(2),
    "ratio": lambda d: (d.t / d.w).round(3),
    "body-mass index": lambda d: (20 * d.t / d.x**2).round(1),
    "larger": lambda d: np.maximum(d.t, d.x),
    "distance": lambda d: np.hypot(d.t - 3, d.w).round(2),
    "above a limit": lambda d: 1 * (d.t > d.x),
    "log in one sex": lambda d: d.sex * np.log(d.t),
    "threshold in one sex": lambda d: d.sex * (d.t > 3),
}


@pytest.mark.parametrize("rows", [150, 20_000])
@pytest.mark.parametrize("kind", FUNCTIONS)
def test_a_function_of_a_dose(kind, rows):
    table = doses(rows).assign(z=FUNCTIONS[kind])
    world = world_of(table)
    with pytest.raises(QueryError, match="function of 't'") as refusal:
        effect(world, (1, 4))
    assert "'z'" in str(refusal.value)
    assert_always(effect(world, (1, 4), hold="z"), 3)
    recomputed = FUNCTIONS[kind](table.assign(t=4.0))
    assert_always(world.do(t=4, z=recomputed)["y"] - (4 - table.t + recomputed - table.z).values, 0)


@pytest.mark.parametrize("kind", ["log", "hinge", "centred square", "product", "ratio"])
def test_a_function_shows_in_twenty_rows(kind):
    with pytest.raises(QueryError, match="'z'"):
        world_of(doses(20).assign(z=FUNCTIONS[kind])).do(t=2)


@pytest.mark.parametrize("digits", [1, 2, 3])
def test_a_function_of_the_dose_before_it_was_rounded(digits):
    for kind in ("log", "centred square", "product"):
        with pytest.raises(QueryError, match="'z'"):
            world_of(doses(1000).assign(z=FUNCTIONS[kind]).round(digits)).do(t=2)


BINARY = {
    "complement": lambda d: 1 - d.t,
    "standardised": lambda d: (d.t - d.t.mean()) / d.t.std(),
    "centred product": lambda d: (d.t - 0.5) * d.w,
    "with a logarithm": lambda d: (d.t * np.log(d.x)).round(2),
    "with a sex": lambda d: d.t * d.sex,
    "either": lambda d: d.t ^ d.sex,
}


@pytest.mark.parametrize("share", [0.5, 0.04])
@pytest.mark.parametrize("kind", BINARY)
def test_a_function_of_a_binary_treatment(kind, share):
    table = doses(1000).assign(t=lambda d: 1 * (d.t < 1 + 4 * share)).assign(z=BINARY[kind])
    world = world_of(table)
    with pytest.raises(QueryError, match="'z'"):
        effect(world)
    assert_always(effect(world, hold="z"), 1)


def test_a_lookup_from_a_few_doses():
    table = doses().assign(t=np.resize([0, 10, 50, 200], 300))
    with pytest.raises(QueryError, match="'cost' is a function of 't'"):
        world_of(table.assign(cost=table.t.map({0: 1, 10: 7, 50: 2, 200: 5}))).do(t=0)


def test_two_treatments_that_are_both_set():
    for combine in (np.multiply, np.subtract):
        table = doses().assign(x=lambda d: d.t + 0.3 * d.w)
        table["z"] = combine(table.t, table.x)
        with pytest.raises(QueryError, match="'z' is a function"):
            world_of(table.drop(columns="w")).do(t=2, x=2)


def test_holding_the_other_factor_of_a_product_does_not_excuse_it():
    with pytest.raises(QueryError, match="'z' is a function of 't' and 'w'"):
        effect(world_of(doses().assign(z=FUNCTIONS["product"])), hold="w")


def test_a_function_of_a_mediator():
    def model(t, log_m):
        with cfpp.units():
            m = pyro.sample("m", dist.LogNormal(t, 1))
            pyro.sample("y", dist.Normal(m + log_m, 1))

    table = doses().assign(m=lambda d: np.exp(d.t + d.w), log_m=lambda d: d.t + d.w)
    with pytest.raises(QueryError, match="'log_m' is a function of 'm'"):
        cfpp.SCM(model).abduct(table, **FEW).do(t=1)


@pytest.mark.parametrize("reference", [True, False])
def test_the_dummies_of_a_factor(reference):
    table = doses()[["x", "sex"]]
    arms = pd.get_dummies(np.resize(["a", "low", "t", "a", "top"], 300), drop_first=reference)
    world = world_of(table.join(arms))
    with pytest.raises(QueryError, match=r"indicator that excludes 't'.*hold=\[.*'low', 'top'"):
        world.do(t=1)
    others = dict.fromkeys(arms.columns.drop("t"), 0)
    assert_always(world.do(others, t=1)["y"] - (1 - arms.sum(axis=1)).values, 0)


def panel(kind, seed=0, towns=30, years=8):
    rng = np.random.default_rng(seed)
    table = pd.MultiIndex.from_product(
        [[f"town {i}" for i in range(towns)], 2000 + np.arange(years)], names=["town", "year"]
    ).to_frame(index=False)
    starts = np.repeat(2001 + rng.integers(0, years + 2, towns), years)
    treatments = {
        "continuous": rng.gamma(2, 1, len(table)),
        "count": rng.poisson(2, len(table)),
        "binary": rng.integers(0, 2, len(table)),
        "adopted": 1 * (table.year >= starts),
    }
    return table.assign(t=treatments[kind], x=rng.normal(size=len(table)))


LAYOUTS = {
    "filled": lambda d: d.fillna(0),
    "first years dropped": lambda d: d.dropna(),
    "by year": lambda d: d.fillna(0).sort_values(["year", "town"]),
    "shuffled": lambda d: d.dropna().sample(frac=1, random_state=0),
    "indexed": lambda d: d.fillna(0).sample(frac=1, random_state=0).set_index(["town", "year"]),
    "standardised": lambda d: d.dropna().assign(z=lambda e: stats.zscore(e.z)),
    "unbalanced": lambda d: d.fillna(0)[d.index % 8 <= 3 + d.index // 8 % 5],
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["continuous", "count", "binary", "adopted"])
def test_a_lag(kind, layout):
    for steps in (1, 2):
        table = panel(kind).assign(z=lambda d, steps=steps: d.groupby("town").t.shift(steps))
        world = world_of(LAYOUTS[layout](table), ["town", "year"])
        with pytest.raises(QueryError, match="'z' takes 't' from another row"):
            effect(world)
        assert_always(effect(world, hold="z"), 1)


@pytest.mark.parametrize("kind", ["continuous", "count", "binary", "adopted"])
def test_a_lag_whose_groups_are_not_in_the_table(kind):
    table = panel(kind).assign(z=lambda d: d.groupby("town").t.shift(fill_value=0))
    with pytest.raises(QueryError, match="'z' takes 't' from another row"):
        world_of(table[["t", "x", "z"]]).do(t=1)


def test_a_lagged_outcome_and_a_saved_fit(tmp_path):
    def model(t, before):
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Bernoulli(logits=b * t + before))

    table = panel("binary").rename(columns={"t": "y", "x": "t"})
    table = table.assign(before=table.groupby("town").y.shift()).dropna()
    fit = cfpp.SCM(model).fit(table.sample(frac=1, random_state=0), "svi", progress=False, **FEW)
    fit.save(tmp_path / "fit.nc")
    assert b"town 1" not in (tmp_path / "fit.nc").read_bytes()
    for either in (fit, cfpp.load(tmp_path / "fit.nc", model)):
        for world in (either.abduct(), either.abduct(table.iloc[:1])):
            with pytest.raises(QueryError, match="'before' takes 'y' from another row"):
                world.do(t=1)


def discontinuity(rng):
    x = rng.uniform(-1, 1, 500)
    return pd.DataFrame({"t": 1 * (x > 0), "x": x, "square": x**2, "cube": (x**3).round(3)})


def differences(rng, drop_first, treated_states=(0,), years=6):
    table = panel("binary", towns=12, years=years)
    treated = table.town.isin([f"town {i}" for i in treated_states])
    post = table.year >= 2000 + years // 2
    dummies = pd.get_dummies(table[["town", "year"]].astype(str), drop_first=drop_first)
    return pd.concat([dummies.assign(t=treated & post)] * 20, ignore_index=True)


def two_by_two(rng, years=2):
    table = panel("binary", towns=100, years=years)
    treated, post = table.index // years % 10 < 7, table.year >= 2000 + years // 2
    return table[["town", "year"]].assign(t=treated & post, treated=treated, post=post)


def clusters(rng, count):
    cluster = np.repeat(np.arange(count), 20)
    budget, size, urban = rng.gamma(3, 1, count), rng.normal(size=count), rng.integers(0, 2, count)
    return pd.DataFrame({"t": budget[cluster], "size": size[cluster], "urban": urban[cluster]})


INNOCENT = {
    "discontinuity": discontinuity,
    "dose by band of weight": lambda rng: doses().assign(t=lambda d: np.floor(2 * d.x)),
    "two scores decide": lambda rng: doses().assign(t=lambda d: 1 * ((d.x > 3) & (d.w > 0))),
    "squares of covariates": lambda rng: doses().assign(a=lambda d: d.x**2, b=lambda d: d.x * d.w),
    "state and year effects": lambda rng: differences(rng, False, (3,)),
    "the treated state is the reference": lambda rng: differences(rng, True),
    "two periods": two_by_two,
    "ten periods": lambda rng: two_by_two(rng, 10),
    "a dose for each cluster": lambda rng: clusters(rng, 30),
    "ranks": lambda rng: doses().rank(),
    "one-sided compliance": lambda rng: doses().assign(t=lambda d: d.sex * (d.t > 2)),
    "sparse counts": lambda rng: doses(2000).assign(z=rng.negative_binomial(0.05, 0.02, 2000)),
    "sorted": lambda rng: doses().assign(t=lambda d: 1 * (d.t > 3)).sort_values(["t", "sex"]),
}


@pytest.mark.parametrize("kind", INNOCENT)
def test_a_column_that_does_not_follow_from_the_treatment(kind):
    table = INNOCENT[kind](np.random.default_rng(0))
    assert_always(effect(world_of(table, ["town", "year"])), 1)


def test_the_interaction_of_a_discontinuity_is_still_refused():
    table = discontinuity(np.random.default_rng(0)).assign(z=lambda d: d.t * d.x)
    with pytest.raises(QueryError, match="column 'z' is a function of 't' and 'x'"):
        effect(world_of(table))
    assert_always(effect(world_of(table), hold="z"), 1)


def test_a_few_clusters_with_a_dose_each():
    def model(t, size, school):
        with cfpp.units():
            pyro.sample("y", dist.Normal(t + size + 0 * t.new_ones(8)[school], 1))

    table = clusters(np.random.default_rng(0), 8).assign(school=np.repeat(list("abcdefgh"), 20))
    assert_always(effect(cfpp.SCM(model).abduct(table, **FEW)), 1)


@pytest.mark.parametrize("rows", [15, 40, 100, 1000])
def test_correlates_are_not_refused(rows):
    for seed in range(10):
        rng = np.random.default_rng([seed, 1])
        table = doses(rows, seed).assign(
            close=lambda d, rng=rng: d.t + rng.normal(0, 0.1, rows),
            nearly_a_sum=lambda d, rng=rng: (d.t + d.x + rng.normal(0, 0.1, rows)).round(2),
            likely=lambda d, rng=rng: rng.random(rows) < special.expit(2 * (d.t - d.x)),
            rare=np.arange(rows) == 3,
            visits=lambda d, rng=rng: rng.poisson(d.t),
        )
        assert_always(effect(world_of(table)), 1)


def test_what_the_model_makes_from_a_column_is_not_its_source():
    def model(t, x):
        with cfpp.units():
            pyro.sample("y", dist.Normal(pyro.deterministic("total", t + x) + x, 1))

    world = cfpp.SCM(model).abduct(doses().assign(total=lambda d: d.t + d.x, y=0.0), **FEW)
    assert_always(effect(world), 1)
    assert_always(cfpp.effect(world, "total", "y", (0, 1), target="sample"), 1)


def test_a_wide_panel_takes_a_fixed_number_of_exact_tests_for_each_column(monkeypatch):
    calls = []
    for name in ("of_one", "of_two"):
        exact = getattr(functions, name)
        monkeypatch.setattr(functions, name, lambda *a, f=exact, **k: calls.append(1) or f(*a, **k))
    rng, steps = np.random.default_rng(0), 120
    treatments = pd.DataFrame(rng.integers(0, 2, (200, steps))).add_prefix("t")
    table = pd.DataFrame(rng.normal(size=(200, steps))).add_prefix("x").join(treatments)
    table["z"] = (table["t70"] - 0.5) * table["x31"]
    with pytest.raises(QueryError, match=r"function of 't70'.*hold=.*'z'"):
        world_of(table).do(dict.fromkeys(treatments, 1))
    assert len(calls) < 20 * steps


@pytest.mark.parametrize("kind", ["product", "ratio", "body-mass index", "larger"])
def test_the_other_input_need_not_be_read_by_the_model(kind):
    table = doses().assign(z=FUNCTIONS[kind])
    with pytest.raises(QueryError, match=r"'z' is a function of 't' and '[xw]'"):
        world_of(table, ["x", "w"]).do(t=2)
    assert_always(effect(world_of(table, ["z"]), (2, 3)), 1)  # then it is `z` that nothing reads


def test_a_saved_fit_remembers_what_an_unread_column_showed(tmp_path):
    def model(t, z):
        b = pyro.sample("b", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(b * t + z, 1))

    table = doses().assign(z=FUNCTIONS["body-mass index"], y=0.0)
    cfpp.SCM(model).fit(table, "svi", progress=False, **FEW).save(tmp_path / "fit.nc")
    assert table["x"].to_numpy()[:4].tobytes() not in (tmp_path / "fit.nc").read_bytes()
    with pytest.raises(QueryError, match="'z' is a function of 't' and 'x'"):
        cfpp.load(tmp_path / "fit.nc", model).abduct().do(t=2)


def test_simulated_units_are_checked_against_the_sites_of_their_table():
    def model(w, z):
        with cfpp.units():
            pyro.sample("y", dist.Normal(pyro.sample("sex", dist.Bernoulli(0.5)) + w + z, 1))

    with pytest.raises(QueryError, match="'z' is a function of 'sex' and 'w'"):
        cfpp.SCM(model).simulate(doses().assign(z=lambda d: d.sex * d.w), **FEW).do(sex=1)


def test_a_lag_in_a_shuffled_panel_with_many_columns_of_counts():
    rng = np.random.default_rng(0)
    table = panel("adopted").assign(z=lambda d: d.groupby("town").t.shift(fill_value=0))
    table["town"] = pd.factorize(table["town"])[0]
    counts = pd.DataFrame(rng.poisson(900, (len(table), 15)), table.index).add_prefix("count ")
    table = table.join(counts).sample(frac=1, random_state=0, ignore_index=True)
    with pytest.raises(QueryError, match="'z' takes 't' from another row"):
        world_of(table, ["town", "year", *counts]).do(t=1)


@pytest.mark.parametrize("kind", ["continuous", "count", "binary"])
@pytest.mark.parametrize("step", ["diff", "cumsum"])
def test_a_difference_or_a_running_total(kind, step):
    table = panel(kind).assign(z=lambda d: d.groupby("town").t.transform(step).fillna(0))
    with pytest.raises(QueryError, match=r"'z' (takes 't' from another row|is a function of 't')"):
        world_of(table.sample(frac=1, random_state=0), ["town", "year"]).do(t=1)


def test_an_earlier_do_that_passed_does_not_clear_one_that_changes_more():
    def model(log_dose):
        with cfpp.units():
            a = pyro.sample("a", dist.Normal(0, 1))
            dose = pyro.sample("dose", dist.LogNormal(0, 1))
            b = pyro.sample("b", dist.Normal(a, 1))
            pyro.sample("y", dist.Normal(b + dose + log_dose, 1))

    table = pd.DataFrame(
        np.random.default_rng(0).normal(size=(100, 4)), columns=[*"aby", "log_dose"]
    )
    world = cfpp.SCM(model).abduct(table.assign(dose=np.exp(table["log_dose"])), draws=2)
    chained = world.do(a=1).do(b=0)
    np.testing.assert_allclose(chained["y"][0, 0], table["y"] - table["b"])
    with pytest.raises(QueryError, match="'log_dose' is a function of 'dose'"):
        chained.do(dose=1)
