"""A population of units under an intervention, with the noise that abduction gave them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import torch
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, counted, listing
from cfpp.worlds import arrays
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.do_arguments import intervene, recouple
from cfpp.worlds.intervention import Intervention
from cfpp.worlds.lazy import tiled_outputs
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.over_time.histories import of_histories
from cfpp.worlds.plan import Output
from cfpp.worlds.population import Population
from cfpp.worlds.results import finish
from cfpp.worlds.scoring import Scoring, mean_scoring
from cfpp.worlds.selection import before_selection
from cfpp.worlds.state import WorldState, part_of


class World:
    """What the variables are, or would have been, for a set of units.

    Get one from `abduct` or `simulate`, and others from `do`. A world is immutable and lazy: it
    computes a variable when asked, and only what the intervention has changed of it.

    Attributes
    ----------
    state : cfpp.estimands.WorldState
        The same world as tensors, for writing an estimand.
    """

    def __init__(
        self,
        abduction: Abduction,
        interventions: Sequence[Intervention] = (),
        grid: Mapping[str, Any] | None = None,
    ) -> None:
        if abduction.evidence.timeline:
            abduction = of_histories(abduction)
        self.state = WorldState(abduction, tuple(interventions), dict(grid or {}))

    def _with(self, **changes: Any) -> "World":
        """The same interventions, with some fields of the abduction changed."""
        state = self.state.with_abduction(**changes)
        return World(state.abduction, state.interventions, state.grid)

    def population_world(self, target: str = "population") -> "World":
        """The world whose units an average is taken over, for writing an estimand.

        Parameters
        ----------
        target
            As in `mean`.

        Returns
        -------
        World
            This world, unless its units were declared `selected` and the target is the population.
            It is then one of simulated units that stand in for those before selection.
        """
        abduction = self.state.abduction
        if not abduction.is_selected or target != "population" or len(abduction.units) == 1:
            return self
        state = before_selection(self.state)
        return World(state.abduction, state.interventions, state.grid)

    @property
    def seed(self) -> int:
        """The seed of this world's noise."""
        return self.state.abduction.seed

    @property
    def names(self) -> list[str]:
        """The variables: the model's arguments, then its sites."""
        return [k for k, v in self.state.program.variables.items() if v.kind != "factor"]

    @property
    def routes(self) -> pd.DataFrame:
        """For each unit, how its unknowns were drawn, and for a sampler how well that went."""
        routes = self.state.abduction.routes
        return (
            pd.DataFrame({"route": "simulated"}, index=self.state.units.index)
            if routes is None
            else routes.copy()
        )

    @property
    def diagnostics(self) -> Any:
        """Those of the NUTS or SVI run behind this world, if any. See `Fit.diagnostics`."""
        return self.state.abduction.diagnostics

    @property
    def factual(self) -> "World":
        """The same units, with no intervention."""
        return World(self.state.abduction)

    def do(self, values: Mapping[str, Any] | None = None, /, **named: Any) -> "World":
        """The world in which some variables are set, and all noise stays as it is.

        A value is one of:

        - a constant or a label;
        - one value for each unit (a Series is aligned by its index);
        - a DataArray from a world of the same units, for nested counterfactuals;
        - a DataArray with a new dimension, such as a grid of doses, which the results keep;
        - a Pyro distribution, drawn for each unit with noise that all worlds share;
        - a rule: a function of the variables so far, such as `lambda v: v["dose"] + 1`. `v` holds
          tensors with units on the first axis, and the variable's own name is its natural value.

        Calls chain, and the later value wins.

        For a long table, a constant holds in every period. An array over time, or a dict of values
        by time, leaves alone the periods that it lacks or in which it is NaN. A rule is followed
        in each period, and also has `v.lag(name, steps, initial=...)` and `v.time`.

        Parameters
        ----------
        values
            The value of each variable, by its name. Use it for a name that is no Python identifier.
        **named
            The same, as keywords.

        Returns
        -------
        World
            The same units under the intervention. Nothing is computed until a variable is read.

        Raises
        ------
        cfpp.errors.UnknownNameError
            If the model has no such variable.
        cfpp.errors.QueryError
            If a variable cannot take its value, or if a column that follows from it would be left
            as it was.

        Notes
        -----
        A unit's own answer rests on the coupling: a unit is taken to keep its noise in every world,
        which no data can test.

        Examples
        --------
        >>> treated = world.do(t=1)
        >>> treated["y"].dims
        ('chain', 'draw', 'unit')
        >>> older_treated = world.do(t=lambda v: v["age"] > 0)
        """
        values = {**(values or {}), **named}
        return World(
            self.state.abduction,
            *intervene(self.state.abduction, self.state.interventions, self.state.grid, values),
        )

    def unit(self, label: Any, name: str) -> xr.DataArray:
        """One unit's variable, without computing the other units.

        Parameters
        ----------
        label
            The unit's label in the table's index.
        name
            The variable: a site or an argument of the model, or the column that it reads.

        Returns
        -------
        xarray.DataArray
            Over `(chain, draw, ...)`. It equals `world[name].sel(unit=label)`.

        Raises
        ------
        cfpp.errors.CfppError
            If there is no such unit or variable.

        Examples
        --------
        >>> world.do(t=1).unit(7, "y").dims
        ('chain', 'draw')
        """
        return self._answer(name, self.state.units.position(label))

    def __getitem__(self, name: str) -> xr.DataArray:
        """A variable in this world, for every unit and draw.

        Parameters
        ----------
        name
            The variable: a site or an argument of the model, or the column that it reads.

        Returns
        -------
        xarray.DataArray
            Over `(chain, draw, unit, ...)`, and for a long table over `time` too. A shared variable
            has no `unit`. Above 1 GiB, or if the world was made with `chunks=`, it is a lazy Dask
            array.

        Raises
        ------
        cfpp.errors.UnknownNameError
            If the model has no such variable.
        cfpp.errors.NoiseError
            If the intervention reaches a site whose noise is not known.

        Examples
        --------
        >>> world["y"].shape
        (4, 100, 400)
        """
        return self._answer(name)

    def __contains__(self, name: object) -> bool:
        return name in self.state.program.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def natural(self, name: str) -> xr.DataArray:
        """What a variable's own mechanism gives in this world, even if the variable is set.

        Parameters
        ----------
        name
            The variable: a site or an argument of the model, or the column that it reads.

        Returns
        -------
        xarray.DataArray
            Laid out as `world[name]` is.

        Raises
        ------
        cfpp.errors.UnknownNameError
            If the model has no such variable.

        Examples
        --------
        >>> bool((world.do(t=1).natural("t") == world["t"]).all())
        True
        """
        array = self.state.labelled([name], "natural")[name]
        variable = self.state.target(name).variable
        others = [s for s in self.state.interventions if s.target.variable is not variable]
        return World(self.state.abduction, others, self.state.grid)._finished(array, [name])

    def noise(self, name: str) -> xr.DataArray:
        """A site's noise, which is standard normal under the model and the same in all worlds.

        For a Normal site it is the standardised residual. Where the value leaves it open, as for
        a count, each draw holds one draw of it given the value.

        Parameters
        ----------
        name
            A `pyro.sample` site.

        Returns
        -------
        xarray.DataArray
            Over `(chain, draw, unit, ...)`.

        Raises
        ------
        cfpp.errors.QueryError
            If the variable is an argument or a deterministic site, which has no noise.

        Examples
        --------
        >>> round(float(world.noise("y").std()))
        1
        """
        target = self.state.target(name)
        v = target.variable
        if v.kind != "sample":
            raise QueryError(f"{name!r} has no noise: only a `pyro.sample` site has.")
        (values,) = self.factual.state.compute_or_defer([Output(v.name, "noise")])
        if v.noise_shape == v.shape:
            dims, values = target.dims, part_of(target, values)
        else:
            axes = len(v.noise_shape)
            dims = v.dims[:axes]
            if v.noise_shape != v.shape[:axes]:  # the last axis is the noise's own
                dims = (*v.dims[: axes - 1], f"{v.name}_noise")
        coords = {"time": self.state.program.coords["time"]} if v.over_time else {}
        dims = (("unit",) if v.per_unit else ()) + dims
        return arrays.labelled(self.state.abduction, values, name, dims, coords)

    def to_dataset(self, names: str | Iterable[str] | None = None) -> xr.Dataset:
        """Several variables, computed together.

        Parameters
        ----------
        names
            The variables. By default they are all the sites.

        Returns
        -------
        xarray.Dataset
            Each variable is laid out as `world[name]` is.

        Raises
        ------
        cfpp.errors.UnknownNameError
            If the model has no such variable.

        Examples
        --------
        >>> list(world.do(t=1).to_dataset(["m", "y"]))
        ['m', 'y']
        """
        variables = self.state.program.variables
        names = [k for k in self.names if variables[k].is_site] if names is None else names
        names = [names] if isinstance(names, str) else list(names)
        result = xr.Dataset(
            self.state.labelled(names, "value"), attrs={"method": self.state.abduction.method}
        )
        return self._finished(result, names)

    def to_frame(self, chain: int = 0, draw: int = 0) -> pd.DataFrame:
        """One draw as a table like the data, with labels rather than codes.

        Parameters
        ----------
        chain, draw
            Which draw, counted from 0.

        Returns
        -------
        pandas.DataFrame
            A row for each unit, or in a long table for each unit and period.

        Raises
        ------
        cfpp.errors.QueryError
            If there is no such draw, or the world varies over a grid of values.

        Examples
        --------
        >>> list(world.do(t=1).to_frame())
        ['age', 't', 'm', 'y', 'cured']
        """
        abduction = self.state.abduction
        if not (0 <= chain < abduction.chains and 0 <= draw < abduction.draws):
            raise QueryError(
                f"This world has {abduction.chains} chains of {abduction.draws} draws."
            )
        at = chain * abduction.draws + draw
        table = self.state.table(slice(at, at + 1))
        return table if abduction.by_row else table.set_axis(abduction.units.index.copy())

    def recouple(self, correlations: Mapping[str, float], across: str) -> "World":
        """The same units, with a site's noise only partly shared between the levels of a variable.

        Use it to see how much an answer owes to the coupling. Each level has its own normal score
        for the site's noise, and the factual level keeps the score that was abducted.

        Parameters
        ----------
        correlations
            For each site, the correlation between the scores of any two levels. It is 1 by default,
            and 0 gives each world independent noise. A negative one needs two levels.
        across
            A discrete variable, usually the treatment.

        Returns
        -------
        World
            It has the same interventions as this one.

        Raises
        ------
        cfpp.errors.QueryError
            If `across` is not discrete, a site has no scalar noise, or a correlation is out of
            range.

        Examples
        --------
        >>> loose = world.recouple({"y": 0.5}, across="t")
        >>> unit_effects = cfpp.estimands.unit_effects
        >>> bool(unit_effects(loose, "t", "y").std() > unit_effects(world, "t", "y").std())
        True
        """
        abduction = self.state.abduction
        of_rows = (
            replace(abduction.by_row, recoupled=abduction.recoupled)
            if abduction.by_row
            else abduction
        )
        recoupled = recouple(of_rows, correlations, across)
        return self._with(recoupled=recoupled)

    def mean(
        self,
        x: str | xr.DataArray,
        among: Any = None,
        by: Any = None,
        weights: Any = None,
        target: str = "population",
        cluster: Any = None,
        *,
        event: Any = None,
    ) -> xr.DataArray:
        """Average over units, in each draw.

        Parameters
        ----------
        x
            A variable's name, or any array over the units, such as a difference between worlds.
            Labels that are numbers are averaged as those numbers.
        among
            The group: a mask, or a dict of factual values such as `{"sex": 1}`.
        by
            Factual variables, or arrays, to split by. Each becomes a dimension of the result.
        weights
            A weight for each unit, which multiplies any that were declared with the table.
        target
            `"population"` treats the units as a sample from a population, and weights them by a
            Bayesian bootstrap that all worlds share. `"sample"` is the mean of just these units.
        cluster
            Labels of the units that were sampled together, and so share a bootstrap weight. By
            default they are the table's declared `cluster`, or else the model's groups. It is an
            error if the answer rests on parameters that were fitted to these units without them.
        event
            For a name: the value or label (a list of them, or a `pandas.Interval`) whose share is
            wanted. A variable with three or more words as labels needs it.

        Returns
        -------
        xarray.DataArray
            Over `(chain, draw, ...)`. A draw in which a group is empty is NaN.

        Raises
        ------
        cfpp.errors.QueryError
            If a group, a weight or an event does not suit the variable, or a unit has no value.

        Examples
        --------
        >>> world.do(t=1).mean("y", among={"t": 0}, by="cured").dims
        ('chain', 'draw', 'cured')
        """
        options = among, by, weights, target, cluster
        if isinstance(x, str):
            world, variable = self.population_world(target), self.state.target(x).variable.name
            is_data = variable in world.state.abduction.observed - world.state.reached()
            population = Population(world.state.abduction, *options, uses_parameters=not is_data)
            source = world.state.scores(x, mean_scoring(world.state.target(x), x, event))
            mean = population.label(population.averages(source)[0], source)
            return finish(mean, [world], x, population, event=event)
        is_data = "draw" not in getattr(x, "dims", ())
        population = Population(self.state.abduction, *options, uses_parameters=not is_data)
        if event is not None:
            raise QueryError("`event` is for a variable's name. Compare the array itself instead.")
        source, given = tiled_outputs.of_array(self.state.abduction, x), getattr(x, "attrs", {})
        if given.get("masked") in self and not source.dims:
            cells = self.state.factual.scores(given["masked"], Scoring())
            source = source.map(lambda a, cell: torch.where(cell.isnan(), cell, a), cells)
        mean = population.label(population.averages(source)[0], source)
        # What the array rests on, its mean does too.
        return mean.assign_attrs({key: given[key] for key in ("couplings", "note") if key in given})

    def __repr__(self) -> str:
        abduction = self.state.abduction
        units = counted(len(abduction.units), "unit")
        units += f" over {abduction.timeline.panel}" if abduction.by_row else ""
        how = "simulated" if abduction.simulated else "abducted"
        done = ", ".join(dict.fromkeys(map(_describe, self.state.interventions)))
        under = f" under do({done})" if done else ""
        return (
            f"World of {units}, {how}{under}\n"
            f"  draws: {abduction.chains} x {abduction.draws}, seed {abduction.seed}\n"
            f"  variables: {listing(self.names, 12)}"
        )

    def _finished(self, result: Any, names: Sequence[str], **about_units: Any) -> Any:
        """Variables as a result, which is left as it is if nothing has been done to them."""
        program = self.state.program
        reached = program.descendants(s.target.variable.name for s in self.state.interventions)
        if not any(program.target(name).variable.name in reached for name in names):
            return result
        finish(result, [self], names, **about_units)
        if isinstance(result, xr.DataArray) and not result.attrs["couplings"]:
            del result.attrs["couplings"]  # in a difference of worlds it would cancel the other's
        return result

    def _answer(self, name: str, row: int | None = None) -> xr.DataArray:
        """A variable, for every unit or for one."""

        def of_one_unit(worlds: Sequence[World], row: int) -> xr.DataArray:
            return worlds[0].state.labelled([name], "value", row)[name]

        array = self.state.labelled([name], "value", row)[name]
        if row is None and self.state.has_masked_cells(name):
            array.attrs["masked"] = name  # so that `mean` does not take filler for values
        return self._finished(array, [name], question=of_one_unit, row=row)


def _describe(intervention: Intervention) -> str:
    value, labels = intervention.value, intervention.target.labels
    if isinstance(value, Tensor) and value.numel() == 1 and not value.isnan():
        shown = repr(labels.levels[int(value)]) if labels else f"{float(value):g}"
    elif isinstance(value, Tensor | TiledArray):
        shown = f"<over {', '.join(intervention.grid)}>" if intervention.grid else "<array>"
    else:
        shown = "<rule>" if intervention.is_rule else f"<{type(value).__name__}>"
    return f"{intervention.name}={shown}"
