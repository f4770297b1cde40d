"""A variable's value in an earlier period."""

from collections.abc import Collection, Mapping
from numbers import Integral
from typing import Any, NamedTuple

import torch
from pyro.poutine.runtime import effectful
from torch import Tensor

from cfpp.errors import ModelError
from cfpp.handlers.base import as_tensor


class Lag(NamedTuple):
    """One way in which a model reads the past. To cfpp it is a further argument of the model."""

    name: str
    steps: int
    has_initial: bool

    @staticmethod
    def of(name: Any, steps: Any, initial: Any) -> "Lag":
        if not isinstance(name, str):
            raise ModelError('`lag` takes the name of a variable, in quotes, as in `lag("dose")`.')
        if not isinstance(steps, Integral) or isinstance(steps, bool) or steps < 1:
            raise ModelError(
                f"The `steps` of `lag({name!r})` is a whole number from 1, not {steps!r}. For a "
                "value before the first row, write `initial=`."
            )
        return Lag(name, int(steps), initial is not None)

    @property
    def argument(self) -> str:
        """The name of the argument that holds the earlier value."""
        return f"lag({self.name}, {self.steps}{', initial' if self.has_initial else ''})"

    @property
    def has_past(self) -> str:
        """The name of the argument that is 1 where the unit had started by that period."""
        return f"past({self.steps})"

    def value(self, arguments: Mapping[str, Tensor], initial: Any) -> Tensor:
        """Without an `initial`, the first rows get a stand-in, on which no answer depends."""
        earlier, has_past = arguments[self.argument], arguments[self.has_past].bool()
        before = as_tensor(1 if initial is None else initial).to(earlier.dtype)
        padding = [None] * (earlier.dim() - has_past.dim())
        return torch.where(has_past[(..., *padding)], earlier, before)


def arguments_for(lags: Collection[Lag]) -> list[str]:
    return list(dict.fromkeys(name for lag in lags for name in (lag.argument, lag.has_past)))


@effectful(type="lag")
def _supplied(wanted: Lag, initial: Any) -> Mapping[str, Tensor] | None:
    """The arguments for lags, which a handler outside the model supplies."""
    return None


def lag(name: str, steps: int = 1, initial: Any = None) -> Tensor:
    """A variable's value in an earlier period of the same unit, in the same world.

    Parameters
    ----------
    name
        A site of the unit, or an argument. It may be a site that comes later in the model, or the
        one that is being written.
    steps
        How many periods earlier.
    initial
        The value before the unit's first row: a number, or a tensor such as a parameter or an
        argument. For a vector it must have the vector's shape. Without it, a site that would need
        one is taken as given in that row.

    Returns
    -------
    torch.Tensor
        One value for each row.

    Raises
    ------
    cfpp.errors.ModelError
        If the model is not run by an `SCM` that has `time=`, or `steps` is not a whole number from
        1.

    Examples
    --------
    >>> def savings(deposit):
    ...     with cfpp.units():
    ...         pyro.deterministic("balance", cfpp.lag("balance", initial=0) + deposit)
    >>> account = cfpp.SCM(savings, time="year").abduct({"year": [1, 2], "deposit": [5.0, 3.0]})
    >>> account["balance"].mean(("chain", "draw")).values.ravel().tolist()
    [5.0, 8.0]
    """
    wanted = Lag.of(name, steps, initial)
    if isinstance(initial, str):
        raise ModelError(
            f"The `initial` of `lag({name!r})` is the text {initial!r}. Give a number, the code of "
            "a label, or for a baseline column the model's argument itself."
        )
    arguments = _supplied(wanted, initial)
    if arguments is None:
        raise ModelError(
            f"The model reads `lag({name!r})`, but nothing says which period a row is. Run it as "
            "`cfpp.SCM(model, unit=..., time=...)`, with the names of those two columns."
        )
    return wanted.value(arguments, initial)
