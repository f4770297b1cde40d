"""From an abduction of a long table's rows, to one of its units' whole histories.

Inference works on rows. Everything that labels or averages works on units, whose variables then
have time as their first axis.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cfpp.structure.evidence import Evidence
from cfpp.structure.timeline import Timeline
from cfpp.structure.variables import Program, Variable
from cfpp.worlds import arrays
from cfpp.worlds.abduction import Abduction


def _program_of_histories(period: Program, times: pd.Index) -> Program:
    sources = {lag.argument: v.name for lag, v in period.lagged.items()}

    def as_history(v: Variable) -> Variable:
        if not v.per_unit:
            return v
        parents = frozenset(sources.get(name, name) for name in v.parents)
        return replace(
            v,
            example=v.example.expand(len(times), *v.shape),
            axis=0,
            dims=("time", *v.dims),
            parents=parents.difference(period.spec.lag_arguments),
            noise_shape=(len(times), *v.noise_shape),
            over_time=True,
        )

    own = (v for name, v in period.variables.items() if name not in period.spec.lag_arguments)
    variables = {v.name: as_history(v) for v in own}
    return replace(
        period, variables=variables, coords={**period.coords, "time": times}, of_one_period=period
    )


def evidence_of_histories(period: Program, by_row: Evidence) -> Evidence:
    """Cached, as it is as large as the table."""
    timeline, variables = by_row.timeline, period.variables
    assert timeline

    def as_histories(by_name: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {
            name: timeline.as_histories(cells) if variables[name].per_unit else cells
            for name, cells in by_name.items()
            if name not in (*period.spec.lag_arguments, *timeline.arguments)
        }

    if "histories" not in by_row.findings:
        firsts = timeline.first_rows[:-1]
        weights = None if by_row.weights is None else by_row.weights[firsts]
        by_row.findings["histories"] = Evidence(
            timeline.panel.units,
            {**timeline.arguments, **as_histories(by_row.values)},
            as_histories(by_row.bounds),
            design=by_row.design,
            weights=None if weights is None else weights / weights.mean(),
            clusters=by_row.clusters[firsts] if by_row.design.cluster else None,  # type: ignore[index]
        )
    return by_row.findings["histories"]


@dataclass
class _HiddenHistories:
    """The hidden cells of the rows, laid out over (units, periods, ...)."""

    by_row: Abduction
    timeline: Timeline
    cells: Mapping[str, Tensor]

    def fill(self, abduction: Abduction, draws: slice, rows: slice) -> Mapping[str, Tensor]:
        assert self.by_row.hidden
        timeline, own = self.timeline, self.timeline.rows_of(rows)
        shape = rows.stop - rows.start, timeline.panel.shape[1]
        histories = {}
        for name, cells in self.by_row.hidden.fill(self.by_row, draws, own).items():
            histories[name] = cells.new_zeros(len(cells), *shape, *cells.shape[2:])
            histories[name][:, timeline.units[own] - rows.start, timeline.periods[own]] = cells
        return histories


def _routes_of_units(routes: pd.DataFrame, timeline: Timeline) -> pd.DataFrame:
    """For each unit, the record of its row that was the hardest to abduct."""
    hardness = torch.tensor((routes["route"] != "closed form").to_numpy(int))
    hardness += torch.tensor((~routes["route"].isin(["closed form", "enumeration"])).to_numpy(int))
    order = (3 * timeline.units - hardness).argsort(stable=True)
    return routes.iloc[order[timeline.first_rows[:-1]].numpy()].set_axis(timeline.panel.units.index)


def of_histories(by_row: Abduction) -> Abduction:
    period, timeline = by_row.program, by_row.evidence.timeline
    assert timeline
    hidden = None
    if by_row.hidden:
        cells = {k: timeline.as_histories(mask, False) for k, mask in by_row.hidden.cells.items()}
        hidden = _HiddenHistories(by_row, timeline, cells)
    return replace(
        by_row,
        program=_program_of_histories(period, timeline.panel.times),
        evidence=evidence_of_histories(period, by_row.evidence),
        fitted=by_row.fitted and evidence_of_histories(period, by_row.fitted),
        source_table=None,
        hidden=hidden,
        routes=None if by_row.routes is None else _routes_of_units(by_row.routes, timeline),
        by_row=by_row,
    )


def as_long_table(abduction: Abduction, histories: Mapping[Variable, Tensor]) -> pd.DataFrame:
    """From arrays over (draws, units, periods, ...), a row for each period in which a unit is."""
    panel, period = abduction.timeline.panel, abduction.program.of_one_period
    assert period
    has_value = [
        ~cells.isnan().reshape(*cells.shape[:3], -1).all(3) for cells in histories.values()
    ]
    place = torch.stack(has_value).any(0).nonzero(as_tuple=True)
    columns: dict[str, Any] = {}
    for v, cells in histories.items():
        columns |= arrays.columns(period.variables[v.name], cells[place][None])
    keys = {panel.timing.unit: panel.units.index[place[1].numpy()]} if panel.timing.unit else {}
    keys[panel.timing.time] = panel.times[place[2].numpy()]
    return pd.DataFrame(keys | {name: cells for name, cells in columns.items() if name not in keys})
