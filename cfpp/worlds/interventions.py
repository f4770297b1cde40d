"""From what the user passes to `do`, to settings whose answers will be right."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from types import CellType, FunctionType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import QueryError, listing
from cfpp.program.arithmetic import Arithmetic
from cfpp.program.evidence import check_values
from cfpp.program.facts import Facts, Recoupling
from cfpp.program.isolation import isolated
from cfpp.program.settings import Factual, Readable, Setting
from cfpp.program.staleness import check_products, check_sound
from cfpp.program.variables import Target, padded
from cfpp.worlds.arrays import align


def _frozen(rule: Any) -> Any:
    """A function with the names that it reads bound as they are now. A rule runs later, when a loop
    that made it may have moved on."""
    if not isinstance(rule, FunctionType):
        return rule

    def kept(cell: CellType) -> CellType:
        with suppress(ValueError):  # it is still empty
            return CellType(cell.cell_contents)
        return cell

    cells = rule.__closure__ and tuple(map(kept, rule.__closure__))
    copy = FunctionType(rule.__code__, dict(rule.__globals__), None, rule.__defaults__, cells)
    copy.__kwdefaults__, copy.__qualname__ = rule.__kwdefaults__, "<rule>"
    return copy


def _setting(facts: Facts, name: str, target: Target, value: Any) -> tuple[Setting, dict[str, Any]]:
    if callable(value) or isinstance(value, Factual | torch.distributions.Distribution):
        setting = Setting(name, target, _frozen(value))
        if setting.is_rule:
            _check_one_row_at_a_time(facts, setting)
        return setting, {}
    v, what = target.variable, f"The value for {name!r}"
    aligned = align(facts, value, what, target.dims, target.shape)
    if (aligned.is_lazy or aligned.values.shape[1] > 1) and not v.per_unit:
        raise QueryError(
            f"{name!r} is shared by all units, so it takes one value, not one for each. "
            "To vary it, make it a column or a site inside `with cfpp.units():`."
        )
    values: Any
    if aligned.is_lazy:
        given = aligned.stream(what)

        def read(draws: slice, rows: slice) -> Tensor:
            return _checked(target, given.read(draws, rows), what, Units(facts.units.index[rows]))

        values, opaque = replace(given, read=read), True
    else:
        values = aligned.numbers(target.labels, what).clone()
        _checked(target, values, what, facts.units if values.shape[1] > 1 else None)
        opaque = values.shape[0] * values.shape[1] > 1
    return Setting(name, target, values, tuple(aligned.extra), opaque), aligned.extra


def _checked(target: Target, values: Tensor, what: str, units: Units | None) -> Tensor:
    own = range(2, 2 + len(target.shape))
    laid = values.movedim(tuple(own), tuple(range(-len(own), 0))).transpose(0, 1)
    laid = laid.expand((*laid.shape[: laid.dim() - len(own)], *target.shape))
    if laid.isnan().any():
        where = f" {units.where(laid.isnan())}" if units else ""
        raise QueryError(f"{what} is missing{where}. To leave some units as they are, use a rule.")
    check_values(target, laid, what, units, QueryError)
    return values


def _check_one_row_at_a_time(facts: Facts, setting: Setting) -> None:
    """A model that runs a unit at a time would show a rule like `x - x.mean()` only that unit."""
    program, n = facts.program, min(len(facts.units), 6)
    if n == 1 or not (program.one_unit or program.splits_rows):
        return

    def follow(rows: Tensor) -> Tensor:
        def read(name: str) -> Tensor:
            v = program.variables[name]
            steps = padded(rows % 2 if v.discrete else rows, 1 + len(v.shape))
            return v.filler(len(rows)) * (not v.discrete) + (steps if v.per_unit else 0)

        so_far = Readable(program, setting.target.variable.name, read)
        with isolated(), Arithmetic(None):
            return setting.follow(so_far, facts, torch.tensor(0), rows)

    try:
        together = follow(torch.arange(n))
        alone = torch.cat([follow(torch.tensor([i])) for i in range(n)])
    except (RuntimeError, ValueError, IndexError):  # it is written for one unit, or fails later
        return
    if not torch.allclose(together, alone, equal_nan=True):
        raise QueryError(
            f"The rule for {setting.name!r} looks across units, but this model runs one unit at "
            "a time. Compute the constant (a mean, a median) outside the rule."
        )


def intervene(
    facts: Facts, settings: Sequence[Setting], grid: Mapping[str, Any], values: Mapping[str, Any]
) -> tuple[tuple[Setting, ...], dict[str, Any]]:
    """The settings and the grid after one more `do`."""
    kept, grids, added = list(settings), [], list[Setting]()
    for name, value in values.items():
        for target in facts.program.targets(name):
            setting, extra = _setting(facts, name, target, value)
            if twin := next((s for s in added if s.target == target), None):
                raise QueryError(f"{twin.name!r} and {name!r} are one variable. Set it once.")
            kept = [
                s
                for s in kept
                if s.target.variable is not target.variable
                or target.column not in (None, s.target.column)
            ]
            kept.append(setting)
            added.append(setting)
            grids.append(extra)
    older = {dim for s in kept if s not in added for dim in s.grid}
    merged = {dim: labels for dim, labels in grid.items() if dim in older}
    for dim, labels in (item for extra in grids for item in extra.items()):
        if not np.array_equal(merged.setdefault(dim, labels), labels):
            raise QueryError(
                f"Two interventions have a dimension {dim!r} with different labels: "
                f"{listing(merged[dim].tolist())} and {listing(labels.tolist())}. Rename one."
            )
    check_sound(facts.program, kept)
    check_products(facts, kept)
    return tuple(kept), merged


def recouple(facts: Facts, correlations: Mapping[str, float], across: str) -> dict[str, Recoupling]:
    """The recouplings after one more call of `recouple`."""
    program, level = facts.program, facts.program.target(across)
    seen = facts.levels(level)
    if level.shape or not (level.variable.discrete or seen is not None):
        raise QueryError(f"`across` must be one discrete variable, and {across!r} is not.")
    found = dict(facts.recoupled)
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
        found[v.name] = Recoupling(float(rho), level)
    return found
