"""Invert an increasing function, for many elements at once and also under `vmap`."""

from collections.abc import Callable

import torch
from torch import Tensor

from cfpp.compiling.tracing import Untraceable
from cfpp.compiling.unbatched import anywhere

LARGEST = 1e305
_SMALLEST = 1e-305


def _middle(low: Tensor, high: Tensor, smallest: float) -> Tensor:
    """Halve a bracket: in orders of magnitude while it spans several, then in length."""
    near = torch.minimum(low.abs(), high.abs()).clamp(min=smallest)
    far = torch.maximum(low.abs(), high.abs())
    geometric = torch.sign(low + high) * near.sqrt() * far.sqrt()
    middle = torch.where(far > 1000 * near, geometric, low / 2 + high / 2)
    return torch.where((low < 0) & (high > 0) & (far > 1e30), 0.0, middle)


def solve(
    function: Callable[[Tensor], Tensor], target: Tensor, low: Tensor, high: Tensor, *, whole: bool
) -> Tensor:
    """The smallest `x` in (low, high] with `function(x) >= target`; an integer if `whole`.

    Secant steps (the Illinois rule) do most of the work, as normal scores are nearly linear.
    Every third step halves the bracket, which guarantees an end. An element stops moving once
    it has converged, so its result does not depend on the others. A root that overflows is
    infinite.
    """
    if torch._C._len_torch_dispatch_stack():  # a trace would keep this one length for ever
        raise Untraceable("a quantile is found by a search, whose length varies")
    low, high = low.clamp(-LARGEST, LARGEST), high.clamp(-LARGEST, LARGEST)
    target, low, high = torch.broadcast_tensors(target, low, high)
    under, over = torch.full_like(target, -torch.inf), torch.full_like(target, torch.inf)
    was_over = torch.zeros_like(target, dtype=torch.bool)
    failed = (target + low + high).isnan()
    for step in range(400):
        width = high - low
        resolution = 4e-16 * torch.maximum(low.abs(), high.abs())
        active = (width > resolution.clamp(min=1.0 if whole else 2 * _SMALLEST)) & ~failed
        if not anywhere(active):
            break
        x = _middle(low, high, 1.0 if whole else _SMALLEST)
        if step % 3 != 2:
            secant = low + width * (under / (under - over))
            x = torch.where((secant > low) & (secant < high) & (width < 1e30), secant, x)
        if whole:
            x = torch.minimum(torch.maximum(x.floor(), low + 1), high - 1)
        miss = function(x) - target
        failed = failed | (active & miss.isnan() & target.isfinite())
        is_over = ~(miss < 0)
        hit = miss.abs() < (0.0 if whole else 2e-15) * (1 + target.abs())
        high = torch.where(active & (is_over | hit), x, high)
        low = torch.where(active & (~is_over | hit), x, low)
        stale = torch.where(is_over == was_over, 0.5, 1.0)
        under = torch.where(is_over, under * stale, miss)
        over = torch.where(is_over, miss, over * stale)
        was_over = is_over
    high = torch.where(high.abs() > LARGEST / 2, high * torch.inf, high)
    return torch.where(failed, torch.nan, high)
