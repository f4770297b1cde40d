"""Knowing a model again by the numbers that it gives, so that its text and its names may change."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from cfpp.errors import StorageError, listing
from cfpp.handlers import sites
from cfpp.handlers.sites import Site
from cfpp.inference.blocks import patterns
from cfpp.inference.shapes import spread_out
from cfpp.program import validity
from cfpp.program.evidence import Evidence
from cfpp.program.facts import Facts
from cfpp.program.independence import mechanisms
from cfpp.program.isolation import isolated
from cfpp.program.plan import Ask, Plan
from cfpp.program.variables import Program, Variable, padded
from cfpp.worlds.streams import gather

_ROWS, _LEVELS = 2000, 50


def changed(how: str) -> StorageError:
    return StorageError(
        f"This is not the model that was fitted: {how}. Pass the model as it was, or fit again."
    )


def _outline(program: Program) -> dict[str, Any]:
    return {
        name: (v.kind, v.per_unit, v.shape, v.observed_from is None)
        for name, v in program.variables.items()
        if v.is_site
    }


def _weighted_density(v: Variable, site: Site, value: Tensor) -> Tensor:
    density, mask = validity.log_density(site["fn"], value), sites.mask(site)
    scale, counted = (torch.as_tensor(x) for x in (site["scale"], True if mask is None else mask))
    return torch.where(padded(counted, density.dim()), density, 0.0) * padded(scale, density.dim())


def _at_fixed_noise(v: Variable, site: Site, value: Tensor) -> Tensor:
    """Two mechanisms can have one law, and other counterfactuals."""
    if v.noise_problem:
        return value
    return v.noise.to_value(site["fn"], torch.full(v.noise.shape(site["fn"]), 0.7))


def _marks(program: Program, points: Mapping[str, Tensor], values: Any, rows: int) -> list[Any]:
    with isolated(), torch.no_grad():
        measures = _weighted_density, _at_fixed_noise
        return [mechanisms(program, values, rows, points, measure) for measure in measures]


def _telling_rows(facts: Facts) -> Tensor:
    """Evenly spaced rows, each column's extremes, and each mix of the discrete columns."""
    n, variables = len(facts.units), facts.program.variables
    if n <= _ROWS or not facts.program.tileable:
        return torch.arange(n)
    tables = (a.reshape(n, -1) for k, a in facts.evidence.values.items() if variables[k].per_unit)
    columns = [column.nan_to_num() for table in tables for column in table.T]
    few = [column for column in columns if len(column.unique()) <= _LEVELS]
    rows = [torch.linspace(0, n - 1, _ROWS).long(), patterns(few, n)[0][-_ROWS:]]
    rows += [patterns([column], n)[0] for column in few]
    rows += [torch.stack([column.argmin(), column.argmax()]) for column in columns]
    return torch.cat(rows).unique()


def _probes(facts: Facts, rows: Tensor) -> Iterator[dict[str, Tensor]]:
    """A draw as it is; with its rows shuffled; and with unusual values where unobserved."""
    variables = facts.program.variables
    chosen = [
        v for k, v in variables.items() if v.kind == "sample" or (v.argument and k in facts.known)
    ]
    drawn = gather(Plan(facts, (), [Ask(v.name) for v in chosen]), draws=slice(1))
    values = {
        v: a[0][rows] if v.per_unit else a[0] for v, (a, _) in zip(chosen, drawn, strict=True)
    }
    yield {v.name: a for v, a in values.items()}
    with isolated():
        mixed = {v.name: a[torch.randperm(len(a))] if v.per_unit else a for v, a in values.items()}
        hidden = (
            v for v in chosen if v.per_unit and v.kind == "sample" and v.name not in facts.observed
        )
        unusual = {
            v.name: spread_out(v, (len(rows),))
            + 3 * mixed[v.name] * (v.support is constraints.real)
            for v in hidden
        }
    yield from (mixed, mixed | unusual) if unusual else [mixed]


def take(facts: Facts) -> dict[str, Any]:
    program, rows, probes = facts.program, _telling_rows(facts), list[Any]()
    for values in _probes(facts, rows):
        with suppress(*[Exception] * bool(probes)):  # a model may reject values that never met
            probes.append((values, _marks(program, facts.points, values, len(rows))))
    computed = _computed_evidence(program, facts.evidence)
    return {"sites": _outline(program), "rows": len(rows), "probes": probes, "obs": computed}


def _computed_evidence(program: Program, evidence: Evidence) -> dict[str, Tensor]:
    """What comes from the model's own `obs=` expressions, and not straight from the table."""
    own = (name for name, v in program.variables.items() if v.observed_from is not None)
    return {name: evidence.values[name] for name in own if name in evidence.values}


def _compare(before: Mapping[Any, Tensor], now: Mapping[Any, Tensor], what: str) -> None:
    for name in {**before, **now}:
        old, new = (own.get(name, torch.zeros(0, dtype=torch.float64)) for own in (before, now))
        typical = float(old.abs().nan_to_num(0, 0).median()) if old.numel() else 0.0
        if old.shape != new.shape or not torch.allclose(new, old, 1e-7, 1e-7 * typical, True):
            raise changed(f"{what} {name!r} gives other numbers")


def check(
    saved: Mapping[str, Any], program: Program, evidence: Evidence, points: Mapping[str, Tensor]
) -> None:
    shapes = [{k: tuple(a.shape) for k, a in p.items()} for p in (points, program.initial_points())]
    before, now = saved["sites"] | shapes[0], _outline(program) | shapes[1]
    if differing := [name for name in before | now if before.get(name) != now.get(name)]:
        raise changed(
            f"{listing(differing)} has been added, removed, reshaped or observed otherwise"
        )
    _compare(saved["obs"], _computed_evidence(program, evidence), "the `obs=` of site")
    for values, marks in saved["probes"]:
        for old, new in zip(marks, _marks(program, points, values, saved["rows"]), strict=True):
            _compare(old, new, "site")
