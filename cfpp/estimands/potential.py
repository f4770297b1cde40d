"""Each unit's potential outcomes, and what is made of them other than a mean."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.one_unit import means_over_noise, row_asked, unit_scores
from cfpp.estimands.outcomes import averaged_world, differs, outcome_scores
from cfpp.estimands.period_means import history_scores
from cfpp.estimands.summary import Summary, notes_of
from cfpp.estimands.treatments import arms, levels_of, names_in, treatment_group
from cfpp.worlds.arrays import labelled
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.results import dataset, finish
from cfpp.worlds.scoring import Scoring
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
    """Whether the effect with some variables held is the total effect that `do` gives.

    An effect that is said to be "ignorable given x" is the effect with x held. That is the total
    effect unless x lies on a path from the treatment to the outcome. This reads only the graph, and
    says nothing about whether x removes confounding.

    Parameters
    ----------
    world, treatment, outcome
        As in `effect`.
    given
        The variables that are held.

    Returns
    -------
    Ignorability
        It is true if the two effects coincide. Its `reason` is a sentence, and its `mediators` are
        the held variables that carry part of the effect.

    Raises
    ------
    cfpp.errors.UnknownNameError
        If the model has no such variable.

    Examples
    --------
    >>> cfpp.estimands.ignorability(world, "t", "y", ["age", "m"]).mediators
    ('m',)
    """
    program = world.state.program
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


def unit_effects(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    hold: Hold = (),
    *,
    event: Any = None,
) -> xr.DataArray:
    """Each unit's own effect: the individual treatment effect.

    Parameters
    ----------
    world, treatment, outcome, values, hold, event
        As in `effect`.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, unit)`, and for a long table over `time` too.

    Raises
    ------
    cfpp.errors.QueryError
        As `effect` does.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> round(float(cfpp.estimands.unit_effects(world, "t", "y").sel(unit=7).mean()))
    2
    """
    worlds = arms(world, treatment, outcome, levels_of(world, treatment, values), hold)
    world.state.refuse_grid()
    scores = history_scores if world.state.program.is_long else outcome_scores
    reference, treated = (scores(w, outcome, event) for w in worlds)
    effects = tiled_outputs.array_of(world.state.abduction, treated.map(torch.sub, reference))
    attrs = {"treatment": treatment, "outcome": outcome, "scale": "difference"}
    result = labelled(
        world.state.abduction, effects, "effect", ["unit", *treated.dims], treated.coords, attrs
    )
    if world.state.program.is_long:
        return finish(result, worlds, outcome, event=event)

    def of_one_unit(worlds: Sequence[World], row: int) -> xr.DataArray:
        reference, treated = unit_scores(worlds, outcome, event, row)
        return treated - reference

    return finish(result, worlds, outcome, event=event, question=of_one_unit)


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
    """The shares of units that a treatment has `helped`, `harmed` and left `unaffected`.

    Parameters
    ----------
    world, treatment, outcome, values, hold, event, among, **group
        As in `effect`.
    better
        Which way the outcome improves: `"higher"` or `"lower"`.
    margin
        A change of this size or less counts as none.

    Returns
    -------
    xarray.Dataset
        The three shares, over `(chain, draw, ...)`. In a world of one abducted unit they are its
        probabilities.

    Raises
    ------
    cfpp.errors.QueryError
        If `better` is neither of its two words, or `margin` is negative.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> list(cfpp.estimands.shares(world, "t", "cured", better="higher"))
    ['helped', 'harmed', 'unaffected']
    """
    if better not in ("higher", "lower"):
        raise QueryError(f"`better` is 'higher' or 'lower', not {better!r}.")
    if not margin >= 0:
        raise QueryError("`margin` cannot be negative.")
    values, world = levels_of(world, treatment, values), averaged_world(world, group)
    worlds, signs = arms(world, treatment, outcome, values, hold), (1, -1, 0)

    def sign_of_gain(a: Tensor, b: Tensor) -> Tensor:
        return torch.where((a - b).isnan(), a - b, (a - b).sign() * differs(a, b, margin))

    def indicators(worlds: Sequence[World]) -> list[TiledArray]:
        pair = [outcome_scores(w, outcome, event) for w in worlds]
        worse, best = pair if better == "higher" else pair[::-1]
        gains = best.map(sign_of_gain, worse)
        return [gains.map(Scoring(event=torch.tensor([sign]))) for sign in signs]

    if among is None and (row := row_asked(world.state.abduction, None, group)) is not None:
        means = means_over_noise(worlds, row, indicators)
    else:
        population = treatment_group(world, treatment, values, among, **group)
        means = population.means_of(outcome, *indicators(worlds))
    result = dataset(dict(zip(("helped", "harmed", "unaffected"), means, strict=True)))
    return finish(result, worlds, outcome, event=event, quantity="share of units")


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

    Parameters
    ----------
    world, treatment, outcome, values, hold, among, **group
        As in `effect`.
    quantiles
        Numbers between 0 and 1.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ..., quantile)`.

    Raises
    ------
    cfpp.errors.QueryError
        If the outcome has labels with no order, or more than one value for each unit.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> cfpp.estimands.quantile_effect(world, "t", "y", [0.5, 0.9]).dims
    ('chain', 'draw', 'quantile')
    """
    wanted = torch.tensor(np.atleast_1d(quantiles), dtype=torch.float64)
    if not ((wanted > 0) & (wanted < 1)).all():
        raise QueryError("`quantiles` lie strictly between 0 and 1.")
    values, target = levels_of(world, treatment, values), world.state.target(outcome)
    if target.labels and not (target.labels.ordered or target.labels.numbers):
        raise QueryError(f"{outcome!r} has labels with no order, so it has no quantiles.")
    world = averaged_world(world, group)
    worlds = arms(world, treatment, outcome, values, hold)
    population = treatment_group(world, treatment, values, among, **group)
    reference, treated = (w.state.scores(outcome) for w in worlds)
    if treated.dims:
        raise QueryError(
            f"Quantiles need one value of {outcome!r} for each unit, in a world with no grid."
        )
    moved = population.quantiles(treated, wanted) - population.quantiles(reference, wanted)
    result = population.label(
        moved, TiledArray("effect", treated.read, ["quantile"], {"quantile": wanted.cpu().numpy()})
    )
    about = {"treatment": treatment, "outcome": outcome, "scale": "difference"}
    return finish(result.assign_attrs(about), worlds, outcome, population)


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
    """A table with a row for each unit: its treatment, its outcome, and its potential outcomes.

    Parameters
    ----------
    world, treatment, outcome, values, hold, event
        As in `effect`.
    draw
        One draw to show, as `(chain, draw)`. By default the cells are posterior means.

    Returns
    -------
    pandas.DataFrame
        It prints what it rests on below itself. A treatment that is not known exactly is empty.

    Raises
    ------
    cfpp.errors.QueryError
        If there is no such draw.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> list(cfpp.estimands.potential_outcomes(world, "t", "y"))
    ['t', 'y', 'y(t=0)', 'y(t=1)', 'effect']
    """
    values, abduction = levels_of(world, treatment, values, several=True), world.state.abduction
    if draw and not (0 <= draw[0] < abduction.chains and 0 <= draw[1] < abduction.draws):
        raise QueryError(f"This world has {abduction.chains} chains of {abduction.draws} draws.")
    worlds = [world, *arms(world, treatment, outcome, values, hold)]
    sources = [world.state.tiled(treatment), *(outcome_scores(w, outcome, event) for w in worlds)]
    at = draw[0] * abduction.draws + draw[1] if draw else 0
    taken, *cells = (s.read(slice(at, at + 1), slice(0, abduction.size[1])) for s in sources)
    if not draw:  # as gaps from one draw, so that a known value stays exact
        gaps = [
            s.map(torch.sub, TiledArray.of(a))
            for s, a in zip(sources, (taken, *cells), strict=True)
        ]
        unsure, *shifts = tiled_outputs.unit_means(abduction, gaps[0].map(torch.abs), *gaps[1:])
        taken = torch.where(unsure == 0, taken, torch.nan)
        cells = [first + shift for first, shift in zip(cells, shifts, strict=True)]
    known, labels = pd.Series(taken[0].cpu().numpy()), abduction.program.target(treatment).labels
    table = {treatment: known.map(dict(enumerate(labels.levels))) if labels else known}
    names = [outcome, *(f"{outcome}({treatment}={value})" for value in values)]
    table |= {
        name: column_cells[0].cpu().numpy() for name, column_cells in zip(names, cells, strict=True)
    }
    if len(values) == 2:
        table["effect"] = table[names[2]] - table[names[1]]
    result = Summary(table).set_axis(abduction.units.index.copy())
    result.notes = notes_of([finish(result, worlds, outcome)])
    return result
