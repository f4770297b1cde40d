"""Exact observations of sample sites, as a Pyro effect handler."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from cfpp.errors import DataError
from cfpp.handlers import sites
from cfpp.handlers.base import ByName, as_tensor, fit_to, template
from cfpp.handlers.sites import Site


class ConditionMessenger(ByName):
    """Observes sites. Those in `idle`, on which no evidence bears, are drawn and add no density."""

    def __init__(self, data: Mapping[str, Any], idle: Collection[str] = ()) -> None:
        super().__init__(data)
        self.idle = idle

    def _pyro_unit_count(self, msg: Site) -> None:
        arrays = (v for v in self.data.values() if isinstance(v, Tensor) and v.dim())
        if msg["value"] is None:
            msg["value"] = next((len(array) for array in arrays), None)

    def _pyro_sample(self, msg: Site) -> None:
        name, fn = msg["name"], msg["fn"]
        if name in self.idle and msg["value"] is None:
            msg.update(value=fn.sample(), is_observed=True, fn=fn.mask(False))
            msg["infer"].pop("enumerate", None)
        if name not in self.data or sites.kind(msg) == "plate":
            return
        try:
            value = as_tensor(self.data[name])
        except (TypeError, ValueError):  # an interval, or labels
            value = torch.tensor(torch.nan)
        if sites.kind(msg) != "sample" or value.isnan().any():
            raise DataError(
                f"The evidence on {name!r} is partial or on a deterministic site, which needs the "
                "whole model. Wrap the model, as in `cfpp.condition(model, data)`."
            )
        shape = fn.shape() if len(fn.shape()) >= value.dim() else value.shape
        msg.update(value=fit_to(value, shape, template(msg), name), is_observed=True)
        msg["infer"].pop("enumerate", None)
