"""Recording a model's operators where every one of them passes: at torch's dispatcher."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from cfpp.compiling.tracing import SHAPE_ONLY, Layout, each, mapped
from cfpp.structure.operators import NOTHING, Node, Place, Source, current_place

_OVERWRITES = {"copy", "fill", "zero"}  # these do not read what they write over
_SIZED_BY_VALUES = {"nonzero", "masked_select", "_unique2", "unique_dim", "unique_consecutive"}


@dataclass(eq=False)
class _Memory:
    """One block of memory, which all the views of a tensor share."""

    views: dict[Layout, Node] = field(default_factory=dict)  # those that are up to date
    first: tuple[Layout, Node] | None = None  # what filled it, unless that was a constant
    flat: Node | None = None  # the whole of it, once a part has been written or an odd view read
    written: bool = False
    held: Tensor | None = None  # a sparse tensor, which is known only by its identity

    @property
    def varies(self) -> bool:
        return bool(self.first or self.flat)


def _key(tensor: Tensor) -> object:
    return (
        StorageWeakRef(tensor.untyped_storage()) if tensor.layout == torch.strided else id(tensor)
    )


def _layout(tensor: Tensor) -> Layout:
    return Layout.of(tensor) if tensor.layout == torch.strided else Layout(tuple(tensor.shape), ())


def _unwrapped(tensor: Tensor) -> Tensor:
    """The tensor that the dispatcher sees, if the model itself uses `torch.vmap`."""
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor


@cache
def _parameters(operator: Any) -> tuple[dict[str, Any], list[str], list[str]]:
    """An operator's defaults by name, the arguments that it writes, and those that are `out=`."""
    arguments = operator._schema.arguments
    written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
    outs = [a.name for a in arguments if a.is_out]
    return {a.name: a.default_value for a in arguments}, written, outs


class Recorder(TorchDispatchMode):
    """Builds the graph of every operator that a variable reaches. All else is a constant.

    Tensors are known by their memory, so a write through one view shows in all the others.

    `familiar` holds the constants that earlier runs met, and gains those of this run. Any other
    tensor that no operator made is of unknown origin, as it may have been computed out of sight.
    `closed` holds the observations that reach a site other than by an argument.
    """

    is_capture = True  # which tells it from the recorder of the compiler

    def __init__(self, familiar: set[object], closed: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.numbers_read: list[Node] = []  # tensors that were turned into Python numbers
        self.shapes_set: list[Node] = []  # tensors whose values decided the shape of another
        self.unknown_origin = False
        self.site_place: Place | None = None  # of the site whose density is being worked out
        self._familiar, self._closed = familiar, closed
        self._memories: dict[object, _Memory] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # skipping it would import it, which takes seconds

    def __exit__(self, *details: Any) -> None:
        super().__exit__(*details)
        self._familiar.update(key for key, memory in self._memories.items() if not memory.varies)

    def _memory(self, tensor: Tensor, is_new: bool = False) -> _Memory:
        key = _key(tensor)
        if key not in self._memories:
            self._memories[key] = _Memory(held=tensor if isinstance(key, int) else None)
            if not is_new and key not in self._familiar and tensor.numel():
                self.unknown_origin = True
        return self._memories[key]

    def add(self, operator: str, like: Tensor, arguments: Mapping[str, Any], **fields: Any) -> Node:
        """A new node with the shape and dtype of `like`."""
        node = Node(operator, tuple(like.shape), like.dtype, arguments, **fields)
        if operator != "variable":
            node.sources = node.sources.union(*(source.sources for source in node.inputs))
        node.place = current_place() if node.sources else None
        node.in_library = bool(node.sources) and node.place == self.site_place
        self.nodes.append(node)
        return node

    def bind(self, tensor: Tensor, node: Node) -> None:
        """Say that a tensor, which shares its memory with no other, holds this node."""
        tensor = _unwrapped(tensor)
        layout = _layout(tensor)
        self._memory(tensor, is_new=True)
        memory = self._memories[_key(tensor)]
        memory.views, memory.first, memory.flat = {layout: node}, (layout, node), None

    def node(self, tensor: Tensor) -> Node:
        """What a tensor holds now."""
        tensor = _unwrapped(tensor)
        memory, layout = self._memory(tensor), _layout(tensor)
        if layout not in memory.views:
            if memory.varies:
                flat = self._flat(memory, tensor)
                operator = "window" if flat.dtype == tensor.dtype else "reinterpret"
                node = self.add(operator, tensor, {"memory": flat, "layout": layout})
            else:
                node = self.add("constant", tensor, {}, sources=self._closure(tensor), value=tensor)
            memory.views[layout] = node
        return memory.views[layout]

    def varies(self, tensor: Tensor) -> bool:
        """Whether any variable reaches a tensor."""
        memory = self._memory(_unwrapped(tensor))
        return memory.varies or bool(self._closed and self.node(tensor).sources)

    def _closure(self, tensor: Tensor) -> frozenset[Source]:
        def same(data: Tensor) -> bool:
            if data is tensor or data.shape != tensor.shape or tensor.layout != torch.strided:
                return data is tensor
            # The same data may be made into a tensor twice. Few or equal cells match by chance.
            is_telling = data.numel() > 8 and bool((data != data.flatten()[0]).any())
            return is_telling and torch.equal(data.float(), tensor.float())

        with torch._C._DisableTorchDispatch():
            return frozenset(Source("closure", k) for k, data in self._closed.items() if same(data))

    def _flat(self, memory: _Memory, tensor: Tensor) -> Node:
        if memory.flat is None:
            assert memory.first
            memory.flat = self._written(None, tensor, *memory.first)
        return memory.flat

    def _written(self, before: Node | None, tensor: Tensor, layout: Layout, values: Node) -> Node:
        node = self.add("write", tensor, {"memory": before, "values": values, "layout": layout})
        node.dtype = before.dtype if before else values.dtype if values.sources else tensor.dtype
        node.shape = (tensor.untyped_storage().nbytes() // node.dtype.itemsize,)
        return node

    def write(self, tensor: Tensor, values: Node) -> None:
        """Say that a tensor has been overwritten, and so have the parts of any view of it."""
        tensor = _unwrapped(tensor)
        memory, layout = self._memory(tensor), _layout(tensor)
        is_whole = tensor.layout != torch.strided or (
            tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes()
        )
        if is_whole:
            self.bind(tensor, values)
            return
        before = self._flat(memory, tensor) if memory.varies else None
        memory.flat = self._written(before, tensor, layout, values)
        memory.views, memory.written = {layout: values}, True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunction():
            return self._dispatch(func, args, kwargs or {})

    def _dispatch(self, func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        name = func.overloadpacket.__name__
        if name == "lift_fresh":  # a tensor made from Python's or NumPy's numbers
            self._memory(args[0], is_new=True)
        if name in ("lift_fresh", "as_strided") or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs)
        defaults, written_names, outs = _parameters(func)
        named = {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}
        written = each([named[k] for k in written_names], Tensor)
        if written and not outs:
            name = name.removesuffix("_")
        unread = ["self"] if name in _OVERWRITES or name in SHAPE_ONLY else outs
        named = {k: value for k, value in named.items() if k not in unread}
        may_be_random = torch.Tag.nondeterministic_seeded in func.tags
        reads_variables = any([self.varies(t) for t in each(list(named.values()), Tensor)])
        if func.is_view and (not reads_variables or self._memory(args[0]).written):
            return func(*args, **kwargs)  # it is looked up by its layout when it is used
        varies = reads_variables or any(self._memory(tensor).varies for tensor in written)
        arguments = {k: mapped(self.node, a, Tensor) for k, a in named.items()} if varies else {}
        for tensor in written:
            self._keep_constants(self._memory(tensor))

        state = torch.get_rng_state() if may_be_random else None
        result = func(*args, **kwargs)
        is_random = state is not None and not torch.equal(state, torch.get_rng_state())

        outputs = written or each([result], Tensor)
        if varies:
            self._note_reads(name, arguments, has_outputs=bool(outputs))
        for i, tensor in enumerate(outputs):
            memory = self._memory(tensor, is_new=True)
            if not (varies or is_random):
                continue
            node = self.add(name, tensor, arguments, overload=func._overloadname, output=i)
            if is_random:
                node.sources |= {Source("random", f"`{name}`, {current_place()}")}
            if written:
                self.write(tensor, node)
            elif memory.varies or func.is_view:
                memory.views[_layout(tensor)] = node
            else:
                self.bind(tensor, node)
        return result

    def _keep_constants(self, memory: _Memory) -> None:
        """Before a write, copy the constants that the graph holds of this memory."""
        if not memory.varies:
            for node in memory.views.values():
                node.value = None if node.value is None else node.value.clone()
            memory.views = {}

    def _note_reads(self, name: str, arguments: Mapping[str, Any], has_outputs: bool) -> None:
        inputs = [node for node in each(list(arguments.values()), Node) if node.sources != NOTHING]
        if name in _SIZED_BY_VALUES:
            self.shapes_set += inputs
        elif not has_outputs and not name.startswith(("_linalg_check", "_assert")):
            self.numbers_read += inputs
