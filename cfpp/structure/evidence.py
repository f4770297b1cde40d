"""The evidence on a program's variables, and the values that a variable cannot take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.data.derived.unread import UnreadColumns
from cfpp.data.design import SIMPLE_RANDOM, Design
from cfpp.data.units import Units
from cfpp.errors import CfppError, DataError
from cfpp.structure import validity
from cfpp.structure.operators import Place
from cfpp.structure.timeline import Timeline
from cfpp.structure.variables import Program, Target, Variable, padded


@dataclass(frozen=True)
class Evidence:
    """Arrays over (rows, ...) for a unit's variables, and over (...) for shared ones."""

    units: Units
    values: Mapping[str, Tensor]  # NaN where a cell is not known exactly
    bounds: Mapping[str, Tensor] = field(default_factory=dict)  # see `Numbers.bounds`
    # The rest of the table, as far as it helps to find derived columns.
    keys: Sequence[np.ndarray] = ()  # see `Table.keys`
    unread: UnreadColumns = field(default_factory=UnreadColumns)
    unused_labels: Mapping[str, pd.Categorical] = field(default_factory=dict)  # see `Table`
    # How the rows were sampled. Counts show in `units`, and a selection site in `values`.
    design: Design = SIMPLE_RANDOM
    weights: Tensor | None = None  # with a mean of 1
    clusters: Tensor | None = None  # codes from 0, with none left out
    timeline: Timeline | None = None  # if the rows are periods of a long table

    def given_rows(self, name: str) -> Tensor | None:
        """The first rows of a long table, in which a site is taken as given for want of a lag."""
        if self.timeline is None or name not in self.timeline.given:
            return None
        return self.timeline.given[name][self.timeline.units, self.timeline.periods]

    @property
    def has_hidden_lags(self) -> bool:
        """Whether some rows read unknowns of earlier rows."""
        return bool(self.timeline and self.timeline.hidden_lags)

    def repeated(self, program: Program, counts: np.ndarray | int) -> "Evidence":
        """With each row as many times as its count."""
        units = self.units.repeated(counts)
        counts = np.broadcast_to(counts, len(self.units))
        rows = np.arange(len(self.units)).repeat(counts)

        def taken(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {k: a[rows] if program.variables[k].per_unit else a for k, a in arrays.items()}

        weights, clusters = self.weights, self.clusters
        if weights is not None:
            weights = weights[rows] / weights[rows].mean()
        if clusters is not None:
            clusters = clusters[rows].unique(return_inverse=True)[1]
        return replace(
            self,
            units=units,
            values=taken(self.values),
            bounds=taken(self.bounds),
            keys=[key[rows] for key in self.keys],
            unread=self.unread.moved(np.where(counts > 0, counts.cumsum() - counts, -1)),
            unused_labels={name: levels[rows] for name, levels in self.unused_labels.items()},
            weights=weights,
            clusters=clusters,
        )

    def of_arguments(self, program: Program) -> "Evidence":
        """The same units, sampled in the same way, with nothing known but their arguments."""
        given = {k: a for k, a in self.values.items() if program.variables[k].is_given}
        timeline = self.timeline and replace(self.timeline, needed_later={}, hidden_lags={})
        for name, cells in self.values.items():
            if (rows := self.given_rows(name)) is not None:
                given[name] = torch.where(padded(rows, cells.dim()), cells, torch.nan)
        sampling = {"design": self.design, "weights": self.weights, "clusters": self.clusters}
        return Evidence(self.units, given, timeline=timeline, **sampling)  # type: ignore[arg-type]

    def selection_site(self, program: Program) -> Variable:
        """For a table whose design has `selected`."""
        assert self.design.selected
        return program.target(self.design.selected).variable

    def lookups_of(self, program: Program, v: Variable) -> Tensor | None:
        """The part of a shared site that each row looks up, if the table says that of every row."""
        if v.looked_up_by is None:
            return None
        argument, offset = v.looked_up_by
        cells = self.values.get(program.carried[argument].name)
        return None if cells is None or cells.isnan().any() else cells.long() - offset

    def group_weights(self, program: Program, v: Variable) -> Tensor | None:
        """For each part of a site that rows look up: the mean weight of those rows, or else 1."""
        codes = self.lookups_of(program, v)
        if codes is None or not self.design.needs_sandwich:
            return None
        ones = torch.ones(v.shape[0], dtype=torch.float64)
        if self.weights is None:
            return ones
        means = ones.scatter_reduce(0, codes, self.weights, "mean", include_self=False)
        return torch.where(means > 0, means, ones)

    def group_codes(self, program: Program, grouping: str) -> Tensor | None:
        """Each row's group, if the table says. A unit's history has one if it never changes."""
        codes = self.values.get(program.carried[grouping].name)
        if codes is not None and program.is_long:
            codes = constant_within(codes)
        return None if codes is None else codes.long()

    @cached_property
    def findings(self) -> dict[Any, Any]:
        """The results of costly searches of these values, so that each is made only once."""
        return {}

    def equals(self, other: "Evidence") -> bool:
        def same(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> bool:
            return a.keys() == b.keys() and all(
                a[k].shape == b[k].shape and torch.allclose(a[k], b[k], 0, 0, True) for k in a
            )

        return self is other or (
            same(self.values, other.values) and same(self.bounds, other.bounds)
        )


def constant_within(cells: Tensor) -> Tensor | None:
    """The one value along the second axis, if those that are known never differ along it."""
    low = cells.nan_to_num(torch.inf, torch.inf, -torch.inf).amin(1)
    high = cells.nan_to_num(-torch.inf, torch.inf, -torch.inf).amax(1)
    return None if (low < high).any() else torch.where(low == high, low, torch.nan)


def is_nested(inner: Tensor, outer: Tensor) -> bool:
    """Whether units that share an `inner` code always share an `outer` one."""
    some_outer = torch.zeros(int(inner.max()) + 1, dtype=outer.dtype).index_put((inner,), outer)
    return torch.equal(some_outer[inner], outer)


def bad_index(place: Place) -> str:
    """A message in which `{name}` and `{where}` are still to be filled in."""
    return (
        "The mechanism of {name} computes an index that is negative or too large {where}, at "
        f"{place}. Keep to the range that the model was written for, or say what is meant outside "
        "it: `index.clamp(0, len(table) - 1)`, or to wrap around, `index % len(table)`."
    )


def check_values(
    target: Target, values: Tensor, what: str, units: Units | None, error: type[CfppError]
) -> None:
    """Refuse what a variable cannot be. `units` names the first axis; NaN cells are skipped."""

    def refuse(bad: Tensor, rule: str) -> None:
        if bad.any():
            first = values[bad][0].tolist()
            shown = f"{first:g}" if isinstance(first, float) else first
            where = f" {units.where(bad)}" if units else ""
            raise error(f"{what} is {shown}{where}, but {rule}")

    advice = " Correct it, or leave the cell empty." if error is DataError else ""
    refuse(values.isinf(), f"must be finite.{advice}")
    for bad, rule in violations(target, values):
        known = ~values.isnan()
        refuse(bad & (known if known.dim() == bad.dim() else known.all(-1)), rule)


def violations(target: Target, values: Tensor) -> list[tuple[Tensor, str]]:
    """Each rule on a variable's values, with the cells that break it."""
    v, rules = target.variable, []
    whole = target.column is None
    if v.support is not None and not v.masked and (whole or v.support.event_dim == 0):
        rule = f"the support of {v.name!r} ({v.family}) is {validity.describe(v.support)}."
        if v.support.event_dim < 2 and v.kind == "sample":
            rules.append((~validity.in_support(v.support, values), rule))
    if v.example.dtype == torch.bool:
        rules.append(((values != 0) & (values != 1), "the model uses it as True or False."))
    elif not v.example.is_floating_point() and v.kind != "sample":
        rules.append((values % 1 != 0, "the model needs a whole number."))
    for column, (offset, size) in v.lookups.items():
        if whole or column == target.column:
            bad = (values < offset) | (values >= offset + size) | (values % 1 != 0)
            if whole and column is not None:
                bad = bad & (torch.arange(values.shape[-1]) == column)
            rules.append(
                (bad, f"the model uses it as an index from {offset} to {offset + size - 1}.")
            )
    return rules


IMPOSSIBLE = (
    "The evidence is impossible: the model cannot give {name} its value {where}, or the value is "
    "too far in the tail of its distribution to be placed. Check the data, or widen the model."
)
