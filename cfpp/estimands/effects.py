"""Average effects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from cfpp.errors import QueryError, listing
from cfpp.estimands.one_unit import row_asked, unit_outcomes
from cfpp.estimands.outcomes import averaged_world, outcome_means, same_units
from cfpp.estimands.potential import ignorability
from cfpp.estimands.treatments import arms, as_grid, doses, levels_of, treatment_group
from cfpp.worlds.population import Population
from cfpp.worlds.results import finish
from cfpp.worlds.world import World

_SCALES = ("difference", "ratio", "odds_ratio")


def compare(a: xr.DataArray, b: xr.DataArray, scale: str, outcome: str) -> xr.DataArray:
    """Two means on the chosen scale."""
    if scale not in _SCALES:
        raise QueryError(f"`scale` is one of {listing(_SCALES)}, not {scale!r}.")
    try:
        a, b = xr.align(a, b, join="exact")
    except ValueError:
        raise QueryError(
            "The two worlds have a dimension in common, with different labels. Give both the same "
            "grid of values, or rename one of the dimensions."
        ) from None
    if scale == "difference":
        return a - b
    top = 1 if scale == "odds_ratio" else np.inf
    if any(((mean < 0) | (mean > top + 1e-9)).any() for mean in (a, b)):
        need = "between 0 and 1" if top == 1 else "that are not negative"
        raise QueryError(
            f"`scale={scale!r}` needs means {need}, and those of {outcome!r} are not. "
            "Use `scale='difference'`."
        )
    if (b == 0).any() or (a >= top).any():
        raise QueryError(
            f"In some draws the mean of {outcome!r} is 0 (or 1), so the {scale.replace('_', ' ')} "
            "is not defined. Use `scale='difference'` or a larger group."
        )
    return a / b if scale == "ratio" else a * (1 - b) / (b * (1 - a))


def contrast_in(
    worlds: Sequence[World], outcome: str, population: Population, scale: str, event: Any
) -> xr.DataArray:
    first, second = outcome_means(worlds, [outcome], population, event)
    result = compare(first, second, scale, outcome)
    result.attrs = {**first.attrs, "outcome": outcome, "scale": scale}
    return result


def contrast(
    world_a: World,
    world_b: World,
    outcome: str,
    among: Any = None,
    by: Any = None,
    scale: str = "difference",
    target: str = "population",
    *,
    event: Any = None,
    weights: Any = None,
    cluster: Any = None,
) -> xr.DataArray:
    """The mean outcome in `world_a` against that in `world_b`, for the same units.

    Parameters
    ----------
    world_a, world_b
        Two worlds that were derived from one, by `do`.
    outcome
        The variable to compare.
    among, by, target, weights, cluster
        Who is averaged over, as in `World.mean`. Names refer to factual values.
    scale
        `"difference"`, `"ratio"` or `"odds_ratio"`, taken after averaging.
    event
        The value or label (a list of them, or a `pandas.Interval`) whose probability is compared.
        An outcome with labels needs it.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ...)`. `attrs["couplings"]` names the couplings that
        the answer rests on.

    Raises
    ------
    cfpp.errors.QueryError
        If the worlds come from different abductions, or the means do not suit the `scale`.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> round(float(cfpp.contrast(world.do(t=1), world, "y").mean()))
    1
    """
    same_units(world_a, world_b)
    world_a, world_b = world_a.population_world(target), world_b.population_world(target)
    population = Population(world_a.state.abduction, among, by, weights, target, cluster)
    result = contrast_in([world_a, world_b], outcome, population, scale, event).rename("contrast")
    return finish(result, [world_a, world_b], outcome, population, event=event)


def effect(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    hold: str | Sequence[str] = (),
    among: Any = None,
    by: Any = None,
    scale: str = "difference",
    target: str = "population",
    *,
    event: Any = None,
    weights: Any = None,
    cluster: Any = None,
) -> xr.DataArray:
    """The average treatment effect: the mean outcome under one value against that under another.

    Every unit is given each value in turn, and the outcomes are averaged. That is the g-formula, or
    standardisation.

    Parameters
    ----------
    world
        The units, usually from `fit.abduct()`. Any intervention that it has stays in force.
    treatment, outcome
        The names of two variables.
    values
        The reference, and then the treatment. They may be left out for a Boolean or 0/1 treatment.
        With more than two, each of the others is compared with the first, along a dimension. For a
        long table, each of two may be any plan that `do` takes.
    hold
        Variables that are kept at their factual values, which closes the paths through them.
    among
        The group to average over: a mask, or a dict of factual values. `"treated"` gives the
        average effect on the treated (ATT), who in fact had `values[1]`, and `"untreated"` that on
        those who had `values[0]`. `"overlap"` weights towards the units that could have had either.
    by, target, weights, cluster
        Who is averaged over, as in `World.mean`.
    scale
        `"difference"`, `"ratio"` or `"odds_ratio"`. It is taken after averaging.
    event
        The value or label (a list of them, or a `pandas.Interval`) whose probability is compared.
        An outcome with labels needs it.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw)`, with a further dimension for each variable in `by`,
        and `time` for a long table. `cfpp.summary` shows what they rest on.

    Raises
    ------
    cfpp.errors.QueryError
        If `values` is needed and not given, the means do not suit the `scale`, or a column that
        follows from the treatment would be left as it was.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> average = cfpp.effect(world, "t", "y")
    >>> round(float(average.mean()))
    2
    >>> on_the_treated = cfpp.effect(world, "t", "cured", among="treated", scale="ratio")
    """
    values = levels_of(world, treatment, values, several=True)
    world = world.population_world(target)
    others = values[1] if len(values) == 2 else as_grid(treatment, values[1:])
    reference, treated = arms(world, treatment, outcome, (values[0], others), hold)
    options = {"by": by, "weights": weights, "target": target, "cluster": cluster}
    population = treatment_group(world, treatment, values, among, **options)
    worlds = [treated, reference]
    result = contrast_in(worlds, outcome, population, scale, event).rename("effect")
    notes = [ignorability(world, treatment, outcome, hold).reason] if hold else []
    return finish(
        result, worlds, outcome, population, notes=notes, event=event, treatment=treatment
    )


def response(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    unit: Any = None,
    hold: str | Sequence[str] = (),
    event: Any = None,
    **group: Any,
) -> xr.DataArray:
    """The dose-response curve: the mean outcome at each value of the treatment.

    Parameters
    ----------
    world, treatment, outcome, hold, event
        As in `effect`.
    values
        By default the treatment's levels, or 15 points across the middle 95% of its data.
    unit
        The one unit whose own outcome is wanted; on a network, when everyone has the value. For a
        0/1 outcome or an `event`, that is its probability.
    **group
        Who is averaged over, as in `World.mean`.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ..., treatment)`.

    Raises
    ------
    cfpp.errors.QueryError
        If `unit` is given together with a group, or the treatment cannot take a value.

    Notes
    -----
    It assumes that the model's graph and mechanisms are right. If the graph does not identify the
    effect, the result says so.

    Examples
    --------
    >>> cfpp.estimands.response(world, "m", "y", [0, 1, 2]).dims
    ('chain', 'draw', 'm')
    """
    values = doses(world, treatment) if values is None else values
    world = averaged_world(world, group) if unit is None else world
    worlds = arms(world, treatment, outcome, [as_grid(treatment, values)], hold)
    about: dict[str, Any] = {"event": event, "outcome": outcome, "treatment": treatment}

    def along_values(curve: xr.DataArray) -> xr.DataArray:
        if treatment in curve.dims:
            return curve
        return curve.expand_dims({treatment: list(values)}, axis=-1).copy()  # it has no effect

    row = row_asked(world.state.abduction, unit, group)
    if row is None:
        population = world.state.population(**group)
        (means,) = outcome_means(worlds, [outcome], population, event)
        return finish(along_values(means), worlds, outcome, population, **about)

    def of_one_unit(worlds: Sequence[World], row: int) -> xr.DataArray:
        curve = along_values(unit_outcomes(worlds, outcome, event, row)[0])
        return curve.assign_coords(unit=world.state.units.labels[row])

    return finish(of_one_unit(worlds, row), worlds, outcome, question=of_one_unit, row=row, **about)
