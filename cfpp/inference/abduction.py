"""Step one, for units whose parameters are settled: each by the most exact route there is."""

from collections.abc import Mapping
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import ModelError, listing
from cfpp.inference import per_unit
from cfpp.inference.hidden import HiddenCells
from cfpp.inference.joint import Joint, State
from cfpp.inference.planning import few, guesses, replanned
from cfpp.inference.roles import in_rows
from cfpp.inference.unknowns import Unknowns
from cfpp.program.facts import Facts
from cfpp.program.isolation import isolated


def with_hidden(
    facts: Facts, unknowns: Unknowns, free: Mapping[str, Tensor], sampled: pd.DataFrame | str
) -> Facts:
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
        facts, hidden=hidden if hidden.cells else None, routes=routes.set_axis(facts.units.index)
    )


def abduct(facts: Facts, method: str, progress: bool, encoder: object = None) -> Facts:
    """Condition every unit on its own evidence, within each draw of what is shared."""
    program, evidence = facts.program, facts.evidence
    unknowns = Unknowns(
        program, evidence, None, guesses(program, evidence) | few(facts.shared), facts.points
    )
    if unknowns.free and (
        program.spec.interference or any(v.pooled for v in unknowns.roles.shared)
    ):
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
    if undrawn := sorted(set(shared) - facts.known):
        raise ModelError(
            f"This evidence bears on {listing(undrawn)}, which is shared and which the fit had no "
            "data about. Refit with these units."
        )
    while True:
        free, sampled = per_unit.sample(facts, unknowns, method, progress, encoder)
        better = replanned(unknowns, facts.shared, facts.points, free)
        if better is None:
            break
        unknowns = better
    with isolated(), torch.no_grad():  # other draws are checked when they are used
        joint = Joint(unknowns)
        first = State(
            {k: a[:1] for k, a in facts.shared.items()},
            facts.points,
            {k: a[:1] for k, a in free.items()},
        )
        if joint.active:
            joint.check(joint(first))
    return with_hidden(facts, unknowns, free, sampled)
