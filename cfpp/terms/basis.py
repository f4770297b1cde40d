"""A Gaussian process as a finite basis, so that one vector of weights is one whole function.

This is pathwise conditioning (Wilson et al. 2020). The first weights give the function's values at
some inducing points. The rest give a draw of the prior in random Fourier features, of which only
the part that those values do not explain is kept. With standard normal weights, the function has
the kernel's covariance: exactly at the inducing points, and nearly elsewhere.
"""

import math
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from scipy.linalg import lapack
from torch import Tensor

from cfpp.compiling.unbatched import LIBRARY
from cfpp.noise import keyed
from cfpp.terms.inputs import Blocks, joined
from cfpp.terms.kernel import Kernel

_CHUNK = 2**17  # rows times features, which stay in the cache
_COMMON_VALUES = 32  # of one row across draws, that are evaluated once each


def row_chunks(count: int, width: int, size: int = _CHUNK) -> list[slice]:
    step = max(size // max(width, 1), 1)
    return [slice(start, start + step) for start in range(0, count, step)]


def _in_chunks(function: Any, inputs: Tensor, width: int) -> Tensor:
    return torch.cat([function(inputs[rows]) for rows in row_chunks(len(inputs), width)])


def inducing_points(kernel: Kernel, candidates: Tensor, tolerance: float, most: int) -> Tensor:
    """Rows chosen one by one, until they leave no other a variance above the `tolerance`."""
    covariance = _in_chunks(
        lambda rows: kernel.between(rows, candidates), candidates, len(candidates)
    )
    tolerance = max(tolerance, 1e-9 * float(covariance.diagonal().max()))
    _, order, rank, _ = lapack.dpstrf(covariance.numpy().T, tol=tolerance, overwrite_a=True)
    return candidates[torch.from_numpy(order[: min(max(rank, 1), most)] - 1).long()]


def _waves(kernel: Kernel, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Frequencies, phases and amplitudes of each part's features. Saved fits rely on these.

    A Matérn 3/2 frequency is a normal one times sqrt(3 / g), where g is chi-squared on 3 degrees of
    freedom. Even steps in log g, with weights, keep the rare fast waves that carry the fine detail.
    """
    smooth, rough = count // 3, count - count // 3
    g = torch.linspace(math.log(1e-3), math.log(15), rough, dtype=torch.float64).exp()
    speeds = torch.cat([(3 / g).sqrt(), g.new_ones(smooth)])
    shares = (1.5 * g.log() - g / 2).softmax(0)
    variances = [
        kernel.variances[:, :1] * shares,
        kernel.variances[:, 1:].expand(-1, smooth) / smooth,
    ]
    parts, waves = torch.arange(len(kernel.gates))[:, None], torch.arange(count)
    normal = keyed.normal(keyed.key(0, "frequencies"), parts, waves, [len(kernel.centres) + 1])
    phases = 2 * math.pi * keyed.uniform(keyed.key(0, "phases"), parts, waves)
    return normal * speeds[:, None], phases, (2 * torch.cat(variances, 1)).sqrt()


@dataclass(frozen=True, eq=False)
class Basis:
    """A kernel's inducing points and random features. `rotation` turns the inducing weights."""

    kernel: Kernel
    inducing: Tensor
    wave_count: int  # for each part of the kernel
    rotation: Tensor | None = None
    _waves: tuple[Tensor, Tensor, Tensor] = field(init=False)
    _mixing: Tensor = field(init=False)  # from weights, to coefficients on the inducing points

    def __post_init__(self) -> None:
        object.__setattr__(self, "_waves", _waves(self.kernel, self.wave_count))
        root = torch.linalg.cholesky(
            _in_chunks(self._covariances, self.inducing, len(self.inducing))
        )
        explained = torch.linalg.solve_triangular(root, self._random(self.inducing), upper=False)
        turn = torch.eye(len(root), dtype=torch.float64) if self.rotation is None else self.rotation
        mixing = torch.linalg.solve_triangular(root.T, torch.cat([turn, -explained], 1), upper=True)
        object.__setattr__(self, "_mixing", mixing.contiguous())

    @property
    def size(self) -> int:
        return self._mixing.shape[1]

    def _covariances(self, inputs: Tensor) -> Tensor:
        return self.kernel.between(inputs, self.inducing)

    def _random(self, inputs: Tensor) -> Tensor:
        features = []
        for k, (gate, rows) in enumerate(self.kernel.parts(inputs)):
            frequencies, phases, amplitudes = (part[k] for part in self._waves)
            features.append(gate[:, None] * amplitudes * (rows @ frequencies.T + phases).cos())
        return torch.cat(features, 1)

    def _raw(self, inputs: Tensor) -> Tensor:
        return torch.cat([self._covariances(inputs), self._random(inputs)], 1)

    def _coefficients(self, weights: Tensor) -> Tensor:
        """What multiplies the `_raw` features."""
        return torch.cat([weights @ self._mixing.T, weights[..., len(self.inducing) :]], -1)

    def whitened(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The features that the inducing weights multiply, and the variance that they leave."""
        count = len(self.inducing)
        features = _in_chunks(self._covariances, inputs, count) @ self._mixing[:, :count]
        return features, (self.kernel.variance_at(inputs) - features.square().sum(1)).clamp(min=0)

    def __call__(self, blocks: Blocks, weights: Tensor) -> Tensor:
        """The function with these weights, at some rows."""
        shape = torch.broadcast_shapes(*(block.shape[:-1] for block in blocks))
        blocks = [block.expand(*shape, -1).reshape(-1, block.shape[-1]) for block in blocks]
        if torch.is_grad_enabled():
            return (self._raw(joined(blocks)) @ self._coefficients(weights)).reshape(shape)
        _BASES[id(self)] = self
        return torch.ops.cfpp.basis_function(id(self), blocks, weights).reshape(shape)

    def at_fixed_rows(self, inputs: Tensor, weights: Tensor) -> Tensor:
        """Over (draws, rows). It multiplies weights, mixing and features in the cheaper order."""
        count, values = len(self.inducing), []
        coefficients = self._coefficients(weights) if len(weights) < len(inputs) else None
        for rows in row_chunks(len(inputs), self.size, 16 * _CHUNK):
            raw = _in_chunks(self._raw, inputs[rows], self.size)
            if coefficients is None:
                features = raw[:, :count] @ self._mixing
                features[:, count:] += raw[:, count:]
                values.append(weights @ features.T)
            else:
                values.append(coefficients @ raw.T)
        return torch.cat(values, 1)

    def at_draws(self, blocks: Blocks, weights: Tensor) -> Tensor:
        """Over (draws, rows), for blocks over (draws or 1, rows, columns)."""
        varying = [block for block in blocks if len(block) > 1]
        if not varying:
            return self.at_fixed_rows(joined(blocks)[0], weights)

        def inputs_at(draws: Tensor, rows: Tensor) -> Tensor:
            return joined([block[draws if len(block) > 1 else 0, rows] for block in blocks])

        values = weights.new_zeros(len(weights), blocks[0].shape[1])
        left, rows = torch.ones_like(values, dtype=torch.bool), torch.arange(values.shape[1])
        # A row often has few distinct inputs, as with a 0/1 mediator, or with no empty cell.
        for _ in range(_COMMON_VALUES):
            same = left[:, rows]
            first = same.byte().argmax(0)
            for block in varying:
                same &= (block[:, rows] == block[first, rows]).all(-1)
            is_common = same.sum(0) > max(len(weights) // 100, 1)
            rows, first, same = rows[is_common], first[is_common], same[:, is_common]
            if not len(rows):
                break
            common = self.at_fixed_rows(inputs_at(first, rows), weights)
            values[:, rows] = torch.where(same, common, values[:, rows])
            left[:, rows] &= ~same
        if left.any():
            (draws, rows), coefficients = left.nonzero().T, self._coefficients(weights)
            for cells in row_chunks(len(draws), self.size):
                raw = self._raw(inputs_at(draws[cells], rows[cells]))
                values[draws[cells], rows[cells]] = (raw * coefficients[draws[cells]]).sum(1)
        return values


# Without gradients a basis is one torch operator. So reading a model sees one step that works row
# by row, and a world's draws share the features of the rows, which are made a chunk at a time.
LIBRARY.define("basis_function(int basis, Tensor[] blocks, Tensor weights) -> Tensor")
_BASES: "weakref.WeakValueDictionary[int, Basis]" = weakref.WeakValueDictionary()


def _operator(basis: int, blocks: Sequence[Tensor], weights: Tensor) -> Tensor:
    """Any axes before a block's last two, or before the last of the weights, are draws."""
    draws = torch.broadcast_shapes(weights.shape[:-1], *(block.shape[:-2] for block in blocks))

    def by_draw(block: Tensor) -> Tensor:
        is_fixed = math.prod(block.shape[:-2]) == 1
        return (block if is_fixed else block.expand(*draws, -1, -1)).reshape(-1, *block.shape[-2:])

    weights = weights.expand(*draws, -1).reshape(-1, weights.shape[-1])
    return _BASES[basis].at_draws(list(map(by_draw, blocks)), weights).reshape(*draws, -1)


def _batched(
    info: Any, dims: Any, basis: int, blocks: Sequence[Tensor], weights: Tensor
) -> tuple[Tensor, int]:
    def draws_first(tensor: Tensor, dim: int | None) -> Tensor:
        return tensor[None] if dim is None else tensor.movedim(dim, 0)

    blocks = list(map(draws_first, blocks, dims[1]))
    return torch.ops.cfpp.basis_function(basis, blocks, draws_first(weights, dims[2])), 0


LIBRARY.impl("basis_function", _operator, "CompositeExplicitAutograd")
torch.library.register_vmap("cfpp::basis_function", _batched, lib=LIBRARY)
