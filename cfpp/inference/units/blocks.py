"""Unknowns that several rows share: laying them out in blocks, and drawing each block."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.errors import DataError, FitError
from cfpp.inference.units import laplace, tempering
from cfpp.inference.units.unit_posterior import BlockPosterior


def slots_of(blocks: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """For unknowns in these of `count` blocks: a mask over (blocks, slots), and their places."""
    sizes = blocks.bincount(minlength=count)
    used = torch.arange(max(int(sizes.max()), 1)) < sizes[:, None]
    # A point holds the unknowns block by block, and `blocks` lists them site by site.
    return used, used.flatten().nonzero()[:, 0][blocks.argsort(stable=True).argsort()]


class FreeCells(NamedTuple):
    """Where the free cells of some rows lie in a point over (particles, blocks, slots)."""

    masks: Mapping[str, Tensor]  # over (rows, ...)
    places: Tensor

    @staticmethod
    def blocks(masks: Mapping[str, Tensor], row_blocks: Tensor) -> Tensor:
        """The block of each free cell, site by site."""
        return torch.cat([row_blocks[:0], *(row_blocks[m.nonzero()[:, 0]] for m in masks.values())])

    def unpack(self, x: Tensor) -> dict[str, Tensor]:
        parts = x.flatten(1)[:, self.places].split([int(m.sum()) for m in self.masks.values()], 1)
        return {
            name: x.new_zeros(len(x), mask.numel())
            .index_copy(1, mask.flatten().nonzero()[:, 0], part)
            .reshape(len(x), *mask.shape)
            for (name, mask), part in zip(self.masks.items(), parts, strict=False)
        }

    def packed_into(self, x: Tensor, free: Mapping[str, Tensor]) -> Tensor:
        cells = torch.cat([free[name][:, mask] for name, mask in self.masks.items()], 1)
        return x.flatten(1).index_copy(1, self.places, cells).reshape(x.shape)


def draws_from(
    target: BlockPosterior, draws: int, what: str, where: Callable[[Tensor], str]
) -> Tensor:
    """Each block by the most exact route whose check it passes, as `routes` does for rows.

    `what` names the unknowns, and `where` the rows of some blocks.
    """
    x, done = laplace.gaussian(target, draws, thorough=True)
    if not done.all():
        start, single = laplace.single_mode(target, draws)
        corrected, error = laplace.corrected(target, start, draws)
        x, done = torch.where(done[:, None], x, corrected), done | (single & error.isfinite())
    if done.all():
        return x
    tempered = tempering.sample(target, draws)
    failed = (~done & ~tempered.passed).nonzero()[:, 0]
    if not tempered.possible.all():
        raise DataError(
            f"The evidence is impossible {where(failed)}, or too rare to find: no values of {what} "
            "give it. Check the data."
        )
    if len(failed):
        raise FitError(
            f"The sampler for {what} did not settle {where(failed)}. Abduct fewer units at a time, "
            "or fit again with these rows too."
        )
    return torch.where(done[:, None], x, tempered.x)
