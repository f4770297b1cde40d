"""Every check of one effect, each with a plain verdict."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import xarray as xr

from cfpp import plots
from cfpp.checks import (
    confounding,
    independence,
    positivity,
    propensity,
    replicates,
    residuals,
)
from cfpp.checks.columns import data_column
from cfpp.checks.html_page import Audit, Section
from cfpp.checks.over_time.auditing import audit_of_plan
from cfpp.checks.question import Question
from cfpp.checks.report import abduction_of, outcome_in_words
from cfpp.checks.second_opinions import second_opinions
from cfpp.checks.sections import attempted, basis, convergence, section_of
from cfpp.checks.simulated_effect import simulated_effect
from cfpp.errors import QueryError, joined, rounded
from cfpp.estimands.summary import summary
from cfpp.estimands.treatments import arms, levels_of
from cfpp.fit import Fit
from cfpp.plots.style import band, png, pooled
from cfpp.structure.causal_graph import observed_in
from cfpp.worlds.soundness.missingness import missingness_graph

_SEVERITY = {True: 0, None: 1, False: 2}
_MAX_SUBGROUPS = 12
_LONGEST_FORMULA = 100  # characters, beyond which it is no help in a verdict


def _graph(fit: Fit, treatment: str, outcome: str) -> Section:
    program, evidence = fit._abduction.program, fit._abduction.evidence
    observed = observed_in(program, evidence)
    hidden = [k for k in (treatment, outcome) if program.target(k).variable.name not in observed]
    if hidden:
        names = joined(map(repr, hidden))
        return Section(None, f"There is no column for {names}, so all rests on the model.")
    graph = missingness_graph(program, evidence)
    identification = graph.identify(treatment, outcome)
    if identification:
        notes = [f"Identified ({identification.method}), if the graph is right."]
        if len(identification.formula or "") <= _LONGEST_FORMULA:
            notes.append(f"The formula is {identification.formula}.")
        if identification.assumption:
            notes.append(identification.assumption)
        if selected := evidence.design.selected:
            notes.append(f"That is in the population, which rests on the model of {selected!r}.")
    else:
        notes = [
            f"Not identified by the graph, as {identification.method}.",
            "The estimate rests on the model's form and priors.",
        ]
    return Section(identification.identified, " ".join(notes), picture=png(graph.plot()))


def _overlap(question: Question) -> Section:
    fit, treatment, values = question.fit, question.treatment, question.values
    abduction, group = fit._abduction, question.among
    if abduction.levels(abduction.program.target(treatment)) is not None:
        return section_of(propensity.overlap(fit, treatment, values, among=group))
    # A dose has no two arms to overlap, so this shows the worse of its two values.
    if group.kind in ("treated", "untreated"):
        dose = values[1] if group.kind == "treated" else values[0]
        group = group.within(data_column(abduction, treatment) == dose)
    worlds = arms(question.world, treatment, question.outcome, values, question.options["hold"])
    reports = [positivity.extrapolation(world, among=group) for world in worlds]
    return section_of(max(reports, key=lambda r: (_SEVERITY[r.passed], len(r.attrs["units"]))))


def _balance(question: Question) -> Section:
    report = propensity.balance(
        question.fit, question.treatment, question.values, among=question.among
    )
    return section_of(report, report.sort_values("before", ascending=False))


def _simulated_units(question: Question) -> Section:
    options = {k: value for k, value in question.options.items() if k != "target"}
    return section_of(
        simulated_effect(
            question.fit, question.treatment, question.outcome, question.values, **options
        )
    )


def _hidden_confounding(question: Question) -> Section:
    options = {k: question.options[k] for k in ("event", "hold", "among", "weights", "target")}
    if question.subgroup:
        options |= {"among": question.among.kind, "weights": question.among.weights}
    report = confounding.tipping_point(
        question.fit, question.treatment, question.outcome, question.values, **options
    )
    return section_of(report, report.iloc[::4])


def _in_each_subgroup(check: Callable[[Question], Section], question: Question) -> Section:
    """A check's verdict in each subgroup of `by`, with the result and picture of the worst."""
    if question.options["by"] is None:
        return check(question)
    subgroups = dict(itertools.islice(question.subgroups(), _MAX_SUBGROUPS + 1))
    if len(subgroups) > _MAX_SUBGROUPS:
        return Section(
            None, f"`by` makes over {_MAX_SUBGROUPS} subgroups. Audit one at a time, with `among`."
        )
    sections = {name: attempted(check, subgroup) for name, subgroup in subgroups.items()}
    worst_first = sorted(sections.items(), key=lambda item: -_SEVERITY[item[1].passed])
    names_by_verdict = defaultdict(list)
    for name, section in worst_first:
        names_by_verdict[section.verdict].append(name)
    verdict = " ".join(
        f"For {joined(names, _MAX_SUBGROUPS)}: {said}" for said, names in names_by_verdict.items()
    )
    return replace(worst_first[0][1], verdict=verdict)


def _headline(question: Question, estimate: xr.DataArray) -> str:
    (reference, treated), options = question.values, question.options
    quantity = outcome_in_words(question.outcome, question.event)
    setting, who = f"{question.treatment!r} to {treated} rather than {reference}", ""
    if isinstance(among := options["among"], str):
        who = " in the units with overlap" if among == "overlap" else f" in the {among}"
    elif among is not None:
        who = f" among {among}" if isinstance(among, dict) else " in the chosen units"
    if estimate.ndim > 2:
        return f"The table of estimates shows how setting {setting} changes {quantity}{who}."
    (low, high), mean = band(pooled(estimate), 0.9), float(estimate.mean())
    change = f"changes {quantity} by {rounded(mean)} on average"
    if options["scale"] != "difference":
        mean_outcome = f"the mean of {quantity}" if question.event is None else quantity
        change = f"multiplies {mean_outcome} by {rounded(mean)}"
        if options["scale"] == "odds_ratio":
            change = f"gives an odds ratio of {rounded(mean)} for {quantity}"
    return f"Setting {setting} {change}{who} (90% interval: {rounded(low)} to {rounded(high)})."


def audit(
    fit: Fit,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    plan: Any = None,
    event: Any = None,
    among: Any = None,
    by: Any = None,
    hold: str | Sequence[str] = (),
    scale: str = "difference",
    target: str = "population",
    weights: Any = None,
    cluster: Any = None,
) -> Audit:
    """An average effect with the checks that a referee would ask for, each with a plain verdict.

    Parameters
    ----------
    fit, treatment, outcome, values, event, among, by, hold, scale, target, weights, cluster
        The fit, and the effect as in `effect`. The checks are of that effect, in those units.
    plan
        For a long table, in place of `values`: a plan for the treatment as `do` takes it, or a dict
        of plans by variable. It is compared with the natural course. To compare two plans, pass
        them as `values`.

    Returns
    -------
    Audit
        It prints its verdicts, shows itself in a notebook, and has `save(path)`. Its `abstract` is
        a paragraph for a report. In `sections`, each check has `passed`, which is None, with the
        reason, if it could test nothing.

    Raises
    ------
    cfpp.errors.QueryError
        If `effect` refuses the question. A check that cannot be made says so, and raises nothing.

    Notes
    -----
    No check can show that the model has every confounder.

    Examples
    --------
    >>> page = cfpp.audit(fit, "t", "y")
    >>> page.sections["Overlap"].passed
    True
    >>> page.save("audit.html")
    """
    options = {"event": event, "among": among, "by": by, "hold": hold, "scale": scale}
    options |= {"target": target, "weights": weights, "cluster": cluster}
    if isinstance(fit, Fit) and fit._abduction.evidence.timeline:
        return audit_of_plan(fit, treatment, outcome, values, plan, options)
    abduction_of(fit)
    if plan is not None:
        raise QueryError("`plan` is for a long table. With one row for each unit, pass `values`.")
    question = Question(
        fit, treatment, outcome, levels_of(fit.abduct(), treatment, values), options
    )
    estimate = question.estimate()
    table, headline = summary(estimate), _headline(question, estimate)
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
        "Implied independences": lambda: section_of(independence.independences(fit)),
        "Convergence": lambda: convergence(fit),
        "Predictive check": lambda: section_of(replicates.predictive(fit, outcome)),
        "Noise": lambda: section_of(residuals.noise(fit)),
        "Simulated units": lambda: _simulated_units(question),
        "Overlap": lambda: _in_each_subgroup(_overlap, question),
        "Balance": lambda: _in_each_subgroup(_balance, question),
        "Second opinions": lambda: _in_each_subgroup(second_opinions, question),
        "Hidden confounding": lambda: _in_each_subgroup(_hidden_confounding, question),
    }
    sections |= {name: attempted(check) for name, check in checks.items()}
    subject = outcome if event is None else outcome_in_words(outcome, event)
    title = f"Audit of the effect of {treatment} on {subject}"
    return Audit(title, sections, " ".join([headline, basis(fit), *table.notes]))
