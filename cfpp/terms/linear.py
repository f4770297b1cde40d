"""An intercept and coefficients, with priors on the data's own scale."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from cfpp.errors import DataError, listing
from cfpp.handlers import hints
from cfpp.handlers.hints import Hints
from cfpp.terms.inputs import check_scale, complete_rows, joined, of_columns, read_matrix
from cfpp.terms.priors import WIDTH, ChoosePrior, Prior, default_prior

INTERCEPT = "Intercept"
_DEPENDENT = 1e-6  # the share of a column's size that is left after those before it


def _with_ones(matrix: Tensor) -> Tensor:
    return torch.cat([matrix.new_ones(len(matrix), 1), matrix], 1)


def partial_sizes(about: str, labels: Sequence[str], matrix: Tensor) -> Tensor:
    """The root mean square of each column, after the others have explained what they can of it.

    It refuses a column that they explain wholly, as nothing could then be learned of it.
    """
    rows, count = matrix.shape
    if rows < count:
        raise DataError(
            f"The data cannot determine {about}: it has {count:,} coefficients, and {rows:,} rows "
            "with no empty cell. Use fewer terms. For a column with many levels, use `(1 | g)`."
        )
    sizes = matrix.square().mean(0).sqrt()
    triangle = torch.linalg.qr(matrix / sizes.clamp(min=1e-300) / rows**0.5, mode="r")[1]
    if (is_dependent := triangle.diagonal().abs() < _DEPENDENT).any():
        place = int(is_dependent.nonzero()[0])
        earlier, column = triangle[:place, :place], triangle[:place, place : place + 1]
        shares = torch.linalg.solve_triangular(earlier, column, upper=True)[:, 0]
        others = [label for label, share in zip(labels, shares, strict=False) if abs(share) > 1e-4]
        others = [label for label in others if label != INTERCEPT]
        cause = f"follows from {listing(others)}" if others else "is the same in every row"
        raise DataError(
            f"The data cannot determine the term {labels[place]!r} of {about}, as it {cause}, "
            "wherever the outcome is observed. Leave it out, or merge the levels that have no rows."
        )
    inverse = torch.linalg.solve_triangular(triangle, torch.eye(count).double(), upper=True)
    return sizes / inverse.square().sum(1).sqrt()


def centred_design(matrix: Tensor, has_intercept: bool) -> tuple[Tensor, Tensor]:
    """The columns with any intercept before them, and the means that were taken from them."""
    if not has_intercept:
        return matrix, matrix.new_zeros(matrix.shape[1])
    first = matrix[:1].sum(0)  # taken away first, so that a constant column becomes exactly 0
    centres = first + (matrix - first).mean(0)
    return _with_ones(matrix - centres), centres


@dataclass(frozen=True, eq=False)
class Linear:
    """Coefficients with independent priors. That of an intercept is for the columns' `centres`.

    Those with normal priors are sampled as standard normal weights, turned by `rotation` so that
    the data leave them uncorrelated. So collinear columns and odd units cost the sampler nothing.
    """

    name: str
    labels: tuple[str, ...]  # with any intercept first
    priors: tuple[Prior, ...]
    centres: Tensor
    sizes: Tensor  # the `partial_sizes` that the default priors were set by
    rotation: Tensor

    @staticmethod
    def of(
        name: str,
        labels: Sequence[str],
        matrix: Tensor,
        centre: float | None,
        scale: float,
        choose: ChoosePrior = default_prior,
    ) -> "Linear":
        """For a predictor of about this `centre` and `scale`. No `centre` means no intercept."""
        design, centres = centred_design(matrix, centre is not None)
        labels = tuple(labels) if centre is None else (INTERCEPT, *labels)
        sizes = partial_sizes(repr(name), labels, design)
        locs = [centre or 0.0, *[0.0] * len(labels)]
        priors = tuple(
            choose(f"{name}_coefficients[{label}]", Prior("Normal", (loc, WIDTH * scale / size)))
            for label, loc, size in zip(labels, locs, sizes.tolist(), strict=False)
        )
        normal = [i for i, prior in enumerate(priors) if prior.family == "Normal"]
        scales = torch.tensor([priors[i].parameters[1] for i in normal], dtype=torch.float64)
        scaled = design[:, normal] * scales / scale
        return Linear(name, labels, priors, centres, sizes, torch.linalg.eigh(scaled.T @ scaled)[1])

    @property
    def has_intercept(self) -> bool:
        return len(self.labels) > len(self.centres)

    @property
    def has_normal_priors(self) -> bool:
        return len(self.rotation) == len(self.labels)

    @property
    def weights_site(self) -> str:
        return f"{self.name}_weights"

    def _normal_part(self) -> tuple[Tensor, Tensor]:
        """The means of the coefficients with normal priors, and the map from weights to them."""
        pairs = [prior.parameters for prior in self.priors if prior.family == "Normal"]
        locs, scales = torch.tensor(pairs, dtype=torch.float64).reshape(-1, 2).T
        return locs, scales[:, None] * self.rotation

    def whitened(self, matrix: Tensor) -> tuple[Tensor, Tensor]:
        """The term's prior mean at some rows, and the features that its weights multiply.

        A coefficient whose prior is not normal is left out.
        """
        design = _with_ones(matrix - self.centres) if self.has_intercept else matrix
        design = design[:, [prior.family == "Normal" for prior in self.priors]]
        locs, mixing = self._normal_part()
        return design @ locs, design @ mixing

    def sample_coefficients(self) -> tuple[Tensor, Tensor]:
        """One draw of the intercept at zero, which may be 0, and of the other coefficients."""
        site, (locs, mixing) = f"{self.name}_coefficients", self._normal_part()
        values = locs
        if len(locs):
            standard = dist.Normal(torch.zeros_like(locs), 1).to_event(1)
            values = locs + mixing @ hints.sample(
                self.weights_site, standard, Hints(auxiliary=True)
            )
        for i, (label, prior) in enumerate(zip(self.labels, self.priors, strict=True)):
            if prior.family != "Normal":
                drawn = pyro.sample(f"{self.name}_{label}_coefficient", prior.distribution())
                values = torch.cat([values[:i], drawn[None], values[i:]])
        if self.has_intercept and len(self.centres):
            at_zero = values[0] - values[1:] @ self.centres
            values = torch.cat([at_zero[None], values[1:]])
        values = hints.deterministic(site, values, Hints(f"{self.name}_term", self.labels))
        return (values[0], values[1:]) if self.has_intercept else (values.new_zeros(()), values)

    def sample(self) -> Callable[..., Tensor]:
        """Draw the coefficients, and return the function of the columns that they make."""
        intercept, slopes = self.sample_coefficients()
        columns = self.labels[1:] if self.has_intercept else self.labels
        return of_columns(self.name, columns, lambda blocks: intercept + joined(blocks) @ slopes)

    def describe(self) -> Iterator[str]:
        for label, prior in zip(self.labels, self.priors, strict=True):
            is_centred = label == INTERCEPT and len(self.centres)
            note = ", at the mean of the other terms" if is_centred else ""
            yield f"{self.name}_coefficients[{label}] ~ {prior}{note}"


def linear(name: str, data: Any, *, scale: float = 1.0, centre: float | None = 0.0) -> Linear:
    """An intercept, and a coefficient for each column, with weakly informative priors.

    Parameters
    ----------
    name
        The coefficients are the site `<name>_coefficients`, labelled by their columns.
    data
        The numeric columns, as a table or as one column.
    scale, centre
        The size of the predictor's spread and its typical value, such as the outcome's standard
        deviation and mean. The defaults suit log odds. With `centre=None` there is no intercept.

    Returns
    -------
    Linear
        A term whose `sample()` gives a function with one argument for each column.

    Raises
    ------
    cfpp.errors.DataError
        If a column is not numeric, or the table cannot determine its coefficient.

    Examples
    --------
    >>> trend = cfpp.terms.linear("trend", df[["age", "t"]], scale=2)
    >>> def regression(age, t):
    ...     line = trend.sample()
    ...     with cfpp.units():
    ...         pyro.sample("y", dist.Normal(line(age, t), 1))
    >>> cfpp.SCM(regression).simulate(df, draws=5)["trend_coefficients"].shape
    (4, 5, 3)
    """
    check_scale(scale)
    labels, matrix = read_matrix(data)
    return Linear.of(name, labels, matrix[complete_rows(name, labels, matrix)], centre, scale)
