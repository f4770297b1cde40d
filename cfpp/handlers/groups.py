"""The plate over groups."""

import inspect
import sys
from typing import Any

import pyro
import torch
from pyro import poutine
from pyro.poutine.runtime import effectful

from cfpp.errors import ModelError

_PREFIX = "cfpp_groups_"


@effectful(type="group_count")
def _group_count(name: str) -> int | None:
    """The number of groups, which a handler outside the model supplies."""
    return None


def grouping_of(plate_name: str) -> str | None:
    """The argument whose groups a plate runs over, if it was made by `groups`."""
    return plate_name.removeprefix(_PREFIX) if plate_name.startswith(_PREFIX) else None


def groups(name: str, size: int | None = None, *, dim: int | None = None) -> Any:
    """The plate over the groups that an argument of the model puts the rows into.

    A site inside it has a value for each group, which a row reads by indexing: `u[school]`. Under
    `SCM` the argument's column may hold any labels, and results have a dimension with them.

    Parameters
    ----------
    name
        The argument that says which group each row is in.
    size
        The number of groups under plain Pyro, where the argument holds codes from 0. By default it
        is one more than the largest code. Under `SCM` the number comes from the data.
    dim
        As for `pyro.plate`.

    Returns
    -------
    pyro.plate
        For a `with` statement, outside the plate over units.

    Raises
    ------
    cfpp.errors.ModelError
        If the model has no argument of that name, and `size` is not given.

    Examples
    --------
    >>> def schools(school):
    ...     with cfpp.groups("school"):
    ...         quality = pyro.sample("quality", dist.Normal(0, 1))
    ...     with cfpp.units():
    ...         pyro.sample("score", dist.Normal(quality[school], 1))
    >>> pupils = cfpp.SCM(schools).simulate({"school": ["north", "south", "north"]}, draws=5)
    >>> pupils["quality"]["school"].values.tolist()
    ['north', 'south']
    """
    if not isinstance(name, str):
        raise ModelError('`cfpp.groups` takes the name of an argument, as in `groups("school")`.')
    size = _group_count(name) or size
    if size is None:
        codes = inspect.getargvalues(sys._getframe(1)).locals.get(name)
        if codes is None:
            raise ModelError(
                f"`cfpp.groups({name!r})` finds no argument {name!r} in the function that calls "
                f"it. Outside cfpp, give the number of groups: `cfpp.groups({name!r}, size)`."
            )
        size = int(torch.as_tensor(codes).max()) + 1
    with poutine.block():  # a plate records a site, and a second call would repeat its name
        return pyro.plate(_PREFIX + name, size, dim=dim)
