"""Causal questions, as functions of worlds.

`WorldState`, `TiledArray`, `Population` and `finish` are the parts for writing one of your own.
"""

from cfpp.estimands.attribution import causation, fairness, what_if
from cfpp.estimands.conditional import conditional_effects
from cfpp.estimands.effects import contrast, effect, response
from cfpp.estimands.interference import spillover
from cfpp.estimands.long_tables import event_study, risk
from cfpp.estimands.pathways import mediation
from cfpp.estimands.potential import (
    ignorability,
    potential_outcomes,
    quantile_effect,
    shares,
    unit_effects,
)
from cfpp.estimands.sensitivity import coupling_sweep
from cfpp.estimands.strata import principal_strata
from cfpp.estimands.time import blip, restricted_mean, survival, trajectory
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.population import Population
from cfpp.worlds.results import finish
from cfpp.worlds.state import WorldState

__all__ = [
    "Population",
    "TiledArray",
    "WorldState",
    "blip",
    "causation",
    "conditional_effects",
    "contrast",
    "coupling_sweep",
    "effect",
    "event_study",
    "fairness",
    "finish",
    "ignorability",
    "mediation",
    "potential_outcomes",
    "principal_strata",
    "quantile_effect",
    "response",
    "restricted_mean",
    "risk",
    "shares",
    "spillover",
    "survival",
    "trajectory",
    "unit_effects",
    "what_if",
]
