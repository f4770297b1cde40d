"""Shapley values of a game whose value is a mean over *samples*: units drawn from a population.

Each sample gives a game of its own. Up to a dozen players, all its coalitions are run.
Beyond that, it gets one order of the players, and the next sample gets the reverse.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.options import check_positive
from cfpp.runtime.tiles import spans
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.simulator import thinned, tile_size

MOST_EXACT = 12
_WORK = 2**28  # values of one site, which take a few seconds
_BASIS_COST = 100  # of a flexible mechanism's value, against an ordinary one's
_FEWEST_DRAWS = 48

# A game's values over (draws, samples, coalitions). It is given a slice of the samples, and who is
# in each coalition, over (draws or 1, samples or 1, coalitions, players).
Values = Callable[[slice, Tensor], Tensor]


class Shares(NamedTuple):
    """Shapley values over (draws, players), and their Monte Carlo error in one draw."""

    values: Tensor
    errors: Tensor
    of_nobody: float  # the mean value of the empty coalition


@dataclass(frozen=True)
class Game:
    """The size of a game: its players, the world's draws that are used, and the samples in each."""

    players: int
    draws: Tensor
    samples: int
    tile: int  # the most draws times rows that are run at once

    @staticmethod
    def of(
        abduction: Abduction,
        *,
        players: int,
        sites: int,
        table_rows: int,
        default_samples: int,
        samples: int | None,
    ) -> "Game":
        """A large game gets fewer samples, unless their number is given, and then fewer draws."""
        program = abduction.program
        cost = _coalitions(players) * sites * program.width
        cost *= _BASIS_COST if program.has_large_basis else 1
        if samples is None:
            most = default_samples if players <= MOST_EXACT else 2 * default_samples
            samples = min(max(_WORK // (abduction.size[0] * cost), most // 4), most)
        check_positive(samples=samples)
        samples = 2 ** max(round(math.log2(samples)), 2)
        affordable = _WORK // (samples * cost + 4 * table_rows)
        return Game(
            players, thinned(abduction, max(affordable, _FEWEST_DRAWS)), samples, tile_size(program)
        )

    @property
    def is_exact(self) -> bool:
        return self.players <= MOST_EXACT

    @property
    def samples_at_once(self) -> int:
        return min(
            self.samples, 2 ** int(math.log2(max(self.tile // _coalitions(self.players), 1)))
        )

    @property
    def rows(self) -> int:
        """In one run of the model."""
        return self.samples_at_once * _coalitions(self.players)

    @property
    def runs(self) -> int:
        """Of the model, in each draw."""
        return self.samples // self.samples_at_once

    def _ranks(self, draws: int, generator: torch.Generator) -> Tensor:
        """Each player's place in an order, over (draws, samples, players)."""
        ranks = torch.rand(draws, self.samples // 2, self.players, generator=generator).argsort(2)
        return torch.stack([ranks, self.players - 1 - ranks], 2).flatten(1, 2)

    def _by_sample(self, values: Values, draws: int, generator: torch.Generator) -> Tensor:
        """Over (draws, samples, players + 1): the shares, and then the empty coalition's value."""
        parts = []
        ranks = None if self.is_exact else self._ranks(draws, generator)
        for start in range(0, self.samples, self.samples_at_once):
            samples = slice(start, start + self.samples_at_once)
            if ranks is None:
                masks, weights = _every_coalition(self.players)
                worth = values(samples, masks[None, None])
                shares = worth @ weights
            else:
                sizes = torch.arange(self.players + 1)[:, None]
                worth = values(samples, ranks[:, samples, None] < sizes)
                shares = worth.diff(dim=2).gather(2, ranks[:, samples])
            parts.append(torch.cat([shares, worth[..., :1]], 2))
        return torch.cat(parts, 1)

    def shares(self, values_in: Callable[[slice], Values], generator: torch.Generator) -> Shares:
        """`values_in` makes the samples for some of the game's draws, and gives their `Values`."""
        parts = []
        for draws in spans(slice(0, len(self.draws)), self.rows, self.tile):
            by_sample = self._by_sample(values_in(draws), draws.stop - draws.start, generator)
            parts.append(by_sample.unflatten(1, (2, -1)).mean(2))
        first, second = torch.cat(parts).unbind(1)  # the two halves of the samples are independent
        means, errors = (first + second) / 2, ((first - second) / 2).square().mean(0).sqrt()
        return Shares(means[:, :-1], errors[:-1], float(means[:, -1].mean()))


def _coalitions(players: int) -> int:
    return 2**players if players <= MOST_EXACT else players + 1


def _every_coalition(players: int) -> tuple[Tensor, Tensor]:
    """Who is in each, and the weight of its value in each one's share: (coalitions, players)."""
    masks = (torch.arange(2**players)[:, None] >> torch.arange(players)) % 2 == 1
    # The chance that just a given set of so many others comes before a player.
    chances = [1 / (players * math.comb(players - 1, others)) for others in range(players)]
    by_others = torch.tensor(chances, dtype=torch.float64)[
        masks.sum(1, keepdim=True) - masks.long()
    ]
    return masks, torch.where(masks, by_others, -by_others)
