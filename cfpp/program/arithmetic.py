"""How torch operations behave while cfpp runs a model."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cfpp.batching import whole_batch
from cfpp.compiling.tracing import refuse_if_varying

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
TO_SCALAR = {"__bool__": bool, "__float__": float, "__int__": int, "__index__": None, "item": None}
_COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
_BUFFERS = {
    *("zeros", "ones", "empty", "full"),
    *("zeros_like", "ones_like", "empty_like", "full_like"),
    *("new_zeros", "new_ones", "new_empty", "new_full"),
}


class Diverged(BaseException):
    """Python was asked for one number, and the batch holds several.

    Not an `Exception`, so that a model's own `try` does not swallow it.
    """

    def __init__(self, answers: Tensor) -> None:
        self.answers = answers  # over (batch or 1, rows or 1)


def is_in_place(name: str) -> bool:
    in_place_operators = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__")
    return (name.endswith("_") and not name.endswith("__")) or name in (
        *in_place_operators,
        *("__setitem__", "__iand__", "__ior__", "__ixor__", "__imod__", "__ifloordiv__"),
    )


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, slice):
        value = (value.start, value.stop, value.step)
    if isinstance(value, dict):
        value = tuple(value.values())
    return [t for v in value for t in tensors_in(v)] if isinstance(value, list | tuple) else []


def _stack(value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_stack(v) for v in value])
    return torch.as_tensor(value).reshape(())


class Arithmetic(TorchFunctionMode):
    """Makes a model that was written for one draw in float32 run on many draws in float64.

    - Narrow floats are widened wherever they turn up, without touching the user's tensors.
    - Module weights are read from `weights`, so fitting never changes the user's modules.
    - A tensor that Python turns into a number gives the value that the whole batch agrees on.
      If it does not agree, `Diverged` tells the caller how to split the batch.
    - `torch.tensor([a, b])` keeps its gradient, and a fraction is never cut to an integer dtype.
    """

    def __init__(self, rows: int | None, batched_zero: Tensor | None = None) -> None:
        super().__init__()
        self.rows = rows  # the length at which a tensor may be taken one row at a time
        self.batched_zero = batched_zero  # lets batched values be written into new buffers
        self.weights: dict[int, tuple[Tensor, Tensor]] = {}
        self.comparisons: list[Tensor] | None = None  # if a list, it gets `a - b` for each `a < b`

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self.weights:
                return self.weights[id(value)][1]
            return value.double() if value.dtype in _NARROW else value
        if type(value) in (list, tuple):
            return type(value)(self._widen(v) for v in value)
        return torch.float64 if isinstance(value, torch.dtype) and value in _NARROW else value

    def _agreed(self, name: str, tensor: Tensor) -> Tensor:
        answers = whole_batch(tensor.flatten())
        if name in ("__bool__", "__int__"):
            answers = answers.bool() if name == "__bool__" else answers.long()
        first = answers[0, 0]
        if not ((answers == first) | (answers.isnan() & first.isnan())).all():
            raise Diverged(answers)
        return first

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name in ("__get__", "__set__", "dim", "size", "__hash__") and (
            id(args[0]) not in self.weights
        ):
            return func(*args, **kwargs)
        if name in ("numpy", "tolist", "__array__"):
            refuse_if_varying(args[0], name)
        kept = int(is_in_place(name))
        args = (*args[:kept], *self._widen(args[kept:]))
        kwargs = {k: v if k == "out" else self._widen(v) for k, v in kwargs.items()}
        if name in TO_SCALAR and args[0].numel() in (1, self.rows):
            return func(self._agreed(name, args[0]))
        if self.comparisons is not None and name.strip("_") in _COMPARISONS and len(args) == 2:
            self.comparisons.append(args[0].double() - torch.as_tensor(args[1]).double())
        if name in ("tensor", "as_tensor") and args:
            dtype = kwargs.get("dtype")
            if isinstance(args[0], float) and args[0] % 1 and dtype and not dtype.is_floating_point:
                return func(args[0])  # torch would turn Normal(integers, 2.5) into scale 2
            parts = tensors_in(args[0]) if isinstance(args[0], list | tuple) else []
            if parts and all(part.numel() == 1 for part in parts):
                return _stack(args[0]).to(dtype)
        result = args[0].double() if name == "float" else func(*args, **kwargs)
        if kept or not isinstance(result, Tensor):
            return result
        if name in _BUFFERS and self.batched_zero is not None:
            return result + self.batched_zero.to(result.dtype)
        return result.double() if result.dtype in _NARROW else result
