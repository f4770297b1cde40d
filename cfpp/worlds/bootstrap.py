"""Random weights that make an average vary as it would from one sample to another.

This is the Bayesian bootstrap (Rubin 1981). The weights are keyed, so all worlds share them.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
import torch
from scipy import special
from torch import Tensor

from cfpp.noise import keyed
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy.tiled_array import TiledArray

FEWEST_CLUSTERS = 5  # with fewer, `cluster_weights` can correct only as it does for this many
_MANY_CLUSTERS = 100  # beyond which it changes a standard deviation by under 2%
_LARGE_COUNT = 200  # in the average row, from which it is quicker to average row by row


class Clustering(NamedTuple):
    """Units that share a weight. `codes` are from 0 to under `size`."""

    name: str
    codes: TiledArray
    size: int
    purpose: tuple[str, ...] = ()  # of its keyed numbers, which crossed clusterings must not share
    sampled: Tensor | None = None  # the units to which it applies, if not all


def _gamma(shape: Tensor | float, uniforms: Tensor) -> Tensor:
    return torch.from_numpy(special.gammainccinv(np.asarray(shape), uniforms.cpu().numpy()))


@lru_cache(maxsize=4)
def _weights_of_few(key: int, draws: int, count: int) -> Tensor:
    uniforms = keyed.uniform(key, torch.arange(draws)[:, None], torch.arange(count))
    shape = (max(count, FEWEST_CLUSTERS) - 4) / count
    return _gamma(shape, uniforms) / shape


def cluster_weights(key: int, total: int, draws: slice, codes: Tensor, count: int) -> Tensor:
    """Weights of mean 1 for some of the `total` draws, and for `codes` over (draws or 1, units).

    Exponential weights give a mean of G clusters too little variance. Gamma weights of shape
    (G - 4) / G give it that of Student's t with G - 1 degrees of freedom.
    """
    if count > _MANY_CLUSTERS:
        positions = torch.arange(draws.start, draws.stop)[:, None]
        return keyed.uniform(key, positions, codes).log_().neg_()
    weights = _weights_of_few(key, total, count)[draws]
    return weights.gather(1, codes.long().expand(len(weights), -1))


def has_large_counts(abduction: Abduction) -> bool:
    """Whether the rows of a table of counts are few beside their units."""
    repeats = abduction.units.repeats
    return repeats is not None and len(abduction.units) >= _LARGE_COUNT * len(repeats.filled[0])


class Bootstrap:
    """Each unit's weight in each draw: its own, or the product of those of its clusters.

    The product is for clusterings that cross (Owen and Eckles 2012).
    """

    def __init__(self, abduction: Abduction, clusterings: Sequence[Clustering]) -> None:
        self.abduction, self.clusterings = abduction, clusterings
        self._key = abduction.key("bootstrap")
        self._copies = abduction.stand_ins or 1  # consecutive units that were sampled as one
        self._clustered = torch.zeros(len(abduction.units), dtype=torch.bool)
        for clustering in clusterings:
            self._clustered |= True if clustering.sampled is None else clustering.sampled

    def of_units(self, draws: slice, rows: slice) -> Tensor:
        """Over (draws, rows)."""
        clustered = self._clustered[rows]
        if clustered.all():
            return self._of_clusters(draws, rows)
        if has_large_counts(self.abduction):
            own = self._shares_of_rows(draws, rows)
        else:
            positions = torch.arange(draws.start, draws.stop)
            units = torch.arange(rows.start, rows.stop)
            uniforms = keyed.uniform(self._key, positions[:, None], units[None] // self._copies)
            own = uniforms.log_().neg_()
        if not clustered.any():
            return own
        return torch.where(clustered, self._of_clusters(draws, rows), own)

    def of_row(self, draws: slice, row: int) -> Tensor:
        """The total weight of the units in one of the filled rows of counts, over (draws, 1)."""
        first, count = (int(part[row]) for part in self._filled_rows)
        if self._clustered[first]:
            return self._of_clusters(draws, slice(first, first + 1)) * count
        return self._totals(draws, torch.tensor([row]))

    def _of_clusters(self, draws: slice, rows: slice) -> Tensor:
        weights, total = torch.ones((), dtype=torch.float64), self.abduction.size[0]
        for _, codes, size, purpose, sampled in self.clusterings:
            key = self.abduction.key("bootstrap", *purpose)
            drawn = cluster_weights(key, total, draws, codes.read(draws, rows), size)
            weights = weights * (
                drawn if sampled is None else torch.where(sampled[rows], drawn, 1.0)
            )
        return weights

    @cached_property
    def _filled_rows(self) -> tuple[Tensor, Tensor]:
        assert self.abduction.units.repeats
        firsts, counts = self.abduction.units.repeats.filled
        return torch.from_numpy(firsts), torch.from_numpy(counts)

    def _totals(self, draws: slice, table_rows: Tensor) -> Tensor:
        """A sum of exponential weights has a Gamma distribution."""
        uniforms = keyed.uniform(
            self._key, torch.arange(draws.start, draws.stop)[:, None], table_rows
        )
        return _gamma(self._filled_rows[1][table_rows] // self._copies, uniforms) * self._copies

    @cached_property
    def _fixed_shares(self) -> tuple[Tensor, Tensor]:
        """Each unit's row, and a share of that row: exponential quantiles, in a mixed order."""
        firsts, counts = self._filled_rows
        row = torch.arange(len(counts)).repeat_interleave(counts)
        units = torch.arange(len(row))
        quantiles = -((units - firsts[row]).double().add(0.5) / counts[row]).log()
        mixed = (row + keyed.uniform(self._key, torch.tensor(-1), units)).argsort()
        return row, quantiles[mixed] / row.bincount(quantiles)[row]

    def _shares_of_rows(self, draws: slice, rows: slice) -> Tensor:
        """Weights that add up to `of_row`, so that averages by unit and by row vary together.

        Independent weights would need a sum over each whole row. Fixed shares with the same spread
        do as well, since the units of a row are alike but for noise that is fresh in each draw. So
        that no unit is favoured, each draw shifts the shares round the row by a random step.
        """
        (firsts, counts), (row_of, shares) = self._filled_rows, self._fixed_shares
        table_rows, place = row_of[rows].unique_consecutive(return_inverse=True)
        positions = torch.arange(draws.start, draws.stop)
        key = self.abduction.key("bootstrap", "turn")
        steps = (keyed.uniform(key, positions[:, None], table_rows) * counts[table_rows]).long()
        first, count = firsts[row_of[rows]], counts[row_of[rows]]
        shifted = first + (torch.arange(rows.start, rows.stop) + steps[:, place]) % count
        return self._totals(draws, table_rows)[:, place] * shares[shifted]
