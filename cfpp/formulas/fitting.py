"""Fitting a model from formulas: its kernels, then what can be fitted alone, then the rest."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.distributions import biject_to
from tqdm import tqdm

from cfpp.data.table import Table
from cfpp.errors import DataError
from cfpp.formulas import alone, flexible, past
from cfpp.formulas.columns import ColumnValues, typical_cells
from cfpp.formulas.model import FormulaModel, Mechanism
from cfpp.formulas.predictors import Predictor
from cfpp.formulas.products import design_matrix
from cfpp.inference import sampling
from cfpp.inference.density.revision import few, guesses
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.diagnostics import Diagnostics
from cfpp.inference.hidden_past.unknowns import unknowns_of
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.reading.reader import read
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import check_size
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program
from cfpp.terms.inputs import require_variation
from cfpp.terms.linear import centred_design, partial_sizes

# By these factors, an outcome may be wider and a term narrower than when the priors were set.
_WIDER, _NARROWER = 6, 36


def _rows_of(model: FormulaModel, evidence: Evidence) -> ColumnValues:
    empty = torch.full([len(evidence.units)], torch.nan, dtype=torch.float64)
    cells = {
        name: typical_cells(evidence.values.get(name, empty), evidence.bounds.get(name))
        for name in model.columns_by_name
        if name not in model.past_terms
    }
    return past.in_evidence(ColumnValues(model.columns_by_name, cells), model.past, evidence)


def _on_another_scale(name: str) -> DataError:
    return DataError(
        f"In this table {name!r} is on another scale than in the one that the model was built on, "
        "so the priors do not suit it. Build the model on this table."
    )


def _check_determined(mechanism: Mechanism, rows: ColumnValues) -> None:
    """The table may be another than the model was built on, and say less."""
    for name in (name for name, cells in rows.cells.items() if not cells.isfinite().any()):
        raise DataError(
            f"The mechanism of {mechanism.outcome!r} needs {name!r}, which has no value in any row "
            "that it could be fitted to. Add that column, or build the model without it."
        )
    first, y = mechanism.predictors[0], rows.cells[mechanism.outcome]
    if not mechanism.family.classes and len(y.unique()) > 2:
        now = mechanism.family.parameters(y)[0]
        if max(now.scale, abs(now.centre - first.centre)) > _WIDER * first.scale:
            raise _on_another_scale(mechanism.outcome)
    for predictor in (p for p in mechanism.predictors if isinstance(p, Predictor)):
        if (linear := predictor.linear) and not mechanism.is_imputation:
            matrix = design_matrix(predictor.products, rows.filled())
            design = centred_design(matrix[matrix.isfinite().all(1)], linear.has_intercept)[0]
            shrunk = partial_sizes(repr(linear.name), linear.labels, design) / linear.sizes
            if shrunk.min() < 1 / _NARROWER:
                raise _on_another_scale(linear.labels[int(shrunk.argmin())])
        for term in predictor.processes:
            inputs = design_matrix(term.inputs, rows.filled())
            require_variation(term.process.name, term.process.labels, inputs)


def _can_be_alone(mechanisms: Sequence[Mechanism], model: FormulaModel, evidence: Evidence) -> bool:
    """For a set of mechanisms that empty cells tie together."""
    if evidence.design.needs_sandwich or evidence.design.selected or evidence.has_hidden_lags:
        return False
    totalled = (
        evidence.values.get(term.source) for term in model.past if term.function == "cumsum"
    )
    if any(cells is None or cells.isnan().any() for cells in totalled):
        return False
    if any(k in evidence.bounds for m in mechanisms for k in (m.outcome, *m.parents)):
        return False
    are_gaussian = all(predictor.is_gaussian for m in mechanisms for predictor in m.predictors)
    return are_gaussian and any(mechanism.processes for mechanism in mechanisms)


def _read_as(model: FormulaModel, program: Program, table: Table) -> Program:
    """The program of another model, under the same options, as far as it has their variables."""
    spec, names = program.spec, model.columns_by_name
    columns = {name: column for name, column in spec.columns.items() if name in names}
    noise = {name: coupling for name, coupling in spec.noise.items() if name in model.sites}
    ends = tuple(end for end in program.ends if end in model.sites)
    timing = spec.timing and replace(spec.timing, ends=ends)
    spec = replace(spec, model=model, columns=columns, noise=noise, timing=timing)
    return read(replace(spec, groups={}, lags={}), table, for_fit=True)


def _sampled(
    model: FormulaModel, program: Program, table: Table, evidence: Evidence, options: SamplerOptions
) -> sampling.Posterior:
    """The posterior of a model that has some of the program's mechanisms."""
    program = _read_as(model, program, table)
    names = program.variables
    values = {name: cells for name, cells in evidence.values.items() if name in names}
    bounds = {name: cells for name, cells in evidence.bounds.items() if name in names}
    return sampling.fit(program, replace(evidence, values=values, bounds=bounds), "all", options)


def drawn_from(
    completions: Sequence[Sequence[alone.Completion]],
    program: Program,
    evidence: Evidence,
    count: int,
    seed: int,
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The shared sites and the free cells of the mechanisms that were fitted alone."""
    model, shared, imputed = program.spec.model, dict[str, Tensor](), dict[str, Tensor]()
    assert isinstance(model, FormulaModel)
    with isolated():
        for of_set in completions:
            sites, columns = alone.draws(model, of_set, _rows_of(model, evidence), count, seed)
            shared |= sites
            imputed |= columns
        unknowns = Unknowns(program, evidence, "all", guesses(program, evidence), {})
    free = (program.variables[name] for name in imputed if name in unknowns.free)
    return shared, {v.name: biject_to(v.support).inv(imputed[v.name]) for v in free}


def _with_those_fitted_alone(
    program: Program,
    table: Table,
    evidence: Evidence,
    fits: Sequence[alone.Fitted],
    options: SamplerOptions,
) -> sampling.Posterior:
    model, completions = program.spec.model, tuple(fitted.completions for fitted in fits)
    assert isinstance(model, FormulaModel)
    others = model.without(alone.outcomes_of(completions))
    rest = _sampled(others, program, table, evidence, options) if others.mechanisms else None
    count = options.chains * options.draws
    shared, free = drawn_from(completions, program, evidence, count, options.seed)
    if rest:
        shared |= rest.shared
        # Cells in tiles belong to the smaller model, so they are drawn whole now.
        free |= {name: cells[:] for name, cells in rest.free.items()}
    probed, tops = guesses(program, evidence) | few(shared), rest.unknowns.tops if rest else None
    unknowns = Unknowns(program, evidence, "all", probed, {}, tops)
    figures = {"passes": float(max(fitted.passes for fitted in fits))}
    rest = rest or sampling.Posterior(unknowns, {}, {}, {}, Diagnostics("variational", (), figures))
    return replace(rest, unknowns=unknowns, shared=shared, free=free, completions=completions)


def fit(
    program: Program, table: Table, evidence: Evidence, options: SamplerOptions
) -> sampling.Posterior:
    """The posterior. Its program is that of the model with its kernels tuned."""
    model, tuned, fits = program.spec.model, dict[str, flexible.TunedMechanism](), []
    assert isinstance(model, FormulaModel)
    rows, sites = _rows_of(model, evidence), dict(model.sites)
    with isolated(options.seed):
        for mechanism in model.mechanisms:
            _check_determined(mechanism, mechanism.observed_in(rows))
        sets = [s for s in alone.tied_sets(model, rows) if any(sites[k].processes for k in s)]
        if sets:  # a flexible mechanism's draws of them are held in memory
            free = unknowns_of(program, evidence, "all", guesses(program, evidence), {}).free
            count = options.chains * options.draws * len(evidence.units) * len(free)
            check_size(count, "The draws of the columns that have empty cells", "Use fewer draws.")
        for names in tqdm(sets, "Flexible mechanisms", disable=not (options.progress and sets)):
            is_alone = _can_be_alone([sites[name] for name in names], model, evidence)
            for name in (name for name in names if sites[name].processes):
                tuned[name] = flexible.tuned(sites[name], sites[name].observed_in(rows), is_alone)
                sites[name] = tuned[name].mechanism
            if is_alone:
                fits.append(alone.fit([sites[name] for name in names], tuned, rows, options.seed))
    if tuned:
        program = _read_as(replace(model, mechanisms=tuple(sites.values())), program, table)
    if fits:
        posterior = _with_those_fitted_alone(program, table, evidence, fits, options)
    else:
        posterior = sampling.fit(program, evidence, "all", options)
    problems = [
        *posterior.diagnostics.problems,
        *(p for part in tuned.values() for p in part.problems),
    ]
    problems += [problem for fitted in fits for problem in fitted.problems]
    return replace(posterior, diagnostics=replace(posterior.diagnostics, problems=tuple(problems)))
