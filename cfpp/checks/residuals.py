"""Checks on the abducted noise."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from scipy import special, stats

from cfpp.canvas import axes, colour, panels, text
from cfpp.checks.columns import chi_square, functions_of, legendre, orthogonal
from cfpp.checks.report import LEVEL, Report, alarms, facts_of, report
from cfpp.errors import QueryError, listing
from cfpp.fit import Fit
from cfpp.program.plan import Ask
from cfpp.worlds import arrays
from cfpp.worlds.world import World

_DRAWS = 9
_MAX_ELEMENTS = 6  # of one site's noise
_MEANINGS = {
    "distribution": "does not follow its family",
    "mean": "shifts with {}, which suggests a missing edge or term",
    "spread": "has a spread that changes with {}",
    "noise": "is correlated with that of {}, which suggests a missing edge or a hidden cause",
}


def _one_draw(
    world: World, sites: list[str], at: int
) -> tuple[dict[tuple[str, str], np.ndarray], dict[tuple[str, str], pd.Series]]:
    """The noise of these sites and the values of all variables, by owner and column."""
    program, draw = world._facts.program, slice(at, at + 1)
    noises: dict[tuple[str, str], np.ndarray] = {}
    for name, (z, _) in zip(
        sites, world._compute([Ask(k, "noise") for k in sites], draw), strict=True
    ):
        parts = z[0].reshape(z.shape[1], -1).cpu().numpy().T[:_MAX_ELEMENTS]
        noises |= {
            (name, name if len(parts) == 1 else f"{name}[{i}]"): part
            for i, part in enumerate(parts)
        }
    known = [
        v
        for v in program.variables.values()
        if v.per_unit
        and v.kind != "factor"
        and (v.is_site or (v.name in world._facts.known and program.children[v.name]))
    ]
    values: dict[tuple[str, str], pd.Series] = {}
    for v, (drawn, _) in zip(
        known, world._compute([Ask(v.name) for v in known], draw), strict=True
    ):
        columns = itertools.islice(arrays.columns(v, drawn).items(), 100)
        values |= {
            (v.name, label): pd.Series(column)
            for label, column in columns
            if not pd.isna(column).any()
        }
    return noises, values


def _tests(
    world: World, chosen: list[str], noises: Any, values: Any
) -> Iterator[tuple[tuple[str, str, str], float]]:
    program, order = world._facts.program, list(noises)
    scores = {key: list(legendre(special.ndtr(z), 6)) for key, z in noises.items()}
    bases = {
        key: orthogonal((raw := functions_of(column)) - raw.mean(0))
        for key, column in values.items()
    }
    for key in (key for key in noises if key[0] in chosen):
        own, after = scores[key], program.descendants([key[0]])
        yield (
            (key[1], "distribution", ""),
            stats.chi2.sf(sum(s.sum() ** 2 for s in own) / len(own[0]), len(own)),
        )
        for (owner, label), basis in bases.items():
            if owner not in after:
                yield (key[1], "mean", label), chi_square(own[0], basis)
                yield (key[1], "spread", label), chi_square(own[1], basis)
        for other in (o for o in noises if o[0] not in chosen or order.index(o) < order.index(key)):
            yield (
                (key[1], "noise", other[1]),
                chi_square(own[0], orthogonal(scores[other][0][:, None])),
            )


def noise(fit: Fit, variable: str | None = None, *, level: float = LEVEL) -> Report:
    """Test that each site's noise follows its prior, and is independent of all that it should be.

    At one draw from the posterior, a right model's noise is exactly independent standard normals.
    Each test looks at low polynomials of its quantiles: for their distribution, for a mean or a
    spread that changes with a variable that is not a descendant, and for a correlation with other
    noise. Twice the median over nine draws is the p-value.
    """
    facts, world = facts_of(fit), fit.abduct()
    variables = facts.program.variables
    sites = [
        k for k, v in variables.items() if v.kind == "sample" and v.per_unit and not v.noise_problem
    ]
    chosen = sites if variable is None else [facts.program.target(variable).variable.name]
    if not chosen or not set(chosen) <= set(sites):
        raise QueryError(
            f"{variable or 'The model'!r} has no known noise of a unit's own. The sites that have "
            f"are {listing(sites)}."
        )
    p_values = defaultdict(list)
    for at in np.linspace(0, facts.size[0] - 1, _DRAWS).astype(int).tolist():
        noises, values = _one_draw(world, sites, at)
        for key, p in _tests(world, chosen, noises, values):
            p_values[key].append(p)
    index = pd.MultiIndex.from_tuples(list(p_values), names=["noise", "test", "against"])
    table = pd.DataFrame({"p_value": [min(2 * np.median(p), 1) for p in p_values.values()]}, index)
    table = table.sort_values("p_value", kind="stable")
    table["alarm"] = alarms(table["p_value"], level)
    failed = table.index[table["alarm"]]
    notes = [
        f"The noise of {name!r} {_MEANINGS[test].format(repr(other))}."
        for name, test, other in failed[:4]
    ]
    notes += [f"{len(failed) - 4} more tests fail."] * (len(failed) > 4)

    def draw(ax: Any) -> Any:
        by_label = {label: z for (_, label), z in noises.items()}
        columns = {label: column for (_, label), column in values.items()}
        name, test, other = next(
            (key for key in table.index if key[0] == table.index[0][0] and key[2]), table.index[0]
        )
        against = pd.Series(by_label[other]) if test == "noise" else columns.get(other)
        return _picture(
            ax, by_label[name], name, against, f"noise of {other}" if test == "noise" else other
        )

    return report(
        table, not len(failed), notes or [f"The noise passes all {len(table)} tests."], draw
    )


def _picture(ax: Any, z: np.ndarray, name: str, against: pd.Series | None, label: str) -> Any:
    left, right = map(axes, panels(2)[1] if ax is None else ax)
    left.axline((0, 0), slope=1, color="0.6", lw=0.8)
    left.plot(
        special.ndtri((np.arange(len(z)) + 0.5) / len(z)), np.sort(z), ".", ms=3, color=colour(0)
    )
    left.set(xlabel="standard normal quantile", ylabel=text(f"noise of {name}"))
    if against is None:
        right.axis("off")
        return left, right
    if isinstance(against.dtype, pd.CategoricalDtype):
        right.set_xticks(range(len(against.cat.categories)), map(text, against.cat.categories))
        against = against.cat.codes
    few = against.nunique() <= 12
    jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(z)) * few
    right.plot(against + jitter, z, ".", ms=3, color=colour(0), alpha=0.35)
    bins = against if few else pd.qcut(against, 8, duplicates="drop")
    middle, own = (
        against.groupby(bins, observed=True).mean(),
        pd.Series(z).groupby(bins, observed=True),
    )
    right.errorbar(
        middle,
        own.mean(),
        own.std(),
        fmt="o",
        color=colour(1),
        label="mean and sd; should be 0 and 1",
    )
    right.axhline(0, color="0.6", lw=0.8)
    right.set(xlabel=text(label), ylabel=text(f"noise of {name}"))
    right.legend(frameon=False, fontsize="small")
    return left, right
