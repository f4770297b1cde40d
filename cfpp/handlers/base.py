"""What the handlers that take values by name have in common."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from cfpp.errors import DataError, unknown_name
from cfpp.handlers import sites
from cfpp.handlers.sites import Model, Site


def as_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else torch.tensor(np.asarray(value, dtype=float))


def joint_shape(*shapes: Sequence[int]) -> torch.Size:
    """`torch.broadcast_shapes` would import SymPy, which takes longer than a small fit."""
    return torch.Size(np.broadcast_shapes(*shapes))


def fit_to(value: Any, shape: torch.Size, like: Tensor | None, name: str) -> Tensor:
    """A value in the shape of its variable, in a dtype that the model can use."""
    tensor = as_tensor(value)
    if tensor.dim() > len(shape) or any(
        have not in (1, want) for have, want in zip(tensor.shape[::-1], shape[::-1], strict=False)
    ):
        raise DataError(
            f"The value for {name!r} has shape {tuple(tensor.shape)}, but {name!r} has shape "
            f"{tuple(shape)}. Give a scalar or an array of that shape."
        )
    if like is not None and like.dtype != tensor.dtype:
        cast = tensor.to(like.dtype)
        if like.is_floating_point() or bool((cast == tensor).all()):
            tensor = cast
    return tensor.expand(shape)


def template(site: Site) -> Tensor:
    """An empty tensor with the dtype that a site's values have."""
    if site["value"] is not None:
        return site["value"].new_empty(())
    fn = sites.unwrap(site["fn"])
    if isinstance(fn, torch.distributions.Categorical):
        return torch.empty((), dtype=torch.long)
    while hasattr(fn, "base_dist"):
        fn = fn.base_dist
    floats = (v for v in vars(fn).values() if isinstance(v, Tensor) and v.is_floating_point())
    return next(floats, torch.empty(())).new_empty(())


class ByName(Messenger):
    """A handler with values for named variables, which refuses names that the model lacks."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__()
        self.data = dict(data)
        self.seen: dict[str, Any] = {}  # the variables so far
        self._arguments: dict[str, Any] = {}

    def __call__(self, fn: Model) -> Model:
        @functools.wraps(fn, updated=())
        def handled(*args: Any, **kwargs: Any) -> Any:
            bound = sites.signature(fn).bind(*args, **kwargs)
            bound.apply_defaults()
            self._arguments = bound.arguments
            with self:
                self._bind(bound)
                return fn(*bound.args, **bound.kwargs)

        handled.__signature__ = sites.signature(fn)  # type: ignore[attr-defined]
        return handled

    def _bind(self, bound: inspect.BoundArguments) -> None:
        """Change the arguments, before the model runs."""

    def __enter__(self) -> Self:
        self.seen = dict(self._arguments)
        return super().__enter__()

    def __exit__(self, error: Any, *details: Any) -> None:
        super().__exit__(error, *details)
        seen, self.seen, self._arguments = self.seen, {}, {}
        unknown = [name for name in self.data if name not in seen]
        if unknown and error is None:
            raise unknown_name(unknown[0], list(seen))

    def _pyro_post_sample(self, msg: Site) -> None:
        if sites.kind(msg) != "plate":
            self.seen[msg["name"]] = msg["value"]
