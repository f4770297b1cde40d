"""One unit's probabilities: in each posterior draw, the mean over what its noise could be.

A draw of a world holds one value of the unit's noise, so an event in it happens or does not. Here
the unit is copied some hundreds of times, and each copy gets other noise that fits the evidence.
What still varies between draws is then only what is not known of the parameters.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import QueryError
from cfpp.runtime.tiles import cut
from cfpp.structure.evidence import Evidence
from cfpp.worlds import conditioning
from cfpp.worlds.abduction import Abduction, Hidden
from cfpp.worlds.arrays import add_note
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import outcome_scoring, scored_part
from cfpp.worlds.world import World

_COPIES = (127, 251, 509, 1021)  # primes, as stratified noise needs
_RERUNS = (4, 64)  # the fewest and the most, where the whole table must be run
_WORK = 2**23  # draws times rows times worlds, which take about a second
_RERUN_PATIENCE = 4  # times that much work, as reruns are not stratified and so gain less
_EXACT_ROUTES = ("closed form", "enumeration")
Quantities = Callable[[Sequence[World]], Sequence[TiledArray]]


def row_asked(abduction: Abduction, unit: Any, group: Mapping[str, Any]) -> int | None:
    """The row of the one unit that a question is about, or None if it is about a group.

    A lone simulated unit is new in every draw, so it stands for a population.
    """
    chosen = [option for option in ("among", "by", "weights") if group.get(option) is not None]
    if unit is not None and chosen:
        raise QueryError(f"`unit` names one unit, and `{chosen[0]}` a group. Give one of them.")
    if abduction.by_row and unit is not None:
        raise QueryError(
            "For one unit of a long table, take its history in each world, as in "
            f"`world.do(...).unit({unit!r}, name)`, or select it from `estimands.unit_effects`."
        )
    if abduction.by_row:
        return None
    if unit is None and (len(abduction.units) > 1 or abduction.simulated or chosen):
        return None
    # The other options mean nothing for one unit, but they must exist.
    Population(abduction, **{"target": "sample", **group}, uses_parameters=False)
    return abduction.units.position(unit)


@dataclass
class _HeldCells:
    """The latents that a sampler drew for one unit, which all its copies share."""

    cells: Mapping[str, Tensor]
    values: Mapping[str, Tensor]  # over (draws, 1, ...)

    def fill(self, abduction: Abduction, draws: slice, rows: slice) -> Mapping[str, Tensor]:
        return {name: values[draws] for name, values in self.values.items()}


def _hidden_in_row(abduction: Abduction, row: int) -> Hidden | None:
    hidden = abduction.hidden
    return hidden if hidden and any(mask[row].any() for mask in hidden.cells.values()) else None


def _was_sampled(abduction: Abduction, row: int) -> bool:
    return (
        bool(_hidden_in_row(abduction, row))
        and abduction.routes["route"].iloc[row] not in _EXACT_ROUTES
    )


def copies_of(abduction: Abduction, row: int, count: int) -> Abduction:
    """The abduction of a table that holds one unit `count` times."""
    variables, rows = abduction.program.variables, torch.full([count], row)

    def repeated(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {k: a[rows] if variables[k].per_unit else a for k, a in arrays.items()}

    units = Units(pd.RangeIndex(count), single=True)  # so that a refusal speaks of "this unit"
    evidence = Evidence(
        units, repeated(abduction.evidence.values), repeated(abduction.evidence.bounds)
    )
    copies = replace(
        abduction, evidence=evidence, copies=count, hidden=None, routes=None, chunks=None
    )
    hidden = _hidden_in_row(abduction, row)
    if hidden is None:
        return copies
    if not _was_sampled(abduction, row):
        return conditioning.abduct(copies, "auto", progress=False)
    drawn = abduction.tile(slice(0, abduction.size[0]), slice(row, row + 1), hidden.cells).unit
    values = {str(name): a.expand(abduction.size[0], *a.shape[1:]) for name, a in drawn.items()}
    return replace(copies, hidden=_HeldCells(repeated(hidden.cells), values))


def _varies_by_draw(intervention: Intervention) -> bool:
    value = intervention.value
    return isinstance(value, TiledArray) or (isinstance(value, Tensor) and len(value) > 1)


def _can_be_copied(abduction: Abduction, interventions: Sequence[Intervention]) -> bool:
    """Whether the unit's answer can be had without the other rows."""
    program = abduction.program
    by_row = (s.is_random and len(s.value.shape()) > len(s.target.shape) for s in interventions)
    return program.rows.can_split(program.variables) and not (
        any(s.is_rule for s in interventions) or any(by_row)
    )


def _among_copies(worlds: Sequence[World], row: int, count: int) -> list[World]:
    abduction = copies_of(worlds[0].state.abduction, row, count)

    def for_the_unit(intervention: Intervention) -> Intervention:
        if not isinstance(intervention.value, Tensor):
            return intervention
        return replace(
            intervention, value=cut(intervention.value, slice(None), slice(row, row + 1))
        )

    return [
        World(
            replace(abduction, uncoupled=world.state.abduction.uncoupled),
            [for_the_unit(intervention) for intervention in world.state.interventions],
            world.state.grid,
        )
        for world in worlds
    ]


def _reruns(worlds: Sequence[World], count: int) -> Iterator[Sequence[World]]:
    """The worlds as they are, and then with other noise for every unit."""
    for step in range(count):
        yield [
            World(
                replace(w.state.abduction, seed=w.seed + step), w.state.interventions, w.state.grid
            )
            for w in worlds
        ]


def _averaging_method(worlds: Sequence[World]) -> tuple[str, int]:
    """How to average ("copies", "reruns" or "none"), and over how many values of the noise."""
    abduction = worlds[0].state.abduction
    interventions = [intervention for world in worlds for intervention in world.state.interventions]
    runs = sum(int(np.prod([len(labels) for labels in w.state.grid.values()])) for w in worlds)
    affordable = _WORK // (abduction.size[0] * runs)
    if any(map(_varies_by_draw, interventions)):
        return "none", 1
    if _can_be_copied(abduction, interventions):
        return "copies", max(count for count in _COPIES if count <= max(affordable, _COPIES[0]))
    return "reruns", int(np.clip(_RERUN_PATIENCE * affordable // len(abduction.units), *_RERUNS))


def means_over_noise(
    worlds: Sequence[World], row: int, quantities: Quantities
) -> list[xr.DataArray]:
    """Some `quantities` of the worlds for one unit, each averaged over its noise in every draw."""
    abduction, (method, count) = worlds[0].state.abduction, _averaging_method(worlds)
    versions = [_among_copies(worlds, row, count)] if method == "copies" else _reruns(worlds, count)
    means = []
    for version in versions:
        population = Population(version[0].state.abduction, target="sample")
        tiled_arrays = quantities(version)
        if method != "copies":
            population.weigh((torch.arange(len(abduction.units)) == row)[None])
        means.append(population.averages(*tiled_arrays))
    everyone = Population(abduction, target="sample")
    note = _explanation(abduction, row, method, count)
    return [
        add_note(everyone.label(torch.stack(parts).mean(0), tiled), note)
        for parts, tiled in zip(zip(*means, strict=True), tiled_arrays, strict=True)
    ]


def unit_scores(worlds: Sequence[World], outcome: str, event: Any, row: int) -> list[xr.DataArray]:
    """Draws of one unit's outcome in each world, or of whether it had the `event`."""
    target = worlds[0].state.target(outcome)
    scoring, part = outcome_scoring(target, outcome, event), scored_part(target.variable)
    scores = [world.state.labelled([outcome], part, row, scoring)[outcome] for world in worlds]
    for score in scores:
        score.attrs.pop("categories", None)
    return [score.astype(float) for score in scores]


def unit_outcomes(
    worlds: Sequence[World], outcome: str, event: Any, row: int
) -> list[xr.DataArray]:
    """As `unit_scores`, but where those are 0 or 1, draws of the probability that they are 1."""
    target = worlds[0].state.target(outcome)
    v, scores = target.variable, unit_scores(worlds, outcome, event, row)
    # An equation has no family to say what it can be, so its values must.
    can_be_binary = event is not None or v.classes == 2 or v.kind != "sample"
    if not (can_be_binary and v.per_unit and all(score.isin([0, 1]).all() for score in scores)):
        return scores
    scoring = outcome_scoring(target, outcome, event)
    return means_over_noise(
        worlds,
        row,
        lambda version: [world.state.scores(outcome, scoring) for world in version],
    )


def _explanation(abduction: Abduction, row: int, method: str, count: int) -> str:
    """A sentence on what the draws of `means_over_noise` are."""
    if method == "none":
        return (
            "A value is set from another world's draws, so each draw is 0 or 1, and only their "
            "mean is a probability."
        )
    sentence = f"Each draw is a probability, averaged over {count:,} values of this unit's noise"
    if _was_sampled(abduction, row):
        sentence += ", given one draw of its latents"
    if method == "reruns":
        sentence += ". So few of them widen the interval"
    return sentence + "."
