"""Curves, strata, mediation, time, spillover and attribution, against exact answers."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import integrate, stats

import cfpp
from cfpp import estimands
from cfpp.errors import QueryError
from tests.helpers import assert_always, assert_mean
from tests.worlds.test_known_answers import mediated, response


def simulate(model, n=2000, **options):
    return cfpp.SCM(model, **options).simulate(n, draws=40, seed=0)


def dosing():
    x = pyro.sample("x", dist.Normal(0, 1))
    dose = pyro.sample("dose", dist.Normal(x, 1))
    pyro.sample("y", dist.Normal(dose**2 + x * dose, (0.5 * dose).exp()))


def test_conditional_effects():
    world = simulate(dosing)
    halves = cfpp.effect(world, "dose", "y", (0, 1), by={"x": [-np.inf, 0, np.inf]})
    assert halves["x"].values.tolist() == ["-inf to 0", "0 to inf"]
    assert_mean(halves[..., 1], 1 + np.sqrt(2 / np.pi), within=0.02)
    assert_mean(
        cfpp.effect(world, "dose", "y", (0, 1), by={"x": 4})[..., 3],
        1 + 4 * stats.norm.pdf(stats.norm.ppf(0.75)),
        within=0.03,
        bias=0.01,
    )
    point = cfpp.SCM(dosing).abduct(pd.DataFrame({"x": [2.0] * 50}), draws=5)
    assert_always(cfpp.effect(point, "dose", "y", (0, 1)), 3)
    with pytest.raises(QueryError, match="must cover"):
        world.mean("y", by={"x": [0, 1]})


def test_units_chosen_for_their_outcome_keep_their_own_noise():
    model = response(lambda t: dist.Bernoulli(0.3 + 0.3 * t))
    cases = cfpp.SCM(model).abduct(pd.DataFrame({"t": [1] * 100, "y": 1}), seed=0)
    assert_mean(cfpp.effect(cases, "t", "y"), 0.5, within=0.05)


def test_an_effect_standardised_to_another_population():
    other = pd.DataFrame({"x": np.linspace(1, 3, 101)})
    assert_mean(
        cfpp.effect(cfpp.SCM(dosing).abduct(other, seed=0), "dose", "y", (0, 1)), 3, within=0.02
    )


def test_several_doses():
    world = simulate(dosing)
    assert_mean(cfpp.effect(world, "dose", "y", (1, 2, 3)).sel(dose=3), 8, within=0.1)
    assert_mean(estimands.response(world, "dose", "y", [0, 2]).sel(dose=2), 4, within=0.1)
    assert estimands.response(world, "dose", "y")["dose"][-1] == pytest.approx(
        1.96 * 2**0.5, abs=0.05
    )
    table = pd.DataFrame({"x": [0, 1], "dose": 0.0, "y": [5, 2]}, ["ann", "bob"])
    own = estimands.response(
        cfpp.SCM(dosing).abduct(table, draws=2), "dose", "y", [0, 2], unit="bob"
    )
    assert_always(own - [2, 6 + 2 * np.e], 0)


def test_quantile_effects_and_shares():
    world = simulate(response(lambda t: dist.Normal(t, 1 + 2 * t)))
    moved = estimands.quantile_effect(world, "t", "y", [0.1, 0.5, 0.9])
    for q in (0.1, 0.5, 0.9):
        assert_mean(moved.sel(quantile=q), 1 + 2 * stats.norm.ppf(q), within=0.1, bias=0.005)
    found = estimands.shares(world, "t", "y", better="higher")
    assert_mean(found["harmed"], stats.norm.cdf(-0.5), within=0.02)
    assert_always(found["helped"] + found["harmed"], 1)
    assert_mean(
        estimands.shares(world, "t", "y", better="lower", margin=1)["helped"],
        stats.norm.cdf(-1),
        within=0.02,
    )
    assert_always(estimands.unit_effects(world, "t", "y"), 1 + 2 * world.noise("y"))


def test_do_against_ignorability():
    def model():
        w, t = pyro.sample("w", dist.Normal(0, 1)), pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(pyro.sample("x", dist.Normal(2 * t, 1)) - 0.5 * t + w, 1))

    table = pd.DataFrame({"w": 0.0, "t": [0, 1], "x": [1, 2], "y": [3.0, 4.0]}, ["ann", "bob"])
    world = cfpp.SCM(model).abduct(table, draws=5)
    assert estimands.ignorability(world, "t", "y", "w")
    assert estimands.ignorability(world, "t", "y", ["w", "x"]).mediators == ("x",)
    assert "even in sign" in repr(cfpp.summary(cfpp.effect(world, "t", "y", hold="x")))
    exact = table[["t", "y"]].assign(**{"y(t=0)": [3, 4.5], "y(t=1)": [2.5, 4], "effect": -0.5})
    pd.testing.assert_frame_equal(
        estimands.potential_outcomes(world, "t", "y", hold="x"), exact, check_dtype=False
    )


def compliance():
    x, z = pyro.sample("x", dist.Bernoulli(0.5)), pyro.sample("z", dist.Bernoulli(0.5))
    d = pyro.sample("d", dist.Bernoulli(torch.tensor([[0.1, 0.9], [0.5, 0.6]])[x.long(), z.long()]))
    pyro.sample("y", dist.Normal(d * (1 + 2 * x), 1))


def test_strata_of_a_plain_mechanism():
    found = cfpp.principal_strata(simulate(compliance), "z", "d", "y")
    for stratum, share in {
        "complier": 0.45,
        "always_taker": 0.3,
        "never_taker": 0.25,
        "defier": 0,
    }.items():
        assert_mean(found["share"].sel(stratum=stratum), share, within=0.02)
    assert_mean(found["effect"].sel(stratum="complier"), 11 / 9, within=0.03)
    assert_always(found["effect"].sel(stratum="always_taker"), 0)
    assert_mean(found["mean"].sel(stratum="always_taker", arm=0), 1.6 / 0.6, within=0.03)
    table = cfpp.summary(found)
    assert table.loc["effect[defier]", "empty"] == 1
    assert "'no defiers' is assumed by its coupling, not found" in repr(table)
    one = cfpp.SCM(compliance).abduct({"x": 0, "z": 1, "d": 1, "y": 0}, seed=0)
    membership = cfpp.principal_strata(one, "z", "d", "y")["membership"]
    np.testing.assert_allclose(membership, [8 / 9, 1 / 9, 0, 0], atol=4.5 * (8 / 81 / 4000) ** 0.5)


def test_defiers_appear_when_the_coupling_is_loosened():
    loose = simulate(compliance).recouple({"d": 0}, across="z")
    assert_mean(
        cfpp.principal_strata(loose, "z", "d", "y")["share"].sel(stratum="defier"),
        0.105,
        within=0.02,
    )


def test_strata_of_latent_classes():
    def model():
        kind = pyro.sample("kind", dist.Categorical(torch.tensor([0.5, 0.2, 0.2, 0.1])))
        z = pyro.sample("z", dist.Bernoulli(0.5))
        d = pyro.deterministic("d", torch.tensor([[0, 1], [1, 1], [0, 0], [1, 0]])[kind, z.long()])
        pyro.sample("y", dist.Normal(d * (1 + kind), 1))

    found = cfpp.principal_strata(simulate(model), "z", "d", "y")
    assert_mean(found["share"].sel(stratum="defier"), 0.1, within=0.02)
    assert_always(found["effect"] - [1, 0, 0, -4], 0)
    assert "model's own classes" in found.attrs["note"] and not found.attrs["couplings"]


def test_the_survivor_average_effect():
    def model():
        frail, t = pyro.sample("frail", dist.Bernoulli(0.5)), pyro.sample("t", dist.Bernoulli(0.5))
        alive = pyro.sample("alive", dist.Bernoulli(0.9 - 0.7 * frail + 0.5 * t * frail))
        score = pyro.sample("score", dist.Normal(t * (1 + frail) - 3 * frail, 1))
        pyro.deterministic("y", torch.where(alive == 1, score, torch.nan))

    for outcome in ("score", "y"):
        found = cfpp.principal_strata(simulate(model), "t", "alive", outcome, kind="survival")
        assert_mean(found["effect"].sel(stratum="always_survivor"), 1.3 / 1.1, within=0.03)
        assert_mean(found["share"].sel(stratum="protected"), 0.25, within=0.02)
        assert found["effect"].drop_sel(stratum="always_survivor").isnull().all()


def test_mediation():
    one = cfpp.SCM(mediated).abduct({"t": 0, "m": 0.5, "y": 1.5}, draws=2)
    assert_always(one.do(t=1, m=one.do(t=0)["m"])["y"], 3)
    found = cfpp.mediation(simulate(mediated), "t", "m", "y", at=2)
    exact = {
        "total": 4,
        "natural_direct": 1,
        "natural_indirect": 3,
        "total_direct": 2,
        "pure_indirect": 2,
    }
    exact |= {"controlled_direct": 3, "interventional_direct": 1, "interventional_indirect": 3}
    for name, value in exact.items():
        assert_mean(found[name], value, within=0.05)
    assert_always(found["natural_direct"] + found["natural_indirect"], found["total"])
    assert found.attrs["couplings"] == ""
    with pytest.raises(QueryError, match="to mediate"):
        cfpp.mediation(one, "t", "y", "m")


@pytest.mark.parametrize("as_equation", [False, True])
def test_a_confounder_that_the_treatment_causes(as_equation):
    def model():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        if as_equation:
            level = pyro.deterministic("l", t + pyro.sample("u", dist.Normal(0, 1)))
        else:
            level = pyro.sample("l", dist.Normal(t, 1))
        m = pyro.sample("m", dist.Normal(level, 1))
        pyro.sample("y", dist.Normal(t * level * m, 1))

    world = simulate(model)
    found = cfpp.mediation(world, "t", "m", "y")
    # E[L(1) M(0)] is the covariance of the two worlds' noise, and 0 once that noise is redrawn.
    assert_mean(found["natural_direct"], 1, within=0.05)
    assert_mean(found["interventional_direct"], 0, within=0.05)
    assert_mean(found["interventional_indirect"], 1, within=0.05)
    assert "natural effects rest on a coupling" in repr(cfpp.summary(found))
    looser = world.recouple({"u" if as_equation else "l": 0.4}, across="t")
    assert_mean(cfpp.mediation(looser, "t", "m", "y")["natural_direct"], 0.4, within=0.05)
    assert_always(cfpp.mediation(world, "t", ["l", "m"], "y")["pure_indirect"], 0)


def stages(steps=2):
    def model():
        level = torch.tensor(0.0)
        for k in range(steps):
            a = pyro.sample(f"a{k}", dist.Bernoulli(logits=-level))
            level = pyro.sample(f"y{k}", dist.Normal(0.5 * level + a * (1 + (level < 0)), 1))

    return model


def test_plans_over_time():
    seen = cfpp.SCM(stages()).abduct({"a0": 0, "y0": 0, "a1": 0, "y1": 0}, draws=2)
    assert_always(estimands.trajectory(seen.do(a0=1, a1=1), ["y0", "y1"]) - [1, 1.5], 0)
    world, low = simulate(stages()), stats.norm.cdf(-1)
    plans = [
        ({"a0": 1, "a1": 1}, 1.5 + low),
        ({"a0": 1, "a1": lambda v: v["y0"] < 0}, 0.5 + 2 * low),
        ({"a0": dist.Bernoulli(0.3), "a1": 0}, 0.15),
        ({"a0": lambda v: 1 - v["a0"], "a1": 0}, 0.25),
    ]
    for plan, exact in plans:
        assert_mean(
            estimands.trajectory(world.do(plan), {1: "y0", 2: "y1"}).sel(step=2), exact, within=0.03
        )
    assert_always(estimands.blip(world, ["a0", "a1"], "a0", "y1"), 0.5)
    assert_always(
        estimands.blip(world, ["a0", "a1"], "a1", "y1", {"a0": 1, "y0": pd.Interval(-np.inf, 0)}), 2
    )
    assert_always(estimands.blip(world, ["a1", "a0"], "a0", "y1", among="treated"), 0.5)
    with pytest.raises(QueryError, match="not part of its history"):
        estimands.blip(world, ["a0", "a1"], "a0", "y1", {"y0": 1})


def test_a_trajectory_runs_the_model_a_fixed_number_of_times():
    runs, model = [], stages(60)
    world = cfpp.SCM(lambda: (runs.append(1), model())).simulate(5, draws=5, seed=0)
    ruled = world.do({f"a{k}": lambda v, k=k: v[f"y{k - 1}"] < 0 for k in range(1, 60)})
    runs.clear()
    estimands.trajectory(ruled, [f"y{k}" for k in range(60)])
    assert len(runs) <= 2


def test_survival_with_censoring():
    model = response(lambda t: dist.Exponential(1 / (1 + t)))
    times = np.random.default_rng(0).exponential(size=60)
    table = pd.DataFrame({"t": 0, "y": [pd.Interval(1, np.inf) if y > 1 else y for y in times]})
    treated = cfpp.SCM(model).abduct(table, seed=0).do(t=1)
    curve = estimands.survival(treated, "y", [1, 3], target="sample")
    assert_always(curve.sel(time=1), (times > 0.5).mean())
    assert_mean(curve.sel(time=3), (times > 1).mean() * np.exp(-0.5), within=0.01)
    assert_mean(
        estimands.restricted_mean(simulate(model).do(t=1), "y", 3),
        2 * (1 - np.exp(-1.5)),
        within=0.02,
    )


def couple_as_vector():
    t = pyro.sample("t", dist.Bernoulli(0.5).expand([2]).to_event(1))
    pyro.sample("y", dist.Normal(2 * t + t.flip(-1) * (1 - 0.5 * t), 1).to_event(1))


def couple_by_name():
    a, b = (pyro.sample(name, dist.Bernoulli(0.5)) for name in ("ta", "tb"))
    pyro.sample("ya", dist.Normal(2 * a + b * (1 - 0.5 * a), 1))
    pyro.sample("yb", dist.Normal(2 * b + a * (1 - 0.5 * b), 1))


def ring():
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(2 * t + (t.roll(1) + t.roll(-1)) / 2 * (1 - 0.5 * t), 1))


@pytest.mark.parametrize(
    ("model", "names"),
    [
        (couple_as_vector, ("t", "y")),
        (couple_by_name, (["ta", "tb"], ["ya", "yb"])),
        (ring, ("t", "y")),
    ],
)
def test_spillover(model, names):
    world = simulate(model, 30, interference=model is ring)
    for low, high in ((0, 1), (0.2, 0.7)):
        found = estimands.spillover(world, *names, coverage=(low, high))
        assert_mean(found["direct"].sel(coverage=high), 2 - 0.5 * high, within=0.05)
        assert_mean(found["spillover"], high - low, within=0.08)
        assert_mean(found["spillover_treated"], (high - low) / 2, within=0.05)
        assert_mean(found["total"], 2 + 0.5 * high - low, within=0.08)
        assert_mean(found["overall"], 3 * (high - low) - 0.5 * (high**2 - low**2), within=0.2)


BINARY = response(lambda t: dist.Bernoulli(0.3 + 0.3 * t))


def both(rho):
    """P(Y(0) = 1 and Y(1) = 1) when the two normal scores have this correlation."""
    a, b = stats.norm.ppf([0.3, 0.6])
    return integrate.quad(
        lambda z: stats.norm.pdf(z) * stats.norm.cdf((b - rho * z) / (1 - rho**2 + 1e-12) ** 0.5),
        -9,
        a,
    )[0]


def test_probabilities_of_causation_over_the_coupling():
    world = simulate(BINARY)
    swept = estimands.coupling_sweep(
        world, lambda w: cfpp.causation(w, "t", "y"), "y", "t", [-0.5, 0, 0.5, 1]
    )
    assert 1 - both(0.5) / 0.6 == pytest.approx(0.589, abs=5e-4)
    for rho in (-0.5, 0, 0.5, 1):
        found, only = swept.sel(correlation=rho), 0.6 - both(rho)
        assert_mean(found["necessity"], only / 0.6, within=0.02)
        assert_mean(found["sufficiency"], only / 0.7, within=0.02)
        assert_mean(found["necessity_and_sufficiency"], only, within=0.02)
        other = world.recouple({"y": rho}, across="t")
        assert_mean(cfpp.effect(other, "t", "y", target="sample"), 0.3, within=0.02)
        assert other.do(t=world["t"])["y"].equals(world["y"])


def test_one_units_probability_of_necessity():
    world = cfpp.SCM(BINARY).abduct(
        pd.DataFrame({"t": [1, 0], "y": [1, 0]}, ["ann", "bob"]), seed=0
    )
    found = cfpp.causation(world.recouple({"y": 0.5}, across="t"), "t", "y", unit="ann")
    assert_mean(found["necessity"], 0.589, within=0.05)
    assert found["sufficiency"].isnull().all() and "correlation 0.5" in found.attrs["couplings"]


def test_three_levels_are_equicorrelated():
    def model():
        pyro.sample("y", dist.Normal(pyro.sample("t", dist.Categorical(torch.ones(3))), 1))

    world = cfpp.SCM(model).abduct({"t": 0, "y": 2}, seed=0).recouple({"y": 0.6}, across="t")
    first, second = (world.do(t=t)["y"] - t - 1.2 for t in (1, 2))
    assert_mean(first, 0, within=0.1)
    assert_mean(first**2, 0.64, within=0.1)
    assert_mean(first * second, 0.24, within=0.1)
    for correlations, across, message in [
        ({"y": -0.2}, "t", "from 0 to 1"),
        ({"t": 0}, "t", "scalar noise"),
        ({"y": 0}, "y", "discrete"),
    ]:
        with pytest.raises(QueryError, match=message):
            world.recouple(correlations, across)


def test_a_units_what_if_table():
    table = pd.DataFrame({"t": [0, 1, 0], "m": [0.5, 0, 1], "y": [1.5, 0, 0]}, ["ann", "bob", "cy"])
    world = cfpp.SCM(mediated).abduct(table, draws=2)
    found = estimands.what_if(world, "y", "ann")
    assert found["change"].values.tolist() == ["as it was", "t = 1", "m = 0.1", "m = 0.9"]
    assert_always(found - [1.5, 6, 0.7, 2.3], 0)
    assert_always(estimands.what_if(world, "y", "bob", {"m": 2})[..., 1], 6)


def test_counterfactual_fairness():
    world = simulate(mediated, 50)
    unfair = estimands.fairness(world, "t", lambda table: 2 * table["m"])
    assert_always(unfair["gap"], 2)
    assert_always(unfair["unit_gap"], 2)
    fair = estimands.fairness(world, "t", lambda table: table["m"] - table["t"])
    assert_always(fair["absolute_gap"], 0)
    assert_always(fair["changed"], 0)
    assert_mean(
        estimands.fairness(world, "t", lambda table: table["m"] > 0.5)["changed"],
        0.3829,
        within=0.05,
    )


def test_a_predictor_is_read_row_by_row():
    world = simulate(dosing, 50)
    plain, shuffled = (
        estimands.fairness(world, "dose", f, (0, 1))["absolute_gap"]
        for f in (lambda d: d["y"], lambda d: d["y"].sort_values())
    )
    assert_always(shuffled, plain)
    for relative in (lambda d: d["y"] > d["y"].quantile(0.8), lambda d: d["y"] - d["y"].mean()):
        with pytest.raises(QueryError, match="depends on the other rows"):
            estimands.fairness(world, "dose", relative, (0, 1))
    with pytest.raises(QueryError, match="no option 'scale'"):
        estimands.quantile_effect(world, "dose", "y", values=(0, 1), scale="ratio")
