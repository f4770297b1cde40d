"""From the cells of a long table's rows, to evidence with each unit's periods and their lags.

Arrays here are over (units, periods, ...), until the last step makes rows of them.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import reduce

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.data.panel import Panel
from cfpp.data.units import Units
from cfpp.errors import DataError, ModelError
from cfpp.handlers.lags import Lag
from cfpp.runtime.from_data import equations_of_data, settle
from cfpp.structure.evidence import Evidence, constant_within
from cfpp.structure.operators import closure
from cfpp.structure.timeline import Timeline
from cfpp.structure.variables import Program, Variable, padded


def in_periods(mask: Tensor) -> Tensor:
    """Whether a mask over (units, periods, ...) holds anywhere in a unit's period."""
    return mask.reshape(*mask.shape[:2], -1).any(2)


def shifted(array: Tensor, steps: int, fill: float | bool) -> Tensor:
    """What each period had this many `steps` earlier."""
    before = torch.full_like(array[:, :steps], fill)
    return torch.cat([before, array[:, :-steps]], 1)


def _by_constancy(cells: Tensor, reference: Tensor) -> Tensor:
    """One column, filled along the axis within which both it and the `reference` are constant."""
    for axis in (1, 0):
        # One row of a unit, or one unit in a period, would show nothing of what is constant.
        has_repeats = (~reference.isnan()).sum(axis).max() > 1
        if has_repeats and constant_within(reference.movedim(axis, 1)) is not None:
            constants = constant_within(cells.movedim(axis, 1))
            if constants is not None:
                return torch.where(cells.isnan(), constants.unsqueeze(axis), cells)
    return cells


def _extended(cells: Tensor, v: Variable, panel: Panel, fitted: Timeline | None) -> Tensor:
    """An argument in the periods without a row, if it follows from the unit or from the period."""
    if v.columns == (panel.timing.time,):
        numbers = panel.grid.numbers_of(panel.periods)
        if labels := v.labels.get(None):
            numbers = np.array([labels.code(number) for number in numbers.tolist()], dtype=float)
        return torch.from_numpy(numbers).expand(panel.shape)
    if not cells.isnan().any():
        return cells
    reference = fitted.arguments.get(v.name, cells) if fitted else cells
    columns = (array.reshape(*array.shape[:2], -1).unbind(2) for array in (cells, reference))
    return torch.stack(list(map(_by_constancy, *columns)), 2).reshape(cells.shape)


def unknown_argument(name: str, where: str, way_round: str = "") -> str:
    return (
        f"The argument {name!r} is needed {where}, where the table has no value of it, and it is "
        "not constant within the unit or within the period. Add a row that has it; give it a "
        "mechanism, as a `pyro.sample` site or a formula; or compute it in the model from the "
        f"time.{way_round}"
    )


def _end_in_words(end: Variable) -> str:
    if labels := end.labels.get(None):
        return f"{labels.levels[-1]!r} in {end.name!r} (if that is not the end, recode it as 0/1)"
    return f"1 in {end.name!r}"


class _Histories:
    """The cells of a long table, and what the model's ends and lags make of them."""

    def __init__(
        self,
        program: Program,
        panel: Panel,
        by_row: Evidence,
        rows: np.ndarray,
        fitted: Timeline | None,
    ) -> None:
        """See `evidence_over_time`."""
        self.program, self.panel = program, panel
        place = torch.from_numpy(panel.row_units[rows]), torch.from_numpy(panel.row_periods[rows])

        def spread(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {
                name: cells.new_full((*panel.shape, *cells.shape[1:]), torch.nan).index_put_(
                    place, cells
                )
                for name, cells in arrays.items()
                if program.variables[name].per_unit
            }

        self.values, self.bounds = spread(by_row.values), spread(by_row.bounds)
        self.since_start = panel.since_start()
        self.in_span = (self.since_start >= 0) & ~panel.is_after_last_row()
        self.nowhere = torch.zeros(panel.shape, dtype=torch.bool)
        in_order = sorted(program.variables.values(), key=lambda v: program.order[v.name])
        self.sites = [v for v in in_order if v.is_site and v.per_unit]
        self.arguments = [v.name for v in in_order if not v.is_site and v.name in self.values]
        for name in self.arguments:
            self.values[name] = _extended(self.values[name], program.variables[name], panel, fitted)
        self.needed_later = {v.name: self.nowhere.clone() for v in program.lagged.values()}
        self.given: dict[str, Tensor] = {}
        self.derived: dict[str, Tensor] = {}  # the equations that the data settles

    def _any(self, masks: Iterable[Tensor]) -> Tensor:
        return reduce(torch.logical_or, masks, self.nowhere)

    def _seen(self, name: str) -> Tensor:
        arrays = (of_kind[name] for of_kind in (self.values, self.bounds) if name in of_kind)
        return self._any(in_periods(~array.isnan()) for array in arrays)

    def _lacks(self, name: str) -> Tensor:
        cells = self.derived.get(name, self.values.get(name))
        return ~self.nowhere if cells is None else in_periods(cells.isnan())

    def _has_past(self, lag: Lag) -> Tensor:
        return self.since_start >= lag.steps

    def apply_ends(self) -> None:
        """Refuse what comes after an end, and note that no end came before what was seen."""
        names = [v.name for v in self.program.variables.values() if v in self.sites]
        happened = {end: self.values[end] == 1 for end in self.program.ends if end in self.values}
        self._refuse_later_periods(names, happened)
        self._refuse_later_sites(names, happened)
        self._fill_in_survival(names)

    def _refuse_later_periods(self, names: list[str], happened: Mapping[str, Tensor]) -> None:
        earlier = shifted(self._any(happened.values()).cumsum(1) > 0, 1, False)
        if (is_late := earlier & self._any(map(self._seen, names))).any():
            variables = (self.program.variables[end] for end in self.program.ends)
            ends = " or ".join(map(_end_in_words, variables))
            raise DataError(
                f"A unit has values after its end, {self.panel.where(is_late)}. `ends` says that "
                f"nothing follows the first {ends}. Drop those rows, or if the event can recur, "
                "leave it out of `ends`."
            )

    def _refuse_later_sites(self, names: list[str], happened: Mapping[str, Tensor]) -> None:
        """Refuse a value in the period of an end, at a site that follows that end in the model."""
        ends, has_ended = self.program.ends, self.nowhere
        for name in names:
            if name in ends and name in self.values:  # a later end's 0 only says that it is absent
                is_idle = has_ended & (self.values[name] == 0)
                self.values[name] = self.values[name].masked_fill(is_idle, torch.nan)
            if (is_late := has_ended & self._seen(name)).any():
                raise DataError(
                    f"{name!r} has a value {self.panel.where(is_late)}, although an end comes "
                    "before it in that period. If it happened first, put its site or formula "
                    "before that end. Otherwise leave those cells empty."
                )
            has_ended = has_ended | happened.get(name, self.nowhere)

    def _fill_in_survival(self, names: list[str]) -> None:
        """An end is 0 wherever something that comes after it was seen."""
        seen = self._any(map(self._seen, names))
        goes_on = shifted(seen.flip(1).cumsum(1) > 0, 1, False).flip(1)
        for name in reversed(names):
            if name in self.program.ends:
                cells = self.values.get(name, torch.full(self.panel.shape, torch.nan).double())
                survived = goes_on & (self.since_start >= 0)
                self.values[name] = cells.masked_fill(survived, 0.0)
            goes_on = goes_on | self._seen(name)

    def _reads_own_past(self, v: Variable) -> bool:
        """Whether an equation comes back to itself through equations alone."""
        variables = self.program.variables
        sources = {lag.argument: [x.name] for lag, x in self.program.lagged.items()}

        def inputs(name: str) -> Collection[str]:
            is_equation = variables[name].kind == "deterministic"
            return variables[name].parents if is_equation else sources.get(name, ())

        return v.name in closure(v.parents, inputs)

    def _spread_undefined(self, undefined: dict[str, Tensor]) -> None:
        """Carry the cells that have no value one lag further, and through the sites."""
        for lag, v in self.program.lagged.items():
            inherited = shifted(undefined.get(v.name, self.nowhere), lag.steps, False)
            is_too_early = (self.since_start >= 0) & ~self._has_past(lag)
            undefined[lag.argument] = inherited if lag.has_initial else inherited | is_too_early
        for v in self.sites:
            cells = self._any(undefined[name] for name in v.parents if name in undefined)
            if cells.any():
                self.given[v.name] = cells
            if v.kind == "deterministic":
                undefined[v.name] = cells & self._lacks(v.name)
                if undefined[v.name].any() and self._reads_own_past(v):
                    raise ModelError(
                        f"{v.name!r} reads its own past, and has no value to start from. Give "
                        f"its lag one, as in `cfpp.lag({v.name!r}, initial=0)`."
                    )

    def find_given(self) -> None:
        """Find the first rows in which a site is taken as given.

        They are those in which it reads a lag that has no value yet, either directly or through an
        equation whose own value is not in the table.
        """
        undefined: dict[str, Tensor] = {}
        before, count = -1, 0
        while count != before:  # until no more cells are found
            self._spread_undefined(undefined)
            before, count = count, sum(int(mask.sum()) for mask in undefined.values())
        ends = (end for end in self.program.ends if end in self.values)
        is_over = self._any(self.values[end] == 1 for end in ends).cumsum(1) > 0
        for v in (v for v in self.sites if v.kind == "sample" and v.name in self.given):
            if (is_empty := self.given[v.name] & self._lacks(v.name) & ~is_over).any():
                raise DataError(
                    f"{v.name!r} reads a lag that has no `initial`, so it is taken as given at the "
                    f"start, but it has no exact value {self.panel.where(is_empty)}. Give the lag "
                    "a value before the first row, as in `lag(..., initial=0)`, or fill those in."
                )

    def _lagged(self, lag: Lag, periods: slice) -> Tensor:
        """A lag's argument in some periods. It is NaN where the earlier value is not known."""
        v = self.program.lagged[lag]
        earlier = self.derived.get(v.name, self.values.get(v.name))
        filler = self.program.variables[lag.argument].example.double()
        has_past = self.since_start[:, periods] >= lag.steps
        if earlier is not None:
            earlier = earlier[
                :, (torch.arange(self.panel.shape[1])[periods] - lag.steps).clamp(min=0)
            ]
        has_past = padded(has_past, 2 + len(v.shape))
        return torch.where(has_past, torch.nan if earlier is None else earlier, filler)

    def derive_equations(self) -> None:
        """Step through the periods, for running totals and the like that a lag reads."""
        program = self.program
        equations = equations_of_data(program, [v.name for v in program.lagged.values()])
        for v in (program.variables[name] for name in equations):
            blank = torch.full((*self.panel.shape, *v.shape), torch.nan, dtype=torch.float64)
            self.derived[v.name] = self.values.get(v.name, blank).clone()
        for t in range(self.panel.shape[1] if equations else 0):
            cells = {name: array[:, t] for name, array in self.values.items()}
            for lag in program.lagged:
                cells[lag.argument] = self._lagged(lag, slice(t, t + 1))[:, 0]
                cells[lag.has_past] = (self.since_start[:, t] >= lag.steps).double()
            settled = settle(program, cells, equations).cells
            for name in equations:
                self.derived[name][:, t] = settled[name]

    def find_needs(self) -> dict[str, Tensor]:
        """For each variable and lag, the cells on which something observed depends.

        It works back from the last period, as a need passes through a lag to an earlier one.
        """
        program = self.program
        needs = {k: self.nowhere.clone() for k, v in program.variables.items() if v.per_unit}
        seen = {
            v.name: self.in_span if v.kind == "factor" else self._seen(v.name) for v in self.sites
        }
        lacks = {v.name: self._lacks(v.name) for v in (*self.sites, *program.lagged.values())}
        # Without a gap in a lagged variable no need passes back, so one step takes all the periods.
        has_gaps = any((lacks[name] & self.in_span).any() for name in self.needed_later)
        periods = reversed(range(self.panel.shape[1])) if has_gaps else [slice(None)]
        for t in periods:
            for v in reversed(self.sites):
                runs = seen[v.name][:, t] | needs[v.name][:, t]
                runs = runs & ~self.given[v.name][:, t] if v.name in self.given else runs
                for parent in v.parents & needs.keys():
                    needs[parent][:, t] |= runs
            for lag, v in program.lagged.items():
                if isinstance(t, int) and t >= lag.steps:
                    then = t - lag.steps
                    is_read = needs[lag.argument][:, t] & (self.since_start[:, then] >= 0)
                    self.needed_later[v.name][:, then] |= is_read & lacks[v.name][:, then]
                    needs[v.name][:, then] |= self.needed_later[v.name][:, then]
        return needs

    def as_rows(self, order: np.ndarray, units: Units) -> Evidence:
        """The evidence of the `units`, each of which has the history at its place in `order`."""
        program, needs = self.program, self.find_needs()
        unit, period = self.in_span[order].nonzero(as_tuple=True)
        place = torch.from_numpy(order)[unit], period
        values = {name: array[place] for name, array in self.values.items()}
        hidden_lags = {}
        for lag in program.lagged:
            cells, filler = self._lagged(lag, slice(None)), program.variables[lag.argument].example
            values[lag.argument] = torch.where(cells.isnan(), filler.double(), cells)[place]
            values[lag.has_past] = self._has_past(lag).double()[place]
            hidden_lags[lag.argument] = in_periods(cells.isnan()) & needs[lag.argument]
        for name in self.arguments:
            if (is_lacking := needs[name] & self._lacks(name)).any():
                raise DataError(unknown_argument(name, self.panel.where(is_lacking)))
            filler = program.variables[name].example.double()
            values[name] = torch.where(values[name].isnan(), filler, values[name])

        def by_row(masks: Mapping[str, Tensor]) -> dict[str, Tensor]:
            return {name: mask[place] for name, mask in masks.items() if mask[place].any()}

        panel = self.panel if units is self.panel.units else self.panel.repeated(order, units)
        given = {name: mask[order] for name, mask in self.given.items()}
        arguments = {name: self.values[name][order] for name in self.arguments}
        timeline = Timeline(
            panel, unit, period, arguments, given, by_row(self.needed_later), by_row(hidden_lags)
        )
        bounds = {name: array[place] for name, array in self.bounds.items()}
        return Evidence(_row_labels(self.panel, *place), values, bounds, timeline=timeline)


def _row_labels(panel: Panel, units: Tensor, periods: Tensor) -> Units:
    if panel.units.single:
        return Units(panel.times[periods.numpy()], noun="period")
    levels, codes = [panel.units.index, panel.times], [units.numpy(), periods.numpy()]
    return Units(pd.MultiIndex(levels, codes, names=panel.timing.columns, verify_integrity=False))


def _of_units(panel: Panel, rows: np.ndarray, by_row: np.ndarray, what: str) -> np.ndarray:
    """A sampling keyword's value for each unit."""
    by_unit = pd.Series(by_row).groupby(panel.row_units[rows])
    low, high = (end.reindex(range(len(panel.units))) for end in (by_unit.min(), by_unit.max()))
    if (differs := (low != high).to_numpy()).any():
        raise DataError(
            f"{what} must be the same in all the rows of a unit, as whole units are sampled, but "
            f"it differs {panel.units.where(differs)}. Give each unit its value at the start."
        )
    return low.to_numpy(copy=True)


def evidence_over_time(
    program: Program,
    panel: Panel,
    by_row: Evidence,
    rows: np.ndarray,
    counts: np.ndarray | None,
    fitted: Timeline | None,
) -> Evidence:
    """The evidence on every period of each unit's span, from that on these `rows` of its table.

    Any table that was `fitted` shows which arguments are constant. Where an argument or a lag is
    not known, the result has a filler.
    """
    histories, design = _Histories(program, panel, by_row, rows, fitted), by_row.design
    if program.ends:
        histories.apply_ends()
    histories.find_given()
    histories.derive_equations()
    units, order = panel.units, np.arange(len(panel.units))
    if counts is not None:
        counts = _of_units(panel, rows, counts, f"`counts={design.counts!r}`")
        units, order = units.repeated(counts), order.repeat(counts)
    evidence = histories.as_rows(order, units)
    timeline, weights, clusters = evidence.timeline, None, None
    assert timeline
    if by_row.weights is not None:
        of_units = _of_units(panel, rows, by_row.weights.numpy(), f"`weights={design.weights!r}`")
        weights, clusters = torch.from_numpy(of_units[order])[timeline.units], timeline.units
        weights = weights / weights.mean()
    if by_row.clusters is not None:
        codes = _of_units(panel, rows, by_row.clusters.numpy(), f"`cluster={design.cluster!r}`")
        clusters = torch.from_numpy(np.unique(codes[order], return_inverse=True)[1])[timeline.units]
    row_units = panel.row_units[rows]
    first_copies = np.searchsorted(order, np.arange(len(panel.units)))
    places = timeline.first_rows.numpy()[first_copies[row_units]]
    places = places + panel.row_periods[rows] - panel.spans[0][row_units]
    shared = {k: cells for k, cells in by_row.values.items() if not program.variables[k].per_unit}
    return replace(
        evidence,
        values={**evidence.values, **shared},
        keys=[timeline.units.int().numpy(), timeline.periods.int().numpy()],
        unread=by_row.unread.moved(np.where(np.isin(row_units, order), places, -1)),
        design=design,
        weights=weights,
        clusters=clusters,
    )
