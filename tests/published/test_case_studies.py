"""The case studies, against published and exact answers."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import expit, log_expit, logsumexp, softmax

from cfpp.errors import FitWarning
from models import (
    asthma,
    blood_pressure,
    case_control,
    cluster_trial,
    college,
    collider,
    couples,
    discontinuity,
    firing_squad,
    front_door,
    hiring,
    hospitals,
    lalonde,
    lalonde_cps,
    mendelian,
    neural,
    nhefs,
    organ_donors,
    simpson,
    vitamin_a,
)
from tests.helpers import assert_always, assert_mean

OPTIONS = {"seed": 0, "progress": False}
Z, WEIGHTS = np.polynomial.hermite_e.hermegauss(41)
WEIGHTS = WEIGHTS / WEIGHTS.sum()


def assert_covers(draws, truth, wrong):
    """For simulated data: the truth is within the posterior, and a wrong answer is far outside."""
    mean, sd = float(draws.mean()), float(draws.std())
    assert abs(mean - truth) < 3.5 * sd < abs(mean - wrong)


def test_the_demo(tmp_path, capsys):
    nhefs.main(tmp_path / "picture.png")
    printed = capsys.readouterr().out
    mean, *_, r_hat = map(
        float, next(line for line in printed.splitlines() if line.startswith("effect")).split()[1:]
    )
    assert mean == pytest.approx(3.52, abs=0.15) and r_hat < 1.01
    assert "heavy tails" in printed and "[OK] Noise" in printed and "[Look]" not in printed
    assert "Second opinions" in (tmp_path / "picture.html").read_text(encoding="utf-8")
    assert "Had they" in printed and (tmp_path / "picture.png").stat().st_size > 10_000


@pytest.mark.parametrize(
    ("exclusion", "mean", "low", "high"), [(True, 3.21, 1.33, 5.14), (False, 2.77, -0.38, 6.11)]
)
def test_vitamin_a(exclusion, mean, low, high):
    effect = vitamin_a.complier_effect(exclusion, seed=0, progress=False)
    assert_mean(effect, mean, within=0.44, bias=0.005)
    density = stats.norm.pdf(1.645) / float(effect.std())
    for end, share in ((low, 0.05), (high, 0.95)):
        assert_mean(np.asarray(effect < end), share, within=0.045, bias=0.005 * density)


def test_job_training():
    """The posterior mean differs from the sample's by a skew of order 1 / n, under 2% here."""
    dollars, earning = lalonde.answers(**OPTIONS).values()
    assert_mean(dollars, 1794, within=100, bias=35)
    assert_mean(earning, 140 / 185 - 168 / 260, within=0.01)


def test_job_training_against_survey_controls():
    """On a quarter of the controls, for speed."""
    table = lalonde_cps.load().query("treat == 1 or index % 4 == 0")
    assert_covers(lalonde_cps.effect_on_the_trained(table, draws=100, **OPTIONS), 1794, wrong=-8498)


def test_college_proximity():
    """A ratio's posterior is skewed, so its median is what two-stage least squares estimates."""
    (effect,) = college.answers(**OPTIONS).values()
    assert_mean(effect < 0.124, 0.5, within=0.2, bias=0.05)
    assert (effect < 0.071).mean() < 0.2


def test_mendelian_randomisation(reference):
    raw = pd.read_csv(reference / "mr_lipids_chd.csv")
    table = raw.rename(columns={"ldlc": "exposure", "chdlodds": "disease", "chdloddsse": "se"})
    found = mendelian.answers(table, **OPTIONS)
    for form, mean, se, df in (("inverse variance", 2.834, 0.530, 27), ("Egger", 3.253, 0.770, 26)):
        assert_mean(found[form], mean, within=0.15, bias=0.005)
        assert found[form].std() == pytest.approx(se * (df / (df - 2)) ** 0.5, rel=0.08)
    # The published weighted median, 2.683, has other weights, so the posterior is done on a grid.
    slope, log_excess = np.meshgrid(np.linspace(-2, 8, 500), np.linspace(-2, 2, 200))
    misses = abs(table["disease"].values - slope[..., None] * table["exposure"].values)
    log_p = -(misses / table["se"].values).sum(-1) / np.exp(log_excess) - len(table) * log_excess
    posterior = np.exp(log_p - slope**2 / 800 - log_excess**2 / 8)
    assert_mean(found["median"], np.average(slope, weights=posterior), within=0.1)
    assert abs(found["median"].mean() - 2.683) < found["median"].std()


def test_mendelian_randomisation_with_outliers():
    found = mendelian.answers(**OPTIONS)
    assert abs(found["median"].mean() - 2.5) < abs(found["inverse variance"].mean() - 2.5)


def test_regression_discontinuity():
    (jump,) = discontinuity.answers(**OPTIONS).values()
    assert_mean(jump, 0.0929, within=0.008, bias=0.0003)


def test_difference_in_differences():
    (shift,) = organ_donors.answers(**OPTIONS).values()
    assert_mean(shift, -0.0225, within=0.004, bias=0.0002)
    # California's change is compared with the spread of the other states' changes.
    rates = organ_donors.load().pivot_table("Rate", "State", "late")
    changes = (rates[True] - rates[False]).drop("California")
    assert float(shift.std()) == pytest.approx(changes.std() * np.sqrt(1 + 1 / 26), rel=0.1)


def test_case_control():
    ratio, share = case_control.answers(draws=500, **OPTIONS).values()
    risks = [
        WEIGHTS @ expit(-4 + 1.4 * exposed + 0.5 * Z)
        for exposed in (
            0,
            1,
        )
    ]
    assert_covers(ratio, risks[1] / risks[0], wrong=1.9)
    exposed = expit(Z - 1)
    actual = WEIGHTS @ (exposed * expit(-2.6 + 0.5 * Z) + (1 - exposed) * expit(-4 + 0.5 * Z))
    assert_covers(share, 1 - risks[0] / actual, wrong=0.25)


def test_cluster_trial():
    """Against the Wald ratio of the schools' means, whose error comes from the schools."""
    offer, share, effect = cluster_trial.answers(**OPTIONS).values()
    means = cluster_trial.load().groupby("school").mean().groupby("offered")
    went, gap = means["went"].mean()[1], means["score"].mean().diff()[1]
    error = np.hypot(*means["score"].sem())
    assert abs(offer.mean() - gap) < error and 0.7 * error < offer.std() < 1.2 * error
    assert_covers(share, went, wrong=1)
    assert (
        abs(effect.mean() - gap / went) < error / went
        and abs(effect.mean() - 0.8) < 3 * effect.std()
    )


def test_hospitals(tmp_path):
    """Against quadrature over the two shared parameters and each hospital's own."""
    excess, of_new = hospitals.answers(tmp_path / "funnel.png", **OPTIONS).values()
    usual, spread = np.meshgrid(np.linspace(-0.8, 0.8, 41), np.linspace(0.01, 1.2, 60))
    z, grid = np.linspace(-5, 5, 101), np.linspace(-7, 7, 1401)
    shift, log_p, gaps = (
        usual[..., None] + spread[..., None] * z,
        -(usual**2) / 2 - 2 * spread**2,
        [],
    )
    for _, own in hospitals.load().groupby("hospital"):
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
    assert (tmp_path / "funnel.png").stat().st_size > 10_000


def test_hiring():
    whole, held, blind = hiring.answers(**OPTIONS | {"draws": 400}).values()
    assert_covers(whole, 1.5, wrong=2)
    assert_covers(held, -0.5, wrong=0)
    assert_covers(blind, 2, wrong=1.5)


def test_asthma():
    always, as_needed, first, second = asthma.answers(**OPTIONS | {"draws": 400}).values()
    seen, rng = asthma.load().query("visit == 1")["symptoms"], np.random.default_rng(0)
    symptoms = rng.normal(size=10**6)
    for _ in range(2):
        symptoms = rng.normal(0.6 * symptoms - (symptoms > 0) * (0.5 + 0.5 * symptoms))
    assert_covers(always, -0.55, wrong=-0.8)
    assert_covers(as_needed, symptoms.mean(), wrong=-0.45)
    assert_covers(first, -0.3, wrong=-0.5)
    assert_covers(second, -0.5 - 0.5 * seen[seen > 0].mean(), wrong=-0.5 - 0.5 * seen.mean())


def test_couples():
    own, partner, both = couples.answers(**OPTIONS | {"draws": 400}).values()
    assert_covers(own, expit(-2) - 0.5, wrong=expit(-2.7) - expit(-0.7))
    assert_covers(partner, expit(-0.7) - 0.5, wrong=expit(-2.7) - expit(-2))
    assert_covers(both, expit(-2.7) - 0.5, wrong=expit(-2) + expit(-0.7) - 1)


def test_blood_pressure():
    def risk(drug, lowered):
        return WEIGHTS @ expit(-1 - 0.3 * drug - 1.05 * lowered + np.hypot(0.7, 0.75) * Z)

    total, direct, indirect = blood_pressure.answers(**OPTIONS | {"draws": 400}).values()
    assert_covers(total, risk(1, 1) - risk(0, 0), wrong=risk(1, 0) - risk(0, 0))
    assert_covers(direct, risk(1, 0) - risk(0, 0), wrong=risk(1, 1) - risk(0, 0))
    assert_covers(indirect, risk(1, 1) - risk(1, 0), wrong=risk(1, 1) - risk(0, 0))


def posterior_rates(counts):
    return {k: (yes + 1) / (no + yes + 2) for k, (no, yes) in counts.items()}


def test_the_front_door():
    seen, effect = front_door.answers(**OPTIONS).values()
    risk, tarring = posterior_rates(front_door.COUNTS), (3801 - 201) / 4002
    exact = tarring * sum(risk[u, 1] - risk[u, 0] for u in (0, 1)) / 2
    assert_mean(seen, (3410 - 390) / 4000, within=0.01)
    assert_mean(effect, exact, within=0.003)
    assert exact == pytest.approx(0.4525 - 0.4975, abs=0.005)


def test_simpsons_paradox():
    seen, effect, by_size = simpson.answers(**OPTIONS).values()
    cure = posterior_rates(simpson.COUNTS)
    gains = [cure[large, 1] - cure[large, 0] for large in (0, 1)]
    assert_mean(seen, (273 - 289) / 350, within=0.005)
    assert_mean(effect, np.average(gains, weights=[357, 343]), within=0.005)
    assert_mean(by_size.sel(large=1), gains[1], within=0.01)


def test_selection_on_a_collider():
    seen, effect, anyway = collider.answers(seed=0).values()
    plain, handsome = (stats.truncnorm(cut / 2**0.5, np.inf).mean() / 2**0.5 for cut in (2, 0))
    share = stats.norm.sf(2**0.5)
    assert_mean(seen, handsome - plain, within=0.02)
    assert_always(effect, 0)
    assert_mean(anyway, 2 * share / (share + 0.5), within=0.005, bias=0.0005)


def test_the_firing_squad():
    held, no_order = firing_squad.answers(seed=0).values()
    assert_mean(held, 0.5 / 0.55, within=0.05)
    assert_mean(no_order, 0.1 / 0.55, within=0.05)


def test_a_neural_mechanism():
    """The network's weights are points, so the allowance is three standard errors of the data."""
    with pytest.warns(FitWarning, match="poor match"):
        average, new = neural.answers(**OPTIONS).values()
    gains = np.subtract(*(neural.cost(Z[:, None], t, Z) @ WEIGHTS for t in (1, 0)))
    assert_mean(average, gains @ WEIGHTS, within=0.15, bias=0.07)
    frailty = np.linspace(-1, 3, 200)
    luck = 2 * (np.log(np.expm1(2.5)) - frailty - np.sin(frailty) - 1)
    weights = stats.norm.pdf([frailty, (1 - frailty) / 0.3, luck]).prod(0) * expit(-frailty)
    assert_mean(new, np.average(neural.cost(frailty, 1, luck) - 2.5, weights=weights), 0.25, 0.15)
