"""`cfpp.opaque`: a function outside torch, which the user says works row by row."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from cfpp.compiling.unbatched import LIBRARY, NumberedFunction, batch_first
from cfpp.errors import ModelError

# The function is reached through a torch operator, so that a capture or a trace sees one call.
LIBRARY.define("opaque(int function, int slope_in, Tensor[] inputs) -> Tensor")
_FUNCTIONS: "weakref.WeakValueDictionary[int, Opaque]" = weakref.WeakValueDictionary()
_TRACED: set["Opaque"] = set()  # compiled code calls these by number, so they must live on
_STEP = 1e-6  # of a central difference, relative to the size of the column


class Opaque:
    """A row-wise function of NumPy arrays, as a function of tensors."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self._is_checked = False
        functools.update_wrapper(self, function, updated=())

    def __call__(self, *arguments: Any, **named: Any) -> Tensor:
        if named:
            raise ModelError(
                f"Pass the arguments of {self._name} by position. For an option, wrap "
                "`functools.partial(fn, option=...)`."
            )
        tensors = [torch.as_tensor(argument) for argument in arguments]
        lengths = {len(tensor) for tensor in tensors if tensor.dim()}
        if len(lengths) > 1 or not tensors:
            raise ModelError(
                f"Every argument of {self._name} needs the rows on its first axis, but the shapes "
                f"are {[tuple(tensor.shape) for tensor in tensors]}. Repeat a shared vector for "
                "each row, as in `weights.expand(len(x), -1)`."
            )
        rows = max(lengths, default=1)
        _FUNCTIONS[id(self)] = self
        tensors = [tensor if tensor.dim() else tensor.expand(rows) for tensor in tensors]
        watcher = _get_current_dispatch_mode()
        if watcher and not hasattr(watcher, "is_capture"):
            _TRACED.add(self)
        elif watcher:
            # Once in plain sight, so that any variable that it reads by another route is seen.
            with torch._C.DisableTorchFunction():
                arrays = [tensor.detach().cpu().numpy() for tensor in tensors]
            self._result(arrays)
        result = _Call.apply(id(self), *tensors)
        return result if lengths else result[0]

    @property
    def _name(self) -> str:
        return f"the opaque function {getattr(self.function, '__name__', '')!r}"

    def _result(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        result = np.array(self.function(*(array.copy() for array in arrays)), dtype=float)
        if result.shape[:1] != arrays[0].shape[:1]:
            raise ModelError(
                f"For {len(arrays[0])} rows, {self._name} returned the shape {result.shape}. It "
                "must return one array, with the rows on its first axis."
            )
        return result

    def values(self, arrays: Sequence[np.ndarray]) -> np.ndarray:
        result = self._result(arrays)
        if not self._is_checked and len(result) > 2:
            for rows in (slice(1), slice(-1, len(result) // 2, -1)):
                alone = self._result([array[rows] for array in arrays])
                size = np.abs(np.nan_to_num(result, posinf=0, neginf=0)).max()
                if not np.allclose(alone, result[rows], 1e-5, 1e-5 * size, equal_nan=True):
                    raise ModelError(
                        f"A row's result from {self._name} depends on the other rows, or is "
                        "random. Compute any mean or scale outside it, once."
                    )
            self._is_checked = True
        return result

    def slopes(self, i: int, arrays: Sequence[np.ndarray], weights: np.ndarray) -> np.ndarray:
        """The gradient of `(weights * values).sum()` in argument `i`, by central differences."""
        x, slopes = arrays[i], np.zeros(arrays[i].shape)
        for column in np.ndindex(x.shape[1:]):
            cells, step = (slice(None), *column), np.zeros(x.shape)
            step[cells] = _STEP * (np.abs(x[cells]) + 1e-2)
            up, down = (self._result([*arrays[:i], x + h, *arrays[i + 1 :]]) for h in (step, -step))
            slopes[cells] = ((up - down) * weights).reshape(len(x), -1).sum(1) / (2 * step[cells])
        return slopes


def _operator(function: int, slope_in: int, inputs: list[Tensor]) -> Tensor:
    """The function's values; or if `slope_in` is not -1, its `slopes`, with the weights last."""
    arrays = [tensor.detach().cpu().numpy() for tensor in inputs]
    if slope_in < 0:
        return torch.from_numpy(np.ascontiguousarray(_FUNCTIONS[function].values(arrays)))
    return torch.from_numpy(_FUNCTIONS[function].slopes(slope_in, arrays[:-1], arrays[-1]))


LIBRARY.impl("opaque", _operator, "CompositeExplicitAutograd")


class _Call(NumberedFunction):
    """An opaque function under autograd and `vmap`."""

    @staticmethod
    def forward(function: int, *tensors: Tensor) -> Tensor:
        return torch.ops.cfpp.opaque(function, -1, [tensor.detach() for tensor in tensors])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        NumberedFunction.setup_context(ctx, inputs, output)
        ctx.kept_alive = _FUNCTIONS[ctx.function]  # the model may have made it for this run alone

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs = [tensor.detach() for tensor in (*ctx.saved_tensors, grad)]
        return None, *(
            torch.ops.cfpp.opaque(ctx.function, i, inputs) if needed else None
            for i, needed in enumerate(ctx.needs_input_grad[1:])
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, function: int, *tensors: Tensor) -> tuple[Tensor, int]:
        """All the draws go through in one call, as further rows."""
        batched = batch_first(info.batch_size, in_dims[1:], tensors)
        result = _Call.apply(function, *(tensor.flatten(0, 1) for tensor in batched))
        return result.unflatten(0, (info.batch_size, -1)), 0


def opaque(fn: Callable[..., Any]) -> Callable[..., Tensor]:
    """Let a model use a NumPy, SciPy or scikit-learn function that works row by row.

    Without this, a value that leaves torch could come back anywhere, so every later site gets it
    as a parent, and the model runs one draw at a time. With it, the result depends on the
    arguments alone, and all the draws go through in one call. It can also be a decorator.

    Parameters
    ----------
    fn
        A function of NumPy arrays that all have the rows on their first axis. It returns one
        array of numbers, likewise. A row's result must depend on that row alone. A
        variable that it reads other than as an argument brings the slow path back.

    Returns
    -------
    callable
        The same function, of tensors. A single number is repeated for each row. Gradients, which
        a fit needs only in arguments that are unobserved, are taken by central differences.

    Raises
    ------
    cfpp.errors.ModelError
        When the model runs, if a row's result depends on other rows or is random.

    Examples
    --------
    >>> lookup = cfpp.opaque(lambda x: np.interp(x, [0, 1], [10, 20]))
    >>> lookup(torch.tensor([0.0, 0.5])).tolist()
    [10.0, 15.0]
    """
    if not callable(fn):
        raise ModelError(f"`opaque` takes a function, not {fn!r}.")
    return Opaque(fn)
