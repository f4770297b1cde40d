"""The handler that tells a model what its table says of groups, counts and earlier periods."""

from collections.abc import Collection, Mapping
from typing import Any

from pyro.poutine.messenger import Messenger
from torch import Tensor

from cfpp.data.labels import Labels
from cfpp.handlers.lags import Lag
from cfpp.handlers.sites import Site


class LagWanted(BaseException):
    """The model reads a `lag` that has no argument yet. `initial` may show the lag's shape.

    Not an `Exception`, so that a model's own `try` does not swallow it.
    """

    def __init__(self, lag: Lag, initial: Any) -> None:
        self.lag, self.initial = lag, initial


class Declarations(Messenger):
    """Sizes the plates over `groups`, and moves the scale of each `counted` site to "counts".

    For a long table it also supplies the arguments for lags, which are the `past`.
    """

    def __init__(
        self,
        groups: Mapping[str, Labels],
        counted: Collection[str],
        past: Mapping[str, Tensor] | None,
    ) -> None:
        super().__init__()
        self.groups, self.counted, self.past = groups, counted, past

    def _pyro_group_count(self, msg: Site) -> None:
        if labels := self.groups.get(msg["args"][0]):
            msg["value"] = len(labels.levels)

    def _pyro_lag(self, msg: Site) -> None:
        if self.past is not None and msg["args"][0].argument not in self.past:
            raise LagWanted(*msg["args"])
        msg["value"] = self.past

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.counted:
            msg["counts"], msg["scale"] = msg["scale"], 1.0
