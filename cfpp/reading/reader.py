"""Reading a model against a table: as one unit or as rows, and where its rows are."""

from dataclasses import replace

import torch

from cfpp.data.design import SIMPLE_RANDOM, Design
from cfpp.data.panel import with_unit_and_time
from cfpp.data.table import Table
from cfpp.errors import CfppError, DataError, ModelError, listing
from cfpp.handlers.declarations import LagWanted
from cfpp.reading import arguments, long_models
from cfpp.reading.analysis import Analysis
from cfpp.reading.arguments import CallArguments
from cfpp.reading.assembly import Axes, assemble
from cfpp.reading.binding import bind
from cfpp.reading.capture import Capture, Params, SiteRecord, stored_params
from cfpp.reading.groups import with_grouping
from cfpp.reading.probe import RowsInteract
from cfpp.reading.scales import with_scales_as_counts
from cfpp.reading.tidying import tidied, with_arguments_respelled
from cfpp.runtime.execution import ModelFailure, NeedsPlate, attempt
from cfpp.runtime.isolation import isolated
from cfpp.runtime.model_run import different_sites
from cfpp.structure.evidence import Evidence
from cfpp.structure.spec import GroupsWanted, KeyWanted, Spec, each
from cfpp.structure.variables import Program

_MAX_ROWS_AS_SITES = 500
_MAX_CHANCE_LENGTH = 12  # up to which a second axis may be as long as the table by chance


class SiteForEachRow(ModelError):
    """The model has more sites when the table has more rows."""


class SharingUnclear(ModelError):
    """A model of one unit does not say whether a site is shared, so no reading of it is safe."""


def read(spec: Spec, table: Table, *, for_fit: bool) -> Program:
    """Learn the model's structure by running it. A fit starts afresh from Pyro's param store."""
    if spec.timing is None:
        return _read_rows(spec, table, for_fit)
    spec, table = long_models.for_reading(spec, table)
    program = _read_rows(spec, table, for_fit)
    if (shaped := long_models.with_lags_shaped(program)) is not program.spec:
        program = _read_rows(replace(shaped, groups={}), table, for_fit)
    if long_models.with_lags_shaped(program) is not program.spec:
        raise ModelError(
            "A site and its own lag differ in shape. Give `initial=` in the site's shape."
        )
    long_models.check_periods(program)
    return program


def _read_rows(spec: Spec, table: Table, for_fit: bool) -> Program:
    # Which headers to mend depends on the model's sites, which are known only from a first run.
    first = table
    try:
        program = _with_what_it_asks_for(spec, first, for_fit)
    except CfppError:
        first = with_arguments_respelled(spec, table)
        if first is table:
            raise
        program = _with_what_it_asks_for(spec, first, for_fit)
    final = tidied(program, table)
    spec = with_scales_as_counts(program)
    if final is first and spec is program.spec:
        return program
    return _with_what_it_asks_for(replace(spec, groups={}), final, for_fit)


def _with_what_it_asks_for(spec: Spec, table: Table, for_fit: bool) -> Program:
    """Runs the model until it asks for nothing more.

    Each lag, and each key that it looks up in an argument, becomes an argument in its own right.
    Each argument that it names in `cfpp.groups` gets its labels.
    """
    while True:
        try:
            return _as_unit_or_rows(spec, table, for_fit)
        except KeyWanted as wanted:
            if spec.locate(table, wanted.argument):
                raise DataError(
                    f"The model looks up {wanted.key!r} in its argument {wanted.argument!r}, which "
                    "was given as one array. Pass the table itself as the data, without a name."
                ) from None
            spec = spec.with_key(wanted)
        except GroupsWanted as grouping:
            spec = with_grouping(spec, table, grouping.argument)
        except LagWanted as lag:
            spec = long_models.with_lag(spec, lag, table)


def _as_unit_or_rows(spec: Spec, table: Table, for_fit: bool) -> Program:
    params = Params(stored_params(), prefer_stored=not for_fit)
    with isolated(), torch.no_grad():
        call = replace(arguments.first_arguments(spec, table, params), for_fit=for_fit)
        if call.unreadable:
            # Any labels will do for groups. If the column names them, this raises `GroupsWanted`.
            attempt(arguments.settle, call, call.probe_rows)
            raise call.unreadable
        given = [v for k, v in call.arrays.items() if k not in call.made_up]
        ways = [_as_rows]
        if not given:
            ways.insert(0, _as_one_unit)
        elif table.units.single:
            ways.append(_as_one_unit)
            if any(v.dim() > 1 for v in given):
                ways.reverse()
        errors: list[Exception] = []
        for way in ways:
            program = attempt(way, call)
            if isinstance(program, ModelFailure):
                if isinstance(program.error, RowsInteract | SharingUnclear):
                    raise program.error
                errors.append(program.error)
            elif table.units.single and not (program.rows.one_unit or program.rows.in_plate):
                one_unit = attempt(_as_one_unit, call)  # with no plate, nothing is then shared
                return program if isinstance(one_unit, ModelFailure) else one_unit
            else:
                return program
        # Unless the model clearly describes one unit, what went wrong with rows says more.
        errors.sort(key=lambda e: (isinstance(e, NeedsPlate), not isinstance(e, CfppError)))
        raise errors[0]


def _read_and_bind(
    spec: Spec, table: Table, for_fit: bool, design: Design
) -> tuple[Program, Table, Evidence]:
    table = with_unit_and_time(table, spec.timing) if spec.timing else table
    program = read(spec, table, for_fit=for_fit)
    table = tidied(program, table)
    return program, table, bind(program, table, design, for_fit=for_fit)


def _rows_as_one_unit(spec: Spec, table: Table, error: SiteForEachRow) -> Table:
    """For a model with a site for each row, the table's columns as the vectors of one unit."""
    if len(table.units) > _MAX_ROWS_AS_SITES:
        raise ModelError(
            f"{error} As it stands it is limited to {_MAX_ROWS_AS_SITES} rows, and the table has "
            f"{len(table.units):,}."
        )
    columns = (
        column for name in spec.parameters for column in each(spec.locate(table, name) or ())
    )
    return table.as_one_unit(table.entries if table.is_mapping else columns)


def read_evidence(
    spec: Spec, data: object, design: Design = SIMPLE_RANDOM, *, for_fit: bool = False
) -> tuple[Program, Table, Evidence]:
    """The program, table and evidence, by the first reading of the data that suits the model."""
    first, *others = spec.readings(data)
    result = attempt(_read_and_bind, spec, first, for_fit, design)
    if not isinstance(result, ModelFailure):
        return result
    # If rows interact, the arrays may instead be the vectors of one unit. That is tried only if
    # the data also has a single number for some site, or has no arguments.
    has_scalar = any(not first.shape(k) for k in first.entries if k not in spec.parameters)
    has_arguments = any(spec.locate(first, name) for name in spec.parameters)
    if design.declared or spec.timing:  # they are about rows
        raise result.error
    if isinstance(result.error, SiteForEachRow) and (for_fit or not others):
        vectors = _rows_as_one_unit(spec, first, result.error)
        program, table, evidence = _read_and_bind(spec, vectors, for_fit, design)
        if any(program.variables[name].is_site for name in evidence.values):
            return program, table, evidence
        raise result.error
    if for_fit or (isinstance(result.error, RowsInteract) and has_arguments and not has_scalar):
        others = []
    for table in others:
        other = attempt(_read_and_bind, spec, table, for_fit, design)
        if not isinstance(other, ModelFailure):
            return other
    raise result.error


def _cell_shape(call: CallArguments, name: str) -> tuple[int, ...] | None:
    columns = call.spec.locate(call.table, name)
    if columns is None or isinstance(columns, tuple):
        return (len(columns),) if columns else None
    return call.table.shape(columns)[0 if call.table.units.single else 1 :]


def _as_one_unit(call: CallArguments) -> Program:
    call = arguments.settle(replace(call, one_unit=True), None)
    runs = arguments.captures(call, None)
    if sizes := runs[0].plate_sizes:  # they are counts, and no data of the unit
        if absent := sorted(sizes & call.made_up):
            raise _size_not_given(absent[0])
        if call.table.units.single:
            numbers = {name: int(call.arrays[name][0]) for name in sizes}
            return _as_one_unit(replace(call.without(sizes), constants=call.constants | numbers))
    n, records = len(call.table.units), runs[0].sites.values()
    cells = {record.name: _cell_shape(call, record.name) for record in records}
    has_columns = any(shape is not None for shape in cells.values())

    def has_own_rows(record: SiteRecord) -> bool:
        """Whether the site already runs over the table's rows, so that it is not one unit's."""
        is_sized_as_table = any(plate.size == n for plate in record.plates) or (
            record.obs is not None and record.obs.shape[:1] == (n,)
        )
        is_unlike_a_cell = cells[record.name] not in (None, record.value.shape)
        return (is_sized_as_table and not has_columns) or (
            n in record.value.shape and is_unlike_a_cell
        )

    if n > 1 and any(map(has_own_rows, records)):
        raise NeedsPlate("The model has its own rows.")
    shared = _parameters_of_one_unit(call, runs[0]) if call.for_fit else set()
    return assemble(call, runs, dict.fromkeys(k for k in runs[0].sites if k not in shared), None)


def _parameters_of_one_unit(call: CallArguments, capture: Capture) -> set[str]:
    """The sites that a fit takes to be shared, in a model that has no plate to say which are.

    They are the priors that a `PyroModule` holds as attributes. If the one unit is a whole table,
    they are all the unobserved sites that no data reaches.
    """
    has_vectors = any(a.dim() > 1 for a in call.arrays.values()) or any(
        record.obs is not None and record.obs.dim() for record in capture.sites.values()
    )
    is_a_table = call.table.units.single and has_vectors
    analysis, shared = Analysis(capture), set[str]()

    def has_no_data(record: SiteRecord) -> bool:
        if record.obs is not None or call.spec.locate(call.table, record.name):
            return False
        return all(s.origin == "param" or s.name in shared for s in analysis.reads(record.name))

    for record in filter(has_no_data, capture.sites.values()):
        reads_shared = any(s.origin == "site" for s in analysis.reads(record.name))
        if (
            is_a_table
            or record.attribute == "distribution"
            or (record.kind == "deterministic" and reads_shared)
        ):
            shared.add(record.name)
        elif record.attribute == "method" and record.kind == "sample":
            raise SharingUnclear(
                f"The `PyroSample` {record.name!r} has no column, and the model does not say "
                "whether all units share it. Put the sites of a unit inside `with cfpp.units():`, "
                "and read each shared attribute once before that, as in `slope = self.slope`."
            )
    return shared


def _at_two_sizes(call: CallArguments) -> tuple[CallArguments, list[Capture], Capture]:
    settled = arguments.settle(call, call.probe_rows)
    return (
        settled,
        arguments.captures(settled, call.probe_rows),
        settled.capture(call.probe_rows + 1),
    )


def _as_rows(call: CallArguments) -> Program:
    """The row axes are those that grow with the table, unless the model's size is written in."""
    n, result = len(call.table.units), attempt(_at_two_sizes, call)
    if isinstance(result, ModelFailure):
        if not call.shared and call.table.entries:
            # The model may have a shared parameter with the name of a column.
            other = attempt(_as_rows, replace(call, shared=frozenset(call.table.entries)))
            if isinstance(other, Program) and other.rows.in_plate and not other.rows.size:
                return other
        at_own_size = attempt(arguments.settle, call, n)
        if isinstance(at_own_size, ModelFailure):
            error = at_own_size.error
            raise _wrong_size(error, n) or (result.error if n == 1 else error)
        settled = at_own_size
    else:
        settled, runs, longer = result
        if differing := set(longer.sites) ^ set(runs[0].sites):
            is_longer = set(longer.sites) > set(runs[0].sites)
            raise _site_for_each_row() if is_longer else different_sites(differing)
        axes = _growing_axes(settled, runs[0], longer)
        if shared := _shared_with_data(settled, runs[0], axes):
            return _as_rows(replace(call, shared=call.shared | shared))
        if any(not runs[0].sites[name].spread for name in axes) or (axes and settled.arrays):
            return assemble(settled, runs, axes, None)
    runs = arguments.captures(settled, n)
    return assemble(settled, runs, _axes_of_size(settled, runs[0], n), n)


def _size_not_given(name: str) -> DataError:
    return DataError(
        f"The argument {name!r} is the size of a plate, and the data does not give it. Use `with "
        f"cfpp.units():` for the rows and drop the argument, or pass `{{{name!r}: len(df), **df}}`."
    )


def _site_for_each_row() -> SiteForEachRow:
    return SiteForEachRow(
        "The model has a site for each row. Write its loop as one site inside `with "
        'cfpp.units():`, as in `pyro.sample("y", dist.Normal(a + b * x, 1))` for whole columns.'
    )


def _wrong_size(error: Exception, n: int) -> Exception | None:
    if "Shape mismatch inside plate" not in str(error):
        return None
    return ModelError(
        f"A plate does not fit the table of {n} rows: {error}. Use `with cfpp.units():` for the "
        "rows, and check that no array of shape (n, 1) meets one of shape (n,)."
    )


def _squared(call: CallArguments, name: str) -> ModelError:
    tall = [k for k, v in call.arrays.items() if v.shape[1:] == (1,)]
    verb = "has" if len(tall) == 1 else "have"
    cause = f"{listing(tall)} {verb} shape (n, 1), which broadcasts against (n,). " if tall else ""
    return ModelError(
        f"Site {name!r} has shape (n, n) for n units. {cause}"
        "Flatten the (n, 1) array, with `.ravel()` in the data or `.squeeze(-1)` in the model."
    )


def _growing_axes(call: CallArguments, short: Capture, long: Capture) -> Axes:
    axes: Axes = {}
    for name, record in short.sites.items():
        pairs = list(zip(record.value.shape, long.sites[name].value.shape, strict=True))
        grown = [axis for axis, (a, b) in enumerate(pairs) if a != b]
        if len(grown) > 1:
            raise _squared(call, name)
        if grown and pairs[grown[0]][0] != short.rows:
            raise ModelError(
                f"The length of site {name!r} depends on the number of rows but is not equal to "
                "it. Give a site one value for every row; for a subgroup, use `torch.where`."
            )
        if grown:
            axes[name] = grown[0]
    return axes


def _shared_with_data(call: CallArguments, capture: Capture, axes: Axes) -> set[str]:
    """Sites that got a row axis only from their data, and should not have."""
    table, spread = call.table, {name for name in axes if capture.sites[name].spread}
    if any(p.size == capture.rows for name in axes for p in capture.sites[name].plates):
        return spread  # the model has a plate over rows, and these are outside it
    whole = {name: table.shape(name) for name in spread if name in table and table.is_mapping}
    return {
        name
        for name, shape in whole.items()
        if shape and shape == capture.sites[name].value.shape[1:] and not table.units.single
    }


def _axes_of_size(call: CallArguments, capture: Capture, n: int) -> Axes:
    """For a model of fixed size: rows are the axes of that length that the data reaches."""
    records = capture.sites.values()
    known = [s for s in records if s.obs is not None or _cell_shape(call, s.name) is not None]
    sized = [p for s in known or records for p in s.plates]
    plates = {p.name for p in sized if p.size == n}
    if sized and not plates and not any(n in s.value.shape for s in known or records):
        raise ModelError(
            f"The plate {sized[-1].name!r} has size {sized[-1].size}, but the table has {n} rows. "
            "Use `with cfpp.units():` for the rows, which takes its size from the data."
        )
    axes: Axes = {}
    analysis = Analysis(capture)
    for record in records:
        shape = list(record.value.shape)
        plate = next((p for p in record.plates if p.name in plates), None)
        reached = any(s.origin == "argument" or s.name in axes for s in analysis.reads(record.name))
        if plate and record.kind == "sample":
            axes[record.name] = len(shape) - record.fn.event_dim + plate.dim
        elif n in shape and (plate or reached or any(record is s for s in known)):
            axes[record.name] = shape.index(n)
        if record.name in axes and shape.count(n) > 1 and n > _MAX_CHANCE_LENGTH:
            raise _squared(call, record.name)
    return axes
