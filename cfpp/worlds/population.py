"""Who is averaged over: the group, its subgroups, and the weight of each unit."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.noise import keyed
from cfpp.program.facts import Facts
from cfpp.program.plan import Ask, Plan
from cfpp.program.stream import Stream
from cfpp.program.tiles import check_size
from cfpp.program.variables import Target, padded
from cfpp.worlds import arrays, chunks, groups, streams
from cfpp.worlds.groups import Split

_MAX_LEVELS = 1000


def codes_of(target: Target, value: Any, what: str) -> Tensor:
    """A value or label of a variable, or a list of them, as numbers."""
    values = np.array(list(value) if isinstance(value, list | tuple | set) else [value], object)
    return arrays.Aligned(values[None]).numbers(target.labels, what)[0]


def chosen(target: Target, value: Any, what: str) -> Any:
    """Some values of a variable: an interval, or else codes."""
    return value if isinstance(value, pd.Interval) else codes_of(target, value, what)


def is_among(values: Tensor, wanted: Any) -> Tensor:
    if isinstance(wanted, Tensor):
        return torch.isin(values, wanted)
    low = values >= wanted.left if wanted.closed_left else values > wanted.left
    return low & (values <= wanted.right if wanted.closed_right else values < wanted.right)


class Population:
    def __init__(
        self,
        facts: Facts,
        among: Any = None,
        by: Any = None,
        weights: Any = None,
        target: str = "population",
        cluster: Any = None,
        **unknown: Any,
    ) -> None:
        if unknown:
            raise QueryError(
                f"This question has no option {listing(unknown)}. Those that choose who is "
                "averaged over are `among`, `by`, `weights`, `target` and `cluster`."
            )
        if target not in ("population", "sample"):
            raise QueryError(f"`target` is 'population' or 'sample', not {target!r}.")
        self.facts = facts
        lone = len(facts.units) == 1 or facts.program.spec.interference
        self.target = "sample" if lone and not facts.simulated else target
        self.named: set[str] = set()  # the variables that define the group
        self.opaque = False  # the group also rests on an array, which may be anything
        self._factors: list[Stream] = []
        self._splits: list[Split] = []
        if among is not None:
            self.restrict(among)
        if weights is not None:
            self.weigh(self._numbers(weights, "`weights`"))
        if isinstance(by, Mapping):
            self._splits += [self._bins(name, bins) for name, bins in by.items()]
            by = None
        for key in by if isinstance(by, list | tuple) else [by] * (by is not None):
            self._splits.append(self._levels(key, "`by`", _MAX_LEVELS))
        self._clusters = Stream.of(torch.arange(len(facts.units))[None])
        if cluster is not None:
            named, opaque = set(self.named), self.opaque
            self._clusters = self._levels(cluster, "`cluster`", math.inf)[2]
            self.named, self.opaque = named, opaque

    def factual(self, name: str) -> Tensor | Stream:
        """A scalar variable's factual values over (draws or 1, units), as a stream if large."""
        facts, target = self.facts, self.facts.program.target(name)
        v = target.variable
        if target.shape or not v.per_unit:
            raise QueryError(f"{name!r} does not have one value for each unit.")
        self.named.add(v.name)
        if v.name in facts.stored and not facts.stored[v.name].isnan().any():
            return target.select(facts.stored[v.name])
        (stream,) = streams.of_variables(lambda asks: Plan(facts, (), asks), {name: target}, {})
        return stream if chunks.is_lazy(facts) else streams.array_of(facts, stream)

    def _aligned(self, value: Any, what: str) -> arrays.Aligned:
        aligned = arrays.align(self.facts, value, what)
        if aligned.extra:
            raise QueryError(
                f"{what} has the dimension {next(iter(aligned.extra))!r}; pick one value of it."
            )
        self.opaque = True
        return aligned

    def _numbers(self, value: Any, what: str) -> Stream:
        if isinstance(value, str):
            return Stream.of(self.factual(value))
        return self._aligned(value, what).stream(what)

    def restrict(self, among: Any) -> None:
        if isinstance(among, str):
            raise QueryError(
                f"`among` is a mask or a dict such as {{'sex': 1}}, not {among!r}. "
                "'treated', 'untreated' and 'overlap' are for comparisons of two treatments."
            )
        if not isinstance(among, Mapping):
            self._factors.append(self._numbers(among, "`among`").map(_as_mask))
            return
        for name, value in among.items():
            wanted = chosen(self.facts.program.target(name), value, f"`among[{name!r}]`")
            values = Stream.of(self.factual(name))
            self._factors.append(values.map(partial(is_among, wanted=wanted)))

    def weigh(self, weights: Tensor | Stream) -> None:
        self._factors.append(Stream.of(weights).map(_as_weights))

    def copy(self) -> "Population":
        other = copy.copy(self)
        other.named, other._factors, other._splits = (
            set(self.named),
            [*self._factors],
            [*self._splits],
        )
        return other

    def split(
        self, name: str, levels: Sequence[Any], codes: Stream, depends_on: str
    ) -> "Population":
        """A copy with one more subgroup dimension, from codes over (draws or 1, units)."""
        other = self.copy()
        other._splits.append(Split(name, np.array(levels), codes))
        other.named.add(self.facts.program.target(depends_on).variable.name)
        return other

    def _bins(self, name: str, bins: Any) -> Split:
        """None keeps each value apart."""
        if bins is None:
            return self._levels(name, "`by`", _MAX_LEVELS)
        values, target = self.factual(name), self.facts.program.target(name)
        if isinstance(values, Stream):  # its quantiles need all of it
            plan = Plan(self.facts, (), [Ask(target.variable.name)])
            values = target.select(streams.gather(plan)[0][0])
        return groups.by_bins(name, values, bins)

    def _levels(self, key: Any, what: str, limit: float) -> Split:
        """The name of a grouping, its levels, and each unit's level over (draws or 1, units)."""
        order = None
        values: Any
        if isinstance(key, str):
            name, values = key, self.factual(key)
            if labels := self.facts.program.target(key).labels:
                order = pd.Index(labels.levels)
        else:
            name = str(getattr(key, "name", None) or f"group_{len(self._splits)}")
            aligned = self._aligned(key, what)
            values = aligned.stream(what) if aligned.is_lazy else aligned.values
            if isinstance(getattr(key, "dtype", None), pd.CategoricalDtype):
                order = key.dtype.categories
                values = order.get_indexer(aligned.values.ravel()).reshape(aligned.values.shape)
                values = np.where(values < 0, np.nan, values)
            elif "categories" in getattr(key, "attrs", {}) and aligned.values.dtype.kind != "b":
                order = pd.Index(key.attrs["categories"])
            elif aligned.is_lazy and aligned.values.dtype.kind == "b":
                order = pd.Index([False, True])
        return groups.by_values(self.facts, name, values, order, what, limit)

    @property
    def _streams(self) -> list[Stream]:
        return [self._clusters, *self._factors, *(codes for _, _, codes in self._splits)]

    def _weights(self, draws: slice, rows: slice) -> Tensor:
        shape = (draws.stop - draws.start, rows.stop - rows.start)
        weights = torch.ones((), dtype=torch.float64)
        if self.target == "population" and not self.facts.simulated:
            positions = torch.arange(draws.start, draws.stop)[:, None]
            clusters = self._clusters.read(draws, rows)
            weights = keyed.uniform(self.facts.key("bootstrap"), positions, clusters).log_().neg_()
        for factor in self._factors:
            weights = weights * factor.read(draws, rows)
        return weights.expand(shape)

    def subgroups(self) -> dict[str, Any]:
        """A mask of the units for everyone, under the name "", and for each subgroup that has
        any."""
        everyone, some = slice(0, len(self.facts.units)), slice(0, min(self.facts.size[0], 200))
        tiles = (codes.read(some, everyone) for _, _, codes in self._splits)
        if any((codes != codes[0]).any() for codes in tiles):
            raise QueryError("`by` must be observed for every unit here.")
        found: dict[str, Any] = {"": slice(None)}
        codes = self._groups(slice(0, 1), everyone)[0].cpu().numpy()
        labels = itertools.product(
            *([f"{name} = {level}" for level in levels] for name, levels, _ in self._splits)
        )
        return found | {
            ", ".join(own): codes == i for i, own in enumerate(labels) if own and (codes == i).any()
        }

    def _groups(self, draws: slice, rows: slice) -> Tensor:
        group = torch.zeros((), dtype=torch.long)
        for _, levels, codes in self._splits:
            group = group * len(levels) + codes.read(draws, rows).long()
        return group.expand(draws.stop - draws.start, rows.stop - rows.start)

    def quantiles(self, quantity: Stream, shares: Tensor) -> Tensor:
        """Weighted quantiles over (draws, *subgroups, shares); NaN where a subgroup is empty."""
        total, n = self.facts.size
        sizes = [len(levels) for _, levels, _ in self._splits]

        def of_tile(draws: slice, rows: slice) -> chunks.Sums:
            values, order = quantity.read(draws, rows).sort(1)
            weights, codes = (
                a(draws, rows).gather(1, order) for a in (self._weights, self._groups)
            )
            self._finite(
                quantity.name,
                torch.where(weights > 0, values, 0.0).gather(1, order.argsort(1)),
                rows,
            )
            found = []
            for group in range(math.prod(sizes)):
                below = (weights * (codes == group)).cumsum(1)
                place = torch.searchsorted(below, below[:, -1:] * shares).clamp(max=n - 1)
                found.append(torch.where(below[:, -1:] > 0, values.gather(1, place), torch.nan))
            return {draws.start: torch.stack(found, 1)}

        reads = [replace(quantity, whole_table=True), *self._streams]
        parts = chunks.total(self.facts, reads, of_tile, "Ranking")
        whole = torch.cat([parts[start] for start in sorted(parts)])
        return _unless_empty(whole.reshape(total, *sizes, len(shares)))

    def averages(self, *quantities: Stream) -> list[Tensor]:
        """Weighted means over (draws, *subgroups, *dims); NaN where a subgroup is empty."""
        total, sizes = self.facts.size[0], [len(levels) for _, levels, _ in self._splits]

        def of_tile(draws: slice, rows: slice) -> chunks.Sums:
            weights, group = self._weights(draws, rows), self._groups(draws, rows)
            found = [_by_group(weights, group, math.prod(sizes))]
            for quantity in quantities:
                values = quantity.read(draws, rows)
                own = padded(weights, values.dim())
                sums = _by_group(own * values, group, math.prod(sizes))
                if not sums.isfinite().all():
                    terms = self._finite(
                        quantity.name, torch.where(own > 0, own * values, 0.0), rows
                    )
                    sums = _by_group(terms, group, math.prod(sizes))
                check_size(total * sums[0].numel(), "The result", "Use fewer groups or draws.")
                found.append(sums)
            return {(i, draws.start, draws.stop): sums for i, sums in enumerate(found)}

        parts = chunks.total(self.facts, [*quantities, *self._streams], of_tile, "Averaging")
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
        if bad.any():
            raise NotFinite(
                f"{name!r} is not finite {groups.where(self.facts, bad, rows)}, so it has no mean. "
                "Leave those units out with `among`."
            )
        return terms

    def means_of(self, name: str, *values: Tensor | Stream) -> list[xr.DataArray]:
        """The labelled averages of some arrays over (draws or 1, units), in one pass."""
        quantities = [Stream.of(own).map(Tensor.double, name=name) for own in values]
        return list(map(self.label, self.averages(*quantities), quantities))

    def label(self, means: Tensor, quantity: Stream) -> xr.DataArray:
        levels = {name: found for name, found, _ in self._splits}
        dims = (*levels, *quantity.dims)
        if len(set(dims)) < len(self._splits) + len(quantity.dims):
            raise QueryError(
                f"Two dimensions of the result would share a name: {dims}. Rename one."
            )
        name = f"mean {quantity.name}" if quantity.name in dims else quantity.name
        attrs = {"target": self.target}
        return arrays.labelled(self.facts, means, name, dims, {**levels, **quantity.coords}, attrs)


class NotFinite(QueryError):
    """A quantity has no mean."""


def _unless_empty(results: Tensor) -> Tensor:
    if results.isnan().all():
        raise QueryError("The group is empty in every draw. Check `among` and `weights`.")
    return results


def _as_mask(values: Tensor) -> Tensor:
    if ((values != 0) & (values != 1)).any():
        raise QueryError("`among` must be True or False for every unit.")
    return values


def _as_weights(values: Tensor) -> Tensor:
    if not ((values >= 0) & values.isfinite()).all():
        raise QueryError("`weights` must be finite and not negative for every unit.")
    return values


def _by_group(terms: Tensor, group: Tensor, count: int) -> Tensor:
    """Sums over (draws, groups, ...)."""
    if count == 1:
        return terms.sum(1, keepdim=True)
    index = padded(group, terms.dim()).expand(terms.shape)
    return terms.new_zeros(len(terms), count, *terms.shape[2:]).scatter_add_(1, index, terms)
