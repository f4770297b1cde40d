"""A function of tensors as machine code."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cfpp.compiling.kernels import Kernel, kernel
from cfpp.compiling.libraries import libraries
from cfpp.compiling.loops import Buffer, Jump, Load, Loop, Routine
from cfpp.compiling.lowering import Foreign, lower
from cfpp.compiling.tracing import Diverted, Function, Layout, Trace, Untraceable, Value, trace

Step = Kernel | Foreign | Jump
_PAUSE, _JUMP = 0, 1  # in place of a kernel's address, as in `runtime.c`
_LINE = 8  # numbers in a cache line, on which every buffer starts


def _padded(size: int) -> int:
    return -(-size // _LINE) * _LINE


def _buffers(step: Step) -> list[Buffer]:
    if isinstance(step, Jump):
        return [step.flag.buffer]
    loads = [*step.reads.values(), *step.results] if isinstance(step, Foreign) else step.loads
    return list(dict.fromkeys(load.buffer for load in loads))


def _buffers_in_use(steps: Sequence[Step]) -> list[list[Buffer]]:
    """For each step. All that a loop touches is in use until the jump at its end."""
    used = [_buffers(step) for step in steps]
    for end, step in enumerate(steps):
        if isinstance(step, Jump):
            used[end] = [
                *dict.fromkeys(b for buffers in used[step.start : end + 1] for b in buffers)
            ]
    return used


def _is_on_cpu(graph: Trace, examples: Sequence[Tensor]) -> bool:
    held = (v.constant for call in graph.calls for v in call.reads if v.constant is not None)
    return all(tensor.is_cpu for tensor in (*examples, *held))


def _as_traced(tensor: Tensor, value: Value) -> Tensor:
    """With the strides too, as some of torch's factorisations depend on them."""
    shape, strides, _ = value.layout
    repeats = any(n > 1 and not s for n, s in zip(shape, strides, strict=True))
    if repeats or Layout.of(tensor).strides == strides:
        return tensor.to(value.dtype)
    return tensor.new_empty_strided(shape, strides, dtype=value.dtype).copy_(tensor)


class Compiled:
    """A function of tensors of fixed shapes. Check it against the original before trusting it.

    It holds no state of a call, so threads can share it, each with a `runner` of its own. Making it
    raises a `RuntimeError` if the function cannot be traced, or if no compiler works.
    """

    def __init__(self, function: Function, examples: Sequence[Tensor], **options: Any) -> None:
        """The `options` are those of `trace`."""
        self.trace = trace(function, examples, **options)
        if not _is_on_cpu(self.trace, examples):
            raise Untraceable("its arrays are not on the CPU")
        lowered = lower(self.trace)
        self.inputs, self.outputs, self.diverted = lowered.inputs, lowered.outputs, lowered.diverted
        steps = [kernel(s) if isinstance(s, Loop | Routine) else s for s in lowered.steps]
        self._place(steps)
        # Torch's calls, by the place in the table at which the run goes on after each.
        self._pauses: dict[int, Foreign] = {}
        self.table = np.array(self._table(steps), dtype=np.int64)

    def _table(self, steps: Sequence[Step]) -> list[int]:
        """The steps as `runtime.c` reads them."""
        built = libraries()
        built.add(step.body for step in steps if isinstance(step, Kernel))
        table, starts = list[int](), list[int]()
        for step in steps:
            starts.append(len(table))
            if isinstance(step, Foreign):
                table.append(_PAUSE)
                self._pauses[len(table)] = step
            elif isinstance(step, Jump):
                table += [_JUMP, self.offset(step.flag), len(table) - starts[step.start]]
            else:
                table += [built.addresses[step.body], len(step.loads), len(step.sizes), *step.sizes]
                table += map(self.offset, step.loads)
                table += (load.strides[a] for a in range(len(step.sizes)) for load in step.loads)
        return [*table, _PAUSE]

    @property
    def foreign(self) -> list[str]:
        """The operators that are left to torch."""
        return [step.call.operator.overloadpacket.__name__ for step in self._pauses.values()]

    def _pack_constants(self, buffers: Sequence[Buffer]) -> dict[Buffer, int]:
        """Move them into one array, and say where each starts."""
        starts = np.cumsum([0, *(_padded(buffer.size) for buffer in buffers)]).tolist()
        self.constants = torch.zeros(starts[-1], dtype=torch.float64, device="cpu")
        for buffer, start in zip(buffers, starts, strict=False):
            room = self.constants[start : start + buffer.size]
            buffer.constant = room.copy_(buffer.constant)  # type: ignore[arg-type]
        return dict(zip(buffers, starts, strict=False))

    def _place(self, steps: Sequence[Step]) -> None:
        """Give each buffer its place. One that is no longer read is used again, while in cache."""
        inputs = [load.buffer for load in self.inputs]
        outputs = [load.buffer for load in (*self.outputs, self.diverted)]
        used = [inputs, *_buffers_in_use(steps), outputs]
        last = {buffer: i for i, buffers in enumerate(used) for buffer in buffers}
        self._starts = self._pack_constants([b for b in last if b.constant is not None])
        self.size = _LINE  # the head of a workspace is the runtime's
        spare = defaultdict[int, list[int]](list)
        for i, buffers in enumerate(used):
            for buffer in (b for b in buffers if b not in self._starts):
                free = spare[_padded(buffer.size)]
                self._starts[buffer] = free.pop() if free else self.size
                self.size = max(self.size, self._starts[buffer] + _padded(buffer.size))
            for buffer in (b for b in set(buffers) if last[b] == i and b.constant is None):
                spare[_padded(buffer.size)].append(self._starts[buffer])

    def offset(self, load: Load) -> int:
        """Its place in a workspace; or among the constants, as a negative number (`~place`)."""
        offset = self._starts[load.buffer] + load.offset
        return offset if load.buffer.constant is None else ~offset

    def workspaces(self, count: int) -> Tensor:
        return torch.zeros(count, self.size, dtype=torch.float64, device="cpu")

    @torch.inference_mode(False)  # its workspace is written to later, in whatever mode
    def runner(self) -> Function:
        """Each thread needs its own. It raises `RuntimeError` for inputs that it cannot serve."""
        work, run = self.workspaces(1)[0], libraries().runtime.run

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
                        raise Diverted("the size of an array depends on its values")
                    view.copy_(result)

            return patch if step.patches else call

        inputs = [view.numpy() for view in views(self.trace.inputs, self.inputs)]
        outputs = [
            (view.numpy(), torch.empty(0, dtype=value.dtype, device="cpu").numpy().dtype)
            for view, value in zip(
                views(self.trace.outputs, self.outputs), self.trace.outputs, strict=True
            )
        ]
        diverted = work[self.offset(self.diverted) :].numpy()
        first = self.table.ctypes.data
        calls = {first + 8 * after: foreign(step) for after, step in self._pauses.items()}

        def function(*given: Tensor) -> list[Tensor]:
            for array, tensor in zip(inputs, given, strict=True):
                array[...] = tensor.numpy()
            memory, step = (self.constants.data_ptr(), work.data_ptr()), first
            while (step := run(step, *memory)) in calls:
                calls[step]()
            if diverted[0]:
                raise Diverted("Python branches on a value that changes")
            return [torch.from_numpy(array.astype(dtype)) for array, dtype in outputs]

        return function
