"""Checking a plan for the unknowns against draws that were made with it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import transform_to

from cfpp.errors import DataError
from cfpp.inference.density.row_likelihood import RowLikelihood, State
from cfpp.inference.density.terms import NEVER
from cfpp.inference.density.unknowns import MAX_COUNT, Unknowns
from cfpp.runtime.isolation import isolated
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program

_FEW = 6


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


def few(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some draws, evenly spread."""
    return {k: a[torch.linspace(0, len(a) - 1, _FEW).long()] for k, a in arrays.items()}


def _tops(unknowns: Unknowns, state: State) -> dict[str, int]:
    """Where each count's sum must be cut off: past its prior's mass, and past its posterior's."""
    tops = {}
    with isolated(), torch.no_grad():
        likelihood = RowLikelihood(unknowns)
        evaluation = likelihood(state)
        for name, top in unknowns.tops.items():
            lower = likelihood(state, ceiling=(name, 0.85 * top))
            crowded = ((evaluation.rows - lower.rows > 1e-6) | ~(evaluation.rows > NEVER / 2)).any()
            known = not unknowns.program.variables[name].noise_problem
            wanted = max(
                3 * top if crowded else top, likelihood.far_quantile(state, name) if known else 0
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
    free: Mapping[str, Tensor],
) -> Unknowns | None:
    """A better plan, if these draws show the old one to be wrong."""
    program, evidence = unknowns.program, unknowns.evidence
    tops = _tops(unknowns, State(few(shared), params, few(free))) if unknowns.tops else {}
    probed = any(
        v.kind == "deterministic" and unknowns.roles.relevant[v.name].any()
        for v in unknowns.roles.sites
    )
    if tops == unknowns.tops and not (probed and unknowns.roles.learn):
        return None
    better = Unknowns(
        program,
        evidence,
        unknowns.roles.learn,
        guesses(program, evidence) | few(shared),
        params,
        tops,
    )
    if better.signature != unknowns.signature:
        return better
    pairs = zip(unknowns.links, better.links, strict=True)
    is_finer = any(new.scale < 1e-3 * old.scale and not new.affine for old, new in pairs)
    return better if is_finer else None
