"""Fitting a model from formulas: tuning its kernels, and fitting alone what can be.

Mechanisms share no parameters. So where one has all its parents observed, its posterior is apart
from the others'. A flexible one is then fitted by `variational`, and the sampler gets the rest.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from tqdm import tqdm

from cfpp.data.table import Table
from cfpp.errors import DataError
from cfpp.formulas.columns import Rows, typical_cells
from cfpp.formulas.model import FormulaModel, Mechanism
from cfpp.formulas.predictors import Predictor, ProcessTerm
from cfpp.formulas.products import matrix_of
from cfpp.formulas.variational import Approximation, MechanismRows, optimise
from cfpp.inference import sampling
from cfpp.inference.density.revision import few, guesses
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.reading.reader import read
from cfpp.runtime.isolation import isolated
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program
from cfpp.terms import tuning
from cfpp.terms.gaussian_process import (
    FOR_A_SAMPLER,
    FOR_UNOBSERVED_INPUTS,
    Budget,
    GaussianProcess,
)
from cfpp.terms.inputs import complete_rows
from cfpp.terms.linear import centred_design, partial_sizes

_LEAST_TUNING_ROWS = 300  # up to which complete rows are joined by filled ones
_WORK = 5e9  # rows times inducing points squared
_INDUCING = 500, 1500  # the range of their limit, for a mechanism that is fitted alone
_COARSE = 0.25  # the variance that a sampler's basis leaves at a row, times the row's precision


def _rows_of(model: FormulaModel, mechanism: Mechanism, evidence: Evidence) -> Rows:
    """A mechanism's columns, in the rows that have something on its outcome."""
    empty = torch.full([len(evidence.units)], torch.nan, dtype=torch.float64)
    cells = {
        name: typical_cells(evidence.values.get(name, empty), evidence.bounds.get(name))
        for name in (mechanism.outcome, *mechanism.parents)
    }
    rows = Rows(model.columns_by_name, cells)
    return rows.take(~mechanism.family.impossible(cells[mechanism.outcome])[0])


def _check_determined(mechanism: Mechanism, rows: Rows) -> None:
    """The table may be another than the model was built on, and say less."""
    for name in (name for name, cells in rows.cells.items() if not cells.isfinite().any()):
        raise DataError(
            f"The mechanism of {mechanism.outcome!r} needs {name!r}, which has no value in any row "
            "that it could be fitted to. Add that column, or build the model without it."
        )
    for predictor in (p for p in mechanism.predictors if isinstance(p, Predictor)):
        if (linear := predictor.linear) and not mechanism.is_imputation:
            matrix = matrix_of(predictor.products, rows.filled())
            design = centred_design(matrix[matrix.isfinite().all(1)], linear.has_intercept)[0]
            partial_sizes(repr(linear.name), linear.labels, design)
        for term in predictor.processes:
            inputs = matrix_of(term.inputs, rows.filled())
            complete_rows(term.process.name, term.process.labels, inputs)


def _can_be_alone(
    model: FormulaModel, mechanism: Mechanism, evidence: Evidence, rows: Rows
) -> bool:
    outcome, design = mechanism.outcome, evidence.design
    if design.needs_sandwich or design.selected:
        return False
    if (
        any(name in evidence.bounds for name in rows.cells)
        or not rows.are_complete(rows.cells).all()
    ):
        return False
    has_children = any(outcome in other.parents for other in model.mechanisms)
    if has_children and len(rows.cells[outcome]) < len(evidence.units):
        return False  # its empty cells are then informed by what follows from them
    return all(predictor.is_gaussian for predictor in mechanism.predictors)


def _tuning_rows(mechanism: Mechanism, rows: Rows) -> Tensor:
    filled, is_complete = rows.filled(), rows.are_complete(rows.cells)
    kernels = ((t.process.basis.kernel, matrix_of(t.inputs, filled)) for t in mechanism.processes)
    gates = torch.cat([kernel.gates_at(inputs) for kernel, inputs in kernels], 1)
    order = tuning.tuning_order(gates)
    order = torch.cat([order[is_complete[order]], order[~is_complete[order]]])
    return order[: min(max(int(is_complete.sum()), _LEAST_TUNING_ROWS), tuning.MOST_ROWS)]


@dataclass(frozen=True)
class _Flexible:
    """A mechanism with its kernels tuned, and its approximation if it was fitted alone."""

    mechanism: Mechanism
    problems: tuple[str, ...]
    approximation: Approximation | None = None
    sites: Mapping[str, Tensor] | None = None
    passes: int = 0


def _budget(mechanism: Mechanism, k: int, term: ProcessTerm, rows: Rows, is_alone: bool) -> Budget:
    """For a term of the mechanism's predictor `k`."""
    if not is_alone:
        return FOR_A_SAMPLER if rows.are_complete(term.columns).all() else FOR_UNOBSERVED_INPUTS
    least, most = _INDUCING
    inducing = min(max(int((_WORK / len(rows.cells[mechanism.outcome])) ** 0.5), least), most)
    if k and mechanism.family.name != "categorical":  # a spread is known less well than a mean
        return Budget(inducing // 4, 96, 1.0)
    return Budget(inducing, 240, 1.0)


def _with_tuned_bases(
    mechanism: Mechanism, rows: Rows, chosen: Rows, tuned: tuning.Tuned, is_alone: bool
) -> tuple[Mechanism, float]:
    """Also the most variance that any basis leaves, times the precision of a row."""
    count, predictors, left = len(rows.cells[mechanism.outcome]), [], 0.0
    for k, predictor in enumerate(mechanism.predictors):
        terms, precisions = [], tuned.precisions[:, k]
        for term, kernel in zip(predictor.processes, tuned.kernels[k], strict=True):
            budget = _budget(mechanism, k, term, rows, is_alone)
            inputs, information = matrix_of(term.inputs, chosen), float(precisions.mean()) * count
            name, labels = term.process.name, term.process.labels
            process = GaussianProcess.of(name, labels, kernel, inputs, information, budget)
            if not is_alone:
                left = max(left, float((process.basis.whitened(inputs)[1] * precisions).mean()))
                process = process.for_a_sampler(inputs, precisions)
            terms.append(replace(term, process=replace(process, is_tuned=True)))
        predictors.append(replace(predictor, processes=tuple(terms)))
    return replace(mechanism, predictors=tuple(predictors)), left


def _fit_flexible(
    mechanism: Mechanism, rows: Rows, is_alone: bool, options: SamplerOptions
) -> _Flexible:
    outcome, places = mechanism.outcome, _tuning_rows(mechanism, rows)
    chosen = rows.filled().take(places)
    latent = [predictor.for_tuning(chosen) for predictor in mechanism.predictors]
    tuned = tuning.tune(mechanism.family, chosen.cells[outcome], latent)
    mechanism, left = _with_tuned_bases(mechanism, rows, chosen, tuned, is_alone)
    if not is_alone:
        coarse = (
            f"The flexible mechanism of {outcome!r} has more detail than the sampler's basis can "
            f"hold, which leaves out a variance of {left:.2f} times that of the noise. Give it "
            "fewer parents, or use `s()` terms. It gets a far larger basis if it is fitted alone, "
            "which needs complete parents, no weights or clusters, and no smooth or group term."
        )
        return _Flexible(mechanism, (coarse,) if left > _COARSE else ())
    of_mechanism = MechanismRows(mechanism, rows)
    precisions = torch.zeros(len(of_mechanism.y), len(latent)).index_copy(
        0, places, tuned.precisions
    )
    shifts = torch.zeros_like(precisions).index_copy(0, places, tuned.precisions * tuned.values)
    approximation, passes, converged = optimise(of_mechanism, precisions.diag_embed(), shifts)
    sites = of_mechanism.draws(approximation, options.chains * options.draws, options.seed)
    unsettled = (
        f"The flexible mechanism of {outcome!r} had not converged after {passes} passes. Its "
        "family may not suit it, as when many of its values are the same."
    )
    return _Flexible(mechanism, () if converged else (unsettled,), approximation, sites, passes)


def _read_as(model: FormulaModel, program: Program, table: Table) -> Program:
    """The program of another model, under the same options, as far as it has their variables."""
    spec, names = program.spec, model.columns_by_name
    columns = {name: column for name, column in spec.columns.items() if name in names}
    noise = {name: coupling for name, coupling in spec.noise.items() if name in model.sites}
    return read(
        replace(spec, model=model, columns=columns, noise=noise, groups={}), table, for_fit=True
    )


def _sampled(
    model: FormulaModel, program: Program, table: Table, evidence: Evidence, options: SamplerOptions
) -> sampling.Posterior:
    """The posterior of a model that has some of the program's mechanisms."""
    program, names = _read_as(model, program, table), model.columns_by_name
    values = {name: cells for name, cells in evidence.values.items() if name in names}
    bounds = {name: cells for name, cells in evidence.bounds.items() if name in names}
    return sampling.fit(program, replace(evidence, values=values, bounds=bounds), "all", options)


def _joined(
    program: Program,
    evidence: Evidence,
    alone: Mapping[str, _Flexible],
    rest: sampling.Posterior | None,
) -> sampling.Posterior:
    shared = {name: a for part in alone.values() for name, a in (part.sites or {}).items()}
    shared |= rest.shared if rest else {}
    probed, tops = guesses(program, evidence) | few(shared), rest and rest.unknowns.tops
    unknowns = Unknowns(program, evidence, "all", probed, {}, tops or None)
    figures = {"passes": float(max(part.passes for part in alone.values()))}
    rest = rest or sampling.Posterior(unknowns, {}, {}, {}, Diagnostics("variational", (), figures))
    approximations = {name: part.approximation for name, part in alone.items()}
    return replace(rest, unknowns=unknowns, shared=shared, approximations=approximations)


def fit(
    program: Program, table: Table, evidence: Evidence, options: SamplerOptions
) -> sampling.Posterior:
    """The posterior. Its program is that of the model with its kernels tuned."""
    model, flexible = program.spec.model, dict[str, _Flexible]()
    assert isinstance(model, FormulaModel)
    with isolated():
        rows = {m.outcome: _rows_of(model, m, evidence) for m in model.mechanisms}
        for mechanism in model.mechanisms:
            _check_determined(mechanism, rows[mechanism.outcome])
        to_tune = [mechanism for mechanism in model.mechanisms if mechanism.processes]
        is_quiet = not (options.progress and to_tune)
        for mechanism in tqdm(to_tune, "Flexible mechanisms", disable=is_quiet):
            of_it = rows[mechanism.outcome]
            is_alone = _can_be_alone(model, mechanism, evidence, of_it)
            flexible[mechanism.outcome] = _fit_flexible(mechanism, of_it, is_alone, options)
    if flexible:
        tuned = (flexible[k].mechanism if k in flexible else m for k, m in model.sites.items())
        model = replace(model, mechanisms=tuple(tuned))
        program = _read_as(model, program, table)
    if alone := {name: part for name, part in flexible.items() if part.approximation}:
        others = model.without(alone)
        rest = _sampled(others, program, table, evidence, options) if others.mechanisms else None
        posterior = _joined(program, evidence, alone, rest)
    else:
        posterior = sampling.fit(program, evidence, "all", options)
    problems = (
        *posterior.diagnostics.problems,
        *(p for f in flexible.values() for p in f.problems),
    )
    return replace(posterior, diagnostics=replace(posterior.diagnostics, problems=problems))


def redrawn(
    model: FormulaModel,
    approximations: Mapping[str, Approximation],
    evidence: Evidence,
    count: int,
    seed: int,
) -> dict[str, Tensor]:
    """The sites of the mechanisms that were fitted alone, as `fit` drew them."""
    sites: dict[str, Tensor] = {}
    with isolated():
        for outcome, approximation in approximations.items():
            mechanism = model.sites[outcome]
            rows = MechanismRows(mechanism, _rows_of(model, mechanism, evidence))
            sites |= rows.draws(approximation, count, seed)
    return sites
