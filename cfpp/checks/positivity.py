"""Whether an intervention takes units far from the data."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from torch import Tensor

from cfpp.checks.among import Among
from cfpp.checks.bases import design, residual
from cfpp.checks.columns import observed_table
from cfpp.checks.logistic import logistic
from cfpp.checks.report import MIN_ROWS, Report, report
from cfpp.checks.study import EXTREME, TOLERATED
from cfpp.errors import QueryError, listing
from cfpp.noise.families import Distribution, unwrap
from cfpp.noise.scalar import law
from cfpp.plots.style import axes, colour, text
from cfpp.structure import validity
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.lazy.tiled_outputs import gather
from cfpp.worlds.plan import Output
from cfpp.worlds.soundness.assumptions import beyond_data, fitted_values
from cfpp.worlds.world import World

_FAR = 4.0  # standard deviations from what is usual for such a unit


def _unusual(world: World, intervention: Intervention, values: Tensor) -> np.ndarray | None:
    """The units whose set value is next to unheard of given their causes, if that can be told."""
    abduction, target = world.state.abduction, intervention.target
    v, mean = target.variable, values.mean(0)
    if v.kind == "sample" and not v.noise_problem and not v.shape:

        def rarity(dist: Distribution, _: Tensor) -> Tensor:
            value = v.to_model(values[0])
            if v.discrete and v.classes:
                return validity.log_density(dist, value).exp() < EXTREME
            marginal = law(unwrap(dist))
            return (marginal.score(value) < -_FAR) | (
                (marginal.below or marginal.score)(value) > _FAR
            )

        plan = world.factual.state.plan([Output(v.name, rarity)])
        plan.whole_table = True
        if not abduction.program.rows.one_unit:
            return (gather(plan, draws=slice(20))[0][0].mean(0) > 0.5).cpu().numpy()
    if v.is_site or v.name not in abduction.evidence.values or len(abduction.units) < 30:
        return None
    program = abduction.program
    covariates = [
        name
        for name, other in program.variables.items()
        if not (other.is_site or other.argument in program.spec.groups)
    ]
    others = observed_table(abduction, covariates).drop(columns=intervention.name, errors="ignore")
    x, seen = design(others), target.select(abduction.evidence.values[v.name]).cpu().numpy()
    if np.isin(seen, (0, 1)).all() or target.labels or v.lookups:
        set_to, chance = mean.round().cpu().numpy(), np.zeros(len(seen))
        for level in np.unique(set_to):
            fitted = logistic(x, 1.0 * (seen == level), np.ones((1, len(seen))))[0]
            chance = np.where(set_to == level, fitted, chance)
        return chance < EXTREME / max(len(np.unique(seen)) - 1, 1)
    residuals = residual(seen, x)
    return np.abs(mean.cpu().numpy() - seen + residuals) > _FAR * residuals.std()


def _has_range(world: World, intervention: Intervention) -> bool:
    """Whether the model was fitted to enough values of this variable to give it a range."""
    data = fitted_values(world.state.abduction, intervention)
    return data is not None and int(data.isfinite().sum()) >= MIN_ROWS


def _weights_among(world: World, among: Any) -> np.ndarray:
    """What each unit counts for. An `Among` gives the weights outright, but for the table's own."""
    given = {"weights": among.weights} if isinstance(among, Among) else {"among": among}
    population = world.state.population(target="sample", **given)
    weights = population.typical_weights().mean(0).cpu().numpy()
    if not weights.any():
        raise QueryError("The group is empty. Check `among`.")
    return weights


def extrapolation(world: World, *, among: Any = None) -> Report:
    """The units that a world's interventions take far from the data.

    A set value is `outside` if it is clearly beyond the range that was fitted, and `unusual` if a
    unit with such causes all but never has it.

    Parameters
    ----------
    world
        A world with an intervention.
    among
        The units to judge, as in `World.mean`.

    Returns
    -------
    Report
        The share of units of each kind, for each variable that is set, or NaN where it cannot be
        told. `attrs["units"]` lists the units that are either. `passed` is None if there is no
        sign of extrapolation, but some intervention could not be judged.

    Raises
    ------
    cfpp.errors.QueryError
        If the world has no intervention, or the group is empty.

    Examples
    --------
    >>> cfpp.checks.extrapolation(world.do(m=50)).passed
    False
    """
    if not isinstance(world, World) or not world.state.interventions:
        raise QueryError("Pass a world with an intervention, such as `fit.abduct().do(dose=10)`.")
    abduction, rows = world.state.abduction, {}
    flagged = np.zeros(len(world.state.units), dtype=bool)
    weights, unjudged = _weights_among(world, among), []

    def share(of_units: np.ndarray) -> float:
        return float(np.average(of_units, weights=weights))

    for intervention in world.state.interventions:
        if not intervention.target.variable.per_unit or intervention.target.shape:
            unjudged.append(intervention.name)
            continue
        values = world.state.values(intervention.name, draws=slice(20))
        factual = world.factual.state.values(intervention.name, draws=slice(20))
        outside = beyond_data(abduction, intervention, values).any(0).cpu().numpy()
        unusual, has_range = _unusual(world, intervention, values), _has_range(world, intervention)
        shares = {"outside": share(outside) if has_range or outside.any() else np.nan}
        flagged |= outside
        if unusual is not None:
            unusual = unusual & (values != factual).any(0).cpu().numpy()
            shares["unusual"] = share(unusual)
            flagged |= unusual
        levels = abduction.levels(intervention.target)
        two_arms = levels is not None and len(levels) == 2  # both are within any range
        if not has_range or (two_arms and unusual is None):
            unjudged.append(intervention.name)
        rows[intervention.name] = shares
    table = pd.DataFrame.from_dict(rows, orient="index").reindex(columns=["outside", "unusual"])
    notes, flagged = [], flagged & (weights > 0)
    if flagged.any():
        notes.append(
            f"For {share(flagged):.1%} of units ({abduction.units.where(flagged)}) the "
            "intervention is an extrapolation, where only the model's form speaks."
        )
    if unjudged:
        notes.append(
            f"The setting of {listing(unjudged)} could not be judged against the data. That takes "
            "one number for each unit, and a fit to enough rows that have it."
        )
    passed: bool | None = bool(share(flagged) <= TOLERATED)
    if passed and unjudged:
        passed = None

    def draw(ax: Axes | None) -> Axes:
        ax = axes(ax, 1.6 + 0.5 * len(table))
        for i, kind in enumerate(table):
            ax.barh(
                np.arange(len(table)) + 0.4 * i - 0.2, table[kind], 0.4, color=colour(i), label=kind
            )
        ax.set_yticks(range(len(table)), map(text, table.index))
        ax.set(xlabel="share of units", xlim=(0, 1))
        ax.legend(frameon=False)
        return ax

    result = report(table, passed, notes or ["Every unit stays within the data."], draw)
    result.attrs["units"] = abduction.units.labels[flagged].tolist()
    return result
