"""The log density of a long table, a batch of rows at a time."""

import copy
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from cfpp.errors import FitError
from cfpp.inference.density.blocks import patterns
from cfpp.inference.density.log_density import Density, LogDensity
from cfpp.inference.density.row_likelihood import RowLikelihood
from cfpp.inference.density.unknowns import Unknowns
from cfpp.inference.sampler_options import SamplerOptions
from cfpp.runtime.isolation import isolated

LONG = 100_000  # distinct rows, above which batches are the default
_SIZE = 4096


def _dealt(unknowns: Unknowns, size: int, seed: int) -> tuple[Tensor, Tensor]:
    """Rows and their weights over (batches, slots), such that each row counts once in all.

    A slot has the same cells unknown in every batch, so one trace serves them all. A kind of row
    that does not fill its slots is repeated, with less weight.
    """
    roles = unknowns.roles
    masks = [*roles.exact.values(), *roles.interval.values()]
    kind = patterns([mask for mask in masks if mask.any() and not mask.all()], roles.n)[1]
    batches = -(-roles.n // size)
    order = torch.from_numpy(np.random.default_rng(seed).permutation(roles.n))
    order = order[kind[order].argsort(stable=True)]
    parts = []
    for of_kind in order.split(kind.bincount().tolist()):
        slots = -(-len(of_kind) // batches)
        parts.append(of_kind[torch.arange(slots * batches) % len(of_kind)].reshape(slots, batches))
    rows = torch.cat(parts).T
    weights = 1 / rows.flatten().bincount().double()[rows]
    if roles.evidence.weights is not None:
        weights = weights * roles.evidence.weights[rows]
    return rows, weights


class Minibatches(LogDensity):
    """The log density of the current minibatch, scaled to be unbiased for the whole table.

    The method `density` is still that of the whole table.
    """

    def __init__(
        self,
        unknowns: Unknowns,
        params: dict[str, Tensor],
        learn_params: bool,
        options: SamplerOptions,
    ) -> None:
        rows, weights = _dealt(unknowns, options.batch_size or _SIZE, options.seed)
        super().__init__(unknowns, params, learn_params, rows[0], merge=False)
        with isolated():
            cells = [self.sample.evidence.cells(batch) for batch in rows]
        self._keys, self._at = list(cells[0]), 0
        self._batches = [(w * len(rows), *c.values()) for w, c in zip(weights, cells, strict=True)]
        self.weights = self._batches[0][0]

    @property
    def _inputs(self) -> Sequence[Tensor]:
        return self._batches[self._at]

    def _with_gradient(self, x: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        weights, *cells = inputs
        batch = copy.copy(self)
        batch.sample = self.sample.with_cells(dict(zip(self._keys, cells, strict=True)))
        batch.weights = weights
        return LogDensity._with_gradient(batch, x)

    def of_batch(self) -> Density:
        return super().density()

    def _each(self, density: Density, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        values, slopes = np.empty(len(self._batches)), np.empty((len(self._batches), len(x)))
        for batch in reversed(range(len(values))):  # so that the first is left as the current one
            self._at = batch
            values[batch], slopes[batch] = density(x)
        return values, slopes

    def density(self) -> Density:
        of_batch = self.of_batch()

        def whole(x: np.ndarray) -> tuple[float, np.ndarray]:
            values, slopes = self._each(of_batch, x)
            slope = slopes.mean(0) if np.isfinite(values).all() else np.zeros_like(x)
            return values.mean(), slope

        return whole

    def serves(self) -> bool:
        """Whether the trace also agrees with the model on a batch that it has not seen."""
        if self.route != "traced" or not np.isfinite(self.density()(self.centre)[0]):
            return False
        self._at = len(self._batches) - 1
        agrees = self._agrees(self.of_batch(), self.centre, *self.eager(self.centre))
        self._at = 0
        return agrees


class Estimates(Iterator[Density]):
    """Unbiased estimates of the table's density, each from one batch.

    A batch's error in value and slope at the anchor is known, and taken off. What is left is its
    error in curvature, which does not grow with the table (Johnson and Zhang, 2013).
    """

    def __init__(self, source: Minibatches, anchor: np.ndarray, rng: np.random.Generator) -> None:
        self._source, self._anchor, self._rng = source, anchor, rng
        self._of_batch = source.of_batch()
        self._errors = [
            of_batches - of_batches.mean(0) for of_batches in source._each(self._of_batch, anchor)
        ]
        self._order: list[int] = []

    def __next__(self) -> Density:
        self._order = self._order or self._rng.permutation(len(self._errors[0])).tolist()
        at = self._order.pop()
        level, tilt = (error[at] for error in self._errors)

        def estimate(x: np.ndarray) -> tuple[float, np.ndarray]:
            self._source._at = at
            value, slope = self._of_batch(x)
            return value - level - tilt @ (x - self._anchor), slope - tilt

        return estimate


def obstacle(unknowns: Unknowns) -> str:
    """Why the table cannot be taken in batches, if it cannot."""
    roles = unknowns.roles
    if unknowns.plan.selection or unknowns.are_integrated:
        return f"each row takes an integral of its own with {unknowns.evidence.design}"
    if unknowns.evidence.has_hidden_lags:
        return "some rows read unknowns of earlier rows"
    if not unknowns.program.rows.can_split(v.name for v in roles.shared):
        return "the model must see all the rows at once"
    if any(v.discrete for v in roles.shared_latents):
        return "a shared discrete variable is summed over with all the rows"
    return ""


def refusal(why: str) -> FitError:
    return FitError(f"The default guide cannot take `batch_size`, because {why}. Leave it out.")


def chosen(
    unknowns: Unknowns, params: dict[str, Tensor], learn_params: bool, options: SamplerOptions
) -> Minibatches | None:
    """Minibatches, if the default guide was asked to take them or the table is long.

    Those of a table that has free cells are made by `many_latents`.
    """
    roles = unknowns.roles
    if options.method != "svi" or options.guide is not None:
        return None
    if roles.n <= (options.batch_size or LONG):
        return None
    why = obstacle(unknowns)
    if why and options.batch_size:
        raise refusal(why)
    if why or unknowns.free:
        return None
    with isolated():
        sample = RowLikelihood(
            unknowns, torch.linspace(0, roles.n - 1, min(roles.n, 10_000)).long()
        )
    if not options.batch_size and 2 * len(sample.first) < len(sample.rows):
        return None  # few rows are distinct, and merging them saves more
    batches = Minibatches(unknowns, params, learn_params, options)
    return batches if batches.serves() else None
