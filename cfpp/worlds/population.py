"""Who is averaged over: the group, its subgroups, and the weight of each unit."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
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


class Population:
    def __init__(
        self,
        facts: Facts,
        among: Any = None,
        by: Any = None,
        weights: Any = None,
        target: str = "population",
        cluster: Any = None,
    ) -> None:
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
                "'treated', 'untreated' and 'overlap' need a treatment: see `cfpp.effect`."
            )
        if not isinstance(among, Mapping):
            mask = self._numbers(among, "`among`")
            if ((mask != 0) & (mask != 1)).any():
                raise QueryError("`among` must be True or False for every unit.")
            self._factors.append(mask.bool())
            return
        for name, value in among.items():
            values = self.factual(name)
            if isinstance(value, pd.Interval):
                low = values >= value.left if value.closed_left else values > value.left
                high = values <= value.right if value.closed_right else values < value.right
                self._factors.append(low & high)
            else:
                codes = codes_of(self.facts.program.target(name), value, f"`among[{name!r}]`")
                self._factors.append(torch.isin(values, codes))

    def weigh(self, weights: Tensor) -> None:
        if not ((weights >= 0) & weights.isfinite()).all():
            raise QueryError("`weights` must be finite and not negative for every unit.")
        self._factors.append(weights)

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
                "Bin it first, as with `by=pd.cut(df[column], 5)`."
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

    def averages(self, *quantities: Stream) -> list[Tensor]:
        """Weighted means over (draws, *subgroups, *dims); NaN where a subgroup is empty."""
        total, n = self.facts.size
        sizes = [len(levels) for _, levels, _ in self._splits]
        mass = torch.zeros(total, math.prod(sizes), dtype=torch.float64)
        sums: dict[int, Tensor] = {}
        whole = any(q.whole_table for q in quantities)
        for draws, rows in tiles(total, n, self.facts.program.width, whole):
            weights, group = self._weights(draws, rows), torch.zeros((), dtype=torch.long)
            for size, (_, _, codes) in zip(sizes, self._splits, strict=True):
                group = group * size + cut(codes, draws, rows)
            group = group.expand(weights.shape)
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
        if not mass.any():
            raise QueryError("The group is empty in every draw. Check `among` and `weights`.")
        return [
            (s / padded(mass, s.dim())).reshape(total, *sizes, *s.shape[2:]) for s in sums.values()
        ]

    def _finite(self, name: str, terms: Tensor, rows: slice) -> Tensor:
        bad = torch.zeros(len(self.facts.units), dtype=torch.bool)
        bad[rows] = ~terms.isfinite().transpose(0, 1).flatten(1).all(1)
        if bad.any():
            raise NotFinite(
                f"{name!r} is not finite {self.facts.units.where(bad)}, so it has no mean. "
                "Leave those units out with `among`."
            )
        return terms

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


def _add(sums: Tensor, group: Tensor, terms: Tensor) -> None:
    if sums.shape[1] == 1:
        sums += terms.sum(1, keepdim=True)
    else:
        index = padded(group, terms.dim()).expand(terms.shape)
        sums.scatter_add_(1, index, terms)
