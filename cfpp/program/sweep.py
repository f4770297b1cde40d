"""A pass through a known program, for one draw."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from cfpp.errors import ModelError, listing
from cfpp.handlers import sites
from cfpp.handlers.sites import Site
from cfpp.noise.families import is_self_contained
from cfpp.program.execution import Execution, Halt
from cfpp.program.tiles import Draw
from cfpp.program.variables import Variable

# Given a site whose mechanism has just been computed, the value that it should take (rows first).
Choose = Callable[[Variable, Site], Tensor]


def different_sites(names: Collection[str]) -> ModelError:
    return ModelError(
        f"The model does not always have the same sites: {listing(sorted(names))} ran only "
        "sometimes. Give every branch the same sites, and write a loop over rows as one site "
        "inside `with cfpp.units():`."
    )


class Sweep(Execution):
    """Runs the model as far as the last `active` site.

    Active sites take the value that `choose` gives. The others take theirs from `values`, which
    also feeds the arguments, and which ends up holding the active sites' values.
    """

    def __init__(
        self,
        draw: Draw,
        points: Mapping[str, Tensor],
        values: dict[str, Tensor],
        active: Collection[str],
        choose: Choose,
    ) -> None:
        super().__init__(draw.arithmetic(), None if draw.program.one_unit else draw.n, points)
        self.draw, self.program = draw, draw.program
        self.values, self.active, self.choose = values, active, choose
        self._left = set(self.program.variables if self.program.branched else active)
        self._left = {name for name in self._left if self.program.variables[name].is_site}

    def _held(self, variable: Variable) -> Tensor:
        held = self.values.get(variable.name)
        return variable.filler(self.draw.n) if held is None else held

    def go(self, outer: Any = None, constants: Mapping[str, Tensor] | None = None) -> None:
        if not self.active:
            return
        program = self.program
        fed = {a: program.feed(a, self._held(v)) for a, v in program.carried.items()}
        self.run(program.spec.model, {**program.constants, **(constants or {}), **fed}, outer)
        if self._left:
            raise different_sites(self._left)

    def visit(self, site: Site, kind: str) -> None:
        if kind == "sample" and not is_self_contained(site["fn"]):
            return self._visit(site, kind)  # a flow may run the user's modules
        with torch._C.DisableTorchFunction():  # `Arithmetic` would only slow our own code down
            return self._visit(site, kind)

    def _visit(self, site: Site, kind: str) -> None:
        variable = self.program.variables.get(site["name"])
        if variable is None:
            raise different_sites([site["name"]])
        if variable.name not in self.active:
            if kind == "sample" or (kind == "deterministic" and variable.name in self.values):
                site["value"] = self._for_model(variable, self._held(variable))
            return
        if kind == "sample" and variable.per_unit:
            fn, shape = site["fn"], variable.model_shape(self.draw.n)
            batch = shape[: len(shape) - fn.event_dim]
            site["fn"] = fn if fn.batch_shape == batch else fn.expand(batch)
        self.values[variable.name] = value = self.choose(variable, site)
        if kind != "factor":
            site["value"] = self._for_model(variable, value)

    def _for_model(self, variable: Variable, value: Tensor) -> Tensor:
        return variable.to_model(value).to(variable.example.dtype)

    def record(self, site: Site) -> None:
        self._left.discard(site["name"])
        if not self._left and not self.program.branched:
            raise Halt
        site["value"] = site["value"].clone()  # the model may go on to change it in place


def expression(variable: Variable, site: Site, rows: int) -> Tensor:
    """What a deterministic site or a factor came to, rows first."""
    if variable.kind == "factor":
        return variable.from_model(site["fn"].log_prob(site["value"]), rows)
    return variable.from_model(sites.computed(site), rows)
