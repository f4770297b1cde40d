"""A notebook widget for one unit's counterfactuals."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from cfpp.errors import QueryError
from cfpp.estimands.effects import response
from cfpp.estimands.treatments import doses
from cfpp.plots.curves import curve
from cfpp.plots.style import band, colour, png, pooled, text
from cfpp.worlds.world import World

_MAX_LISTED = 5000


def _shown(values: Any) -> list[str]:
    """With the digits that it takes to tell the values apart."""
    if not all(isinstance(value, float) for value in values):
        return list(map(str, values))
    gap = max(np.ptp(values) / len(values), 1e-4 * np.abs(values).max()) or 1
    return [f"{value:,.{max(1 - int(np.floor(np.log10(gap))), 0)}f}" for value in values]


def _as_it_was(world: World, outcome: str, row: int) -> str:
    values = world.factual.state.values(outcome, row)
    labels = world.state.target(outcome).labels
    if (values != values[0]).any():
        return "not known exactly"
    return str(labels.levels[int(values[0])]) if labels else f"{float(values[0]):.6g}"


def what_if(
    world: World,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
    units: Sequence[Any] | None = None,
    prob: float = 0.9,
) -> Any:
    """A widget: pick a unit, slide the treatment, and see the outcome that it would have had.

    Parameters
    ----------
    world, treatment, outcome, values, event
        As in `estimands.response`.
    units
        The labels of the units to choose from. By default they are all.
    prob
        The probability of the intervals.

    Returns
    -------
    ipywidgets.Widget
        It shows itself in a notebook.

    Raises
    ------
    cfpp.errors.QueryError
        If `ipywidgets` is not installed (the extra `widgets` has it), or the units are too many for
        a list.

    Examples
    --------
    >>> widget = cfpp.plots.what_if(world, "t", "y", units=[7, 8])
    """
    try:
        import ipywidgets
    except ImportError:
        raise QueryError("This widget needs ipywidgets: `pip install ipywidgets`.") from None
    abduction = world.state.abduction
    if abduction.program.target(treatment).shape:
        raise QueryError(f"{treatment!r} has several columns, and a slider moves one. Name it.")
    values = doses(world, treatment, 41, share=1) if values is None else list(values)
    rows: Any = range(len(abduction.units))
    if units is not None:
        rows = list(map(abduction.units.position, units))
    elif abduction.units.repeats:  # one unit of each row of counts
        rows = abduction.units.repeats.filled[0].tolist()
    if len(rows) > _MAX_LISTED:
        raise QueryError(f"A list can hold {_MAX_LISTED:,} units. Choose some, with `units=`.")
    names, stops = abduction.units.index, _shown(values)
    who = " for everyone" if abduction.program.rows.interfere else ""
    what, target = outcome, abduction.program.target(outcome)
    numbers = target.labels.numbers if target.labels else (0, 1)
    if event is not None or (target.variable.classes == 2 and set(numbers or ()) == {0, 1}):
        what = f"the chance that {outcome} is {1 if event is None else event}"

    @lru_cache(16)
    def answers(row: int) -> xr.DataArray:
        return response(
            world, treatment, outcome, values, unit=abduction.units.labels[row], event=event
        )

    unit = ipywidgets.Dropdown(options=[(str(names[row]), row) for row in rows], description="unit")
    options = [(stop, i) for i, stop in enumerate(stops)]
    slider = ipywidgets.SelectionSlider(options=options, description=treatment)
    words = ipywidgets.Label()
    picture = ipywidgets.Image(format="png", layout={"align_self": "flex-start"})  # not stretched

    def update(_change: object = None) -> None:
        answer, value = answers(unit.value), values[slider.value]
        draws = pooled(answer.isel({treatment: slider.value}))
        mean, (low, high) = draws.mean(), band(draws, prob)
        ax = curve(answer, prob=prob)
        at = slider.value if isinstance(value, str) or len(values) <= 2 else value
        ax.plot(np.repeat(at, 3), [low, mean, high], "o-", color=colour(1), markevery=[1])
        ax.set_title(text(f"unit {names[unit.value]}"), loc="left")
        ax.set_ylabel(text(what))
        picture.value = png(ax)
        centre, *ends = _shown([mean, low, high, *answer.mean(["chain", "draw"]).values])[:3]
        spread = f" ({prob:.0%}: {' to '.join(ends)})" if low < high else ""
        words.value = (
            f"With {treatment} = {stops[slider.value]}{who}, {what} would have been "
            f"{centre}{spread}. In fact {outcome} was {_as_it_was(world, outcome, unit.value)}."
        )

    update()
    for control in (unit, slider):
        control.observe(update, "value")
    return ipywidgets.VBox([unit, slider, words, picture])
