"""Step two, action: replacing a variable's mechanism by the values that `do` gives."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch import Tensor

from cfpp.compiling.unbatched import anywhere
from cfpp.data.labels import Labels
from cfpp.errors import NoiseError, QueryError, listing
from cfpp.handlers.base import as_tensor, fit_to
from cfpp.handlers.do import SoFar
from cfpp.noise import Default, keyed
from cfpp.noise.families import Distribution
from cfpp.runtime.isolation import isolated
from cfpp.runtime.text_comparisons import comparing_text
from cfpp.runtime.tiles import cut
from cfpp.structure.evidence import violations
from cfpp.structure.variables import Program, Target, padded
from cfpp.worlds.abduction import Abduction, FactualDraw
from cfpp.worlds.lazy.tiled_array import TiledArray
from cfpp.worlds.problems import Problems


class Factual:
    """As a value for `do`: whatever the variable was in fact."""


class InterventionKind(NamedTuple):
    """What an intervention sets, and how, whatever its value."""

    variable: str
    column: int | None
    is_outright: bool
    is_partial: bool
    is_factual: bool


@dataclass(frozen=True, eq=False)
class Intervention:
    """One item of a `do`: a variable or a column of it, and the value that it is given."""

    name: str  # as the user gave it
    target: Target
    # An array or a tiled array over (draws or 1, rows or 1, *target.shape, *grid), a distribution,
    # a rule, or Factual.
    value: Any
    grid: tuple[str, ...] = ()
    # It differs between units, and may have been computed from any variable.
    of_unknown_origin: bool = False
    is_partial: bool = False  # where its array is NaN, the variable is left as it would be
    reads: frozenset[str] | None = None  # the only variables that a rule reads, if they are known

    @cached_property
    def kind(self) -> InterventionKind:
        how = self.is_outright, self.is_partial, isinstance(self.value, Factual)
        return InterventionKind(self.target.variable.name, self.target.column, *how)

    @property
    def is_outright(self) -> bool:
        """Whether the variable's mechanism has no say under it."""
        return self.target.column is None and not (self.is_rule or self.is_partial)

    @property
    def is_random(self) -> bool:
        return isinstance(self.value, torch.distributions.Distribution)

    @property
    def is_rule(self) -> bool:
        return callable(self.value) and not self.is_random

    def tile(
        self, abduction: Abduction, draws: slice, rows: slice, point: Mapping[str, int]
    ) -> Tensor:
        """The values of an array or a distribution, over (draws or 1, rows or 1, ...)."""
        at: Any = (..., *(point[dim] for dim in self.grid))
        if isinstance(self.value, TiledArray):
            return self.value.read(draws, rows)[at]
        if not self.is_random:
            return cut(self.value[at], draws, rows)
        n = len(abduction.units) if self.target.variable.per_unit else 1
        # The distribution may have other parameters for each unit.
        is_by_unit = len(self.value.shape()) > len(self.target.shape) and n > 1
        positions = torch.arange(n) if is_by_unit or n == 1 else torch.arange(rows.start, rows.stop)
        with isolated(), torch.no_grad():
            down = torch.arange(draws.start, draws.stop)[:, None]
            values = self.draw(self.value, abduction, down, positions)
        return values[:, rows] if is_by_unit else values

    def draw(self, dist: Distribution, abduction: Abduction, draws: Tensor, rows: Tensor) -> Tensor:
        """Values with noise that is keyed by variable and unit, so that all worlds share it."""
        shape = (len(rows), *self.target.shape)
        batch = shape[: len(shape) - len(dist.event_shape)]
        fit_to(
            torch.empty(()).expand(dist.batch_shape + dist.event_shape),
            torch.Size(shape),
            None,
            self.name,
        )
        dist, noise = dist.expand(batch), Default()
        key = abduction.key("do", self.target.variable.name, str(self.target.column))
        try:
            return noise.to_value(dist, keyed.normal(key, draws, rows, noise.shape(dist)[1:]))
        except NoiseError as error:
            raise NoiseError(
                f"The distribution given for {self.name!r} has no known noise: {error}. "
                "Draw the values yourself, and pass them as an array."
            ) from None

    def place(self, value: Tensor, into: Tensor) -> Tensor:
        """The variable's whole value, once this intervention has replaced its part of it."""
        v = self.target.variable
        value = value if v.per_unit else value[0]
        if self.target.column is None:
            placed = value.expand(into.shape)
        else:
            chosen = torch.arange(v.example.numel()).reshape(v.shape) == self.target.column
            placed = torch.where(chosen, padded(value, into.dim()), into)
        return torch.where(placed.isnan(), into, placed) if self.is_partial else placed

    def _refuse_truth_as_label(self) -> None:
        """True is the second label, which among sorted words need not be the treatment."""
        labels = self.target.labels
        if labels and not (labels.numbers or labels.declared or labels.are_no_and_yes):
            raise QueryError(
                f"The rule for {self.name!r} gives True or False, but its labels are "
                f"{listing(labels.levels)}, with codes from 0. Say which is meant, as in "
                "`torch.where(condition, 1, 0)`."
            )

    def follow(
        self, so_far: "Readable", abduction: Abduction, draw: Tensor, rows: Tensor
    ) -> Tensor:
        """What a rule gives, over (rows or 1, ...)."""
        rows = rows if self.target.variable.per_unit else torch.zeros(1, dtype=torch.long)

        def once() -> Tensor:
            result = so_far.give_to(self.value)
            if isinstance(result, torch.distributions.Distribution):
                return self.draw(result, abduction, draw, rows)
            if isinstance(result, pd.Series):
                places = abduction.units.positions(result.index, f"The rule for {self.name!r}")
                result = as_tensor(result.to_numpy()[places])[rows]
            if isinstance(result, str) and self.target.labels:
                result = code_in_rule(self.target.labels, result, self.name)
            elif as_tensor(result).dtype == torch.bool or isinstance(result, bool):
                self._refuse_truth_as_label()
            shape = torch.Size((len(rows), *self.target.shape))
            return fit_to(as_tensor(result).double(), shape, None, self.name)

        value = once()
        if anywhere((value - once()).abs() > 0):
            raise QueryError(
                f"The rule for {self.name!r} draws random numbers, which worlds could not share. "
                "Return a distribution instead, as in `lambda v: dist.Bernoulli(...)`."
            )
        return value


def set_outright(interventions: Iterable[Intervention]) -> set[str]:
    """The variables whose mechanisms have no say under these interventions."""
    return {s.target.variable.name for s in interventions if s.is_outright}


def code_in_rule(labels: Labels, label: str, name: str) -> int:
    if (code := labels.code(label)) is None:
        raise QueryError(f"{name!r} has no level {label!r}. {labels.hint(label)}")
    return code


class Readable(Mapping[str, Tensor]):
    """The variables that a rule can read: units first, and labels as their codes."""

    def __init__(self, program: Program, last: str, read: Callable[[str], Tensor]) -> None:
        self._program, self._last, self._read = program, program.order[last], read
        self._handed_out: list[tuple[Tensor, str]] = []

    def _is_visible(self, name: str) -> bool:
        v = self._program.target(name).variable
        return v.is_given or self._program.order[v.name] <= self._last

    def __getitem__(self, name: str) -> Tensor:
        if not self._is_visible(name):
            return SoFar(dict.fromkeys(self))[name]
        target = self._program.target(name)
        return self.named(target.select(self._read(target.variable.name)).clone(), name)

    def named(self, value: Tensor, name: str) -> Tensor:
        """Note that a tensor holds a variable's values, so that it can be compared with labels."""
        self._handed_out.append((value, name))
        return value

    def levels(self, name: str) -> tuple[Any, ...]:
        return self._program.target(name).levels

    def code(self, name: str | None, label: str) -> int:
        if name is None or not (labels := self._program.target(name).labels):
            raise QueryError(
                f"A rule has the text {label!r} where a number is needed. Text can stand only for "
                "a label of a variable as it was read, as in `v['arm'] == 'low'`."
            )
        return code_in_rule(labels, label, name)

    def give_to(self, rule: Callable[["Readable"], Any]) -> Any:
        """Call a rule, in which a variable may be compared with one of its labels."""

        def code_of(tensor: Tensor, label: str) -> int:
            return self.code(next((k for t, k in self._handed_out if t is tensor), None), label)

        with comparing_text(code_of):
            return rule(self)

    def supplied(self, name: str) -> Tensor:
        """A variable that the user has no name for."""
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._program.names and self._is_visible(str(name))

    def __iter__(self) -> Iterator[str]:
        return filter(self._is_visible, self._program.names)

    def __len__(self) -> int:
        return len(list(iter(self)))


def act(
    interventions: Sequence[Intervention],
    natural: Tensor,
    values: Mapping[str, Tensor],
    factual: FactualDraw,
) -> Tensor:
    """A variable's value in one draw, once the `interventions` on it replace its `natural` one.

    `values` holds the changed world so far, for rules to read.
    """
    v, abduction, draw = interventions[0].target.variable, factual.abduction, factual.draw

    def read(name: str) -> Tensor:
        return natural if name == v.name else values[name]

    value = natural
    for intervention in interventions:
        if isinstance(intervention.value, Factual):
            part = intervention.target.select(factual.values[v.name])
            part = part if v.per_unit else part[None]
        elif intervention.is_rule:
            so_far = Readable(abduction.program, v.name, read)
            with draw.arithmetic():
                part = intervention.follow(so_far, abduction, draw.position, draw.rows)
        else:
            part = draw.arrays[intervention]
        if intervention.is_rule or intervention.is_random:
            _check(intervention, part, factual.problems)
        value = intervention.place(part, value)
    return value


def _check(intervention: Intervention, value: Tensor, problems: Problems) -> None:
    """For values that are known only as the model runs. Others are checked in `do`."""
    rules = [(~value.isfinite(), "it must be finite."), *violations(intervention.target, value)]
    for bad, rule in rules:
        message = "The intervention gives {name} a value that it cannot take {where}: " + rule
        rows = bad.reshape(len(bad), -1).any(1)
        problems.flag_rows(intervention.target.variable, message, intervention.name, rows)
