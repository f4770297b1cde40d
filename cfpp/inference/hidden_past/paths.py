"""Summing over the paths through a trellis, and drawing one: forward filtering, backward sampling.

Wherever a row ends in a single state, the sum starts afresh. So its depth is that of the longest
stretch of rows with several states, and all the stretches are summed together.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.inference.density.terms import NEVER
from cfpp.inference.hidden_past.trellis import starts_of


class _Step(NamedTuple):
    """The edges of the rows at one depth, in the order of the states that they enter."""

    edges: Tensor
    previous: Tensor | None  # each edge's place among the states of the step before
    counts: Tensor  # of the edges into each state
    # For each set of states with about as many edges: over (states, edges), padded at the end.
    members: list[Tensor]
    rows: Tensor
    last_states: Tensor  # of each of the `rows`: its only one, where a stretch ends there


def _members(counts: Tensor, sets: Tensor) -> Iterator[Tensor]:
    """See `_Step.members`. The padding points one past the last edge."""
    starts, padding = counts.cumsum(0) - counts, int(counts.sum())
    set_sizes = sets.unique_consecutive(return_counts=True)[1].tolist()
    for alike in torch.arange(len(counts)).split(set_sizes):
        slots = torch.arange(int(counts[alike].max()))
        yield torch.where(slots < counts[alike, None], starts[alike, None] + slots, padding)


class Paths:
    """The paths through some edges: each has its row, from 0, and its states before and after."""

    def __init__(self, rows: Tensor, before: Tensor, after: Tensor) -> None:
        states, after = after.unique(return_inverse=True)
        before, edge_counts = torch.searchsorted(states, before), after.bincount()
        state_rows = torch.zeros_like(states).index_put((after,), rows)
        self._ends_stretch = state_rows.bincount() == 1
        is_start = torch.cat([torch.tensor([True]), self._ends_stretch[:-1]])
        depths = torch.arange(len(is_start)) - starts_of(is_start)
        # A row with one edge, at the start of a stretch, has nothing to sum.
        is_plain = (is_start & (rows.bincount() == 1))[rows]
        self._plain, others = is_plain.nonzero()[:, 0], (~is_plain).nonzero()[:, 0]
        self._plain_rows, self._steps = rows[self._plain], list[_Step]()
        # States whose edge counts are within a factor of 4 are padded to one width and summed
        # together. The edges are sorted by depth, then by that set, then by the state they enter.
        sets = edge_counts.double().log2().div(2).floor().long()
        for key in (after, sets[after], depths[rows]):
            others = others[key[others].argsort(stable=True)]
        places = torch.zeros_like(states)  # of each state, within its step
        by_depth = others.split(depths[rows[others]].bincount().tolist()) if len(others) else ()
        for edges in by_depth:
            entered, counts = after[edges].unique_consecutive(return_counts=True)
            places[entered] = torch.arange(len(entered))
            previous = places[before[edges]] if self._steps else None
            of_step, row_places = state_rows[entered].unique(return_inverse=True)
            last = torch.zeros_like(of_step).index_put((row_places,), places[entered])
            members = list(_members(counts, sets[entered]))
            self._steps.append(_Step(edges, previous, counts, members, of_step, last))
        # Where `totals` finds each row's total. Rows inside a stretch point at a final zero.
        ended = [self._plain_rows, *(s.rows[self._ends_stretch[s.rows]] for s in self._steps)]
        count = sum(map(len, ended))
        self._places = torch.full_like(depths, count).index_put(
            (torch.cat(ended),), torch.arange(count)
        )

    def _forward(self, terms: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """For each step, the log probability of reaching each edge, and each state."""
        if not self._steps:
            return
        of_steps = terms[:, torch.cat([step.edges for step in self._steps])]
        of_steps = torch.where(of_steps > NEVER, of_steps, NEVER)
        of_states = padding = terms.new_full((len(terms), 1), NEVER)
        for step, of_edges in zip(
            self._steps, of_steps.split([len(s.edges) for s in self._steps], 1), strict=True
        ):
            if step.previous is not None:
                of_edges = of_edges + of_states[:, step.previous]
            padded = torch.cat([of_edges, padding], 1)
            of_states = torch.cat([padded[:, members].logsumexp(2) for members in step.members], 1)
            yield of_edges, of_states

    def totals(self, terms: Tensor) -> Tensor:
        """From the edges' log densities to the rows'. A stretch has its total in its last row."""
        ended = [
            of_states[:, step.last_states[self._ends_stretch[step.rows]]]
            for step, (_, of_states) in zip(self._steps, self._forward(terms), strict=True)
            if self._ends_stretch[step.rows].any()
        ]
        zero = terms.new_zeros(len(terms), 1)
        return torch.cat([terms[:, self._plain], *ended, zero], 1)[:, self._places]

    def draw(self, terms: Tensor, uniform: Callable[[Tensor], Tensor]) -> Tensor:
        """The edge taken in each row, over (draws, rows). `uniform(rows)` is over the same."""
        uniforms = uniform(torch.arange(len(self._places)))
        draws = len(uniforms)
        chosen = torch.zeros(draws, len(self._places), dtype=torch.long)
        chosen[:, self._plain_rows] = self._plain
        later: tuple[Tensor, Tensor] | None = None  # the next step's rows, and their first states
        for step, (of_edges, of_states) in reversed(
            [*zip(self._steps, self._forward(terms), strict=True)]
        ):
            states = step.last_states.repeat(draws, 1)
            if later:
                states[:, torch.searchsorted(step.rows, later[0] - 1)] = later[1]
            shares = (of_edges - of_states.repeat_interleave(step.counts, 1)).exp()
            totals = torch.nn.functional.pad(shares.cumsum(1), (1, 0))
            stop = step.counts.cumsum(0)[states]
            start = stop - step.counts[states]
            low, high = (totals.expand(draws, -1).gather(1, end) for end in (start, stop))
            targets = low.lerp(high, uniforms[:, step.rows])
            edges = torch.searchsorted(totals.squeeze(0), targets).sub(1).clamp(start, stop - 1)
            chosen[:, step.rows] = step.edges[edges]
            later = None if step.previous is None else (step.rows, step.previous[edges])
        return chosen
