"""A penalised smooth of one variable: a low-rank cubic smoothing spline (Wood 2003)."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from cfpp.errors import DataError
from cfpp.handlers import hints
from cfpp.handlers.hints import Hints
from cfpp.terms.inputs import check_scale, complete_rows, read_matrix
from cfpp.terms.linear import Linear
from cfpp.terms.priors import ChoosePrior, Prior, default_prior, positive_prior

KNOTS = 20


def _cubics(x: Tensor, knots: Tensor) -> Tensor:
    """A line, and a cubic about each knot, in units of the knots' range."""
    z, places = ((a - knots[0]) / (knots[-1] - knots[0]) for a in (x.unsqueeze(-1), knots))
    return torch.cat([torch.ones_like(z), z, (z - places).abs() ** 3], -1)


@dataclass(frozen=True, eq=False)
class Smooth:
    """The bends of a curve, with its straight `line` unless another term has that.

    `projection` turns cubics into shapes that are orthogonal in the data, and linear beyond it.
    Their coefficients are normal with a common sd, which is the curve's typical departure from a
    line. `information` is about the precision that the data give each coefficient.
    """

    name: str
    knots: Tensor
    projection: Tensor
    information: Tensor
    prior: Prior
    line: Linear | None = None
    centre: float = 0.0  # where the line is 0

    @staticmethod
    def of(
        name: str,
        x: Tensor,
        scale: float,
        row_information: float,
        knot_count: int = KNOTS,
        choose: ChoosePrior = default_prior,
    ) -> "Smooth":
        """For a predictor of this `scale`, on which one row has about this Fisher information."""
        distinct = x.unique()
        if len(distinct) < 3:
            raise DataError(
                f"The data cannot determine the smooth {name!r}, as its variable has only "
                f"{len(distinct)} values. Use it as a plain term."
            )
        places = torch.linspace(0, len(distinct) - 1, min(knot_count, len(distinct)))
        knots = distinct[places.round().long()]
        at_knots = _cubics(knots, knots)
        # Cubics whose weights are orthogonal to a line add up to a line beyond the last knots.
        allowed = torch.linalg.qr(at_knots[:, :2], mode="complete")[0][:, 2:]
        bending, modes = torch.linalg.eigh(allowed.T @ at_knots[:, 2:] @ allowed)
        is_resolved = bending > 1e-12 * bending.max()
        weights = allowed @ modes[:, is_resolved] / bending[is_resolved].sqrt()
        cubics = _cubics(x, knots)
        trend = torch.linalg.pinv(cubics[:, :2]) @ (cubics[:, 2:] @ weights)
        projection = torch.cat([-trend, weights])
        shapes = cubics @ projection
        variances, turn = torch.linalg.eigh(shapes.T @ shapes / len(x))
        shares = variances.clamp(min=0) / variances.sum()
        prior = positive_prior(choose, f"{name}_sd", Prior("HalfCauchy", (scale,)))
        projection = projection @ turn / variances.sum().sqrt()
        return Smooth(name, knots, projection, len(x) * row_information * shares, prior)

    def shapes(self, x: Tensor) -> Tensor:
        return _cubics(x, self.knots) @ self.projection

    def sample(self) -> Callable[[Tensor], Tensor]:
        """Draw the curve, and return it as a function."""
        sd = pyro.sample(f"{self.name}_sd", self.prior.distribution())
        # The posterior of these weights has a scale near 1 whatever `sd` is, so there is no
        # funnel: they are centred where the data is strong, and non-centred where it is weak.
        stretch = (1 + sd**2 * self.information).sqrt()
        stretched = dist.Normal(0, stretch).to_event(1)
        weights = hints.sample(
            f"{self.name}_bends", stretched, Hints(auxiliary=True, hierarchical=True)
        )
        coefficients, line = sd * weights / stretch, self.line and self.line.sample()

        def curve(x: Tensor) -> Tensor:
            bends = self.shapes(x.double()) @ coefficients
            return bends + line(x - self.centre) if line else bends

        return curve

    def describe(self) -> Iterator[str]:
        yield f"{self.name}_sd ~ {self.prior}, for a spline with {len(self.knots)} knots"


def smooth(name: str, data: Any, *, scale: float = 1.0, knots: int = KNOTS) -> Smooth:
    """A curve in one variable, whose smoothness is learned. It averages to 0 over the data.

    Parameters
    ----------
    name
        The start of its sites' names. `<name>_sd` is how far it departs from a straight line.
    data
        The variable's column, which fixes the knots.
    scale
        The size of the predictor's spread, such as the outcome's standard deviation.
    knots
        The most knots that it may have.

    Returns
    -------
    Smooth
        A term whose `sample()` gives a function of the variable. Beyond the data it is linear.

    Raises
    ------
    cfpp.errors.DataError
        If `data` is not one column, or has fewer than three distinct values.

    Examples
    --------
    >>> by_age = cfpp.terms.smooth("by_age", df["age"])
    >>> by_age.sample()(torch.tensor([0.0, 0.5])).shape
    torch.Size([2])
    """
    check_scale(scale)
    labels, matrix = read_matrix(data)
    if len(labels) != 1 or knots < 3:
        raise DataError(
            "A smooth takes one column, and at least 3 knots. For a function of several columns, "
            "use `gaussian_process`."
        )
    matrix = matrix[complete_rows(name, labels, matrix)]
    line = Linear.of(name, labels, matrix - matrix.mean(), None, scale)
    bends = Smooth.of(name, matrix[:, 0], scale, scale**-2, knots)
    return replace(bends, line=line, centre=float(matrix.mean()))
