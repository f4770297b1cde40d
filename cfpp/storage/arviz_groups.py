"""A fit in ArviZ's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cfpp.inference import arviz_bridge
from cfpp.inference.density.roles import in_rows
from cfpp.inference.density.row_likelihood import State
from cfpp.inference.hidden_past.likelihood import likelihood_of
from cfpp.inference.sampling import Posterior
from cfpp.inference.selection import selection_chances
from cfpp.inference.units import routes
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import allocate, cut, spans
from cfpp.storage.portable import portable_groups
from cfpp.structure.variables import Target, Variable
from cfpp.worlds import arrays
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.scoring import own_scale
from cfpp.worlds.world import World


def parameter_names(abduction: Abduction) -> list[str]:
    """What was learned, with the sites that are made from auxiliary ones in place of those."""
    program = abduction.program
    names = [
        name
        for name, v in program.variables.items()
        if program.is_made_from_weights(v) or (name in abduction.shared and not v.hints.auxiliary)
    ]
    return [*names, *abduction.params]


def posterior(abduction: Abduction) -> xr.Dataset:
    """The shared latents, what is computed from them alone, and any `pyro.param`."""
    variables, labels = abduction.program.variables, abduction.program.coords
    derived = [
        name
        for name, v in variables.items()
        if v.kind == "deterministic"
        and not (v.per_unit or name in abduction.program.rows.pooled)
        and abduction.program.ancestors([name]) & abduction.shared.keys()
    ]
    shown = (k for k in variables if k in abduction.shared or k in derived)
    draws = World(abduction).to_dataset([k for k in shown if not variables[k].hints.auxiliary])
    for name, value in abduction.params.items():
        if abduction.program.params[name].weight is None:
            dims = [f"{name}_dim_{i}" for i in range(value.dim())]
            coords = {dim: list(labels[dim]) for dim in dims if dim in labels}
            in_every_draw = value.detach().expand(abduction.size[0], *value.shape).clone()
            draws[name] = arrays.labelled(abduction, in_every_draw, name, dims, coords)
    return draws


def _observed(abduction: Abduction) -> list[Variable]:
    """The units' variables that have any data, other than the selection, which is always 1."""
    given = {*abduction.evidence.values, *abduction.evidence.bounds}
    if abduction.is_selected:
        given -= {abduction.evidence.selection_site(abduction.program).name}
    if abduction.by_row:
        given -= {"time"}  # which is a coordinate
    return [v for v in abduction.program.variables.values() if v.per_unit and v.name in given]


def _only_rows(array: xr.DataArray, rows: Tensor, name: str) -> xr.DataArray:
    """The rows under a mask. If that is not all, they get a dimension `<name>_unit`."""
    if rows.all():
        return array
    kept = array.isel(unit=rows.cpu().numpy())
    return kept.reset_coords(drop=True).rename(unit=f"{name}_unit")


def _log_densities(
    abduction: Abduction, fitted: Posterior, sites: Sequence[str], whole_rows: bool
) -> tuple[dict[str, Tensor], Tensor | None]:
    """These sites' log densities in each draw, and if `whole_rows`, the sum over each row's sites.

    A unit's site is over (draws, rows), and a shared one over (draws,). Shared latents are passed
    by value and not by unconstrained coordinates, so their terms have no Jacobian.
    """
    variables, total = abduction.program.variables, abduction.size[0]
    by_row = allocate(abduction.size, "The log likelihood") if whole_rows else None
    by_site = {
        name: allocate(
            abduction.size if variables[name].per_unit else [total], "The log likelihood"
        )
        for name in sites
    }
    with isolated(abduction.seed), torch.no_grad():
        likelihood = likelihood_of(fitted.unknowns)
        for part in spans(slice(0, total), likelihood.width):
            shared = {name: cut(a, part) for name, a in abduction.shared.items()}
            free = {name: a[part] for name, a in fitted.free.items()}
            evaluation = likelihood(State(shared, abduction.params, free))
            if by_row is not None:
                by_row[part] = evaluation.rows[:, likelihood.kind]
            for name, values in by_site.items():
                if name not in evaluation.terms:  # it is masked as a whole
                    values[part] = 0.0
                elif variables[name].per_unit:
                    values[part] = evaluation.terms[name][:, likelihood.kind]
                else:
                    values[part] = evaluation.terms[name]
    return by_site, by_row


def _by_history(by_row: Abduction, values: Tensor, has_data: Tensor) -> xr.DataArray:
    """Each unit's log likelihood. For one series it is each period's, if those are apart."""
    histories = World(by_row).state.abduction
    timeline = histories.timeline
    if histories.units.single and not by_row.evidence.has_hidden_lags:
        times = timeline.panel.times[timeline.periods[has_data].numpy()]
        return arrays.labelled(histories, values[:, has_data], "history", ["time"], {"time": times})
    totals = values.new_zeros(histories.size).index_add(1, timeline.units, values)
    return arrays.labelled(histories, totals, "history", ["unit"], {})


def _density_groups(abduction: Abduction, fitted: Posterior) -> dict[str, xr.Dataset]:
    """The log prior of each shared latent, and the log likelihood of each observed site.

    Where unknowns tie a row's sites together, the log likelihood is the whole row's, with them
    integrated out. There is none if those unknowns also reach other rows.
    """
    unknowns, roles = fitted.unknowns, fitted.unknowns.roles
    priors = [v.name for v in roles.shared_latents]
    priors += [
        v.name
        for v in roles.shared
        if v.kind == "factor" and v.name not in abduction.program.rows.pooled
    ]
    observed = [v for v in _observed(abduction) if v.is_site]
    tied = bool(unknowns.summed or unknowns.links or unknowns.free or abduction.is_selected)
    tied = tied or bool(abduction.evidence.timeline)
    reach_other_rows = abduction.program.rows.interfere or abduction.evidence.has_hidden_lags
    whole_rows = tied and bool(observed) and not (unknowns.free and reach_other_rows)
    separate = [] if tied else [v.name for v in observed if v.kind == "sample"]
    by_site, by_row = _log_densities(abduction, fitted, [*priors, *separate], whole_rows)

    # To `loo`, a missing cell would be an observation that is always predicted.
    has_data = {v.name: in_rows(roles.exact[v.name] | roles.interval[v.name]) for v in observed}
    likelihoods = {name: (by_site[name], has_data[name]) for name in separate}
    if by_row is not None:
        with isolated(abduction.seed), torch.no_grad():
            for rows, values in routes.log_marginals(abduction.shared_draws, unknowns, fitted.free):
                by_row[:, rows] = values
        if abduction.is_selected:
            chances = selection_chances(
                abduction.program, abduction.evidence, abduction.shared_draws
            )
            by_row -= chances.logs[:, chances.kind]
        name = observed[0].name if len(observed) == 1 else "row"
        likelihoods[name] = by_row, torch.stack(list(has_data.values())).any(0)
    log_prior = {name: arrays.labelled(abduction, by_site[name], name, [], {}) for name in priors}
    if abduction.evidence.timeline:
        of_histories = {}
        if likelihoods:  # a long table's sites are always tied, so there is only one
            (of_rows,) = likelihoods.values()
            of_histories["history"] = _by_history(abduction, *of_rows)
        return {"log_prior": xr.Dataset(log_prior), "log_likelihood": xr.Dataset(of_histories)}
    log_likelihood = {
        name: _only_rows(arrays.labelled(abduction, values, name, ["unit"], {}), rows, name)
        for name, (values, rows) in likelihoods.items()
    }
    return {"log_prior": xr.Dataset(log_prior), "log_likelihood": xr.Dataset(log_likelihood)}


def _with_integers(abduction: Abduction, groups: Mapping[str, xr.Dataset]) -> dict[str, xr.Dataset]:
    """Discrete sites as integers, which is how ArviZ knows to draw them as discrete.

    An integer cannot be NaN, so a site keeps only the rows in which it is observed. It stays as
    it is if a row is observed in part. Either way, it is treated alike in every group.
    """
    contents = {group: dict(data.data_vars) for group, data in groups.items()}
    for name, v in abduction.program.variables.items():
        if not v.is_site or (v.example.is_floating_point() and not v.discrete):
            continue
        copies = {group: data[name] for group, data in contents.items() if name in data}
        if v.per_unit and name in abduction.evidence.values:
            rows = in_rows(~abduction.evidence.values[name].isnan())
            if rows.any():
                copies = {group: _only_rows(a, rows, name) for group, a in copies.items()}
        if all(((a == a.round()) & (abs(a) < 2.0**63)).all() for a in copies.values()):
            for group, array in copies.items():
                contents[group][name] = array.astype(np.int64)
    return {group: xr.Dataset(contents[group], attrs=groups[group].attrs) for group in groups}


def _stored_groups(abduction: Abduction, fitted: Posterior) -> dict[str, xr.Dataset]:
    stats = {name: (("chain", "draw"), values) for name, values in fitted.stats.items()}
    groups = {"posterior": posterior(abduction), "sample_stats": xr.Dataset(stats)}
    values = abduction.evidence.values
    for group, is_site in (("observed_data", True), ("constant_data", False)):
        data = {}
        for v in (v for v in _observed(abduction) if v.is_site == is_site and v.name in values):
            coords = abduction.units.coords(abduction.program.names)
            coords |= arrays.own_coords(abduction.program, Target(v))
            dims = "unit", *Target(v).dims
            cells = own_scale(Target(v))(values[v.name])
            data[v.name] = xr.DataArray(cells.cpu().numpy().copy(), coords, dims)
        groups[group] = xr.Dataset(data)
    return groups


def plain_groups(abduction: Abduction, fitted: Posterior) -> dict[str, xr.Dataset]:
    """The groups that take no run of the model over draws and units, ready to be written."""
    abduction = World(abduction).state.abduction  # for a long table, of whole histories
    return portable_groups(_with_integers(abduction, _stored_groups(abduction, fitted)))


def to_arviz(abduction: Abduction, fitted: Posterior, replicates: World) -> Any:
    """Every group, in the installed ArviZ's container."""
    densities, abduction = _density_groups(abduction, fitted), World(abduction).state.abduction
    groups, program = _stored_groups(abduction, fitted), abduction.program
    undrawable = program.descendants(k for k, v in program.variables.items() if v.total_from_data)
    sites = [v.name for v in _observed(abduction) if v.is_site and v.name not in undrawable]
    groups["posterior_predictive"] = replicates.to_dataset(sites).compute()  # ArviZ needs it whole
    groups = _with_integers(abduction, groups) | densities
    return arviz_bridge.container(portable_groups(groups))
