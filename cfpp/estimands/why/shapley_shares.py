"""Sharing out one unit's outcome, the outcome's variance, and a change in its mean."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import same_units, scalar_scoring
from cfpp.estimands.why.players import Groups, Players, players_of
from cfpp.estimands.why.population_sample import PopulationSample, even_points
from cfpp.estimands.why.shapley import Game, Shares, Values
from cfpp.runtime.tiles import Arrays
from cfpp.structure.variables import Variable, padded
from cfpp.worlds.abduction import SuppliedNoise
from cfpp.worlds.arrays import add_note, labelled
from cfpp.worlds.plan import Output
from cfpp.worlds.results import finish
from cfpp.worlds.simulator import Simulator, causes_of
from cfpp.worlds.world import World


def _key(v: Variable) -> Any:
    return v.name if v.is_given else SuppliedNoise(v.name)


def _generator(world: World, question: str) -> torch.Generator:
    return torch.Generator().manual_seed(world.state.abduction.key(question) % 2**63)


def _in_coalitions(masks: Tensor, owners: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """Over (draws, units * coalitions, ...): `inside` where its player is in the coalition."""
    is_inside = padded(masks[..., owners], outside.dim())
    return torch.where(is_inside, inside, outside).flatten(1, 2)


def _mixed(
    players: Players, variables: Sequence[Variable], masks: Tensor, inside: Arrays, outside: Arrays
) -> Arrays:
    """The variables' arguments or noise in each coalition, from those over (draws, units, ...)."""
    return {
        _key(v): _in_coalitions(
            masks, players.owners(v), inside[_key(v)][:, :, None], outside[_key(v)][:, :, None]
        )
        for v in variables
    }


def _part(arrays: Arrays, units: slice) -> Arrays:
    return {key: array[:, units] for key, array in arrays.items()}


class _MixedUnits:
    """Scores the outcome of units that take each player's noise or value from one of two units."""

    def __init__(
        self, world: World, outcome: str, event: Any, groups: Groups | None, question: str
    ) -> None:
        same_units(world)
        self.state, self.scoring = world.state, scalar_scoring(world, outcome, event)
        self.target, self.causes = (
            world.state.target(outcome),
            causes_of(world.state, outcome, question),
        )
        if not self.target.variable.per_unit:
            raise QueryError(f"{outcome!r} belongs to groups. Ask about a variable of the units.")
        self.players = players_of(world.state, self.causes, groups, question)

    def game(self, population: PopulationSample, usual: int, samples: int | None) -> Game:
        count, state = len(self.players.members), self.state
        sites = sum(state.program.variables[name].per_unit for name in self.causes)
        game = Game.of(state.abduction, count, sites, population.rows_read, usual, samples)
        population.in_draws(game.draws, game.units)
        outputs = [Output(self.target.variable.name)]
        self._simulator = Simulator(state, game.draws, game.rows, outputs, calls=game.runs)
        return game

    def scores(self, draws: slice, masks: Tensor, inside: Arrays, outside: Arrays) -> Tensor:
        """Over (draws, units, coalitions)."""
        mixed = _mixed(self.players, self.players.variables, masks, inside, outside)
        (values,) = self._simulator(draws, mixed)
        return self.scoring(self.target.select(values)).unflatten(1, (-1, masks.shape[2]))

    @property
    def coupled(self) -> list[str]:
        """The sites whose noise is kept while their parents change."""
        variables = self.state.program.variables
        sites = (v for v in self.players.variables if not v.is_given)
        return [v.name for v in sites if any(variables[name].per_unit for name in v.parents)]


def _labelled(
    world: World,
    game: Game,
    players: Players,
    shares: Shares,
    outcome: str,
    event: Any,
    coupled: Collection[str],
    **attrs: Any,
) -> xr.DataArray:
    abduction, draws = world.state.abduction, len(game.draws) // world.state.abduction.chains
    if not shares.values.isfinite().all():
        raise QueryError(
            f"{outcome!r} is not finite for some mixtures of units, as when a value leaves the "
            "range of a `log`. Put variables that belong together in one of the `groups`."
        )
    coords = {
        "variable": list(players.members),
        "draw": game.draws[:draws].cpu().numpy(),
        "monte_carlo_error": ("variable", shares.errors.cpu().numpy()),
    }
    result = labelled(replace(abduction, draws=draws), shares.values, "share", ["variable"], coords)
    notes, worst = [], int(shares.errors.argmax())
    if not game.is_exact:
        notes.append(f"With {game.players} variables, their orders are sampled.")
    is_noticeable = shares.errors[worst] > 0.01 * shares.values.mean(0).abs().max()
    if is_noticeable and not shares.errors[worst] < shares.values[:, worst].std(correction=0) / 2:
        notes.append(
            f"Monte Carlo error of up to {shares.errors[worst]:.2g} in each draw widens the "
            f"intervals. For less, raise `samples` from {game.units}."
        )
    about = {"notes": notes, "event": event, "outcome": outcome, **attrs}
    return finish(result, [world], outcome, also_coupled=coupled, rests_on_coupling=False, **about)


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
        the mean. The coordinate `monte_carlo_error` is their error in one draw. A large model uses
        only some of the draws, and with over 12 variables their orders are sampled.
    """
    mixer = _MixedUnits(world, outcome, event, groups, "attribute")
    state, variables, generator = (
        world.state,
        mixer.players.variables,
        _generator(world, "attribute"),
    )
    row = state.units.position(unit)
    table = state.abduction.fitted or state.abduction.evidence
    population = PopulationSample(state, table, variables, outcome)
    game = mixer.game(population, 256, samples)
    outputs = [Output(v.name, "value" if v.is_given else "noise") for v in variables]
    of_unit = dict(zip(map(_key, variables), state.factual.compute(outputs, row=row), strict=True))

    def in_draws(draws: slice) -> Values:
        inside = {key: array[game.draws[draws]] for key, array in of_unit.items()}
        points = even_points(draws.stop - draws.start, game.units, population.dimensions, generator)
        others = population(draws, points, generator)
        return lambda units, masks: mixer.scores(draws, masks, inside, _part(others, units))

    shares = game.shares(in_draws, generator)
    about = {"quantity": f"share of the gap in {outcome}", "start": shares.of_nobody}
    about |= {"start_label": "population mean", "end_label": "this unit"}
    return _labelled(world, game, mixer.players, shares, outcome, event, mixer.coupled, **about)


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
    """
    mixer, generator = (
        _MixedUnits(world, outcome, event, groups, "influence"),
        _generator(world, "influence"),
    )
    table = world.state.abduction.evidence
    population = PopulationSample(world.state, table, mixer.players.variables, outcome)
    game = mixer.game(population, 2048, samples)

    def in_draws(draws: slice) -> Values:
        count = draws.stop - draws.start
        points = even_points(count, game.units, 2 * population.dimensions, generator)
        first, second = (population(draws, half, generator) for half in points.chunk(2, 2))

        def variances(units: slice, masks: Tensor) -> Tensor:
            """The variance that is left once the others are known (Song, Nelson and Staum 2016)."""
            scores = mixer.scores(draws, masks, _part(first, units), _part(second, units))
            return (scores - scores[..., :1]).square() / 2

        return variances

    shares, about = game.shares(in_draws, generator), f"share of the variance of {outcome}"
    return _labelled(
        world, game, mixer.players, shares, outcome, event, mixer.coupled, quantity=about
    )


def _refuse_other_model(before: World, after: World, causes: Collection[str], outcome: str) -> None:
    if before.state.interventions or after.state.interventions:
        raise QueryError(
            "`change` compares two fits as they are. To compare two plans, use `cfpp.contrast`."
        )

    def described(world: World, names: Collection[str]) -> dict[str, Any]:
        variables = (world.state.program.variables[name] for name in names)
        return {
            v.name: (v.kind, v.noise_shape, v.shape, [c.levels for c in v.labels.values()])
            for v in variables
            if v.per_unit
        }

    first = described(before, causes)
    second = described(after, causes_of(after.state, outcome, "change"))
    if odd := [name for name in first | second if first.get(name) != second.get(name)]:
        raise QueryError(
            f"The two worlds differ in {listing(odd)}, or in its labels. Fit one `SCM` to both "
            "tables, and give labels and groups the same `pd.Categorical` categories in each."
        )


def change(
    before: World,
    after: World,
    outcome: str,
    *,
    groups: Groups | None = None,
    event: Any = None,
    samples: int | None = None,
) -> xr.DataArray:
    """Why an outcome's mean changed between two periods: each mechanism's Shapley share.

    A site's share is that of the change in its distribution given its parents, and an argument's
    is that of the change in its distribution (Budhathoki et al. 2021).

    Parameters
    ----------
    before, after
        Worlds from two fits of one model, such as `scm.fit(march).abduct()`.
    outcome, event
        As in `effect`.
    groups, samples
        As in `attribute`. By default there are up to 1,024 samples.

    Returns
    -------
    xarray.DataArray
        As from `attribute`. In each draw the shares add up to the model's mean `after` less its
        mean `before`.
    """
    worlds = before, after
    for world in worlds:
        same_units(world)
    scoring, target = scalar_scoring(before, outcome, event), before.state.target(outcome)
    causes, program = causes_of(before.state, outcome, "change"), before.state.program
    _refuse_other_model(before, after, causes, outcome)
    players = players_of(before.state, causes, groups, "change", with_equations=True)
    arguments = [v for v in players.variables if v.is_given]
    of_units = (program.variables[name] for name in sorted(causes, key=program.order.__getitem__))
    sites = [v for v in of_units if v.per_unit and not v.is_given]
    populations = [
        PopulationSample(w.state, w.state.abduction.evidence, players.variables, outcome)
        for w in worlds
    ]
    rows_read, count = sum(p.rows_read for p in populations), len(players.members)
    game = Game.of(before.state.abduction, count, 2 * len(sites), rows_read, 1024, samples)
    paired = game.draws * after.state.abduction.size[0] // before.state.abduction.size[0]
    mechanisms: dict[str, list[Simulator]] = {v.name: [] for v in sites}
    for world, population, draws in zip(worlds, populations, (game.draws, paired), strict=True):
        population.in_draws(draws, game.units)
        for name, of_site in mechanisms.items():
            parents = world.state.program.variables[name].parents
            options: dict[str, Any] = {"sites": parents & mechanisms.keys(), "calls": game.runs}
            of_site.append(Simulator(world.state, draws, game.rows, [Output(name)], **options))
    generator = _generator(before, "change")

    def in_draws(draws: slice) -> Values:
        size = draws.stop - draws.start, game.units, populations[0].dimensions
        points = even_points(*size, generator)  # both periods share them, and so their noise
        old, new = (population(draws, points, generator) for population in populations)

        def scores(units: slice, masks: Tensor) -> Tensor:
            values = _mixed(players, arguments, masks, _part(new, units), _part(old, units))
            coalitions = masks.shape[2]
            for v in sites:
                inputs = {name: values[name] for name in v.parents if name in values}
                if v.kind == "sample":
                    inputs[_key(v)] = old[_key(v)][:, units].repeat_interleave(coalitions, 1)
                was, now = (
                    m(draws, inputs)[0].unflatten(1, (-1, coalitions)) for m in mechanisms[v.name]
                )
                values[v.name] = _in_coalitions(masks, players.owners(v), now, was)
            return scoring(target.select(values[target.variable.name])).unflatten(
                1, (-1, coalitions)
            )

        return scores

    shares = game.shares(in_draws, generator)
    about = {"quantity": f"share of the change in {outcome}", "start": shares.of_nobody}
    about |= {"start_label": "before", "end_label": "after"}
    result = _labelled(before, game, players, shares, outcome, event, (), **about)
    return add_note(result, after.state.abduction.caveat)
