"""What models from `cfpp.terms` and cfpp's handlers tell each other. Plain Pyro ignores it."""

from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
from pyro.poutine.runtime import effectful
from torch import Tensor

from cfpp.handlers.sites import Site
from cfpp.noise.families import Distribution

_KEY = "cfpp_hints"


@dataclass(frozen=True)
class Hints:
    """The hints on one site.

    Attributes
    ----------
    dim, labels
        For a vector, the name of its axis and the labels along it.
    auxiliary
        It is only a coordinate for the sampler, so `fit.posterior` leaves it out.
    hierarchical
        Its scale is another site, so NUTS needs shorter steps.
    imputation
        It stands in for the empty cells of a covariate, and is no mechanism. Its parents inform
        it, but no intervention flows from them to it.
    basis
        It holds the weights of a large basis, which is costly to evaluate at a row.
    tuned
        The name of its Gaussian process, if that has a kernel that was fitted as a point.
    """

    dim: str = ""
    labels: tuple[Any, ...] = ()
    auxiliary: bool = False
    hierarchical: bool = False
    imputation: bool = False
    basis: bool = False
    tuned: str = ""


NO_HINTS = Hints()


def hints_of(site: Site) -> Hints:
    return site["infer"].get(_KEY, NO_HINTS)


@effectful(type="is_ignored")
def is_ignored(name: str) -> bool | None:
    """True if this run of the model has no use for a site's distribution, which may then be any."""
    return None


ROUGH_INTEGRAL = (
    "The integral behind {name} is not accurate {where}, as the state changes too fast there. "
    "Raise `steps` in `integrate`."
)


@effectful(type="flaws")
def flaws(message: str) -> list[Tensor] | None:
    """A list for masks of the rows in which the next site is unsound, if anyone will look.

    A world refuses those rows with the `message`, in which it fills in `{name}` and `{where}`.
    """
    return None


def sample(name: str, fn: Distribution, hints: Hints) -> Tensor:
    """`pyro.sample`, with hints."""
    return pyro.sample(name, fn, infer={_KEY: hints})


def deterministic(name: str, value: Tensor, hints: Hints) -> Tensor:
    """`pyro.deterministic`, with hints."""
    point_mass = dist.Delta(value, event_dim=value.dim()).mask(False)
    return pyro.sample(name, point_mass, obs=value, infer={"_deterministic": True, _KEY: hints})
