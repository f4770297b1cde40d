"""How far the observed histories follow a plan, and the weights that make them stand for all.

A unit's weight is the product, over its periods so far, of the chance that the plan gives it the
treatment that it had, over the chance that its mechanism did (Robins, Hernán and Brumback 2000).
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.runtime.isolation import isolated
from cfpp.structure import validity
from cfpp.worlds.intervention import Intervention, Readable
from cfpp.worlds.over_time.rules import TIME, Rule
from cfpp.worlds.plan import Output
from cfpp.worlds.world import World


class Choices(NamedTuple):
    """One treatment's values as they were, and the chances of each class given the history.

    `natural` and `planned` are over (draws, units, periods, classes). All are NaN after an end.
    `natural` is NaN where the treatment is taken as given, too.
    """

    taken: Tensor
    natural: Tensor
    planned: Tensor

    def of_taken(self, chances: Tensor) -> Tensor:
        return chances.gather(3, self.taken.nan_to_num(0).long()[..., None])[..., 0]


def _by_rule(world: World, name: str, rule: Rule, natural: int) -> Tensor:
    """The chances of each class that a rule gives on the factual histories, at a natural value."""
    period, panel = world.state.program.of_one_period, world.state.abduction.timeline.panel
    assert period
    treatment, size = period.target(name).variable, world.state.abduction.size
    reads = (read if isinstance(read, str) else read.name for read in rule.reads - {TIME})
    names = {period.target(name).variable.name for name in reads}
    if any(not period.variables[k].per_unit for k in names):
        raise QueryError(
            "The rule reads a parameter, so the data cannot show which units followed it. Put a "
            "number in its place."
        )
    histories = {k: world.state.values(k).flatten(0, 1).nan_to_num(0) for k in names}
    since_start = panel.since_start().repeat(size[0], 1)
    count = len(since_start)
    classes, chances = torch.arange(treatment.classes or 0).double(), []
    for t, time in enumerate(panel.grid.numbers_of(panel.periods)):
        cells = {k: history[:, t] for k, history in histories.items()}
        cells |= {treatment.name: torch.full([count], float(natural)), TIME: torch.tensor(time)}
        for lag in rule.lags:
            cells[lag.argument] = histories[period.target(lag.name).variable.name][
                :, max(t - lag.steps, 0)
            ]
            cells[lag.has_past] = since_start[:, t] >= lag.steps
        result = Readable(period, treatment.name, cells.__getitem__).give_to(rule)
        if isinstance(result, torch.distributions.Distribution):
            masses = [validity.log_density(result, c.expand(count)).exp() for c in classes]
            chances.append(torch.stack(masses, -1))
        else:
            code = treatment.labels[None].code(result) if isinstance(result, str) else result
            chances.append((torch.as_tensor(code).expand(count)[:, None] == classes).double())
    return torch.stack(chances, 1).unflatten(0, size)


def _choices(world: World, intervention: Intervention) -> Choices:
    v, abduction = intervention.target.variable, world.state.abduction
    if v.kind != "sample" or not v.classes or v.dims != ("time",) or intervention.grid:
        raise QueryError(
            f"Following a plan needs the chance of each treatment, so {intervention.name!r} must "
            "be a Bernoulli or categorical site, with one plan."
        )
    classes = torch.arange(v.classes).double()

    def chances(dist: Any, value: Tensor) -> Tensor:
        return torch.stack(
            [validity.log_density(dist, c.expand(value.shape)) for c in classes], -1
        ).exp()

    taken, natural = world.state.compute([Output(v.name), Output(v.name, chances)])
    # Where it is given, the plan acts on the value that it had.
    before = torch.where(natural.isnan(), (taken[..., None] == classes).double(), natural)
    if isinstance(rule := intervention.value, Rule):
        with isolated(), torch.no_grad():
            outcomes = [_by_rule(world, intervention.name, rule, k) for k in range(v.classes)]
        return Choices(taken, natural, (before[..., None] * torch.stack(outcomes, 3)).sum(3))
    values = intervention.tile(abduction, *abduction.everything, {})[..., None]
    return Choices(
        taken, natural, torch.where(values.isnan(), before, (values == classes).double())
    )


def effective_size(weights: Tensor) -> np.ndarray:
    """In each period, from weights over (draws, units, periods)."""
    sizes = weights.sum(1) ** 2 / weights.square().sum(1)
    return sizes.nan_to_num(0).median(0).values.cpu().numpy()


class Followers:
    """The factual histories of a world, against a plan as `do` takes it.

    Attributes
    ----------
    choices
        For each treatment that the plan sets, in the model's order.
    ratios
        For each of them, a period's factor in the weights, over (draws, units, periods).
    """

    def __init__(self, world: World, plan: Mapping[str, Any]) -> None:
        self.world, order = world, world.state.program.order
        interventions = world.do(plan).state.interventions
        self.choices = {
            one.target.variable.name: _choices(world, one)
            for one in sorted(interventions, key=lambda one: order[one.target.variable.name])
        }
        self.ratios: dict[str, Tensor] = {}
        for name, choices in self.choices.items():
            planned, natural = choices.of_taken(choices.planned), choices.of_taken(choices.natural)
            self.ratios[name] = torch.where(
                choices.taken.isnan(), 1.0, planned / natural.nan_to_num(1)
            )

    def weights(self, before: str) -> Tensor:
        """The weights, when the site called `before` has its turn in each period."""
        order = self.world.state.program.order
        of_periods = torch.stack(list(self.ratios.values())).prod(0).cumprod(2)
        weights = torch.cat([torch.ones_like(of_periods[..., :1]), of_periods[..., :-1]], 2)
        for name, ratios in self.ratios.items():
            if order[name] < order[before]:
                weights = weights * ratios
        return weights

    def unweighable(self) -> list[str]:
        """The treatments that the plan changes in a period in which they have no mechanism."""
        return [
            name
            for name, choices in self.choices.items()
            if (
                choices.natural[..., 0].isnan() & ~choices.taken.isnan() & (self.ratios[name] != 1)
            ).any()
        ]
