"""Pictures of answers. Each takes an optional matplotlib `ax`, and returns its axes."""

from cfpp.canvas import panels
from cfpp.plots.curves import coupling, curve
from cfpp.plots.intervals import bounds, effects, mediation, strata
from cfpp.plots.units import unit

__all__ = ["bounds", "coupling", "curve", "effects", "mediation", "panels", "strata", "unit"]
