"""Whether a column's labels suit the way that the model uses it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from cfpp.data.labels import GroupLabels, Labels
from cfpp.errors import DataError, counted, listing
from cfpp.handlers.lags import Lag
from cfpp.reading.analysis import Analysis
from cfpp.structure.dependence import CodeUses, Lookup, offset_from_variable, uses_of_codes
from cfpp.structure.operators import Source
from cfpp.structure.variables import Variable


def settle_labels(
    variables: Mapping[str, Variable], analyses: Sequence[Analysis], lags: Collection[Lag]
) -> dict[str, Variable]:
    """Keep the labels that are codes to the model, drop those that are numbers, or refuse."""
    settled = {name: _settled(v, analyses) for name, v in variables.items()}
    coded = {
        source: (v, column)
        for v in settled.values()
        for column, labels in v.labels.items()
        for source in _sources(v, column, lags)
        if not labels.are_codes
    }
    if not coded:
        return settled
    with_children = {parent for v in variables.values() for parent in v.parents}
    for analysis in analyses:
        records = analysis.capture.sites.values()
        # A whole number that other sites read may be a step on the way to an index.
        mechanisms = {
            r.name: r.inputs
            for r in records
            if r.kind != "deterministic"
            or r.value.is_floating_point()
            or r.name not in with_children
        }
        escaped = (
            escape.node
            for escape in analysis.capture.tracer.escapes
            if not escape.as_index and (escape.steers or offset_from_variable(escape.node) == 0)
        )
        uses = uses_of_codes(analysis.graph, coded, mechanisms, escaped)
        for source, (v, column) in coded.items():
            _check_uses(v, column, source, uses)
    return settled


def _sources(v: Variable, column: int | None, lags: Collection[Lag]) -> list[Source]:
    """The routes by which the model can get a variable's codes, or those of one column."""
    sources = [Source("site", v.name)] if v.is_site else []
    of_lags = [lag.argument for lag in lags if lag.name in (v.name, v.argument, *v.columns)]
    for argument in filter(None, [v.argument, *of_lags]):
        columns = range(v.shape[0]) if column is None and len(v.shape) == 1 else [column]
        sources += [Source("argument", argument, c) for c in columns]
    return sources


def _settled(variable: Variable, analyses: Sequence[Analysis]) -> Variable:
    lookups = {
        source.column: lookup
        for analysis in analyses
        for source, lookup in analysis.lookups.items()
        if source.name == variable.argument
    }
    kept = {}
    for column, labels in variable.labels.items():
        name = variable.columns[column or 0]
        if variable.kind == "argument":
            _check_argument(name, labels, lookups.get(column))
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
        f"Column {name!r} has {counted(len(labels.levels), 'label')}, {listing(labels.levels)}, "
        f"but the model has {size} classes for it. List them all, in the model's order, with "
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


def _check_argument(name: str, labels: Labels, lookup: Lookup | None) -> None:
    count = len(labels.levels)
    if not labels.declared and count < (lookup.size if lookup else 2):
        raise _too_few(name, labels, lookup.size if lookup else 2)
    if labels.look_like_amounts and not lookup:
        raise DataError(
            f"Column {name!r} holds the text {listing(labels.levels)}, and the model would get the "
            "codes 0, 1, ... and not those amounts. Convert it to numbers, or if codes are meant, "
            "say so with `.astype('category')`."
        )


def _check_uses_of_groups(name: str, labels: GroupLabels, source: Source, uses: CodeUses) -> None:
    """A group's code is only an index. It is not the label, and a new group gets the next one."""
    use = ""
    if source in uses.in_arithmetic:
        use = f"does arithmetic with it, for site {uses.in_arithmetic[source]!r}"
    elif compared := uses.compared.get(source):
        numbers = Labels(labels.levels).numbers
        if numbers and numbers != tuple(range(len(numbers))):
            use = f"compares it with {compared[0][0]:g}, at {compared[0][1]}"
    if use:
        raise DataError(
            f"Column {name!r} names groups, so the model gets the codes 0, 1, ... and not its "
            f"values, and it {use}. Use it only as an index. For its values, copy the column under "
            "another name, and take that as a further argument."
        )


def _check_uses(v: Variable, column: int | None, source: Source, uses: CodeUses) -> None:
    """Refuse a model that would take a label's code for an amount."""
    name, labels = v.columns[column or 0], v.labels[column]
    count = len(labels.levels)
    if isinstance(labels, GroupLabels):
        return _check_uses_of_groups(name, labels, source, uses)
    if labels.numbers:
        for number, place in uses.compared.get(source, ()):
            # Among the labels 1 to 5, the code 2 is that of 3. Which one is meant cannot be told.
            is_other_label = number in labels.numbers and labels.numbers.index(number) != number
            if not 0 <= number <= count - 1 or (is_other_label and count > 2):
                raise _codes_for_numbers(
                    v, name, labels, f"compares it with {number:g}, at {place}"
                )
    if count < 3:  # the codes of two labels are an indicator
        return
    if source in uses.in_arithmetic:
        use = f"does arithmetic with it, for site {uses.in_arithmetic[source]!r}"
        if labels.numbers:
            raise _codes_for_numbers(v, name, labels, use)
        if not labels.ordered:
            raise _unordered(name, labels, "enters arithmetic")
    if labels.numbers and source in uses.read_by_python:
        raise _codes_for_numbers(v, name, labels, "reads it as a Python number")


def _codes_for_numbers(v: Variable, name: str, labels: Labels, use: str) -> DataError:
    amounts = "`.astype(float)`"
    if v.is_site:  # its family needs the codes
        amounts = f"`torch.tensor({[float(n) for n in labels.numbers or ()]})[value]` in the model"
    return DataError(
        f"Column {name!r} is categorical, with levels {listing(labels.levels)}, so the model gets "
        f"the codes 0, 1, ... and it {use}. Say which is meant: {amounts} for those numbers, or "
        f"`.cat.rename_categories(range({len(labels.levels)}))` for the codes."
    )
