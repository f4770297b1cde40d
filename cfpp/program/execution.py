"""One execution of a model, with every value supplied from outside."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from pyro.poutine.messenger import Messenger
from torch import Tensor

from cfpp.errors import ModelError
from cfpp.handlers import sites
from cfpp.handlers.sites import Model, Site
from cfpp.program.arithmetic import Arithmetic


class Halt(BaseException):
    """Everything that was asked for has been computed."""


class NeedsPlate(ModelError):
    """A model that was being run as a single unit has a plate over units."""


class Execution(Messenger):
    """Sizes the unit plate, supplies learned parameters, and shows each site to `visit`."""

    def __init__(self, arithmetic: Arithmetic, rows: int | None, points: Mapping[str, Tensor]):
        super().__init__()
        self.arithmetic, self.rows, self.points = arithmetic, rows, points

    def visit(self, site: Site, kind: str) -> None:
        """Set `site["value"]`, before outer handlers see it."""

    def record(self, site: Site) -> None:
        """See the value that a site ends up with."""

    def point(self, site: Site) -> Tensor:
        return self.points[site["name"]]

    def run(self, model: Model, arguments: Mapping[str, Any], outer: Any = None) -> None:
        """Call the model. `outer` is a handler that acts on sites after `visit`."""
        try:
            with outer or nullcontext(), self, self.arithmetic:
                model(**arguments)
        except Halt:
            pass

    def _process_message(self, msg: Site) -> None:
        heard, self.arithmetic.comparisons = self.arithmetic.comparisons, None  # ours don't count
        super()._process_message(msg)
        self.arithmetic.comparisons = heard

    def _pyro_unit_count(self, msg: Site) -> None:
        if self.rows is None:
            raise NeedsPlate("The model has a plate over units, so it needs one value for each.")
        msg["value"] = self.rows

    def _pyro_param(self, msg: Site) -> None:
        value, given = self.point(msg), msg["args"][-1]
        if isinstance(given, torch.nn.Parameter):  # a module goes on using its own attribute
            self.arithmetic.weights[id(given)] = (given, value)
            value = given
        msg["value"] = value

    def _pyro_sample(self, msg: Site) -> None:
        if not hasattr(msg["fn"], "log_prob") or not callable(msg["fn"]):
            raise ModelError(
                f"Site {msg['name']!r} is not given a Pyro distribution. "
                "Take it from `pyro.distributions`, not `torch.distributions`."
            )
        kind = sites.kind(msg)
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
