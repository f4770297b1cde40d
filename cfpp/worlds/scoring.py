"""From a variable's values, which may be the codes of labels, to numbers that can be averaged."""

from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import dask.array as da
import numpy as np
import pandas as pd
import torch
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.structure.variables import Target, Variable
from cfpp.worlds.arrays import Aligned

Selection: TypeAlias = Tensor | pd.Interval  # some values: their codes, or a range of numbers


def codes_of(target: Target, value: Any, what: str) -> Tensor:
    """A value or label of a variable, or a list of them, as the numbers that the model sees."""
    values = np.array(list(value) if isinstance(value, list | tuple | set) else [value], object)
    return Aligned(values[None]).numbers(target.labels, what)[0]


def selection_of(target: Target, value: Any, what: str) -> Selection:
    """The values that a user means by a label, a list of labels, or an interval."""
    if not isinstance(value, pd.Interval):
        return codes_of(target, value, what)
    labels = target.labels
    if labels and labels.numbers:
        inside = [code for code, number in enumerate(labels.numbers) if number in value]
        if not inside:
            raise QueryError(f"{what} is {value}, which has none of {listing(labels.levels, 12)}.")
        return torch.tensor(inside, dtype=torch.float64)
    return value


def is_among(values: Tensor, wanted: Selection) -> Tensor:
    if isinstance(wanted, Tensor):
        return torch.isin(values, wanted)
    low = values >= wanted.left if wanted.closed_left else values > wanted.left
    return low & (values <= wanted.right if wanted.closed_right else values < wanted.right)


@dataclass(frozen=True, eq=False)
class Scoring:
    """A function of a variable's values: 1 in an `event`, or else a label's number, or the value.

    NaN stays NaN.
    """

    event: Selection | None = None
    amounts: tuple[float, ...] | None = None  # the number that each code stands for

    def __call__(self, values: Tensor) -> Tensor:
        if self.event is not None:
            scores = is_among(values, self.event).double()
        elif self.amounts is not None:
            scores = torch.tensor(self.amounts, dtype=torch.float64)[values.nan_to_num(0).long()]
        else:
            return values
        return torch.where(values.isnan(), values, scores)

    def of_array(self, values: Any) -> Any:
        """The same for a tensor, a NumPy array or a Dask array, as one of the same kind."""
        if self.event is None and self.amounts is None:
            return values
        if isinstance(values, da.Array):
            return values.map_blocks(self.of_array, dtype=float)
        if isinstance(values, np.ndarray):
            return self(torch.tensor(values, dtype=torch.float64)).cpu().numpy()
        return self(values)


def scored_part(variable: Variable) -> Literal["value", "modelled"]:
    """What to ask of a variable that will be scored: no masked filler, and no history cut short."""
    return "modelled" if variable.masked or variable.over_time else "value"


def own_scale(target: Target) -> Scoring:
    """Labels that are numbers count as those numbers. Any other value counts as it is."""
    return Scoring(amounts=target.labels.amounts if target.labels else None)


def _refuse_labelled_columns(target: Target, name: str) -> None:
    if target.column is None and target.variable.cell_shape and not target.labels:
        for column, labels in target.variable.labels.items():
            if labels.amounts or (not labels.numbers and len(labels.levels) > 2):
                raise QueryError(
                    f"The columns of {name!r} have labels of their own. Ask about one at a time, "
                    f"such as {target.variable.columns[column or 0]!r}."
                )


def _no_mean(name: str, levels: Any) -> QueryError:
    return QueryError(
        f"{name!r} has the classes {listing(levels)}, which have no mean. Say which to count, "
        f"as in `event={levels[-1]!r}`."
    )


def mean_scoring(target: Target, name: str, event: Any) -> Scoring:
    """The scoring for `World.mean`. The mean of two words is the share of the second."""
    _refuse_labelled_columns(target, name)
    v, labels = target.variable, target.labels
    if event is None:
        if labels and not labels.numbers and len(labels.levels) > 2:
            raise _no_mean(name, labels.levels)
        return own_scale(target)
    wanted = selection_of(target, event, "`event`")
    if isinstance(wanted, Tensor) and v.kind == "sample" and not (v.discrete or "Zero" in v.family):
        raise QueryError(
            f"{name!r} is continuous, so it equals `event` with probability 0. "
            "Give a range, as in `event=pd.Interval(0, np.inf)`."
        )
    return Scoring(event=wanted)


def outcome_scoring(target: Target, name: str, event: Any) -> Scoring:
    """The scoring for an estimand, whose sign may not rest on an order that nobody chose."""
    v, labels = target.variable, target.labels
    if event is None and labels and not labels.numbers:
        raise _no_mean(name, labels.levels)
    if event is None and (v.classes or 0) > 2 and not (v.ordered or own_scale(target).amounts):
        raise _no_mean(name, range(v.classes or 0))
    return mean_scoring(target, name, event)


def event_in_words(outcome: str, event: Any) -> str:
    """An event as a short text, such as "years in (0, 5]" or "grade = A or B"."""
    if isinstance(event, pd.Interval):
        return f"{outcome} in {event}"
    values = event if isinstance(event, list | tuple | set) else [event]
    return f"{outcome} = {' or '.join(map(str, values))}"
