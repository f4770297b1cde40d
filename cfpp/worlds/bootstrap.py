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

FEWEST_CLUSTERS = 5  # for which the correction in `cluster_weights` is whole
_MANY_CLUSTERS = 100  # beyond which it changes a standard deviation by under 2%
_LONG_RUN = 200  # units in the average row of counts, from which whole rows are worth taking apart


class Clustering(NamedTuple):
    """Units that share a weight. `codes` are from 0 to under `size`."""

    name: str
    codes: TiledArray
    size: int
    purpose: tuple[str, ...] = ()  # of its keyed numbers, which crossed clusterings must not share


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


def has_long_runs(abduction: Abduction) -> bool:
    """Whether the rows of a table of counts are few beside their units."""
    repeats = abduction.units.repeats
    if repeats is None or abduction.stand_in:
        return False
    return len(abduction.units) >= _LONG_RUN * len(repeats.runs[0])


class Bootstrap:
    """Each unit's weight in each draw: its own, or the product of those of its clusters.

    The product is for clusterings that cross (Owen and Eckles 2012).
    """

    def __init__(self, abduction: Abduction, clusterings: Sequence[Clustering]) -> None:
        self.abduction, self.clusterings = abduction, clusterings
        self._key = abduction.key("bootstrap")

    def of_units(self, draws: slice, rows: slice) -> Tensor:
        """Over (draws, rows)."""
        abduction, repeats = self.abduction, self.abduction.units.repeats
        if self.clusterings:
            weights = torch.ones((), dtype=torch.float64)
            for _, codes, count, purpose in self.clusterings:
                key = abduction.key("bootstrap", *purpose)
                of_tile = codes.read(draws, rows)
                weights = weights * cluster_weights(key, abduction.size[0], draws, of_tile, count)
            return weights
        if has_long_runs(abduction):
            return self._shared_out(draws, rows)
        units = torch.arange(rows.start, rows.stop)
        if repeats and abduction.stand_in:  # its copies of a unit were sampled as one
            units = torch.from_numpy(repeats.source[rows])
        positions = torch.arange(draws.start, draws.stop)[:, None]
        return keyed.uniform(self._key, positions, units[None]).log_().neg_()

    def of_run(self, draws: slice, run: int) -> Tensor:
        """The total weight of the units in one row of counts, over (draws, 1)."""
        starts, sizes = self._runs
        if self.clusterings:
            return self.of_units(draws, slice(int(starts[run]), int(starts[run]) + 1)) * sizes[run]
        return self._totals(draws, torch.tensor([run]))

    @cached_property
    def _runs(self) -> tuple[Tensor, Tensor]:
        assert self.abduction.units.repeats
        starts, sizes = self.abduction.units.repeats.runs
        return torch.from_numpy(starts), torch.from_numpy(sizes)

    def _totals(self, draws: slice, runs: Tensor) -> Tensor:
        positions = torch.arange(draws.start, draws.stop)[:, None]
        return _gamma(self._runs[1][runs], keyed.uniform(self._key, positions, runs))

    @cached_property
    def _shares(self) -> tuple[Tensor, Tensor]:
        """Each unit's run, and a fixed share of it: exponential quantiles, in a mixed order."""
        starts, sizes = self._runs
        run = torch.arange(len(sizes)).repeat_interleave(sizes)
        units = torch.arange(len(run))
        quantiles = -((units - starts[run] + 0.5) / sizes[run]).double().log()
        mixed = (run + keyed.uniform(self._key, torch.tensor(-1), units)).argsort()
        return run, quantiles[mixed] / run.bincount(quantiles)[run]

    def _shared_out(self, draws: slice, rows: slice) -> Tensor:
        """Weights that add up to `of_run`, so that averages by unit and by row vary together."""
        (starts, sizes), (run_of, shares) = self._runs, self._shares
        runs, place = run_of[rows].unique_consecutive(return_inverse=True)
        positions = torch.arange(draws.start, draws.stop)[:, None]
        turns = (
            keyed.uniform(self.abduction.key("bootstrap", "turn"), positions, runs) * sizes[runs]
        )
        start, size = starts[runs][place], sizes[runs][place]
        turned = start + (torch.arange(rows.start, rows.stop) + turns.long()[:, place]) % size
        return self._totals(draws, runs)[:, place] * shares[turned]
