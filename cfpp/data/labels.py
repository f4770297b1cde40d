"""Categories, and their codes."""

import re
from dataclasses import dataclass
from functools import cached_property
from numbers import Number
from typing import Any

import numpy as np
import pandas as pd

from cfpp.errors import DataError, listing, loosely, nearest

# Digits with separators, a currency sign or a percent sign: a number that was not parsed.
_NUMBER_LIKE = re.compile(r"[-+\u2212]?\s*[$€£]?\s*[.,]?\d[\d.,'\s]*[%€]?")
_AMOUNT = re.compile(r"([A-Z]{3} |['<>~]\s*)?[-+]?[.,]?\d")  # the start of one, as in "5 mg"
_FILLERS = {"-", "--", "\u2013", "\u2014", "?", ".", "n/a", "n.a.", "#n/a", "nan", "null"}


def as_number(value: Any) -> float | None:
    if not isinstance(value, str | Number | np.bool_) or "_" in str(value):
        return None
    try:
        return float(value)  # type: ignore[arg-type]
    except (ValueError, TypeError):
        return None


def is_blank(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else bool(pd.isna(value))


@dataclass(frozen=True)
class Labels:
    levels: tuple[Any, ...]
    ordered: bool = False
    declared: bool = False  # by a categorical dtype, rather than collected from the cells

    @cached_property
    def numbers(self) -> tuple[float, ...] | None:
        """The levels as numbers, if they all read as such."""
        numbers = tuple(n for n in map(as_number, self.levels) if n is not None)
        return numbers if len(numbers) == len(self.levels) else None

    @property
    def look_like_amounts(self) -> bool:
        return not self.declared and all(_AMOUNT.match(str(level).strip()) for level in self.levels)

    @property
    def are_codes(self) -> bool:
        return self.numbers == tuple(range(len(self.levels)))

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return {level: code for code, level in enumerate(self.numbers or self.levels)}

    def code(self, value: Any) -> int | None:
        """The code of a label. Where labels are not numbers, a code stands for itself."""
        if self.numbers:
            return self._codes.get(as_number(value))
        if value in self._codes or isinstance(value, str | bool | np.bool_):
            return self._codes.get(value)
        return int(value) if as_number(value) in range(len(self.levels)) else None

    def hint(self, value: Any) -> str:
        return nearest(value, self.levels)


def find_labels(cells: pd.Series, name: str) -> Labels | None:
    """The categories of a column, or None if it holds numbers."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        levels = tuple(c for c in cells.cat.categories.tolist() if not is_blank(c))
        return Labels(levels, cells.cat.ordered, declared=True)
    if cells.dtype.kind in "biufMm":
        return None
    values = [v for v in cells.unique().tolist() if not is_blank(v)]
    words = [v for v in values if isinstance(v, str) and as_number(v) is None]
    if not words:
        return None
    if len(words) < len(values) or any(_NUMBER_LIKE.fullmatch(w.strip()) for w in words):
        rows = cells.index[cells.isin(words)].tolist()
        raise DataError(
            f"Column {name!r} holds numbers, but also the text {listing(words)} (rows "
            f"{listing(rows)}). Read it as numbers, with `decimal=`, `thousands=` or `na_values=` "
            "in `pandas.read_csv`. If these are categories, say so with `.astype('category')`."
        )
    spellings: dict[str, str] = {}
    for word in words:
        if spellings.setdefault(loosely(word), word) != word:
            raise DataError(
                f"Column {name!r} has both {spellings[loosely(word)]!r} and {word!r}. Make them "
                "one label (`.str.strip().str.lower()`), or keep them apart with "
                "`.astype('category')`."
            )
    if fillers := [w for w in words if loosely(w) in _FILLERS and "+" not in spellings]:
        raise DataError(
            f"Column {name!r} has the text {listing(fillers)}, which may stand for a missing "
            "value. If so, pass it as `na_values=` to `pandas.read_csv`. If it is a category, "
            "say so with `.astype('category')`."
        )
    return Labels(tuple(sorted(words, key=loosely)))
