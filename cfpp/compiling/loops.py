"""Arrays as unevaluated expressions, and the loops that evaluate them.

Every number is a double, Booleans and integers too, so that any mix of them vectorises.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cfpp.compiling.tracing import Layout, Value

_MAX_TERMS = 40  # in one loop; longer expressions compile slowly, and seldom come twice
_LITERALS = {0: "0.", 1: "1.", -1: "-1.", 2: "2.", math.inf: "INFINITY", -math.inf: "-INFINITY"}
FOLDS = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf}  # and what each starts from
POINTER = "pointer"


@dataclass(eq=False)
class Buffer:
    """A flat block of memory for `size` numbers, which may hold a constant."""

    size: int
    constant: Tensor | None = None


class Load(NamedTuple):
    """An array's place in a buffer."""

    buffer: Buffer
    strides: tuple[int, ...]
    offset: int = 0


@dataclass
class Array:
    """A C expression, with `{0}`, `{1}`, ... for its parts, or else a load.

    A load whose code is `POINTER` stands for the start of its buffer, which a lookup indexes.
    """

    shape: tuple[int, ...]
    code: str = ""
    parts: tuple["Array", ...] = ()
    load: Load | None = None

    def __post_init__(self) -> None:
        self.terms: int = 1 + sum(part.terms for part in self.parts)
        strides = self.load.strides if self.load else ()
        strided_axes = frozenset(
            i for i, stride in enumerate(strides) if stride and self.shape[i] != 1
        )
        # The axes along which it varies.
        self.axes: frozenset[int] = strided_axes.union(*(part.axes for part in self.parts))

    def restrided(self, shape: Sequence[int], change: Callable[[Load], Load]) -> "Array":
        parts = tuple(part.restrided(shape, change) for part in self.parts)
        return Array(tuple(shape), self.code, parts, self.load and change(self.load))

    def spread(self, shape: Sequence[int], axes: Sequence[int] | None = None) -> "Array":
        """Broadcast to a shape, in which its own axes are `axes`, or else the last."""
        if axes is None and self.shape == tuple(shape):
            return self
        places = range(len(shape) - len(self.shape), len(shape)) if axes is None else axes

        def change(load: Load) -> Load:
            stride_of_axis = {
                a: s for a, s, n in zip(places, load.strides, self.shape, strict=True) if n != 1
            }
            return load._replace(strides=tuple(stride_of_axis.get(a, 0) for a in range(len(shape))))

        return self.restrided(shape, change)


class Loop(NamedTuple):
    """`target = value`, or with a `fold`, `target = fold(target, value)`."""

    target: Load
    value: Array
    fold: str = ""
    places: Array | None = None  # where in the target each value goes, if not in order


class Routine(NamedTuple):
    """A C statement that is run some `times`, in which `{0}`, `{1}`, ... point into the loads.

    Each load has one stride, by which its pointer moves on from one time to the next.
    """

    code: str
    loads: list[Load]
    times: int


class Jump(NamedTuple):
    """Go back to the step at `start`, if a flag is set."""

    start: int
    flag: Load


class NoRule(Exception):
    """An operator cannot be compiled, so it is left to torch."""


def fixed(value: Value) -> Tensor:
    """For a rule that needs a value to be constant."""
    if value.constant is None:
        raise NoRule
    return value.constant


def packed(shape: Sequence[int]) -> Layout:
    """Row by row, with no gaps."""
    return Layout(tuple(shape), tuple(math.prod(shape[i + 1 :]) for i in range(len(shape))))


def packed_array(shape: Sequence[int]) -> Array:
    """New memory, laid out row by row."""
    return Array(tuple(shape), load=Load(Buffer(math.prod(shape)), packed(shape).strides))


class _Straddles(Exception):
    """A window's axis crosses two axes of an array that are not evenly spaced in memory."""


def _through(load: Load, whole: Layout, window: Layout) -> Load:
    """A load of the array laid out as `whole`, as seen through a window onto that memory."""
    runs: list[list[int]] = []  # of evenly spaced elements: the step in `whole`, size, own step
    for stride, size, load_stride in sorted(
        zip(whole.strides, whole.shape, load.strides, strict=True)
    ):
        if size != 1 and runs and load_stride == runs[-1][1] * runs[-1][2]:
            runs[-1][1] *= size
        elif size != 1:
            runs.append([stride, size, load_stride])

    def digits(distance: int) -> list[int]:
        return [distance // stride % size for stride, size, _ in runs]

    def moved(distance: int) -> int:
        return sum(digit * run[2] for digit, run in zip(digits(distance), runs, strict=True))

    start = window.offset - whole.offset
    last = digits(start)
    for size, stride in zip(window.shape, window.strides, strict=True):
        last = [at + (size - 1) * digit for at, digit in zip(last, digits(stride), strict=True)]
    if any(at >= run[1] for at, run in zip(last, runs, strict=True)):
        raise _Straddles
    return Load(load.buffer, tuple(map(moved, window.strides)), load.offset + moved(start))


def blank(shape: Sequence[int], axes: frozenset[int] | None = None) -> Array:
    """New memory for what varies along `axes`. The longest axis is packed, as loops run on it."""
    strides, size = [0] * len(shape), 1
    for axis in sorted(range(len(shape)), key=lambda a: (shape[a] < max(shape), -a)):
        if shape[axis] != 1 and (axes is None or axis in axes):
            strides[axis], size = size, size * shape[axis]
    return Array(tuple(shape), load=Load(Buffer(size), tuple(strides)))


def constant(value: Tensor | float) -> Array:
    """Only a few numbers are written into the code, so that other data can use the same code."""
    if not isinstance(value, Tensor):
        if value in _LITERALS and repr(value) != "-0.0":
            return Array((), _LITERALS[value])
        value = torch.tensor(value, dtype=torch.float64)
    array = blank(value.shape, frozenset(i for i, s in enumerate(value.stride()) if s))
    assert array.load
    buffer, strides, _ = array.load
    buffer.constant = torch.empty(buffer.size, dtype=torch.float64)
    kept = value[tuple(slice(None if s else 1) for s in strides)]
    buffer.constant.as_strided(kept.shape, strides).copy_(kept)
    return array


class Loops:
    """The work so far, in order, and the array that each value of a trace has become.

    `diverted` is a flag that is set where the trace does not hold.
    """

    def __init__(self) -> None:
        self.steps: list[object] = []
        self.arrays: dict[Value, Array] = {}
        self.diverted = self.store(blank(()), constant(0))

    def get(self, value: Value | float) -> Array:
        if not isinstance(value, Value):
            return constant(float(value))
        if value not in self.arrays:
            self.arrays[value] = constant(fixed(value))
        return self.arrays[value]

    def divert_if(self, flags: Array) -> None:
        self.store(self.diverted.spread(flags.shape), flags, "sum")

    def store(self, target: Array, value: Array, fold: str = "") -> Array:
        assert target.load
        if 0 not in target.shape:
            self.steps.append(Loop(target.load, value.spread(target.shape), fold))
        return target

    def evaluated(self, array: Array) -> Array:
        if not array.parts:
            return array
        target = blank(array.shape, array.axes)
        size = [n if i in array.axes else 1 for i, n in enumerate(array.shape)]
        self.store(replace(target, shape=tuple(size)), array.restrided(size, lambda load: load))
        return target

    def in_memory(self, array: Array) -> Load:
        array = self.evaluated(array)
        load = array.load or self.store(blank(array.shape), array).load
        assert load
        return load

    def apply(self, code: str, *parts: Array) -> Array:
        """A part that would be computed more than once, by broadcasting, is evaluated first."""
        shape = tuple(np.broadcast_shapes(*(part.shape for part in parts)))
        spread = [part.spread(shape) for part in parts]
        axes = frozenset[int]().union(*(part.axes for part in spread))
        long = sum(part.terms for part in spread) > _MAX_TERMS
        return Array(
            shape, code, tuple(self.evaluated(p) if long or p.axes < axes else p for p in spread)
        )

    def window(self, array: Array, whole: Layout, window: Layout) -> Array:
        try:
            return array.restrided(window.shape, lambda load: _through(load, whole, window))
        except _Straddles:
            buffer = Buffer(math.prod(whole.shape))
            self.store(Array(whole.shape, load=Load(buffer, whole.strides)), array)
            return Array(window.shape, load=Load(buffer, window.strides, window.offset))

    def reshaped(self, array: Array, shape: Sequence[int]) -> Array:
        return self.window(array, packed(array.shape), packed(shape))

    def fold(self, how: str, array: Array, axes: Sequence[int]) -> Array:
        """A sum, product, maximum or minimum, which keeps the axes with length 1."""
        shape = [1 if i in axes else n for i, n in enumerate(array.shape)]
        if tuple(shape) == array.shape:
            return array
        repeats = 1
        if how != "prod":  # an axis along which nothing varies needs no loop
            size = [n if i in array.axes else shape[i] for i, n in enumerate(array.shape)]
            repeats = math.prod(array.shape) // math.prod(size)
            array = array.restrided(size, lambda load: load)
        if array.shape != tuple(shape):
            target = self.store(blank(shape), constant(FOLDS[how]))
            self.store(target.spread(array.shape), array, how)
            array = target
        scaled = how == "sum" and repeats > 1
        return self.apply("{0} * {1}", array, constant(torch.tensor(repeats))) if scaled else array
