"""Reading a model against a table: as one unit or as rows, and where its rows are."""

from contextlib import suppress
from dataclasses import replace

import torch

from cfpp.data.table import Table
from cfpp.errors import CfppError, ModelError, listing
from cfpp.program import independence, trials
from cfpp.program.assembly import Axes, assemble
from cfpp.program.evidence import Evidence, bind
from cfpp.program.execution import NeedsPlate
from cfpp.program.isolation import isolated
from cfpp.program.spec import Spec
from cfpp.program.survey import Points, Survey, stored_points
from cfpp.program.sweep import different_sites
from cfpp.program.trials import Trial
from cfpp.program.variables import Program


def read(spec: Spec, table: Table, *, fresh_points: bool) -> Program:
    """Learn the model's structure by running it. `fresh_points` ignores Pyro's param store."""
    points = Points(stored_points(), prefer_stored=not fresh_points)
    with isolated(), torch.no_grad():
        trial = trials.first_trial(spec, table, points)
        given = [v for k, v in trial.arrays.items() if k not in trial.made_up]
        ways = [_as_rows]
        if not given:
            ways.insert(0, _as_one_unit)
        elif table.units.single:
            ways.append(_as_one_unit)
            if any(v.dim() > 1 for v in given):
                ways.reverse()
        errors: list[Exception] = []
        for way in ways:
            try:
                program = way(trial)
            except independence.RowsInteract:
                raise
            except Exception as error:
                errors.append(error)
                continue
            if table.units.single and not (program.one_unit or program.has_plate):
                with suppress(Exception):  # with one unit and no plate, nothing is shared
                    return _as_one_unit(trial)
            return program
        # Unless the model clearly describes one unit, what went wrong with rows says more.
        errors.sort(key=lambda e: (isinstance(e, NeedsPlate), not isinstance(e, CfppError)))
        raise errors[0]


def read_evidence(spec: Spec, data: object) -> tuple[Program, Evidence]:
    """The program and the evidence, by the first reading of the data that suits the model."""
    first, *others = spec.readings(data)
    try:
        program = read(spec, first, fresh_points=False)
        return program, bind(program, first)
    except Exception as error:
        # Arrays that interact are one unit's vectors only if a site's scalar says so.
        scalar = any(not first.shape(k) for k in first.entries if k not in spec.parameters)
        scalar = scalar or not any(spec.locate(first, name) for name in spec.parameters)
        for table in others if scalar or not isinstance(error, independence.RowsInteract) else ():
            with suppress(Exception):
                program = read(spec, table, fresh_points=False)
                return program, bind(program, table)
        raise


def _cell_shape(trial: Trial, name: str) -> tuple[int, ...] | None:
    columns = trial.spec.locate(trial.table, name)
    if columns is None or isinstance(columns, tuple):
        return (len(columns),) if columns else None
    return trial.table.shape(columns)[0 if trial.table.units.single else 1 :]


def _as_one_unit(trial: Trial) -> Program:
    trial = trials.settle(replace(trial, one_unit=True), None)
    runs = trials.surveys(trial, None)
    n, found = len(trial.table.units), runs[0].sites.values()
    cells = {seen.name: _cell_shape(trial, seen.name) for seen in found}
    for seen in found if n > 1 else ():
        sized = any(plate.size == n for plate in seen.plates) or (
            seen.obs is not None and seen.obs.shape[:1] == (n,)
        )
        if (sized and not any(c is not None for c in cells.values())) or (
            n in seen.value.shape and cells[seen.name] not in (None, seen.value.shape)
        ):
            raise NeedsPlate("The model has its own rows.")
    return assemble(trial, runs, dict.fromkeys(runs[0].sites), None)


def _as_rows(trial: Trial) -> Program:
    n, rows = len(trial.table.units), trial.probe_rows
    try:
        settled = trials.settle(trial, rows)
        runs, longer = trials.surveys(settled, rows), settled.survey(rows + 1)
    except Exception as error:  # a model with its size written in runs on that size only
        if not trial.shared:
            with suppress(Exception):  # or it has a parameter with the name of a column
                program = _as_rows(replace(trial, shared=frozenset(trial.table.entries) | {""}))
                if program.has_plate and not program.fixed_rows:
                    return program
        try:
            settled = trials.settle(trial, n)
        except Exception as again:
            raise _wrong_size(again, n) or (error if n == 1 else again) from again.__cause__
    else:
        if set(longer.sites) != set(runs[0].sites):
            raise different_sites(set(longer.sites) ^ set(runs[0].sites))
        axes = _growing_axes(settled, runs[0], longer)
        if shared := _shared_with_data(settled, runs[0], axes):
            return _as_rows(replace(trial, shared=trial.shared | shared))
        if any(not runs[0].sites[name].spread for name in axes) or (axes and settled.arrays):
            return assemble(settled, runs, axes, None)
    runs = trials.surveys(settled, n)
    return assemble(settled, runs, _axes_of_size(settled, runs[0], n), n)


def _wrong_size(error: Exception, n: int) -> Exception | None:
    if "Shape mismatch inside plate" not in str(error):
        return None
    return ModelError(
        f"A plate does not fit the table of {n} rows: {error}. Use `with cfpp.units():` for the "
        "rows, and check that no array of shape (n, 1) meets one of shape (n,)."
    )


def _squared(trial: Trial, name: str) -> ModelError:
    tall = [k for k, v in trial.arrays.items() if v.shape[1:] == (1,)]
    cause = f"{listing(tall)} has shape (n, 1), which broadcasts against (n,). " if tall else ""
    return ModelError(
        f"Site {name!r} has shape (n, n) for n units. {cause}"
        "Flatten the (n, 1) array, with `.ravel()` in the data or `.squeeze(-1)` in the model."
    )


def _growing_axes(trial: Trial, short: Survey, long: Survey) -> Axes:
    axes: Axes = {}
    for name, seen in short.sites.items():
        pairs = list(zip(seen.value.shape, long.sites[name].value.shape, strict=True))
        grown = [axis for axis, (a, b) in enumerate(pairs) if a != b]
        if len(grown) > 1:
            raise _squared(trial, name)
        if grown and pairs[grown[0]][0] != short.rows:
            raise ModelError(
                f"The length of site {name!r} depends on the number of rows but is not equal to "
                "it. Give a site one value for every row; for a subgroup, use `torch.where`."
            )
        if grown:
            axes[name] = grown[0]
    return axes


def _shared_with_data(trial: Trial, survey: Survey, axes: Axes) -> set[str]:
    """Sites that got a row axis only from their data, and should not have."""
    table, spread = trial.table, {name for name in axes if survey.sites[name].spread}
    if any(p.size == survey.rows for name in axes for p in survey.sites[name].plates):
        return spread  # the model has a plate over rows, and these are outside it
    whole = {name: table.shape(name) for name in spread if name in table and table.is_mapping}
    return {
        name
        for name, shape in whole.items()
        if shape and shape == survey.sites[name].value.shape[1:] and not table.units.single
    }


def _axes_of_size(trial: Trial, survey: Survey, n: int) -> Axes:
    """For a model of fixed size: rows are the axes of that length that the data reaches."""
    found = survey.sites.values()
    known = [s for s in found if s.obs is not None or _cell_shape(trial, s.name) is not None]
    sized = [p for s in known or found for p in s.plates]
    plates = {p.name for p in sized if p.size == n}
    if sized and not plates and not any(n in s.value.shape for s in known or found):
        raise ModelError(
            f"The plate {sized[-1].name!r} has size {sized[-1].size}, but the table has {n} rows. "
            "Use `with cfpp.units():` for the rows, which takes its size from the data."
        )
    axes: Axes = {}
    for seen in found:
        shape = list(seen.value.shape)
        plate = next((p for p in seen.plates if p.name in plates), None)
        reached = any(s.origin == "argument" or s.name in axes for s in seen.reads)
        if plate and seen.kind == "sample":
            axes[seen.name] = len(shape) - seen.fn.event_dim + plate.dim
        elif n in shape and (plate or reached or any(seen is s for s in known)):
            axes[seen.name] = shape.index(n)
        if seen.name in axes and shape.count(n) > 1 and n > 12:
            raise _squared(trial, seen.name)
    return axes
