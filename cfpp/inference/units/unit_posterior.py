"""The density of some units' free cells given a draw of what is shared, for many at once."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch
from torch import Tensor

from cfpp.inference.density.free_cells import by_site, side_by_side
from cfpp.inference.density.revision import few
from cfpp.inference.density.row_likelihood import RowLikelihood, State
from cfpp.inference.density.terms import finite_or_impossible
from cfpp.inference.density.unknowns import Unknowns

_BATCH = 2**17  # particles times rows times slots, in one pass


class SharedDraws(NamedTuple):
    """What units are conditioned on: the draws of the shared sites, and the learned parameters."""

    shared: Mapping[str, Tensor]  # draws first
    params: Mapping[str, Tensor]
    draws: int

    def few_states(self) -> list[State]:
        """Some evenly spread draws, each as a state with no free cells. One, if none is shared."""
        shared = few(self.shared)
        draws = range(max(map(len, shared.values()), default=1))
        return [State({k: a[i, None] for k, a in shared.items()}, self.params, {}) for i in draws]


@dataclass(frozen=True)
class BlockPosterior:
    """Densities of blocks of unknowns that are independent, given a draw of what is shared.

    Its points are arrays over (particles, blocks, slots), where particle `i` has draw `i`. A block
    with fewer unknowns than there are slots has standard normals in the others.
    """

    shared: Mapping[str, Tensor]  # over (particles, ...); empty if no draw differs from another
    params: Mapping[str, Tensor]
    used: Tensor  # (blocks, slots)

    def prior(self, particles: int) -> Tensor:
        """Points drawn from each unknown's own mechanism, ignoring the evidence downstream."""
        raise NotImplementedError

    def log_density(self, x: Tensor) -> Tensor:
        """Over (particles, blocks), and minus infinity where a point is impossible."""
        raise NotImplementedError

    @property
    def varies(self) -> bool:
        return any(len(values) > 1 for values in self.shared.values())

    def at(self, draws: Tensor) -> Self:
        """The same blocks, with these draws for its particles."""
        return replace(
            self,
            shared={k: a if len(a) == 1 else a[draws % len(a)] for k, a in self.shared.items()},
        )

    def derivatives(self, x: Tensor, order: int) -> list[Tensor]:
        """The log density, its gradient and, for `order` 2, minus its Hessian."""

        def slope(y: Tensor, again: bool) -> Tensor:
            if not y.requires_grad:
                return torch.zeros_like(x)
            return torch.autograd.grad(
                y.sum(), x, retain_graph=True, create_graph=again, materialize_grads=True
            )[0]

        with torch.enable_grad():
            x = x.detach().requires_grad_()
            value = self.log_density(x)
            derivatives = [slope(value, order == 2)]
            if order == 2:
                derivatives.append(
                    -torch.stack([slope(part, False) for part in derivatives[0].unbind(2)], 2)
                )
        return [value.detach(), *(part.detach().nan_to_num(0, 0, 0) for part in derivatives)]


@dataclass(frozen=True)
class UnitPosterior(BlockPosterior):
    """Each block is a row, and its unknowns are that row's free cells."""

    likelihood: RowLikelihood
    _cells: Tensor  # (rows, all the cells of the free sites): which are free

    @staticmethod
    def of(
        unknowns: Unknowns, rows: Tensor, shared: Mapping[str, Tensor], params: Mapping[str, Tensor]
    ) -> "UnitPosterior":
        cells = side_by_side(unknowns.free, rows)
        used = torch.arange(int(cells.sum(1).max())) < cells.sum(1, keepdim=True)
        return UnitPosterior(shared, params, used, RowLikelihood(unknowns, rows), cells)

    def unpack(self, x: Tensor) -> dict[str, Tensor]:
        return by_site(self.likelihood.unknowns.free, self._cells, x)

    def pack(self, free: Mapping[str, Tensor]) -> Tensor:
        cells = torch.cat(
            [free[k].reshape(*free[k].shape[:2], -1) for k in self.likelihood.unknowns.free], 2
        )
        x = torch.randn(len(cells), *self.used.shape)
        x[:, self.used] = cells[:, self._cells]
        return x

    def state(self, x: Tensor) -> State:
        return State(self.shared, self.params, self.unpack(x))

    def prior(self, particles: int) -> Tensor:
        return self.pack(
            self.likelihood.forward(self.state(torch.randn(particles, *self.used.shape)))
        )

    def log_density(self, x: Tensor) -> Tensor:
        value = self.likelihood(self.state(x)).rows
        value = value if self.used.all() else value - 0.5 * (x**2 * ~self.used).sum(2)
        return finite_or_impossible(value)


def batches_of_rows(unknowns: Unknowns, rows: Tensor, particles: int) -> Iterator[Tensor]:
    """These rows, but for any with no free cell, in batches that each have one number of them."""
    counts = unknowns.free_counts[rows]
    spread = max([1, *(len(domain) for domain in unknowns.domains.values())])
    for count in counts[counts > 0].unique().tolist():
        yield from rows[counts == count].split(max(_BATCH // (particles * count * spread), 1))


def posteriors_of_rows(
    given: SharedDraws, unknowns: Unknowns, rows: Tensor, particles: int
) -> Iterator[UnitPosterior]:
    """The posterior of each of the `batches_of_rows`."""
    for batch in batches_of_rows(unknowns, rows, particles):
        yield UnitPosterior.of(unknowns, batch, given.shared, given.params)
