"""Each unit's chance of having been selected, given its arguments."""

from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.errors import DataError
from cfpp.inference.density.as_sampled import unknowns_of_selection
from cfpp.inference.density.integrals import RowIntegrals
from cfpp.inference.density.revision import few, guesses, settled
from cfpp.inference.density.row_likelihood import State
from cfpp.inference.density.terms import NEVER
from cfpp.inference.units.unit_posterior import SharedDraws
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import allocate, cut, spans
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program


class SelectionChances(NamedTuple):
    """The logs of the chances over (draws, distinct rows), and each unit's place among those."""

    logs: Tensor
    kind: Tensor


def selection_chances(program: Program, evidence: Evidence, given: SharedDraws) -> SelectionChances:
    """For the units of a table that was declared with `selected=`, in each draw."""
    probed = guesses(program, evidence) | few(given.shared)
    unknowns = unknowns_of_selection(program, evidence, None, probed, given.params)
    unknowns = settled(unknowns, lambda plan: (plan, (given.shared, given.params, {})))
    with isolated(), torch.no_grad():
        integrals = RowIntegrals(unknowns, torch.arange(len(evidence.units)))
        logs = allocate((given.draws, int(integrals.kind.max()) + 1), "The chances of selection")
        for draws in spans(slice(0, given.draws), integrals.likelihood.width):
            shared = {name: cut(values, draws) for name, values in given.shared.items()}
            logs[draws] = integrals(State(shared, given.params, {})).rows
    if (never := ~(logs > NEVER / 2).all(0)).any():
        where = evidence.units.where(never[integrals.kind])
        raise DataError(
            f"The model gives no chance of selection {where}, but "
            f"`selected={evidence.design.selected!r}` says that every row was selected. Check "
            "those rows, or leave `selected` out."
        )
    return SelectionChances(logs, integrals.kind)
