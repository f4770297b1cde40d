"""Predictive checks: would the model have made data like this?"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from cfpp.canvas import axes, band, colour, text
from cfpp.checks.report import LEVEL, Report, alarms, facts_of, report
from cfpp.errors import QueryError, listing
from cfpp.fit import Fit
from cfpp.program.reading import read_evidence
from cfpp.program.variables import Target
from cfpp.scm import SCM
from cfpp.worlds.population import Population
from cfpp.worlds.world import World

Statistic = Callable[[np.ndarray], Any]
Statistics = Statistic | Mapping[str, Statistic] | None
_DRAWS = 2000
_MAX_BARS = 30


def _share(level: int, y: np.ndarray) -> float:
    return (y == level).mean()


def _default_statistics(target: Target, seen: np.ndarray) -> Mapping[str, Statistic]:
    v, labels = target.variable, target.labels
    if labels or (v.classes or 0) > 2:
        names = labels.levels if labels else range(v.classes or 0)
        return {f"share {name}": partial(_share, k) for k, name in enumerate(names)}
    if ((seen == 0) | (seen == 1)).all() and (v.discrete or v.kind != "sample"):
        return {"mean": np.mean}
    found: dict[str, Statistic] = {"mean": np.mean, "sd": np.std, "max": np.max}
    if v.discrete or (seen == 0).mean() > 0.02:
        return found | {"share of zeros": partial(_share, 0)}
    return found | {
        "min": np.min,
        "skewness": lambda y: np.mean((y - y.mean()) ** 3) / (y.std() ** 3 or 1),
    }


def _number(value: Any) -> float:
    if np.size(value) != 1:
        raise QueryError("A statistic returns one number. For several, pass a dict of functions.")
    return float(np.ravel(value)[0])


def _p_value(seen: np.ndarray, made: np.ndarray) -> float:
    """Two-sided. Beyond every replicate, where counting gives out, a heavy-tailed curve takes
    over."""
    gap = (made - seen)[np.isfinite(made - seen)]
    if not len(gap):
        return np.nan
    counted = 2 * min((gap >= 0).mean(), (gap <= 0).mean())
    floor = min(2 / len(gap), 2 * stats.t.sf(abs(gap.mean()) / (gap.std() or 1e-300), 5))
    return min(max(counted, floor), 1.0)


def _compare(
    seen: np.ndarray,
    made: np.ndarray,
    target: Target,
    name: str,
    statistic: Statistics,
    groups: Mapping[str, Any],
    level: float,
    what: str,
) -> Report:
    """`seen` is over (draws or 1, units), with unobserved cells filled in draw by draw."""
    chosen = (
        statistic
        if isinstance(statistic, Mapping)
        else {getattr(statistic, "__name__", "").strip("<>") or "statistic": statistic}
        if statistic
        else _default_statistics(target, seen[0])
    )
    rows, shown = {}, {}
    for group, mask in groups.items():
        for label, function in chosen.items():
            key = f"{label}, {group}" if group else label
            shown[key] = ours, theirs = [
                np.array([_number(function(y)) for y in a[:, mask]]) for a in (seen, made)
            ]
            low, high = band(theirs, 0.9)
            rows[key] = {
                "observed": ours.mean(),
                "replicated": np.nanmean(theirs),
                "5%": low,
                "95%": high,
                "p_value": _p_value(ours, theirs),
            }
    table = pd.DataFrame.from_dict(rows, orient="index")
    if table["p_value"].isna().all():
        raise QueryError(f"The statistic is not finite for {name!r}, so nothing can be compared.")
    failed = table.index[alarms(table["p_value"], level)]
    verdict = f"{what.capitalize()} of {name!r} " + (
        f"do not reproduce its {listing(failed)}."
        if len(failed)
        else f"look like the data in all {len(table)} statistic(s)."
    )

    def draw(ax: Axes | None) -> Axes:
        worst = table["p_value"].fillna(1).idxmin()
        if statistic or len(groups) > 1:
            return _statistic_picture(
                axes(ax), shown[worst][0], shown[worst][1], f"{worst} of {name}"
            )
        whole = (
            not (made % 1).any()
            and np.quantile(np.r_[seen[0], made[0]], 0.99) - seen.min() < _MAX_BARS
        )
        return (_bars if whole else _outlines)(axes(ax), seen, made, target, name)

    return report(table, not len(failed), [verdict], draw)


def _statistic_picture(ax: Axes, seen: np.ndarray, made: np.ndarray, label: str) -> Axes:
    ax.hist(made[np.isfinite(made)], 30, color=colour(0), alpha=0.6, label="replicates")
    ax.axvline(seen.mean(), color="k", lw=2, label="data")
    ax.set(xlabel=text(label), ylabel="replicates")
    ax.legend(frameon=False)
    return ax


def _bars(ax: Axes, seen: np.ndarray, made: np.ndarray, target: Target, name: str) -> Axes:
    top = max(np.quantile(np.r_[seen[0], made[0]], 0.99), (target.variable.classes or 1) - 1)
    levels = np.arange(min(seen.min(), made[0].min()), int(top) + 1).astype(int)
    shares = np.stack([(made == k).mean(1) for k in levels], 1)
    ax.bar(levels, [(seen == k).mean() for k in levels], color="0.8", label="data")
    ax.vlines(levels, *band(shares, 0.9), color=colour(0), lw=2)
    ax.plot(levels, shares.mean(0), "o", color=colour(0), label="replicates, 90%")
    ax.set_xticks(levels[:: -(-len(levels) // 12)])
    if target.labels:
        ax.set_xticks(range(len(target.labels.levels)), map(text, target.labels.levels))
    ax.set(xlabel=text(name), ylabel="share of units")
    ax.margins(y=0.25)
    ax.legend(frameon=False)
    return ax


def _outlines(ax: Axes, seen: np.ndarray, made: np.ndarray, target: Target, name: str) -> Axes:
    ends = np.quantile(seen[0], [0.002, 0.998]), np.quantile(made[:50], [0.01, 0.99])
    edges = np.linspace(np.min(ends), np.max(ends), int(np.clip(seen.shape[1] ** 0.5, 10, 40)))

    def density(y: np.ndarray) -> np.ndarray:
        return np.histogram(y, edges)[0] / (len(y) * np.diff(edges))

    low, high = band(np.array([density(y) for y in made[:500]]), 0.9)
    ax.stairs(
        high, edges, baseline=low, fill=True, color=colour(0), alpha=0.4, label="replicates, 90%"
    )
    ax.stairs(density(seen[0]), edges, color="k", lw=1.5, label="data")
    ax.set(xlabel=text(name), ylabel="density")
    ax.legend(frameon=False)
    return ax


def _target(world: World, variable: str, observed: Any) -> Target:
    target = world._facts.program.target(variable)
    v = target.variable
    if not (v.is_site and v.per_unit and v.name in observed):
        raise QueryError(
            f"{variable!r} is not an observed site of a unit, so there is nothing to compare."
        )
    if target.shape:
        raise QueryError(
            f"{variable!r} is a vector. Check one of its columns, named in `SCM(model, "
            "columns=...)`."
        )
    return target


def _draws(world: World, variable: str) -> np.ndarray:
    return world._values(variable, draws=slice(_DRAWS)).cpu().numpy()


def predictive(
    fit: Fit,
    variable: str,
    statistic: Statistics = None,
    *,
    by: Any = None,
    whole: bool = False,
    level: float = LEVEL,
) -> Report:
    """Compare a variable with replicates of it under the posterior.

    Parameters
    ----------
    statistic
        A function of the variable's values over the units, or a dict of them. The default suits the
        variable.
    by
        Observed variables to split the units by, as in `World.mean`.
    whole
        Replicate the whole model from its arguments. By default only this mechanism gets fresh
        noise, and its parents are as they were.
    level
        The chance of a false alarm, over all the statistics. Such p-values are conservative.
    """
    facts, world = facts_of(fit), fit.abduct()
    target = _target(world, variable, {*facts.evidence.values, *facts.evidence.bounds})
    redrawn = World(replace(facts, redrawn=facts.noise_of({target.variable.name})))
    seen = _draws(world, variable)
    made = _draws(fit.simulate(seed=fit.seed) if whole else redrawn, variable)
    groups = Population(facts, by=by).subgroups()
    what = "replicates of the whole model" if whole else "replicates"
    return _compare(
        seen[:1] if (seen == seen[0]).all() else seen,
        made,
        target,
        variable,
        statistic,
        groups,
        level,
        what,
    )


def prior_predictive(
    scm: SCM,
    data: Any,
    variable: str,
    statistic: Statistics = None,
    *,
    seed: int | None = None,
    level: float = LEVEL,
) -> Report:
    """Compare a variable with what the priors expect of it, before any fit. Only exact cells
    count."""
    world = scm.simulate(data, draws=_DRAWS, chains=1, seed=seed)
    program, evidence = read_evidence(scm._spec, data)
    own = program.target(variable)
    _target(world, variable, evidence.values)
    seen = own.select(evidence.values[own.variable.name]).cpu().numpy()
    return _compare(
        seen[None, ~np.isnan(seen)],
        _draws(world, variable)[:, ~np.isnan(seen)],
        own,
        variable,
        statistic,
        {"": slice(None)},
        level,
        "prior replicates",
    )
