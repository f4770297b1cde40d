"""An outcome's mean in several worlds, by the most precise route that is still right."""

from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.noise.families import Distribution, unwrap
from cfpp.program import validity
from cfpp.program.plan import Ask
from cfpp.program.settings import Factual
from cfpp.program.stream import Stream
from cfpp.program.variables import Target
from cfpp.worlds import streams
from cfpp.worlds.population import NotFinite, Population, chosen, is_among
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


def event_codes(target: Target, name: str, event: Any) -> Any:
    """The values that count as the event. An outcome with labels has no mean without one."""
    labels, v = target.labels, target.variable
    if event is not None:
        wanted = chosen(target, event, "`event`")
        if (
            isinstance(wanted, Tensor)
            and v.kind == "sample"
            and not (v.discrete or "Zero" in v.family)
        ):
            raise QueryError(
                f"{name!r} is continuous, so it equals `event` with probability 0. "
                "Give a range, as in `event=pd.Interval(0, np.inf)`."
            )
        return wanted
    if (labels and not labels.are_codes) or (v.classes and v.classes > 2 and not v.ordered):
        levels = labels.levels if labels else range(v.classes or 0)
        raise QueryError(
            f"{name!r} has the classes {listing(levels)}, which have no mean. Say which to count, "
            f"as in `event={levels[-1]!r}`."
        )
    return None


def scored(values: Tensor, codes: Any) -> Tensor:
    """The values themselves, or if there is an event, whether each is in it."""
    return (
        values
        if codes is None
        else torch.where(values.isnan(), values, is_among(values, codes).double())
    )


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
            return torch.full(value.shape, torch.nan)

    return expectation


def _looks_unselected(world: World, target: Target, codes: Tensor | None) -> bool:
    """Whether these units' outcomes centre on their mechanism's mean, as in a random sample."""
    asks = [Ask(target.variable.name), Ask(target.variable.name, _expectation(codes))]
    values, expected = (
        streams.select(target, a) for a, _ in world.factual._compute(asks, slice(8))
    )
    residuals = ((scored(values, codes)) - expected).mean(0)
    return len(residuals) >= 30 and bool(
        (residuals.mean(0).abs() < 3 * residuals.std(0) / len(residuals) ** 0.5).all()
    )


def _noise_averages_out(
    worlds: Sequence[World], target: Target, codes: Tensor | None, population: Population
) -> bool:
    """Whether the outcome's own noise is unrelated to who is in the group and to what is set."""
    v, facts = target.variable, population.facts
    after = facts.program.descendants([v.name])
    settings = [s for world in worlds for s in world._settings]
    if (
        population.target != "population"
        or v.kind != "sample"
        or not (codes is None or (isinstance(codes, Tensor) and v.discrete))
        or population.opaque
        or population.named & after
        or any(s.opaque or s.target.variable is v for s in settings)
    ):
        return False
    # The units may have been chosen for their outcomes, unless the model was fitted to them.
    if not after & {*facts.evidence.values, *facts.evidence.bounds}:
        return True
    return not facts.fitted and bool(
        facts.shared or facts.points or _looks_unselected(worlds[0], target, codes)
    )


def couplings(
    worlds: Sequence[World], outcome: str, population: Population | None
) -> dict[str, str]:
    """The sites whose coupling an answer rests on, which no data can identify.

    A population mean under one intervention, in a group defined by its non-descendants, rests on
    none. Without a population, the answer is about units.
    """
    program, found = worlds[0]._facts.program, set[str]()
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
    return described(worlds[0], found | (worlds[0]._facts.recoupled.keys() if found else set()))


def described(world: World, names: Collection[str]) -> dict[str, str]:
    """The coupling of each sample site among these."""
    facts = world._facts
    found = {
        k: v.coupling
        for k, v in facts.program.variables.items()
        if k in names and v.kind == "sample"
    }
    return found | {
        k: f"correlation {r.correlation:g}" for k, r in facts.recoupled.items() if k in found
    }


def note_couplings(result: Any, found: dict[str, str]) -> None:
    result.attrs["couplings"] = ", ".join(f"{name} ({how})" for name, how in found.items())


def add_note(result: Any, *notes: str) -> None:
    if note := " ".join(filter(None, [result.attrs.get("note"), *notes])):
        result.attrs["note"] = note


def dataset(arrays: Mapping[str, xr.DataArray], found: dict[str, str], **attrs: Any) -> xr.Dataset:
    """Several results as one, each of which says what they all rest on."""
    common = {
        k: v for k, v in next(iter(arrays.values())).attrs.items() if k != "categories"
    } | attrs
    result = xr.Dataset(
        {name: a.drop_attrs().assign_attrs(common) for name, a in arrays.items()}, attrs=common
    )
    for part in (result, *(result[name].variable for name in arrays)):
        note_couplings(part, found)
    return result


def _scalar_codes(world: World, outcome: str, event: Any) -> Any:
    target = world._facts.program.target(outcome)
    if target.shape or not target.variable.per_unit:
        raise QueryError(f"{outcome!r} does not have one value for each unit.")
    return event_codes(target, outcome, event)


def outcome_of(world: World, outcome: str, event: Any, row: int) -> Tensor:
    """One unit's outcome, or whether it had the event, over (draws, 1)."""
    codes = _scalar_codes(world, outcome, event)
    return scored(world._values(outcome, row), codes)


def outcome_stream(world: World, outcome: str, event: Any = None) -> Stream:
    """Each unit's outcome, or whether it had the event."""
    codes = _scalar_codes(world, outcome, event)
    return world._stream(outcome).map(lambda values: scored(values, codes))


def binary(stream: Stream, refusal: str) -> Stream:
    """A stream of 0 and 1 as Booleans."""

    def checked(values: Tensor) -> Tensor:
        if ((values != 0) & (values != 1)).any():
            raise QueryError(refusal)
        return values == 1

    return stream.map(checked)


def differs(a: Tensor, b: Tensor, margin: float = 0.0) -> Tensor:
    """By more than a margin, and more than rounding."""
    return (a - b).abs() > margin + 1e-12 * torch.maximum(a.abs(), b.abs()).nan_to_num(0, 0)


def outcome_means(
    worlds: Sequence[World], outcomes: Sequence[str], population: Population, event: Any = None
) -> list[xr.DataArray]:
    """The mean of each outcome, or the probability of an event, in each world in turn.

    Where it is safe, each unit contributes its mechanism's mean rather than its own value. That
    leaves out the luck of the few units in a small group, which is not part of a population mean.
    """
    same_units(*worlds)
    targets = [worlds[0]._facts.program.target(name) for name in outcomes]
    codes, *others = (
        event_codes(t, name, event) for t, name in zip(targets, outcomes, strict=True)
    )
    if isinstance(codes, Tensor) and not all(torch.equal(own, codes) for own in others):
        raise QueryError(f"The outcomes code {event!r} differently. Give them the same categories.")

    def means(*how: Any) -> list[xr.DataArray]:
        quantities = [stream for world in worlds for stream in world._streams(outcomes, *how)]
        found = zip(population.averages(*quantities), quantities, strict=True)
        return [population.label(values, quantity) for values, quantity in found]

    if all(_noise_averages_out(worlds, target, codes, population) for target in targets):
        with suppress(NotFinite):  # the family has no mean
            return means(_expectation(codes))
    return means("value", lambda values: scored(values, codes))
