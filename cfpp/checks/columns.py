"""The data of a fit as columns, with what is missing kept missing."""

from collections.abc import Iterable

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.worlds import arrays
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.scoring import own_scale
from cfpp.worlds.soundness.missingness import masked_cells, missing_cells, read_by_a_factor

MAX_MISSING = 0.05  # of a column; with more, its complete rows may be far from a random sample


def exact_values(abduction: Abduction) -> dict[str, Tensor]:
    """Each unit's data, its group's too, with NaN where a cell is empty, masked or censored."""
    evidence = abduction.evidence
    values = {name: torch.full_like(b[..., 0], torch.nan) for name, b in evidence.bounds.items()}
    values |= evidence.values
    for name, masked in masked_cells(abduction.program, evidence).items():
        values[name] = values[name].masked_fill(masked, torch.nan)
    by_row = {}
    for name, cells in values.items():
        v = abduction.program.variables[name]
        if v.per_unit or v.grouping:
            by_row[name] = (
                cells[evidence.group_codes(abduction.program, v.grouping)] if v.grouping else cells
            )
    return by_row


def is_censored(abduction: Abduction, name: str) -> bool:
    """Whether some cells of a column are only bounds: in the data, or by a mask and a factor."""
    site = abduction.program.target(name).variable.name
    if site in abduction.evidence.bounds:
        return True
    return read_by_a_factor(abduction.program, site) and site in masked_cells(
        abduction.program, abduction.evidence
    )


def data_column(abduction: Abduction, name: str) -> np.ndarray:
    """One column of `exact_values`, with codes in place of labels."""
    target = abduction.program.target(name).as_rows_see_it()
    values = exact_values(abduction).get(target.variable.name)
    if values is None or target.shape:
        raise QueryError(f"{name!r} must be a column of the data.")
    return target.select(values).cpu().numpy()


def amounts(abduction: Abduction, name: str) -> np.ndarray:
    """A column as numbers: numeric labels on their own scale, and two other labels as 0 and 1."""
    target = abduction.program.target(name)
    if target.labels and not target.labels.numbers and len(target.labels.levels) > 2:
        raise QueryError(f"{name!r} has more than two labels, and this needs amounts or two arms.")
    return own_scale(target).of_array(data_column(abduction, name))


def observed_rows(abduction: Abduction, name: str) -> int:
    """In how many rows the data says anything of a variable."""
    if name not in abduction.evidence.values and name not in abduction.evidence.bounds:
        return 0
    missing = missing_cells(abduction.program, abduction.evidence).get(name)
    return len(abduction.units) if missing is None else int((~missing.all(1)).sum())


def observed_table(abduction: Abduction, names: Iterable[str]) -> pd.DataFrame:
    """The data of these variables. An index or an unordered class is categorical."""
    table, values = {}, exact_values(abduction)
    for v in (
        abduction.program.variables[name].as_rows_see_it() for name in names if name in values
    ):
        classes = (v.classes or 0) > 2 or bool(v.lookups)
        for name, column in arrays.columns(v, values[v.name][None]).items():
            table[name] = pd.Categorical(column) if classes and not v.shape else column
    return pd.DataFrame(table, index=pd.RangeIndex(len(abduction.units)))
