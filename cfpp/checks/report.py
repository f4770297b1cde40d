"""What a check returns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from cfpp.errors import QueryError
from cfpp.estimands.summary import Summary
from cfpp.fit import Fit
from cfpp.structure.spec import Spec
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.scoring import event_in_words

LEVEL = 0.01  # the chance of a false alarm in one check, over all its tests
MIN_ROWS = 20  # with fewer, a test that finds nothing has shown nothing


class Report(Summary):
    """A table of numbers, with `passed`, a `verdict` in words, and `plot()`.

    `passed` is True, False, or None if the check could test nothing. The verdict then says why.
    """

    _metadata: ClassVar[list[str]] = ["notes", "passed", "_draw"]
    passed: bool | None
    _draw: Callable[..., Any]

    @property
    def _constructor(self) -> type:
        return Report

    @property
    def verdict(self) -> str:
        """What the check found, and if it failed, what to do."""
        return " ".join(self.notes)

    def plot(self, ax: Any = None) -> Any:
        """Draw the check's picture.

        Parameters
        ----------
        ax
            The axes to draw on. By default there is a new figure.

        Returns
        -------
        matplotlib.axes.Axes
            The axes that were drawn on, or several if the picture has panels.
        """
        return self._draw(ax)


def report(
    table: pd.DataFrame | Mapping[str, Any],
    passed: bool | None,
    notes: Sequence[str],
    draw: Callable[[Any], Any],
) -> Report:
    result = Report(table)
    result.passed = None if passed is None else bool(passed)
    result.notes, result._draw = tuple(filter(None, notes)), draw
    return result


def outcome_in_words(outcome: str, event: Any) -> str:
    """What an effect is on: the outcome itself, or the probability of an event."""
    if event is None:
        return repr(outcome)
    return f"the probability of {event_in_words(outcome, event)}"


def too_few_rows(count: int, what: str) -> str:
    """Why a check of `what` says nothing, or "" if it has enough rows."""
    if count >= MIN_ROWS:
        return ""
    return f"There are too few rows to check {what}: it has {count}, and needs {MIN_ROWS}."


def alarms(p_values: Any, level: float) -> np.ndarray:
    """Which tests fail, keeping the chance of any false alarm under `level` (Bonferroni)."""
    p_values = np.asarray(p_values, dtype=float)
    return p_values * max(np.isfinite(p_values).sum(), 1) < level


def abduction_of(fit: Fit) -> Abduction:
    if not isinstance(fit, Fit):
        raise QueryError(
            f"A check takes a Fit, not a {type(fit).__name__}. Get one with `SCM(model).fit(data)`."
        )
    refuse_long(fit.scm._spec)
    return fit._abduction


def refuse_long(spec: Spec) -> None:
    if spec.timing:
        raise QueryError(
            "This check takes the rows for independent units. For a long table, use `cfpp.audit`, "
            "or `natural_course`, `plan_positivity`, `marginal_structural` and `noise_over_time`."
        )
