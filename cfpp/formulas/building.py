"""From formulas and a table, to a model."""

import keyword
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import networkx as nx
import torch
from torch import Tensor

from cfpp.data.timing import Timing
from cfpp.data.units import Units
from cfpp.errors import DataError, ModelError, listing, nearest
from cfpp.formulas.expressions import column_named, columns_in, function_named
from cfpp.formulas.model import FormulaModel, Mechanism
from cfpp.formulas.parsing import Formula, parse
from cfpp.formulas.past import PastTerm, with_past_as_columns
from cfpp.formulas.predictor_building import PredictorBuilder
from cfpp.formulas.predictors import Constant, Predictor
from cfpp.formulas.table import (
    BuildTable,
    Uses,
    checked_family,
    default_family,
    heaped_value,
    read_columns,
    read_long_columns,
    table_with,
)
from cfpp.runtime.isolation import isolated
from cfpp.terms.expectations import expected
from cfpp.terms.families import MEAN, ZERO, Family, Parameter
from cfpp.terms.priors import WIDTH, Prior, positive_prior

_LARGEST_COUNT = 500  # of a covariate that is imputed as a count
_NEED_POSITIVE = ("log", "log2", "log10", "sqrt", "log1p")


def quoted(column: str) -> str:
    """A column's name as a formula needs it."""
    is_plain = column.isascii() and column.isidentifier() and not keyword.iskeyword(column)
    return column if is_plain else f"`{column}`"


class _ChosenPriors:
    """The user's priors by name, with the name of every parameter that has asked for one."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = {name: Prior.of(prior, name) for name, prior in given.items()}
        self.asked: list[str] = []

    def __call__(self, name: str, default: Prior) -> Prior:
        site, _, label = name.partition("_coefficients[")
        is_slope = label and label != "Intercept]"
        names = [name, f"{site}_coefficients"] if is_slope else [name]
        self.asked += names
        return next((self.given[k] for k in names if k in self.given), default)

    def refuse_unused(self) -> None:
        for name in self.given:
            if name not in self.asked:
                raise ModelError(
                    f"`priors` names {name!r}, which is not a parameter of the model. "
                    f"{nearest(name, list(dict.fromkeys(self.asked)))}"
                )


def _causal_order(formulas: Sequence[Formula], past: Sequence[PastTerm]) -> list[str]:
    """The outcomes, causes first. Each must have one formula, and at most one for a parameter."""
    for (outcome, parameter), count in Counter((f.outcome, f.parameter) for f in formulas).items():
        if count > 1:
            left = f"{parameter}({outcome})" if parameter else outcome
            raise ModelError(f"There are {count} formulas for {left!r}. Join them into one.")
    outcomes = [formula.outcome for formula in formulas if not formula.parameter]
    for formula in formulas:
        if formula.outcome not in outcomes:
            raise ModelError(
                f"{formula.text!r} is for a parameter of {formula.outcome!r}, which has no formula "
                f"of its own. Add one. To model a logarithm, write `{quoted(formula.outcome)} ~ "
                f"...` with `families={{{formula.outcome!r}: 'lognormal'}}`."
            )
    graph = nx.DiGraph((cause, f.outcome) for f in formulas for cause in f.columns)
    graph.add_edges_from((cause, term.name) for term in past for cause in term.needs)
    graph.add_nodes_from(outcomes)
    if not nx.is_directed_acyclic_graph(graph):
        cycle = [cause for cause, _ in nx.find_cycle(graph)]
        raise ModelError(
            f"The formulas make a cycle: {' -> '.join(map(repr, [*cycle, cycle[0]]))}. A variable "
            "cannot be among its own causes. If one acts with a delay, write `lag(x)`, and pass "
            "`unit=` and `time=`."
        )
    places = {name: i for i, name in enumerate(outcomes)}
    ordered = nx.lexicographical_topological_sort(graph, lambda name: places.get(name, -1))
    return [name for name in ordered if name in places]


def _formula_for(parameter: Parameter, formulas: Mapping[str | None, Formula]) -> Formula | None:
    if parameter.name in formulas and (parameter.name == ZERO or not parameter.follows_formula):
        return formulas[parameter.name]
    if parameter.name != ZERO:
        return formulas[None] if parameter.follows_formula else None
    # An offset is an exposure for the amounts, and has no meaning for the odds of a zero.
    terms = (term for term in formulas[None].terms if function_named(term[0]) != "offset")
    return replace(formulas[None], terms=tuple(terms))


def _curvatures(family: Family, parameters: Sequence[Parameter], y: Tensor) -> Tensor:
    """A row's mean Fisher information on each parameter, when all are at their centres."""
    some, count = y[:: len(y) // 5000 + 1], len(parameters)
    centres = torch.tensor([p.centre for p in parameters]).expand(len(some), -1)
    by_row = expected(family, some, centres, torch.zeros(count, count), range(count)).curvature
    return by_row.mean(0).diagonal().abs()


def _mechanism(
    formulas: Sequence[Formula], family: Family, table: BuildTable, choose: _ChosenPriors
) -> Mechanism:
    outcome, by_parameter = formulas[0].outcome, {f.parameter: f for f in formulas}
    is_observed = family.gives(table.rows.cells[outcome])
    has_past = table.rows.are_defined(name for f in formulas for name in f.columns)
    is_observed &= has_past
    if not is_observed.any():
        raise DataError(f"No row has both {outcome!r} and the earlier periods that its lags read.")
    rows = table.rows.filled().take(is_observed)
    if table.time in rows.columns and rows.columns[table.time].labels and has_past.dim():
        # The first periods are taken as given, so a factor of time starts after them.
        first = int(table.rows.cells[table.time][has_past].min())
        rows = replace(rows, first_levels={table.time: first})
    units, y = Units(table.units.index[is_observed.numpy()]), rows.cells[outcome]
    parameters = family.parameters(y)
    allowed = [p.name for p in parameters if not family.classes and p.name != MEAN]
    for formula in (f for f in formulas if f.parameter and f.parameter not in allowed):
        others = f"Its own are {listing(allowed)}." if allowed else "It takes only one formula."
        raise ModelError(
            f"{formula.text!r} is for {formula.parameter!r}, which the family {family.name!r} of "
            f"{outcome!r} does not have. {others}"
        )
    is_flexible = "sigma" in by_parameter and any(by_parameter["sigma"].calls("gp", "s"))
    if is_flexible and not family.has_zeros and (heap := heaped_value(table, outcome)) is not None:
        raise DataError(
            f"Many rows of {outcome!r} are exactly {heap:g}, and a flexible `sigma` could shrink "
            "to nothing around them. Give `sigma` plain terms, or choose a family with such "
            "values: a count, 'ordered', or for zeros 'hurdle_gamma'."
        )
    curvatures = _curvatures(family, parameters, y)
    predictors: list[Predictor | Constant] = []
    for k, parameter in enumerate(parameters):
        is_main = k == 0 and family.name != "categorical"
        name = outcome if is_main else f"{outcome}_{parameter.name}"
        if formula_of_it := _formula_for(parameter, by_parameter):
            location, curvature = family.location(y) if k == 0 else None, float(curvatures[k])
            builder = PredictorBuilder(
                name, formula_of_it, parameter, rows, units, curvature, location, choose
            )
            predictors.append(builder.build())
        else:
            default = Prior("LogNormal", (parameter.centre, WIDTH * parameter.scale))
            prior = positive_prior(choose, name, default)
            predictors.append(Constant(name, parameter.scale, parameter.centre, prior))
    parents = [k for f in formulas for k in (*f.columns, *(group.grouping for group in f.groups))]
    texts = tuple(f.text for f in sorted(formulas, key=lambda f: bool(f.parameter)))
    return Mechanism(outcome, tuple(dict.fromkeys(parents)), texts, family, tuple(predictors))


def _independent(table: BuildTable, names: Sequence[str], outcome: str) -> list[str]:
    """Those of some columns that add something to those before them, where `outcome` is known."""
    rows = table.rows.filled().take(table.rows.cells[outcome].isfinite())
    kept, design = list[str](), torch.ones(len(rows.cells[outcome]), 1)
    for name in names:
        column, cells = rows.columns[name], rows.cells[name]
        block = (rows.amounts(name) if not column.is_factor else cells)[:, None]
        if column.is_factor and column.labels:
            block = (block == torch.arange(1, len(column.labels.levels))).double()
        wider = torch.cat([design, (block - block.mean(0)) / block.std(0).clamp(min=1e-300)], 1)
        fits = wider.shape[1] <= len(wider) / 2
        if fits and torch.linalg.matrix_rank(wider, rtol=1e-5) == wider.shape[1]:
            kept, design = [*kept, name], wider
    return kept


def _imputations(
    covariates: Sequence[str],
    formulas: Sequence[Formula],
    families: Mapping[str, str],
    table: BuildTable,
    choose: _ChosenPriors,
) -> Iterator[Mechanism]:
    """A regression of each covariate that has empty cells, on those that have fewer."""
    logged = {k for f in formulas for call in f.calls(*_NEED_POSITIVE) for k in columns_in(call)}
    by_gaps = sorted(covariates, key=lambda name: int(table.inexact[name].sum()))
    for place, name in enumerate(by_gaps):
        if not table.inexact[name].any():
            continue
        family, known = default_family(table, name), table.rows.cells[name][~table.inexact[name]]
        if family == "normal" and name in logged:  # no imputed value should be out of range
            if (known > 0).all():
                family = "lognormal"
            elif Family("poisson").gives(known).all() and known.max() <= _LARGEST_COUNT:
                family = "negative_binomial"
        given = " + ".join(["1", *map(quoted, _independent(table, by_gaps[:place], name))])
        checked = checked_family(table, name, families.get(name, family))
        imputation = _mechanism([parse(f"{quoted(name)} ~ {given}")], checked, table, choose)
        yield replace(imputation, is_imputation=True)


def _check_groupings(groupings: Collection[str], formulas: Sequence[Formula]) -> None:
    for formula in formulas:
        for name in (formula.outcome, *formula.columns):
            if name in groupings:
                raise ModelError(
                    f"{name!r} names groups, so {formula.text!r} cannot also use it as a variable. "
                    "For its values, copy the column under another name."
                )


def build(
    texts: str | Sequence[str],
    data: Any,
    families: Mapping[str, str],
    priors: Mapping[str, Any],
    timing: Timing | None,
) -> FormulaModel:
    parsed = [parse(text) for text in ([texts] if isinstance(texts, str) else texts)]
    formulas, past = with_past_as_columns(parsed)
    if not formulas:
        raise ModelError('There are no formulas. Give one for each outcome, as in "y ~ t + x".')
    if past and not timing:
        raise ModelError(
            f"`{past[0].name}` reads earlier periods, but nothing says which period a row is. Pass "
            "`unit=` and `time=`, with the names of those two columns."
        )
    outcomes = _causal_order(formulas, past)
    for end in timing.ends if timing else ():
        if end not in outcomes:
            raise ModelError(
                f"`ends` names {end!r}, which has no formula. {nearest(end, outcomes)}"
            )
    groupings = list(dict.fromkeys(group.grouping for f in formulas for group in f.groups))
    _check_groupings(groupings, formulas)
    read = [*(name for f in formulas for name in f.columns), *(term.source for term in past)]
    computed = {*outcomes, *(term.name for term in past)}
    covariates = [name for name in dict.fromkeys(read) if name not in computed]
    names = [*covariates, *groupings, *outcomes]
    families = {name: Family(str(family).casefold()).name for name, family in families.items()}
    called_factors = {
        column_named(c.args[0]) or "" for f in formulas for c in f.calls("C", "factor") if c.args
    }
    compared = {name for formula in formulas for name in formula.compared}
    for used in (called_factors, compared):  # a lag is read as its source is
        used |= {term.source for term in past if term.is_lag and term.name in used}
    choose = _ChosenPriors(priors)
    uses = Uses(outcomes, families, groupings, called_factors, compared)
    with isolated():
        given = table_with(data, names, timing)
        table = (
            read_long_columns(given, names, uses, past, timing)
            if timing
            else read_columns(given, names, uses)
        )
        modelled = [*outcomes, *(name for name in covariates if table.inexact[name].any())]
        for name in families:
            if name not in modelled:
                raise ModelError(
                    f"`families` names {name!r}, which has no formula. {nearest(name, modelled)}"
                )
        mechanisms = list(_imputations(covariates, formulas, families, table, choose))
        for name in outcomes:
            family = checked_family(table, name, families.get(name) or default_family(table, name))
            mechanisms.append(
                _mechanism([f for f in formulas if f.outcome == name], family, table, choose)
            )
    choose.refuse_unused()
    return FormulaModel(tuple(table.rows.columns.values()), tuple(mechanisms), past)
