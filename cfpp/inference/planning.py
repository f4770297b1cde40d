"""Checking a plan for the unknowns against draws that were made with it."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.distributions import transform_to

from cfpp.errors import DataError
from cfpp.inference.joint import Joint, State
from cfpp.inference.terms import NEVER
from cfpp.inference.unknowns import MAX_COUNT, Unknowns
from cfpp.program.evidence import Evidence
from cfpp.program.isolation import isolated
from cfpp.program.variables import Program

_FEW = 6


def guesses(program: Program, evidence: Evidence) -> dict[str, Tensor]:
    """A few values of each shared site, at which to probe a model that has not been fitted."""
    found = {}
    with isolated():
        for v in program.variables.values():
            if v.kind == "sample" and not v.per_unit:
                value = evidence.values.get(v.name, v.example.double()).expand(_FEW, *v.shape)
                if not (v.discrete or v.moving_support or v.name in evidence.values):
                    transform = transform_to(v.support)
                    free = transform.inv(value)
                    value = transform(free * (0.5 + torch.rand(free.shape)))
                found[v.name] = value
    return found


def few(arrays: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Some draws, evenly spread."""
    return {k: a[torch.linspace(0, len(a) - 1, _FEW).long()] for k, a in arrays.items()}


def _tops(unknowns: Unknowns, state: State) -> dict[str, int]:
    """Where each count's sum must be cut off: past its prior's mass, and past its posterior's."""
    tops = {}
    with isolated(), torch.no_grad():
        joint = Joint(unknowns)
        found = joint(state)
        for name, top in unknowns.tops.items():
            lower = joint(state, ceiling=(name, 0.85 * top))
            crowded = ((found.rows - lower.rows > 1e-6) | ~(found.rows > NEVER / 2)).any()
            known = not unknowns.program.variables[name].noise_problem
            wanted = max(3 * top if crowded else top, joint.reach(state, name) if known else 0)
            if wanted > top == MAX_COUNT:
                raise DataError(
                    f"The count {name!r} is unobserved, and its sum is cut off at {MAX_COUNT:,}, "
                    "which its distribution or the evidence goes beyond (or the evidence is "
                    "impossible). Model it as a continuous amount, or give it a "
                    "`pandas.Interval` with a finite upper end."
                )
            tops[name] = top if wanted == top else int(min(1.3 * wanted, MAX_COUNT))
    return tops


def replanned(
    unknowns: Unknowns,
    shared: Mapping[str, Tensor],
    points: Mapping[str, Tensor],
    free: Mapping[str, Tensor],
) -> Unknowns | None:
    """A better plan, if these draws show the old one to be wrong."""
    program, evidence = unknowns.program, unknowns.evidence
    tops = _tops(unknowns, State(few(shared), points, few(free))) if unknowns.tops else {}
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
        points,
        tops,
    )
    return None if better.signature == unknowns.signature else better
