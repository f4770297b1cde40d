"""How a deterministic site responds to its unknowns, found by trying values."""

from collections.abc import Callable, Collection, Hashable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import biject_to

from cfpp.inference.equations import Readout
from cfpp.inference.roles import Roles, in_cells
from cfpp.inference.terms import Key, Passes, Request, free_shape
from cfpp.noise.families import limits
from cfpp.program.tiles import Arrays, cut
from cfpp.program.variables import Variable, padded

_ROWS = (13, 211)  # primes, so that no other axis is mistaken for the rows
_MAX_VALUES = 128
_SIDE = [0.013, *(0.11 + 0.23 * i for i in range(14)), 3.7, 4.4, 5.3, 6.5, 8.1]
_GRID = torch.tensor(sorted([*_SIDE, *(-s * 1.01 for s in _SIDE)]), dtype=torch.float64)


class Shape(NamedTuple):
    """What can be solved for `u`; or, with no readouts, why nothing can."""

    readouts: tuple[Readout, ...] = ()
    affine: bool = False
    rising: bool = True
    problem: str = ""


def spread_out(v: Variable, shape: tuple[int, ...]) -> Tensor:
    if not v.discrete:
        return biject_to(v.support)(torch.randn(*shape, *free_shape(v)))
    if v.support.event_dim:
        return (
            v.example.double()[torch.rand(*shape, *v.shape).argsort(-1)]
            if len(v.shape) == 1
            else v.example.double().expand(*shape, *v.shape)
        )
    low, high = (float(end) for end in limits(v.support))
    return (torch.rand(*shape, *v.shape) * min(high - low + 1, 200)).floor() + max(low, 0)


class Prober:
    """Runs the model on some rows of the evidence, with random values in the unknown cells.

    `shared` holds a few values of the shared sites: guesses before a fit, and draws after it.
    """

    def __init__(
        self, roles: Roles, shared: Mapping[str, Tensor], points: Mapping[str, Tensor]
    ) -> None:
        self.roles, self.program, self.shared, self.points = roles, roles.program, shared, points
        self.domains: dict[str, Tensor] = {}  # of the deterministic sites that are enumerated
        self.pinned: dict[str, Tensor] = {}  # and the rows in which they are

    @cached_property
    def _draws(self) -> int:
        return max([4, *(len(a) for a in self.shared.values())])

    def _setup(
        self, rows: Tensor, many: bool = False
    ) -> tuple[Passes, dict[Hashable, Tensor], Tensor]:
        """A table made of these rows, and which of its rows they are."""
        roles, chosen = self.roles, rows.nonzero()[:, 0]
        count = _ROWS[many or len(chosen) > _ROWS[0]]
        source = chosen[torch.linspace(0, len(chosen) - 1, count).round().long()]
        source = source if self.program.tileable else torch.arange(roles.n)
        unit: dict[Hashable, Tensor] = {
            k: a[source][None]
            for k, a in roles.evidence.values.items()
            if self.program.variables[k].per_unit
        }
        size = (self._draws, len(source))
        for v in roles.sites:
            exact, seen = roles.exact[v.name][source], unit.get(v.name, torch.tensor(torch.nan))
            if v.kind == "sample" and not exact.all():
                unit[v.name] = torch.where(exact, seen, spread_out(v, size))
            elif v.kind == "deterministic":
                domain = self.domains.get(v.name, v.example.double().flatten()[:1])
                unit[v.name] = torch.where(
                    exact, seen, domain[torch.randint(len(domain), (*size, *v.shape))]
                )
                pinned = self.pinned.get(v.name, torch.zeros_like(rows))[source]
                unit[Key("given", v.name)] = (exact | in_cells(pinned, v.shape))[None]
        return Passes(self.program, source, roles.n), unit, rows[source]

    def _run(
        self,
        passes: Passes,
        unit: Mapping[Hashable, Tensor],
        names: Collection[str],
        shared: Mapping[str, Tensor] | None = None,
        points: Mapping[str, Tensor] | None = None,
        comparisons: bool = False,
    ) -> Arrays:
        variables = self.program.variables
        active = [k for k in self.program.ancestors(names) if variables[k].kind == "deterministic"]
        request = Request(
            points or self.points, active, scored=False, computed=names, comparisons=comparisons
        )
        return passes(request, unit, dict(shared or self.shared))  # type: ignore[arg-type]

    def is_continuous(self, y: Variable, rows: Tensor) -> bool:
        """Whether `y` moves smoothly with anything that is unknown."""
        passes, unit, _ = self._setup(rows)
        leaves = []

        def watch(value: Tensor, cells: Tensor | bool = True) -> Tensor:
            leaves.append(value.detach().clone().requires_grad_())
            return torch.where(torch.as_tensor(cells), leaves[-1], value)

        with torch.enable_grad():
            for v in (v for v in self.roles.sites if v.kind == "sample" and not v.discrete):
                unit[v.name] = watch(unit[v.name], ~self.roles.exact[v.name][passes.source])
            fixed = {
                k
                for k in self.shared
                if k in self.roles.evidence.values or self.program.variables[k].discrete
            }
            shared = {k: a if k in fixed else watch(a) for k, a in self.shared.items()}
            points = {
                k: watch(a) if self.roles.learn == "all" else a for k, a in self.points.items()
            }
            value = self._run(passes, unit, [y.name], shared, points)[Key("computed", y.name)]
            if not value.requires_grad:
                return False
            slopes = torch.autograd.grad(
                (value * torch.rand(value.shape)).sum(), leaves, materialize_grads=True
            )
        return any((slope.nan_to_num() != 0).any() for slope in slopes)

    def find_domains(self, wanted: Mapping[str, Tensor]) -> None:
        """Pin those of the `wanted` deterministic sites that take only a few values."""
        self.pinned = {**self.pinned, **wanted}
        for _ in range(len(wanted) + 20):
            if not self.pinned:
                return
            names, grown = list(self.pinned), False
            passes, unit, _ = self._setup(torch.stack(list(self.pinned.values())).any(0), many=True)
            for v in (v for v in self.roles.sites if v.kind == "sample" and not v.discrete):
                if not v.support.event_dim:  # far out too, where rare classes are
                    wide = biject_to(v.support)(torch.randn(unit[v.name].shape) * 6)
                    far = ~self.roles.exact[v.name][passes.source] & (torch.rand(wide.shape) < 0.5)
                    unit[v.name] = torch.where(far, wide, unit[v.name])
            found = self._run(passes, unit, names)
            for name in names:
                before = self.domains.get(name, torch.empty(0))
                after = torch.cat([before, found[Key("computed", name)].flatten()]).unique()
                if len(after) <= 2 and ((after == 0) | (after == 1)).all():
                    after = torch.tensor([0.0, 1.0])
                grown |= len(after) > len(before)
                self.domains[name] = after
                if len(after) > _MAX_VALUES or not after.isfinite().all():
                    del self.domains[name], self.pinned[name]
            if not grown:
                return

    def shape(self, y: Variable, u: Variable, rows: Tensor, by: str) -> Shape:
        """How to find the values of `u` that fit `y`, by its "value", "bound" or "comparison"."""
        if u.shape != y.shape and (u.shape or by != "comparison"):
            return Shape(problem=f"it does not have the shape of {u.name!r}")
        if by == "comparison" and self.program.branched:
            return Shape(problem="Python branches inside the model")
        passes, unit, mine = self._setup(rows)
        grid, size = self._grid(u), unit[u.name].shape

        def at(values: Tensor) -> Arrays:
            """Results at values of `u`, all over (values, draws or 1, rows or 1, ...)."""
            draws = torch.arange(size[0]).repeat(len(values))
            each = {k: cut(a, draws) for k, a in unit.items()}
            each[u.name] = values.expand(len(values), *size).flatten(0, 1)
            shared = {k: cut(a, draws) for k, a in self.shared.items()}
            found = self._run(passes, each, [y.name], shared, comparisons=not self.program.branched)
            return {k: a.unflatten(0, (len(values), -1)) for k, a in found.items()}

        everywhere = at(padded(grid, 1 + len(size)))
        found = {key: a[:, :, mine] for key, a in everywhere.items()}
        values = found[Key("computed", y.name)]
        readouts: list[Readout] = [Readout(by, y.name, i) for i in range(1 + (by == "bound"))]
        curves = [values]
        if by == "comparison":
            readouts, curves = [], []
            for key in (k for k in found if isinstance(k, Key) and k.what == by):
                curve = found[key]
                parts = [curve] if u.shape else curve.reshape(*curve.shape[:3], -1).unbind(-1)
                for element, part in enumerate(parts):
                    if (part != part[0]).any() and part.shape[3:] == u.shape:
                        readouts.append(Readout(by, "", key.i, element))
                        curves.append(part)
            if not curves or not _explained(values, curves):
                return Shape(problem=f"it does not come from comparing {u.name!r} with thresholds")
        elif problem := self._not_invertible(y, u, values, unit, passes.source[mine], mine, by):
            return Shape(problem=problem)
        affine = all(_affine(grid, curve) for curve in curves)
        if not affine and by != "comparison":
            wanted = unit[y.name] if by == "value" else values.median(0).values.mean()
            curves = [
                *curves,
                *(c[:, :, mine] for c in _close_ups(at, grid, everywhere, y.name, wanted)),
            ]
        if not _monotone(curves, together=by != "comparison"):
            return Shape(problem=f"it is not monotone in {u.name!r}")
        if u.example.numel() > 1:  # each element must follow its own element of u, and no other
            mixed = torch.rand(u.shape).argsort(-1) % 2 == 0
            moved = at(torch.where(mixed, grid[12], grid[-12])[None, None, None])
            crossed = moved[Key("computed", y.name)][0][:, mine]
            if not torch.allclose(crossed, torch.where(mixed, values[12], values[-12])):
                return Shape(problem=f"its elements each depend on several elements of {u.name!r}")
        rising = bool((curves[0].diff(dim=0).nan_to_num().sign().sum()) >= 0)
        return Shape(tuple(readouts), affine, rising)

    def spills(self, u: Variable, sites: Collection[str]) -> bool:
        """Whether one unit's `u` reaches these sites in other units."""
        if not self.program.spec.interference:
            return False
        passes, unit, _ = self._setup(torch.ones(self.roles.n, dtype=torch.bool))
        kept = torch.rand(unit[u.name].shape[:2]) < 0.5
        moved = torch.where(padded(kept, 2 + len(u.shape)), unit[u.name], spread_out(u, kept.shape))
        before, after = (
            self._run(passes, unit | {u.name: x}, sites) for x in (unit[u.name], moved)
        )
        return not all(torch.allclose(before[key][kept], after[key][kept]) for key in before)

    def _grid(self, u: Variable) -> Tensor:
        """Values of `u` near zero, and further out in case its scale is large."""
        low, high = limits(u.support)
        far = (
            torch.tensor([13.0, 41.0, 170.0, 1300.0, 31000.0])
            if (low.isinf() and high.isinf())
            else torch.tensor([11.0, 14.0])
        )
        return biject_to(u.support)(torch.cat([-far.flip(0), _GRID, far]))

    def _not_invertible(
        self,
        y: Variable,
        u: Variable,
        values: Tensor,
        unit: Mapping[Hashable, Tensor],
        source: Tensor,
        mine: Tensor,
        by: str,
    ) -> str:
        if (values == values[0]).all():
            return f"it does not change with {u.name!r}"
        flat = ((values == unit[y.name][:, mine]).sum(0) > 1) & self.roles.exact[y.name][source]
        if by == "value" and flat.any():
            rows = torch.zeros(self.roles.n, dtype=torch.bool)
            rows[source] = flat.transpose(0, 1).flatten(1).any(1)
            where = self.roles.evidence.units.where(rows)
            return f"a whole range of {u.name!r} gives its value {where}, as in censoring"
        return ""


def _close_ups(
    at: Callable[[Tensor], Arrays], grid: Tensor, found: Arrays, name: str, wanted: Tensor
) -> Iterator[Tensor]:
    """A site's values on ever finer grids around its root, and wherever a comparison flips."""
    computed = Key("computed", name)
    shape = found[computed].shape
    for key in (k for k, a in found.items() if a.shape == shape):
        points, run = padded(grid, len(shape)).expand(shape), found
        for _ in range(1 if (found[key] == found[key][0]).all() else 6):
            side = (run[key] - (wanted if key == computed else 0)) > 0
            flips = side[1:] != side[:-1]
            if not flips.any():
                break
            first = flips.double().argmax(0, keepdim=True)
            low, high = (points.gather(0, (first + i).clamp(0, len(points) - 1)) for i in (-1, 2))
            points = low + (high - low) * padded(torch.linspace(0, 1, 40), len(shape))
            run = at(points)
            yield run[computed]


def _monotone(curves: list[Tensor], together: bool) -> bool:
    """Whether each curve goes one way; if `together`, the same way."""
    ways = []
    for curve in curves:
        steps, slack = curve.diff(dim=0), 1e-12 * curve[1:].abs()
        ways.append(torch.stack([(steps > slack).any(0), (steps < -slack).any(0)]))
    ways = [torch.stack(ways).any(0)] if together else ways
    return not any(way.all(0).any() for way in ways)


def _affine(grid: Tensor, curve: Tensor) -> bool:
    share = padded((grid - grid[0]) / (grid[-1] - grid[0]), curve.dim())
    line = curve[0] + share * (curve[-1] - curve[0])
    return bool(((curve - line).abs() <= 1e-12 * (1 + curve.abs().amax(0))).all())


def _explained(values: Tensor, curves: list[Tensor]) -> bool:
    """Whether a site changes only where one of the comparisons does."""
    flips = torch.stack([curve.sign().diff(dim=0) != 0 for curve in curves]).any(0)
    changes = values.diff(dim=0) != 0
    changes = changes.reshape(*flips.shape, -1).any(-1)
    return not (changes & ~flips).any()
