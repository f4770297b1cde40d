"""One parameter of an outcome's family, as a sum of terms or as a constant."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyro
import torch
from torch import Tensor

from cfpp.formulas.columns import ColumnValues
from cfpp.formulas.expressions import Expression
from cfpp.formulas.products import Product, design_matrix
from cfpp.terms.gaussian_process import GaussianProcess
from cfpp.terms.group_effects import GroupEffects
from cfpp.terms.hyperparameters import LatentPredictor, Penalised
from cfpp.terms.inputs import joined
from cfpp.terms.linear import Linear
from cfpp.terms.priors import Prior
from cfpp.terms.smooth import Smooth

OfRows = Callable[[ColumnValues], Tensor]


class Whitened(NamedTuple):
    """A predictor at some rows: `mean + features @ weights`, for standard normal weights.

    A Gaussian process adds the `variance` that its inducing points leave.
    """

    mean: Tensor
    features: Tensor
    variance: Tensor


@dataclass(frozen=True, eq=False)
class SmoothTerm:
    """A smooth of `x`. With a `gate`, it applies only where that expression is 1."""

    x: Expression
    gate: Expression | None
    smooth: Smooth

    def gated(self, values: Tensor, rows: ColumnValues) -> Tensor:
        return values * self.gate(rows) if self.gate else values

    def draw(self) -> OfRows:
        curve = self.smooth.sample()
        return lambda rows: self.gated(curve(self.x(rows)), rows)

    def penalised(self, rows: ColumnValues) -> list[Penalised]:
        return [Penalised(self.gated(self.smooth.shapes(self.x(rows)).T, rows).T)]


@dataclass(frozen=True, eq=False)
class GroupTerm:
    """Random effects, with the columns of their slopes."""

    slopes: tuple[Product, ...]
    effects: GroupEffects

    def draw(self) -> OfRows:
        of_rows, grouping = self.effects.draw(), self.effects.grouping
        return lambda rows: of_rows(rows.cells[grouping], [slope(rows) for slope in self.slopes])

    def penalised(self, rows: ColumnValues) -> list[Penalised]:
        codes, slopes = rows.cells[self.effects.grouping], design_matrix(self.slopes, rows)
        columns = [torch.ones_like(codes)] if self.effects.has_intercept else []
        columns += (slopes - self.effects.anchors).unbind(1)
        return [Penalised((x / x.square().mean().sqrt())[:, None], codes) for x in columns]


@dataclass(frozen=True, eq=False)
class ProcessTerm:
    """A Gaussian process, with the columns that are its inputs."""

    inputs: tuple[Product, ...]
    process: GaussianProcess

    @property
    def columns(self) -> list[str]:
        return [column for product in self.inputs for column in product.columns]

    def draw(self) -> OfRows:
        function = self.process.draw()
        return lambda rows: function([product(rows) for product in self.inputs])


@dataclass(frozen=True, eq=False)
class Predictor:
    """A sum of terms on its link's scale, where its priors expect this `centre` and `scale`."""

    centre: float
    scale: float
    products: tuple[Product, ...]
    linear: Linear | None  # of the products, and of any intercept
    offsets: tuple[Expression, ...] = ()
    smooths: tuple[SmoothTerm, ...] = ()
    groups: tuple[GroupTerm, ...] = ()
    processes: tuple[ProcessTerm, ...] = ()

    def _draw_linear(self, linear: Linear, sites: Collection[str]) -> OfRows:
        """The products of arguments alone make one matrix, which is the same in every draw."""
        intercept, slopes = linear.sample_coefficients()
        places = torch.arange(len(slopes)).split([len(p.labels) for p in self.products] or [0])
        pairs = list(zip(self.products, places, strict=False))
        fixed = [(p, place) for p, place in pairs if not any(k in sites for k in p.columns)]
        varying = [(p, place) for p, place in pairs if any(k in sites for k in p.columns)]

        def of_rows(rows: ColumnValues) -> Tensor:
            total = intercept
            if fixed:
                matrix = joined([product(rows) for product, _ in fixed])
                total = total + matrix @ slopes[torch.cat([place for _, place in fixed])]
            for product, place in varying:
                total = total + (product(rows) * slopes[place]).sum(-1)
            return total

        return of_rows

    def draw(self, sites: Collection[str]) -> OfRows:
        """Sample its shared sites. `sites` are the columns that are not arguments of the model."""
        parts: list[OfRows] = [self._draw_linear(self.linear, sites)] if self.linear else []
        parts += self.offsets
        for terms in (self.smooths, self.groups, self.processes):
            parts += [term.draw() for term in terms]
        first, *others = parts
        return lambda rows: sum((part(rows) for part in others), first(rows))

    def describe(self) -> Iterator[str]:
        yield from self.linear.describe() if self.linear else ()
        yield from (line for term in self.smooths for line in term.smooth.describe())
        yield from (line for term in self.groups for line in term.effects.describe())
        yield from (line for term in self.processes for line in term.process.describe())

    @property
    def is_gaussian(self) -> bool:
        """Whether its prior is normal, with nothing else to learn once its kernels are tuned."""
        has_normal_priors = self.linear is None or self.linear.has_normal_priors
        return has_normal_priors and not (self.smooths or self.groups)

    def _linear_part(self, rows: ColumnValues) -> tuple[Tensor, Tensor]:
        matrix = design_matrix(self.products, rows)
        mean, features = self.linear.whitened(matrix) if self.linear else (matrix.sum(1), matrix)
        return sum((offset(rows) for offset in self.offsets), mean), features

    def for_tuning(self, rows: ColumnValues) -> LatentPredictor:
        processes = [
            (t.process.basis.kernel, design_matrix(t.inputs, rows)) for t in self.processes
        ]
        penalised = [part for term in self.smooths for part in term.penalised(rows)]
        penalised += [part for term in self.groups for part in term.penalised(rows)]
        return LatentPredictor(self.scale, *self._linear_part(rows), processes, penalised)

    def whitened(self, rows: ColumnValues) -> Whitened:
        """For one that `is_gaussian`. The weights are the linear ones, then the inducing ones."""
        mean, linear = self._linear_part(rows)
        parts = [
            term.process.basis.whitened(design_matrix(term.inputs, rows)) for term in self.processes
        ]
        features = torch.cat([linear, *(features for features, _ in parts)], 1)
        return Whitened(mean, features, sum((left for _, left in parts), torch.zeros_like(mean)))

    def sites_at(
        self, weights: Tensor, noise: Callable[[str, int], Tensor]
    ) -> Mapping[str, Tensor]:
        """Its sites, for draws of the weights of `whitened`. `noise` gives draws of the others."""
        start = len(self.linear.labels) if self.linear else 0
        sites = {self.linear.weights_site: weights[:, :start].clone()} if self.linear else {}
        for process in (term.process for term in self.processes):
            count, name = len(process.basis.inducing), process.weights_site
            inducing, start = weights[:, start : start + count], start + count
            sites[name] = torch.cat([inducing, noise(name, process.basis.size - count)], 1)
        return sites


@dataclass(frozen=True, eq=False)
class Constant:
    """A positive parameter that is the same for all units. As a predictor it is its logarithm."""

    name: str
    scale: float
    centre: float
    prior: Prior
    processes: tuple[ProcessTerm, ...] = ()

    def draw(self, sites: Collection[str]) -> OfRows:
        logarithm = pyro.sample(self.name, self.prior.distribution()).log()
        return lambda rows: logarithm

    def describe(self) -> Iterator[str]:
        yield f"{self.name} ~ {self.prior}"

    @property
    def is_gaussian(self) -> bool:
        return self.prior.family == "LogNormal"

    def whitened(self, rows: ColumnValues) -> Whitened:
        """With another prior than a log-normal, a wide one stands in for it, for tuning alone."""
        loc, sd = self.prior.parameters if self.is_gaussian else (self.centre, 2.0)
        zeros = design_matrix((), rows).sum(1)
        return Whitened(zeros + loc, zeros[:, None] + sd, zeros)

    def for_tuning(self, rows: ColumnValues) -> LatentPredictor:
        return LatentPredictor(self.scale, *self.whitened(rows)[:2])

    def sites_at(
        self, weights: Tensor, noise: Callable[[str, int], Tensor]
    ) -> Mapping[str, Tensor]:
        loc, sd = self.prior.parameters
        return {self.name: (loc + sd * weights[:, 0]).exp()}
