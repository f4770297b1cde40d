"""Random models, evidence and interventions, against oracles that share no code with cfpp."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cfpp
from tests.helpers import assert_always, assert_mean, assert_moments

SIZE = 5
NAMES = [f"v{i}" for i in range(SIZE)]
seeds = st.integers(0, 10**6)


def examples(count):
    return settings(max_examples=count, deadline=None, derandomize=True, database=None)


def linear_case(seed):
    """Some sites are written as `sample`, the others as equations with a noise site."""
    rng = np.random.default_rng(seed)
    weights = np.tril(rng.normal(size=(SIZE, SIZE)) * (rng.random((SIZE, SIZE)) < 0.7), -1)
    sds, as_equation = rng.uniform(0.5, 1.5, SIZE), rng.random(SIZE) < 0.4

    def model():
        with cfpp.units():
            values = []
            for i, name in enumerate(NAMES):
                mean = sum(
                    (w * v for w, v in zip(weights[i], values, strict=False) if w),
                    torch.tensor(0.0),
                )
                if as_equation[i]:
                    values.append(
                        pyro.deterministic(
                            name, mean + sds[i] * pyro.sample(f"u{i}", dist.Normal(0, 1))
                        )
                    )
                else:
                    values.append(pyro.sample(name, dist.Normal(mean, sds[i])))

    mixing = np.linalg.inv(np.eye(SIZE) - weights) * sds
    table = pd.DataFrame(rng.normal(size=(3, SIZE)) @ mixing.T, columns=NAMES).mask(
        rng.random((3, SIZE)) < 0.5
    )
    cause, value = rng.integers(SIZE - 1), rng.normal()
    cut = np.linalg.inv(np.eye(SIZE) - weights * (np.arange(SIZE) != cause)[:, None])
    effect = cut[-1] * sds * (np.arange(SIZE) != cause)

    def exact(row):
        seen = row.notna().to_numpy()
        inverse = np.linalg.pinv(mixing[seen])
        left = np.eye(SIZE) - inverse @ mixing[seen]
        return effect @ inverse @ row[seen] + cut[-1, cause] * value, np.linalg.norm(left @ effect)

    return model, table, {NAMES[cause]: value}, [exact(row) for _, row in table.iterrows()]


def check_linear(seed, method, routes):
    model, table, action, exact = linear_case(seed)
    world = cfpp.SCM(model).abduct(table, method=method, seed=seed)
    assert set(world.routes["route"]) <= routes
    y = world.do(action)[NAMES[-1]]
    for unit, (mean, sd) in enumerate(exact):
        if sd < 1e-9:
            assert_always(y.sel(unit=unit), mean, 1e-7)
        else:
            assert_moments(y.sel(unit=unit), mean, sd, bias=0.02 * (method == "svi"))


@examples(20)
@given(seeds)
def test_linear_gaussian_in_closed_form(seed):
    check_linear(seed, "auto", {"closed form"})


@pytest.mark.parametrize("method", ["nuts", "svi"])
@examples(3)
@given(seeds)
def test_linear_gaussian_by_joint_inference(method, seed):
    check_linear(seed, method, {"closed form", method})


@pytest.mark.parametrize("route", ["metropolis", "smc"])
@examples(3)
@given(seeds)
def test_linear_gaussian_by_the_general_samplers(route, seed):
    from cfpp.inference.units import laplace

    def decline(found):
        return lambda *args, **kwargs: (lambda x, fine: (x, fine & False))(*found(*args, **kwargs))

    with pytest.MonkeyPatch.context() as patch:
        for name in ["gaussian"] + ["single_mode"] * (route == "smc"):
            patch.setattr(laplace, name, decline(getattr(laplace, name)))
        check_linear(seed, "auto", {"closed form", route})


@examples(25)
@given(seeds)
def test_binary_networks(seed):
    rng = np.random.default_rng(seed)
    parents = [np.flatnonzero(rng.random(i) < 0.6) for i in range(SIZE)]
    tables = [rng.uniform(0.1, 0.9, 2 ** len(p)) for p in parents]
    as_equation = rng.random(SIZE) < 0.4

    def chance(i, values):
        return tables[i][sum(values[p] * 2**j for j, p in enumerate(parents[i]))]

    def model():
        values = []
        for i, name in enumerate(NAMES):
            p = torch.tensor(tables[i])[
                sum(values[p].long() * 2**j for j, p in enumerate(parents[i]))
            ]
            if as_equation[i]:
                values.append(
                    pyro.deterministic(
                        name, (pyro.sample(f"u{i}", dist.Uniform(0, 1)) < p).double()
                    )
                )
            else:
                values.append(pyro.sample(name, dist.Bernoulli(p)))

    table = pd.DataFrame(rng.integers(2, size=(3, SIZE)), columns=NAMES).mask(
        rng.random((3, SIZE)) < 0.5
    )
    cause, value = rng.integers(SIZE - 1), int(rng.integers(2))
    y = cfpp.SCM(model).abduct(table, seed=seed).do({NAMES[cause]: value})[NAMES[-1]]
    states = list(itertools.product((0, 1), repeat=SIZE))
    for unit, row in table.iterrows():
        total = np.zeros(2)
        for fact in (s for s in states if ((row == list(s)) | row.isna()).all()):
            for other in (s for s in states if s[cause] == value):
                weight = 1.0
                for i in range(SIZE):  # one uniform decides the variable in both worlds
                    p, q = chance(i, fact), value if i == cause else chance(i, other)
                    both = min(p, q)
                    weight *= [[1 - p - q + both, q - both], [p - both, both]][fact[i]][other[i]]
                total[other[-1]] += weight
        exact, drawn = total[1] / total.sum(), y.sel(unit=unit)
        assert_mean(drawn, exact, within=0.05, bias=3 / drawn.size)
