"""Following a differential equation for one period."""

from collections.abc import Callable

import torch
from torch import Tensor

from cfpp.errors import ModelError
from cfpp.handlers import hints
from cfpp.options import check_positive

_TOLERANCE = 1e-4  # of one period's error, relative to the state


def _runge_kutta(
    rates: Callable[[Tensor], Tensor], state: Tensor, step: Tensor | float, count: int
) -> Tensor:
    for _ in range(count):
        first = rates(state)
        if first.shape != state.shape:
            raise ModelError(
                f"`integrate` got rates of shape {tuple(first.shape)} for a state of shape "
                f"{tuple(state.shape)}. For several quantities, end with `torch.stack([...], -1)`."
            )
        second = rates(state + step / 2 * first)
        third = rates(state + step / 2 * second)
        fourth = rates(state + step * third)
        state = state + step / 6 * (first + 2 * (second + third) + fourth)
    return state


def integrate(
    rates: Callable[[Tensor], Tensor], state: Tensor, duration: Tensor | float, steps: int = 8
) -> Tensor:
    """The state of a differential equation after some time, by fourth-order Runge-Kutta steps.

    Give the result to the next site, as in `pyro.deterministic("state", integrate(rates,
    cfpp.lag("state", initial=start), 1.0))`. A fit warns, and a world refuses, where twice the
    steps would change it by over one part in 10,000.

    Parameters
    ----------
    rates
        A function from the state to its rates of change, in the same shape. Whatever else it reads
        stays constant meanwhile.
    state
        The state at the start, with the rows first.
    duration
        How long it is followed, which is usually one period, in the unit of time of the rates. A
        tensor must broadcast with the state.
    steps
        How many equal steps are taken.

    Returns
    -------
    torch.Tensor
        The state at the end.

    Raises
    ------
    cfpp.errors.ModelError
        If the rates have another shape than the state.

    Examples
    --------
    >>> decayed = cfpp.terms.integrate(lambda amount: -amount, torch.ones(1), duration=1.0)
    >>> round(float(decayed), 3)
    0.368
    """
    check_positive(steps=steps)
    result = _runge_kutta(rates, state, duration / steps, steps)
    if (errors := hints.flaws(hints.ROUGH_INTEGRAL)) is not None:
        finer = _runge_kutta(rates, state, duration / (2 * steps), 2 * steps)
        size = state.abs() + finer.abs() + torch.finfo(torch.float32).tiny
        errors.append(~((result - finer).abs() <= _TOLERANCE * size))
    return result
