"""Bayesian counterfactual inference on ordinary Pyro models."""

from importlib import import_module
from typing import Any

from cfpp import bounds, errors, estimands, noise, terms
from cfpp.estimands import causation, contrast, effect, mediation, principal_strata
from cfpp.estimands.summary import summary
from cfpp.fit import Fit
from cfpp.graph.graph import Graph
from cfpp.handlers.do import do
from cfpp.handlers.groups import groups
from cfpp.handlers.lags import lag
from cfpp.handlers.units import units
from cfpp.loading import load
from cfpp.runtime.opaque import opaque
from cfpp.scm import SCM
from cfpp.storage.parquet import to_parquet
from cfpp.storage.portable import to_zarr
from cfpp.synthetic import synthetic_control
from cfpp.twins.models import condition, twin_world
from cfpp.twins.twin_world_guide import TwinWorldGuide
from cfpp.worlds.world import World

__all__ = [
    "SCM",
    "Fit",
    "Graph",
    "TwinWorldGuide",
    "World",
    "audit",
    "bounds",
    "causation",
    "checks",
    "condition",
    "contrast",
    "discover",
    "do",
    "effect",
    "errors",
    "estimands",
    "groups",
    "lag",
    "load",
    "mediation",
    "noise",
    "opaque",
    "plots",
    "principal_strata",
    "summary",
    "synthetic_control",
    "terms",
    "to_parquet",
    "to_zarr",
    "twin_world",
    "units",
]


def __getattr__(name: str) -> Any:
    """These need matplotlib, which is slow to import."""
    if name in ("checks", "plots"):
        return import_module(f"cfpp.{name}")
    if name in ("audit", "discover"):
        return getattr(import_module("cfpp.checks" if name == "audit" else "cfpp.discovery"), name)
    raise AttributeError(f"module 'cfpp' has no attribute {name!r}")
