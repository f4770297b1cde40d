"""Computing the lags that depend on parameters or on continuous unknowns.

One pass serves all the edges of a level. An empty cell or a latent state is of level 0. Only an
equation that reads its own past, such as a differential equation's, takes a pass for each period.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.inference.density.row_likelihood import RowLikelihood, State, Values
from cfpp.inference.hidden_past.unknowns import ChainedUnknowns


class _Lookup(NamedTuple):
    """How to put one lag together for some edges, from its cells and from the passes' results."""

    source: str
    cells: Tensor  # over (1, edges, ...)
    passes: list[int]
    places: Tensor  # among the cells, followed by those passes' results

    def __call__(self, results: list[Values]) -> Tensor:
        parts = [self.cells, *(results[i][self.source] for i in self.passes)]
        draws = max(map(len, parts))
        return torch.cat([part.expand(draws, *part.shape[1:]) for part in parts], 1)[:, self.places]


class _Pass(NamedTuple):
    """The edges of one level, and the variables that they provide."""

    likelihood: RowLikelihood
    names: list[str]
    lookups: Mapping[str, _Lookup]


class PendingLags:
    """For some `edges`, which cover whole runs, and their `rows`, counted from 0."""

    def __init__(self, unknowns: ChainedUnknowns, edges: Tensor, rows: Tensor) -> None:
        self.trellis, self.lagged = unknowns.trellis, unknowns.program.lagged
        provided: dict[str, Tensor] = {}
        for lag, providers in self.trellis.providers.items():
            name, used = self.lagged[lag].name, providers[edges]
            provided[name] = torch.cat([provided.get(name, edges[:0]), used[used >= 0]]).unique()
        by_level: dict[int, dict[str, Tensor]] = {}
        for name, providers in provided.items():
            levels, order = self.trellis.levels[name][providers].sort(stable=True)
            distinct, counts = levels.unique_consecutive(return_counts=True)
            for level, part in zip(
                distinct.tolist(), providers[order].split(counts.tolist()), strict=True
            ):
                by_level.setdefault(level, {})[name] = part
        self._passes: list[_Pass] = []
        for level in range(len(by_level)):  # a level has none only if no later one has any
            of_level = torch.cat(list(by_level[level].values())).unique()
            likelihood = RowLikelihood(unknowns.of_edges, of_level, merge=False)
            self._passes.append(_Pass(likelihood, list(by_level[level]), self._lookups(of_level)))
        self._final = self._lookups(edges)
        self._sizes = [len(step.likelihood.rows) for step in self._passes]
        passed = torch.cat([edges[:0], *(step.likelihood.rows for step in self._passes)])
        self._rows = rows[torch.searchsorted(edges, passed)]

    def _lookups(self, edges: Tensor) -> dict[str, _Lookup]:
        """For the lags that the passes so far provide. The others keep their fillers."""
        lookups = {}
        for lag, all_providers in self.trellis.providers.items():
            source, providers = self.lagged[lag].name, all_providers[edges]
            levels = torch.where(providers >= 0, self.trellis.levels[source][providers], -1)
            passes = [level for level in levels.unique().tolist() if 0 <= level < len(self._passes)]
            places, start = torch.arange(len(edges)), len(edges)
            for level in passes:
                computed = self._passes[level].likelihood.rows
                in_results = start + torch.searchsorted(computed, providers)
                places = torch.where(levels == level, in_results, places)
                start += len(computed)
            if passes:
                cells = self.trellis.evidence.values[lag.argument][edges][None]
                lookups[lag.argument] = _Lookup(source, cells, passes, places)
        return lookups

    @property
    def are_needed(self) -> bool:
        return bool(self._passes)

    def __call__(self, state: State) -> dict[str, Tensor]:
        """The lags over (draws, edges, ...). The state has its shared latents by value."""
        free = {name: a[:, self._rows].split(self._sizes, 1) for name, a in state.free.items()}
        results: list[Values] = []
        for i, (likelihood, names, lookups) in enumerate(self._passes):
            lags = {name: lookup(results) for name, lookup in lookups.items()}
            cells = {name: parts[i] for name, parts in free.items()}
            of_pass = State(state.shared, state.params, cells, lags)
            results.append(likelihood.unit_values(of_pass, names))
        return {name: lookup(results) for name, lookup in self._final.items()}
