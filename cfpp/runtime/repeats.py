"""Answering a small question again, for other values, without running the model.

The third time that it is asked, the run is traced with only those values as inputs. After that,
torch repeats just the operators that they reach. Compiled loops would round differently, and two
worlds that tie would then seem to differ.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from cfpp.compiling.tracing import Function, Trace, trace

_REMEMBERED = 4  # questions
_RUNS_BEFORE_TRACING = 2


@dataclass
class _Question:
    """How often one was asked, its last values with their answers, and any trace."""

    times: int = 0
    last: tuple[Sequence[Tensor], Sequence[Tensor]] | None = None
    trace: Trace | None = None


def _gives(graph: Trace, values: Sequence[Tensor], answers: Sequence[Tensor]) -> bool:
    pairs = zip(graph.run(*values), answers, strict=True)
    return all(((a == b) | (a.isnan() & b.isnan())).all() for a, b in pairs)


class RepeatedQuestions:
    """The last few questions that were put to one abduction. Use it only under `isolated`."""

    def __init__(self) -> None:
        self._questions = OrderedDict[Hashable, _Question]()

    def __reduce__(self) -> Any:
        return RepeatedQuestions, ()

    def answer(
        self, key: Hashable, make_function: Callable[[], Function], values: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """`make_function()(*values)`, where `key` stands for all else that the function reads."""
        question = self._questions[key] = self._questions.pop(key, _Question())
        if len(self._questions) > _REMEMBERED:
            self._questions.popitem(last=False)
        question.times += 1
        try:
            if question.times == _RUNS_BEFORE_TRACING + 1 and question.last:
                graph = trace(make_function(), values)
                question.trace = graph if _gives(graph, *question.last) else None
            if question.trace:
                return question.trace.run(*values)
        except (RuntimeError, IndexError):  # the function itself will answer, or name the fault
            pass
        answers = make_function()(*values)
        question.last = [a.clone() for a in values], [a.clone() for a in answers]
        return answers
