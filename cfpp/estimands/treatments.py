"""The values of a treatment that are compared, their worlds, and groups defined by them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.outcomes import same_units
from cfpp.estimands.period_means import while_followed
from cfpp.noise.families import Distribution
from cfpp.structure import validity
from cfpp.structure.variables import Target
from cfpp.worlds.intervention import Factual
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import codes_of
from cfpp.worlds.world import World


def names_in(names: str | Sequence[str]) -> list[str]:
    return [names] if isinstance(names, str) else list(names)


def _some_values(world: World, name: str) -> Tensor:
    """A variable's data, or if it has none, a few draws of it."""
    target = world.state.target(name)
    seen = world.state.abduction.seen(target)
    if len(seen) > 1:
        return seen
    some = slice(min(200, 1 + 2**22 // len(world.state.units)))
    values = world.factual.state.values(name, draws=some)
    return values[~values.isnan()]


def doses(world: World, name: str, count: int = 15, share: float = 0.95) -> list[Any]:
    """A variable's levels if it has few, or else even steps over the middle of its range."""
    same_units(world)
    target = world.state.target(name)
    if target.labels:
        return list(target.labels.levels)
    levels, values = world.state.abduction.levels(target), _some_values(world, name).cpu().numpy()
    whole = not (values % 1).any() and (
        target.variable.discrete or target.variable.kind != "sample"
    )
    if levels is not None or (whole and len(np.unique(values)) <= 12):
        return (np.unique(values) if levels is None else levels.cpu().numpy()).astype(int).tolist()
    low, high = np.quantile(values, [(1 - share) / 2, (1 + share) / 2])
    grid = np.linspace(low, high, count)
    return np.unique(grid.round().astype(int) if whole else grid).tolist()


def levels_of(
    world: World, treatment: str, values: Sequence[Any] | None, several: bool = False
) -> list[Any]:
    """The reference value of a treatment, and what is compared with it."""
    same_units(world)
    if values is not None:
        if (
            isinstance(values, str)
            or not np.iterable(values)
            or len(values) < 2
            or (len(values) > 2 and not several)
        ):
            raise QueryError("`values` is a pair: the reference, then the treatment.")
        return list(values)
    labels, levels = world.state.target(treatment).labels, doses(world, treatment)
    if not set(labels.numbers or labels.levels if labels else levels) <= {0, 1}:
        example = tuple(levels[:2]) if labels else (0, 1)
        raise QueryError(
            f"{treatment!r} is not a 0/1 variable, so say what to compare: the reference, then "
            f"the treatment, as in `values={example!r}`."
        )
    return [0, 1]


def as_grid(name: str, values: Sequence[Any]) -> xr.DataArray:
    return xr.DataArray(np.asarray(values), {name: np.asarray(values)}, [name])


def arms(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any],
    hold: str | Sequence[str] = (),
) -> list[World]:
    """The world under each value of the treatment, with some variables held as they were."""
    program, held = world.state.program, dict.fromkeys(names_in(hold), Factual())
    for name in held:
        if program.target(name) in (program.target(treatment), program.target(outcome)):
            raise QueryError(f"{name!r} is the treatment or the outcome, so it cannot be held.")
    return [world.do({**held, treatment: value}) for value in values]


def _overlap_weights(world: World, treatment: str, values: Sequence[Any]) -> TiledArray:
    target = world.state.target(treatment)
    v = target.variable
    if v.kind != "sample" or not v.discrete or target.as_rows_see_it().shape:
        raise QueryError(
            f"`among='overlap'` needs the probability of treatment, so {treatment!r} must be a "
            "discrete `pyro.sample` site."
        )
    codes = codes_of(target, list(values), "`values`")

    def weight(dist: Distribution, value: Tensor) -> Tensor:
        logs = [validity.log_density(dist, code.expand(value.shape)) for code in codes]
        return (-torch.logaddexp(-logs[0], -logs[1])).exp()  # p (1 - p) for two levels

    return tiled_outputs.kept(
        world.state.abduction, world.factual.state.tiled_together([treatment], [weight])[0]
    )


def level_code(target: Target, level: Any, asked_by: str) -> Tensor:
    """The code of the level that makes a unit of a long table a treated one."""
    if np.ndim(level) or callable(level) or isinstance(level, Mapping):
        raise QueryError(
            f"{asked_by} takes a unit for treated if it ever has `values[1]`, so that must be one "
            f"value, and not a plan. Pick units with `among={{({target.variable.name!r}, time): "
            "value}`, and compare plans with `cfpp.contrast`."
        )
    return codes_of(target, level, "`values`")


def _ever_treated(population: Population, treatment: str, values: Sequence[Any]) -> TiledArray:
    """Whether each unit of a long table had `values[1]` in any period, up to its last row."""
    code = level_code(population.abduction.program.target(treatment), values[1], "`among`")
    history = while_followed(population.abduction, population.factual_history(treatment))
    return history.map(lambda cells: (cells == code).any(2), dims=(), coords={})


def treatment_group(
    world: World, treatment: str, values: Sequence[Any], among: Any, **options: Any
) -> Population:
    """A population that may be given in terms of the treatment."""
    if not isinstance(among, str):
        return Population(world.state.abduction, among, **options)
    if len(values) != 2:
        raise QueryError(f"`among={among!r}` needs just two `values`. Name the group with a dict.")
    population = world.state.population(**options)
    if among == "overlap":
        population.weigh(_overlap_weights(world, treatment, values))
        population.named |= world.state.target(treatment).variable.parents
    elif among in ("treated", "untreated") and world.state.target(treatment).variable.over_time:
        population.weigh(
            _ever_treated(population, treatment, values).map(
                lambda ever: (ever == (among == "treated")).double()
            )
        )
    elif among in ("treated", "untreated"):
        population.restrict({treatment: values[1] if among == "treated" else values[0]})
    else:
        raise QueryError(
            f"`among` is a mask, a dict, 'treated', 'untreated' or 'overlap', not {among!r}."
        )
    return population
