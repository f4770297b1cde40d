"""Effects when one member's treatment reaches another's outcome."""

from collections.abc import Sequence
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.outcomes import averaged_world
from cfpp.estimands.treatments import levels_of, names_in
from cfpp.noise import keyed
from cfpp.runtime.tiles import allocate, check_size
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.population import Population
from cfpp.worlds.results import dataset, finish
from cfpp.worlds.scoring import codes_of, outcome_scoring, scored_part
from cfpp.worlds.world import World

_MAX_WORK = 4e9  # draws times units times units, on a network


class _Members:
    """Treatments and outcomes as arrays over (draws, units, members of a unit)."""

    def __init__(
        self, world: World, treatments: list[str], outcomes: list[str], values: Any, event: Any
    ) -> None:
        self.world, self.treatments, self.outcomes, self.event = world, treatments, outcomes, event
        self.program = program = world.state.program
        self.sizes = sizes = [program.target(name).shape for name in treatments]
        of_outcomes = [program.target(name).shape for name in outcomes]
        if sizes != of_outcomes or any(len(shape) > 1 for shape in sizes):
            raise QueryError("Each member needs one treatment and one outcome, in the same order.")
        self.count = sum(shape[0] if shape else 1 for shape in sizes)
        self.levels = [levels_of(world, name, values) for name in treatments]
        for i in (0, 1):  # refuses values that cannot be set
            world.do({name: pair[i] for name, pair in zip(treatments, self.levels, strict=True)})

    def under(self, treated: Tensor) -> World:
        abduction, interventions = self.world.state.abduction, list(self.world.state.interventions)
        parts = treated.split([shape[0] if shape else 1 for shape in self.sizes], 2)
        for name, levels, shape, part in zip(
            self.treatments, self.levels, self.sizes, parts, strict=True
        ):
            for target in self.program.targets(name):
                values = codes_of(target, levels, "`values`")[part.long()]
                interventions.append(
                    Intervention(name, target, values if shape else values[..., 0])
                )
        return World(abduction, interventions)

    def outcomes_under(self, treated: Tensor, row: int | None = None) -> Tensor:
        world, parts = self.under(treated), []
        for name in self.outcomes:
            target = self.program.target(name)
            scoring = outcome_scoring(target, name, self.event)
            values = scoring(world.state.values(name, row, what=scored_part(target.variable)))
            parts.append(values.reshape(*values.shape[:2], -1))
        return torch.cat(parts, 2)


def _own_arms(members: _Members, treated: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each member's outcome as assigned; then untreated and treated, the others as assigned."""
    actual = members.outcomes_under(treated)
    flipped = allocate(actual.shape, "The members' outcomes")
    rows = range(actual.shape[1]) if members.program.rows.interfere else [None]
    for row in rows:
        chosen_rows = slice(None) if row is None else slice(row, row + 1)
        for member in range(members.count):
            other = treated.clone()
            other[:, chosen_rows, member] ^= True
            flipped[:, chosen_rows, member] = members.outcomes_under(other, row)[..., member]
    return actual, torch.where(treated, flipped, actual), torch.where(treated, actual, flipped)


def spillover(
    world: World,
    treatment: str | Sequence[str],
    outcome: str | Sequence[str],
    coverage: tuple[float, float] = (0.0, 1.0),
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
    **group: Any,
) -> xr.Dataset:
    """Direct, spillover and overall effects, in couples or clusters or on a network.

    Y(a, c) is a member's outcome under its own treatment `a`, when each other member is treated
    independently with probability `c`.

    Parameters
    ----------
    world, values, event, **group
        As in `effect`.
    treatment, outcome
        Each is a vector site whose elements are the members, or a list with a site for each member.
        With `interference=True` they are ordinary variables, and the members are the rows.
    coverage
        A low and a high `c`.

    Returns
    -------
    xarray.Dataset
        - `direct`: Y(1, c) - Y(0, c), over `coverage`.
        - `spillover`: Y(0, high) - Y(0, low). `spillover_treated` is the same for the treated.
        - `total`: Y(1, high) - Y(0, low).
        - `overall`: the mean outcome when everyone has the high coverage, less that under the low.

    Raises
    ------
    cfpp.errors.QueryError
        If a unit has only one member, the table is a long one, or the network is too large.

    Notes
    -----
    Each effect is over `(chain, draw, ...)`. Nothing spills over but by the paths that the model
    has.

    Examples
    --------
    >>> def couple():
    ...     with cfpp.units():
    ...         t = pyro.sample("t", dist.Bernoulli(0.5).expand([2]).to_event(1))
    ...         pyro.sample("y", dist.Normal(2 * t + t.flip(-1), 1).to_event(1))
    >>> couples = cfpp.SCM(couple).simulate(10, draws=10, seed=0)
    >>> round(float(cfpp.estimands.spillover(couples, "t", "y")["spillover"].mean()), 6)
    1.0
    """
    world = averaged_world(world, group)
    if world.state.program.is_long:
        raise QueryError("`spillover` is not for a long table. Compare worlds with `contrast`.")
    world.state.refuse_grid()
    if len(coverage) != 2 or not 0 <= coverage[0] < coverage[1] <= 1:
        raise QueryError("`coverage` is two probabilities, the lower first.")
    abduction = world.state.abduction
    members = _Members(world, names_in(treatment), names_in(outcome), values, event)
    total, n = abduction.size
    if members.count == 1 and not abduction.program.rows.interfere:
        raise QueryError(
            "A unit has one member here, so nothing can spill over. Give a cluster's members as "
            "a vector site or as lists of sites, or declare a network with `SCM(model, "
            "interference=True)`."
        )
    if abduction.program.rows.interfere and total * n * n * members.count > _MAX_WORK:
        raise QueryError(
            f"Each of the {n:,} units needs a run of the whole network, and draws x units x units "
            f"may be at most {_MAX_WORK:g}. Use fewer draws. The overall effect alone is a "
            "`contrast` of two worlds."
        )
    check_size(total * n * members.count, "The members' outcomes", "Use fewer draws.")
    population, means = Population(abduction, **group), []
    luck = keyed.uniform(
        abduction.key("coverage"), torch.arange(total)[:, None], torch.arange(n), (members.count,)
    )
    for share in coverage:
        treated = luck < share if 0 < share < 1 else torch.full((1, n, members.count), bool(share))
        means.append(
            population.means_of("effect", *(y.mean(2) for y in _own_arms(members, treated)))
        )
    (low, off_low, on_low), (high, off_high, on_high) = means
    direct = xr.concat(
        [on_low - off_low, on_high - off_high],
        xr.DataArray(list(coverage), {"coverage": list(coverage)}, ["coverage"]),
    )
    parts = {
        "direct": direct.transpose(..., "coverage").assign_attrs(low.attrs),
        "spillover": off_high - off_low,
        "spillover_treated": on_high - on_low,
        "total": on_high - off_low,
        "overall": high - low,
    }
    return finish(
        dataset(parts),
        [members.under(treated), members.under(~treated)],
        members.outcomes,
        population,
        event=event,
        treatment=", ".join(members.treatments),
        outcome=", ".join(members.outcomes),
        scale="difference",
    )
