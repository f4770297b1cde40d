"""Estimands of long tables, against closed forms."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest

import cfpp
from cfpp import estimands
from cfpp.errors import CfppError, DataError, QueryError
from tests.helpers import QUICK, assert_always, assert_mean


def frame(units, periods, **columns):
    index = pd.MultiIndex.from_product([range(units), range(periods)], names=["id", "t"])
    return pd.DataFrame(columns, index)


def linear(sex):
    with cfpp.units():
        a = pyro.sample("A", dist.Bernoulli(0.5))
        m = pyro.sample("M", dist.Normal(2 * a + 0.5 * cfpp.lag("M", initial=0), 1))
        pyro.sample("Y", dist.Normal(m + a * (1 + sex), 1))


@pytest.fixture(scope="module")
def people():
    table = frame(40, 3, sex=np.arange(40).repeat(3) % 2)
    return cfpp.SCM(linear, unit="id", time="t").simulate(table, draws=30, chains=1, seed=0)


def test_effects_keep_the_time_dimension(people):
    by_sex = cfpp.effect(people, "A", "Y", by="sex")
    assert by_sex.dims == ("chain", "draw", "sex", "time")
    assert_always(by_sex[0, 0], [[3, 4, 4.5], [4, 5, 5.5]])
    assert_always(
        cfpp.effect(people, "A", "Y", (0, [1, 0, 0]), among={"sex": 0})[0, 0], [3, 1, 0.5]
    )
    assert_always(cfpp.effect(people, "A", "Y", hold="M", among={"sex": 1}), 2)
    assert_always(estimands.unit_effects(people, "A", "Y").sel(unit=1)[0, 0], [4, 5, 5.5])
    assert_always(
        estimands.blip(people, "A", 1, "Y", {"sex": 0, ("M", 0): pd.Interval(-9, 9)})[0, 0], [3, 1]
    )
    assert estimands.response(people, "A", "Y").dims == ("chain", "draw", "time", "A")
    for time, mean in enumerate([2, 3, 3.5]):
        assert_mean(estimands.trajectory(people.do(A=1), "M").sel(time=time), mean, 0.3, 1e-9)


def test_mediation_over_time(people):
    parts = cfpp.mediation(people, "A", "M", "Y", among={"sex": 0}).isel(chain=0, draw=0)
    assert_always(parts["natural_indirect"], [2, 3, 3.5])
    assert_always(parts["natural_direct"], 1)
    assert_always(parts["interventional_indirect"], [2, 3, 3.5])


def test_a_history_is_only_the_past(people):
    with pytest.raises(QueryError, match="not part of its history"):
        estimands.blip(people, "A", 1, "Y", {"M": pd.Interval(0, 9)})
    with pytest.raises(QueryError, match="may change over time"):
        people.mean("Y", by="A")


ONLY_FOR_ONE_ROW = {
    "causation": lambda w: cfpp.causation(w, "A", "Y", event=pd.Interval(0, 9)),
    "conditional_effects": lambda w: estimands.conditional_effects(w, "A", "Y"),
    "fairness": lambda w: estimands.fairness(w, "A", "Y"),
    "potential_outcomes": lambda w: estimands.potential_outcomes(w, "A", "Y"),
    "principal_strata": lambda w: cfpp.principal_strata(w, "A", "M", "Y", taken=pd.Interval(0, 9)),
    "quantile_effect": lambda w: estimands.quantile_effect(w, "A", "Y"),
    "restricted_mean": lambda w: estimands.restricted_mean(w, "Y", 1),
    "shares": lambda w: estimands.shares(w, "A", "Y", better="higher"),
    "spillover": lambda w: estimands.spillover(w, "A", "Y"),
    "what_if": lambda w: estimands.what_if(w, "Y", 0, {"A": 1}),
}


@pytest.mark.parametrize("name", ONLY_FOR_ONE_ROW)
def test_other_questions_refuse_a_long_table(people, name):
    with pytest.raises(CfppError):
        ONLY_FOR_ONE_ROW[name](people)


def competing():
    with cfpp.units():
        a = pyro.sample("A", dist.Bernoulli(0.5))
        frail = pyro.sample("frail", dist.Normal(cfpp.lag("frail", initial=0), 1))
        pyro.sample("other", dist.Bernoulli(0.1 + 0.3 * a * (frail > 0)))
        pyro.sample("died", dist.Bernoulli(0.3 - 0.1 * a))


@pytest.fixture(scope="module")
def mortals():
    scm = cfpp.SCM(competing, unit="id", time="t", ends=["died", "other"])
    return scm.simulate(frame(200, 3), draws=200, chains=1, seed=0)


def test_risk_with_a_competing_event_kept_and_removed(mortals):
    never = mortals.do(A=0)
    kept = 0.9 * 0.3 * np.cumsum(0.63 ** np.arange(3))
    assert_always(estimands.risk(never, "died")[0, 0], kept)
    assert_always(estimands.survival(never.do(other=0), "died")[0, 0], 0.7 ** np.arange(1, 4))
    assert_always(estimands.survival(never, "died", at=1), 1 - kept[1])
    assert_mean(estimands.risk(never, "died", target="sample").sel(time=2), kept[2], within=0.02)
    assert_mean(never.mean("died").sel(time=2), 0.3, within=0.03)
    assert_always(cfpp.effect(mortals.do(other=0), "A", "died").sel(time=2), 0.7**3 - 0.8**3)
    assert_always(cfpp.mediation(mortals.do(other=0), "A", "frail", "died")["natural_indirect"], 0)


def test_survivors_are_compared_only_with_themselves(mortals):
    """The treatment kills the frail, and so changes the survivors' mean, but nobody's frailty."""
    means = [estimands.trajectory(mortals.do(A=a), "frail").sel(time=2).mean() for a in (0, 1)]
    assert means[1] < means[0] - 0.2
    result = cfpp.effect(mortals, "A", "frail")
    assert_always(result, 0)
    assert "other" in result.attrs["couplings"] and "any of the worlds" in result.attrs["note"]


def test_a_held_variable_has_no_value_after_the_factual_end(mortals):
    with pytest.raises(QueryError, match="after the unit's factual end"):
        cfpp.effect(mortals, "A", "other", hold="frail")
    held = mortals.do(frail=mortals.do(died=0, other=0)["frail"])
    assert_mean(cfpp.effect(held, "A", "other").sel(time=0), 0.15, within=0.03)


def hazard():
    chance = pyro.sample("chance", dist.Beta(1, 1))
    with cfpp.units():
        pyro.sample("died", dist.Bernoulli(chance))


LIVES = pd.DataFrame(
    {"id": [0, 0, 0, 1, 1, 2], "t": [0, 1, 2, 0, 2, 0], "died": [0, 0, 0, 0, 1, 0]}
)


def test_a_later_row_shows_survival_and_rows_that_stop_are_censored():
    scm = cfpp.SCM(hazard, unit="id", time="t", ends="died")
    fit = scm.fit(LIVES, **QUICK)
    assert_mean(fit.posterior["chance"], 2 / 9, within=0.025)
    assert_always(
        estimands.risk(fit.abduct(), "died").sel(time=2), 1 - (1 - fit.posterior["chance"]) ** 3
    )
    counted = scm.fit(LIVES.assign(n=[2, 2, 2, 3, 3, 0]), counts="n", **QUICK)
    assert_mean(counted.posterior["chance"], 4 / 17, within=0.025)
    assert counted.abduct()["died"].sizes["unit"] == 5
    assert fit.abduct(LIVES[5:])["died"].sizes["time"] == 3
    assert fit.simulate(7)["died"].shape[2:] == (7, 3)


def test_weights_are_of_whole_units():
    def model():
        mean = pyro.sample("mean", dist.Normal(0, 10))
        with cfpp.units():
            pyro.sample("y", dist.Normal(mean, 1))

    rng, scm = np.random.default_rng(0), cfpp.SCM(model, unit="id", time="t")
    levels, weights = rng.normal(size=200), rng.uniform(1, 3, 200)
    table = frame(200, 4, y=levels.repeat(4), w=weights.repeat(4))
    draws = scm.fit(table, weights="w", **QUICK).posterior["mean"]
    mean = np.average(levels, weights=weights)
    assert_mean(draws, mean, within=0.02)
    assert draws.std() == pytest.approx(
        np.linalg.norm(weights * (levels - mean)) / weights.sum(), rel=0.1
    )
    with pytest.raises(DataError, match="same in all the rows of a unit"):
        scm.fit(table.assign(w=rng.uniform(1, 3, 800)), weights="w")


def test_staggered_adoption_with_an_effect_that_grows():
    rng, starts = np.random.default_rng(0), np.resize([2, 3, 4, 99], 24)
    table = frame(24, 6).reset_index()
    table["law"] = (table["t"] >= starts[table["id"]]).astype(int)
    years = table.groupby("id")["law"].cumsum()
    table["y"] = rng.normal(table["id"] % 4 + np.sin(table["t"]) + years**2, 0.1)
    scm = cfpp.SCM.from_formulas("y ~ C(cumsum(law)) + C(t) + C(id)", table, unit="id", time="t")
    world = scm.fit(table, **QUICK).abduct()
    effects = estimands.event_study(world, "law", "y")
    assert effects["since"].values.tolist() == [0, 1, 2, 3]
    assert (
        abs(effects.mean(("chain", "draw")) - [1, 4, 9, 16]) < 4 * effects.std(("chain", "draw"))
    ).all()
    assert effects.std(("chain", "draw")).max() < 0.1
    treated = cfpp.contrast(world, world.do(law=0), "y", among={("law", 5): 1})
    assert treated.sel(time=5).mean() == pytest.approx(29 / 3, abs=0.2)
    assert "Extrapolation" not in effects.attrs.get("note", "")
    with pytest.raises(QueryError, match=r"cumsum\(law\)\)` from 0 to 4.* at time 4"):
        cfpp.effect(world, "law", "y")


@pytest.fixture(scope="module")
def states():
    rng = np.random.default_rng(0)
    donors = rng.normal(size=(24, 4)).cumsum(0)
    own = rng.normal(donors @ [0.7, 0.3, 0, 0], 0.1) + 3 * (np.arange(24) >= 18)
    months = pd.period_range("2020-01", periods=24, freq="M", name="month")
    table = pd.DataFrame(np.c_[own, donors], months, [*"xabcd"]).melt(
        ignore_index=False, var_name="state"
    )
    return table.assign(law=(table["state"] == "x") & (table.index >= months[18]))


def test_a_synthetic_control_finds_its_donors_and_its_effect(states):
    study = cfpp.synthetic_control(
        states, "law", "value", unit="state", time="month", seed=0, progress=False
    )
    assert_always(study.weights.mean(("chain", "draw")).sel(donor=["a", "b"]), [0.7, 0.3], 0.04)
    assert abs(study.effect.mean() - 3) < 3 * study.effect.mean("time").std() < 1
    assert abs(study.residuals.mean(("chain", "draw"))).max() < 0.4
    placebo = study.backdated(pd.Period("2021-01")).effect.mean("time")
    assert abs(placebo.mean()) < 3 * placebo.std() < 1
    placebos = study.placebos()
    assert placebos.index[0] == "x" and placebos.attrs["p_value"] == 0.2
    assert len(cfpp.plots.synthetic_control(study, placebos)[1].lines) > 5


def test_a_synthetic_control_needs_whole_untreated_donors(states):
    names = {"unit": "state", "time": "month"}
    with pytest.raises(DataError, match="2021-12 for unit 'd'"):
        cfpp.synthetic_control(states[:-1], "law", "value", **names)
    with pytest.raises(DataError, match="none of the treated"):
        cfpp.synthetic_control(states, "law", "value", donors=["a", "x"], **names)


def by_group(group):
    with cfpp.units():
        dose = pyro.sample("dose", dist.Bernoulli(0.5))
        pyro.sample("y", dist.Normal(10 * dose * group, 1e-3))


def test_units_are_treated_only_within_their_own_rows():
    followed = frame(4, 4, group=1, dose=1, y=10.0).reset_index()
    lost = pd.DataFrame({"id": range(4, 8), "t": 0, "group": 0, "dose": 0, "y": 0.0})
    scm = cfpp.SCM(by_group, unit="id", time="t")
    world = scm.abduct(pd.concat([followed, lost]), draws=20, seed=0)
    assert_always(cfpp.effect(world, "dose", "y", among="treated"), 10, 0.01)
    assert_always(cfpp.effect(world, "dose", "y", among="untreated"), 0, 0.01)
    with pytest.raises(QueryError, match="does not show when they adopted"):
        estimands.event_study(world, "dose", "y")
    before = followed.query("t == 0").assign(t=-1, dose=0, y=np.nan)
    earlier = scm.abduct(pd.concat([before, followed, lost]), draws=20, seed=0)
    assert_always(estimands.event_study(earlier, "dose", "y"), 10, 0.01)
    with pytest.raises(QueryError, match="one value, and not a plan"):
        cfpp.effect(world, "dose", "y", values=[0, [1, 1, 0, 0]], among="treated")


def leaving():
    with cfpp.units():
        dose = pyro.sample("dose", dist.Bernoulli(0.5))
        pyro.sample("left", dist.Bernoulli(0.5 * dose))
        pyro.sample("died", dist.Bernoulli(0.2))


def test_a_risk_is_of_units_that_start_together():
    table = frame(6, 4).reset_index().query("id < 2 or t >= 2")
    scm = cfpp.SCM(leaving, unit="id", time="t", ends=["left", "died"])
    world = scm.simulate(table, draws=500, seed=0).do(left=0)
    with pytest.raises(QueryError, match=r"start at different times.*groupby\('id'\)\['t'\].min"):
        estimands.survival(world, "died")
    risks = estimands.risk(world, "died", by=table.groupby("id")["t"].min())
    assert_mean(risks.sel(t=0, time=3), 1 - 0.8**4, within=0.1)
    assert_mean(risks.sel(t=2, time=3), 1 - 0.8**2, within=0.1)


def test_a_risk_names_the_ends_that_compete_with_it():
    scm = cfpp.SCM(leaving, unit="id", time="t", ends=["left", "died"])
    world = scm.simulate(frame(6, 3), draws=5, seed=0)
    assert "first has 'left'" in cfpp.effect(world, "dose", "died").attrs["note"]
    without = cfpp.effect(world.do(left=0), "dose", "died")
    assert_always(without, 0)
    assert "note" not in without.attrs


def test_a_hidden_state_confounds_in_the_unrolled_graph():
    def model():
        with cfpp.units():
            state = pyro.sample("state", dist.Bernoulli(0.1 + 0.8 * cfpp.lag("state", initial=0)))
            dose = pyro.sample("dose", dist.Bernoulli(0.2 + 0.6 * state))
            total = pyro.deterministic("total", cfpp.lag("total", initial=0) + dose)
            pyro.sample("y", dist.Normal(state + total, 1))

    scm, table = cfpp.SCM(model, unit="id", time="t"), frame(3, 2, dose=1, y=0.5)
    assert scm.graph(table).hidden == ("state",)
    assert not scm.graph(table).unrolled(2).identify("dose[0]", "y[1]")
    assert scm.graph(table.assign(state=1)).unrolled(2).identify("dose[0]", "y[1]")


@pytest.mark.parametrize("freq", ["MS", "ME", "periods"])
def test_a_month_in_a_rule_is_the_whole_month(freq):
    months = pd.date_range("2019-12-01", periods=5, freq=freq.replace("periods", "MS"))
    table = pd.DataFrame({"t": months.to_period() if freq == "periods" else months, "group": 1})
    world = cfpp.SCM(by_group, time="t").simulate(table, draws=1, seed=0)
    for rule, doses in [
        (lambda v: v.time <= "2020-02", [1, 1, 1, 0, 0]),
        (lambda v: v.time >= "2020-02", [0, 0, 1, 1, 1]),
        (lambda v: v.time == "2020-02", [0, 0, 1, 0, 0]),
        (lambda v: v.time < "2020", [1, 0, 0, 0, 0]),
        (lambda v: v.time.month > 2, [1, 0, 0, 1, 1]),
    ]:
        assert world.do(dose=rule)["dose"][0, 0].values.tolist() == doses
    assert world.do(dose=0).do(dose={"2020-02": 1})["dose"][0, 0, 2] == 1
    with pytest.raises(QueryError, match="spans 4 periods"):
        world.do(dose={"2020": 1})
