"""The data of a fit as a plain observational study: two arms, covariates and a propensity."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from scipy import special
from torch import Tensor

from cfpp.checks.among import read_among
from cfpp.checks.bases import design
from cfpp.checks.complete_cases import CompleteCases, covariates_of
from cfpp.checks.logistic import logistic, refit_mechanism
from cfpp.checks.report import abduction_of
from cfpp.errors import QueryError
from cfpp.estimands.treatments import levels_of
from cfpp.fit import Fit
from cfpp.noise.families import Distribution
from cfpp.structure import validity
from cfpp.structure.causal_graph import graph_of, observed_in
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.plan import Output

EXTREME = 0.02  # a chance of either treatment under which a unit has next to no counterparts
TOLERATED = 0.02  # share of such units
_LEAST = 1e-9  # propensity, so that weights stay finite
_MAX_LOG_ODDS = -special.logit(_LEAST)


def _mechanism_is_propensity(abduction: Abduction, treatment: str) -> bool:
    """Whether the treatment is a unit's discrete site, whose causes are observed in every row."""
    program = abduction.program
    variable = program.target(treatment).variable
    if variable.kind != "sample" or not (variable.discrete and variable.per_unit):
        return False
    observed = observed_in(program, abduction.evidence)
    causes = program.ancestors([variable.name], cut=observed - {variable.name}) - {variable.name}
    return not any(
        program.variables[name].per_unit
        and (program.variables[name].kind == "sample" or name in observed)
        for name in causes - abduction.observed
    )


class Study(CompleteCases):
    """Two arms with their `covariates` and propensity.

    `confounded` is true if, in the model's graph, no adjustment identifies the effect.
    """

    def __init__(
        self,
        fit: Fit,
        treatment: str,
        outcome: str | None = None,
        values: Sequence[Any] | None = None,
        event: Any = None,
        among: Any = None,
    ) -> None:
        abduction = abduction_of(fit)
        covariates = covariates_of(abduction, treatment, outcome)
        self.has_mechanism = _mechanism_is_propensity(abduction, treatment)
        # A regression needs every covariate in every row. The mechanism alone does not.
        regresses = outcome is not None or not self.has_mechanism
        required = covariates if regresses else covariates[[]]
        world = fit.abduct()
        group = read_among(world, treatment, levels_of(world, treatment, values), among)
        super().__init__(fit, treatment, outcome, values, event, required, group)
        self.covariates = covariates[self.rows].reset_index(drop=True)
        self.confounded = False
        if outcome is None:
            return
        graph = graph_of(abduction.program, observed_in(abduction.program, abduction.evidence))
        self.confounded = not graph.identify(treatment, outcome).by_adjustment
        self.judge_selection([outcome], [treatment, *covariates])
        if self.confounded:
            self.notes.append(
                "In the model's own graph no adjustment removes the confounding, so this is biased."
            )
        if self.share_alone(self.propensity, 1 / (1 + len(self.t))) > 0.5:
            advice = self.advice_on_clusters or "See `checks.overlap`."
            raise QueryError(
                f"The covariates all but determine {treatment!r}, so most units have no "
                f"counterpart in the other arm. {advice}"
            )

    @cached_property
    def advice_on_clusters(self) -> str:
        """For a covariate of many classes, within each of which all rows have one treatment."""
        for name, column in self.covariates.select_dtypes("category").items():
            by_class = pd.Series(self.t).groupby(column, observed=True).nunique()
            if len(by_class) > 2 and (by_class == 1).all():
                return (
                    f"Each {name!r} has one treatment. If those were assigned whole, say so, with "
                    f"`cfpp.groups({name!r})` in the model or `cluster={name!r}` in the fit."
                )
        return ""

    @cached_property
    def design(self) -> np.ndarray:
        return design(self.covariates)

    @cached_property
    def _mechanism_log_odds(self) -> np.ndarray:
        """Posterior draws, over (draws, rows)."""

        def log_odds(dist: Distribution, value: Tensor) -> Tensor:
            off, on = (validity.log_density(dist, code.expand(value.shape)) for code in self.codes)
            return on - off

        ask, draws = Output(self.target.variable.name, log_odds), slice(len(self.bootstrap))
        drawn = self.target.select(self.world.state.compute([ask], draws)[0])
        return drawn.cpu().numpy()[:, self.rows].clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)

    @cached_property
    def propensity(self) -> np.ndarray:
        """Each row's chance of treatment, by the fitted mechanism or a logistic regression."""
        if self.has_mechanism:
            return special.expit(self._mechanism_log_odds).mean(0)
        return logistic(self.design, self.t, self.base_weights[None])[0].clip(_LEAST, 1 - _LEAST)

    @cached_property
    def refitted(self) -> np.ndarray:
        """The propensity, fitted to these rows under each row of `bootstrap`.

        A fitted propensity absorbs the chance imbalances of its own sample. Without the refit, the
        draws would vary as if it did not, which can be many times too much.
        """
        if not self.has_mechanism:
            return logistic(self.design, self.t, self.bootstrap).clip(_LEAST, 1 - _LEAST)
        # Posterior draws do not show how the propensity moves with parameters learned as points,
        # nor how it differs among the complete rows. The covariates stand in for those directions.
        extra = self.design if self.incomplete or self.abduction.params else self.design[:, :0]
        refitted = refit_mechanism(self._mechanism_log_odds, self.t, self.bootstrap, extra)
        return refitted.clip(_LEAST, 1 - _LEAST)

    def alone(self, propensity: np.ndarray, chance: float = EXTREME) -> np.ndarray:
        """The rows that have under this `chance` of an arm which their counterparts must be in."""
        lacks_treated = (propensity < chance) & (self.among.kind != "treated")
        return lacks_treated | ((propensity > 1 - chance) & (self.among.kind != "untreated"))

    def share_alone(
        self, propensity: np.ndarray, chance: float = EXTREME, trim: float = 0
    ) -> float:
        """The share of the units that are asked about, after trimming, that are `alone`."""
        kept = np.minimum(propensity, 1 - propensity) >= trim
        weights = self.base_weights * self.tilt(propensity) * kept
        return (
            float(np.average(self.alone(propensity, chance), weights=weights))
            if weights.any()
            else 0
        )

    def judge_overlap(self, trim: float = 0.0) -> None:
        """Note if too many of the units that are asked about have no counterpart to stand for."""
        share = self.share_alone(self.refitted[0], trim=trim)
        note = (
            f"{share:.0%} of these units have next to no counterpart in the other arm, so this "
            "may be biased and too narrow. `checks.ipw` with `among='overlap'` leaves them out."
        )
        if share > TOLERATED and self.among.kind != "overlap" and note not in self.notes:
            self.notes.append(note)

    def tilt(self, propensity: np.ndarray) -> np.ndarray:
        """How much each unit counts in the population that is asked about."""
        if self.among.kind == "treated":
            return propensity
        if self.among.kind == "untreated":
            return 1 - propensity
        if self.among.kind == "overlap":
            return propensity * (1 - propensity)
        return np.ones_like(propensity)

    def weights(self, propensity: np.ndarray) -> np.ndarray:
        """The weights that make each arm stand for the population that is asked about."""
        return self.tilt(propensity) / np.where(self.t, propensity, 1 - propensity)
