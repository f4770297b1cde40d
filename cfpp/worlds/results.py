"""The last step of every answer, which makes it say what it rests on."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr
from pandas.errors import InvalidIndexError

from cfpp.data.units import Units
from cfpp.errors import listing
from cfpp.worlds.arrays import add_note
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import event_in_words
from cfpp.worlds.soundness.assumptions import (
    caveats,
    coupled_sites,
    couplings_in_words,
)

if TYPE_CHECKING:
    from cfpp.worlds.world import World

# A question that is put to some worlds, about the unit in one row.
UnitQuestion = Callable[[Sequence["World"], int], xr.DataArray]
_ORIGIN = "cfpp_origin"


@dataclass(frozen=True)
class _Origin:
    """How an array about units was made, so that one unit's part can be made again otherwise.

    It lives in the array's `encoding`, which survives `.sel` and is dropped by arithmetic.
    """

    worlds: Sequence["World"]
    coupled: Collection[str]
    question: UnitQuestion
    row: int | None  # None if the array had every unit

    def __deepcopy__(self, memo: Any) -> "_Origin":
        return self

    def __reduce__(self) -> Any:
        return type(None), ()  # an array can be pickled although its model cannot

    def uncoupled_worlds(self) -> list["World"]:
        """The worlds again, each with noise of its own wherever its mechanisms have changed."""
        worlds = []
        for i, world in enumerate(self.worlds):
            uncoupled = dict.fromkeys(self.coupled, f"world {i}")
            worlds.append(world._with(uncoupled=uncoupled))
        return worlds


def finish(
    result: Any,
    worlds: Sequence["World"],
    outcomes: str | Collection[str],
    population: Population | None = None,
    *,
    also_coupled: Collection[str] = (),
    notes: Sequence[str] = (),
    event: Any = None,
    question: UnitQuestion | None = None,
    row: int | None = None,
    rests_on_coupling: bool = True,
    **attrs: Any,
) -> Any:
    """Write into a result's `attrs` its couplings, any extrapolation, and any unidentified effect.

    Parameters
    ----------
    result
        A DataArray, a Dataset or a DataFrame, which is changed in place and returned.
    worlds, outcomes, population
        What it was computed from. Without a population it is about units.
    also_coupled, notes, attrs
        Further sites whose coupling it rests on, further sentences, and further attributes.
    event
        The event whose probability stands for the outcome.
    question, row
        For a DataArray about units: how to compute one unit's part, and the unit if it has only
        one. With these, `under_independent_noise` can show how much the coupling matters.
    rests_on_coupling
        False for a result about units in which all their noise is averaged out.

    Returns
    -------
    xarray.DataArray, xarray.Dataset or pandas.DataFrame
        The `result` itself. `cfpp.summary` prints what was written into it.
    """
    outcomes = [outcomes] if isinstance(outcomes, str) else list(outcomes)
    coupled = coupled_sites(worlds, outcomes, population) if rests_on_coupling else set()
    coupled = coupled.union(also_coupled)
    words = couplings_in_words(worlds[0].state.abduction, coupled)
    attrs["couplings"] = ", ".join(f"{name} ({coupling})" for name, coupling in words.items())
    if event is not None:
        attrs["event"] = event_in_words(", ".join(outcomes), event)
    sentences = [worlds[0].state.abduction.caveat, *notes, *caveats(worlds, outcomes)]
    if population is None:
        masked = dict.fromkeys(
            k for world in worlds for k in world.state.masked_on_the_way(outcomes)
        )
        if masked:
            sentences.append(f"Cells of {listing(masked)} that stay masked keep their values.")
    members = result.data_vars if isinstance(result, xr.Dataset) else ()
    for part in (result, *(result.variables[name] for name in members)):
        part.attrs.update(attrs)
        add_note(part, *sentences)
    if question and words:
        result.encoding[_ORIGIN] = _Origin(worlds, words.keys(), question, row)
    return result


def dataset(arrays: Mapping[str, xr.DataArray]) -> xr.Dataset:
    """Several results as one. All of them take the attributes of the first."""
    attrs = next(iter(arrays.values())).attrs
    members = {name: array.drop_attrs().assign_attrs(attrs) for name, array in arrays.items()}
    return xr.Dataset(members, attrs=dict(attrs))


def _same_part(whole: xr.DataArray, part: xr.DataArray) -> xr.DataArray:
    """What `part` selects from an array like `whole`."""
    narrowed = (dim for dim in whole.dims if not np.array_equal(whole[dim], part[dim]))
    labels = {dim: part[dim].values for dim in narrowed}
    return whole.sel(labels).transpose(*(dim for dim in part.dims if dim != "unit"))


def _row_of(array: xr.DataArray, units: Units) -> int:
    """The row of the one unit that has been selected."""
    label = array["unit"].values[()] if "unit" in array.coords else None
    if isinstance(label, np.datetime64) and getattr(units.index, "tz", None):
        label = pd.Timestamp(label, tz="UTC")  # xarray drops the zone of a scalar
    return units.position(label)


def under_independent_noise(array: xr.DataArray) -> xr.DataArray | None:
    """One unit's answer if no noise were shared between worlds, laid out as `array` is.

    It is None unless `array` is a selection from a result about units that rests on a coupling.
    """
    origin = array.encoding.get(_ORIGIN)
    if origin is None or array.sizes.get("unit", 1) > 1:
        return None
    array = array.squeeze("unit") if "unit" in array.dims else array
    try:
        row = _row_of(array, origin.worlds[0].state.units) if origin.row is None else origin.row
        same = _same_part(origin.question(origin.worlds, row), array)
        if not np.allclose(same.values, array.values, equal_nan=True):  # it was changed in place
            return None
        return _same_part(origin.question(origin.uncoupled_worlds(), row), array)
    except (KeyError, ValueError, InvalidIndexError):
        # Its labels have changed or repeat, or other noise takes the model out of range.
        return None
