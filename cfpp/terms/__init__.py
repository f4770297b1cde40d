"""The parts that formulas are built from, for models that you write yourself.

Make a term once, outside the model, from the table that fixes its scales. In the model, call its
`sample()` before `cfpp.units()`. That draws one function, which you apply to columns or sites.
"""

from cfpp.terms.gaussian_process import gaussian_process
from cfpp.terms.group_effects import group_effects
from cfpp.terms.integration import integrate
from cfpp.terms.linear import linear
from cfpp.terms.smooth import smooth

__all__ = ["gaussian_process", "group_effects", "integrate", "linear", "smooth"]
