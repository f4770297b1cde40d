"""Weighted means and quantiles over the units, in each draw and subgroup, a tile at a time."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.runtime.tiles import check_size
from cfpp.structure.variables import padded
from cfpp.worlds import subgroups
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.bootstrap import Bootstrap, has_large_counts
from cfpp.worlds.lazy import chunks
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.subgroups import Split


class NotFinite(QueryError):
    """The quantity called `name` has no mean."""

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


@dataclass(frozen=True)
class Averager:
    """Units with their subgroups and weights: the product of the `factors`, and any `bootstrap`."""

    abduction: Abduction
    factors: Sequence[TiledArray]
    splits: Sequence[Split]
    bootstrap: Bootstrap | None = None

    @property
    def _tiled_inputs(self) -> list[TiledArray]:
        clusterings = self.bootstrap.clusterings if self.bootstrap else ()
        of_clusters = [clustering.codes for clustering in clusterings]
        return [*self.factors, *of_clusters, *(split.codes for split in self.splits)]

    def fixed_weights(self, draws: slice, rows: slice) -> Tensor:
        """The units' weights apart from the bootstrap's, which are 0 outside the group."""
        weights = torch.ones((), dtype=torch.float64)
        for factor in self.factors:
            weights = weights * factor.read(draws, rows)
        return weights.expand(draws.stop - draws.start, rows.stop - rows.start)

    def _weights(self, draws: slice, rows: slice) -> Tensor:
        bootstrap = self.bootstrap
        if bootstrap and not self.factors:
            shape = draws.stop - draws.start, rows.stop - rows.start
            return bootstrap.of_units(draws, rows).expand(shape)
        weights = self.fixed_weights(draws, rows)
        return weights * bootstrap.of_units(draws, rows) if bootstrap else weights

    def subgroup_codes(self, draws: slice, rows: slice) -> Tensor:
        group = torch.zeros((), dtype=torch.long)
        for _, levels, codes in self.splits:
            group = group * len(levels) + codes.read(draws, rows).long()
        return group.expand(draws.stop - draws.start, rows.stop - rows.start)

    def quantiles(self, quantity: TiledArray, shares: Tensor) -> Tensor:
        """Weighted quantiles over (draws, *subgroups, shares); NaN where a subgroup is empty."""
        total, n = self.abduction.size
        sizes = [len(levels) for _, levels, _ in self.splits]

        def of_tile(draws: slice, rows: slice) -> chunks.Sums:
            size = draws.stop - draws.start, n
            values, order = quantity.read(draws, rows).expand(size).sort(1)
            weights = self._weights(draws, rows).gather(1, order)
            codes = self.subgroup_codes(draws, rows).gather(1, order)
            self._finite(
                quantity.name,
                torch.where(weights > 0, values, 0.0).gather(1, order.argsort(1)),
                rows,
            )
            by_draw = []
            for group in range(math.prod(sizes)):
                below = (weights * (codes == group)).cumsum(1)
                place = torch.searchsorted(below, below[:, -1:] * shares).clamp(max=n - 1)
                by_draw.append(torch.where(below[:, -1:] > 0, values.gather(1, place), torch.nan))
            return {draws.start: torch.stack(by_draw, 1)}

        reads = [replace(quantity, whole_table=True), *self._tiled_inputs]
        parts = chunks.total(self.abduction, reads, of_tile, "Ranking")
        whole = torch.cat([parts[start] for start in sorted(parts)])
        return _unless_empty(whole.reshape(total, *sizes, len(shares)))

    def means(self, *quantities: TiledArray) -> list[Tensor]:
        """Weighted means over (draws, *subgroups, *dims); NaN where a subgroup is empty."""
        total, sizes = self.abduction.size[0], [len(levels) for _, levels, _ in self.splits]
        bootstrap, reads = self.bootstrap, [*quantities, *self._tiled_inputs]

        def sums_of(draws: slice, rows: slice, weights: Tensor) -> chunks.Sums:
            group = self.subgroup_codes(draws, rows)
            totals = [_by_group(weights, group, math.prod(sizes))]
            for quantity in quantities:
                values = quantity.read(draws, rows)
                cell_weights = padded(weights, values.dim())
                sums = _by_group(cell_weights * values, group, math.prod(sizes))
                if not sums.isfinite().all():
                    terms = self._finite(
                        quantity.name,
                        torch.where(cell_weights > 0, cell_weights * values, 0.0),
                        rows,
                    )
                    sums = _by_group(terms, group, math.prod(sizes))
                check_size(total * sums[0].numel(), "The result", "Use fewer groups or draws.")
                totals.append(sums)
            return {(i, draws.start, draws.stop): sums for i, sums in enumerate(totals)}

        def of_tile(draws: slice, rows: slice) -> chunks.Sums:
            return sums_of(draws, rows, self._weights(draws, rows))

        def of_row(row: int, start: int, size: int) -> chunks.Sums:
            """A row of counts, whose first unit stands for them all."""
            draws, first = slice(0, total), slice(start, start + 1)
            weight = bootstrap.of_row(draws, row) if bootstrap else size
            return sums_of(draws, first, self.fixed_weights(draws, first) * weight)

        repeats = self.abduction.units.repeats
        if repeats and has_large_counts(self.abduction) and all(tiled.by_row for tiled in reads):
            rows = enumerate(zip(*(part.tolist() for part in repeats.filled), strict=True))
            parts = chunks.added_up(of_row(i, start, size) for i, (start, size) in rows)
        else:
            parts = chunks.total(self.abduction, reads, of_tile, "Averaging")
        sums: dict[int, Tensor] = {}
        for (i, start, stop), part in sorted(parts.items()):
            if i not in sums:
                sums[i] = part.new_zeros(total, *part.shape[1:])
            sums[i][start:stop] += part
        mass = sums.pop(0)
        means = (s / padded(mass, s.dim()) for s in sums.values())
        return [_unless_empty(m.reshape(total, *sizes, *m.shape[2:])) for m in means]

    def _finite(self, name: str, terms: Tensor, rows: slice) -> Tensor:
        bad = ~terms.isfinite().transpose(0, 1).flatten(1).all(1)
        if not bad.any():
            return terms
        where, program = subgroups.where(self.abduction, bad, rows), self.abduction.program
        causes = program.variables.keys() & self.abduction.evidence.values.keys()
        if name in program.names:
            causes &= program.ancestors([program.target(name).variable.name])
        masked = sorted(cause for cause in causes if program.variables[cause].masked)
        if masked and terms.isnan().any():
            raise QueryError(
                f"A mask leaves {listing(masked)} out of the model {where}, so those cells may be "
                "filler. If they are missing, leave them empty and drop the mask, so that they are "
                "inferred. Otherwise leave those units out with `among`."
            )
        raise NotFinite(
            f"{name!r} is not finite {where}, so it has no mean. Leave those units out with "
            "`among`.",
            name,
        )


def _unless_empty(results: Tensor) -> Tensor:
    if results.isnan().all():
        raise QueryError("The group is empty in every draw. Check `among` and `weights`.")
    return results


def _by_group(terms: Tensor, group: Tensor, count: int) -> Tensor:
    """Sums over (draws, groups, ...)."""
    if count == 1:
        return terms.sum(1, keepdim=True)
    index = padded(group, terms.dim()).expand(terms.shape)
    return terms.new_zeros(len(terms), count, *terms.shape[2:]).scatter_add_(1, index, terms)
