"""Knowing a model again by the numbers that it gives, so that its text and its names may change."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.distributions import constraints

from cfpp.errors import StorageError, listing
from cfpp.handlers import sites
from cfpp.handlers.sites import Site
from cfpp.inference.density.blocks import patterns
from cfpp.inference.density.invertibility import spread_out
from cfpp.reading.probe import mechanisms
from cfpp.runtime.execution import ModelFailure, attempt
from cfpp.runtime.isolation import isolated
from cfpp.storage import beyond_data
from cfpp.structure import validity
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy.tiled_outputs import gather
from cfpp.worlds.plan import Output, Plan

_ROWS = 2000  # evenly spaced ones, on which a long table's model is tried
_LEVELS = 50  # up to which a column is taken to be discrete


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
    counted = torch.as_tensor(True if mask is None else mask)
    return torch.where(counted, density, 0.0) * sites.scale(site)


def _at_fixed_noise(v: Variable, site: Site, value: Tensor) -> Tensor:
    """Two mechanisms can have one law, and other counterfactuals."""
    if v.noise_problem:
        return value
    return v.noise.to_value(site["fn"], torch.full(v.noise.shape(site["fn"]), 0.7))


def _marks(program: Program, params: Mapping[str, Tensor], values: Any, rows: int) -> list[Any]:
    with isolated(), torch.no_grad():
        measures = _weighted_density, _at_fixed_noise
        return [mechanisms(program, values, rows, params, measure) for measure in measures]


def _telling_rows(abduction: Abduction) -> Tensor:
    """Evenly spaced rows, each column's extremes, and each mix of the discrete columns."""
    n, variables = len(abduction.units), abduction.program.variables
    if n <= _ROWS or not abduction.program.rows.can_split():
        return torch.arange(n)
    tables = (
        a.reshape(n, -1) for k, a in abduction.evidence.values.items() if variables[k].per_unit
    )
    columns = [column.nan_to_num() for table in tables for column in table.T]
    few = [column for column in columns if len(column.unique()) <= _LEVELS]
    rows = [torch.linspace(0, n - 1, _ROWS).long(), patterns(few, n)[0][-_ROWS:]]
    rows += [patterns([column], n)[0] for column in few]
    rows += [torch.stack([column.argmin(), column.argmax()]) for column in columns]
    return torch.cat(rows).unique()


def _probes(abduction: Abduction, rows: Tensor) -> Iterator[dict[str, Tensor]]:
    """A draw as it is; with its rows shuffled; and with unusual values where unobserved."""
    variables = abduction.program.variables
    chosen = [
        v
        for k, v in variables.items()
        if v.kind == "sample" or (v.argument and k in abduction.known)
    ]
    drawn = gather(Plan(abduction, (), [Output(v.name) for v in chosen]), draws=slice(1))
    values = {
        v: a[0][rows] if v.per_unit else a[0] for v, (a, _) in zip(chosen, drawn, strict=True)
    }
    yield {v.name: a for v, a in values.items()}
    with isolated():
        mixed = {v.name: a[torch.randperm(len(a))] if v.per_unit else a for v, a in values.items()}
        hidden = (
            v
            for v in chosen
            if v.per_unit and v.kind == "sample" and v.name not in abduction.observed
        )
        unusual = {}
        for v in hidden:
            unusual[v.name] = spread_out(v, (len(rows),))
            if v.support is constraints.real:  # out to the tails, on the site's own scale
                unusual[v.name] = unusual[v.name] + 3 * mixed[v.name]
    yield mixed
    if unusual:
        yield mixed | unusual


def take(abduction: Abduction) -> dict[str, Any]:
    """What a file keeps of a model, for `check`."""
    program, rows = abduction.program, _telling_rows(abduction)
    as_drawn, *others = _probes(abduction, rows)
    probes = [(as_drawn, _marks(program, abduction.params, as_drawn, len(rows)))]
    for values in others:
        marks = attempt(_marks, program, abduction.params, values, len(rows))
        if not isinstance(marks, ModelFailure):  # a model may reject values that never met
            probes.append((values, marks))
    computed = _computed_evidence(program, abduction.evidence)
    taken = {"sites": _outline(program), "rows": len(rows), "probes": probes, "obs": computed}
    taken["beyond"] = beyond_data.fingerprint(program, abduction.params, as_drawn, len(rows))
    return taken | {"whole_density": True}  # which tells these from files of cfpp 0.2.0


def _computed_evidence(program: Program, evidence: Evidence) -> dict[str, Tensor]:
    """What comes from the model's own `obs=` expressions, and not straight from the table."""
    computed = (name for name, v in program.variables.items() if v.observed_from is not None)
    return {name: evidence.values[name] for name in computed if name in evidence.values}


def _agree(old: Tensor, new: Tensor) -> bool:
    typical = float(old.abs().nan_to_num(0, 0).median()) if old.numel() else 0.0
    return old.shape == new.shape and torch.allclose(new, old, 1e-7, 1e-7 * typical, True)


def _compare(before: Mapping[Any, Tensor], now: Mapping[Any, Tensor], what: str) -> None:
    for name in {**before, **now}:
        if name not in before or name not in now or not _agree(before[name], now[name]):
            raise changed(f"{what} {name!r} gives other numbers")


def _misread_by_0_2(program: Program, evidence: Evidence) -> set[str]:
    """The sites whose density cfpp 0.2.0 may have got wrong.

    It ignored a Delta's `log_density` and a mask inside `.to_event()`, counted an interval under a
    mask, and applied `poutine.scale` to the Jacobian of a bounded latent.
    """
    misread = set()
    for name, v in program.variables.items():
        is_latent = v.kind == "sample" and name not in evidence.values
        is_bounded = v.support is not constraints.real and not v.discrete
        if (
            name.endswith(sites.DELTA_DENSITY)
            or v.masked_in_event
            or (v.masked and name in evidence.bounds)
            or (v.scaled and is_latent and is_bounded)
        ):
            misread.add(name)
    return misread


def check(
    saved: Mapping[str, Any], program: Program, evidence: Evidence, params: Mapping[str, Tensor]
) -> set[str]:
    """Refuse a model that is not the saved one. Returns the sites that the saved fit misread."""
    misread = set() if "whole_density" in saved else _misread_by_0_2(program, evidence)

    def comparable(by_site: Mapping[Any, Any]) -> dict[Any, Any]:
        return {name: entry for name, entry in by_site.items() if name not in misread}

    shapes = [{k: tuple(a.shape) for k, a in p.items()} for p in (params, program.initial_params())]
    before, now = comparable(saved["sites"]) | shapes[0], comparable(_outline(program)) | shapes[1]
    if differing := [name for name in before | now if before.get(name) != now.get(name)]:
        verb = "has" if len(differing) == 1 else "have"
        raise changed(
            f"{listing(differing)} {verb} been added, removed, reshaped or observed differently"
        )
    _compare(saved["obs"], _computed_evidence(program, evidence), "the `obs=` of site")
    for values, marks in saved["probes"]:
        for old, new in zip(marks, _marks(program, params, values, saved["rows"]), strict=True):
            _compare(comparable(old), comparable(new), "site")
    if "beyond" in saved:  # which files of cfpp 0.2.0 lack
        as_drawn = saved["probes"][0][0]
        if how := beyond_data.difference(saved["beyond"], program, params, as_drawn, saved["rows"]):
            raise changed(how)
    return misread
