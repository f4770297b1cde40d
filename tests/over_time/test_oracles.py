"""Random processes with random gaps and plans, against exact answers."""

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch

import cfpp
from tests.over_time.processes import NAMES, BinaryProcess, LinearProcess, wide, with_gaps

DRAWS = 4000


def random_plans(rng, periods, values):
    """Pairs of what `do` takes, and the same for an oracle."""
    static = np.where(rng.random(periods) < 0.6, rng.choice(values, periods), np.nan)
    yield np.full(periods, np.nan), lambda t, now, before: now[1]
    yield values[-1], lambda t, now, before: values[-1]
    yield static, lambda t, now, before: now[1] if np.isnan(static[t]) else static[t]


@pytest.mark.parametrize("seed", range(4))
def test_linear_histories_have_the_exact_mean_and_spread(seed):
    rng = np.random.default_rng(seed)
    process = LinearProcess(rng)
    table = with_gaps(process.table(rng), rng)
    world = cfpp.SCM(process.model, unit="id", time="t").abduct(table, DRAWS, 1, seed=seed)
    start = process.initial[0]
    rule = (
        lambda v: v["A"] + v["L"] - 0.5 * v.lag("L", initial=start) + (v.time >= 2),
        lambda t, now, before: now[1] + now[0] - 0.5 * before[0] + (t >= 2),
    )
    for value, plan in (*random_plans(rng, process.periods, [-1.0, 2.0]), rule):
        draws = world.do(A=value).to_dataset(NAMES).to_array().isel(chain=0)
        for unit, rows in table.groupby("id"):
            means, sds = process.oracle(rows, plan)
            own = draws.sel(unit=unit).transpose("draw", "time", "variable").values
            assert np.array_equal(np.isnan(own[0]), np.isnan(means))
            assert not (np.abs(own.mean(0) - means) > 4.5 * sds / DRAWS**0.5 + 1e-6).any()
            assert not (np.abs(own.std(0) - sds) > 4.5 * sds / (2 * DRAWS) ** 0.5 + 1e-6).any()


@pytest.mark.parametrize("seed", range(4))
def test_binary_histories_with_an_end_have_the_exact_chances(seed):
    rng = np.random.default_rng(seed)
    process = BinaryProcess(rng, periods=3)
    table = with_gaps(process.table(rng), rng, 0.3)
    scm = cfpp.SCM(process.model, unit="id", time="t", ends="Y")
    world = scm.abduct(table, DRAWS, 1, seed=seed)
    rule = (
        lambda v: (v["L"] == 1) | (v.lag("A", initial=0) == 1),
        lambda t, now, before: now[0] or before[1],
    )
    for value, plan in (*random_plans(rng, process.periods, [0, 1]), rule):
        draws = world.do(A=value).to_dataset(NAMES).to_array() == 1
        shares = draws.mean(("chain", "draw")).transpose("unit", "time", "variable")
        for unit, rows in table.groupby("id"):
            exact = process.oracle(rows, plan)
            errors = np.sqrt((exact * (1 - exact)).clip(0) / DRAWS)
            assert (np.abs(shares.sel(unit=unit).values - exact) < 4.5 * errors + 1e-3).all()


def mixed_process():
    b = pyro.sample("b", dist.Normal(0, 1).expand([5]).to_event(1))

    def step(lag, site):
        level = site("L", dist.Normal(b[0] * lag("L", 0) + b[1] * lag("A", 0), 1))
        dose = site("A", dist.Bernoulli(logits=b[2] * level + b[3] * lag("A", 0)))
        site("Y", dist.Normal(b[4] * dose + level, 1))

    return step


def long_form():
    step = mixed_process()
    with cfpp.units():
        step(lambda name, initial: cfpp.lag(name, initial=initial), pyro.sample)


def test_a_fit_with_gaps_is_that_of_the_same_model_written_wide():
    rng, scm = np.random.default_rng(0), cfpp.SCM(long_form, unit="id", time="t")
    frame = {"id": np.arange(40).repeat(3), "t": np.tile(range(3), 40)}
    truth = scm.simulate(frame, draws=1, seed=0).do(b=torch.tensor([0.6, -1, 0.8, 1, 1.5]))
    table = with_gaps(truth.to_frame(), rng, 0.12)
    wide_model, as_wide = wide(mixed_process, 3, NAMES)
    long_fit = scm.fit(table, seed=0, progress=False)
    wide_fit = cfpp.SCM(wide_model).fit(as_wide(table), seed=0, progress=False)
    pairs = [
        (long_fit.posterior["b"], wide_fit.posterior["b"]),
        (
            long_fit.abduct().do(A=1)["Y"].sel(time=2),
            wide_fit.abduct().do(A_0=1, A_1=1, A_2=1)["Y_2"],
        ),
    ]
    for ours, theirs in pairs:
        sds = theirs.std(("chain", "draw")).values
        gaps = ours.mean(("chain", "draw")).values - theirs.mean(("chain", "draw")).values
        assert (
            np.abs(gaps) < 4.5 * sds * (2 / 2000) ** 0.5 + 1e-9
        ).all()  # of 2,000 effective draws
        assert np.allclose(ours.std(("chain", "draw")).values, sds, rtol=0.1, atol=1e-9)
