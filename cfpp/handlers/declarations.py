"""The handler that tells a model what its table says of groups and counts."""

from collections.abc import Collection, Mapping

from pyro.poutine.messenger import Messenger

from cfpp.data.labels import Labels
from cfpp.handlers.sites import Site


class Declarations(Messenger):
    """Sizes the plates over `groups`, and moves the scale of each `counted` site to "counts"."""

    def __init__(self, groups: Mapping[str, Labels], counted: Collection[str]) -> None:
        super().__init__()
        self.groups, self.counted = groups, counted

    def _pyro_group_count(self, msg: Site) -> None:
        if labels := self.groups.get(msg["args"][0]):
            msg["value"] = len(labels.levels)

    def _pyro_sample(self, msg: Site) -> None:
        if msg["name"] in self.counted:
            msg["counts"], msg["scale"] = msg["scale"], 1.0
