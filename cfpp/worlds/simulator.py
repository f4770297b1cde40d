"""Running a world's model on made-up rows, whose arguments, parents and noise are supplied.

It is for questions that search over many versions of a unit, which then run as one table.
"""

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace

import pandas as pd
import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import QueryError, listing
from cfpp.runtime.tiles import TILE, Arrays, spans
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Program, Variable
from cfpp.worlds.abduction import Abduction, SuppliedNoise
from cfpp.worlds.intervention import Intervention, set_outright
from cfpp.worlds.plan import Output, Plan
from cfpp.worlds.replay import Replay
from cfpp.worlds.state import WorldState


def tile_size(program: Program) -> int:
    """The most draws times rows that should be run at once."""
    return max((TILE // 32 if program.has_large_basis else TILE) // program.width, 1)


def checked_causes(state: WorldState, outcome: str, question: str) -> set[str]:
    """The outcome and all that reaches it. It refuses a world that cannot run on made-up rows."""
    program = state.program
    state.refuse_grid()
    if state.abduction.recoupled:
        raise QueryError(
            f"`{question}` gives each site one noise, which a recoupled world does not. Ask before "
            "`recouple`, or choose another coupling with `SCM(model, noise=...)`."
        )
    for one in state.interventions:
        if not isinstance(one.value, Tensor) or one.of_unknown_origin:
            raise QueryError(
                f"`{question}` needs a world in which any variable that is set has one value for "
                f"all units, and {one.name!r} does not. Ask in `world.factual`."
            )
    name = program.target(outcome).variable.name
    causes = program.ancestors([name], cut=set_outright(state.interventions))
    if not program.rows.can_split(causes):
        raise QueryError(
            f"`{question}` runs the model on versions of one unit at a time, and this model must "
            "see its whole table. Put its rows in `with cfpp.units():`, let no row read another, "
            "and take no value out of torch, as `int(group.max())` does."
        )
    if masked := sorted(name for name in causes if program.variables[name].masked):
        raise QueryError(
            f"A mask leaves some units with no mechanism for {listing(masked)}. For "
            f"`{question}`, leave the missing cells empty instead."
        )
    return causes


def thinned(abduction: Abduction, most: int) -> Tensor:
    """The positions of up to about `most` draws, evenly spaced within each chain."""
    count = min(max(most // abduction.chains, 1), abduction.draws)
    within = torch.arange(count) * abduction.draws // count
    return (torch.arange(abduction.chains)[:, None] * abduction.draws + within).flatten()


def input_key(v: Variable) -> Hashable:
    """The key under which an argument's value is supplied, or a sample site's noise."""
    return v.name if v.is_given else SuppliedNoise(v.name)


def inputs_of(state: WorldState, variables: Sequence[Variable], row: int | None = None) -> Arrays:
    """The factual inputs of these variables, for one `row` or all, as a `Simulator` takes them."""
    outputs = [Output(v.name, "value" if v.is_given else "noise") for v in variables]
    arrays = state.factual.compute(outputs, row=row)
    return dict(zip(map(input_key, variables), arrays, strict=True))


def _shared_draws(state: WorldState, draws: Tensor) -> dict[str, Tensor]:
    """With those that the world takes from their prior, so that they stay the same."""
    abduction, variables = state.abduction, state.program.variables
    sites = (k for k, v in variables.items() if v.kind == "sample" and not v.per_unit)
    outputs = [Output(name) for name in sites if name not in abduction.complete]
    drawn = state.factual.compute(outputs) if outputs else []
    shared = {**abduction.shared, **{o.variable: a for o, a in zip(outputs, drawn, strict=True)}}
    return {name: array if len(array) == 1 else array[draws] for name, array in shared.items()}


class Simulator:
    """Gives some outputs for a fixed number of made-up rows, in some of a world's draws."""

    def __init__(
        self,
        state: WorldState,
        draws: Tensor,
        rows: int,
        outputs: Sequence[Output],
        *,
        sites: Collection[str] = (),
        actions: Sequence[Intervention] = (),
        imputes: bool = False,
        calls: int = 1,
    ) -> None:
        """The values of the `sites` will be supplied, and so will those of the `actions`.

        If it `imputes`, a covariate's cells may be NaN. Each draw will be run in so many `calls`.
        """
        program, abduction = state.program, state.abduction
        values = {}
        for name, v in program.variables.items():
            cells = abduction.evidence.values.get(name)
            if v.per_unit and (name in sites or v.hints.imputation):
                is_open = imputes and v.hints.imputation
                values[name] = (
                    torch.full((rows, *v.shape), torch.nan) if is_open else v.filler(rows)
                )
            elif cells is not None and not v.per_unit:
                values[name] = cells
            elif cells is not None and not v.is_site:
                values[name] = cells[:1].expand(rows, *v.shape)
        made_up = Abduction(
            program,
            Evidence(Units(pd.RangeIndex(rows), single=True), values, {}),
            1,
            len(draws),
            abduction.seed,
            abduction.params,
            _shared_draws(state, draws),
            simulated=True,
        )
        self.draws, self.rows, self._program = len(draws), rows, program
        plan = Plan(made_up, [*state.interventions, *actions], outputs)
        self._replay = Replay(plan, len(draws) * rows * calls, max(tile_size(program) // rows, 1))

    def spans(self) -> Iterator[slice]:
        """Runs of its draws that each make a tile."""
        return spans(slice(0, self.draws), self.rows, tile_size(self._program))

    def __call__(self, draws: slice, supplied: Arrays) -> list[Tensor]:
        """Arrays over (draws, rows, ...), from those over (draws or 1, rows or 1, ...).

        Their keys are variables' names, `SuppliedNoise`, or the `actions`.
        """
        tile = self._replay.inputs(draws, slice(0, self.rows), {})
        return self._replay.of_tile(replace(tile, unit={**tile.unit, **supplied}))
