"""A distribution's mean, where a formula for it can be trusted."""

import pyro.distributions as pd
import torch.distributions as td
from torch import Tensor

from cfpp.noise.families import Distribution, family, has_own, unwrap


def _has_arithmetic_mean(dist: Distribution) -> bool:
    """Whether `.mean` was written for this distribution, and for each that it is built from."""
    if isinstance(dist, td.VonMises | pd.ProjectedNormal):  # their `.mean` is a direction
        return False
    parts = [part for part in vars(dist).values() if isinstance(part, td.Distribution)]
    return has_own(dist, "mean") and all(map(_has_arithmetic_mean, parts))


def mean_of(dist: Distribution) -> Tensor | None:
    """The mean, or None if the family does not give it. The class decides, never the parameters.

    Student's t and the Cauchy give their centre, which is the mean whenever there is one.
    """
    base = unwrap(dist)
    if family(base, (td.StudentT, td.Cauchy)):
        return base.loc
    are_classes = isinstance(getattr(base, "component_distribution", base), td.Categorical)
    if are_classes or not _has_arithmetic_mean(base):  # torch gives NaN as the mean of classes
        return None
    try:
        return base.mean
    except NotImplementedError:
        return None
