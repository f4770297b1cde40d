"""Who is averaged over: the group, its subgroups, and the weight of each unit."""

import copy
import itertools
import math
from collections.abc import Mapping, Sequence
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
from cfpp.program.tiles import allocate, cut, tiles
from cfpp.program.variables import Target, padded
from cfpp.worlds import arrays, streams
from cfpp.worlds.streams import Stream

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
        self._factors: list[Tensor] = []
        self._splits: list[tuple[str, np.ndarray, Tensor]] = []
        if among is not None:
            self.restrict(among)
        if weights is not None:
            self.weigh(self._numbers(weights, "`weights`"))
        if isinstance(by, Mapping):
            self._splits += [self._bins(name, bins) for name, bins in by.items()]
            by = None
        for key in by if isinstance(by, list | tuple) else [by] * (by is not None):
            self._splits.append(self._levels(key, "`by`", _MAX_LEVELS))
        self._clusters = torch.arange(len(facts.units))[None]
        if cluster is not None:
            named, opaque = set(self.named), self.opaque
            self._clusters = self._levels(cluster, "`cluster`", math.inf)[2]
            self.named, self.opaque = named, opaque

    def factual(self, name: str) -> Tensor:
        """A scalar variable's factual values, over (draws or 1, units)."""
        facts, target = self.facts, self.facts.program.target(name)
        v = target.variable
        if target.shape or not v.per_unit:
            raise QueryError(f"{name!r} does not have one value for each unit.")
        self.named.add(v.name)
        if v.name in facts.stored and not facts.stored[v.name].isnan().any():
            return target.select(facts.stored[v.name])
        return target.select(streams.gather(Plan(facts, (), [Ask(v.name)]))[0][0])

    def _aligned(self, value: Any, what: str) -> arrays.Aligned:
        aligned = arrays.align(self.facts, value, what)
        if aligned.extra:
            raise QueryError(
                f"{what} has the dimension {next(iter(aligned.extra))!r}; pick one value of it."
            )
        self.opaque = True
        return aligned

    def _numbers(self, value: Any, what: str) -> Tensor:
        if isinstance(value, str):
            return self.factual(value)
        return self._aligned(value, what).numbers(None, what)

    def restrict(self, among: Any) -> None:
        if isinstance(among, str):
            raise QueryError(
                f"`among` is a mask or a dict such as {{'sex': 1}}, not {among!r}. "
                "'treated', 'untreated' and 'overlap' are for comparisons of two treatments."
            )
        if not isinstance(among, Mapping):
            mask = self._numbers(among, "`among`")
            if ((mask != 0) & (mask != 1)).any():
                raise QueryError("`among` must be True or False for every unit.")
            self._factors.append(mask.bool())
            return
        for name, value in among.items():
            wanted = chosen(self.facts.program.target(name), value, f"`among[{name!r}]`")
            self._factors.append(is_among(self.factual(name), wanted))

    def weigh(self, weights: Tensor) -> None:
        if not ((weights >= 0) & weights.isfinite()).all():
            raise QueryError("`weights` must be finite and not negative for every unit.")
        self._factors.append(weights)

    def copy(self) -> "Population":
        other = copy.copy(self)
        other.named, other._factors, other._splits = (
            set(self.named),
            [*self._factors],
            [*self._splits],
        )
        return other

    def split(
        self, name: str, levels: Sequence[Any], codes: Tensor, depends_on: str
    ) -> "Population":
        """A copy with one more subgroup dimension, from codes over (draws or 1, units)."""
        other = self.copy()
        other._splits.append((name, np.array(levels), codes))
        other.named.add(self.facts.program.target(depends_on).variable.name)
        return other

    def _bins(self, name: str, bins: Any) -> tuple[str, np.ndarray, Tensor]:
        """A number of equally full bins, or their edges. None keeps each value apart."""
        if bins is None:
            return self._levels(name, "`by`", _MAX_LEVELS)
        values = self.factual(name)
        edges = np.asarray(bins, dtype=float)
        if not edges.ndim:
            edges = np.unique(
                np.quantile(values[:50].cpu().numpy(), np.linspace(0, 1, int(bins) + 1))
            )
            edges[[0, -1]] = values.min(), values.max()
        if len(edges) < 2 or (np.diff(edges) <= 0).any():
            raise QueryError(f"The bins of {name!r} need at least two edges, in rising order.")
        if values.min() < edges[0] or values.max() > edges[-1]:
            raise QueryError(
                f"The bins of {name!r} must cover its values, from {values.min():g} to "
                f"{values.max():g}. Use infinite edges, or leave units out with `among`."
            )
        labels = [f"{low:.4g} to {high:.4g}" for low, high in itertools.pairwise(edges)]
        labels = (
            labels
            if len(set(labels)) == len(labels)
            else [f"{a!r} to {b!r}" for a, b in itertools.pairwise(edges.tolist())]
        )
        return (
            name,
            np.array(labels),
            torch.bucketize(values.contiguous(), torch.tensor(edges[1:-1])),
        )

    def _levels(self, key: Any, what: str, limit: float) -> tuple[str, np.ndarray, Tensor]:
        """The name of a grouping, its levels, and each unit's level over (draws or 1, units)."""
        order = None
        if isinstance(key, str):
            name, values = key, self.factual(key).cpu().numpy()
            if labels := self.facts.program.target(key).labels:
                order = pd.Index(labels.levels)
        else:
            name = str(getattr(key, "name", None) or f"group_{len(self._splits)}")
            values = self._aligned(key, what).values
            if isinstance(getattr(key, "dtype", None), pd.CategoricalDtype):
                order = key.dtype.categories
                values = order.get_indexer(values.ravel()).reshape(values.shape)
                values = np.where(values < 0, np.nan, values)
            elif "categories" in getattr(key, "attrs", {}) and values.dtype.kind != "b":
                order = pd.Index(key.attrs["categories"])
        codes, found = pd.factorize(values.ravel(), sort=True)
        codes = codes.reshape(values.shape)
        if (codes < 0).any():
            where = self.facts.units.where(
                np.broadcast_to(codes < 0, (len(codes), len(self.facts.units))).T
            )
            raise QueryError(f"{what} has no value {where}. Give every unit a group.")
        if len(found) > limit:
            raise QueryError(
                f"{what} splits {name!r} into {len(found):,} groups, and the limit is {limit:,}. "
                f"Bin it, as with `by={{{name!r}: 5}}`."
            )
        if order is not None:
            found = order[found.astype(int)]
            found = np.asarray(found.astype(str) if isinstance(found, pd.IntervalIndex) else found)
        elif found.dtype.kind == "f" and not (found % 1).any():
            found = found.astype(int)
        return name, found, torch.from_numpy(codes)

    def _weights(self, draws: slice, rows: slice) -> Tensor:
        shape = (draws.stop - draws.start, rows.stop - rows.start)
        weights = torch.ones((), dtype=torch.float64)
        if self.target == "population" and not self.facts.simulated:
            positions = torch.arange(draws.start, draws.stop)[:, None]
            clusters = cut(self._clusters, draws, rows)
            weights = -keyed.uniform(self.facts.key("bootstrap"), positions, clusters).log()
        for factor in self._factors:
            weights = weights * cut(factor, draws, rows)
        return weights.expand(shape)

    def subgroups(self) -> dict[str, Any]:
        """A mask of the units for everyone, under the name "", and for each subgroup that has
        any."""
        if any((codes != codes[0]).any() for _, _, codes in self._splits):
            raise QueryError("`by` must be observed for every unit here.")
        found: dict[str, Any] = {"": slice(None)}
        groups = self._groups(slice(0, 1), slice(0, len(self.facts.units)))[0].numpy()
        labels = itertools.product(
            *([f"{name} = {level}" for level in levels] for name, levels, _ in self._splits)
        )
        return found | {
            ", ".join(own): groups == i
            for i, own in enumerate(labels)
            if own and (groups == i).any()
        }

    def _groups(self, draws: slice, rows: slice) -> Tensor:
        group = torch.zeros((), dtype=torch.long)
        for _, levels, codes in self._splits:
            group = group * len(levels) + cut(codes, draws, rows).long()
        return group.expand(draws.stop - draws.start, rows.stop - rows.start)

    def quantiles(self, quantity: Stream, shares: Tensor) -> Tensor:
        """Weighted quantiles over (draws, *subgroups, shares); NaN where a subgroup is empty."""
        (total, n), parts = self.facts.size, []
        sizes = [len(levels) for _, levels, _ in self._splits]
        for draws, rows in tiles(total, n, self.facts.program.width, whole=True):
            values, order = quantity.read(draws, rows).sort(1)
            weights, groups = (
                a(draws, rows).gather(1, order) for a in (self._weights, self._groups)
            )
            self._finite(
                quantity.name,
                torch.where(weights > 0, values, 0.0).gather(1, order.argsort(1)),
                rows,
            )
            found = []
            for group in range(math.prod(sizes)):
                below = (weights * (groups == group)).cumsum(1)
                place = torch.searchsorted(below, below[:, -1:] * shares).clamp(max=n - 1)
                found.append(torch.where(below[:, -1:] > 0, values.gather(1, place), torch.nan))
            parts.append(torch.stack(found, 1))
        return _unless_empty(torch.cat(parts).reshape(total, *sizes, len(shares)))

    def averages(self, *quantities: Stream) -> list[Tensor]:
        """Weighted means over (draws, *subgroups, *dims); NaN where a subgroup is empty."""
        total, n = self.facts.size
        sizes = [len(levels) for _, levels, _ in self._splits]
        mass = torch.zeros(total, math.prod(sizes), dtype=torch.float64)
        sums: dict[int, Tensor] = {}
        width = self.facts.program.width * max(q.width for q in quantities)
        whole = any(q.whole_table for q in quantities)
        for draws, rows in tiles(total, n, width, whole):
            weights, group = self._weights(draws, rows), self._groups(draws, rows)
            _add(mass[draws], group, weights)
            for i, quantity in enumerate(quantities):
                values = quantity.read(draws, rows)
                own = padded(weights, values.dim())
                terms = own * values
                if not terms.isfinite().all():
                    terms = self._finite(quantity.name, torch.where(own > 0, terms, 0.0), rows)
                if i not in sums:
                    sums[i] = allocate((*mass.shape, *values.shape[2:]), "The result").zero_()
                _add(sums[i][draws], group, terms)
        means = (s / padded(mass, s.dim()) for s in sums.values())
        return [_unless_empty(m.reshape(total, *sizes, *m.shape[2:])) for m in means]

    def _finite(self, name: str, terms: Tensor, rows: slice) -> Tensor:
        bad = torch.zeros(len(self.facts.units), dtype=torch.bool)
        bad[rows] = ~terms.isfinite().transpose(0, 1).flatten(1).all(1)
        if bad.any():
            raise NotFinite(
                f"{name!r} is not finite {self.facts.units.where(bad)}, so it has no mean. "
                "Leave those units out with `among`."
            )
        return terms

    def mean_of(self, name: str, values: Tensor) -> xr.DataArray:
        """The labelled average of an array over (draws or 1, units)."""
        quantity = Stream(name, lambda draws, rows: cut(values, draws, rows).double())
        return self.label(self.averages(quantity)[0], quantity)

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


def _add(sums: Tensor, group: Tensor, terms: Tensor) -> None:
    if sums.shape[1] == 1:
        sums += terms.sum(1, keepdim=True)
    else:
        index = padded(group, terms.dim()).expand(terms.shape)
        sums.scatter_add_(1, index, terms)
