"""Units drawn from the population: their noise from its prior, and their arguments from a table."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.runtime.tiles import Arrays
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Variable
from cfpp.worlds.abduction import SuppliedNoise
from cfpp.worlds.plan import Output
from cfpp.worlds.simulator import Simulator
from cfpp.worlds.state import WorldState


def even_points(draws: int, count: int, dimensions: int, generator: torch.Generator) -> Tensor:
    """Uniform points over (draws, count, dimensions), whose two halves are independent.

    Each half is a Sobol set with a random shift, followed by its mirror image. So a linear
    function of normal noise gets its exact mean.
    """
    sobol = torch.quasirandom.SobolEngine(dimensions).draw(count // 4, dtype=torch.float64)
    shifts = torch.rand(draws, 2, 1, dimensions, generator=generator, dtype=torch.float64)
    points = ((sobol + shifts) % 1).clamp(1e-15, 1 - 1e-15)
    return torch.cat([points, 1 - points], 2).flatten(1, 2)


class PopulationSample:
    """Turns uniform points into units, with a new Bayesian bootstrap of the table in each draw.

    Attributes
    ----------
    dimensions
        How many numbers a point needs. The first picks the row of the table.
    """

    def __init__(
        self,
        state: WorldState,
        table: Evidence,
        variables: Sequence[Variable],
        outcome: str,
        draws: Tensor,
        count: int,
    ) -> None:
        """It gives the `variables`' inputs for `count` units, in each of the world's `draws`."""
        self._table = table
        self._sites = [v for v in variables if v.kind == "sample" and not v.is_given]
        self.dimensions = 1 + sum(math.prod(v.noise_shape) for v in self._sites)
        arguments = [v.name for v in variables if v.is_given]
        if arguments and len(table.units) < 2:
            raise QueryError(
                f"One row does not show the population's values of {listing(arguments)}. Abduct a "
                "whole table, or use a `pyro.sample` site for each such column."
            )
        if arguments and table.design.selected:
            raise QueryError(
                "The units were selected, so they do not show the population's values of "
                f"{listing(arguments)}. Use a `pyro.sample` site for each such column."
            )
        given = (v for v in state.program.variables.values() if v.is_given and v.per_unit)
        self._cells = {v.name: table.values[v.name] for v in given if v.name in table.values}
        if not arguments:  # then no row need be drawn
            self._cells = {}
        # Rows in the order of their outcomes are covered evenly by even points.
        outcomes = table.values.get(state.target(outcome).variable.name)
        is_sortable = outcomes is not None and outcomes.dim() == 1
        self._order = outcomes.argsort() if is_sortable else torch.arange(len(table.units))  # type: ignore[union-attr]
        empty = [Output(name) for name, cells in self._cells.items() if cells.isnan().any()]
        self._imputed = [output.variable for output in empty]
        self._imputer = Simulator(state, draws, count, empty, imputes=True) if empty else None

    def _rows(self, points: Tensor, generator: torch.Generator) -> Tensor:
        table = self._table
        clusters = self._order if table.clusters is None else table.clusters[self._order]
        shape = len(points), int(clusters.max()) + 1
        weights = torch.empty(shape, dtype=torch.float64).exponential_(generator=generator)
        weights = weights[:, clusters] * (
            1 if table.weights is None else table.weights[self._order]
        )
        totals = weights.cumsum(1)
        places = torch.searchsorted(totals, points * totals[:, -1:])
        return self._order[places.clamp(max=len(self._order) - 1)]

    def __call__(self, draws: slice, points: Tensor, generator: torch.Generator) -> Arrays:
        """Arrays over (draws, units, ...), as a `Simulator` takes them."""
        arrays: Arrays = {}
        if self._cells:
            rows = self._rows(points[..., 0], generator)
            arrays = {name: cells[rows] for name, cells in self._cells.items()}
        if self._imputer:
            arrays |= zip(self._imputed, self._imputer(draws, arrays), strict=True)
        sizes = [math.prod(v.noise_shape) for v in self._sites]
        normals = torch.special.ndtri(points[..., 1:]).split(sizes, 2) if sizes else ()
        for v, noise in zip(self._sites, normals, strict=True):
            arrays[SuppliedNoise(v.name)] = noise.reshape(*points.shape[:2], *v.noise_shape)
        return arrays
