"""From a trace to loops. An operator with no rule here is left to torch, between the loops."""

import math
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch

from cfpp.compiling import indexing, routines
from cfpp.compiling.formulas import ABSENT, EXACT, FORMULAS, ON_BOOLEANS, POWERS, SHORTCUTS, TESTS
from cfpp.compiling.loops import (
    Array,
    Jump,
    Load,
    Loops,
    NoRule,
    blank,
    constant,
    packed,
    packed_array,
)
from cfpp.compiling.tracing import WINDOW, Call, Repeat, Trace, Value, each

_DTYPES = (torch.float64, torch.int64, torch.bool)
_LAPACK_INFO = torch.int32  # the type in which a factorisation says that it failed
_NO_REDUCTION = 0  # torch's code for a loss that is not summed
_ALIASES = {"_is_all_true": "all", "_is_any_true": "any"}
_EXTREMES = "max", "min", "argmax", "argmin"
_FOLDS = {"sum": "sum", "mean": "sum", "prod": "prod", "amax": "max", "amin": "min"}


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
    diverted: Load  # a flag that the trace does not hold for these inputs


def _arguments(call: Call) -> list[Any]:
    """Every argument of the operator's schema, in order."""
    rest = call.operator._schema.arguments[len(call.args) :]
    return [*call.args, *(call.kwargs.get(a.name, a.default_value) for a in rest)]


def _axes(value: Value, options: Sequence[Any]) -> Sequence[int]:
    """Those that a reduction's first option names, or else all."""
    rank = len(value.shape)
    return [axis % max(rank, 1) for axis in each(options[:1], int)] or range(rank)


class _Lowering(Loops):
    """Turns a trace's calls into loops, and counts how often each value is used."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self.uses = Counter[Value]()
        self._count_uses(trace)
        self._functions: dict[tuple[int, tuple[Value, ...]], Array] = {}  # those of `EXACT`

    def _count_uses(self, trace: Trace) -> None:
        self.uses.update([*trace.outputs, *trace.decisions])
        for call in reversed(trace.calls):
            if isinstance(call, Repeat):
                self._count_uses(call.body)
            through = self.uses[call.results[0]] if call.operator is WINDOW else 1
            self.uses.update({value: through for value in call.reads})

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
        name, (result, *others) = _ALIASES.get(name, name), call.results
        if torch.Tag.nondeterministic_seeded in call.operator.tags:
            raise NoRule
        if call.operator is not WINDOW:
            dtypes = (*_DTYPES, _LAPACK_INFO) if name == "ne" else _DTYPES
            if any(value.dtype not in dtypes for value in (*call.reads, result)):
                raise NoRule
            if name != "cat" and any(0 in value.shape for value in (*call.reads, result)):
                return [self._with_empty_array(name, call)]
        if name in _EXTREMES:
            return self._extreme(name, result, *args)
        if name == "linalg_cholesky_ex":
            return self._cholesky(*args)
        if name == "log_sigmoid_forward":
            # Torch keeps a second result for its own gradient, which our rule ignores.
            return self._elementwise(name, result, *args), constant(0)
        if any(self.uses[value] for value in others):
            raise NoRule
        return [self._rule(name)(name, result, *args)]

    def _with_empty_array(self, name: str, call: Call) -> Array:
        """The only result of a call that reads or gives an array with no elements."""
        varying = [v for v in call.reads if v.constant is None and 0 not in v.shape]
        if len(call.results) > 1 or any(v.dtype != torch.float64 for v in varying):
            raise NoRule
        if not varying:
            made = call.run(
                lambda v: torch.empty(v.shape, dtype=v.dtype) if v.constant is None else v.constant
            )
            return constant(made[0])
        if name == "index" or name in FORMULAS:
            return blank(call.results[0].shape)
        if name in ("index_put", "as_strided_scatter") and varying == call.reads[:1]:
            return self.get(varying[0])
        raise NoRule

    def _repeat(self, loop: Repeat) -> None:
        first, outer = loop.args
        self.arrays |= {v: self.evaluated(self.get(v)) for v in outer if v.constant is None}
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
            (("linalg_vector_norm",), self._norm),
            (("_softmax", "_log_softmax"), self._softmax),
            (("_softmax_backward_data", "_log_softmax_backward_data"), self._softmax_backward),
            (routines.RUNNING, self._running),
            (("linalg_solve_triangular",), self._solve_triangular),
            (("cholesky_solve", "cholesky_inverse"), self._solve_by_cholesky),
            (("dot", "mv", "mm", "bmm", "addmm", "addmv"), self._product),
            (("cat", "stack"), self._join),
            (indexing.LOOKUPS, partial(indexing.lookup, self)),
            (indexing.WRITES, partial(indexing.write, self)),
            (indexing.MOVES, partial(indexing.move, self)),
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
        options = [argument for argument in args[count:] if argument is not None]
        defaults = [_NO_REDUCTION] if name == "binary_cross_entropy_with_logits" else []
        # The last argument of `log_sigmoid_backward` is torch's own scratch array.
        if name != "log_sigmoid_backward" and options != defaults:
            raise NoRule  # a rounding mode, a weight, a reduction or the like
        if name == "pow":
            code = POWERS.get(args[1], code)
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
        source = args[1] if name in ("copy", "fill") else args[0]
        return self._cast(self.get(source), getattr(source, "dtype", torch.float64), result.dtype)

    def _shifted(self, x: Array, axes: Sequence[int]) -> tuple[Array, Array]:
        """The largest, where it is finite, and the sum of the exponentials less that."""
        top = self.apply("fabs({0}) == INFINITY ? 0. : {0}", self.fold("max", x, axes))
        top = self.evaluated(top)
        return top, self.fold("sum", self.apply("exp({0} - {1})", x, top), axes)

    def _reduction(self, name: str, result: Value, value: Value, *options: Any) -> Array:
        x, axes = self.get(value), _axes(value, options)
        casts_floats = value.dtype == torch.float64 and result.dtype != torch.float64
        if casts_floats and name not in ("any", "all"):
            raise NoRule
        if name in ("any", "all") and options and options[0] == ():  # over no axis, unlike a sum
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
        return self.reshaped(x, result.shape)

    def _extreme(self, name: str, result: Value, value: Value, *options: Any) -> list[Array]:
        """`max` or `min`, with its first place if it is along an axis; or that place alone."""
        if each(options, Value) or not value.shape:
            raise NoRule
        x, shape = self.evaluated(self.get(value)), value.shape
        axes = _axes(value, options)
        extreme = self.fold(name.removeprefix("arg"), x, axes)
        if not options:
            return [self.reshaped(extreme, ())]
        lengths = [n if a in axes else 1 for a, n in enumerate(shape)]
        counter = constant(torch.arange(math.prod(lengths)).reshape(lengths))
        hits = self.apply("({0} == {1}) | ({0} != {0}) ? {2} : INFINITY", x, extreme, counter)
        both = [self.reshaped(a, result.shape) for a in (extreme, self.fold("min", hits, axes))]
        return both[1:] if name.startswith("arg") else both

    def _norm(self, name: str, result: Value, value: Value, order: float, *options: Any) -> Array:
        if order != 2:
            raise NoRule
        x = self.evaluated(self.get(value))
        squares = self.fold("sum", self.apply("{0} * {0}", x), _axes(value, options))
        return self.reshaped(self.apply("sqrt({0})", squares), result.shape)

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
        total = self.reshaped(self.fold("sum", self.apply("{0} * {1}", a, b), [rank]), result.shape)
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


def lower(trace: Trace) -> Lowered:
    work = _Lowering(trace)
    work.arrays |= {value: blank(value.shape) for value in trace.inputs}
    for call in trace.calls:
        work.lower(call)
    for decision in trace.decisions:
        work.divert_if(work.get(decision))
    inputs = [work.in_memory(work.get(value)) for value in trace.inputs]
    outputs = [work.output(value) for value in trace.outputs]
    return Lowered(work.steps, inputs, outputs, work.in_memory(work.diverted))
