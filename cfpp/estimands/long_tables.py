"""Questions that only a long table has: risks, one period's dose, and time since adoption."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.effects import contrast_in
from cfpp.estimands.outcomes import same_units
from cfpp.estimands.period_means import history_scores, is_end, means_over_time, while_followed
from cfpp.estimands.treatments import arms, level_code, levels_of
from cfpp.worlds.results import finish
from cfpp.worlds.world import World


def _require_long(world: World, question: str, instead: str) -> None:
    same_units(world)
    if not world.state.program.is_long:
        raise QueryError(
            f"`{question}` is for a long table, declared with `SCM(model, unit=..., time=...)`. "
            f"With one row for each unit, use {instead}."
        )


def risk(world: World, end: str, **group: Any) -> xr.DataArray:
    """The cumulative incidence: the share of units that have had an end by each period.

    The other `ends` compete with it. To remove one, set it to 0 with `do`.

    Parameters
    ----------
    world
        A world of a long table.
    end
        One of the `ends` of its model.
    **group
        Who is averaged over, as in `World.mean`.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ..., time)`.

    Raises
    ------
    cfpp.errors.QueryError
        If the table is not a long one, `end` is not among its `ends`, or the units start at
        different times.

    Notes
    -----
    Under a plan, this is the parametric g-formula. The model is assumed to have every common cause
    of each period's treatment and the end.

    Examples
    --------
    >>> cfpp.estimands.risk(histories.do(dose=1), "died").dims
    ('chain', 'draw', 'time')
    """
    _require_long(world, "risk", "`estimands.survival` or `estimands.trajectory`")
    if not is_end(world, end):
        ends = world.state.program.ends
        raise QueryError(
            f"{end!r} is not among the model's `ends`{f', {listing(ends)}' if ends else ''}. List "
            "it there if nothing follows it. For an event that can recur, use `trajectory`."
        )
    population = world.state.population(**group)
    (result,) = means_over_time([world], end, population)
    return finish(result.rename("risk"), [world], end, population, quantity=f"risk of {end}")


def _history_before(world: World, treatment: str, period: int, history: Any) -> Any:
    """A group by its past, in which a name without a time means its value in that period."""
    if not isinstance(history, Mapping):
        return history
    program, panel, timed = world.state.program, world.state.abduction.timeline.panel, {}
    now = period, program.order[program.target(treatment).variable.name]
    for key, value in history.items():
        name, time = key if isinstance(key, tuple) else (key, panel.times[period])
        v = program.target(name).variable
        then = panel.positions([time], "`history`")[0], program.order[v.name]
        if v.is_site and v.over_time and then >= now:
            raise QueryError(
                f"{name!r} at time {time} does not come before that dose, so it is not part of its "
                f"history. For an earlier value, write `{{({name!r}, time): value}}`."
            )
        timed[(name, time) if v.over_time else name] = value
    return timed


def blip_at(
    world: World,
    treatment: str,
    time: Any,
    outcome: str,
    history: Any,
    values: Sequence[Any] | None,
    *,
    scale: str = "difference",
    event: Any = None,
    hold: str | Sequence[str] = (),
    **group: Any,
) -> xr.DataArray:
    """See `blip`. It is of the units that were there to be treated at that `time`."""
    values, panel = levels_of(world, treatment, values), world.state.abduction.timeline.panel
    (period,) = panel.positions([time], "`step`")
    never = dict.fromkeys(panel.times[period:], values[0])
    worlds = arms(
        world, treatment, outcome, [never | {panel.times[period]: values[1]}, never], hold
    )
    population = world.state.population(
        among=_history_before(world, treatment, period, history), **group
    )
    doses = population.factual_history(treatment)
    population.weigh(
        doses.map(lambda cells: cells[:, :, period].isfinite().double(), dims=(), coords={})
    )
    result = contrast_in(worlds, outcome, population, scale, event).rename("blip")
    return finish(
        result.isel(time=slice(period, None)),
        worlds,
        outcome,
        population,
        event=event,
        treatment=treatment,
    )


def _refuse_unseen_adoption(world: World, treatment: str, code: Tensor) -> None:
    abduction, target = world.state.abduction, world.state.target(treatment)
    doses = abduction.evidence.values.get(target.variable.name)
    if doses is None or abduction.simulated:
        return
    panel = abduction.timeline.panel
    if (is_early := (target.select(doses) == code) & (panel.since_start() == 0)).any():
        raise QueryError(
            f"Some units have {treatment!r} in their first row, {panel.where(is_early)}, so the "
            "table does not show when they adopted it. Leave them out of the table, and fit "
            "again. If they did adopt it then, give each an earlier row without it."
        )


def event_study(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
    **group: Any,
) -> xr.DataArray:
    """For staggered adoption: the effect on the treated, by the periods since each first was.

    Each unit's outcome is compared with what it would have been had it never been treated.

    Parameters
    ----------
    world
        A world of a long table.
    treatment, outcome, values, event
        As in `effect`. A unit adopts in the first period in which it has `values[1]`.
    **group
        Who is averaged over, as in `World.mean`.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ..., since)`, where 0 is the period of adoption. Each
        is of the units that are followed for that long.

    Raises
    ------
    cfpp.errors.QueryError
        If no unit adopts the treatment, or the table does not show when one did.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> began_untreated = visits[visits.groupby("id")["dose"].transform("first") == 0]
    >>> cfpp.estimands.event_study(long_fit.abduct(began_untreated), "dose", "level").dims
    ('chain', 'draw', 'since')
    """
    _require_long(world, "event_study", "`cfpp.effect` with `among='treated'`")
    world.state.refuse_grid()
    values, population = levels_of(world, treatment, values), world.state.population(**group)
    worlds = [world, *arms(world, treatment, outcome, values[:1])]
    treated, never = (history_scores(one, outcome, event) for one in worlds)
    code = level_code(world.state.target(treatment), values[1], "`event_study`")
    _refuse_unseen_adoption(world, treatment, code)

    def since_adoption(gaps: Tensor, doses: Tensor) -> Tensor:
        gaps, doses = torch.broadcast_tensors(gaps, doses)
        count = gaps.shape[2]
        periods = ((doses == code).cumsum(2) == 0).sum(2, keepdim=True) + torch.arange(count)
        return torch.where(periods < count, gaps.gather(2, periods.clamp(max=count - 1)), torch.nan)

    if treated.dims != ("time",):
        raise QueryError(f"{outcome!r} is a vector. Ask about one of its columns at a time.")
    since = {"time": np.arange(len(treated.coords["time"]))}
    doses = world.state.tiled(treatment)
    gaps = while_followed(world.state.abduction, treated.map(torch.sub, never))
    effects = gaps.map(since_adoption, doses, name="effect", coords=since)
    result = population.label(population.averages(effects)[0], effects).rename(time="since")
    if result.isnull().all():
        raise QueryError(f"No unit ever has {treatment!r} equal to {values[1]!r} in this world.")
    about: dict[str, Any] = {"treatment": treatment, "outcome": outcome, "scale": "difference"}
    population.named.add(world.state.target(treatment).variable.name)
    return finish(
        result.dropna("since", how="all"), worlds, outcome, population, event=event, **about
    )
