"""Each unit's expected effect, given its covariates alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.outcomes import expectation_of, scalar_scoring
from cfpp.estimands.treatments import arms, levels_of, names_in
from cfpp.structure.evidence import Evidence
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction, Replicate
from cfpp.worlds.arrays import labelled
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.results import finish
from cfpp.worlds.world import World

_REPLICATES = 31  # a prime


def _given_covariates(abduction: Abduction, unseen: set[str]) -> Abduction:
    """The same units and parameters, with no evidence on the `unseen` sites."""
    evidence = abduction.evidence
    if evidence.design.selected:
        unseen = unseen | {evidence.selection_site(abduction.program).name}
    covariates = Evidence(
        evidence.units,
        {name: cells for name, cells in evidence.values.items() if name not in unseen},
        {name: cells for name, cells in evidence.bounds.items() if name not in unseen},
    )
    fitted = abduction.fitted or evidence
    given = replace(abduction, evidence=covariates, fitted=fitted, hidden=None, routes=None)
    return conditioning.abduct(given, "auto", progress=False) if abduction.hidden else given


def _mean_of(parts: Sequence[TiledArray]) -> TiledArray:
    def read(draws: slice, rows: slice) -> Tensor:
        first, *others = parts
        return sum((part.read(draws, rows) for part in others), first.read(draws, rows)) / len(
            parts
        )

    return replace(parts[0], read=read)


def conditional_effects(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    hold: str | Sequence[str] = (),
    *,
    event: Any = None,
) -> xr.DataArray:
    """The effect to be expected in a unit with each unit's covariates: the CATE.

    Unlike `unit_effects` it ignores the unit's own outcome, and rests on no coupling. A covariate
    is any observed variable that the treatment does not cause. Mediators and latents are averaged
    out, and a covariate's empty cell is one more thing that varies between draws.

    Parameters
    ----------
    world, treatment, outcome, values, event
        As in `effect`.
    hold
        Variables that keep their factual values, and so count as covariates.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, unit)`.
    """
    worlds = arms(world, treatment, outcome, levels_of(world, treatment, values), hold)
    world.state.refuse_grid()
    abduction, scoring = world.state.abduction, scalar_scoring(world, outcome, event)
    program, variables = abduction.program, abduction.program.variables
    t, y = (program.target(name).variable for name in (treatment, outcome))
    held = {program.target(name).variable.name for name in names_in(hold)}
    with_data = {
        k for e in (abduction.fitted, abduction.evidence) if e for k in (*e.values, *e.bounds)
    }
    after = program.descendants([t.name, y.name]) - held - ({t.name} if held else set())
    unseen = {k for k in after if variables[k].per_unit and not variables[k].is_given}
    behind = program.ancestors([y.name], cut={*held, t.name}) - {*held, t.name}
    noisy = {k for k in behind if variables[k].kind == "sample" and variables[k].per_unit}
    averaged = {k for k in noisy if k in unseen or k not in with_data}
    expectation = expectation_of(y, scoring)
    if expectation and not any(i.target.variable is y for i in world.state.interventions):
        averaged -= {y.name}
    else:
        expectation = None
    if random := [i.name for i in world.state.interventions if i.is_random]:
        raise QueryError(
            f"{random[0]!r} is set at random in this world, so a unit has no one expected effect. "
            "Set it to a value, or ask for the average with `effect`."
        )
    given = _given_covariates(abduction, unseen)

    def expected_score(arm: World, number: int) -> TiledArray:
        replicate = Replicate(number, _REPLICATES, frozenset(averaged))
        state = replace(arm.state, abduction=replace(given, replicate=replicate))
        if expectation:
            return state.to_average([outcome], [expectation])[0]
        return state.scores(outcome, scoring)

    numbers = range(_REPLICATES if averaged else 1)
    reference, treated = (_mean_of([expected_score(arm, k) for k in numbers]) for arm in worlds)
    effects = tiled_outputs.array_of(abduction, treated.map(torch.sub, reference))
    attrs = {"treatment": treatment, "outcome": outcome, "scale": "difference"}
    result = labelled(abduction, effects, "conditional_effect", ["unit"], {}, attrs)
    return finish(result, worlds, outcome, event=event, rests_on_coupling=False)
