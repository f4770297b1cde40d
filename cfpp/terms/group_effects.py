"""Random intercepts and slopes."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from cfpp.data.cells import to_numbers
from cfpp.data.labels import find_groups
from cfpp.data.table import as_cells
from cfpp.errors import DataError
from cfpp.handlers import hints
from cfpp.handlers.groups import groups
from cfpp.handlers.hints import Hints
from cfpp.terms.inputs import Blocks, as_blocks, check_scale, complete_rows, joined, read_matrix
from cfpp.terms.linear import INTERCEPT
from cfpp.terms.priors import WIDTH, ChoosePrior, Prior, default_prior, positive_prior

_LKJ = 2.0  # the concentration of the prior on correlations


def _site(name: str, label: str) -> str:
    return name if label == INTERCEPT else f"{name}_{label}"


@dataclass(frozen=True, eq=False)
class GroupEffects:
    """For each group, normal departures of an intercept and of some slopes, with learned sds."""

    name: str
    grouping: str  # the argument that names each row's group
    size: int  # the number of groups, which only plain Pyro needs
    labels: tuple[str, ...]  # of the effects, with any intercept first
    priors: tuple[Prior, ...]  # of their sds
    anchors: Tensor  # the values of the slopes' columns at which the intercepts apply
    information: Tensor  # about the precision that a typical group's rows give each effect
    correlated: bool

    @staticmethod
    def of(
        name: str,
        grouping: str,
        codes: Tensor,
        labels: Sequence[str],
        slopes: Tensor,
        scale: float,
        row_information: float,
        correlated: bool = True,
        choose: ChoosePrior = default_prior,
    ) -> "GroupEffects":
        """`labels` are those of the columns of `slopes`, after that of any intercept."""
        counts = codes.long().bincount()
        if (counts > 0).sum() < 2:
            raise DataError(
                f"The data cannot determine {name!r}, as {grouping!r} has only one level. Leave "
                "the term out."
            )
        anchors, design = slopes.new_zeros(slopes.shape[1]), slopes
        if len(labels) > slopes.shape[1]:
            if correlated:  # an intercept far outside the data would need a prior to match
                anchors = anchors.clamp(slopes.amin(0), slopes.amax(0))
            design = torch.cat([slopes.new_ones(len(slopes), 1), slopes - anchors], 1)
        spreads = design.std(0, correction=0)
        sizes = torch.where(spreads > 0, spreads, design.abs().amax(0))
        priors = tuple(
            positive_prior(
                choose, f"{_site(name, label)}_sd", Prior("HalfNormal", (WIDTH * scale / size,))
            )
            for label, size in zip(labels, sizes.tolist(), strict=True)
        )
        information = counts[counts > 0].median() * row_information * sizes**2
        return GroupEffects(
            name, grouping, len(counts), tuple(labels), priors, anchors, information, correlated
        )

    @property
    def has_intercept(self) -> bool:
        return len(self.labels) > len(self.anchors)

    def _correlation_root(self) -> list[list[Any]]:
        """The rows of a Cholesky factor with an LKJ prior, from partial correlations."""
        count, root = len(self.labels), []
        if not (self.correlated and count > 1):
            return [[*[0.0] * k, 1.0] for k in range(count)]
        for k in range(count):
            row, left = [], torch.ones((), dtype=torch.float64)
            for j in range(k):
                shape = torch.tensor(_LKJ + (count - 2 - j) / 2, dtype=torch.float64)
                name = f"{self.name}_partial_correlation_{j}_{k}"
                partial = 2 * hints.sample(name, dist.Beta(shape, shape), Hints(auxiliary=True)) - 1
                row.append(partial * left)
                left = left * (1 - partial**2).sqrt()
            root.append([*row, left])
        pairs = list(itertools.combinations(range(count), 2))
        correlations: list[Any] = [
            sum(a * b for a, b in zip(root[j], root[k], strict=False)) for j, k in pairs
        ]
        names = tuple(f"{self.labels[j]}, {self.labels[k]}" for j, k in pairs)
        labelled = Hints(f"{self.name}_pair", names)
        hints.deterministic(f"{self.name}_correlation", torch.stack(correlations), labelled)
        return root

    def _sample_effects(self) -> list[Tensor]:
        """Each effect over the groups, drawn given those before it."""
        effects, standardised = [], list[Tensor]()
        for k, row in enumerate(self._correlation_root()):
            site = _site(self.name, self.labels[k])
            sd = pyro.sample(f"{site}_sd", self.priors[k].distribution())
            mean = sd * sum(a * b for a, b in zip(row, standardised, strict=False))
            spread = sd * row[k]
            # As in `Smooth.sample`, the weights are centred as far as the data is strong.
            pull = spread**2 * self.information[k]
            stretch = (1 + pull).sqrt()
            shift = mean * spread * self.information[k] / stretch
            with groups(self.grouping, self.size):
                weights = dist.Normal(shift, stretch)
                drawn = hints.sample(
                    f"{site}_weights", weights, Hints(auxiliary=True, hierarchical=True)
                )
            standardised.append((drawn - shift) / stretch)
            effects.append(pyro.deterministic(site, mean + spread * standardised[-1]))
        return effects

    def draw(self) -> Callable[[Tensor, Blocks], Tensor]:
        """As `sample`, but the function takes the design matrix in blocks."""
        effects = self._sample_effects()

        def of_rows(codes: Tensor, blocks: Blocks) -> Tensor:
            columns: list[Tensor | float] = [1.0] if self.has_intercept else []
            columns += (joined(blocks) - self.anchors).unbind(-1) if blocks else ()
            parts = [u[codes.long()] * column for u, column in zip(effects, columns, strict=True)]
            return sum(parts[1:], parts[0])

        return of_rows

    def sample(self) -> Callable[..., Tensor]:
        """Draw the effects, and return a function of the group and of the slopes' columns."""
        of_rows = self.draw()
        slopes = self.labels[1:] if self.has_intercept else self.labels
        return lambda codes, *columns: of_rows(codes, as_blocks(self.name, slopes, columns))

    def describe(self) -> Iterator[str]:
        anchored = zip(self.labels[1:], self.anchors.tolist(), strict=False)
        where = "".join(f", at {label} = {value:g}" for label, value in anchored if value)
        for label, prior in zip(self.labels, self.priors, strict=True):
            yield f"{_site(self.name, label)}_sd ~ {prior}{where if label == INTERCEPT else ''}"
        if self.correlated and len(self.labels) > 1:
            yield f"{self.name}_correlation ~ LKJ({_LKJ:g})"


def group_effects(
    name: str, grouping: str, data: Any, slopes: Sequence[str] = (), *, scale: float = 1.0
) -> GroupEffects:
    """A random intercept for each group, and correlated random slopes.

    Parameters
    ----------
    name
        The intercepts are the site `<name>`, and their standard deviation is `<name>_sd`. A slope
        has `<name>_<column>` and `<name>_<column>_sd`.
    grouping
        The column, and the argument of the model, that names each row's group.
    data
        The table.
    slopes
        The numeric columns whose slopes differ between groups.
    scale
        The size of the predictor's spread, such as the outcome's standard deviation.

    Returns
    -------
    GroupEffects
        A term whose `sample()` gives a function of the group, and then of the slopes' columns.

    Raises
    ------
    cfpp.errors.DataError
        If the grouping has only one level.

    Examples
    --------
    >>> pupils = df.assign(school=np.resize([*"abcd"], len(df)))
    >>> by_school = cfpp.terms.group_effects("by_school", "school", pupils)
    >>> def schools(school):
    ...     intercept = by_school.sample()
    ...     with cfpp.units():
    ...         pyro.sample("y", dist.Normal(intercept(school), 1))
    >>> cfpp.SCM(schools).simulate(pupils, draws=5)["by_school"].dims
    ('chain', 'draw', 'school')
    """
    check_scale(scale)
    cells = pd.Series(as_cells(data[grouping]))
    slopes = [slopes] if isinstance(slopes, str) else slopes
    codes = to_numbers(cells, find_groups(cells, grouping), f"Column {grouping!r}", None).values
    labels, matrix = read_matrix({grouping: codes} | {k: as_cells(data[k]).copy() for k in slopes})
    matrix = matrix[complete_rows(name, labels, matrix)]
    effects = INTERCEPT, *labels[1:]
    return GroupEffects.of(name, grouping, matrix[:, 0], effects, matrix[:, 1:], scale, scale**-2)
