"""A fit in ArviZ's terms."""

from typing import Any

import numpy as np
import torch
import xarray as xr

from cfpp import arviz_bridge
from cfpp.inference import per_unit
from cfpp.inference.fitting import Posterior
from cfpp.inference.joint import Joint, State
from cfpp.inference.roles import in_rows
from cfpp.program.facts import Facts
from cfpp.program.isolation import isolated
from cfpp.program.tiles import allocate, cut, spans
from cfpp.program.variables import Target, Variable
from cfpp.worlds import arrays
from cfpp.worlds.world import World


def posterior(facts: Facts) -> xr.Dataset:
    variables = facts.program.variables
    derived = [
        name
        for name, v in variables.items()
        if v.kind == "deterministic"
        and not (v.per_unit or v.pooled)
        and facts.program.ancestors([name]) & facts.shared.keys()
    ]
    found = World(facts).to_dataset([k for k in variables if k in facts.shared or k in derived])
    for name, value in facts.points.items():
        if facts.program.points[name].weight is None:
            dims = [f"{name}_dim_{i}" for i in range(value.dim())]
            found[name] = arrays.labelled(
                facts, value.detach().expand(facts.size[0], *value.shape).clone(), name, dims, {}
            )
    return found


def _log_likelihood(facts: Facts, fitted: Posterior, names: dict[str, str]) -> xr.Dataset:
    """Each observed site's. Where unknowns tie a row's sites together, the whole row's, with them
    integrated out."""
    unknowns, total = fitted.unknowns, facts.size[0]
    tied = bool(unknowns.summed or unknowns.links or unknowns.free)
    if unknowns.free and facts.program.spec.interference:
        return xr.Dataset()
    kept = ["row"] if tied else [k for k in names if facts.program.variables[k].kind == "sample"]
    found = {name: allocate(facts.size, "The log likelihood") for name in kept}
    with isolated(facts.seed), torch.no_grad():
        joint = Joint(unknowns)
        for part in spans(slice(0, total), joint.width):
            shared = {name: cut(a, part) for name, a in facts.shared.items()}
            evaluation = joint(
                State(shared, facts.points, {k: a[part] for k, a in fitted.free.items()})
            )
            for name in kept:
                found[name][part] = (evaluation.rows if tied else evaluation.terms[name])[
                    :, joint.kind
                ]
        for rows, values in per_unit.log_marginals(facts, unknowns, fitted.free):
            found["row"][:, rows] = values
    label = next(iter(names.values())) if len(names) == 1 else "row"
    roles, result = unknowns.roles, {}
    seen = {k: in_rows(roles.exact[k] | roles.interval[k]) for k in names}
    for key, values in found.items():
        name = names.get(key, label)
        known = seen.get(key, torch.stack(list(seen.values())).any(0)).cpu().numpy()
        array = arrays.labelled(facts, values, key, ["unit"], {})
        # To `loo`, a missing cell would be an observation that is always predicted.
        if not known.all():
            array = array.isel(unit=known).reset_coords(drop=True).rename(unit=f"{name}_unit")
        result[name] = array
    return xr.Dataset(result)


def _observed(facts: Facts) -> list[Variable]:
    given = {*facts.evidence.values, *facts.evidence.bounds}
    return [v for v in facts.program.variables.values() if v.per_unit and v.name in given]


def plain_groups(facts: Facts, fitted: Posterior) -> dict[str, xr.Dataset]:
    """The groups that take no run of the model over draws and units."""
    stats = {name: (("chain", "draw"), values) for name, values in fitted.stats.items()}
    sampling = {"chain": np.arange(facts.chains), "draw": np.arange(facts.draws)}
    groups = {"posterior": posterior(facts), "sample_stats": xr.Dataset(stats, sampling)}
    values = facts.evidence.values
    for group, is_site in (("observed_data", True), ("constant_data", False)):
        data = {}
        for v in (v for v in _observed(facts) if v.is_site == is_site and v.name in values):
            coords = facts.units.coords() | arrays.own_coords(facts.program, v)
            dims = "unit", *Target(v).dims
            data[v.name] = xr.DataArray(values[v.name].cpu().numpy().copy(), coords, dims)
        groups[group] = xr.Dataset(data)
    return groups


def to_arviz(facts: Facts, fitted: Posterior, replicates: World) -> Any:
    names = {v.name: v.name for v in _observed(facts) if v.is_site}
    groups = plain_groups(facts, fitted) | {"log_likelihood": _log_likelihood(facts, fitted, names)}
    groups["posterior_predictive"] = replicates.to_dataset(names).compute()  # ArviZ needs it whole
    return arviz_bridge.container({name: data for name, data in groups.items() if data})
