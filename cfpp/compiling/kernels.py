"""A loop as a C function of its innermost axis, and the compiler that builds such functions.

Sizes, strides and data are passed in, so that other tables and other steps of a series use the same
function. Each is compiled once in a process.
"""

import ctypes
import os
import shlex
import subprocess
import tempfile
import threading
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import NamedTuple

from cfpp.compiling.cores import cores
from cfpp.compiling.loops import Array, Load, Loop

# Contraction is off so that a number does not depend on which loop it was fused into.
_FLAGS = "-O2 -march=native -fopenmp-simd -ffp-contract=off -fno-math-errno -fno-trapping-math"
_FOLDS = {"": "{1}", "sum": "{0} + {1}", "prod": "{0} * {1}"}
_FOLDS |= {"max": "larger({0}, {1})", "min": "smaller({0}, {1})"}
_VECTOR = 32  # elements, from which vectorising a loop is worth the time to compile it
_LOCK = threading.Lock()
_BUILT: dict[str, int] = {}  # the address of the function with each body


def _renew_lock() -> None:
    """The thread that held it does not live on in a forked child."""
    global _LOCK
    _LOCK = threading.Lock()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_renew_lock)


class NoCompiler(RuntimeError):
    """C could not be compiled and loaded."""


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


def kernel(loop: Loop) -> Kernel:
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
            if array.code == "table":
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


def _text(name: str) -> str:
    return Path(__file__).with_name(name).read_text(encoding="utf-8")


def _build(source: str) -> ctypes.CDLL:
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory(prefix="cfpp", ignore_cleanup_errors=True) as folder:
        library = str(Path(folder, "loops.so"))
        options = [
            *_FLAGS.split(),
            "-pipe",
            "-shared",
            "-fPIC",
            "-x",
            "c",
            "-",
            "-o",
            library,
            "-lm",
        ]
        try:
            subprocess.run(
                [*compiler, *options], input=source, text=True, capture_output=True, check=True
            )
            return ctypes.CDLL(library)
        except subprocess.CalledProcessError as error:
            raise NoCompiler(f"`{compiler[0]}` failed: {error.stderr.strip()[:200]}") from None
        except OSError as error:
            raise NoCompiler(str(error)) from None


@cache
def runtime() -> ctypes.CDLL:
    library = _build(_text("runtime.c"))
    library.run.argtypes, library.run.restype = [ctypes.c_void_p] * 4, None
    return library


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _build_some(bodies: list[str]) -> None:
    signature = "(int64_t n, double *const *p, const int64_t *restrict s)"
    functions = (f"void k{i}{signature} {{\n{body}\n}}" for i, body in enumerate(bodies))
    library = _build("\n".join([_text("prelude.h"), *functions]))
    _BUILT.update({body: address_of(library[f"k{i}"]) for i, body in enumerate(bodies)})


def addresses(bodies: Iterable[str]) -> dict[str, int]:
    """Where these functions are, after compiling those that are new."""
    with _LOCK, ThreadPoolExecutor() as pool:
        new = sorted({body for body in bodies if body not in _BUILT}, key=len)
        shares = min(cores(), -(-len(new) // 6))
        jobs = [pool.submit(_build_some, new[i::shares]) for i in range(shares)]
        runtime()
        for job in jobs:
            job.result()
    return _BUILT
