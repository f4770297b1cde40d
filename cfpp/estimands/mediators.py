"""How much of an effect passes through a mediator."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from cfpp.errors import QueryError, joined, listing
from cfpp.estimands.effects import compare
from cfpp.estimands.outcomes import averaged_world, outcome_means
from cfpp.estimands.period_means import without_ends
from cfpp.estimands.treatments import arms, doses, levels_of, names_in, treatment_group
from cfpp.worlds.intervention import Factual, Intervention
from cfpp.worlds.results import dataset, finish
from cfpp.worlds.soundness.derived_columns import refuse_stale_columns
from cfpp.worlds.world import World


def with_mediators(world: World, source: World, mediators: Sequence[str]) -> World:
    """`world`, with the mediators set to the values that they have in `source`."""
    abduction, nested = world.state.abduction, world.do(dict.fromkeys(mediators, Factual()))

    # Whoever ends in `source` may live on in `world`, and needs the mediators that they would have.
    source = without_ends(source) if abduction.program.ends else source

    def from_source(intervention: Intervention) -> Intervention:
        if not intervention.target.variable.per_unit:
            return replace(intervention, value=source.state.values(intervention.name)[:, None])
        (tiled,) = source.state.tiled_together([intervention.name])
        grid = tuple(dim for dim in tiled.dims if dim in source.state.grid)
        return replace(intervention, value=tiled, grid=grid)

    interventions = [
        s if s in world.state.interventions else from_source(s) for s in nested.state.interventions
    ]
    if not abduction.by_row:  # a long table's were checked by `do`
        refuse_stale_columns(abduction, interventions)
    return World(abduction, interventions, {**source.state.grid, **nested.state.grid})


def _factual_mean(world: World, name: str) -> np.ndarray:
    if not world.state.target(name).variable.per_unit:
        return world.factual[name].mean(["chain", "draw"]).values
    means = world.factual.mean(name, target="sample")
    return means.mean([dim for dim in ("chain", "draw", "time") if dim in means.dims]).values


def _controlled_values(world: World, mediators: Sequence[str], at: Any) -> dict[str, Any]:
    if at is not None:
        return dict(at) if isinstance(at, Mapping) else dict.fromkeys(mediators, at)
    values_by_name = {}
    for name in mediators:
        target = world.state.target(name)
        discrete = target.variable.discrete or world.state.abduction.levels(target) is not None
        values_by_name[name] = doses(world, name)[0] if discrete else _factual_mean(world, name)
    return values_by_name


def _notes(treatment: str, controlled: Mapping[str, Any], confounders: set[str]) -> list[str]:
    shown = joined(
        f"{name!r} at {value:.4g}"
        if getattr(value, "shape", None) == ()
        else f"{name!r} at {value}"
        for name, value in controlled.items()
    )
    notes = [f"The controlled effect holds {shown}."]
    if confounders:
        notes.append(
            f"The mediator and the outcome are confounded by {listing(sorted(confounders))}, which "
            f"{treatment!r} causes, so the natural effects rest on a coupling. The controlled and "
            "interventional effects do not."
        )
    return notes


def mediation(
    world: World,
    treatment: str,
    mediator: str | Sequence[str],
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    at: Any = None,
    scale: str = "difference",
    event: Any = None,
    among: Any = None,
    **group: Any,
) -> xr.Dataset:
    """Split an effect into what passes through a mediator, or several together, and what does not.

    Y(a, M(b)) is the outcome under treatment `a` with the mediator as it would be under `b`.
    G(b) is M(b) with its own noise drawn again, and that of its ancestors that descend from the
    treatment.

    Parameters
    ----------
    world, treatment, outcome
        As in `effect`.
    mediator
        A variable between the treatment and the outcome, or a list of them.
    at
        The mediator's value for the controlled effect, or a dict of them. By default it is the
        first level of a discrete mediator, and the factual mean of a continuous one.
    values, scale, event, among, **group
        As in `effect`. On a ratio scale the parts multiply rather than add.

    Returns
    -------
    xarray.Dataset
        - `total`: Y(1) against Y(0).
        - `natural_direct`: Y(1, M(0)) against Y(0, M(0)).
        - `natural_indirect`: Y(1, M(1)) against Y(1, M(0)).
        - `total_direct`: Y(1, M(1)) against Y(0, M(1)).
        - `pure_indirect`: Y(0, M(1)) against Y(0, M(0)).
        - `controlled_direct`: Y(1, at) against Y(0, at).
        - `interventional_direct`: Y(1, G(0)) against Y(0, G(0)).
        - `interventional_indirect`: Y(1, G(1)) against Y(1, G(0)).

    Raises
    ------
    cfpp.errors.QueryError
        If a mediator does not come after the treatment and before the outcome.

    Notes
    -----
    Each part is over `(chain, draw, ...)`. The model is assumed to have every common cause of the
    mediator and the outcome. Where the treatment affects such a cause, the natural effects also
    rest on a coupling, and the result says so.

    Examples
    --------
    >>> parts = cfpp.mediation(world, "t", "m", "y")
    >>> round(float(parts["natural_indirect"].mean()))
    1
    """
    values, mediators = levels_of(world, treatment, values), names_in(mediator)
    world = averaged_world(world, group)
    abduction, program = world.state.abduction, world.state.program
    t, y, *ms = (program.target(name).variable.name for name in (treatment, outcome, *mediators))
    elsewhere = program.ancestors([t]) | program.descendants([y])
    if not ms or set(ms) & ({t, y, *program.ends} if program.is_long else elsewhere):
        raise QueryError(
            f"{listing(mediators)} must come after {treatment!r} and before {outcome!r} to "
            "mediate between them."
        )
    between = (program.descendants([t]) & program.ancestors(ms)) - {t}
    off, on = arms(world, treatment, outcome, values)
    shuffled = replace(abduction, redrawn=abduction.sites_to_redraw(between | set(ms)) - {t})
    random_off, random_on = (
        World(shuffled, w.state.interventions, w.state.grid) for w in (off, on)
    )
    fixed = _controlled_values(world, mediators, at)
    population = treatment_group(world, treatment, values, among, **group)

    nested = [(on, off), (off, on), (off, random_off), (on, random_off), (on, random_on)]
    compared = [off, on, off.do(fixed), on.do(fixed)]
    compared += [with_mediators(arm, source, mediators) for arm, source in nested]
    # yab is Y(a, M(b)), gab has a random draw in place of M(b), and ca has the mediator fixed.
    y00, y11, c0, c1, y10, y01, g00, g10, g11 = outcome_means(
        compared, [outcome], population, event
    )
    pairs = {
        "total": (y11, y00),
        "natural_direct": (y10, y00),
        "natural_indirect": (y11, y10),
        "total_direct": (y11, y01),
        "pure_indirect": (y01, y00),
        "controlled_direct": (c1, c0),
        "interventional_direct": (g10, g00),
        "interventional_indirect": (g11, g10),
    }
    parts = {
        name: compare(a, b, scale, outcome).assign_attrs(y00.attrs)
        for name, (a, b) in pairs.items()
    }
    # Caused by the treatment, causing the mediator, and reaching the outcome around it.
    confounders = (between - set(ms)) & program.ancestors([y], cut=ms)
    return finish(
        dataset(parts),
        [off, on, on.do(fixed)],
        outcome,
        population,
        also_coupled=confounders,
        notes=_notes(treatment, fixed, confounders),
        event=event,
        treatment=treatment,
        outcome=outcome,
        scale=scale,
    )
