"""Keeping the global state of torch and Pyro apart from the user's."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import pyro
import torch
from pyro import poutine
from pyro.poutine.runtime import _DIM_ALLOCATOR, _PYRO_STACK

from cfpp.runtime.forks import forget_lost_threads

# Pyro's handler stack is one global list, so two threads running models would mix their sites.
_LOCK = threading.RLock()
# These are swapped by hand, as the param store's own `scope` would strip the user's parameters of
# `.unconstrained`.
_CONTAINERS = [
    (pyro.get_param_store(), "_params"),
    (pyro.get_param_store(), "_param_to_name"),
    (pyro.get_param_store(), "_constraints"),
    (_DIM_ALLOCATOR, "_stack"),
]
_VALIDATORS = [pyro.distributions, pyro.infer, poutine]


class _GlobalState:
    """The global state of torch and Pyro at one moment, and the thread that took note of it."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.dtype = torch.get_default_dtype()
        self.rng = torch.get_rng_state()
        self.handlers = list(_PYRO_STACK)
        self.containers = [getattr(owner, name) for owner, name in _CONTAINERS]
        self.pyro_validates = [module.is_validation_enabled() for module in _VALIDATORS]
        self.module_local_params = pyro.settings.get("module_local_params")
        self.torch_validates = torch.distributions.Distribution._validate_args

    def restore(self) -> None:
        torch.set_default_dtype(self.dtype)
        torch.set_rng_state(self.rng)
        _PYRO_STACK[:] = self.handlers
        for (owner, name), container in zip(_CONTAINERS, self.containers, strict=True):
            setattr(owner, name, container)
        for module, validates in zip(_VALIDATORS, self.pyro_validates, strict=True):
            module.enable_validation(validates)
        pyro.settings.set(module_local_params=self.module_local_params)
        torch.distributions.Distribution.set_default_validate_args(self.torch_validates)


_SET_ASIDE: list[_GlobalState] = []  # one for each open `isolated`; the first is the user's
_has_run_a_model = False  # until then, cfpp has no cause to change a forked child


@contextmanager
def autograd_enabled() -> Iterator[None]:
    """Undo a caller's `torch.inference_mode()` or `torch.no_grad()`. Also a decorator.

    A tensor made in inference mode can never take part in a gradient, so this must surround the
    code that makes a density's tensors as well as the code that differentiates it.
    """
    with torch.inference_mode(False), torch.enable_grad():
        yield


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run models in float64, with their own RNG and param store, unseen by outer handlers.

    Validation is off because it cannot be batched or traced; `validity` does its work.
    """
    global _has_run_a_model
    _has_run_a_model = True
    with _LOCK:
        _SET_ASIDE.append(_GlobalState())
        try:
            torch.set_default_dtype(torch.float64)
            torch.default_generator.manual_seed(seed % 2**63)
            for owner, name in _CONTAINERS:
                setattr(owner, name, type(getattr(owner, name))())
            pyro.enable_validation(False)
            pyro.settings.set(module_local_params=False)  # as this store is the model's own
            in_inference_mode = torch.is_inference_mode_enabled()
            with autograd_enabled() if in_inference_mode else nullcontext(), poutine.block():
                yield
        finally:
            _SET_ASIDE[-1].restore()
            _SET_ASIDE.pop()


def _recover_from_fork() -> None:
    """Only the forking thread lives on in a child, so undo what any other had under way.

    Waiting for the lock before the fork would be simpler, but a fit may hold it for minutes.
    """
    global _LOCK
    forked_while_isolated = _SET_ASIDE and _SET_ASIDE[0].thread == threading.get_ident()
    if not forked_while_isolated:
        _LOCK = threading.RLock()
        if _SET_ASIDE:
            _SET_ASIDE[0].restore()
            _SET_ASIDE.clear()
    if _has_run_a_model:
        forget_lost_threads()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_recover_from_fork)
