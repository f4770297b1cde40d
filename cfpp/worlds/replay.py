"""Pearl's three steps, for one draw and for tiles of many."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from cfpp.compiling.tracing import Function
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.compiled_batcher import CompiledBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.repeated_questions import Question
from cfpp.runtime.tiles import Results, Tile, cut
from cfpp.worlds.abduction import FactualDraw, ObservedCells
from cfpp.worlds.intervention import Factual
from cfpp.worlds.plan import Plan
from cfpp.worlds.prediction import CounterfactualDraw
from cfpp.worlds.problems import Problems, raise_first

_WORTH_COMPILING = 2**23  # draws times units times the numbers that the mechanisms compute
_SMALL = 2**16  # draws times units times the numbers in a site


def three_steps(plan: Plan, draw: Draw) -> Results:
    """One draw's answers to a plan, and masks of whatever went wrong."""
    results = Results({}, {})

    # Abduction: the factual values and mechanisms, which between them give the noise.
    factual = FactualDraw(plan.abduction, draw, Problems(results, draw.n), plan.factual)
    for _ in range(plan.factual_passes):
        factual.run(plan.visited)

    # Action. A rule for a site has to wait for the site's turn, in the next step.
    counterfactual = CounterfactualDraw(plan, factual)
    counterfactual.act_before_running()

    # Prediction: the changed mechanisms, on the same noise.
    for _ in range(plan.changed_passes):
        counterfactual.run()

    for output in plan.outputs:
        per_unit = plan.abduction.program.variables[output.variable].per_unit
        results.put(output, counterfactual.answer(output), per_unit)
    return results


def is_worth_compiling(plan: Plan, cells: int) -> bool:
    """For this many draws times units."""
    abduction, program = plan.abduction, plan.abduction.program
    work = cells * program.width * len({*plan.visited, *plan.replayed})
    stays_eager = plan.loop or program.branched or abduction.copies or program.has_large_basis
    return work >= _WORTH_COMPILING and not stays_eager


def _what_is_asked(plan: Plan) -> Hashable | None:
    """Equal for plans that differ only in the values that they set.

    None if any value is not a plain tensor, as a rule or a distribution is not.
    """
    interventions = plan.all_interventions
    if not all(isinstance(i.value, Tensor) for i in interventions):
        return None
    kinds = (intervention.kind for intervention in interventions)
    return (*plan.outputs,), (*kinds,), frozenset(plan.replayed)


class Replay:
    """Answers a plan a tile at a time, by compiled code if there is enough work to repay that."""

    def __init__(self, plan: Plan, cells: int, most_draws: int | None = None) -> None:
        """`cells` is the draws times the units that will be asked for; `most_draws`, in a tile."""
        self.plan, abduction, program = plan, plan.abduction, plan.abduction.program
        self._batcher = DrawBatcher(program, partial(three_steps, plan), loop=plan.loop)
        self._compiled = None
        if is_worth_compiling(plan, cells):
            draws, rows = abduction.size
            if not plan.whole_table:
                rows = min(rows, (abduction.chunks or {}).get("unit", rows))
            size = min(draws, most_draws or draws), rows
            asked = _what_is_asked(plan)
            question = None if asked is None else (asked, abduction.compile_key)
            self._compiled = CompiledBatcher(
                self._batcher, plan.outputs, size, plan.whole_table, question
            )

    def __call__(
        self, draws: slice, rows: slice, point: Mapping[str, int] | None = None
    ) -> list[Tensor]:
        """For each output, an array over (draws, rows, ...), or (draws, ...) if it is shared.

        `point` is a position along each dimension of the interventions' grid.
        """
        point = point or {}
        if self._can_repeat(draws, rows) and (answers := self._as_repeated(draws, rows, point)):
            return answers
        return self.of_tile(self.inputs(draws, rows, point))

    def _can_repeat(self, draws: slice, rows: slice) -> bool:
        """Whether a question is small, sets only arrays, and has nothing that a trace misses."""
        plan, program = self.plan, self.plan.abduction.program
        cells = (draws.stop - draws.start) * (rows.stop - rows.start) * program.width
        if cells > _SMALL or self._compiled or not plan.replayed:
            return False
        # A coupling of the user's may read values through NumPy, and is not watched as a model is.
        couplings = (type(program.variables[name].noise) for name in plan.replayed)
        has_own_coupling = any(not kind.__module__.startswith("cfpp.") for kind in couplings)
        if plan.loop or program.branched or program.escaped or has_own_coupling:
            return False
        return _what_is_asked(plan) is not None

    def _as_repeated(
        self, draws: slice, rows: slice, point: Mapping[str, int]
    ) -> list[Tensor] | None:
        """The answers to what may be a repeated question. None if `of_tile` has a fault to name."""
        plan, interventions = self.plan, self.plan.all_interventions
        values = [i.tile(plan.abduction, draws, rows, point) for i in interventions]
        kinds = ((value.shape, value.dtype) for value in values)
        key = _what_is_asked(plan), *kinds, draws.start, draws.stop, rows.start, rows.stop

        def run(tile: Tile, *values: Tensor) -> list[Tensor]:
            unit, shared = dict(tile.unit), dict(tile.shared)
            for intervention, value in zip(interventions, values, strict=True):
                (unit if intervention in unit else shared)[intervention] = value
            results = self._batcher(replace(tile, unit=unit, shared=shared))
            return results.with_fault_flag(plan.outputs)

        def make_run() -> Function:
            return partial(run, self.inputs(draws, rows, point))

        with isolated(), torch.no_grad():
            recent = plan.abduction.repeated_questions
            question = recent.get(key) or recent.put(key, Question())
            results: Sequence[Tensor] | None = question.traced_answers(make_run, values)
            if results is None:
                results = make_run()(*values)
                if self._batcher.batches:  # a trace of one draw after another would be huge
                    question.note(values, results)
        has_fault, *answers = results
        return None if has_fault else answers

    def of_tile(self, tile: Tile) -> list[Tensor]:
        if self._compiled and (answers := self._compiled(tile)):
            return answers
        with isolated(), torch.no_grad():
            results = self._batcher(tile)
        raise_first(results, tile.rows[0], self.plan.abduction.program, self.plan.abduction.units)
        answers_by_key = results.merged()
        return [answers_by_key[output] for output in self.plan.outputs]

    def inputs(self, draws: slice, rows: slice, point: Mapping[str, int]) -> Tile:
        plan, abduction = self.plan, self.plan.abduction
        tile = abduction.tile(draws, rows, plan.factual)
        unit, shared = dict(tile.unit), dict(tile.shared)
        for intervention in plan.all_interventions:
            if not (intervention.is_rule or isinstance(intervention.value, Factual)):
                arrays = unit if intervention.target.variable.per_unit else shared
                arrays[intervention] = intervention.tile(abduction, draws, rows, point)
        for name in plan.factual & abduction.evidence.values.keys():
            v, cells = abduction.program.variables[name], abduction.stored[name]
            if v.masked and v.per_unit:
                unit[ObservedCells(name)] = cut(cells, draws, rows).isfinite().double()
            elif v.masked:
                shared[ObservedCells(name)] = cut(cells, draws).isfinite().double()
        return replace(tile, unit=unit, shared=shared)
