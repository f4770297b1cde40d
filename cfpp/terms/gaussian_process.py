"""A flexible function of several variables."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import pyro.distributions as dist
import torch
from torch import Tensor

from cfpp.errors import DataError, ModelError, counted, listing, nearest
from cfpp.handlers import hints
from cfpp.handlers.hints import Hints
from cfpp.runtime.isolation import autograd_enabled, isolated
from cfpp.terms import tuning
from cfpp.terms.basis import Basis, inducing_points
from cfpp.terms.families import Family
from cfpp.terms.hyperparameters import LatentPredictor
from cfpp.terms.inputs import OfBlocks, check_scale, complete_rows, of_columns, read_matrix
from cfpp.terms.kernel import Kernel
from cfpp.terms.priors import WIDTH

_CANDIDATES = 4000  # rows, at most, among which inducing points are chosen


class Budget(NamedTuple):
    """How fine a basis may be."""

    inducing: int  # the most inducing points
    waves: int  # the most random features, for each part of the kernel
    loss: float  # no more points are added once they leave this variance, times the information


FOR_A_SAMPLER = Budget(150, 24, 10.0)
FOR_UNOBSERVED_INPUTS = Budget(60, 12, 10.0)  # whose features are made anew at every step


@dataclass(frozen=True, eq=False)
class GaussianProcess:
    """A function with standard normal weights on a `Basis`, and the names of its inputs."""

    name: str
    labels: tuple[str, ...]
    basis: Basis
    is_tuned: bool = False  # its kernel was fitted to an outcome

    @staticmethod
    def of(
        name: str,
        labels: Sequence[str],
        kernel: Kernel,
        candidates: Tensor,
        information: float,
        budget: Budget,
    ) -> "GaussianProcess":
        """With a basis that is fine enough for a table whose rows have this `information` in all.

        The inducing points are chosen among the first of the `candidates`.
        """
        candidates = candidates[: min(_CANDIDATES, 10 * budget.inducing)]
        inducing = inducing_points(kernel, candidates, budget.loss / information, budget.inducing)
        waves = min(budget.waves, 48 + 24 * len(labels))
        return GaussianProcess(name, tuple(labels), Basis(kernel, inducing, waves))

    def for_a_sampler(self, inputs: Tensor, precisions: Tensor) -> "GaussianProcess":
        """The same prior, in weights that rows with these precisions leave uncorrelated."""
        features, _ = self.basis.whitened(inputs)
        rotation = torch.linalg.eigh(features.T * precisions @ features)[1]
        return replace(self, basis=replace(self.basis, rotation=rotation))

    @property
    def weights_site(self) -> str:
        return f"{self.name}_weights"

    def draw(self) -> OfBlocks:
        """As `sample`, but the function takes the design matrix in blocks."""
        standard = dist.Normal(torch.zeros(self.basis.size, dtype=torch.float64), 1).to_event(1)
        about = Hints(auxiliary=True, basis=True, tuned=self.name if self.is_tuned else "")
        weights = hints.sample(self.weights_site, standard, about)
        return lambda blocks: self.basis(blocks, weights)

    def sample(self) -> Callable[..., Tensor]:
        """Draw the function, and return it."""
        return of_columns(self.name, self.labels, self.draw())

    def describe(self) -> Iterator[str]:
        kernel = self.basis.kernel
        about = f"{self.name} ~ Gaussian process in {counted(len(kernel.gates), 'part')}"
        if not self.is_tuned:
            yield f"{about}, whose lengths and variances `fit` will choose"
            return
        shortest = kernel.inverse_lengths.amax(0).argsort(descending=True).tolist()
        names = [self.labels[k] for k in shortest if kernel.inverse_lengths[:, k].any()]
        yield (
            f"{about}, on {len(self.basis.inducing):,} inducing points. Its inputs, by relevance: "
            f"{listing(names)}"
        )


def _tuned_to(
    outcome: Any, family: Family, kernel_of: Callable[[float], Kernel], inputs: Tensor
) -> tuple[Kernel, Tensor, Tensor]:
    """A kernel for the first parameter of a family, with the rows used and their precisions."""
    y = read_matrix(outcome)[1][:, 0]
    if len(y) != len(inputs):
        raise DataError(f"`outcome` has {len(y):,} rows, and the table has {len(inputs):,}.")
    is_complete = complete_rows("the outcome", ["outcome"], y[:, None]) & inputs.isfinite().all(1)
    y, inputs = y[is_complete], inputs[is_complete]
    if (impossible := ~family.gives(y)).any():
        raise DataError(
            f"The family {family.name!r} gives {family.values}, not {y[impossible][0]:g}."
        )
    parameters = family.parameters(y)
    kernel = kernel_of(parameters[0].scale)
    gates = kernel.gates_at(inputs)
    rows = tuning.tuning_order(gates)[: tuning.MOST_ROWS]
    ones = torch.ones(len(rows), 1)
    predictors = [
        LatentPredictor(p.scale, p.centre * ones[:, 0], WIDTH * p.scale * ones) for p in parameters
    ]
    levels = WIDTH * parameters[0].scale * gates[rows]  # which the model's own terms will have
    predictors[0] = replace(predictors[0], features=levels, processes=[(kernel, inputs[rows])])
    tuned = tuning.tune(family, y[rows], predictors)
    return tuned.kernels[0][0], inputs[rows], tuned.precisions[:, 0]


@autograd_enabled()
def gaussian_process(
    name: str,
    data: Any,
    outcome: Any = None,
    *,
    by: str | Sequence[str] = (),
    family: str = "normal",
    scale: float | None = None,
    inducing: int = FOR_A_SAMPLER.inducing,
) -> GaussianProcess:
    """A flexible function of several variables, with a prior mean of 0.

    Parameters
    ----------
    name
        The function's weights are the site `<name>_weights`.
    data
        The numeric columns that it is a function of. For a latent, give a column of the values
        that it might take.
    outcome
        A column for the same rows, to which the lengths and variances are fitted as points.
        Without it they keep their defaults, which suit a gentle function.
    by
        The columns that are treatments, and so get parts of their own. Give the model an intercept
        and a coefficient for each of them too, as `linear` does.
    family
        The outcome's family, as in `SCM.from_formulas`. The function is on the scale of its link.
    scale
        Without an `outcome`, the function's typical size. The default is 1.
    inducing
        The most inducing points. More of them allow finer detail, and take longer to sample.

    Returns
    -------
    GaussianProcess
        A term whose `sample()` gives a function with one argument for each column.

    Raises
    ------
    cfpp.errors.DataError
        If `outcome` does not suit the table or the family, or `by` names no column.
    cfpp.errors.ModelError
        If both `outcome` and `scale` are given.

    Examples
    --------
    >>> surface = cfpp.terms.gaussian_process("surface", df[["age", "m"]], inducing=20)
    >>> surface.sample()(torch.zeros(3), torch.ones(3)).shape
    torch.Size([3])
    """
    labels, matrix = read_matrix(data)
    inputs = matrix[complete_rows(name, labels, matrix)]
    treatments = [by] if isinstance(by, str) else list(by)
    for unknown in treatments:
        if unknown not in labels:
            raise DataError(
                f"`by` names {unknown!r}, which is not a column of the data. "
                f"{nearest(unknown, labels)}"
            )
    if outcome is not None and scale is not None:
        raise ModelError("`scale` is fitted to the `outcome`. Give one of them.")
    scale = 1.0 if scale is None else scale
    check_scale(scale)
    if family in ("ordered", "categorical"):
        raise ModelError(f"For the family {family!r}, use `gp(...)` in `SCM.from_formulas`.")

    def kernel_of(scale: float) -> Kernel:
        return Kernel.initial(inputs, [[labels.index(column)] for column in treatments], scale)

    with isolated():
        if outcome is None:
            kernel, rows = kernel_of(scale), inputs[torch.randperm(len(inputs))[: tuning.MOST_ROWS]]
            precisions = torch.full([len(rows)], (scale / 4) ** -2)
        else:
            kernel, rows, precisions = _tuned_to(
                outcome, Family(family, ("0", "1")), kernel_of, matrix
            )
        information = float(precisions.mean()) * len(inputs)
        budget = FOR_A_SAMPLER._replace(inducing=inducing)
        process = GaussianProcess.of(name, labels, kernel, rows, information, budget)
        return replace(process.for_a_sampler(rows, precisions), is_tuned=outcome is not None)
