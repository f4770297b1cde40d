"""Trying a model at an intervention's own values, for what reading it could not settle."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cfpp.errors import CfppError, QueryError, listing
from cfpp.reading.probe import RowProbe, Values
from cfpp.reading.rereading import refuse_unseen_path
from cfpp.runtime.isolation import isolated
from cfpp.structure.rows import RowKind
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.plan import Output, Plan
from cfpp.worlds.replay import Replay

_GRID_POINTS = 5  # along each dimension of a grid, with its two ends among them
_DRAWS = 8  # of arguments whose set values differ between draws


def _first_draws(
    abduction: Abduction,
    interventions: Sequence[Intervention],
    point: Mapping[str, int],
    names: Sequence[str],
    count: int,
) -> list[Values]:
    """Some variables in each of the first draws, or no draws if the world cannot be computed."""
    count, n = min(count, abduction.size[0]), len(abduction.units)
    try:
        replay = Replay(Plan(abduction, interventions, [Output(name) for name in names]), n)
        arrays = replay(slice(0, count), slice(0, n), point)
    except CfppError:  # it is raised again for the variables that it concerns, when asked for
        return []
    return [{name: a[i] for name, a in zip(names, arrays, strict=True)} for i in range(count)]


def _check_paths(
    abduction: Abduction, interventions: Sequence[Intervention], point: Mapping[str, int]
) -> None:
    """Read the model again, if a numeric argument or one that Python has read is changed."""
    program = abduction.program
    names_set = [i.target.variable.name for i in interventions]
    if not program.escaped and program.scalar_arguments.isdisjoint(names_set):
        return
    reached = program.descendants(names_set)
    numbers = sorted(reached & program.scalar_arguments)
    if not numbers and (
        program.branched or reached.isdisjoint(program.variables_of(program.escaped))
    ):
        return
    names = [v.name for v in program.carried.values() if v.is_site or v.name in abduction.known]
    tried: list[Values] = []
    for values in _first_draws(abduction, interventions, point, [*names, *numbers], _DRAWS):
        if not any(all(torch.equal(values[k], other[k]) for k in values) for other in tried):
            tried.append(values)
            set_numbers: dict[str, Tensor] = {name: values[name] for name in numbers}
            refuse_unseen_path(program, values, set_numbers, len(abduction.units))


def _check_rows(
    abduction: Abduction, interventions: Sequence[Intervention], point: Mapping[str, int]
) -> None:
    """Move half of the rows between fact and the changed world, and see that the rest stay put."""
    program, n = abduction.program, len(abduction.units)
    if program.rows.kind not in (RowKind.UNPROVEN, RowKind.BRANCHING) or n == 1:
        return
    names = [
        name
        for name, v in program.variables.items()
        if v.kind == "sample" or (v.kind == "argument" and name in abduction.known)
    ]
    factual = _first_draws(abduction, (), {}, names, 1)
    changed = _first_draws(abduction, interventions, point, names, 1)
    for here, there in itertools.permutations([*changed, *factual], 2):
        of_units = {k: a for k, a in there.items() if program.variables[k].per_unit}
        with isolated(), torch.no_grad():
            pooled = RowProbe(program, here, n, dict(abduction.params)).watch(of_units, False)
        if unseen := (pooled or frozenset()) - program.rows.pooled:
            raise QueryError(
                f"The shared {listing(sorted(unseen))} follows the rows at these values, through a "
                "number that Python reads. Compute it in torch, or outside the model."
            )


def refuse_unseen_dependence(
    abduction: Abduction, interventions: Sequence[Intervention], grid: Mapping[str, Any]
) -> None:
    """This costs nothing for a model that the rules cover, unless a numeric argument is set."""
    along = (torch.linspace(0, len(grid[d]) - 1, _GRID_POINTS).long().unique() for d in grid)
    for positions in itertools.product(*(places.tolist() for places in along)):
        point = dict(zip(grid, positions, strict=True))
        _check_paths(abduction, interventions, point)
        _check_rows(abduction, interventions, point)
