"""Mending a table where only one reading is possible: its headers' spelling, and blank rows."""

from collections.abc import Iterator

from cfpp.data.table import Table
from cfpp.errors import DataError
from cfpp.structure.spec import Spec, each
from cfpp.structure.variables import Program, Variable


def _mapped_columns(spec: Spec) -> list[str]:
    return [column for columns in spec.columns.values() for column in each(columns)]


def with_arguments_respelled(spec: Spec, table: Table) -> Table:
    """A first guess at `tidied`, for a model that cannot even be run without those columns."""
    return table.respelled([[name] for name in (*spec.parameters, *_mapped_columns(spec))])


def _headers_sought(program: Program, table: Table) -> Iterator[list[str]]:
    """For each column that the model could read and does not find, the headers that would do."""
    spec = program.spec
    by_variable = [
        [name for name in (v.argument, v.name) if name]
        for v in program.variables.values()
        if (v.per_unit or v.groups) and v.kind != "factor" and not v.observed_from
    ]
    by_variable += [[name] for name in spec.parameters if name not in program.carried]
    for names in by_variable:
        mapped = [column for name in names for column in each(spec.columns.get(name, ()))]
        if any(column in table for column in mapped):
            yield from ([column] for column in mapped)
        elif not any(name in table for name in names):
            yield from ([column] for column in mapped) if mapped else [names]


def _refuse_doubtful_site(site: Variable, table: Table, taken: set[str]) -> None:
    """Without a plate, having a column is what makes a site a unit's own and not a parameter."""
    if site.name not in table and (column := table.lookalike(site.name, taken)):
        raise DataError(
            f"The model has {site.name!r} and the data has {column!r}. If they are the same, "
            "rename the column. If not, put the sites of a unit inside `with cfpp.units():`."
        )


def tidied(program: Program, table: Table) -> Table:
    """The table with its headers as the model spells them, or itself if it needs no change.

    A blank row is a unit about which nothing is known. A model with arguments cannot have such a
    unit, so there it is dropped.
    """
    spec, variables = program.spec, program.variables.values()
    taken = {*program.variables, *spec.parameters, *_mapped_columns(spec)}
    table = table.respelled(list(_headers_sought(program, table)), taken)
    if not (program.rows.in_plate or program.rows.one_unit or table.is_mapping):
        for site in (v for v in variables if v.kind == "sample" and not (v.per_unit or v.groups)):
            _refuse_doubtful_site(site, table, taken)
    if not spec.timing and any(
        v.kind == "argument" and spec.locate(table, v.argument) for v in variables
    ):
        return table.without_blank_rows()
    return table
