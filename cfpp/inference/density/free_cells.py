"""Where each row's free cells lie in a point, and a Gaussian for the point of every row."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor


class CellDraws(Protocol):
    """One site's free cells over (draws, rows, ...), which may be drawn only when indexed."""

    def __len__(self) -> int: ...

    def __getitem__(self, draws_and_rows: Any) -> Tensor: ...


def side_by_side(free: Mapping[str, Tensor], rows: Tensor) -> Tensor:
    """The masks of all the sites' free cells as one, over (rows, cells)."""
    none = torch.zeros(len(rows), 0, dtype=torch.bool)
    return torch.cat([none, *(mask[rows].reshape(len(rows), -1) for mask in free.values())], 1)


def by_site(free: Mapping[str, Tensor], cells: Tensor, points: Tensor) -> dict[str, Tensor]:
    """Points over (particles, rows, slots), as each site's array over (particles, rows, ...).

    A row's free `cells`, which are laid out by `side_by_side`, take its slots in order.
    """
    if not cells.all():
        slots = (cells.cumsum(1) - 1).clamp(min=0).expand(len(points), -1, -1)
        points = torch.where(cells, points.gather(2, slots), 0.0)
    shapes = {name: mask.shape[1:] for name, mask in free.items()}
    parts = points.split([math.prod(shape) for shape in shapes.values()], 2)
    return {
        name: part.reshape(*points.shape[:2], *shape)
        for (name, shape), part in zip(shapes.items(), parts, strict=True)
    }


def from_standard(centre: Tensor, root: Tensor, standard: Tensor) -> Tensor:
    """`centre + root @ standard` for each row: the points of a Gaussian at these normal scores."""
    return centre + (root * standard.unsqueeze(-2)).sum(-1)


@dataclass(frozen=True, eq=False)
class RowGaussians:
    """A Gaussian near the posterior of each row's free cells.

    A row that has fewer cells than there are slots uses the first ones.
    """

    centre: Tensor  # (rows, slots)
    root: Tensor  # (rows, slots, slots): R, with R @ R.T the covariance

    def of(self, rows: Tensor, slots: int) -> "RowGaussians":
        return RowGaussians(self.centre[rows, :slots], self.root[rows, :slots, :slots])

    def place(self, standard: Tensor) -> Tensor:
        """Points over (particles, rows, slots), from their offsets in standard deviations."""
        return from_standard(self.centre, self.root, standard)


class Quadrature(NamedTuple):
    """Where `AdaptiveIntegrals` puts each row's points, and how many lie along each cell."""

    gaussians: RowGaussians
    order: int
