"""The fastest way to run a trace that this machine has."""

import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from cfpp.compiling.kernels import NoCompiler
from cfpp.compiling.native import Native
from cfpp.compiling.tracing import Diverted, Function, Trace, Value, trace
from cfpp.errors import slow_path


def _scripted(graph: Trace, examples: Sequence[Tensor]) -> Function:
    """TorchScript, which runs operators one by one but does not hold Python's lock."""

    def run(*inputs: Tensor) -> tuple[Tensor, ...]:
        known = dict(zip(graph.inputs, inputs, strict=True))

        def read(value: Value) -> Tensor:
            return known[value] if value.constant is None else value.constant

        for call in graph.calls:
            for value, made in zip(call.results, call.run(read), strict=True):
                shape, strides, _ = value.layout
                pairs = zip(shape, strides, made.stride(), strict=True)
                if any(n > 1 and a != b for n, a, b in pairs):  # a window relies on them
                    made = made.new_empty_strided(shape, strides).copy_(made)
                known[value] = made
        return tuple(read(value).clone() for value in graph.outputs)

    def own(inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return tuple(t.clone(memory_format=torch.contiguous_format) for t in inputs)

    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")
        script = torch.jit.trace(run, own(examples), check_trace=False)

    def function(*inputs: Tensor) -> Sequence[Tensor]:
        with torch.jit.optimized_execution(False):
            return script(*own(inputs))

    return function


class Compiled:
    """A function of tensors of fixed shapes. Check it against the original before trusting it."""

    def __init__(self, function: Function, examples: Sequence[Tensor]) -> None:
        self.trace = graph = trace(function, examples)
        self.native: Native | None = None
        held = (v.constant for call in graph.calls for v in call.reads if v.constant is not None)
        try:
            if all(tensor.is_cpu for tensor in (*examples, *held)):
                self.native = Native(graph)
        except NoCompiler as error:
            slow_path(
                f"Models run without being compiled, because no C compiler works here ({error}). "
                "Install one, or name it in the environment variable CC."
            )
        self._script = None if self.native else _scripted(graph, examples)

    def runner(self) -> Function:
        """Each thread needs its own. It raises `RuntimeError` for inputs that it cannot serve."""
        function = self.native.runner() if self.native else self._script
        assert function

        def guarded(*inputs: Tensor) -> Sequence[Tensor]:
            *outputs, diverted = function(*inputs)
            if diverted:
                raise Diverted("Python branches on a value that changes")
            return outputs

        return guarded if self.trace.guarded else function
