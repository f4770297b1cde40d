"""From what the user passes to `do`, to interventions whose answers will be right."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import QueryError, listing
from cfpp.reading.rereading import refuse_unseen_path
from cfpp.runtime.arithmetic import Arithmetic
from cfpp.runtime.isolation import isolated
from cfpp.runtime.snapshot import snapshot
from cfpp.structure.evidence import check_values
from cfpp.structure.variables import Target, padded
from cfpp.worlds.abduction import Abduction, Recoupling
from cfpp.worlds.arrays import align, codes_of_amounts
from cfpp.worlds.intervention import Factual, Intervention, Readable
from cfpp.worlds.over_time.do_values import as_labelled
from cfpp.worlds.over_time.history_plan import changed_lags, in_a_period, lag_intervention
from cfpp.worlds.over_time.rules import rule_of
from cfpp.worlds.soundness.derived_columns import refuse_stale_columns
from cfpp.worlds.soundness.factual_reads import check_sound
from cfpp.worlds.soundness.unseen_paths import refuse_unseen_dependence


def _intervention(
    abduction: Abduction, name: str, target: Target, value: Any
) -> tuple[Intervention, dict[str, Any]]:
    v, what = target.variable, f"The value for {name!r}"
    is_computed = callable(value) or isinstance(value, torch.distributions.Distribution)
    if abduction.by_row and is_computed:
        return _rule_over_time(abduction, name, target, snapshot(value)), {}
    if is_computed or isinstance(value, Factual):
        intervention = Intervention(name, target, snapshot(value))
        if intervention.is_rule:
            _check_one_row_at_a_time(abduction, intervention)
        return intervention, {}
    if v.over_time:
        value = as_labelled(value, target, abduction.timeline.panel, what)
    aligned = align(abduction, value, what, target.dims, target.shape)
    if abduction.by_row and "time" in aligned.extra:
        raise QueryError(
            f"{name!r} is the same in every period, so it takes no value over time. Make it a "
            "column, or a site inside `with cfpp.units():`."
        )
    if (aligned.is_lazy or aligned.values.shape[1] > 1) and not v.per_unit:
        raise QueryError(
            f"{name!r} is shared by all units, so it takes one value, not one for each. "
            "To vary it, make it a column or a site inside `with cfpp.units():`."
        )
    values: Any
    if aligned.is_lazy:
        given = aligned.tiled(what)

        def read(draws: slice, rows: slice) -> Tensor:
            tile = given.read(draws, rows)
            if target.labels and target.labels.amounts:
                tile = codes_of_amounts(tile, target.labels, what)
            return _checked(abduction, target, tile, what, Units(abduction.units.index[rows]))

        values, of_unknown_origin = replace(given, read=read), True
    else:
        values = aligned.numbers(target.labels, what).clone()
        _checked(abduction, target, values, what, abduction.units if values.shape[1] > 1 else None)
        of_unknown_origin = values.shape[0] * values.shape[1] > 1
    is_partial = v.over_time and (aligned.is_lazy or bool(values.isnan().any()))
    grid = tuple(aligned.extra)
    return Intervention(name, target, values, grid, of_unknown_origin, is_partial), aligned.extra


def _rule_over_time(abduction: Abduction, name: str, target: Target, value: Any) -> Intervention:
    """A distribution is drawn from anew in each period, as if a rule returned it."""
    assert abduction.program.of_one_period
    if not target.variable.over_time:
        raise QueryError(f"{name!r} is the same in every period, so it takes a value, not a rule.")
    is_random = isinstance(value, torch.distributions.Distribution)
    function = (lambda _: value) if is_random else value
    return Intervention(
        name,
        target,
        rule_of(function, name, abduction.program.of_one_period, abduction.timeline.panel),
    )


def _checked(
    abduction: Abduction, target: Target, values: Tensor, what: str, units: Units | None
) -> Tensor:
    value_axes = range(2, 2 + len(target.shape))
    laid = values.movedim(tuple(value_axes), tuple(range(-len(value_axes), 0))).transpose(0, 1)
    laid = laid.expand((*laid.shape[: laid.dim() - len(value_axes)], *target.shape))
    if abduction.program.of_one_period and target.variable.over_time:
        target = target._replace(
            variable=abduction.program.of_one_period.variables[target.variable.name]
        )
    elif laid.isnan().any():
        where = f" {units.where(laid.isnan())}" if units else ""
        raise QueryError(
            f"{what} is missing{where}. To leave some units as they are, give them their present "
            "values, as in `world[name].where(keep, value)`, or use a rule."
        )
    check_values(target, laid, what, units, QueryError)
    return values


def _check_one_row_at_a_time(abduction: Abduction, intervention: Intervention) -> None:
    """A model that runs a unit at a time would show a rule like `x - x.mean()` only that unit."""
    program, n = abduction.program, min(len(abduction.units), 6)
    if n == 1 or not program.rows.run_apart:
        return

    def follow(rows: Tensor) -> Tensor:
        def read(name: str) -> Tensor:
            v = program.variables[name]
            steps = padded(rows % 2 if v.discrete else rows, 1 + len(v.shape))
            start = v.filler(len(rows))
            start = torch.zeros_like(start) if v.discrete else start
            return start + steps if v.per_unit else start

        so_far = Readable(program, intervention.target.variable.name, read)
        with isolated(), Arithmetic(None):
            return intervention.follow(so_far, abduction, torch.tensor(0), rows)

    try:
        together = follow(torch.arange(n))
        alone = torch.cat([follow(torch.tensor([i])) for i in range(n)])
    except (RuntimeError, ValueError, IndexError):  # it is written for one unit, or fails later
        return
    if not torch.allclose(together, alone, equal_nan=True):
        raise QueryError(
            f"The rule for {intervention.name!r} looks across units, but this model runs one unit "
            "at a time. Compute the constant (a mean, a median) outside the rule."
        )


def intervene(
    abduction: Abduction,
    interventions: Sequence[Intervention],
    grid: Mapping[str, Any],
    values: Mapping[str, Any],
) -> tuple[tuple[Intervention, ...], dict[str, Any]]:
    """The interventions and the grid after one more `do`."""
    kept, grids, added = list(interventions), [], list[Intervention]()
    for name, value in values.items():
        for target in abduction.program.targets(name):
            intervention, extra = _intervention(abduction, name, target, value)
            if twin := next((s for s in added if s.target == target), None):
                raise QueryError(f"{twin.name!r} and {name!r} are one variable. Set it once.")
            kept = [
                s
                for s in kept
                if s.target.variable is not target.variable
                or intervention.is_partial
                or target.column not in (None, s.target.column)
            ]
            kept.append(intervention)
            added.append(intervention)
            grids.append(extra)
    older = {dim for s in kept if s.grid and s not in added for dim in s.grid}
    merged = {dim: labels for dim, labels in grid.items() if dim in older}
    for dim, labels in (item for extra in grids for item in extra.items()):
        if not np.array_equal(merged.setdefault(dim, labels), labels):
            raise QueryError(
                f"Two interventions have a dimension {dim!r} with different labels: "
                f"{listing(merged[dim].tolist())} and {listing(labels.tolist())}. Rename one."
            )
    if abduction.by_row:
        _check_in_a_period(abduction, kept)
    else:
        check_sound(abduction.program, kept)
        refuse_stale_columns(abduction, kept)
        refuse_unseen_dependence(abduction, kept, merged)
    return tuple(kept), merged


def _check_in_a_period(abduction: Abduction, interventions: Sequence[Intervention]) -> None:
    """The checks on rows, in which the lags that change count as set."""
    assert abduction.by_row
    by_row, period = abduction.by_row, abduction.by_row.program
    of_rows = [in_a_period(intervention, period) for intervention in interventions]
    lags = changed_lags(abduction, interventions, period.spec.lags)
    of_rows += [lag_intervention(period, lag) for lag in lags]
    check_sound(period, of_rows)
    refuse_stale_columns(by_row, of_rows)
    constants = (i for i in of_rows if i.target.variable.kind == "constant")
    for one in (i for i in constants if isinstance(i.value, Tensor)):
        for number in one.value.aminmax():
            refuse_unseen_path(
                period, by_row.evidence.values, {one.name: number}, len(by_row.units)
            )


def recouple(
    abduction: Abduction, correlations: Mapping[str, float], across: str
) -> dict[str, Recoupling]:
    """The recouplings after one more call of `recouple`."""
    program, level = abduction.program, abduction.program.target(across)
    seen = abduction.levels(level)
    if level.shape or not (level.variable.discrete or seen is not None):
        raise QueryError(f"`across` must be one discrete variable, and {across!r} is not.")
    recouplings = dict(abduction.recoupled)
    for name, rho in correlations.items():
        v = program.target(name).variable
        if v.kind != "sample" or not v.per_unit or v.noise_problem or v.noise_shape != v.shape:
            raise QueryError(
                f"{name!r} has no scalar noise of a unit's own to recouple. Name a `pyro.sample` "
                "site: for an equation its noise site, and for a Categorical choose "
                "`cfpp.noise.Quantile()`."
            )
        if level.variable.name in program.descendants([v.name]):
            raise QueryError(
                f"{name!r} causes {across!r}, so its noise cannot depend on that level."
            )
        lowest = -1 if seen is not None and len(seen) <= 2 else 0
        if not lowest <= rho <= 1:
            raise QueryError(
                f"The correlation across {across!r} must be from {lowest} to 1, not {rho!r}."
            )
        recouplings[v.name] = Recoupling(float(rho), level)
    return recouplings
