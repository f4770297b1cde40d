"""A table's cells as values of a program's variables, checked before any sampling."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cfpp.data.cells import Numbers, to_numbers
from cfpp.data.table import Table, as_cells
from cfpp.data.units import Units
from cfpp.errors import CfppError, DataError, listing, unknown_name
from cfpp.program import validity
from cfpp.program.isolation import isolated
from cfpp.program.spec import Columns, each, numbers_in
from cfpp.program.sweep import Sweep
from cfpp.program.tiles import Draw, Mapper, Results, Tile
from cfpp.program.trials import missing_argument
from cfpp.program.variables import Program, Target, Variable


@dataclass(frozen=True)
class Evidence:
    """Arrays over (rows, ...) for a unit's variables, and over (...) for shared ones."""

    units: Units
    values: Mapping[str, Tensor]  # NaN where a cell is not known exactly
    bounds: Mapping[str, Tensor] = field(default_factory=dict)  # see `Numbers.bounds`

    def equals(self, other: "Evidence") -> bool:
        def same(a: Mapping[str, Tensor], b: Mapping[str, Tensor]) -> bool:
            return a.keys() == b.keys() and all(
                a[k].shape == b[k].shape and torch.allclose(a[k], b[k], 0, 0, True) for k in a
            )

        return self is other or (
            same(self.values, other.values) and same(self.bounds, other.bounds)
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

    refuse(values.isinf(), "must be finite. Correct it, or leave the cell empty.")
    for bad, rule in violations(target, values):
        known = ~values.isnan()
        refuse(bad & (known if known.dim() == bad.dim() else known.all(-1)), rule)


def violations(target: Target, values: Tensor) -> list[tuple[Tensor, str]]:
    """Each rule on a variable's values, with the cells that break it."""
    v, found = target.variable, []
    whole = target.column is None
    if v.support is not None and not v.masked and (whole or v.support.event_dim == 0):
        rule = f"the support of {v.name!r} ({v.family}) is {validity.describe(v.support)}."
        if v.support.event_dim < 2 and v.kind == "sample":
            found.append((~validity.in_support(v.support, values), rule))
    if v.example.dtype == torch.bool:
        found.append(((values != 0) & (values != 1), "the model uses it as True or False."))
    elif not v.example.is_floating_point() and v.kind != "sample":
        found.append((values % 1 != 0, "the model needs a whole number."))
    for column, (offset, size, _) in v.lookups.items():
        if whole or column == target.column:
            bad = (values < offset) | (values >= offset + size) | (values % 1 != 0)
            if whole and column is not None:
                bad = bad & (torch.arange(values.shape[-1]) == column)
            found.append(
                (bad, f"the model uses it as an index from {offset} to {offset + size - 1}.")
            )
    return found


def _shaped(v: Variable, numbers: Numbers, columns: Columns, n: int | None) -> Numbers:
    have, lead = numbers.values.shape[n is not None :], (n,) if n else ()
    several = isinstance(columns, tuple) and math.prod(v.shape) == len(columns)
    squeezed = v.argument and v.is_site and math.prod(have) == math.prod(v.shape)
    if have != v.shape and not (
        several or squeezed or (have == () and v.shape == (1,) and v.argument)
    ):
        fix = (
            "Flatten it with `.ravel()`."
            if have == (1,)
            else (
                "Give it that shape; for a vector, list its columns in `SCM(model, columns=...)`."
            )
        )
        raise DataError(
            f"{listing(each(columns))} has shape {(*lead, *have)}, but {v.name!r} needs "
            f"{(*lead, *v.shape)}. {fix}"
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
        own, what = target.select(values), f"Column {listing(each(column))}"
        check_values(target, own, what, units if v.per_unit else None, DataError)
        if v.kind == "argument" and own.isnan().any():
            raise DataError(
                f"{what} has no value {units.where(own.isnan())}. It is an argument of the model, "
                "so it is taken as given. Fill in or drop those rows, or make it a `pyro.sample` "
                "site, whose missing cells are inferred."
            )
    return numbers


def _check_unused(program: Program, table: Table, used: set[str], wanted: list[Variable]) -> None:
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
    for name in table.entries if table.is_mapping else ():
        if name not in used and name not in program.names:
            raise unknown_name(name, program.names)


def bind(program: Program, table: Table, *, sites: bool = True) -> Evidence:
    """Read the arguments' columns, and unless `sites` is false, the sites' too."""
    n = len(table.units)
    if program.fixed_rows not in (None, n):
        raise DataError(
            f"The model is written for {program.fixed_rows} rows, but there are {n}. Use `with "
            "cfpp.units():` for its plate, and pass every column as an argument."
        )
    values, bounds, used, absent = {}, {}, set[str](), []
    for v in program.variables.values():
        if v.kind in ("constant", "factor") or v.observed_from or (v.is_site and not sites):
            continue
        columns = program.spec.locate(table, v.argument, v.name)
        if columns is None:
            absent += [v] if v.per_unit else []
            continue
        used.update(each(columns))
        numbers = _read(v, table, columns)
        if not np.isnan(numbers.values).all():
            values[v.name] = torch.tensor(numbers.values)
        if numbers.bounds is not None:
            bounds[v.name] = torch.tensor(numbers.bounds)
    _check_unused(program, table, used, absent)
    for v in absent:
        if v.kind == "argument" and program.children[v.name]:
            raise missing_argument(program.spec, table, v.argument or v.name)
    if sites:
        values = _observed_in_model(program, table.units, values, set(bounds)) | values
        if table.entries and not (used or values):
            raise observes_nothing(program, table)
        _check_totals(program, table, values)
    return Evidence(table.units, values, bounds)


def observes_nothing(program: Program, table: Table) -> DataError:
    names = (v.name for v in program.variables.values() if v.is_site and v.per_unit)
    return DataError(
        f"The model observes nothing: none of its sites, {listing(names)}, has a column with "
        f"values among {listing(table.entries)}.{table.misread} Rename the columns, or map them "
        "with `SCM(model, columns={site: column})`."
    )


def _check_totals(program: Program, table: Table, values: Mapping[str, Tensor]) -> None:
    """A spreadsheet's last row is often the sum of the others, and would pass for a unit."""
    own = {k: a for k, a in values.items() if program.variables[k].per_unit and a.dim() == 1}
    own = {k: a for k, a in own.items() if not a[-1].isnan()}
    summed = (torch.isclose(a[:-1].nansum(), a[-1], 1e-4, 0) for a in own.values())
    if (
        not table.is_mapping
        and all(summed)
        and any(len(a[a.isfinite()].unique()) > 8 for a in own.values())
    ):
        raise DataError(
            f"The last row of {listing(own)} is the sum of the other rows. If it is a total, drop "
            "it with `.iloc[:-1]`. If it is a unit, move it up."
        )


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
        Sweep(
            draw,
            program.initial_points(),
            held,
            wanted,
            lambda v, site: v.from_model(torch.as_tensor(site["value"]), draw.n),
        ).go()
        unit: dict = {name: held[name] for name in wanted if program.variables[name].per_unit}
        return unit, {name: held[name] for name in wanted if name not in unit}

    if not wanted:
        return {}
    carried: dict = {
        v.name: values[v.name][None] for v in program.carried.values() if v.name in values
    }
    with isolated(), torch.no_grad():
        unit, shared = Mapper(program, run)(
            Tile(torch.arange(1), torch.arange(len(units))[None], carried)
        )
    found = {str(name): value[0] for name, value in (unit | shared).items()}
    for name, value in found.items():
        v, what = program.variables[name], f"The `obs=` of site {name!r}"
        where = units if v.per_unit else None
        check_values(
            Target(v), value.nan_to_num(torch.inf, torch.inf, -torch.inf), what, where, DataError
        )
    return found
