"""Other units than the fitted ones, and units with fresh noise."""

from dataclasses import replace

from torch import Tensor

from cfpp.inference.selection import selection_chances
from cfpp.runtime.tiles import cut
from cfpp.structure.evidence import Evidence
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.lazy.tiled_outputs import gather
from cfpp.worlds.plan import Output, Plan
from cfpp.worlds.soundness.factual_reads import check_reached


def _selection_weights(abduction: Abduction) -> TiledArray:
    """In proportion to the number of units that it takes to select one like each row."""
    variables = abduction.program.variables
    names = [k for k, v in variables.items() if v.kind == "sample" and not v.per_unit]
    undrawn = [Output(name) for name in names if name not in abduction.stored]
    from_prior = gather(Plan(abduction, (), undrawn)) if undrawn else []
    shared = {output.variable: a for output, (a, _) in zip(undrawn, from_prior, strict=True)}
    given = abduction.shared_draws._replace(shared={**abduction.shared, **shared})
    logs, kind = selection_chances(abduction.program, abduction.evidence, given)
    weights = (logs.amin(1, keepdim=True) - logs).exp()

    def read(draws: slice, rows: slice) -> Tensor:
        return cut(weights, draws)[:, kind[rows]]

    return TiledArray("", read, by_row=True)


def simulated(abduction: Abduction) -> Abduction:
    """The same units, in which every site but the shared draws is made from fresh noise."""
    variables = abduction.program.variables
    drawn = [k for k, v in variables.items() if v.kind == "sample" and k not in abduction.shared]
    check_reached(abduction.program, abduction.program.descendants(drawn))
    abduction = replace(abduction, simulated=True)
    if not abduction.evidence.design.selected:
        return abduction
    return replace(abduction, selection_weights=_selection_weights(abduction))


def for_other_units(abduction: Abduction, evidence: Evidence) -> Abduction:
    """What is shared in an abduction, with other units, of which nothing is inferred yet."""
    variables, pooled = abduction.program.variables, abduction.program.rows.pooled
    seen = {k: a[None] for k, a in abduction.evidence.values.items() if not variables[k].per_unit}
    shared = {k: a for k, a in {**seen, **abduction.shared}.items() if k not in pooled}
    return replace(
        abduction,
        evidence=evidence,
        shared=shared,
        hidden=None,
        routes=None,
        fitted=abduction.reference_table,
        fitted_units=False,
    )
