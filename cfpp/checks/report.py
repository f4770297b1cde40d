"""What a check returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from cfpp.errors import QueryError
from cfpp.estimands.summary import Summary
from cfpp.fit import Fit
from cfpp.program.facts import Facts

LEVEL = 0.01  # the chance of a false alarm in one check, over all its tests


class Report(Summary):
    """A table of numbers, with `passed`, a `verdict` in words, and `plot()`."""

    _metadata: ClassVar[list[str]] = ["notes", "passed", "_draw"]
    passed: bool
    _draw: Callable[..., Any]

    @property
    def _constructor(self) -> type:
        return Report

    @property
    def verdict(self) -> str:
        return " ".join(self.notes)

    def plot(self, ax: Any = None) -> Any:
        """The check's picture."""
        return self._draw(ax)


def report(
    table: pd.DataFrame | Mapping[str, Any],
    passed: bool,
    notes: Sequence[str],
    draw: Callable[[Any], Any],
) -> Report:
    found = Report(table)
    found.passed, found.notes, found._draw = bool(passed), tuple(filter(None, notes)), draw
    return found


def alarms(p_values: Any, level: float) -> np.ndarray:
    """Which tests fail, keeping the chance of any false alarm under `level` (Bonferroni)."""
    p_values = np.asarray(p_values, dtype=float)
    return p_values * max(np.isfinite(p_values).sum(), 1) < level


def facts_of(fit: Fit) -> Facts:
    if not isinstance(fit, Fit):
        raise QueryError(
            f"A check takes a Fit, not a {type(fit).__name__}. Get one with `SCM(model).fit(data)`."
        )
    return fit._facts
