"""Step one, for units whose parameters are settled: each by the most exact route there is."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import DataError, ModelError, listing
from cfpp.inference.density.free_cells import CellDraws
from cfpp.inference.density.revision import few, guesses, replanned
from cfpp.inference.density.roles import in_rows
from cfpp.inference.density.row_likelihood import State
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.hidden_past.likelihood import likelihood_of
from cfpp.inference.hidden_past.unknowns import unknowns_of
from cfpp.inference.sampling import Posterior
from cfpp.inference.units import new_groups, routes, row_modes, runs
from cfpp.inference.units.tiled_cells import TiledCells
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import check_size
from cfpp.structure.variables import Program, Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.hidden_cells import HiddenCells


def with_hidden(
    abduction: Abduction,
    unknowns: Unknowns,
    free: Mapping[str, CellDraws],
    sampled: pd.DataFrame | str,
) -> Abduction:
    """Attach the hidden cells, and the record of how each unit gets them."""
    none = torch.zeros(unknowns.roles.n, dtype=torch.bool)

    def rows(masks: Mapping[str, Tensor]) -> Tensor:
        return torch.stack([none, *map(in_rows, masks.values())]).any(0)

    routes = pd.DataFrame({"route": "closed form"}, index=range(len(none)))
    summed = rows(unknowns.summed).cpu().numpy()
    routes.loc[summed, "route"] = "enumeration"
    if isinstance(sampled, str):
        routes.loc[rows(unknowns.free).cpu().numpy(), "route"] = sampled
    elif len(sampled):
        sampled = sampled[~(summed[sampled.index] & (sampled["route"] == "closed form"))]
        routes = sampled.combine_first(routes)[sampled.columns]
    hidden = HiddenCells(unknowns, free)
    return replace(
        abduction,
        hidden=hidden if hidden.cells else None,
        routes=routes.set_axis(abduction.units.index),
    )


def _for_all_groups(v: Variable, fitted: Tensor, given: Tensor | None, is_latent: bool) -> Tensor:
    """A site's fitted values, followed by those `given` for new groups, and otherwise NaN."""
    values = torch.full((len(fitted), *v.shape), torch.nan, dtype=torch.float64)
    values[tuple(map(slice, fitted.shape))] = fitted
    if given is None:
        return values
    # A fitted group's own data may be given again as it was. Any value for a latent of it is new.
    clashes = ~(given.isnan() | values[0].isnan()) & (is_latent | (given != values[0]))
    if clashes.any():
        raise DataError(
            f"The table gives a fitted group another {v.name!r} than the fit has for it, and other "
            "units do not update a fitted group. Drop the column, or set it with `do`. If the "
            "group is a new one, give it a label of its own."
        )
    return torch.where(values.isnan(), given, values)


def with_groups_of_table(abduction: Abduction, program: Program) -> Abduction:
    """Other units' abduction under a program that may have more groups, whose sites are drawn."""
    if not program.spec.groups:
        return abduction
    shared, values = dict(abduction.shared), dict(abduction.evidence.values)
    observed = abduction.fitted.values if abduction.fitted else {}
    for name, fitted in abduction.shared.items():
        if (v := program.variables[name]).groups:
            shared[name] = _for_all_groups(v, fitted, values.pop(name, None), name not in observed)
    evidence = replace(abduction.evidence, values=values)
    if program is not abduction.program:
        sizes = {name: len(labels.levels) for name, labels in abduction.program.spec.groups.items()}
        given = abduction.shared_draws._replace(shared=shared)
        shared |= new_groups.draw(program, evidence, given, sizes, abduction.key("new groups"))
    return replace(abduction, program=program, evidence=evidence, shared=shared)


def abduct(abduction: Abduction, method: str, progress: bool, encoder: object = None) -> Abduction:
    """Condition every unit on its own evidence, within each draw of what is shared."""
    program, evidence = abduction.program, abduction.evidence
    unknowns = unknowns_of(
        program,
        evidence,
        None,
        guesses(program, evidence) | few(abduction.shared),
        abduction.params,
    )
    if unknowns.free and unknowns.roles.are_coupled:
        raise ModelError(
            f"These units affect each other and have no value for {listing(unknowns.free)}, so "
            "they cannot be abducted one at a time. Fit the model to these units, and use "
            "`fit.abduct()`."
        )
    behind = program.ancestors(k for k, rows in unknowns.roles.relevant.items() if rows.any())
    shared = [
        k
        for k in behind
        if program.variables[k].kind == "sample" and not program.variables[k].per_unit
    ]
    if undrawn := sorted(set(shared) - abduction.known):
        raise ModelError(
            f"This evidence bears on {listing(undrawn)}, which all units share and which the fit "
            "had no data about. Refit with these units."
        )
    if unknowns.free and method != "svi" and not row_modes.obstacle(unknowns):
        check_size(
            unknowns.free_size * abduction.size[0],
            f"{abduction.size[0]:,} draws of {listing(unknowns.free)} in these units",
            "Pass `method='svi'` to `abduct`, which then draws them a block at a time, "
            "or take the units a part at a time.",
        )
    free: Mapping[str, CellDraws]
    while True:
        given, seed = abduction.shared_draws, abduction.key("free")
        if evidence.has_hidden_lags:
            free, sampled = runs.sample(given, unknowns, method, seed)
        else:
            free, sampled = routes.sample(given, unknowns, method, progress, seed, encoder)
        better = replanned(unknowns, abduction.shared, abduction.params, free)
        if better is None:
            break
        unknowns = better
    with isolated(), torch.no_grad():  # other draws are checked when they are used
        likelihood = likelihood_of(unknowns)
        first = State(
            {k: a[:1] for k, a in abduction.shared.items()},
            abduction.params,
            {k: a[:1] for k, a in free.items()},
        )
        if likelihood.active:
            likelihood.check(likelihood(first))
    return with_hidden(abduction, unknowns, free, sampled)


def abduction_of(posterior: Posterior, chains: int, draws: int, seed: int) -> Abduction:
    unknowns, method = posterior.unknowns, posterior.diagnostics.method
    given = unknowns.program, unknowns.evidence, chains, draws, seed, posterior.params
    abduction = Abduction(
        *given, posterior.shared, method=method, diagnostics=posterior.diagnostics
    )
    route = "tiled" if isinstance(posterior.free, TiledCells) else method
    return with_hidden(abduction, unknowns, posterior.free, route)
