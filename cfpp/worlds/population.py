"""Who is averaged over: the group, its subgroups, and the weight of each unit."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, UnknownNameError, listing
from cfpp.structure.evidence import constant_within
from cfpp.worlds import arrays, clusters, subgroups
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.averaging import Averager
from cfpp.worlds.bootstrap import Bootstrap, Clustering
from cfpp.worlds.lazy import chunks, tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.plan import Output
from cfpp.worlds.planning import plan_for
from cfpp.worlds.scoring import is_among, own_scale, selection_of
from cfpp.worlds.subgroups import Split

_MAX_LEVELS = 1000


class Population:
    """The weight of each unit in an average, and the subgroups that it is split into.

    Get one from `world.state.population()`.
    """

    def __init__(
        self,
        abduction: Abduction,
        among: Any = None,
        by: Any = None,
        weights: Any = None,
        target: str = "population",
        cluster: Any = None,
        *,
        uses_parameters: bool = True,
        **unknown: Any,
    ) -> None:
        """The options are those of `World.mean`. `uses_parameters` is false for plain data."""
        if unknown:
            raise QueryError(
                f"This question has no option {listing(unknown)}. Those that choose who is "
                "averaged over are `among`, `by`, `weights`, `target` and `cluster`."
            )
        if target not in ("population", "sample"):
            raise QueryError(f"`target` is 'population' or 'sample', not {target!r}.")
        self.abduction = abduction
        lone = len(abduction.units) == 1 or abduction.program.rows.interfere
        self.target = "sample" if lone and not abduction.simulated else target
        self.named: set[str] = set()  # the variables that define the group
        self.of_unknown_origin = False  # the group also rests on an array, which may be anything
        self._factors: list[TiledArray] = []
        self._splits: list[Split] = []
        self._notes: list[str] = []
        if abduction.undeclared and self.target == "population":
            self._notes.append(
                "This table is taken for a simple random sample. If it was sampled as the fitted "
                f"one was, pass `{abduction.undeclared}` with it."
            )
        self._inherit_weights()
        if among is not None:
            self.restrict(among)
        if weights is not None:
            self.weigh(self._further_weights(weights))
        if isinstance(by, Mapping):
            self._splits += [self._bins(name, bins) for name, bins in by.items()]
        elif by is not None:
            for key in by if isinstance(by, list | tuple) else [by]:
                self._splits.append(self._levels(key, "`by`", _MAX_LEVELS))
        asked = None
        if cluster is not None and not _is_name(cluster, abduction.evidence.design.cluster):
            # Clusters do not say who is in the group, so they are read on a copy.
            name, levels, codes = self.copy()._levels(cluster, "`cluster`", math.inf)
            asked = Clustering(name, codes, len(levels))
        self._clusterings = (
            clusters.chosen(abduction, asked) if asked else clusters.inherited(abduction)
        )
        if uses_parameters:
            self._notes.append(clusters.note_on_parameters(abduction, asked))

    def _inherit_weights(self) -> None:
        abduction = self.abduction
        if abduction.is_selected and self.target == "population":
            raise QueryError(
                f"These units were selected by {abduction.evidence.design.selected!r}, so their "
                "own values do not average to the population's. For these units, pass "
                "`target='sample'`. For the population, ask about a variable by name, or take the "
                "array from `fit.simulate()`, and average it in that world."
            )
        if abduction.evidence.weights is not None:
            self._factors.append(self._tiled(abduction.evidence.weights[None]))
        if abduction.selection_weights:
            self._factors.append(abduction.selection_weights)
        self._inherited = [*self._factors]

    def _further_weights(self, given: Any) -> TiledArray:
        evidence = self.abduction.evidence
        counted_twice = QueryError(
            f"The weights {evidence.design.weights!r} were declared with the table, and every "
            "average has them already. Leave `weights` out, or they would count twice."
        )
        if _is_name(given, evidence.design.weights):
            raise counted_twice
        weights = self._numbers(given, "`weights`")
        if evidence.weights is not None:
            first = weights.read(slice(0, 1), slice(0, len(evidence.units)))[0]
            if (first != first[0]).any() and torch.allclose(first / first.mean(), evidence.weights):
                raise counted_twice
        return weights

    def _tiled(self, values: Tensor | TiledArray) -> TiledArray:
        return TiledArray.of(values, units=self.abduction.units)

    def factual_history(self, name: str) -> TiledArray:
        """A scalar variable's factual values, over (draws or 1, units, periods)."""
        abduction, target = self.abduction, self.abduction.program.target(name)
        if target.dims != ("time",):
            raise QueryError(f"{name!r} does not have one value for each unit and period.")
        self.named |= {target.variable.name, *abduction.program.ends}
        return tiled_outputs.of_variables(
            partial(plan_for, abduction, ()), {name: target}, {}, ["value"]
        )[0]

    def _of_whole_history(self, name: str) -> Tensor:
        target = self.abduction.program.target(name)
        cells = self.abduction.evidence.values.get(target.variable.name)
        values = None if cells is None else constant_within(target.select(cells))
        if (
            values is None
            or values.dim() > 1
            or values.isnan().any()
            or not target.variable.is_given
        ):
            raise QueryError(
                f"{name!r} may change over time. Say when it is meant, as in "
                f"`among={{({name!r}, time): value}}` or `by=world[{name!r}].sel(time=...)`."
            )
        self.named.add(target.variable.name)
        return values[None]

    def _at_a_time(self, name: str, time: Any) -> TiledArray:
        (period,) = self.abduction.timeline.panel.positions([time], f"`among[{name!r}]`")
        return self.factual_history(name).map(lambda cells: cells[:, :, period], dims=(), coords={})

    def factual(self, name: str) -> Tensor | TiledArray:
        """A scalar variable's factual values over (draws or 1, units), tiled if large."""
        abduction = self.abduction
        try:
            target = abduction.program.target(name)
        except UnknownNameError as error:
            raise UnknownNameError(
                f"{error} To use a column that the model does not read, pass its values, as in "
                f"`by=table[{name!r}]`."
            ) from None
        v = target.variable
        if v.over_time:
            return self._of_whole_history(name)
        if target.as_rows_see_it().shape or not (v.per_unit or v.grouping):
            raise QueryError(f"{name!r} does not have one value for each unit.")
        self.named.add(v.name)
        is_stored = v.name in abduction.stored and not abduction.stored[v.name].isnan().any()
        if v.per_unit and is_stored:
            return target.select(abduction.stored[v.name])
        (tiled,) = tiled_outputs.of_variables(
            partial(plan_for, abduction, ()), {name: target}, {}, ["value"]
        )
        if is_stored and len(abduction.stored[v.name]) == 1:
            return tiled.read(slice(0, 1), slice(0, len(abduction.units)))[:1]
        return tiled if chunks.is_lazy(abduction) else tiled_outputs.array_of(abduction, tiled)

    def _aligned(self, value: Any, what: str) -> arrays.Aligned:
        if self.abduction.stand_ins:
            raise QueryError(
                f"{what} has a value for each selected unit, and none for those that were left "
                "out. Name a variable of the model instead, or pass `target='sample'` to ask about "
                "the selected units."
            )
        aligned = arrays.align(self.abduction, value, what)
        if aligned.extra:
            raise QueryError(
                f"{what} has the dimension {next(iter(aligned.extra))!r}; pick one value of it."
            )
        self.of_unknown_origin = True
        return aligned

    def _numbers(self, value: Any, what: str) -> TiledArray:
        if isinstance(value, str):
            return self._tiled(self.factual(value)).map(
                own_scale(self.abduction.program.target(value))
            )
        return self._aligned(value, what).tiled(what, self.abduction.units)

    def restrict(self, among: Any) -> None:
        if isinstance(among, str):
            raise QueryError(
                f"`among` is a mask or a dict such as {{'sex': 1}}, not {among!r}. "
                "'treated', 'untreated' and 'overlap' are for comparisons of two treatments."
            )
        if not isinstance(among, Mapping):
            self._factors.append(self._numbers(among, "`among`").map(_as_mask))
            return
        for key, value in among.items():
            is_timed = isinstance(key, tuple) and len(key) == 2 and self.abduction.by_row
            name = key[0] if is_timed else key
            wanted = selection_of(self.abduction.program.target(name), value, f"`among[{name!r}]`")
            values = self._at_a_time(*key) if is_timed else self._tiled(self.factual(name))
            self._factors.append(values.map(partial(is_among, wanted=wanted)))

    def weigh(self, weights: Tensor | TiledArray) -> None:
        self._factors.append(TiledArray.of(weights).map(_as_weights))

    def copy(self) -> "Population":
        other = copy.copy(self)
        other.named, other._factors, other._splits = (
            set(self.named),
            [*self._factors],
            [*self._splits],
        )
        return other

    def split(
        self, name: str, levels: Sequence[Any], codes: TiledArray, depends_on: str
    ) -> "Population":
        """A copy with one more subgroup dimension, from codes over (draws or 1, units)."""
        other = self.copy()
        other._splits.append(Split(name, np.array(levels), codes))
        other.named.add(self.abduction.program.target(depends_on).variable.name)
        return other

    def _bins(self, name: str, bins: Any) -> Split:
        """None keeps each value apart."""
        if bins is None:
            return self._levels(name, "`by`", _MAX_LEVELS)
        values, target = self.factual(name), self.abduction.program.target(name)
        if isinstance(values, TiledArray):  # its quantiles need all of it
            plan = plan_for(self.abduction, (), [Output(target.variable.name)])
            values = target.select(tiled_outputs.gather(plan)[0][0])
        weights = None
        if self._inherited:
            of_design = Averager(self.abduction, self._inherited, ())
            weights = of_design.fixed_weights(slice(0, 1), slice(0, len(self.abduction.units)))[0]
        return subgroups.by_bins(self.abduction, name, own_scale(target)(values), bins, weights)

    def _levels(self, key: Any, what: str, limit: float) -> Split:
        """The name of a grouping, its levels, and each unit's level over (draws or 1, units)."""
        order = None
        values: Any
        if isinstance(key, str):
            name, values = key, self.factual(key)
            if labels := self.abduction.program.target(key).labels:
                order = pd.Index(labels.levels)
        else:
            name = str(getattr(key, "name", None) or f"group_{len(self._splits)}")
            aligned = self._aligned(key, what)
            values = aligned.tiled(what) if aligned.is_lazy else aligned.values
            if isinstance(getattr(key, "dtype", None), pd.CategoricalDtype):
                order = key.dtype.categories
                values = order.get_indexer(aligned.values.ravel()).reshape(aligned.values.shape)
                values = np.where(values < 0, np.nan, values)
            elif "categories" in getattr(key, "attrs", {}) and aligned.values.dtype.kind != "b":
                order = pd.Index(key.attrs["categories"])
            elif aligned.is_lazy and aligned.values.dtype.kind == "b":
                order = pd.Index([False, True])
        return subgroups.by_values(self.abduction, name, values, order, what, limit)

    @property
    def _without_bootstrap(self) -> Averager:
        return Averager(self.abduction, self._factors, self._splits)

    def _averager(self) -> Averager:
        """It has no bootstrap if the average is of just these units, or of fresh ones each draw."""
        abduction, plain = self.abduction, self._without_bootstrap
        if self.target == "sample" or (abduction.simulated and not abduction.stand_ins):
            return plain
        clusterings = []
        if self._clusterings:
            first = slice(0, 1), slice(0, len(abduction.units))
            members, codes = plain.fixed_weights(*first)[0] > 0, plain.subgroup_codes(*first)[0]
            for clustering in self._clusterings:
                applied, note = clusters.as_sampled(abduction, clustering, codes, members)
                clusterings.append(applied)
                self._notes.append(note)
        return replace(plain, bootstrap=Bootstrap(abduction, clusterings))

    def averages(self, *quantities: TiledArray) -> list[Tensor]:
        """See `Averager.means`. Over time, each is of the units that have a value then."""
        if not (self.abduction.by_row and any("time" in q.dims for q in quantities)):
            return self._averager().means(*quantities)
        pairs = self._averager().means(*(quantity.map(_with_presence) for quantity in quantities))
        return [pair[..., 0] / pair[..., 1] for pair in pairs]

    def quantiles(self, quantity: TiledArray, shares: Tensor) -> Tensor:
        """See `Averager.quantiles`."""
        return self._averager().quantiles(quantity, shares)

    def typical_weights(self) -> Tensor:
        """The weights apart from the bootstrap's, in the first few draws, over (draws, units)."""
        total, n = self.abduction.size
        return self._without_bootstrap.fixed_weights(slice(0, min(20, total)), slice(0, n))

    def subgroups(self) -> Iterator[tuple[str, int, np.ndarray]]:
        """Each subgroup that has any units: its name, its place among them all, and its mask."""
        everyone = slice(0, len(self.abduction.units))
        some = slice(0, min(self.abduction.size[0], 200))
        tiles = (codes.read(some, everyone) for _, _, codes in self._splits)
        if any((codes != codes[0]).any() for codes in tiles):
            raise QueryError("`by` must be observed for every unit here.")
        codes = self._without_bootstrap.subgroup_codes(slice(0, 1), everyone)[0].cpu().numpy()
        labels = ([f"{name} = {level}" for level in levels] for name, levels, _ in self._splits)
        for place, parts in enumerate(itertools.product(*labels)):
            if parts and (codes == place).any():
                yield ", ".join(parts), place, codes == place

    def means_of(self, name: str, *values: Tensor | TiledArray) -> list[xr.DataArray]:
        """Average some quantities over the units, in each draw and in one pass.

        Parameters
        ----------
        name
            What is being averaged, for the results' names and for messages.
        *values
            Arrays over (draws or 1, units). A unit whose value is NaN makes the average an error.

        Returns
        -------
        list of xarray.DataArray
            One for each, over `(chain, draw)` and any subgroups.
        """
        quantities = [TiledArray.of(quantity).map(Tensor.double, name=name) for quantity in values]
        return list(map(self.label, self.averages(*quantities), quantities))

    def label(self, means: Tensor, quantity: TiledArray) -> xr.DataArray:
        levels = {name: of_split for name, of_split, _ in self._splits}
        dims = (*levels, *quantity.dims)
        if len(set(dims)) < len(self._splits) + len(quantity.dims):
            raise QueryError(
                f"Two dimensions of the result would share a name: {dims}. Rename one."
            )
        name = f"mean {quantity.name}" if quantity.name in dims else quantity.name
        attrs = {"target": self.target}
        coords = {**levels, **quantity.coords}
        result = arrays.labelled(self.abduction, means, name, dims, coords, attrs)
        return arrays.add_note(result, *self._notes)


def _is_name(given: Any, name: str | None) -> bool:
    return isinstance(given, str) and given == name


def _with_presence(cells: Tensor) -> Tensor:
    """Along a new last axis: each value or else 0, and whether there is one."""
    is_absent = cells.isnan()
    return torch.stack([cells.masked_fill(is_absent, 0), ~is_absent], -1)


def _as_mask(values: Tensor) -> Tensor:
    if ((values != 0) & (values != 1)).any():
        raise QueryError("`among` must be True or False for every unit.")
    return values


def _as_weights(values: Tensor) -> Tensor:
    if not ((values >= 0) & values.isfinite()).all():
        raise QueryError("`weights` must be finite and not negative for every unit.")
    return values
