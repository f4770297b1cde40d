"""Random numbers that are a pure function of seed, purpose and position.

A tile of draws and units can be computed alone, in any order, and gets the numbers that it would
get as part of the whole. Library generators only skip ahead, one stream at a time, so this is the
SplitMix64 output function (Steele, Lea and Flood, 2014) applied to a counter.
"""

import hashlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cfpp.compiling.unbatched import LIBRARY

_STEP = 0x9E3779B97F4A7C15 - 2**64
# Each round's shift and multiplier, as signed 64-bit numbers. The last has no multiplier.
_ROUNDS = (30, 0xBF58476D1CE4E5B9 - 2**64), (27, 0x94D049BB133111EB - 2**64), (31, 0)


def key(seed: int, *purpose: str) -> int:
    """A signed 64-bit key for one use of a seed."""
    text = repr((int(seed), tuple(map(str, purpose))))  # NumPy scalars have another repr
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _mixed(bits: Tensor) -> Tensor:
    """SplitMix64's output function, applied in place."""
    spare = torch.empty_like(bits)
    for by, times in _ROUNDS:
        # Torch's own shift keeps the sign.
        bits ^= torch.bitwise_right_shift(bits, by, out=spare).bitwise_and_((1 << (64 - by)) - 1)
        bits = bits.mul_(times) if times else bits
    return bits


def _uniform(key: int, draw: Tensor, counter: Tensor) -> Tensor:
    bits = _mixed(_mixed(draw * _STEP + key) + counter * _STEP)
    bits.bitwise_right_shift_(12).bitwise_and_(2**52 - 1)
    return bits.double().add_(0.5).mul_(2.0**-52)


def _batched(info: Any, dims: Any, key: int, draw: Tensor, counter: Tensor) -> tuple[Tensor, int]:
    parts = (
        t[None] if d is None else t.movedim(d, 0)
        for t, d in zip((draw, counter), dims[1:], strict=True)
    )
    return torch.ops.cfpp.uniform(key, *parts), 0


# One operator, because compiled code holds every number as a double, which has too few bits.
LIBRARY.define("uniform(int key, Tensor draw, Tensor counter) -> Tensor")
LIBRARY.impl("uniform", _uniform, "CompositeExplicitAutograd")
torch.library.register_vmap("cfpp::uniform", _batched, lib=LIBRARY)


def uniform(
    key: int, draw: Tensor, row: Tensor, shape: Sequence[int] = (), strata: int = 0
) -> Tensor:
    """Uniforms inside (0, 1), of shape `(*broadcast(draw, row), *shape)`.

    With `strata`, a prime, that many rows cover (0, 1) in even steps instead of independently.
    """
    if strata:
        return _stratified(key, draw, row, shape, strata)
    size, rank = math.prod(shape), max(draw.dim(), row.dim())
    draw, row = (t.long().reshape(*[1] * (rank - t.dim()), *t.shape, 1) for t in (draw, row))
    values = torch.ops.cfpp.uniform(key, draw, row * size + torch.arange(size, device=row.device))
    return values.reshape((*values.shape[:-1], *shape))


def _lattice_point(shift: Tensor, pick: Tensor, number: Tensor | int, count: int) -> Tensor:
    """A lattice rule with a random shift and a random generator, so that means are unbiased."""
    step = 1 + (pick * (count - 1)).floor()
    return ((number * step % count / count + shift) % 1).clamp(2.0**-53, 1 - 2.0**-53)


def _stratified(key: int, draw: Tensor, row: Tensor, shape: Sequence[int], rows: int) -> Tensor:
    shift, pick = (uniform(key, draw, torch.full([1] * row.dim(), i), shape) for i in (0, 1))
    return _lattice_point(shift, pick, row.reshape(row.shape + (1,) * len(shape)), rows)


def along_lattice(first: Tensor, other: Tensor, number: int, count: int) -> Tensor:
    """One of `count` normals that cover their law in even steps, from two independent ones."""
    shift, pick = torch.special.ndtr(first), torch.special.ndtr(other)
    return torch.special.ndtri(_lattice_point(shift, pick, number, count))


def normal(
    key: int, draw: Tensor, row: Tensor, shape: Sequence[int] = (), strata: int = 0
) -> Tensor:
    """Standard normals, laid out and stratified like `uniform`."""
    return torch.special.ndtri(uniform(key, draw, row, shape, strata))
