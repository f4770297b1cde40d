"""Rows grouped by their discrete unknowns, each repeated once for every configuration."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import DataError, listing
from cfpp.inference.density.elimination import MAX_TABLE, Scheme, Scope, TooWide, grid
from cfpp.inference.density.roles import in_rows
from cfpp.inference.density.unknowns import Unknowns
from cfpp.structure.variables import closure

_SMALL = 32  # joint states, up to which one table is cheaper than elimination

Cell = tuple[str, int | None]  # a site and one of its elements, or None for the whole of it


@dataclass(frozen=True)
class Block:
    """Rows that have the same discrete unknowns, and so are summed over by one scheme."""

    rows: Tensor  # positions among the rows that were laid out
    scheme: Scheme
    scopes: dict[str, Scope] | None  # None if all the sites make one table
    cells: Sequence[Cell]  # the scheme's variables, if `scopes` is set
    values: dict[str, Tensor]  # over (rows or 1, configurations, ...); NaN where not summed

    @property
    def width(self) -> int:
        return len(self.scheme.configurations)


def patterns(columns: Sequence[Tensor], n: int) -> tuple[Tensor, Tensor]:
    """The first row of each distinct kind, in the order of the rows, and each row's kind."""
    parts = [c.reshape(n, -1).double().nan_to_num(1e308, torch.inf, -torch.inf) for c in columns]
    table = np.ascontiguousarray(
        torch.cat([torch.zeros(n, 1, dtype=torch.float64), *parts], 1).cpu().numpy()
    )
    keys = table.view(f"V{table.shape[1] * 8}")[:, 0]
    # Sorting is slow, so of equal neighbours, as a table of counts has, only the first takes part.
    starts_run = np.r_[True, (table[1:] != table[:-1]).any(1)][:n]
    _, first, kind = np.unique(keys[starts_run], return_index=True, return_inverse=True)
    first, kind = np.flatnonzero(starts_run)[first], kind[starts_run.cumsum() - 1]
    order = first.argsort()
    return torch.from_numpy(first[order]), torch.from_numpy(order.argsort()[kind])


def assign(
    unknowns: Unknowns, cells: Sequence[Cell], indices: Sequence[Tensor]
) -> dict[str, Tensor]:
    """Values of the summed sites, from an array of indices for each cell."""
    values: dict[str, Tensor] = {}
    for (name, element), index in zip(cells, indices, strict=True):
        shape, chosen = unknowns.program.variables[name].shape, unknowns.domains[name][index]
        if element is None:
            values[name] = chosen
        else:
            blank = torch.full((*index.shape, *shape), torch.nan, dtype=torch.float64)
            values.setdefault(name, blank).view(*index.shape, -1)[..., element] = chosen
    return values


def _scopes(unknowns: Unknowns, row: int, cells: Sequence[Cell]) -> dict[str, Scope]:
    """The cells that each site's term depends on, in rows like this one."""
    variables, links = unknowns.program.variables, [k for k in unknowns.links if k.cells[row].any()]

    def passes_on(name: str) -> set[str]:
        """What a variable's value, as opposed to its density, is computed from."""
        v, read = variables[name], set[str]()
        free = name in unknowns.free and unknowns.free[name][row].any()
        confined = name in unknowns.confined and unknowns.confined[name][row].any()
        unknown = name in unknowns.roles.hidden and unknowns.roles.hidden[name][row].any()
        summed = any(name == site for site, _ in cells)
        if (
            confined
            or (free and v.moving_support)
            or (v.kind == "deterministic" and unknown and not summed)
        ):
            read |= v.parents
        for site in (site for link in links if link.u is v for site in link.sites):
            read |= {site, *variables[site].parents}
        return read

    scopes = {}
    for v in (v for v in unknowns.roles.sites if unknowns.roles.relevant[v.name][row]):
        if v.kind != "deterministic" or unknowns.has_term(v.name):
            behind = closure([v.name, *v.parents], passes_on)
            scopes[v.name] = tuple(i for i, (name, _) in enumerate(cells) if name in behind)
    return scopes


def _cells(unknowns: Unknowns, row: int) -> list[Cell]:
    cells: list[Cell] = []
    for name, mask in unknowns.summed.items():
        v = unknowns.program.variables[name]
        if v.shape and v.elementwise:
            cells += [(name, i) for i in mask[row].flatten().nonzero()[:, 0].tolist()]
        elif mask[row].any():
            cells.append((name, None))
    return cells


def lay_out(unknowns: Unknowns, rows: Tensor) -> list[Block]:
    """Blocks that cover these rows of the evidence."""
    roles = unknowns.roles
    masks = [*unknowns.summed.values()]
    if masks:
        masks += [
            *roles.hidden.values(),
            *roles.relevant.values(),
            *(k.cells for k in unknowns.links),
        ]
        masks += [in_rows(m) for m in (*unknowns.free.values(), *unknowns.confined.values())]
    first, kind = patterns([mask[rows] for mask in masks], len(rows))
    members = kind.argsort(stable=True).split(kind.bincount().tolist())
    blocks, small = [], dict[int, list[tuple[Tensor, dict[str, Tensor]]]]()
    for row, of_pattern in zip(rows[first].tolist(), members, strict=True):
        cells = _cells(unknowns, row)
        sizes = [len(unknowns.domains[name]) for name, _ in cells]
        if math.prod(sizes) <= _SMALL or len(sizes) == 1:
            values = assign(unknowns, cells, grid(sizes).unbind(1))
            small.setdefault(math.prod(sizes), []).append((of_pattern, values))
            continue
        scopes = _scopes(unknowns, row, cells)
        try:
            scheme = Scheme.of(sizes, list(dict.fromkeys(scopes.values())))
        except TooWide as wide:
            names = dict.fromkeys(cells[i][0] for i in wide.scope)
            raise DataError(
                f"The unobserved {listing(names)} {unknowns.evidence.units.at(row)} must be summed "
                f"over together, in {wide.size:,} combinations; the limit is {MAX_TABLE:,}. "
                "Observe more of those values, or let them act through sites of their own."
            ) from None
        values = assign(unknowns, cells, scheme.configurations.unbind(1))
        blocks.append(
            Block(of_pattern, scheme, scopes, cells, {k: a[None] for k, a in values.items()})
        )
    for width, parts in small.items():
        values = {}
        for name in {name for _, assigned in parts for name in assigned}:
            blank = torch.full(
                (width, *unknowns.program.variables[name].shape), torch.nan, dtype=torch.float64
            )
            values[name] = torch.cat(
                [assigned.get(name, blank).expand(len(r), *blank.shape) for r, assigned in parts]
            )
        blocks.append(
            Block(torch.cat([r for r, _ in parts]), Scheme.of([width], [(0,)]), None, (), values)
        )
    return blocks
