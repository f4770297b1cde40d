"""Pearl's three steps for one draw: recover the noise, intervene, and run the model again."""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributions import constraints

from cfpp.errors import DataError, QueryError
from cfpp.handlers import sites
from cfpp.handlers.do import DoMessenger
from cfpp.handlers.sites import Site
from cfpp.noise import keyed
from cfpp.noise.families import Distribution
from cfpp.program import validity
from cfpp.program.evidence import violations
from cfpp.program.fused import Fused
from cfpp.program.isolation import isolated
from cfpp.program.plan import Ask, Plan
from cfpp.program.settings import Factual, Readable, Setting
from cfpp.program.sweep import Sweep, expression
from cfpp.program.tiles import Draw, Mapper, Results, Tile
from cfpp.program.variables import Variable, padded

_WORTH_COMPILING = 2**23  # draws times units times the mechanisms that run
_INVALID = (
    "The distribution of {name} has an invalid parameter {where}, such as a scale below zero or "
    "a probability above one. Keep to the range that the model was written for, or constrain "
    "the parameter."
)
IMPOSSIBLE = (
    "The evidence is impossible: the model cannot give {name} its value {where}, or the value is "
    "too far in the tail of its distribution to be placed. Check the data, or widen the model."
)
_OVERFLOW = "{name} is not finite {where}. Check the model for overflow at these values."


class _Problem(NamedTuple):
    """The key of a mask of rows at which something has gone wrong."""

    variable: str
    message: str
    check: str  # a later pass of the same check replaces an earlier one


class _Replay:
    def __init__(self, plan: Plan, draw: Draw) -> None:
        self.plan, self.draw, self.facts = plan, draw, plan.facts
        self.variables = plan.facts.program.variables
        self.results: Results = ({}, {})
        self.factual = {k: draw.arrays[k] for k in plan.factual if k in draw.arrays}
        self.before: dict[str, tuple[Distribution, Tensor | bool | None]] = {}
        self.after: dict[str, Distribution] = {}
        self.natural: dict[str, Tensor] = {}

    def run(self) -> Results:
        plan, draw, points = self.plan, self.draw, self.facts.points
        for k in plan.factual - self.facts.complete:
            self.factual.pop(k, None)
        for _ in range(plan.factual_passes):
            Sweep(draw, points, self.factual, plan.visited, self._abduct).go()
        self.values = dict(self.factual)
        for name, variable in self.variables.items():
            if name in plan.settings and (name in plan.preset or not variable.is_site):
                self.natural[name] = self.values.get(name, variable.filler(draw.n))
                self._act(variable)
        constants = {
            k: self.values[k].to(v.example.dtype if v.discrete else torch.float64)
            for k, v in self.variables.items()
            if v.kind == "constant" and k in plan.settings
        }
        actions = {k: partial(self._set_site, k) for k in plan.settings if k in plan.changed}
        for _ in range(plan.passes if plan.replayed or actions.keys() - plan.preset else 0):
            sweep = Sweep(draw, points, self.values, plan.changed, self._predict)
            sweep.go(DoMessenger(actions), constants)
        for ask in plan.asks:
            v = self.variables[ask.variable]
            self.results[not v.per_unit][ask] = self._answer(v, ask)
        return self.results

    def _answer(self, v: Variable, ask: Ask) -> Tensor:
        if ask.what == "value":
            return self.values[v.name]
        if ask.what == "natural":
            return self.natural[v.name] if v.name in self.natural else self.values[v.name]
        with self.draw.arithmetic():
            if not callable(ask.what):
                return v.rows_first(self._noise(v))
            dist = self.after[v.name] if v.name in self.after else self.before[v.name][0]
            return v.rows_first(ask.what(dist, v.to_model(self.values[v.name])).double())

    def _flag(self, v: Variable, message: str, check: str, *bad: Tensor) -> None:
        if bad:
            rows = reduce(torch.logical_or, (v.by_row(b, self.draw.n).any(1) for b in bad))
            self.results[not v.per_unit][_Problem(v.name, message, check)] = rows

    def _check(self, v: Variable, dist: Distribution, world: str) -> None:
        checks = validity.parameter_checks(dist, nan=v.discrete)  # elsewhere NaN shows by itself
        self._flag(v, _INVALID, world, *(~ok for ok in checks))

    def _fresh(self, v: Variable, dist: Distribution, purpose: str = "noise") -> Tensor:
        return self.draw.normal(self.facts.key(purpose, v.name), v, v.noise.shape(dist))

    def _generate(self, v: Variable, dist: Distribution, purpose: str = "noise") -> Tensor:
        if v.noise_problem:
            first_row = int(self.draw.rows[0]) if v.per_unit else 0
            key = self.facts.key(purpose, v.name, f"{int(self.draw.position)} {first_row}")
            torch.default_generator.manual_seed(key % 2**63)
            return dist.sample().double()
        return v.noise.to_value(dist, self._fresh(v, dist, purpose))

    def _abduct(self, v: Variable, site: Site) -> Tensor:
        """Step one, in part: the factual value. Its noise is recovered when it is needed."""
        known = self.draw.arrays.get(v.name)
        if v.kind != "sample":
            value = self.natural[v.name] = expression(v, site, self.draw.n)
        else:
            dist = site["fn"]
            self.before[v.name] = dist, sites.mask(site)
            self._check(v, dist, "factual")
            if v.name in self.facts.complete:
                return self.draw.arrays[v.name]
            value = self._generate(v, dist, "noise" if known is None else "fill")
            self._flag(v, _OVERFLOW, "factual", ~value.isfinite())
            value = v.from_model(value, self.draw.n)
        return value if known is None else torch.where(known.isnan(), value, known)

    def _observed(self, v: Variable) -> Tensor:
        """The factual value as the model lays it out, with masked filler replaced by draws."""
        dist, mask = self.before[v.name]
        value = v.to_model(self.factual[v.name])
        if isinstance(mask, Tensor):
            mask = padded(mask, mask.dim() + dist.event_dim)
            value = torch.where(mask, value, self._generate(v, dist, "masked"))
        support = validity.support(dist)
        if support is not constraints.real:
            self._flag(v, IMPOSSIBLE, "support", ~validity.in_support(support, value))
        return value

    def _noise(self, v: Variable, value: Tensor | None = None) -> Tensor:
        dist = self.before[v.name][0] if v.name in self.before else self.after[v.name]
        fresh = self._fresh(v, dist)
        if v.name not in self.facts.known:
            return fresh
        noise = v.noise.to_noise(dist, self._observed(v) if value is None else value, fresh)
        self._flag(v, IMPOSSIBLE, "noise", noise.isnan())
        return noise

    def _predict(self, v: Variable, site: Site) -> Tensor:
        """Step three: what the mechanism makes of the same noise."""
        if v.name not in self.plan.replayed:
            own = self.natural.get(v.name) if v.kind != "sample" else None
            value = self.factual.get(v.name, v.filler(self.draw.n) if own is None else own)
        elif v.kind != "sample":
            value = self._unless_untouched(v, expression(v, site, self.draw.n))
        else:
            dist = self.after[v.name] = site["fn"]
            self._check(v, dist, "changed")
            if v.name in self.plan.unvalued:
                return self.values.get(v.name, v.filler(self.draw.n))
            if v.name in self.facts.redrawn:
                moved = self._generate(v, dist, "redrawn")
            elif v.name in self.facts.recoupled:
                moved = v.noise.to_value(dist, self._recoupled(v))
            elif v.name not in self.facts.known:
                moved = self._generate(v, dist)
            else:
                seen = self._observed(v)
                short = v.noise.shortcut(self.before[v.name][0], seen, dist)
                moved = v.noise.to_value(dist, self._noise(v, seen)) if short is None else short
            self._flag(v, _OVERFLOW, "changed", ~moved.isfinite())
            value = self._unless_untouched(v, v.from_model(moved, self.draw.n))
        self.natural[v.name] = value
        return value

    def _recoupled(self, v: Variable) -> Tensor:
        """The score of this world's level, given the factual one, when all are equicorrelated."""
        rho, across = self.facts.recoupled[v.name]
        level, factual = (
            across.select(own[across.variable.name]) for own in (self.values, self.factual)
        )

        def normal(purpose: str, stream: Tensor | int) -> Tensor:
            key, rows = self.facts.key(purpose, v.name), self.draw.rows + stream * 2**40
            return keyed.normal(key, self.draw.position, rows, v.shape)

        kept, own = v.rows_first(self._noise(v)), normal("own level", level.long())
        if rho < 0:  # possible only with two levels, so that no third needs a part in common
            other = rho * kept + (1 - rho**2) ** 0.5 * own
        else:
            other = rho * kept + (1 - rho) ** 0.5 * (own + rho**0.5 * normal("other levels", 0))
        return v.to_model(torch.where(padded(level == factual, kept.dim()), kept, other))

    def _unless_untouched(self, v: Variable, value: Tensor) -> Tensor:
        """Where no parent has changed, the factual value: exactly, not up to rounding."""
        if v.name not in self.facts.known or v.name in self.facts.redrawn:
            return value
        by_row = v.per_unit and not self.facts.program.spec.interference
        touched = torch.zeros((), dtype=torch.bool)
        for name in self.plan.parents[v.name]:
            if self.values[name] is not self.factual[name]:
                differs = self.values[name] != self.factual[name]
                own_row = by_row and self.variables[name].per_unit
                touched = touched | (
                    differs.reshape(self.draw.n, -1).any(1) if own_row else differs.any()
                )
        touched = padded(touched, value.dim())
        return torch.where(touched, value, self.factual[v.name])

    def _act(self, v: Variable) -> None:
        """Step two: replace the natural value, or columns of it."""
        value = natural = self.natural[v.name]

        def read(name: str) -> Tensor:
            return natural if name == v.name else self.values[name]

        for setting in self.plan.settings[v.name]:
            if isinstance(setting.value, Factual):
                part = setting.target.select(self.factual[v.name])
                part = part if v.per_unit else part[None]
            elif setting.is_rule:
                so_far = Readable(self.facts.program, v.name, read)
                with self.draw.arithmetic():
                    part = setting.follow(so_far, self.facts, self.draw.position, self.draw.rows)
            else:
                part = self.draw.arrays[setting]
            if setting.is_rule or setting.is_random:
                self._check_setting(setting, part)
            value = setting.place(part, value)
        self.values[v.name] = value

    def _check_setting(self, setting: Setting, value: Tensor) -> None:
        v = setting.target.variable
        rules = [(~value.isfinite(), "it must be finite."), *violations(setting.target, value)]
        for bad, rule in rules:
            message = "The intervention gives {name} a value that it cannot take {where}: " + rule
            rows = bad.reshape(len(bad), -1).any(1)
            self.results[not v.per_unit][_Problem(v.name, message, setting.name)] = rows

    def _set_site(self, name: str, _: object) -> Tensor:
        v = self.variables[name]
        self._act(v)
        return v.to_model(self.values[name]).to(v.example.dtype)


class Replay:
    """Answers a plan's questions, a tile at a time."""

    def __init__(self, plan: Plan, cells: int) -> None:
        """`cells` is the number of draws times the number of units that will be asked for."""
        self.plan, program = plan, plan.facts.program
        self._map = Mapper(program, lambda d: _Replay(plan, d).run(), loop=plan.loop)
        work = cells * program.width * len({*plan.visited, *plan.replayed})
        worth = work >= _WORTH_COMPILING and not (plan.loop or program.branched)
        draws, rows = plan.facts.size
        rows = rows if plan.whole_table else min(rows, (plan.facts.chunks or {}).get("unit", rows))
        self._fused = (
            Fused(self._map, plan.asks, (draws, rows), plan.whole_table) if worth else None
        )

    def __call__(
        self, draws: slice, rows: slice, point: Mapping[str, int] | None = None
    ) -> list[Tensor]:
        """For each question, an array over (draws, rows, ...), or (draws, ...) if shared."""
        plan = self.plan
        tile = plan.facts.tile(draws, rows, plan.factual)
        unit, shared = dict(tile.unit), dict(tile.shared)
        for setting in (s for own in plan.settings.values() for s in own):
            if not (setting.is_rule or isinstance(setting.value, Factual)):
                held = unit if setting.target.variable.per_unit else shared
                held[setting] = setting.tile(plan.facts, draws, rows, point or {})
        tile = replace(tile, unit=unit, shared=shared)
        if self._fused and (answers := self._fused(tile)):
            return answers
        with isolated(), torch.no_grad():
            by_unit, by_draw = self._map(tile)
        self._report(by_unit | by_draw, tile)
        return [(by_unit | by_draw)[ask] for ask in plan.asks]

    def _report(self, results: Mapping[Hashable, Tensor], tile: Tile) -> None:
        facts = self.plan.facts
        problems = [key for key, bad in results.items() if isinstance(key, _Problem) and bad.any()]
        if not problems:
            return
        # The first cause, not what it made of the variables after it.
        first = min(
            problems, key=lambda p: (facts.program.order[p.variable], p.message != _INVALID)
        )
        where = "in some draws"
        if facts.program.variables[first.variable].per_unit:
            mask = torch.zeros(len(facts.units), dtype=torch.bool)
            mask[tile.rows[0]] = results[first].any(0)
            where = facts.units.where(mask)
        text = first.message.replace("{where}", where, 1).replace("{name}", repr(first.variable), 1)
        raise (DataError if first.message == IMPOSSIBLE else QueryError)(text)
