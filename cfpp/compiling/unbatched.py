"""Two ways out of `torch.func.vmap`, for code that it cannot batch. Both also work outside it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.compiling.formulas import EXACT, SHORTCUTS

Function = Callable[..., np.ndarray]

# NumPy is reached through a torch operator, so that tracing records the call and not its result.
_FUNCTIONS: list[Function] = []
_EXACT_SLOPES: dict[Function, Function] = {}
LIBRARY = torch.library.Library("cfpp", "FRAGMENT")
LIBRARY.define("call(int function, int slope_in, Tensor[] inputs) -> Tensor")


def _slope(f: Function, i: int, arrays: list[np.ndarray]) -> np.ndarray:
    if f in _EXACT_SLOPES:
        return np.nan_to_num(_EXACT_SLOPES[f](i, *arrays), posinf=0, neginf=0)
    x = arrays[i]

    def ends(step: np.ndarray) -> list[np.ndarray]:
        return [f(*arrays[:i], x + h, *arrays[i + 1 :]) for h in (step, -step)]

    # A relative step keeps a small rate or concentration positive. For a location that
    # happens to be near 0 it is lost in rounding, and an absolute step takes its place.
    step = np.where(np.abs(x) < 1e-3, 1e-4, 1e-6) * np.abs(x)
    up, down = ends(step)
    lost = (np.abs(x) < 1e-3) & (np.abs(up - down) < 1e-9 * (1 + np.abs(up)))
    if lost.any():
        step = np.where(lost, 1e-6, step)
        up, down = ends(step)
    return np.nan_to_num((up - down) / (2 * step), posinf=0, neginf=0)


def _call(function: int, slope_in: int, inputs: list[Tensor]) -> Tensor:
    """A function's value, or if `slope_in` is not -1, its derivative in that input."""
    f, arrays = _FUNCTIONS[function], [t.detach().cpu().numpy().ravel() for t in inputs]
    with np.errstate(all="ignore"):
        result = f(*arrays) if slope_in < 0 else _slope(f, slope_in, arrays)
    return torch.from_numpy(result).reshape(inputs[0].shape).to(inputs[0].device)


LIBRARY.impl("call", _call, "CompositeExplicitAutograd")


class NumberedFunction(torch.autograd.Function):
    """A base for calls of a NumPy function, which take its number and then some tensors."""

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.function = inputs[0]
        ctx.save_for_backward(*inputs[1:])


def batch_first(size: int, dims: Sequence[int | None], tensors: Sequence[Tensor]) -> list[Tensor]:
    """In a `vmap` rule: each tensor with the batch on its first axis, whether it had one or not."""
    pairs = zip(tensors, dims, strict=True)
    return [t.expand(size, *t.shape) if dim is None else t.movedim(dim, 0) for t, dim in pairs]


class _Elementwise(NumberedFunction):
    """An elementwise NumPy function under autograd and `vmap`."""

    @staticmethod
    def forward(function: int, *tensors: Tensor) -> Tensor:
        return torch.ops.cfpp.call(function, -1, [t.detach() for t in tensors])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [t.detach() for t in ctx.saved_tensors]
        return None, *(
            grad * torch.ops.cfpp.call(ctx.function, i, inputs) if needed else None
            for i, needed in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: int, *tensors: Tensor) -> tuple[Tensor, int]:
        moved = batch_first(info.batch_size, in_dims[1:], tensors)
        return _Elementwise.apply(function, *moved), 0


def _number(function: Function) -> int:
    if function not in _FUNCTIONS:
        _FUNCTIONS.append(function)
    return _FUNCTIONS.index(function)


def with_slope(function: Function, slope: Function) -> None:
    """For a function that differences would get wrong. `slope` takes `i`, and then the inputs."""
    _EXACT_SLOPES[function] = slope


def in_c(function: Function, value: str, *slopes: str) -> None:
    """Give an `elementwise` function the form that it has in compiled code: see `EXACT`."""
    is_finite = f"fabs({{{len(slopes)}}}) < INFINITY"
    EXACT[_number(function)] = value, *(f"{is_finite} ? finite_or_0({s}) : 0." for s in slopes)


def shortcut(function: Function, *formulas: str) -> None:
    """Give an `elementwise` function a quicker form for compiled code: see `SHORTCUTS`."""
    SHORTCUTS[_number(function)] = formulas


def elementwise(function: Function, *values: Tensor | float) -> Tensor:
    """Apply a module-level NumPy function of flat float64 arrays to tensors, with broadcasting.

    Unless it was given one `with_slope`, its gradient is a central difference, as SciPy gives no
    derivatives in shape parameters.
    """
    tensors = torch.broadcast_tensors(*(torch.as_tensor(v, dtype=torch.float64) for v in values))
    with torch._C.DisableTorchFunction():
        return _Elementwise.apply(_number(function), *tensors)


class _WholeBatch(torch.autograd.Function):
    """Takes the batch axis out of `vmap`, and puts it first."""

    @staticmethod
    def forward(tensor: Tensor) -> Tensor:
        return tensor.unsqueeze(0).clone()

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        pass

    @staticmethod
    def vmap(info: Any, in_dims: Any, tensor: Tensor) -> tuple[Tensor, None]:
        return _WholeBatch.apply(tensor.movedim(in_dims[0], 0)).flatten(0, 1), None


def whole_batch(tensor: Tensor) -> Tensor:
    """Every member of the batch, on a leading axis. Its length is 1 if nothing is batched."""
    with torch._C.DisableTorchFunction():
        return _WholeBatch.apply(tensor.detach())


def anywhere(condition: Tensor) -> bool:
    """Whether a condition holds for any element of any member of the batch."""
    with torch._C.DisableTorchFunction():
        return bool(whole_batch(condition.any()).any())
