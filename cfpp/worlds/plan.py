"""Working out the least that must be computed to answer a question in a world."""

from collections.abc import Callable, Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import Literal, NamedTuple

from torch import Tensor

from cfpp.errors import NoiseError, QueryError
from cfpp.noise.families import Distribution
from cfpp.structure.operators import closure
from cfpp.structure.variables import Program, Variable
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.intervention import Factual, Intervention
from cfpp.worlds.lazy.tiled_array import TiledArray, inputs_of

Wanted = (
    Literal["value", "factual", "natural", "noise", "modelled"]
    | Callable[[Distribution, Tensor], Tensor]
)


class Output(NamedTuple):
    """A variable's "value", "factual" or "natural" value, "noise", or a function of its mechanism.

    "modelled" is the value too, but NaN in the observed cells that a mask leaves out of the model.

    The function gets the distribution, and a tensor in the shape that the model gives the value.
    It returns an array with those leading axes.
    """

    variable: str
    what: Wanted = "value"


def no_noise(variable: Variable) -> NoiseError:
    if variable.family.endswith("HMM"):
        return NoiseError(
            f"The intervention reaches {variable.name!r}, a {variable.family}, which sums out its "
            "states and so has no noise for each step. Write the steps as sites: in a loop, "
            '`z = pyro.sample(f"z_{t}", dist.Normal(a * z, s))` and then '
            '`pyro.sample(f"y_{t}", dist.Normal(z + b * x[:, t], r))`. Or give the table a '
            "row for each step, and read the last state with `cfpp.lag`."
        )
    return NoiseError(
        f"The intervention reaches {variable.name!r}, whose noise is unknown: "
        f"{variable.noise_problem}. Give it a coupling of your own with "
        f"`SCM(model, noise={{{variable.name!r}: ...}})` (see `cfpp.noise.Noise`)."
    )


def _passes(
    program: Program, inputs: Mapping[str, Collection[str]], preset: Collection[str]
) -> int:
    """How often the model must run for these sites, each of which waits for its `inputs`.

    Once is enough, unless a line reads an `obs=` argument before its site has given it a value.
    """
    place = {name: i for i, name in enumerate(program.variables)}
    waiting = {
        name: [p for p in parents if p in inputs and p not in preset]
        for name, parents in inputs.items()
    }
    extra_passes: dict[str, int] = {}
    for name in TopologicalSorter(waiting).static_order():
        extra_passes[name] = 0
        for parent in waiting[name]:
            too_soon = place[parent] > place[name] or program.reads_early(name, parent)
            extra_passes[name] = max(extra_passes[name], extra_passes[parent] + too_soon)
    return 1 + max(extra_passes.values(), default=0)


class Plan:
    """The least that must run, in fact and under some interventions, to give some outputs.

    Attributes
    ----------
    interventions
        Those that bear on the outputs, by variable.
    preset
        The variables whose set value owes nothing to their mechanism.
    changed
        The sites that prediction visits, each with the variables that it needs.
    replayed
        Those of `changed` whose mechanism differs from the factual one.
    unvalued
        Those of `replayed` of which only the mechanism is wanted, so that their noise is not.
    factual
        The variables whose factual value is needed.
    visited
        The sites that abduction visits, each with its parents.
    """

    def __init__(
        self, abduction: Abduction, interventions: Sequence[Intervention], outputs: Sequence[Output]
    ) -> None:
        self.abduction, self.outputs = abduction, outputs
        self._program, self._variables = abduction.program, abduction.program.variables
        self._follow(interventions)
        self._plan_prediction()
        self._plan_abduction()
        self._refuse_unanswerable()
        self._plan_tiles()

    def _asked(self, *what: str) -> set[str]:
        return {output.variable for output in self.outputs if output.what in what}

    def _follow(self, interventions: Sequence[Intervention]) -> None:
        """Find what the interventions reach, and which of that the outputs need."""
        program, abduction = self._program, self.abduction
        by_variable: dict[str, list[Intervention]] = {}
        for intervention in interventions:
            by_variable.setdefault(intervention.target.variable.name, []).append(intervention)
        self._set = set(by_variable)
        self._rules = {
            name: rules
            for name, of_it in by_variable.items()
            if (rules := [i for i in of_it if i.is_rule])
        }
        self.preset = {k for k in self._set - self._rules.keys() if by_variable[k][0].is_outright}
        # After `recouple`, a site's noise depends on the variable `across`, which is thus a parent.
        self._levels = {k: r.across.variable.name for k, r in abduction.recoupled.items()}
        self.parents = {k: v.causes for k, v in self._variables.items()}
        self._reached = program.descendants([*by_variable, *abduction.redrawn])
        for name, level in self._levels.items():
            self.parents[name] |= {level}
            followers = [k for k, other in self._levels.items() if other in self._reached]
            self._reached |= program.descendants(followers)

        self._inspected = {output.variable for output in self.outputs if callable(output.what)}
        self._examined = self._inspected | self._asked("natural")
        wanted = self._examined | self._asked("value", "modelled")
        self._needed = closure(wanted, self._inputs_of)
        self.interventions = {k: by_variable[k] for k in by_variable if k in self._needed}

    def _inputs_of(self, name: str) -> set[str]:
        """The variables of the changed world that a variable's value there is made from."""
        if name not in self._reached or (name in self.preset and name not in self._examined):
            return set()
        reads = [rule.reads for rule in self._rules.get(name, ())]
        if None not in reads:
            return set(self.parents[name]).union(*filter(None, reads)) - {name}
        order = self._program.order  # a rule may read any argument, and anything before it
        return {
            k
            for k, v in self._variables.items()
            if k != name and v.kind != "factor" and (order[k] < order[name] or v.is_given)
        }

    def _plan_prediction(self) -> None:
        variables = self._variables
        sites = [k for k in self._needed & self._reached if variables[k].is_site]
        self.changed = {name: self._inputs_of(name) for name in sites}
        self.replayed = {
            name
            for name, inputs in self.changed.items()
            if inputs & self._reached & self.parents[name] or name in self.abduction.redrawn
        }
        valued = self._asked("value", "modelled", "natural", "noise").union(*self.changed.values())
        self.unvalued = {
            k for k in self.replayed - valued - self._set if variables[k].kind == "sample"
        }
        self.changed_passes = 0
        if self.replayed or (self.interventions.keys() & self.changed.keys()) - self.preset:
            self.changed_passes = _passes(self._program, self.changed, self.preset)

    def _factual_mechanisms(self) -> set[str]:
        """The sites whose factual mechanism is needed, even if their value is known."""
        abduction, variables = self.abduction, self._variables
        moved = (self.replayed - self.unvalued) & abduction.known
        for_noise = (moved - abduction.redrawn) | self._asked("noise")
        equations = {k for k in self._examined if variables[k].kind == "deterministic"}
        for_outputs = (self._inspected | equations) - self.replayed
        # Which cells a mask leaves out in fact is known only from a run of the site.
        for_masks = {k for k in moved if variables[k].masked}
        for_totals = {k for k in self.replayed if variables[k].total_from_data}
        return (
            for_noise
            | for_outputs
            | for_masks
            | for_totals
            | (self._asked("modelled") - self.preset)
        )

    def _plan_abduction(self) -> None:
        abduction, variables = self.abduction, self._variables
        mechanisms = self._factual_mechanisms()

        def is_computed(name: str) -> bool:
            return name in mechanisms or name not in abduction.complete

        unchanged = self._needed - self.replayed - (self.preset - self._examined)
        held = {
            i.target.variable.name for i in self.all_interventions if isinstance(i.value, Factual)
        }
        levels = {self._levels[k] for k in self.replayed & self._levels.keys()}
        self.factual = closure(
            unchanged | held | mechanisms | levels | self._asked("factual"),
            lambda name: variables[name].parents if is_computed(name) else (),
        )
        # Arguments cost nothing, and a model may take a count of groups from any of them.
        self.factual |= {v.name for v in self._program.carried.values()} & abduction.observed
        self.visited = {
            k: variables[k].parents for k in self.factual if variables[k].is_site and is_computed(k)
        }
        self.factual_passes = _passes(self._program, self.visited, abduction.complete)

    @property
    def all_interventions(self) -> list[Intervention]:
        return [i for of_variable in self.interventions.values() for i in of_variable]

    def _refuse_unanswerable(self) -> None:
        for name in (self.replayed - self.unvalued) | self._asked("noise"):
            if self._variables[name].noise_problem:
                raise no_noise(self._variables[name])
        for name in self.visited.keys() - self.abduction.complete:
            if self._variables[name].total_from_data:
                raise QueryError(
                    f"The total of the Multinomial {name!r} comes from its observed counts, so it "
                    "cannot be drawn for a unit without them. Give the total as a column, and draw "
                    "each class as a `Binomial` of what the classes before it leave."
                )
        for name in (output.variable for output in self.outputs):
            is_given = name in self.abduction.known or name in self.preset
            if not (self._variables[name].is_site or is_given):
                raise QueryError(f"The argument {name!r} was not given for these units.")

    def _plan_tiles(self) -> None:
        """Find what stops the work from being cut up by draws (`loop`) or rows (`whole_table`)."""
        drawn = self.visited.keys() - self.abduction.complete
        # A site with no known noise is sampled directly, a draw and a whole table at a time.
        self.loop = any(self._variables[name].noise_problem for name in drawn)
        self.grid = list(dict.fromkeys(dim for i in self.all_interventions for dim in i.grid))
        arrays = [i.value for i in self.all_interventions if isinstance(i.value, TiledArray)]
        self.inputs = inputs_of(arrays)
        self.whole_table = (
            self.loop
            or any(array.whole_table for array in arrays)
            or bool(self._rules.keys() & self._needed)
            or not self._program.rows.can_split([*self.visited, *self.changed])
        )

    def is_by_row(self) -> bool:
        """Whether all the units of a row of counts get one answer, as their noise has no part."""
        units = self.abduction.units
        if units.repeats is None or self.whole_table or self._asked("noise"):
            return False
        from_noise = (self.factual - self.abduction.observed) | (self.replayed - self.unvalued)
        noisy = (self._variables[name] for name in from_noise)
        if any(v.kind == "sample" and v.per_unit for v in noisy):
            return False
        values = (i.value for i in self.all_interventions if not isinstance(i.value, Factual))
        return all(
            isinstance(value, Tensor | TiledArray) and TiledArray.of(value, units=units).by_row
            for value in values
        )

    def grid_of(self, output: Output) -> list[str]:
        """The dimensions of the interventions that reach an answer."""
        if not self.grid or output.what == "noise":
            return []
        reaching = closure([output.variable], self._inputs_of)
        if output.what == "natural":
            reaching -= {output.variable}
        dims = {
            d
            for k in reaching & self.interventions.keys()
            for s in self.interventions[k]
            for d in s.grid
        }
        return [dim for dim in self.grid if dim in dims]
