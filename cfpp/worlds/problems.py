"""What goes wrong in a batch of draws, where nothing can be raised until the batch is done."""

from collections.abc import Hashable
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import DataError, QueryError
from cfpp.noise.families import Distribution
from cfpp.runtime.model_run import ModelRun
from cfpp.runtime.tiles import Results
from cfpp.structure import validity
from cfpp.structure.evidence import IMPOSSIBLE, bad_index
from cfpp.structure.variables import Program, Variable

_INVALID = (
    "The distribution of {name} has an invalid parameter {where}, such as a scale below zero or "
    "a probability above one. Keep to the range that the model was written for, or constrain "
    "the parameter."
)
OVERFLOW = (
    "{name} is not finite {where}. Check the model for overflow at these values, or for a "
    "logarithm, a root or a division that they take out of range."
)


class _Problem(NamedTuple):
    """The key, among a draw's results, of a mask of the rows at which something went wrong."""

    variable: str
    message: str  # with `{name}` and `{where}` still to be filled in
    check: Hashable  # a later run of the same check replaces an earlier one


class Problems:
    """Writes one draw's problems into its `results`, as masks over its rows."""

    def __init__(self, results: Results, rows: int) -> None:
        self._results, self._rows = results, rows

    def flag_rows(self, v: Variable, message: str, check: Hashable, rows: Tensor) -> None:
        self._results.put(_Problem(v.name, message, check), rows, v.per_unit)

    def flag(self, v: Variable, message: str, check: str, *bad: Tensor) -> None:
        """`bad` holds masks that are laid out as the model lays out the variable."""
        if bad:
            by_row = (v.by_row(cells, self._rows).any(1) for cells in bad)
            self.flag_rows(v, message, check, reduce(torch.logical_or, by_row))

    def check_parameters(self, v: Variable, dist: Distribution, world: str) -> None:
        checks = validity.parameter_checks(dist, nan=v.discrete)  # elsewhere NaN shows by itself
        self.flag(v, _INVALID, world, *(~ok for ok in checks))

    def check_run(self, v: Variable, run: ModelRun, world: str) -> None:
        """What a watched run has noted of a site's indices and other flaws."""
        places = sorted(v.computed_indices & run.bad_indices.keys())
        noted = [(bad_index(place), run.bad_indices[place]) for place in places]
        noted += run.flaws.get(v.name, {}).items()
        for i, (message, rows) in enumerate(noted):
            self.flag_rows(v, message, (world, i), rows if v.per_unit else rows.any()[None])


def raise_first(
    results: Results, rows: Tensor, program: Program, units: Units, when: str = ""
) -> None:
    """Raise the earliest problem of a tile over these `rows`, as the later ones follow from it."""
    masks = results.merged()
    problems = [key for key, bad in masks.items() if isinstance(key, _Problem) and bad.any()]
    if not problems:
        return
    # Within a variable: a bad index or set value, then a bad parameter, then a bad result.
    first = min(
        problems,
        key=lambda p: (
            program.order[p.variable],
            p.message in (IMPOSSIBLE, OVERFLOW),
            p.message == _INVALID,
        ),
    )
    where = "in some draws"
    if program.variables[first.variable].per_unit:
        affected = torch.zeros(len(units), dtype=torch.bool)
        affected[rows] = masks[first].any(0)
        where = units.where(affected) + when
    text = first.message.replace("{where}", where, 1).replace("{name}", repr(first.variable), 1)
    raise (DataError if first.message == IMPOSSIBLE else QueryError)(text)
