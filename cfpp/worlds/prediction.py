"""Step three, prediction: running the changed model on the noise that abduction recovered."""

from functools import partial

import torch
from torch import Tensor

from cfpp.handlers import sites
from cfpp.handlers.do import DoMessenger
from cfpp.handlers.sites import Site
from cfpp.noise import keyed
from cfpp.noise.families import Distribution
from cfpp.runtime.model_run import ModelRun, expression
from cfpp.structure.rows import RowKind
from cfpp.structure.variables import Variable, padded
from cfpp.worlds.abduction import FactualDraw, Mechanism, ObservedCells
from cfpp.worlds.intervention import act
from cfpp.worlds.plan import Output, Plan
from cfpp.worlds.problems import OVERFLOW


class CounterfactualDraw:
    """One draw of the world under a plan's interventions, which starts as a copy of the factual.

    `values` has its rows first. `natural` holds what mechanisms gave before any intervention.
    """

    def __init__(self, plan: Plan, factual: FactualDraw) -> None:
        self.plan, self.factual = plan, factual
        self.abduction, self.draw, self.problems = plan.abduction, factual.draw, factual.problems
        self.variables = plan.abduction.program.variables
        self.values = dict(factual.values)
        self.natural = dict(factual.computed)
        self.mechanisms = dict(factual.mechanisms)

    def act_before_running(self) -> None:
        """Set the arguments, and the sites whose new value owes nothing to their mechanism."""
        for name, v in self.variables.items():
            if name in self.plan.interventions and (name in self.plan.preset or not v.is_site):
                self.natural[name] = self.values.get(name, v.filler(self.draw.n))
                self._act(name)

    def _act(self, name: str) -> None:
        interventions = self.plan.interventions[name]
        self.values[name] = act(interventions, self.natural[name], self.values, self.factual)

    def _act_on_site(self, name: str, _so_far: object) -> Tensor:
        self._act(name)
        v = self.variables[name]
        return v.to_model(self.values[name]).to(v.example.dtype)

    def run(self) -> None:
        """Run the model under `cfpp.do`'s handler, which acts on each site as it is reached."""
        plan = self.plan
        constants = {
            name: self.values[name]
            for name, v in self.variables.items()
            if v.kind == "constant" and name in plan.interventions
        }
        actions = {
            k: partial(self._act_on_site, k) for k in plan.interventions if k in plan.changed
        }
        run = ModelRun(self.draw, self.abduction.params, self.values, plan.changed, self._value)
        run.watch()
        run.execute(DoMessenger(actions), constants)
        for name in plan.replayed:
            self.problems.check_run(self.variables[name], run, "changed")

    def answer(self, output: Output) -> Tensor:
        """What is asked of a variable, with its rows first."""
        v = self.variables[output.variable]
        if output.what == "value":
            return self.values[v.name]
        if output.what == "factual":
            return self.factual.values[v.name]
        if output.what == "modelled":
            given = None if v.name in self.plan.interventions else self._still_masked_cells(v)
            value = self.values[v.name]
            return value if given is None else torch.where(given, torch.nan, value)
        if output.what == "natural":
            return self.natural[v.name] if v.name in self.natural else self.values[v.name]
        dist = self.mechanisms[v.name].dist
        with self.draw.arithmetic():
            if callable(output.what):
                return v.rows_first(output.what(dist, v.to_model(self.values[v.name])).double())
            return v.rows_first(self.factual.noise(v, dist))

    def _value(self, v: Variable, site: Site) -> Tensor:
        filler = v.filler(self.draw.n)
        if v.name not in self.plan.replayed:
            value = self.factual.values.get(v.name, self.factual.computed.get(v.name, filler))
        elif v.kind != "sample":
            value = self._unless_untouched(v, expression(v, site, self.draw.n))
        else:
            self.mechanisms[v.name] = Mechanism(site["fn"], sites.masked_out(site))
            self.problems.check_parameters(v, site["fn"], "changed")
            if v.name in self.plan.unvalued:
                return self.values.get(v.name, filler)
            moved = self._from_noise(v, site["fn"])
            self.problems.flag(v, OVERFLOW, "changed", ~moved.isfinite())
            value = self._unless_untouched(v, v.from_model(moved, self.draw.n))
            given = self._still_masked_cells(v)
            if given is not None and not self.abduction.masked_are_filler:
                value = torch.where(given, self.factual.values[v.name], value)
        self.natural[v.name] = value
        return value

    def _from_noise(self, v: Variable, dist: Distribution) -> Tensor:
        """What the changed mechanism makes of the site's noise."""
        abduction, factual = self.abduction, self.factual
        if v.name in abduction.redrawn:
            return factual.generate(v, dist, "redrawn")
        if v.name in abduction.uncoupled:
            return factual.generate(v, dist, abduction.uncoupled[v.name])
        if v.name in abduction.recoupled:
            return v.noise.to_value(dist, self._recoupled_noise(v, dist))
        if v.name not in abduction.known:
            return factual.generate(v, dist)
        seen = factual.to_explain(v)
        in_one_step = v.noise.shortcut(factual.mechanisms[v.name].dist, seen, dist)
        if in_one_step is not None:
            return in_one_step
        return v.noise.to_value(dist, factual.recover_noise(v, seen))

    def _still_masked_cells(self, v: Variable) -> Tensor | None:
        """The observed cells that are masked out both in fact and in this world, rows first.

        No mechanism acts on them, so they keep their values.
        """
        observed = self.draw.arrays.get(ObservedCells(v.name))
        if observed is None or v.name not in self.factual.mechanisms:
            return None
        before, after = (world.mechanisms[v.name].masked_out for world in (self.factual, self))
        if before is None or after is None:
            return None
        return (observed == 1) & v.rows_first((before & after).expand(v.model_shape(self.draw.n)))

    def _recoupled_noise(self, v: Variable, dist: Distribution) -> Tensor:
        """The noise after `World.recouple`, where each level of `across` has a score of its own.

        The scores have the correlation `rho`, and that of the factual level is the abducted noise.
        """
        rho, across = self.abduction.recoupled[v.name]
        level = across.select(self.values[across.variable.name])
        factual_level = across.select(self.factual.values[across.variable.name])
        position, rows, copies = self.draw.position, self.draw.rows, self.abduction.copies

        def normal(purpose: str, series: Tensor | int) -> Tensor:
            key = self.abduction.key(purpose, v.name)
            if copies:  # each series needs a lattice of its own, and a draw picks it
                return keyed.normal(key, position + series * 2**40, rows, v.shape, copies)
            return keyed.normal(key, position, rows + series * 2**40, v.shape)

        kept, fresh = v.rows_first(self.factual.noise(v, dist)), normal("own level", level.long())
        if rho < 0:  # possible only with two levels, so that no third needs a part in common
            other = rho * kept + (1 - rho**2) ** 0.5 * fresh
        else:
            other = rho * kept + (1 - rho) ** 0.5 * (fresh + rho**0.5 * normal("other levels", 0))
        return v.to_model(torch.where(padded(level == factual_level, kept.dim()), kept, other))

    def _unless_untouched(self, v: Variable, value: Tensor) -> Tensor:
        """Where no parent has changed, the factual value: exactly, not up to rounding."""
        if v.name not in self.abduction.known or v.name in self.abduction.redrawn:
            return value
        factual = self.factual.values
        if self.abduction.program.rows.kind is RowKind.UNPROVEN:  # any row may be a parent
            return torch.where(value.isclose(factual[v.name], 1e-11, 1e-13), factual[v.name], value)
        by_row = v.per_unit and not self.abduction.program.rows.interfere
        touched = torch.zeros((), dtype=torch.bool)
        for name in self.plan.parents[v.name]:
            if self.values[name] is not factual[name]:
                differs = self.values[name] != factual[name]
                if by_row and self.variables[name].per_unit:
                    touched = touched | differs.reshape(self.draw.n, -1).any(1)
                else:
                    touched = touched | differs.any()
        return torch.where(padded(touched, value.dim()), value, factual[v.name])
