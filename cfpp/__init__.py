"""Bayesian counterfactual inference on ordinary Pyro models."""

from importlib import import_module
from types import ModuleType

from cfpp import bounds, errors, estimands, noise
from cfpp.estimands import causation, contrast, effect, mediation, principal_strata
from cfpp.estimands.summary import summary
from cfpp.fit import Fit
from cfpp.handlers.do import do
from cfpp.handlers.units import units
from cfpp.scm import SCM
from cfpp.twins.guide import TwinWorldGuide
from cfpp.twins.models import condition, twin_world
from cfpp.worlds.world import World

__all__ = [
    "SCM",
    "Fit",
    "TwinWorldGuide",
    "World",
    "bounds",
    "causation",
    "condition",
    "contrast",
    "do",
    "effect",
    "errors",
    "estimands",
    "mediation",
    "noise",
    "plots",
    "principal_strata",
    "summary",
    "twin_world",
    "units",
]


def __getattr__(name: str) -> ModuleType:
    if name == "plots":  # matplotlib is slow to import
        return import_module("cfpp.plots")
    raise AttributeError(f"module 'cfpp' has no attribute {name!r}")
