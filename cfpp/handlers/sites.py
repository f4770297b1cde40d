"""Reading Pyro's messages and models."""

import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import _bound_partial, _context_wrap
from pyro.poutine.util import site_is_factor, site_is_subsample

from cfpp.noise.families import Distribution, unwrap

Site = dict[str, Any]
Model = Callable[..., Any]
DELTA_DENSITY = " (log_density)"  # follows the name of a Delta site, to name its factor


def kind(site: Site) -> str:
    """One of "plate", "factor", "deterministic" and "sample". To Pyro all four are samples."""
    if site_is_subsample(site):
        return "plate"
    if site_is_factor(site) or isinstance(unwrap(site["fn"]), dist.Unit):
        return "factor"
    if site["infer"].get("_deterministic") or isinstance(unwrap(site["fn"]), dist.Delta):
        return "deterministic"
    return "sample"


def computed(site: Site) -> torch.Tensor:
    """What a deterministic site's expression came to."""
    return site["value"] if site["infer"].get("_deterministic") else unwrap(site["fn"]).v


def _folded_axes(fn: Distribution) -> int:
    """How many axes of independent elements `.to_event()` has moved into the event."""
    return len(fn.event_shape) - len(unwrap(fn).event_shape)


def _over_elements(array: torch.Tensor, fn: Distribution) -> torch.Tensor:
    """An array over the batch of `fn`, made to broadcast over the batch of what `fn` wraps."""
    return array.reshape(array.shape + (1,) * _folded_axes(fn))


def _masked_layers(fn: Distribution) -> Iterator[Distribution]:
    while fn is not unwrap(fn):
        if isinstance(fn, dist.MaskedDistribution):
            yield fn
        fn = fn.base_dist


def has_mask_in_event(fn: Distribution) -> bool:
    """Whether `.mask()` was called before `.to_event()`."""
    return any(_folded_axes(layer) < _folded_axes(fn) for layer in _masked_layers(fn))


def mask(site: Site) -> torch.Tensor | bool | None:
    """Which of a site's elements count, by `poutine.mask` and every `.mask()` together.

    The result is None if all do, False if none does, or else a tensor that broadcasts over the
    batch of the unwrapped distribution.
    """
    masks = [(site["mask"], site["fn"]), *((fn._mask, fn) for fn in _masked_layers(site["fn"]))]
    if any(given is False for given, _ in masks):
        return False
    tensors = [_over_elements(*pair) for pair in masks if isinstance(pair[0], torch.Tensor)]
    # A copy, as the model may go on to change its mask in place.
    return functools.reduce(torch.logical_and, tensors).clone() if tensors else None


def masked_out(site: Site) -> torch.Tensor | None:
    """The cells that a mask of tensors leaves out. It broadcasts over the site's value."""
    counted = mask(site)
    if not isinstance(counted, torch.Tensor):
        return None
    return ~counted.reshape(counted.shape + (1,) * len(unwrap(site["fn"]).event_shape))


def scale(site: Site) -> torch.Tensor | float:
    """The weight that `poutine.scale` gives to each element, laid out as `mask` is."""
    weight = site["scale"]
    return _over_elements(weight, site["fn"]) if isinstance(weight, torch.Tensor) else weight


def density_of_delta(site: Site) -> Site:
    """The factor that a `Delta(value, log_density)` adds to the model, as a site of its own."""
    log_density, counted = unwrap(site["fn"]).log_density, mask(site)
    if counted is not None:
        log_density = torch.where(torch.as_tensor(counted), log_density, 0.0)
    for _ in range(_folded_axes(site["fn"])):
        log_density = log_density.sum(-1)
    name = site["name"] + DELTA_DENSITY
    return {**site, "name": name, "fn": dist.Unit(log_density), "value": torch.empty(0)}


def signature(model: Model) -> inspect.Signature:
    """A model's own signature, seen through Pyro's handlers and `torch.nn.Module`."""
    return inspect.signature(_without_handlers(model))


def _without_handlers(model: Model) -> Model:
    if isinstance(model, torch.nn.Module):
        return model.forward
    if isinstance(model, _bound_partial) and isinstance(model.func, functools.partial):
        return _without_handlers(model.func)
    if not isinstance(model, functools.partial):
        return model
    function, *bound = model.args[1:] if model.func is _context_wrap else (model.func, *model.args)
    return functools.partial(_without_handlers(function), *bound, **model.keywords)
