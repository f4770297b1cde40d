"""Fitting flexible mechanisms without a sampler.

Mechanisms share no parameters, so given a complete table each has a posterior of its own, which
`variational` finds. Empty cells tie together the mechanisms that give or read them. Those are
fitted by data augmentation (Tanner and Wong 1987): the cells are drawn given the parameters, and
the parameters given the cells, in turn. Each completed table supplies a run of the fit's draws.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import networkx as nx
import torch
from pyro import poutine
from torch import Tensor

from cfpp.formulas.columns import ColumnValues
from cfpp.formulas.flexible import TunedMechanism
from cfpp.formulas.model import FormulaModel, Mechanism
from cfpp.formulas.variational import Approximation, MechanismRows, Natural, optimise
from cfpp.noise import Default
from cfpp.terms.basis import row_chunks

_WARM_UP, _COMPLETIONS = 6, 24
_CANDIDATES = 64  # for a row's empty cells, in one turn


@dataclass(frozen=True)
class Completion:
    """Values for each column's empty cells, and the mechanisms' posteriors given those."""

    cells: tuple[tuple[str, Tensor], ...]
    approximations: tuple[Approximation, ...]


class Fitted(NamedTuple):
    """The completions of some mechanisms that are tied together, and how their fits went."""

    completions: tuple[Completion, ...]
    passes: int
    problems: tuple[str, ...]


def outcomes_of(completions: Sequence[Sequence[Completion]]) -> list[str]:
    """The outcomes that were fitted alone, from the completions of each set of them."""
    return [a.outcome for of_set in completions for a in of_set[0].approximations]


def _to_impute(mechanisms: Sequence[Mechanism], table: ColumnValues) -> list[str]:
    """The outcomes with empty cells that other mechanisms read."""
    read = {parent for mechanism in mechanisms for parent in mechanism.parents}
    return [
        m.outcome for m in mechanisms if m.outcome in read and table.cells[m.outcome].isnan().any()
    ]


def tied_sets(model: FormulaModel, table: ColumnValues) -> Iterator[list[str]]:
    """The outcomes, in sets whose posteriors are apart from each other."""
    graph, with_gaps = nx.empty_graph(model.sites), _to_impute(model.mechanisms, table)
    graph.add_edges_from(
        (k, m.outcome) for m in model.mechanisms for k in m.parents if k in with_gaps
    )
    for component in nx.connected_components(graph):
        yield [outcome for outcome in model.sites if outcome in component]


def _completed(table: ColumnValues, cells: Sequence[tuple[str, Tensor]]) -> ColumnValues:
    filled = {
        k: table.cells[k].masked_scatter(table.cells[k].isnan(), values) for k, values in cells
    }
    return ColumnValues(table.columns, {**table.cells, **filled})


def _start(rows: MechanismRows, tuned: TunedMechanism | None) -> Natural:
    """The posterior that tuning ended with, or else a narrow one at the prior's centre."""
    if tuned:
        of_tuning = MechanismRows(rows.mechanism, tuned.rows)
        natural = of_tuning.given(tuned.precisions.diag_embed(), tuned.precisions * tuned.values)
        curvatures = tuned.precisions.mean(0).diag_embed().expand(len(rows.y), -1, -1)
        return natural._replace(curvatures=curvatures)
    precisions = torch.tensor([p.scale**-2 for p in rows.mechanism.predictors]).expand(
        len(rows.y), -1
    )
    return rows.given(precisions.diag_embed(), 0 * precisions)


def _redrawn_cells(
    mechanisms: Sequence[Mechanism],
    sites: Mapping[str, Tensor],
    table: ColumnValues,
    current: ColumnValues,
) -> ColumnValues:
    """Other values for the empty cells of `table`, given one draw of the shared sites.

    Each row weighs its `current` values against candidates from their own mechanisms, and picks
    one. That leaves their posterior as it is, and can move between its modes.
    """
    names, cells = _to_impute(mechanisms, table), dict(current.cells)
    functions = [[poutine.condition(p.draw, sites)(()) for p in m.predictors] for m in mechanisms]
    incomplete = (~table.are_complete(names)).nonzero()[:, 0]
    for chunk in row_chunks(len(incomplete), _CANDIDATES):
        places = incomplete[chunk]
        repeated = places.repeat_interleave(_CANDIDATES)
        given, tried = table.take(repeated), dict(current.take(repeated).cells)
        is_new = torch.arange(len(repeated)) % _CANDIDATES > 0
        log_weights = torch.zeros(len(repeated))
        for mechanism, predictors in zip(mechanisms, functions, strict=True):
            name, family = mechanism.outcome, mechanism.family
            values = [
                f(ColumnValues(table.columns, tried)).expand(len(repeated)) for f in predictors
            ]
            is_empty = given.cells[name].isnan()
            if name in names:
                law = family.distribution(values)
                drawn = Default().to_value(law, torch.randn(Default().shape(law)))
                tried[name] = torch.where(is_empty & is_new, drawn, tried[name])
            is_unscored = is_empty | ~given.are_defined(mechanism.parents)
            log_weights += torch.where(is_unscored, 0, family.log_likelihood(values, tried[name]))
        gumbels = -torch.empty_like(log_weights).exponential_().log()
        scores = log_weights.nan_to_num(-torch.inf) + gumbels
        picks = scores.reshape(-1, _CANDIDATES).argmax(1) + _CANDIDATES * torch.arange(len(places))
        cells |= {name: cells[name].index_copy(0, places, tried[name][picks]) for name in names}
    return ColumnValues(table.columns, cells)


def fit(
    mechanisms: Sequence[Mechanism],
    tuned: Mapping[str, TunedMechanism],
    table: ColumnValues,
    seed: int,
) -> Fitted:
    """For one of the `tied_sets`. It draws from torch's own generator."""
    names, filled = _to_impute(mechanisms, table), table.filled()
    current = ColumnValues(
        table.columns, {**table.cells, **{name: filled.cells[name] for name in names}}
    )
    naturals, completions, passes, unsettled = dict[str, Natural](), [], 0, dict[str, None]()
    for turn in range(-_WARM_UP, _COMPLETIONS) if names else [0]:
        approximations, sites = [], dict[str, Tensor]()
        for mechanism in mechanisms:
            name, rows = mechanism.outcome, MechanismRows(mechanism, current)
            result = optimise(rows, naturals.get(name) or _start(rows, tuned.get(name)))
            naturals[name], passes = result.natural, max(passes, result.passes)
            if turn >= 0 and not result.converged:
                unsettled[name] = None
            approximations.append(Approximation(name, result.mean, result.natural.curvatures))
            number = torch.tensor([-1 - _WARM_UP - turn])  # which no draw of the fit has
            sites |= rows.draws(result.mean, result.natural.precision, number, seed)
        if turn >= 0:
            cells = tuple((k, current.cells[k][table.cells[k].isnan()]) for k in names)
            completions.append(Completion(cells, tuple(approximations)))
        if names:
            with torch.no_grad():
                current = _redrawn_cells(
                    mechanisms, {k: a[0] for k, a in sites.items()}, table, current
                )
    problems = tuple(
        f"The mechanism of {name!r} had not converged after {passes} passes. Its family may not "
        "suit it, as when many of its values are the same."
        for name in unsettled
    )
    return Fitted(tuple(completions), passes, problems)


def draws(
    model: FormulaModel,
    completions: Sequence[Completion],
    table: ColumnValues,
    count: int,
    seed: int,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The shared sites over (draws, ...), and the imputed columns over (draws, rows)."""
    sites, columns = dict[str, list[Tensor]](), dict[str, list[Tensor]]()
    runs = torch.arange(count).tensor_split(min(len(completions), count))
    for completion, numbers in zip(completions, runs, strict=False):
        completed = _completed(table, completion.cells)
        for name, _ in completion.cells:
            columns.setdefault(name, []).append(completed.cells[name].expand(len(numbers), -1))
        for approximation in completion.approximations:
            rows = MechanismRows(model.sites[approximation.outcome], completed)
            curvatures = approximation.curvatures
            precision = rows.given(curvatures, 0 * curvatures[:, 0]).precision
            for name, values in rows.draws(approximation.mean, precision, numbers, seed).items():
                sites.setdefault(name, []).append(values)
    shared = {name: torch.cat(parts) for name, parts in sites.items()}
    return shared, {name: torch.cat(parts) for name, parts in columns.items()}
