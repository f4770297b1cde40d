"""One execution of a model, with every value supplied from outside."""

import traceback
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any, NamedTuple, TypeVar

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from cfpp.errors import CfppError, ModelError
from cfpp.handlers import sites
from cfpp.handlers.sites import Model, Site
from cfpp.runtime.arithmetic import Arithmetic
from cfpp.structure.spec import GroupsWanted

T = TypeVar("T")
_SLIPS = (NameError, AttributeError, AssertionError, KeyError, TypeError)


class Halt(BaseException):
    """Everything that was asked for has been computed."""


class NeedsPlate(ModelError):
    """A model that was being run as a single unit has a plate over units."""


class ModelFailure(NamedTuple):
    """An error that the model raised, or with which cfpp refused it."""

    error: Exception


def _is_from_model(error: Exception) -> bool:
    """Whether an error arose while a model ran, and does not look like a slip in cfpp's code."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    last = frames[-1]
    is_ours = last.f_globals.get("__name__", "").startswith("cfpp.")
    relays_a_call = last.f_code.co_name in ("__torch_function__", "_dispatch", "call")
    if is_ours and not relays_a_call and isinstance(error, _SLIPS):
        return False
    return any(frame.f_code is Execution.run.__code__ for frame in frames)


def attempt(function: Callable[..., T], *args: Any) -> T | ModelFailure:
    """A function's result, or its failure, where a model may well reject what it is given."""
    try:
        return function(*args)
    except Exception as error:
        if isinstance(error, CfppError) or _is_from_model(error):
            return ModelFailure(error)
        raise


class Execution(Messenger):
    """Sizes the unit plate, supplies learned parameters, and shows each site to `visit`."""

    def __init__(self, arithmetic: Arithmetic, rows: int | None, params: Mapping[str, Tensor]):
        super().__init__()
        self.arithmetic, self.rows, self.params = arithmetic, rows, params

    def visit(self, site: Site, kind: str) -> None:
        """Set `site["value"]`, before outer handlers see it."""

    def record(self, site: Site) -> None:
        """See the value that a site ends up with."""

    def has_density(self, site: Site) -> bool:
        """Whether a deterministic site also adds to the log density, as a `Delta` can."""
        raise NotImplementedError

    def param(self, site: Site) -> Tensor:
        return self.params[site["name"]]

    def run(self, model: Model, arguments: Mapping[str, Any], outer: Any = None) -> Any:
        """Call the model. `outer` is a handler that acts on sites after `visit`."""
        try:
            with outer or nullcontext(), self, self.arithmetic:
                return model(**arguments)
        except Halt:
            return None

    def _process_message(self, msg: Site) -> None:
        # The comparisons that cfpp's own handlers make are not the model's thresholds.
        comparisons, self.arithmetic.comparisons = self.arithmetic.comparisons, None
        super()._process_message(msg)
        self.arithmetic.comparisons = comparisons

    def _pyro_unit_count(self, msg: Site) -> None:
        if self.rows is None:
            raise NeedsPlate("The model has a plate over units, so it needs one value for each.")
        msg["value"] = self.rows

    def _pyro_group_count(self, msg: Site) -> None:
        if msg["value"] is None:
            raise GroupsWanted(msg["args"][0])

    def _pyro_param(self, msg: Site) -> None:
        value, given = self.param(msg), msg["args"][-1]
        if isinstance(given, torch.nn.Parameter):  # a module goes on using its own attribute
            self.arithmetic.substitutes[id(given)] = (given, value)
            value = given
        msg["value"] = value

    def _pyro_sample(self, msg: Site) -> None:
        if not hasattr(msg["fn"], "log_prob") or not callable(msg["fn"]):
            raise ModelError(
                f"Site {msg['name']!r} is not given a Pyro distribution. "
                "Take it from `pyro.distributions`, not `torch.distributions`."
            )
        kind = sites.kind(msg)
        if kind == "deterministic" and self.has_density(msg):
            factor = sites.density_of_delta(msg)
            self.visit(factor, "factor")
            self.record(factor)
        if kind != "plate":
            self.visit(msg, kind)
        elif (msg["fn"].subsample_size or msg["fn"].size) < msg["fn"].size:
            raise ModelError(
                f"The plate {msg['name']!r} draws a subsample, but a counterfactual needs every "
                "unit. Remove `subsample_size`."
            )

    def _pyro_post_sample(self, msg: Site) -> None:
        if sites.kind(msg) != "plate":
            self.record(msg)
