"""Checking the plain options of `SCM` and `Fit`."""

import secrets
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral
from typing import Any

from cfpp.data.table import Table, blank
from cfpp.errors import CfppError, listing


def choose(name: str, value: object, choices: Sequence[str]) -> None:
    if value not in choices:
        raise CfppError(f"`{name}` is one of {listing(choices)}, not {value!r}.")


def check_positive(**values: Any) -> None:
    for name, value in values.items():
        if not isinstance(value, Integral) or isinstance(value, bool) or value < 1:
            raise CfppError(f"`{name}` is a whole number from 1, not {value!r}.")


def chunk_sizes(chunks: Any) -> dict[str, int] | None:
    """Of draws and of units. What is left out is chosen by size."""
    if chunks is None:
        return None
    sizes = {} if chunks == "auto" else chunks if isinstance(chunks, Mapping) else {"unit": chunks}
    for dim, size in sizes.items():
        if dim not in ("draw", "unit"):
            raise CfppError(f"`chunks` divides 'unit' or 'draw', not {dim!r}.")
        check_positive(chunks=size)
    return dict(sizes)


def new_seed(seed: Any) -> int:
    """The seed given, or one drawn without touching any global generator."""
    if seed is None:
        return secrets.randbits(32)
    if not isinstance(seed, Integral) or seed < 0:
        raise CfppError(f"`seed` is a whole number from 0, not {seed!r}.")
    return int(seed)


def units_to_simulate(data: Any, readings: Callable[[Any], list[Table]]) -> Table:
    if isinstance(data, int | float | Integral):
        check_positive(n=data)
        return blank(int(data))
    return readings(data)[0]
