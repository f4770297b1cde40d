"""Errors, interruptions, forks and torch's modes neither lose work nor harm the process."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import dask
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import xarray as xr
from pyro.infer.autoguide import AutoNormal
from pyro.poutine.runtime import _PYRO_STACK

import cfpp
from cfpp.compiling import libraries
from cfpp.errors import FitError
from cfpp.inference.density.log_density import LogDensity
from cfpp.inference.mcmc import nutpie_models, nuts
from cfpp.runtime.isolation import isolated
from tests.helpers import trial

pytestmark = pytest.mark.filterwarnings("ignore::cfpp.errors.FitWarning")  # the fits are brief
posix = pytest.mark.skipif(os.name != "posix", reason="it needs fork or resource limits")
BRIEF = {"draws": 20, "chains": 2, "warmup": 50, "max_steps": 30, "seed": 3, "progress": False}


def regression(x):
    b = pyro.sample("b", dist.Normal(0, 5).expand([2]).to_event(1))
    with cfpp.units():
        t = pyro.sample("t", dist.Bernoulli(logits=x))
        pyro.sample("y", dist.Normal(b[0] * t + b[1] * x, 1.0))


def run_program(text, *arguments):
    command = [sys.executable, "-c", text, *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, capture_output=True, text=True, timeout=600, cwd=root)


@posix
def test_a_full_disk_loses_nothing_and_a_failed_chain_lets_the_interpreter_exit(tmp_path):
    """These share a process, as starting one takes longer than all that they do in it."""
    program = """
import gc, os, resource, sys, pytest, cfpp
from tests.runtime.test_failing import BRIEF, broken_density, regression, sample, trial
os.chdir(sys.argv[1])
fit = cfpp.SCM(regression).fit(trial(3000), **BRIEF)
fit.save("fit.nc")
whole, limits = open("fit.nc", "rb").read(), resource.getrlimit(resource.RLIMIT_FSIZE)
for room in (0, 3000, len(whole) // 2, len(whole) - 1):
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    with pytest.raises(OSError, match="not saved to 'fit.nc'"):
        fit.save("fit.nc")
    gc.collect()
    assert os.listdir() == ["fit.nc"] and open("fit.nc", "rb").read() == whole
resource.setrlimit(resource.RLIMIT_FSIZE, limits)
fit.save("again.nc")
assert cfpp.load("again.nc", regression).posterior.equals(fit.posterior)
print("unharmed")
sample(broken_density(LookupError("in a chain"), after=200))
"""
    done = run_program(program, tmp_path)
    assert done.stdout == "unharmed\n", done.stderr
    assert done.returncode == 1 and done.stderr.endswith("LookupError: in a chain\n")


def test_a_failed_parquet_export_leaves_no_part_of_the_table(tmp_path, monkeypatch):
    draws = cfpp.SCM(regression).simulate(trial(12), draws=3, chains=1, chunks=3)["y"]
    write, written = pd.DataFrame.to_parquet, []

    def fill_the_disk(rows, path, **options):
        if len(written) == 2:
            raise OSError("No space left on device")
        written.append(write(rows, path, **options))

    with monkeypatch.context() as patch, dask.config.set(scheduler="synchronous"):
        patch.setattr(pd.DataFrame, "to_parquet", fill_the_disk)
        with pytest.raises(OSError, match="No space"):
            cfpp.to_parquet(draws, tmp_path / "y")
    assert not list((tmp_path / "y").iterdir())
    cfpp.to_parquet(draws, tmp_path / "y")
    assert len(pd.read_parquet(tmp_path / "y")) == 36


def standard_normal(x):
    return -0.5 * x @ x, -x


def broken_density(error, after, calls=None):
    """Makes densities that raise once they have had `after` calls between them."""
    calls = [] if calls is None else calls

    def density(x):
        calls.append(x)
        if len(calls) > after:
            raise error
        return standard_normal(x)

    return lambda: density


def sample(make_density, start=lambda rng: rng.normal(size=3), **options):
    settings = {"draws": 10**5, "chains": 6, "warmup": 100, "target_accept": 0.8, "seed": 5}
    return nuts.sample(make_density, start, 3, parallel=True, progress=False, **settings | options)


@pytest.mark.parametrize("kind", [LookupError, RuntimeError, TimeoutError, SystemExit])
def test_an_error_in_a_chain_comes_back_as_itself(kind, capfd):
    """At any call: as a chain starts, as it looks for a step size, or later."""
    for after in (*range(0, 40, 3), 2000):
        error, calls = kind("mine"), []
        with pytest.raises(kind) as caught:
            sample(broken_density(error, after, calls), chains=1 + 5 * (after % 2))
        assert caught.value is error and len(calls) <= after + 6
    assert "panicked" not in capfd.readouterr().err


@pytest.mark.parametrize("callback", ["make_density", "start"])
def test_an_error_in_setting_up_a_chain_comes_back_as_itself(callback):
    error = RuntimeError("mine")

    def fail(*_):
        raise error

    with pytest.raises(RuntimeError) as caught:
        sample(**{"make_density": lambda: standard_normal, callback: fail})
    assert caught.value is error


def test_each_chain_gets_its_own_start_which_is_found_before_sampling():
    starts, calls = [], []

    def start(rng):
        assert not calls and threading.current_thread() is threading.main_thread()
        starts.append(rng.normal(size=3))
        return starts[-1]

    sample(broken_density(None, np.inf, calls), start, draws=6)
    assert len(np.unique(starts, axis=0)) == 6
    assert {tuple(x) for x in starts} <= {tuple(x) for x in calls}


def test_a_sampler_that_gives_up_says_so():
    with pytest.raises(FitError, match="NUTS failed"):
        sample(lambda: lambda x: (-np.inf, np.zeros(3)))


@pytest.mark.parametrize("compiled", [True, False])
def test_ctrl_c_stops_every_chain_and_starts_no_more(monkeypatch, capfd, request, compiled):
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs lack it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    if not compiled:
        monkeypatch.setattr(LogDensity, "machine_code", None)
    densities, searches = [], []
    kind = nutpie_models.InC if compiled else nutpie_models.InPython
    model, nearby = kind.model, LogDensity.nearby

    def interrupt_once_drawing(density):
        while not density.draws:
            time.sleep(0.01)
        searches.clear()
        os.kill(os.getpid(), signal.SIGINT)

    def watched_model(self, *args):
        if not self.stop:  # which would be the rehearsal
            densities.append(self)
            threading.Thread(target=interrupt_once_drawing, args=[self], daemon=True).start()
        return model(self, *args)

    monkeypatch.setattr(kind, "model", watched_model)
    monkeypatch.setattr(LogDensity, "nearby", lambda *args: searches.append(1) or nearby(*args))
    monkeypatch.setattr(nuts, "cores", lambda: 1)  # so that three chains are still waiting
    with pytest.raises(KeyboardInterrupt):
        cfpp.SCM(regression).fit(trial(), draws=10**6, chains=4, progress=False)
    count = densities[0].draws
    time.sleep(0.3)
    assert densities[0].draws == count and not searches
    assert "panicked" not in capfd.readouterr().err
    assert not _PYRO_STACK and torch.get_default_dtype() == torch.float32


def with_unknowns(x):
    """Its latent `u` is sampled, and `e` is solved for by Newton's method. Both take gradients."""
    b = pyro.sample("b", dist.Normal(0, 1))
    with cfpp.units():
        u, e = pyro.sample("u", dist.Normal(0, 1)), pyro.sample("e", dist.Normal(0, 1))
        pyro.sample("t", dist.Normal(u + b * x / 2, 1.0))
        pyro.deterministic("y", b * x + e + e.tanh())


def workflow(model, table, path, **options):
    """Every step from data to answers, with the data made here, in the caller's mode."""
    data = {name: torch.tensor(column.to_numpy()) for name, column in table.items()}
    cfpp.SCM(model).fit(data, **BRIEF, **options).save(path)
    fit = cfpp.load(path, model)
    others = fit.abduct({name: data[name][:3] for name in table}, seed=0)
    answers = {
        "b": fit.posterior["b"],
        "fitted": fit.abduct().do(x=data["x"] + 1)["y"],
        "others": others.do(x=lambda v: v["x"] + 1)["y"],
        "effect": cfpp.effect(fit.abduct(), "x", "y", values=(0, 1)),
        "replicates": fit.to_arviz().posterior_predictive["y"],
    }
    return fit, answers


@pytest.mark.filterwarnings("ignore::cfpp.errors.SlowPathWarning")
@pytest.mark.parametrize(
    ("model", "options"),
    [
        (regression, {}),
        (regression, {"method": "svi", "guide": AutoNormal}),
        (with_unknowns, {"method": "svi"}),
    ],
    ids=["nuts", "autoguide", "unknowns"],
)
def test_torchs_modes_change_no_answer(model, options, tmp_path):
    table = trial(8)
    _, expected = workflow(model, table, tmp_path / "fit.nc", **options)
    for mode in (torch.inference_mode, torch.no_grad):
        with mode():
            fit, answers = workflow(model, table, tmp_path / "fit.nc", **options)
            assert not torch.is_grad_enabled()
            assert torch.is_inference_mode_enabled() == (mode is torch.inference_mode)
        answers["effect afterwards"] = cfpp.effect(fit.abduct(), "x", "y", values=(0, 1))
        for name, answer in answers.items():
            xr.testing.assert_equal(answer, expected[name.removesuffix(" afterwards")])


@contextmanager
def held_by_another_thread(hold):
    """Runs `hold(pause)` in a thread, and keeps it in `pause` for as long as this is open."""
    holding, finished = threading.Event(), threading.Event()

    def pause(*_):
        holding.set()
        finished.wait()

    thread = threading.Thread(target=hold, args=[pause])
    thread.start()
    try:
        assert holding.wait(60)
        yield
    finally:
        finished.set()
        thread.join()


def assert_succeeds(process):
    """The limit is only so that a child that hangs fails the test, and is not left behind."""
    process.join(120)
    exit_code = process.exitcode
    process.kill()
    assert exit_code == 0


def hold_a_model(pause):
    with isolated(), pyro.plate("theirs", 3):
        pyro.param("theirs", torch.randn(2))
        with isolated():
            pause()


def hold_the_compiler(pause):
    with libraries._LOCK:
        pause()


def hold_a_cached_property(pause):
    class Paused(LogDensity):
        __init__ = object.__init__
        _traced = property(lambda _: pause() or "")
        centre = np.zeros(1)
        eager = staticmethod(standard_normal)

    Paused().scale  # noqa: B018


@posix
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("hold", [hold_a_model, hold_the_compiler, hold_a_cached_property])
def test_a_child_forked_while_another_thread_works_can_fit(hold):
    expected = cfpp.SCM(regression).fit(trial(), "svi", **BRIEF).posterior
    random_state = torch.get_rng_state()

    def child():
        assert torch.get_default_dtype() == torch.float32 and not _PYRO_STACK
        assert torch.equal(torch.get_rng_state(), random_state)
        assert list(pyro.get_param_store().keys()) == ["mine"]
        with pyro.plate("theirs", 2) as rows, pytest.raises(ValueError, match="scale"):
            dist.Normal(0.0, -1.0 - rows)
        assert cfpp.SCM(regression).fit(trial(), "svi", **BRIEF).posterior.equals(expected)

    process = multiprocessing.get_context("fork").Process(target=child)
    with pyro.get_param_store().scope():
        pyro.param("mine", torch.zeros(1))
        with held_by_another_thread(hold):
            process.start()
    assert_succeeds(process)


@posix
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_does_not_wait_for_the_threads_of_torch_or_dask():
    def mean_outcome():
        fit = cfpp.SCM(regression).fit(trial(), "svi", **BRIEF)
        return float(fit.abduct(chunks=50).do(t=1)["y"].mean())

    def child():
        assert mean_outcome() == pytest.approx(expected)

    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        expected = mean_outcome()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
    finally:
        torch.set_num_threads(threads)
    assert_succeeds(process)
