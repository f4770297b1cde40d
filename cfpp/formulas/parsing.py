"""From the text of a formula to its terms. Formulaic does the algebra, and evaluates nothing."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cfpp.errors import ModelError
from cfpp.formulas.expressions import (
    as_identifier,
    as_written,
    column_named,
    columns_in,
    function_named,
)

Term = tuple[ast.expr, ...]  # the factors of a product
_GROUP = "_group_term_"
_POWERS = ("**", "^")


@dataclass(frozen=True)
class GroupFormula:
    """What stands in `(1 + x | g)`."""

    has_intercept: bool
    terms: tuple[Term, ...]
    grouping: str
    correlated: bool


@dataclass(frozen=True)
class Formula:
    """One formula: for an outcome, or for a `parameter` of its family, as in `sigma(y) ~ x`."""

    text: str
    outcome: str
    parameter: str | None
    has_intercept: bool
    terms: tuple[Term, ...]
    groups: tuple[GroupFormula, ...]

    @property
    def factors(self) -> list[ast.expr]:
        terms = [*self.terms, *(term for group in self.groups for term in group.terms)]
        return [factor for term in terms for factor in term]

    @property
    def columns(self) -> list[str]:
        """Those that its terms compute with, which its groupings are not."""
        return list(dict.fromkeys(name for factor in self.factors for name in columns_in(factor)))

    @property
    def compared(self) -> set[str]:
        """The columns that it tests for equality."""
        nodes = [node for factor in self.factors for node in ast.walk(factor)]
        tests = (n for n in nodes if isinstance(n, ast.Compare))
        exact = [n for n in tests if isinstance(n.ops[0], ast.Eq | ast.NotEq)]
        return {name for test in exact for name in columns_in(test)}

    def calls(self, *functions: str) -> Iterator[ast.Call]:
        for node in (node for factor in self.factors for node in ast.walk(factor)):
            if isinstance(node, ast.Call) and function_named(node) in functions:
                yield node


def _node(factor: Any) -> ast.expr:
    if factor.eval_method.value == "literal":
        raise ModelError(f"`{factor.expr}` cannot be part of a product")
    is_name = factor.eval_method.value == "lookup"
    source = as_identifier(as_written(factor.expr)) if is_name else factor.expr
    return ast.parse(source, mode="eval").body


def _refuse_arithmetic(tokens: list[Any]) -> None:
    """Among terms, a power means interactions and a minus removes, so these would do nothing."""
    words = [token.token for token in tokens]
    for place, word in enumerate(words):
        if word == ".":
            raise ModelError("`.` does not stand for the other columns here, so list them")
        is_exponent = place and words[place - 1] in _POWERS
        if tokens[place].kind.value == "value" and word not in ("0", "1") and not is_exponent:
            raise ModelError(f"`{word}` is not a term. Put arithmetic inside `I(...)`")
        if word not in _POWERS or not place:
            continue
        start = place - 1
        while start and words[start:place].count(")") > words[start:place].count("("):
            start -= 1
        base = words[start:place]
        if "+" not in base or {"-", "0", "1"} & set(base):
            raise ModelError(f"a power is written `I({' '.join(base)} ** 2)`")


def _terms(text: str) -> tuple[bool, list[Term]]:
    """Whether a right-hand side has an intercept, and its other terms, main effects first."""
    from formulaic.parser import DefaultFormulaParser  # which is slow to import
    from formulaic.parser.algos import tokenize

    tokens = list(tokenize(text))
    _refuse_arithmetic(tokens)
    if any("|" in token.token and token.kind.value == "operator" for token in tokens):
        raise ModelError("a group term stands in brackets of its own, as in `+ (1 + x | school)`")
    terms = [term.factors for term in DefaultFormulaParser().get_terms(f"y ~ {text}").rhs]
    others = [tuple(map(_node, term)) for term in terms if [f.expr for f in term] != ["1"]]
    return len(others) < len(terms), sorted(others, key=len)


def _without_groups(text: str) -> tuple[str, list[GroupFormula]]:
    """A right-hand side with a numbered name in place of each group term, and those terms."""
    from formulaic.parser.algos import tokenize

    kept, groups, depth, start, opening, bar = "", list[GroupFormula](), 0, 0, 0, None
    for token in tokenize(text):
        if token.token == "(":
            depth, opening = depth + 1, opening if depth else token.source_start
        elif token.token in ("|", "||") and depth == 1:
            bar = token
        elif token.token == ")" and not (depth := depth - 1) and bar:
            grouping = text[bar.source_end + 1 : token.source_start].strip()
            if not re.fullmatch(r"[\w.]+", grouping):
                raise ModelError(
                    f"a group term takes one column after its bar, not `{grouping}`. For nested "
                    "groups, give the inner ones labels that are unique in the table, and write "
                    "`(1 | outer) + (1 | inner)`"
                )
            has_intercept, terms = _terms(text[opening + 1 : bar.source_start])
            if not (has_intercept or terms):
                raise ModelError("a group term needs an intercept or a slope")
            kept += f"{text[start:opening]} {_GROUP}{len(groups)} "
            groups.append(
                GroupFormula(has_intercept, tuple(terms), as_written(grouping), bar.token == "|")
            )
            start, bar = token.source_end + 1, None
    return kept + text[start:], groups


def _left_side(text: str) -> tuple[str, str | None]:
    match = re.fullmatch(r"\s*(?:([\w.]+)|([\w.]+)\(\s*([\w.]+)\s*\))\s*", text)
    if not match:
        raise ModelError(
            "its left side must be one column, or a parameter as in `sigma(y)`. Put a name with "
            "spaces or signs in backticks"
        )
    return as_written(match[1] or match[3]), match[2]


def _parsed(text: str) -> Formula:
    sides = re.sub("`([^`]+)`", lambda name: as_identifier(name[1]), text).split("~")
    if len(sides) != 2 or not sides[1].strip():
        raise ModelError("it needs one `~`, with an outcome before it and terms after it")
    right, groups = _without_groups(sides[1])
    has_intercept, terms = _terms(right)

    def is_group(factor: ast.expr) -> bool:
        return (column_named(factor) or "").startswith(_GROUP)

    if [len(term) for term in terms if any(map(is_group, term))] != [1] * len(groups):
        raise ModelError("a group term can only be added, as in `+ (1 + x | school)`")
    terms = [term for term in terms if not is_group(term[0])]
    return Formula(text, *_left_side(sides[0]), has_intercept, tuple(terms), tuple(groups))


def parse(text: str) -> Formula:
    from formulaic.errors import FormulaicError

    if not isinstance(text, str):
        raise ModelError(f'A formula is text, as in "y ~ t + x", not {text!r}.')
    text = " ".join(text.strip().splitlines())
    try:
        return _parsed(text)
    except (ModelError, FormulaicError, SyntaxError) as error:
        cause = as_written(str(error).splitlines()[0]).rstrip(".")
        raise ModelError(f"The formula {text!r} cannot be read: {cause}.") from None
