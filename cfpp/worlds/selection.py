"""Units that were selected: replicates of them, and stand-ins for the population before that."""

from collections.abc import Collection
from dataclasses import replace

from cfpp.errors import QueryError
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.simulation import for_other_units, simulated
from cfpp.worlds.state import WorldState

# Fresh noise adds to an average's variance, so each row is simulated this many times at least,
_COPIES = 10
_STAND_INS = 20_000  # and a short table more often, to make this many units.
_MAX_STAND_INS = 20_000_000


def replicates_of_selected(abduction: Abduction, kept: Collection[str]) -> Abduction:
    """Selected units with their arguments, and the data of the `kept` sites, as in the table."""
    program, evidence = abduction.program, abduction.evidence
    names = {*kept, evidence.selection_site(program).name}
    names = {name for name in names if program.variables[name].per_unit}
    given = evidence.of_arguments(program)
    values = {**given.values, **{k: a for k, a in evidence.values.items() if k in names}}
    bounds = {k: a for k, a in evidence.bounds.items() if k in names}
    others = for_other_units(abduction, replace(given, values=values, bounds=bounds))
    return conditioning.abduct(replace(others, seed=abduction.seed + 1), "auto", progress=False)


def _stand_in(abduction: Abduction) -> Abduction:
    n = len(abduction.units)
    copies = max(_COPIES, _STAND_INS // n)
    if n * copies > _MAX_STAND_INS:
        raise QueryError(
            f"There are {n:,} selected units, and the population before selection is simulated "
            f"for at most {_MAX_STAND_INS // _COPIES:,}. Average in `fit.simulate()` instead."
        )
    if abduction.program.rows.size:
        raise QueryError(
            f"The model is written for {n} rows, so it cannot simulate the units that were not "
            "selected. Use `with cfpp.units():` for its plate, or pass `target='sample'`."
        )
    arguments = abduction.evidence.of_arguments(abduction.program)
    others = for_other_units(abduction, arguments.repeated(abduction.program, copies))
    return replace(simulated(others), stand_ins=copies)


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
