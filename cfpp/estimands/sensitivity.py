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
    """How an answer changes as the worlds share less of their noise.

    Parameters
    ----------
    world
        The units.
    query
        A function from a world to a DataArray or a Dataset.
    sites
        The sites whose noise is only partly shared.
    across
        A discrete variable, usually the treatment. See `World.recouple`.
    correlations
        The correlations of that noise to try. At 1 the answer is the usual one.

    Returns
    -------
    xarray.DataArray or xarray.Dataset
        The query's answers, along a new dimension `correlation`.

    Raises
    ------
    cfpp.errors.QueryError
        If the query returns anything else, or `World.recouple` refuses.

    Examples
    --------
    >>> def helped(world):
    ...     return cfpp.estimands.shares(world, "t", "y", better="higher")["helped"]
    >>> cfpp.estimands.coupling_sweep(world, helped, "y", "t", [0, 1]).dims
    ('chain', 'draw', 'correlation')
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
