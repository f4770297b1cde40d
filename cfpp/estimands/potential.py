"""Each unit's potential outcomes, and what is made of them other than a mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import (
    couplings,
    dataset,
    differs,
    note_couplings,
    outcome_stream,
    scored,
)
from cfpp.estimands.treatments import arms, levels_of, names_in, treatment_group
from cfpp.program.stream import Stream
from cfpp.worlds import streams
from cfpp.worlds.arrays import labelled
from cfpp.worlds.world import World

Hold = str | Sequence[str]


@dataclass(frozen=True)
class Ignorability:
    """Whether holding some variables leaves the effect of `do` as it is. True if it does."""

    coincide: bool
    mediators: tuple[str, ...]  # those of the held variables that carry part of the effect
    reason: str

    def __bool__(self) -> bool:
        return self.coincide


def ignorability(world: World, treatment: str, outcome: str, given: Hold) -> Ignorability:
    """From the graph: is "the effect, ignorable given x" the total effect that `do` gives?

    It is the effect with x held, which is the total effect unless x lies on a path from the
    treatment to the outcome. This says nothing about whether x removes confounding.
    """
    program = world._facts.program
    t, y = (program.target(name).variable.name for name in (treatment, outcome))
    between = (program.descendants([t]) & program.ancestors([y])) - {t}
    mediators = tuple(x for x in names_in(given) if program.target(x).variable.name in between)
    reason = (
        f"No held variable lies between {treatment!r} and {outcome!r}: this is the total effect."
    )
    if mediators:
        reason = (
            f"{treatment!r} acts on {outcome!r} through {listing(mediators)}, so with that held "
            "this is a direct effect, and may differ from the total effect even in sign."
        )
    return Ignorability(not mediators, mediators, reason)


def _pair(
    world: World, treatment: str, outcome: str, values: Any, hold: Hold, event: Any
) -> tuple[list[World], list[Stream]]:
    worlds = arms(world, treatment, outcome, levels_of(world, treatment, values), hold)
    return worlds, [outcome_stream(w, outcome, event) for w in worlds]


def unit_effects(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    hold: Hold = (),
    *,
    event: Any = None,
) -> xr.DataArray:
    """Each unit's own effect, over `(chain, draw, unit)`. It rests on the coupling."""
    worlds, (reference, treated) = _pair(world, treatment, outcome, values, hold, event)
    effects = streams.array_of(world._facts, treated.map(torch.sub, reference))
    attrs = {"treatment": treatment, "outcome": outcome, "scale": "difference"}
    result = labelled(world._facts, effects, "effect", ["unit"], {}, attrs)
    note_couplings(result, couplings(worlds, outcome, None))
    return result


def shares(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    better: str,
    margin: float = 0.0,
    hold: Hold = (),
    event: Any = None,
    among: Any = None,
    **group: Any,
) -> xr.Dataset:
    """The shares of units `helped`, `harmed` and `unaffected`. They rest on the coupling.

    `better` is `"higher"` or `"lower"`. A change of `margin` or less counts as none.
    """
    if better not in ("higher", "lower"):
        raise QueryError(f"`better` is 'higher' or 'lower', not {better!r}.")
    if not margin >= 0:
        raise QueryError("`margin` cannot be negative.")
    worlds, pair = _pair(world, treatment, outcome, values, hold, event)
    population = treatment_group(
        world, treatment, levels_of(world, treatment, values), among, **group
    )
    worse, best = pair if better == "higher" else pair[::-1]
    ways = best.map(
        lambda a, b: torch.where((a - b).isnan(), a - b, (a - b).sign() * differs(a, b, margin)),
        worse,
    )
    parts = {"helped": 1, "harmed": -1, "unaffected": 0}
    counted = (ways.map(partial(scored, codes=torch.tensor([way]))) for way in parts.values())
    found = dict(zip(parts, population.means_of(outcome, *counted), strict=True))
    return dataset(found, couplings(worlds, outcome, None), quantity="share of units")


def quantile_effect(
    world: World,
    treatment: str,
    outcome: str,
    quantiles: Sequence[float] = (0.1, 0.25, 0.5, 0.75, 0.9),
    values: Sequence[Any] | None = None,
    *,
    hold: Hold = (),
    among: Any = None,
    **group: Any,
) -> xr.DataArray:
    """How far the treatment moves each quantile of the outcome's distribution.

    This compares two distributions. It is not a quantile of the units' own effects.
    """
    wanted = torch.tensor(np.atleast_1d(quantiles), dtype=torch.float64)
    if not ((wanted > 0) & (wanted < 1)).all():
        raise QueryError("`quantiles` lie strictly between 0 and 1.")
    values, target = levels_of(world, treatment, values), world._facts.program.target(outcome)
    if target.labels and not target.labels.ordered:
        raise QueryError(f"{outcome!r} has labels with no order, so it has no quantiles.")
    worlds = arms(world, treatment, outcome, values, hold)
    population = treatment_group(world, treatment, values, among, **group)
    (reference,), (treated,) = (w._streams([outcome]) for w in worlds)
    if treated.dims:
        raise QueryError(
            f"Quantiles need one value of {outcome!r} for each unit, in a world with no grid."
        )
    moved = population.quantiles(treated, wanted) - population.quantiles(reference, wanted)
    result = population.label(
        moved, Stream("effect", treated.read, ["quantile"], {"quantile": wanted.cpu().numpy()})
    )
    result.attrs |= {"treatment": treatment, "outcome": outcome, "scale": "difference"}
    note_couplings(result, couplings(worlds, outcome, population))
    return result


def potential_outcomes(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    hold: Hold = (),
    *,
    event: Any = None,
    draw: tuple[int, int] | None = None,
) -> pd.DataFrame:
    """A table with a row for each unit: its treatment, its outcome, and its outcome under each
    value.

    Cells are posterior means, or those of one `draw`, given as `(chain, draw)`. A treatment that is
    not known exactly is left empty.
    """
    values, facts = levels_of(world, treatment, values, several=True), world._facts
    if draw and not (0 <= draw[0] < facts.chains and 0 <= draw[1] < facts.draws):
        raise QueryError(f"This world has {facts.chains} chains of {facts.draws} draws.")
    worlds = [world, *arms(world, treatment, outcome, values, hold)]
    sources = [world._stream(treatment), *(outcome_stream(w, outcome, event) for w in worlds)]
    at = draw[0] * facts.draws + draw[1] if draw else 0
    taken, *cells = (s.read(slice(at, at + 1), slice(0, facts.size[1])) for s in sources)
    if not draw:  # as gaps from one draw, so that a known value stays exact
        gaps = [
            s.map(torch.sub, Stream.of(a)) for s, a in zip(sources, (taken, *cells), strict=True)
        ]
        unsure, *shifts = streams.unit_means(facts, gaps[0].map(torch.abs), *gaps[1:])
        taken = torch.where(unsure == 0, taken, torch.nan)
        cells = [first + shift for first, shift in zip(cells, shifts, strict=True)]
    known, labels = pd.Series(taken[0].cpu().numpy()), facts.program.target(treatment).labels
    table = {treatment: known.map(dict(enumerate(labels.levels))) if labels else known}
    names = [outcome, *(f"{outcome}({treatment}={value})" for value in values)]
    table |= {name: own[0].cpu().numpy() for name, own in zip(names, cells, strict=True)}
    if len(values) == 2:
        table["effect"] = table[names[2]] - table[names[1]]
    return pd.DataFrame(table).set_axis(facts.units.index.copy())
