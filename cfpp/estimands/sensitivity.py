"""How much an answer owes to the coupling."""

from collections.abc import Callable, Sequence
from typing import Any

import xarray as xr

from cfpp.errors import QueryError
from cfpp.estimands.treatments import names_in
from cfpp.worlds.world import World

CORRELATIONS = (0.0, 0.2, 0.4, 0.6, 0.8, 0.9, 1.0)


def coupling_sweep(
    world: World,
    query: Callable[[World], Any],
    sites: str | Sequence[str],
    across: str,
    correlations: Sequence[float] = CORRELATIONS,
) -> Any:
    """The answer to any `query` of a world, along a new dimension `correlation`.

    The query is asked of `world.recouple(...)` with the noise of `sites` at each correlation.
    """
    answers = [
        query(world.recouple(dict.fromkeys(names_in(sites), rho), across)) for rho in correlations
    ]
    if not answers or not isinstance(answers[0], xr.DataArray | xr.Dataset):
        raise QueryError(
            "The query must return a DataArray or a Dataset, for at least one correlation."
        )
    along = xr.DataArray(list(correlations), {"correlation": list(correlations)}, ["correlation"])
    swept = xr.concat(answers, along, combine_attrs="drop_conflicts")
    return swept.drop_encoding().transpose(..., "correlation")
