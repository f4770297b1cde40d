"""The rules for operators that only move numbers about: lookups, writes, padding and the like."""

import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from cfpp.compiling.loops import (
    POINTER,
    Array,
    Buffer,
    Load,
    Loop,
    Loops,
    NoRule,
    blank,
    constant,
    fixed,
)
from cfpp.compiling.tracing import Value, each

LOOKUPS = {"index", "index_select", "gather"}
WRITES = {"index_put", "index_add", "scatter", "scatter_add"}
MOVES = {
    *("embedding", "flip", "roll", "repeat", "tril", "triu", "diag_embed", "constant_pad_nd"),
    *("select_backward", "slice_backward", "diagonal_backward", "index_copy", "as_strided_scatter"),
}


def _places(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """Where in its buffer each element is."""
    top = offset + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    return torch.arange(top + 1, dtype=torch.float64).as_strided(shape, strides, offset)


def _picked(load: Load, places: Array) -> Array:
    table = Array(places.shape, POINTER, load=Load(load.buffer, (0,) * len(places.shape)))
    return Array(places.shape, "{0}[(int64_t){1}]", (table, places))


def _addressed(
    loops: Loops, name: str, shape: Sequence[int], load: Load, args: Sequence[Any]
) -> Array:
    """The places in an array that a lookup reads, or that a write fills.

    `args` follow the array: for `index` and `index_put`, a list with an index or None by axis;
    for the others, one axis and its index.
    An index that varies is kept within the array, and diverts the trace if it was not.
    """
    is_by_axes = name in ("index", "index_put")
    by_axis = dict(enumerate(args[0])) if is_by_axes else {args[0] % max(len(shape), 1): args[1]}
    indices = {axis: index for axis, index in by_axis.items() if index is not None}
    varying = {axis: index for axis, index in indices.items() if index.constant is None}
    if not shape or (varying and any(index.dtype != torch.int64 for index in indices.values())):
        raise NoRule

    # Torch finds the places as if each index that varies were 0. Among the axes of the places,
    # those of the indices stop at `end`.
    at_zero = {
        a: torch.zeros(i.shape).long() if a in varying else fixed(i) for a, i in indices.items()
    }
    all_places, first = _places(shape, load.strides, load.offset), min(indices)
    if is_by_axes:
        places = constant(torch.ops.aten.index(all_places, [*map(at_zero.get, by_axis)]))
        are_adjacent = max(indices) - first == len(indices) - 1  # if not, their axes come first
        end = (first if are_adjacent else 0) + max(len(index.shape) for index in indices.values())
    elif name in ("index_select", "index_add"):
        places, end = constant(all_places.index_select(first, at_zero[first])), first + 1
    else:
        places, end = constant(all_places.gather(first, at_zero[first])), len(shape)

    for axis, value in varying.items():
        index, size = loops.evaluated(loops.get(value)), constant(torch.tensor(shape[axis]))
        if is_by_axes:
            index = loops.apply("{0} < 0 ? {0} + {1} : {0}", index, size)
        is_outside = loops.apply("({0} >= 0) & ({0} < {1}) ? 0. : 1.", index, size)
        loops.divert_if(is_outside)
        stride = constant(torch.tensor(load.strides[axis]))
        moved = loops.apply("{0} != 0 ? 0. : {1} * {2}", is_outside, index, stride)
        moved = moved.spread(places.shape, range(end - len(value.shape), end))
        places = loops.apply("{0} + {1}", places, moved)
    return loops.evaluated(places)


def lookup(loops: Loops, name: str, result: Value, table: Value, *args: Any) -> Array:
    try:
        return move(loops, name, result)
    except NoRule:
        load = loops.in_memory(loops.get(table))
        return _picked(load, _addressed(loops, name, table.shape, load, args))


def write(loops: Loops, name: str, result: Value, into: Value, *args: Any) -> Array:
    """A copy of an array, with values put or added at some places."""
    if name == "index_put":
        value, adds = args[1], args[2]
    else:
        value, adds = args[2], name != "scatter"
        if args[3:] not in ((), (1,)):  # a reduction, or a factor
            raise NoRule
    if not adds:
        with suppress(NoRule):
            return move(loops, name, result)
    if not isinstance(value, Value):
        value = torch.tensor(value, dtype=torch.float64).to(result.dtype).item()
    if adds and result.dtype == torch.bool:
        raise NoRule
    if name == "index_put" and not adds and any(len(i.shape) > 1 for i in each(args[:1], Value)):
        raise NoRule  # of two writes to one place, a loop might keep another than torch does
    whole = blank(result.shape)
    assert whole.load
    places, written = _addressed(loops, name, whole.shape, whole.load, args), loops.get(value)
    if name == "index_put":
        is_one_for_each_place = len(written.shape) <= len(places.shape)  # it broadcasts
    else:
        is_one_for_each_place = written.shape == places.shape
    if isinstance(value, Value) and not is_one_for_each_place:
        raise NoRule
    if adds and _are_all_in_order(places, whole.load, whole.shape):
        return loops.apply("{0} + {1}", loops.get(into), written)
    loops.store(whole, loops.get(into))
    written = loops.evaluated(written).spread(places.shape)
    target = Load(whole.load.buffer, (0,) * len(places.shape))
    loops.steps.append(Loop(target, written, "sum" if adds else "", places))
    return whole


def _are_all_in_order(places: Array, load: Load, shape: tuple[int, ...]) -> bool:
    """Whether constant places are just those of an array's own elements."""
    if not places.load or (held := places.load.buffer.constant) is None or places.shape != shape:
        return False
    return torch.equal(held.as_strided(shape, places.load.strides), _places(shape, load.strides))


def _evenly_spaced(buffer: Buffer, places: Tensor) -> Array | None:
    """The elements at these places, as a plain load, if they can be one."""
    offset, corner = int(places.flatten()[0]), [0] * places.dim()
    strides = tuple(
        int(places[(*corner[:axis], 1, *corner[axis + 1 :])]) - offset if size > 1 else 0
        for axis, size in enumerate(places.shape)
    )
    last = offset + sum((n - 1) * stride for n, stride in zip(places.shape, strides, strict=True))
    if min(strides, default=0) < 0 or last != places.flatten()[-1]:
        return None
    if not torch.equal(places, _places(places.shape, strides, offset)):
        return None
    return Array(tuple(places.shape), load=Load(buffer, strides, offset))


def _read(load: Load, places: Tensor) -> Array:
    return _evenly_spaced(load.buffer, places) or _picked(load, constant(places))


def _fill(loops: Loops, whole: Array, cells: Tensor, source: Load, places: Tensor) -> None:
    """Copy into some cells of an array. For each of its cells, `places` says from where."""
    assert whole.load
    targets = _places(whole.shape, whole.load.strides)
    box = tuple(slice(int(at.min()), int(at.max()) + 1) for at in cells.nonzero().T)
    if cells[box].all() and (part := _evenly_spaced(whole.load.buffer, targets[box])):
        loops.store(part, _read(source, places[box]))
    else:
        target, picked = Load(whole.load.buffer, (0,)), _picked(source, constant(places[cells]))
        loops.steps.append(Loop(target, picked, "", constant(targets[cells])))


def move(loops: Loops, name: str, result: Value, *_: Any) -> Array:
    """The operator is run on labels for the elements of its inputs, to see where each goes.

    A second run, on zeros, shows what it puts among them, such as the value that it pads with.
    """
    assert result.call
    if result.dtype != torch.float64:
        raise NoRule
    moved = [v for v in dict.fromkeys(result.call.reads) if v.dtype == torch.float64]
    sizes = [math.prod(value.shape) for value in moved]
    parts = (torch.arange(sum(sizes), dtype=torch.float64) + 1).split(sizes)
    labels = {v: part.reshape(v.shape) for v, part in zip(moved, parts, strict=True)}
    origins = result.call.run(lambda v: labels[v] if v in labels else fixed(v))[0]
    padding = result.call.run(lambda v: labels[v] * 0 if v in labels else fixed(v))[0]
    origins = torch.where(padding == 0, origins, 0).long()
    whole, start = blank(result.shape), 1
    if not origins.all():
        loops.store(whole, constant(padding if padding.any() else 0))
    for value, size in zip(moved, sizes, strict=True):
        index, start = origins - start, start + size
        is_within = (index >= 0) & (index < size)
        if index.numel() == size and torch.equal(index.flatten(), torch.arange(size)):
            return loops.reshaped(loops.get(value), result.shape)
        load = loops.in_memory(loops.get(value))
        places = _places(value.shape, *load[1:]).flatten()[index.clamp(0, size - 1)]
        if is_within.all():
            return _read(load, places)
        if is_within.any():
            _fill(loops, whole, is_within, load, places)
    return whole
