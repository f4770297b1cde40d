"""The covariance of a Gaussian process with a shared part, and parts for each treatment."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor


class Correlations(NamedTuple):
    """Between two sets of rows: Matérn 3/2, squared exponential, and the former's `exp` factor."""

    rough: Tensor
    smooth: Tensor
    decay: Tensor

    @staticmethod
    def between(a: Tensor, b: Tensor) -> "Correlations":
        """For rows in units of their lengths, in as few passes over memory as will do."""
        minus_halves = [-rows.square().sum(1, keepdim=True) / 2 for rows in (a, b)]
        left = torch.cat([a, minus_halves[0], torch.ones_like(minus_halves[0])], 1)
        right = torch.cat([b, torch.ones_like(minus_halves[1]), minus_halves[1]], 1)
        exponents = (left @ right.T).clamp(max=-1e-14)  # minus half the squared distance
        minus_distances = -(-6 * exponents).sqrt()
        decay = minus_distances.exp()
        return Correlations(decay.addcmul(decay, minus_distances, value=-1), exponents.exp(), decay)

    def covariance(self, variances: Tensor) -> Tensor:
        return (variances[0] * self.rough).addcmul(variances[1], self.smooth)

    def gradients(self, rows: Tensor, variances: Tensor, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """Those of `(slopes * covariance).sum()` among some rows, in them and in the `variances`.

        Autograd would take several times as long. `slopes` is symmetric, and `decay` is used up.
        """
        in_variances = [slopes.flatten() @ part.flatten() for part in (self.rough, self.smooth)]
        pulls = self.decay.mul_(3 * variances[0]).addcmul_(variances[1], self.smooth).mul_(slopes)
        return 2 * (pulls @ rows - pulls.sum(1, keepdim=True) * rows), torch.stack(in_variances)


def _gates_of(standardised: Tensor, columns: Sequence[int]) -> list[Tensor]:
    """For one treatment's columns, the rows of `Kernel.gates`."""
    basis = torch.eye(standardised.shape[1] + 1, dtype=torch.float64)
    if len(standardised[:, columns[0]].unique()) > 2:
        return [basis[columns[0]]]
    # A column with two values has been made -1 and 1.
    signs = (1,) if len(columns) > 1 else (-1, 1)
    return [(basis[-1] + sign * basis[column]) / 2 for column in columns for sign in signs]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A sum of parts, each with its own length for every column, and multiplied by a gate.

    The shared part has the gate 1, and reads no treatment. An arm's part has the arm's indicator.
    A dose has one part, whose gate is the dose itself. Beside the columns, a part reads an index,
    which is one linear combination of them, as a function often bends along a risk score.
    """

    centres: Tensor  # over columns
    spreads: Tensor
    gates: Tensor  # over (parts, columns + 1): slopes on the standardised columns, and a constant
    inverse_lengths: Tensor  # over (parts, columns), in standardised units; 0 if it is not read
    directions: Tensor  # likewise: the slopes of each part's index
    variances: Tensor  # over (parts, 2): of the rough and the smooth component

    @staticmethod
    def initial(inputs: Tensor, treatments: Sequence[Sequence[int]], scale: float) -> "Kernel":
        """Before any tuning. Each of `treatments` is one column, or the indicators of a factor."""
        low, high = inputs.amin(0), inputs.amax(0)
        is_binary = ((inputs == low) | (inputs == high)).all(0)
        centres = torch.where(is_binary, (low + high) / 2, inputs.mean(0))
        spreads = torch.where(is_binary, (high - low) / 2, inputs.std(0))
        standardised, count = (inputs - centres) / spreads, inputs.shape[1]
        of_treatments = {column for columns in treatments for column in columns}
        gates = [torch.eye(count + 1, dtype=torch.float64)[-1]]
        reads = [[column not in of_treatments for column in range(count)]]
        for columns in treatments:
            for gate in _gates_of(standardised, columns):
                gates.append(gate)
                reads.append([not (k in columns and is_binary[k]) for k in range(count)])
        read = torch.tensor(reads).double()
        return Kernel(centres, spreads, torch.stack(gates), read, read, read).untuned(scale)

    def untuned(self, scale: float) -> "Kernel":
        """The same parts, with the lengths and variances that tuning starts from."""
        read = (self.inverse_lengths > 0).double()
        inverse_lengths = read / (2 * read.sum(1, keepdim=True).clamp(min=1).sqrt())
        variances = torch.tensor([0.25, 1.0]).double().repeat(len(read), 1) * scale**2
        variances[1:] /= 4
        return replace(
            self, inverse_lengths=inverse_lengths, directions=0 * read, variances=variances
        )

    def gates_at(self, inputs: Tensor) -> Tensor:
        """Over (rows, parts)."""
        return (inputs - self.centres) / self.spreads @ self.gates[:, :-1].T + self.gates[:, -1]

    def parts(self, inputs: Tensor) -> list[tuple[Tensor, Tensor]]:
        """For each part, its gate at these rows, and the rows in its lengths, then its index."""
        standardised, parts = (inputs - self.centres) / self.spreads, []
        for k, gate in enumerate(self.gates_at(inputs).unbind(1)):
            index = standardised @ self.directions[k, :, None]
            parts.append((gate, torch.cat([standardised * self.inverse_lengths[k], index], 1)))
        return parts

    def between(self, a: Tensor, b: Tensor) -> Tensor:
        total = a.new_zeros(())
        parts = zip(self.parts(a), self.parts(b), self.variances, strict=True)
        for (gate_a, rows_a), (gate_b, rows_b), variances in parts:
            covariance = Correlations.between(rows_a, rows_b).covariance(variances)
            total = total.addcmul(gate_a[:, None] * covariance, gate_b)
        return total

    def variance_at(self, inputs: Tensor) -> Tensor:
        return self.gates_at(inputs).square() @ self.variances.sum(1)
