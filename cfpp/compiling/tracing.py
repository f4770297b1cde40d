"""Recording one call of a function as a graph with no views and no writes.

Tensors are followed by their memory. So every kind of view becomes one `WINDOW` onto the value that
filled the memory, and a write gives the memory a new value.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)

Function = Callable[..., Sequence[Tensor]]
_aten = torch.ops.aten
WINDOW, WRITE = _aten.as_strided.default, _aten.as_strided_scatter.default
SHAPE_ONLY = {f"{what}_like" for what in ("zeros", "ones", "empty", "full")} | {
    f"new_{what}" for what in ("zeros", "ones", "empty", "full", "empty_strided")
}


class Untraceable(RuntimeError):
    """The function does something that a graph cannot repeat."""


class Diverted(RuntimeError):
    """For these inputs, Python would decide otherwise than in the trace, or torch would fail."""


class Layout(NamedTuple):
    """Where a tensor's elements lie in its memory. An axis of length 1 has stride 0."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Tensor) -> "Layout":
        shape = tuple(tensor.shape)
        strides = tuple(0 if n == 1 else s for n, s in zip(shape, tensor.stride(), strict=True))
        return Layout(shape, strides, int(tensor.storage_offset()))


@dataclass(eq=False)
class Value:
    """A tensor in a trace: an input, a constant, or the result of a call."""

    layout: Layout
    dtype: torch.dtype
    call: "Call | None" = None  # an input has neither this nor `constant`
    constant: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape


@dataclass(eq=False)
class Call:
    """One operator, with values in place of its tensors."""

    operator: Any
    args: Any
    kwargs: dict[str, Any]
    results: list[Value] = field(default_factory=list)

    @cached_property
    def reads(self) -> list[Value]:
        return each((*self.args, *self.kwargs.values()), Value)

    def run(self, read: Callable[[Value], Tensor]) -> list[Tensor]:
        kwargs = {k: mapped(read, v, Value) for k, v in self.kwargs.items()}
        return each([self.operator(*mapped(read, self.args, Value), **kwargs)], Tensor)


@dataclass(frozen=True)
class Trace:
    """The calls that lead from a function's inputs to its outputs, in order."""

    inputs: list[Value]
    calls: list[Call]
    outputs: list[Value]
    decisions: list[Value] = field(default_factory=list)  # true where Python would decide otherwise

    def run(self, *inputs: Tensor) -> list[Tensor]:
        """Make the calls again in torch, which gives the very same numbers as the function would.

        What does not depend on the inputs is not computed again. A `Repeat` cannot be run so.
        """
        copies = (tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs)
        known = dict(zip(self.inputs, copies, strict=True))

        def read(value: Value) -> Tensor:
            return known[value] if value.constant is None else value.constant

        for call in self.calls:
            for value, result in zip(call.results, call.run(read), strict=True):
                if result.shape != value.shape:
                    raise Diverted("the size of an array depends on its values")
                known[value] = result
        if any(read(decision).any() for decision in self.decisions):
            raise Diverted("Python branches on a value that changes")
        return [read(value).clone() for value in self.outputs]


@dataclass(eq=False)
class Repeat(Call):
    """A loop. Its `args` are the state to start from, and the other values that its body reads.

    The body's inputs are the state. Its outputs are the next state, and whether to go round again.
    """

    body: Trace = field(kw_only=True)


def _needed(calls: Iterable[Call], outputs: Sequence[Value]) -> list[Call]:
    """Those of the calls that lead to the outputs."""
    needed, kept = set(outputs), []
    for call in reversed(list(calls)):
        if needed.intersection(call.results):
            needed.update(call.reads)
            kept.append(call)
    return kept[::-1]


def _has_a_size_that_varies(call: Call) -> bool:
    """As `x[mask]` has. Python may read that size, so each run must check it."""
    if call.operator is _aten.index.Tensor:
        return any(v.constant is None and v.dtype == torch.bool for v in each(call.args[1:], Value))
    return torch.Tag.dynamic_output_shape in call.operator.tags


def each(nested: Sequence[Any], kind: type) -> list[Any]:
    """The things of a kind among some arguments, which may be lists."""
    of_kind = []
    for part in nested:
        if type(part) in (list, tuple):
            of_kind += each(part, kind)
        elif isinstance(part, kind):
            of_kind.append(part)
    return of_kind


def mapped(function: Callable[[Any], Any], nested: Any, kind: type) -> Any:
    if type(nested) in (list, tuple):
        return tuple([mapped(function, part, kind) for part in nested])
    return function(nested) if isinstance(nested, kind) else nested


@dataclass
class _Memory:
    """One block of memory, and the value that fills it now."""

    made_here: bool  # it was made during the call
    value: Value | None = None  # None while it holds constants
    seen: dict[tuple[Layout, torch.dtype], Value] = field(default_factory=dict)


class _Recorder(TorchDispatchMode):
    """Records each operator that an input reaches, once."""

    def __init__(self, is_random: bool) -> None:
        super().__init__()
        self.is_random = is_random
        self.always_needed: list[Value] = []  # even if no output is made from them
        self.calls: dict[object, Call] = {}  # by what they compute, so that none is repeated
        self.decisions: list[Value] = []
        self.within_loops: set[Value] = set()
        self._memories: dict[StorageWeakRef, _Memory] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def memory(self, tensor: Tensor, made_here: bool = False) -> _Memory:
        return self._memories.setdefault(
            StorageWeakRef(tensor.untyped_storage()), _Memory(made_here)
        )

    def value(self, tensor: Tensor) -> Value:
        memory, layout = self.memory(tensor), Layout.of(tensor)
        key = layout, tensor.dtype
        if memory.value is None:
            return memory.seen.setdefault(key, Value(*key, constant=tensor.detach()))
        if memory.value.dtype != tensor.dtype:
            raise Untraceable("it reads one type of number as another")
        if memory.value.layout == layout:
            return memory.value
        return self.record(WINDOW, (memory.value, *layout), {}, [key])[0]

    def new_inputs(self, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Value]]:
        """Copies of the tensors, each of which is a value that no call has made."""
        with _disable_current_modes():
            copies = [t.detach().clone(memory_format=torch.contiguous_format) for t in tensors]
        return copies, [self.as_input(tensor) for tensor in copies]

    def as_input(self, tensor: Tensor) -> Value:
        if tensor.numel() * tensor.element_size() != tensor.untyped_storage().nbytes():
            raise Untraceable("an input is a part of another array")
        value = self.memory(tensor).value = Value(Layout.of(tensor), tensor.dtype)
        return value

    def repeat(self, body: Function, state: Sequence[Tensor]) -> list[Tensor]:
        """Record one round of a loop. What does not depend on the state stays ahead of it."""
        first = [self.value(t) for t in state]
        copies, inputs = self.new_inputs(state)
        *following, again = body(*copies)
        outputs = [self.value(t) for t in (*following, again)]
        changing, calls = set(inputs), []
        for key, call in list(self.calls.items()):
            if changing.intersection(call.reads):
                changing.update(call.results)
                calls.append(self.calls.pop(key))
        self.within_loops |= changing
        calls = _needed(calls, outputs)
        read = dict.fromkeys([*(v for call in calls for v in call.reads), *outputs])
        outer = [value for value in read if value not in changing]
        loop = Repeat(None, (first, outer), {}, body=Trace(inputs, calls, outputs))

        with _disable_current_modes():  # the other rounds are run, but not recorded
            last = repeat(body, following) if again else following
        results, loop.results = self.new_inputs(last)
        for value in loop.results:
            value.call = loop
        self.calls[loop] = loop
        return results

    def _draws(self, operator: Any) -> bool:
        return self.is_random and torch.Tag.nondeterministic_seeded in operator.tags

    def record(self, operator: Any, args: Any, kwargs: Any, kinds: Any) -> list[Value]:
        key: object = operator, repr(mapped(id, (args, *kwargs.items()), Value)), tuple(kinds)
        if self._draws(operator):
            key = object()  # no draw is the same as another
        if key not in self.calls:
            call = self.calls[key] = Call(operator, args, kwargs)
            call.results = [Value(layout, dtype, call) for layout, dtype in kinds]
            if self._draws(operator) or _has_a_size_that_varies(call):
                self.always_needed += call.results
        return self.calls[key].results

    def _recorded(self, operator: Any, args: Any, kwargs: Any, outputs: Any) -> list[Value]:
        named = {k: mapped(self.value, v, Tensor) for k, v in kwargs.items()}
        kinds = [(Layout.of(t), t.dtype) for t in outputs]
        return self.record(operator, mapped(self.value, args, Tensor), named, kinds)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        if func.is_view and name != "lift_fresh":
            return func(*args, **kwargs)
        memories = [self.memory(t) for t in each((args, *kwargs.values()), Tensor)]
        varies = name not in SHAPE_ONLY and any(m.value is not None for m in memories)
        varies = varies or self._draws(func)
        if func._schema.is_mutable and torch.Tag.inplace_view not in func.tags:
            return self._write(func, args, kwargs, varies)
        result = func(*args, **kwargs)
        outputs = each([result], Tensor)
        made = [self.memory(t, made_here=True) for t in outputs]
        if name == "lift_fresh":
            made[0].made_here |= outputs[0].untyped_storage().resizable()  # not a NumPy array's
        if not varies or any(new is old for new in made for old in memories):
            return result
        if name in ("_local_scalar_dense", "_linalg_check_errors"):
            kind = Layout.of(torch.empty(args[0].shape)), torch.bool
            read = self.value(args[0]), float(result or 0)
            self.decisions += self.record(_aten.ne.Scalar, read, {}, [kind])
        elif not outputs:
            raise Untraceable(f"it calls `{name}`, which gives no tensor")
        else:
            for memory, value in zip(
                made, self._recorded(func, args, kwargs, outputs), strict=True
            ):
                memory.value = value
        return result

    def _write(self, func: Any, args: Any, kwargs: Any, varies: bool) -> Any:
        name, target = func.overloadpacket.__name__, kwargs.get("out", args[0] if args else None)
        if not isinstance(target, Tensor) or not self.memory(target).made_here:
            raise Untraceable("it writes into an array that outlives the call")
        memory, layout = self.memory(target), Layout.of(target)
        for earlier in memory.seen.values():
            assert earlier.constant is not None
            earlier.constant = earlier.constant.clone()
        memory.seen.clear()
        if not varies:
            return func(*args, **kwargs)
        plain = name.replace("_index_put_impl", "index_put").removesuffix("_")
        plain = "normal_functional" if plain == "normal" else plain
        pure = getattr(getattr(_aten, plain, None), func._overloadname, None)
        if pure is None or "out" in kwargs or pure._schema.is_mutable:
            raise Untraceable(f"it writes into an array with `{name}`")
        given = (target.clone() if memory.value is None else target, *args[1:])
        given = given[: len(pure._schema.arguments)]
        made = pure(*given, **kwargs)
        (new,) = self._recorded(pure, given, kwargs, [made])
        if made.dtype != target.dtype:
            cast = {"dtype": target.dtype}
            (new,) = self.record(_aten._to_copy.default, (new,), cast, [(new.layout, target.dtype)])
        size = target.untyped_storage().nbytes() // target.element_size()
        if new.layout != layout or target.numel() != size:
            flat = target.as_strided((size,), (1,), 0)
            whole = self.value(flat.clone() if memory.value is None else flat)
            (new,) = self.record(WRITE, (whole, new, *layout), {}, [(whole.layout, whole.dtype)])
        memory.value = new
        return func(*args, **kwargs)


def refuse_if_varying(tensor: Tensor, use: str) -> None:
    """Call this before a value leaves torch by a way that no trace can see."""
    recorder = _get_current_dispatch_mode()
    if isinstance(recorder, _Recorder) and recorder.memory(tensor).value is not None:
        raise Untraceable(f"Python reads a value with `{use}`")


def repeat(body: Function, state: Sequence[Tensor]) -> list[Tensor]:
    """A loop whose length may vary from one call of a trace to the next. It has no gradient.

    `body` takes the state, and gives the next one, of the same shapes, and then whether to go on.
    """
    recorder = _get_current_dispatch_mode()
    if isinstance(recorder, _Recorder):
        return recorder.repeat(body, state)
    while True:
        *state, again = body(*state)
        if not again:
            return state


def trace(
    function: Function,
    inputs: Sequence[Tensor],
    *,
    held: Sequence[Tensor] = (),
    is_random: bool = False,
) -> Trace:
    """Record one call. What Python learns of a tensor through NumPy is frozen, so check it.

    `held` are further inputs of the trace, which the function reads without being passed them.
    Torch's random draws are frozen too, unless it `is_random`. They then all stay, in their order.
    """
    recorder = _Recorder(is_random)
    inputs, values = recorder.new_inputs(inputs)
    values += map(recorder.as_input, held)
    with recorder:
        results = function(*inputs)
    outputs = [recorder.value(t) for t in results]
    ends = [*outputs, *recorder.decisions, *recorder.always_needed]
    calls = _needed(recorder.calls.values(), ends)
    if recorder.within_loops.intersection([*ends, *(v for call in calls for v in call.reads)]):
        raise Untraceable("Python reads a value in the middle of a loop")
    return Trace(values, calls, outputs, recorder.decisions)
