"""Distributions as functions of noise. Choose a coupling with `SCM(model, noise={...})`."""

from cfpp.noise.base import Noise
from cfpp.noise.couplings import Default, GumbelMax, Quantile

__all__ = ["Default", "GumbelMax", "Noise", "Quantile"]
