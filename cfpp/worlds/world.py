"""A population of units under an intervention, with the noise that abduction gave them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pandas as pd
import xarray as xr
from torch import Tensor

from cfpp.errors import QueryError, listing
from cfpp.program.facts import Facts
from cfpp.program.plan import Ask, Plan
from cfpp.program.settings import Setting
from cfpp.program.staleness import check_readable
from cfpp.program.stream import Stream
from cfpp.program.variables import Target
from cfpp.worlds import arrays, streams
from cfpp.worlds.interventions import intervene, recouple
from cfpp.worlds.population import Population


class World:
    """What the variables are, or would have been, for a set of units.

    Get one from `abduct` or `simulate`, and others from `do`. A world is immutable and lazy: it
    computes a variable when asked, and only what the intervention has changed of it.
    """

    def __init__(
        self,
        facts: Facts,
        settings: Sequence[Setting] = (),
        grid: Mapping[str, Any] | None = None,
    ) -> None:
        self._facts, self._settings, self._grid = facts, tuple(settings), dict(grid or {})

    @property
    def seed(self) -> int:
        """The seed of this world's noise."""
        return self._facts.seed

    @property
    def names(self) -> list[str]:
        """The variables: the model's arguments, then its sites."""
        return [k for k, v in self._facts.program.variables.items() if v.kind != "factor"]

    @property
    def routes(self) -> pd.DataFrame:
        """For each unit, how its unknowns were drawn, and for a sampler how well that went."""
        routes = self._facts.routes
        return (
            pd.DataFrame({"route": "simulated"}, index=self._facts.units.index)
            if routes is None
            else routes.copy()
        )

    @property
    def diagnostics(self) -> Any:
        """Those of the NUTS or SVI run behind this world, if any. See `Fit.diagnostics`."""
        return self._facts.diagnostics

    @property
    def factual(self) -> "World":
        """The same units, with no intervention."""
        return World(self._facts)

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
        """
        values = {**(values or {}), **named}
        return World(self._facts, *intervene(self._facts, self._settings, self._grid, values))

    def unit(self, label: Any, name: str) -> xr.DataArray:
        """`world[name].sel(unit=label)`, without computing the other units."""
        return self._arrays([name], "value", self._facts.units.position(label))[name]

    def __getitem__(self, name: str) -> xr.DataArray:
        """A variable, over `(chain, draw, unit, ...)`. Shared variables have no `unit`.

        Above 1 GiB, or if the world was made with `chunks=`, it is a lazy Dask array.
        """
        return self._arrays([name], "value")[name]

    def __contains__(self, name: object) -> bool:
        return name in self._facts.program.names

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def natural(self, name: str) -> xr.DataArray:
        """What a variable's own mechanism gives in this world, even if the variable is set."""
        return self._arrays([name], "natural")[name]

    def noise(self, name: str) -> xr.DataArray:
        """A site's noise, which is standard normal under the model and the same in all worlds.

        For a Normal site it is the standardised residual. Where the value leaves it open, as for
        a count, each draw holds one draw of it given the value.
        """
        target = self._facts.program.target(name)
        v = target.variable
        if v.kind != "sample":
            raise QueryError(f"{name!r} has no noise: only a `pyro.sample` site has.")
        (values,) = self.factual._whole([Ask(v.name, "noise")])
        if v.noise_shape == v.shape:
            dims, values = target.dims, _part(target, values)
        else:
            kept = len(v.noise_shape) - (v.noise_shape != v.shape[: len(v.noise_shape)])
            dims = (*v.dims[:kept], f"{v.name}_noise")[: len(v.noise_shape)]
        return arrays.labelled(self._facts, values, name, ("unit",) * v.per_unit + dims, {})

    def to_dataset(self, names: str | Iterable[str] | None = None) -> xr.Dataset:
        """Several variables, computed together. By default, all the sites."""
        variables = self._facts.program.variables
        names = [k for k in self.names if variables[k].is_site] if names is None else names
        found = self._arrays([names] if isinstance(names, str) else list(names), "value")
        return xr.Dataset(found, attrs={"method": self._facts.method})

    def to_frame(self, chain: int = 0, draw: int = 0) -> pd.DataFrame:
        """One draw as a table like the data: a row for each unit, with labels rather than codes."""
        facts = self._facts
        if not (0 <= chain < facts.chains and 0 <= draw < facts.draws):
            raise QueryError(f"This world has {facts.chains} chains of {facts.draws} draws.")
        at = chain * facts.draws + draw
        return self._table(slice(at, at + 1)).set_axis(facts.units.index.copy())

    def recouple(self, correlations: Mapping[str, float], across: str) -> "World":
        """The same units, with a site's noise only partly shared between the levels of a variable.

        Each level of the discrete variable `across` has its own normal score for the site's noise.
        The scores are equicorrelated: 1 is the default, and 0 is independent noise in each world.
        The factual level keeps the abducted score. A negative correlation needs two levels.
        """
        recoupled = recouple(self._facts, correlations, across)
        return World(replace(self._facts, recoupled=recoupled), self._settings, self._grid)

    def mean(
        self,
        x: str | xr.DataArray,
        among: Any = None,
        by: Any = None,
        weights: Any = None,
        target: str = "population",
        cluster: Any = None,
    ) -> xr.DataArray:
        """Average over units, in each draw.

        Parameters
        ----------
        x
            A variable's name, or any array over the units, such as a difference between worlds.
        among
            The group: a mask, or a dict of factual values such as `{"sex": 1}`.
        by
            Factual variables, or arrays, to split by. Each becomes a dimension of the result.
        weights
            A weight for each unit.
        target
            `"population"` treats the units as a sample from a population, and weights them by a
            Bayesian bootstrap that all worlds share. `"sample"` is the mean of just these units.
        cluster
            Labels of the units that were sampled together, and so share a bootstrap weight.

        Returns
        -------
        xarray.DataArray
            Over `(chain, draw, ...)`. A draw in which a group is empty is NaN.
        """
        population = Population(self._facts, among, by, weights, target, cluster)
        if isinstance(x, str):
            (source,) = self._streams([x])
        else:
            source = streams.of_array(self._facts, x)
        return population.label(population.averages(source)[0], source)

    def __repr__(self) -> str:
        facts = self._facts
        units = "1 unit" if len(facts.units) == 1 else f"{len(facts.units):,} units"
        how = "simulated" if facts.simulated else "abducted"
        under = f" under do({', '.join(dict.fromkeys(map(_describe, self._settings)))})"
        return (
            f"World of {units}, {how}{under * bool(self._settings)}\n"
            f"  draws: {facts.chains} x {facts.draws}, seed {facts.seed}\n"
            f"  variables: {listing(self.names, 12)}"
        )

    def _plan(self, asks: Sequence[Ask]) -> Plan:
        return Plan(self._facts, self._settings, asks)

    def _reached(self) -> set[str]:
        program = self._facts.program
        if self._facts.simulated:
            return set(program.variables)
        return program.descendants(s.target.variable.name for s in self._settings)

    def _readable(self, name: str) -> Target:
        target = self._facts.program.target(name)
        if not target.variable.is_site:
            check_readable(self._facts.program, target, self._reached(), self._settings)
        return target

    def _is_current(self, target: Target) -> bool:
        try:
            self._readable(target.variable.name)
        except QueryError:
            return False
        return target.variable.name in self._facts.known

    def _compute(
        self, asks: Sequence[Ask], draws: slice | None = None, row: int | None = None
    ) -> list[tuple[Tensor, list[str]]]:
        return streams.gather(self._plan(asks), self._grid, draws, row)

    def _whole(self, asks: Sequence[Ask]) -> list[Any]:
        """Tensors, or for the units' variables if they are large, Dask arrays."""
        variables, found = self._facts.program.variables, {}
        if own := [ask for ask in asks if variables[ask.variable].per_unit]:
            found = dict(zip(own, streams.of_plan(self._plan(own), self._grid), strict=True))
        if shared := [ask for ask in asks if ask not in found]:
            found |= {ask: a for ask, (a, _) in zip(shared, self._compute(shared), strict=True)}
        return [found[ask] for ask in asks]

    def _stream(self, name: str) -> Stream:
        """A variable, in a world with no grid."""
        self._refuse_grid()
        return self._streams([name])[0]

    def _values(self, name: str, row: int | None = None, draws: slice | None = None) -> Tensor:
        """A variable over (draws, units, ...), in a world with no grid."""
        self._refuse_grid()
        target = self._readable(name)
        return streams.select(target, self._compute([Ask(target.variable.name)], draws, row)[0][0])

    def _streams(self, names: Sequence[str], *how: Any) -> list[Stream]:
        targets = {name: self._readable(name) for name in names}
        return streams.of_variables(self._plan, targets, self._grid, *how)

    def _refuse_grid(self) -> None:
        if self._grid:
            raise QueryError(
                f"This needs a world with one value for each unit, but this one varies over "
                f"{listing(self._grid)}. Set a single value."
            )

    def _arrays(
        self, names: Sequence[str], what: str, row: int | None = None
    ) -> dict[str, xr.DataArray]:
        targets = {name: self._readable(name) for name in names}
        asks = [Ask(target.variable.name, what) for target in targets.values()]
        computed = (
            self._whole(asks) if row is None else [a for a, _ in self._compute(asks, row=row)]
        )
        plan, found = self._plan(asks), {}
        for (name, target), ask, values in zip(targets.items(), asks, computed, strict=True):
            grid, values = (
                {dim: self._grid[dim] for dim in plan.grid_of(ask)},
                _part(target, values),
            )
            found[name] = arrays.variable_array(self._facts, target, values, name, grid, row)
        return found

    def _table(self, draws: slice) -> pd.DataFrame:
        """Some draws, one after another, each with a row for every unit."""
        self._refuse_grid()
        variables = (self._facts.program.variables[name] for name in self.names)
        chosen = [v for v in variables if v.per_unit and (v.is_site or self._is_current(Target(v)))]
        computed = self._compute([Ask(v.name) for v in chosen], draws)
        parts = (arrays.columns(v, values) for v, (values, _) in zip(chosen, computed, strict=True))
        return pd.DataFrame({name: column for part in parts for name, column in part.items()})


def _part(target: Target, values: Any) -> Any:
    return streams.select(target, values, 1 if isinstance(values, Tensor) else 2)


def _describe(setting: Setting) -> str:
    value, labels = setting.value, setting.target.labels
    if isinstance(value, Tensor) and value.numel() == 1:
        shown = repr(labels.levels[int(value)]) if labels else f"{float(value):g}"
    elif isinstance(value, Tensor | Stream):
        shown = f"<over {', '.join(setting.grid)}>" if setting.grid else "<array>"
    else:
        shown = "<rule>" if setting.is_rule else f"<{type(value).__name__}>"
    return f"{setting.name}={shown}"
