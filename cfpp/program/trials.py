"""Finding arguments with which a model runs, and surveying it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.data.labels import Labels
from cfpp.data.table import Table
from cfpp.errors import CfppError, DataError, ModelError, listing, nearest
from cfpp.handlers import sites
from cfpp.program.spec import Spec, each, labels_in, numbers_in
from cfpp.program.survey import Points, Survey, mixed_kinds
from cfpp.program.sweep import different_sites


def missing_argument(spec: Spec, table: Table, name: str) -> DataError:
    column = each(spec.columns.get(name, name))[0]
    return DataError(
        f"The model's argument {name!r} has no column {column!r} in the data. "
        f"{nearest(column, list(table.entries))}{table.misread} Rename the column, map it with "
        f"`SCM(model, columns={{{name!r}: ...}})`, or give the argument a default. A model that "
        "takes a whole table or dict must take each column as an argument instead."
    )


@dataclass(frozen=True)
class Trial:
    """A way of calling the model."""

    spec: Spec
    table: Table
    points: Points
    one_unit: bool = False
    arrays: dict[str, Tensor] = field(default_factory=dict)  # rows first, with no gaps
    made_up: frozenset[str] = frozenset()  # those of `arrays` that the table does not have
    labels: dict[str, dict[int | None, Labels]] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    closed: dict[str, Tensor] = field(default_factory=dict)  # each `obs=` that is no argument
    shared: frozenset[str] = frozenset()  # sites that are shared although the data names them

    @property
    def probe_rows(self) -> int:
        """A size that holds every row, so that a count of groups is unchanged, and some more."""
        return max(len(self.table.units) + 3, 37)

    def start(self, rows: int | None, scale: float = 1.0) -> Survey:
        table = self.table
        columned = {
            name
            for name in (*table.entries, *self.spec.columns)
            if isinstance(name, str) and self.spec.locate(table, name)
        }
        return Survey(
            rows, self.points, self.spec.noise, columned - self.shared, scale, self.closed
        )

    def finish(self, survey: Survey, first_row: int = 0) -> Survey:
        n = len(self.table.units)
        rows = (torch.arange(survey.rows or 1) + first_row) % n
        arrays = {k: v[rows if survey.rows else rows[0]] for k, v in self.arrays.items()}
        return survey.go(self.spec.model, arrays, self.constants)

    def survey(self, rows: int | None, scale: float = 1.0, first_row: int = 0) -> Survey:
        return self.finish(self.start(rows, scale), first_row)

    def without(self, names: set[str]) -> "Trial":
        arrays = {k: v for k, v in self.arrays.items() if k not in names}
        return replace(self, arrays=arrays, made_up=self.made_up - names)


def first_trial(spec: Spec, table: Table, points: Points) -> Trial:
    """Every column as float64, and a made-up array for each argument that might be an `obs=`."""
    arrays, labels, constants, made_up = {}, {}, {}, set()
    for name, parameter in spec.parameters.items():
        columns = spec.locate(table, name)
        if columns == name and not table.units.single and not table.shape(name):
            constants[name] = table.entries[name]
        elif columns is not None:
            labels[name] = labels_in(table, columns)
            values = numbers_in(table, columns, labels[name]).values
            # What is missing or infinite is dealt with once it is known whose it is.
            filler = np.where(np.isfinite(values), values, -np.inf).max(0)
            filler = np.where(np.isfinite(filler), filler, 1.0)
            arrays[name] = torch.tensor(np.where(np.isfinite(values), values, filler))
        elif parameter.default is None or parameter.default is parameter.empty:
            wide = spec.columns.get(name)
            shape = (len(wide),) if isinstance(wide, tuple) else ()
            arrays[name] = torch.ones(len(table.units), *shape)
            made_up.add(name)
    return Trial(spec, table, points, False, arrays, frozenset(made_up), labels, constants)


def _other_dtypes(trial: Trial, survey: Survey) -> Iterator[Trial]:
    """The same columns as Booleans or integers, starting with those that the model tripped on.

    Booleans come first: `~t` and `mean[t]` also run on integers, and mean something else.
    """
    unsettled = {k: v for k, v in trial.arrays.items() if v.dtype != torch.long}
    whole = [k for k, v in unsettled.items() if (v.double() % 1 == 0).all()]
    binary = [
        k
        for k in whole
        if unsettled[k].is_floating_point() and (unsettled[k] * (1 - unsettled[k]) == 0).all()
    ]
    last = {source.name for source in survey.tracer.last if source.origin == "argument"}
    changes: list[dict[str, torch.dtype]] = []
    for suspect in (True, False):
        for names, dtype in ((binary, torch.bool), (whole, torch.long)):
            names = [k for k in names if (k in last) == suspect]
            changes += [{k: dtype} for k in names] + [dict.fromkeys(names, dtype)] * suspect
    for change in filter(None, changes):
        arrays = {k: v.to(change.get(k, v.dtype)) for k, v in trial.arrays.items()}
        yield replace(trial, arrays=arrays)


def _attempt(trial: Trial, rows: int | None) -> tuple[Survey, Exception | None]:
    survey = trial.start(rows)
    try:
        return trial.finish(survey), None
    except CfppError:
        raise
    except Exception as error:
        return survey, error


def _with_dtypes(trial: Trial, rows: int | None) -> tuple[Trial, Survey]:
    """A column is float64 unless the model cannot run with that: `a[group]` needs integers.

    So the answer does not depend on how the table happened to store the column.
    """
    survey, error = _attempt(trial, rows)
    while error:
        for other in _other_dtypes(trial, survey):
            further, failure = _attempt(other, rows)
            moved = further.tracer.operations > survey.tracer.operations
            if failure is None or moved or ("out of bounds" in str(failure)):
                trial, survey, error = other, further, failure
                break
        else:
            raise _explain(trial, survey, error)
    return trial, survey


def _explain(trial: Trial, survey: Survey, error: Exception) -> Exception:
    """Blame the data where it is at fault. Otherwise the model's own error is the clearest."""
    tripped = sorted(s.name for s in survey.tracer.last if s.origin == "argument")
    required = [k for k in trial.made_up if trial.spec.parameters[k].default is not None]
    if blamed := [k for k in required if k in tripped]:
        return missing_argument(trial.spec, trial.table, blamed[0])
    if isinstance(error, IndexError) and tripped and "dimension" not in str(error).split("for")[0]:
        for name in (k for k in tripped if None in trial.labels.get(k, {})):
            levels = trial.labels[name][None].levels
            return DataError(
                f"Column {name!r} has {len(levels)} labels, {listing(levels, 10)}, which is more "
                f"than the model has room for ({error}). Look for a misspelt one, or enlarge the "
                "model."
            )
        explained = DataError(
            f"The model uses {listing(dict.fromkeys(tripped))} as an index, and failed: {error}. "
            "An index holds whole numbers from 0; `.astype('category')` codes a column that way."
        )
        explained.__cause__ = error
        return explained
    if isinstance(error, KeyError) and any(
        p.kind is p.VAR_KEYWORD for p in sites.signature(trial.spec.model).parameters.values()
    ):
        return ModelError(
            f"The model reads {error} from `**` arguments. Name each column as an argument."
        )
    shapes = {k: tuple(v.shape) for k, v in trial.arrays.items() if k not in trial.made_up}
    error.add_note(f"cfpp was running the model on the data, whose arrays have shapes {shapes}.")
    if required:
        error.add_note(str(missing_argument(trial.spec, trial.table, required[0])))
    return error


def carried_site(survey: Survey, argument: str) -> list[str]:
    """The sites whose `obs=` is this argument, give or take a cast or a reshape."""
    given = survey.arguments[argument].double()
    found = []
    for seen in survey.sites.values():
        only = {(s.origin, s.name) for s in seen.obs_reads} == {("argument", argument)}
        if only and seen.obs is not None and seen.obs.numel() == given.numel():
            obs = seen.obs.double()
            if survey.rows in obs.shape:
                obs = obs.movedim(obs.shape.index(survey.rows), 0)
            if torch.equal(obs.flatten(), given.flatten()):
                found.append(seen.name)
    return found


def settle(trial: Trial, rows: int | None) -> Trial:
    """Choose dtypes, and let each argument that is not an `obs=` fall back on its default."""
    optional = {k for k in trial.made_up if trial.spec.parameters[k].default is None}

    def observed(candidate: Trial) -> set[str]:
        try:
            survey = _with_dtypes(candidate, rows)[1]
        except Exception:  # the model wanted its default; if not, the last run below says so
            return set()
        return {k for k in optional & candidate.made_up if carried_site(survey, k)}

    kept = observed(trial) if optional else set()
    for name in sorted(optional - kept) if len(optional) > 1 else ():
        kept = kept | observed(trial.without(optional - kept - {name}))
    return _with_dtypes(trial.without(optional - kept), rows)[0]


def surveys(trial: Trial, rows: int | None) -> list[Survey]:
    """Several runs on values that keep the model finite; more of them if it has branches."""
    for scale in (1.0, 1e-3, 1e-6):
        first = trial.survey(rows, scale)
        if all(seen.finite for seen in first.sites.values()):
            break
    else:
        scale = 1e-3
    count = 12 if first.tracer.branched else 2
    runs = [first, *(trial.survey(rows, scale, first_row=i) for i in range(1, count))]
    for run in runs:
        if set(run.sites) != set(first.sites):
            raise different_sites(set(run.sites) ^ set(first.sites))
        for name, seen in run.sites.items():
            if (seen.kind, seen.support.is_discrete) != (
                first.sites[name].kind,
                first.sites[name].support.is_discrete,
            ):
                raise mixed_kinds(name)
    return runs
