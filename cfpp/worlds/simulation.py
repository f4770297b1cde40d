"""Simulated units: new ones, and those that stand in for the population before selection."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.inference.selection import selection_chances
from cfpp.runtime.tiles import cut
from cfpp.structure.evidence import Evidence
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.lazy.tiled_outputs import gather
from cfpp.worlds.plan import Output, Plan
from cfpp.worlds.soundness.factual_reads import check_reached
from cfpp.worlds.state import WorldState

# Fresh noise adds to an average's variance, so each row is simulated this many times at least,
_COPIES = 10
_STAND_INS = 20_000  # and a short table more often, to make this many units.


def _selection_weights(abduction: Abduction) -> TiledArray:
    """In proportion to the number of units that it takes to select one like each row."""
    variables = abduction.program.variables
    names = [k for k, v in variables.items() if v.kind == "sample" and not v.per_unit]
    undrawn = [Output(name) for name in names if name not in abduction.stored]
    from_prior = gather(Plan(abduction, (), undrawn)) if undrawn else []
    shared = {output.variable: a for output, (a, _) in zip(undrawn, from_prior, strict=True)}
    given = abduction.shared_draws._replace(shared={**abduction.shared, **shared})
    logs, kind = selection_chances(abduction.program, abduction.evidence, given)
    weights = (logs.amin(1, keepdim=True) - logs).exp()

    def read(draws: slice, rows: slice) -> Tensor:
        return cut(weights, draws)[:, kind[rows]]

    return TiledArray("", read, by_row=True)


def simulated(abduction: Abduction) -> Abduction:
    """The same units, in which every site but the shared draws is made from fresh noise."""
    variables = abduction.program.variables
    drawn = [k for k, v in variables.items() if v.kind == "sample" and k not in abduction.shared]
    check_reached(abduction.program, abduction.program.descendants(drawn))
    abduction = replace(abduction, simulated=True)
    if not abduction.evidence.design.selected:
        return abduction
    return replace(abduction, selection_weights=_selection_weights(abduction))


def for_other_units(abduction: Abduction, evidence: Evidence) -> Abduction:
    """What is shared in an abduction, with other units, of which nothing is inferred yet."""
    variables, pooled = abduction.program.variables, abduction.program.rows.pooled
    seen = {k: a[None] for k, a in abduction.evidence.values.items() if not variables[k].per_unit}
    shared = {k: a for k, a in {**seen, **abduction.shared}.items() if k not in pooled}
    return replace(
        abduction,
        evidence=evidence,
        shared=shared,
        hidden=None,
        routes=None,
        fitted=abduction.fitted or abduction.evidence,
        fitted_units=False,
    )


def replicates_of_selected(abduction: Abduction, kept: Collection[str]) -> Abduction:
    """Selected units with their arguments, and the data of the `kept` sites, as in the table."""
    program, evidence = abduction.program, abduction.evidence
    names = {*kept, program.target(evidence.design.selected or "").variable.name}
    names = {name for name in names if program.variables[name].per_unit}
    given = evidence.of_arguments(program)
    values = {**given.values, **{k: a for k, a in evidence.values.items() if k in names}}
    bounds = {k: a for k, a in evidence.bounds.items() if k in names}
    others = for_other_units(abduction, replace(given, values=values, bounds=bounds))
    return conditioning.abduct(replace(others, seed=abduction.seed + 1), "auto", progress=False)


def _stand_in(abduction: Abduction) -> Abduction:
    n = len(abduction.units)
    copies = np.full(n, max(_COPIES, _STAND_INS // n))
    if abduction.program.rows.size:
        raise QueryError(
            f"The model is written for {n} rows, so it cannot simulate the units that were not "
            "selected. Use `with cfpp.units():` for its plate, or pass `target='sample'`."
        )
    arguments = abduction.evidence.of_arguments(abduction.program)
    others = for_other_units(abduction, arguments.repeated(abduction.program, copies))
    return replace(simulated(others), stand_in=True)


def before_selection(state: WorldState) -> WorldState:
    """The same interventions, on units that stand in for the population that was selected from.

    Those have the arguments of the selected units, fresh noise, and weights that undo the
    selection of the arguments.
    """
    abduction = state.abduction
    for intervention in state.interventions:
        if intervention.target.variable.per_unit and intervention.of_unknown_origin:
            raise QueryError(
                f"The value for {intervention.name!r} is one for each selected unit, and there is "
                "none for those that were left out. Set it by a rule, or pass `target='sample'` "
                "to ask about the selected units."
            )
    question = "stand-in", abduction.seed
    if question not in abduction.evidence.findings:
        abduction.evidence.findings[question] = _stand_in(abduction)
    stand_in = abduction.evidence.findings[question]
    changes = {"recoupled": abduction.recoupled, "chunks": abduction.chunks}
    return replace(state, abduction=replace(stand_in, **changes))
