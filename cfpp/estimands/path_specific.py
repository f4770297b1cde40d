"""Effects along chosen directed paths (Avin, Shpitser and Pearl 2005)."""

import itertools
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import networkx as nx
import xarray as xr

from cfpp.errors import QueryError, listing
from cfpp.estimands.effects import compare
from cfpp.estimands.mediators import with_mediators
from cfpp.estimands.outcomes import averaged_world, outcome_means
from cfpp.estimands.treatments import levels_of, treatment_group
from cfpp.worlds.intervention import set_outright
from cfpp.worlds.results import finish
from cfpp.worlds.world import World

Path: TypeAlias = tuple[str, ...]
Paths: TypeAlias = Sequence[str | Sequence[str]]
_MAX_PATHS = 100
_ARROW = " → "


class PathWorlds:
    """Worlds in which the treatment has its second value only along some paths.

    Attributes
    ----------
    off, on
        The worlds in which it has the first value, and the second, along all of them.
    """

    def __init__(self, world: World, treatment: str, values: Sequence[Any]) -> None:
        self._program, self._treatment, self._values = world.state.program, treatment, values
        if self._program.is_long:
            raise QueryError("A long table has paths through every period. Use `cfpp.mediation`.")
        self.off, self.on = (world.do({treatment: value}) for value in values)
        self._source = self._program.target(treatment).variable.name
        reached = self._program.descendants([self._source], set_outright(world.state.interventions))
        self._graph = nx.DiGraph(self._program.children).subgraph(reached)
        self._nested: dict[tuple[str, frozenset[Path]], World] = {}

    @property
    def reached(self) -> list[str]:
        return [name for name in self._program.variables if name in self._graph]

    def to(self, name: str) -> list[Path]:
        """The paths from the treatment to a variable, shortest first."""
        if name == self._source:
            return [(name,)]
        if name not in self._graph:
            return []
        paths = nx.all_simple_paths(self._graph, self._source, name)
        some = list(map(tuple, itertools.islice(paths, _MAX_PATHS + 1)))
        if len(some) > _MAX_PATHS:
            raise QueryError(
                f"Over {_MAX_PATHS} paths lead from {self._treatment!r} to {name!r}. Use "
                "`cfpp.mediation`, which takes all the paths through some variables together."
            )
        return sorted(some, key=lambda path: (len(path), [self._program.order[k] for k in path]))

    def read(self, paths: Paths, outcome: str | None) -> frozenset[Path]:
        """A user's paths. Without an `outcome`, they may end anywhere."""
        chosen = set()
        for path in [paths] if isinstance(paths, str) else paths:
            steps = re.split(r"\s*(?:→|->)\s*", path) if isinstance(path, str) else list(path)
            names = tuple(self._program.target(step).variable.name for step in steps)
            known = self.to(outcome or names[-1]) if names else []
            if names not in known:
                raise QueryError(
                    f"The model has no path {_ARROW.join(steps)!r}. Give a list of paths, each of "
                    f"which names every site on the way: {listing(map(self.written, known), 6)}."
                )
            chosen.add(names)
        return frozenset(chosen)

    def written(self, path: Path) -> str:
        return _ARROW.join([self._treatment, *path[1:]])

    def _by_parent(self, name: str, paths: Collection[Path]) -> dict[str, frozenset[Path]]:
        parents = sorted(self._graph.pred[name], key=self._program.order.__getitem__)
        return {p: frozenset(path[:-1] for path in paths if path[-2] == p) for p in parents}

    def with_each(self, paths_to: Mapping[str, frozenset[Path]]) -> World:
        """The world in which each of these variables has the value that its own paths give it."""
        world = self.on if paths_to.get(self._source) else self.off
        for name, paths in paths_to.items():
            if name != self._source:
                world = with_mediators(world, self.along(name, paths), [name])
        return world

    def along(self, name: str, paths: frozenset[Path]) -> World:
        """A world in which one variable has the treatment along these paths to it, and no other."""
        if not paths or len(paths) == len(self.to(name)):
            return self.on if paths else self.off
        if (name, paths) not in self._nested:
            self._nested[name, paths] = self.with_each(self._by_parent(name, paths))
        return self._nested[name, paths]

    def witnesses(self, paths_to: Mapping[str, frozenset[Path]]) -> set[str]:
        """The recanting witnesses: variables of which two worlds' values are needed at once."""
        versions = {name: {paths} for name, paths in paths_to.items()}
        for name in reversed(list(nx.topological_sort(self._graph))):
            for paths in versions.get(name, ()):
                for parent, of_parent in self._by_parent(name, paths).items():
                    versions.setdefault(parent, set()).add(of_parent)
        return {name for name, needed in versions.items() if len(needed) > 1} - {self._source}

    def coupled(self, witnesses: Iterable[str]) -> set[str]:
        return (self._program.ancestors(witnesses) & set(self._graph)) - {self._source}


def path_effects(
    world: World,
    treatment: str,
    outcome: str,
    paths: Paths | Mapping[str, Paths] | None = None,
    values: Sequence[Any] | None = None,
    *,
    scale: str = "difference",
    event: Any = None,
    among: Any = None,
    **group: Any,
) -> xr.DataArray:
    """The effect of a treatment that acts only along one directed path, or along a set of them.

    Along every other path it keeps its reference value. In a linear model each path's effect is the
    product of its coefficients. With interactions, the effects need not add up to the total.

    Parameters
    ----------
    world, treatment, outcome, values, scale, event, among, **group
        As in `effect`.
    paths
        By default, each path in turn. Otherwise a list of paths that act together, or a dict of
        such lists by a name for each. A path is a list of names, or text such as `"t -> m -> y"`.

    Returns
    -------
    xarray.DataArray
        Posterior draws over `(chain, draw, ..., path)`. It says if a recanting witness makes an
        effect rest on a coupling.

    Raises
    ------
    cfpp.errors.QueryError
        If the model has no such path, has over 100 paths, or is of a long table.

    Examples
    --------
    >>> cfpp.estimands.path_effects(world, "t", "y")["path"].values.tolist()
    ['t → y', 't → m → y']
    """
    values, world = levels_of(world, treatment, values), averaged_world(world, group)
    world.state.refuse_grid()
    worlds, y = PathWorlds(world, treatment, values), world.state.target(outcome).variable.name
    if not worlds.to(y) or y == world.state.target(treatment).variable.name:
        raise QueryError(f"No path leads from {treatment!r} to {outcome!r}, so it has no effect.")
    if paths is None:
        sets = {worlds.written(path): frozenset([path]) for path in worlds.to(y)}
    elif isinstance(paths, Mapping):
        sets = {label: worlds.read(some, y) for label, some in paths.items()}
    else:
        chosen = worlds.read(paths, y)
        sets = {", ".join(worlds.written(p) for p in worlds.to(y) if p in chosen): chosen}
    if not (sets and all(sets.values())):
        raise QueryError("`paths` has no path. Leave it out to get each one's effect.")
    population = treatment_group(world, treatment, values, among, **group)
    compared = [worlds.off, *(worlds.along(y, chosen) for chosen in sets.values())]
    reference, *means = outcome_means(compared, [outcome], population, event)
    effects = [compare(mean, reference, scale, outcome) for mean in means]
    result = xr.concat(effects, xr.DataArray(list(sets), {"path": list(sets)}, ["path"]))
    result = result.transpose(..., "path").rename("effect").assign_attrs(reference.attrs)
    recanting = {label: worlds.witnesses({y: chosen}) for label, chosen in sets.items()}
    witnesses, notes = set[str]().union(*recanting.values()), []
    if witnesses:
        notes.append(
            f"The effect along {listing(label for label in sets if recanting[label])} needs the "
            f"values of {listing(sorted(witnesses))} in two worlds at once (a recanting witness), "
            "so it rests on a coupling. Any others do not."
        )
    about = {"event": event, "treatment": treatment, "outcome": outcome, "scale": scale}
    coupled, arms = worlds.coupled(witnesses), [worlds.off, worlds.on]
    return finish(result, arms, outcome, population, also_coupled=coupled, notes=notes, **about)
