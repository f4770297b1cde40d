"""What the Shapley questions have in common: the inputs of a coalition, and labelled shares."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError
from cfpp.estimands.why.players import Players
from cfpp.estimands.why.shapley import Game, Shares
from cfpp.runtime.tiles import Arrays
from cfpp.structure.variables import Variable, padded
from cfpp.worlds.arrays import labelled
from cfpp.worlds.results import finish
from cfpp.worlds.simulator import input_key
from cfpp.worlds.world import World


def generator_for(world: World, question: str) -> torch.Generator:
    return torch.Generator().manual_seed(world.state.abduction.key(question) % 2**63)


def in_coalitions(is_in: Tensor, inside: Tensor, outside: Tensor) -> Tensor:
    """Over (draws, samples * coalitions, ...): `inside` where a variable is in the coalition."""
    return torch.where(padded(is_in, outside.dim()), inside, outside).flatten(1, 2)


def mixed_inputs(
    players: Players, variables: Sequence[Variable], masks: Tensor, inside: Arrays, outside: Arrays
) -> Arrays:
    """The variables' inputs in each coalition, from two sets over (draws, samples, ...)."""
    mixed = {}
    for v in variables:
        key, is_in = input_key(v), players.takes_part(v, masks)
        mixed[key] = in_coalitions(is_in, inside[key][:, :, None], outside[key][:, :, None])
    return mixed


def of_samples(arrays: Arrays, samples: slice) -> Arrays:
    return {key: array[:, samples] for key, array in arrays.items()}


def labelled_shares(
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
