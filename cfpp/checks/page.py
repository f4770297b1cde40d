"""Every check of one effect, on one page."""

import base64
import html
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import xarray as xr

from cfpp import plots
from cfpp.canvas import band, png, pooled
from cfpp.checks import (
    confounding,
    implied,
    opinions,
    positivity,
    propensity,
    replicates,
    residuals,
)
from cfpp.checks.report import Report, facts_of
from cfpp.checks.study import Study
from cfpp.errors import CfppError, listing
from cfpp.estimands.effects import effect
from cfpp.estimands.summary import summary
from cfpp.estimands.treatments import arms, levels_of
from cfpp.fit import Fit

_MAX_ROWS = 8
_WORDS = {True: "OK", False: "Look", None: "Not checked"}
_STYLE = """
.cfpp{font:15px/1.45 system-ui,sans-serif;max-width:62em;margin:0
auto;padding:1em;color:#222;background:#fff} .cfpp section{border-top:1px solid #ddd;padding:.4em 0
1em} .cfpp h2{font-size:1.15em;margin:.5em 0} .cfpp table{border-collapse:collapse;font-size:.88em}
.cfpp td,.cfpp th{padding:.2em .6em;text-align:right;border:0;border-bottom:1px solid #eee} .cfpp
.verdicts td,.cfpp .verdicts th,.cfpp tbody th{text-align:left;vertical-align:top} .cfpp
.verdicts{font-size:1em;margin-bottom:1em} .cfpp
.parts{display:flex;flex-wrap:wrap;gap:1em;align-items:flex-start;overflow-x:auto} .cfpp
img{max-width:100%} .cfpp b{font-size:.8em;padding:.15em
.55em;border-radius:.8em;white-space:nowrap;background:#e5e5e5} .cfpp
b.True{background:#cdebd8}.cfpp b.False{background:#ffd9a8}
"""


@dataclass(frozen=True)
class Section:
    passed: bool | None  # None if the check does not apply
    verdict: str
    table: pd.DataFrame | None = None
    picture: bytes | None = None

    def _badge(self) -> str:
        return f'<b class="{self.passed}">{_WORDS[self.passed]}</b>'

    def _parts(self) -> Iterator[str]:
        if self.picture:
            source = f"data:image/png;base64,{base64.b64encode(self.picture).decode()}"
            yield f'<img alt="{html.escape(self.verdict)}" src="{source}">'
        if self.table is not None and len(self.table):
            shown = pd.DataFrame(self.table).head(_MAX_ROWS)
            cells = shown.to_html(float_format="{:.4g}".format, border=0, escape=True)
            more = f"<small>The first {_MAX_ROWS} of {len(self.table)} rows.</small>"
            yield f"<div>{cells}{more * (len(self.table) > _MAX_ROWS)}</div>"


@dataclass(frozen=True, repr=False)
class Audit:
    """Shows itself in a notebook, prints its verdicts, and saves as one HTML file."""

    title: str
    sections: dict[str, Section]

    def _repr_html_(self) -> str:
        rows, bodies = [], []
        for name, part in self.sections.items():
            name, verdict = html.escape(name), html.escape(part.verdict)
            rows.append(f"<tr><th>{name}</th><td>{part._badge()}</td><td>{verdict}</td></tr>")
            if details := "".join(part._parts()):
                heading = f"<h2>{name} {part._badge()}</h2><p>{verdict}</p>"
                bodies.append(f'<section>{heading}<div class="parts">{details}</div></section>')
        return (
            f'<style>{_STYLE}</style><div class="cfpp"><h1>{html.escape(self.title)}</h1>'
            f'<table class="verdicts">{"".join(rows)}</table>{"".join(bodies)}</div>'
        )

    def to_html(self) -> str:
        return (
            '<!doctype html><html lang="en"><head><meta charset="utf-8">'
            '<meta name="viewport" content="width=device-width">'
            f"<title>{html.escape(self.title)}</title></head>"
            f"<body>{self._repr_html_()}</body></html>"
        )

    def save(self, path: str | Path) -> None:
        Path(path).write_text(self.to_html(), encoding="utf-8")

    def __repr__(self) -> str:
        return "\n".join(
            [
                self.title,
                *(
                    f"  [{_WORDS[s.passed]}] {name}: {s.verdict}"
                    for name, s in self.sections.items()
                ),
            ]
        )


def _of(found: Report, table: pd.DataFrame | None = None) -> Section:
    if found.empty:
        return Section(None, found.verdict)
    return Section(
        found.passed, found.verdict, found if table is None else table, png(found.plot())
    )


def _graph(fit: Fit, treatment: str, outcome: str) -> Section:
    graph = fit.graph()
    found = graph.identify(treatment, outcome)
    verdict = f"Identified ({found.method}), if the graph is right."
    if not found:
        verdict = (
            f"Not identified by the graph, as {found.method}. The "
            f"estimate rests on the model's form and priors."
        )
    elif len(found.formula or "") < 200:
        verdict += f" The formula is {found.formula}."
    return Section(found.identified, verdict, picture=png(graph.plot()))


def _convergence(fit: Fit) -> Section:
    found = fit.diagnostics
    verdict = " ".join(found.problems) or f"{found.method.upper()} shows no sign of trouble."
    return Section(not found.problems, verdict, pd.DataFrame([found.figures], [found.method]))


def _second_opinions(
    fit: Fit, model: xr.DataArray, treatment: str, outcome: str, **options: Any
) -> Section:
    study = Study(fit, treatment, outcome, **options)
    methods: list[Any] = [
        opinions.ipw,
        opinions.doubly_robust,
        opinions.matched,
        opinions.stratified,
    ]
    calls = {
        m.__name__.replace("_", " "): partial(m, fit, treatment, outcome, **options)
        for m in methods
    }
    notes = [study.note, "All assume no hidden confounder."]
    if study.confounded:
        instruments = fit.graph().conditional_instruments(treatment, outcome)
        wald = partial(opinions.wald, fit, treatment, outcome, event=options["event"])
        calls = {
            f"Wald ratio by {z}": partial(wald, z, sorted(w))
            for z, w in instruments.items()
            if list(options["values"]) == [0, 1]
        }
        notes = ["A Wald ratio is the effect in those whom its instrument moves."]
    elif not study.rows.all():
        model = effect(study.world, treatment, outcome, among=study.rows, **options)
    found, failures = {"the model": model}, []
    for name, call in calls.items():
        try:
            found[name] = call()
        except CfppError as error:
            failures.append(f"No {name}: {error}")
    if len(found) == 1:
        return Section(
            None,
            " ".join(failures)
            or "The graph has hidden confounding and no instrument, so weighting and matching "
            "would be biased.",
        )
    count = min(array.size for array in found.values())
    draws = xr.Dataset(
        {k: (("chain", "draw"), pooled(a)[None, :count]) for k, a in found.items()},
        attrs=model.attrs,
    )
    # They share their data, so a gap as large as their own error is already a lot.
    apart = [
        k
        for k, a in found.items()
        if abs(a.mean() - model.mean()) > 2.5 * max(a.std(), model.std())
    ]
    verdict = f"{len(found) - 1} estimate(s) without the outcome model agree with it."
    passed: bool | None = not apart
    if apart:
        verdict = f"The model disagrees with {listing(apart)}: check its form, and the overlap."
    if apart and study.gaps:
        passed, verdict = (
            None,
            f"The model differs from {listing(apart)}, which missing covariates may bias.",
        )
    verdict = " ".join(filter(None, [verdict, *notes, *failures]))
    return Section(passed, verdict, summary(draws).iloc[:, :4], png(plots.effects(draws)))


def audit(
    fit: Fit,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    event: Any = None,
) -> Audit:
    """The average effect with the checks that a referee would ask for, each with a plain verdict.

    `values` and `event` are as in `effect`. A check that does not apply says why.
    """
    facts, world = facts_of(fit), fit.abduct()
    values = levels_of(world, treatment, values)
    options: dict[str, Any] = {"values": values, "event": event}
    estimate = effect(world, treatment, outcome, **options)
    (low, high), table = band(pooled(estimate), 0.9), summary(estimate)
    said = (
        f"{values[1]} against {values[0]} changes {outcome!r} by "
        f"{float(estimate.mean()):.3g} on average (90%: {low:.3g} to {high:.3g})."
    )
    sections = {
        "Estimate": Section(
            not table.notes,
            " ".join([said, *table.notes]),
            table.iloc[:, :4],
            png(plots.effects(estimate)),
        )
    }
    checks: dict[str, Callable[[], Section]] = {
        "Graph and identification": lambda: _graph(fit, treatment, outcome),
        "Implied independences": lambda: _of(implied.independences(fit)),
        "Convergence": lambda: _convergence(fit),
        "Predictive check": lambda: _of(replicates.predictive(fit, outcome)),
        "Noise": lambda: _of(residuals.noise(fit)),
        "Overlap": lambda: _of(propensity.overlap(fit, treatment, values)),
        "Balance": lambda: _of(
            found := propensity.balance(fit, treatment, values),
            found.sort_values("before", ascending=False),
        ),
        "Second opinions": lambda: _second_opinions(fit, estimate, treatment, outcome, **options),
        "Hidden confounding": lambda: _of(
            found := confounding.tipping_point(fit, treatment, outcome, **options), found.iloc[::4]
        ),
    }
    if facts.levels(facts.program.target(treatment)) is None:  # a dose has no two arms to overlap
        reports = (positivity.extrapolation(w) for w in arms(world, treatment, outcome, values))
        checks["Overlap"] = lambda: _of(max(reports, key=lambda r: len(r.attrs["units"])))
    for name, check in checks.items():
        try:
            sections[name] = check()
        except CfppError as error:
            sections[name] = Section(None, str(error))
    return Audit(f"Audit of the effect of {treatment} on {outcome}", sections)
