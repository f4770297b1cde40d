"""The change to a model that would mend each failed test of its noise."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import stats

from cfpp.checks.report import LEVEL
from cfpp.errors import joined
from cfpp.formulas.building import quoted
from cfpp.formulas.model import FormulaModel, Mechanism
from cfpp.worlds.abduction import Abduction

_BY_HAND = {
    "student": "`dist.StudentT`",
    "gamma": "`dist.Gamma`",
    "lognormal": "`dist.LogNormal`",
    "ordered": "`dist.OrderedLogistic`",
    "negative_binomial": "`dist.NegativeBinomial`",
    "hurdle_gamma": "`dist.ZeroInflatedDistribution`",
    "zero_inflated_negative_binomial": "`dist.ZeroInflatedNegativeBinomial`",
}
_NAMED = {"Normal": "normal", "Poisson": "poisson", "NegativeBinomial": "negative_binomial"}


def _is_lopsided(noise: np.ndarray) -> bool:
    """Whether the most extreme twentieth of the noise lies on one side more than by chance.

    False is no proof of symmetry: with 140 rows or fewer, too few are extreme for it to be true.
    """
    deviations = noise - np.median(noise)
    extreme = deviations[np.argsort(-np.abs(deviations))[: math.ceil(len(noise) / 20)]]
    return stats.binomtest(int((extreme > 0).sum()), len(extreme)).pvalue < LEVEL


def _better_family(family: str, y: np.ndarray, noise: np.ndarray) -> tuple[str, str] | None:
    """What is wrong with the noise's shape, in words, and the family that allows for it.

    The family is "" if the fault has a name but no family mends it.
    """
    if not len(y):
        return None
    has_many_zeros, is_skewed = (y == 0).mean() > 0.05, stats.skew(noise) > 0.5
    if family == "poisson" and noise.var() > 1:
        return "more spread than a Poisson count has", "negative_binomial"
    if family == "negative_binomial" and has_many_zeros:
        return "many zeros", "zero_inflated_negative_binomial"
    if family not in ("normal", "student"):
        return None
    if y.min() == 0 and has_many_zeros and (y % 1 == 0).all() and np.median(y[y > 0]) < 50:
        return "the values of a count", "negative_binomial"
    if y.min() == 0 and has_many_zeros:
        return "many zeros", "hurdle_gamma"
    counts = np.unique(y, return_counts=True)[1]
    if len(counts) <= 10:
        return "few distinct values", "ordered"
    if counts.max() > 0.2 * len(y):  # a cap, which heavy tails would only bend the mean towards
        return None
    if y.min() > 0 and is_skewed:
        return "a long upper tail", "gamma" if stats.skew(np.log(y)) < -0.25 else "lognormal"
    if _is_lopsided(noise):  # a Student t would then follow the bulk of the values, not their mean
        return "skewed noise", ""
    return ("heavy tails", "student") if family == "normal" and stats.kurtosis(noise) > 0 else None


def _term(abduction: Abduction, column: str) -> str:
    """A smooth of a column that has many amounts, and otherwise the column itself."""
    target = abduction.program.target(column)
    is_curved = not target.labels and len(abduction.seen(target).unique()) > 4
    return f"s({quoted(column)})" if is_curved else quoted(column)


def _rises_with(abduction: Abduction, column: str, other: str) -> bool:
    """Whether one column puts the rows in the same order as another, as its square may."""
    values = (abduction.seen(abduction.program.target(name)) for name in (column, other))
    return np.array_equal(*(stats.rankdata(cells.cpu().numpy()) for cells in values))


def _for_formulas(
    abduction: Abduction, mechanism: Mechanism, against: dict[str, list[str]]
) -> Iterator[str]:
    outcome = quoted(mechanism.outcome)
    flexible = {k for term in mechanism.predictors[0].processes for k in term.columns}
    new_terms: dict[str, str] = {}
    for column in against["mean"]:
        term = _term(abduction, column)
        is_there = column in flexible or (column in mechanism.parents and term == quoted(column))
        if not (is_there or any(_rises_with(abduction, column, other) for other in new_terms)):
            new_terms[column] = term
    if new_terms:
        causes = joined(map(repr, new_terms))
        condition = f"{causes} is a cause" if len(new_terms) == 1 else f"{causes} are causes"
        terms = " + ".join(new_terms.values())
        yield f"If {condition}, add `{terms}` to the formula of {mechanism.outcome!r}."
    if against["spread"] and (spread := mechanism.family.spread):
        if mechanism.predictors[1].processes:
            yield f"Its `{spread}` is flexible already, so look to the family of {outcome}."
        elif any(text.startswith(f"{spread}(") for text in mechanism.formulas):
            terms = " + ".join(_term(abduction, column) for column in against["spread"])
            yield f"Add `{terms}` to the formula for `{spread}({outcome})`."
        else:
            terms = " + ".join(map(quoted, against["spread"]))
            yield f'Add the formula "{spread}({outcome}) ~ {terms}".'
    # A column's name is in quotes here, and a level of the index is described in words.
    if columns := [name[1:-1] for name in against["clustering"] if name.startswith("'")]:
        terms = " + ".join(f"(1 | {quoted(column)})" for column in columns)
        yield f"To model those groups, add `{terms}` to the formula of {mechanism.outcome!r}."


def remedies(
    abduction: Abduction, site: str, alarms: Sequence[tuple[str, str]], noise: np.ndarray
) -> Iterator[str]:
    """For a scalar site, given each failed test with what it was against, and one draw of noise."""
    model, v = abduction.program.spec.model, abduction.program.variables[site]
    mechanism = model.sites[site] if isinstance(model, FormulaModel) else None
    against = defaultdict(list)
    for test, other in alarms:
        against[test].append(other)
    family = mechanism.family.name if mechanism else _NAMED.get(v.family, "")
    y = abduction.seen(abduction.program.target(site)).cpu().numpy()
    better = _better_family(family, y, noise) if against["distribution"] else None
    fault, name = better or ("", "")
    if name:
        change = f"`families={{{site!r}: {name!r}}}`" if mechanism else _BY_HAND[name]
        yield f"{site!r} has {fault}: try {change}."
    elif fault:
        yield (
            f"{site!r} has {fault}. For an average effect, use the normal family, as a Student t "
            "would miss the mean."
        )
    if mechanism:
        yield from _for_formulas(abduction, mechanism, against)
    elif against["spread"] and not v.discrete:
        yield f"Let the scale of {site!r} depend on {joined(map(repr, against['spread']))}."
    if name or (against["spread"] and not v.discrete):
        yield (
            "Another family or spread changes which rows count most, and so can bias an average "
            "effect. Keep the new model only if the audit's second opinions agree with it."
        )
