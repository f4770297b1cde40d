"""Working out the least that must be computed to answer a question in a world."""

from collections.abc import Callable, Collection, Mapping, Sequence
from graphlib import TopologicalSorter
from typing import NamedTuple

from torch import Tensor

from cfpp.errors import NoiseError, QueryError
from cfpp.noise.families import Distribution
from cfpp.program.facts import Facts
from cfpp.program.settings import Factual, Setting
from cfpp.program.stream import Stream, inputs_of
from cfpp.program.variables import Program, Variable, closure


class Ask(NamedTuple):
    """A variable's "value", "natural" value or "noise", or a function of its mechanism.

    The function gets the distribution, and a tensor in the shape that the model gives the value.
    It returns an array with those leading axes.
    """

    variable: str
    what: str | Callable[[Distribution, Tensor], Tensor] = "value"


def no_noise(variable: Variable) -> NoiseError:
    return NoiseError(
        f"The intervention reaches {variable.name!r}, whose noise is unknown: "
        f"{variable.noise_problem}. Give it a coupling of your own with "
        f"`SCM(model, noise={{{variable.name!r}: ...}})` (see `cfpp.noise.Noise`)."
    )


def _passes(
    program: Program, inputs: Mapping[str, Collection[str]], preset: Collection[str]
) -> int:
    """How often the model must run. An `obs=` argument gets its site's value only on the next."""
    place = {name: i for i, name in enumerate(program.variables)}
    depth: dict[str, int] = {}
    waiting = {
        name: [p for p in own if p in inputs and p not in preset] for name, own in inputs.items()
    }
    for name in TopologicalSorter(waiting).static_order():
        read = {s.name for s in program.variables[name].reads if s.origin == "argument"}

        def late(parent: str, name: str = name, read: set[str] = read) -> bool:
            argument = program.variables[parent].argument
            by_argument = argument in read or bool(argument and program.branched)
            return by_argument or place[parent] > place[name]

        depth[name] = max((depth[p] + late(p) for p in waiting[name]), default=0)
    return 1 + max(depth.values(), default=0)


class Plan:
    def __init__(self, facts: Facts, settings: Sequence[Setting], asks: Sequence[Ask]) -> None:
        self.facts, self.asks = facts, asks
        program, variables = facts.program, facts.program.variables
        by_variable: dict[str, list[Setting]] = {}
        for setting in settings:
            by_variable.setdefault(setting.target.variable.name, []).append(setting)
        reached = program.descendants([*by_variable, *facts.redrawn])
        across = {k: r.across.variable.name for k, r in facts.recoupled.items()}
        for _ in across:  # a recoupled site follows the level, whether or not its mechanism does
            reached |= program.descendants(k for k, level in across.items() if level in reached)
        self.parents = {
            k: v.parents | ({across[k]} if k in across else set()) for k, v in variables.items()
        }
        ruled = {k for k, own in by_variable.items() if any(s.is_rule for s in own)}
        # Variables whose set value owes nothing to their mechanism.
        self.preset = {
            k for k, own in by_variable.items() if k not in ruled and own[0].target.column is None
        }
        examined = {a.variable for a in asks if a.what not in ("value", "noise")}

        def inputs(name: str) -> set[str]:
            if name not in reached or (name in self.preset and name not in examined):
                return set()
            if name not in ruled:
                return set(self.parents[name])
            before = (k for k in variables if program.order[k] < program.order[name])
            arguments = (k for k, v in variables.items() if not v.is_site and k != name)
            return {k for k in (*before, *arguments) if variables[k].kind != "factor"}

        self._inputs_of = inputs
        needed = closure((a.variable for a in asks if a.what != "noise"), inputs)
        self.settings = {k: own for k, own in by_variable.items() if k in needed}
        # Sites that the second half of the work visits, and those whose mechanism it changes.
        self.changed = {k: inputs(k) for k in needed & reached if variables[k].is_site}
        self.replayed = {
            k
            for k in self.changed
            if self.changed[k] & reached & self.parents[k] or k in facts.redrawn
        }
        self.grid = list(
            dict.fromkeys(d for own in self.settings.values() for s in own for d in s.grid)
        )

        held = {
            k for k, own in self.settings.items() if any(isinstance(s.value, Factual) for s in own)
        }
        natural = needed - self.replayed - (self.preset - examined)
        # Sites of which only the new mechanism is wanted, so that their noise is not.
        valued = {a.variable for a in asks if not callable(a.what)}.union(*self.changed.values())
        self.unvalued = {
            k for k in self.replayed - valued - set(by_variable) if variables[k].kind == "sample"
        }
        abducted = (self.replayed - self.unvalued - facts.redrawn) & facts.known
        abducted |= {a.variable for a in asks if a.what == "noise"}
        inspected = {a.variable for a in asks if callable(a.what)}
        inspected |= {k for k in examined if variables[k].kind == "deterministic"}
        visited = abducted | (inspected - self.replayed)

        def factual_inputs(name: str) -> frozenset[str]:
            idle = name in facts.complete and name not in visited
            return frozenset() if idle else variables[name].parents

        levels = {across[k] for k in self.replayed & across.keys()}
        self.factual = closure(natural | held | visited | levels, factual_inputs)
        # Arguments cost nothing, and a model may take a count of groups from any of them.
        self.factual |= {v.name for v in program.carried.values()} & facts.observed
        self.visited = {
            k: variables[k].parents
            for k in self.factual
            if variables[k].is_site and (k in visited or k not in facts.complete)
        }
        self.factual_passes = _passes(program, self.visited, facts.complete)
        self.passes = _passes(program, self.changed, self.preset)

        for name in (self.replayed - self.unvalued) | {
            a.variable for a in asks if a.what == "noise"
        }:
            if variables[name].noise_problem:
                raise no_noise(variables[name])
        for ask in asks:
            if not variables[ask.variable].is_site and ask.variable not in (
                *facts.known,
                *self.preset,
            ):
                raise QueryError(f"The argument {ask.variable!r} was not given for these units.")
        # A site with no known noise is sampled directly, a draw and a whole table at a time.
        self.loop = any(variables[k].noise_problem for k in self.visited if k not in facts.complete)
        streams = [
            s.value for own in self.settings.values() for s in own if isinstance(s.value, Stream)
        ]
        self.inputs = inputs_of(streams)
        self.whole_table = (
            self.loop
            or any(stream.whole_table for stream in streams)
            or not program.tileable
            or bool(ruled & needed)
            or any(variables[k].whole_table for k in (*self.visited, *self.changed))
        )

    def grid_of(self, ask: Ask) -> list[str]:
        """The dimensions of the interventions that reach an answer."""
        if not self.grid:
            return []
        reaching = closure([ask.variable], self._inputs_of) if ask.what != "noise" else set()
        reaching -= {ask.variable} if ask.what == "natural" else set()
        dims = {
            d for k in reaching & self.settings.keys() for s in self.settings[k] for d in s.grid
        }
        return [dim for dim in self.grid if dim in dims]
