"""The effect of a treatment, from an instrument that moves it."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from cfpp.checks.among import read_among
from cfpp.checks.bases import design, residual
from cfpp.checks.columns import amounts, observed_table
from cfpp.checks.complete_cases import CompleteCases
from cfpp.checks.report import abduction_of
from cfpp.errors import QueryError
from cfpp.estimands.treatments import levels_of, names_in
from cfpp.fit import Fit
from cfpp.structure.causal_graph import graph_of, observed_in
from cfpp.worlds.abduction import Abduction

WEAK = 10  # first-stage F statistic


def _given_table(abduction: Abduction, given: Sequence[str]) -> pd.DataFrame:
    """The columns of these names, each of which is a variable or one column of it."""
    columns = dict[str, pd.Series]()
    for name in given:
        target = abduction.program.target(name)
        table = observed_table(abduction, [target.variable.name])
        if table.empty:
            raise QueryError(f"{name!r} cannot be given, as it is not a column of the data.")
        columns |= dict((table if target.column is None else table[[name]]).items())
    return pd.DataFrame(columns, index=pd.RangeIndex(len(abduction.units)))


def wald(
    fit: Fit,
    treatment: str,
    outcome: str,
    instrument: str,
    given: Sequence[str] = (),
    *,
    values: Sequence[Any] | None = None,
    event: Any = None,
    among: Any = None,
) -> xr.DataArray:
    """An instrument's effect on the outcome over its effect on the treatment.

    Parameters
    ----------
    fit, treatment, outcome, event
        The fit, and the effect as in `cfpp.effect`. It is the effect of one unit of the treatment.
    instrument, values
        The instrument, and the two of its values to compare, unless it is 0/1.
    given
        Variables to adjust for, linearly.
    among
        A mask or a dict, as in `cfpp.effect`, that the instrument does not affect.

    Returns
    -------
    xarray.DataArray
        As for `ipw`. `attrs["strength"]` is the first stage's robust F statistic. Under 10 the
        instrument is weak, and the summary says so.

    Raises
    ------
    cfpp.errors.QueryError
        If the instrument does not vary apart from what is given, or something given comes after it.

    Notes
    -----
    It assumes that the instrument is as good as random, and affects the outcome only through the
    treatment.

    Examples
    --------
    >>> by_instrument = cfpp.checks.wald(fit, "y", "cured", instrument="t", given=["age"])
    >>> bool(by_instrument.attrs["strength"] > 10)
    True
    """
    abduction, given = abduction_of(fit), names_in(given)
    program = abduction.program
    ends = (program.target(name) for name in (treatment, outcome))
    after = program.descendants(end.variable.name for end in ends if end.column is None)
    for name in given:
        if name in (instrument, treatment, outcome) or program.target(name).variable.name in after:
            raise QueryError(
                f"{name!r} cannot be given: it must come before the treatment and the instrument."
            )
    covariates, taken = _given_table(abduction, given), amounts(abduction, treatment)
    required = covariates.assign(**{treatment: taken})
    world = fit.abduct()
    group = read_among(world, instrument, levels_of(world, instrument, values), among)
    if group.kind:
        raise QueryError(
            f"A Wald ratio is about those whom its instrument moves, not the {group.kind}."
        )
    cases = CompleteCases(fit, instrument, outcome, values, event, required, group)
    cases.judge_selection([treatment, outcome], [instrument, *covariates])

    x = design(covariates[cases.rows])
    columns = cases.t.astype(float), taken[cases.rows], cases.y
    z, t, y = (residual(column, x, cases.sample.weights) for column in columns)
    if min(z @ z, t @ t / max(taken[cases.rows].var(), 1e-300)) < 1e-9:
        raise QueryError(
            f"{instrument!r} or {treatment!r} does not vary apart from what is given, so there is "
            "no ratio to take."
        )
    weighted = z * cases.base_weights
    errors = cases.sample.by_cluster(weighted * (t - weighted @ t / (weighted @ z) * z))
    strength = (weighted @ t) ** 2 / max(np.sum(errors**2), 1e-300)
    if strength < WEAK:
        cases.notes.append(
            f"The instrument is weak (F = {strength:.1f}), so this interval cannot be trusted."
        )
    graph = graph_of(program, observed_in(program, abduction.evidence))
    invalid = set(graph.nodes) - set(graph.instruments(treatment, outcome, given))
    if instrument in invalid and program.target(treatment).variable.is_site:
        cases.notes.append(
            f"The model's own graph does not make {instrument!r} an instrument with what is given, "
            "so this may be biased. See `fit.graph().conditional_instruments`."
        )
    ratios = (cases.bootstrap @ (z * y)) / (cases.bootstrap @ (z * t))
    return cases.labelled(ratios, "wald").assign_attrs(treatment=treatment, strength=strength)
