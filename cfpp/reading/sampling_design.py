"""Reading how a table was sampled from its columns, and refusing bad ones before any sampling."""

from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.data.cells import to_numbers
from cfpp.data.design import Design
from cfpp.data.labels import find_groups, tidy
from cfpp.data.table import Table
from cfpp.errors import DataError, ModelError, listing, nearest
from cfpp.reading.scales import counts_from_scales
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable

MAX_UNITS = 10_000_000  # that a table of counts may stand for


def _header(program: Program, table: Table, name: str) -> str | None:
    """The header that a name means: itself, that of its variable, or itself in another case."""
    column = name if name in table else program.spec.locate(table, name)
    if isinstance(column, str):
        return column
    alike = [h for h in table.entries if tidy(str(h)).casefold() == tidy(name).casefold()]
    return alike[0] if len(alike) == 1 else None


def design_headers(program: Program, table: Table, design: Design) -> list[str]:
    """The headers of the columns that a design reads."""
    names = (design.counts, design.weights, design.cluster)
    return [header for name in names if name and (header := _header(program, table, name))]


def declared_headers(program: Program, table: Table, design: Design) -> list[str]:
    """The `design_headers`, and for a long table those of the unit and the time."""
    timing = program.spec.timing
    return [*design_headers(program, table, design), *(timing.columns if timing else ())]


def _cells(program: Program, table: Table, keyword: str, name: str) -> pd.Series:
    index = table.units.index
    if header := _header(program, table, name):
        cells = table.column(header)
    elif name in index.names:
        cells = index.get_level_values(name).to_series()
    else:
        known = [*table.entries, *filter(None, index.names)]
        raise DataError(
            f"`{keyword}={name!r}` names no column of the table. {nearest(name, known)}"
        )
    if np.ndim(cells) != 1:
        raise DataError(f"`{keyword}={name!r}` must have one value for each row.")
    return pd.Series(cells).reset_index(drop=True)


def _checked_amounts(amounts: np.ndarray, table: Table, what: str) -> np.ndarray:
    if (missing := np.isnan(amounts)).any():
        raise DataError(f"{what} has no value {table.units.where(missing)}. Fill in or drop those.")
    if (bad := (amounts < 0) | np.isinf(amounts)).any():
        raise DataError(
            f"{what} is {amounts[bad][0]:g} {table.units.where(bad)}, but it must be finite and "
            "not negative. Correct or drop those rows."
        )
    if not amounts.any():
        raise DataError(f"{what} is 0 in every row, which leaves no units. Check that column.")
    return amounts


def _amounts(program: Program, table: Table, keyword: str, name: str) -> np.ndarray:
    what = f"`{keyword}={name!r}`"
    numbers = to_numbers(_cells(program, table, keyword, name), None, what, table.units)
    return _checked_amounts(numbers.values, table, what)


def _whole_counts(counts: np.ndarray, table: Table, what: str, way_round: str) -> np.ndarray:
    if (fractional := ~np.isclose(counts, counts.round(), rtol=1e-12, atol=1e-9)).any():
        raise DataError(
            f"{what} is {counts[fractional][0]:g} {table.units.where(fractional)}, but a count is "
            f"a whole number. If these are sampling weights, {way_round}."
        )
    if counts.sum() > MAX_UNITS:
        raise DataError(
            f"{what} adds up to {counts.sum():,.0f} units, and the limit is {MAX_UNITS:,}. If "
            f"these are sampling weights, {way_round}. Otherwise make each row one unit, whose "
            "outcome is a `Binomial` or `Poisson` count."
        )
    return counts.round().astype(int)


def read_counts(
    program: Program, table: Table, evidence: Evidence, design: Design, other_units: bool
) -> np.ndarray | None:
    """How many units each row stands for, by `counts=` or by `poutine.scale`, if either says."""
    scales, counts = counts_from_scales(program, evidence, other_units), None
    if scales is not None:
        what = "The `poutine.scale`, which is read as each row's count,"
        way_round = "remove the scale, and name their column in `weights=`"
        counts = _whole_counts(_checked_amounts(scales, table, what), table, what, way_round)
        if design.weights and (counts != 1).any():
            weights = _amounts(program, table, "weights", design.weights)
            if np.allclose(weights / weights.max(), counts / counts.max()):
                raise DataError(
                    f"The model's `poutine.scale` holds the weights {design.weights!r} too, so "
                    "they would count twice. Remove the scale."
                )
    if design.counts:
        amounts = _amounts(program, table, "counts", design.counts)
        what, way_round = f"`counts={design.counts!r}`", "pass `weights=` in place of `counts=`"
        declared = _whole_counts(amounts, table, what, way_round)
        if counts is not None and (counts != declared).any():
            raise DataError(
                f"{what} and the model's `poutine.scale` give different counts "
                f"{table.units.where(counts != declared)}. Remove the scale from the model."
            )
        counts = declared
    if counts is not None and program.rows.size is not None:
        raise ModelError(
            f"The model is written for {program.rows.size} rows, so they cannot be repeated by "
            "their counts. Use `with cfpp.units():` for its plate, pass every column as an "
            "argument, and name the column of counts in `counts=`."
        )
    return counts


def _clusters(program: Program, table: Table, name: str) -> Tensor:
    cells, what = _cells(program, table, "cluster", name), f"`cluster={name!r}`"
    codes = to_numbers(cells, find_groups(cells, name), what, table.units).values
    if (missing := np.isnan(codes)).any():
        raise DataError(
            f"{what} has no value {table.units.where(missing)}. Give every row a cluster."
        )
    return torch.from_numpy(np.unique(codes, return_inverse=True)[1])


def _refuse_one_cluster(evidence: Evidence) -> None:
    codes, weights = evidence.clusters, evidence.weights
    if codes is not None and len((codes if weights is None else codes[weights > 0]).unique()) == 1:
        raise DataError(
            f"`cluster={evidence.design.cluster!r}` puts all the units in one cluster, so nothing "
            "shows how clusters vary. Name the column of the units that were sampled or assigned "
            "together, or leave it out."
        )


def _selection_site(program: Program, name: str) -> Variable:
    """The site that `selected=` names, if the chance of selection can be worked out from it."""
    v, variables = program.target(name).variable, program.variables
    what = f"`selected={name!r}`"
    is_binary = v.classes == 2 if v.kind == "sample" else v.seems_binary
    if not (v.per_unit and is_binary) or v.shape:
        raise ModelError(
            f"{what} must name a site of a unit that is 0 or 1: a `Bernoulli` site with each "
            "unit's chance of being recorded, or a condition such as `pyro.deterministic("
            '"enrolled", age > entry)`.'
        )
    causes = [variables[k] for k in program.ancestors([v.name])]
    if not any(cause.kind == "sample" and cause.per_unit for cause in causes):
        raise ModelError(
            f"{what} follows from the arguments alone, so the model says nothing of the units that "
            "were left out. Make what it depends on a `pyro.sample` site. If selection was only on "
            "arguments, the fit is right without `selected`."
        )
    if program.rows.are_coupled(cause.name for cause in causes):
        raise ModelError(
            f"{what} needs units that are selected one by one, and these affect each other. Make "
            "each set of units that affect each other one row."
        )
    if masked := [cause.name for cause in causes if cause.masked]:
        raise ModelError(
            f"{what} depends on the masked {listing(masked)}, so the chance of selection is "
            "not known. Remove the mask: leave missing cells empty, and give censored ones as a "
            "`pandas.Interval`."
        )
    return v


def _with_selection(program: Program, evidence: Evidence, name: str) -> Evidence:
    v = _selection_site(program, name)
    ones = torch.ones(len(evidence.units), dtype=torch.float64)
    cells = evidence.values.get(v.name, ones)
    if (others := (cells != 1) & ~cells.isnan()).any():
        raise DataError(
            f"`selected={name!r}` says that only units with {name!r} equal to 1 were recorded, but "
            f"it is {float(cells[others][0]):g} {evidence.units.where(others)}. If the others were "
            "recorded too, leave `selected` out."
        )
    return replace(evidence, values={**evidence.values, v.name: ones})


def with_design(
    program: Program,
    table: Table,
    evidence: Evidence,
    design: Design,
    counts: np.ndarray | None,
    sites: bool,
) -> Evidence:
    """The evidence as it was sampled. Unless `sites`, it holds only arguments, and stays so."""
    evidence = replace(evidence, design=design)
    if design.selected and sites:
        evidence = _with_selection(program, evidence, design.selected)
    elif design.selected:
        _selection_site(program, design.selected)
    if design.weights:
        weights = _amounts(program, table, "weights", design.weights)
        weights = weights / weights.max()  # so that their sum cannot overflow
        evidence = replace(evidence, weights=torch.from_numpy(weights / weights.mean()))
    if design.cluster:
        evidence = replace(evidence, clusters=_clusters(program, table, design.cluster))
    evidence = evidence if counts is None else evidence.repeated(program, counts)
    _refuse_one_cluster(evidence)
    return evidence
