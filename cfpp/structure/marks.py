"""Marks on the elements of a tensor, which say what each element was computed from.

A mark is a whole number, and 0 means none. Marks broadcast over their tensor: an axis along which
they are all alike has length 1, and marks that are alike everywhere are a plain `int`.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from cfpp.structure.operators import NOTHING, Sources

Marks = int | Tensor
UNKNOWN, MANY = -1, -2  # the marks of `OneOf` that name no single thing


def compact(marks: Tensor) -> Marks:
    """The same marks, without the repeats along any axis."""
    if not marks.numel():
        return 0
    for axis, length in enumerate(marks.shape):
        if length > 1:
            first = marks.narrow(axis, 0, 1)
            ends_agree = torch.equal(first, marks.narrow(axis, length - 1, 1))
            if marks.stride(axis) == 0 or (ends_agree and bool((marks == first).all())):
                marks = first
    return int(marks) if marks.numel() == 1 else marks


def with_rank(marks: Marks, rank: int) -> Tensor:
    """As a tensor with this many axes, by the rules of broadcasting."""
    marks = torch.as_tensor(marks)
    return marks.reshape((1,) * (rank - marks.dim()) + marks.shape)


def numbered(shape: Sequence[int], axes: Sequence[int]) -> Marks:
    """A mark from 1 for each position along these axes."""
    lengths = [length if axis in axes else 1 for axis, length in enumerate(shape)]
    return compact(torch.arange(1, torch.Size(lengths).numel() + 1).reshape(lengths))


class Lattice(Protocol):
    """What marks mean, and so what the mark is of an element that is made from several."""

    def join(self, a: Marks, b: Marks) -> Marks:
        """Element by element, with broadcasting."""

    def join_groups(self, marks: Tensor, groups: Tensor, count: int) -> Tensor:
        """For each of `count` groups, the join of its members. Both arrays are flat."""

    def without_rule(self, mark: int) -> int:
        """The mark of an unknown operator's result, given the join of all its inputs."""


def join_along(lattice: Lattice, marks: Marks, axes: Sequence[int]) -> Marks:
    """The join along some axes, which are left with length 1."""
    for axis in axes:
        while isinstance(marks, Tensor) and (length := marks.shape[axis]) > 1:
            half = (length + 1) // 2  # the halves may overlap, as a join ignores repeats
            marks = lattice.join(marks.narrow(axis, 0, half), marks.narrow(axis, -half, half))
    return compact(marks) if isinstance(marks, Tensor) else marks


def join_all(lattice: Lattice, marks: Marks) -> int:
    return int(join_along(lattice, marks, range(torch.as_tensor(marks).dim())))


class OneOf:
    """A mark is the number of the one row, or element, behind a value; or `MANY`, or `UNKNOWN`."""

    def join(self, a: Marks, b: Marks) -> Marks:
        if a is b or (isinstance(b, int) and b == 0):
            return a
        if isinstance(a, int) and a == 0:
            return b
        a, b = torch.as_tensor(a), torch.as_tensor(b)
        if a.shape == b.shape and torch.equal(a, b):
            return a if a.dim() else int(a)
        low, high = torch.minimum(a, b), torch.maximum(a, b)
        both = torch.where(low < 0, low, torch.where((low == 0) | (low == high), high, MANY))
        return both if both.dim() else int(both)

    def join_groups(self, marks: Tensor, groups: Tensor, count: int) -> Tensor:
        marked = marks != 0
        low, high = (
            marks.new_zeros(count).scatter_reduce(
                0, groups[marked], marks[marked], end, include_self=False
            )
            for end in ("amin", "amax")
        )
        return torch.as_tensor(self.join(low, high))

    def without_rule(self, mark: int) -> int:
        return UNKNOWN if mark else 0


class SetsOfSources:
    """A mark stands for a set of sources."""

    def __init__(self) -> None:
        self._sets, self._marks = [NOTHING], {NOTHING: 0}

    def mark(self, sources: Sources) -> int:
        if sources not in self._marks:
            self._marks[sources] = len(self._sets)
            self._sets.append(sources)
        return self._marks[sources]

    def sources(self, marks: Marks) -> Sources:
        """All that any of the elements comes from."""
        distinct = [marks] if isinstance(marks, int) else marks.unique().tolist()
        return NOTHING.union(*(self._sets[mark] for mark in distinct))

    def _union(self, a: int, b: int) -> int:
        return a if a == b or not b else self.mark(self._sets[a] | self._sets[b])

    def join(self, a: Marks, b: Marks) -> Marks:
        if isinstance(a, int) and isinstance(b, int):
            return self._union(a, b)
        base = len(self._sets)
        pairs, which = torch.as_tensor(a * base + b).unique(return_inverse=True)
        return torch.tensor([self._union(*divmod(pair, base)) for pair in pairs.tolist()])[which]

    def join_groups(self, marks: Tensor, groups: Tensor, count: int) -> Tensor:
        joined: Marks = marks.new_zeros(count)
        for mark in marks.unique().tolist():
            joined = self.join(
                joined, marks.new_zeros(count).index_fill(0, groups[marks == mark], mark)
            )
        return torch.as_tensor(joined)

    def without_rule(self, mark: int) -> int:
        return mark
