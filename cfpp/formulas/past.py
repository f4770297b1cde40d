"""The terms of a formula that read a unit's past: `lag`, `cumsum` and `cummean`.

To the rest of a formula, each is one more column, named as the term is written.
"""

import ast
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyro
import torch
from torch import Tensor

from cfpp.data.labels import Labels
from cfpp.data.panel import Panel
from cfpp.errors import ModelError
from cfpp.formulas.columns import Column, ColumnValues, defined
from cfpp.formulas.expressions import as_identifier, column_named, function_named, written
from cfpp.formulas.parsing import Formula, Term
from cfpp.handlers.lags import Lag, lag
from cfpp.reading.long_evidence import shifted
from cfpp.structure.evidence import Evidence


@dataclass(frozen=True)
class PastTerm:
    """A `lag`, `cumsum` or `cummean` of a `source`, which is a column or another such term."""

    function: str
    source: str
    steps: int = 1
    initial: float | str | None = None

    @property
    def name(self) -> str:
        steps = f", {self.steps}" if self.steps > 1 else ""
        initial = "" if self.initial is None else f", initial={self.initial!r}"
        return f"{self.function}({self.source}{steps}{initial})"

    @property
    def is_lag(self) -> bool:
        return self.function == "lag"

    def initial_cell(self, source: Column) -> float | None:
        """The `initial` as the model holds it: a label's code, or the number."""
        if self.initial is None:
            return None
        cell = source.labels.code(self.initial) if source.labels else self.initial
        if cell is None or isinstance(cell, str):
            hint = source.labels.hint(self.initial) if source.labels else "It holds numbers."
            raise ModelError(f"In `{self.name}`, {self.source!r} has no such value. {hint}")
        return float(cell)

    def value(
        self,
        rows: ColumnValues,
        earlier: Callable[[str, int, float | None], Tensor] = lag,
        site: Callable[[str, Tensor], Tensor] = pyro.deterministic,
    ) -> Tensor:
        """In a run of the model, unless `earlier` and `site` stand in for those of a run."""
        if self.is_lag:
            return earlier(self.source, self.steps, self.initial_cell(rows.columns[self.source]))
        if self.function == "cumsum":
            return site(self.name, earlier(self.name, 1, 0.0) + rows.amounts(self.source))
        count = f"count({self.source})"
        total = rows.cells[PastTerm("cumsum", self.source).name]
        return site(self.name, total / site(count, earlier(count, 1, 0.0) + 1))

    @property
    def needs(self) -> list[str]:
        """The columns of the same period that it is made from."""
        if self.is_lag:
            return []
        return [self.source if self.function == "cumsum" else PastTerm("cumsum", self.source).name]


def _constant(node: ast.expr, call: ast.Call) -> Any:
    try:
        value = ast.literal_eval(node)
    except ValueError:
        value = None
    if not isinstance(value, int | float | str):
        raise ModelError(
            f"In `{written(call)}`, `{written(node)}` must be a number or a label. To start from "
            "a baseline value, give it a row of its own, and leave `initial` out."
        )
    return value


class _AsColumns(ast.NodeTransformer):
    """Replaces each such call by a column, and collects the terms, with each after its source."""

    def __init__(self) -> None:
        self.terms: dict[str, PastTerm] = {}

    def visit_Call(self, call: ast.Call) -> ast.expr:
        self.generic_visit(call)
        function = function_named(call)
        if function not in ("lag", "cumsum", "cummean"):
            return call
        source = column_named(call.args[0]) if call.args else None
        names = ["steps", "initial"] if function == "lag" else []
        options = dict(zip(names, call.args[1:], strict=False)) | {
            k.arg or "": k.value for k in call.keywords
        }
        if source is None or len(call.args) > 1 + len(names) or options.keys() - set(names):
            raise ModelError(
                f"`{written(call)}` cannot be read. Write `lag(x)`, `lag(x, 2, initial=0)`, "
                "`cumsum(x)` or `cummean(x)`, for a column `x` or another of these. Put any "
                "arithmetic outside, as in `log(lag(x))`."
            )
        term = PastTerm(
            function, source, **{k: _constant(node, call) for k, node in options.items()}
        )
        Lag.of(source, term.steps, term.initial)
        if source in self.terms and self.terms[source].is_lag:
            raise ModelError(f"In `{written(call)}`, put `lag` outermost, with the steps it takes.")
        if function == "cummean":
            total = PastTerm("cumsum", source)
            self.terms[total.name] = total
        self.terms[term.name] = term
        return ast.Name(as_identifier(term.name), ast.Load())


def with_past_as_columns(formulas: Sequence[Formula]) -> tuple[list[Formula], tuple[PastTerm, ...]]:
    rewriter = _AsColumns()

    def rewritten(terms: Sequence[Term]) -> tuple[Term, ...]:
        return tuple(tuple(map(rewriter.visit, term)) for term in terms)

    formulas = [
        replace(
            formula,
            terms=rewritten(formula.terms),
            groups=tuple(replace(group, terms=rewritten(group.terms)) for group in formula.groups),
        )
        for formula in formulas
    ]
    return formulas, tuple(rewriter.terms.values())


def _column_of(term: PastTerm, source: Column, cells: Tensor, is_called_factor: bool) -> Column:
    if term.is_lag and (source.labels or not is_called_factor):
        return replace(source, name=term.name)
    if not is_called_factor:
        return Column(term.name)
    levels = cells[cells.isfinite()].unique()
    if not torch.equal(levels, torch.arange(len(levels)).double()):
        raise ModelError(f"`C({term.name})` needs the values 0, 1, 2 and so on. Use `s()` instead.")
    return Column(term.name, Labels(tuple(range(len(levels))), declared=True))


def in_table(
    rows: ColumnValues,
    terms: Sequence[PastTerm],
    panel: Panel,
    places: Any,
    called_factors: Sequence[str],
) -> ColumnValues:
    """The rows, which stand at these `places` of the panel, with a column for each term."""
    columns, cells = dict(rows.columns), dict(rows.cells)
    so_far = panel.since_start()

    def history(values: Tensor) -> Tensor:
        return torch.full(panel.shape, torch.nan).index_put_(places, values)

    for term in terms:
        source, column = cells[term.source], columns[term.source]
        if term.is_lag:
            has_past, initial = (so_far >= term.steps)[places], term.initial_cell(column)
            earlier = shifted(history(source), term.steps, torch.nan)[places]
            cells[term.name] = torch.where(
                has_past, earlier, torch.nan if initial is None else initial
            )
            if initial is None:
                cells[defined(term.name)] = has_past.double()
        else:  # only priors rest on these, so an empty cell counts as a typical one
            if column.labels and column.labels.numbers is None:
                raise ModelError(
                    f"`{term.name}` adds up labels. Make {term.source!r} a column of 0 and 1, as "
                    f"`table[{term.source!r}] == {column.labels.levels[-1]!r}` is."
                )
            amounts = ColumnValues(columns, cells).filled().amounts(term.source)
            totals = (history(amounts).nan_to_num(float(amounts.mean())) * (so_far >= 0)).cumsum(1)
            is_whole = bool((amounts % 1 == 0).all())
            totals = totals.round() if is_whole else totals
            cells[term.name] = (totals / (so_far + 1) if term.function == "cummean" else totals)[
                places
            ]
        columns[term.name] = _column_of(term, column, cells[term.name], term.name in called_factors)
    return ColumnValues(columns, cells)


def in_evidence(rows: ColumnValues, terms: Sequence[PastTerm], evidence: Evidence) -> ColumnValues:
    """The rows of some evidence, with the terms' cells. They are NaN where they are not known."""
    hidden: Mapping[str, Tensor] = evidence.timeline.hidden_lags if evidence.timeline else {}

    def earlier(name: str, steps: int, initial: float | None) -> Tensor:
        wanted = Lag.of(name, steps, initial)
        value = wanted.value(evidence.values, initial)
        return (
            value.masked_fill(hidden[wanted.argument], torch.nan)
            if wanted.argument in hidden
            else value
        )

    cells = dict(rows.cells)
    for term in terms:
        known = ColumnValues(rows.columns, cells)
        cells[term.name] = term.value(known, earlier, lambda _, value: value)
        if term.is_lag and term.initial is None:
            cells[defined(term.name)] = evidence.values[
                Lag.of(term.source, term.steps, None).has_past
            ]
    return ColumnValues(rows.columns, cells)
