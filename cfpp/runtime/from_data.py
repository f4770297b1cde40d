"""What the cells of some rows settle alone, whatever the parameters are."""

from collections.abc import Collection, Mapping
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.handlers.sites import Site
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.model_run import ModelRun, expression
from cfpp.runtime.tiles import Results, Tile
from cfpp.structure import validity
from cfpp.structure.operators import Sources, closure
from cfpp.structure.variables import Program, Variable, padded


class Settled(NamedTuple):
    """Some rows' cells with the equations that follow from them, and the rows that can occur."""

    cells: dict[str, Tensor]
    is_possible: Tensor


def has_gaps(cells: Tensor) -> Tensor:
    """The rows in which any cell is NaN."""
    return cells.reshape(len(cells), -1).isnan().any(1)


def _reads_parameters(program: Program, sources: Sources) -> bool:
    """Whether anything that is learned is among these, or behind those that are shared."""
    shared = [k for k in program.variables_of(sources) if not program.variables[k].per_unit]
    behind = [program.variables[name] for name in program.ancestors(shared)]
    every = [*sources, *(source for v in behind for source in v.reads)]
    return any(v.kind == "sample" for v in behind) or any(s.origin == "param" for s in every)


def equations_of_data(program: Program, names: Collection[str]) -> list[str]:
    """The deterministic sites among these and behind them that no parameter enters, in order."""
    variables, settled = program.variables, list[str]()

    def inputs(name: str) -> Collection[str]:
        return variables[name].parents if variables[name].kind == "deterministic" else ()

    for name in sorted(closure(names, inputs), key=program.order.__getitem__):
        v = variables[name]
        if v.kind == "deterministic" and v.per_unit and not _reads_parameters(program, v.reads):
            settled.append(name)
    return settled


def settle(
    program: Program,
    cells: Mapping[str, Tensor],
    equations: Collection[str],
    bounded: Collection[str] = (),
) -> Settled:
    """Compute some `equations_of_data`, in the rows that have all their inputs.

    `cells` are over (rows, ...), with NaN where they are not known. A row is impossible if one of
    the `bounded` sites is outside a support that follows from its cells.
    """
    variables, n = program.variables, len(next(iter(cells.values())))
    everywhere = torch.ones(n, dtype=torch.bool)
    unknown = {name: has_gaps(values) for name, values in cells.items()}

    def lacks_any(names: Collection[str]) -> Tensor:
        masks = (unknown.get(name, everywhere) for name in names if variables[name].per_unit)
        return reduce(torch.logical_or, masks, ~everywhere)

    for name in equations:
        unknown[name] = unknown.get(name, everywhere) & lacks_any(variables[name].parents)
    limited = [
        name
        for name in bounded
        if variables[name].support_from
        and not _reads_parameters(program, variables[name].support_from)
    ]
    if not (equations or limited):
        return Settled(dict(cells), everywhere)

    def run(draw: Draw) -> Results:
        results = Results({}, {})

        def choose(v: Variable, site: Site) -> Tensor:
            given = draw.arrays.get(v.name)
            if v.kind == "sample":
                value = v.to_model(values[v.name])
                is_inside = validity.in_support(validity.support(site["fn"]), value)
                results.unit[v.name] = v.by_row(is_inside, draw.n).all(1)
                return values[v.name]
            value = expression(v, site, draw.n)
            value = value if given is None else torch.where(given.isnan(), value, given)
            results.unit[v.name] = value
            return value

        values = {
            name: torch.where(given.isnan(), variables[name].filler(draw.n), given)
            for name, given in draw.arrays.items()
        }
        ModelRun(draw, program.initial_params(), values, [*equations, *limited], choose).execute()
        return results

    with isolated(), torch.no_grad():
        results = DrawBatcher(program, run)(Tile.of_one_draw(program, cells, n)).unit
    settled, is_possible = dict(cells), everywhere
    for name in equations:
        (values,) = results[name]
        settled[name] = torch.where(padded(unknown[name], values.dim()), torch.nan, values)
    for name in limited:
        inputs = [name, *program.variables_of(variables[name].support_from)]
        is_possible = is_possible & (results[name][0] | lacks_any(inputs))
    return Settled(settled, is_possible)
