"""The units that a comparison of two arms is about."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from cfpp.errors import QueryError, listing
from cfpp.estimands.treatments import treatment_group
from cfpp.worlds.population import Population
from cfpp.worlds.world import World

KINDS = ("treated", "untreated", "overlap")


class Among(NamedTuple):
    """Who a comparison is about: one of the `KINDS` or everyone, and a further weight for each."""

    kind: str | None = None
    weights: np.ndarray | None = None  # over all the table's units, with 0 for those left out

    def within(self, members: np.ndarray) -> "Among":
        return self._replace(weights=members * (1.0 if self.weights is None else self.weights))


def refuse_affected(world: World, treatment: str, population: Population) -> None:
    """Refuse a group that is chosen by something that the treatment affects."""
    name = world.state.target(treatment).variable.name
    if caused := sorted(population.named & (world.state.program.descendants([name]) - {name})):
        raise QueryError(
            f"The group is chosen by {listing(caused)}, which {treatment!r} affects, so its two "
            "arms cannot be compared. Only the model speaks for it."
        )


def read_among(
    world: World, treatment: str, values: Sequence[Any], among: Any, weights: Any = None
) -> Among:
    """From `among` and `weights`, as `cfpp.effect` takes them."""
    if isinstance(among, Among):
        return among
    kind = None
    if isinstance(among, dict) and list(values).count(among.get(treatment)) == 1:
        kind = "treated" if among[treatment] == values[1] else "untreated"
        among = {name: value for name, value in among.items() if name != treatment} or None
    elif isinstance(among, str):
        if among not in KINDS:
            raise QueryError(f"`among` is a mask, a dict, or one of {listing(KINDS)}.")
        kind, among = among, None
    if among is None and weights is None:
        return Among(kind)
    unweighted = World(world.state.abduction.as_if_simple_random())
    population = treatment_group(unweighted, treatment, values, among, weights=weights)
    drawn = population.typical_weights()
    if (drawn != drawn[0]).any():
        raise QueryError("The group is not known in every row, so the data alone cannot find it.")
    refuse_affected(world, treatment, population)
    return Among(kind, drawn[0].cpu().numpy())
