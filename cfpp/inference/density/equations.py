"""Solving a structural equation `y = f(u, ...)` for its own noise `u`.

An observed continuous `y` gives one value of `u`, and a Jacobian. An interval, or a `y` made by
comparisons, gives cuts in the range of `u`, between which the evidence holds or does not.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.distributions import biject_to

from cfpp.compiling.tracing import repeat
from cfpp.inference.density.terms import KINK, NEVER, Key, Passes, Request, matches
from cfpp.noise.families import limits
from cfpp.runtime.tiles import Arrays
from cfpp.structure.variables import Variable

_MAX_ROUNDS = 300
_CLOSE = 1e-7  # of a Newton step; one more step is taken after it, which squares the error
_RESIDUAL = 1e-6  # by which a root may miss, as a share of the sizes in its equation
# How evidence on a site tells of its unknown. On a "plateau", as of a reading that is clipped at a
# limit, a whole range of the unknown gives the same value.
By = Literal["value", "bound", "comparison", "plateau"]


class Readout(NamedTuple):
    """A quantity that is zero at a root: a site less its value or a bound, or a comparison."""

    what: Literal["value", "bound", "comparison"]
    name: str = ""
    i: int = 0  # which bound, or which comparison
    element: int = 0

    def __call__(self, u: Variable, results: Arrays, unit: Mapping[Hashable, Tensor]) -> Tensor:
        if self.what == "comparison":
            difference = results[Key("comparison", self.name, self.i)]
            if u.shape:
                return difference
            return difference.reshape(*difference.shape[:2], -1)[..., self.element]
        wanted = (
            unit[self.name] if self.what == "value" else unit[Key("bounds", self.name)][..., self.i]
        )
        # An infinite bound cuts nothing off, so any root will do for it.
        return results[Key("computed", self.name)] - wanted.nan_to_num(0.0, 0.0, 0.0)


@dataclass(frozen=True, eq=False)
class Link:
    """Cells of `u` that are determined, or confined, by the evidence on `sites`."""

    u: Variable
    sites: tuple[str, ...]
    cells: Tensor
    readouts: tuple[Readout, ...]
    affine: bool
    rising: bool  # which way to look where the slope is zero
    stage: int = 0
    scale: float = 1.0  # the unit in which the search measures `u`, if its prior is narrow

    @property
    def solves(self) -> bool:
        return self.readouts[0].what == "value"


ByLink = Mapping[Link, Tensor]


def _travel_limit(link: Link) -> float:
    """How far the search's coordinate for `u` can go before its value stops changing."""
    finite_ends = sum(bool(end.isfinite().all()) for end in limits(link.u.support))
    # The map to the support is the identity, `exp` or a sigmoid. In float64, `exp` overflows a
    # little past 700, and a sigmoid rounds to 1 a little past 36.
    limit_by_finite_ends = {0: 1e15 / link.scale, 1: 700.0, 2: 36.0}
    return limit_by_finite_ends[finite_ends]


class _Bracket(NamedTuple):
    """Where a search for roots stands, and the bounds that it has found on each."""

    at: Tensor
    low: Tensor
    high: Tensor

    def advanced(self, step: Tensor, far: float) -> tuple["_Bracket", Tensor]:
        """After a Newton step, and whether any root moved.

        A step says on which side the root lies, so it also tightens the bracket, and bisection
        takes over wherever Newton's method would leave it.
        """
        at, step = self.at, step.nan_to_num(0.0)
        low, high = torch.where(step < 0, at, self.low), torch.where(step > 0, at, self.high)
        stride = 2 + at.abs()
        new = (at - step.clamp(-stride, stride)).clamp(-far, far)
        new = torch.where((new <= low) | (new >= high), low / 2 + high / 2, new).clamp(-far, far)
        is_moving = (step.abs() > _CLOSE * stride) & ((new - at).abs() > 1e-14 * stride)
        return _Bracket(torch.where(is_moving, new, at), low, high), is_moving.any()


def _newton(steps_at: Callable[[ByLink], ByLink], starts: ByLink) -> ByLink:
    """Move from the `starts` until the steps are too small to matter."""
    links, travel = list(starts), {link: _travel_limit(link) for link in starts}

    def brackets(arrays: Sequence[Tensor]) -> dict[Link, _Bracket]:
        return {link: _Bracket(*arrays[3 * i : 3 * i + 3]) for i, link in enumerate(links)}

    def one_round(rounds: Tensor, *arrays: Tensor) -> list[Tensor]:
        now, following, has_moved = brackets(arrays), list[Tensor](), torch.tensor(False)
        steps = steps_at({link: now[link].at for link in links})
        for link in links:
            bracket, moved = now[link].advanced(steps[link], travel[link])
            following += bracket
            has_moved = has_moved | moved
        return [rounds + 1, *following, has_moved & (rounds < _MAX_ROUNDS)]

    first = [a for at in starts.values() for a in _Bracket(at, at - torch.inf, at + torch.inf)]
    _, *last = repeat(one_round, [torch.zeros(()), *first])
    return {link: bracket.at for link, bracket in brackets(last).items()}


class Equations:
    """Fills in the linked cells of `unit`, stage by stage, keeping gradients in everything else."""

    def __init__(
        self,
        links: Sequence[Link],
        passes: Passes,
        request: Request,
        unit: dict[Hashable, Tensor],
        shared: Mapping[Hashable, Tensor],
    ) -> None:
        self.links = links
        self.passes = passes
        self.request = request
        self.unit = unit
        self.shared = shared
        self.cells = {link: link.cells[passes.source] for link in links}
        self.draws = max(len(a) for a in (*unit.values(), *shared.values()))
        self.jacobians: dict[str, Tensor] = {}
        self._graph = torch.is_grad_enabled()

    def _run(self, candidates: Mapping[Link, Tensor]) -> Arrays:
        unit = dict(self.unit)
        for link, candidate in candidates.items():
            unit[link.u.name] = torch.where(self.cells[link], candidate, unit[link.u.name])
        request = Request(
            self.request.params,
            self.request.active,
            scored=False,
            scores=self.request.scores,
            computed={name for link in candidates for name in link.sites},
            comparisons=any(link.readouts[0].what == "comparison" for link in candidates),
            kinks=any(readout.name == KINK for link in candidates for readout in link.readouts),
        )
        return self.passes(request, unit, self.shared)

    def _slopes(
        self, candidates: Mapping[Link, Tensor], j: int, graph: bool
    ) -> dict[Link, tuple[Tensor, Tensor]]:
        """Each link's `j`th readout and its derivative in `u`. One pass serves all the links."""
        with torch.enable_grad():
            at = {
                k: t if t.requires_grad else t.clone().requires_grad_()
                for k, t in candidates.items()
            }
            results = self._run(at)
            misses = [
                torch.where(self.cells[k], k.readouts[j](k.u, results, self.unit), 0.0) for k in at
            ]
            total = torch.stack([miss.sum() for miss in misses]).sum()
            slopes = torch.autograd.grad(
                total, list(at.values()), create_graph=graph, materialize_grads=True
            )
        return {
            k: (m if graph else m.detach(), s) for k, m, s in zip(at, misses, slopes, strict=True)
        }

    def _step(
        self, starts: ByLink, j: int, graph: bool
    ) -> tuple[ByLink, dict[Link, tuple[Tensor, Tensor]]]:
        """One step of Newton's method, from coordinates that are unconstrained and scaled.

        It gives the steps in those coordinates; and each link's root, with the slope where the step
        began. That slope is NaN where the root is still far off.
        """
        candidates = {k: biject_to(k.u.support)(k.scale * s) for k, s in starts.items()}
        steps, solutions = {}, {}
        for link, (miss, slope) in self._slopes(candidates, j, graph).items():
            s, u = starts[link], candidates[link]
            flat = (slope == 0) | ~slope.isfinite() | ~miss.isfinite()
            step = torch.where(flat, 0.0, miss) / torch.where(flat, 1.0, slope)
            lost = flat
            if not link.affine:
                stretch = link.scale * biject_to(link.u.support).log_abs_det_jacobian(s, u).exp()
                # Where the slope says nothing, take the longest step in the direction of the root.
                blind = (miss.sign() * (1 if link.rising else -1)).nan_to_num(1.0) * 1e300
                blind = torch.where(miss.isnan(), s.sign() * 1e300, blind)
                steps[link] = torch.where(flat, blind, step / stretch).detach()
                lost = flat | (steps[link].abs() > 100 * _CLOSE * (2 + s.abs()))
            root = u - torch.where(lost, 0.0, step)
            solutions[link] = root, torch.where(lost, torch.nan, slope)
        return steps, solutions

    def _roots(self, links: Sequence[Link], j: int) -> dict[Link, tuple[Tensor, Tensor]]:
        """Each link's root and slope. Only the last step has a gradient, which is all it needs."""
        starts = {link: torch.zeros(self.draws, *self.cells[link].shape) for link in links}
        if curved := {link: start for link, start in starts.items() if not link.affine}:
            starts |= _newton(lambda at: self._step({**starts, **at}, j, False)[0], curved)
        return self._step(starts, j, self._graph)[1]

    def solve(self) -> None:
        for stage in sorted({link.stage for link in self.links}):
            links = [link for link in self.links if link.stage == stage]
            rounds = [
                self._roots([k for k in links if j < len(k.readouts)], j)
                for j in range(max(len(link.readouts) for link in links))
            ]
            self._place({k: solution for k, solution in rounds[0].items() if k.solves})
            self._cut({k: [r[k][0] for r in rounds if k in r] for k in links if not k.solves})

    def _place(self, solved: Mapping[Link, tuple[Tensor, Tensor]]) -> None:
        # A sampler's steps trust the proof that an equation is affine. Its draws, and all else,
        # are put back into the equation.
        checked = {k: root for k, (root, _) in solved.items() if not (k.affine and self._graph)}
        at_root = self._slopes(checked, 0, self._graph) if checked else {}
        for link, (root, slope) in solved.items():
            cells, name, (site,) = self.cells[link], link.u.name, link.sites
            is_solved = cells & ~slope.isnan()
            if link in at_root:
                residual, slope = at_root[link]
                size = self.unit[site].abs() + slope.abs() * (root.abs() + link.scale)
                is_solved = is_solved & (residual.abs() <= _RESIDUAL * size)
            slope = torch.where(is_solved, slope, 1.0)
            term = torch.where(is_solved | ~cells, -slope.abs().log(), NEVER)
            by_row = term.reshape(*term.shape[:2], -1).sum(2)
            self.jacobians[site] = self.jacobians.get(site, 0) + by_row
            self.unit[name] = torch.where(is_solved, root, self.unit[name])

    def _cut(self, cuts: Mapping[Link, list[Tensor]]) -> None:
        edges = {link: segments(link.u, roots) for link, roots in cuts.items()}
        for link in cuts:  # an interval on the unknown itself narrows every segment
            if (bounds := self.unit.get(Key("bounds", link.u.name))) is not None:
                low, high = bounds.split(1, -1)
                edges[link] = torch.fmin(torch.fmax(edges[link], low), high)
        inside: dict[Link, list[Tensor]] = {link: [] for link in cuts}
        for j in range(max((len(roots) + 1 for roots in cuts.values()), default=0)):
            middles = {
                k: middle(e[..., j], e[..., j + 1]) for k, e in edges.items() if j <= len(cuts[k])
            }
            with torch.no_grad():
                results = self._run(middles)
            for link in middles:
                holds = [
                    matches(
                        results[Key("computed", y)], self.unit[y], self.unit.get(Key("bounds", y))
                    )
                    for y in link.sites
                ]
                holds = [h if link.u.shape else h.reshape(*h.shape[:2], -1).all(2) for h in holds]
                inside[link].append(torch.stack(holds).all(0))
        for link in cuts:
            name = link.u.name
            i = sum(isinstance(k, Key) and k[:2] == ("cut", name) for k in self.unit)
            self.unit[Key("cut", name, i)] = self.cells[link][None]
            self.unit[Key("edges", name, i)] = edges[link]
            self.unit[Key("inside", name, i)] = torch.stack(inside[link], -1)


def segments(u: Variable, roots: Sequence[Tensor]) -> Tensor:
    """The ends of the support of `u` with the cuts between them, in order along a last axis."""
    low, high = (float(end) for end in limits(u.support))
    cuts = torch.stack(list(roots), -1).clamp(low, high)
    cuts = cuts.sort(-1).values if len(roots) > 1 else cuts
    return torch.cat(
        [torch.full_like(cuts[..., :1], low), cuts, torch.full_like(cuts[..., :1], high)], -1
    )


def middle(low: Tensor, high: Tensor) -> Tensor:
    low, high = low.detach(), high.detach()
    below, above = high - 1 - high.abs() * 1e-3, low + 1 + low.abs() * 1e-3
    return torch.where(low.isinf(), below, torch.where(high.isinf(), above, low / 2 + high / 2))
