"""The unknowns of a table that has a sampling design."""

from collections.abc import Mapping

import torch
from torch import Tensor

from cfpp.inference.density.revision import refuse_rough
from cfpp.inference.density.unknowns import LikelihoodPlan, Unknowns
from cfpp.inference.hidden_past.unknowns import unknowns_of
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program


def unknowns_of_selection(
    program: Program,
    evidence: Evidence,
    learn: str | None,
    shared: Mapping[str, Tensor],
    params: Mapping[str, Tensor],
) -> Unknowns:
    """For the chance that a unit with each row's arguments is selected, whatever its sites."""
    site = evidence.selection_site(program)
    variables = program.variables
    values = {
        name: cells
        for name, cells in evidence.values.items()
        if not (variables[name].is_site and variables[name].per_unit)
    }
    values[site.name] = torch.ones(len(evidence.units), dtype=torch.float64)
    plan = LikelihoodPlan(integrates=True, is_selection=True)
    only_selected = Evidence(evidence.units, values, weights=evidence.weights)
    unknowns = Unknowns(program, only_selected, learn, shared, params, plan=plan)
    refuse_rough(unknowns)
    return unknowns


def unknowns_as_sampled(
    program: Program,
    evidence: Evidence,
    learn: str | None,
    shared: Mapping[str, Tensor],
    params: Mapping[str, Tensor],
    integrate: bool,
) -> Unknowns:
    """For the likelihood of a table as it was sampled, probed at these `shared`."""
    selection = None
    if evidence.design.selected:
        selection = unknowns_of_selection(program, evidence, learn, shared, params)
    plan = LikelihoodPlan(integrate, selection=selection)
    return unknowns_of(program, evidence, learn, shared, params, plan=plan)
