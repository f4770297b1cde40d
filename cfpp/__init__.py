"""Bayesian counterfactual inference on ordinary Pyro models."""

from cfpp import errors, noise
from cfpp.estimands.effects import contrast, effect
from cfpp.estimands.summary import summary
from cfpp.fit import Fit
from cfpp.handlers.do import do
from cfpp.handlers.units import units
from cfpp.scm import SCM
from cfpp.worlds.world import World

__all__ = ["SCM", "Fit", "World", "contrast", "do", "effect", "errors", "noise", "summary", "units"]
