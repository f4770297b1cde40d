"""Treatment and outcomes over time, in a long table or with a variable for each step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from pandas.api.types import is_list_like
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.effects import effect
from cfpp.estimands.long_tables import blip_at, risk
from cfpp.estimands.outcomes import averaged_world, outcome_means, same_units
from cfpp.estimands.treatments import levels_of, names_in
from cfpp.worlds.results import finish
from cfpp.worlds.world import World


def trajectory(
    world: World,
    outcomes: str | Sequence[str] | Mapping[Any, str],
    *,
    event: Any = None,
    **group: Any,
) -> xr.DataArray:
    """The mean of an outcome at each step, in one run of the model.

    Parameters
    ----------
    world
        The world, with any plan set by `do`.
    outcomes
        For a long table, the outcome's name. Otherwise a variable for each step, or a dict from
        each time to one. For variables that say who is still alive, this is the survival curve.
    event, **group
        As in `World.mean`.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ..., time)` for a long table, and otherwise with `step`.

    Raises
    ------
    cfpp.errors.QueryError
        If `outcomes` is a list for a long table, or one name for any other.

    Examples
    --------
    >>> cfpp.estimands.trajectory(histories.do(dose=1), "level").dims
    ('chain', 'draw', 'time')
    """
    world = averaged_world(world, group)
    if world.state.program.is_long:
        if not isinstance(outcomes, str):
            raise QueryError("For a long table, `outcomes` is the name of one variable.")
        population = world.state.population(**group)
        (curve,) = outcome_means([world], [outcomes], population, event)
        return finish(
            curve.rename("mean"), [world], outcomes, population, event=event, quantity=outcomes
        )
    steps = dict(outcomes if isinstance(outcomes, Mapping) else enumerate(outcomes))
    if isinstance(outcomes, str) or not steps or len(set(steps.values())) < len(steps):
        raise QueryError("`outcomes` is a list with a different variable for each step.")
    population, names = world.state.population(**group), list(steps.values())
    means = outcome_means([world], names, population, event)
    result = xr.concat(means, xr.DataArray(list(steps), {"step": list(steps)}, ["step"]))
    result = result.transpose(..., "step").rename("mean")
    quantity = f"mean of {names[0]} to {names[-1]}"
    return finish(result, [world], names, population, event=event, quantity=quantity)


def blip(
    world: World,
    treatments: str | Sequence[str],
    step: Any,
    outcome: str,
    history: Any = None,
    values: Sequence[Any] | None = None,
    **options: Any,
) -> xr.DataArray:
    """The effect of one last dose: treating at `step` and never again, against stopping before it.

    Parameters
    ----------
    world, outcome, values, **options
        As in `effect`.
    treatments, step
        For a long table, the treatment's name and a time. Otherwise the names of every step's
        treatment, in any order, and one of them.
    history
        Picks the units by their factual past, as `among` does. In a long table a name means its
        value in that period, and `(name, time)` an earlier one.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ...)`, and for a long table over `time` from that step.

    Raises
    ------
    cfpp.errors.QueryError
        If `step` is not one of the treatment's steps, or `history` names something that comes after
        it.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> cfpp.estimands.blip(histories, "dose", 2, "level")["time"].values.tolist()
    [2, 3]
    """
    same_units(world)
    history = options.pop("among", None) if history is None else history
    if world.state.program.is_long:
        if len(names := names_in(treatments)) != 1:
            raise QueryError("For a long table, `treatments` is one name, and `step` is a time.")
        return blip_at(world, names[0], step, outcome, history, values, **options)
    if step not in treatments:
        raise QueryError(f"`step` is one of the treatments, {listing(treatments)}, not {step!r}.")
    values, program = levels_of(world, step, values), world.state.program

    def position(name: str) -> tuple[int, int]:
        target = program.target(name)
        return program.order[target.variable.name], target.column or 0

    def is_later(name: str) -> bool:
        return position(name) > position(step)

    later = dict.fromkeys(filter(is_later, treatments), values[0])
    if isinstance(history, Mapping):
        responding = program.descendants(program.target(k).variable.name for k in (step, *later))
        for name in filter(is_later, history):
            if program.target(name).variable.name in responding:
                raise QueryError(
                    f"{name!r} comes after {step!r}, so it is not part of its history."
                )
    return effect(world.do(later), step, outcome, values, among=history, **options).rename("blip")


def _of_time(
    world: World,
    time: str,
    name: str,
    at: Any,
    function: Callable[[Tensor, Tensor], Tensor],
    group: Any,
) -> xr.DataArray:
    world = averaged_world(world, group)
    if world.state.program.is_long:
        raise QueryError("For a long table, add up `estimands.survival` over its `time` dimension.")
    target = world.state.target(time)
    points = torch.tensor(np.atleast_1d(at), dtype=torch.float64)
    if (
        (target.labels and not target.labels.numbers)
        or points.dim() != 1
        or not points.isfinite().all()
    ):
        raise QueryError(
            f"{time!r} must be a time to an event, and the times asked for must be finite numbers."
        )
    population = world.state.population(**group)
    times = world.state.scores(time)
    dim = "time" if "time" not in times.dims else "at"

    def at_points(values: Tensor) -> Tensor:
        values = values.unsqueeze(-1)
        return torch.where(values.isnan(), values, function(values, points).double())

    coords = {**times.coords, dim: points.cpu().numpy()}
    quantity = times.map(
        at_points, name=name, dims=(*times.dims, dim), coords=coords, width=len(points)
    )
    result = population.label(population.averages(quantity)[0], quantity)
    result = result if np.ndim(at) else result.squeeze(dim)
    return finish(result, [world], time, population, quantity=name.replace("_", " "), time=time)


def survival(world: World, time: str, at: Any = None, **group: Any) -> xr.DataArray:
    """The share of units whose event comes after each time.

    Parameters
    ----------
    world
        The world. Curves of worlds of the same units can be subtracted.
    time
        The time to the event. A censored unit, given as a `pandas.Interval`, counts by draws of
        its time. For a long table it is one of the `ends`, and the result is 1 less its `risk`.
    at
        A time, or several. For a long table it is by default every period.
    **group
        Who is averaged over, as in `World.mean`.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ..., time)`.

    Raises
    ------
    cfpp.errors.QueryError
        If `at` is needed and not given, or the variable is no time to an event.

    Examples
    --------
    >>> cfpp.estimands.survival(histories.do(dose=0), "died").dims
    ('chain', 'draw', 'time')
    """
    same_units(world)
    if world.state.program.is_long:
        risks = risk(world, time, **group)
        curve = (1 - risks).rename("survival").assign_attrs(risks.attrs, quantity="survival")
        if at is None:
            return curve
        periods = world.state.abduction.timeline.panel.positions(
            at if is_list_like(at) else [at], "`at`"
        )
        return curve.isel(time=periods if is_list_like(at) else periods[0])
    if at is None:
        raise QueryError("`at` is the time, or the times, at which survival is wanted.")
    return _of_time(world, time, "survival", at, torch.gt, group)


def restricted_mean(
    world: World, time: str, horizon: float | Sequence[float], **group: Any
) -> xr.DataArray:
    """The mean time lived up to a horizon, which is the area under the survival curve.

    Parameters
    ----------
    world, time, **group
        As in `survival`, for a table with one row for each unit.
    horizon
        A time, or several.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ...)`, and over `time` for several horizons.

    Raises
    ------
    cfpp.errors.QueryError
        If the table is a long one, or the variable is no time to an event.

    Examples
    --------
    >>> def lifetime():
    ...     with cfpp.units():
    ...         pyro.sample("years", dist.Exponential(0.1))
    >>> people = cfpp.SCM(lifetime).abduct({"years": [2.0, 9.0]}, draws=10)
    >>> float(cfpp.estimands.restricted_mean(people, "years", 5, target="sample").mean())
    3.5
    """
    return _of_time(world, time, "restricted_mean", horizon, torch.minimum, group)
