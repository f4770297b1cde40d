"""From a trace to loops. An operator with no rule here is left to torch, between the loops."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfpp.compiling import routines
from cfpp.compiling.formulas import ABSENT, EXACT, FORMULAS, ON_BOOLEANS, SHORTCUTS, TESTS
from cfpp.compiling.loops import (
    Array,
    Jump,
    Load,
    Loop,
    Loops,
    NoRule,
    blank,
    constant,
    packed,
    packed_array,
)
from cfpp.compiling.tracing import WINDOW, Call, Repeat, Trace, Value, each, mapped

_DTYPES = (torch.float64, torch.int64, torch.bool)
_FLAGS = torch.int32  # the type in which a factorisation says that it failed
_FOLDS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}
# These only move numbers about, or put constants among them.
_MOVES = {
    *("index", "index_select", "gather", "embedding", "flip", "roll", "repeat", "tril", "triu"),
    *("select_backward", "slice_backward", "diagonal_backward", "diag_embed", "constant_pad_nd"),
    *("index_copy", "index_put", "scatter", "as_strided_scatter"),
}


class Foreign(NamedTuple):
    """A call that torch makes."""

    call: Call
    reads: dict[Value, Load]
    results: list[Load]
    patches: bool = False  # it is elementwise, and is needed only where the result is NaN


@dataclass(frozen=True)
class Lowered:
    """A trace as steps to run in order, each a fused loop or a call into torch."""

    steps: list[Any]
    inputs: list[Load]
    outputs: list[Load]


def _arguments(call: Call) -> list[Any]:
    """Every argument of the operator's schema, in order."""
    rest = call.operator._schema.arguments[len(call.args) :]
    return [*call.args, *(call.kwargs.get(a.name, a.default_value) for a in rest)]


def _places(shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> Tensor:
    """Where in its buffer each element is."""
    top = offset + sum((n - 1) * s for n, s in zip(shape, strides, strict=True))
    return torch.arange(top + 1, dtype=torch.float64).as_strided(shape, strides, offset)


def _fixed(value: Value) -> Tensor:
    if value.constant is None:
        raise NoRule
    return value.constant


class _Lowering(Loops):
    """Turns a trace's calls into loops, and holds the array that each value has become."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.arrays: dict[Value, Array] = {}
        self.uses = Counter[Value]()
        self._count_uses(trace)
        self._functions: dict[tuple[int, tuple[Value, ...]], Array] = {}  # those of `EXACT`

    def _count_uses(self, trace: Trace) -> None:
        self.uses.update(trace.outputs)
        for call in reversed(trace.calls):
            if isinstance(call, Repeat):
                self._count_uses(call.body)
            through = self.uses[call.results[0]] if call.operator is WINDOW else 1
            self.uses.update({value: through for value in call.reads})

    def get(self, value: Value | float) -> Array:
        if not isinstance(value, Value):
            return constant(float(value))
        if value not in self.arrays:
            self.arrays[value] = constant(_fixed(value))
        return self.arrays[value]

    def output(self, value: Value) -> Load:
        """Packed, and in working memory."""
        array, strides = self.get(value), packed(value.shape).strides
        if (load := array.load) and load.buffer.constant is None:
            axes = zip(value.shape, load.strides, strides, strict=True)
            if all(size == 1 or stride == wanted for size, stride, wanted in axes):
                return load
        return self.in_memory(self.store(packed_array(value.shape), array))

    def lower(self, call: Call) -> None:
        if isinstance(call, Repeat):
            return self._repeat(call)
        try:
            arrays = self._compiled(call)
        except NoRule:
            reads = {v: self.in_memory(self.get(v)) for v in call.reads if v.constant is None}
            arrays = [packed_array(value.shape) for value in call.results]
            self.steps.append(Foreign(call, reads, [*map(self.in_memory, arrays)]))
        for value, array in zip(call.results, arrays, strict=False):
            array = array.spread(value.shape)
            self.arrays[value] = self.evaluated(array) if self.uses[value] > 1 else array

    def _compiled(self, call: Call) -> Sequence[Array]:
        """The results of a call, as far as they are used."""
        name, args = call.operator.overloadpacket.__name__, _arguments(call)
        result, *others = call.results
        if call.operator is not WINDOW:
            dtypes = (*_DTYPES, _FLAGS) if name == "ne" else _DTYPES
            for value in (*call.reads, result):
                if value.dtype not in dtypes or (0 in value.shape and name != "cat"):
                    raise NoRule
        if name == "linalg_cholesky_ex":
            return self._cholesky(*args)
        if name == "log_sigmoid_forward":
            # Torch keeps a second result for its own gradient, which our rule ignores.
            return self._elementwise(name, result, *args), constant(0)
        if any(self.uses[value] for value in others):
            raise NoRule
        return [self._rule(name)(name, result, *args)]

    def _repeat(self, loop: Repeat) -> None:
        first, fixed = loop.args
        self.arrays |= {v: self.evaluated(self.get(v)) for v in fixed if v.constant is None}
        state = [self.store(blank(value.shape), self.get(value)) for value in first]
        self.arrays |= zip(loop.body.inputs, state, strict=True)
        start = len(self.steps)
        for call in loop.body.calls:
            self.lower(call)
        # All of the next state is made before any of this one is overwritten.
        *following, again = [self.store(blank(v.shape), self.get(v)) for v in loop.body.outputs]
        for array, new in zip(state, following, strict=True):
            self.store(array, new)
        self.steps.append(Jump(start, self.in_memory(again)))
        self.arrays |= zip(loop.results, state, strict=True)

    def _rule(self, name: str) -> Callable[..., Array]:
        for names, rule in (
            ((*FORMULAS, *ON_BOOLEANS), self._elementwise),
            (("as_strided",), self._window),
            (("clone", "_to_copy", "copy", "fill"), self._copy),
            (("uniform",), self._uniform),
            (("call",), self._numpy_function),
            (("remainder",), self._fraction),
            ((*_FOLDS, "any", "all", "logsumexp"), self._reduction),
            (("_softmax", "_log_softmax"), self._softmax),
            (("_softmax_backward_data", "_log_softmax_backward_data"), self._softmax_backward),
            (routines.RUNNING, self._running),
            (("linalg_solve_triangular",), self._solve_triangular),
            (("cholesky_solve", "cholesky_inverse"), self._solve_by_cholesky),
            (("dot", "mv", "mm", "bmm", "addmm", "addmv"), self._product),
            (("cat", "stack"), self._join),
            (("index_put", "index_add", "scatter_add"), self._accumulate),
            (_MOVES, self._move),
        ):
            if name in names:
                return rule
        raise NoRule

    def _cast(self, array: Array, have: torch.dtype, want: torch.dtype) -> Array:
        if want == torch.bool and have != want:
            return self.apply("{0} != 0 ? 1. : 0.", array)
        whole = want == torch.int64 and have == torch.float64
        return self.apply("trunc({0}) + 0.", array) if whole else array

    def _elementwise(self, name: str, result: Value, *args: Any) -> Array:
        if name in ON_BOOLEANS and result.dtype != torch.bool:
            raise NoRule
        code = FORMULAS.get(name) or ON_BOOLEANS[name]
        count = 1 + max(map(int, re.findall(r"{(\d)}", code)))
        options = (
            [] if name == "log_sigmoid_backward" else [a for a in args[count:] if a is not None]
        )
        if options != ([0] if name == "binary_cross_entropy_with_logits" else []):
            raise NoRule  # a rounding mode, a weight, a reduction or the like
        given = (ABSENT[name][i] if a is None else a for i, a in enumerate(args[:count]))
        array = self.apply(code, *map(self.get, given))
        if name in TESTS or name in ON_BOOLEANS or name == "where":
            return array
        if result.dtype == torch.int64:
            return self.apply("{0} + 0.", array)  # a whole number has no negative zero
        return self._cast(array, torch.int64, result.dtype)

    def _fraction(self, name: str, result: Value, x: Value, by: Any) -> Array:
        if by != 1:
            raise NoRule
        return self.apply("{0} - floor({0})", self.get(x))

    def _uniform(self, name: str, result: Value, key: int, *counters: Value) -> Array:
        halves = (constant(torch.tensor(half)) for half in divmod(key, 2**32))
        return self.evaluated(
            self.apply("keyed({0}, {1}, {2}, {3})", *halves, *map(self.get, counters))
        )

    def _numpy_function(self, name: str, result: Value, *args: Any) -> Array:
        """A `cfpp::call`: the value of a function, or its slope in one of its inputs."""
        number, slope_in, inputs = args
        if number in SHORTCUTS and slope_in < 0:
            return self._shortcut(result, number, inputs)
        if number not in EXACT:
            raise NoRule
        formula, *slopes = EXACT[number]
        arrays, key = [self.evaluated(self.get(value)) for value in inputs], (number, inputs)
        if key not in self._functions:
            self._functions[key] = self.evaluated(self.apply(formula, *arrays))
        if slope_in < 0:
            return self._functions[key]
        return self.evaluated(self.apply(slopes[slope_in], *arrays, self._functions[key]))

    def _shortcut(self, result: Value, number: int, inputs: Sequence[Value]) -> Array:
        reads = {value: self.in_memory(self.get(value)) for value in inputs}
        known = [Array(value.shape, load=reads[value]) for value in inputs]
        for code in SHORTCUTS[number]:
            known.append(self.store(blank(result.shape), self.apply(code, *known)))
        assert result.call
        self.steps.append(Foreign(result.call, reads, [self.in_memory(known[-1])], patches=True))
        return known[-1]

    def _window(self, name: str, result: Value, x: Value, *_: Any) -> Array:
        if 0 in (*x.shape, *result.shape):
            return blank(result.shape)
        return self.window(self.get(x), x.layout, result.layout)

    def _copy(self, name: str, result: Value, *args: Any) -> Array:
        source = args[name in ("copy", "fill")]
        return self._cast(self.get(source), getattr(source, "dtype", torch.float64), result.dtype)

    def _reshaped(self, array: Array, shape: Sequence[int]) -> Array:
        return self.window(array, packed(array.shape), packed(shape))

    def _shifted(self, x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
        """The largest, where it is finite, and the sum of the exponentials less that."""
        top = self.apply("fabs({0}) == INFINITY ? 0. : {0}", self.fold("max", x, axes))
        top = self.evaluated(top)
        return top, self.fold("sum", self.apply("exp({0} - {1})", x, top), axes)

    def _reduction(self, name: str, result: Value, value: Value, *options: Any) -> Array:
        x, rank = self.get(value), len(value.shape)
        axes = [a % max(rank, 1) for a in each(options[:1], int)] or range(rank)
        if value.dtype == torch.float64 != result.dtype and name not in ("any", "all"):
            raise NoRule
        if name == "logsumexp":
            x = self.apply("{0} + log({1})", *self._shifted(self.evaluated(x), axes))
        elif name in ("any", "all"):
            test = TESTS["ne" if name == "any" else "eq"]
            count = self.fold("sum", self.apply(test, x, constant(0)), axes)
            x = self.apply(test, count, constant(0))
        else:
            x = self.fold(_FOLDS[name], x, axes)
        if name == "mean":
            x = self.apply("{0} / {1}", x, constant(math.prod(value.shape) / math.prod(x.shape)))
        return self._reshaped(x, result.shape)

    def _softmax(self, name: str, result: Value, value: Value, axis: int, *_: Any) -> Array:
        x = self.evaluated(self.get(value))
        top, total = self._shifted(x, [axis % max(len(x.shape), 1)])
        if name == "_softmax":
            return self.apply("exp({0} - {1}) / {2}", x, top, total)
        return self.apply("{0} - {1} - {2}", x, top, self.apply("log({0})", total))

    def _softmax_backward(self, name: str, result: Value, *args: Any) -> Array:
        slope, y = (self.evaluated(self.get(value)) for value in args[:2])
        axes = [args[2] % max(len(y.shape), 1)]
        if name == "_softmax_backward_data":
            total = self.fold("sum", self.apply("{0} * {1}", slope, y), axes)
            return self.apply("{1} * ({0} - {2})", slope, y, total)
        return self.apply("{0} - exp({1}) * {2}", slope, y, self.fold("sum", slope, axes))

    def _running(self, name: str, result: Value, value: Value, axis: int, *_: Any) -> Array:
        x = self._cast(self.get(value), value.dtype, result.dtype)
        return routines.running(self, name, x, axis % len(x.shape)) if x.shape else x

    def _cholesky(self, value: Value, upper: bool, check_errors: bool) -> Sequence[Array]:
        if check_errors:
            raise NoRule
        if not upper:
            return routines.cholesky(self, self.get(value))
        factors, failures = routines.cholesky(self, routines.transposed(self.get(value)))
        return routines.transposed(factors), failures

    def _solve_triangular(self, name: str, result: Value, *args: Any) -> Array:
        (a, b), (upper, left, unit) = map(self.get, args[:2]), args[2:]
        if left:
            return routines.solve_triangular(self, a, b, upper, unit)
        a, b = routines.transposed(a), routines.transposed(b)
        return routines.transposed(routines.solve_triangular(self, a, b, not upper, unit))

    def _solve_by_cholesky(self, name: str, result: Value, *args: Any) -> Array:
        *given, factor, upper = args
        x = self.get(given[0]) if given else constant(torch.eye(factor.shape[-1]))
        lower = routines.transposed(self.get(factor)) if upper else self.get(factor)
        x = routines.solve_triangular(self, lower, x, is_upper=False)
        return routines.solve_triangular(self, routines.transposed(lower), x, is_upper=True)

    def _product(self, name: str, result: Value, *args: Any) -> Array:
        left, right = args[1:3] if name.startswith("add") else args[:2]
        shape, rank = (*result.shape, left.shape[-1]), len(result.shape)
        if rank > 1 and min(shape[-3:]) > 8 and math.prod(shape) > 2**17:
            raise NoRule  # BLAS is faster
        if name.startswith("add") and tuple(args[3:]) != (1, 1):
            raise NoRule
        rows, columns = {0: ([], []), 1: ([0], []), 2: ([0], [1]), 3: ([0, 1], [2])}[rank]
        a = self.get(left).spread(shape, [*rows, rank])
        b = self.get(right).spread(shape, [*rows[:-1], rank, *columns])
        total = self._reshaped(
            self.fold("sum", self.apply("{0} * {1}", a, b), [rank]), result.shape
        )
        return (
            self.apply("{0} + {1}", self.get(args[0]), total) if name.startswith("add") else total
        )

    def _join(self, name: str, result: Value, values: Sequence[Value], axis: int) -> Array:
        values, rank = [v for v in values if 0 not in v.shape], len(result.shape)
        whole, axis, start = blank(result.shape), axis % rank, 0
        assert whole.load
        for value in values:
            part = self.get(value)
            if name == "stack":
                shape = (*part.shape[:axis], 1, *part.shape[axis:])
                part = part.spread(shape, [a for a in range(rank) if a != axis])
            if len(values) == 1:
                return part
            load = whole.load._replace(offset=start * whole.load.strides[axis])
            self.store(Array(part.shape, load=load), part)
            start += part.shape[axis]
        return whole

    def _picked(self, load: Load, places: Tensor) -> Array:
        index = constant(places)
        table = Array(index.shape, "table", load=Load(load.buffer, (0,) * places.dim()))
        return Array(index.shape, "{0}[(int64_t){1}]", (table, index))

    def _move(self, name: str, result: Value, *_: Any) -> Array:
        """The operator is run once on the places of its inputs, to see where each one goes."""
        assert result.call
        moved = [v for v in dict.fromkeys(result.call.reads) if v.dtype == torch.float64]
        if result.dtype != torch.float64 or (name == "scatter" and len(result.call.args) < 4):
            raise NoRule
        if "reduce" in result.call.operator._overloadname:
            raise NoRule
        sizes = [math.prod(value.shape) for value in moved]
        parts = (torch.arange(sum(sizes), dtype=torch.float64) + 1).split(sizes)
        labels = {v: part.reshape(v.shape) for v, part in zip(moved, parts, strict=True)}
        origins = result.call.run(lambda v: labels[v] if v in labels else _fixed(v))[0]
        rest = result.call.run(lambda v: labels[v] * 0 if v in labels else _fixed(v))[0]
        origins = torch.where(rest == 0, origins, 0).long()
        whole, start = blank(result.shape), 1
        assert whole.load
        if not origins.all():
            self.store(whole, constant(rest if rest.any() else 0))
        for value, size in zip(moved, sizes, strict=True):
            index, start = origins - start, start + size
            is_within = (index >= 0) & (index < size)
            if index.numel() == size and torch.equal(index.flatten(), torch.arange(size)):
                return self._reshaped(self.get(value), result.shape)
            load = self.in_memory(self.get(value))
            sources = _places(value.shape, *load[1:]).flatten()
            if is_within.all():
                return self._picked(load, sources[index])
            if is_within.any():
                targets = constant(_places(whole.shape, whole.load.strides)[is_within])
                picked = self._picked(load, sources[index[is_within]])
                self.steps.append(Loop(Load(whole.load.buffer, (0,)), picked, "", targets))
        return whole

    def _accumulate(self, name: str, result: Value, into: Value, *args: Any) -> Array:
        if name == "index_put" and not args[2]:
            return self._move(name, result)
        whole = blank(result.shape)
        assert whole.load
        places = _places(whole.shape, whole.load.strides)
        if name == "index_put":
            targets, value = torch.ops.aten.index(places, mapped(_fixed, args[0], Value)), args[1]
        else:
            pick = torch.index_select if name == "index_add" else torch.gather
            targets, value = pick(places, args[0], _fixed(args[1])), args[2]
            if value.shape != targets.shape or args[3:] not in ((), (1,)):
                raise NoRule
        if result.dtype != torch.float64 or not targets.numel() or len(value.shape) > targets.dim():
            raise NoRule
        if torch.equal(targets, places):
            return self.apply("{0} + {1}", self.get(into), self.get(value))
        self.store(whole, self.get(into))
        added = self.evaluated(self.get(value)).spread(targets.shape)
        load = Load(whole.load.buffer, (0,) * targets.dim())
        self.steps.append(Loop(load, added, "sum", constant(targets)))
        return whole


def lower(trace: Trace) -> Lowered:
    work = _Lowering(trace)
    work.arrays |= {value: blank(value.shape) for value in trace.inputs}
    for call in trace.calls:
        work.lower(call)
    inputs = [work.in_memory(work.get(value)) for value in trace.inputs]
    return Lowered(work.steps, inputs, [work.output(value) for value in trace.outputs])
