"""Whether a column's labels suit the way that the model uses it."""

from dataclasses import replace

from cfpp.data.labels import Labels
from cfpp.errors import DataError, listing
from cfpp.program.dependence import Lookup
from cfpp.program.survey import Survey
from cfpp.program.variables import Variable


def settle(variable: Variable, runs: list[Survey]) -> Variable:
    """Keep the labels that are codes to the model, drop those that are numbers, or refuse."""
    lookups = {
        source.column: lookup
        for run in runs
        for source, lookup in run.tracer.lookups.items()
        if source.name == variable.argument
    }
    summed = {s.column for run in runs for s in run.tracer.summed if s.name == variable.argument}
    kept = {}
    for column, labels in variable.labels.items():
        name = variable.columns[column or 0]
        if variable.kind == "argument":
            in_sums = column in summed or (column is None and bool(summed))
            _check_argument(name, labels, lookups.get(column), in_sums)
        elif variable.classes:
            _check_classes(name, labels, variable)
        elif labels.numbers:
            continue
        elif variable.kind == "sample" and not (variable.discrete and labels.ordered):
            raise _unordered(name, labels, f"is a {variable.family}")
        kept[column] = labels
    return replace(variable, labels=kept, lookups=lookups)


def _unordered(name: str, labels: Labels, use: str) -> DataError:
    return DataError(
        f"Column {name!r} holds the labels {listing(labels.levels)}, but in the model it {use}, "
        "which needs numbers or an order. Convert it to numbers or to indicator columns, or give "
        "the order with `pd.Categorical(column, categories=[...], ordered=True)`."
    )


def _too_few(name: str, labels: Labels, size: int) -> DataError:
    return DataError(
        f"Column {name!r} has {len(labels.levels)} label(s), {listing(labels.levels)}, but the "
        f"model has {size} classes for it. List them all, in the model's order, with "
        "`pd.Categorical(column, categories=[...])`, or give the codes."
    )


def _check_classes(name: str, labels: Labels, variable: Variable) -> None:
    if labels.are_codes:
        return
    if len(labels.levels) != variable.classes:
        raise _too_few(name, labels, variable.classes or 0)
    rising = labels.numbers and list(labels.numbers) == sorted(labels.numbers)
    if variable.ordered and not (labels.ordered or rising):
        raise _unordered(name, labels, f"is an ordered {variable.family}")


def _check_argument(name: str, labels: Labels, lookup: Lookup | None, in_sums: bool) -> None:
    count = len(labels.levels)
    if not labels.declared and count < (lookup.size if lookup else 2):
        raise _too_few(name, labels, lookup.size if lookup else 2)
    if labels.look_like_amounts and not lookup:
        raise DataError(
            f"Column {name!r} holds the text {listing(labels.levels)}, and the model would get the "
            "codes 0, 1, ... and not those amounts. Convert it to numbers, or if codes are meant, "
            "say so with `.astype('category')`."
        )
    if lookup or not in_sums or count < 3 or labels.are_codes:
        return
    if labels.numbers:
        raise DataError(
            f"Column {name!r} is categorical, with levels {listing(labels.levels)}, and the model "
            "does arithmetic with it. Say which is meant: `.astype(float)` for those numbers, or "
            "`.cat.codes` for 0, 1, 2, ..."
        )
    if not labels.ordered:
        raise _unordered(name, labels, "enters arithmetic")
