"""Principal strata: units grouped by how an intermediate responds to an assignment."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import xarray as xr

from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import averaged_world, binary, outcome_means, outcome_scores
from cfpp.estimands.treatments import arms, levels_of, treatment_group
from cfpp.worlds.arrays import by_unit
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.population import Population
from cfpp.worlds.results import dataset, finish
from cfpp.worlds.soundness.assumptions import coupled_sites, couplings_in_words
from cfpp.worlds.world import World

# In the order of (intermediate if not assigned, if assigned): (0, 1), (1, 1), (0, 0), (1, 0).
_NAMES = {
    "compliance": ("complier", "always_taker", "never_taker", "defier"),
    "survival": ("protected", "always_survivor", "never_survivor", "harmed"),
}


def _strata(worlds: Sequence[World], intermediate: str, taken: Any) -> TiledArray:
    """Each unit's stratum, as its place among the names, from the two arms."""
    labels = worlds[0].state.target(intermediate).labels
    needs_label = (
        f"{intermediate!r} is not a 0/1 variable. Say which of its values count, with `taken=`."
    )
    if taken is None and labels and not labels.are_codes:
        raise QueryError(needs_label)
    without, under = (binary(outcome_scores(w, intermediate, taken), needs_label) for w in worlds)
    codes = without.map(lambda d0, d1: 2 * (~d1).to(torch.int8) + d0, under)
    return tiled_outputs.kept(worlds[0].state.abduction, codes)


def _members(codes: TiledArray) -> list[TiledArray]:
    return [codes.map(partial(torch.eq, other=i)) for i in range(4)]


def principal_strata(
    world: World,
    assignment: str,
    intermediate: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    kind: str = "compliance",
    taken: Any = None,
    event: Any = None,
    among: Any = None,
    **group: Any,
) -> xr.Dataset:
    """Shares and effects within the strata that both potential values of an intermediate define.

    Parameters
    ----------
    world, outcome
        As in `effect`.
    assignment
        The treatment that was assigned, such as the arm of a trial.
    intermediate
        A 0/1 variable, such as the treatment received.
    taken
        For an intermediate of another kind, the value or values that count as 1.
    kind
        `"compliance"`, or `"survival"` for an outcome that exists only if the intermediate is 1.
        Its effect is then defined only for the `always_survivor` stratum, and is NaN elsewhere.
    values, event, among, **group
        As in `effect`.

    Returns
    -------
    xarray.Dataset
        Over `stratum`: `share`; `effect`, of the assignment; `mean`, also over `arm`; and each
        unit's `membership` probabilities. An empty stratum has share 0 and a NaN effect.

    Raises
    ------
    cfpp.errors.QueryError
        If the intermediate is not 0 or 1 and `taken` is not given.

    Notes
    -----
    The effect in the stratum `complier` is the complier average causal effect (CACE, or LATE). Who
    belongs to each stratum rests on the coupling of the intermediate. The default one allows no
    defiers where the assignment makes taking the treatment likelier.

    Examples
    --------
    >>> strata = cfpp.principal_strata(world, "t", "cured", "y")
    >>> strata["share"].dims
    ('chain', 'draw', 'stratum')
    """
    if kind not in _NAMES:
        raise QueryError(f"`kind` is one of {listing(_NAMES)}, not {kind!r}.")
    values, names = levels_of(world, assignment, values), _NAMES[kind]
    averaged = averaged_world(world, group)
    abduction, worlds = averaged.state.abduction, arms(averaged, assignment, outcome, values)
    codes = _strata(worlds, intermediate, taken)
    members = _members(codes)

    population = treatment_group(averaged, assignment, values, among, **group)
    shares = population.means_of("share", *members)
    within = population.split("stratum", names, codes, depends_on=intermediate)
    if kind == "survival":
        means = _among_survivors(worlds, outcome, within, codes, event)
    else:
        means = outcome_means(worlds, [outcome], within, event)
    arm = xr.DataArray(values, {"arm": values}, ["arm"])
    arrays = {
        "share": xr.concat(shares, "stratum")
        .transpose(..., "stratum")
        .assign_coords(stratum=list(names)),
        "effect": means[1] - means[0],
        "mean": xr.concat(means, arm).transpose(..., "arm"),
    }
    assumed = couplings_in_words(abduction, coupled_sites(worlds, [intermediate], None))
    own_codes = codes  # membership is of the table's own units, even if others are averaged over
    if averaged is not world:
        own_codes = _strata(arms(world, assignment, outcome, values), intermediate, taken)
    own_units = world.state.abduction
    membership = torch.stack(tiled_outputs.unit_means(own_units, *_members(own_codes)), 1)
    return finish(
        dataset(arrays).assign(membership=by_unit(own_units, membership, "stratum")),
        worlds,
        outcome,
        within,
        also_coupled=assumed,
        notes=[_basis(intermediate, names[3], assumed, bool(membership[:, 3].any()))],
        event=event,
        treatment=assignment,
        outcome=outcome,
        scale="difference",
    )


def _among_survivors(
    worlds: list[World], outcome: str, within: Population, codes: TiledArray, event: Any
) -> list[xr.DataArray]:
    """Each arm's means over the strata that survive in it. The dead have no outcome."""
    means = []
    protected, always_survivor, _, harmed = range(4)
    for world, in_this_arm_only in zip(worlds, (harmed, protected), strict=True):
        surviving = torch.tensor([always_survivor, in_this_arm_only])
        alive = within.copy()
        alive.weigh(codes.map(partial(torch.isin, test_elements=surviving)))
        means += outcome_means([world], [outcome], alive, event)
    return means


def _basis(intermediate: str, contrary: str, assumed: dict[str, str], any_contrary: bool) -> str:
    if not assumed:
        return "The strata come from the model's own classes and equations, not from a coupling."
    if any(how == "same quantile" for how in assumed.values()):
        nobody = "no defiers" if contrary == "defier" else "nobody harmed"
        rest = " Those shown are units whose chance falls with assignment." if any_contrary else ""
        return (
            f"Given the parents of {intermediate!r}, '{nobody}' is assumed by its coupling, not "
            f"found in the data.{rest} `world.recouple` shows how much that matters."
        )
    return ""
