"""Running a Pyro guide as compiled code, if that gives what Pyro gives for the same seed."""

import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from pyro import poutine
from pyro.infer import Trace_ELBO
from torch import Tensor

from cfpp.compiling.compiled import Compiled
from cfpp.inference.svi.latents import Collapsed
from cfpp.runtime.snapshot import python_state

# It takes no argument: it reads the parameters where they are, and draws from torch's generator.
Estimator = Callable[[], Sequence[Tensor]]
_PLATES = 4  # that a guide may nest
_TRIES = 3


class Guide(NamedTuple):
    """A guide as a function of no arguments, and any object of the user's behind it."""

    call: Callable[[], Any]
    users_object: Any = None

    def has_state(self) -> bool:
        """Whether a call changes what the guide reads: a count, or a generator outside torch.

        A trace would keep that as it was.
        """

        def state() -> bytes:
            return python_state((self.users_object, random.getstate(), np.random.get_state()))

        before = state()
        with torch.random.fork_rng(devices=[]):
            self.call()
        return state() != before


def _agree(function: Estimator, other: Estimator, params: Sequence[Tensor]) -> bool:
    """On the same random numbers, at the parameters as they are and at some beside them."""
    saved = [param.detach().clone() for param in params]
    try:
        for _ in range(_TRIES):
            with torch.random.fork_rng(devices=[]):
                ours = function()
            for a, b in zip(ours, other(), strict=True):
                if not torch.allclose(a, b, rtol=1e-7, atol=1e-9 * float(b.abs().sum())):
                    return False
            for param in params:
                param.data += 1e-3 * param.data.abs().clamp(min=1e-3) * torch.randn_like(param)
        return True
    finally:
        for param, value in zip(params, saved, strict=True):
            param.data.copy_(value)


def sped_up(
    in_pyro: Estimator, params: Sequence[Tensor], traceable: Estimator | None = None
) -> Estimator:
    """`in_pyro`, but faster if it can be. `traceable` is a form of it that reads no number."""
    for param in params:
        param.data = param.data.clone()  # an input of a trace must not be a part of another array

    def held() -> list[Tensor]:
        """Asked for each time, as an optimiser may give a parameter other memory."""
        return [param.detach() for param in params]

    try:
        with torch.random.fork_rng(devices=[]):
            run = Compiled(traceable or in_pyro, [], held=held(), is_random=True).runner()
            if not _agree(lambda: run(*held()), in_pyro, params):
                return in_pyro
    except RuntimeError:
        return in_pyro

    def function() -> Sequence[Tensor]:
        try:
            return run(*held())
        except RuntimeError:  # such as a branch that goes the other way
            return in_pyro()

    return function


class Elbo:
    """Pyro's `Trace_ELBO` of a guide, with its unconstrained `params` by name."""

    def __init__(
        self, model: Collapsed, guide: Callable[[], object], particles: int, vectorised: bool
    ) -> None:
        self._model, self._guide = model, guide
        self._elbo = Trace_ELBO(
            particles, max_plate_nesting=_PLATES, vectorize_particles=vectorised
        )
        with poutine.trace(param_only=True) as seen:
            self._elbo.loss(model, guide)
        store = pyro.get_param_store()
        self.params: dict[str, Tensor] = {k: store[k].unconstrained() for k in seen.trace.nodes}

    def _with_slopes(self, value: Tensor) -> list[Tensor]:
        slopes = torch.autograd.grad(value, [*self.params.values()], materialize_grads=True)
        return [value.detach(), *slopes]

    def in_pyro(self) -> list[Tensor]:
        """An estimate of the ELBO, and then its gradient in each parameter."""
        return self._with_slopes(-self._elbo.differentiable_loss(self._model, self._guide))

    def _traceable(self) -> list[Tensor]:
        """The same for a guide whose draws are reparameterised. Pyro's reads numbers as it goes."""
        count, is_vectorised = self._elbo.num_particles, self._elbo.vectorize_particles

        def in_particles(function: Callable[[], object]) -> None:
            with (
                pyro.plate("particles", count, dim=-_PLATES - 1) if is_vectorised else nullcontext()
            ):
                function()

        total = torch.zeros(())
        for _ in range(1 if is_vectorised else count):
            drawn = poutine.trace(in_particles).get_trace(self._guide)
            scored = poutine.trace(poutine.replay(in_particles, drawn)).get_trace(self._model)
            total = total + scored.log_prob_sum() - drawn.log_prob_sum()
        return self._with_slopes(total / count)

    def sped_up(self) -> Estimator:
        self._model.compile_now()
        return sped_up(self.in_pyro, [*self.params.values()], self._traceable)
