"""Whether a cause was responsible, what else could have changed an outcome, and for whom."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cfpp.errors import QueryError, listing
from cfpp.estimands.one_unit import means_over_noise, row_asked, unit_outcomes
from cfpp.estimands.outcomes import averaged_world, binary, differs, outcome_scores, scalar_scoring
from cfpp.estimands.path_specific import Paths, PathWorlds
from cfpp.estimands.treatments import arms, doses, levels_of
from cfpp.worlds.arrays import by_unit
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray, inputs_of
from cfpp.worlds.population import Population
from cfpp.worlds.results import dataset, finish
from cfpp.worlds.scoring import codes_of, event_in_words
from cfpp.worlds.world import World


def causation(
    world: World,
    cause: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
    unit: Any = None,
    **group: Any,
) -> xr.Dataset:
    """The probabilities of causation. They rest on the coupling; see `cfpp.bounds.causation`.

    Parameters
    ----------
    world, cause, outcome, values, event, **group
        As in `effect`, with the cause as the treatment. The outcome is 0 or 1, or has an `event`.
    unit
        The one unit to ask about. Each draw is then its probability, averaged over its noise.

    Returns
    -------
    xarray.Dataset
        - `necessity`: among units with the cause and the outcome, the share that would not have had
          the outcome without the cause.
        - `sufficiency`: among units with neither, the share that would have had it with the cause.
        - `necessity_and_sufficiency`: the share that have the outcome with the cause and not
        without.

        One with nobody to ask about is NaN.

    Raises
    ------
    cfpp.errors.QueryError
        If the outcome is not 0 or 1 and has no `event`, or `unit` is given together with a group.

    Notes
    -----
    Each is over `(chain, draw, ...)`.

    Examples
    --------
    >>> list(cfpp.causation(world, "t", "cured"))
    ['necessity', 'sufficiency', 'necessity_and_sufficiency']
    """
    values = levels_of(world, cause, values)
    world = averaged_world(world, group) if unit is None else world
    abduction = world.state.abduction
    worlds = [world, *arms(world, cause, outcome, values)]
    absent, present = codes_of(abduction.program.target(cause), values, "`values`")
    refusal = (
        f"{outcome!r} is not a 0/1 variable. Say which values count, with `event=`, or add a "
        "deterministic site for the event."
    )

    def indicators(worlds: Sequence[World]) -> list[TiledArray]:
        actual, without, under = (
            binary(outcome_scores(w, outcome, event), refusal) for w in worlds
        )
        taken = worlds[0].state.tiled(cause)
        both = taken.map(lambda t, y: (t == present) & y, actual)
        neither = taken.map(lambda t, y: (t == absent) & ~y, actual)
        needed = both.map(lambda had_both, y: had_both & ~y, without)
        enough = neither.map(torch.logical_and, under)
        decisive = under.map(lambda y1, y0: y1 & ~y0, without)
        return [s.map(torch.Tensor.double) for s in (both, neither, needed, enough, decisive)]

    if (row := row_asked(abduction, unit, group)) is None:
        means = Population(abduction, **group).means_of(outcome, *indicators(worlds))
    else:
        means = means_over_noise(worlds, row, indicators)
    both, neither, needed, enough, decisive = means
    parts = {
        "necessity": (needed / both.where(both > 0)).assign_attrs(both.attrs),
        "sufficiency": enough / neither.where(neither > 0),
        "necessity_and_sufficiency": decisive,
    }
    effect = outcome if event is None else event_in_words(outcome, event)
    quantity = f"probability that {cause} causes {effect}"
    return finish(dataset(parts), worlds, outcome, event=event, quantity=quantity)


def _causes(world: World, outcome: str) -> list[str]:
    """The observed scalars of a unit that reach the outcome, by their column names."""
    abduction, program = world.state.abduction, world.state.program
    y = program.target(outcome).variable.name
    causes: list[str] = []
    for v in (program.variables[k] for k in world.names if k in program.ancestors([y]) - {y}):
        seen = v.name in abduction.evidence.values or (
            abduction.fitted and v.name in abduction.fitted.values
        )
        if not (v.per_unit and (seen or abduction.simulated)):
            continue
        if not v.shape:
            causes.append(v.name)
        elif len(v.columns) == v.example.numel():
            causes += v.columns
    return list(dict.fromkeys(causes))


def what_if(
    world: World,
    outcome: str,
    unit: Any = None,
    changes: Sequence[str] | Mapping[str, Any] | None = None,
    *,
    event: Any = None,
) -> xr.DataArray:
    """One unit's outcome had each variable, in turn, been different.

    Parameters
    ----------
    world, outcome, event
        As in `effect`.
    unit
        The unit's label, unless the world has only one.
    changes
        The variables to change, or a dict of the values to try for each. By default they are all
        the observed causes of the outcome, at each other level or at the 10th and 90th
        percentiles of the data.

    Returns
    -------
    xarray.DataArray
        Over `(chain, draw, change)`, where the first change is "as it was". For a 0/1 outcome or
        an `event`, each draw is a probability, averaged over the unit's noise.

    Raises
    ------
    cfpp.errors.CfppError
        If there is no such unit or variable.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> cfpp.estimands.what_if(world, "y", unit=7, changes={"m": [0, 3]}).sizes["change"]
    3
    """
    row, worlds, refused = world.state.units.position(unit), {"as it was": world}, []
    scalar_scoring(world, outcome, event)  # refuses an outcome that is not one number
    world.state.refuse_grid()
    for name in _causes(world, outcome) if changes is None else changes:
        tried = changes[name] if isinstance(changes, Mapping) else doses(world, name, 2, 0.8)
        try:
            worlds |= _changed_worlds(world, name, tried, row)
        except QueryError:
            if changes is not None:
                raise
            refused.append(name)

    def of_one_unit(versions: Sequence[World], row: int) -> xr.DataArray:
        change = xr.DataArray(list(worlds), {"change": list(worlds)}, ["change"])
        outcomes = xr.concat(unit_outcomes(versions, outcome, event, row), change)
        return outcomes.drop_vars("unit", errors="ignore").transpose(..., "change")

    every = list(worlds.values())
    notes = [f"This leaves out {listing(refused)}, which cannot be set alone."] if refused else []
    result = of_one_unit(every, row)
    return finish(result, every, outcome, notes=notes, event=event, question=of_one_unit, row=row)


def _changed_worlds(world: World, name: str, tried: Any, row: int) -> dict[str, World]:
    """The world with each value of a variable that the unit does not have, by its description."""
    abduction, worlds = world.state.abduction, {}
    target, actual = abduction.program.target(name), world.state.values(name, row)
    for value in tried if isinstance(tried, list | tuple | np.ndarray) else [tried]:
        code = codes_of(target, value, f"The value for {name!r}")
        if (actual == code).all():
            continue
        label = f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"
        if abduction.program.rows.interfere:  # only this unit's value may change
            value = _only(name, float(code), torch.arange(len(abduction.units)) == row)
        worlds[label] = world.do({name: value})
    return worlds


def _only(name: str, code: float, mine: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    return lambda v: torch.where(mine, code, v[name])


def _predictions(predictor: Callable[[pd.DataFrame], Any], table: pd.DataFrame) -> np.ndarray:
    result = predictor(table.copy())
    if isinstance(result, pd.Series | pd.DataFrame) and len(result) == len(table):
        result = result.reindex(table.index)
    predicted = np.asarray(result)
    if (
        predicted.shape not in ((len(table),), (len(table), 1))
        or predicted.dtype.kind not in "biuf"
    ):
        raise QueryError(
            f"The predictor must return one number for each row, not {predicted.dtype} of shape "
            f"{predicted.shape}."
        )
    return predicted.astype(float).ravel()


def _check_row_by_row(
    predictor: Callable[[pd.DataFrame], Any], table: pd.DataFrame, predicted: np.ndarray
) -> None:
    """Every unit is switched at once, so a score relative to the others would hide the change."""
    order = predicted.argsort()
    for rows in (order[:20], order[-20:]):
        alone = _predictions(predictor, table.iloc[rows].reset_index(drop=True))
        if not np.allclose(
            alone, predicted[rows], rtol=1e-4, atol=1e-6 * np.abs(predicted).max(), equal_nan=True
        ):
            raise QueryError(
                "The predictor's score for a row depends on the other rows, or is random. "
                "Compute its means, ranks and cut-offs once, from the factual data, outside the "
                "function."
            )


def _without_paths(worlds: PathWorlds, predictor: Any, allowed: Paths) -> World:
    """The world in which the attribute reaches the predictor along all but the allowed paths."""
    if isinstance(predictor, str):
        name = worlds.on.state.target(predictor).variable.name
        return worlds.along(name, frozenset(worlds.to(name)) - worlds.read(allowed, name))
    left_out, variables = worlds.read(allowed, None), worlds.on.state.program.variables
    columns = (name for name in worlds.reached if variables[name].kind != "factor")
    return worlds.with_each({name: frozenset(worlds.to(name)) - left_out for name in columns})


def fairness(
    world: World,
    attribute: str,
    predictor: str | Callable[[pd.DataFrame], Any],
    values: Sequence[Any] | None = None,
    *,
    allowed: Paths = (),
    **group: Any,
) -> xr.Dataset:
    """Whether a predictor would have scored each unit the same with another value of an attribute.

    It is counterfactually fair if `absolute_gap` is 0.

    Parameters
    ----------
    world, attribute, values, **group
        As in `effect`, with the attribute as the treatment.
    predictor
        A variable of the model, or a function from a table like `world.to_frame()` to a number for
        each row.
    allowed
        Paths along which the attribute may act, written as in `path_effects`. Along them it keeps
        its first value. Each ends at the predictor, or for a function at a column that it reads.

    Returns
    -------
    xarray.Dataset
        `gap`, the mean score under `values[1]` less that under `values[0]`; `absolute_gap`, the
        mean size of each unit's own gap; `changed`, the share whose score changes; and `unit_gap`,
        each unit's posterior mean gap.

    Raises
    ------
    cfpp.errors.QueryError
        If a predictor's score for one row depends on the other rows, or is random.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> gaps = cfpp.estimands.fairness(world, "t", lambda table: table["age"])
    >>> float(gaps["absolute_gap"].mean())
    0.0
    """
    values, abduction = levels_of(world, attribute, values), world.state.abduction

    def scores(version: World) -> TiledArray:
        if isinstance(predictor, str):
            return outcome_scores(version, predictor)

        def read(draws: slice, rows: slice) -> torch.Tensor:
            table = version.state.table(draws)
            predicted = _predictions(predictor, table)
            if draws.start == 0:
                _check_row_by_row(predictor, table, predicted)
            return torch.tensor(predicted).reshape(-1, len(version.state.units))

        inputs = inputs_of(
            [s.value for s in version.state.interventions if isinstance(s.value, TiledArray)]
        )
        return TiledArray("prediction", read, whole_table=True, inputs=inputs)

    def gaps(of_units: World) -> tuple[list[World], TiledArray, TiledArray]:
        """The two worlds, each unit's gap between them, and whether it has any."""
        worlds = [of_units.do({attribute: value}) for value in values]
        if allowed:
            worlds[1] = _without_paths(PathWorlds(of_units, attribute, values), predictor, allowed)
        before, after = (tiled_outputs.kept(w.state.abduction, scores(w)) for w in worlds)
        return worlds, after.map(torch.sub, before), after.map(differs, before)

    averaged = averaged_world(world, group)
    worlds, gap, changed = gaps(averaged)
    population = averaged.state.population(**group)
    means = population.means_of("gap", gap, gap.map(torch.abs), changed)
    gap = gap if averaged is world else gaps(world)[1]
    used = (
        [predictor]
        if isinstance(predictor, str)
        else [k for k in world.names if abduction.program.variables[k].per_unit]
    )
    result = dataset(dict(zip(("gap", "absolute_gap", "changed"), means, strict=True)))
    result["unit_gap"] = by_unit(abduction, tiled_outputs.unit_means(abduction, gap)[0])
    compared = [averaged.do({attribute: value}) for value in values] if allowed else worlds
    return finish(result, compared, used, quantity=f"change in the prediction with {attribute}")
