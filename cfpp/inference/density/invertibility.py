"""Whether a deterministic site can be solved for one of its unknowns, and how.

Rules on its operators (`structure.forms`) decide where they can. Only they can show that an
equation is affine. Where they cannot show that it is monotone, it is tried on a grid that follows
the unknown's own prior, and that is refined wherever the equation bends, jumps or has a root.
"""

from collections.abc import Collection, Hashable, Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import biject_to

from cfpp.errors import DataError
from cfpp.inference.density.equations import By, Readout
from cfpp.inference.density.roles import Roles, in_cells, in_rows
from cfpp.inference.density.terms import KINK, Key, Passes, Request, free_shape
from cfpp.noise.families import limits
from cfpp.runtime.tiles import Arrays, cut
from cfpp.structure.forms import EquationForm, Form, ProvenForm
from cfpp.structure.variables import Variable, padded

_FEW_ROWS, _MANY_ROWS = 13, 211  # primes, so that no other axis is mistaken for the rows
_MAX_VALUES = 128  # of a deterministic site that is summed over
_FAR = 1e30  # beyond any limit that a reading is clipped at
_NARROW = 1e-3  # a prior's standard deviation, below which the search works in that unit
# The grids are of normal scores. They are uneven, so that no point falls on a round threshold.
_SIDE = [0.013, *(0.11 + 0.23 * i for i in range(14)), 3.7, 4.4, 5.3, 6.5, 8.1]
_GRID = torch.tensor(sorted([*_SIDE, *(-s * 1.01 for s in _SIDE)]), dtype=torch.float64)
_FINE_GRID = torch.linspace(-8.1, 8.07, 401, dtype=torch.float64)


class Inverse(NamedTuple):
    """Whether y = f(u) can be inverted. With no `readouts` it cannot, and `problem` says why."""

    readouts: tuple[Readout, ...] = ()
    affine: bool = False
    rising: bool = True
    problem: str = ""
    scale: float = 1.0  # see `Link`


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


class EquationProbe:
    """Runs the model on some rows of the evidence, with random values in the unknown cells.

    `shared` holds a few values of the shared sites: guesses before a fit, and draws after it.
    """

    def __init__(
        self, roles: Roles, shared: Mapping[str, Tensor], params: Mapping[str, Tensor]
    ) -> None:
        self.roles, self.program, self.shared, self.params = roles, roles.program, shared, params
        self.domains: dict[str, Tensor] = {}  # of the deterministic sites that are enumerated
        self.pinned: dict[str, Tensor] = {}  # and the rows in which they are

    @cached_property
    def _draws(self) -> int:
        return max([4, *(len(a) for a in self.shared.values())])

    def table(
        self, rows: Tensor, many: bool = False
    ) -> tuple[Passes, dict[Hashable, Tensor], Tensor]:
        """A table made of these rows, and which of its rows they are."""
        roles, chosen = self.roles, rows.nonzero()[:, 0]
        count = _MANY_ROWS if many or len(chosen) > _FEW_ROWS else _FEW_ROWS
        source = chosen[torch.linspace(0, len(chosen) - 1, count).round().long()]
        source = source if self.program.rows.can_split() else torch.arange(roles.n)
        return *self._table_of(source), rows[source]

    def _table_of(self, source: Tensor) -> tuple[Passes, dict[Hashable, Tensor]]:
        roles = self.roles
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
                pinned = self.pinned.get(v.name, torch.zeros(roles.n, dtype=torch.bool))[source]
                unit[Key("given", v.name)] = (exact | in_cells(pinned, v.shape))[None]
        passes = Passes(self.program, source, roles.n)
        self._draw_from_priors(passes, unit)
        return passes, unit

    def _continuous(self) -> list[Variable]:
        """The units' continuous sample sites."""
        return [v for v in self.roles.sites if v.kind == "sample" and not v.discrete]

    def from_noise(
        self,
        passes: Passes,
        unit: Mapping[Hashable, Tensor],
        shared: Mapping[str, Tensor],
        noise: Mapping[str, Tensor],
    ) -> Arrays:
        """What these sites' mechanisms make of some normal scores, in their unknown cells."""
        inputs, variables = dict(unit), self.program.variables
        for name, scores in noise.items():
            inputs[Key("free", name)] = scores
            inputs[Key("is_free", name)] = ~self.roles.exact[name][passes.source][None]
        behind = (k for k in self.program.ancestors(noise) if variables[k].kind == "deterministic")
        request = Request(self.params, [*noise, *behind], scored=False, values=noise, forward=noise)
        return passes(request, inputs, dict(shared.items()))

    def _draw_from_priors(self, passes: Passes, unit: dict[Hashable, Tensor]) -> None:
        """Put half of the unknown continuous cells on their own scale, out to its far tails."""
        unknown = (v for v in self._continuous() if self.roles.hidden[v.name].any())
        scalar = [v.name for v in unknown if v.elementwise and not v.noise_problem]
        if scalar:
            noise = {name: (2.5 * torch.randn(unit[name].shape)).clamp(-7, 7) for name in scalar}
            drawn = self.from_noise(passes, unit, self.shared, noise)
            for name in scalar:
                chosen = drawn[name].isfinite() & (torch.rand(drawn[name].shape) < 0.5)
                unit[name] = torch.where(chosen, drawn[name], unit[name])

    def equation(self, y: Variable, rows: Tensor) -> EquationForm:
        """`y` as a function of its unknowns, in these rows."""
        given, partly_given = [], []
        for v in (v for v in self.roles.sites if v.kind == "deterministic"):
            pinned = in_cells(self.pinned.get(v.name, torch.zeros_like(rows)), v.shape)
            cells = (self.roles.exact[v.name] | pinned)[rows]
            if cells.all():
                given.append(v.name)
            elif cells.any():
                partly_given.append(v.name)
        return EquationForm(self.program, y, given, partly_given)

    def _response(self, y: Variable, rows: Tensor) -> ProvenForm:
        """The form of `y` in all the continuous unknowns together."""
        exact, variables = self.roles.exact, self.program.variables
        unknown = [v.name for v in self._continuous() if not exact[v.name][rows].all()]
        unknown += [k for k in self.shared if not variables[k].discrete]
        return self.equation(y, rows).form_in([*unknown, *self.params])

    def takes_few_values(self, y: Variable, rows: Tensor) -> bool:
        """Whether `y` only jumps between values as the unknowns move, which can be listed."""
        response = self._response(y, rows)
        if response.form is Form.UNKNOWN:  # `RowLikelihood.check` then refuses any that was missed
            return not self.is_continuous(y, rows)
        return response.only_jumps

    def run(
        self,
        passes: Passes,
        unit: Mapping[Hashable, Tensor],
        names: Collection[str],
        shared: Mapping[str, Tensor] | None = None,
        params: Mapping[str, Tensor] | None = None,
        comparisons: bool = False,
        kinks: bool = False,
    ) -> Arrays:
        variables = self.program.variables
        active = [k for k in self.program.ancestors(names) if variables[k].kind == "deterministic"]
        request = Request(
            params or self.params,
            active,
            scored=False,
            computed=names,
            comparisons=comparisons,
            kinks=kinks,
        )
        return passes(request, unit, dict(shared or self.shared))  # type: ignore[arg-type]

    def is_continuous(self, y: Variable, rows: Tensor) -> bool:
        """Whether `y` moves smoothly with anything that is unknown."""
        if self._response(y, rows).only_jumps:
            return False
        passes, unit, _ = self.table(rows)
        leaves = []

        def watch(value: Tensor, cells: Tensor | bool = True) -> Tensor:
            leaves.append(value.detach().clone().requires_grad_())
            return torch.where(torch.as_tensor(cells), leaves[-1], value)

        with torch.enable_grad():
            for v in self._continuous():
                unit[v.name] = watch(unit[v.name], ~self.roles.exact[v.name][passes.source])
            fixed = {
                k
                for k in self.shared
                if k in self.roles.evidence.values or self.program.variables[k].discrete
            }
            shared = {k: a if k in fixed else watch(a) for k, a in self.shared.items()}
            params = {
                k: watch(a) if self.roles.learn == "all" else a for k, a in self.params.items()
            }
            value = self.run(passes, unit, [y.name], shared, params)[Key("computed", y.name)]
            if not value.requires_grad:
                return False
            slopes = torch.autograd.grad(
                (value * torch.rand(value.shape)).sum(), leaves, materialize_grads=True
            )
        return any((slope.nan_to_num() != 0).any() for slope in slopes)

    def plateau_cells(self, y: Variable, unknowns: Collection[str]) -> Tensor:
        """The observed cells of `y` that lie on a limit, at which it stays as an unknown runs off.

        Such a limit must be a number or data. If it moved with a parameter, the value would have
        no density.
        """
        roles, exact = self.roles, self.roles.exact[y.name]
        on_plateau = torch.zeros_like(exact)
        candidates = [v for v in self._continuous() if v.name in unknowns and v.shape == y.shape]
        if self.program.branched or self._response(y, in_rows(exact)).form is Form.AFFINE:
            return on_plateau
        passes, unit = self._table_of(torch.arange(roles.n))
        seen = unit[y.name]
        for u in candidates:
            for end in limits(u.support):
                far = end.clamp(-_FAR, _FAR).expand(unit[u.name].shape)
                moved = torch.where(roles.hidden[u.name], far, unit[u.name])
                limit = self.run(passes, unit | {u.name: moved}, [y.name])[Key("computed", y.name)]
                candidate = exact & roles.hidden[u.name] & (limit == limit[0]).all(0)
                gap = (limit[0] - seen[0]).abs()
                is_at_limit = candidate & (gap <= (1e-6 * seen[0].abs()).clamp(max=0.25))
                if not is_at_limit.any():
                    self._refuse_rounded_limit(
                        y, seen[0], torch.where(candidate, limit[0], torch.nan)
                    )
                on_plateau |= is_at_limit
        return on_plateau

    def _refuse_rounded_limit(self, y: Variable, seen: Tensor, limit: Tensor) -> None:
        """Clipped readings that were then rounded would pass for exact ones, or be impossible."""
        is_rounded = torch.stack([limit.round(decimals=d) == seen for d in range(7)]).any(0)
        if is_rounded.sum() > 1:
            raise DataError(
                f"{y.name!r} is {float(seen[is_rounded][0]):g} "
                f"{self.roles.evidence.units.where(is_rounded)}, which is its limit "
                f"{float(limit[is_rounded][0]):.9g} after rounding. If those readings were "
                "clipped, give the model the limit as the table has it. If not, give them as "
                "intervals."
            )

    def find_domains(self, wanted: Mapping[str, Tensor]) -> None:
        """Pin those of the `wanted` deterministic sites that take only a few values."""
        self.pinned = {**self.pinned, **wanted}
        for _ in range(len(wanted) + 20):
            if not self.pinned:
                return
            names, grown = list(self.pinned), False
            passes, unit, _ = self.table(torch.stack(list(self.pinned.values())).any(0), many=True)
            for v in self._continuous():
                if not v.support.event_dim:  # far out too, where rare classes are
                    wide = biject_to(v.support)(torch.randn(unit[v.name].shape) * 6)
                    far = ~self.roles.exact[v.name][passes.source] & (torch.rand(wide.shape) < 0.3)
                    unit[v.name] = torch.where(far, wide, unit[v.name])
            results = self.run(passes, unit, names)
            for name in names:
                before = self.domains.get(name, torch.empty(0))
                after = torch.cat([before, results[Key("computed", name)].flatten()]).unique()
                if len(after) <= 2 and ((after == 0) | (after == 1)).all():
                    after = torch.tensor([0.0, 1.0])
                grown |= len(after) > len(before)
                self.domains[name] = after
                if len(after) > _MAX_VALUES or not after.isfinite().all():
                    del self.domains[name], self.pinned[name]
            if not grown:
                return

    def inverse(self, y: Variable, u: Variable, cells: Tensor, by: By) -> Inverse:
        """How to find the values of `u` that fit the evidence on these cells of `y`."""
        rows = in_rows(cells)
        if u.shape != y.shape and (u.shape or by != "comparison"):
            return Inverse(problem=f"it does not have the shape of {u.name!r}")
        if by == "comparison" and self.program.branched:
            return Inverse(problem="Python branches inside the model")
        equation = self.equation(y, rows)
        response = equation.form_in([u.name])
        no_thresholds = Inverse(
            problem=f"it does not come from comparing {u.name!r} with thresholds"
        )
        if by == "comparison" and response.form is Form.STEPWISE:
            return no_thresholds
        form = response.compared if response.form is Form.THRESHOLD else response.form
        is_proven = form <= Form.MONOTONE

        curves = _Curves(self, y, u, rows, fine=not (is_proven or self.program.branched))
        if by == "comparison":
            readouts, lines = curves.thresholds(kinks=False)
            if not lines or not _explained(curves.values, lines):
                return no_thresholds
            first_readout = lines[0]
        elif by == "plateau":
            readouts, bends = curves.thresholds(kinks=True)
            if not bends or not _monotone(bends, together=False):
                return Inverse(
                    problem=f"it levels off in {u.name!r} without a `clamp` to say where"
                )
            lines, first_readout = [curves.values], bends[0]
        elif by == "value" and form is not Form.AFFINE and curves.has_unknown_limit():
            return Inverse(
                problem=f"{u.name!r} is clipped at a limit that is itself unknown, so that either "
                "may have given the value"
            )
        elif problem := curves.flatness(cells if by == "value" else torch.zeros_like(cells)):
            return Inverse(problem=problem)
        else:
            readouts = [Readout(by, y.name, i) for i in range(2 if by == "bound" else 1)]
            lines, first_readout = [curves.values], curves.values
        if not is_proven:
            close_ups = [] if by == "comparison" else curves.close_ups(at_evidence=by == "value")
            if not _monotone([*lines, *close_ups], together=by != "comparison"):
                return Inverse(problem=f"it is not monotone in {u.name!r}")
        if u.example.numel() > 1:
            is_elementwise = equation.is_elementwise_in(u)
            if not (curves.is_elementwise() if is_elementwise is None else is_elementwise):
                return Inverse(
                    problem=f"its elements each depend on several elements of {u.name!r}"
                )
        if form is not Form.CONSTANT and not curves.has_true_slopes(readouts):
            return Inverse(problem=f"its slope in {u.name!r} is lost, as by `detach` or `no_grad`")
        rising = bool((first_readout.diff(dim=0).nan_to_num().sign().sum()) >= 0)
        return Inverse(tuple(readouts), form is Form.AFFINE, rising, scale=curves.scale)

    def spills(self, u: Variable, sites: Collection[str]) -> bool:
        """Whether one unit's `u` reaches these sites in other units."""
        if not self.program.rows.interfere:
            return False
        everyone = torch.ones(self.roles.n, dtype=torch.bool)
        equations = (self.equation(self.program.variables[name], everyone) for name in sites)
        by_rules = [equation.is_rowwise_in(u) for equation in equations]
        if None not in by_rules:
            return not all(by_rules)
        passes, unit, _ = self.table(everyone)
        kept = torch.rand(unit[u.name].shape[:2]) < 0.5
        moved = torch.where(padded(kept, 2 + len(u.shape)), unit[u.name], spread_out(u, kept.shape))
        before, after = (self.run(passes, unit | {u.name: x}, sites) for x in (unit[u.name], moved))
        return not all(torch.allclose(before[key][kept], after[key][kept]) for key in before)


class _Curves:
    """A site `y`, and the comparisons on the way to it, along a grid of one unknown `u`.

    Arrays are over (grid, draws or 1, rows or 1, ...).
    """

    def __init__(
        self, probe: EquationProbe, y: Variable, u: Variable, rows: Tensor, fine: bool
    ) -> None:
        self.probe, self.y, self.u = probe, y, u
        self.passes, self.unit, self.wanted_rows = probe.table(rows)
        self.scale = 1.0
        self.grid = self._grid(_FINE_GRID if fine else _GRID)
        self.results = self._at(self.grid)
        self.values = self.results[Key("computed", y.name)][:, :, self.wanted_rows]

    def _repeated(self, times: int) -> tuple[dict[Hashable, Tensor], dict[str, Tensor]]:
        draws = torch.arange(len(self.unit[self.u.name])).repeat(times)
        unit = {k: cut(a, draws) for k, a in self.unit.items()}
        return unit, {k: cut(a, draws) for k, a in self.probe.shared.items()}

    def _grid(self, scores: Tensor) -> Tensor:
        """Quantiles of each cell's prior, and values around zero for evidence far from it."""
        u, size = self.u, self.unit[self.u.name].shape
        unbounded = all(end.isinf() for end in limits(u.support))
        far = torch.tensor([13.0, 41.0, 170.0, 1300.0, 31000.0] if unbounded else [11.0, 14.0])
        fixed = biject_to(u.support)(torch.cat([-far.flip(0), _GRID, far]))
        fixed = padded(fixed, 1 + len(size)).expand(len(fixed), *size)
        if u.noise_problem:
            return fixed
        noise = padded(scores, 1 + len(size)).expand(len(scores), *size).flatten(0, 1)
        drawn = self.probe.from_noise(self.passes, *self._repeated(len(scores)), {u.name: noise})
        quantiles = drawn[u.name].unflatten(0, (len(scores), -1))
        sds = (quantiles[-1] - quantiles[0]) / (scores[-1] - scores[0])
        if unbounded and (sds > 0).any() and (narrowest := float(sds[sds > 0].min())) < _NARROW:
            self.scale = narrowest
        quantiles = torch.where(quantiles.isfinite(), quantiles, fixed[:1])
        return torch.cat([fixed, quantiles]).sort(0).values

    def _at(self, values: Tensor, kinks: bool = False) -> Arrays:
        unit, shared = self._repeated(len(values))
        size = self.unit[self.u.name].shape
        unit[self.u.name] = values.expand(len(values), *size).flatten(0, 1)
        comparisons = not self.probe.program.branched
        results = self.probe.run(self.passes, unit, [self.y.name], shared, None, comparisons, kinks)
        return {k: a.unflatten(0, (len(values), -1)) for k, a in results.items()}

    def thresholds(self, kinks: bool) -> tuple[list[Readout], list[Tensor]]:
        """The comparisons, and any `kinks`, that follow `u`, with the gap between their sides."""
        readouts, lines = [], []
        results = self._at(self.grid, kinks=True) if kinks else self.results
        for key in (k for k in results if isinstance(k, Key) and k.what == "comparison"):
            line = results[key][:, :, self.wanted_rows]
            parts = [line] if self.u.shape else line.reshape(*line.shape[:3], -1).unbind(-1)
            for element, part in enumerate(parts):
                if (part != part[0]).any() and part.shape[3:] == self.u.shape:
                    readouts.append(Readout("comparison", key.name, key.i, element))
                    lines.append(part)
        return readouts, lines

    def has_unknown_limit(self) -> bool:
        """Whether `y` bends in `u`, and levels off at a value that other unknowns decide."""
        for last, before_last in (
            (self.values[0], self.values[1]),
            (self.values[-1], self.values[-2]),
        ):
            is_level = ((last == before_last) & last.isfinite()).all(0)
            if (is_level & (last != last[0]).any(0)).any():
                return bool(self.thresholds(kinks=True)[0])
        return False

    def flatness(self, exact: Tensor) -> str:
        """Why `y` says nothing of `u`, or its `exact` cells do not pin `u` down, if that is so."""
        roles, name, rows = self.probe.roles, self.u.name, self.wanted_rows
        if (self.values == self.values[0]).all():
            return f"it does not change with {name!r}"
        source, grid = self.passes.source[rows], self.grid[:, :, rows]
        fits = (self.values == self.unit[self.y.name][:, rows]) & exact[source]
        low = torch.where(fits, grid, torch.inf).amin(0)
        high = torch.where(fits, grid, -torch.inf).amax(0)
        flat = high - low > 1e-9 * (low.abs() + high.abs())
        if flat.any():
            affected = torch.zeros(roles.n, dtype=torch.bool)
            affected[source] = flat.transpose(0, 1).flatten(1).any(1)
            where = roles.evidence.units.where(affected)
            return f"a whole range of {name!r} gives its value {where}"
        return ""

    def close_ups(self, at_evidence: bool) -> Iterator[Tensor]:
        """`y` on ever finer grids around its root, and wherever it bends or jumps."""
        computed, coarse = Key("computed", self.y.name), self._at(self.grid, kinks=True)
        target = self.unit[self.y.name] if at_evidence else self.values.median(0).values.mean()
        for key in (k for k, a in coarse.items() if a.shape == self.grid.shape):
            points, results = self.grid, coarse
            for _ in range(6):
                side = (results[key] - (target if key == computed else 0)) > 0
                flips = side[1:] != side[:-1]
                if not flips.any():
                    break
                first, last = flips.double().argmax(0, keepdim=True), len(points) - 1
                low, high = (points.gather(0, (first + i).clamp(0, last)) for i in (-1, 2))
                points = low + (high - low) * padded(torch.linspace(0, 1, 40), points.dim())
                results = self._at(points, kinks=True)
                yield results[computed][:, :, self.wanted_rows]

    def has_true_slopes(self, readouts: list[Readout]) -> bool:
        """Whether autograd, which the solver uses, agrees with differences where `y` is smooth."""
        some = torch.arange(1, 8) * (len(self.grid) // 8)
        at = self.grid[some]
        gaps = torch.minimum(self.grid[some + 1] - at, at - self.grid[some - 1])
        step = 1e-4 * gaps + 1e-8 * at.abs()
        keys = {
            Key("comparison", r.name, r.i) if r.what == "comparison" else Key("computed", r.name)
            for r in readouts
        }
        for key in keys:
            with torch.enable_grad():
                leaf = at.clone().requires_grad_()
                here, up, down = (
                    self._by_cell(self._at(u, key.name == KINK)[key])
                    for u in (leaf, at + step, at - step)
                )
                if not here.requires_grad:
                    return False
                (slope,) = torch.autograd.grad(here.sum(), leaf, materialize_grads=True)
            rise, fall = (up - here) / step, (here - down) / step
            is_smooth = (rise - fall).abs() < 1e-3 * rise.abs()
            is_resolved = (up - down).abs() > 1e-9 * here.abs()
            is_wrong = (slope - rise).abs() > 1e-2 * rise.abs()
            if (is_smooth & is_resolved & is_wrong)[:, :, self.wanted_rows].any():
                return False
        return True

    def _by_cell(self, line: Tensor) -> Tensor:
        """Summed over any elements that one cell of `u` has several of."""
        return line if self.u.shape else line.reshape(*line.shape[:3], -1).sum(3)

    def is_elementwise(self) -> bool:
        """Whether moving some elements of `u` leaves the other elements of `y` as they were."""
        mixed = torch.rand(self.u.shape).argsort(-1) % 2 == 0
        low, high = len(self.grid) // 3, -len(self.grid) // 3
        moved = self._at(torch.where(mixed, self.grid[low], self.grid[high])[None])
        crossed = moved[Key("computed", self.y.name)][0][:, self.wanted_rows]
        return torch.allclose(crossed, torch.where(mixed, self.values[low], self.values[high]))


def _monotone(curves: list[Tensor], together: bool) -> bool:
    """Whether each curve goes one way; if `together`, the same way."""
    ways = []
    for curve in curves:
        steps, slack = curve.diff(dim=0), 1e-12 * curve[1:].abs()
        ways.append(torch.stack([(steps > slack).any(0), (steps < -slack).any(0)]))
    ways = [torch.stack(ways).any(0)] if together else ways
    return not any(way.all(0).any() for way in ways)


def _explained(values: Tensor, curves: list[Tensor]) -> bool:
    """Whether a site changes only where one of the comparisons does."""
    flips = torch.stack([curve.sign().diff(dim=0) != 0 for curve in curves]).any(0)
    changes = values.diff(dim=0) != 0
    changes = changes.reshape(*flips.shape, -1).any(-1)
    return not (changes & ~flips).any()
