"""How the rows of a long table's evidence follow one another."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import torch
from torch import Tensor

from cfpp.data.panel import Panel


@dataclass(frozen=True, eq=False)
class Timeline:
    """The unit and period of each row of some evidence, and what ties the rows together.

    The rows run unit by unit, each from its first period to its last row, with none skipped.

    Attributes
    ----------
    units, periods
        For each row, positions in the `panel`.
    arguments
        Over (units, periods, ...): also in the periods without a row, unless they are NaN there.
    given
        For each site that lacks a lag in a unit's first periods, a mask of those, over (units,
        periods). It has no mechanism there.
    needed_later
        For each variable, the rows in which it is not known, and in which a later row needs it.
    hidden_lags
        For each lag, by its argument, the rows that need such a value.
    """

    panel: Panel
    units: Tensor
    periods: Tensor
    arguments: Mapping[str, Tensor]
    given: Mapping[str, Tensor] = field(default_factory=dict)
    needed_later: Mapping[str, Tensor] = field(default_factory=dict)
    hidden_lags: Mapping[str, Tensor] = field(default_factory=dict)

    def take(self, rows: Tensor) -> "Timeline":
        def taken(masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: mask[rows] for name, mask in masks.items()}

        return replace(
            self,
            units=self.units[rows],
            periods=self.periods[rows],
            needed_later=taken(self.needed_later),
            hidden_lags=taken(self.hidden_lags),
        )

    @cached_property
    def first_rows(self) -> Tensor:
        """Where each unit's rows start, and last where the rows end."""
        return torch.searchsorted(self.units, torch.arange(len(self.panel.units) + 1))

    def rows_of(self, units: slice) -> slice:
        return slice(int(self.first_rows[units.start]), int(self.first_rows[units.stop]))

    def as_histories(self, by_row: Tensor, fill: float | bool = torch.nan) -> Tensor:
        """From an array over (rows, ...) to one over (units, periods, ...)."""
        dense = by_row.new_full((*self.panel.shape, *by_row.shape[1:]), fill)
        return dense.index_put_((self.units, self.periods), by_row)
