"""Expressions in the observed distribution, which can be read and evaluated."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import TypeAlias

import xarray as xr

REPLICATE = "cfpp replicate"
Formula: TypeAlias = "Probability | Product | Ratio | Sum"


@dataclass(frozen=True)
class Probability:
    """P(of | given)."""

    of: tuple[str, ...]
    given: tuple[str, ...] = ()


@dataclass(frozen=True)
class Product:
    """The product of some formulas."""

    factors: tuple[Formula, ...]


@dataclass(frozen=True)
class Ratio:
    """One formula over another."""

    top: Formula
    bottom: Formula


@dataclass(frozen=True)
class Sum:
    """A formula summed over all the values of some variables."""

    over: tuple[str, ...]
    term: Formula


def product(factors: Sequence[Formula]) -> Formula:
    flat = [part for f in factors for part in (f.factors if isinstance(f, Product) else [f])]
    return flat[0] if len(flat) == 1 else Product(tuple(flat))


def free(formula: Formula) -> set[str]:
    match formula:
        case Probability(of, given):
            return {*of, *given}
        case Product(factors):
            return set().union(*map(free, factors))
        case Ratio(top, bottom):
            return free(top) | free(bottom)
        case Sum(over, term):
            return free(term) - set(over)


def total(over: Sequence[str], term: Formula) -> Formula:
    """A sum, less the variables that only one probability mentions, and that sum out of it."""
    if isinstance(term, Sum) and not set(over) & set(term.over):
        return total([*over, *term.over], term.term)
    factors = list(term.factors if isinstance(term, Product) else [term])
    for name in over:
        users = [f for f in factors if name in free(f)]
        if len(users) == 1 and isinstance(only := users[0], Probability) and name in only.of:
            rest = tuple(n for n in only.of if n != name)
            factors = [
                Probability(rest, only.given) if f is only else f
                for f in factors
                if rest or f is not only
            ]
            return total([n for n in over if n != name], product(factors))
    return Sum(tuple(over), term) if over else term


def written(formula: Formula, names: Mapping[str, str]) -> str:
    """`names` holds the variables in use. One that is summed over again gets a prime."""
    match formula:
        case Probability(of, given):
            return "P({})".format(
                " | ".join(", ".join(names[n] for n in part) for part in (of, given) if part)
            )
        case Product(factors):
            parts = sorted(factors, key=lambda f: isinstance(f, Sum))
            shown = [written(f, names) for f in parts]
            bare = [
                isinstance(f, Probability) or (f is parts[-1] and isinstance(f, Sum)) for f in parts
            ]
            return (
                " ".join(s if plain else f"[{s}]" for s, plain in zip(shown, bare, strict=True))
                or "1"
            )
        case Ratio(top, bottom):
            return f"[{written(top, names)}] / [{written(bottom, names)}]"
        case Sum(over, term):
            inner = {**names, **{n: f"{names[n]}'" if n in names else n for n in over}}
            return f"Σ_{{{', '.join(inner[n] for n in over)}}} {written(term, inner)}"


def evaluated(formula: Formula, joint: xr.DataArray) -> xr.DataArray:
    """`joint` has a dimension for each variable, and may have `REPLICATE` for several tables."""
    match formula:
        case Probability(of, given):
            table = joint.sum([d for d in joint.dims if d not in (*of, *given, REPLICATE)])
            return table / table.sum(list(of))
        case Product(factors):
            return reduce(mul, (evaluated(f, joint) for f in factors), xr.DataArray(1.0))
        case Ratio(top, bottom):
            return evaluated(top, joint) / evaluated(bottom, joint)
        case Sum(over, term):
            return evaluated(term, joint).sum(list(over), skipna=False)


def mentioned(formula: Formula) -> set[str]:
    """All its variables, whether or not it sums over them."""
    match formula:
        case Probability():
            return free(formula)
        case Product(factors):
            return set().union(*map(mentioned, factors))
        case Ratio(top, bottom):
            return mentioned(top) | mentioned(bottom)
        case Sum(_, term):
            return mentioned(term)
