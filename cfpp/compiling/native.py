"""A trace as compiled loops."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.compiling import kernels
from cfpp.compiling.loops import Buffer, Load, Loop
from cfpp.compiling.lowering import Foreign, lower
from cfpp.compiling.tracing import Function, Layout, Trace, Value

_LINE = 8  # numbers in a cache line, on which every buffer starts


def _padded(size: int) -> int:
    return -(-size // _LINE) * _LINE


def _buffers(step: Any) -> list[Buffer]:
    loads = [*step.reads.values(), *step.results] if isinstance(step, Foreign) else step.loads
    return list(dict.fromkeys(load.buffer for load in loads))


def _as_traced(tensor: Tensor, value: Value) -> Tensor:
    """With the strides too, as some of torch's factorisations depend on them."""
    shape, strides, _ = value.layout
    repeats = any(n > 1 and not s for n, s in zip(shape, strides, strict=True))
    if repeats or Layout.of(tensor).strides == strides:
        return tensor.to(value.dtype)
    return tensor.new_empty_strided(shape, strides, dtype=value.dtype).copy_(tensor)


class Native:
    """It holds no state of a call, so threads can share it, each with a `runner` of its own."""

    def __init__(self, trace: Trace) -> None:
        lowered = lower(trace)
        self.trace, self.inputs, self.outputs = trace, lowered.inputs, lowered.outputs
        steps = [
            kernels.kernel(step) if isinstance(step, Loop) else step
            for step in lowered.steps
            if not (isinstance(step, Loop) and 0 in step.value.shape)
        ]
        self._place(steps)
        built = kernels.addresses(s.body for s in steps if not isinstance(s, Foreign))
        table: list[int] = []
        self._breaks: list[tuple[int, Foreign | None]] = []  # each call of torch's, and the end
        for step in steps:
            if isinstance(step, Foreign):
                self._breaks.append((len(table), step))
                continue
            table += [built[step.body], len(step.loads), len(step.sizes), *step.sizes]
            table += map(self.offset, step.loads)
            table += (load.strides[a] for a in range(len(step.sizes)) for load in step.loads)
        self._breaks.append((len(table), None))
        self.table = np.array(table, dtype=np.int64)

    @property
    def foreign(self) -> list[str]:
        """The operators that are left to torch."""
        return [step.call.operator.overloadpacket.__name__ for _, step in self._breaks if step]

    @property
    def is_pure(self) -> bool:
        """Whether it runs from start to finish without Python."""
        return not (self.foreign or self.trace.guarded)

    def _place(self, steps: Sequence[Any]) -> None:
        """Give each buffer its place. One that is no longer read is used again, while in cache."""
        ends = [[load.buffer for load in loads] for loads in (self.inputs, self.outputs)]
        used = [ends[0], *map(_buffers, steps), ends[1]]
        last = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
        fixed = [buffer for buffer in last if buffer.constant is not None]
        starts = np.cumsum([0, *(_padded(buffer.size) for buffer in fixed)]).tolist()
        self.constants = torch.zeros(starts[-1], dtype=torch.float64, device="cpu")
        self._starts, self.size = dict(zip(fixed, starts, strict=False)), _LINE
        for buffer, start in self._starts.items():
            room = self.constants[start : start + buffer.size]
            buffer.constant = room.copy_(buffer.constant)  # type: ignore[arg-type]
        spare = defaultdict[int, list[int]](list)
        for i, buffers in enumerate(used):
            for buffer in (b for b in buffers if b not in self._starts):
                free = spare[_padded(buffer.size)]
                self._starts[buffer] = free.pop() if free else self.size
                self.size = max(self.size, self._starts[buffer] + _padded(buffer.size))
            for buffer in (b for b in set(buffers) if last[b] == i and b.constant is None):
                spare[_padded(buffer.size)].append(self._starts[buffer])

    def offset(self, load: Load) -> int:
        offset = self._starts[load.buffer] + load.offset
        return offset if load.buffer.constant is None else ~offset

    def workspaces(self, count: int) -> Tensor:
        return torch.zeros(count, self.size, dtype=torch.float64, device="cpu")

    @torch.inference_mode(False)  # its workspace is written to later, in whatever mode
    def runner(self) -> Function:
        work, run = self.workspaces(1)[0], kernels.runtime().run

        def views(values: Sequence[Value], loads: Any) -> Iterator[Tensor]:
            for value, load in zip(values, loads, strict=True):
                offset = self.offset(load)
                memory, offset = (work, offset) if offset >= 0 else (self.constants, ~offset)
                yield memory.as_strided(value.shape, load.strides, offset)

        def foreign(step: Foreign) -> Any:
            reads = dict(zip(step.reads, views([*step.reads], step.reads.values()), strict=True))
            results = list(views(step.call.results, step.results))
            quick = results[0].numpy()

            def read(value: Value) -> Any:
                return _as_traced(reads[value], value) if value in reads else value.constant

            def patch() -> None:
                if np.isnan(quick).any():
                    unsure = results[0].isnan()
                    results[0][unsure] = step.call.run(lambda value: reads[value][unsure])[0]

            def call() -> None:
                made = step.call.run(read)
                for view, result in zip(results, made, strict=True):
                    if view.shape != result.shape:
                        raise RuntimeError("the size of an array depends on its values")
                    view.copy_(result)

            return patch if step.patches else call

        inputs = [view.numpy() for view in views(self.trace.inputs, self.inputs)]
        outputs = [
            (view.numpy(), torch.empty(0, dtype=value.dtype, device="cpu").numpy().dtype)
            for view, value in zip(
                views(self.trace.outputs, self.outputs), self.trace.outputs, strict=True
            )
        ]
        first = self.table.ctypes.data
        breaks = [(first + 8 * end, step and foreign(step)) for end, step in self._breaks]

        def function(*given: Tensor) -> list[Tensor]:
            for array, tensor in zip(inputs, given, strict=True):
                array[...] = tensor.numpy()
            begin = first
            for end, call in breaks:
                run(begin, begin := end, self.constants.data_ptr(), work.data_ptr())
                if call:
                    call()
            return [torch.from_numpy(array.astype(dtype)) for array, dtype in outputs]

        return function
