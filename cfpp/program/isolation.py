"""Keeping the global state of torch and Pyro apart from the user's."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import pyro
import torch
from pyro import poutine

# Pyro's handler stack is one global list, so two threads running models would mix their sites.
_LOCK = threading.RLock()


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
                pyro.get_param_store().scope(),
                pyro.validation_enabled(False),
                poutine.block(),
            ):
                torch.default_generator.manual_seed(seed % 2**63)
                yield
        finally:
            torch.set_default_dtype(dtype)
            torch.distributions.Distribution.set_default_validate_args(validates)
