"""An outcome's mean in several worlds, by the most precise route that is still right."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.noise.families import Distribution, unwrap
from cfpp.program import validity
from cfpp.program.settings import Factual
from cfpp.program.variables import Target
from cfpp.worlds import streams
from cfpp.worlds.population import NotFinite, Population, codes_of
from cfpp.worlds.world import World


def same_units(*worlds: World) -> None:
    for world in worlds:
        if not isinstance(world, World):
            raise QueryError(
                f"Expected a World, not a {type(world).__name__}. Get one with `fit.abduct()`."
            )
    first = worlds[0]._facts
    if any(
        w._facts.identity != first.identity or w._facts.program.spec is not first.program.spec
        for w in worlds
    ):
        raise QueryError(
            "These worlds come from different abductions, so their units do not share noise. "
            "Derive them from one world, with `do`."
        )


def event_codes(target: Target, name: str, event: Any) -> Tensor | None:
    """The values that count as the event. An outcome with labels has no mean without one."""
    labels, v = target.labels, target.variable
    if event is not None:
        return codes_of(target, event, "`event`")
    if (labels and not labels.are_codes) or (v.classes and v.classes > 2 and not v.ordered):
        levels = labels.levels if labels else range(v.classes or 0)
        raise QueryError(
            f"{name!r} has the classes {listing(levels)}, which have no mean. Say which to count, "
            f"as in `event={levels[-1]!r}`."
        )
    return None


def _expectation(codes: Tensor | None) -> Callable[[Distribution, Tensor], Tensor]:
    def expectation(dist: Distribution, value: Tensor) -> Tensor:
        base = unwrap(dist)
        if codes is not None:
            masses = [
                validity.log_density(base, code.expand(value.shape)).exp()
                for code in codes.unique()
            ]
            return torch.stack(masses).sum(0)
        if isinstance(base, torch.distributions.Categorical):
            return (base.probs * torch.arange(base.probs.shape[-1])).sum(-1).expand(value.shape)
        try:
            return base.mean.expand(value.shape)
        except NotImplementedError:
            raise NotFinite from None

    return expectation


def _noise_averages_out(worlds: Sequence[World], target: Target, population: Population) -> bool:
    """Whether the outcome's own noise is unrelated to who is in the group and to what is set."""
    v, program = target.variable, population.facts.program
    after = program.descendants([v.name])
    settings = [s for world in worlds for s in world._settings]
    return (
        population.target == "population"
        and v.kind == "sample"
        and not (population.opaque or population.named & after)
        and not any(s.opaque or s.target.variable is v for s in settings)
    )


def couplings(
    worlds: Sequence[World], outcome: str, population: Population | None
) -> dict[str, str]:
    """The sites whose coupling an answer rests on, which no data can identify.

    A population mean under one intervention, in a group defined by its non-descendants, rests on
    none. Without a population, the answer is about units.
    """
    program, found = worlds[0]._facts.program, set()
    for world in worlds:
        moved = [s for s in world._settings if not isinstance(s.value, Factual)]
        fixed = {s.target.variable.name for s in world._settings if not s.is_rule}
        reached = program.descendants({s.target.variable.name for s in moved}, cut=fixed)
        replayed = reached - fixed
        between = replayed & program.ancestors([program.target(outcome).variable.name], cut=fixed)
        held = {s.target.variable.name for s in world._settings if s not in moved}
        if (
            population is None
            or population.target == "sample"
            or population.opaque
            or any(s.opaque for s in moved)
        ):
            found |= between
        else:
            found |= between & program.ancestors(population.named | held)
    sites = (v for v in program.variables.values() if v.name in found and v.kind == "sample")
    return {v.name: v.coupling for v in sites}


def note_couplings(result: Any, found: dict[str, str]) -> None:
    result.attrs["couplings"] = ", ".join(f"{name} ({how})" for name, how in found.items())


def outcome_means(
    worlds: Sequence[World], outcome: str, population: Population, event: Any = None
) -> list[xr.DataArray]:
    """The mean of an outcome, or the probability of an event, in each world.

    Where it is safe, each unit contributes its mechanism's mean rather than its own value. That
    leaves out the luck of the few units in a small group, which is not part of a population mean.
    """
    same_units(*worlds)
    target = worlds[0]._facts.program.target(outcome)
    codes = event_codes(target, outcome, event)

    def means(what: Any, then: Callable[[Tensor], Tensor]) -> list[xr.DataArray]:
        quantities = [
            streams.of_variable(w._plan, w._readable(outcome), w._grid, outcome, what, then)
            for w in worlds
        ]
        found = zip(population.averages(*quantities), quantities, strict=True)
        return [population.label(values, quantity) for values, quantity in found]

    if codes is not None and target.variable.kind == "sample" and not target.variable.discrete:
        raise QueryError(
            f"{outcome!r} is continuous, so it equals `event` with probability 0. "
            f"Average a comparison instead, as in `world.mean(world[{outcome!r}] > 0)`."
        )
    if _noise_averages_out(worlds, target, population):
        try:
            return means(_expectation(codes), lambda values: values)
        except NotFinite:
            pass  # the family has no mean, or does not say what it is
    return means(
        "value", lambda values: values if codes is None else torch.isin(values, codes).double()
    )
