"""The Pyro model that formulas make."""

import inspect
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cfpp.data.labels import Labels
from cfpp.errors import ModelError, listing
from cfpp.formulas.columns import Column, ColumnValues
from cfpp.formulas.past import PastTerm
from cfpp.formulas.predictors import Constant, Predictor, ProcessTerm
from cfpp.handlers import hints
from cfpp.handlers.hints import Hints
from cfpp.handlers.units import units
from cfpp.structure.spec import FixesLabels
from cfpp.terms.families import Family


@dataclass(frozen=True, eq=False)
class Mechanism:
    """An outcome's family, with a predictor for each of its parameters."""

    outcome: str
    parents: tuple[str, ...]
    formulas: tuple[str, ...]  # as they were written
    family: Family
    predictors: tuple[Predictor | Constant, ...]
    is_imputation: bool = False  # it only stands in for the empty cells of a covariate

    @property
    def processes(self) -> list[ProcessTerm]:
        return [term for predictor in self.predictors for term in predictor.processes]

    def observed_in(self, table: ColumnValues) -> ColumnValues:
        """Its own columns, in the rows that have a value of its outcome, which is not given."""
        cells = {name: table.cells[name] for name in (self.outcome, *self.parents)}
        is_explained = self.family.gives(cells[self.outcome]) & table.are_defined(self.parents)
        return ColumnValues(table.columns, cells).take(is_explained)

    def describe(self) -> Iterator[str]:
        if self.is_imputation:
            given = f" from {listing(self.parents)}" if self.parents else ""
            yield f"The empty cells of {self.outcome!r} are imputed{given}"
        else:
            yield from self.formulas
        yield f"  family: {self.family.name}, with the {self.family.link} link"
        if self.family.classes and self.family.classes != ("0", "1"):
            yield f"  classes: {listing(self.family.classes, 20)}"
        yield from (f"  {line}" for predictor in self.predictors for line in predictor.describe())


class _ColumnParameter(inspect.Parameter):
    """A keyword of the model. It is named by a column, and so need not be an identifier."""

    def __init__(self, column: str) -> None:
        super().__init__("column", inspect.Parameter.KEYWORD_ONLY)
        self.column = column

    @property
    def name(self) -> str:
        return self.column


@dataclass(frozen=True, eq=False, repr=False)
class FormulaModel(FixesLabels):
    """A Pyro model with a site for each outcome, and a keyword argument for each other column.

    Under plain Pyro, pass each argument as a tensor, and a factor or a grouping as its codes.
    """

    columns: tuple[Column, ...]
    mechanisms: tuple[Mechanism, ...]  # causes before effects
    past: tuple[PastTerm, ...] = ()  # each is among the `columns` too, and after its source

    @cached_property
    def columns_by_name(self) -> dict[str, Column]:
        return {column.name: column for column in self.columns}

    @property
    def labels(self) -> Mapping[str, Labels | None]:
        return {column.name: column.labels for column in self.columns if not column.is_grouping}

    @cached_property
    def sites(self) -> dict[str, Mechanism]:
        return {mechanism.outcome: mechanism for mechanism in self.mechanisms}

    @cached_property
    def past_terms(self) -> dict[str, PastTerm]:
        return {term.name: term for term in self.past}

    @cached_property
    def _computed(self) -> set[str]:
        return {*self.sites, *self.past_terms}

    def _add_past(self, names: Iterable[str], rows: ColumnValues, cells: dict[str, Tensor]) -> None:
        """Give the `cells` of the rows those of these columns that read the past."""
        for term in (self.past_terms[k] for k in names if k in self.past_terms and k not in cells):
            self._add_past(term.needs, rows, cells)
            cells[term.name] = term.value(rows)

    def _within_levels(self, names: Iterable[str], rows: ColumnValues) -> ColumnValues:
        """A total that is a factor may pass its last level. A world refuses the rows that do."""
        cells = dict(rows.cells)
        for term in (self.past_terms[name] for name in names if name in self.past_terms):
            labels = self.columns_by_name[term.name].labels
            is_label = term.source not in self.past_terms and rows.columns[term.source].labels
            if labels and not (term.is_lag and is_label):
                last = len(labels.levels) - 1
                cells[term.name] = rows.cells[term.name].round().clamp(0, last)
                message = (
                    f"The mechanism of {{name}} has coefficients for `C({term.name})` from 0 to "
                    f"{last}, and meets another value {{where}}. Ask about a plan that stays "
                    "within those, as `estimands.event_study` does, or use that term as a number."
                )
                if (flaws := hints.flaws(message)) is not None:
                    flaws.append(cells[term.name] != rows.cells[term.name])
        return ColumnValues(rows.columns, cells)

    @cached_property
    def __signature__(self) -> inspect.Signature:
        names = (column.name for column in self.columns if column.name not in self._computed)
        return inspect.Signature(list(map(_ColumnParameter, names)))

    def __call__(self, /, **arguments: Any) -> None:
        if arguments.keys() != (names := self.__signature__.parameters).keys():
            raise ModelError(
                f"The model takes just the arguments {listing(names, 20)}. To give data to its "
                f"sites, {listing(self.sites)}, use `cfpp.condition`."
            )
        cells = {name: torch.as_tensor(arguments[name]) for name in names}
        size = next((len(column) for column in cells.values() if column.dim()), None)
        functions = [[p.draw(self._computed) for p in m.predictors] for m in self.mechanisms]
        rows = ColumnValues(self.columns_by_name, cells)
        with units(size):
            for mechanism, predictors in zip(self.mechanisms, functions, strict=True):
                self._add_past(mechanism.parents, rows, cells)
                if mechanism.processes and hints.is_ignored(mechanism.outcome):
                    values = [torch.zeros((), dtype=torch.float64)] * len(predictors)
                else:
                    known = self._within_levels(mechanism.parents, rows)
                    values = [predictor(known) for predictor in predictors]
                law = mechanism.family.distribution(values)
                about = Hints(imputation=mechanism.is_imputation)
                cells[mechanism.outcome] = hints.sample(mechanism.outcome, law, about)
            self._add_past(self.past_terms, rows, cells)  # the totals that only a lag reads

    def without(self, outcomes: Collection[str]) -> "FormulaModel":
        """The other mechanisms, to which any of these outcomes that they read is an argument."""
        kept = tuple(m for m in self.mechanisms if m.outcome not in outcomes)
        names = {name for m in kept for name in (m.outcome, *m.parents)}
        for term in reversed(self.past):
            if term.name in names:
                names |= {term.source, *term.needs}
        columns = tuple(column for column in self.columns if column.name in names)
        past = tuple(term for term in self.past if term.name in names)
        return replace(self, columns=columns, mechanisms=kept, past=past)

    def __repr__(self) -> str:
        outcomes = (m.outcome for m in self.mechanisms if not m.is_imputation)
        return f"formulas for {listing(outcomes)}"

    def __str__(self) -> str:
        imputations_last = sorted(self.mechanisms, key=lambda m: m.is_imputation)
        return "\n\n".join("\n".join(mechanism.describe()) for mechanism in imputations_last)
