"""The least that must be computed in each period, to answer a question about histories."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property

import torch

from cfpp.handlers.lags import Lag
from cfpp.structure.variables import Program, Target, Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.intervention import Intervention, set_outright
from cfpp.worlds.lazy.tiled_array import TiledArray, inputs_of
from cfpp.worlds.over_time.rules import TIME, Rule
from cfpp.worlds.plan import Output, Plan


@dataclass(frozen=True, eq=False)
class _PeriodAbduction(Abduction):
    """What is known in any one period. Its arrays come from outside, with the arguments filled."""

    histories: Abduction = field(kw_only=True)

    @cached_property
    def _supplied(self) -> set[str]:
        own = {name for name, v in self.program.variables.items() if not v.is_site}
        return own - (self.histories.program.variables.keys() - self.histories.known)

    @cached_property
    def known(self) -> set[str]:
        return self.histories.known | self._supplied

    @cached_property
    def complete(self) -> set[str]:
        return self.histories.complete | self._supplied

    @cached_property
    def observed(self) -> set[str]:
        """None. A `Plan` would otherwise feed them to the model even where nothing needs them."""
        return set()


def _with_arguments_of(program: Program, lags: Collection[Lag]) -> Program:
    """With the time and any further `lags` as arguments, which only rules get."""
    variables = {TIME: Variable(TIME, "argument", False, torch.zeros(()))}
    for lag in lags:
        source = program.target(lag.name).variable
        variables[lag.argument] = Variable(lag.argument, "argument", True, source.example, 0)
        variables[lag.has_past] = Variable(lag.has_past, "argument", True, torch.ones(()), 0)
    return replace(program, variables=variables | dict(program.variables))


def in_a_period(intervention: Intervention, period: Program) -> Intervention:
    target = Target(period.variables[intervention.target.variable.name], intervention.target.column)
    if not isinstance(rule := intervention.value, Rule):
        return replace(intervention, target=target)
    names = {
        period.target(read).variable.name for read in rule.reads - {TIME} if isinstance(read, str)
    }
    names |= {name for lag in rule.lags for name in (lag.argument, lag.has_past)}
    return replace(intervention, target=target, reads=frozenset(names | (rule.reads & {TIME})))  # type: ignore[arg-type]


def changed_lags(
    abduction: Abduction, interventions: Sequence[Intervention], lags: Collection[Lag]
) -> list[Lag]:
    """Those that may differ from the factual ones. All do, if a unit may outlive its end."""
    program = abduction.program
    reached = program.descendants(
        [*(i.target.variable.name for i in interventions), *abduction.redrawn]
    )
    if interventions and (abduction.recoupled or reached.intersection(program.ends)):
        return list(lags)
    return [lag for lag in lags if program.target(lag.name).variable.name in reached]


def lag_intervention(period: Program, lag: Lag) -> Intervention:
    """In a changed world, a lag is an argument that is set to that world's own earlier value."""
    target = Target(period.variables[lag.argument])
    return Intervention(lag.argument, target, torch.zeros(1, 1), of_unknown_origin=True)


class HistoryPlan:
    """As `Plan`, for units that are histories.

    Attributes
    ----------
    of_one_period
        The plan for any one period. Beside the outputs, it gives the ends and what lags will read.
    asked
        The output of that plan for each of this one's.
    interventions
        Those that bear on the outputs, each with its form in a period.
    factual_lags, changed_lags
        The lags that it needs, with their variables. Each changed one has its intervention too.
    """

    whole_table = False

    def __init__(
        self, abduction: Abduction, interventions: Sequence[Intervention], outputs: Sequence[Output]
    ) -> None:
        assert abduction.program.of_one_period
        self.abduction, self.outputs = abduction, outputs
        self.rules = [i.value for i in interventions if isinstance(i.value, Rule)]
        lags = [*abduction.program.spec.lags, *(lag for rule in self.rules for lag in rule.lags)]
        program = _with_arguments_of(abduction.program.of_one_period, lags)
        self._sources = {lag: program.target(lag.name).variable.name for lag in lags}
        by_period = {i: in_a_period(i, program) for i in interventions}
        of_lags = {
            lag: lag_intervention(program, lag)
            for lag in changed_lags(abduction, interventions, self._sources)
        }
        self.asked = [Output(o.variable) if o.what == "modelled" else o for o in outputs]
        self.is_over_time = any(program.variables[o.variable].per_unit for o in outputs)
        self.ends = program.ends if self.is_over_time else []
        same = {f.name: getattr(abduction, f.name) for f in fields(abduction)}
        same.update(program=program, by_row=None)
        of_period = _PeriodAbduction(**same, histories=abduction)
        self.of_one_period = self._settled(of_period, [*by_period.values(), *of_lags.values()])
        self.factual_lags = {
            k: name for k, name in self._sources.items() if k.argument in self.of_one_period.factual
        }
        needed = self.of_one_period.all_interventions
        self.changed_lags = {k: (self._sources[k], i) for k, i in of_lags.items() if i in needed}
        self.interventions = {i: own for i, own in by_period.items() if own in needed}
        self.grid = self.of_one_period.grid
        self.inputs = inputs_of(
            [i.value for i in self.interventions if isinstance(i.value, TiledArray)]
        )

    def _settled(self, of_period: Abduction, interventions: Sequence[Intervention]) -> Plan:
        """Each lag that a plan needs makes its variable an output, which may need further lags."""
        wanted = [
            *self.asked,
            *(Output(end, what) for end in self.ends for what in ("value", "factual")),
        ]
        while True:
            plan = Plan(of_period, interventions, list(dict.fromkeys(wanted)))
            for lag, name in self._sources.items():
                if lag.argument in plan.factual:
                    wanted.append(Output(name, "factual"))
                if lag.argument in plan.interventions:
                    wanted.append(Output(name))
            if set(wanted) == set(plan.outputs):
                return plan

    @property
    def is_for_an_average(self) -> bool:
        """Whether every unit that has not ended must have a value."""
        return any(callable(o.what) or o.what == "modelled" for o in self.outputs)

    @cached_property
    def arguments_read(self) -> list[str]:
        """The table's own arguments that the answers rest on."""
        program = self.abduction.program
        names = {
            output.variable for output in self.of_one_period.outputs if output.what != "factual"
        }
        names |= {
            k for own in self.interventions.values() for k in own.reads or ()
        } & program.variables.keys()
        behind = program.ancestors(names, cut=(fixed := set_outright(self.interventions)))
        return [k for k in self.abduction.timeline.arguments if k in behind - fixed]

    def is_by_row(self) -> bool:
        return False

    def grid_of(self, output: Output) -> list[str]:
        is_history = self.abduction.program.variables[output.variable].per_unit
        return (
            self.grid
            if is_history and output.what != "noise"
            else self.of_one_period.grid_of(output)
        )
