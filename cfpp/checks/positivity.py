"""Whether an intervention takes units far from the data."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from torch import Tensor

from cfpp.canvas import axes, colour, text
from cfpp.checks.columns import design, observed_table
from cfpp.checks.propensity import EXTREME, TOLERATED
from cfpp.checks.report import Report, report
from cfpp.checks.study import logistic
from cfpp.errors import QueryError
from cfpp.estimands.caveats import beyond_data
from cfpp.noise.families import Distribution, unwrap
from cfpp.noise.scalar import law
from cfpp.program import validity
from cfpp.program.plan import Ask
from cfpp.program.settings import Setting
from cfpp.worlds.streams import gather
from cfpp.worlds.world import World

_FAR = 4.0  # standard deviations from what is usual for such a unit


def _unusual(world: World, setting: Setting, values: Tensor) -> np.ndarray:
    """The units whose set value is next to unheard of, given their causes."""
    facts, target = world._facts, setting.target
    v, mean = target.variable, values.mean(0)
    if v.kind == "sample" and not v.noise_problem and not v.shape:

        def rarity(dist: Distribution, _: Tensor) -> Tensor:
            value = v.to_model(values[0])
            if v.discrete and v.classes:
                return validity.log_density(dist, value).exp() < EXTREME
            own = law(unwrap(dist))
            return (own.score(value) < -_FAR) | ((own.below or own.score)(value) > _FAR)

        plan = world.factual._plan([Ask(v.name, rarity)])
        plan.whole_table = True
        if not facts.program.one_unit:
            return (gather(plan, draws=slice(20))[0][0].mean(0) > 0.5).cpu().numpy()
    if v.is_site or v.name not in facts.evidence.values or len(facts.units) < 30:
        return np.zeros(len(mean), dtype=bool)
    others = observed_table(
        facts, [k for k, own in facts.program.variables.items() if not own.is_site]
    )
    x, seen = (
        design(others.drop(columns=setting.name, errors="ignore")),
        target.select(facts.evidence.values[v.name]).cpu().numpy(),
    )
    if np.isin(seen, (0, 1)).all():
        p = logistic(x, seen, np.ones((1, len(seen))))[0]
        return np.where(mean.cpu().numpy() > 0.5, p, 1 - p) < EXTREME
    fitted = x @ (x.T @ seen) / len(seen)
    return np.abs(mean.cpu().numpy() - fitted) > _FAR * (seen - fitted).std()


def extrapolation(world: World) -> Report:
    """The units that a world's interventions take far from the data.

    A set value is `outside` if it is clearly beyond the range that was fitted, and `unusual` if a
    unit with such causes all but never has it. `attrs["units"]` lists the units that are either.
    """
    if not isinstance(world, World) or not world._settings:
        raise QueryError("Pass a world with an intervention, such as `fit.abduct().do(dose=10)`.")
    facts, rows, flagged = world._facts, {}, np.zeros(len(world._facts.units), dtype=bool)
    for setting in (
        s for s in world._settings if s.target.variable.per_unit and not s.target.shape
    ):
        values = world._values(setting.name, draws=slice(20))
        moved = (
            (values != world.factual._values(setting.name, draws=slice(20))).any(0).cpu().numpy()
        )
        outside, unusual = (
            beyond_data(facts, setting, values).any(0).cpu().numpy(),
            _unusual(world, setting, values) & moved,
        )
        rows[setting.name] = {"outside": outside.mean(), "unusual": unusual.mean()}
        flagged |= outside | unusual
    table, passed = pd.DataFrame.from_dict(rows, orient="index"), flagged.mean() <= TOLERATED
    where = f" ({facts.units.where(flagged)})" if flagged.any() else ""
    verdict = (
        f"For {flagged.mean():.1%} of units{where} the intervention "
        f"is an extrapolation, where only the model's form speaks."
    )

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

    found = report(
        table, passed, [verdict if flagged.any() else "Every unit stays within the data."], draw
    )
    found.attrs["units"] = facts.units.labels[flagged].tolist()
    return found
