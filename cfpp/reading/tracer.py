"""What the dispatcher cannot see of a run: where values leave torch, and how they index."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cfpp.reading.recorder import Recorder
from cfpp.runtime.arithmetic import TO_SCALAR, Arithmetic, indices_in, is_in_place, tensors_in
from cfpp.structure.operators import NOTHING, Node, Place, Source, Sources, current_place
from cfpp.structure.spec import KeyWanted

_TO_PYTHON = {"numpy", "tolist", "__array__", "__dlpack__", "data_ptr", "untyped_storage"}


class Escape(NamedTuple):
    """A value that Python has read. It may come back as a constant, anywhere that follows."""

    node: Node
    steers: bool  # it differs between units or draws, so it may choose a branch that was not seen
    as_index: bool  # Python takes it as an index, or it only decides a shape
    in_library: bool  # as for a `Node`


class IndexUse(NamedTuple):
    """A tensor that a variable reaches, used as an index along an axis of length `size`."""

    indices: Node
    size: int
    table: Node | None  # what is indexed; None for `one_hot`
    axis: int | None  # of the table, unless it is taken flat
    result: Node
    place: Place


class Tracer(Arithmetic):
    """Runs a model under a `Recorder`, and adds what shows only in torch's Python functions."""

    def __init__(self, rows: int | None, familiar: set[object], closed: Mapping[str, Tensor]):
        super().__init__(rows)
        self.recorder = Recorder(familiar, closed)
        self.escapes: list[Escape] = []
        self.index_uses: list[IndexUse] = []
        self.splits_rows = False  # Python has read a value that differs between units
        self.writes = False  # the model changes a tensor in place
        self.loose_weights = False  # a weight is trainable, but not registered with Pyro
        # How far the run has got, and what it last read: if it fails, these say where.
        self.operations = 0
        self.last = NOTHING

    def __enter__(self) -> "Tracer":
        self.recorder.__enter__()
        return super().__enter__()

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self.recorder.__exit__(*details)

    def variable(self, tensor: Tensor, source: Source, **about: Any) -> Tensor:
        """A copy of a variable's value, which comes from that variable alone."""
        with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            tensor = tensor.detach().clone()
            node = self.recorder.add("variable", tensor, about, sources=frozenset([source]))
            self.recorder.bind(tensor, node)
        return tensor

    def node(self, tensor: Tensor) -> Node:
        with torch._C.DisableTorchFunction():
            return self.recorder.node(self.substituted(tensor))

    def sources(self, *values: Any) -> Sources:
        """All that may reach the tensors among these values, without columns."""
        with torch._C.DisableTorchFunction():
            tensors = filter(self.recorder.varies, map(self.substituted, tensors_in(values)))
            return NOTHING.union(*(self.recorder.node(tensor).sources for tensor in tensors))

    @contextmanager
    def aside(self) -> Iterator[list[Escape]]:
        """For operations that are not the model's own. Their escapes go to the list given."""
        self.collect_escapes()
        state = self.escapes, self.splits_rows, self.writes, self.operations, self.last
        # cfpp's own code takes an argument as it was passed, so it must not be replaced here.
        replaced = {
            key: self.substitutes.pop(key)
            for key, (tensor, _) in list(self.substitutes.items())
            if not isinstance(tensor, torch.nn.Parameter)
        }
        self.escapes = []
        yield self.escapes
        self.collect_escapes()
        self.substitutes |= replaced
        self.escapes, self.splits_rows, self.writes, self.operations, self.last = state

    def collect_escapes(self) -> None:
        """Take over what the recorder saw leave torch, as it does in TorchScript."""
        recorder = self.recorder
        for node in recorder.numbers_read:
            self._escape(node, about_table=self.rows is not None)
        for node in recorder.shapes_set:
            self._escape(node, about_table=True, as_index=True)
        if recorder.unknown_origin:  # it may have been computed from any variable so far
            for node in (node for node in recorder.nodes if node.operator == "variable"):
                self.escapes.append(Escape(node, steers=True, as_index=True, in_library=False))
        recorder.numbers_read, recorder.shapes_set, recorder.unknown_origin = [], [], False

    def _escape(self, node: Node, about_table: bool, as_index: bool = False) -> None:
        """A single fact `about_table`, such as a count of groups, does not count as steering.

        If it comes from arguments alone, it is the same in all draws and units. `rereading` looks
        again when those arguments change.
        """
        if node.sources:
            is_fixed = about_table and all(s.origin == "argument" for s in node.sources)
            self._add_escape(node, not is_fixed, as_index)

    def _add_escape(self, node: Node, steers: bool, as_index: bool = False) -> None:
        in_library = current_place() == self.recorder.site_place
        self.escapes.append(Escape(node, steers, as_index, in_library))

    def _agreed(self, name: str, tensor: Tensor) -> Tensor:
        self.splits_rows |= tensor.numel() > 1
        return tensor.detach().flatten()[0]  # follow the first row; other runs follow others

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "__get__":
            if getattr(func, "__self__", None) is Tensor.dtype:  # it may be about to be refused
                self.last = self.sources(args) or self.last
            return super().__torch_function__(func, types, args, kwargs)
        if name == "__getitem__" and isinstance(args[1], str):
            arguments = [s.name for s in self.sources(args[0]) if s.origin == "argument"]
            if arguments:  # it is looked up by a key, so it must be a dict of columns
                raise KeyWanted(arguments[0], args[1])
        self.writes |= is_in_place(name) or "out" in kwargs
        self.collect_escapes()
        self.operations, self.last = self.operations + 1, self.sources(args, kwargs) or self.last
        result = super().__torch_function__(func, types, args, kwargs)
        numbers, self.recorder.numbers_read = self.recorder.numbers_read, []
        inputs = tensors_in((args, kwargs))
        outputs = [self.substituted(args[0])] if is_in_place(name) else tensors_in(result)
        if name in TO_SCALAR or name in _TO_PYTHON:
            is_one_number = self.rows is not None and args[0].numel() == 1
            self._escape(self.node(args[0]), is_one_number, name == "__index__")
        elif not outputs:
            self.recorder.numbers_read = numbers
        elif name == "one_hot" and self.sources(inputs):
            result = self._replaced(result, "one_hot", {"index": self.node(inputs[0])})
        elif numbers:
            result = self._made_from_numbers(name, inputs, numbers, result, outputs)
        if outputs:
            self.loose_weights |= any(map(self._is_loose_weight, inputs))
            self._note_indices(name, args, kwargs, result)
        return result

    def _is_loose_weight(self, tensor: Tensor) -> bool:
        is_weight = isinstance(tensor, torch.nn.Parameter) and tensor.requires_grad
        return is_weight and id(tensor) not in self.substitutes

    def _replaced(self, result: Tensor, operator: str, arguments: Mapping[str, Any]) -> Tensor:
        result = result.clone()
        self.recorder.bind(result, self.recorder.add(operator, result, arguments))
        return result

    def _made_from_numbers(
        self,
        name: str,
        inputs: list[Tensor],
        numbers: list[Node],
        result: Any,
        outputs: list[Tensor],
    ) -> Any:
        """A function that read tensors as numbers, as `x[k]` does, may depend on all its inputs."""
        nodes = [self.node(tensor) for tensor in inputs]
        operator, arguments = f"Tensor.{name}", {"inputs": [*nodes, *numbers]}
        if name == "__getitem__":
            operator, arguments = "lookup", {"table": nodes[:1], "indices": [*nodes[1:], *numbers]}
        if is_in_place(name):
            self.recorder.write(outputs[0], self.recorder.add(operator, outputs[0], arguments))
        elif isinstance(result, Tensor):
            return self._replaced(result, operator, arguments)
        else:
            for node in (*nodes, *numbers):
                self._escape(node, about_table=True)
        return result

    def _note_indices(self, name: str, args: Any, kwargs: Any, result: Any) -> None:
        if name == "__getitem__":
            for key in tensors_in(args[1]):
                if key.dtype == torch.bool and key.dim() and self.sources(key):
                    self._add_escape(self.node(key), steers=False)  # by the result's length
        for index, axis, length in indices_in(name, args, kwargs):
            tensors = tensors_in((args, kwargs))
            table, axis = (tensors[1], 0) if name == "embedding" else (tensors[0], axis)
            self._index_use(index, length, result, table, axis)
        if name == "one_hot":
            self._index_use(args[0], result.shape[-1], result)

    def _index_use(
        self,
        index: Tensor,
        size: int,
        result: Tensor,
        table: Tensor | None = None,
        axis: int | None = None,
    ) -> None:
        if self.sources(index):
            indexed = None if table is None else self.node(table)
            self.index_uses.append(
                IndexUse(self.node(index), size, indexed, axis, self.node(result), current_place())
            )
