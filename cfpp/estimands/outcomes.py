"""An outcome's values and its mean in several worlds."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.expectations import expectation_of, noise_averages_out
from cfpp.estimands.period_means import means_over_time
from cfpp.worlds.averaging import NotFinite
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import Scoring, outcome_scoring
from cfpp.worlds.world import World


def same_units(*worlds: World) -> None:
    for world in worlds:
        if not isinstance(world, World):
            raise QueryError(
                f"Expected a World, not a {type(world).__name__}. Get one with `fit.abduct()`."
            )
    first = worlds[0].state.abduction
    if any(
        w.state.abduction.identity != first.identity
        or w.state.program.spec.identity != first.program.spec.identity
        for w in worlds
    ):
        raise QueryError(
            "These worlds come from different abductions, so their units do not share noise. "
            "Derive them from one world, with `do`."
        )


def averaged_world(world: World, group: Mapping[str, Any]) -> World:
    """The world to average over, for a question with these options of `World.mean`."""
    same_units(world)
    return world.population_world(group.get("target", "population"))


def scalar_scoring(world: World, outcome: str, event: Any) -> Scoring:
    """The scoring of an outcome that must have one value for each unit."""
    target = world.state.target(outcome)
    if target.variable.over_time:
        raise QueryError(
            f"This question is for a table with one row for each unit, and {outcome!r} has a value "
            "in each period. Use `effect`, `unit_effects`, `trajectory` or `risk`, or compare the "
            f"arrays `world.do(...)[{outcome!r}]` and average them with `world.mean`."
        )
    if target.as_rows_see_it().shape or not target.variable.as_rows_see_it().per_unit:
        raise QueryError(f"{outcome!r} does not have one value for each unit.")
    return outcome_scoring(target, outcome, event)


def outcome_scores(world: World, outcome: str, event: Any = None) -> TiledArray:
    """Each unit's outcome, or whether it had the event."""
    world.state.refuse_grid()
    return world.state.scores(outcome, scalar_scoring(world, outcome, event))


def binary(tiled: TiledArray, refusal: str) -> TiledArray:
    """A tiled array of 0 and 1 as Booleans."""

    def checked(values: Tensor) -> Tensor:
        if values.isnan().any():
            raise QueryError(
                f"{tiled.name!r} has no value for some units, as when a mask leaves it out of "
                "the model. Leave those cells empty instead, so that they are inferred."
            )
        if ((values != 0) & (values != 1)).any():
            raise QueryError(refusal)
        return values == 1

    return tiled.map(checked)


def differs(a: Tensor, b: Tensor, margin: float = 0.0) -> Tensor:
    """By more than a margin, and more than rounding."""
    return (a - b).abs() > margin + 1e-12 * torch.maximum(a.abs(), b.abs()).nan_to_num(0, 0)


def _mean_in_each_world(
    worlds: Sequence[World],
    quantities_of: Callable[[World], list[TiledArray]],
    population: Population,
) -> list[xr.DataArray]:
    quantities = [tiled for world in worlds for tiled in quantities_of(world)]
    return list(map(population.label, population.averages(*quantities), quantities))


def outcome_means(
    worlds: Sequence[World], outcomes: Sequence[str], population: Population, event: Any = None
) -> list[xr.DataArray]:
    """The mean of each outcome, or the probability of an event, in each world in turn.

    Where it is safe, each unit contributes its mechanism's mean rather than its own value. That
    leaves out the luck of the few units in a small group, which is not part of a population mean.
    """
    same_units(*worlds)
    if worlds[0].state.program.is_long:
        by_name = [means_over_time(worlds, name, population, event) for name in outcomes]
        return [means[i] for i in range(len(worlds)) for means in by_name]
    targets = {name: worlds[0].state.target(name) for name in outcomes}
    scorings = {name: outcome_scoring(target, name, event) for name, target in targets.items()}
    by_outcome = (expectation_of(t.variable, scorings[name]) for name, t in targets.items())
    expectations = [expectation for expectation in by_outcome if expectation]
    averages_out = all(noise_averages_out(worlds, t, population) for t in targets.values())
    if not (averages_out and len(expectations) == len(targets)):
        return _mean_in_each_world(
            worlds, lambda world: world.state.scores_together(scorings), population
        )
    try:
        return _mean_in_each_world(
            worlds, lambda world: world.state.to_average(outcomes, expectations), population
        )
    except NotFinite as error:
        raise QueryError(
            f"In some draws the distribution of {error.name!r} has no finite mean, as with a very "
            "heavy tail. Compare its quantiles with `estimands.quantile_effect`, or the "
            "probability of a range with `event=`."
        ) from None
