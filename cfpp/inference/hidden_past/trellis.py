"""Every way in which the discrete unknowns of a long table can pass from row to row.

A *state* is what a row hands on that the table does not say. An *edge* is one row, entered in one
state, with one value for each of its own discrete unknowns. Edges that hand on the same values end
in the same state, so their number grows with the rows and not with the number of histories.

A value that depends on parameters or on continuous unknowns is *pending*: it is computed at each
evaluation, in an earlier edge that *provides* it. Two pending values are the same only if they are
made from the same inputs.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from cfpp.data.units import Units
from cfpp.errors import DataError, listing
from cfpp.handlers.lags import Lag
from cfpp.inference.density.blocks import patterns
from cfpp.inference.density.roles import Roles, in_rows
from cfpp.inference.density.unknowns import domain, first_top, is_cut_off
from cfpp.runtime.from_data import equations_of_data, has_gaps, settle
from cfpp.structure.evidence import Evidence
from cfpp.structure.variables import Variable, padded

MAX_EDGES = 4_000_000  # beyond one for each row


class DeadEnd(Exception):
    """No edge of this `row` is possible, within the present cut-offs."""

    def __init__(self, row: int) -> None:
        self.row = row


@dataclass(frozen=True)
class Trellis:
    """The edges, in the order of their rows.

    Attributes
    ----------
    rows, before, after
        Each edge's row, and the states that it leaves and enters.
    evidence
        A row for each edge, in which the discrete unknowns are filled in.
    providers
        For each lag, the edge that provides its pending value, or -1.
    levels
        For each lagged variable: how many other pending values must be computed in turn before it.
    runs
        A code for each row. Rows with different codes share no unknown.
    branched
        For each discrete site, the cells of the rows that have an edge for each value.
    tops, sizes
        For each count or stock that is cut off: where, and its size in each edge.
    """

    rows: Tensor
    before: Tensor
    after: Tensor
    evidence: Evidence
    providers: Mapping[Lag, Tensor]
    levels: Mapping[str, Tensor]
    runs: Tensor
    branched: Mapping[str, Tensor]
    tops: Mapping[str, int]
    sizes: Mapping[str, Tensor]


class _States(NamedTuple):
    """The states in which the rows at one place of their runs are entered."""

    rows: Tensor
    numbers: Tensor  # among all states
    # For each lagged variable, over (states, steps back): an edge of that layer with its value.
    memory: Mapping[str, Tensor]


@dataclass
class _Layer:
    """The edges of the rows that are at one place in their runs. Each array is over the edges."""

    rows: Tensor
    states: Tensor  # positions among the layer's own
    cells: dict[str, Tensor]  # NaN where a value is pending or unknown
    sizes: dict[str, Tensor] = field(default_factory=dict)
    levels: dict[str, Tensor] = field(default_factory=dict)

    def take(self, edges: Tensor) -> "_Layer":
        arrays = (
            {k: a[edges] for k, a in d.items()} for d in (self.cells, self.sizes, self.levels)
        )
        return _Layer(self.rows[edges], self.states[edges], *arrays)


class _Exits(NamedTuple):
    """The states that the edges of one layer enter."""

    first_edges: Tensor  # for each state, the first edge into it
    of_edges: Tensor  # for each edge, its state
    memory: Mapping[str, Tensor]  # as in `_States`, but over the edges


def starts_of(is_start: Tensor) -> Tensor:
    """For each position, the last one so far at which a mask holds."""
    return torch.where(is_start, torch.arange(len(is_start)), 0).cummax(0).values


class _Builder:
    """Lays the edges a layer at a time: first those of every run's first row, and so on."""

    def __init__(self, roles: Roles, tops: Mapping[str, int]) -> None:
        self.roles, self.program, self.evidence = roles, roles.program, roles.evidence
        assert roles.evidence.timeline
        self.timeline, program = roles.evidence.timeline, roles.program
        self.lags = {
            k: v for k, v in program.lagged.items() if k.argument in self.timeline.hidden_lags
        }
        self.depths = {v.name: 0 for v in self.lags.values()}  # the longest lag of each
        self.is_joined = torch.zeros(roles.n, dtype=torch.bool)  # to the next row
        for lag, v in self.lags.items():
            self.depths[v.name] = max(self.depths[v.name], lag.steps)
            for steps in range(1, lag.steps + 1):
                self.is_joined[:-steps] |= self.timeline.hidden_lags[lag.argument][steps:]
        self.equations = equations_of_data(program, self.depths)
        is_in_run = self.is_joined | self.is_joined.roll(1)
        self.branched = {
            v.name: cells
            for v in roles.sites
            if v.kind == "sample" and v.discrete
            if (cells := roles.hidden[v.name] & padded(is_in_run, 1 + len(v.shape))).any()
        }
        self._find_domains(tops)
        self.layers: list[_Layer] = []
        self.room = MAX_EDGES

    def _find_domains(self, tops: Mapping[str, int]) -> None:
        """An equation that a count enters may be a stock, which must then be cut off too."""
        variables = self.program.variables
        self.domains = dict[str, Tensor]()
        self.tops = dict[str, int]()
        for name in self.branched:
            top = tops.get(name) or first_top(self.evidence, [name])
            self.domains[name] = domain(variables[name], top)
            if is_cut_off(variables[name], self.domains[name]):
                self.tops[name] = top
        if not self.tops:
            return
        counts = [v.name for v in self.roles.sites if v.discrete]
        for name in self.depths.keys() & self.equations:
            self.tops[name] = tops.get(name) or first_top(self.evidence, counts)

    def _pointers(self, lag: Lag, states: _States, layer: _Layer) -> Tensor:
        """The edge, `lag.steps` layers back, whose value each edge reads; or -1 if it is known."""
        pointers = states.memory[self.lags[lag].name][layer.states, lag.steps - 1]
        return torch.where(self.timeline.hidden_lags[lag.argument][layer.rows], pointers, -1)

    def _entered(self, states: _States) -> _Layer:
        """An edge for each state, with the table's cells and with the lags that the state gives."""
        variables, values = self.program.variables, self.evidence.values
        cells = {k: a[states.rows] for k, a in values.items() if variables[k].per_unit}
        for v in (v for v in self.roles.sites if v.name not in cells and v.kind != "factor"):
            cells[v.name] = torch.full((len(states.rows), *v.shape), torch.nan)
        layer = _Layer(states.rows, torch.arange(len(states.rows)), cells)
        for lag, v in self.lags.items():
            pointers, name = self._pointers(lag, states, layer), lag.argument
            layer.levels[name] = torch.zeros_like(pointers)
            if (is_hidden := pointers >= 0).any():
                earlier, edges = self.layers[-lag.steps], pointers[is_hidden]
                cells[name][is_hidden] = earlier.cells[v.name][edges]
                layer.levels[name][is_hidden] = earlier.levels[v.name][edges] + 1
                layer.levels[name] *= has_gaps(cells[name])
        return layer

    def _branch(self, layer: _Layer, v: Variable, element: int | None) -> _Layer:
        """An edge for each value of one element of a site, or of the whole of it."""
        values, cells = self.domains[v.name], self.branched[v.name][layer.rows]
        is_open = in_rows(cells) if element is None else cells.flatten(1)[:, element]
        counts = torch.where(is_open, len(values), 1)
        if counts.sum() - len(counts) > self.room:
            widest = self.evidence.units.at(layer.rows.mode().values)
            raise DataError(
                f"The unobserved {listing(self.branched)} must be summed over from period to "
                f"period, which takes over {MAX_EDGES:,} combinations, the most {widest}. Observe "
                "more of them, model large counts as continuous amounts, or let their past act "
                "through a short lag, and not through a total that depends on parameters."
            )
        edges = torch.arange(len(counts)).repeat_interleave(counts)
        choices = torch.arange(len(edges)) - (counts.cumsum(0) - counts)[edges]
        layer, is_open = layer.take(edges), is_open[edges]
        site = layer.cells[v.name]
        place = site if element is None else site.view(len(site), -1)[:, element]
        place[is_open] = values[choices[is_open]]
        return layer

    def _possible(self, layer: _Layer) -> _Layer:
        """With its equations computed, and without the edges that are impossible or cut off."""
        given = (self.evidence.given_rows(v.name) for v in self.roles.sites)
        bounded = [
            v.name
            for v, rows in zip(self.roles.sites, given, strict=True)
            if v.kind == "sample" and v.discrete and (rows is None or not rows[layer.rows].any())
        ]
        layer.cells, is_kept = settle(self.program, layer.cells, self.equations, bounded)
        for name in self.branched.keys() & self.evidence.bounds.keys():
            low, high = self.evidence.bounds[name][layer.rows].unbind(-1)
            is_kept = is_kept & ~in_rows((layer.cells[name] < low) | (layer.cells[name] > high))
        places = layer.rows.unique(return_inverse=True)[1]
        for name, top in self.tops.items():
            sizes = layer.cells[name].nan_to_num(0).abs().reshape(len(places), -1).amax(1)
            if name in self.branched:
                sizes = sizes * in_rows(self.branched[name][layer.rows])
            else:  # the part of a stock that the table settles does not count
                least = torch.full([len(places)], torch.inf)
                least.scatter_reduce_(0, places[is_kept], sizes[is_kept], "amin")
                sizes = (sizes - least[places]) * self.timeline.needed_later[name][layer.rows]
            layer.sizes[name], is_kept = sizes, is_kept & ~(sizes > top)
        if (is_dead := places.bincount(is_kept.double()) == 0).any():
            raise DeadEnd(int(layer.rows[is_dead[places]][0]))
        return layer.take(is_kept.nonzero()[:, 0])

    def _is_tied(self, v: Variable, rows: Tensor) -> Tensor:
        """Where a free cell's value may depend on the rest of its row, besides its coordinate."""
        roles, after = self.roles, self.program.descendants([v.name])
        equations = (y for y in roles.sites if y.kind == "deterministic" and y.name in after)
        masks = [roles.interval[v.name][rows]]
        masks += [seen[y.name][rows] for y in equations for seen in (roles.exact, roles.interval)]
        return reduce(torch.logical_or, map(in_rows, masks)) | v.moving_support

    def _representatives(self, layer: _Layer, states: _States) -> dict[str, Tensor]:
        """For each lagged site, the first edge in which it has the same value. Sets its level."""
        edges, zeros = torch.arange(len(layer.rows)), torch.zeros_like(layer.rows)
        is_branched = len(edges) > len(layer.rows.unique_consecutive())
        alike = {lag.argument: self._pointers(lag, states, layer) for lag in self.lags}
        after_all_lags = reduce(torch.maximum, layer.levels.values())
        behind = self.program.ancestors(self.depths)
        for v in (v for v in self.roles.sites if v.name in behind):
            if v.kind == "deterministic":
                inputs = [alike[name] for name in v.parents if name in alike]
                level = reduce(
                    torch.maximum, (layer.levels.get(k, zeros) for k in v.parents), zeros
                )
            else:
                is_tied = self._is_tied(v, layer.rows)
                inputs, level = [edges * is_tied], after_all_lags * is_tied
            is_pending = has_gaps(layer.cells[v.name])
            layer.levels[v.name], alike[v.name] = level * is_pending, edges
            if is_branched:
                columns = [layer.rows, layer.cells[v.name], *(a * is_pending for a in inputs)]
                first, kind = patterns(columns, len(edges))
                alike[v.name] = first[kind]
        return alike

    def _lay(self, states: _States) -> tuple[_Layer, _Exits]:
        """The edges that leave some states, and the states that they enter."""
        layer = self._entered(states)
        for v in (self.program.variables[name] for name in self.branched):
            elements = range(v.example.numel()) if v.shape and v.elementwise else [None]
            for element in elements:
                layer = self._branch(layer, v, element)
        layer = self._possible(layer)
        self.room -= len(layer.rows) - len(layer.rows.unique_consecutive())
        alike, memory = self._representatives(layer, states), {}
        for name, earlier in states.memory.items():
            latest = torch.where(self.timeline.needed_later[name][layer.rows], alike[name], -1)
            pointers = torch.cat([latest[:, None], earlier[layer.states, :-1]], 1)
            memory[name] = torch.where(self.is_joined[layer.rows, None], pointers, -1)
        return layer, _Exits(*patterns([layer.rows, *memory.values()], len(layer.rows)), memory)

    def build(self) -> Trellis:
        is_start = torch.cat([torch.tensor([True]), ~self.is_joined[:-1]])
        alone, first_rows = (
            (is_start & mask).nonzero()[:, 0] for mask in (~self.is_joined, self.is_joined)
        )
        # The rows that are alone come first, each with one edge into a state of its own.
        rows, before, after = [alone], [torch.full_like(alone, -1)], [torch.arange(len(alone))]
        providers = {lag: [before[0]] for lag in self.lags}
        nothing = {k: torch.full((len(first_rows), depth), -1) for k, depth in self.depths.items()}
        states = _States(first_rows, torch.full_like(first_rows, -1), nothing)
        state_count, offsets = len(alone), [len(alone)]  # of each layer's edges
        while len(states.rows):
            layer, (firsts, entered, memory) = self._lay(states)
            for lag in self.lags:
                # A pointer counts from the start of its layer. No edge reads before the first.
                start = offsets[max(len(self.layers) - lag.steps, 0)]
                earlier = start + self._pointers(lag, states, layer)
                providers[lag].append(torch.where(layer.levels[lag.argument] > 0, earlier, -1))
            self.layers.append(layer)
            rows.append(layer.rows)
            before.append(states.numbers[layer.states])
            after.append(state_count + entered)
            offsets.append(offsets[-1] + len(layer.rows))
            going_on = self.is_joined[layer.rows[firsts]].nonzero()[:, 0]
            kept = {name: pointers[firsts[going_on]] for name, pointers in memory.items()}
            states = _States(layer.rows[firsts[going_on]] + 1, state_count + going_on, kept)
            state_count += len(firsts)
        order = torch.cat(rows).argsort(stable=True)
        places = torch.cat([order.argsort(), torch.tensor([-1])])

        def joined(of_alone: Tensor, of_layers: list[Tensor]) -> Tensor:
            return torch.cat([of_alone, *of_layers])[order]

        zeros, edge_rows = torch.zeros_like(alone), torch.cat(rows)[order]
        filled = {
            name: joined(self._cells(name)[alone], [layer.cells[name] for layer in self.layers])
            for name in (*self.branched, *(lag.argument for lag in self.lags))
        }
        return Trellis(
            edge_rows,
            torch.cat(before)[order],
            torch.cat(after)[order],
            self._evidence_of(edge_rows, filled),
            {lag: places[torch.cat(parts)[order]] for lag, parts in providers.items()},
            {k: joined(zeros, [layer.levels[k] for layer in self.layers]) for k in self.depths},
            is_start.cumsum(0) - 1,
            self.branched,
            self.tops,
            {
                k: joined(zeros.double(), [layer.sizes[k] for layer in self.layers])
                for k in self.tops
            },
        )

    def _cells(self, name: str) -> Tensor:
        shape = self.roles.n, *self.program.variables[name].shape
        return self.evidence.values.get(name, torch.tensor(torch.nan).expand(shape))

    def _evidence_of(self, rows: Tensor, filled: Mapping[str, Tensor]) -> Evidence:
        """With a filler for each lag that is pending."""
        evidence, variables = self.evidence, self.program.variables
        values = {k: a[rows] if variables[k].per_unit else a for k, a in evidence.values.items()}
        bounds = {name: cells[rows] for name, cells in evidence.bounds.items()}
        pending = {}
        for name, cells in filled.items():
            if name not in self.branched:
                pending[name] = has_gaps(cells)
                cells = torch.where(cells.isnan(), values[name], cells)
            elif name in bounds:
                bounds[name] = bounds[name].masked_fill(
                    self.branched[name][rows, ..., None], torch.nan
                )
            values[name] = cells
        return Evidence(
            Units(evidence.units.index[rows.numpy()], noun=evidence.units.noun),
            values,
            bounds,
            design=evidence.design,
            weights=None if evidence.weights is None else evidence.weights[rows],
            timeline=replace(self.timeline.take(rows), hidden_lags=pending),
        )


def trellis_of(roles: Roles, tops: Mapping[str, int]) -> Trellis:
    """With counts and stocks cut off at their `tops`, or at a first guess."""
    return _Builder(roles, tops).build()
