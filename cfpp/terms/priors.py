"""Priors of one number, in a form that can be printed and saved."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pyro.distributions as dist
import torch

from cfpp.errors import ModelError, listing
from cfpp.noise.families import Distribution

WIDTH = 2.5  # of a default prior, in units of its predictor's scale
_PARAMETERS = {
    "Normal": ("loc", "scale"),
    "StudentT": ("df", "loc", "scale"),
    "Cauchy": ("loc", "scale"),
    "Laplace": ("loc", "scale"),
    "Uniform": ("low", "high"),
    "HalfNormal": ("scale",),
    "HalfCauchy": ("scale",),
    "Exponential": ("rate",),
    "LogNormal": ("loc", "scale"),
    "Gamma": ("concentration", "rate"),
    "InverseGamma": ("concentration", "rate"),
    "Beta": ("concentration1", "concentration0"),
}


@dataclass(frozen=True)
class Prior:
    """The name of a Pyro distribution, and its parameters in order."""

    family: str
    parameters: tuple[float, ...]

    @staticmethod
    def of(given: Any, name: str) -> "Prior":
        """From the distribution that the user gave for the parameter called `name`."""
        family = type(given).__name__
        is_known = family in _PARAMETERS and isinstance(given, torch.distributions.Distribution)
        if not is_known or given.batch_shape:
            raise ModelError(
                f"The prior for {name!r} is {given!r}. Give a Pyro distribution of one number, as "
                f"in `dist.Normal(0, 1)`, from {listing(_PARAMETERS, 20)}."
            )
        return Prior(family, tuple(float(getattr(given, key)) for key in _PARAMETERS[family]))

    def distribution(self) -> Distribution:
        if self.family not in _PARAMETERS:
            raise ModelError(f"There is no prior called {self.family!r}.")
        return getattr(dist, self.family)(*torch.tensor(self.parameters, dtype=torch.float64))

    @property
    def is_positive(self) -> bool:
        return float(getattr(self.distribution().support, "lower_bound", -1)) >= 0

    def __str__(self) -> str:
        return f"{self.family}({', '.join(f'{value:.3g}' for value in self.parameters)})"


# Given a parameter's name and its default prior, the prior that it should have.
ChoosePrior = Callable[[str, Prior], Prior]


def default_prior(name: str, default: Prior) -> Prior:
    return default


def positive_prior(choose: ChoosePrior, name: str, default: Prior) -> Prior:
    prior = choose(name, default)
    if not prior.is_positive:
        raise ModelError(
            f"{name!r} must be positive, which its prior {prior} is not. Use a prior such as "
            "`dist.HalfNormal` or `dist.LogNormal`."
        )
    return prior
