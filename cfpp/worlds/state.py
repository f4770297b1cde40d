"""A world without its labels: what estimands, checks and plots compute with."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import QueryError, listing
from cfpp.structure.variables import Program, Target
from cfpp.worlds import arrays
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.intervention import Intervention, set_outright
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.over_time.histories import as_long_table
from cfpp.worlds.plan import Output, Wanted
from cfpp.worlds.planning import AnyPlan, plan_for
from cfpp.worlds.population import Population
from cfpp.worlds.scoring import Scoring, own_scale, scored_part
from cfpp.worlds.soundness.factual_reads import check_readable


@dataclass(frozen=True, eq=False)
class WorldState:
    """An abduction and some interventions, which between them decide every value of a world.

    It is `world.state`. An estimand needs only `scores` and `population`; the other methods are
    cfpp's own, and may change between releases. Arrays have the draws of all chains on their first
    axis, and labels as their codes.
    """

    abduction: Abduction
    interventions: tuple[Intervention, ...] = ()
    grid: Mapping[str, Any] = field(default_factory=dict)  # the labels of each new dimension

    def scores(self, name: str, scoring: Scoring | None = None) -> TiledArray:
        """A variable as numbers to average, computed a tile of draws and units at a time.

        Parameters
        ----------
        name
            A variable that belongs to units.
        scoring
            How its values become numbers. By default, labels that are numbers count as those.

        Returns
        -------
        TiledArray
            Over draws and units. A cell that a mask leaves out is NaN.
        """
        return self.scores_together({name: scoring or own_scale(self.target(name))})[0]

    def population(self, **group: Any) -> Population:
        """The units to average over, with their weights and subgroups.

        Parameters
        ----------
        **group
            `among`, `by`, `weights`, `target` and `cluster`, as in `World.mean`.

        Returns
        -------
        Population
            It is the same for all the worlds of one abduction.
        """
        return Population(self.abduction, **group)

    @property
    def program(self) -> Program:
        return self.abduction.program

    @property
    def units(self) -> Units:
        return self.abduction.units

    @property
    def factual(self) -> "WorldState":
        return WorldState(self.abduction)

    def target(self, name: str) -> Target:
        return self.program.target(name)

    def with_abduction(self, **changes: Any) -> "WorldState":
        """The same interventions, with some fields of the abduction changed."""
        return replace(self, abduction=replace(self.abduction, **changes))

    def plan(self, outputs: Sequence[Output]) -> AnyPlan:
        return plan_for(self.abduction, self.interventions, outputs)

    def reached(self) -> set[str]:
        """The variables that the interventions may change."""
        return self.program.descendants(i.target.variable.name for i in self.interventions)

    def refuse_grid(self) -> None:
        if self.grid:
            raise QueryError(
                f"This needs a world with one value for each unit, but this one varies over "
                f"{listing(self.grid)}. Set a single value."
            )

    def _readable(self, name: str) -> Target:
        """A name's target, unless it is an argument that is out of date in this world."""
        target = self.target(name)
        if not target.variable.is_site:
            changed = set(self.program.variables) if self.abduction.simulated else self.reached()
            check_readable(self.program, target, changed, self.interventions)
        return target

    def _is_current(self, name: str) -> bool:
        try:
            self._readable(name)
        except QueryError:
            return False
        return name in self.abduction.known

    def compute(
        self, outputs: Sequence[Output], draws: slice | None = None, row: int | None = None
    ) -> list[Tensor]:
        """Outputs in memory: for some `draws` or all, and for one `row` or all."""
        return [a for a, _ in tiled_outputs.gather(self.plan(outputs), self.grid, draws, row)]

    def compute_or_defer(self, outputs: Sequence[Output]) -> list[Any]:
        """Tensors, or for the units' variables if they are large, Dask arrays."""
        variables, results = self.program.variables, dict[Output, Any]()
        if of_units := [output for output in outputs if variables[output.variable].per_unit]:
            arrays = tiled_outputs.of_plan(self.plan(of_units), self.grid)
            results |= zip(of_units, arrays, strict=True)
        if shared := [output for output in outputs if output not in results]:
            results |= zip(shared, self.compute(shared), strict=True)
        return [results[output] for output in outputs]

    def values(
        self, name: str, row: int | None = None, draws: slice | None = None, what: Wanted = "value"
    ) -> Tensor:
        """A variable over (draws, units, ...), in a world with no grid."""
        self.refuse_grid()
        target = self._readable(name)
        (values,) = self.compute([Output(target.variable.name, what)], draws, row)
        return tiled_outputs.select(target, values)

    def tiled(self, name: str) -> TiledArray:
        """A variable, in a world with no grid."""
        self.refuse_grid()
        return self.tiled_together([name])[0]

    def tiled_together(
        self, names: Sequence[str], wanted: Sequence[Wanted] | None = None
    ) -> list[TiledArray]:
        """The variables' values, or else what is `wanted` of each, from one run of the model."""
        targets = {name: self._readable(name) for name in names}
        wanted = wanted or ["value"] * len(names)
        return tiled_outputs.of_variables(self.plan, targets, self.grid, wanted)

    def to_average(self, names: Sequence[str], wanted: Sequence[Wanted]) -> list[TiledArray]:
        """As `tiled_together`, but NaN for a unit whose answer turns on what masked cells mean.

        They may be values that are given, which stay, or filler for missing ones, which would not.
        """
        kept = self.tiled_together(names, wanted)
        if not self.masked_on_the_way(names):
            return kept
        redrawn = self.with_abduction(masked_are_filler=True).tiled_together(names, wanted)
        return [a.map(_where_equal, b) for a, b in zip(kept, redrawn, strict=True)]

    def scores_together(self, scorings: Mapping[str, Scoring]) -> list[TiledArray]:
        """The `scores` of several variables, from one run of the model."""
        wanted = [scored_part(self.target(name).variable) for name in scorings]
        values = self.to_average(list(scorings), wanted)
        return [a.map(scoring) for a, scoring in zip(values, scorings.values(), strict=True)]

    def masked_on_the_way(self, outcomes: Collection[str]) -> list[str]:
        """The observed sites with a mask that lie between the intervention and an outcome."""
        abduction, fixed = self.abduction, set_outright(self.interventions)
        program = abduction.program
        masked = [name for name in abduction.evidence.values if program.variables[name].masked]
        if not masked:
            return []
        reached = self.reached() - fixed
        asked = {self.target(name).variable.name for name in outcomes} - fixed
        parents = (parent for name in asked for parent in program.variables[name].parents)
        between = reached & program.ancestors(parents, cut=fixed)
        return [name for name in masked if name in between]

    def has_masked_cells(self, name: str) -> bool:
        """Whether a scalar variable has observed cells that this world leaves out by a mask."""
        target = self.target(name)
        if not (target.variable.masked and target.variable.per_unit) or target.shape:
            return False
        (values,) = self.compute([Output(target.variable.name, "modelled")], slice(1))
        return bool(values.isnan().any())

    def labelled(
        self,
        names: Sequence[str],
        what: Wanted,
        row: int | None = None,
        scoring: Scoring | None = None,
    ) -> dict[str, xr.DataArray]:
        """Labelled arrays, with each variable on its own scale unless a `scoring` is given."""
        targets = {name: self._readable(name) for name in names}
        outputs = [Output(target.variable.name, what) for target in targets.values()]
        computed = self.compute_or_defer(outputs) if row is None else self.compute(outputs, row=row)
        plan, by_name = self.plan(outputs), {}
        for (name, target), output, values in zip(targets.items(), outputs, computed, strict=True):
            grid = {dim: self.grid[dim] for dim in plan.grid_of(output)}
            values = (scoring or own_scale(target)).of_array(part_of(target, values))
            by_name[name] = arrays.variable_array(self.abduction, target, values, name, grid, row)
        return by_name

    def table(self, draws: slice) -> pd.DataFrame:
        """Some draws, one after another, each with a row for every unit."""
        self.refuse_grid()
        program, evidence = self.program, self.abduction.evidence
        of_units = (v for v in program.variables.values() if v.per_unit and v.kind != "factor")
        chosen = [v for v in of_units if v.is_site or self._is_current(v.name)]
        if program.is_long:
            return as_long_table(
                self.abduction,
                dict(
                    zip(chosen, self.compute([Output(v.name) for v in chosen], draws), strict=True)
                ),
            )
        of_groups = (v for v in program.variables.values() if v.grouping)
        codes = {
            v: c
            for v in of_groups
            if (c := evidence.group_codes(program, v.grouping or "")) is not None
        }
        chosen += codes
        computed = self.compute([Output(v.name) for v in chosen], draws)
        parts = (
            arrays.columns(v.as_rows_see_it(), values[:, codes[v]] if v in codes else values)
            for v, values in zip(chosen, computed, strict=True)
        )
        return pd.DataFrame({name: column for part in parts for name, column in part.items()})


def _where_equal(a: Tensor, b: Tensor) -> Tensor:
    return torch.where(torch.isclose(a, b, rtol=1e-9, atol=0), a, torch.nan)


def part_of(target: Target, values: Any) -> Any:
    """A target's part of a tensor, or of a Dask array, which has its chains apart."""
    return tiled_outputs.select(target, values, 1 if isinstance(values, Tensor) else 2)
