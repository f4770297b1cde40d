"""Whether an effect is the same in the fitted units as in units that the model makes up."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from cfpp.checks.replicates import predictive_p_value
from cfpp.checks.report import LEVEL, Report, abduction_of, alarms, report, too_few_rows
from cfpp.errors import QueryError, listing, rounded
from cfpp.estimands.effects import effect
from cfpp.estimands.summary import flattened
from cfpp.fit import Fit
from cfpp.plots.style import axes, colour, text


def _names_variables(option: Any) -> bool:
    """Whether an option of `effect` names variables, so that it means the same for other units."""
    if isinstance(option, list | tuple):
        return all(isinstance(part, str) for part in option)
    return option is None or isinstance(option, str | dict)


def simulated_effect(
    fit: Fit,
    treatment: str,
    outcome: str,
    values: Sequence[Any] | None = None,
    *,
    level: float = LEVEL,
    **options: Any,
) -> Report:
    """Compare the average effect in the fitted units with that in replicates of them.

    The fitted units keep their own noise, and the replicates have the same arguments and fresh
    noise. If the model is right, the two averages differ only by chance. If they differ by more,
    the model misfits in a way that matters to this effect.

    Parameters
    ----------
    fit, treatment, outcome, values, **options
        The fit, and the effect as in `cfpp.effect`, but without `target`.
    level
        The chance of a false alarm, over all the subgroups.

    Returns
    -------
    Report
        The `abducted` and the `simulated` effect, and a `p_value`, for each subgroup.

    Raises
    ------
    cfpp.errors.QueryError
        If the fit is to a long table, or `effect` refuses the question.

    Examples
    --------
    >>> cfpp.checks.simulated_effect(fit, "t", "y").passed
    True
    """
    abduction = abduction_of(fit)
    if "target" in options:
        raise QueryError("This check compares just the fitted units, so it takes no `target`.")
    names, abducted = flattened(
        effect(fit.abduct(), treatment, outcome, values, target="sample", **options)
    )
    others, simulated = flattened(
        effect(fit._replicates(), treatment, outcome, values, target="sample", **options)
    )
    if names != others:
        raise QueryError(
            "The replicates fall into other subgroups. Give `by` the edges of its bins."
        )
    abducted, simulated = (draws.reshape(-1, len(names)).T for draws in (abducted, simulated))
    simulated = np.where(np.isclose(abducted, simulated, rtol=1e-9, atol=0), abducted, simulated)
    table = pd.DataFrame(
        {
            "abducted": np.nanmean(abducted, 1),
            "simulated": np.nanmean(simulated, 1),
            "p_value": list(map(predictive_p_value, abducted, simulated)),
        },
        names,
    )
    worst = int(table["p_value"].fillna(1).argmin())
    who = "selected" if abduction.is_selected else "fitted"
    both = (
        f"{rounded(table['abducted'].iloc[worst])} in the {who} units, and "
        f"{rounded(table['simulated'].iloc[worst])} in simulated ones"
    )
    if len(names) > 1:
        both += f" (for {names[worst]}, where they differ most)"
    failed = table.index[alarms(table["p_value"], level)]
    passed: bool | None
    if len(failed) and not all(
        _names_variables(options.get(k)) for k in ("among", "by", "weights")
    ):
        passed = None
        verdict = (
            f"The effect is {both}. The group is an array, and may follow the units' own noise."
        )
    elif len(failed):
        where = f". They differ for {listing(failed)}" if len(failed) > 1 else ""
        passed = False
        verdict = (
            f"The effect is {both}{where}. Under a model that fits they would agree, so look at "
            "the noise and the predictive checks of the outcome and of its causes."
        )
    elif shortage := too_few_rows(len(abduction.units), "the effect in simulated units"):
        passed, verdict = None, shortage
    else:
        passed, verdict = True, f"The effect is {both}, which agree."

    def draw(ax: Axes | None) -> Axes:
        ax = axes(ax)
        pair = [draws[worst][np.isfinite(draws[worst])] for draws in (abducted, simulated)]
        edges = np.histogram_bin_edges(np.concatenate(pair), 30)
        for i, (label, draws) in enumerate(
            zip(("fitted units", "simulated units"), pair, strict=True)
        ):
            ax.hist(draws, edges.tolist(), color=colour(i), alpha=0.6, label=label)
        ax.set(xlabel=text(names[worst]), ylabel="draws")
        ax.legend(frameon=False)
        return ax

    return report(table, passed, [verdict], draw)
