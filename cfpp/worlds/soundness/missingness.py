"""Which variables have missing cells, what decides that, and whether an effect survives it."""

from collections.abc import Collection

import numpy as np
import torch
from scipy import stats
from torch import Tensor

from cfpp.graph.graph import Graph
from cfpp.handlers import sites
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.model_run import ModelRun
from cfpp.runtime.tiles import Results, Tile
from cfpp.structure.causal_graph import graph_of, observed_in
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable

_MAX_LEVELS = 12  # of an indicator, which may tell apart several reasons for a missing cell
_CHANCE = 1e-6  # that the rows of one level would all be missing, were the two unrelated


def masked_cells(program: Program, evidence: Evidence) -> dict[str, Tensor]:
    """For each observed site, the cells that the model leaves out by a mask, over (rows, ...)."""
    variables = program.variables
    masked = [k for k in evidence.values if variables[k].masked and variables[k].per_unit]
    if not masked:
        return {}

    def run(draw: Draw) -> Results:
        values, left_out = {str(name): value for name, value in draw.arrays.items()}, {}

        def record_mask(variable: Variable, site: sites.Site) -> Tensor:
            cells = sites.masked_out(site)
            cells = torch.tensor(False) if cells is None else cells
            left_out[variable.name] = variable.from_model(cells, draw.n)
            return values[variable.name]

        ModelRun(draw, program.initial_params(), values, masked, record_mask).execute()
        return Results(dict(left_out.items()), {})

    count = len(evidence.units)
    filled: dict = {
        name: torch.where(values.isnan(), variables[name].filler(count), values)[None]
        for name, values in evidence.values.items()
        if variables[name].per_unit
    }
    with isolated(), torch.no_grad():
        cells, _ = DrawBatcher(program, run)(
            Tile(torch.arange(1), torch.arange(count)[None], filled)
        )
    # A mask that follows an unobserved class is the same in every row here, and marks no filler.
    return {
        str(name): mask[0] == 1 for name, mask in cells.items() if mask.any() and not mask.all()
    }


def read_by_a_factor(program: Program, site: str) -> bool:
    """Whether a site's masked cells may still count, as censoring times do in a `pyro.factor`."""
    return any(program.variables[child].kind == "factor" for child in program.children[site])


def missing_cells(program: Program, evidence: Evidence) -> dict[str, np.ndarray]:
    """For each partly observed site, its empty or masked cells, over (rows, columns).

    A censored cell is not missing.
    """
    gaps, masked = {}, masked_cells(program, evidence)
    for name, variable in program.variables.items():
        if not (variable.is_site and variable.per_unit):
            continue
        if name in evidence.bounds:
            missing = ~evidence.bounds[name].isfinite().any(-1)
            if name in evidence.values:
                missing &= evidence.values[name].isnan()
        elif name in evidence.values:
            missing = evidence.values[name].isnan()
        else:
            continue
        if name in masked and not read_by_a_factor(program, name):
            missing |= masked[name]
        if missing.any():
            gaps[name] = missing.reshape(len(missing), -1).cpu().numpy()
    return gaps


def _rows_at_each_level(values: np.ndarray) -> list[np.ndarray]:
    """For each column that has a few values, a mask over (levels, rows)."""
    masks = []
    for column in values.reshape(len(values), -1).T:
        levels = np.unique(column[~np.isnan(column)])
        if 1 < len(levels) <= _MAX_LEVELS and len(levels) < len(column):
            masks.append(column == levels[:, None])
    return masks


def _decides(levels: np.ndarray, missing: np.ndarray, wholly: bool) -> bool:
    """Whether a column of `missing` is true in every row of some levels.

    Those must be all its missing rows or, unless `wholly`, too many to be chance.
    """
    sizes, totals = levels.sum(1, keepdims=True), missing.sum(0)
    always = levels.astype(float) @ missing == sizes
    explained = (always * sizes).sum(0)
    if ((explained == totals) & (totals > 0) & ~always.all(0)).any():
        return True
    if wholly or not always.any():
        return False
    chance = stats.hypergeom.pmf(explained, len(missing), totals, explained)
    return bool((chance < _CHANCE).any())


def missingness_indicators(program: Program, evidence: Evidence) -> dict[str, tuple[str, ...]]:
    """For each partly observed site, the variables of the model that say when it is missing.

    A model does not declare them, so they are recognised in the data: at some of an indicator's
    values, the site is always missing. A cause of the site counts only if it accounts for every
    missing cell. With no indicator, the model treats the cells as missing at random.
    """
    gaps = missing_cells(program, evidence)
    if not gaps:
        return {}
    candidates = {
        name: _rows_at_each_level(values.cpu().numpy())
        for name, values in evidence.values.items()
        if program.variables[name].per_unit
        and (program.variables[name].is_site or not program.variables[name].shape)
    }
    indicators = {}
    for name, missing in gaps.items():
        causes = program.ancestors([name])
        indicators[name] = tuple(
            other
            for other, columns in candidates.items()
            if other != name
            and (not program.variables[other].is_given or other in causes)
            and any(_decides(levels, missing, wholly=other in causes) for levels in columns)
        )
    return indicators


def missingness_graph(program: Program, evidence: Evidence) -> Graph:
    """The graph of the observed variables, with those that are partly observed marked as such."""
    observed = observed_in(program, evidence)
    return graph_of(program, observed, missingness_indicators(program, evidence))


def missingness_problem(
    program: Program, evidence: Evidence, treatments: Collection[str], outcomes: Collection[str]
) -> str | None:
    """Why missing cells keep the graph from identifying an effect, or None if they do not.

    It is also None if the effect would not be identified with every cell observed.
    """
    indicators = missingness_indicators(program, evidence)
    if not any(indicators.values()):
        return None
    observed = {*observed_in(program, evidence), *treatments, *outcomes}
    identification = graph_of(program, observed, indicators).identify(treatments, outcomes)
    if not identification.not_recoverable:
        return None
    return (
        f"The graph does not identify this effect, as {identification.method}. The answer rests "
        "on the model's form and priors."
    )
