"""A loop as a C function of its innermost axis.

Sizes, strides and data are passed in, so that other tables and other steps of a series use the same
function.
"""

from collections.abc import Iterable
from typing import NamedTuple

from cfpp.compiling.loops import POINTER, Array, Load, Loop, Routine

_FOLDS = {"": "{1}", "sum": "{0} + {1}", "prod": "{0} * {1}"}
_FOLDS |= {"max": "larger({0}, {1})", "min": "smaller({0}, {1})"}
_VECTOR = 32  # elements, from which vectorising a loop is worth the time to compile it


class Kernel(NamedTuple):
    """One loop as C: its body, the arrays that it reads and writes, and the sizes of its axes."""

    body: str
    loads: list[Load]  # the target first; with strides in the order of `sizes`
    sizes: list[int]  # innermost first


def _axes(shape: tuple[int, ...], loads: list[Load]) -> list[tuple[int, list[int]]]:
    """Each axis's size and strides, the longest first. Evenly spaced axes become one."""
    axes = [(n, [load.strides[a] for load in loads]) for a, n in enumerate(shape) if n != 1]
    merged: list[tuple[int, list[int]]] = []
    for size, strides in sorted(axes, key=lambda axis: axis[1]):
        if merged and strides == [merged[-1][0] * s for s in merged[-1][1]]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        else:
            merged.append((size, strides))
    return sorted(merged, key=lambda axis: -axis[0]) or [(1, [0] * len(loads))]


def _leaves(array: Array) -> Iterable[Load]:
    return [array.load] if array.load else (load for p in array.parts for load in _leaves(p))


def kernel(step: Loop | Routine) -> Kernel:
    return _of_loop(step) if isinstance(step, Loop) else _of_routine(step)


def _of_routine(routine: Routine) -> Kernel:
    statement = routine.code.format(*(f"(p[{k}] + i * s[{k}])" for k in range(len(routine.loads))))
    body = f"for (int64_t i = 0; i < n; i++) {{\n{statement}\n}}"
    return Kernel(body, routine.loads, [routine.times])


def _of_loop(loop: Loop) -> Kernel:
    read = (load for array in filter(None, (loop.value, loop.places)) for load in _leaves(array))
    loads = [loop.target, *dict.fromkeys(read)]
    axes = _axes(loop.value.shape, loads)
    size, strides = axes[0]
    head = [f"double *restrict p{i} = p[{i}];" for i in range(len(loads))]
    names: dict[str, str] = {}

    def element(i: int) -> str:
        return f"p{i}[{ {0: '0', 1: 'i'}.get(strides[i], f'i * s[{i}]') }]"

    def named(array: Array) -> str:
        if array.load:
            i = loads.index(array.load, 1)
            code = element(i)
            if array.code == POINTER:
                return f"p{i}"
            if not strides[i]:
                head.append(f"double c{i} = {code};")
                return f"c{i}"
        else:
            code = array.code.format(*map(named, array.parts))
        return names.setdefault(code, f"t{len(names)}")

    value, target, tail, pragma = named(loop.value), element(0), "", "simd"
    if loop.places:
        target, pragma = f"p0[(int64_t){named(loop.places)}]", ""
    elif loop.fold and not strides[0]:
        head.append("double total = *p0;")
        target, tail = "total", "*p0 = total;"
        pragma = "simd simdlen(16) reduction(+:total)" if loop.fold == "sum" else ""
    lines = [f"double {name} = {code};" for code, name in names.items()]
    lines.append(f"{target} = {_FOLDS[loop.fold].format(target, value)};")
    if size > 1:
        start = [f"#pragma omp {pragma}"] if size >= _VECTOR and bool(pragma) else []
        lines = [*start, "for (int64_t i = 0; i < n; i++) {", *lines, "}"]
    ordered = [
        load._replace(strides=tuple(strides_by_load[i] for _, strides_by_load in axes))
        for i, load in enumerate(loads)
    ]
    return Kernel("\n".join([*dict.fromkeys(head), *lines, tail]), ordered, [n for n, _ in axes])
