"""Reading a model of one row of a long table: its lags, its ends, and what it may not do."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from cfpp.data.panel import Panel, with_unit_and_time
from cfpp.data.table import Table
from cfpp.errors import ModelError, listing, nearest
from cfpp.handlers.declarations import LagWanted
from cfpp.handlers.lags import Lag
from cfpp.reading.arguments import probe_rows
from cfpp.structure.rows import RowKind
from cfpp.structure.spec import FixesLabels, Spec
from cfpp.structure.variables import Program

_FIRST_ROWS = 200


def with_time_as_number(table: Table, panel: Panel) -> Table:
    """The table as the model sees it."""
    numbers = panel.grid.numbers_of(panel.periods)[panel.row_periods]
    time = {panel.timing.time: pd.Series(numbers, table.units.index)}
    return replace(table, entries={**table.entries, **time})


def _telling_rows(spec: Spec, table: Table) -> np.ndarray:
    """The first rows, one for each label or whole number of a column, and the extremes."""
    assert spec.timing
    is_read = spec.timing.unit in (*spec.parameters, *spec.columns.values()) or not spec.parameters
    rows = [np.arange(min(len(table.units), _FIRST_ROWS))]
    for name, entry in table.entries.items():
        if not isinstance(entry, pd.Series) or (name == spec.timing.unit and not is_read):
            continue
        cells = entry.reset_index(drop=True)
        if cells.dtype.kind in "iuf" and cells.notna().any():
            is_fraction = (cells % 1).fillna(0).to_numpy(bool)
            rows.append(np.array([cells.idxmin(), cells.idxmax(), is_fraction.argmax()]))
            if name not in spec.timing.columns and is_fraction.any():
                continue
        rows.append(
            np.flatnonzero(~(cells.astype(str) if cells.dtype == object else cells).duplicated())
        )
    return np.unique(np.concatenate(rows))


def for_reading(spec: Spec, table: Table) -> tuple[Spec, Table]:
    """The spec with the table's panel, and as much of the table as shows all its kinds of cell."""
    assert spec.timing
    if not table.entries and not any(table.units.index.names):
        return spec, table  # for the graph alone
    table = with_unit_and_time(table, spec.timing)
    panel = Panel.of(table, spec.timing)
    table = with_time_as_number(table, panel)
    return replace(spec, panel=panel), table.take(_telling_rows(spec, table))


def with_lag(spec: Spec, wanted: LagWanted, table: Table) -> Spec:
    """With a lag that the model asks for, in the shape that its data or its `initial` suggest."""
    name, initial = wanted.lag.name, wanted.initial
    shape = tuple(initial.shape if isinstance(initial, torch.Tensor) else np.shape(initial))
    shapes = [shape[1:] if shape[:1] == (probe_rows(table),) else shape]
    shapes += [of_lag for lag, of_lag in spec.lags.items() if lag.name == name]
    if columns := spec.locate(table, name):
        shapes = [(len(columns),) if isinstance(columns, tuple) else table.shape(columns)[1:]]
    return replace(spec, lags={**spec.lags, wanted.lag: max(shapes, key=len)})


def check_lag(program: Program, lag: Lag) -> None:
    of_units = [k for k in program.names if program.target(k).variable.per_unit]
    if lag.name not in program.names:
        raise ModelError(
            f"`lag({lag.name!r})` names no variable of the model. {nearest(lag.name, of_units)} "
            "To lag another column, make it an argument of the model."
        )
    target = program.target(lag.name)
    v = target.variable
    if not v.per_unit:
        raise ModelError(
            f"`lag({lag.name!r})` reads a variable that is the same in every period. Use it as it "
            "is, or move its site inside `with cfpp.units():`."
        )
    if target.column is not None:
        raise ModelError(f"{lag.name!r} is one column of {v.name!r}. Take `lag({v.name!r})`.")
    has_amounts = any(labels.amounts for labels in v.labels.values())
    if has_amounts and not isinstance(program.spec.model, FixesLabels):
        raise ModelError(
            f"Column {lag.name!r} is categorical, so `lag` would give the codes 0, 1, ... and not "
            "its numbers. Say which is meant: `.astype(float)` for the numbers, or `.cat.codes`."
        )


def with_lags_shaped(program: Program) -> Spec:
    """A spec in which each lag has its variable's shape, or `program.spec` if all have."""
    for lag in program.spec.lags:
        check_lag(program, lag)
    shapes = {lag: v.shape for lag, v in program.lagged.items()}
    return program.spec if shapes == program.spec.lags else replace(program.spec, lags=shapes)


def _check_ends(program: Program) -> None:
    for v in (program.variables[name] for name in program.ends):
        is_binary = v.classes == 2 if v.kind == "sample" else v.is_site and v.seems_binary
        if not (v.per_unit and is_binary) or v.shape:
            raise ModelError(
                f"`ends` names {v.name!r}, which must be a site of a unit that is 0 or 1, as in "
                f"`pyro.sample({v.name!r}, dist.Bernoulli(...))`."
            )


def check_periods(program: Program) -> None:
    """Refuse a model that cannot be run on some of the rows, a period at a time."""
    _check_ends(program)
    sites = [v for v in program.variables.values() if v.is_site]
    if any(v.name == "time" or "time" in v.dims for v in sites):
        raise ModelError(
            "'time' names a dimension of every result of a long table. Rename that site or plate. "
            "For groups of periods, copy the column under another name."
        )
    if weighted := [v.name for v in sites if v.per_unit and (v.masked or v.scaled)]:
        raise ModelError(
            f"There is a mask or a scale on {listing(weighted)}, which a model of a long table "
            "cannot use. Leave unobserved cells empty, pass `weights=` or `counts=` to `fit`, and "
            "where a site is settled by the past, give it a probability of 0 or 1 with "
            "`torch.where`."
        )
    if program.branched or program.rows.kind in (RowKind.UNPROVEN, RowKind.BRANCHING):
        raise ModelError(
            "The model takes a variable out of torch, as with `if`, `.item()` or NumPy, or mixes "
            "rows in a way that cannot be followed. For a long table, write it with torch's own "
            "functions, such as `torch.where`, or wrap that part in `cfpp.opaque`."
        )
    if program.rows.size or not program.rows.can_split(program.variables):
        raise ModelError(
            "The model needs all the table's rows at once, but a long table is run a period at a "
            "time. Use `with cfpp.units():` for the rows and `cfpp.groups` for groups, and compute "
            "means or counts of columns outside the model."
        )
