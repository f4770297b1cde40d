"""Average effects."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import couplings, note_couplings, outcome_means, same_units
from cfpp.noise.families import Distribution
from cfpp.program import validity
from cfpp.program.plan import Ask
from cfpp.program.settings import Factual
from cfpp.worlds.population import Population, codes_of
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
    means = outcome_means([a, b], outcome, population, event)
    result = compare(means[0], means[1], scale, outcome).rename(name)
    result.attrs = {**means[0].attrs, "outcome": outcome, "scale": scale}
    note_couplings(result, couplings([a, b], outcome, population))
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
        The value or label (or a list of them) whose probability is compared. An outcome with
        labels needs it.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ...)`. `attrs["couplings"]` names the couplings that
        the answer rests on.
    """
    same_units(world_a, world_b)
    population = Population(world_a._facts, among, by, weights, target, cluster)
    return _contrast(world_a, world_b, outcome, population, scale, event, "contrast")


def two_values(world: World, treatment: str, values: Sequence[Any] | None) -> Sequence[Any]:
    """The reference value of a treatment, and the one that is compared with it."""
    same_units(world)
    if values is not None:
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != 2:
            raise QueryError("`values` is a pair: the reference, then the treatment.")
        return list(values)
    facts, target = world._facts, world._facts.program.target(treatment)
    v, labels = target.variable, target.labels
    binary = v.classes == 2 or v.example.dtype == torch.bool
    if not binary and v.kind != "sample":
        seen = (facts.fitted or facts.evidence).values.get(v.name)
        seen = seen if seen is not None else world.factual._compute([Ask(v.name)], slice(20))[0][0]
        seen = target.select(seen)
        binary = bool(((seen == 0) | (seen == 1) | seen.isnan()).all())
    if labels and labels.numbers:
        binary = sorted(labels.numbers) in ([0, 1], [0], [1])
    if not binary or (labels and not labels.numbers):
        example = labels.levels[:2] if labels else (0, 1)
        raise QueryError(
            f"{treatment!r} is not a 0/1 variable, so say what to compare: the reference, then "
            f"the treatment, as in `values={example!r}`."
        )
    return 0, 1


def _overlap_weights(world: World, treatment: str, values: Sequence[Any]) -> Tensor:
    target = world._facts.program.target(treatment)
    v = target.variable
    if v.kind != "sample" or not v.discrete or target.shape:
        raise QueryError(
            f"`among='overlap'` needs the probability of treatment, so {treatment!r} must be a "
            "discrete `pyro.sample` site."
        )
    codes = codes_of(target, list(values), "`values`")

    def weight(dist: Distribution, value: Tensor) -> Tensor:
        logs = [validity.log_density(dist, code.expand(value.shape)) for code in codes]
        return (-torch.logaddexp(-logs[0], -logs[1])).exp()  # p (1 - p) for two levels

    return target.select(world.factual._compute([Ask(v.name, weight)])[0][0])


def treatment_group(
    world: World, treatment: str, values: Sequence[Any], among: Any, **options: Any
) -> Population:
    """A population that may be given in terms of the treatment."""
    if not isinstance(among, str):
        return Population(world._facts, among, **options)
    population = Population(world._facts, **options)
    if among == "overlap":
        population.weigh(_overlap_weights(world, treatment, values))
        population.named |= world._facts.program.target(treatment).variable.parents
    elif among in ("treated", "untreated"):
        population.restrict({treatment: values[among == "treated"]})
    else:
        raise QueryError(
            f"`among` is a mask, a dict, 'treated', 'untreated' or 'overlap', not {among!r}."
        )
    return population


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
    hold
        Variables kept at their factual values, which closes the paths through them.
    among
        As in `contrast`, or `"treated"` (factually `values[1]`), `"untreated"` (`values[0]`), or
        `"overlap"` (weighted towards the units that could have had either).
    """
    values = two_values(world, treatment, values)
    held = dict.fromkeys([hold] if isinstance(hold, str) else hold, Factual())
    program = world._facts.program
    for name in held:
        if program.target(name) in (program.target(treatment), program.target(outcome)):
            raise QueryError(f"{name!r} is the treatment or the outcome, so it cannot be held.")
    reference, treated = (world.do({**held, treatment: value}) for value in values)
    population = treatment_group(
        world, treatment, values, among, by=by, weights=weights, target=target, cluster=cluster
    )
    result = _contrast(treated, reference, outcome, population, scale, event, "effect")
    result.attrs["treatment"] = treatment
    return result
