"""Finding arguments with which a model runs, and capturing it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.data.labels import Labels
from cfpp.data.table import Table
from cfpp.errors import CfppError, DataError, ModelError, counted, listing, nearest
from cfpp.handlers import sites
from cfpp.reading.capture import Capture, Params, mixed_kinds
from cfpp.runtime.execution import ModelFailure, attempt
from cfpp.runtime.model_run import different_sites
from cfpp.structure.spec import KeyWanted, Spec, each, numbers_in

_FEWEST_ROWS = 37  # in a capture; an unusual length, so that no other axis is taken for the rows
_VALUE_SCALES = 1.0, 1e-3, 1e-6  # of the made-up values, tried in turn until the model is finite
_RUNS, _RUNS_WITH_BRANCHES = 2, 12


def missing_argument(spec: Spec, table: Table, name: str) -> DataError:
    column = each(spec.columns.get(name, name))[0]
    if not table.entries:
        return DataError(
            f"The model's argument {name!r} has no column {column!r}, as the data has none at all. "
            "Pass a table of the arguments, or give the argument a default."
        )
    return DataError(
        f"The model's argument {name!r} has no column {column!r} in the data. "
        f"{nearest(column, list(table.entries))}{table.misread} Rename the column, map it with "
        f"`SCM(model, columns={{{name!r}: ...}})`, or give the argument a default. A model that "
        f'takes a whole table must read it as a dict of tensors, as in `{name}["age"]`.'
    )


def probe_rows(table: Table) -> int:
    """A size that holds every row, so that a count of groups is unchanged, and some more."""
    return max(len(table.units) + 3, _FEWEST_ROWS)


@dataclass(frozen=True)
class CallArguments:
    """A way of calling the model."""

    spec: Spec
    table: Table
    params: Params
    one_unit: bool = False
    for_fit: bool = False
    arrays: dict[str, Tensor] = field(default_factory=dict)  # rows first, with no gaps
    made_up: frozenset[str] = frozenset()  # those of `arrays` that the table does not have
    labels: dict[str, dict[int | None, Labels]] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    closed: dict[str, Tensor] = field(default_factory=dict)  # each `obs=` that is no argument
    familiar: set[object] = field(default_factory=set)  # the constants that captures have met
    unreadable: DataError | None = None  # about a column that has zeros in place of its cells
    shared: frozenset[str] = frozenset()  # sites that are shared although the data names them

    @property
    def probe_rows(self) -> int:
        return probe_rows(self.table)

    def start(self, rows: int | None, scale: float = 1.0) -> Capture:
        table = self.table
        columned = {
            name
            for name in (*table.entries, *self.spec.columns)
            if isinstance(name, str) and self.spec.locate(table, name)
        }
        return Capture(
            rows,
            self.params,
            self.spec.noise,
            columned - self.shared,
            scale,
            self.closed,
            self.familiar,
        )

    def finish(self, capture: Capture, first_row: int = 0) -> Capture:
        n = len(self.table.units)
        rows = (torch.arange(capture.rows or 1) + first_row) % n
        arrays = {k: v[rows if capture.rows else rows[0]] for k, v in self.arrays.items()}
        return capture.execute(self.spec, arrays, self.constants)

    def capture(self, rows: int | None, scale: float = 1.0, first_row: int = 0) -> Capture:
        return self.finish(self.start(rows, scale), first_row)

    def without(self, names: set[str]) -> "CallArguments":
        arrays = {k: v for k, v in self.arrays.items() if k not in names}
        return replace(self, arrays=arrays, made_up=self.made_up - names)


def first_arguments(spec: Spec, table: Table, params: Params) -> CallArguments:
    """Every column as float64, and a made-up array for each argument that might be an `obs=`."""
    arrays, constants, made_up = {}, {}, set()
    labels: dict[str, dict[int | None, Labels]] = {}
    unreadable: DataError | None = None
    lag_shapes = {lag.argument: shape for lag, shape in spec.lags.items()}
    for name, parameter in spec.parameters.items():
        columns = spec.locate(table, name)
        if columns == name and not table.units.single and not table.shape(name):
            constants[name] = table.entries[name]
        elif columns is not None:
            try:
                labels[name] = spec.labels_of(name, table, columns)
                values = numbers_in(table, columns, labels[name]).values
            except DataError as error:
                unreadable, values = unreadable or error, np.zeros(len(table.units))
            # What is missing or infinite is dealt with once it is known whose it is.
            filler = np.where(np.isfinite(values), values, -np.inf).max(0)
            filler = np.where(np.isfinite(filler), filler, 1.0)
            arrays[name] = torch.tensor(np.where(np.isfinite(values), values, filler))
        elif parameter.default is None or parameter.default is parameter.empty:
            wide = spec.columns.get(name)
            shape = (len(wide),) if isinstance(wide, tuple) else lag_shapes.get(name, ())
            arrays[name] = torch.ones(len(table.units), *shape)
            made_up.add(name)
    return CallArguments(
        spec,
        table,
        params,
        arrays=arrays,
        made_up=frozenset(made_up),
        labels=labels,
        constants=constants,
        unreadable=unreadable,
    )


def _other_dtypes(call: CallArguments, capture: Capture) -> Iterator[CallArguments]:
    """The same columns as Booleans or integers, starting with those that the model tripped on.

    Booleans come first: `~t` and `mean[t]` also run on integers, and mean something else.
    """
    unsettled = {k: v for k, v in call.arrays.items() if v.dtype != torch.long}
    whole = [k for k, v in unsettled.items() if (v.double() % 1 == 0).all()]
    binary = [
        k
        for k in whole
        if unsettled[k].is_floating_point() and (unsettled[k] * (1 - unsettled[k]) == 0).all()
    ]
    last = {source.name for source in capture.tracer.last if source.origin == "argument"}
    changes: list[dict[str, torch.dtype]] = []
    for suspect in (True, False):
        for names, dtype in ((binary, torch.bool), (whole, torch.long)):
            names = [k for k in names if (k in last) == suspect]
            changes += [{k: dtype} for k in names]
            if suspect:
                changes.append(dict.fromkeys(names, dtype))
    for change in filter(None, changes):
        arrays = {k: v.to(change.get(k, v.dtype)) for k, v in call.arrays.items()}
        yield replace(call, arrays=arrays)


def _attempt(call: CallArguments, rows: int | None) -> tuple[Capture, Exception | None]:
    capture = call.start(rows)
    result = attempt(call.finish, capture)
    if isinstance(result, ModelFailure) and isinstance(result.error, CfppError):
        raise result.error
    return capture, result.error if isinstance(result, ModelFailure) else None


def _with_dtypes(call: CallArguments, rows: int | None) -> tuple[CallArguments, Capture]:
    """A column is float64 unless the model cannot run with that: `a[group]` needs integers.

    So the answer does not depend on how the table happened to store the column.
    """
    capture, error = _attempt(call, rows)
    while error:
        for other in _other_dtypes(call, capture):
            further, failure = _attempt(other, rows)
            moved = further.tracer.operations > capture.tracer.operations
            if failure is None or moved or ("out of bounds" in str(failure)):
                call, capture, error = other, further, failure
                break
        else:
            raise _explain(call, capture, error)
    return call, capture


def _explain(call: CallArguments, capture: Capture, error: Exception) -> Exception:
    """Blame the data where it is at fault. Otherwise the model's own error is the clearest."""
    tripped = sorted(s.name for s in capture.tracer.last if s.origin == "argument")
    made_up = call.made_up.difference(call.spec.lag_arguments)
    required = [k for k in made_up if call.spec.parameters[k].default is not None]
    if any(lag.argument in tripped for lag in call.spec.lags):
        error.add_note("If a lag is of a vector, give `initial=` in the vector's shape.")
    if blamed := [k for k in required if k in tripped]:
        return missing_argument(call.spec, call.table, blamed[0])
    if isinstance(error, IndexError) and tripped and "dimension" not in str(error).split("for")[0]:
        if labelled := [name for name in tripped if None in call.labels.get(name, {})]:
            name = labelled[0]
            levels = call.labels[name][None].levels
            return DataError(
                f"Column {name!r} has {counted(len(levels), 'label')}, {listing(levels, 10)}, "
                f"which is more than the model has room for ({error}). Look for a misspelt one, or "
                "enlarge the model."
            )
        explained = DataError(
            f"The model uses {listing(dict.fromkeys(tripped))} as an index, and failed: {error}. "
            "An index holds whole numbers from 0; `.astype('category')` codes a column that way."
        )
        explained.__cause__ = error
        return explained
    if isinstance(error, AttributeError) and isinstance(error.obj, Tensor) and required:
        argument = capture.argument_that_is(error.obj)
        if argument and error.name in ("get", "keys", "items"):  # it is used as a dict
            raise KeyWanted(argument, None)
        return missing_argument(call.spec, call.table, required[0])
    if call.spec.dicts and (isinstance(error, AttributeError) or "builtin_function" in str(error)):
        return ModelError(
            f"The model failed with {error!r}. For {listing(call.spec.dicts)} it gets a dict "
            'of tensors, not a DataFrame: write `data["x"]` for `torch.tensor(data["x"].values)`.'
        )
    if isinstance(error, KeyError) and any(
        p.kind is p.VAR_KEYWORD for p in sites.signature(call.spec.model).parameters.values()
    ):
        return ModelError(
            f"The model reads {error} from `**` arguments. Name each column as an argument."
        )
    shapes = {k: tuple(v.shape) for k, v in call.arrays.items() if k not in call.made_up}
    error.add_note(f"cfpp was running the model on the data, whose arrays have shapes {shapes}.")
    if required:
        error.add_note(str(missing_argument(call.spec, call.table, required[0])))
    return error


def settle(call: CallArguments, rows: int | None) -> CallArguments:
    """Choose dtypes, and let each argument that is not an `obs=` fall back on its default."""
    optional = {k for k in call.made_up if call.spec.parameters[k].default is None}

    def observed(candidate: CallArguments) -> set[str]:
        result = attempt(_with_dtypes, candidate, rows)
        if isinstance(result, ModelFailure):
            return set()  # the model wanted its default; if not, the last run below says so
        return {k for k in optional & candidate.made_up if result[1].sites_observing(k)}

    kept = observed(call) if optional else set()
    if len(optional) > 1:  # one of them may have spoilt that run, so the rest are tried one by one
        for name in sorted(optional - kept):
            kept = kept | observed(call.without(optional - kept - {name}))
    return _with_dtypes(call.without(optional - kept), rows)[0]


def captures(call: CallArguments, rows: int | None) -> list[Capture]:
    """Several runs on values that keep the model finite; more of them if it has branches."""
    for scale in _VALUE_SCALES:
        first = call.capture(rows, scale)
        if all(record.finite for record in first.sites.values()):
            break
    else:
        scale = _VALUE_SCALES[1]
    has_branches = any(escape.steers for escape in first.tracer.escapes)
    count = _RUNS_WITH_BRANCHES if has_branches else _RUNS
    runs = [first, *(call.capture(rows, scale, first_row=i) for i in range(1, count))]
    for run in runs:
        if set(run.sites) != set(first.sites):
            raise different_sites(set(run.sites) ^ set(first.sites))
        for name, record in run.sites.items():
            as_first = first.sites[name]
            is_as_discrete = record.support.is_discrete == as_first.support.is_discrete
            if record.kind != as_first.kind or not is_as_discrete:
                raise mixed_kinds(name)
    return runs
