"""Averaging a site's own noise out of a mean, by taking its mechanism's mean for its value."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cfpp.noise.families import Distribution, unwrap
from cfpp.noise.means import mean_of
from cfpp.structure import validity
from cfpp.structure.variables import Target, Variable
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import Scoring
from cfpp.worlds.world import World


def expectation_of(v: Variable, scoring: Scoring) -> Callable[[Distribution, Tensor], Any] | None:
    """The expected score as a function of a site's distribution, if the family has a formula."""
    if v.kind != "sample" or not v.per_unit:
        return None
    if scoring.event is None and scoring.amounts is None and v.has_mean:
        return lambda dist, value: mean_of(dist).expand(value.shape)  # type: ignore[union-attr]
    if not (v.discrete and v.elementwise):
        return None
    if v.classes:
        codes = torch.arange(v.classes, dtype=torch.float64)
    elif isinstance(scoring.event, Tensor):
        codes = scoring.event.unique()
    else:
        return None
    scores = [(code, score) for code, score in zip(codes, scoring(codes), strict=True) if score]

    def expectation(dist: Distribution, value: Tensor) -> Tensor:
        total = torch.zeros_like(value)
        for code, score in scores:
            log_mass = validity.log_density(unwrap(dist), code.expand(value.shape))
            total = total + score * log_mass.exp()
        return total

    return expectation


def noise_averages_out(worlds: Sequence[World], target: Target, population: Population) -> bool:
    """Whether the outcome's own noise is unrelated to who is in the group and to what is set."""
    v, abduction = target.variable, population.abduction
    after = abduction.program.descendants([v.name])
    interventions = [s for world in worlds for s in world.state.interventions]
    # Units may have been chosen for their outcomes, unless they are the ones that were fitted.
    given = (
        set()
        if abduction.fitted_units
        else {*abduction.evidence.values, *abduction.evidence.bounds}
    )
    return not (
        population.target != "population"
        or population.of_unknown_origin
        or after & (population.named | given)
        or any(s.of_unknown_origin or s.target.variable is v for s in interventions)
    )
