"""The case studies, against published and exact answers."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, log_expit, logsumexp, softmax

import cfpp
from cfpp.errors import FitWarning
from tests.helpers import assert_mean
from tests.readme import ROOT

Z, WEIGHTS = np.polynomial.hermite_e.hermegauss(41)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def assert_covers(draws, truth, wrong):
    """For simulated data: the truth is within the posterior, and a wrong answer is far outside."""
    mean, sd = float(draws.mean()), float(draws.std())
    assert abs(mean - truth) < 3.5 * sd < abs(mean - wrong)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a case study as a user would, in an empty folder, and gives its variables."""
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *arguments])
        script = ROOT / "models" / f"{name}.py"
        return SimpleNamespace(**runpy.run_path(str(script), run_name="__main__"))

    yield run
    plt.close("all")


def test_nhefs(run, capsys):
    study = run("nhefs")
    assert_mean(study.textbook_effect, 3.517, within=0.06, bias=0.005)
    by_weighting = cfpp.checks.ipw(study.textbook, "qsmk", "wt82_71")
    assert by_weighting.mean() == pytest.approx(3.44, abs=0.05)
    # The published standard error takes the propensity as known, which makes it a little too large.
    assert 0.8 * 0.525 < by_weighting.std() < 0.525

    printed = capsys.readouterr().out
    assert "heavy tails" in printed and "[OK] Noise" in printed and "[Look]" not in printed
    assert "Second opinions" in Path("output/nhefs.html").read_text(encoding="utf-8")
    assert Path("output/nhefs.png").stat().st_size > 10_000


def test_nhefs_survival(run):
    study = run("nhefs_survival")
    crude = cfpp.estimands.survival(study.world, "months", 120, by="quit", target="sample")
    np.testing.assert_allclose(crude.mean(["chain", "draw"]), [0.820, 0.762], atol=5e-4)
    # The published figures are from weighting, another estimator, with errors of 1 and 2 points.
    for quit, published in (0, 0.805), (1, 0.807):
        assert study.alive[quit].mean() == pytest.approx(published, abs=0.008)


def test_vitamin_a(run):
    published = {True: (3.21, 1.33, 5.14), False: (2.77, -0.38, 6.11)}
    for exclusion, effect in run("vitamin_a").saved_in_1000.items():
        mean, low, high = published[exclusion]
        assert_mean(effect, mean, within=0.44, bias=0.005)
        density = stats.norm.pdf(1.645) / float(effect.std())
        for end, share in (low, 0.05), (high, 0.95):
            assert_mean(np.asarray(effect < end), share, within=0.045, bias=0.005 * density)


def share_moved_across_zero(study):
    """In each draw, the effect on earning anything if each man keeps his quantile."""
    arm, earnings = (study.experiment[name].to_numpy() for name in ("trained", "earnings"))
    gates, typical, shape = (study.world[name].values for name in ("idle", "typical", "shape"))
    gate, other_gate = gates[..., arm], gates[..., 1 - arm]
    among_earners = stats.gamma.cdf(earnings, shape[..., arm], scale=(typical / shape)[..., arm])
    earns_in_other_arm = np.where(
        earnings > 0,
        gate + (1 - gate) * among_earners > other_gate,
        (1 - other_gate / gate).clip(min=0),
    )
    return ((2 * arm - 1) * ((earnings > 0) - earns_in_other_arm)).mean(-1)


def test_job_training(run):
    study = run("lalonde")
    # The posterior mean differs from the sample's by a skew of order 1 / n, under 2% here.
    assert_mean(study.dollars, 1794, within=100, bias=35)
    assert float(study.share_earning.mean()) == pytest.approx(0.11, abs=0.01)  # as published
    assert_mean(study.share_earning - share_moved_across_zero(study), 0, within=0.004)
    assert_covers(study.against_survey, 1794, wrong=-8498)


def test_college_proximity(run):
    """A ratio's posterior is skewed, so its median is what two-stage least squares estimates."""
    effect = run("college").effect
    assert_mean(effect < 0.124, 0.5, within=0.2, bias=0.05)
    assert (effect < 0.071).mean() < 0.2


def test_mendelian_randomisation(reference, run):
    raw = pd.read_csv(reference / "mr_lipids_chd.csv")
    table = raw.rename(columns={"ldlc": "exposure", "chdlodds": "disease", "chdloddsse": "se"})
    table.to_csv("variants.csv")
    slopes = run("mendelian", "variants.csv").slopes
    for form, mean, se, df in (("inverse variance", 2.834, 0.530, 27), ("Egger", 3.253, 0.770, 26)):
        assert_mean(slopes[form], mean, within=0.15, bias=0.005)
        assert slopes[form].std() == pytest.approx(se * (df / (df - 2)) ** 0.5, rel=0.08)
    # The published weighted median, 2.683, has other weights, so the posterior is done on a grid.
    slope, log_excess = np.meshgrid(np.linspace(-2, 8, 500), np.linspace(-2, 2, 200))
    misses = abs(table["disease"].values - slope[..., None] * table["exposure"].values)
    log_p = -(misses / table["se"].values).sum(-1) / np.exp(log_excess) - len(table) * log_excess
    posterior = np.exp(log_p - slope**2 / 800 - log_excess**2 / 8)
    assert_mean(slopes["median"], np.average(slope, weights=posterior), within=0.1)
    assert abs(slopes["median"].mean() - 2.683) < slopes["median"].std()


def test_mendelian_randomisation_with_outliers(run):
    slopes = run("mendelian").slopes
    assert abs(slopes["median"].mean() - 2.5) < abs(slopes["inverse variance"].mean() - 2.5)


def test_regression_discontinuity(run):
    assert_mean(run("discontinuity").jump, 0.0929, within=0.008, bias=0.0003)


def test_difference_in_differences(run):
    study = run("organ_donors")
    assert_mean(study.effect, -0.0225, within=0.004, bias=0.0002)
    # California's change is compared with the spread of the other states' changes.
    rates = study.df.pivot_table("Rate", "State", "late")
    changes = (rates[True] - rates[False]).drop("California")
    assert float(study.effect.std()) == pytest.approx(changes.std() * np.sqrt(1 + 1 / 26), rel=0.1)


def test_case_control(run):
    study = run("case_control")
    unexposed_risk, exposed_risk = WEIGHTS @ expit(-4 + 0.5 * Z), WEIGHTS @ expit(-2.6 + 0.5 * Z)
    assert_covers(study.risk_ratio, exposed_risk / unexposed_risk, wrong=1.9)
    exposed = expit(Z - 1)
    actual = WEIGHTS @ (exposed * expit(-2.6 + 0.5 * Z) + (1 - exposed) * expit(-4 + 0.5 * Z))
    assert_covers(study.attributable, 1 - unexposed_risk / actual, wrong=0.25)


def test_cluster_trial(run):
    """Against the Wald ratio of the schools' means, whose error comes from the schools."""
    study = run("cluster_trial")
    offer, effect = study.of_the_offer, study.compliers["effect"]
    means = study.df.groupby("school").mean().groupby("offered")
    went, gap = means["went"].mean()[1], means["score"].mean().diff()[1]
    error = np.hypot(*means["score"].sem())
    assert abs(offer.mean() - gap) < error and 0.7 * error < offer.std() < 1.2 * error
    assert_covers(study.compliers["share"], went, wrong=1)
    assert abs(effect.mean() - gap / went) < error / went
    assert abs(effect.mean() - 0.8) < 3 * effect.std()


def test_hospitals(run):
    """Against quadrature over the two shared parameters and each hospital's own."""
    study = run("hospitals")
    excess, of_new = study.excess, study.excess_of_new
    usual, spread = np.meshgrid(np.linspace(-0.8, 0.8, 41), np.linspace(0.01, 1.2, 60))
    z, grid = np.linspace(-5, 5, 101), np.linspace(-7, 7, 1401)
    shift, log_p, gaps = (
        usual[..., None] + spread[..., None] * z,
        -(usual**2) / 2 - 2 * spread**2,
        [],
    )
    for _, own in study.df.groupby("hospital"):
        odds = grid[:, None] + own["risk"].values
        fits = (
            np.interp(shift, grid, log_expit(np.where(own["died"], odds, -odds)).sum(1)) - z**2 / 2
        )
        rate, total = expit(odds).mean(1), logsumexp(fits, -1)
        expected = (np.exp(fits - total[..., None]) * np.interp(shift, grid, rate)).sum(-1)
        log_p, gaps = log_p + total, [*gaps, expected - np.interp(usual, grid, rate)]
    for i, gap in enumerate(gaps):
        assert_mean(excess[..., i], np.average(gap, weights=np.exp(log_p - log_p.max())), 0.015)
    # In the new hospital, each patient keeps their own luck under the usual rate.
    rate, prior = expit(shift - 2), -(z**2) / 2
    own = softmax(10 * np.log(rate) + 20 * np.log1p(-rate) + prior, -1)
    usual_rate = expit(usual - 2)[..., None]
    spared = 10 * (1 - usual_rate / rate).clip(min=0) - 20 * (
        (usual_rate - rate) / (1 - rate)
    ).clip(min=0)
    assert_mean(
        of_new, np.average((own * spared).sum(-1) / 30, weights=np.exp(log_p - log_p.max())), 0.015
    )
    assert Path("output/hospitals.png").stat().st_size > 10_000


def posterior_rates(table, causes, outcome, counts):
    """The mean of each cell's rate, under a uniform prior."""
    cells = table.pivot(index=causes, columns=outcome, values=counts)
    return (cells[1] + 1) / (cells.sum(axis=1) + 2)


def test_the_front_door(run):
    study = run("front_door")
    risk = posterior_rates(study.df, ["smokes", "tar"], "cancer", "people")
    exact = (3801 - 201) / 4002 * sum(risk[u, 1] - risk[u, 0] for u in (0, 1)) / 2
    assert_mean(study.as_seen.diff("smokes").squeeze(), (3410 - 390) / 4000, within=0.01)
    assert_mean(study.effect, exact, within=0.003)
    assert exact == pytest.approx(0.4525 - 0.4975, abs=0.005)


def test_simpsons_paradox(run):
    study = run("simpson")
    cure = posterior_rates(study.df, ["large", "open"], "cured", "patients")
    gains = [cure[large, 1] - cure[large, 0] for large in (0, 1)]
    assert_mean(study.as_seen.diff("open").squeeze(), (273 - 289) / 350, within=0.005)
    assert_mean(study.effect, np.average(gains, weights=[357, 343]), within=0.005)
    assert_mean(study.by_size.sel(large=1), gains[1], within=0.01)


def test_the_firing_squad(run):
    study = run("firing_squad")
    assert_mean(study.fire_held, 0.5 / 0.55, within=0.05)
    assert_mean(study.no_order, 0.1 / 0.55, within=0.05)


def test_a_neural_mechanism(run):
    """The network's weights are points, so the allowance is three standard errors of the data."""
    with pytest.warns(FitWarning, match="poor match"):
        study = run("neural")
    gains = np.subtract(*(study.cost(Z[:, None], t, Z) @ WEIGHTS for t in (1, 0)))
    assert_mean(study.average, gains @ WEIGHTS, within=0.15, bias=0.07)
    frailty = np.linspace(-1, 3, 200)
    luck = 2 * (np.log(np.expm1(2.5)) - frailty - np.sin(frailty) - 1)
    weights = stats.norm.pdf([frailty, (1 - frailty) / 0.3, luck]).prod(0) * expit(-frailty)
    gain = np.average(study.cost(frailty, 1, luck) - 2.5, weights=weights)
    assert_mean(study.for_newcomer, gain, within=0.25, bias=0.15)
