"""Synthetic control: one treated unit against a weighted mean of donors (Abadie et al. 2010)."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
import xarray as xr
from torch import Tensor

from cfpp.data.cells import to_numbers
from cfpp.data.panel import Panel
from cfpp.data.table import Table
from cfpp.data.timing import Timing
from cfpp.errors import DataError, QueryError, listing, nearest
from cfpp.estimands.summary import Summary
from cfpp.fit import Fit
from cfpp.formulas.table import table_with
from cfpp.handlers.lags import lag
from cfpp.handlers.units import units
from cfpp.scm import SCM

_SPARSITY = 2.0  # the prior sd of the weights' logarithms
# The weights' posterior is curved, so correlations learned in one part of it mislead elsewhere.
# Where the error's memory is short, the weights are held ten times as tightly. That takes small
# steps, which the sampler reaches only after a long warm-up.
_SAMPLER: dict[str, Any] = {
    "mass_matrix": "diagonal",
    "target_accept": 0.9999,
    "warmup": 3000,
    "draws": 2000,
}
_FEWEST_PERIODS = 5  # before treatment


def model(donors: Tensor) -> None:
    """The untreated outcome is the donors' weighted mean, plus an error that is autocorrelated.

    All are in units of the sd of the treated unit's outcome before treatment.
    """
    scores = pyro.sample("scores", dist.Normal(torch.zeros(donors.shape[-1]), 1).to_event(1))
    weights = pyro.deterministic("weights", (_SPARSITY * scores).softmax(-1))
    spread = pyro.sample("spread", dist.HalfNormal(0.5))
    memory = pyro.sample("memory", dist.Beta(2, 2))
    with units():
        error = lag("outcome", initial=0) - lag("donors", initial=0) @ weights
        is_first = 1 - lag("has_started", initial=0)  # then the error has its stationary spread
        mean = pyro.deterministic("synthetic", donors @ weights)
        sd = spread / (1 - is_first * memory**2).sqrt()
        pyro.sample("outcome", dist.Normal(mean + memory * error, sd))
        pyro.deterministic("has_started", torch.ones_like(mean))


@dataclass(frozen=True, eq=False)
class SyntheticControl:
    """A treated unit's outcomes, and what they would have been. Get one from `synthetic_control`.

    Attributes
    ----------
    treated
        The unit's label.
    """

    treated: Any
    _outcomes: pd.DataFrame = field(repr=False)  # over (time, units): its own, and the donors'
    _start: int = field(repr=False)  # the first treated period, by position
    _options: dict[str, Any] = field(repr=False)

    @property
    def donors(self) -> list[Any]:
        """The labels of the units that it is compared with."""
        return [label for label in self._outcomes if label != self.treated]

    @cached_property
    def _scale(self) -> tuple[float, float]:
        before = self._outcomes[self.treated].iloc[: self._start]
        if before.count() < _FEWEST_PERIODS or before.nunique() < 2:
            raise DataError(
                f"{self.treated!r} needs outcomes that vary, in at least {_FEWEST_PERIODS} periods "
                f"before treatment, and has {before.count()}. With so few, use a formula with "
                "`(1 | unit) + C(time)`."
            )
        return before.mean(), before.std()

    @cached_property
    def fit(self) -> Fit:
        """The fit of `cfpp.synthetic.model` to the periods before treatment, standardised."""
        scaled = (self._outcomes - self._scale[0]) / self._scale[1]
        outcome = scaled.pop(self.treated).to_numpy()
        outcome = np.where(np.arange(len(outcome)) < self._start, outcome, np.nan)
        table = {"period": np.arange(len(outcome)), "donors": scaled.to_numpy(), "outcome": outcome}
        return SCM(model, time="period").fit(table, **_SAMPLER | self._options)

    @property
    def observed(self) -> xr.DataArray:
        """The unit's outcomes, over `time`."""
        cells, index = self._outcomes[self.treated], self._outcomes.index
        about = {"time": index.name}
        return xr.DataArray(
            cells.to_numpy(),
            {"time": index.rename("time")},
            name=self._outcomes.columns.name,
            attrs=about,
        )

    @cached_property
    def synthetic(self) -> xr.DataArray:
        """Over `(chain, draw, time)`: the donors' weighted mean, and after the start a forecast.

        The forecast is of the unit's own untreated outcome, so it includes the error.
        """
        draws = (
            self.fit.abduct()
            .to_dataset(["synthetic", "outcome"])
            .drop_vars("unit", errors="ignore")
        )
        scaled = draws["synthetic"].where(draws["time"] < self._start, draws["outcome"])
        values = (self._scale[0] + self._scale[1] * scaled).assign_coords(
            time=self.observed["time"]
        )
        return (
            values.rename("synthetic")
            .drop_attrs()
            .assign_attrs(self.observed.attrs, method=draws.method)
        )

    def _gaps(self, periods: slice, name: str) -> xr.DataArray:
        gaps = (self.observed - self.synthetic).transpose(..., "time").isel(time=periods)
        about = {"scale": "difference", "outcome": self.observed.name}
        return gaps.rename(name).assign_attrs(self.synthetic.attrs | about)

    @property
    def effect(self) -> xr.DataArray:
        """The outcome less its forecast, over `(chain, draw, time)` from treatment on."""
        return self._gaps(slice(self._start, None), "effect")

    @property
    def residuals(self) -> xr.DataArray:
        """The outcome less the donors' weighted mean, in the periods before treatment."""
        return self._gaps(slice(self._start), "residual")

    @property
    def weights(self) -> xr.DataArray:
        """Over `(chain, draw, donor)`. They are positive, and add up to 1."""
        weights = self.fit.posterior["weights"]
        return weights.rename({weights.dims[-1]: "donor"}).assign_coords(donor=self.donors)

    def backdated(self, start: Any) -> "SyntheticControl":
        """A placebo in time: the same study of the untreated periods, as if treated at `start`.

        Parameters
        ----------
        start
            A time before the true start.

        Returns
        -------
        SyntheticControl
            Its effect should be about 0.

        Raises
        ------
        cfpp.errors.QueryError
            If `start` is not a time before treatment.
        """
        before = self._outcomes.iloc[: self._start]
        first, stop = before.index.slice_locs(start, start) if start in before.index else (0, 0)
        if first == stop:
            raise QueryError(
                f"`start` is one of the times before treatment, {listing(before.index, 3)}."
            )
        return replace(self, _outcomes=before, _start=int(first))

    def placebos(self) -> pd.DataFrame:
        """Placebos in space: the same study with each donor in turn as the treated unit.

        Returns
        -------
        pandas.DataFrame
            For each unit, the root mean square gap `before` and `after` the start, and their
            `ratio`, largest first. `attrs["p_value"]` is the share of units whose ratio is at least
            the treated one's, and `attrs["gaps"]` has each unit's mean gaps.

        Raises
        ------
        cfpp.errors.QueryError
            If there are fewer than three donors.
        """
        if len(self.donors) < 3:
            raise QueryError("Placebos need at least three donors. With fewer, use `backdated`.")
        quiet = self._options | {"progress": False}
        studies = [
            self,
            *(
                SyntheticControl(d, self._outcomes[self.donors], self._start, quiet)
                for d in self.donors
            ),
        ]
        gaps = {
            s.treated: s._gaps(slice(None), "gap").mean(("chain", "draw")).values for s in studies
        }
        squares = pd.DataFrame(gaps) ** 2
        sizes = {
            "before": squares[: self._start].mean() ** 0.5,
            "after": squares[self._start :].mean() ** 0.5,
        }
        table = Summary(sizes | {"ratio": sizes["after"] / sizes["before"]}).sort_values(
            "ratio", ascending=False
        )
        rank = int((table["ratio"] >= table["ratio"][self.treated]).sum())
        table.attrs = {
            "p_value": rank / len(table),
            "gaps": {k: gap.tolist() for k, gap in gaps.items()},
        }
        table.notes = (
            f"{self.treated!r} ranks {rank} of {len(table)}, so p = {rank / len(table):.3f}.",
        )
        return table


def _by_time_and_unit(table: Table, panel: Panel, name: str) -> pd.DataFrame:
    cells = np.full(panel.shape[::-1], np.nan)
    numbers = to_numbers(table.column(name), None, f"Column {name!r}", table.units)
    cells[panel.row_periods, panel.row_units] = numbers.values
    return pd.DataFrame(
        cells, panel.times.rename(panel.timing.time), panel.units.index.rename(name)
    )


def _known(labels: Sequence[Any], known: pd.Index, keyword: str) -> list[Any]:
    for label in labels:
        if label not in known:
            raise DataError(
                f"`{keyword}` names {label!r}, which is not a unit. "
                f"{nearest(label, known.tolist())}"
            )
    return list(dict.fromkeys(labels))


def synthetic_control(
    data: Any,
    treatment: str,
    outcome: str,
    *,
    unit: str,
    time: str,
    treated: Any = None,
    donors: Sequence[Any] | None = None,
    step: float | str | None = None,
    **options: Any,
) -> SyntheticControl:
    """What one unit's outcome would have been untreated, from a weighted mean of other units'.

    Parameters
    ----------
    data
        A long table.
    treatment, outcome
        Its columns. The treatment is 0 or 1, and starts in the first period in which it is 1.
        The effect is of every period from then on, even if the treatment stops.
    unit, time, step
        As in `SCM`.
    treated
        The unit to study, if several are treated.
    donors
        The labels of the units to compare it with. By default they are all that are never treated.
    **options
        For `SCM.fit`, such as `seed`.

    Returns
    -------
    SyntheticControl
        With the `effect`, `weights` and `residuals`, and with `placebos()` and `backdated(start)`.

    Raises
    ------
    cfpp.errors.DataError
        If the treated unit is not clear, a donor has a gap, or too few periods come before
        treatment.

    Notes
    -----
    The donors are assumed to be untouched by the treatment, and the weights that fit before it to
    hold after it.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> panel = pd.DataFrame({"state": np.repeat([*"abcd"], 30), "year": np.tile(range(30), 4)})
    >>> panel["law"] = (panel["state"] == "a") & (panel["year"] >= 25)
    >>> panel["sales"] = np.sin(panel["year"]) - 3 * panel["law"] + rng.normal(0, 0.1, 120)
    >>> study = cfpp.synthetic_control(
    ...     panel, "law", "sales", unit="state", time="year", seed=0, progress=False
    ... )
    >>> round(float(study.effect.mean()))
    -3
    """
    timing = Timing(time, unit, step=step)
    table = table_with(data, [treatment, outcome], timing)
    panel = Panel.of(table, timing)
    doses, outcomes = (_by_time_and_unit(table, panel, name) for name in (treatment, outcome))
    if (is_bad := ~doses.isin([0, 1]) & (doses.notna() | outcomes.notna())).any(axis=None):
        raise DataError(f"{treatment!r} must be 0 or 1, and is not {panel.where(is_bad.T)}.")
    ever = doses.columns[(doses == 1).any()].tolist()
    if treated is None and len(ever) != 1:
        raise DataError(
            f"{len(ever)} units have {treatment!r} equal to 1, and a synthetic control is of one. "
            "Name it with `treated=`, or for them all together see `estimands.event_study`."
        )
    (treated,) = _known(ever if treated is None else [treated], doses.columns, "treated")
    if treated not in ever:
        raise DataError(
            f"{treated!r} never has {treatment!r} equal to 1. Set it from its start on."
        )
    donors = (
        doses.columns.drop(ever).tolist()
        if donors is None
        else _known(donors, doses.columns, "donors")
    )
    if len(donors) < 2 or set(donors) & set(ever):
        raise DataError(
            f"`donors` must be two or more units, and none of the treated, {listing(ever)}."
        )
    if (is_lacking := ~np.isfinite(outcomes) & outcomes.columns.isin(donors)).any(axis=None):
        raise DataError(
            f"A donor has no {outcome!r} {panel.where(is_lacking.T)}. Leave it out with `donors=`, "
            "fill in the gap, or start or end the table so that it has none."
        )
    start = int((doses[treated] == 1).to_numpy().argmax())
    result = SyntheticControl(treated, outcomes[[treated, *donors]], start, options)
    result.fit  # noqa: B018  (so that its warnings come now)
    return result
