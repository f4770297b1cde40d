"""What cfpp raises and warns, and the phrases its messages share."""

import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from difflib import get_close_matches
from functools import cache


class CfppError(ValueError):
    """Base of every refusal. The message names the cause and the way forward."""


class ModelError(CfppError):
    """The model cannot be read as a structural causal model."""


class DataError(CfppError):
    """The data or evidence does not suit the model."""


class QueryError(CfppError):
    """The intervention or the question has no sound answer."""


class NoiseError(CfppError):
    """A distribution has no known noise, or does not suit the noise chosen for it."""


class FitError(CfppError):
    """Inference could not start or finish."""


class StorageError(CfppError):
    """A fit cannot be saved, or a file cannot be loaded with this model."""


class UnknownNameError(CfppError, KeyError):
    """A name that the model does not have."""

    __str__ = CfppError.__str__  # KeyError would put the message in quotes


class CfppWarning(UserWarning):
    """Base of every warning."""


class FitWarning(CfppWarning):
    """The fit needs more draws, or cannot be trusted as it stands."""


class SlowPathWarning(CfppWarning):
    """The answer is right, but a slower route was needed."""


@cache
def slow_path(what: str) -> None:
    """Say why a slow path is taken, once in a process."""
    warnings.warn(
        f"{what} The answer is the same, but it takes longer.", SlowPathWarning, stacklevel=2
    )


def size_in_words(count: float) -> str:
    """A number of bytes."""
    return f"{count / 2**30:,.1f} GiB"


def counted(count: int, noun: str) -> str:
    """A number with its noun, as in "1 test" and "2 tests"."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def rounded(number: float, sign: str = "-") -> str:
    """To three significant digits, with no exponent in an amount such as 1,790.

    `sign="+"` marks a positive number too, as in Python's formats.
    """
    text = f"{number:{sign}.3g}"
    return f"{float(text):{sign},.0f}" if 1000 <= abs(float(text)) < 1e15 else text


def listing(items: Iterable[object], limit: int = 5) -> str:
    """Quote the first few items, and count the rest."""
    quoted = [repr(item) for item in items]
    return ", ".join(quoted) if len(quoted) <= limit else joined(quoted, limit)


def joined(words: Iterable[str], limit: int = 5) -> str:
    """Words as a list in a sentence, as in "a, b and c". Those past the `limit` are counted."""
    words = list(words)
    if len(words) > limit:
        words[limit:] = [f"{len(words) - limit} more"]
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def loosely(name: object) -> str:
    """A name without its letter case, outer spaces and quotes, and invisible characters."""
    seen = (c for c in unicodedata.normalize("NFKC", str(name)) if unicodedata.category(c) != "Cf")
    return "".join(seen).strip().strip("\"'").casefold()


def nearest(name: object, known: Sequence[object]) -> str:
    """Suggest what a misspelt name was meant to be."""
    by_loose = {loosely(k): k for k in known}
    match = get_close_matches(loosely(name), list(by_loose), n=1)
    guess = f"Did you mean {by_loose[match[0]]!r}? " if match else ""
    return f"{guess}Choose from {listing(known, 20)}." if known else "There is none to choose."


def unknown_name(name: object, known: Sequence[str]) -> UnknownNameError:
    return UnknownNameError(f"The model has no variable {name!r}. {nearest(name, known)}")
