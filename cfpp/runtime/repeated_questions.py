"""Answering a small question again, for other values, without running the model.

From the third time that it is asked, the run is traced with only those values as inputs, and torch
then repeats just the operators that they reach. Compiled loops would round differently, and two
worlds that tie would then seem to differ.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from cfpp.compiling.tracing import Function, Trace, trace

_RUNS_BEFORE_TRACING = 2


class Run(NamedTuple):
    """One run of the model: the values that were set, and the answers."""

    values: Sequence[Tensor]
    answers: Sequence[Tensor]


def _are_equal(these: Sequence[Tensor], those: Sequence[Tensor]) -> bool:
    pairs = zip(these, those, strict=True)
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


@dataclass
class Question:
    """What is known of one question: how often the model was run for it, and any trace."""

    runs: int = 0
    last: Run | None = None
    was_traced: bool = False
    trace: Trace | None = None  # if that succeeded, and gave the `last` answers again

    def note(self, values: Sequence[Tensor], answers: Sequence[Tensor]) -> None:
        self.runs += 1
        self.last = Run([a.clone() for a in values], [a.clone() for a in answers])

    def traced_answers(
        self, make_function: Callable[[], Function], values: Sequence[Tensor]
    ) -> list[Tensor] | None:
        """`make_function()(*values)` by way of a trace, or None if the function must be run."""
        is_due = self.runs >= _RUNS_BEFORE_TRACING and not self.was_traced
        try:
            # A trace is checked on the last run, which would show nothing at the same values.
            if is_due and self.last and not _are_equal(values, self.last.values):
                self.was_traced, graph = True, trace(make_function(), values)
                if _are_equal(graph.run(*self.last.values), self.last.answers):
                    self.trace = graph
            return self.trace.run(*values) if self.trace else None
        except (RuntimeError, IndexError):  # the function itself will answer, or name the fault
            return None
