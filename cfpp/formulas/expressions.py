"""Arithmetic on columns. Its text is parsed and walked, and is never run as Python."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from cfpp.errors import ModelError, counted, nearest
from cfpp.formulas.columns import ColumnValues

_QUOTED = "_quoted_"
_LIBRARIES = ("np.", "numpy.", "torch.", "math.")
_OF_ONE: dict[str, Callable[[Tensor], Tensor]] = {
    "I": lambda x: x,
    **{name: getattr(torch, name) for name in ("log", "log1p", "log2", "log10", "exp", "expm1")},
    **{name: getattr(torch, name) for name in ("sqrt", "abs", "floor", "ceil", "logit")},
    **{name: getattr(torch, name) for name in ("sin", "cos", "tanh", "arcsinh")},
    "expit": torch.sigmoid,
}
_OF_TWO = {
    **dict.fromkeys(("minimum", "pmin"), torch.minimum),
    **dict.fromkeys(("maximum", "pmax"), torch.maximum),
}
_STANDARDISERS = ("center", "scale", "standardize")
WHOLE_TERMS = ("s", "gp", "offset", "C", "factor", "poly")
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.BitAnd: lambda a, b: (a != 0) & (b != 0),
    ast.BitOr: lambda a, b: (a != 0) | (b != 0),
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def as_identifier(column: str) -> str:
    """Any name of a column, in a form that a parser takes for one word."""
    return _QUOTED + column.encode().hex() + "_"


def as_written(text: str) -> str:
    """The text with the names that `as_identifier` hid."""
    return re.sub(_QUOTED + "([0-9a-f]*)_", lambda name: bytes.fromhex(name[1]).decode(), text)


def column_named(node: ast.expr) -> str | None:
    """The column that a node is, if it is just that. A name may have dots, as in R."""
    root = node
    while isinstance(root, ast.Attribute):
        root = root.value
    is_name = isinstance(root, ast.Name) and ast.unparse(node) not in (k + "pi" for k in _LIBRARIES)
    return written(node) if is_name else None


def function_named(node: ast.expr) -> str | None:
    """The function that a node calls, if it is a call."""
    if not isinstance(node, ast.Call):
        return None
    name = ast.unparse(node.func)
    return next((name.removeprefix(k) for k in _LIBRARIES if name.startswith(k)), name)


def written(node: ast.expr) -> str:
    return as_written(ast.unparse(node))


def _is_logical(node: ast.expr) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitAnd | ast.BitOr)


def columns_in(node: ast.AST) -> Iterator[str]:
    if isinstance(node, ast.Name | ast.Attribute):
        yield from filter(None, [column_named(node)])
    else:
        for child in ast.iter_child_nodes(node):
            if not (isinstance(node, ast.Call) and child is node.func):
                yield from columns_in(child)


@dataclass(frozen=True)
class Expression:
    """An expression's text, with the fixed mean and sd of each `center` or `scale` in it."""

    source: str
    moments: tuple[tuple[int, float, float], ...] = ()  # each after its call's place in `source`

    @staticmethod
    def of(node: ast.expr, rows: ColumnValues) -> "Expression":
        """With its moments taken from these rows."""
        expression = Expression(ast.unparse(node))
        calls = [n for n in ast.walk(expression.tree) if isinstance(n, ast.Call)]
        for call in reversed(calls):  # inner ones first
            if function_named(call) in _STANDARDISERS and len(call.args) == 1:
                values = expression._value(call.args[0], rows)
                moments = call.col_offset, float(values.mean()), float(values.std())
                expression = replace(expression, moments=(*expression.moments, moments))
        return expression

    @cached_property
    def tree(self) -> ast.expr:
        return ast.parse(self.source, mode="eval").body

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(columns_in(self.tree)))

    @property
    def label(self) -> str:
        return as_written(self.source)

    def __call__(self, rows: ColumnValues) -> Tensor:
        return self._value(self.tree, rows)

    def _value(self, node: ast.expr, rows: ColumnValues) -> Tensor:
        if column := column_named(node):
            return rows.amounts(column)
        match node:
            case ast.Constant(int() | float() as number):
                return torch.tensor(float(number), dtype=torch.float64)
            case ast.Attribute(ast.Name(), "pi"):
                return torch.tensor(math.pi, dtype=torch.float64)
            case ast.UnaryOp(ast.USub(), operand):
                return -self._value(operand, rows)
            case ast.BinOp(left, ast.Pow(), ast.Constant(int() | float() as power)):
                return self._value(left, rows) ** float(power)
            case ast.Compare(
                left, [ast.Eq() | ast.NotEq() as test], [ast.Constant(str() as label)]
            ):
                is_equal = self._has_label(left, label, rows)
                return is_equal if isinstance(test, ast.Eq) else 1 - is_equal
            case ast.Compare(left, _, [right, *_]) if _is_logical(left) or _is_logical(right):
                raise ModelError(
                    f"In `{self.label}`, `&` and `|` bind more tightly than a comparison. Put each "
                    "comparison in brackets, as in `I((x > 0) & (z == 1))`."
                )
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if (
                type(sign) in _OPERATORS
            ):
                operands = self._value(left, rows), self._value(right, rows)
                return _OPERATORS[type(sign)](*operands).double()
            case ast.Call(_, arguments, []):
                return self._called(node, arguments, rows)
        advice = " For a power, write `**`." if "^" in self.source else ""
        raise ModelError(
            f"A formula cannot compute `{written(node)}`. It takes columns, "
            "numbers, `+ - * / **`, single comparisons, `&`, `|` and functions such as "
            f"`log`.{advice}"
        )

    def _has_label(self, node: ast.expr, label: str, rows: ColumnValues) -> Tensor:
        column = column_named(node)
        labels = rows.columns[column].labels if column else None
        code = labels.code(label) if labels else None
        if not (column and labels) or code is None:
            hint = labels.hint(label) if labels else "It holds numbers."
            raise ModelError(f"In `{self.label}`, the column has no label {label!r}. {hint}")
        return rows.look_up(column, torch.eye(len(labels.levels), dtype=torch.float64)[code])

    def _called(self, call: ast.Call, arguments: list[ast.expr], rows: ColumnValues) -> Tensor:
        name = function_named(call) or ""
        if name in WHOLE_TERMS:
            raise ModelError(f"`{name}(...)` cannot be used inside an expression: `{self.label}`.")
        known = [*_OF_ONE, *_STANDARDISERS, *_OF_TWO]
        if name not in known:
            choices = [*WHOLE_TERMS, "lag", "cumsum", "cummean", *known]
            raise ModelError(f"Formulas have no function {name!r}. {nearest(name, choices)}")
        if len(arguments) != (count := 2 if name in _OF_TWO else 1):
            raise ModelError(f"In `{self.label}`, `{name}` takes {counted(count, 'argument')}.")
        values = [self._value(argument, rows) for argument in arguments]
        if name not in _STANDARDISERS:
            return _OF_TWO[name](*values) if name in _OF_TWO else _OF_ONE[name](*values)
        mean, sd = next(pair for place, *pair in self.moments if place == call.col_offset)
        return values[0] - mean if name == "center" else (values[0] - mean) / sd
