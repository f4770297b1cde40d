"""Sharing out one unit's outcome, and the outcome's variance, among the units' noise."""

from typing import Any

import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.outcomes import same_units, scalar_scoring
from cfpp.estimands.why.coalitions import (
    generator_for,
    labelled_shares,
    mixed_inputs,
    of_samples,
)
from cfpp.estimands.why.players import Groups, players_of
from cfpp.estimands.why.population_sample import PopulationSample, even_points
from cfpp.estimands.why.shapley import Game, Values
from cfpp.runtime.tiles import Arrays
from cfpp.structure.evidence import Evidence
from cfpp.worlds.plan import Output
from cfpp.worlds.simulator import Simulator, checked_causes, inputs_of
from cfpp.worlds.world import World


class _MixedUnits:
    """A game in which a unit takes each player's noise or value from one of two units."""

    def __init__(
        self,
        world: World,
        table: Evidence,
        outcome: str,
        question: str,
        *,
        event: Any,
        groups: Groups | None,
        samples: int | None,
        default_samples: int,
    ) -> None:
        """The `table` stands for the population."""
        self.state = state = world.state
        self.scoring = scalar_scoring(world, outcome, event)
        self.target = state.target(outcome)
        if not self.target.variable.per_unit:
            raise QueryError(f"{outcome!r} belongs to groups. Ask about a variable of the units.")
        causes = checked_causes(state, outcome, question)
        self.players = players_of(state, causes, groups, question)
        self.game = game = Game.of(
            state.abduction,
            players=len(self.players.members),
            sites=sum(state.program.variables[name].per_unit for name in causes),
            table_rows=len(table.units),
            default_samples=default_samples,
            samples=samples,
        )
        self.population = PopulationSample(
            state, table, self.players.variables, outcome, game.draws, game.samples
        )
        outputs = [Output(self.target.variable.name)]
        self._simulator = Simulator(state, game.draws, game.rows, outputs, calls=game.runs)

    def scores(self, draws: slice, masks: Tensor, inside: Arrays, outside: Arrays) -> Tensor:
        """Over (draws, samples, coalitions)."""
        mixed = mixed_inputs(self.players, self.players.variables, masks, inside, outside)
        (values,) = self._simulator(draws, mixed)
        return self.scoring(self.target.select(values)).unflatten(1, (-1, masks.shape[2]))

    @property
    def coupled(self) -> list[str]:
        """The sites whose noise is kept while their parents change."""
        variables = self.state.program.variables
        sites = (v for v in self.players.variables if not v.is_given)
        return [v.name for v in sites if any(variables[name].per_unit for name in v.parents)]


def attribute(
    world: World,
    outcome: str,
    unit: Any = None,
    *,
    groups: Groups | None = None,
    event: Any = None,
    samples: int | None = None,
) -> xr.DataArray:
    """Why one unit's outcome differs from the population's mean: each variable's Shapley share.

    A site's share is that of its own noise, which is what its parents do not explain. So a variable
    that only passed an anomaly on gets none. An argument's share is that of its value, against the
    values in the table that was fitted.

    Parameters
    ----------
    world
        A world that has the unit. For an incident, it is `fit.abduct(incident)`.
    outcome, event
        As in `effect`.
    unit
        The unit's label, unless the world has only one.
    groups
        Variables that share as one, by a name for them: `{"weather": ["rain", "wind"]}`.
    samples
        How many units of the population it is compared with in each draw. By default there are up
        to 256. It is rounded to a power of 2.

    Returns
    -------
    xarray.DataArray
        Over `(chain, draw, variable)`. In each draw the shares add up to the unit's outcome less
        the mean, which `attrs["start"]` estimates. The coordinate `monte_carlo_error` is their
        error in one draw. A large model uses only some of the draws, and with over 12 variables
        their orders are sampled.

    Raises
    ------
    cfpp.errors.QueryError
        If a column cannot be moved alone because another follows from it, or nothing shows how an
        argument varies in the population.

    Notes
    -----
    It rests on the coupling: a unit is taken to keep its noise in every world, which no data can
    test.

    Examples
    --------
    >>> shares = cfpp.estimands.attribute(world, "y", unit=7)
    >>> shares["variable"].values.tolist()
    ['age', 't', 'm', 'y']
    """
    same_units(world)
    table = world.state.abduction.reference_table
    options: dict[str, Any] = {"event": event, "groups": groups, "samples": samples}
    mixer = _MixedUnits(world, table, outcome, "attribute", default_samples=256, **options)
    game, population, generator = mixer.game, mixer.population, generator_for(world, "attribute")
    of_unit = inputs_of(world.state, mixer.players.variables, world.state.units.position(unit))

    def values_in(draws: slice) -> Values:
        inside = {key: array[game.draws[draws]] for key, array in of_unit.items()}
        size = draws.stop - draws.start, game.samples, population.dimensions
        others = population(draws, even_points(*size, generator), generator)
        return lambda part, masks: mixer.scores(draws, masks, inside, of_samples(others, part))

    shares = game.shares(values_in, generator)
    about = {"quantity": f"share of the gap in {outcome}", "start": shares.of_nobody}
    about |= {"start_label": "population mean", "end_label": "this unit"}
    return labelled_shares(
        world, game, mixer.players, shares, outcome, event, mixer.coupled, **about
    )


def influence(
    world: World,
    outcome: str,
    *,
    groups: Groups | None = None,
    event: Any = None,
    samples: int | None = None,
) -> xr.DataArray:
    """Why an outcome varies between units: each variable's Shapley share of its variance.

    A site's share is that of its own noise, which is known as its intrinsic causal influence.
    Arguments vary as they do among the world's units.

    Parameters
    ----------
    world, outcome, event
        As in `effect`.
    groups, samples
        As in `attribute`. By default there are up to 2,048 samples.

    Returns
    -------
    xarray.DataArray
        As from `attribute`. In each draw the shares add up to the variance.

    Raises
    ------
    cfpp.errors.QueryError
        As `attribute` does.

    Examples
    --------
    >>> cfpp.estimands.influence(world, "y", samples=64).dims
    ('chain', 'draw', 'variable')
    """
    same_units(world)
    table = world.state.abduction.evidence
    options: dict[str, Any] = {"event": event, "groups": groups, "samples": samples}
    mixer = _MixedUnits(world, table, outcome, "influence", default_samples=2048, **options)
    game, population, generator = mixer.game, mixer.population, generator_for(world, "influence")

    def values_in(draws: slice) -> Values:
        count = draws.stop - draws.start
        points = even_points(count, game.samples, 2 * population.dimensions, generator)
        first, second = (population(draws, half, generator) for half in points.chunk(2, 2))

        def variances(part: slice, masks: Tensor) -> Tensor:
            """The variance that is left once the others are known (Song, Nelson and Staum 2016)."""
            scores = mixer.scores(draws, masks, of_samples(first, part), of_samples(second, part))
            return (scores - scores[..., :1]).square() / 2

        return variances

    shares = game.shares(values_in, generator)
    about = f"share of the variance of {outcome}"
    return labelled_shares(
        world, game, mixer.players, shares, outcome, event, mixer.coupled, quantity=about
    )
