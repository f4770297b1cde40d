"""Categories, and their codes."""

import re
import unicodedata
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
    return not value.strip() if isinstance(value, str) else pd.isna(value) is True


def tidy(label: Any) -> Any:
    """Text without its outer spaces, and in one Unicode form. Other labels stay as they are."""
    return unicodedata.normalize("NFC", label).strip() if isinstance(label, str) else label


def with_tidy_categories(column: Any) -> Any:
    """A categorical column with its categories tidied, which may merge some; or else `column`."""
    if not (isinstance(column, pd.Series) and isinstance(column.dtype, pd.CategoricalDtype)):
        return column
    categories = [tidy(category) for category in column.cat.categories]
    if categories == list(column.cat.categories):
        return column
    merged = pd.CategoricalDtype(list(dict.fromkeys(categories)), column.cat.ordered)
    return column.astype(object).map(tidy).astype(merged)


@dataclass(frozen=True)
class Labels:
    """The categories of a column. Each one's code is its place among the `levels`."""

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
    def are_no_and_yes(self) -> bool:
        words = tuple(loosely(str(level)) for level in self.levels)
        return words in (("no", "yes"), ("n", "y"), ("false", "true"))

    @property
    def are_codes(self) -> bool:
        return self.numbers == tuple(range(len(self.levels)))

    @property
    def amounts(self) -> tuple[float, ...] | None:
        """The levels as numbers, if they are numbers other than their own codes."""
        return None if self.are_codes else self.numbers

    @cached_property
    def _codes(self) -> dict[Any, int]:
        codes = {level: code for code, level in enumerate(self.numbers or self.levels)}
        return {tidy(level): code for level, code in codes.items()} | codes

    def code(self, value: Any) -> int | None:
        """The code of a label. Where labels are not numbers, a code stands for itself."""
        if self.numbers:
            return self._codes.get(as_number(value))
        if value in self._codes or isinstance(value, str | bool | np.bool_):
            return self._codes.get(value, self._codes.get(tidy(value)))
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
    try:
        values = [v for v in cells.unique().tolist() if not is_blank(v)]
    except TypeError:  # its cells are lists, which `to_numbers` refuses
        return None
    words = [v for v in values if isinstance(v, str) and as_number(v) is None]
    if not words:
        return None
    if len(words) < len(values) or any(_NUMBER_LIKE.fullmatch(w.strip()) for w in words):
        rows = cells.index[cells.isin(words)].tolist()
        noun = "row" if len(rows) == 1 else "rows"
        raise DataError(
            f"Column {name!r} holds numbers, but also the text {listing(words)} ({noun} "
            f"{listing(rows)}). Read it as numbers, with `decimal=`, `thousands=` or `na_values=` "
            "in `pandas.read_csv`. If these are categories, say so with `.astype('category')`."
        )
    words = list(dict.fromkeys(map(tidy, words)))
    _refuse_doubtful_words(words, name)
    return Labels(tuple(sorted(words, key=loosely)))


def _refuse_doubtful_words(words: list[str], name: str) -> None:
    """Refuse two spellings of what may be one label, and text that may mark a missing value."""
    spellings = dict[str, str]()
    for word in words:
        if spellings.setdefault(loosely(word), word) != word:
            raise DataError(
                f"Column {name!r} has both {spellings[loosely(word)]!r} and {word!r}. Make them "
                "one label (for letter case, by `.str.lower()`), or keep them apart with "
                "`.astype('category')`."
            )
    fillers = [word for word in words if loosely(word) in _FILLERS]
    if fillers and "+" not in spellings:  # beside "+", a "-" is a negative result
        raise DataError(
            f"Column {name!r} has the text {listing(fillers)}, which may stand for a missing "
            "value. If so, pass it as `na_values=` to `pandas.read_csv`. If it is a category, "
            "say so with `.astype('category')`."
        )


def group_key(label: Any) -> Any:
    """One form for the ways that tables keep a group's label: 7, 7.0, "7" and " 7" are alike."""
    label = tidy(label)
    is_integer_as_text = isinstance(label, str) and re.fullmatch(r"0|-?[1-9][0-9]*", label)
    if is_integer_as_text or (isinstance(label, float) and label.is_integer()):
        return int(label)
    return label


@dataclass(frozen=True)
class GroupLabels(Labels):
    """The levels of a column that groups the rows. They are names, even if they are numbers."""

    declared: bool = True

    @cached_property
    def numbers(self) -> None:
        return None

    @cached_property
    def _codes(self) -> dict[Any, int]:
        return {group_key(level): code for code, level in enumerate(self.levels)}

    def code(self, value: Any) -> int | None:
        return self._codes.get(group_key(value))


def find_groups(cells: pd.Series, name: str) -> GroupLabels:
    """The levels of a column that groups the rows, whatever its dtype."""
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return GroupLabels(tuple(c for c in cells.cat.categories.tolist() if not is_blank(c)))
    try:
        values = [value for value in cells.unique().tolist() if not is_blank(value)]
    except TypeError:
        raise DataError(f"Column {name!r} has lists as cells. Give each row one label.") from None
    if all(isinstance(value, str) for value in values):
        levels = list(dict.fromkeys(map(tidy, values)))
    else:
        levels = list(dict.fromkeys(map(group_key, values)))
    _refuse_doubtful_words([level for level in levels if isinstance(level, str)], name)

    def order(level: Any) -> tuple[bool, Any]:
        key = group_key(level)
        return isinstance(key, str), loosely(key) if isinstance(key, str) else key

    return GroupLabels(tuple(sorted(levels, key=order)))
