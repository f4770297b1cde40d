"""A long table's outcome in each period, and its mean. The outcome of an end is having had it."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.expectations import expectation_of, noise_averages_out
from cfpp.structure.variables import padded
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.arrays import add_note
from cfpp.worlds.intervention import Factual
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import Scoring, outcome_scoring
from cfpp.worlds.world import World


def while_followed(abduction: Abduction, history: TiledArray) -> TiledArray:
    """With NaN after each unit's last row, where the model only carries it on."""
    if abduction.simulated:
        return history
    is_after = TiledArray.of(abduction.timeline.panel.is_after_last_row()[None])
    return history.map(lambda cells, mask: torch.where(mask.bool(), torch.nan, cells), is_after)


def is_end(world: World, name: str) -> bool:
    return world.state.target(name).variable.name in world.state.program.ends


def without_ends(world: World) -> World:
    """The world in which every unit goes on, and has the history that it would have had."""
    levels = {end: world.state.target(end).levels or (0, 1) for end in world.state.program.ends}
    return world.do({end: of_end[0] for end, of_end in levels.items()})


def _once_started(world: World, totals: TiledArray) -> TiledArray:
    has_started = world.state.abduction.timeline.panel.since_start() >= 0

    def masked(cells: Tensor, mask: Tensor) -> Tensor:
        return torch.where(padded(mask, cells.dim()), cells, torch.nan)

    return totals.map(masked, TiledArray.of(has_started[None]))


def history_scores(world: World, outcome: str, event: Any = None) -> TiledArray:
    """Each unit's outcome in each period. For an end, that is whether it has had it by then."""
    target = world.state.target(outcome)
    if not target.variable.over_time:
        raise QueryError(f"{outcome!r} is the same in every period, so it has no mean over time.")
    if not is_end(world, outcome):
        return world.state.scores(outcome, outcome_scoring(target, outcome, event))
    if event is not None:
        raise QueryError(f"{outcome!r} is an end, so its outcome is its risk. Leave `event` out.")
    happened = world.state.scores(outcome, Scoring())
    return _once_started(world, happened.map(lambda cells: cells.nan_to_num(0).cumsum(2)))


def _removed_ends(world: World) -> set[str]:
    """The ends that are set to 0 in every period."""
    latest = {one.target.variable.name: one for one in world.state.interventions}
    return {
        name
        for name, one in latest.items()
        if name in world.state.program.ends
        if one.is_outright and isinstance(one.value, Tensor) and not one.value.any()
    }


def _open_ends(world: World) -> list[str] | None:
    """The ends that are left to their mechanisms, or None unless all the others are set to 0."""
    ends = [end for end in world.state.program.ends if end not in _removed_ends(world)]
    is_changed = any(one.target.variable.name in ends for one in world.state.interventions)
    return None if is_changed else ends


def _has_hazards(world: World, outcome: str, population: Population) -> bool:
    """Whether the risk can be had from the hazards along histories that never end."""
    state, ends = world.state, _open_ends(world)
    if (
        ends is None
        or outcome not in ends
        or any(isinstance(i.value, Factual) for i in state.interventions)
    ):
        return False
    timeline = state.abduction.timeline
    has_started = timeline.panel.since_start() >= 0
    if any(cells[has_started].isnan().any() for cells in timeline.arguments.values()):
        return False
    targets = map(state.target, ends)
    return all(
        target.variable.has_mean
        and target.variable.name not in timeline.given
        and noise_averages_out([world], target, population)
        for target in targets
    )


def _risks_from_hazards(world: World, outcome: str) -> TiledArray:
    """The product-limit formula within each unit, which leaves out the luck of who ends when."""
    ends = _open_ends(world) or []
    means = [expectation_of(world.state.target(end).variable, Scoring()) for end in ends]
    first, *others = without_ends(world).state.tiled_together(ends, means)  # type: ignore[arg-type]

    def risks(*hazards: Tensor) -> Tensor:
        escapes = [1 - hazard.nan_to_num(0) for hazard in hazards]
        survival = reduce(torch.mul, escapes).cumprod(2)
        at_risk = torch.cat([torch.ones_like(survival[:, :, :1]), survival[:, :, :-1]], 2)
        place = ends.index(outcome)
        return (reduce(torch.mul, escapes[:place], at_risk) * (1 - escapes[place])).cumsum(2)

    return _once_started(world, first.map(risks, *others, name=outcome))


def _where_all_have_values(quantities: Sequence[TiledArray]) -> list[TiledArray]:
    def masked(cells: Tensor, *every: Tensor) -> Tensor:
        absent = (other.isnan().reshape(*other.shape[:3], -1).any(3) for other in every)
        return torch.where(padded(reduce(torch.logical_or, absent), cells.dim()), torch.nan, cells)

    return [quantity.map(masked, *quantities) for quantity in quantities]


def _of_survivors(
    worlds: Sequence[World], outcome: str, population: Population, event: Any
) -> list[TiledArray]:
    """An outcome that is no end, by its mechanism's mean where that is safe."""
    state, scores = worlds[0].state, [history_scores(world, outcome, event) for world in worlds]
    target = state.target(outcome)
    mean = expectation_of(target.variable, outcome_scoring(target, outcome, event))
    is_given = target.variable.name in state.abduction.timeline.given
    if mean and not is_given and noise_averages_out(worlds, target, population):
        scores = [world.state.tiled_together([outcome], [mean])[0] for world in worlds]
    return _where_all_have_values(scores) if len(worlds) > 1 and state.program.ends else scores


def _refuse_mixed_starts(end: str, population: Population) -> None:
    """Late entrants would join the denominator, so that a risk could fall over time."""
    panel = population.abduction.timeline.panel
    starts = torch.from_numpy(panel.spans[0]).double()[None]
    if starts.min() == starts.max():
        return
    mean, mean_square = population.averages(TiledArray.of(starts), TiledArray.of(starts**2))
    if (mean_square - mean**2 > 1e-12 * mean_square).any():
        unit, time = panel.timing.columns
        start = f"table.groupby({unit!r})[{time!r}]"
        raise QueryError(
            f"These units start at different times, so they have no one risk of {end!r} by a given "
            f"{time!r}. Make `time` a column that counts periods from each unit's own start, and "
            f"keep {time!r} as a covariate. Or ask for each cohort apart, with `by={start}.min()`."
        )


def _on_competing_ends(worlds: Sequence[World], end: str) -> list[str]:
    removed = set.intersection(*map(_removed_ends, worlds))
    others = [k for k in worlds[0].state.program.ends if k != end and k not in removed]
    if not others:
        return []
    return [
        f"A unit that first has {' or '.join(map(repr, others))} counts as never having {end!r}. "
        "To remove an end, as is usual for drop-out, set it to 0 with `do`."
    ]


def means_over_time(
    worlds: Sequence[World],
    outcome: str,
    population: Population,
    event: Any = None,
    *,
    any_starts: bool = False,
) -> list[xr.DataArray]:
    """The mean in each world and period, with a note on whom it is over.

    A check may allow `any_starts` in a risk, as it only compares two such means.
    """
    program, panel = worlds[0].state.program, worlds[0].state.abduction.timeline.panel
    name, notes = worlds[0].state.target(outcome).variable.name, []
    about = {"time": panel.timing.time}
    if name in program.ends:
        if not any_starts:
            _refuse_mixed_starts(name, population)
        if event is None and all(_has_hazards(world, name, population) for world in worlds):
            quantities = [_risks_from_hazards(world, name) for world in worlds]
        else:
            quantities = [history_scores(world, outcome, event) for world in worlds]
        notes, about["risk_of"] = _on_competing_ends(worlds, name), outcome
    else:
        quantities = _of_survivors(worlds, outcome, population, event)
        if program.ends:
            where = "" if len(worlds) == 1 else " in any of the worlds compared"
            ends = " or ".join(map(repr, program.ends))
            notes.append(
                f"Each period's mean is over the units that have not yet had {ends}{where}."
            )
        if (panel.spans[0] != panel.spans[0][0]).any():
            notes.append(
                "Units start at different times. Each period's mean is over those that have begun."
            )
    means = map(population.label, population.averages(*quantities), quantities)
    return [add_note(mean.assign_attrs(about), *notes) for mean in means]
