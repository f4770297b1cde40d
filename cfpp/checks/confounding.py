"""How strong a hidden confounder would have to be."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cfpp.canvas import band, pooled, text
from cfpp.checks.report import Report, facts_of, report
from cfpp.errors import QueryError
from cfpp.estimands.effects import effect
from cfpp.fit import Fit
from cfpp.plots.curves import curve


def _e(ratio: Any) -> Any:
    if not (np.asarray(ratio) > 0).all():
        raise QueryError("A risk ratio is above 0.")
    ratio = np.maximum(ratio, 1 / np.asarray(ratio))
    return ratio + np.sqrt(ratio * (ratio - 1))


def e_value(
    ratio: float | xr.DataArray, interval: Sequence[float] | None = None, prob: float = 0.9
) -> Any:
    """VanderWeele and Ding's (2017) E-value: the least risk ratio that a hidden confounder would
    need, with both the treatment and the outcome, to explain a risk ratio away.

    For a number it is a number. With its `interval`, or for draws from `effect(...,
    scale="ratio")`, it is a Series with the E-values of the `estimate` (the median of draws) and of
    the `interval`'s end nearer to 1.
    """
    if isinstance(ratio, xr.DataArray) and "draw" in ratio.dims:
        if ratio.attrs.get("scale", "ratio") != "ratio" or ratio.ndim != 2:
            raise QueryError("An E-value is for one risk ratio: use `effect(..., scale='ratio')`.")
        draws = pooled(ratio)
        ratio, interval = float(np.nanmedian(draws)), band(draws, prob).tolist()
    if interval is None:
        return _e(ratio) if np.ndim(ratio) else float(_e(float(ratio)))
    if not min(interval) <= ratio <= max(interval):
        raise QueryError("The interval must contain the estimate.")
    return pd.Series(
        {
            "estimate": float(_e(ratio)),
            "interval": float(_e(np.clip(1, min(interval), max(interval)))),
        }
    )


def tipping_point(
    fit: Fit,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
    prob: float = 0.9,
) -> Report:
    """The effect that would be left by hidden confounders of growing strength, each as harmful as
    it can be.

    For a binary outcome, strength is the confounder's risk ratio with both treatment and outcome,
    as for the E-value. Otherwise it is the share of both their residual variances that the
    confounder explains, by the linear formula of Cinelli and Hazlett (2020). It passes if the
    interval leaves out no effect; how strong is plausible is yours to judge.
    """
    facts, world = facts_of(fit), fit.abduct()
    binary = event is not None or facts.program.target(outcome).variable.classes == 2
    found = effect(
        world, treatment, outcome, values, scale="ratio" if binary else "difference", event=event
    )
    draws = pooled(np.log(found) if binary else found)  # type: ignore[arg-type]
    sizes = np.abs([np.median(draws), np.clip(0, *band(draws, prob))])
    if binary:
        points = _e(np.exp(sizes))
        strength = np.linspace(1, max(1.3 * points[0], 1.5), 30)
        bias, label, shown = (
            np.log(strength**2 / (2 * strength - 1)),
            "risk ratio with treatment and outcome",
            "a risk ratio of {:.2f} with both",
        )
    else:
        reach = max(draws.std() * np.sqrt(len(facts.units)), 1e-300)
        f = (sizes / reach).clip(max=1e3) ** 2
        points = (np.sqrt(f**2 + 4 * f) - f) / 2
        strength = np.linspace(0, np.clip(1.3 * points[0], 0.02, 0.99), 30)
        bias, label, shown = (
            reach * strength / np.sqrt(1 - strength),
            "share of residual variance explained",
            "{:.1%} of the residual variance of both",
        )
    left = draws[:, None] - np.sign(np.median(draws)) * bias
    left = np.exp(left) if binary else left
    table = pd.DataFrame(
        np.c_[np.median(left, 0), band(left, prob).T],
        pd.Index(strength, name="strength"),
        ["median", "low", "high"],
    )
    notes = [
        f"To explain the estimate away, a hidden confounder would need {shown.format(points[0])} "
        f"{treatment!r} and {outcome!r}."
    ]
    notes.append(
        f"To bring the {prob:.0%} interval to no effect, "
        f"{shown.format(points[1]).partition(' with both')[0].partition(' of the')[0]}."
        if sizes[1]
        else "The interval includes no effect already."
    )

    def draw(ax: Any) -> Any:
        ax = curve(
            xr.DataArray(
                left[None], {"strength": strength}, ["chain", "draw", "strength"], attrs=found.attrs
            ),
            prob=prob,
            ax=ax,
        )
        ax.axvline(points[0], color="0.3", ls="--", lw=1)
        ax.set(xlabel=text(f"hidden confounder's {label}"), ylabel="effect that is left")
        return ax

    result = report(table, sizes[1] > 0, notes, draw)
    result.attrs |= {"estimate": float(points[0]), "interval": float(points[1])}
    return result
