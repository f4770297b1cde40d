"""The rows of a fit that a comparison can use, and what leaving out the others does to it."""

from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cfpp.checks.columns import data_column, is_censored, observed_table
from cfpp.checks.report import abduction_of, counted
from cfpp.errors import QueryError, listing
from cfpp.estimands.treatments import levels_of
from cfpp.fit import Fit
from cfpp.noise import keyed
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.scoring import codes_of, event_in_words, outcome_scoring
from cfpp.worlds.soundness.missingness import missingness_graph

_DRAWS = 1000
_MAX_WEIGHTS = 2 * 10**7  # draws times rows


def covariates_of(abduction: Abduction, treatment: str, outcome: str | None) -> pd.DataFrame:
    """The data of the variables that the model reads, less what the treatment or outcome causes."""
    program = abduction.program
    target = program.target(treatment)
    after = program.descendants([target.variable.name])
    if target.column is not None:  # the other columns of its matrix are covariates
        after -= {target.variable.name}
    if outcome is not None:
        after |= program.descendants([program.target(outcome).variable.name])
    before = [name for name in program.variables if name not in after and program.children[name]]
    return observed_table(abduction, before).drop(columns=treatment, errors="ignore")


def outcome_column(abduction: Abduction, outcome: str, event: Any) -> np.ndarray:
    """Each unit's outcome, or whether it had the event, with NaN where that is not known."""
    scoring = outcome_scoring(abduction.program.target(outcome), outcome, event)
    return scoring.of_array(data_column(abduction, outcome))


class CompleteCases:
    """Two arms: the rows that have one of two treatments, any outcome, and all of `required`.

    `rows` marks them in the table. `t` (Boolean) and `y` run over just them.
    """

    def __init__(
        self,
        fit: Fit,
        treatment: str,
        outcome: str | None,
        values: Sequence[Any] | None,
        event: Any,
        required: pd.DataFrame,
    ) -> None:
        self.abduction = abduction = abduction_of(fit)
        self.world, self.treatment, self.outcome = fit.abduct(), treatment, outcome
        self.values, self.event = levels_of(self.world, treatment, values), event
        self.target = abduction.program.target(treatment)
        self.codes = codes_of(self.target, self.values, "`values`")
        t = data_column(abduction, treatment)
        y = np.zeros(len(t))
        missing = required.isna().assign(**{treatment: np.isnan(t)})
        if outcome is not None:
            if is_censored(abduction, outcome):
                raise QueryError(
                    f"{outcome!r} is censored in some rows, and these estimators need exact "
                    "outcomes. Use `cfpp.effect`, which allows for censoring."
                )
            y = outcome_column(abduction, outcome, event)
            missing[outcome] = np.isnan(y)
        either = np.isin(t, self.codes.cpu().numpy())
        self.incomplete: list[str] = list(missing.columns[missing[either | np.isnan(t)].any()])
        self.rows = either & ~missing.any(axis=1).to_numpy()
        self.t, self.y = t[self.rows] == float(self.codes[1]), y[self.rows]
        if self.t.all() or not self.t.any():
            which = f" that have {listing(self.incomplete)}" if self.incomplete else ""
            raise QueryError(
                f"The rows{which} do not have both of the values {listing(self.values)} of "
                f"{treatment!r}, so there are no two arms to compare."
            )
        self.biased_by_selection = False
        self.notes: list[str] = []
        if left_out := int((~self.rows).sum()):
            reasons = [f"missing {listing(self.incomplete)}"] if self.incomplete else []
            if (~either & ~np.isnan(t)).any():
                reasons.append("another treatment")
            self.notes.append(
                f"With {counted(left_out, 'row')} left out for {' or '.join(reasons)}, this is "
                f"about the other {len(self.t):,}."
            )

    @property
    def note(self) -> str:
        return " ".join(self.notes)

    def judge_selection(self, responses: Sequence[str], given: Collection[str]) -> None:
        """Note whether leaving out incomplete rows distorts `responses`, given other columns."""
        if not self.incomplete:
            return
        program = self.abduction.program
        graph = missingness_graph(program, self.abduction.evidence)

        def nodes(columns: Collection[str]) -> set[str]:
            # The elements of a vector with no named columns are called "x[0]", "x[1]" and so on.
            names = (c if c in program.names else c.rpartition("[")[0] for c in columns)
            return {n if n in graph.nodes else program.target(n).variable.name for n in names}

        self.biased_by_selection = not graph.complete_cases_suffice(
            nodes(responses), nodes(given) - nodes(responses)
        )
        if self.biased_by_selection:
            self.notes.append(
                "In the model's own graph, whether a row is complete is tied to "
                f"{listing(responses)}, so this is biased."
            )
        else:
            self.notes.append(
                "It assumes that, given the other columns used, whether a row is complete does not "
                f"depend on {listing(responses)}."
            )

    @cached_property
    def bootstrap(self) -> np.ndarray:
        """Bayesian-bootstrap weights over (draws, rows), after a first row of ones."""
        count = np.clip(_MAX_WEIGHTS // len(self.t), 100, _DRAWS)
        draws, rows = torch.arange(count)[:, None], torch.arange(len(self.t))
        weights = -keyed.uniform(self.abduction.key("second opinion"), draws, rows).log()
        return np.r_[np.ones((1, len(rows))), weights.cpu().numpy()]

    def labelled(self, estimates: np.ndarray, name: str, **coords: Any) -> xr.DataArray:
        """From the plain estimate followed by its draws, as `bootstrap` is laid out."""
        attrs = {
            "treatment": self.treatment,
            "outcome": self.outcome,
            "scale": "difference",
            "estimate": estimates[0],
        }
        if self.outcome is not None and self.event is not None:
            attrs["event"] = event_in_words(self.outcome, self.event)
        if self.notes:
            attrs["note"] = self.note
        return xr.DataArray(
            estimates[None, 1:],
            {"chain": [0], "draw": np.arange(len(estimates) - 1), **coords},
            ["chain", "draw", *coords],
            name,
            attrs,
        )
