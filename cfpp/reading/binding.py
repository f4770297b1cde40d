"""Binding a table's cells to a program's variables, checked before any sampling."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.data.cells import Numbers, to_numbers
from cfpp.data.design import SIMPLE_RANDOM, Design
from cfpp.data.panel import Panel, with_unit_and_time
from cfpp.data.table import Table, as_cells
from cfpp.data.totals import columns_ending_in_total
from cfpp.data.units import Units
from cfpp.errors import DataError, ModelError, listing
from cfpp.handlers.sites import Site
from cfpp.reading.arguments import missing_argument
from cfpp.reading.groups import by_group
from cfpp.reading.long_evidence import evidence_over_time
from cfpp.reading.long_models import with_time_as_number
from cfpp.reading.sampling_design import declared_headers, design_headers, read_counts, with_design
from cfpp.reading.tidying import tidied
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.model_run import ModelRun
from cfpp.runtime.tiles import Results, Tile
from cfpp.structure.evidence import Evidence, bad_index, check_values
from cfpp.structure.spec import Columns, each, has_rows, numbers_in
from cfpp.structure.variables import Program, Target, Variable


def _shaped(v: Variable, numbers: Numbers, columns: Columns, n: int | None) -> Numbers:
    """The numbers in the variable's shape, after `n` rows unless it is shared."""
    lead = () if n is None else (n,)
    have, size = numbers.values.shape[len(lead) :], math.prod(v.shape)
    has_column_for_each = isinstance(columns, tuple) and len(columns) == size
    is_reshaped_by_model = v.argument and v.is_site and math.prod(have) == size
    is_one_column = v.argument and have == () and v.shape == (1,)
    if not (have == v.shape or has_column_for_each or is_reshaped_by_model or is_one_column):
        fix = "Give it that shape; for a vector, list its columns in `SCM(model, columns=...)`."
        if have == (1,):
            fix = "Flatten it with `.ravel()`."
        raise DataError(
            f"The data in {listing(each(columns))} has shape {(*lead, *have)}, but {v.name!r} "
            f"needs {(*lead, *v.shape)}. {fix}"
        )
    shape = (*lead, *v.shape)
    bounds = None if numbers.bounds is None else numbers.bounds.reshape(*shape, 2)
    return Numbers(numbers.values.reshape(shape), bounds)


def _read(v: Variable, table: Table, columns: Columns) -> Numbers:
    units = table.units
    if v.per_unit:
        numbers = _shaped(v, numbers_in(table, columns, v.labels), columns, len(units))
    elif table.is_mapping:
        cells = as_cells(table.entries[columns])
        numbers = _shaped(v, to_numbers(cells, None, repr(columns), None), columns, None)
    else:
        raise DataError(
            f"The table has a column {columns!r}, but site {v.name!r} is shared by all units. "
            "If it belongs to a unit, move it inside `with cfpp.units():`. If the column is "
            "something else, drop or rename it."
        )
    values = torch.tensor(numbers.values)
    wide = isinstance(columns, tuple) and (v.support is None or not v.support.event_dim)
    for i, column in enumerate(each(columns) if wide else [columns]):
        target = Target(v, i if wide else None)
        column_values = target.select(values)
        noun = "Column" if len(each(column)) == 1 else "The vector of columns"
        what = f"{noun} {listing(each(column))}"
        check_values(target, column_values, what, units if v.per_unit else None, DataError)
        if v.kind == "argument" and column_values.isnan().any():
            raise DataError(
                f"{what} has no value {units.where(column_values.isnan())}. It is an argument of "
                "the model, so it is taken as given. Fill in or drop those rows, or make it a "
                "`pyro.sample` site of each unit, whose missing cells are inferred. A model from "
                "formulas or a graph does that if it is built on a table with such empty cells."
            )
    return numbers


def _read_of_groups(
    program: Program, v: Variable, table: Table, columns: Columns, values: Mapping[str, Tensor]
) -> Numbers:
    """The data of a site of groups, from a column. `values` has that of the arguments."""
    if not v.grouping:
        raise DataError(
            f"The table has a column {columns!r}, but site {v.name!r} is inside another plate as "
            "well as `cfpp.groups`, so the column cannot be its data. Drop or rename the column."
        )
    codes = values.get(program.carried[v.grouping].name)
    if codes is None:
        raise missing_argument(program.spec, table, v.grouping)
    by_row = _read(v.as_rows_see_it(), table, columns)
    return by_group(v, by_row, codes.long(), program.spec.groups[v.grouping])


def _check_unused(
    program: Program, table: Table, used: set[str], wanted: list[Variable], of_design: list[str]
) -> None:
    for v in wanted:
        for name in filter(None, (*v.columns, v.argument, v.name)):
            if column := table.lookalike(name, used):
                raise DataError(
                    f"The model has {name!r} and the data has {column!r}. If they are the same, "
                    f"rename the column or pass `columns={{{v.argument or v.name!r}: {column!r}}}` "
                    "to `SCM`. If not, drop the column."
                )
    for name, parameter in program.spec.parameters.items():
        if name in program.carriers or name in used:
            continue
        held = program.constants.get(name, parameter.default)
        if name in table and not np.all(np.asarray(table.entries[name]) == np.asarray(held)):
            raise DataError(
                f"The argument {name!r} was {held!r} for every unit when the model was fitted, "
                "but this data has other values. Drop it, or set it with `do`."
            )
        if name not in table and (column := table.lookalike(name, used)):
            raise DataError(
                f"The model has the argument {name!r} and the data has {column!r}. Rename the "
                "column if they are the same, and drop it if not."
            )
        used.add(name)
    if table.is_mapping:
        for name in table.entries:
            if name not in (*used, *of_design, *program.names):
                raise program.unknown_name(name)


def bind(
    program: Program,
    table: Table,
    design: Design = SIMPLE_RANDOM,
    *,
    sites: bool = True,
    look_for_total: bool = True,
    for_fit: bool = False,
    fitted: Evidence | None = None,
) -> Evidence:
    """Read the arguments' columns, and unless `sites` is false, the sites' too.

    The evidence `for_fit` also keeps the table's other groupings, for the checks. If the program
    was read on another table, `fitted` is the evidence of that one.
    """
    if program.spec.timing:
        return _bind_long(program, table, design, sites, fitted)
    table = tidied(program, table)
    evidence, used = _cells_of(program, table, design, sites)
    counts = read_counts(program, table, evidence, design, fitted is not None)
    if look_for_total and not table.is_mapping:
        _refuse_total_row(program, table.units, evidence.values, counts)
    of_design = design_headers(program, table, design)
    if program.carriers:
        evidence = replace(evidence, keys=table.keys(), unread=table.unread({*used, *of_design}))
    if for_fit:
        idle = (v for v in program.carried.values() if not (v.is_site or program.children[v.name]))
        in_use = used - {column for v in idle for column in v.columns}
        evidence = replace(evidence, unused_labels=table.unused_labels({*in_use, *of_design}))
    return with_design(program, table, evidence, design, counts, sites)


def _rows_with_content(program: Program, table: Table) -> np.ndarray:
    """The rows, without the placeholders: those that lack an argument and have no site's value."""

    def are_empty(variables: Iterable[Variable]) -> list[Any]:
        located = (program.spec.locate(table, v.argument, v.name) for v in variables if v.per_unit)
        columns = (table.column(name) for columns in located for name in each(columns or ()))
        return [np.asarray(pd.isna(cells)).reshape(len(cells), -1).all(1) for cells in columns]

    variables = program.variables.values()
    lacks_argument = np.any(are_empty(v for v in variables if not v.is_site), axis=0)
    has_no_site = np.all(are_empty(v for v in variables if v.is_site), axis=0)
    return np.flatnonzero(~np.broadcast_to(lacks_argument & has_no_site, len(table.units)))


def _bind_long(
    program: Program, table: Table, design: Design, sites: bool, fitted: Evidence | None
) -> Evidence:
    """Even without `sites`, their columns are read for the cells that are taken as given."""
    spec = program.spec
    assert spec.timing and spec.panel
    if design.selected:
        raise ModelError(
            "A long table cannot be declared `selected`. Let each unit's rows start when it was "
            "enrolled, and leave `initial=` out, so that its first values are taken as given."
        )
    table = tidied(program, with_unit_and_time(table, spec.timing))
    panel = Panel.of(table, spec.timing, spec.panel) if fitted else spec.panel
    rows, table = _rows_with_content(program, table), with_time_as_number(table, panel)
    table = table.take(rows) if 0 < len(rows) < len(table.units) else table
    rows = rows if len(rows) else np.arange(len(table.units))
    reads_sites = sites or not all(lag.has_initial for lag in spec.lags)
    by_row, used = _cells_of(program, table, design, reads_sites)
    counts = read_counts(program, table, by_row, design, fitted is not None)
    unread = table.unread({*used, *declared_headers(program, table, design)})
    by_row = with_design(program, table, replace(by_row, unread=unread), design, None, sites)
    evidence = evidence_over_time(
        program, panel, by_row, rows, counts, fitted.timeline if fitted else None
    )
    _check_computed_indices(program, evidence.units, evidence.values)
    return evidence if sites else evidence.of_arguments(program)


def _cells_of(
    program: Program, table: Table, design: Design, sites: bool
) -> tuple[Evidence, set[str]]:
    """The evidence in each row as it stands, and the columns that were read."""
    n, spec = len(table.units), program.spec
    if program.rows.size not in (None, n):
        raise DataError(
            f"The model is written for {program.rows.size} rows, but the table has {n}. Use `with "
            "cfpp.units():` for its plate, and pass every column as an argument."
        )
    values, bounds, used, absent = dict[str, Tensor](), {}, set[str](), []
    for v in program.variables.values():
        if v.kind in ("constant", "factor") or v.observed_from or not (sites or v.is_given):
            continue
        columns = spec.locate(table, v.argument, v.name)
        if columns is None:
            if (v.per_unit or v.groups) and v.name not in spec.lag_arguments:
                absent.append(v)
            continue
        used.update(each(columns))
        if v.groups and has_rows(table, columns):
            numbers = _read_of_groups(program, v, table, columns, values)
        else:
            numbers = _read(v, table, columns)
        if not np.isnan(numbers.values).all():
            values[v.name] = torch.tensor(numbers.values)
        if numbers.bounds is not None:
            bounds[v.name] = torch.tensor(numbers.bounds)
    declared = declared_headers(program, table, design)
    _check_unused(program, table, used, absent, declared)
    for v in absent:
        if v.kind == "argument" and program.children[v.name]:
            raise missing_argument(program.spec, table, v.argument or v.name)
    if sites:
        values = _observed_in_model(program, table.units, values, set(bounds)) | values
        if table.entries.keys() - declared and not (used or values):
            raise observes_nothing(program, table)
    _check_computed_indices(program, table.units, values)
    return Evidence(table.units, values, bounds), used


def observes_nothing(program: Program, table: Table) -> DataError:
    names = (v.name for v in program.variables.values() if v.is_site and v.per_unit)
    return DataError(
        f"The model observes nothing: none of its sites, {listing(names)}, has a column with "
        f"values among {listing(table.entries)}.{table.misread} Rename the columns, or map them "
        f"with `SCM(model, columns={{site: column}})`.{program.advice_on_returns}"
    )


def _ends_in_total_count(counts: np.ndarray, columns: list[np.ndarray]) -> bool:
    """A total of counts has no values of its own, which gives it away even in a short table."""
    if len(counts) < 3 or counts[-1] != counts[:-1].sum():
        return False
    has_gaps = any(np.isnan(column[-1]) for column in columns)
    return has_gaps or bool(columns_ending_in_total([counts.astype(float)]))


def _refuse_total_row(
    program: Program, units: Units, values: Mapping[str, Tensor], counts: np.ndarray | None
) -> None:
    """A spreadsheet often has a row of totals at one end, which would pass for a unit."""
    owners, columns = [], []
    for name, array in values.items():
        if program.variables[name].per_unit and not program.variables[name].observed_from:
            cells = array.reshape(len(array), -1).cpu().numpy().T
            owners += [name] * len(cells)
            columns += list(cells)
    for which, step in ("last", 1), ("first", -1):
        ending_here = [column[::step] for column in columns]
        totalled = list(dict.fromkeys(owners[i] for i in columns_ending_in_total(ending_here)))
        if totalled or (counts is not None and _ends_in_total_count(counts[::step], ending_here)):
            what = listing(totalled) or "the counts"
            (label,) = units.index[::step][-1:].tolist()
            raise DataError(
                f"The {which} row of {what} is the sum of the other rows. If it is a total, drop "
                f"it (its label is {label!r}). If it is a unit, move it to the middle."
            )


def _check_computed_indices(program: Program, units: Units, values: Mapping[str, Tensor]) -> None:
    """Refuse data from which the model computes an index that is out of range."""
    variables = program.variables
    complete = {name: cells for name, cells in values.items() if not cells.isnan().any()}
    users = {
        place: v.name
        for v in variables.values()
        for place in v.computed_indices
        if program.computed_indices[place] <= complete.keys()
    }
    if not users:
        return

    def run(draw: Draw) -> Results:
        def held(v: Variable, _: Site) -> Tensor:
            return draw.arrays.get(v.name, v.filler(draw.n))

        model_run = ModelRun(
            draw, program.initial_params(), dict(draw.arrays), users.values(), held
        )
        model_run.watch()
        model_run.execute()
        none = torch.zeros(draw.n, dtype=torch.bool)
        return Results({place: model_run.bad_indices.get(place, none) for place in users}, {})

    with isolated(), torch.no_grad():
        results = DrawBatcher(program, run)(Tile.of_one_draw(program, complete, len(units)))
    for place, (bad,) in results.unit.items():
        if bad.any():
            message = bad_index(place).replace("{where}", units.where(bad), 1)
            raise DataError(message.replace("{name}", repr(users[place]), 1))


def _observed_in_model(
    program: Program, units: Units, values: dict[str, Tensor], skip: set[str]
) -> dict[str, Tensor]:
    """The values of sites whose `obs=` is an expression, such as `obs=torch.log(y)`."""
    wanted = [
        v.name
        for v in program.variables.values()
        if v.observed_from is not None
        and v.name not in (*values, *skip)
        and all(program.carried[s.name].name in values for s in v.observed_from)
    ]

    def run(draw: Draw) -> Results:
        held = {str(name): value for name, value in draw.arrays.items()}
        ModelRun(
            draw,
            program.initial_params(),
            held,
            wanted,
            lambda v, site: v.from_model(torch.as_tensor(site["value"]), draw.n),
        ).execute()
        unit: dict = {name: held[name] for name in wanted if program.variables[name].per_unit}
        return Results(unit, {name: held[name] for name in wanted if name not in unit})

    if not wanted:
        return {}
    carried: dict = {
        v.name: values[v.name][None] for v in program.carried.values() if v.name in values
    }
    with isolated(), torch.no_grad():
        unit, shared = DrawBatcher(program, run)(
            Tile(torch.arange(1), torch.arange(len(units))[None], carried)
        )
    observed = {str(name): value[0] for name, value in (unit | shared).items()}
    for name, value in observed.items():
        v, what = program.variables[name], f"The `obs=` of site {name!r}"
        where = units if v.per_unit else None
        check_values(
            Target(v), value.nan_to_num(torch.inf, torch.inf, -torch.inf), what, where, DataError
        )
    return observed
