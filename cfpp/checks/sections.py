"""What the audits of an effect and of a plan have in common."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from cfpp.checks.html_page import Section
from cfpp.checks.report import Report
from cfpp.errors import CfppError, counted, listing
from cfpp.fit import Fit
from cfpp.plots.style import png


def section_of(report: Report, table: pd.DataFrame | None = None) -> Section:
    if report.passed is None:
        return Section(None, report.verdict)
    shown = report if table is None else table
    return Section(report.passed, report.verdict, shown, png(report.plot()))


def basis(fit: Fit) -> str:
    """A sentence on what an estimate from this fit comes from, and rests on."""
    abduction = fit._abduction
    data = counted(len(abduction.units), "unit")
    if timeline := abduction.evidence.timeline:
        histories = timeline.panel.units
        data = "one series" if histories.single else f"{counted(len(histories), 'unit')} over time"
    return (
        f"This comes from a Bayesian causal model that was fitted to {data}, and it assumes "
        "that the model's graph and mechanisms are right."
    )


def convergence(fit: Fit) -> Section:
    diagnostics = fit.diagnostics
    if not diagnostics.figures:
        return Section(None, "No sampler or optimiser was run, so nothing had to converge.")
    table = pd.DataFrame([diagnostics.figures], [diagnostics.method])
    if diagnostics.problems:
        return Section(False, " ".join(diagnostics.problems), table)
    if diagnostics.method == "nuts" and fit._abduction.chains < 2:
        verdict = "One chain cannot show that chains agree. Fit again with `chains=4`."
        return Section(None, verdict, table)
    unknown = [name for name, figure in diagnostics.figures.items() if np.isnan(figure)]
    verdict = f"{diagnostics.method.upper()} shows no sign of trouble."
    if unknown == ["sd_ratio"]:  # it needs few parameters, and Pareto k covers the same ground
        verdict += " The guide's width was not measured."
    elif unknown:
        verdict = f"Convergence is not known, as {listing(unknown)} could not be computed."
        return Section(None, verdict, table)
    return Section(True, verdict, table)


def attempted(check: Callable[..., Section], *arguments: Any) -> Section:
    try:
        return check(*arguments)
    except CfppError as error:
        return Section(None, str(error))
