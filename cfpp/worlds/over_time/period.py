"""Pearl's three steps for one period of one draw.

The model runs on every unit, even one that has not started or has ended. Such a unit has fillers
for its lags, and what comes of it is dropped. So one that lives longer in the changed world finds
noise there that is the prior's, and that all worlds share.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from cfpp.errors import joined
from cfpp.handlers.sites import Site
from cfpp.runtime.batcher import Draw
from cfpp.runtime.tiles import Results
from cfpp.structure.variables import Program, Variable, padded
from cfpp.worlds.abduction import FactualDraw
from cfpp.worlds.intervention import Factual
from cfpp.worlds.over_time.history_plan import HistoryPlan
from cfpp.worlds.plan import Output
from cfpp.worlds.prediction import CounterfactualDraw
from cfpp.worlds.problems import Problems

_HELD = (
    "{name} is held at its factual values, but has none {where}, after the unit's factual end. Set "
    "it in `do` instead, to its values in the world in which the `ends` are all set to 0."
)


def _taken_as_given(program: Program, name: str) -> str:
    """The refusal to change a site in rows in which it has no mechanism."""
    other_samples = [k for k, v in program.variables.items() if v.kind == "sample" and k != name]
    causes = program.ancestors([name], cut=other_samples)
    lags = [lag for lag in program.lagged if lag.argument in causes and not lag.has_initial]
    names = joined(map(repr, dict.fromkeys(lag.name for lag in lags))) or "a variable"
    names = names.replace("{", "{{").replace("}", "}}")  # the message is a template
    return (
        "The intervention would change {name} {where}, where it is taken as given, as its "
        f"mechanism reads {names} from before the first row. Start the intervention later: give "
        "it as a dict by time, without those periods. Or, if you know what came before the first "
        "row, give each such lag that value as its `initial=`."
    )


class Mask(NamedTuple):
    """The key of a mask over a period's rows.

    "present" rows lie in their unit's span. "ended" and "ended in fact" go out of one period, and
    into the next. "given" is for a `site`.
    """

    what: Literal["present", "ended", "ended in fact", "given"]
    site: str = ""


ENDED, ENDED_IN_FACT = Mask("ended"), Mask("ended in fact")


class _ChangedPeriod(CounterfactualDraw):
    """A site keeps its value in the rows in which it is given."""

    def _value(self, v: Variable, site: Site) -> Tensor:
        value, given = super()._value(v, site), self.draw.arrays.get(Mask("given", v.name))
        if given is None or v.name not in self.plan.replayed or v.name in self.plan.unvalued:
            return value
        known = self.draw.arrays.get(v.name, value)
        value = torch.where(padded(given, value.dim()) & ~known.isnan(), known, value)
        self.natural[v.name] = value
        return value

    def reaches_given(self, v: Variable) -> Tensor:
        """The rows in which a site is given and not set, although one of its causes has changed."""
        rows, factual = torch.zeros(self.draw.n, dtype=torch.bool), self.factual.values
        for cause in (self.variables[name] for name in v.causes & factual.keys()):
            is_parameter = cause.is_site and not (cause.per_unit or cause.groups)
            if self.values[cause.name] is not factual[cause.name] and not is_parameter:
                differs = self.values[cause.name] != factual[cause.name]
                rows = rows | (
                    differs.reshape(self.draw.n, -1).any(1) if cause.per_unit else differs.any()
                )
        for one in self.plan.interventions.get(v.name, ()):
            if one.is_partial:
                rows = rows & self.draw.arrays[one].isnan().reshape(self.draw.n, -1).any(1)
            elif one.target.column is None and v.name not in (one.reads or ()):
                rows = torch.zeros_like(rows)
        return rows & self.draw.arrays[Mask("given", v.name)]


def _with_fillers(plan: HistoryPlan, draw: Draw) -> Draw:
    """In place of the arguments and lags that the period lacks."""
    variables, arrays = draw.program.variables, dict(draw.arrays)
    of_keys = {k: v for k, v in variables.items() if k in arrays and v.per_unit and not v.is_site}
    for key, v in [
        *of_keys.items(),
        *((i, i.target.variable) for _, i in plan.changed_lags.values()),
    ]:
        arrays[key] = torch.where(arrays[key].isnan(), v.example.double(), arrays[key])
    return replace(draw, arrays=arrays)


def _alive(
    plan: HistoryPlan, draw: Draw, values: Mapping[str, Tensor], ended: Tensor
) -> tuple[dict[str, Tensor], Tensor]:
    """For each variable, the rows that get as far as it; and those that have then ended."""
    present, alive = draw.arrays[Mask("present")], {}
    rows = present & ~ended
    for name in draw.program.variables:
        alive[name] = rows
        if name in plan.ends:
            ended = ended | (rows & (values[name] == 1))
            rows = present & ~ended
    return alive, ended


def _has_answer(plan: HistoryPlan, draw: Draw, output: Output, alive: Tensor) -> Tensor:
    """A given site has no mechanism or noise, and an equation that lacks a lag has no value."""
    given = draw.arrays.get(Mask("given", output.variable))
    known = draw.arrays.get(output.variable)
    if given is None or (output.what == "value" and output.variable in plan.of_one_period.preset):
        return alive
    if known is None or callable(output.what) or output.what == "noise":
        return alive & ~given
    return alive & ~(given & known.isnan().reshape(draw.n, -1).any(1))


def one_period(plan: HistoryPlan, draw: Draw) -> Results:
    """The outputs of the period's plan, with NaN where a unit has none, and masks of problems."""
    steps, draw, variables = plan.of_one_period, _with_fillers(plan, draw), draw.program.variables
    results, in_fact, in_change = (Results({}, {}) for _ in range(3))
    factual = FactualDraw(steps.abduction, draw, Problems(in_fact, draw.n), steps.factual)
    for _ in range(steps.factual_passes):
        factual.run(steps.visited)
    changed = _ChangedPeriod(steps, factual)
    changed.problems = Problems(in_change, draw.n)
    changed.act_before_running()
    for _ in range(steps.changed_passes):
        changed.run()

    alive, results.unit[ENDED] = _alive(plan, draw, changed.values, draw.arrays[ENDED])
    alive_in_fact, results.unit[ENDED_IN_FACT] = _alive(
        plan, draw, factual.values, draw.arrays[ENDED_IN_FACT]
    )
    for output in steps.outputs:
        answer, name = changed.answer(output), output.variable
        if variables[name].per_unit:
            rows = (alive_in_fact if output.what in ("factual", "noise") else alive)[name]
            answer = torch.where(
                padded(_has_answer(plan, draw, output, rows), answer.dim()), answer, torch.nan
            )
        results.put(output, answer, variables[name].per_unit)

    results.shared.update(in_fact.shared | in_change.shared)
    for problem, rows in (in_fact.unit | in_change.unit).items():
        name = problem.variable
        matters = alive[name] | alive_in_fact[name] if problem in in_fact.unit else alive[name]
        is_about_set_value = problem.check in {i.name for i in steps.all_interventions}
        if Mask("given", name) in draw.arrays and not is_about_set_value:
            matters = matters & ~draw.arrays[Mask("given", name)]
        results.unit[problem] = rows & matters
    refusals = Problems(results, draw.n)
    for name in steps.replayed - steps.unvalued:
        if Mask("given", name) in draw.arrays:
            refusals.flag_rows(
                variables[name],
                _taken_as_given(draw.program, name),
                "given",
                changed.reaches_given(variables[name]) & alive[name],
            )
    for intervention in steps.all_interventions:
        v = intervention.target.variable
        if isinstance(intervention.value, Factual) and v.per_unit and not v.is_given:
            refusals.flag_rows(v, _HELD, "held", alive[v.name] & ~alive_in_fact[v.name])
    return results
