"""The effect that an audit is about."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr

from cfpp.checks.among import Among, read_among, refuse_affected
from cfpp.estimands.effects import effect
from cfpp.fit import Fit
from cfpp.worlds.world import World


@dataclass(frozen=True, eq=False)
class Question:
    """The arguments of `cfpp.effect`, for the fitted units or for one of their subgroups."""

    fit: Fit
    treatment: str
    outcome: str
    values: list[Any]
    options: Mapping[str, Any]  # the other keywords of `effect`
    subgroup: tuple[int, np.ndarray] | None = None  # its place among those of `by`, and its units

    @cached_property
    def world(self) -> World:
        return self.fit.abduct()

    @property
    def event(self) -> Any:
        return self.options["event"]

    @cached_property
    def among(self) -> Among:
        among, weights = self.options["among"], self.options["weights"]
        group = read_among(self.world, self.treatment, self.values, among, weights)
        return group.within(self.subgroup[1]) if self.subgroup else group

    @cached_property
    def _as_asked(self) -> xr.DataArray:
        return effect(self.world, self.treatment, self.outcome, self.values, **self.options)

    def estimate(self, **changes: Any) -> xr.DataArray:
        """The effect, with some of its options changed."""
        options = {**self.options, **changes}
        is_as_asked = all(isinstance(v, str) and v == self.options[k] for k, v in changes.items())
        if is_as_asked:
            result = self._as_asked
        else:
            result = effect(self.world, self.treatment, self.outcome, self.values, **options)
        if self.subgroup is None or options["by"] is None:
            return result
        place = np.unravel_index(self.subgroup[0], result.shape[2:])
        return result.isel(dict(zip(result.dims[2:], place, strict=True)), drop=True)

    def subgroups(self) -> Iterator[tuple[str, "Question"]]:
        """The same question of each subgroup that `by` makes, with its name."""
        population = self.world.state.population(by=self.options["by"], target="sample")
        refuse_affected(self.world, self.treatment, population)
        for name, place, members in population.subgroups():
            yield name, replace(self, subgroup=(place, members))
