"""From a model and a table to a `Program`."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import networkx as nx
import torch
import torch.distributions as td
from pyro.distributions import OrderedLogistic

from cfpp.data.table import Table
from cfpp.errors import CfppError, ModelError, listing, unknown_name
from cfpp.handlers.units import PLATE
from cfpp.noise import Default, Quantile
from cfpp.noise.families import unwrap
from cfpp.program import coding, independence, trials, validity
from cfpp.program.dependence import NOTHING, Source, Sources
from cfpp.program.evidence import Evidence, bind
from cfpp.program.execution import NeedsPlate
from cfpp.program.isolation import isolated
from cfpp.program.spec import Spec, each, labels_in
from cfpp.program.survey import Points, Sighting, Survey, stored_points
from cfpp.program.sweep import different_sites
from cfpp.program.trials import Trial
from cfpp.program.variables import Program, Variable

Axes = dict[str, int | None]  # for each site that belongs to units, where its rows are
_RESERVED = ("chain", "draw", "unit")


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
    return _assemble(trial, runs, dict.fromkeys(runs[0].sites), None)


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
            return _assemble(settled, runs, axes, None)
    runs = trials.surveys(settled, n)
    return _assemble(settled, runs, _axes_of_size(settled, runs[0], n), n)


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


def _assemble(trial: Trial, runs: list[Survey], axes: Axes, fixed_rows: int | None) -> Program:
    spec, first = trial.spec, runs[0]
    _check_names(spec, first, axes)
    carriers = _carriers(trial, first)
    owner = {a: carriers.get(a, f"{a} (argument)" if a in first.sites else a) for a in trial.arrays}
    variables = {v.name: v for v in _arguments(trial, runs, owner, carriers)}
    settings = frozenset(v.name for v in variables.values() if v.kind == "constant")
    earlier = set(variables)
    for name in first.sites:
        sightings = [run.sites[name] for run in runs]
        argument = next((a for a, site in carriers.items() if site == name), None)
        variable = _site(trial, sightings, axes, argument, first)
        parents = {
            owner[s.name] if s.origin == "argument" else s.name
            for s in variable.reads
            if s.origin in ("site", "argument")
        }
        if any(seen.after_branch for seen in sightings):
            parents |= earlier  # the branch not taken may read anything
        escaped = frozenset().union(*(run.tracer.escaped for run in runs))
        if Source("argument", argument or "") in escaped:
            parents.discard(name)  # such as `assert (y >= 0).all()`; a real use shows in probing
        variables[name] = replace(variable, parents=frozenset(parents) | settings)
        earlier |= {name} if variable.kind != "factor" else set()
    program = Program(
        spec,
        {name: coding.settle(variable, runs) for name, variable in variables.items()},
        {a: values[0].clone() for a, values in trial.arrays.items()},
        trial.constants,
        dict(trial.points),
        trial.one_unit,
        any(p.size == first.rows for name in axes for p in first.sites[name].plates),
        fixed_rows,
        frozenset().union(*(run.tracer.branched | run.read_by_python for run in runs)),
        any(run.tracer.splits_rows for run in runs),
        any(run.tracer.loose_weights for run in runs),
    )
    program = independence.probe(program, runs)
    _check_acyclic(program)
    return program


def _check_names(spec: Spec, survey: Survey, axes: Axes) -> None:
    names = [*spec.parameters, *survey.sites]
    for name in (*spec.columns, *spec.noise):
        if name not in names:
            raise unknown_name(name, names)
    for name in names:
        if name in _RESERVED:
            raise ModelError(f"{name!r} names a dimension of every result. Rename the variable.")
        if f"{name}_observed" in survey.sites and f"{name}_unobserved" in survey.sites:
            raise ModelError(
                f"Site {name!r} uses `obs_mask=`, which splits it in three. Remove the mask, and "
                "leave the unobserved cells of the table empty."
            )
    if not axes:
        raise ModelError(
            "No site has one value for each row. Put the sites that belong to a unit inside "
            "`with cfpp.units():`."
        )


def _carriers(trial: Trial, survey: Survey) -> dict[str, str]:
    """The site that each `obs=` argument stands for."""
    found = {argument: trials.carried_site(survey, argument) for argument in trial.arrays}
    for argument, names in found.items():
        if len(names) > 1:
            raise ModelError(
                f"The argument {argument!r} is the `obs=` of {listing(names)}, so it has more than "
                "one mechanism. Give each variable a single site."
            )
    return {argument: names[0] for argument, names in found.items() if names}


def _arguments(
    trial: Trial, runs: list[Survey], owner: Mapping[str, str], carriers: Mapping[str, str]
) -> list[Variable]:
    found = []
    for name, parameter in trial.spec.parameters.items():
        value: Any = trial.constants.get(name, parameter.default)
        if name in trial.arrays and name not in carriers:
            columns = trial.spec.columns.get(name, name)
            example = trial.arrays[name][0].clone()
            found.append(
                Variable(
                    owner[name],
                    "argument",
                    True,
                    example,
                    None if trial.one_unit else 0,
                    _dims(owner[name], example.dim(), {}),
                    argument=name,
                    columns=each(columns),
                    labels=trial.labels.get(name, {}),
                    discrete=not example.is_floating_point(),
                )
            )
        elif name not in trial.arrays and type(value) in (int, float) and name not in runs[0].sites:
            found.append(Variable(name, "constant", False, torch.tensor(value)))
    return found


def _dims(name: str, count: int, plates: Mapping[int, str]) -> tuple[str, ...]:
    return tuple(plates.get(i, f"{name}_dim_{i}") for i in range(count))


def _site(
    trial: Trial, sightings: list[Sighting], axes: Axes, argument: str | None, survey: Survey
) -> Variable:
    seen, spec = sightings[0], trial.spec
    name, axis = seen.name, axes.get(seen.name)

    def per_unit(shape: Any) -> tuple[Any, ...]:
        return tuple(size for i, size in enumerate(shape) if i != axis)

    named: list[str | None] = [None] * seen.value.dim()
    for plate in seen.plates if seen.kind == "sample" else ():
        if plate.name not in (*survey.sites, *spec.parameters, *_RESERVED, PLATE):
            named[plate.dim - seen.fn.event_dim] = plate.name
    dims = _dims(name, len(per_unit(named)), {i: p for i, p in enumerate(per_unit(named)) if p})
    derived: Sources | None = None
    if seen.obs is not None and argument is None:
        derived = seen.obs_reads
        if latent := sorted(s.name for s in derived if s.origin != "argument"):
            raise ModelError(
                f"The `obs=` of site {name!r} is computed from {listing(latent)}, which is not "
                "data. Move that part into the distribution, and observe the column itself."
            )
    columns: Any = ()
    labels = trial.labels.get(argument or "", {})
    if name in axes and seen.kind != "factor" and not derived:
        columns = spec.locate(trial.table, argument, name)
        if columns and not labels:
            labels = labels_in(trial.table, columns)
        columns = spec.columns.get(argument or name, spec.columns.get(name)) or columns
        columns = each(columns or argument or name)
    base = unwrap(seen.fn)
    while isinstance(base, td.TransformedDistribution):
        base = unwrap(base.base_dist)
    noise = spec.noise.get(name) or spec.noise.get(argument or "") or Default()
    classes = None
    if isinstance(unwrap(seen.fn), td.Categorical | td.Bernoulli):
        classes = base.param_shape[-1] if isinstance(base, td.Categorical) else 2
    same_support = len({repr(s.support) for s in sightings}) == 1
    return Variable(
        name,
        seen.kind,
        name in axes,
        (seen.value if axis is None else seen.value.select(axis, 0)).clone(),
        axis,
        dims,
        reads=NOTHING.union(*(s.reads for s in sightings)),
        argument=argument,
        observed_from=derived,
        columns=columns,
        labels=labels,
        plates=tuple((plate.name, plate.dim) for plate in seen.plates),
        event_dim=seen.fn.event_dim,
        family=type(unwrap(seen.fn)).__name__ if seen.kind == "sample" else "",
        support=seen.support if same_support else td.constraints.real,
        moving_support=seen.moving_support or not same_support,
        elementwise=seen.kind != "sample" or not unwrap(seen.fn).event_shape,
        scaled=seen.scaled,
        discrete=not seen.value.is_floating_point()
        or (seen.kind == "sample" and validity.support(base).is_discrete),
        masked=seen.masked,
        classes=classes,
        ordered=isinstance(base, OrderedLogistic)
        or (classes != 2 and (classes is None or isinstance(noise, Quantile))),
        noise=noise,
        noise_shape=per_unit(seen.noise_shape),
        coupling=seen.coupling,
        noise_problem=next((s.noise_problem for s in sightings if s.noise_problem), ""),
    )


def _check_acyclic(program: Program) -> None:
    try:
        cycle = nx.find_cycle(nx.DiGraph(program.children))
    except nx.NetworkXNoCycle:
        return
    path = " -> ".join(repr(name) for name in (*(a for a, _ in cycle), cycle[0][0]))
    raise ModelError(
        f"A variable is among its own causes: {path}. An `obs=` argument is the site itself, so "
        "its mechanism cannot read it. For a series, give each step its own site."
    )
