"""Checks on the abducted noise."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from scipy import special

from cfpp.checks.bases import functions_of, legendre, orthogonal
from cfpp.checks.clustering import clustering_test, groupings_to_test, tests_of_groups
from cfpp.checks.columns import exact_values, observed_rows, observed_table
from cfpp.checks.remedies import remedies
from cfpp.checks.report import LEVEL, Report, abduction_of, alarms, report, too_few_rows
from cfpp.checks.sample import Sample
from cfpp.checks.serial import Ordering, Steps, orderings, serial_test
from cfpp.errors import QueryError, counted, joined, listing, nearest
from cfpp.fit import Fit
from cfpp.plots.style import axes, colour, panels, text
from cfpp.worlds import arrays
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.plan import Output
from cfpp.worlds.soundness.missingness import missing_cells
from cfpp.worlds.world import World

_DRAWS = 9
_MAX_ELEMENTS = 6  # of one site's noise
_MAX_COLUMNS = 100  # of one variable
_MAX_FINDINGS = 4  # sentences of a verdict
_MEANINGS = {
    "distribution": "does not follow its family",
    "mean": "shifts with {}, which suggests a missing edge or term",
    "spread": "has a spread that changes with {}",
    "noise": "is correlated with that of {}, which suggests a missing edge or a hidden cause",
    "serial": "is serially correlated along {}",
    "clustering": "is alike within each level of {}, which the model ignores",
}
_ADVICE = {
    "serial": "Neighbouring rows are then alike. If they were sampled or treated together, fit "
    "with `cluster=`. If they are periods, pass `time=` to `SCM`, and let the mechanism read its "
    "own lag. If the table was only sorted by something that follows the outcome, shuffle it.",
    "clustering": "If rows were sampled or assigned together by those levels, intervals are too "
    "narrow, so fit with `cluster=` or use `cfpp.groups`. If the column is a cause, add it to the "
    "model. If it is only an effect, nothing is wrong, and you can drop it from the table.",
}


def _alarms_in_words(alarms: Sequence[tuple[str, str, str]]) -> list[str]:
    """A sentence for each noise and kind of test, and then any advice, once."""
    against = defaultdict(list)
    for name, test, other in alarms:
        against[name, test].append(other)
    shown, sentences = list(against)[:_MAX_FINDINGS], []
    for name, test in shown:
        # The names of orderings and groupings are phrases already.
        if test == "serial":
            what = against[name, test][0]  # the strongest, as the others mostly repeat it
        elif test == "clustering":
            what = joined(against[name, test])
        else:
            what = joined(map(repr, against[name, test]))
        sentences.append(f"The noise of {name!r} {_MEANINGS[test].format(what)}.")
    if others := len(alarms) - sum(len(against[key]) for key in shown):
        sentences.append(f"The table shows {counted(others, 'more alarm')}.")
    tests = {test for _, test in shown}
    return sentences + [advice for test, advice in _ADVICE.items() if test in tests]


def _one_draw(
    world: World, sites: list[str], at: int
) -> tuple[dict[tuple[str, str], np.ndarray], dict[tuple[str, str], pd.Series]]:
    """The noise of these sites and the values of all variables, by owner and column."""
    program, draw = world.state.program, slice(at, at + 1)
    noises: dict[tuple[str, str], np.ndarray] = {}
    for name, z in zip(
        sites, world.state.compute([Output(k, "noise") for k in sites], draw), strict=True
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
        and (v.is_site or (v.name in world.state.abduction.known and program.children[v.name]))
    ]
    values: dict[tuple[str, str], pd.Series] = {}
    for v, drawn in zip(
        known, world.state.compute([Output(v.name) for v in known], draw), strict=True
    ):
        columns = itertools.islice(arrays.columns(v, drawn).items(), _MAX_COLUMNS)
        values |= {
            (v.name, label): pd.Series(column)
            for label, column in columns
            if not pd.isna(column).any()
        }
    return noises, values


def _tests(
    world: World, chosen: list[str], noises: Any, values: Any, sample: Sample
) -> Iterator[tuple[tuple[str, str, str], float]]:
    program, order = world.state.program, list(noises)
    scores = {key: list(legendre(special.ndtr(z), 6)) for key, z in noises.items()}
    bases = {
        key: orthogonal((raw := functions_of(column)) - raw.mean(0))
        for key, column in values.items()
    }
    for key in (key for key in noises if key[0] in chosen):
        polynomials, after = scores[key], program.descendants([key[0]])
        yield (key[1], "distribution", ""), sample.p_value_of_standard(polynomials)
        for (owner, label), basis in bases.items():
            if owner not in after and basis.shape[1]:
                yield (key[1], "mean", label), sample.p_value_of_no_slope(polynomials[0], basis)
                yield (key[1], "spread", label), sample.p_value_of_no_slope(polynomials[1], basis)
        for other in (o for o in noises if o[0] not in chosen or order.index(o) < order.index(key)):
            yield (
                (key[1], "noise", other[1]),
                sample.p_value_of_no_slope(polynomials[0], orthogonal(scores[other][0][:, None])),
            )


def _orderings_to_test(
    abduction: Abduction, sites: list[str]
) -> tuple[dict[str, list[Ordering]], list[str]]:
    """For each site, the orders of the rows that its noise had no part in; and notes on others."""
    owners, columns = {}, {}
    for name, values in exact_values(abduction).items():
        for i, column in enumerate(values.reshape(len(values), -1).cpu().numpy().T[:_MAX_COLUMNS]):
            owners[f"{name} {i}"], columns[f"{name} {i}"] = name, column
    usable: dict[str, list[Ordering]] = {name: [] for name in sites}
    if abduction.units.repeats or abduction.evidence.design.needs_sandwich:
        return usable, []  # neighbouring rows are then alike by design
    notes: dict[str, str] = {}
    program = abduction.program
    arguments = [k for k, v in program.variables.items() if not v.is_site and program.children[k]]
    for ordering in orderings(abduction.units.index, observed_table(abduction, arguments)):
        steps = None if ordering.exogenous else Steps(ordering, columns)
        for name in sites:
            after = abduction.program.descendants([name])
            key = steps and steps.sort_key([c for c in columns if owners[c] in after])
            if key:
                notes.setdefault(
                    owners[key],
                    f"As {ordering.name} follows {owners[key]!r}, the noise behind it was not "
                    "tested for serial correlation there. If rows are times, index them by date.",
                )
            else:
                usable[name].append(ordering)
    return usable, list(notes.values())


def _as_sampled(abduction: Abduction, sites: list[str]) -> tuple[Sample, list[str]]:
    """The rows' weights and clusters, and those of the sites whose noise they show without bias.

    The model's own groups need no allowance, as the noise is what is left after their effects.
    """
    sample, is_still_selected = Sample.at_best(abduction, groups=False)
    if not abduction.is_selected:
        return sample, sites
    selected = abduction.evidence.selection_site(abduction.program).name
    biased = abduction.program.ancestors([selected]) if is_still_selected else {selected}
    if biased.issuperset(sites):
        raise QueryError(
            f"The noise of {listing(sites)} decided which units {selected!r} selected, so among "
            "them it does not follow its prior. `checks.predictive` allows for that."
        )
    return sample, [name for name in sites if name not in biased]


def _rows_informing(abduction: Abduction, site: str) -> int:
    """In how many rows the data bears on a site's noise. Elsewhere it is drawn from its prior."""
    if count := observed_rows(abduction, site):
        return count
    return max(observed_rows(abduction, name) for name in abduction.program.descendants([site]))


def _verdict(
    abduction: Abduction, chosen: list[str], table: pd.DataFrame
) -> tuple[bool | None, list[str]]:
    """Whether the noise of the `chosen` sites passes the tests in `table`, and why."""
    failed = table.index[table["alarm"]]
    notes = _alarms_in_words(list(failed))
    rows = {name: _rows_informing(abduction, name) for name in chosen}
    unchecked = [name for name in chosen if too_few_rows(rows[name], name)]
    passed: bool | None = not len(failed)
    if passed and unchecked == chosen:
        passed, notes = None, [too_few_rows(max(rows.values()), "the noise")]
    elif passed:
        notes = [f"The noise passes {counted(len(table), 'test')}."]
        if unchecked:
            notes.append(f"That says nothing of {listing(unchecked)}, with too few observed rows.")
    return passed, notes


def noise(fit: Fit, variable: str | None = None, *, level: float = LEVEL) -> Report:
    """Test that each site's noise follows its prior, and is independent of all that it should be.

    At one draw from the posterior, a right model's noise is exactly independent standard normals.
    Each test looks at low polynomials of its quantiles: for their distribution, for a mean or a
    spread that changes with a variable that is not a descendant, for a correlation with other
    noise, for serial correlation along the rows, the table's index and any argument that counts
    periods, and for clustering by an index level or a column that the model ignores. Twice the
    median over nine draws is the p-value.

    Parameters
    ----------
    fit, variable
        The fit, and one of its sites, or by default all.
    level
        The chance of a false alarm, over all the tests.

    Returns
    -------
    Report
        A `p_value` and an `alarm` for each test. `passed` is None if no site has enough observed
        rows for a pass to mean anything.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is to a long table, or the variable has no noise of a unit's own.

    Examples
    --------
    >>> cfpp.checks.noise(fit, "y").passed
    True
    """
    abduction, world = abduction_of(fit), fit.abduct()
    variables = abduction.program.variables
    sites = [
        k
        for k, v in variables.items()
        if v.kind == "sample" and v.per_unit and not (v.noise_problem or v.is_given)
    ]
    chosen = sites if variable is None else [abduction.program.target(variable).variable.name]
    if not chosen or not set(chosen) <= set(sites):
        raise QueryError(
            f"{repr(variable) if variable else 'The model'} has no noise of a unit's own that cfpp "
            f"can recover. {nearest(variable, sites)}"
        )
    sample, chosen = _as_sampled(abduction, chosen)
    if abduction.is_selected:
        sites = _as_sampled(abduction, sites)[1]
    groupings = {name: dict(groupings_to_test(abduction, name)) for name in chosen}
    p_values = defaultdict(list)
    usable, sorting_notes = _orderings_to_test(abduction, chosen)
    # A missing cell's noise is a draw from its prior, which would hide a correlation in the rest.
    missing = missing_cells(abduction.program, abduction.evidence)
    none_missing = np.zeros((len(abduction.units), 1))
    informed = {name: np.asarray(~missing.get(name, none_missing).all(1)) for name in chosen}
    for at in np.linspace(0, abduction.size[0] - 1, _DRAWS).astype(int).tolist():
        noises, values = _one_draw(world, sites, at)
        for key, p in _tests(world, chosen, noises, values, sample):
            p_values[key].append(p)
        for (site, label), z in noises.items():
            for ordering in usable.get(site, ()):
                p_values[label, "serial", ordering.name].append(
                    serial_test(z, ordering, informed[site])
                )
            for name, levels in groupings.get(site, {}).items():
                p = clustering_test(z, levels, informed[site], sample.clusters)
                p_values[label, "clustering", name].append(p)
        if variable is None:
            for site, name, z, p in tests_of_groups(world, at):
                noises[site, site] = z
                p_values[site, "clustering", name].append(p)
    index = pd.MultiIndex.from_tuples(list(p_values), names=["noise", "test", "against"])
    # Twice the median of dependent p-values is itself a valid one.
    table = pd.DataFrame({"p_value": [min(2 * np.median(p), 1) for p in p_values.values()]}, index)
    table = table.dropna().sort_values("p_value", kind="stable")
    table["alarm"] = alarms(table["p_value"], level)
    passed, notes = _verdict(abduction, chosen, table)
    advice: list[str] = []
    for site in (name for name in chosen if (name, name) in noises):
        failed = [(test, other) for k, test, other in table.index[table["alarm"]] if k == site]
        advice += remedies(abduction, site, failed, noises[site, site][informed[site]])
    notes += dict.fromkeys(advice)

    def draw(ax: Any) -> Any:
        by_label = {label: z for (_, label), z in noises.items()}
        columns = {label: column for (_, label), column in values.items()}
        name, test, other = next(
            (key for key in table.index if key[0] == table.index[0][0] and key[2]), table.index[0]
        )
        if test == "clustering":
            levels = pd.Series(abduction.evidence.unused_labels[other].codes)
            return _picture(ax, by_label[name], name, levels, f"level of {other}", len(levels))
        if test == "serial":
            site = next(site for site, label in noises if label == name)
            earlier, later = next(o for o in usable[site] if o.name == other).pairs(1)
            previous = pd.Series(np.nan, range(len(by_label[name])))
            previous[later] = by_label[name][earlier]
            return _picture(ax, by_label[name], name, previous, f"previous noise along {other}")
        against = pd.Series(by_label[other]) if test == "noise" else columns.get(other)
        return _picture(
            ax, by_label[name], name, against, f"noise of {other}" if test == "noise" else other
        )

    return report(table, passed, [*notes, *sorting_notes], draw)


def _picture(
    ax: Any, z: np.ndarray, name: str, against: pd.Series | None, label: str, most_levels: int = 12
) -> Any:
    """Up to `most_levels` values of what the noise is shown `against` are not put into bins."""
    left, right = map(axes, panels(2)[1] if ax is None else ax)
    left.axline((0, 0), slope=1, color="0.6", lw=0.8)
    left.plot(
        special.ndtri((np.arange(len(z)) + 0.5) / len(z)), np.sort(z), ".", ms=3, color=colour(0)
    )
    left.set(xlabel="standard normal quantile", ylabel=text(f"noise of {name}"))
    if against is None:
        right.axis("off")
        return left, right
    z, against = z[against.notna()], against.dropna().reset_index(drop=True)
    if isinstance(against.dtype, pd.CategoricalDtype):
        right.set_xticks(range(len(against.cat.categories)), map(text, against.cat.categories))
        against = against.cat.codes
    few = against.nunique() <= most_levels
    jitter = np.random.default_rng(0).uniform(-0.15, 0.15, len(z)) * few
    right.plot(against + jitter, z, ".", ms=3, color=colour(0), alpha=0.35)
    bins = against if few else pd.qcut(against, 8, duplicates="drop")
    middle = against.groupby(bins, observed=True).mean()
    binned = pd.Series(z).groupby(bins, observed=True)
    right.errorbar(
        middle,
        binned.mean(),
        binned.std(),
        fmt="o",
        color=colour(1),
        label="mean and sd; should be 0 and 1",
    )
    right.axhline(0, color="0.6", lw=0.8)
    right.set(xlabel=text(label), ylabel=text(f"noise of {name}"))
    right.legend(frameon=False, fontsize="small")
    return left, right
