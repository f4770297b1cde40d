"""A fit or a world keeps its model as it was, whatever the notebook does next."""

import functools
import sys
import threading
import types
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.interpolate import interp1d

import cfpp
from tests.helpers import assert_always

FEW = {"draws": 5, "chains": 1, "seed": 0}
TABLE = pd.DataFrame({"t": [0.0, 0.0], "y": 0.0})
SLOPE, config = 2.0, None


def by_global(t):
    return SLOPE * t


def a_global(patch):
    return lambda t: by_global(t), lambda: patch.setitem(globals(), "SLOPE", 9.0)


def a_helper(patch):
    return lambda t: by_global(t), lambda: patch.setitem(globals(), "by_global", abs)


def a_module_of_the_users(patch):
    module = types.ModuleType("config")
    module.slope = 2.0
    patch.setitem(sys.modules, "config", module)
    patch.setitem(globals(), "config", module)
    return lambda t: config.slope * t, lambda: setattr(module, "slope", 9.0)


def a_closure(_):
    slope = 2.0

    def change():
        nonlocal slope
        slope = 9.0

    return torch.no_grad()(lambda t: slope * t), change


def a_default(_):
    options = {"slopes": [2.0]}
    return lambda t, given=options: given["slopes"][0] * t, lambda: options["slopes"].insert(0, 9.0)


def an_array(_):
    slope = np.array([2.0])
    return functools.partial(torch.mul, torch.from_numpy(slope)), lambda: slope.fill(9.0)


def a_network(_):
    net = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False)).requires_grad_(False)
    net[0].weight.fill_(2.0)
    return lambda t: net(t[:, None])[:, 0], lambda: net[0].weight.fill_(9.0)


def a_network_that_cannot_be_pickled(_):
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.constant_(layer.weight, 2.0)
    net = torch.nn.utils.parametrizations.weight_norm(layer).requires_grad_(False)
    return lambda t: net(t[:, None])[:, 0], lambda: net.parametrizations.weight.original0.fill_(9.0)


def a_method(patch):
    class Base:
        def times(self, t):
            return self.factor * SLOPE * t

    @dataclass
    class Line(Base):
        lock: object
        factor = 1.0

        def __call__(self, t):
            with self.lock:
                return super().times(t)

    def change():
        Line.factor = 3.0
        patch.setitem(globals(), "SLOPE", 9.0)

    return Line(threading.RLock()), change


def a_library_object(_):
    curve = interp1d([-9, 9], [-18.0, 18.0], fill_value="extrapolate")
    return cfpp.opaque(curve), lambda: curve._y.fill(0)


def a_module_passed_on(patch):
    _, change = a_module_of_the_users(patch)

    def slope_of(module):
        return module.slope

    held = config
    return lambda t: slope_of(held) * t, change


def a_module_imported_late(patch):
    def mean(t):
        from config import slope

        return slope * t

    return mean, a_module_of_the_users(patch)[1]


def wrappers(patch):
    @dataclass(slots=True)
    class Slotted:
        def one(self):
            return SLOPE / 2

    class Named(NamedTuple):
        one = functools.lru_cache(maxsize=0)(lambda _: SLOPE / 2)

    class Cached:
        one = functools.cached_property(lambda _: SLOPE / 2)

    table, vectorised = {"one": 1.0}, np.vectorize(lambda _: SLOPE / 2)
    get, slotted = table.get, Slotted()

    def change():
        table["one"] = 3.0
        patch.setitem(globals(), "SLOPE", 9.0)

    def mean(t):
        return (
            2 * t * slotted.one() * Named().one() * Cached().one * get("one") * float(vectorised(0))
        )

    return mean, change


KINDS = [
    a_module_passed_on,
    a_module_imported_late,
    wrappers,
    a_global,
    a_helper,
    a_module_of_the_users,
    a_closure,
    a_default,
    an_array,
    a_network,
    a_network_that_cannot_be_pickled,
    a_method,
]


def with_mean(mean):
    def model(t):
        pyro.sample("unused", dist.Normal(0, 1))
        with cfpp.units():
            pyro.sample("y", dist.Normal(mean(t), 1))

    return pyro.poutine.scale(model, scale=1.0)


@pytest.mark.parametrize("kind", [*KINDS, a_library_object])
def test_a_model_is_kept_as_it_was(kind, monkeypatch, tmp_path):
    mean, change = kind(monkeypatch)
    scm = cfpp.SCM(with_mean(mean))
    fit = scm.fit(TABLE, "svi", 1000, 1, seed=0, progress=False)
    fit.save(tmp_path / "fit.nc")
    loaded = cfpp.load(tmp_path / "fit.nc", scm)
    worlds = [scm.abduct(TABLE, **FEW), scm.simulate(TABLE, **FEW)]
    change()
    for world in (*worlds, fit.abduct(), fit.abduct(TABLE), loaded.abduct()):
        assert_always(world.do(t=1)["y"] - world["y"], 2)
    assert not np.allclose(scm.abduct(TABLE, **FEW).do(t=1)["y"], 2)  # a new world sees the change


@pytest.mark.parametrize("kind", KINDS)
def test_a_rule_is_kept_as_it_was(kind, monkeypatch):
    twice, change = kind(monkeypatch)
    world = cfpp.SCM(with_mean(lambda t: t)).abduct(TABLE, **FEW).do(t=lambda v: twice(v["t"] + 1))
    change()
    assert_always(world["y"], 2)


def test_a_distribution_is_kept_as_it_was():
    centre = torch.tensor(2.0)
    world = cfpp.SCM(with_mean(lambda t: t)).abduct(TABLE, **FEW).do(t=dist.Normal(centre, 1e-12))
    centre += 5
    assert_always(world["y"], 2)
