"""From captures of a model, to its variables and its program."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import networkx as nx
import torch
import torch.distributions as td
from pyro.distributions import OrderedLogistic

from cfpp.errors import ModelError, listing, unknown_name
from cfpp.handlers import sites
from cfpp.handlers.groups import grouping_of
from cfpp.handlers.units import PLATE
from cfpp.noise import Default, Quantile
from cfpp.noise.families import unwrap
from cfpp.reading.analysis import Analysis
from cfpp.reading.arguments import CallArguments
from cfpp.reading.axes import with_axes_labelled
from cfpp.reading.capture import Capture, SiteRecord
from cfpp.reading.group_axes import with_groups_read
from cfpp.reading.labels import settle_labels
from cfpp.reading.row_independence import with_rows_read
from cfpp.structure import validity
from cfpp.structure.operators import NOTHING, Place, Source, Sources
from cfpp.structure.rows import RowKind, Rows
from cfpp.structure.spec import Columns, Spec, each, has_rows, numbers_in
from cfpp.structure.variables import Program, Variable

Axes = dict[str, int | None]  # for each site that belongs to units, where its rows are
_RESERVED = ("chain", "draw", "unit")


def assemble(call: CallArguments, runs: list[Capture], axes: Axes, size: int | None) -> Program:
    """The program that some captures show. `size` is the model's number of rows, if it is fixed."""
    spec, first = call.spec, runs[0]
    _check_names(spec, first, axes)
    if call.for_fit and not call.one_unit:
        _check_attributes(call, first, axes)
    # Unless Python reads a value, every run applies the same operators.
    analyses = [Analysis(run) for run in (runs if first.is_read_by_python else runs[:1])]
    carriers = _carriers(call, first)
    owner = {a: carriers.get(a, f"{a} (argument)" if a in first.sites else a) for a in call.arrays}

    def variables_of(sources: Sources) -> frozenset[str]:
        of_variables = (s for s in sources if s.origin in ("site", "argument"))
        return frozenset(owner[s.name] if s.origin == "argument" else s.name for s in of_variables)

    variables = {v.name: v for v in _arguments(call, runs, owner, carriers)}
    constants = frozenset(v.name for v in variables.values() if v.kind == "constant")
    earlier = set(variables)
    for name, record in first.sites.items():
        variable = _site(call, [run.sites[name] for run in runs], axes, analyses)
        parents = variables_of(variable.reads)
        if any(analysis.follows_a_branch(name) for analysis in analyses):
            parents |= earlier  # the branch not taken may read anything
        if any(Source("argument", record.argument or "") in a.escaped for a in analyses):
            parents -= {name}  # `assert (y >= 0).all()` does not make `y` its own cause
        variables[name] = replace(variable, parents=parents | constants)
        if variable.kind != "factor":
            earlier.add(name)

    kind = RowKind.INTERFERING if spec.interference else RowKind.UNPROVEN
    in_plate = any(p.size == first.rows for name in axes for p in first.sites[name].plates)
    program = Program(
        spec=spec,
        variables=settle_labels(variables, analyses, spec.lags),
        carriers={a: values[0].clone() for a, values in call.arrays.items()},
        constants=call.constants,
        params=dict(call.params),
        rows=Rows(RowKind.ONE_UNIT if call.one_unit else kind, size, in_plate),
        operators=analyses[0].graph.of_equations(),
        computed_indices={
            place: variables_of(s) for a in analyses for place, s in a.computed_indices.items()
        },
        branched=NOTHING.union(*(analysis.branched for analysis in analyses)),
        loose_weights=any(run.tracer.loose_weights for run in runs),
        covariance_of_rows=NOTHING.union(*(analysis.covariance_of_rows for analysis in analyses)),
        writes=any(run.tracer.writes for run in runs),
        escaped=NOTHING.union(*(analysis.escaped for analysis in analyses)),
        returns_more=first.returns_more,
        integrates=first.integrates,
    )
    program = with_rows_read(program, analyses, runs)
    _check_acyclic(program)
    return with_axes_labelled(with_groups_read(program, analyses[0]), analyses[0])


def _check_names(spec: Spec, capture: Capture, axes: Axes) -> None:
    names = [*spec.parameters, *capture.sites]
    for name in (*spec.columns, *spec.noise):
        if name not in names:
            raise unknown_name(name, names)
    for name in names:
        if name in _RESERVED:
            raise ModelError(f"{name!r} names a dimension of every result. Rename the variable.")
        if f"{name}_observed" in capture.sites and f"{name}_unobserved" in capture.sites:
            raise ModelError(
                f"Site {name!r} uses `obs_mask=`, which splits it in three. Remove the mask, and "
                "leave the unobserved cells of the table empty."
            )
    if not axes:
        raise ModelError(
            "No site has one value for each row. Put the sites that belong to a unit inside "
            "`with cfpp.units():`."
        )


def _check_attributes(call: CallArguments, capture: Capture, axes: Axes) -> None:
    """A `PyroSample` is drawn where it is first read, so a prior can slip into the units' plate."""
    for name in axes:
        record = capture.sites[name]
        has_data = record.obs is not None or call.spec.locate(call.table, name)
        if record.attribute == "distribution" and not has_data:
            raise ModelError(
                f"The `PyroSample` {name!r} is first read inside the plate over units, so each row "
                "would get one of its own, and the fit would learn nothing of it. If it is shared, "
                f"read it once before the plate, as in `module.{name}`. If each unit has its own, "
                "draw it with `pyro.sample`."
            )


def _totals_are_data(call: CallArguments, record: SiteRecord, columns: Columns | None) -> bool:
    """Pyro's `Multinomial` takes one total for all rows, so people leave it out, and it is 1."""
    fn = unwrap(record.fn)
    if not isinstance(fn, td.Multinomial) or fn.total_count != 1:
        return False
    if record.obs is not None and not record.argument:
        return bool((record.obs.sum(-1) > 1).any())
    return bool(columns and (numbers_in(call.table, columns, {}).values.sum(-1) > 1).any())


def _carriers(call: CallArguments, capture: Capture) -> dict[str, str]:
    """The site that each `obs=` argument stands for."""
    observing = {argument: capture.sites_observing(argument) for argument in call.arrays}
    for argument, names in observing.items():
        if len(names) > 1:
            raise ModelError(
                f"The argument {argument!r} is the `obs=` of {listing(names)}, so it has more than "
                "one mechanism. Give each variable a single site."
            )
    return {argument: names[0] for argument, names in observing.items() if names}


def _arguments(
    call: CallArguments, runs: list[Capture], owner: Mapping[str, str], carriers: Mapping[str, str]
) -> list[Variable]:
    variables = []
    for name, parameter in call.spec.parameters.items():
        value: Any = call.constants.get(name, parameter.default)
        if name in call.arrays and name not in carriers:
            columns = call.spec.columns.get(name, name)
            example = call.arrays[name][0].clone()
            variables.append(
                Variable(
                    owner[name],
                    "argument",
                    True,
                    example,
                    None if call.one_unit else 0,
                    _dims(owner[name], example.dim(), {}),
                    argument=name,
                    columns=each(columns),
                    labels=call.labels.get(name, {}),
                    discrete=not example.is_floating_point(),
                )
            )
        elif name not in call.arrays and type(value) in (int, float) and name not in runs[0].sites:
            variables.append(Variable(name, "constant", False, torch.tensor(value)))
    return variables


def _dims(name: str, count: int, plates: Mapping[int, str]) -> tuple[str, ...]:
    return tuple(plates.get(i, f"{name}_dim_{i}") for i in range(count))


def _plate_dims(
    spec: Spec, capture: Capture, record: SiteRecord, axis: int | None
) -> dict[int, str]:
    """The names that a site's plates give to its axes, counted without that of the rows."""
    if record.kind != "sample":
        return {}
    named: list[str | None] = [None] * record.value.dim()
    for plate in record.plates:
        grouping = grouping_of(plate.name)
        if grouping and axis is not None:
            raise ModelError(
                f"Site {record.name!r} is inside `cfpp.groups({grouping!r})`, but has a value for "
                "each row. Close that plate before `cfpp.units()` opens, and let each row look up "
                f"its group's value, as in `u[{grouping}]`."
            )
        if grouping or plate.name not in (*capture.sites, *spec.parameters, *_RESERVED, PLATE):
            named[plate.dim - record.fn.event_dim] = grouping or plate.name
    kept = (name for i, name in enumerate(named) if i != axis)
    return {i: name for i, name in enumerate(kept) if name}


def _scale_by_row(capture: Capture, record: SiteRecord, axes: Axes) -> Sources | None:
    """What the `poutine.scale` of a unit's site is made from, if it differs between rows."""
    if record.scale is None or record.kind == "deterministic" or record.name not in axes:
        return None
    sources = frozenset(s for s in record.scale.sources if s.origin != "early")
    of_units = any(s.origin == "argument" or s.name in axes for s in sources)
    return sources if of_units or capture.rows in record.scale.shape else None


def _site(
    call: CallArguments, records: list[SiteRecord], axes: Axes, analyses: list[Analysis]
) -> Variable:
    record, spec, capture = records[0], call.spec, analyses[0].capture
    argument = record.argument
    name, axis = record.name, axes.get(record.name)
    example = (record.value if axis is None else record.value.select(axis, 0)).clone()
    named = {0: record.hints.dim} if record.hints.dim else _plate_dims(spec, capture, record, axis)
    dims = _dims(name, example.dim(), named)
    groups = tuple(dim for dim in dims if dim in spec.groups)
    derived: Sources | None = None
    if record.obs is not None and argument is None:
        derived = analyses[0].observed_from(name)
        if latent := sorted(s.name for s in derived if s.origin != "argument"):
            raise ModelError(
                f"The `obs=` of site {name!r} is computed from {listing(latent)}, and not from "
                "data alone. Move that part into the distribution, and observe the column itself: "
                'for `pyro.sample("e", dist.Normal(0, s), obs=y - m)`, write '
                '`pyro.sample("y", dist.Normal(m, s), obs=y)`.'
            )
    columns: Any = ()
    labels = call.labels.get(argument or "", {})
    if (name in axes or groups) and record.kind != "factor" and not derived:
        columns = spec.locate(call.table, argument, name)
        if columns and not labels and (name in axes or has_rows(call.table, columns)):
            labels = spec.labels_of(name, call.table, columns)
        columns = spec.columns.get(argument or name, spec.columns.get(name)) or columns
        columns = each(columns or argument or name)
    base = unwrap(record.fn)
    while isinstance(base, td.TransformedDistribution):
        base = unwrap(base.base_dist)
    noise = spec.noise.get(name) or spec.noise.get(argument or "") or Default()
    classes = None
    if isinstance(unwrap(record.fn), td.Categorical | td.Bernoulli):
        classes = base.param_shape[-1] if isinstance(base, td.Categorical) else 2
    same_support = len({repr(s.support) for s in records}) == 1
    support = record.support if same_support else td.constraints.real
    total_from_data = _totals_are_data(call, record, spec.locate(call.table, argument, name))
    return Variable(
        name,
        record.kind,
        name in axes,
        example,
        axis,
        dims,
        groups,
        reads=NOTHING.union(*(analysis.reads(name) for analysis in analyses)),
        early_reads=frozenset[str]().union(*(a.early_reads(name) for a in analyses)),
        computed_indices=frozenset[Place]().union(*(a.computed_indices_of(name) for a in analyses)),
        argument=argument,
        observed_from=derived,
        columns=columns,
        labels=labels,
        plates=tuple((plate.name, plate.dim) for plate in record.plates),
        event_dim=record.fn.event_dim,
        family=type(unwrap(record.fn)).__name__ if record.kind == "sample" else "",
        support=validity.COUNTS if total_from_data else support,
        total_from_data=total_from_data,
        moving_support=record.moving_support or not same_support,
        support_from=record.support_from,
        elementwise=record.kind != "sample" or not unwrap(record.fn).event_shape,
        scaled=record.scaled,
        scaled_by=_scale_by_row(capture, record, axes),
        discrete=not record.value.is_floating_point()
        or (record.kind == "sample" and validity.support(base).is_discrete),
        seems_binary=all(bool(((r.value == 0) | (r.value == 1)).all()) for r in records),
        masked=record.masked,
        masked_in_event=sites.has_mask_in_event(record.fn),
        has_mean=all(s.has_mean for s in records) and not total_from_data,
        classes=classes,
        ordered=isinstance(base, OrderedLogistic)
        or (classes != 2 and (classes is None or isinstance(noise, Quantile))),
        noise=noise,
        noise_shape=tuple(size for i, size in enumerate(record.noise_shape) if i != axis),
        coupling=record.coupling,
        noise_problem=next((s.noise_problem for s in records if s.noise_problem), ""),
        hints=record.hints,
    )


def _check_acyclic(program: Program) -> None:
    try:
        cycle = nx.find_cycle(nx.DiGraph(program.children))
    except nx.NetworkXNoCycle:
        return
    path = " -> ".join(repr(name) for name in (*(a for a, _ in cycle), cycle[0][0]))
    raise ModelError(
        f"A variable is among its own causes: {path}. An `obs=` argument is the site itself, so "
        "its mechanism cannot read it. For its value in an earlier period, use `cfpp.lag`, with "
        "`SCM(model, unit=..., time=...)`."
    )
