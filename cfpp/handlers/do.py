"""Interventions as a Pyro effect handler."""

import inspect
import itertools
from collections.abc import Mapping
from typing import Any

import torch
from pyro.distributions.util import is_validation_enabled
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.handlers import sites
from cfpp.handlers.base import ByName, as_tensor, fit_to, joint_shape, template
from cfpp.handlers.sites import Model, Site

_SERIAL = itertools.count()


class SoFar(dict[str, Any]):
    """What a rule may read."""

    def __missing__(self, name: str) -> Any:
        raise QueryError(
            f"A rule reads {name!r}, which is not among the variables so far: "
            f"{listing(self, 20)}. A rule can read its own variable and those before it."
        )


class DoMessenger(ByName):
    """Replaces mechanisms. A trace, inside or outside it, records the value that was set."""

    def __init__(self, data: Mapping[str, Any]) -> None:
        super().__init__(data)
        self._serial = next(_SERIAL)

    def _resolve(self, name: str, natural: Any, shape: torch.Size, like: Tensor | None) -> Tensor:
        value = self.data[name]
        if callable(value) and not isinstance(value, torch.distributions.Distribution):
            value = value(SoFar(self.seen, **{name: natural()}))
        if isinstance(value, torch.distributions.Distribution):
            value = value.expand(shape[: len(shape) - len(value.event_shape)]).sample()
        return fit_to(value, shape, like, name)

    def _bind(self, bound: inspect.BoundArguments) -> None:
        for name, given in bound.arguments.items():
            if name in self.data and given is not None:
                old = as_tensor(given)
                like = old if isinstance(given, Tensor) else torch.empty(())
                new = self._resolve(name, lambda old=old: old, old.shape, like)
                bound.arguments[name] = self.seen[name] = new

    def _pyro_sample(self, msg: Site) -> None:
        name, fn, given = msg["name"], msg["fn"], msg["value"]
        kind = sites.kind(msg)
        if kind == "plate":
            return
        argument = None
        if kind == "sample" and given is not None:
            argument = next((k for k, v in self._arguments.items() if v is given), None)
        if argument in self.data or (
            name in self.data and self._arguments.get(name) is not None and kind == "sample"
        ):
            value = given if argument else self._arguments[name]  # already set, as an argument
        elif name not in self.data:
            return
        elif argument:
            raise QueryError(
                f"{name!r} is observed from the argument {argument!r}, which other lines may use. "
                f"Intervene on {argument!r} instead, which sets both."
            )
        elif kind == "factor":
            raise QueryError(f"{name!r} is a factor, not a variable, so it cannot be set.")
        elif msg["infer"].get("_cfpp_do", (-1,))[0] > self._serial:
            return  # a `do` that was made later has set it, and that one wins
        else:
            natural = msg["infer"].setdefault("_cfpp_natural", given)
            if kind == "deterministic":
                natural = sites.computed(msg) if natural is None else natural
                shape = self._deterministic_shape(msg, natural)
            else:
                shape = joint_shape(fn.shape(), () if given is None else given.shape)
            value = self._resolve(
                name, lambda: fn.sample() if natural is None else natural, shape, template(msg)
            )
        if kind == "sample" and is_validation_enabled() and not fn.support.check(value).all():
            raise QueryError(
                f"The value for {name!r} is outside its support, {fn.support}. "
                "Choose a value that the variable can take."
            )
        msg.update(value=value, is_observed=True, fn=fn.mask(False))
        msg["infer"]["_cfpp_do"] = (self._serial, value)
        msg["infer"].pop("enumerate", None)

    @staticmethod
    def _deterministic_shape(msg: Site, natural: Tensor) -> torch.Size:
        """Pyro gives such a site no batch shape, so a constant in a plate stays a scalar."""
        return natural.shape if natural.dim() else msg["fn"].batch_shape

    def _pyro_post_sample(self, msg: Site) -> None:
        if "_cfpp_do" in msg["infer"]:  # an outer `condition` must not undo the intervention
            msg["value"] = msg["infer"]["_cfpp_do"][1]
        super()._pyro_post_sample(msg)


def do(fn: Model | Mapping[str, Any] | None = None, data: Mapping[str, Any] | None = None) -> Any:
    """Intervene on a Pyro model: as a function, a decorator or a context manager.

    The variables in `data` take the given values, add no density, and appear with those values
    in traces and in `Predictive`. Other sites are drawn afresh, and those with `obs=` keep their
    observations: this is the interventional model. For counterfactuals use `World.do`.

    Parameters
    ----------
    fn
        The model. Leave it out to get a decorator or context manager.
    data
        For each site or argument: a constant, an array, a distribution, or a function of the
        variables so far, in which the variable's own name is its natural value. Of two
        interventions on one variable, the one made later wins.

    Returns
    -------
    callable or context manager
        The changed model, or without `fn` a handler that changes whatever runs under it.

    Raises
    ------
    cfpp.errors.QueryError
        If a value is outside its site's support, or the site is a factor.

    Examples
    --------
    >>> everyone_treated = cfpp.do(model, {"t": 1})
    >>> trace = pyro.poutine.trace(everyone_treated).get_trace(torch.zeros(3))
    >>> trace.nodes["t"]["value"].tolist()
    [1.0, 1.0, 1.0]
    """
    if isinstance(fn, Mapping):
        fn, data = None, fn
    if data is None:
        raise QueryError("`do` needs the values to set, as in `cfpp.do(model, {'t': 1.0})`.")
    handler = DoMessenger(data)
    return handler if fn is None else handler(fn)
