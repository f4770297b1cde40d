"""Reading Pyro's messages and models."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import pyro.distributions as dist
import torch
from pyro.poutine.messenger import _context_wrap
from pyro.poutine.util import site_is_factor, site_is_subsample

from cfpp.noise.families import unwrap

Site = dict[str, Any]
Model = Callable[..., Any]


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


def mask(site: Site) -> torch.Tensor | bool | None:
    """Which elements of a site's batch count, by `poutine.mask` and `.mask()` together."""
    masks, fn, folded = [site["mask"]], site["fn"], 0
    while fn is not unwrap(fn):
        if isinstance(fn, dist.MaskedDistribution) and not folded:
            masks.append(fn._mask)
        folded += getattr(fn, "reinterpreted_batch_ndims", 0)
        fn = fn.base_dist
    if any(m is False for m in masks):
        return False
    tensors = [m for m in masks if isinstance(m, torch.Tensor)]
    return functools.reduce(torch.logical_and, tensors) if tensors else None


def signature(model: Model) -> inspect.Signature:
    """A model's own signature, seen through Pyro's handlers and `torch.nn.Module`."""
    while isinstance(model, functools.partial):
        inner = model.func if isinstance(model.func, functools.partial) else model
        if inner.func is not _context_wrap:
            break
        model = inner.args[1]
    return inspect.signature(model.forward if isinstance(model, torch.nn.Module) else model)
