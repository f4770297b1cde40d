"""The data of a fit as a plain observational study: two arms, covariates and a propensity."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from scipy import special
from torch import Tensor

from cfpp.checks.bases import design
from cfpp.checks.complete_cases import CompleteCases, covariates_of
from cfpp.checks.logistic import logistic, refit_mechanism
from cfpp.checks.report import abduction_of
from cfpp.errors import QueryError, listing
from cfpp.fit import Fit
from cfpp.noise.families import Distribution
from cfpp.structure import validity
from cfpp.structure.causal_graph import graph_of, observed_in
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.plan import Output

GROUPS = (None, "treated", "untreated", "overlap")
EXTREME = 0.02  # a chance of either treatment under which a unit has next to no counterparts
TOLERATED = 0.02  # share of such units
_LEAST = 1e-9  # propensity, so that weights stay finite
_MAX_LOG_ODDS = -special.logit(_LEAST)


def _mechanism_is_propensity(abduction: Abduction, treatment: str) -> bool:
    """Whether the treatment is a discrete site whose causes are all observed in every row."""
    program = abduction.program
    variable = program.target(treatment).variable
    if variable.kind != "sample" or not variable.discrete:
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
    ) -> None:
        abduction = abduction_of(fit)
        covariates = covariates_of(abduction, treatment, outcome)
        self.has_mechanism = _mechanism_is_propensity(abduction, treatment)
        # A regression needs every covariate in every row. The mechanism alone does not.
        regresses = outcome is not None or not self.has_mechanism
        required = covariates if regresses else covariates[[]]
        super().__init__(fit, treatment, outcome, values, event, required)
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
        if (np.abs(special.logit(self.propensity)) > np.log(len(self.t))).mean() > 0.5:
            raise QueryError(
                f"The covariates all but determine {treatment!r}, so most units have no "
                "counterpart in the other arm. See `checks.overlap`."
            )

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
        return logistic(self.design, self.t, np.ones((1, len(self.t))))[0].clip(_LEAST, 1 - _LEAST)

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

    def judge_overlap(self, among: str | None, trim: float = 0.0) -> None:
        """Note if too many of the units that are asked about have no counterpart to stand for."""
        propensity = self.refitted[0]
        counts = tilt(among, propensity) * (np.minimum(propensity, 1 - propensity) >= trim)
        if among == "overlap" or not counts.any():
            return
        alone = np.zeros(len(propensity), dtype=bool)
        if among != "treated":
            alone |= propensity < EXTREME
        if among != "untreated":
            alone |= propensity > 1 - EXTREME
        share = np.average(alone, weights=counts)
        if share > TOLERATED:
            self.notes.append(
                f"{share:.0%} of these units have next to no counterpart in the other arm, so this "
                "may be biased and too narrow. `checks.ipw` with `among='overlap'` leaves them out."
            )

    def weights(self, among: str | None, propensity: np.ndarray) -> np.ndarray:
        """The weights that make each arm stand for the population that is asked about."""
        return tilt(among, propensity) / np.where(self.t, propensity, 1 - propensity)


def tilt(among: str | None, propensity: np.ndarray) -> np.ndarray:
    """How much each unit counts in the population that is asked about."""
    if not (among is None or isinstance(among, str)) or among not in GROUPS:
        raise QueryError(f"`among` is one of {listing(GROUPS)} here.")
    if among == "treated":
        return propensity
    if among == "untreated":
        return 1 - propensity
    if among == "overlap":
        return propensity * (1 - propensity)
    return np.ones_like(propensity)
