"""The log density of each row's evidence, with everything that can be summed or solved done so."""

import copy
from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cfpp.errors import DataError, ModelError
from cfpp.inference.density import blocks
from cfpp.inference.density.elimination import Scope
from cfpp.inference.density.equations import Equations
from cfpp.inference.density.roles import in_rows
from cfpp.inference.density.terms import NEVER, Input, Key, Passes, Request
from cfpp.inference.density.unknowns import Unknowns
from cfpp.runtime.tiles import Arrays
from cfpp.structure.evidence import IMPOSSIBLE

Values = Mapping[str, Tensor]
# From a purpose, rows and a shape, to uniform numbers over (draws, rows, *shape).
Uniform = Callable[[str, Tensor, tuple[int, ...]], Tensor]


_LOG_ROOT_2_PI = 0.9189385332046727


@dataclass(frozen=True)
class State:
    """A batch of parameter values. Every array has draws, or 1, on its first axis."""

    shared: Mapping[Any, Tensor]  # by name, or unconstrained under `Key("free", name)`
    params: Values
    free: Values  # unconstrained, over (draws, the likelihood's rows, ...)
    lags: Values = field(default_factory=dict)  # those that are made from unknowns, likewise


@dataclass(frozen=True)
class Evaluation:
    """The log density at a batch of states, by row and by site."""

    rows: Tensor  # (draws, distinct rows)
    shared: Tensor  # (draws,)
    terms: Values  # each site's, over (draws, rows with their repeats) or (draws,)
    results: Arrays  # all that the pass gave
    tables: list[Any]  # for each block, what is needed to draw from it

    def cumulative_tables(self) -> list[Any]:
        return [
            [(v, others, table.softmax(-1).cumsum(-1)[..., :-1]) for v, others, table in steps]
            for steps in self.tables
        ]


class RowLikelihood:
    """For some rows of the evidence. `merge` evaluates identical rows with no free cell once.

    With `scores`, over (1, rows, ...), the free cells are what their mechanisms make of those
    normal scores, and a state gives none. Their own density is then left out.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        rows: Tensor | None = None,
        merge: bool = True,
        scores: Values | None = None,
    ) -> None:
        self._by_scores = scores is not None
        self.unknowns, self.program, roles = unknowns, unknowns.program, unknowns.roles
        self.rows = rows = torch.arange(roles.n) if rows is None else rows
        self.first = self.kind = torch.arange(len(rows))
        if merge and self.program.rows.can_split(v.name for v in roles.shared):
            evidence, variables = unknowns.evidence, self.program.variables
            seen = [a[rows] for k, a in evidence.values.items() if variables[k].per_unit]
            # A row with a free cell or a hidden lag is never merged, so it gets its own number.
            masks = [in_rows(mask[rows]) for mask in unknowns.free.values()]
            if evidence.timeline:
                masks += [mask[rows] for mask in evidence.timeline.hidden_lags.values()]
            kept_apart = [torch.where(mask, self.kind + 1, 0) for mask in masks]
            bounds = [a[rows] for a in evidence.bounds.values()]
            self.first, self.kind = blocks.patterns([*seen, *bounds, *kept_apart], len(rows))
        self.blocks = blocks.lay_out(unknowns, rows[self.first])
        self._repeats = torch.cat([b.rows.repeat_interleave(b.width) for b in self.blocks])
        self._back = torch.cat([b.rows for b in self.blocks]).argsort()
        self.active = [
            v.name for v in (*roles.sites, *roles.shared) if roles.relevant[v.name].any()
        ]
        self.passes = Passes(self.program, rows[self.first[self._repeats]], roles.n)
        summed = {}
        for name in unknowns.summed:
            shape = self.program.variables[name].shape
            blank = torch.full((1, 1, *shape), torch.nan, dtype=torch.float64)
            parts = (
                b.values.get(name, blank).expand(len(b.rows), b.width, *shape) for b in self.blocks
            )
            summed[name] = torch.cat([part.flatten(0, 1) for part in parts])[None]
        self._summed, self._unit = summed, self._arrays(self.passes.source, summed)
        for name, of_rows in (scores or {}).items():
            self._unit[Key("free", name)] = of_rows[:, self.first[self._repeats]]
        self._group_weights: dict[Hashable, Tensor] = {
            Key("group_weights", v.name): weights[None]
            for v in roles.shared
            if (weights := unknowns.evidence.group_weights(self.program, v)) is not None
        }
        self._once = Passes(self.program, rows, roles.n)

    @property
    def width(self) -> int:
        """About how many numbers one draw takes at a site."""
        return len(self._repeats) * self.program.width

    def cells(self, rows: Tensor) -> dict[Hashable, Tensor]:
        """The inputs that hold data, for other rows that have the same cells unknown as these."""
        unit = self._arrays(rows[self.first[self._repeats]], self._summed)
        return {key: array for key, array in unit.items() if array.is_floating_point()}

    def with_cells(self, cells: Mapping[Hashable, Tensor]) -> "RowLikelihood":
        other = copy.copy(self)
        other._unit = {**self._unit, **cells}
        return other

    def _arrays(self, source: Tensor, summed: Values) -> dict[Hashable, Tensor]:
        """The inputs of a pass over these rows of the evidence."""
        unknowns, roles, evidence = self.unknowns, self.unknowns.roles, self.unknowns.evidence
        variables = self.program.variables
        unit: dict[Hashable, Tensor] = {
            k: a[source][None] for k, a in evidence.values.items() if variables[k].per_unit
        }

        def put(what: Input, name: str, cells: Tensor, unless: bool) -> None:
            """Pass a mask on, unless all its cells have the value that is assumed without it."""
            if (cells != unless).any():
                unit[Key(what, name)] = cells[None]

        # Masks are cut to these rows before they are combined. Temporary masks of a whole long
        # table, made for every minibatch, would fragment the heap by gigabytes.
        def of_rows(masks: Values, name: str) -> Tensor:
            if name in masks:
                return masks[name][source]
            return torch.zeros((len(source), *roles.exact[name].shape[1:]), dtype=torch.bool)

        for v in (v for v in roles.sites if v.kind != "factor"):
            name, exact = v.name, of_rows(roles.exact, v.name)
            value = unit.get(name, torch.tensor(torch.nan))
            value = torch.where(exact, value, summed[name]) if name in summed else value
            if v.kind == "sample" or name in self.active or name in unit:
                unit[name] = torch.where(value.isnan(), v.filler(len(source))[None], value)
            put("tested", name, of_rows(unknowns.tested, name), False)
            if name in evidence.bounds:
                unit[Key("bounds", name)] = evidence.bounds[name][source][None]
            if v.kind != "sample":
                put("given", name, exact | of_rows(unknowns.summed, name), False)
                continue
            free, bounded = of_rows(unknowns.free, name), of_rows(unknowns.bounded, name)
            cut = [k.cells[source] for k in unknowns.links if k.u is v and not k.solves]
            restricted = torch.stack([bounded, *cut]).any(0)
            uncounted = restricted | free if self._by_scores else restricted
            modelled = of_rows(roles.explained, name) | of_rows(roles.hidden, name)
            put("counted", name, modelled & ~uncounted, True)
            put("used", name, modelled | restricted, True)
            if name in unknowns.free:
                is_free = free & ~restricted if free.shape == restricted.shape else free
                put("is_free", name, is_free, False)
            if name in unknowns.bounded:
                unit[Key("cut", name)] = bounded[None]
                unit[Key("edges", name)] = unit[Key("bounds", name)].nan_to_num(
                    0, torch.inf, -torch.inf
                )
                unit[Key("inside", name)] = bounded[None, ..., None]
        return unit

    def _shared(self, state: State) -> dict[Hashable, Tensor]:
        values, variables = self.unknowns.evidence.values, self.program.variables
        seen: dict[Hashable, Tensor] = {
            k: a[None] for k, a in values.items() if not variables[k].per_unit
        }
        return seen | self._group_weights | dict(state.shared)

    def _inputs(self, state: State) -> dict[Hashable, Tensor]:
        """The arrays over rows for a pass, with those of a state."""
        places = self.first[self._repeats]
        are_moved = not torch.equal(places, torch.arange(len(self.rows)))
        of_state = {Key("free", name): a for name, a in state.free.items()} | dict(state.lags)
        return self._unit | {k: a[:, places] if are_moved else a for k, a in of_state.items()}

    def _run(
        self,
        passes: Passes,
        request: Request,
        unit: dict[Hashable, Tensor],
        state: State,
    ) -> tuple[Arrays, Equations]:
        shared = self._shared(state)
        links = [k for k in self.unknowns.links if k.cells[passes.source].any()]
        equations = Equations(links, passes, request, unit, shared)
        equations.solve()
        return passes(request, unit, shared), equations

    def __call__(
        self,
        state: State,
        values: tuple[str, ...] = (),
        ceiling: tuple[str, float] | None = None,
    ) -> Evaluation:
        """The log density of the evidence and the free coordinates together.

        `ceiling` names a summed site and a value, above which it is not summed.
        """
        unknowns, unit = self.unknowns, self._inputs(state)
        pinned = [k for k in unknowns.summed if self.program.variables[k].kind != "sample"]
        request = Request(
            state.params, self.active, values=values, computed=pinned, scores=self._by_scores
        )
        results, equations = self._run(self.passes, request, unit, state)
        terms = {k.name: a for k, a in results.items() if isinstance(k, Key) and k.what == "term"}
        for name, jacobian in equations.jacobians.items():
            terms[name] = terms[name] + jacobian if name in terms else jacobian
        if not self._by_scores:
            for name, cells in unknowns.confined.items():  # their coordinates are standard normal
                log_normal = -0.5 * unit[Key("free", name)] ** 2 - _LOG_ROOT_2_PI
                prior = torch.where(cells[self.passes.source], log_normal, 0.0)
                terms[name] = terms[name] + prior.reshape(*prior.shape[:2], -1).sum(2)
        if ceiling:
            name, top = ceiling
            over = in_rows((unit[name][0] > top) & unknowns.summed[name][self.passes.source])
            terms[name] = torch.where(over, NEVER, terms[name])
        by_row = {k: a for k, a in terms.items() if self.program.variables[k].per_unit}
        rows, tables = self._sum_out(by_row)
        shared = [a for k, a in terms.items() if k not in by_row] or [torch.zeros(1)]
        return Evaluation(rows, sum(shared[1:], shared[0]), terms, results, tables)

    def far_quantile(self, state: State, name: str) -> float:
        """A value that a summed count all but never passes, whatever its unknown parents are."""
        unit = self._inputs(state)
        request = Request(
            state.params, self.active, scored=False, far_quantiles=[name], scores=self._by_scores
        )
        far = self._run(self.passes, request, unit, state)[0][Key("far_quantile", name)]
        bounds = unit.get(Key("bounds", name))
        far = far if bounds is None else torch.fmin(far, bounds[..., 1])
        return float(far[:, self.unknowns.summed[name][self.passes.source]].max())

    def shared_values(self, state: State, names: tuple[str, ...]) -> dict[str, Tensor]:
        """Shared latents from their unconstrained coordinates, running no more than that takes."""
        behind = self.program.ancestors(names)
        if any(self.program.variables[name].per_unit for name in behind):
            results = self(state, values=names).results
        else:
            request = Request(state.params, behind & set(self.active), scored=False, values=names)
            results = self.passes(request, self._unit, self._shared(state))
        return {name: results[name] for name in names}

    def unit_values(self, state: State, names: Collection[str]) -> dict[str, Tensor]:
        """Some sites in rows that have nothing to sum over, given the shared latents by value."""
        needed = self.active if self.unknowns.links else self.program.ancestors(names)
        active = [k for k in self.active if k in needed and self.program.variables[k].per_unit]
        request = Request(state.params, active, scored=False, values=names)
        results = self._run(self.passes, request, self._inputs(state), state)[0]
        return {name: results[name][:, self._back[self.kind]] for name in names}

    def _sum_out(self, terms: Values) -> tuple[Tensor, list[Any]]:
        def total(parts: list[Tensor]) -> Tensor:
            return sum(parts[1:], parts[0]) if parts else torch.zeros(1, len(self._repeats))

        everything = total(list(terms.values()))
        if not self.unknowns.summed:
            return everything, []
        totals, tables, start = [], [], 0
        for block in self.blocks:
            of_block = slice(start, start + len(block.rows) * block.width)
            start = of_block.stop
            groups: dict[Scope, list[Tensor]] = {(0,): [everything]}
            if block.scopes is not None:
                groups = {scope: [] for scope in block.scopes.values()}
                for name, scope in block.scopes.items():
                    if name in terms:
                        groups[scope].append(terms[name])
            parts = {
                s: total(group)[:, of_block].unflatten(1, (-1, block.width))
                for s, group in groups.items()
            }
            summed, steps = block.scheme.eliminate(
                {s: torch.where(p > NEVER, p, NEVER) for s, p in parts.items()}
            )
            totals.append(summed)
            tables.append(steps)
        return torch.cat(totals, 1)[:, self._back], tables

    def tables(self, state: State) -> list[Any]:
        """For each block, the cumulative probabilities of its discrete unknowns."""
        if not self.unknowns.summed:
            return []
        evaluation = self(state)
        self.check(evaluation)
        return evaluation.cumulative_tables()

    def _draw_summed(
        self, tables: list[Any], uniform: Callable[[Tensor, int], Tensor]
    ) -> dict[str, Tensor]:
        """The discrete unknowns over (draws, rows, ...). `uniform(rows, i)` gives (draws, rows)."""
        drawn: dict[str, Tensor] = {}
        for block, steps in zip(self.blocks, tables, strict=False):
            place = torch.full((len(self.first),), -1).index_put(
                (block.rows,), torch.arange(len(block.rows))
            )
            units = (place[self.kind] >= 0).nonzero()[:, 0]
            rows = place[self.kind[units]]
            if not block.values:
                continue
            indices = block.scheme.draw(steps, rows, partial(uniform, self.rows[units]))
            if block.scopes is None:
                values = {name: table[rows, indices[0]] for name, table in block.values.items()}
            else:
                values = blocks.assign(
                    self.unknowns, block.cells, [indices[i] for i in range(len(block.cells))]
                )
            for name, value in values.items():
                if len(units) == len(self.rows):
                    drawn[name] = value
                    continue
                if name not in drawn:
                    drawn[name] = torch.full(
                        (len(value), len(self.rows), *value.shape[2:]),
                        torch.nan,
                        dtype=torch.float64,
                    )
                drawn[name][:, units] = value
        return drawn

    def draw(
        self,
        state: State,
        tables: list[Any],
        uniform: Uniform,
        checked: bool = True,
    ) -> dict[str, Tensor]:
        """Every hidden cell, from its conditional given the evidence and the free coordinates.

        If `checked`, a row that is impossible is an error.
        """
        unknowns, variables = self.unknowns, self.program.variables
        drawn = self._draw_summed(tables, lambda rows, i: uniform(f"sum {i}", rows, ()))
        cut = {*unknowns.bounded, *(k.u.name for k in unknowns.links if not k.solves)}
        wanted = {*cut, *unknowns.free, *(k.u.name for k in unknowns.links)}
        if not wanted:
            return drawn
        unit = self._arrays(self.rows, drawn)
        unit |= {Key("free", name): free for name, free in state.free.items()}
        unit.update(state.lags.items())
        for name in cut:
            fresh = torch.special.ndtri(uniform(f"within {name}", self.rows, variables[name].shape))
            if name in state.free:
                fresh = torch.where(unknowns.free[name][self.rows], state.free[name], fresh)
            unit[Key("free", name)] = fresh
        request = Request(state.params, self.active, scored=not unknowns.summed, values=wanted)
        results, equations = self._run(self._once, request, unit, state)
        terms = [(k.name, a) for k, a in results.items() if isinstance(k, Key) and k.what == "term"]
        if checked:
            for name, term in (*equations.jacobians.items(), *terms):
                if variables[name].per_unit and (bad := ~(term > NEVER / 2)).any():
                    raise self._impossible(name, self.rows[bad.any(0)])
        for name in wanted:
            drawn[name] = (
                torch.where(drawn[name].isnan(), results[name], drawn[name])
                if name in drawn
                else results[name]
            )
        return drawn

    def forward(self, state: State) -> dict[str, Tensor]:
        """Free coordinates drawn from their mechanisms, taking those of `state` as the noise."""
        unit = self._inputs(state)
        shared = [key.name for key in state.shared if isinstance(key, Key)]
        request = Request(
            state.params,
            self.active,
            scored=False,
            forward=[*state.free, *shared],
            scores=self._by_scores,
        )
        results = self.passes(request, unit, self._shared(state))
        drawn = {name: results[Key("free", name)] for name in shared}
        order, counts = self._repeats.argsort(stable=True), self._repeats.bincount()
        for name, noise in state.free.items():
            # Of a row's configurations, any one at random.
            pick = counts.cumsum(0) - counts + (torch.rand(len(noise), len(counts)) * counts).long()
            made = results.get(Key("free", name), unit[Key("free", name)])
            made = made[torch.arange(len(noise))[:, None], order[pick][:, self.kind]]
            confined = self.unknowns.confined.get(name, torch.tensor(False))
            plain = self.unknowns.free[name] & ~confined
            drawn[name] = torch.where(plain[self.rows] & made.isfinite(), made, noise)
        return drawn

    def _impossible(self, name: str, rows: Tensor) -> DataError:
        # If the site is the noise of an observed equation, the user knows it by that equation.
        name = next((k.sites[0] for k in self.unknowns.links if k.u.name == name), name)
        return DataError(
            IMPOSSIBLE.format(name=repr(name), where=self.unknowns.evidence.units.at(rows))
        )

    def check(self, evaluation: Evaluation, in_every_draw: bool = False) -> None:
        """Refuse evidence that has no probability, naming the site that cannot be explained."""
        for name, domain in self.unknowns.domains.items():
            computed = evaluation.results.get(Key("computed", name))
            summed_cells = self.unknowns.summed[name][self.passes.source]
            if computed is not None and not torch.isin(computed[:, summed_cells], domain).all():
                raise ModelError(
                    f"The deterministic site {name!r} is unobserved and takes more values than "
                    "could be found to sum over. Write it as a discrete `pyro.sample` site."
                )
        bad = ~(evaluation.rows > NEVER / 2)
        bad = bad.all(0, keepdim=True).expand(bad.shape) if in_every_draw else bad
        if not bad.any():
            return
        draw, row = bad.nonzero()[0].tolist()
        alive = self._repeats == row
        by_row = [v.name for v in self.unknowns.roles.sites if v.name in evaluation.terms]
        blamed = by_row[-1]
        for name in by_row:
            term = evaluation.terms[name]
            alive = alive & (term[min(draw, len(term) - 1)] > NEVER / 2)
            if not alive.any():
                blamed = name
                break
        raise self._impossible(blamed, self.rows[bad.any(0)[self.kind]])
