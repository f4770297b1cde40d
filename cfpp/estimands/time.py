"""Treatment and outcomes over time. A plan is a `do` on each step's treatment."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.effects import effect
from cfpp.estimands.outcomes import averaged_world, outcome_means
from cfpp.estimands.treatments import levels_of
from cfpp.worlds.results import finish
from cfpp.worlds.world import World


def trajectory(
    world: World, outcomes: Sequence[str] | Mapping[Any, str], *, event: Any = None, **group: Any
) -> xr.DataArray:
    """The mean of each step's outcome, over `(chain, draw, step)`, in one run of the model.

    `outcomes` names a variable for each step, or maps each time to one. For variables that say who
    is still alive, this is the survival curve. Other options are those of `World.mean`.
    """
    world = averaged_world(world, group)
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
    treatments: Sequence[str],
    step: str,
    outcome: str,
    history: Any = None,
    values: Sequence[Any] | None = None,
    **options: Any,
) -> xr.DataArray:
    """The effect of one last dose: treating at `step` and never again, against not treating from
    then.

    `treatments` names every step's treatment, in any order, and `step` is one of them. `history`
    picks the units by their factual past, as `among` does. Other options are those of `effect`.
    """
    if step not in treatments:
        raise QueryError(f"`step` is one of the treatments, {listing(treatments)}, not {step!r}.")
    values, program = levels_of(world, step, values), world.state.program

    def is_later(name: str) -> bool:
        of_outcome, now = (program.target(k) for k in (name, step))
        return (program.order[of_outcome.variable.name], of_outcome.column or 0) > (
            program.order[now.variable.name],
            now.column or 0,
        )

    history = options.pop("among", None) if history is None else history
    for name in filter(is_later, history if isinstance(history, Mapping) else ()):
        if program.target(name).variable.name in program.descendants(
            program.target(k).variable.name for k in treatments if k == step or is_later(k)
        ):
            raise QueryError(f"{name!r} comes after {step!r}, so it is not part of its history.")
    later = dict.fromkeys(filter(is_later, treatments), values[0])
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
    target, points = (
        world.state.target(time),
        torch.tensor(np.atleast_1d(at), dtype=torch.float64),
    )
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


def survival(world: World, time: str, at: float | Sequence[float], **group: Any) -> xr.DataArray:
    """The share of units whose event comes after each time in `at`.

    A censored unit, given as a `pandas.Interval`, counts by draws of its time. Curves of worlds of
    the same units can be subtracted. Other options are those of `World.mean`.
    """
    return _of_time(world, time, "survival", at, torch.gt, group)


def restricted_mean(
    world: World, time: str, horizon: float | Sequence[float], **group: Any
) -> xr.DataArray:
    """The mean time lived up to a horizon, which is the area under the survival curve."""
    return _of_time(world, time, "restricted_mean", horizon, torch.minimum, group)
