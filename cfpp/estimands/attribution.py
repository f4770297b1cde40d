"""Whether a cause was responsible, what else could have changed an outcome, and for whom."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import (
    add_note,
    binary,
    couplings,
    dataset,
    differs,
    note_couplings,
    outcome_of,
    outcome_stream,
)
from cfpp.estimands.treatments import arms, doses, levels_of
from cfpp.program.stream import Stream, inputs_of
from cfpp.worlds import streams
from cfpp.worlds.arrays import by_unit, labelled
from cfpp.worlds.population import Population, codes_of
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

    For one `unit` each draw is 0 or 1, and their mean is the probability. Other options are as in
    `effect`.

    Returns
    -------
    xarray.Dataset
        - `necessity`: among units with the cause and the outcome, the share that would not have had
          the outcome without the cause.
        - `sufficiency`: among units with neither, the share that would have had it with the cause.
        - `necessity_and_sufficiency`: the share that have the outcome with the cause and not
        without.

        One with nobody to ask about is NaN.
    """
    values, facts = levels_of(world, cause, values), world._facts
    worlds = arms(world, cause, outcome, values)
    refusal = (
        f"{outcome!r} is not a 0/1 variable. Say which values count, with `event=`, or add a "
        "deterministic site for the event."
    )
    actual, without, under = (
        binary(outcome_stream(w, outcome, event), refusal) for w in (world, *worlds)
    )
    population = Population(facts, **group)
    if unit is not None:
        population.weigh((torch.arange(len(facts.units)) == facts.units.position(unit))[None])
    absent, present = codes_of(facts.program.target(cause), values, "`values`")
    taken = world._stream(cause)
    both = taken.map(lambda t, y: (t == present) & y, actual)
    neither = taken.map(lambda t, y: (t == absent) & ~y, actual)
    needed, enough, decisive, *bases = population.means_of(
        outcome,
        both.map(lambda own, y: own & ~y, without),
        neither.map(torch.logical_and, under),
        under.map(lambda y1, y0: y1 & ~y0, without),
        both,
        neither,
    )
    parts = {
        name: (part / base.where(base > 0)).assign_attrs(base.attrs)
        for name, part, base in zip(
            ("necessity", "sufficiency"), (needed, enough), bases, strict=True
        )
    } | {"necessity_and_sufficiency": decisive}
    return dataset(
        parts,
        couplings(worlds, outcome, None),
        quantity=f"probability that {cause} causes {outcome}",
    )


def _causes(world: World, outcome: str) -> list[str]:
    """The observed scalars of a unit that reach the outcome, by their column names."""
    facts, program = world._facts, world._facts.program
    y = program.target(outcome).variable.name
    found: list[str] = []
    for v in (program.variables[k] for k in world.names if k in program.ancestors([y]) - {y}):
        seen = v.name in facts.evidence.values or (facts.fitted and v.name in facts.fitted.values)
        if v.per_unit and (seen or facts.simulated):
            found += (
                [v.name]
                if not v.shape
                else v.columns
                if len(v.columns) == v.example.numel()
                else []
            )
    return list(dict.fromkeys(found))


def what_if(
    world: World,
    outcome: str,
    unit: Any = None,
    changes: Sequence[str] | Mapping[str, Any] | None = None,
    *,
    event: Any = None,
) -> xr.DataArray:
    """One unit's outcome had each variable, in turn, been different. Over `(chain, draw, change)`.

    `changes` lists the variables, or maps each to the values to try. By default they are all the
    observed causes of the outcome, at each other level or at the 10th and 90th percentiles of the
    data. The first entry is the outcome as it was.
    """
    facts, row = world._facts, world._facts.units.position(unit)
    names = _causes(world, outcome) if changes is None else list(changes)
    rows, found, refused = (
        {"as it was": outcome_of(world, outcome, event, row)},
        dict[str, str](),
        [],
    )
    for name in names:
        target, actual = facts.program.target(name), world._values(name, row)
        tried = changes[name] if isinstance(changes, Mapping) else doses(world, name, 2, 0.8)
        for value in tried if isinstance(tried, list | tuple | np.ndarray) else [tried]:
            if (actual == codes_of(target, value, f"The value for {name!r}")).all():
                continue
            # Under interference only this unit's value may change.
            mine = torch.arange(len(facts.units)) == row
            setting = (
                _only(name, float(codes_of(target, value, name)), mine)
                if facts.program.spec.interference
                else value
            )
            try:
                other = world.do({name: setting})
            except QueryError:
                if changes is not None:
                    raise
                refused.append(name)
                continue
            rows[f"{name} = {value:.4g}" if isinstance(value, float) else f"{name} = {value}"] = (
                outcome_of(other, outcome, event, row)
            )
            found |= couplings([other], outcome, None)
    result = labelled(
        facts, torch.cat(list(rows.values()), 1), outcome, ["change"], {"change": list(rows)}
    )
    note_couplings(result, found)
    if refused:
        add_note(result, f"{listing(dict.fromkeys(refused))} cannot be set alone, and is left out.")
    return result


def _only(name: str, code: float, mine: torch.Tensor) -> Callable[[Any], torch.Tensor]:
    return lambda v: torch.where(mine, code, v[name])


def _predictions(predictor: Callable[[pd.DataFrame], Any], table: pd.DataFrame) -> np.ndarray:
    result = predictor(table.copy())
    if isinstance(result, pd.Series | pd.DataFrame) and len(result) == len(table):
        result = result.reindex(table.index)
    found = np.asarray(result)
    if found.shape not in ((len(table),), (len(table), 1)) or found.dtype.kind not in "biuf":
        raise QueryError(
            f"The predictor must return one number for each row, not {found.dtype} of shape "
            f"{found.shape}."
        )
    return found.astype(float).ravel()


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


def fairness(
    world: World,
    attribute: str,
    predictor: str | Callable[[pd.DataFrame], Any],
    values: Sequence[Any] | None = None,
    **group: Any,
) -> xr.Dataset:
    """Whether a predictor would have scored each unit the same with another value of an attribute.

    `predictor` is a variable of the model, or a function from a table like `world.to_frame()` to a
    number for each row. It is counterfactually fair if `absolute_gap` is 0.

    Returns
    -------
    xarray.Dataset
        `gap`, the mean score under `values[1]` less that under `values[0]`; `absolute_gap`, the
        mean size of each unit's own gap; `changed`, the share whose score changes; and `unit_gap`,
        each unit's posterior mean gap.
    """
    facts = world._facts
    worlds = [world.do({attribute: value}) for value in levels_of(world, attribute, values)]

    def scores(own: World) -> Stream:
        if isinstance(predictor, str):
            return outcome_stream(own, predictor)

        def read(draws: slice, rows: slice) -> torch.Tensor:
            table = own._table(draws)
            predicted = _predictions(predictor, table)
            if draws.start == 0:
                _check_row_by_row(predictor, table, predicted)
            return torch.tensor(predicted).reshape(-1, facts.size[1])

        inputs = inputs_of([s.value for s in own._settings if isinstance(s.value, Stream)])
        return Stream("prediction", read, whole_table=True, inputs=inputs)

    before, after = (streams.kept(facts, scores(own)) for own in worlds)
    gap, population = after.map(torch.sub, before), Population(facts, **group)
    means = population.means_of("gap", gap, gap.map(torch.abs), after.map(differs, before))
    used = (
        [predictor]
        if isinstance(predictor, str)
        else [k for k in world.names if facts.program.variables[k].per_unit]
    )
    found = {k: how for name in used for k, how in couplings(worlds, name, None).items()}
    result = dataset(
        dict(zip(("gap", "absolute_gap", "changed"), means, strict=True)),
        found,
        quantity=f"change in the prediction with {attribute}",
    )
    result["unit_gap"] = by_unit(facts, streams.unit_means(facts, gap)[0])
    return result
