"""Stepping a tile of draws and units through time, with one period's work compiled once."""

import math
from collections.abc import Hashable, Mapping
from functools import partial

import torch
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.handlers.lags import Lag
from cfpp.reading.long_evidence import in_periods, unknown_argument
from cfpp.runtime.batcher import DrawBatcher
from cfpp.runtime.compiled_batcher import CompiledBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import Arrays, Tile, allocate
from cfpp.worlds.intervention import Factual
from cfpp.worlds.over_time.history_plan import HistoryPlan
from cfpp.worlds.over_time.period import ENDED, ENDED_IN_FACT, Mask, one_period
from cfpp.worlds.over_time.rules import TIME
from cfpp.worlds.plan import Output
from cfpp.worlds.problems import raise_first
from cfpp.worlds.replay import is_worth_compiling

_STEP_COST = 2**14  # cells, which take about as long as Python does to run the model once
_MAY_STOP = " If a unit's rows stop because it left, make that a 0/1 site, and list it in `ends`."


class HistoryReplay:
    """As `Replay`, for a `HistoryPlan`."""

    def __init__(self, plan: HistoryPlan, cells: int) -> None:
        self.plan, self.timeline, steps = plan, plan.abduction.timeline, plan.of_one_period
        self._periods = self.timeline.panel.shape[1] if plan.is_over_time else 1
        self._batcher = DrawBatcher(
            steps.abduction.program, partial(one_period, plan), loop=steps.loop
        )
        self._wanted = [*steps.outputs, ENDED, ENDED_IN_FACT]
        self._is_compiled = is_worth_compiling(steps, max(cells, _STEP_COST) * self._periods)
        self._is_compiled &= not any(rule.branches_on_time for rule in plan.rules)
        self._least_tile = min(cells, _STEP_COST // 4)  # a smaller one is only a sample
        self._compiled: CompiledBatcher | None = None

    def _step(self, tile: Tile, units: slice, period: int) -> Arrays:
        if self._is_compiled and not self._compiled and math.prod(tile.size) >= self._least_tile:
            self._compiled = CompiledBatcher(self._batcher, self._wanted, tile.size, False)
        compiled = self._compiled
        if compiled and (answers := compiled(tile)):
            return dict(zip(self._wanted, answers, strict=True))
        with isolated(), torch.no_grad():
            results = self._batcher(tile)
        abduction, when = self.plan.abduction, f" at time {self.timeline.panel.times[period]}"
        raise_first(
            results,
            torch.arange(units.start, units.stop),
            self._batcher.program,
            abduction.units,
            when,
        )
        return results.merged()

    def _inputs(
        self, draws: slice, units: slice, point: Mapping[str, int]
    ) -> tuple[Arrays, Arrays]:
        """The inputs known beforehand: over (draws or 1, units or 1, periods or 1, ...)."""
        plan, abduction = self.plan, self.plan.abduction
        given = self.timeline.given.keys() & {
            *plan.of_one_period.factual,
            *plan.of_one_period.changed,
        }
        tile = abduction.tile(draws, units, (plan.of_one_period.factual | given) & abduction.known)
        unit, shared = dict(tile.unit), dict(tile.shared)
        for intervention, own in plan.interventions.items():
            if not (intervention.is_rule or isinstance(intervention.value, Factual)):
                arrays = unit if intervention.target.variable.per_unit else shared
                arrays[own] = intervention.tile(abduction, draws, units, point)
        unit |= {Mask("given", name): self.timeline.given[name][None, units] for name in given}
        since_start = self.timeline.panel.since_start(units)[None]
        for lag in (
            *plan.factual_lags,
            *plan.changed_lags,
            *(k for r in plan.rules for k in r.lags),
        ):
            unit[lag.has_past] = (since_start >= lag.steps).double()
        unit[Mask("present")] = since_start >= 0
        return unit, shared

    def _lacking(self, inputs: Arrays, units: slice) -> dict[str, Tensor]:
        """For each argument that is needed, the cells in which it is neither known nor set."""
        lacking = {}
        for name in self.plan.arguments_read:
            cells = in_periods(self.timeline.arguments[name][units].isnan())[None]
            for intervention in self.plan.of_one_period.interventions.get(name, ()):
                if intervention.is_partial:
                    cells = cells & inputs[intervention].isnan().reshape(
                        *inputs[intervention].shape[:3], -1
                    ).any(3)
            if (cells & inputs[Mask("present")]).any():
                lacking[name] = cells
        return lacking

    def _left_out(self, lacking: Mapping[str, Tensor], units: slice) -> Tensor:
        """The cells that are left NaN because they lack an argument. For the others it is an error.

        A unit with a factual end has none, as a world in which it lives longer must show that.
        """
        plan, panel = self.plan, self.timeline.panel
        cells = torch.stack(torch.broadcast_tensors(*lacking.values())).any(0)
        if plan.factual_lags or plan.changed_lags or plan.ends:  # nothing can follow such a cell
            cells = (cells & panel.is_after_last_row(units)).cumsum(2) > 0
        for end in plan.abduction.evidence.values.keys() & plan.ends:
            cells = cells & ~(plan.abduction.evidence.values[end][units] == 1).any(1, keepdim=True)
        return cells

    def _refuse_lacking(self, name: str, rows: Tensor, units: slice, period: int) -> None:
        if rows.any():
            cells = torch.zeros(self.timeline.panel.shape, dtype=torch.bool)
            cells[units, period] = rows.any(0)
            raise QueryError(unknown_argument(name, self.timeline.panel.where(cells), _MAY_STOP))

    def __call__(
        self, draws: slice, units: slice, point: Mapping[str, int] | None = None
    ) -> list[Tensor]:
        """The outputs, over (draws, units, periods, ...), or (draws, ...) if shared."""
        plan, panel, variables = self.plan, self.timeline.panel, self._batcher.program.variables
        size = draws.stop - draws.start, units.stop - units.start
        inputs, shared = self._inputs(draws, units, point or {})
        lacking = self._lacking(inputs, units)
        if lacking and not plan.is_for_an_average:
            inputs[Mask("present")] = inputs[Mask("present")] & ~self._left_out(lacking, units)
        positions = torch.arange(draws.start, draws.stop)
        first_cells = torch.arange(units.start, units.stop)[None] * panel.shape[1]
        numbers = torch.from_numpy(panel.grid.numbers_of(panel.periods))
        sources: list[tuple[Hashable, Lag, Output]] = [
            *(
                (lag.argument, lag, Output(name, "factual"))
                for lag, name in plan.factual_lags.items()
            ),
            *((key, lag, Output(name)) for lag, (name, key) in plan.changed_lags.items()),
        ]
        past: list[Arrays] = []  # the last periods' results, as far back as lags reach
        ended: Arrays = dict.fromkeys([ENDED, ENDED_IN_FACT], torch.zeros(size, dtype=torch.bool))
        answers: dict[Output, Tensor] = {}
        for t in range(self._periods):
            unit = {key: cells[:, :, min(t, cells.shape[2] - 1)] for key, cells in inputs.items()}
            for name, cells in lacking.items():
                self._refuse_lacking(
                    name, cells[..., t] & unit[Mask("present")] & ~ended[ENDED], units, t
                )
            for key, lag, output in sources:
                blank = torch.tensor(math.nan, dtype=torch.float64).expand(
                    *size, *variables[output.variable].shape
                )
                unit[key] = past[-lag.steps][output] if lag.steps <= len(past) else blank
            tile = Tile(
                positions, first_cells + t, unit | ended, shared | {TIME: numbers[t : t + 1]}
            )
            results = self._step(tile, units, t)
            past = [*past, results][-max((lag.steps for _, lag, _ in sources), default=1) :]
            ended = {key: results[key] for key in ended}
            for output in plan.asked:
                if not variables[output.variable].per_unit:
                    answers[output] = results[output]
                    continue
                if not t:
                    answers[output] = allocate((self._periods, *results[output].shape), "A tile")
                answers[output][t] = results[output]
        return [
            answers[o].movedim(0, 2) if variables[o.variable].per_unit else answers[o]
            for o in plan.asked
        ]
