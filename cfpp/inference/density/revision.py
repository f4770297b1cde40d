"""Checking a plan for the unknowns against draws that were made with it."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.distributions import transform_to

from cfpp.errors import DataError, FitError
from cfpp.inference.density.free_cells import CellDraws
from cfpp.inference.density.integrals import RowIntegrals
from cfpp.inference.density.row_likelihood import State
from cfpp.inference.density.terms import NEVER
from cfpp.inference.density.unknowns import MAX_COUNT, Unknowns
from cfpp.inference.hidden_past.unknowns import unknowns_of
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import cut
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program

T = TypeVar("T")
# The shared sites, the params and the free cells, as `replanned` takes them.
Drawn = tuple[Mapping[str, Tensor], Mapping[str, Tensor], Mapping[str, CellDraws]]
_MAX_PLANS = 8
_FEW = 6  # draws at which a plan is checked
_ROW_ERROR = 0.02  # of an integral, in one row's log likelihood
TOTAL_ERROR = 0.05  # by which that of the whole table may differ between draws


def guesses(program: Program, evidence: Evidence) -> dict[str, Tensor]:
    """A few values of each shared site, at which to probe a model that has not been fitted."""
    guessed = {}
    with isolated():
        for v in program.variables.values():
            if v.kind == "sample" and not v.per_unit:
                value = evidence.values.get(v.name, v.example.double()).expand(_FEW, *v.shape)
                if not (v.discrete or v.moving_support or v.name in evidence.values):
                    transform = transform_to(v.support)
                    free = transform.inv(value)
                    value = transform(free * (0.5 + torch.rand(free.shape)))
                guessed[v.name] = value
    return guessed


def few(arrays: Mapping[str, CellDraws]) -> dict[str, Tensor]:
    """Some draws, evenly spread."""
    return {k: a[torch.linspace(0, len(a) - 1, _FEW).long()] for k, a in arrays.items()}


def refuse_rough(unknowns: Unknowns) -> None:
    if unknowns.rough:
        name, why = next(iter(unknowns.rough.items()))
        raise DataError(
            f"Cannot sample by gradients given the deterministic site {name!r}: {why}. Write it "
            "with comparisons of a noise of its own (`u < p`), as a `pyro.sample` site, or give "
            "the quantity before rounding a `pandas.Interval` as evidence."
        )


def _fineness(unknowns: Unknowns, state: State) -> int:
    """The first fineness, from the present one, whose integrals the next one does not change."""
    fineness = unknowns.plan.fineness
    if not unknowns.are_integrated:
        return fineness
    rows, weights = torch.arange(unknowns.roles.n), unknowns.evidence.weights

    def log_likelihoods(fineness: int) -> Tensor:
        finer = unknowns.with_plan(fineness=fineness)
        with isolated(), torch.no_grad():
            integrals, by_draw = RowIntegrals(finer, rows), []
            for at in range(_FEW):
                shared = {k: cut(a, slice(at, at + 1)) for k, a in state.shared.items()}
                by_draw.append(integrals(replace(state, shared=shared)).rows[:, integrals.kind])
        return torch.cat(by_draw)

    coarse = log_likelihoods(fineness)
    while True:
        fine = log_likelihoods(fineness + 1)
        errors = fine - coarse
        totals = (errors if weights is None else errors * weights).sum(1)
        if errors.abs().max() < _ROW_ERROR and totals.std() < TOTAL_ERROR:
            return fineness
        fineness, coarse = fineness + 1, fine


def _tops(unknowns: Unknowns, state: State) -> dict[str, int]:
    """Where each count's sum must be cut off: past its prior's mass, and past its posterior's."""
    tops = {}
    with isolated(), torch.no_grad():
        likelihood = RowIntegrals(unknowns, torch.arange(unknowns.roles.n)).likelihood
        evaluation = likelihood(state)
        for name, top in unknowns.tops.items():
            # The cut-off is too low if the values just under it add anything to a row's sum.
            lower = likelihood(state, ceiling=(name, 0.85 * top))
            crowded = ((evaluation.rows - lower.rows > 1e-6) | ~(evaluation.rows > NEVER / 2)).any()
            known = not unknowns.program.variables[name].noise_problem
            wanted = max(
                unknowns.growth * top if crowded else top,
                likelihood.far_quantile(state, name) if known else 0,
            )
            if wanted > top == MAX_COUNT:
                raise DataError(
                    f"The count {name!r} is unobserved, and its sum is cut off at {MAX_COUNT:,}, "
                    "which its distribution or the evidence goes beyond (or the evidence is "
                    "impossible). Model it as a continuous amount. If it is known to be below "
                    "3,000, you can instead give it a `pandas.Interval` that says so."
                )
            tops[name] = top if wanted == top else int(min(1.3 * wanted, MAX_COUNT))
    return tops


def replanned(
    unknowns: Unknowns,
    shared: Mapping[str, Tensor],
    params: Mapping[str, Tensor],
    free: Mapping[str, CellDraws],
) -> Unknowns | None:
    """A better plan, if these draws show the old one to be wrong."""
    program, evidence = unknowns.program, unknowns.evidence
    needs_cells = unknowns.tops and not unknowns.are_integrated
    state = State(few(shared), params, few(free) if needs_cells else {})
    tops = _tops(unknowns, state) if unknowns.tops else {}
    plan = unknowns.plan._replace(fineness=_fineness(unknowns, state))
    if plan.selection and (selection := replanned(plan.selection, shared, params, {})):
        plan = plan._replace(selection=selection)
    probed = any(
        v.kind == "deterministic" and unknowns.roles.relevant[v.name].any()
        for v in unknowns.roles.sites
    )
    is_same = tops == unknowns.tops and plan == unknowns.plan
    if is_same and not (probed and unknowns.roles.learn):
        return None
    better = unknowns_of(
        program,
        evidence,
        unknowns.roles.learn,
        guesses(program, evidence) | few(shared),
        params,
        tops,
        plan,
    )
    if better.signature != unknowns.signature or plan != unknowns.plan:
        return better
    pairs = zip(unknowns.links, better.links, strict=True)
    is_finer = any(new.scale < 1e-3 * old.scale and not new.affine for old, new in pairs)
    return better if is_finer else None


def settled(unknowns: Unknowns, run: Callable[[Unknowns], tuple[T, Drawn]]) -> T:
    """What `run` gives under the first plan that its own draws show to be right."""
    for _ in range(_MAX_PLANS):
        refuse_rough(unknowns)
        result, drawn = run(unknowns)
        better = replanned(unknowns, *drawn)
        if better is None:
            return result
        unknowns = better
    raise FitError(
        "The model's structure keeps changing with its parameters. Simplify its equations."
    )
