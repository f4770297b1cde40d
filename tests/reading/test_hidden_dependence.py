"""Dependence that is easy to lose: by odd routes, at rare values, through codes and indices."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy import special

import cfpp
from cfpp.errors import DataError, ModelError, QueryError
from cfpp.runtime.model_run import ModelRun
from tests.helpers import QUICK, assert_always, assert_mean

FEW = {"draws": 5, "chains": 1, "seed": 0}


def with_mean(mean):
    def model(t):
        with cfpp.units():
            pyro.sample("y", dist.Normal(mean(t), 1))

    return model


def abduct(mean, t, **options):
    return cfpp.SCM(with_mean(mean), **options).abduct(pd.DataFrame({"t": t, "y": 0.0}), **FEW)


def in_a_thread(t):
    with ThreadPoolExecutor() as pool:
        return pool.submit(lambda: 2 * t).result()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "twice",
    [
        lambda t: 2 * torch.Tensor(t),
        lambda t: 2 * t.data,
        lambda t: 2 * torch.from_dlpack(t),
        lambda t: 2 * t.as_strided(t.shape, (1,)),
        lambda t: torch.add(t, t, out=torch.empty(len(t))),
        torch.vmap(lambda t: 2 * t),
        in_a_thread,
    ],
)
def test_no_route_loses_a_parent(twice):
    assert_always(abduct(twice, [0.0, 0.5]).do(t=1)["y"] - [2, 1], 0)


def test_a_sparse_matrix_of_neighbours():
    neighbours = torch.eye(4).roll(1, 0).double().to_sparse()

    def mean(t):
        return t + torch.sparse.mm(neighbours, t[:, None])[:, 0]

    with pytest.raises(ModelError, match="One row's values reach"):
        abduct(mean, np.zeros(4))
    changed = abduct(mean, np.zeros(4), interference=True).do(t=[1, 0, 0, 0])
    assert_always(changed["y"] - [1, 1, 0, 0], 0)


def test_herd_immunity_is_refused_by_its_line_and_right_once_declared():
    def herd(t):
        return t + 5.0 * (t.mean() > 0.8)

    line = herd.__code__.co_firstlineno + 1
    with pytest.raises(ModelError, match=f"`mean` over rows, test_hidden_dependence.py:{line}"):
        abduct(herd, np.arange(200) % 2)
    assert_always(cfpp.effect(abduct(herd, np.arange(200) % 2, interference=True), "t", "y"), 6)


def test_mixing_in_python_is_refused_at_the_values_that_show_it():
    world = abduct(lambda t: t + 5.0 * (float(t.mean()) > 800), np.arange(200.0))
    assert_always(world.do(t=300)["y"] + np.arange(200), 300)
    with pytest.raises(ModelError, match="One row's values reach"):
        world.do(t=1000)


def test_rare_hidden_randomness_is_refused():
    with pytest.raises(ModelError, match="cannot replay: `rand`"):
        abduct(lambda t: t + (torch.rand(len(t)) < 1e-9), [0.0, 1.0])


DOSES = pd.Categorical([0, 10, 50])


@pytest.mark.parametrize(
    "use",
    [
        lambda d: torch.stack([torch.ones_like(d), d], -1) @ torch.tensor([0.0, 2.0]),
        torch.log1p,
        lambda d: 2.0 * (d > 20),
        lambda d: 2.0 * (d == 50),
        lambda d: d,
        lambda d: 1.0 * torch.isin(d, torch.tensor([10, 50])),
        lambda d: torch.tensor([float(dose) for dose in d]),
        lambda d: torch.tensor([0.0, 1, 2])[d.long()] + d,
        lambda d: torch.tensor(np.sqrt(d.numpy())),
    ],
)
def test_the_codes_of_doses_never_count_as_doses(use):
    with pytest.raises(DataError, match=r"the model gets the codes.*astype\(float\)"):
        abduct(use, DOSES)


@pytest.mark.parametrize(
    "use",
    [
        lambda d: torch.tensor([0.0, 1, 7])[d.long()],
        lambda d: torch.tensor([7.0, 1, 0])[2 - d.long()],
        lambda d: torch.nn.functional.one_hot(d.long(), 3).double() @ torch.tensor([0.0, 1, 7]),
        lambda d: 7.0 * (d == 2),
    ],
)
def test_codes_may_choose(use):
    assert_always(cfpp.effect(abduct(use, DOSES), "t", "y", values=(0, 50)), 7)


def test_the_codes_of_a_site_and_the_way_forward():
    def dosed(amount):
        def model():
            with cfpp.units():
                dose = pyro.sample("dose", dist.Categorical(torch.ones(3)))
                pyro.sample("y", dist.Normal(2.0 * amount(dose), 1))

        return cfpp.SCM(model).abduct(pd.DataFrame({"dose": DOSES, "y": 0.0}), **FEW)

    with pytest.raises(DataError, match=r"torch.tensor\(\[0.0, 10.0, 50.0\]\)\[value\]"):
        dosed(lambda dose: dose)
    world = dosed(lambda dose: torch.tensor([0.0, 10.0, 50.0])[dose])
    assert_always(cfpp.effect(world, "dose", "y", values=(0, 50)), 100)


def test_the_code_of_a_dose_is_not_read_as_a_whole_number():
    def dosed(amount):
        def model():
            dose = pyro.sample("dose", dist.Categorical(torch.ones(3)))
            pyro.sample("y", dist.Normal(2.0 * amount(dose), 1))

        return cfpp.SCM(model).abduct(pd.DataFrame({"dose": DOSES, "y": 0.0}), **FEW)

    with pytest.raises(DataError, match="reads it as a Python number"):
        dosed(int)
    world = dosed(lambda dose: [0, 10, 50][dose])
    assert_always(cfpp.effect(world, "dose", "y", values=(0, 50)), 100)


def by_decade(age):
    return torch.tensor([0.0, 3, 6, 9])[((age - 20) // 10).long()]


@pytest.mark.parametrize("age", [15, 65])
def test_a_computed_index_must_stay_in_range(age):
    world = abduct(by_decade, [25, 35])
    assert_always(world.do(t=55)["y"] - [9, 6], 0)
    with pytest.raises(QueryError, match=r"negative or too large in row 1, at test_hidden"):
        world.do(t=[25, age])["y"]
    with pytest.raises(DataError, match="index"):
        abduct(by_decade, [25, age])


def test_an_index_that_wraps_around_on_purpose():
    world = abduct(
        lambda t: by_decade(20 + (t - 20) % 40) + t.new_ones(3)[torch.tensor(-1)], [25, 35]
    )
    assert_always(world.do(t=15)["y"] - [9, 6], 0)


def test_a_series_of_obs_arguments_takes_two_runs(monkeypatch):
    def model(a, b, c, d):
        with cfpp.units():
            for name, before, now in zip("abcd", (0.0, a, b, c), (a, b, c, d), strict=True):
                pyro.sample(name, dist.Normal(before, 1), obs=now)

    world = cfpp.SCM(model).abduct(pd.DataFrame(0.0, range(3), list("abcd")), **FEW)
    runs, go = [], ModelRun.execute
    monkeypatch.setattr(ModelRun, "execute", lambda *args: runs.append(1) or go(*args))
    assert_always(world.do(a=1.0)["d"], 1)
    assert len(runs) == 2


@pytest.mark.parametrize("early", [lambda m: 1 * m, lambda m: m[:, None][:, 0], lambda m: m])
def test_an_obs_argument_that_is_read_before_its_site(early):
    def model(t, m):
        with cfpp.units():
            held = early(m)
            pyro.sample("m", dist.Normal(t, 1), obs=m)
            pyro.sample("y", dist.Normal(pyro.deterministic("copy", held), 1))

    world = cfpp.SCM(model).abduct(pd.DataFrame(0.0, range(3), ["t", "m", "y"]), **FEW)
    assert_always(world.do(t=2)["y"], 2)


def test_a_state_that_is_changed_in_place_after_its_site():
    def model(t):
        with cfpp.units():
            state = 1 * t
            for step in range(2):
                pyro.deterministic(f"state_{step}", state)
                pyro.sample(f"y_{step}", dist.Normal(state, 1))
                state += t

    changed = (
        cfpp.SCM(model).abduct({"t": [1.0, 1], "y_0": [0.0, 0], "y_1": [0.0, 0]}, **FEW).do(t=2)
    )
    results = changed.to_dataset()
    for name, value in {"state_0": 2, "state_1": 4, "y_0": 1, "y_1": 2}.items():
        assert_always(results[name], value)


def test_an_opaque_function_has_only_its_arguments_as_parents():
    def model(t):
        squash = cfpp.opaque(lambda x, shift: special.expit(x + shift))  # made anew in each run
        shift = pyro.sample("shift", dist.Normal(0, 1))
        with cfpp.units():
            other = pyro.sample("other", dist.Normal(0, 1))
            pyro.sample("m", dist.Normal(squash(t, shift), 0.1))
            pyro.sample("y", dist.Normal(other, 1))

    table = pd.DataFrame({"t": [-1.0, 0, 1], "m": [0.4, 0.6, 0.9], "other": 0.0, "y": 0.0})
    fit = cfpp.SCM(model).fit(table, **QUICK)
    assert set(fit.graph().to_networkx().edges) == {("t", "m"), ("other", "y")}
    grid = np.linspace(-5, 5, 2001)
    misses = table["m"].to_numpy() - special.expit(table["t"].to_numpy() + grid[:, None])
    weights = np.exp(-(grid**2) / 2 - (misses**2).sum(1) / 0.02)
    assert_mean(fit.posterior["shift"], np.average(grid, weights=weights), within=0.05)
    shift, moved = fit.posterior["shift"], fit.abduct().do(t=3)["m"].isel(unit=1)
    assert_always(moved - special.expit(3 + shift) + special.expit(shift), 0.6)


def test_an_opaque_function_that_reads_a_variable_from_its_closure():
    def model(t):
        slope = pyro.sample("slope", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(cfpp.opaque(lambda x: x * slope.numpy())(t), 1))

    world = cfpp.SCM(model).simulate({"t": [1.0, 2.0]}, **FEW)
    assert_always(world.do(slope=3)["y"] - world.do(slope=0)["y"] - [3, 6], 0)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda x: x - x.mean(), "depends on the other rows"), (np.sum, "rows on its first axis")],
)
def test_an_opaque_function_must_work_row_by_row(function, message):
    with pytest.raises(ModelError, match=message):
        abduct(cfpp.opaque(function), [0.0, 1.0, 5.0])


@pytest.mark.parametrize("is_high", [lambda t: (t > 10).any(), lambda t: t.max().item() > 10])
def test_a_branch_that_only_other_arguments_take(is_high):
    def model(t):
        pyro.sample("unused", dist.Normal(0, 1))
        with cfpp.units():
            frail = pyro.sample("frail", dist.Normal(0, 1))
            pyro.sample("y", dist.Normal(t + frail * (t > 10) if is_high(t) else t, 1))

    table = pd.DataFrame({"t": [1.0, 2.0], "frail": 5.0, "y": [1.0, 2.0]})
    fit = cfpp.SCM(model).fit(table, "svi", 1000, 1, seed=0, progress=False)
    assert_always(fit.abduct().do(t=3)["y"], 3)
    with pytest.raises(QueryError, match=r"another path.*'y' reads 'frail'"):
        fit.abduct().do(t=20)
    with pytest.raises(QueryError, match="another path"):
        fit.abduct(table.assign(t=20))


def test_a_numeric_argument_that_switches_a_term_on():
    def world(mean):
        def model(t, k=0.0):
            with cfpp.units():
                m = pyro.sample("m", dist.Normal(0, 1))
                pyro.sample("y", dist.Normal(mean(t, m, k), 1))

        return cfpp.SCM(model).abduct(pd.DataFrame({"t": [0.0, 0], "m": 5.0, "y": 0.0}), **FEW)

    assert_always(world(lambda t, m, k: t + k * m).do(k=2)["y"], 10)
    with pytest.raises(QueryError, match="another path"):
        world(lambda t, m, k: t + k * m if k else t).do(k=2)
    with pytest.raises(ModelError, match="`mean` over rows"):
        world(lambda t, m, k: t + k * t.mean() if k else t).do(k=2)


def test_a_shared_total_of_rare_values():
    def world(total):
        def model(t):
            with cfpp.units():
                y = pyro.sample("y", dist.Normal(t, 1))
            pyro.deterministic("large", total(t, y))

        return cfpp.SCM(model).abduct(pd.DataFrame({"t": [1.0, 2, 3], "y": [1.0, 2, 3]}), **FEW)

    assert_always(world(lambda t, y: y[y > 100].sum()).do(t=200)["large"], 600)
    with pytest.raises(QueryError, match="follows the rows"):
        world(lambda t, y: torch.tensor(float((t > 100).sum()))).do(t=200)


def test_a_number_that_is_one_label_and_the_code_of_another():
    with pytest.raises(DataError, match="compares it with 2"):
        abduct(lambda stars: 3.0 * (stars == 2), pd.Categorical([1, 2, 3, 4, 5]))


@pytest.mark.parametrize(
    "look_up",
    [torch.take, lambda a, i: a.take_along_dim(i, 0), lambda a, i: a.index_select(0, index=i)],
)
def test_other_ways_to_index_stay_in_range_too(look_up):
    world = abduct(lambda t: look_up(torch.tensor([0.0, 3, 6]), (t // 10).long()), [5, 15])
    assert_always(world.do(t=25)["y"] - [6, 3], 0)
    for dose in (-5, 35):
        with pytest.raises(QueryError, match="negative or too large"):
            world.do(t=dose)["y"]


def at_chosen_rows(t):
    doubled, (chosen,) = torch.zeros_like(t), torch.where(t > 0.5)
    doubled[chosen] = 2 * t[chosen]
    return doubled


@pytest.mark.parametrize("twice", [at_chosen_rows, lambda t: torch.diag(t) @ (0 * t + 2)])
def test_row_wise_code_that_the_rules_cannot_follow(twice):
    assert_always(abduct(twice, [0.0, 1.0, 2.0]).do(t=3)["y"] - [6, 4, 2], 0)
