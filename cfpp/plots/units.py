"""One unit, in several worlds."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from cfpp.errors import QueryError
from cfpp.plots.paths import history
from cfpp.plots.style import axes, band, colour, pooled, text
from cfpp.worlds.results import under_independent_noise
from cfpp.worlds.world import World

Draws = Mapping[str, np.ndarray]  # by the label of their world
_MAX_BARS = 60


def _answer(world: World, outcome: str, unit: Any) -> xr.DataArray:
    answer = world.unit(unit, outcome)
    if answer.ndim > 2:
        raise QueryError(
            f"{outcome!r} has the dimension {answer.dims[2]!r} too. Plot it with `plots.curve`."
        )
    return answer


def _bars(ax: Axes, draws: Draws, independent: Draws) -> dict[str, Any]:
    """The probability of each level. The result has the legend's entries."""
    levels = np.unique(np.concatenate([*draws.values(), *independent.values()]))
    width, legend, dashes = 0.8 / len(draws), dict[str, Any](), {}
    for i, (label, values) in enumerate(draws.items()):
        places = levels + (i + 0.5) * width - 0.4
        legend[label] = ax.bar(places, (values == levels[:, None]).mean(1), width, color=colour(i))
        if label in independent:
            shares = (independent[label] == levels[:, None]).mean(1)
            ends = places - width / 2, places + width / 2
            dashes["with independent noise"] = ax.hlines(shares, *ends, color="k", ls="--", lw=1.2)
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.set_ylabel("probability")
    return legend | dashes


def _densities(ax: Axes, draws: Draws, independent: Draws, prob: float) -> dict[str, Any]:
    """A line for a known value and a histogram for another. The result has the legend's entries."""
    size, legend = max(np.abs(values).max() for values in draws.values()), dict[str, Any]()
    height = 0.06  # of the next interval, as a share of the axes
    for i, (label, values) in enumerate(draws.items()):
        if np.ptp(values) <= 1e-9 * size:
            legend[label] = ax.axvline(values[0], color=colour(i), lw=2.5)
        else:
            span = tuple(np.quantile(values, [0.001, 0.999]))
            bars = ax.hist(values, 35, range=span, density=True, color=colour(i), alpha=0.7)
            legend[label] = bars[2]
        if label in independent:
            low, high = band(independent[label], prob)
            style: dict[str, Any] = {"color": colour(i), "transform": ax.get_xaxis_transform()}
            ax.hlines(height, low, high, ls="--", **style)
            ax.update_datalim([(low, 0), (high, 0)], updatey=False)
            words = f"{prob:.0%} interval with\nindependent noise"
            ax.text(high, height + 0.02, words, ha="right", fontsize="small", **style)
            height += 0.16
    ax.set_ylabel("posterior density")
    return legend


def unit(
    worlds: World | Mapping[str, World],
    outcome: str,
    unit: Any = None,
    ax: Axes | None = None,
    *,
    prob: float = 0.9,
) -> Axes:
    """One unit's outcome in each world: a line where it is known, and a distribution where not.

    Where the outcome rests on a coupling, dashes show what it would be with independent noise.
    For a long table, this draws the unit's `history`.

    Parameters
    ----------
    worlds
        A dict of worlds by their labels, or one world, which is shown beside the factual one.
    outcome
        A variable with one value for each unit.
    unit
        The unit's label, unless the worlds have only one.
    ax
        The axes to draw on. By default there is a new figure.
    prob
        The probability of the interval under independent noise.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.

    Raises
    ------
    cfpp.errors.QueryError
        If the outcome has more than one value for the unit.

    Examples
    --------
    >>> ax = cfpp.plots.unit({"treated": world.do(t=1), "untreated": world.do(t=0)}, "y", unit=7)
    """
    if isinstance(worlds, World):
        worlds = {"factual": worlds.factual, "counterfactual": worlds}
    if next(iter(worlds.values())).state.target(outcome).variable.over_time:
        return history(worlds, outcome, unit, ax, prob=prob)
    answers = {label: _answer(world, outcome, unit) for label, world in worlds.items()}
    draws = {label: pooled(answer) for label, answer in answers.items()}
    uncoupled = {label: under_independent_noise(answer) for label, answer in answers.items()}
    independent = {label: pooled(x) for label, x in uncoupled.items() if x is not None}
    target, ax = next(iter(worlds.values())).state.target(outcome), axes(ax)
    if target.labels and target.labels.amounts:  # their bars stand side by side, however far apart
        codes = pd.Index(target.labels.amounts).get_indexer
        draws, independent = ({k: codes(x) for k, x in d.items()} for d in (draws, independent))
    values = np.concatenate([*draws.values(), *independent.values()])
    continuous = target.variable.kind == "sample" and not target.variable.discrete
    if continuous or (values % 1).any() or np.ptp(values) > _MAX_BARS:
        legend = _densities(ax, draws, independent, prob)
    else:
        legend = _bars(ax, draws, independent)
        if target.labels:
            ax.set_xticks(range(len(target.labels.levels)), map(text, target.labels.levels))
    ax.legend(list(legend.values()), list(map(text, legend)), frameon=False)
    ax.set(xlabel=text(outcome), title="" if unit is None else text(f"unit {unit}"))
    ax.margins(x=0.08, y=0.25)
    return ax
