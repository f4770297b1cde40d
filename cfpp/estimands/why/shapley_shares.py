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
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Variable, padded
from cfpp.worlds.arrays import add_note, labelled
from cfpp.worlds.plan import Output
from cfpp.worlds.results import finish
from cfpp.worlds.simulator import Simulator, checked_causes, input_key, inputs_of
from cfpp.worlds.world import World


def _generator(world: World, question: str) -> torch.Generator:
    return torch.Generator().manual_seed(world.state.abduction.key(question) % 2**63)


def _in_coalitions(is_in: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """Over (draws, samples * coalitions, ...): `inside` where a variable is in the coalition."""
    return torch.where(padded(is_in, outside.dim()), inside, outside).flatten(1, 2)


def _mixed(
    players: Players, variables: Sequence[Variable], masks: Tensor, inside: Arrays, outside: Arrays
) -> Arrays:
    """The variables' inputs in each coalition, from two sets over (draws, samples, ...)."""
    mixed = {}
    for v in variables:
        key, is_in = input_key(v), players.takes_part(v, masks)
        mixed[key] = _in_coalitions(is_in, inside[key][:, :, None], outside[key][:, :, None])
    return mixed


def _part(arrays: Arrays, samples: slice) -> Arrays:
    return {key: array[:, samples] for key, array in arrays.items()}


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
            f"intervals. For less, raise `samples` from {game.samples}."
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
    table = world.state.abduction.fitted or world.state.abduction.evidence
    options: dict[str, Any] = {"event": event, "groups": groups, "samples": samples}
    mixer = _MixedUnits(world, table, outcome, "attribute", default_samples=256, **options)
    game, population, generator = mixer.game, mixer.population, _generator(world, "attribute")
    of_unit = inputs_of(world.state, mixer.players.variables, world.state.units.position(unit))

    def values_in(draws: slice) -> Values:
        inside = {key: array[game.draws[draws]] for key, array in of_unit.items()}
        size = draws.stop - draws.start, game.samples, population.dimensions
        others = population(draws, even_points(*size, generator), generator)
        return lambda part, masks: mixer.scores(draws, masks, inside, _part(others, part))

    shares = game.shares(values_in, generator)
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
    game, population, generator = mixer.game, mixer.population, _generator(world, "influence")

    def values_in(draws: slice) -> Values:
        count = draws.stop - draws.start
        points = even_points(count, game.samples, 2 * population.dimensions, generator)
        first, second = (population(draws, half, generator) for half in points.chunk(2, 2))

        def variances(part: slice, masks: Tensor) -> Tensor:
            """The variance that is left once the others are known (Song, Nelson and Staum 2016)."""
            scores = mixer.scores(draws, masks, _part(first, part), _part(second, part))
            return (scores - scores[..., :1]).square() / 2

        return variances

    shares = game.shares(values_in, generator)
    about = f"share of the variance of {outcome}"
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
    second = described(after, checked_causes(after.state, outcome, "change"))
    if odd := [name for name in first | second if first.get(name) != second.get(name)]:
        raise QueryError(
            f"The two worlds differ in {listing(odd)}, or in its labels. Fit one `SCM` to both "
            "tables, and keep only the labels and groups that both have."
        )
    fitted = [
        world.state.abduction.fitted or world.state.abduction.evidence for world in (before, after)
    ]
    for name in first.keys() & before.state.program.spec.groups:
        if not torch.equal(*(table.values[name].unique() for table in fitted)):
            raise QueryError(
                f"Some groups of {name!r} have rows in only one period, so nothing shows how they "
                "changed. Keep only the groups that both tables have."
            )


def _paired_draws(before: World, after: World, draws: Tensor, generator: torch.Generator) -> Tensor:
    """The draws of `after` to go with those of `before`.

    Two fits with one seed have draws that move together, so they are paired at random. Two worlds
    of one fit share their parameters.
    """
    first, second = before.state.abduction, after.state.abduction
    alike = (
        name in second.shared and a.equal(second.shared[name]) for name, a in first.shared.items()
    )
    if first.size[0] == second.size[0] and all(alike):
        return draws
    return torch.randperm(second.size[0], generator=generator)[
        torch.arange(len(draws)) % second.size[0]
    ]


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

    Raises
    ------
    cfpp.errors.QueryError
        If the two worlds have other variables, labels or groups, or either has an intervention.

    Examples
    --------
    >>> later = scm.fit(df.assign(y=df["y"] + df["t"]), "svi", draws=100, seed=0, progress=False)
    >>> shares = cfpp.estimands.change(world, later.abduct(), "y", samples=64)
    >>> shares.mean(("chain", "draw")).idxmax().item()
    'y'
    """
    worlds = before, after
    for world in worlds:
        same_units(world)
    scoring, target = scalar_scoring(before, outcome, event), before.state.target(outcome)
    causes, program = checked_causes(before.state, outcome, "change"), before.state.program
    _refuse_other_model(before, after, causes, outcome)
    players = players_of(before.state, causes, groups, "change", with_equations=True)
    arguments = [v for v in players.variables if v.is_given]
    of_units = (program.variables[name] for name in sorted(causes, key=program.order.__getitem__))
    sites = [v for v in of_units if v.per_unit and not v.is_given]
    game = Game.of(
        before.state.abduction,
        players=len(players.members),
        sites=2 * len(sites),
        table_rows=sum(len(world.state.units) for world in worlds),
        default_samples=1024,
        samples=samples,
    )
    generator = _generator(before, "change")
    paired = game.draws, _paired_draws(before, after, game.draws, generator)
    populations, mechanisms = [], {v.name: list[Simulator]() for v in sites}
    for world, draws in zip(worlds, paired, strict=True):
        table = world.state.abduction.evidence
        populations.append(
            PopulationSample(world.state, table, players.variables, outcome, draws, game.samples)
        )
        for name, of_site in mechanisms.items():
            parents = world.state.program.variables[name].parents
            options: dict[str, Any] = {"sites": parents & mechanisms.keys(), "calls": game.runs}
            of_site.append(Simulator(world.state, draws, game.rows, [Output(name)], **options))

    def values_in(draws: slice) -> Values:
        size = draws.stop - draws.start, game.samples, 1 + populations[0].dimensions
        points = even_points(*size, generator)
        # The two periods share their noise. Each picks its rows by a coordinate of its own.
        old, new = (
            population(draws, torch.cat([points[..., [i]], points[..., 2:]], 2), generator)
            for i, population in enumerate(populations)
        )

        def scores(part: slice, masks: Tensor) -> Tensor:
            values = _mixed(players, arguments, masks, _part(new, part), _part(old, part))
            coalitions = masks.shape[2]
            for v in sites:
                inputs: Arrays = {name: values[name] for name in v.parents if name in values}
                if v.kind == "sample":
                    inputs[input_key(v)] = old[input_key(v)][:, part].repeat_interleave(
                        coalitions, 1
                    )
                was, now = (
                    m(draws, inputs)[0].unflatten(1, (-1, coalitions)) for m in mechanisms[v.name]
                )
                values[v.name] = _in_coalitions(players.takes_part(v, masks), now, was)
            return scoring(target.select(values[target.variable.name])).unflatten(
                1, (-1, coalitions)
            )

        return scores

    shares = game.shares(values_in, generator)
    about = {"quantity": f"share of the change in {outcome}", "start": shares.of_nobody}
    about |= {"start_label": "before", "end_label": "after"}
    result = _labelled(before, game, players, shares, outcome, event, (), **about)
    return add_note(result, after.state.abduction.caveat)
