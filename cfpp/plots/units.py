"""One unit, in several worlds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cfpp.canvas import axes, colour, pooled, text
from cfpp.errors import QueryError
from cfpp.worlds.world import World


def _draws(world: World, outcome: str, unit: Any) -> tuple[np.ndarray, list[Any] | None]:
    x = world.unit(unit, outcome)
    if x.ndim > 2:
        raise QueryError(
            f"{outcome!r} has the dimension {x.dims[2]!r} too. Plot it with `plots.curve`."
        )
    return pooled(x), x.attrs.get("categories")


def unit(
    worlds: World | Mapping[str, World], outcome: str, unit: Any = None, ax: Axes | None = None
) -> Axes:
    """One unit's outcome in each world: a line where it is known, and a distribution where not.

    `worlds` maps labels to worlds. A single world is shown beside the factual one.
    """
    if isinstance(worlds, World):
        worlds = {"factual": worlds.factual, "counterfactual": worlds}
    ax, found = axes(ax), {label: _draws(world, outcome, unit) for label, world in worlds.items()}
    everything = np.concatenate([draws for draws, _ in found.values()])
    levels = np.unique(everything)
    family = next(iter(worlds.values()))._facts.program.target(outcome).variable
    continuous = family.kind == "sample" and not family.discrete
    discrete = not (continuous or (levels % 1).any()) and np.ptp(levels) <= 60
    marks: list[Any] = []
    for i, (draws, categories) in enumerate(found.values()):
        if discrete:
            width, shares = 0.8 / len(found), [(draws == level).mean() for level in levels]
            marks.append(ax.bar(levels + (i + 0.5) * width - 0.4, shares, width, color=colour(i)))
            ax.xaxis.set_major_locator(MaxNLocator(integer=True))
            if categories:
                ax.set_xticks(range(len(categories)), map(text, categories))
        elif np.ptp(draws) <= 1e-9 * np.abs(everything).max():
            marks.append(ax.axvline(draws[0], color=colour(i), lw=2.5))
        else:
            span = tuple(np.quantile(draws, [0.001, 0.999]))
            marks.append(
                ax.hist(draws, 35, range=span, density=True, color=colour(i), alpha=0.7)[2]
            )
    ax.legend(marks, list(map(text, found)), frameon=False)
    ax.set(xlabel=text(outcome), ylabel="probability" if discrete else "posterior density")
    ax.set_title("" if unit is None else text(f"unit {unit}"))
    ax.margins(x=0.08, y=0.25)
    return ax
