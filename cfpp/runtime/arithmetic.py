"""How torch operations behave while cfpp runs a model."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from cfpp.compiling.tracing import mapped, refuse_if_varying
from cfpp.compiling.unbatched import whole_batch
from cfpp.structure.operators import Place, current_place

_NARROW = (torch.float32, torch.float16, torch.bfloat16)
TO_SCALAR = {"__bool__", "__float__", "__int__", "__index__", "item"}
_COMPARISONS = {"lt", "le", "gt", "ge", "less", "less_equal", "greater", "greater_equal"}
_BENT_AT_ZERO = {"abs", "absolute", "relu", "leaky_relu", "sign", "heaviside"}
_BENT_AT_BOUNDS = {"clamp", "clip", "clamp_min", "clamp_max", "maximum", "minimum", "fmax", "fmin"}
_NEED_ONE_DTYPE = {
    *("matmul", "rmatmul", "mm", "mv", "bmm", "dot", "inner", "addmm", "addmv", "baddbmm"),
    *("linear", "bilinear", "einsum", "tensordot", "conv1d", "conv2d", "cdist", "lerp"),
    *("linalg_solve", "linalg_solve_triangular", "cholesky_solve", "layer_norm", "batch_norm"),
}
_LOOKUPS = {"take", "take_along_dim", "gather", "index_select", "embedding"}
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


def _indexed_axes(table: Tensor, key: Any) -> list[tuple[int, Tensor]]:
    """The integer tensors in `table[key]`, each with the axis that it indexes."""
    keys = key if isinstance(key, tuple) else (key,)

    def width(key: Any) -> int:
        if isinstance(key, Tensor) and key.dtype == torch.bool:
            return key.dim()
        return int(not (key is None or key is Ellipsis or isinstance(key, bool)))

    axis, indexed = 0, []
    for key in keys:
        if isinstance(key, Tensor) and key.dtype in (torch.long, torch.int):
            indexed.append((axis, key))
        axis += table.dim() - sum(map(width, keys)) if key is Ellipsis else width(key)
    return indexed


def indices_in(
    name: str, args: Any, kwargs: Mapping[str, Any]
) -> list[tuple[Tensor, int | None, int]]:
    """The indices in a call into torch, each with the axis that it indexes and its length."""
    given = [*args, *kwargs.values()] if name in _LOOKUPS else []
    if name == "__getitem__":
        return [(index, axis, args[0].shape[axis]) for axis, index in _indexed_axes(*args)]
    if len(tensors := tensors_in(given)) < 2:
        return []
    if name == "embedding":
        return [(tensors[0], None, len(tensors[1]))]
    axis = next((part for part in given if type(part) is int), None)
    return [(tensors[1], axis, tensors[0].numel() if axis is None else tensors[0].shape[axis])]


def _kinks(name: str, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """Quantities that are zero where a function such as `relu`, `clamp` or `==` bends or jumps."""
    if name in ("eq", "ne") and len(args) == 2 and isinstance(args[1], int | float):
        return [args[0].double() - args[1]]
    if name in _BENT_AT_ZERO:
        return [args[0]]
    if name in _BENT_AT_BOUNDS or (name in ("max", "min") and len(tensors_in(args)) == 2):
        bounds = (*args[1:], *(kwargs.get(end) for end in ("min", "max", "other")))
        return [args[0] - bound for bound in bounds if bound is not None]
    return []


def _stack(value: Any) -> Tensor:
    if isinstance(value, list | tuple):
        return torch.stack([_stack(v) for v in value])
    return torch.as_tensor(value).reshape(())


class MixedPrecision(TorchFunctionMode):
    """Lets float64 meet float32 in `@` and its kin, as it can in `+`. Nothing else changes."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "").strip("_") in _NEED_ONE_DTYPE:
            dtypes = {tensor.dtype for tensor in tensors_in(args)}
            if torch.float64 in dtypes:
                args = mapped(lambda t: t.double() if t.dtype in _NARROW else t, args, Tensor)
        return func(*args, **(kwargs or {}))


class Arithmetic(TorchFunctionMode):
    """Makes a model that was written for one draw in float32 run on many draws in float64.

    - Narrow floats are widened wherever they turn up, without touching the user's tensors.
    - A tensor may be read from its entry in `substitutes`. So fitting never changes the weights
      of a module, and an `obs=` argument follows its site.
    - A tensor that Python turns into a number gives the value that the whole batch agrees on.
      If it does not agree, `Diverged` tells the caller how to split the batch.
    - `torch.tensor([a, b])` keeps its gradient, and a fraction is never cut to an integer dtype.
    """

    def __init__(self, rows: int | None, batched_zero: Tensor | None = None) -> None:
        super().__init__()
        self.rows = rows  # the length at which a tensor may be taken one row at a time
        self.batched_zero = batched_zero  # lets batched values be written into new buffers
        self.substitutes: dict[int, tuple[Tensor, Tensor]] = {}  # by the `id` of the first
        self.comparisons: list[Tensor] | None = None  # if a list, it gets `a - b` for each `a < b`
        self.kinks: list[Tensor] | None = None  # then this may get the like for each bend
        # For each place where indices are watched, masks of those that were out of range.
        self.bad_indices: dict[Place, list[Tensor]] = {}

    def substituted(self, tensor: Tensor) -> Tensor:
        return self.substitutes[id(tensor)][1] if id(tensor) in self.substitutes else tensor

    def _clamped(self, name: str, args: Any, kwargs: Mapping[str, Any]) -> dict[int, Tensor]:
        """A call's watched indices by their `id`, kept in range. Those that were not are noted.

        Torch would count a negative index from the end.
        """
        indices = indices_in(name, args, kwargs)
        noted = self.bad_indices.get(current_place()) if indices else None
        if noted is None:
            return {}
        clamped = {id(index): index.clamp(0, length - 1) for index, _, length in indices}
        noted += [index != clamped[id(index)] for index, _, _ in indices]
        return clamped

    def _widen(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if id(value) in self.substitutes:
                return self.substitutes[id(value)][1]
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
            id(args[0]) not in self.substitutes
        ):
            return func(*args, **kwargs)
        if name in ("numpy", "tolist", "__array__"):
            refuse_if_varying(self.substituted(args[0]), name)
            args = self.substituted(args[0]).detach(), *args[1:]  # a fit then uses differences
        in_place = is_in_place(name)
        if in_place and args:  # the tensor that is written to must not be replaced by a wider copy
            is_weight = isinstance(args[0], torch.nn.Parameter)
            args = (args[0] if is_weight else self.substituted(args[0]), *self._widen(args[1:]))
        else:
            args = self._widen(tuple(args))
        kwargs = {k: v if k == "out" else self._widen(v) for k, v in kwargs.items()}
        if name in TO_SCALAR and args[0].numel() in (1, self.rows):
            return func(self._agreed(name, args[0]))
        if self.comparisons is not None and name.strip("_") in _COMPARISONS and len(args) == 2:
            self.comparisons.append(args[0].double() - torch.as_tensor(args[1]).double())
        if self.comparisons is not None and self.kinks is not None:
            self.kinks += [kink.double() for kink in _kinks(name.strip("_"), args, kwargs)]
        if self.bad_indices and (clamped := self._clamped(name, args, kwargs)):
            args = mapped(lambda t: clamped.get(id(t), t), args, Tensor)
            kwargs = {k: clamped.get(id(v), v) for k, v in kwargs.items()}
        if name in ("tensor", "as_tensor") and args:
            dtype = kwargs.get("dtype")
            if isinstance(args[0], float) and args[0] % 1 and dtype and not dtype.is_floating_point:
                return func(args[0])  # torch would turn Normal(integers, 2.5) into scale 2
            parts = tensors_in(args[0]) if isinstance(args[0], list | tuple) else []
            if parts and all(part.numel() == 1 for part in parts):
                return _stack(args[0]).to(dtype)
        result = args[0].double() if name == "float" else func(*args, **kwargs)
        if in_place or not isinstance(result, Tensor):
            return result
        if name in _BUFFERS and self.batched_zero is not None:
            return result + self.batched_zero.to(result.dtype)
        return result.double() if result.dtype in _NARROW else result
