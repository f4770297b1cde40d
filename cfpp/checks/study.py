"""The data of a fit as a plain observational study: two arms, covariates and a propensity."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xarray as xr
from scipy import special
from torch import Tensor

from cfpp.checks.columns import MAX_MISSING, design, observed_table
from cfpp.checks.report import facts_of
from cfpp.errors import QueryError, listing
from cfpp.estimands.outcomes import event_codes, scored
from cfpp.estimands.treatments import levels_of
from cfpp.fit import Fit
from cfpp.noise import keyed
from cfpp.noise.families import Distribution
from cfpp.program import validity
from cfpp.program.causal_graph import observed_in
from cfpp.program.plan import Ask
from cfpp.worlds.population import codes_of

DRAWS = 1000
_CONFOUNDED = "In the model's own graph no adjustment removes the confounding, so this is biased."
GROUPS = (None, "treated", "untreated", "overlap")


def logistic(x: np.ndarray, t: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Fitted probabilities for each row of weights. A slight ridge keeps separated data finite."""
    ridge, beta = 1e-2, np.zeros(x.shape[1])
    for _ in range(50):
        p = special.expit(x @ beta)
        curvature = x.T @ (x * (p * (1 - p))[:, None]) + ridge * np.eye(len(beta))
        step = np.linalg.solve(curvature, x.T @ (t - p) - ridge * beta)
        beta += step / max(np.abs(step).max(), 1)
    # Reweighting changes the curvature little, so the one matrix serves every draw.
    inverse, betas = np.linalg.inv(curvature), np.tile(beta, (len(weights), 1))
    for _ in range(25):
        step = ((weights * (t - special.expit(betas @ x.T))) @ x - ridge * betas) @ inverse
        betas += 0.6 * step / np.maximum(np.abs(step).max(1, keepdims=True), 1)
    return special.expit(betas @ x.T)


class Study:
    """Arrays over the rows that have one of the two treatments, the covariates, and any outcome."""

    def __init__(
        self,
        fit: Fit,
        treatment: str,
        outcome: str | None = None,
        values: Sequence[Any] | None = None,
        event: Any = None,
        adjusts: bool = True,
    ) -> None:
        self.facts = facts = facts_of(fit)
        self.world, self.treatment, self.outcome = fit.abduct(), treatment, outcome
        self.values, program = levels_of(self.world, treatment, values), facts.program
        self.target = program.target(treatment)
        self.codes = codes_of(self.target, self.values, "`values`")
        t, v = self.column(treatment), self.target.variable
        observed = observed_in(program, facts.evidence)
        self.own_mechanism = (
            v.kind == "sample"
            and v.discrete
            and all(
                k in facts.observed
                or program.variables[k].kind != "sample"
                or not program.variables[k].per_unit
                for k in program.ancestors([v.name], cut=observed - {v.name}) - {v.name}
            )
        )
        after = program.descendants([v.name]) - (
            {v.name} if self.target.column is not None else set()
        )
        after |= program.descendants([program.target(outcome).variable.name]) if outcome else set()
        before = [
            k for k, own in program.variables.items() if k not in after and program.children[k]
        ]
        table = observed_table(facts, before).drop(columns=treatment, errors="ignore")
        usable = np.isin(t, self.codes.cpu().numpy()) & (
            self.own_mechanism | table.notna().all(axis=1).to_numpy()
        )
        y = np.zeros(len(t))
        if outcome is not None:
            if program.target(outcome).variable.name in facts.evidence.bounds:
                raise QueryError(
                    f"{outcome!r} is censored in some rows, and these estimates need exact "
                    "outcomes."
                )
            codes = event_codes(program.target(outcome), outcome, event)
            y = scored(torch.tensor(self.column(outcome)), codes).cpu().numpy()
        self.rows = usable & ~np.isnan(y)
        self.t, self.y = t[self.rows] == float(self.codes[1]), y[self.rows]
        self.gaps = list(table.columns[table.isna().mean() > MAX_MISSING])
        self.covariates = table[self.rows].reset_index(drop=True)
        if self.t.all() or not self.t.any():
            raise QueryError(
                f"The data does not have both of the values {listing(self.values)} of "
                f"{treatment!r}."
            )
        self.note = ""
        if left := int((~self.rows).sum()):
            self.note = (
                f"{left:,} rows with another treatment or with missing cells are left out, so "
                f"this is about the other {len(self.t):,}."
            )
        self.confounded = False
        if outcome is not None and adjusts:
            self.confounded = not fit.graph().identify(treatment, outcome).by_adjustment
            self.note = " ".join(filter(None, [self.note, _CONFOUNDED * self.confounded]))
            if (np.abs(self.score) > np.log(len(self.t))).mean() > 0.5:
                raise QueryError(
                    f"The covariates all but determine {treatment!r}, so most units have no "
                    "counterpart in the other arm. See `checks.overlap`."
                )

    @cached_property
    def score(self) -> np.ndarray:
        """The log odds of treatment, rounded so that equal units have equal ones."""
        return special.logit(self.propensity[0]).round(8)

    def column(self, name: str) -> np.ndarray:
        target = self.facts.program.target(name)
        values = self.facts.evidence.values.get(target.variable.name)
        if values is None or target.shape or not target.variable.per_unit:
            raise QueryError(f"{name!r} must be a column of the data.")
        return target.select(values).cpu().numpy()

    @cached_property
    def design(self) -> np.ndarray:
        return design(self.covariates.dropna(axis=1))

    @cached_property
    def bootstrap(self) -> np.ndarray:
        """Bayesian-bootstrap weights over (draws, rows), after a first row of ones for the plain
        estimate."""
        count, rows = min(DRAWS, max(2 * 10**7 // len(self.t), 100)), torch.arange(len(self.t))
        weights = -keyed.uniform(
            self.facts.key("second opinion"), torch.arange(count)[:, None], rows
        ).log()
        return np.r_[np.ones((1, len(rows))), weights.cpu().numpy()]

    @cached_property
    def propensity(self) -> np.ndarray:
        """Laid out like `bootstrap`: the fitted mechanism's draws, or a logistic refitted to
        each."""
        if not self.own_mechanism:
            return logistic(self.design, self.t, self.bootstrap).clip(1e-9, 1 - 1e-9)

        def chance(dist: Distribution, value: Tensor) -> Tensor:
            off, on = (validity.log_density(dist, code.expand(value.shape)) for code in self.codes)
            return (on - off).sigmoid()

        count = len(self.bootstrap) - 1
        chances = self.world._compute([Ask(self.target.variable.name, chance)], slice(count))[0][0]
        drawn = (
            self.target.select(chances).cpu().numpy()[np.arange(count) % len(chances)][:, self.rows]
        )
        return np.r_[drawn.mean(0, keepdims=True), drawn].clip(1e-9, 1 - 1e-9)

    def tilt(self, among: str | None) -> np.ndarray:
        """How much each unit counts in the population that is asked about."""
        if not (among is None or isinstance(among, str)) or among not in GROUPS:
            raise QueryError(f"`among` is one of {listing(GROUPS)} here.")
        e = self.propensity
        return {None: np.ones_like(e), "treated": e, "untreated": 1 - e, "overlap": e * (1 - e)}[
            among
        ]

    def weights(self, among: str | None) -> np.ndarray:
        return self.tilt(among) / np.where(self.t, self.propensity, 1 - self.propensity)

    def labelled(
        self, estimates: np.ndarray, name: str, *notes: str, **coords: Any
    ) -> xr.DataArray:
        """From the plain estimate followed by its draws."""
        attrs = {
            "treatment": self.treatment,
            "outcome": self.outcome,
            "scale": "difference",
            "estimate": estimates[0],
        }
        attrs |= {"note": note} if (note := " ".join(filter(None, [self.note, *notes]))) else {}
        return xr.DataArray(
            estimates[None, 1:],
            {"chain": [0], "draw": np.arange(len(estimates) - 1), **coords},
            ["chain", "draw", *coords],
            name,
            attrs,
        )
