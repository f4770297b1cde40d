"""The columns of a design matrix: amounts, indicators, and their products."""

import ast
import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from cfpp.errors import ModelError
from cfpp.formulas.columns import ColumnValues
from cfpp.formulas.expressions import Expression, column_named, function_named, written
from cfpp.formulas.parsing import Term
from cfpp.terms.inputs import joined

_MAX_DEGREE = 10
MAX_COLUMNS = 1000


@dataclass(frozen=True)
class Amounts:
    """One numeric column of the design, or the powers in a `poly`."""

    labels: tuple[str, ...]
    expressions: tuple[Expression, ...]

    @property
    def columns(self) -> tuple[str, ...]:
        return self.expressions[0].columns

    def __call__(self, rows: ColumnValues) -> Tensor:
        return torch.stack([expression(rows) for expression in self.expressions], -1)


@dataclass(frozen=True)
class Indicators:
    """Those of a factor's levels, from the code `first`."""

    labels: tuple[str, ...]
    column: str
    first: int

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)

    def __call__(self, rows: ColumnValues) -> Tensor:
        by_level = torch.eye(self.first + len(self.labels), dtype=torch.float64)
        return rows.look_up(self.column, by_level[:, self.first :])


@dataclass(frozen=True)
class Product:
    """One term: each product of a column from every factor, but for the first few, `skipped`."""

    factors: tuple[Amounts | Indicators, ...]
    skipped: int = 0

    @property
    def labels(self) -> list[str]:
        combinations = itertools.product(*(factor.labels for factor in self.factors))
        return [":".join(labels) for labels in combinations][self.skipped :]

    @property
    def columns(self) -> list[str]:
        return [column for factor in self.factors for column in factor.columns]

    def __call__(self, rows: ColumnValues) -> Tensor:
        block, *others = (factor(rows) for factor in self.factors)
        for other in others:
            block = (block.unsqueeze(-1) * other.unsqueeze(-2)).flatten(-2)
        return block[..., self.skipped :]


def labels_of(products: Iterable[Product]) -> list[str]:
    return [label for product in products for label in product.labels]


def design_matrix(products: Sequence[Product], rows: ColumnValues) -> Tensor:
    """The design matrix of a table."""
    count = len(next(iter(rows.cells.values())))
    return joined([torch.zeros(count, 0, dtype=torch.float64), *(p(rows) for p in products)])


def factor_named(node: ast.expr, rows: ColumnValues) -> str | None:
    """The column that a node takes as a factor, if it does."""
    if function_named(node) not in ("C", "factor"):
        column = column_named(node)
        return column if column and rows.columns[column].is_factor else None
    assert isinstance(node, ast.Call)
    if len(node.args) != 1 or node.keywords or not column_named(node.args[0]):
        raise ModelError(
            f"`{written(node)}` takes just a column. To choose the reference "
            "level, put it first in `pd.Categorical(column, categories=[...])`."
        )
    return column_named(node.args[0])


def _powers(call: ast.Call, rows: ColumnValues) -> Amounts:
    label = written(call)
    match [*call.args, *(k.value if k.arg == "degree" else k for k in call.keywords)]:
        case [x, ast.Constant(int() as degree)] if 0 < degree <= _MAX_DEGREE:
            sources = (f"scale({ast.unparse(x)}) ** {k + 1}" for k in range(degree))
            powers = (
                Expression.of(ast.parse(source, mode="eval").body, rows) for source in sources
            )
            return Amounts(tuple(f"{label}[{k + 1}]" for k in range(degree)), tuple(powers))
    raise ModelError(f"`{label}` takes just a variable, and a degree up to {_MAX_DEGREE}.")


def factor_of(node: ast.expr, rows: ColumnValues, has_reference: bool) -> Amounts | Indicators:
    """With `has_reference`, a factor's first level gets no column."""
    if column := factor_named(node, rows):
        labels = rows.columns[column].labels
        first = rows.first_levels.get(column, 0) + has_reference
        assert labels
        return Indicators(tuple(f"{column}[{k}]" for k in labels.levels[first:]), column, first)
    if isinstance(node, ast.Call) and function_named(node) == "poly":
        return _powers(node, rows)
    expression = Expression.of(node, rows)
    if not expression.columns:
        raise ModelError(f"The term `{expression.label}` reads no column.")
    return Amounts((expression.label,), (expression,))


def key_of(term: Collection[ast.expr]) -> frozenset[str]:
    """Equal for terms that differ only in the order or the quoting of their factors."""
    return frozenset(written(factor) for factor in term)


def products_of(
    terms: Sequence[Term], has_intercept: bool, rows: ColumnValues
) -> tuple[Product, ...]:
    """Coded as in R: a factor has a reference level if the rest of its term is in the model too."""
    products, present = [], {key_of(term) for term in terms}
    spans_constant = has_intercept
    for term in terms:
        factors = []
        for node in term:
            rest = key_of([other for other in term if other is not node])
            factors.append(factor_of(node, rows, rest in present if rest else spans_constant))
        are_all_cells = all(isinstance(f, Indicators) and not f.first for f in factors)
        if torch.tensor([float(len(f.labels)) for f in factors]).prod() > MAX_COLUMNS:
            raise ModelError(
                f"The term `{':'.join(sorted(key_of(term)))}` has more than {MAX_COLUMNS:,} "
                "coefficients, which is the limit. For a column with many levels, use `(1 | g)`."
            )
        products.append(Product(tuple(factors), skipped=int(are_all_cells and spans_constant)))
        spans_constant |= are_all_cells
    return tuple(products)
