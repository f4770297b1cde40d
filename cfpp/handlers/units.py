"""The plate over units."""

import inspect
import sys
from types import FrameType
from typing import Any

import pyro
from pyro import poutine
from pyro.poutine.runtime import effectful
from torch import Tensor

from cfpp.errors import ModelError

PLATE = "cfpp_units"


@effectful(type="unit_count")
def _unit_count() -> int | None:
    """The number of units, which a handler outside the model supplies."""
    return None


class _UnsizedPlate(pyro.plate):
    """Takes its size from the sites in it, and refuses to share one draw among many units."""

    def __init__(self, dim: int | None) -> None:
        super().__init__(PLATE, dim=dim)
        self._lone: str | None = None

    def _process_message(self, msg: dict[str, Any]) -> None:
        if msg["type"] == "sample" and hasattr(msg["fn"], "batch_shape"):
            fn, value = msg["fn"], msg["value"]
            observed = value is not None and not msg["infer"].get("_deterministic")
            shapes = [fn.batch_shape, value.shape[: value.dim() - fn.event_dim] if observed else ()]
            size = max((s[self.dim] for s in shapes if len(s) >= -self.dim), default=1)
            if size > 1 and self._lone:
                raise ModelError(
                    f"{msg['name']!r} has {size} units, but {self._lone!r} was drawn only once, "
                    "before that was known. Outside cfpp, give the size: `cfpp.units(len(x))`."
                )
            if size > 1:
                self.size = self.subsample_size = size
            elif self.size == -1 and msg["value"] is None:
                self._lone = msg["name"]
        super()._process_message(msg)


def _length_of_arguments(frame: FrameType) -> int | None:
    """The length that the calling model's array arguments agree on. No handler can see them."""
    given = inspect.getargvalues(frame)
    values = (given.locals.get(name) for name in given.args)
    lengths = {len(value) for value in values if isinstance(value, Tensor) and value.dim()}
    return lengths.pop() if len(lengths) == 1 else None


def units(size: int | None = None, *, dim: int | None = None) -> Any:
    """The plate over units, with one for each row of the data.

    The variables inside it belong to units, and those outside it are shared.

    Parameters
    ----------
    size
        The number of units under plain Pyro. By default it is the length of the model's array
        arguments. Under `SCM` the number comes from the data.
    dim
        As for `pyro.plate`.

    Returns
    -------
    pyro.plate
        For a `with` statement.

    Raises
    ------
    cfpp.errors.ModelError
        Under plain Pyro, if the number of units is found only after a site was drawn without it.

    Examples
    --------
    >>> with cfpp.units(3):
    ...     pyro.sample("y", dist.Normal(0, 1)).shape
    torch.Size([3])
    """
    size = _unit_count() or size or _length_of_arguments(sys._getframe(1))
    if size is None:
        return _UnsizedPlate(dim)
    with poutine.block():  # a plate records a site, and a second `units()` would repeat its name
        return pyro.plate(PLATE, size, dim=dim)
