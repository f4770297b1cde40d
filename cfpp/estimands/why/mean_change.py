"""Sharing out a change in an outcome's mean among the mechanisms that changed."""

from collections.abc import Collection
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import same_units, scalar_scoring
from cfpp.estimands.why.coalitions import (
    generator_for,
    in_coalitions,
    labelled_shares,
    mixed_inputs,
    of_samples,
)
from cfpp.estimands.why.players import Groups, players_of
from cfpp.estimands.why.population_sample import PopulationSample, even_points
from cfpp.estimands.why.shapley import Game, Values
from cfpp.runtime.tiles import Arrays
from cfpp.worlds.arrays import add_note
from cfpp.worlds.plan import Output
from cfpp.worlds.simulator import Simulator, checked_causes, input_key
from cfpp.worlds.world import World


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
            f"The two worlds differ in {listing(odd)}, or in their labels. Fit one `SCM` to both "
            "tables, and keep only the labels and groups that both have."
        )
    fitted = [world.state.abduction.reference_table for world in (before, after)]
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
    generator = generator_for(before, "change")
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
            values = mixed_inputs(
                players, arguments, masks, of_samples(new, part), of_samples(old, part)
            )
            coalitions = masks.shape[2]
            for v in sites:
                inputs: Arrays = {name: values[name] for name in v.parents if name in values}
                if v.kind == "sample":
                    noise = old[input_key(v)][:, part]
                    inputs[input_key(v)] = noise.repeat_interleave(coalitions, 1)
                was, now = (run(draws, inputs)[0] for run in mechanisms[v.name])
                was, now = was.unflatten(1, (-1, coalitions)), now.unflatten(1, (-1, coalitions))
                values[v.name] = in_coalitions(players.takes_part(v, masks), now, was)
            outcomes = target.select(values[target.variable.name])
            return scoring(outcomes).unflatten(1, (-1, coalitions))

        return scores

    shares = game.shares(values_in, generator)
    about = {"quantity": f"share of the change in {outcome}", "start": shares.of_nobody}
    about |= {"start_label": "before", "end_label": "after"}
    result = labelled_shares(before, game, players, shares, outcome, event, (), **about)
    return add_note(result, after.state.abduction.caveat)
