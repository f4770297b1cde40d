"""Whether one row's values reach another row, found by changing rows and watching the rest."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from cfpp.errors import CfppError, ModelError
from cfpp.handlers.sites import Site
from cfpp.program import validity
from cfpp.program.survey import Survey
from cfpp.program.sweep import Sweep, expression
from cfpp.program.tiles import Draw, Mapper, Results, Tile
from cfpp.program.variables import Program, Variable, padded

Values = dict[str, Tensor]


class RowsInteract(ModelError):
    def __init__(self, name: str, through_prior: bool = False) -> None:
        what = f"the prior of {name!r}, and so" if through_prior else f"site {name!r} in"
        super().__init__(
            f"One row's values reach {what} other rows. If the model computes a constant from a "
            "column, as in `x - x.mean()`, compute it outside the model: otherwise shifting `x` "
            "would have no effect. If units really affect each other, declare it with "
            "`SCM(model, interference=True)`."
        )


def _density(v: Variable, site: Site, value: Tensor) -> Tensor:
    return validity.log_density(site["fn"], value)


def mechanisms(
    program: Program,
    values: Values,
    n: int,
    points: Mapping[str, Tensor] | None = None,
    measure: Callable[[Variable, Site, Tensor], Tensor] = _density,
) -> dict[Hashable, Tensor]:
    """Numbers for each site and row that change whenever its mechanism does."""

    def run(draw: Draw) -> Results:
        results: Results = ({}, {})

        def choose(v: Variable, site: Site) -> Tensor:
            if v.kind == "sample":
                value = mark = draw.arrays[v.name]
                if v.per_unit or site["fn"].shape() == v.shape:
                    density = measure(v, site, v.to_model(value))
                    if v.axis is not None and density.dim() <= v.axis:
                        joint.append(v.name)
                    mark = v.by_row(density, draw.n)
            else:
                value = mark = expression(v, site, draw.n)
            results[not v.per_unit][v.name] = mark
            return value

        held = {str(name): value for name, value in draw.arrays.items()}
        sites = [v.name for v in program.variables.values() if v.is_site]
        Sweep(draw, points or program.initial_points(), held, sites, choose).go()
        return results

    joint: list[str] = []
    unit = {k: v[None] for k, v in values.items() if program.variables[k].per_unit}
    shared = {k: v[None] for k, v in values.items() if k not in unit}
    tile = Tile(torch.arange(1), torch.arange(n)[None], unit, shared)
    found = Mapper(program, run)(tile)
    if joint and not program.spec.interference:
        raise RowsInteract(joint[0])
    return {k: v[0] for part in found for k, v in part.items()}


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-10, atol=1e-13, equal_nan=True)


def _values(program: Program, run: Survey) -> Values:
    found = {}
    for name, v in program.variables.items():
        if v.kind == "sample":
            found[name] = v.from_model(run.sites[name].value, run.rows or 1)
        elif v.kind == "argument":
            found[name] = v.from_model(run.arguments[v.argument or ""], run.rows or 1)
    return found


def _changes(program: Program, values: Values, others: Values) -> Iterator[Values]:
    """Other values for every row: for all variables at once, then for fewer and fewer."""
    gentle, bold = {}, {}
    for name, value in values.items():
        v = program.variables[name]
        if v.classes == 2 or v.example.dtype == torch.bool:
            gentle[name] = 1 - value if v.per_unit else value
        elif v.per_unit:
            gentle[name] = others[name][torch.randint(len(value), (len(value),))]
        if v.kind == "argument" and not (v.discrete or v.lookups):
            # Past both ends of the column, so that its minimum and maximum move too.
            step = (value.amax(0) - value.amin(0) + 1).ceil()
            signs = torch.randint(2, value.shape) * 2 - 1
            bold[name] = value + step * signs
    gentle = {k: v for k, v in gentle.items() if program.variables[k].per_unit}
    yield gentle | bold
    yield gentle
    yield from ({name: value} for name, value in (gentle | bold).items())


def _halves(n: int, thorough: bool) -> Iterator[Tensor]:
    """Ways to keep some rows. If `thorough`, every row is kept while every other is changed."""
    bits = range((n - 1).bit_length()) if thorough else [0]
    for kept in ((torch.arange(n) >> bit) % 2 == 0 for bit in bits):
        yield from (kept, ~kept)


def _watch(
    program: Program, values: Values, change: Values, base: dict[Hashable, Tensor], n: int
) -> set[str]:
    """The shared sites that follow the rows. Raises if a unit's site follows other units."""
    pooled = set()
    for kept in _halves(n, thorough=not program.tileable):
        mixed = {
            name: torch.where(padded(kept, new.dim()), values[name], new)
            for name, new in change.items()
        }
        for name, after in mechanisms(replace(program, tileable=True), values | mixed, n).items():
            v, before = program.variables[str(name)], base[name]
            if v.per_unit and not _same(before[kept], after[kept]):
                raise RowsInteract(v.name)
            if not v.per_unit and before.shape == after.shape and not _same(before, after):
                pooled.add(v.name)
    return pooled


def _on_parts(
    program: Program, values: Values, base: dict[Hashable, Tensor], n: int
) -> tuple[bool, set[str]]:
    """Whether some of the rows get the same answers alone, and the shared sites that do not."""
    unsteady = set()
    for rows in (torch.arange(n - 1, n // 2, -1), torch.tensor([1]), torch.tensor([2, 2])):
        part = {k: v[rows] if program.variables[k].per_unit else v for k, v in values.items()}
        try:
            found = mechanisms(program, part, len(rows))
        except Exception:  # whatever the model raises, it needs the whole table
            return False, set()
        for name, after in found.items():
            if not program.variables[str(name)].per_unit:
                unsteady |= set() if _same(base[name], after) else {str(name)}
            elif not _same(base[name][rows], after):
                return False, set()
    return True, unsteady


def probe(program: Program, runs: list[Survey]) -> Program:
    """Refuse hidden noise and undeclared interference, and say what can be run in tiles."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # what made-up rows cause is not the user's concern
        return _probe(program, runs)


def _probe(program: Program, runs: list[Survey]) -> Program:
    n, values = runs[0].rows or 1, _values(program, runs[0])
    base = mechanisms(program, values, n)
    for name, again in mechanisms(program, values, n).items():
        if not _same(base[name], again):
            raise ModelError(
                f"Site {name!r} changes from one run to the next, so the model draws random "
                "numbers that cfpp cannot replay. Draw them with `pyro.sample`, and put modules "
                "with dropout in `.eval()` mode."
            )
    if program.one_unit:
        return program
    shared = [v for v in program.variables.values() if v.is_site and not v.per_unit]
    from_rows = program.descendants(k for k, v in program.variables.items() if v.per_unit)
    pooled = unsteady = {v.name for v in shared if v.name in from_rows}
    if program.spec.interference:
        program = replace(program, tileable=False)
    else:
        tileable = False
        if not program.fixed_rows:
            tileable, unsteady = _on_parts(program, values, base, n)
        program, pooled = replace(program, tileable=tileable), set()
        for i, change in enumerate(_changes(program, values, _values(program, runs[1]))):
            try:
                pooled |= _watch(program, values, change, base, n)
            except CfppError:
                raise
            except Exception:  # the model rejects these values, so try a smaller change
                continue
            if i == 0:
                break
    variables = dict(program.variables)
    for v in shared:
        follows = v.name in pooled
        parents = frozenset(p for p in v.parents if follows or not variables[p].per_unit)
        whole = follows or v.name in unsteady
        variables[v.name] = replace(v, parents=parents, pooled=follows, whole_table=whole)
    program = replace(program, variables=variables)
    for name in () if program.spec.interference else pooled:
        reached = program.descendants([name])
        if variables[name].kind == "sample" and any(variables[r].per_unit for r in reached):
            raise RowsInteract(name, through_prior=True)
    return program
