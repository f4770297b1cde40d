"""Can an answer be trusted? A check returns a table with `passed`, `verdict` and `plot()`."""

from cfpp.checks.auditing import audit
from cfpp.checks.confounding import e_value, tipping_point
from cfpp.checks.estimators import doubly_robust, ipw, matched, stratified
from cfpp.checks.independence import independences
from cfpp.checks.instruments import wald
from cfpp.checks.over_time.natural_course import natural_course
from cfpp.checks.over_time.serial_noise import noise_over_time
from cfpp.checks.over_time.weighting import marginal_structural, plan_positivity
from cfpp.checks.positivity import extrapolation
from cfpp.checks.propensity import balance, overlap
from cfpp.checks.replicates import predictive, prior_predictive
from cfpp.checks.residuals import noise
from cfpp.checks.simulated_effect import simulated_effect

__all__ = [
    "audit",
    "balance",
    "doubly_robust",
    "e_value",
    "extrapolation",
    "independences",
    "ipw",
    "marginal_structural",
    "matched",
    "natural_course",
    "noise",
    "noise_over_time",
    "overlap",
    "plan_positivity",
    "predictive",
    "prior_predictive",
    "simulated_effect",
    "stratified",
    "tipping_point",
    "wald",
]
