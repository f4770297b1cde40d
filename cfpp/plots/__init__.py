"""Pictures of answers. Each takes an optional matplotlib `ax`, and returns its axes."""

from cfpp.plots.curves import coupling, curve
from cfpp.plots.explanations import actual_causes, policy, recourse, waterfall
from cfpp.plots.heterogeneity import conditional_effects
from cfpp.plots.intervals import bounds, effects, mediation, strata
from cfpp.plots.paths import history, synthetic_control
from cfpp.plots.style import panels
from cfpp.plots.units import unit
from cfpp.plots.widget import what_if

__all__ = [
    "actual_causes",
    "bounds",
    "conditional_effects",
    "coupling",
    "curve",
    "effects",
    "history",
    "mediation",
    "panels",
    "policy",
    "recourse",
    "strata",
    "synthetic_control",
    "unit",
    "waterfall",
    "what_if",
]
