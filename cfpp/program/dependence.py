"""Following values through torch operations, to learn what each mechanism reads."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from cfpp.program.arithmetic import TO_SCALAR, Arithmetic, is_in_place, tensors_in


class Source(NamedTuple):
    """Where a value came from: a site, a learned parameter, or one column of an argument."""

    origin: (
        str  # "site", "param", "argument", or "closure" for a site's data held outside the model
    )
    name: str
    column: int | None = None


Sources = frozenset[Source]
NOTHING: Sources = frozenset()


class Lookup(NamedTuple):
    """An argument that, less `offset`, indexes an axis of length `size`."""

    offset: int
    size: int
    table: str | None  # the site that is indexed, if it is one


_SHAPE_ONLY = {"zeros_like", "ones_like", "empty_like", "full_like"} | {
    f"new_{what}" for what in ("zeros", "ones", "empty", "full", "tensor")
}
_FIRST_ONLY = {"expand_as", "type_as", "view_as", "reshape_as", "to"}
_TO_PYTHON = {"numpy", "tolist", "__array__", "equal", "allclose", "__contains__", "is_nonzero"}
_SIZED_BY_VALUES = {"unique", "unique_consecutive", "nonzero", "argwhere", "masked_select"}
_SUMS = {"add", "sub", "rsub", "mul", "div", "pow", "matmul", "linear", "mv", "mm", "einsum"}
_CASTS = {"float", "double", "to", "type_as", "unsqueeze", "clone"}


class Tracer(Arithmetic):
    """Marks every tensor with the variables that it was computed from.

    A value that leaves torch can come back unmarked, so it counts as read by everything after.
    If it differs between units or draws it may also steer an `if`, whose other branch is unseen.
    """

    def __init__(self, rows: int | None, closed: dict[str, Tensor]) -> None:
        super().__init__(rows)
        self.closed = closed  # the observations that reach a site other than by an argument
        self.escaped = NOTHING
        self.branched = NOTHING  # what has left torch and may have steered the model
        self.splits_rows = False
        self.loose_weights = False  # trainable, but not registered with Pyro
        self.lookups: dict[Source, Lookup] = {}
        self.summed: set[Source] = set()  # arguments whose raw values enter arithmetic
        self.operations = 0
        self.last = NOTHING
        self._marks = WeakIdKeyDictionary()
        self._raw = WeakIdKeyDictionary()
        self._written: dict[int, tuple[Tensor, Sources]] = {}
        self._arguments: dict[str, Tensor] = {}

    def mark(self, tensor: Tensor, origin: str, name: str) -> Tensor:
        """A copy of a variable's value, marked as coming from it alone."""
        tensor = tensor.detach().clone()
        wide = origin == "argument" and tensor.dim() == 1 + (self.rows is not None)
        columns = range(tensor.shape[-1]) if wide else [None]
        self._marks[tensor] = frozenset(Source(origin, name, c) for c in columns)
        self._raw[tensor] = name, origin
        if origin == "argument":
            self._arguments[name] = tensor
        return tensor

    def sources(self, *values: Any) -> Sources:
        found: set[Source] = set()
        for tensor in tensors_in(values):
            tensor = self.weights.get(id(tensor), (None, tensor))[1]
            found |= self._marks.get(tensor) or self._closure(tensor)
            found |= self._written.get(tensor.untyped_storage().data_ptr(), (None, NOTHING))[1]
        return frozenset(found)

    def _closure(self, tensor: Tensor) -> Sources:
        def same(data: Tensor) -> bool:
            telling = data.shape == tensor.shape and len(data.unique()) > 1 and data.numel() > 8
            return data is tensor or (telling and torch.equal(data.float(), tensor.float()))

        with torch._C.DisableTorchFunction():
            return frozenset(Source("closure", k) for k, data in self.closed.items() if same(data))

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Operations that are not the model's own: they carry marks, and leave no other trace."""
        state = self.escaped, self.branched, self.splits_rows, self.operations, self.last
        summed = set(self.summed)
        yield
        self.escaped, self.branched, self.splits_rows, self.operations, self.last = state
        self.summed = summed

    def _agreed(self, name: str, tensor: Tensor) -> Tensor:
        self.splits_rows |= tensor.numel() > 1
        return tensor.detach().flatten()[0]  # follow the first row; other runs follow others

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        read = args[1:] if name in _SHAPE_ONLY else args[:1] if name in _FIRST_ONLY else args
        sources = self.sources(read, kwargs)
        if (
            getattr(func, "__self__", None) is Tensor.dtype
        ):  # whoever asks may be about to refuse it
            self.last = sources or self.last
        elif name != "__get__":
            self.operations, self.last = self.operations + 1, sources or self.last
        result = super().__torch_function__(func, types, args, kwargs)
        outputs = tensors_in(result)
        if outputs:
            self.loose_weights |= any(
                isinstance(t, torch.nn.Parameter) and t.requires_grad and id(t) not in self.weights
                for t in tensors_in((args, kwargs))
            )
        if name in TO_SCALAR or name in _TO_PYTHON or name in _SIZED_BY_VALUES:
            self._escape(name, args[0], sources)
        elif name in ("__getitem__", "unbind"):
            self._index(func, args, kwargs or {}, outputs)
        elif name in ("embedding", "one_hot") and outputs:
            size = len(args[1]) if name == "embedding" else outputs[0].shape[-1]
            self._lookup(args[0], size, None)
        elif name.strip("_").removeprefix("r") in _SUMS:
            self.summed |= self.sources([t for t in tensors_in(args) if t in self._raw])
        if name in _CASTS and args[0] in self._raw:
            self._raw[result] = self._raw[args[0]]
        written = args[0] if is_in_place(name) else (kwargs or {}).get("out")
        if isinstance(written, Tensor):
            self._written[written.untyped_storage().data_ptr()] = (written, sources)
        elif name == "broadcast_tensors":
            for output, given in zip(outputs, tensors_in(args), strict=True):
                self._marks[output] = self.sources(given)
        else:
            for output in outputs:
                self._marks.setdefault(output, sources)
        return result

    def _escape(self, name: str, tensor: Tensor, sources: Sources) -> None:
        self.escaped |= sources
        about_table = name in _SIZED_BY_VALUES or (self.rows is not None and tensor.numel() == 1)
        if not (about_table and all(s.origin == "argument" for s in sources)):
            self.branched |= sources

    def _index(self, func: Any, args: Any, kwargs: Any, outputs: list[Tensor]) -> None:
        tensor = args[0]
        name, origin = self._raw.get(tensor, (None, None))
        if func.__name__ == "__getitem__":
            keys = args[1] if isinstance(args[1], tuple) else (args[1],)
            for axis, key in enumerate(keys):
                if isinstance(key, Tensor) and key.dtype == torch.long:
                    axis -= len(keys) * any(k is Ellipsis for k in keys[:axis])
                    if not any(k is None for k in keys):
                        table = name if origin == "site" and axis == 0 else None
                        self._lookup(key, tensor.shape[axis], table)
                elif isinstance(key, Tensor) and key.dtype == torch.bool and key.dim():
                    self.escaped |= self.sources(key)
        if name in self._arguments and id(tensor) == id(self._arguments[name]):
            own = self._marks[tensor]
            if len(own) > 1:  # the same operation on column numbers says which columns are taken
                columns = torch.arange(tensor.shape[-1]).expand(tensor.shape)
                others = self.sources(args[1:]) | (self.sources(tensor) - own)
                taken = tensors_in(func(columns, *args[1:], **kwargs))
                for output, numbers in zip(outputs, taken, strict=True):
                    kept = {Source("argument", name, c) for c in numbers.unique().tolist()}
                    self._marks[output] = others | kept
                    self._raw[output] = name, origin

    def _lookup(self, index: Tensor, size: int, table: str | None) -> None:
        sources = self.sources(index)
        source = next(iter(sources), None)
        if source is None or len(sources) > 1 or source.origin != "argument":
            return
        values = self._arguments[source.name]
        values = values if source.column is None else values[..., source.column]
        if values.numel() == index.numel():
            offsets = (values.flatten().double() - index.flatten()).unique()
            if len(offsets) == 1:
                self.lookups.setdefault(source, Lookup(round(offsets.item()), size, table))
