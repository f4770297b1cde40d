"""Reading a table's groups: their labels, their own data, and those that a fit did not see."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.data.cells import Numbers
from cfpp.data.labels import GroupLabels, find_groups
from cfpp.data.table import Table
from cfpp.errors import DataError, ModelError, counted, listing, loosely, nearest
from cfpp.reading.probe import mechanisms
from cfpp.runtime.execution import ModelFailure, attempt
from cfpp.runtime.isolation import isolated
from cfpp.structure.dependence import Lookup
from cfpp.structure.spec import KeyWanted, Spec
from cfpp.structure.variables import Program, Variable


def _levels_in(spec: Spec, table: Table, argument: str) -> GroupLabels | None:
    column = spec.locate(table, argument)
    if column is None:
        return None
    if isinstance(column, tuple) or np.ndim(cells := table.column(column)) != 1:
        raise DataError(f"{argument!r} groups the rows, so it must be one column.")
    return find_groups(pd.Series(cells), column)


def with_grouping(spec: Spec, table: Table, argument: str) -> Spec:
    """The spec, once the model has shown that this argument groups the rows."""
    if argument not in spec.parameters and argument in table:
        # It may be a key of a dict of columns, which the model has yet to look up.
        required = (k for k, p in spec.parameters.items() if p.default is p.empty)
        dicts = [*spec.dicts, *(name for name in required if not spec.locate(table, name))]
        spec = spec.with_key(KeyWanted(dicts[0], argument)) if dicts else spec
    if argument not in spec.parameters:
        raise ModelError(
            f"`cfpp.groups({argument!r})` names no argument of the model. Add the argument "
            f"{argument!r}, which takes that column. {nearest(argument, list(spec.parameters))}"
        )
    # Without a column, the argument is made up of ones, and a model may be read all the same.
    labels = _levels_in(spec, table, argument) or GroupLabels((0, 1))
    if not labels.levels:
        raise DataError(f"Column {argument!r} is empty. Give every row a group.")
    if spec.as_in_pyro:
        labels = GroupLabels(tuple(range(int(max(labels.levels)) + 1)))
    return replace(spec, groups={**spec.groups, argument: labels})


def by_group(v: Variable, numbers: Numbers, codes: Tensor, labels: GroupLabels) -> Numbers:
    """The data of a group's site, from its rows. A group whose cells are all empty has NaN."""
    if numbers.bounds is not None:
        raise DataError(f"{v.name!r} belongs to groups, so its cells cannot be intervals.")
    cells = pd.DataFrame(numbers.values.reshape(len(codes), -1)).groupby(codes.cpu().numpy())
    low, high = (end.reindex(range(len(labels.levels))) for end in (cells.min(), cells.max()))
    if (differs := (low < high).any(axis=1)).any():
        raise DataError(
            f"Site {v.name!r} has one value for each {v.grouping!r}, but its column differs within "
            f"{listing(labels.levels[i] for i in np.flatnonzero(differs))}. Correct the column, or "
            "move the site inside `with cfpp.units():`."
        )
    return Numbers(low.to_numpy().reshape(v.shape))


def _resized(v: Variable, grouping: str, labels: GroupLabels) -> Variable:
    size = len(labels.levels)
    if v.argument == grouping:
        return replace(v, labels={None: labels}, lookups=dict.fromkeys(v.lookups, Lookup(0, size)))
    if grouping not in v.groups:
        return v
    axis = v.dims.index(grouping)
    example = v.example.index_select(axis, torch.arange(size) % v.shape[axis])
    noise_shape = tuple(size if i == axis else length for i, length in enumerate(v.noise_shape))
    return replace(v, example=example, noise_shape=noise_shape)


def _unseen_levels(fitted: GroupLabels, given: GroupLabels, grouping: str) -> list[object]:
    unseen = [level for level in given.levels if fitted.code(level) is None]

    def spelling(level: object) -> str:
        return loosely(level).removesuffix(" 00:00:00")  # a day may be kept as a time, or as text

    spellings = {spelling(level): level for level in fitted.levels}
    for level in unseen:
        if spelling(level) in spellings:
            raise DataError(
                f"{grouping!r} has the level {level!r}, and the fit had "
                f"{spellings[spelling(level)]!r}. If they are one group, spell them alike. If not, "
                "give the new one another name."
            )
    return unseen


def _runs_on_last_group(program: Program, grouping: str) -> bool:
    rows = program.rows.size or 2
    values = {
        name: v.filler(rows)
        for name, v in program.variables.items()
        if v.kind in ("sample", "argument")
    }
    last = len(program.spec.groups[grouping].levels) - 1
    values[program.carried[grouping].name] = torch.full([rows], last, dtype=torch.float64)
    with isolated(), torch.no_grad():
        return not isinstance(attempt(mechanisms, program, values, rows), ModelFailure)


def with_new_groups(program: Program, table: Table) -> Program:
    """The program with room for the table's new groups, which come after those that it has."""
    for grouping, fitted in program.spec.groups.items():
        given = _levels_in(program.spec, table, grouping)
        unseen = _unseen_levels(fitted, given, grouping) if given else []
        if not unseen:
            continue
        labels = GroupLabels((*fitted.levels, *unseen))
        program = replace(
            program,
            spec=replace(program.spec, groups={**program.spec.groups, grouping: labels}),
            variables={k: _resized(v, grouping, labels) for k, v in program.variables.items()},
            coords={**program.coords, grouping: labels.levels},
        )
        if grouping in program.closed_groups or not _runs_on_last_group(program, grouping):
            raise DataError(
                f"{grouping!r} has {counted(len(unseen), 'new level')}, {listing(unseen)}, but the "
                "model ties its groups together, as by `u - u.mean()` or by a tensor of their "
                "number, so that none can be added. Use a group's sites only as in "
                f"`u[{grouping}]`, or fit again with these rows too."
            )
    return program
