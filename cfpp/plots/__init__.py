"""Pictures of answers. Each takes an optional matplotlib `ax`, and returns its axes."""

from cfpp.plots.canvas import panels
from cfpp.plots.intervals import effects
from cfpp.plots.units import unit

__all__ = ["effects", "panels", "unit"]
