"""A `poutine.scale` that differs between rows, which says how many units each row stands for."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import DataError, ModelError, listing
from cfpp.handlers.sites import Site
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.model_run import ModelRun
from cfpp.runtime.tiles import Results, Tile
from cfpp.structure.evidence import Evidence
from cfpp.structure.spec import Spec
from cfpp.structure.variables import Program, Variable

_WAY_FORWARD = "Remove the scale, and name the column in `counts=` or `weights=` when you fit."


def _not_a_count(problem: str) -> ModelError:
    return ModelError(
        f"A `poutine.scale` that differs between rows is read as each row's count, but {problem}. "
        f"{_WAY_FORWARD}"
    )


def with_scales_as_counts(program: Program) -> Spec:
    """A spec in which such scales count rows, not weight densities; `program.spec` if none do."""
    counted = {
        name: program.variables_of(v.scaled_by)
        for name, v in program.variables.items()
        if v.scaled_by is not None
    }
    if not counted or program.spec.as_in_pyro:
        return program.spec
    return replace(program.spec, counted=counted)


def _check_whole_rows(program: Program, evidence: Evidence) -> None:
    """Refuse a scale that leaves out a part of a row, or that is not known from the data."""
    counted, variables = program.spec.counted, program.variables
    seen = {*evidence.values, *evidence.bounds}
    if any(variables[k].is_site for k in seen):
        factors = (k for k, v in variables.items() if v.kind == "factor")
        relevant = (variables[k] for k in program.ancestors([*seen, *factors]) - counted.keys())
        if left_out := [v.name for v in relevant if v.per_unit and v.kind in ("sample", "factor")]:
            raise _not_a_count(f"it is not applied to {listing(sorted(left_out))}")
    for name in sorted(frozenset[str]().union(*counted.values())):
        if name not in evidence.values or evidence.values[name].isnan().any():
            raise _not_a_count(f"it depends on {name!r}, which is not known in every row")


def counts_from_scales(
    program: Program, evidence: Evidence, other_units: bool
) -> np.ndarray | None:
    """Each row's scale, unless the model has none, or the table has none of its columns.

    A scale that the model holds as a constant is about the table that it was read on, and not
    about `other_units`.
    """
    counted = program.spec.counted
    inputs = frozenset[str]().union(*counted.values())
    arguments = {name for name in inputs if not program.variables[name].is_site}
    if other_units and not all(counted.values()):
        return None
    if not counted or (arguments and arguments.isdisjoint(evidence.values)):
        return None
    _check_whole_rows(program, evidence)

    def run(draw: Draw) -> Results:
        scales = Results({}, {})

        def note_scale(v: Variable, site: Site) -> Tensor:
            batch = v.model_shape(draw.n)[: len(v.model_shape(draw.n)) - v.event_dim]
            scale = torch.as_tensor(site["counts"]).double().expand(batch)
            scales.unit[v.name] = v.by_row(scale, draw.n)
            return draw.arrays.get(v.name, v.filler(draw.n))

        ModelRun(draw, program.initial_params(), dict(draw.arrays), counted, note_scale).execute()
        return scales

    complete = {name: cells for name, cells in evidence.values.items() if not cells.isnan().any()}
    with isolated(), torch.no_grad():
        tile = Tile.of_one_draw(program, complete, len(evidence.units))
        scales = torch.cat([a[0] for a in DrawBatcher(program, run)(tile).unit.values()], 1)
    if (uneven := (scales != scales[:, :1]).any(1)).any():
        raise DataError(
            f"The `poutine.scale` is read as each row's count, but the sites of one row have "
            f"different scales {evidence.units.where(uneven)}. {_WAY_FORWARD}"
        )
    return scales[:, 0].cpu().numpy()
