"""Average effects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr

from cfpp.errors import QueryError, listing
from cfpp.estimands.caveats import caveats
from cfpp.estimands.outcomes import (
    add_note,
    couplings,
    event_codes,
    note_couplings,
    outcome_means,
    same_units,
    scored,
)
from cfpp.estimands.potential import ignorability
from cfpp.estimands.treatments import arms, as_grid, doses, levels_of, treatment_group
from cfpp.worlds.population import Population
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
            "The two worlds have a dimension in common with different labels."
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


def _contrast(
    a: World, b: World, outcome: str, population: Population, scale: str, event: Any, name: str
) -> xr.DataArray:
    means = outcome_means([a, b], [outcome], population, event)
    result = compare(means[0], means[1], scale, outcome).rename(name)
    result.attrs = {**means[0].attrs, "outcome": outcome, "scale": scale}
    note_couplings(result, couplings([a, b], outcome, population))
    add_note(result, *caveats([a, b], outcome))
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
    """
    same_units(world_a, world_b)
    population = Population(world_a._facts, among, by, weights, target, cluster)
    return _contrast(world_a, world_b, outcome, population, scale, event, "contrast")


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
    """The average effect of a treatment: the `contrast` of `values[1]` against `values[0]`.

    Parameters
    ----------
    values
        The reference and the treatment. They may be left out for a Boolean or 0/1 treatment.
        With more than two, each of the others is compared with the first, along a dimension.
    hold
        Variables kept at their factual values, which closes the paths through them.
    among
        As in `contrast`, or `"treated"` (factually `values[1]`), `"untreated"` (`values[0]`), or
        `"overlap"` (weighted towards the units that could have had either).
    """
    values = levels_of(world, treatment, values, several=True)
    others = values[1] if len(values) == 2 else as_grid(treatment, values[1:])
    reference, treated = arms(world, treatment, outcome, (values[0], others), hold)
    options = {"by": by, "weights": weights, "target": target, "cluster": cluster}
    population = treatment_group(world, treatment, values, among, **options)
    result = _contrast(treated, reference, outcome, population, scale, event, "effect")
    result.attrs["treatment"] = treatment
    if hold:
        add_note(result, ignorability(world, treatment, outcome, hold).reason)
    return result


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

    `values` defaults to the treatment's levels, or to 15 points across the middle 95% of its data.
    With `unit`, it is that unit's own outcome; on a network, when everyone has the value. Other
    options are those of `World.mean`.
    """
    values = doses(world, treatment) if values is None else values
    (curve,) = arms(world, treatment, outcome, [as_grid(treatment, values)], hold)
    population = None
    if unit is None:
        population = Population(world._facts, **group)
        (result,) = outcome_means([curve], [outcome], population, event)
    else:
        result = curve.unit(unit, outcome).astype(float)
        codes = event_codes(world._facts.program.target(outcome), outcome, event)
        result = result.copy(data=scored(torch.tensor(result.values), codes).cpu().numpy())
    if treatment not in result.dims:  # the treatment does not reach the outcome
        result = result.expand_dims({treatment: list(values)}, axis=-1).copy()
    result.attrs |= {"outcome": outcome, "treatment": treatment}
    note_couplings(result, couplings([curve], outcome, population))
    add_note(result, *caveats([curve], outcome))
    return result
