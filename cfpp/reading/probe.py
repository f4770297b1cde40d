"""Trying a model on changed rows, for what the rules on its operators cannot tell.

A probe can show that rows interact, and never that they do not. So a model that needs one is run on
the whole table (unless its own `if` takes rows apart), and is probed again at each `do`.
"""

import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from cfpp.errors import ModelError
from cfpp.handlers.sites import Site
from cfpp.reading.capture import Capture, hidden_randomness
from cfpp.runtime.batcher import Draw, DrawBatcher
from cfpp.runtime.execution import ModelFailure, attempt
from cfpp.runtime.model_run import ModelRun, expression
from cfpp.runtime.tiles import Results, Tile
from cfpp.structure import validity
from cfpp.structure.rows import RowKind
from cfpp.structure.variables import Program, Variable, padded

Values = dict[str, Tensor]


class RowsInteract(ModelError):
    """One row's values reach another's, in a model that does not declare interference."""

    def __init__(self, name: str, cause: str = "", through_prior: bool = False) -> None:
        what = f"the prior of {name!r}, and so" if through_prior else f"site {name!r} in"
        how = f", through {cause}" if cause else ""
        super().__init__(
            f"One row's values reach {what} other rows{how}. If the model computes a constant "
            "from a column, as in `x - x.mean()`, compute it outside the model: otherwise shifting "
            "`x` would have no effect. If units really affect each other, declare it with "
            "`SCM(model, interference=True)`."
        )


def density(v: Variable, site: Site, value: Tensor) -> Tensor:
    return validity.log_density(site["fn"], value)


def mechanisms(
    program: Program,
    values: Values,
    n: int,
    params: Mapping[str, Tensor] | None = None,
    measure: Callable[[Variable, Site, Tensor], Tensor] = density,
) -> Values:
    """Numbers for each site and row that change whenever its mechanism does."""

    def run(draw: Draw) -> Results:
        results = Results({}, {})

        def choose(v: Variable, site: Site) -> Tensor:
            if v.kind == "sample":
                value = numbers = draw.arrays[v.name]
                if v.per_unit or site["fn"].shape() == v.shape:
                    numbers = v.by_row(measure(v, site, v.to_model(value)), draw.n)
            else:
                value = numbers = expression(v, site, draw.n)
            results.put(v.name, numbers, v.per_unit)
            return value

        sites = [v.name for v in program.variables.values() if v.is_site]
        ModelRun(
            draw, params or program.initial_params(), dict(draw.arrays), sites, choose
        ).execute()
        return results

    results = DrawBatcher(program, run)(Tile.of_one_draw(program, values, n))
    return {name: numbers[0] for name, numbers in results.merged().items()}


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, rtol=1e-10, atol=1e-13, equal_nan=True)


def values_in(program: Program, capture: Capture) -> Values:
    """The values that a capture gave to the arguments and the sample sites."""
    values, n = {}, capture.rows or 1
    for name, v in program.variables.items():
        if v.kind == "sample":
            values[name] = v.from_model(capture.sites[name].value, n)
        elif v.kind == "argument":
            values[name] = v.from_model(capture.arguments[v.argument or ""], n)
    return values


def _halves(n: int, thorough: bool) -> Iterator[Tensor]:
    """Ways to keep some rows. If `thorough`, every row is kept while every other is changed."""
    bits = range((n - 1).bit_length()) if thorough else [0]
    for kept in ((torch.arange(n) >> bit) % 2 == 0 for bit in bits):
        yield from (kept, ~kept)


class RowProbe:
    """A program's mechanisms at some `values` of its `n` rows, to compare with those at others."""

    def __init__(
        self, program: Program, values: Values, n: int, params: Values | None = None
    ) -> None:
        self.program, self.values, self.n, self.params = program, values, n, params
        # Python may have to take each row's own branch.
        self._runnable = replace(program, rows=replace(program.rows, kind=RowKind.BRANCHING))
        if program.rows.one_unit:
            self._runnable = program

    def _mechanisms(self, values: Values, n: int) -> Values:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # what made-up rows cause is not the user's concern
            return mechanisms(self._runnable, values, n, self.params)

    @cached_property
    def _base(self) -> Values:
        return self._mechanisms(self.values, self.n)

    def refuse_hidden_randomness(self) -> None:
        """Random numbers from NumPy or Python reach torch as constants, so only a rerun tells."""
        for name, again in self._mechanisms(self.values, self.n).items():
            if not _same(self._base[name], again):
                raise hidden_randomness(name)

    def differences_on_parts(self) -> frozenset[str] | None:
        """The shared sites that differ on a part of the rows; or None, if a unit's site does.

        The number of rows reaches torch as a plain number, so no rule can follow it.
        """
        variables, differing = self.program.variables, set()
        second_half_reversed = torch.arange(self.n - 1, self.n // 2, -1)
        one_row, one_row_twice = torch.tensor([1]), torch.tensor([2, 2])
        for rows in (second_half_reversed, one_row, one_row_twice):
            part = {k: a[rows] if variables[k].per_unit else a for k, a in self.values.items()}
            alone = attempt(self._mechanisms, part, len(rows))
            if isinstance(alone, ModelFailure):
                return None
            for name, numbers in alone.items():
                if variables[name].per_unit and not _same(self._base[name][rows], numbers):
                    return None
                if not variables[name].per_unit and not _same(self._base[name], numbers):
                    differing.add(name)
        return frozenset(differing)

    def watch(self, change: Values, thorough: bool) -> frozenset[str] | None:
        """Give some rows these other values, and refuse the model if any of the rest respond.

        Returns the shared sites that follow the rows, or None if the model rejects the values.
        """
        pooled = set()
        for kept in _halves(self.n, thorough):
            mixed = {
                name: torch.where(padded(kept, other.dim()), self.values[name], other)
                for name, other in change.items()
            }
            changed = attempt(self._mechanisms, self.values | mixed, self.n)
            if isinstance(changed, ModelFailure):
                return None
            for name, after in changed.items():
                before = self._base[name]
                if self.program.variables[name].per_unit:
                    if not _same(before[kept], after[kept]):
                        raise RowsInteract(name)
                elif before.shape == after.shape and not _same(before, after):
                    pooled.add(name)
        return frozenset(pooled)

    def pooled_sites(self, others: Values, thorough: bool) -> frozenset[str]:
        """`watch`, with every variable changed at once, or if that is rejected, fewer."""
        gentle, bold = self._changes(others)
        pooled = self.watch(gentle | bold, thorough)
        if pooled is not None:
            return pooled
        smaller = [gentle, *({name: value} for name, value in (gentle | bold).items())]
        return frozenset[str]().union(*(self.watch(change, thorough) or () for change in smaller))

    def _changes(self, others: Values) -> tuple[Values, Values]:
        """Other values for every row: within each column's range, and for amounts past its ends."""
        gentle, bold = {}, {}
        for name, value in self.values.items():
            v = self.program.variables[name]
            if not v.per_unit:
                continue
            if v.classes == 2 or v.example.dtype == torch.bool:
                gentle[name] = 1 - value
            else:
                gentle[name] = others[name][torch.randint(self.n, (self.n,))]
            if v.kind == "argument" and not (v.discrete or v.lookups):
                step = (value.amax(0) - value.amin(0) + 1).ceil()
                bold[name] = value + step * (torch.randint(2, value.shape) * 2 - 1)
        return gentle, bold
