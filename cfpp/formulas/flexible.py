"""Tuning a mechanism's Gaussian processes to its rows, and giving each a basis."""

from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.formulas.columns import ColumnValues
from cfpp.formulas.model import Mechanism
from cfpp.formulas.predictors import ProcessTerm
from cfpp.formulas.products import design_matrix
from cfpp.terms import tuning
from cfpp.terms.gaussian_process import (
    FOR_A_SAMPLER,
    FOR_UNOBSERVED_INPUTS,
    Budget,
    GaussianProcess,
)

_LEAST_TUNING_ROWS = 300  # up to which complete rows are joined by filled ones
_WORK = 7e9  # rows times inducing points squared
_INDUCING = 500, 1500  # the range of their limit, for a mechanism that is fitted alone
_COARSE = 0.25  # the variance that a sampler's basis leaves at a row, times the row's precision


class TunedMechanism(NamedTuple):
    """A mechanism with its kernels tuned, and the pseudo-observations that they were tuned on."""

    mechanism: Mechanism
    rows: ColumnValues
    precisions: Tensor  # over (rows, predictors)
    values: Tensor
    problems: tuple[str, ...]


def _tuning_rows(mechanism: Mechanism, rows: ColumnValues) -> ColumnValues:
    filled, is_complete = rows.filled(), rows.are_complete(rows.cells)
    kernels = (
        (t.process.basis.kernel, design_matrix(t.inputs, filled)) for t in mechanism.processes
    )
    order = tuning.tuning_order(torch.cat([kernel.gates_at(x) for kernel, x in kernels], 1))
    order = torch.cat([order[is_complete[order]], order[~is_complete[order]]])
    count = min(max(int(is_complete.sum()), _LEAST_TUNING_ROWS), tuning.MOST_ROWS)
    return filled.take(order[:count])


def _budget(
    mechanism: Mechanism, k: int, term: ProcessTerm, rows: ColumnValues, is_alone: bool
) -> Budget:
    """For a term of the mechanism's predictor `k`."""
    if not is_alone:
        return FOR_A_SAMPLER if rows.are_complete(term.columns).all() else FOR_UNOBSERVED_INPUTS
    least, most = _INDUCING
    inducing = min(max(int((_WORK / len(rows.cells[mechanism.outcome])) ** 0.5), least), most)
    if k and mechanism.family.name != "categorical":  # a spread is known less well than a mean
        return Budget(inducing // 4, 96, 1.0)
    return Budget(inducing, 240, 1.0)


def tuned(mechanism: Mechanism, rows: ColumnValues, is_alone: bool) -> TunedMechanism:
    """`is_alone` says that it will not go to a sampler, and so can afford a large basis."""
    outcome, chosen = mechanism.outcome, _tuning_rows(mechanism, rows)
    latent = [predictor.for_tuning(chosen) for predictor in mechanism.predictors]
    kernels, precisions, values = tuning.tune(mechanism.family, chosen.cells[outcome], latent)
    predictors, left_out = [], 0.0
    for k, predictor in enumerate(mechanism.predictors):
        terms, information = [], float(precisions[:, k].mean()) * len(rows.cells[outcome])
        for term, kernel in zip(predictor.processes, kernels[k], strict=True):
            inputs = design_matrix(term.inputs, chosen)
            budget = _budget(mechanism, k, term, rows, is_alone)
            name, labels = term.process.name, term.process.labels
            process = GaussianProcess.of(name, labels, kernel, inputs, information, budget)
            if not is_alone:
                variances = process.basis.whitened(inputs)[1]
                left_out = max(left_out, float((variances * precisions[:, k]).mean()))
                process = process.for_a_sampler(inputs, precisions[:, k])
            terms.append(replace(term, process=replace(process, is_tuned=True)))
        predictors.append(replace(predictor, processes=tuple(terms)))
    coarse = (
        f"The flexible mechanism of {outcome!r} has more detail than the sampler's basis can hold, "
        f"which leaves out a variance of {left_out:.2f} times that of the noise. Give it fewer "
        "parents, or use `s()` terms. It gets a far larger basis without a sampler, which needs "
        "normal priors, no smooth or group term, no intervals, and no weights, clusters or "
        "selection."
    )
    mechanism = replace(mechanism, predictors=tuple(predictors))
    problems = (coarse,) if left_out > _COARSE else ()
    return TunedMechanism(mechanism, chosen, precisions, values, problems)
