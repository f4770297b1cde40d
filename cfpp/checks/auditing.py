"""Every check of one effect, each with a plain verdict."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cfpp import plots
from cfpp.checks import (
    confounding,
    estimators,
    independence,
    instruments,
    positivity,
    propensity,
    replicates,
    residuals,
)
from cfpp.checks.html_page import Audit, Section
from cfpp.checks.report import Report, abduction_of, counted, outcome_in_words, too_few_rows
from cfpp.checks.study import Study
from cfpp.errors import CfppError, listing
from cfpp.estimands.effects import effect
from cfpp.estimands.summary import summary
from cfpp.estimands.treatments import arms, levels_of
from cfpp.fit import Fit
from cfpp.plots.style import band, png, pooled
from cfpp.worlds.soundness.missingness import missingness_graph


def _section(report: Report, table: pd.DataFrame | None = None) -> Section:
    if report.passed is None:
        return Section(None, report.verdict)
    shown = report if table is None else table
    return Section(report.passed, report.verdict, shown, png(report.plot()))


def _graph(fit: Fit, treatment: str, outcome: str) -> Section:
    graph = missingness_graph(fit._abduction.program, fit._abduction.evidence)
    identification = graph.identify(treatment, outcome)
    if identification:
        notes = [f"Identified ({identification.method}), if the graph is right."]
        if len(identification.formula or "") < 200:
            notes.append(f"The formula is {identification.formula}.")
        if identification.assumption:
            notes.append(identification.assumption)
    else:
        notes = [
            f"Not identified by the graph, as {identification.method}.",
            "The estimate rests on the model's form and priors.",
        ]
    return Section(identification.identified, " ".join(notes), picture=png(graph.plot()))


def _convergence(fit: Fit) -> Section:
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


def _allowed_estimators(
    fit: Fit, study: Study, outcome: str
) -> dict[str, Callable[[], xr.DataArray]]:
    """The second opinions that the model's graph allows."""
    question = fit, study.treatment, outcome
    if not study.confounded:
        methods: list[Callable[..., xr.DataArray]] = [
            estimators.ipw,
            estimators.doubly_robust,
            estimators.matched,
            estimators.stratified,
        ]
        options = {"values": study.values, "event": study.event}
        return {m.__name__.replace("_", " "): partial(m, *question, **options) for m in methods}
    if study.values != [0, 1]:
        return {}
    candidates = fit.graph().conditional_instruments(study.treatment, outcome)
    return {
        f"Wald ratio by {z}": partial(instruments.wald, *question, z, sorted(w), event=study.event)
        for z, w in candidates.items()
    }


def _second_opinions(
    fit: Fit, model: xr.DataArray, treatment: str, outcome: str, **options: Any
) -> Section:
    study = Study(fit, treatment, outcome, **options)
    if study.biased_by_selection:
        return Section(None, f"Weighting and matching need complete rows. {study.note}")
    if shortage := too_few_rows(len(study.t), "the effect by other estimators"):
        return Section(None, shortage)
    study.judge_overlap(None)
    notes = [study.note, "All assume no hidden confounder."]
    if study.confounded:
        notes = ["A Wald ratio is the effect in those whom its instrument moves."]
    elif not study.rows.all():
        model = effect(study.world, treatment, outcome, among=study.rows, **options)
    others, failures = {}, []
    for name, estimator in _allowed_estimators(fit, study, outcome).items():
        try:
            opinion = estimator()
        except CfppError as error:
            failures.append(f"No {name}: {error}")
            continue
        if opinion.attrs.get("strength", np.inf) < instruments.WEAK:
            failures.append(f"No {name}: the instrument is weak.")
        else:
            others[name] = opinion
    if not others:
        return Section(
            None,
            " ".join(failures)
            or "The graph has hidden confounding and no instrument, so weighting and matching "
            "would be biased.",
        )
    estimates = {"the model": model, **others}
    count = min(array.size for array in estimates.values())
    draws = xr.Dataset(
        {k: (("chain", "draw"), pooled(a)[None, :count]) for k, a in estimates.items()},
        attrs=model.attrs,
    )
    # They share their data, so a gap as large as their own error is already a lot.
    apart = [
        k
        for k, a in others.items()
        if abs(a.mean() - model.mean()) > 2.5 * max(a.std(), model.std())
    ]
    passed: bool | None
    if not apart:
        passed = True
        verdict = f"The model agrees with {counted(len(others), 'second opinion')}."
    elif set(study.incomplete) - {outcome}:
        # Missing at random allows a missing cause to depend on the outcome; complete cases do not.
        passed = None
        verdict = f"The model differs from {listing(apart)}, which missing cells may bias."
    else:
        passed = False
        verdict = f"The model disagrees with {listing(apart)}: check its form, and the overlap."
    verdict = " ".join(filter(None, [verdict, *notes, *failures]))
    return Section(passed, verdict, summary(draws).iloc[:, :4], png(plots.effects(draws)))


def _overlap(fit: Fit, treatment: str, outcome: str, values: Sequence[Any]) -> Section:
    abduction = fit._abduction
    if abduction.levels(abduction.program.target(treatment)) is not None:
        return _section(propensity.overlap(fit, treatment, values))
    # A dose has no two arms to overlap, so this shows the worse of its two values.
    reports = map(positivity.extrapolation, arms(fit.abduct(), treatment, outcome, values))
    severity = {True: 0, None: 1, False: 2}
    return _section(max(reports, key=lambda r: (severity[r.passed], len(r.attrs["units"]))))


def _balance(fit: Fit, treatment: str, values: Sequence[Any]) -> Section:
    report = propensity.balance(fit, treatment, values)
    return _section(report, report.sort_values("before", ascending=False))


def _hidden_confounding(fit: Fit, treatment: str, outcome: str, **options: Any) -> Section:
    report = confounding.tipping_point(fit, treatment, outcome, **options)
    return _section(report, report.iloc[::4])


def audit(
    fit: Fit,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
) -> Audit:
    """The average effect with the checks that a referee would ask for, each with a plain verdict.

    Parameters
    ----------
    fit, treatment, outcome, values, event
        The fit, and the effect as in `effect`.

    Returns
    -------
    Audit
        It prints its verdicts, shows itself in a notebook, and has `save(path)`. In `sections`,
        each check has `passed`, which is None, with the reason, if it could test nothing.
    """
    abduction_of(fit)
    world = fit.abduct()
    values = levels_of(world, treatment, values)
    options: dict[str, Any] = {"values": values, "event": event}
    estimate = effect(world, treatment, outcome, **options)
    (low, high), table = band(pooled(estimate), 0.9), summary(estimate)
    quantity = outcome_in_words(outcome, event)
    headline = (
        f"{values[1]} against {values[0]} changes {quantity} by "
        f"{float(estimate.mean()):.3g} on average (90%: {low:.3g} to {high:.3g})."
    )
    sections = {
        "Estimate": Section(
            not table.notes,
            " ".join([headline, *table.notes]),
            table.iloc[:, :4],
            png(plots.effects(estimate)),
        )
    }
    checks: dict[str, Callable[[], Section]] = {
        "Graph and identification": lambda: _graph(fit, treatment, outcome),
        "Implied independences": lambda: _section(independence.independences(fit)),
        "Convergence": lambda: _convergence(fit),
        "Predictive check": lambda: _section(replicates.predictive(fit, outcome)),
        "Noise": lambda: _section(residuals.noise(fit)),
        "Overlap": lambda: _overlap(fit, treatment, outcome, values),
        "Balance": lambda: _balance(fit, treatment, values),
        "Second opinions": lambda: _second_opinions(fit, estimate, treatment, outcome, **options),
        "Hidden confounding": lambda: _hidden_confounding(fit, treatment, outcome, **options),
    }
    for name, check in checks.items():
        try:
            sections[name] = check()
        except CfppError as error:
            sections[name] = Section(None, str(error))
    subject = outcome if event is None else quantity
    return Audit(f"Audit of the effect of {treatment} on {subject}", sections)
