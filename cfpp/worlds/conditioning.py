"""Step one, for units whose parameters are settled: each by the most exact route there is."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import ModelError, listing
from cfpp.inference.density.revision import few, guesses, replanned
from cfpp.inference.density.roles import in_rows
from cfpp.inference.density.row_likelihood import RowLikelihood, State
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.sampling import Posterior
from cfpp.inference.units import routes
from cfpp.runtime.isolation import isolated
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.hidden_cells import HiddenCells


def with_hidden(
    abduction: Abduction,
    unknowns: Unknowns,
    free: Mapping[str, Tensor],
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


def abduct(abduction: Abduction, method: str, progress: bool, encoder: object = None) -> Abduction:
    """Condition every unit on its own evidence, within each draw of what is shared."""
    program, evidence = abduction.program, abduction.evidence
    unknowns = Unknowns(
        program,
        evidence,
        None,
        guesses(program, evidence) | few(abduction.shared),
        abduction.params,
    )
    if unknowns.free and (unknowns.roles.are_coupled):
        raise ModelError(
            f"{listing(unknowns.free)} is unobserved in units that affect each other, so they "
            "cannot be abducted one at a time. Fit the model to these units, and use "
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
            f"This evidence bears on {listing(undrawn)}, which is shared and which the fit had no "
            "data about. Refit with these units."
        )
    while True:
        free, sampled = routes.sample(
            abduction.shared_draws, unknowns, method, progress, abduction.key("free"), encoder
        )
        better = replanned(unknowns, abduction.shared, abduction.params, free)
        if better is None:
            break
        unknowns = better
    with isolated(), torch.no_grad():  # other draws are checked when they are used
        likelihood = RowLikelihood(unknowns)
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
    return with_hidden(abduction, unknowns, posterior.free, method)
