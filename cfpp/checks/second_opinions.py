"""The audit's comparison of the model's estimate with those that do without the outcome model."""

from collections.abc import Callable
from functools import partial

import numpy as np
import xarray as xr

from cfpp import plots
from cfpp.checks import estimators, instruments
from cfpp.checks.complete_cases import groups_with_both_arms
from cfpp.checks.html_page import Section
from cfpp.checks.question import Question
from cfpp.checks.report import too_few_rows
from cfpp.checks.sample import is_evenly_sampled
from cfpp.checks.study import Study
from cfpp.errors import CfppError, joined, listing, rounded
from cfpp.estimands.potential import ignorability
from cfpp.estimands.summary import summary
from cfpp.plots.style import png, pooled

_METHODS = {
    "ipw": "inverse probability weighting",
    "doubly robust": "a doubly robust method",
    "matched": "matching",
    "stratified": "stratification",
}


def _allowed_estimators(question: Question, study: Study) -> dict[str, Callable[[], xr.DataArray]]:
    """The second opinions that the model's graph allows."""
    fit, treatment, outcome = question.fit, question.treatment, question.outcome
    options = {"among": study.among, "event": study.event}
    if not study.confounded:
        methods: dict[str, Callable[[Study], xr.DataArray]] = {
            "ipw": estimators.ipw_of,
            "doubly robust": estimators.doubly_robust_of,
        }
        if is_evenly_sampled(study.abduction) and study.among.kind != "overlap":
            methods["matched"] = estimators.matched_of
        methods["stratified"] = estimators.stratified_of
        return {name: partial(method, study) for name, method in methods.items()}
    if study.values != [0, 1]:
        return {}
    candidates = fit.graph().conditional_instruments(treatment, outcome)
    return {
        f"Wald ratio by {z}": partial(
            instruments.wald, fit, treatment, outcome, z, sorted(w), **options
        )
        for z, w in candidates.items()
    }


def _comparable_estimate(question: Question, study: Study) -> xr.DataArray:
    """The model's effect as a difference, in the population and rows that the others are about."""
    changes: dict[str, object] = {"scale": "difference", "target": "population"}
    is_whole = study.confounded or (study.rows == study.asked).all()
    if not (is_whole or study.abduction.is_selected):
        further = study.among.within(study.rows).weights
        changes |= {"among": study.among.kind, "weights": further, "by": None}
    return question.estimate(**changes)


def _in_words(method: str) -> str:
    return _METHODS.get(method, f"the {method}")


def _verdict(
    study: Study, model: xr.DataArray, others: dict[str, xr.DataArray]
) -> tuple[bool | None, str]:
    # They share their data, so a gap as large as their own error is already a lot.
    apart = [
        k
        for k, a in others.items()
        if abs(a.mean() - model.mean()) > 2.5 * max(a.std(), model.std())
    ]
    if not apart:
        return True, f"The model agrees with the estimates by {joined(map(_in_words, others))}."
    differs = f"The model differs from the estimates by {joined(map(_in_words, apart))}"
    if set(study.incomplete) - {study.outcome}:
        # Missing at random allows a missing cause to depend on the outcome; complete cases do not.
        return None, f"{differs}, which missing cells may bias."
    if groupings := groups_with_both_arms(study.abduction, study.treatment):
        return None, f"{differs}, which do not adjust for {listing(groupings)}."
    figures = joined(f"{_in_words(k)} ({rounded(float(others[k].mean()))})" for k in apart)
    return False, (
        f"The model disagrees with the estimates by {figures}: it gives "
        f"{rounded(float(model.mean()))}. If the overlap is good, trust those, and mend the "
        "outcome's mechanism. Add curves, let the treatment interact with the covariates, or go "
        "back to a normal family with one spread."
    )


def second_opinions(question: Question) -> Section:
    """The model's estimate beside each of the others that its graph allows."""
    treatment, outcome = question.treatment, question.outcome
    if not ignorability(question.world, treatment, outcome, question.options["hold"]):
        return Section(None, "A mediator is held, and weighting and matching give a total effect.")
    study = Study(question.fit, treatment, outcome, question.values, question.event, question.among)
    if study.biased_by_selection:
        return Section(None, f"Weighting and matching need complete rows. {study.note}")
    if shortage := too_few_rows(len(study.t), "the effect by other estimators"):
        return Section(None, shortage)
    study.judge_overlap()
    notes = [study.note, "All assume no hidden confounder."]
    if study.confounded:
        notes = ["A Wald ratio is the effect in those whom its instrument moves."]
    if question.options["scale"] != "difference":
        notes.append("They are compared as differences.")
    others, failures = {}, []
    for name, estimator in _allowed_estimators(question, study).items():
        try:
            opinion = estimator()
        except CfppError as error:
            failures.append(f"There is no estimate by {_in_words(name)}. {error}")
            continue
        if opinion.attrs.get("strength", np.inf) < instruments.WEAK:
            failures.append(f"The {name} is left out, as the instrument is weak.")
        else:
            others[name] = opinion
    if not others:
        return Section(
            None,
            " ".join(failures)
            or "The graph has hidden confounding and no instrument, so weighting and matching "
            "would be biased.",
        )
    model = _comparable_estimate(question, study)
    estimates = {"the model": model, **others}
    count = min(array.size for array in estimates.values())
    draws = xr.Dataset(
        {k: (("chain", "draw"), pooled(a)[None, :count]) for k, a in estimates.items()},
        attrs=model.attrs,
    )
    passed, verdict = _verdict(study, model, others)
    verdict = " ".join(filter(None, [verdict, *notes, *failures]))
    return Section(passed, verdict, summary(draws).iloc[:, :4], png(plots.effects(draws)))
