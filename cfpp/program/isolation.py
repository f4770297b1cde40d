"""Keeping the global state of torch and Pyro apart from the user's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro import poutine
from pyro.poutine.runtime import _DIM_ALLOCATOR

# Pyro's handler stack is one global list, so two threads running models would mix their sites.
_LOCK = threading.RLock()


@contextmanager
def _emptied(owner: object, *names: str) -> Iterator[None]:
    """The param store's own `scope` would strip the user's parameters of `.unconstrained`."""
    saved = {name: getattr(owner, name) for name in names}
    vars(owner).update({name: type(value)() for name, value in saved.items()})
    try:
        yield
    finally:
        vars(owner).update(saved)


@contextmanager
def isolated(seed: int = 0) -> Iterator[None]:
    """Run models in float64, with their own RNG and param store, unseen by outer handlers.

    Validation is off because it cannot be batched or traced; `validity` does its work.
    """
    with _LOCK:
        dtype = torch.get_default_dtype()
        validates = torch.distributions.Distribution._validate_args
        try:
            torch.set_default_dtype(torch.float64)
            with (
                torch.random.fork_rng(devices=[]),
                _emptied(pyro.get_param_store(), "_params", "_param_to_name", "_constraints"),
                _emptied(_DIM_ALLOCATOR, "_stack"),
                pyro.validation_enabled(False),
                poutine.block(),
            ):
                torch.default_generator.manual_seed(seed % 2**63)
                yield
        finally:
            torch.set_default_dtype(dtype)
            torch.distributions.Distribution.set_default_validate_args(validates)
