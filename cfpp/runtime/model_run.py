"""A pass through a known program, for one draw."""

from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property, reduce
from typing import Any

import torch
from torch import Tensor

from cfpp.errors import ModelError, listing
from cfpp.handlers import sites
from cfpp.handlers.sites import Site
from cfpp.noise.families import is_self_contained, unwrap, with_own_tensors
from cfpp.runtime.batcher import Draw
from cfpp.runtime.execution import Execution, Halt
from cfpp.structure.operators import Place
from cfpp.structure.variables import Variable

# Given a site whose mechanism has just been computed, the value that it should take (rows first).
Choose = Callable[[Variable, Site], Tensor]


def different_sites(names: Collection[str]) -> ModelError:
    return ModelError(
        f"The model does not always have the same sites: {listing(sorted(names))} ran only "
        "sometimes. Give every branch the same sites, and choose among their values with "
        "`torch.where`."
    )


def _saving_copies() -> AbstractContextManager[None]:
    """Makes autograd keep copies of what it needs, which the model is then free to overwrite."""

    def pack(tensor: Tensor) -> Tensor:
        with torch._C.DisableTorchFunction():
            return tensor.detach().clone()

    return torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor)


class ModelRun(Execution):
    """Runs the model as far as the last `active` site.

    Active sites take the value that `choose` gives. The others take theirs from `values`, which
    also feeds the arguments, and which ends up holding the active sites' values.
    """

    def __init__(
        self,
        draw: Draw,
        params: Mapping[str, Tensor],
        values: dict[str, Tensor],
        active: Collection[str],
        choose: Choose,
    ) -> None:
        super().__init__(draw.arithmetic(), None if draw.program.rows.one_unit else draw.n, params)
        self.draw, self.program = draw, draw.program
        self.values, self.active, self.choose = values, active, choose
        # If the model writes in place, what is kept of a site must be a copy.
        self._may_write = self.program.writes or bool(self.program.branched)
        self._left = set(self.program.variables if self.program.branched else active)
        self._left = {name for name in self._left if self.program.variables[name].is_site}
        self._new_flaws: dict[str, list[Tensor]] | None = None  # since the last site, if watched
        self.flaws: dict[str, dict[str, Tensor]] = {}  # rows, by site and then by message

    def watch(self) -> None:
        """Note computed indices that are out of range, instead of failing or wrapping around.

        What terms report through `hints.flaws` is noted too.
        """
        self._new_flaws = {}
        self.arithmetic.bad_indices = {place: [] for place in self.program.computed_indices}

    @cached_property
    def bad_indices(self) -> dict[Place, Tensor]:
        """After a watched run: for each place met, the rows whose index was out of range."""
        noted = self.arithmetic.bad_indices.items()
        return {place: self._in_rows(bad) for place, bad in noted if bad}

    def _in_rows(self, masks: list[Tensor]) -> Tensor:
        n = self.draw.n

        def by_row(bad: Tensor) -> Tensor:
            if n not in bad.shape:
                return bad.any().expand(n)
            return bad.movedim(bad.shape.index(n), 0).reshape(n, -1).any(1)

        return reduce(torch.logical_or, map(by_row, masks))

    def _pyro_flaws(self, msg: Site) -> None:
        if self._new_flaws is not None:
            msg["value"] = self._new_flaws.setdefault(msg["args"][0], [])

    def _held(self, variable: Variable) -> Tensor:
        held = self.values.get(variable.name)
        return variable.filler(self.draw.n) if held is None else held

    def execute(self, outer: Any = None, constants: Mapping[str, Tensor] | None = None) -> None:
        if not self.active:
            return
        program = self.program
        self._fed = {a: program.feed(a, self._held(v)) for a, v in program.carried.items()}
        arguments = {**program.constants, **(constants or {}), **self._fed}
        with _saving_copies() if program.writes and torch.is_grad_enabled() else nullcontext():
            self.run(program.spec.call, arguments, outer)
        if self._left:
            raise different_sites(self._left)

    def _pyro_is_ignored(self, msg: Site) -> None:
        msg["value"] = msg["args"][0] not in self.active

    def has_density(self, site: Site) -> bool:
        return site["name"] + sites.DELTA_DENSITY in self.program.variables

    def visit(self, site: Site, kind: str) -> None:
        if kind == "sample" and not is_self_contained(site["fn"]):
            return self._visit(site, kind)  # a flow may run the user's modules
        with torch._C.DisableTorchFunction():  # `Arithmetic` would only slow our own code down
            return self._visit(site, kind)

    def _visit(self, site: Site, kind: str) -> None:
        variable = self.program.variables.get(site["name"])
        if variable is None:
            raise different_sites([site["name"]])
        if self._new_flaws:
            self.flaws[variable.name] = {k: self._in_rows(m) for k, m in self._new_flaws.items()}
            self._new_flaws = {}
        if variable.name not in self.active:
            if kind == "sample" or (kind == "deterministic" and variable.name in self.values):
                site["value"] = self._for_model(variable, self._held(variable))
            return
        if kind == "sample" and variable.per_unit:
            fn, shape = site["fn"], variable.model_shape(self.draw.n)
            batch = shape[: len(shape) - fn.event_dim]
            site["fn"] = fn if fn.batch_shape == batch else fn.expand(batch)
        if kind == "sample" and self._may_write:
            site["fn"] = with_own_tensors(site["fn"])
        if variable.total_from_data:
            unwrap(site["fn"]).total_count = variable.to_model(self._held(variable)).sum(-1)
        value = self.choose(variable, site)
        self.values[variable.name] = (
            value.clone() if kind != "sample" and self._may_write else value
        )
        if kind != "factor":
            site["value"] = self._for_model(variable, value)

    def _for_model(self, variable: Variable, value: Tensor) -> Tensor:
        return variable.to_model(value).to(variable.example.dtype)

    def record(self, site: Site) -> None:
        self._left.discard(site["name"])
        if not self._left and not self.program.branched:
            raise Halt
        variable = self.program.variables[site["name"]]
        if not variable.hints.basis:  # which is large, and which only its term sees
            site["value"] = site["value"].clone()  # the model may go on to change it in place
        if variable.argument and variable.name in self.active:
            # From here on, the `obs=` argument stands for the value that its site has taken.
            with torch._C.DisableTorchFunction():
                value = self.program.feed(variable.argument, self.values[variable.name])
            fed = self._fed[variable.argument]
            self.arithmetic.substitutes[id(fed)] = fed, value


def expression(variable: Variable, site: Site, rows: int) -> Tensor:
    """What a deterministic site or a factor came to, rows first."""
    if variable.kind == "factor":
        return variable.from_model(site["fn"].log_prob(site["value"]), rows)
    return variable.from_model(sites.computed(site), rows)
