"""A conditioned model together with the arguments of one call."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pyro
import torch
from pyro import poutine
from torch import Tensor

from cfpp.errors import CfppError, QueryError
from cfpp.handlers.base import joint_shape
from cfpp.handlers.condition import ConditionMessenger
from cfpp.handlers.sites import Model, Site
from cfpp.inference.density.revision import guesses, refuse_rough, replanned
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.svi.latents import Collapsed, laid_out, latents, outer_shape
from cfpp.reading.binding import bind
from cfpp.reading.reader import read_evidence
from cfpp.runtime.arithmetic import MixedPrecision
from cfpp.structure.evidence import Evidence
from cfpp.structure.spec import Spec
from cfpp.structure.variables import Program, Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.hidden_cells import HiddenCells
from cfpp.worlds.lazy.tiled_outputs import gather
from cfpp.worlds.plan import Output, Plan


def emit(name: str, v: Variable, values: Tensor, n: int) -> Tensor:
    """Record values over (particles, ...) as a deterministic site, laid out as in the model."""
    if v.per_unit and v.axis is not None:
        values = values.movedim(1, 1 + v.axis)
    elif v.per_unit and n == 1:  # a model of one unit has no axis for rows
        values = values[:, 0]
    value = laid_out(values, outer_shape(), values.dim() - 1)
    kept = pyro.deterministic(name, value, event_dim=values.dim() - 1)
    if kept is not value and not (
        kept.numel() == value.numel()
        and torch.allclose(kept.double().flatten(), value.double().flatten())
    ):
        raise outside_handler(name)
    return value


def outside_handler(name: str) -> QueryError:
    return QueryError(
        f"An outer handler changes {name!r}, which cfpp has already worked out. Put that handler "
        "inside: around the model, not around `cfpp.condition` or `cfpp.twin_world`."
    )


def _intervened(site: Site) -> object:
    return site.get("_intervener_id"), site["infer"].get("_cfpp_do", [None])[0]


class _Plain(ConditionMessenger):
    """Conditions a model as Pyro would, and keeps the values of its run for the twin world."""

    def __init__(self, binding: "Binding") -> None:
        variables, evidence = binding.program.variables, binding.evidence
        seen = {
            k: variables[k].to_model(a) for k, a in evidence.values.items() if variables[k].is_site
        }
        roles = binding.unknowns.roles
        sampled = (v.name for v in variables.values() if v.kind == "sample")
        super().__init__(seen, idle=[name for name in sampled if not roles.relevant[name].any()])
        self.n, self.values, self.params = roles.n, dict[str, Tensor](), dict[str, Tensor]()
        self.changed: list[str] = []  # by a `do` outside
        self._marks: dict[str, object] = {}

    def _pyro_unit_count(self, msg: Site) -> None:
        msg["value"] = self.n

    def _pyro_sample(self, msg: Site) -> None:
        super()._pyro_sample(msg)
        self._marks[msg["name"]] = _intervened(msg)

    def _pyro_post_param(self, msg: Site) -> None:
        self.params[msg["name"]] = msg["value"].detach().double()

    def _pyro_post_sample(self, msg: Site) -> None:
        super()._pyro_post_sample(msg)
        self.values[msg["name"]] = msg["value"]
        if self._marks[msg["name"]] != _intervened(msg):
            self.changed.append(msg["name"])


@dataclass(frozen=True, eq=False)
class Binding:
    """A conditioned model as it was read for one set of arguments."""

    model: Model
    arguments: Mapping[str, Any]
    program: Program
    evidence: Evidence
    batch_size: int | None

    @staticmethod
    def of(
        model: Model,
        arguments: Mapping[str, Any],
        data: Mapping[str, Any],
        options: Mapping[str, Any],
        earlier: "Binding | None",
    ) -> "Binding":
        arrays = {
            k: v for k, v in arguments.items() if isinstance(v, Tensor | np.ndarray | pd.Series)
        }
        n = next((len(v) for v in arrays.values() if v.ndim), None)
        table: dict[str, Any] = {
            k: v
            for k, v in arguments.items()
            if isinstance(v, float) and n is None  # a whole number may well be a plate's size
        }
        table |= {k: v for k, v in arrays.items() if n is None or v.shape[:1] == (n,)}
        fixed = {k: v for k, v in arguments.items() if k not in table and v is not None}
        table |= data
        if earlier and earlier._can_serve(arguments, table):
            for reading in earlier.program.spec.readings(table):
                try:
                    evidence = bind(earlier.program, reading)
                except CfppError:
                    continue
                return Binding(model, arguments, earlier.program, evidence, options["batch_size"])
        spec = Spec(
            functools.partial(model, **fixed) if fixed else model,
            {},
            options["noise"],
            options["interference"],
            as_in_pyro=True,
        )
        program, _, evidence = read_evidence(spec, table)
        return Binding(model, arguments, program, evidence, options["batch_size"])

    def _can_serve(self, arguments: Mapping[str, Any], table: Mapping[str, Any]) -> bool:
        """Whether another call differs from this one only in its rows."""
        if arguments.keys() != self.arguments.keys() or not self.program.rows.in_plate:
            return False
        same = all(
            v is self.arguments[k] or (k in table and k in self.program.carriers)
            for k, v in arguments.items()
        )
        return same and self.program.rows.can_split(self.program.variables)

    @cached_property
    def unknowns(self) -> Unknowns:
        program, params = self.program, self.program.initial_params()
        unknowns = Unknowns(program, self.evidence, "all", guesses(program, self.evidence), params)
        refuse_rough(unknowns)
        while unknowns.tops and not (unknowns.free or unknowns.roles.shared_latents):
            better = replanned(unknowns, {}, params, {})
            if better is None:
                break
            unknowns = better
        return unknowns

    @cached_property
    def collapsed(self) -> Collapsed:
        return Collapsed(self.unknowns, self.batch_size)

    @cached_property
    def is_plain(self) -> bool:
        """Whether Pyro's own reading of the observed model is right, so it can run as it is."""
        unknowns, roles, program = self.unknowns, self.unknowns.roles, self.program
        needs_own_density = unknowns.summed or unknowns.links or unknowns.bounded or unknowns.tested
        # Other lines read these `obs=` arguments, which were not passed.
        stale = [
            a
            for a, v in program.carried.items()
            if v.is_site and self.arguments.get(a) is None and program.read_as_argument(v.name)
        ]
        relevant = (roles.relevant[v.name] for v in roles.sites if v.kind == "sample")
        return not (
            needs_own_density
            or self.collapsed.batch_size
            or stale
            or (program.rows.one_unit and roles.n > 1)
            or any(cells.isnan().any() for cells in self.evidence.values.values())
            or any(rows.any() and not rows.all() for rows in relevant)
            or any(v.discrete for v in roles.shared_latents)
            or not all(site.whole for site in latents(self.collapsed.whole))
        )

    def run(self, derive: bool, twin: bool) -> tuple[Any, Abduction | None]:
        """Run the factual model under the handlers around, and give what it returns.

        With `derive`, the sites that the density leaves out are drawn and recorded too. The
        `Abduction` that a `twin` world needs is then the second result.
        """
        if self.is_plain:
            with _Plain(self) as handler, MixedPrecision():
                result = self.model(**self.arguments)
            if twin and handler.changed:
                raise outside_handler(handler.changed[0])
            return result, self._recorded(handler) if derive and twin else None
        log_density, x = self.collapsed()
        if not derive or log_density is not self.collapsed.whole:
            return None, None
        seed, state = _seed(), log_density.state(x.detach())
        shared = log_density.shared_values(state, len(x), seed)
        hidden = HiddenCells(self.unknowns, state.free)
        if self.unknowns.tops and replanned(self.unknowns, shared, state.params, state.free):
            raise QueryError(
                "An unobserved count may be larger than the values that are summed over. Use "
                "`SCM.fit`, which widens that range as it needs to."
            )
        abduction = Abduction(
            self.program, self.evidence, 1, len(x), seed, state.params, shared, hidden
        )
        shown = {site.name for site in latents(log_density)}
        rest = [
            v
            for v in self.program.variables.values()
            if v.kind in ("sample", "deterministic") and v.name not in shown
        ]
        drawn = gather(Plan(abduction, (), [Output(v.name) for v in rest])) if rest else []
        for v, (values, _) in zip(rest, drawn, strict=True):
            emit(v.name, v, values, len(abduction.units))
        return None, abduction

    def _recorded(self, handler: _Plain) -> Abduction:
        outer, n, drawn = outer_shape(), len(self.evidence.units), {}
        for v in self.program.variables.values():
            if v.kind == "sample" and v.name not in self.evidence.values:
                shape, value = v.model_shape(n), handler.values[v.name].detach().double()
                batch = joint_shape(outer, shape[: len(shape) - v.event_dim])
                value = value.reshape(
                    value.shape[-len(batch) - v.event_dim :] if batch or v.event_dim else ()
                )
                value = value.expand(batch + shape[len(shape) - v.event_dim :]).reshape(
                    math.prod(outer), *shape
                )
                drawn[v.name] = torch.vmap(v.rows_first)(value)
        return Abduction(
            self.program,
            self.evidence,
            1,
            math.prod(outer),
            _seed(),
            self.program.initial_params() | handler.params,
            drawn,
        )


def _seed() -> int:
    """From torch's generator, so that `pyro.set_rng_seed` governs a twin world too."""
    return int(torch.randint(2**62, ()))


def outer_conditions() -> dict[str, Any]:
    """What Pyro's own `condition`, outside this call, says about sites."""
    conditions: dict[str, Any] = {}
    for handler in reversed(poutine.runtime._PYRO_STACK):
        if isinstance(handler, poutine.condition_messenger.ConditionMessenger) and isinstance(
            handler.data, dict
        ):
            conditions |= handler.data
    return conditions
