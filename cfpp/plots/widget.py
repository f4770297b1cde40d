"""A notebook widget for one unit's counterfactuals."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import xarray as xr

from cfpp.canvas import band, colour, png, pooled, text
from cfpp.errors import QueryError
from cfpp.estimands.effects import response
from cfpp.estimands.outcomes import outcome_of
from cfpp.estimands.treatments import doses
from cfpp.plots.curves import curve
from cfpp.worlds.world import World

_MAX_LISTED = 5000


def _shown(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)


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
    """A widget: pick a unit, slide the treatment, and see the outcome that the unit would have had.

    It needs `ipywidgets`, which the extra `widgets` installs. `values` and `event` are as in
    `estimands.response`. `units` lists those to choose from, and by default is all of them.
    """
    try:
        import ipywidgets
    except ImportError:
        raise QueryError("This widget needs ipywidgets: `pip install ipywidgets`.") from None
    values = doses(world, treatment, 41) if values is None else list(values)
    labels = list(world._facts.units.labels if units is None else units)
    if len(labels) > _MAX_LISTED:
        raise QueryError(f"A list can hold {_MAX_LISTED:,} units. Choose some, with `units=`.")

    @lru_cache(16)
    def answers(i: int) -> tuple[xr.DataArray, float]:
        fact = outcome_of(world, outcome, event, world._facts.units.position(labels[i])).mean()
        return response(world, treatment, outcome, values, unit=labels[i], event=event), float(fact)

    unit = ipywidgets.Dropdown(
        options=[(str(k), i) for i, k in enumerate(labels)], description="unit"
    )
    slider = ipywidgets.SelectionSlider(
        options=[(_shown(v), i) for i, v in enumerate(values)], description=treatment
    )
    words, picture = ipywidgets.Label(), ipywidgets.Image(format="png")

    def update(_change: object = None) -> None:
        (found, fact), value = answers(unit.value), values[slider.value]
        draws = pooled(found.isel({treatment: slider.value}))
        mean, (low, high) = draws.mean(), band(draws, prob)
        ax = curve(found, prob=prob)
        ax.axhline(fact, color="0.4", ls="--", lw=1, label="as it was")
        at = slider.value if isinstance(value, str) or len(values) <= 2 else value
        ax.plot(np.repeat(at, 3), [low, mean, high], "o-", color=colour(1), markevery=[1])
        ax.legend(frameon=False).axes.set_title(text(f"unit {labels[unit.value]}"))
        picture.value = png(ax)
        words.value = (
            f"With {treatment} = {_shown(value)}, {outcome} would have been {mean:.3g} "
            f"({prob:.0%}: {low:.3g} to {high:.3g}). As it was: {fact:.3g}."
        )

    update()
    for control in (unit, slider):
        control.observe(update, "value")
    return ipywidgets.VBox([unit, slider, words, picture])
