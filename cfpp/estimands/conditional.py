"""Each unit's expected effect, given its covariates alone."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.expectations import expectation_of
from cfpp.estimands.outcomes import scalar_scoring
from cfpp.estimands.treatments import arms, levels_of, names_in
from cfpp.structure.evidence import Evidence
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction, Replicate
from cfpp.worlds.arrays import labelled
from cfpp.worlds.intervention import set_outright
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.results import finish
from cfpp.worlds.world import World

_REPLICATES = 31  # a prime


def _without(evidence: Evidence, names: Collection[str]) -> Evidence:
    values = {name: cells for name, cells in evidence.values.items() if name not in names}
    bounds = {name: cells for name, cells in evidence.bounds.items() if name not in names}
    return Evidence(evidence.units, values, bounds)


def _given_covariates(abduction: Abduction, others: set[str], held: set[str]) -> Abduction:
    """The same units and parameters, where nothing is inferred from the cells of the `others`.

    Those of them that are `held` still keep their values.
    """
    evidence, fitted = abduction.evidence, abduction.reference_table
    covariates = _without(evidence, others)
    given = replace(abduction, evidence=covariates, fitted=fitted, hidden=None, routes=None)
    if abduction.hidden:
        given = conditioning.abduct(given, "auto", progress=False)
    return replace(given, evidence=_without(evidence, others - held))


def _replicates(
    abduction: Abduction, others: set[str], held: set[str], averaged: set[str]
) -> list[Abduction]:
    """Abductions from the covariates, across which the `averaged` sites cover their range."""
    first = _given_covariates(abduction, others, held)
    if not averaged:
        return [first]
    is_inferred = first.hidden and averaged & first.hidden.cells.keys()  # from covariates
    replicates = []
    for k in range(_REPLICATES):
        given = first
        if is_inferred and k:
            given = _given_covariates(replace(abduction, seed=abduction.seed + k), others, held)
        replicates.append(replace(given, replicate=Replicate(k, _REPLICATES, frozenset(averaged))))
    return replicates


def _mean_of(parts: Sequence[TiledArray]) -> TiledArray:
    def read(draws: slice, rows: slice) -> Tensor:
        first, *others = parts
        total = sum((part.read(draws, rows) for part in others), first.read(draws, rows))
        return total / len(parts)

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
        Variables that are kept at their factual values, which closes the paths through them.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, unit)`.

    Raises
    ------
    cfpp.errors.QueryError
        If the world sets a variable at random, or the outcome has no finite mean.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> cfpp.estimands.conditional_effects(world, "t", "y").dims
    ('chain', 'draw', 'unit')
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
    selection = [abduction.evidence.selection_site(program).name] if abduction.is_selected else []
    after = program.descendants([t.name, y.name, *selection])
    # The sites that are no covariates, and among the outcome's causes, those to average out.
    others = {k for k in after if variables[k].per_unit and not variables[k].is_given}
    behind = program.ancestors([y.name], cut={*held, t.name}) - {*held, t.name}
    noisy = {k for k in behind if variables[k].kind == "sample" and variables[k].per_unit}
    averaged = {k for k in noisy if k in others or k not in with_data}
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

    def expected_score(arm: World, given: Abduction) -> TiledArray:
        state = replace(arm.state, abduction=given)
        if expectation:
            return state.to_average([outcome], [expectation])[0]
        return state.scores(outcome, scoring)

    replicates = _replicates(abduction, others, held, averaged)
    reference, treated = (_mean_of([expected_score(w, r) for r in replicates]) for w in worlds)

    def difference(a: Tensor, b: Tensor) -> Tensor:
        if not (gaps := a - b).isfinite().all():
            raise QueryError(
                f"For some units {outcome!r} has no finite mean in some draws, as when a value "
                "that is drawn for a mediator or an empty cell leaves the range of a `log`. Give "
                "that variable a family that keeps it in range."
            )
        return gaps

    effects = tiled_outputs.array_of(abduction, treated.map(difference, reference))
    # An earlier intervention may have moved a covariate, which then keeps the unit's own noise.
    moved = world.state.reached() - set_outright(world.state.interventions)
    moved &= noisy - others - averaged
    attrs = {"treatment": treatment, "outcome": outcome, "scale": "difference"}
    result = labelled(abduction, effects, "conditional_effect", ["unit"], {}, attrs)
    return finish(result, worlds, outcome, event=event, also_coupled=moved, rests_on_coupling=False)
