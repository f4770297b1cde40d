"""What an answer rests on that the data does not give: couplings, and the model's form."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from cfpp.errors import joined
from cfpp.structure.causal_graph import graph_of, hidden_causes_of_groups, observed_in
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable, padded
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.intervention import Factual, Intervention, set_outright
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.plan import Output
from cfpp.worlds.population import Population
from cfpp.worlds.soundness.missingness import missingness_problem

if TYPE_CHECKING:
    from cfpp.worlds.world import World

_MARGIN = 0.1  # of the data's range


def _variables(program: Program, names: Collection[str]) -> set[str]:
    return {program.target(name).variable.name for name in names}


def coupled_sites(
    worlds: Sequence["World"], outcomes: Collection[str], population: Population | None
) -> set[str]:
    """The sample sites whose coupling an answer rests on, which no data can identify.

    A coupling matters where a site's value in one world is tied to its value in another: by what
    is known of the units, by who is in the group, by what is held, or by pairing two worlds unit
    by unit. Without a `population`, the answer is about units.
    """
    abduction, sites = worlds[0].state.abduction, set[str]()
    program = abduction.program
    if population is None:
        paired, given = len(worlds) > 1, set(abduction.known)
    else:
        paired = population.of_unknown_origin or (population.target == "sample" and len(worlds) > 1)
        # The fitted units stand for the population. Others may have been chosen for their values.
        are_a_sample = abduction.fitted_units and population.target == "population"
        given = population.named if are_a_sample else population.named | abduction.known
    if len(worlds) > 1 and _variables(program, outcomes).difference(program.ends):
        # Such outcomes are compared in the units that are alive in all the worlds.
        paired |= any(world.state.reached().intersection(program.ends) for world in worlds)
    outcomes = [*outcomes, *program.ends]  # which decide who has an outcome
    for world in worlds:
        moved = [s for s in world.state.interventions if not isinstance(s.value, Factual)]
        held = {s.target.variable.name for s in world.state.interventions if s not in moved}
        fixed = set_outright(world.state.interventions)
        reached = program.descendants({s.target.variable.name for s in moved}, cut=fixed)
        between = (reached - fixed) & program.ancestors(_variables(program, outcomes), cut=fixed)
        if paired or any(s.of_unknown_origin for s in moved):
            sites |= between
        else:
            sites |= between & program.ancestors(given | held)
    sites |= abduction.recoupled.keys() if sites else set()
    return {name for name in sites if program.variables[name].kind == "sample"}


def couplings_in_words(abduction: Abduction, sites: Collection[str]) -> dict[str, str]:
    """The coupling of each sample site among these, in the model's order."""
    variables = abduction.program.variables
    words = {k: v.coupling for k, v in variables.items() if k in sites and v.kind == "sample"}
    recoupled = {k: f"correlation {r.correlation:g}" for k, r in abduction.recoupled.items()}
    return {name: recoupled.get(name, coupling) for name, coupling in words.items()}


def fitted_values(abduction: Abduction, intervention: Intervention) -> Tensor | None:
    """The data of a variable that is set, if anything was learned from it."""
    v = intervention.target.variable
    data = abduction.reference_table.values.get(v.name)
    if data is None or not v.per_unit or not (abduction.shared or abduction.params):
        return None
    data = intervention.target.select(data)
    return data.flatten(0, 1)[:, None] if v.over_time else data  # one range for all periods


def beyond_data(abduction: Abduction, intervention: Intervention, values: Tensor) -> Tensor:
    """Which values, over (draws, units, ...), lie clearly outside the range that was fitted."""
    data = fitted_values(abduction, intervention)
    if data is None:
        return torch.zeros_like(values, dtype=torch.bool)
    low, high = data.nan_to_num(torch.inf).amin(0), data.nan_to_num(-torch.inf).amax(0)
    low, high = (padded(end, values.dim() - 2) for end in (low, high))
    margin = _MARGIN * (high - low)
    return (low <= high) & ((values < low - margin) | (values > high + margin))


def _interventions_reaching(world: "World", outcomes: Collection[str]) -> list[Intervention]:
    program = world.state.program
    targets = _variables(program, outcomes)
    causes = program.ancestors(targets, cut=set_outright(world.state.interventions))
    # A value that is set and read back has passed through no mechanism.
    causes = {name for name in causes if causes.intersection(program.children[name])}
    return [s for s in world.state.interventions if s.target.variable.name in causes]


def _can_leave_data(abduction: Abduction, intervention: Intervention) -> bool:
    """It cannot, if the variable has classes and its data has the first and the last."""
    classes = intervention.target.variable.classes
    ends = torch.tensor([[0], [(classes or 0) - 1]], dtype=torch.float64)
    ends = padded(ends, 2 + len(intervention.target.shape))
    return not classes or bool(beyond_data(abduction, intervention, ends).any())


def _extrapolated(world: "World", outcomes: Collection[str]) -> list[str]:
    """The variables set beyond the data. Values that vary by draw are judged by the first two."""
    abduction, reaching = world.state.abduction, _interventions_reaching(world, outcomes)
    interventions = [s for s in reaching if fitted_values(abduction, s) is not None]
    values = {s: s.value[:2] for s in interventions if isinstance(s.value, Tensor)}
    computed = [s for s in interventions if s.is_rule or s.is_random]
    if computed := [s for s in computed if _can_leave_data(abduction, s)]:
        outputs = [Output(s.target.variable.name) for s in computed]
        if not world.state.plan(outputs).inputs:  # a user's lazy array is not computed for a note
            for s, first_draws in zip(
                computed, world.state.compute(outputs, slice(2)), strict=True
            ):
                values[s] = tiled_outputs.select(s.target, first_draws)
    return [s.name for s, value in values.items() if beyond_data(abduction, s, value).any()]


def _identification_problem(
    program: Program, evidence: Evidence, treatments: frozenset[str], outcomes: frozenset[str]
) -> str | None:
    observed, asked = observed_in(program, evidence), treatments | outcomes
    causes = (program.variables[name] for name in program.ancestors(asked))
    latents = {v.name for v in causes if v.kind == "sample" and v.per_unit} - observed
    latents |= hidden_causes_of_groups(program, observed)

    def is_identified() -> bool:
        if not program.is_long:
            return bool(graph_of(program, observed | asked).identify(treatments, outcomes))
        # Over time the g-formula applies, unless a latent lies directly behind a treatment.
        causes = (p for name in treatments for p in program.variables[name].parents)
        behind = program.ancestors(causes, cut=observed) & latents
        return behind.isdisjoint(program.ancestors(outcomes, cut=treatments))

    if latents and (
        program.ancestors(asked - observed, cut=observed) & latents or not is_identified()
    ):
        return (
            "The graph alone does not identify this effect: it rests on the model's form and "
            "priors."
        )
    return None if program.is_long else missingness_problem(program, evidence, treatments, outcomes)


def _is_data_of_groups(abduction: Abduction, v: Variable) -> bool:
    return bool(v.grouping) and v.name in abduction.reference_table.values


def caveats(worlds: Sequence["World"], outcomes: Collection[str]) -> list[str]:
    """Sentences on what only the model's form supports in an answer."""
    abduction, program = worlds[0].state.abduction, worlds[0].state.program
    learned_from_data = abduction.shared or abduction.params
    if not learned_from_data:
        return []
    notes = []
    far = dict.fromkeys(name for world in worlds for name in _extrapolated(world, outcomes))
    if far:
        notes.append(
            f"Extrapolation: {joined(map(repr, far))} {'is' if len(far) == 1 else 'are'} set "
            "outside the range of the data, where only the model's form speaks."
        )
    interventions = (s for world in worlds for s in _interventions_reaching(world, outcomes))
    treatments = frozenset(
        s.target.variable.name
        for s in interventions
        if s.target.variable.per_unit or _is_data_of_groups(abduction, s.target.variable)
    )
    affected = _variables(program, outcomes) & program.descendants(treatments)
    question = treatments, frozenset(affected - treatments)
    if all(question):
        evidence = abduction.reference_table
        if question not in evidence.findings:
            evidence.findings[question] = _identification_problem(program, evidence, *question)
        notes += filter(None, [evidence.findings[question]])
    return notes
