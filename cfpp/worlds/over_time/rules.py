"""Rules over time: what they may read, and what trying one shows that it does read."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch
from torch import Tensor

from cfpp.data.panel import Panel
from cfpp.errors import QueryError
from cfpp.handlers.lags import Lag
from cfpp.reading.long_models import check_lag
from cfpp.reading.tracer import Tracer
from cfpp.runtime.isolation import isolated
from cfpp.structure import validity
from cfpp.structure.operators import OperatorGraph, Source
from cfpp.structure.rows import SiteNodes, analyse_rows
from cfpp.structure.variables import Program
from cfpp.worlds.intervention import Readable

TIME = "the period's time"  # the name under which it is supplied
_ROWS = 37


class Date:
    """A period's time, where times are dates. It can be compared with a date, or with its text."""

    def __init__(self, period: Tensor, panel: Panel) -> None:
        self._period, self._panel = period, panel

    def _periods_of(self, time: Any) -> range:
        return self._panel.periods_within(time, "The time in a rule")

    def __getattr__(self, field: str) -> Tensor:
        """A numeric field of pandas' dates, such as `year`, `month` or `day_of_week`."""
        by_period = getattr(self._panel.times, field, None)
        if not (isinstance(by_period, pd.Index) and by_period.dtype.kind == "i"):
            raise AttributeError(
                f"In a rule, `v.time` has no `{field}`. Compare it with a date, or use a numeric "
                "field such as `v.time.month`."
            )
        is_now = torch.tensor(self._panel.periods) == self._period
        return (torch.tensor(by_period.to_numpy()) * is_now).sum()

    def __ge__(self, time: Any) -> Tensor:
        return self._period >= self._periods_of(time).start

    def __gt__(self, time: Any) -> Tensor:
        return self._period >= self._periods_of(time).stop

    def __lt__(self, time: Any) -> Tensor:
        return ~(self >= time)

    def __le__(self, time: Any) -> Tensor:
        return ~(self > time)

    def __eq__(self, time: Any) -> Tensor:  # type: ignore[override]
        if not self._periods_of(time):
            raise QueryError(f"A rule asks for the time {time}, but the table has {self._panel}.")
        return (self >= time) & (self <= time)

    def __ne__(self, time: Any) -> Tensor:  # type: ignore[override]
        return ~(self == time)


class SoFarInTime(Mapping[str, Tensor]):
    """What a rule gets: the period's variables so far, with `lag` and `time`."""

    def __init__(self, so_far: Readable, panel: Panel, meet: Callable[[Lag | str], None]) -> None:
        """`meet` is told of each thing before it is read."""
        self._so_far, self._panel, self._meet = so_far, panel, meet

    def __getitem__(self, name: str) -> Tensor:
        if name in self._so_far:
            self._meet(name)
        return self._so_far[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._so_far)

    def __len__(self) -> int:
        return len(self._so_far)

    def lag(self, name: str, steps: int = 1, initial: Any = None) -> Tensor:
        """A variable's value in an earlier period of the same unit, in the changed world.

        Parameters
        ----------
        name, steps, initial
            As in `cfpp.lag`. A rule acts in the first period too, so it needs the `initial`.

        Returns
        -------
        torch.Tensor
            One value for each unit.
        """
        if initial is None:
            raise QueryError(
                "A rule also acts in a unit's first period, so its lags need a value before that, "
                f"as in `v.lag({name!r}, initial=0)`."
            )
        self._meet(lag := Lag.of(name, steps, initial))
        initial = self._so_far.code(name, initial) if isinstance(initial, str) else initial
        arguments = {k: self._so_far.supplied(k) for k in (lag.argument, lag.has_past)}
        return self._so_far.named(lag.value(arguments, initial), name)

    @property
    def time(self) -> Tensor | Date:
        self._meet(TIME)
        number = self._so_far.supplied(TIME)
        return number if self._panel.grid.is_numeric else Date(number, self._panel)


@dataclass(frozen=True, eq=False)
class Rule:
    """A user's rule, with all that it reads. It is called with one period's variables so far."""

    function: Callable[[SoFarInTime], Any]
    name: str
    panel: Panel
    reads: frozenset[Lag | str]
    branches_on_time: bool

    @property
    def lags(self) -> list[Lag]:
        return sorted(read for read in self.reads if isinstance(read, Lag))

    def _meet(self, read: Lag | str) -> None:
        if read not in self.reads:
            raise _not_row_by_row(self.name)

    def __call__(self, so_far: Readable) -> Any:
        return self.function(SoFarInTime(so_far, self.panel, self._meet))


def _not_row_by_row(name: str) -> QueryError:
    return QueryError(
        f"The rule for {name!r} looks across units, or takes a variable out of torch. Over time, a "
        "rule must treat each unit by its own values. Compute any mean or median outside it, and "
        "write `torch.where`, `&` and `|` in place of `if`, `and` and `or`."
    )


class _RecordedRun:
    """One run of a rule on made-up values, with its operators recorded."""

    def __init__(self, program: Program, time: float, familiar: set[object]) -> None:
        self.program, self.time, self.tracer = program, time, Tracer(_ROWS, familiar, {})
        self.reads: set[Lag | str] = set()
        self.fillers = {name: v.filler(_ROWS) for name, v in program.variables.items()}
        self.axes: dict[Source, int] = {}

    def _meet(self, read: Lag | str) -> None:
        self.reads.add(read)
        if isinstance(read, Lag):
            check_lag(self.program, read)
            self.fillers[read.argument] = self.fillers[self.program.target(read.name).variable.name]
            self.fillers[read.has_past] = torch.ones(_ROWS)

    def _read(self, name: str) -> Tensor:
        if name == TIME:
            return self.tracer.variable(torch.tensor(self.time), Source("param", name))
        if name not in self.program.variables or self.program.variables[name].per_unit:
            self.axes[Source("site", name)] = 0
        return self.tracer.variable(self.fillers[name], Source("site", name))

    def run(self, function: Callable[[SoFarInTime], Any], name: str, panel: Panel) -> bool:
        """Whether it treats each row by that row's own values."""
        variable = self.program.target(name).variable
        with self.tracer:
            result = Readable(self.program, variable.name, self._read).give_to(
                lambda so_far: function(SoFarInTime(so_far, panel, self._meet))
            )
            self.tracer.collect_escapes()
            self.escaped = {s for escape in self.tracer.escapes for s in escape.node.sources}
            if isinstance(result, torch.distributions.Distribution):
                result = validity.log_density(result, self.fillers[variable.name])
        if any(source.origin == "site" for source in self.escaped) or isinstance(result, pd.Series):
            return False
        if not isinstance(result, Tensor):
            return True
        axes = self.axes | ({Source("site", ""): 0} if result.dim() else {})
        graph = OperatorGraph(self.tracer.recorder.nodes, {})
        nodes = SiteNodes(self.tracer.node(result), None)
        rows = analyse_rows(graph, {"": nodes}, axes, _ROWS, through_zeros=False)
        return not (rows.mixing or rows.pooled or rows.unproven or rows.positional)


def rule_of(
    function: Callable[[SoFarInTime], Any], name: str, program: Program, panel: Panel
) -> Rule:
    """Try a rule for a variable of a period's `program`: at every time, if Python reads that."""
    reads, familiar, branches = set[Lag | str](), set[object](), False
    with isolated(), torch.no_grad():
        for time in panel.grid.numbers_of(panel.periods).tolist():
            for _ in range(2):  # the first run makes the rule's constants familiar
                recorded = _RecordedRun(program, time, familiar)
                is_by_row = recorded.run(function, name, panel)
            if not is_by_row:
                raise _not_row_by_row(name)
            reads, branches = reads | recorded.reads, branches or bool(recorded.escaped)
            if not branches:
                break
    return Rule(function, name, panel, frozenset(reads), branches)
