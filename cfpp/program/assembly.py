"""From surveys of a model, to its variables and its program."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import networkx as nx
import torch
import torch.distributions as td
from pyro.distributions import OrderedLogistic

from cfpp.errors import ModelError, listing, unknown_name
from cfpp.handlers.units import PLATE
from cfpp.noise import Default, Quantile
from cfpp.noise.families import unwrap
from cfpp.program import coding, independence, trials, validity
from cfpp.program.dependence import NOTHING, Source, Sources
from cfpp.program.spec import Spec, each, labels_in
from cfpp.program.survey import Sighting, Survey
from cfpp.program.trials import Trial
from cfpp.program.variables import Program, Variable

Axes = dict[str, int | None]  # for each site that belongs to units, where its rows are
_RESERVED = ("chain", "draw", "unit")


def assemble(trial: Trial, runs: list[Survey], axes: Axes, fixed_rows: int | None) -> Program:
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
