"""Every check of a plan over time, each with a plain verdict."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from cfpp import plots
from cfpp.checks.html_page import Audit, Section
from cfpp.checks.over_time.natural_course import natural_course
from cfpp.checks.over_time.serial_noise import noise_over_time
from cfpp.checks.over_time.weighting import marginal_structural, plan_positivity
from cfpp.checks.report import Report, outcome_in_words
from cfpp.checks.sections import attempted, basis, convergence, section_of
from cfpp.errors import QueryError, rounded
from cfpp.estimands.effects import contrast, effect
from cfpp.estimands.summary import summary
from cfpp.estimands.treatments import arms, levels_of
from cfpp.fit import Fit
from cfpp.plots.style import band, png, pooled
from cfpp.worlds.soundness.assumptions import caveats
from cfpp.worlds.world import World


def _change(scale: str, quantity: str, size: float) -> str:
    if scale == "difference":
        return f"changes {quantity} by {rounded(size, '+')}"
    if scale == "ratio":
        return f"multiplies {quantity} by {rounded(size)}"
    return f"gives an odds ratio of {rounded(size)} for {quantity}"


def _comparison(treatment: str, reference: Any, treated: Any) -> str:
    if all(map(np.isscalar, (reference, treated))):
        return f"always setting {treatment!r} to {treated} rather than {reference}"
    return f"following the second plan for {treatment!r} rather than the first"


def _estimate(
    estimate: xr.DataArray, worlds: Sequence[World], compared: str, outcome: str, event: Any
) -> Section:
    """It passes unless it rests on more than the data. A note on whom it is over is no fault."""
    table, time = summary(estimate), estimate.indexes["time"][-1]
    quantity = (
        f"the risk of {outcome!r}"
        if "risk_of" in estimate.attrs
        else outcome_in_words(outcome, event)
    )
    headline = f"The table of estimates shows how {compared} changes {quantity}."
    if estimate.ndim == 3 and (last := estimate.isel(time=-1)).notnull().any():
        low, high = band(pooled(last), 0.9)
        change = _change(estimate.attrs["scale"], quantity, float(last.mean()))
        interval = f"90% interval: {rounded(low)} to {rounded(high)}"
        headline = f"At time {time}, {compared} {change} ({interval})."
    return Section(
        not (estimate.attrs["couplings"] or caveats(worlds, [outcome])),
        " ".join([headline, *table.notes]),
        table.iloc[::-1, :4],
        png(plots.curve(estimate)),
    )


def _graph(fit: Fit) -> Section:
    verdict = (
        "The answer assumes that the graph has every common cause of each period's treatment and "
        "the outcome. The data cannot check that."
    )
    return Section(None, verdict, picture=png(fit.graph().plot()))


def audit_of_plan(
    fit: Fit,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None,
    plan: Any,
    options: Mapping[str, Any],
) -> Audit:
    """See `audit`. The checks are of all the units, whichever of them the estimate is of."""
    world, event = fit.abduct(), options["event"]
    if plan is None:
        values = levels_of(world, treatment, values)
        estimate = effect(world, treatment, outcome, values, **options)
        compared = _comparison(treatment, *values)
        worlds = arms(world, treatment, outcome, values, options["hold"])
        plans = {
            " under treatment": {treatment: values[1]},
            " under the reference": {treatment: values[0]},
        }
    elif values is not None or options["hold"]:
        raise QueryError(
            "A `plan` is compared with the natural course. Leave out `values` and `hold`."
        )
    else:
        is_by_variable = isinstance(plan, Mapping) and treatment in plan
        plans = {"": dict(plan) if is_by_variable else {treatment: plan}}
        of_contrast = {name: value for name, value in options.items() if name != "hold"}
        worlds = [world.do(plans[""]), world]
        estimate = contrast(worlds[0], world, outcome, **of_contrast)
        compared = "following the plan rather than the natural course"
    checks: dict[str, Callable[[], Report]] = {
        "Natural course": partial(natural_course, fit, outcome if event is None else None)
    }
    for suffix, doses in plans.items():
        checks[f"Positivity{suffix}"] = partial(plan_positivity, fit, doses)
        checks[f"Second opinion{suffix}"] = partial(
            marginal_structural, fit, doses, outcome, event=event
        )
    checks["Noise over time"] = partial(noise_over_time, fit)
    sections = {
        "Estimate": _estimate(estimate, worlds, compared, outcome, event),
        "Graph": _graph(fit),
        "Convergence": convergence(fit),
    }
    sections |= {
        name: attempted(lambda check: section_of(check()), check) for name, check in checks.items()
    }
    title = f"Audit of the effect of {treatment} on {outcome} over time"
    return Audit(title, sections, f"{sections['Estimate'].verdict} {basis(fit)}")
