"""Each row's likelihood with its free cells integrated out, by the trapezoid rule.

A sampler cannot do this where a row's likelihood is raised to a weight, or divides another. The
integral is over the cells' normal scores, on a cubic lattice within a ball. For a smooth integrand
the error falls faster than any power of the step (Trefethen and Weideman 2014), and
`revision.replanned` makes the lattice finer until that no longer matters.
"""

import copy
from collections.abc import Hashable, Mapping
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from cfpp.errors import ModelError, listing
from cfpp.inference.density import blocks
from cfpp.inference.density.row_likelihood import Evaluation, RowLikelihood, State
from cfpp.inference.density.terms import NEVER
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.hidden_past.likelihood import likelihood_of

MAX_CELLS = 4  # free cells of one row
MAX_NODES = 2_000_000  # over all the distinct rows


def _cannot_integrate(unknowns: Unknowns, why: str) -> ModelError:
    names = listing(unknowns.free)
    if not unknowns.plan.is_selection:
        return ModelError(
            f"Each row's likelihood is needed here, with its unobserved {names} integrated out, "
            f"but {why}. Observe more of those values, or sum them into fewer sites. For clusters "
            "you can instead use `cfpp.groups`, and for weights you can put the columns that "
            "decided them in the model, and pass `weights=` only to the question."
        )
    return ModelError(
        f"The chance of selection is an integral over {names}, but {why}. Pass covariates as "
        "arguments of the model, not as sites, and let selection depend on them smoothly."
    )


@cache
def _lattice(cells: int, fineness: int) -> tuple[Tensor, Tensor]:
    """Points over (nodes, cells), and the logs of weights that sum to 1."""
    step, radius = 0.8 / 1.5**fineness, 5.6 + 0.5 * fineness
    steps_out = int(radius / step)
    line = torch.arange(-steps_out, steps_out + 1, dtype=torch.float64) * step
    points = torch.zeros(1, 0, dtype=torch.float64)
    for _ in range(cells):
        points = torch.cat(
            [points.repeat_interleave(len(line), 0), line.repeat(len(points))[:, None]], 1
        )
        points = points[points.norm(dim=1) <= radius]
    return points, (-0.5 * points.square().sum(1)).log_softmax(0)


def _check_integrable(unknowns: Unknowns) -> None:
    if unknowns.roles.are_coupled:
        raise _cannot_integrate(unknowns, "the units affect each other")
    for name in unknowns.free:
        v = unknowns.program.variables[name]
        if v.noise_problem or not v.elementwise or v.noise_shape != v.shape:
            raise _cannot_integrate(unknowns, f"the {v.family} {name!r} is not a set of scalars")


class RowIntegrals:
    """The log likelihood of some rows, of which equal ones are evaluated once if `merge`.

    If the unknowns are not to be integrated, it is that of `likelihood`. Otherwise `likelihood`
    has each distinct row once for every node of its lattice.

    Attributes
    ----------
    kind
        For each of the rows, its place among the distinct ones.
    """

    def __init__(self, unknowns: Unknowns, rows: Tensor, merge: bool = True) -> None:
        self.unknowns, self._log_weights = unknowns, list[tuple[int, Tensor]]()
        if not unknowns.are_integrated:
            self.likelihood = likelihood_of(unknowns, rows, merge)
            self.kind = self.likelihood.kind
            return
        _check_integrable(unknowns)
        first = kind = torch.arange(len(rows))
        if merge and unknowns.program.rows.can_split(v.name for v in unknowns.roles.shared):
            evidence, variables = unknowns.evidence, unknowns.program.variables
            given = (*evidence.values.items(), *evidence.bounds.items())
            columns = [cells[rows] for name, cells in given if variables[name].per_unit]
            first, kind = blocks.patterns(columns, len(rows))
        masks = [mask[rows[first]].reshape(len(first), -1) for mask in unknowns.free.values()]
        cells = torch.cat(masks, 1)
        order = cells.sum(1).argsort(stable=True)  # rows with as many free cells go together
        self.kind = order.argsort()[kind]
        node_rows, scores = self._nodes(rows[first[order]], cells[order])
        parts = scores.split([mask.shape[1] for mask in masks], 1)
        by_site = {
            name: part.reshape(1, len(part), *mask.shape[1:])
            for (name, mask), part in zip(unknowns.free.items(), parts, strict=True)
        }
        self.likelihood = RowLikelihood(unknowns, node_rows, merge=False, scores=by_site)

    def _nodes(self, rows: Tensor, cells: Tensor) -> tuple[Tensor, Tensor]:
        """Each row once for every node, and the nodes' scores in its free `cells`."""
        counts, fineness = cells.sum(1), self.unknowns.plan.fineness
        if counts.max() > MAX_CELLS:
            why = f"a row has {int(counts.max())} such cells, and the limit is {MAX_CELLS}"
            raise _cannot_integrate(self.unknowns, why)
        node_rows, scores, total = [], [], 0
        for count in counts.unique().tolist():
            points, log_weights = _lattice(count, fineness)
            alike = counts == count
            total += int(alike.sum()) * len(points)
            if count and total > MAX_NODES + len(rows):
                why = f"that would take over {MAX_NODES:,} points to be accurate"
                raise _cannot_integrate(self.unknowns, why)
            is_free = cells[alike].repeat_interleave(len(points), 0)
            values = points.repeat(int(alike.sum()), 1)
            scores.append(
                torch.zeros(is_free.shape, dtype=torch.float64).masked_scatter(is_free, values)
            )
            node_rows.append(rows[alike].repeat_interleave(len(points)))
            self._log_weights.append((int(alike.sum()), log_weights))
        return torch.cat(node_rows), torch.cat(scores)

    def cells(self, rows: Tensor) -> dict[Hashable, Tensor]:
        """For a minibatch, as in `RowLikelihood`. There is then no integral."""
        return self.likelihood.cells(rows)

    def with_cells(self, cells: Mapping[Hashable, Tensor]) -> "RowIntegrals":
        other = copy.copy(self)
        other.likelihood = self.likelihood.with_cells(cells)
        return other

    def __call__(self, state: State, values: tuple[str, ...] = ()) -> Evaluation:
        """As for `RowLikelihood`, with `rows` over the distinct rows."""
        evaluation = self.likelihood(state, values)
        if not self._log_weights:
            return evaluation
        at_nodes = torch.where(evaluation.rows > NEVER, evaluation.rows, NEVER)
        parts = at_nodes.split([count * len(weights) for count, weights in self._log_weights], 1)
        integrals = [
            (part.unflatten(1, (count, -1)) + weights).logsumexp(2)
            for part, (count, weights) in zip(parts, self._log_weights, strict=True)
        ]
        return replace(evaluation, rows=torch.cat(integrals, 1))

    def check(self, evaluation: Evaluation, in_every_draw: bool = False) -> None:
        """As for `RowLikelihood`, where a row is impossible only if it is so at every node."""
        if self._log_weights:
            nodes = [torch.full([count], len(weights)) for count, weights in self._log_weights]
            at_nodes = evaluation.rows.repeat_interleave(torch.cat(nodes), 1)
            evaluation = replace(evaluation, rows=at_nodes)
        self.likelihood.check(evaluation, in_every_draw)
