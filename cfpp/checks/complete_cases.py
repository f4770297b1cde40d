"""The rows of a fit that a comparison can use, and what leaving out the others does to it."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
import xarray as xr

from cfpp.checks.among import Among
from cfpp.checks.columns import data_column, is_censored, observed_table
from cfpp.checks.report import abduction_of
from cfpp.checks.sample import Sample
from cfpp.errors import QueryError, counted, listing
from cfpp.estimands.treatments import levels_of
from cfpp.fit import Fit
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.bootstrap import cluster_weights
from cfpp.worlds.clusters import declared_clusters
from cfpp.worlds.scoring import codes_of, event_in_words, outcome_scoring
from cfpp.worlds.soundness.missingness import missingness_graph

_DRAWS = 1000
_MAX_WEIGHTS = 2 * 10**7  # draws times rows


def _is_constant_within(abduction: Abduction, name: str, codes: np.ndarray) -> bool:
    """Whether a column has one value among the rows of each code."""
    return bool((pd.Series(data_column(abduction, name)).groupby(codes).nunique() <= 1).all())


def groups_with_both_arms(abduction: Abduction, treatment: str) -> list[str]:
    """The model's groupings within which the treatment varies, so that they may confound it."""
    program = abduction.program
    by_name = {name: abduction.evidence.group_codes(program, name) for name in program.spec.groups}
    return [
        name
        for name, codes in by_name.items()
        if codes is not None and not _is_constant_within(abduction, treatment, codes.cpu().numpy())
    ]


def covariates_of(abduction: Abduction, treatment: str, outcome: str | None) -> pd.DataFrame:
    """The data of the variables that the model reads, less what the treatment or outcome causes.

    Groups are left out too, and so are declared clusters if those were assigned whole.
    """
    program = abduction.program
    target = program.target(treatment)
    after = program.descendants([target.variable.name])
    if target.column is not None:  # the other columns of its matrix are covariates
        after -= {target.variable.name}
    if outcome is not None:
        after |= program.descendants([program.target(outcome).variable.name])
    after |= {program.carried[name].name for name in program.spec.groups}
    cluster, codes = abduction.evidence.design.cluster, abduction.evidence.clusters
    if (
        cluster is not None
        and cluster in program.names
        and codes is not None
        and _is_constant_within(abduction, treatment, codes.cpu().numpy())
    ):
        after |= {program.target(cluster).variable.name}
    before = [name for name in program.variables if name not in after and program.children[name]]
    return observed_table(abduction, before).drop(columns=treatment, errors="ignore")


def outcome_column(abduction: Abduction, outcome: str, event: Any) -> np.ndarray:
    """Each unit's outcome, or whether it had the event, with NaN where that is not known."""
    scoring = outcome_scoring(abduction.program.target(outcome), outcome, event)
    return scoring.of_array(data_column(abduction, outcome))


class CompleteCases:
    """Two arms: the rows that have one of two treatments, any outcome, and all of `required`.

    `rows` marks them in the table. `t` (Boolean), `y` and the `sample` run over just them.
    `among` leaves out the rows that are not in it, and weights the others.
    """

    def __init__(
        self,
        fit: Fit,
        treatment: str,
        outcome: str | None,
        values: Sequence[Any] | None,
        event: Any,
        required: pd.DataFrame,
        among: Among | None = None,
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
        self.among, sample = among or Among(), Sample.of(abduction)
        if self.among.weights is not None:
            sample = replace(sample, weights=sample.weights_of(len(t)) * self.among.weights)
        self.asked = asked = sample.weights_of(len(t)) > 0
        either = np.isin(t, self.codes.cpu().numpy())
        comparable = asked & (either | np.isnan(t))
        self.incomplete: list[str] = list(missing.columns[missing[comparable].any()])
        self.rows = asked & either & ~missing.any(axis=1).to_numpy()
        self.sample = sample[self.rows]
        self.t, self.y = t[self.rows] == float(self.codes[1]), y[self.rows]
        if self.t.all() or not self.t.any():
            which = f" that have {listing(self.incomplete)}" if self.incomplete else ""
            raise QueryError(
                f"The rows{which} do not have both of the values {listing(self.values)} of "
                f"{treatment!r}, so there are no two arms to compare."
            )
        self.biased_by_selection = False
        self.notes: list[str] = []
        if left_out := int((asked & ~self.rows).sum()):
            reasons = [f"missing {listing(self.incomplete)}"] if self.incomplete else []
            if (asked & ~comparable).any():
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
    def base_weights(self) -> np.ndarray:
        """What each row counts for, by the way that it was sampled, with a mean of 1."""
        return self.sample.weights_of(len(self.t))

    @cached_property
    def bootstrap(self) -> np.ndarray:
        """Weights over (draws, rows): first `base_weights`, then a Bayesian bootstrap of them."""
        count, n = int(np.clip(_MAX_WEIGHTS // len(self.t), 100, _DRAWS)), len(self.t)
        clusterings = [
            c.cpu().numpy()[self.rows] for c in declared_clusters(self.abduction).values()
        ]
        clusterings = [np.unique(codes, return_inverse=True)[1] for codes in clusterings]
        weights = np.ones((1 + count, n))
        for i, codes in enumerate([c for c in clusterings if c.any()] or [np.arange(n)]):
            key, size = self.abduction.key("second opinion") + i, int(codes.max()) + 1
            drawn = cluster_weights(
                key, count, slice(0, count), torch.from_numpy(codes)[None], size
            )
            weights[1:] *= drawn.cpu().numpy()
        weights *= self.base_weights
        return weights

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
