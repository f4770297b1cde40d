"""Predictive checks: would the model have made data like this?"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import stats

from cfpp.checks.columns import is_censored, observed_rows
from cfpp.checks.report import (
    LEVEL,
    Report,
    abduction_of,
    alarms,
    refuse_long,
    report,
    too_few_rows,
)
from cfpp.checks.sample import Sample
from cfpp.data.design import Design
from cfpp.errors import QueryError, counted, joined
from cfpp.fit import Fit
from cfpp.plots.style import axes, band, colour, text
from cfpp.reading.reader import read_evidence
from cfpp.scm import SCM
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Target
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import own_scale
from cfpp.worlds.selection import replicates_of_selected
from cfpp.worlds.soundness.missingness import masked_cells
from cfpp.worlds.world import World

Statistic = Callable[[np.ndarray], Any]
Statistics = Statistic | Mapping[str, Statistic] | None
_DRAWS = 2000
_CELLS = 10**8  # of the replicates, beyond which a long table gets fewer draws
_RESAMPLED = 4  # rows for each weighted one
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
    statistics: dict[str, Statistic] = {"mean": np.mean, "sd": np.std, "max": np.max}
    if v.discrete or (seen == 0).mean() > 0.02:
        return statistics | {"share of zeros": partial(_share, 0)}
    return statistics | {
        "min": np.min,
        "skewness": lambda y: np.mean((y - y.mean()) ** 3) / (y.std() ** 3 or 1),
    }


def _number(value: Any) -> float:
    if np.size(value) != 1:
        raise QueryError("A statistic returns one number. For several, pass a dict of functions.")
    return float(np.ravel(value)[0])


def predictive_p_value(seen: np.ndarray, replicated: np.ndarray) -> float:
    """Two-sided. Beyond every replicate, where counting gives out, a heavy-tailed curve takes
    over."""
    gap = (replicated - seen)[np.isfinite(replicated - seen)]
    if not len(gap):
        return np.nan
    share = 2 * min((gap >= 0).mean(), (gap <= 0).mean())
    floor = min(2 / len(gap), 2 * stats.t.sf(abs(gap.mean()) / (gap.std() or 1e-300), 5))
    return min(max(share, floor), 1.0)


def _named_statistics(
    statistic: Statistics, target: Target, seen: np.ndarray, sample: Sample
) -> Mapping[str, Statistic]:
    if isinstance(statistic, Mapping):
        return statistic
    if statistic is not None:
        return {getattr(statistic, "__name__", "").strip("<>") or "statistic": statistic}
    defaults = _default_statistics(target, seen)
    if sample.is_simple:
        return defaults
    # Replicates have independent rows that are sampled alike, so their tails would differ.
    return {name: f for name, f in defaults.items() if name not in ("min", "max", "skewness")}


def _compare(
    seen: np.ndarray,
    replicated: np.ndarray,
    target: Target,
    name: str,
    statistic: Statistics,
    groups: Mapping[str, Any],
    level: float,
    what: str,
    observed: int,
    sample: Sample,
) -> Report:
    """`seen` is over (draws or 1, units). Beyond the `observed` rows, each draw fills it in."""
    if sample.weights is not None:  # any statistic is weighted if each row is repeated enough
        steps = sample.weights.cumsum() / sample.weights.sum()
        count = min(_RESAMPLED * len(steps), max(_CELLS // len(replicated), len(steps)))
        taken = steps.searchsorted((np.arange(count) + 0.5) / count)
        seen, replicated = seen[:, taken], replicated[:, taken]
        groups = {label: members[taken] for label, members in groups.items()}
    chosen = _named_statistics(statistic, target, seen[0], sample)
    if statistic is not None:  # the default ones count each label by its code
        seen, replicated = map(own_scale(target).of_array, (seen, replicated))
    rows, shown, in_words = {}, {}, {}
    for group, mask in groups.items():
        for label, function in chosen.items():
            key = f"{label}, {group}" if group else label
            in_words[key] = f"{label} ({group})" if group else str(label)
            shown[key] = of_data, of_replicates = [
                np.array([_number(function(y)) for y in a[:, mask]]) for a in (seen, replicated)
            ]
            low, high = band(of_replicates, 0.9)
            rows[key] = {
                "observed": of_data.mean(),
                "replicated": np.nanmean(of_replicates),
                "5%": low,
                "95%": high,
                "p_value": predictive_p_value(of_data, of_replicates),
            }
    table = pd.DataFrame.from_dict(rows, orient="index")
    if table["p_value"].isna().all():
        raise QueryError(f"The statistic is not finite for {name!r}, so nothing can be compared.")
    failed = table.index[alarms(table["p_value"], level)]
    passed: bool | None
    if len(failed):
        passed = False
        missed = joined(in_words[key] for key in failed)
        verdict = f"{what.capitalize()} of {name!r} do not reproduce its {missed}."
    elif shortage := too_few_rows(observed, repr(name)):
        passed, verdict = None, shortage
    elif all((of_data == of_replicates).all() for of_data, of_replicates in shown.values()):
        passed = None
        verdict = f"Every replicate of {name!r} has the data's own statistic, so it tests nothing."
    else:
        tested = counted(table["p_value"].count(), "statistic")
        passed = True
        verdict = f"{what.capitalize()} of {name!r} look like the data ({tested} compared)."

    def draw(ax: Axes | None) -> Axes:
        worst = table["p_value"].fillna(1).idxmin()
        if statistic or len(groups) > 1:
            return _statistic_picture(
                axes(ax), shown[worst][0], shown[worst][1], f"{worst} of {name}"
            )
        whole = (
            not (replicated % 1).any()
            and np.quantile(np.r_[seen[0], replicated[0]], 0.99) - seen.min() < _MAX_BARS
        )
        return (_bars if whole else _outlines)(axes(ax), seen, replicated, target, name)

    return report(table, passed, [verdict], draw)


def _statistic_picture(ax: Axes, seen: np.ndarray, replicated: np.ndarray, label: str) -> Axes:
    ax.hist(replicated[np.isfinite(replicated)], 30, color=colour(0), alpha=0.6, label="replicates")
    ax.axvline(seen.mean(), color="k", lw=2, label="data")
    ax.set(xlabel=text(label), ylabel="replicates")
    ax.legend(frameon=False)
    return ax


def _bars(ax: Axes, seen: np.ndarray, replicated: np.ndarray, target: Target, name: str) -> Axes:
    top = max(np.quantile(np.r_[seen[0], replicated[0]], 0.99), (target.variable.classes or 1) - 1)
    levels = np.arange(min(seen.min(), replicated[0].min()), int(top) + 1).astype(int)
    shares = np.stack([(replicated == k).mean(1) for k in levels], 1)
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


def _outlines(
    ax: Axes, seen: np.ndarray, replicated: np.ndarray, target: Target, name: str
) -> Axes:
    ends = np.quantile(seen[0], [0.002, 0.998]), np.quantile(replicated[:50], [0.01, 0.99])
    edges = np.linspace(np.min(ends), np.max(ends), int(np.clip(seen.shape[1] ** 0.5, 10, 40)))

    def density(y: np.ndarray) -> np.ndarray:
        return np.histogram(y, edges)[0] / (len(y) * np.diff(edges))

    low, high = band(np.array([density(y) for y in replicated[:500]]), 0.9)
    ax.stairs(
        high, edges, baseline=low, fill=True, color=colour(0), alpha=0.4, label="replicates, 90%"
    )
    ax.stairs(density(seen[0]), edges, color="k", lw=1.5, label="data")
    ax.set(xlabel=text(name), ylabel="density")
    ax.legend(frameon=False)
    return ax


def _target(world: World, variable: str, observed: Any) -> Target:
    target = world.state.target(variable)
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
    count = np.clip(_CELLS // len(world.state.units), 50, _DRAWS)
    return world.state.values(variable, draws=slice(count)).cpu().numpy()


def _unmasked(program: Program, evidence: Evidence, variable: str) -> np.ndarray:
    """The rows whose cell the model counts. The others hold filler, which nothing should match."""
    target = program.target(variable)
    masked = masked_cells(program, evidence).get(target.variable.name)
    if masked is None:
        return np.ones(len(evidence.units), dtype=bool)
    return ~target.select(masked).cpu().numpy()


def _with_fresh_noise(abduction: Abduction, target: Target) -> World:
    """The fitted units, in which one mechanism acts again on its parents as they were."""
    program, name = abduction.program, target.variable.name
    if abduction.is_selected and name in program.ancestors(
        [abduction.evidence.selection_site(program).name]
    ):
        kept = program.variables.keys() - program.descendants([name])
        return World(replicates_of_selected(abduction, kept))
    return World(replace(abduction, redrawn=abduction.sites_to_redraw({name})))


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
    fit, variable
        The fit, and one of its observed sites.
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

    Returns
    -------
    Report
        Each statistic in the data and in the replicates, with its `p_value`. `passed` is None if
        too few rows are observed for a match to mean anything.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is to a long table, the variable is not an observed scalar site, or a statistic
        is not one finite number.

    Examples
    --------
    >>> cfpp.checks.predictive(fit, "y").passed
    True
    """
    abduction, world = abduction_of(fit), fit.abduct()
    target = _target(world, variable, {*abduction.evidence.values, *abduction.evidence.bounds})
    if is_censored(abduction, variable) and target.variable.name not in abduction.evidence.bounds:
        raise QueryError(
            f"{variable!r} is censored by a mask and a factor, so its replicates cannot be "
            "compared with its cells. Give the censored cells as bounds in the data instead."
        )
    rows = _unmasked(abduction.program, abduction.evidence, variable)
    seen = _draws(world, variable)[:, rows]
    replicated = _draws(
        fit._replicates() if whole else _with_fresh_noise(abduction, target), variable
    )[:, rows]
    groups = {"": np.ones(rows.sum(), dtype=bool)}
    for label, _, members in Population(abduction, by=by, target="sample").subgroups():
        if members[rows].any():
            groups[label] = members[rows]
    what = "replicates of the whole model" if whole else "replicates"
    return _compare(
        seen[:1] if (seen == seen[0]).all() else seen,
        replicated,
        target,
        variable,
        statistic,
        groups,
        level,
        what,
        observed_rows(abduction, target.variable.name),
        Sample.of(abduction, groups=False, selection=False)[rows],
    )


def prior_predictive(
    scm: SCM,
    data: Any,
    variable: str,
    statistic: Statistics = None,
    *,
    seed: int | None = None,
    level: float = LEVEL,
    counts: str | None = None,
    weights: str | None = None,
) -> Report:
    """Compare a variable with what the priors expect of it, before any fit.

    Parameters
    ----------
    scm, data
        The model and its table. Only exact cells count.
    variable, statistic, level
        As in `predictive`.
    seed
        Of the replicates.
    counts, weights
        How the table was sampled, as in `SCM.fit`.

    Returns
    -------
    Report
        As for `predictive`.

    Raises
    ------
    cfpp.errors.QueryError
        As `predictive` does.

    Examples
    --------
    >>> report = cfpp.checks.prior_predictive(scm, df, "y", seed=0)
    >>> ax = report.plot()
    """
    refuse_long(scm._spec)
    world = scm.simulate(data, draws=_DRAWS, chains=1, seed=seed, counts=counts, weights=weights)
    program, _, evidence = read_evidence(scm._spec, data, Design(counts, weights))
    target = program.target(variable)
    _target(world, variable, evidence.values)
    seen = target.select(evidence.values[target.variable.name]).cpu().numpy()
    exact = ~np.isnan(seen) & _unmasked(program, evidence, variable)
    return _compare(
        seen[None, exact],
        _draws(world, variable)[:, exact],
        target,
        variable,
        statistic,
        {"": np.ones(exact.sum(), dtype=bool)},
        level,
        "prior replicates",
        int(exact.sum()),
        Sample(None if evidence.weights is None else evidence.weights.cpu().numpy())[exact],
    )
