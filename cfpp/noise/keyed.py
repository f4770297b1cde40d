"""Random numbers that are a pure function of seed, purpose and position.

A tile of draws and units can be computed alone, in any order, and gets the numbers that it would
get as part of the whole. Library generators only skip ahead, one stream at a time, so this is the
SplitMix64 output function (Steele, Lea and Flood, 2014) applied to a counter.
"""

import hashlib
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_STEP = 0x9E3779B97F4A7C15 - 2**64


def key(seed: int, *purpose: str) -> int:
    """A signed 64-bit key for one use of a seed."""
    text = repr((int(seed), tuple(map(str, purpose))))  # NumPy scalars have another repr
    digest = hashlib.blake2b(text.encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


def _shift(bits: Tensor, by: int) -> Tensor:
    return (bits >> by) & ((1 << (64 - by)) - 1)  # torch's own shift keeps the sign


def _mix(bits: Tensor) -> Tensor:
    bits = (bits ^ _shift(bits, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    bits = (bits ^ _shift(bits, 27)) * (0x94D049BB133111EB - 2**64)
    return bits ^ _shift(bits, 31)


def uniform(key: int, draw: Tensor, row: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Uniforms inside (0, 1), of shape `(*broadcast(draw, row), *shape)`."""
    size = math.prod(shape)
    counter = row.long().unsqueeze(-1) * size + torch.arange(size, device=row.device)
    bits = _mix(_mix(draw.long() * _STEP + key).unsqueeze(-1) + counter * _STEP)
    values = (_shift(bits, 12).double() + 0.5) * 2.0**-52
    return values.reshape((*values.shape[:-1], *shape))


def normal(key: int, draw: Tensor, row: Tensor, shape: Sequence[int] = ()) -> Tensor:
    """Standard normals, laid out like `uniform`."""
    return torch.special.ndtri(uniform(key, draw, row, shape))
