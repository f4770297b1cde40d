"""Causal questions, as functions of worlds.

`WorldState`, `TiledArray`, `Population` and `finish` are the parts for writing one of your own.
"""

from cfpp.estimands.but_for import causation, fairness, what_if
from cfpp.estimands.conditional import conditional_effects
from cfpp.estimands.decisions.targeting import Policy, policy
from cfpp.estimands.decisions.unit_recourse import recourse
from cfpp.estimands.effects import contrast, effect, response
from cfpp.estimands.interference import spillover
from cfpp.estimands.long_tables import event_study, risk
from cfpp.estimands.mediators import mediation
from cfpp.estimands.path_specific import path_effects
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
from cfpp.estimands.why.actual_causation import actual_causes
from cfpp.estimands.why.mean_change import change
from cfpp.estimands.why.shapley_shares import attribute, influence
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.population import Population
from cfpp.worlds.results import finish
from cfpp.worlds.state import WorldState

__all__ = [
    "Policy",
    "Population",
    "TiledArray",
    "WorldState",
    "actual_causes",
    "attribute",
    "blip",
    "causation",
    "change",
    "conditional_effects",
    "contrast",
    "coupling_sweep",
    "effect",
    "event_study",
    "fairness",
    "finish",
    "ignorability",
    "influence",
    "mediation",
    "path_effects",
    "policy",
    "potential_outcomes",
    "principal_strata",
    "quantile_effect",
    "recourse",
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
