"""Turning a function that runs a Pyro model into a graph that runs without Python or Pyro."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from cfpp.program.arithmetic import tensors_in

Function = Callable[..., Sequence[Tensor]]
_aten = torch.ops.aten
# These only relabel an array's axes, when the result has as many elements as the input.
_RESHAPES = {
    *(_aten.detach, _aten.alias, _aten.lift_fresh_copy, _aten.clone, _aten.sum),
    *(_aten.view, _aten._unsafe_view, _aten.reshape, _aten.expand),
    *(_aten.squeeze, _aten.unsqueeze, _aten.select, _aten.select_backward),
}
_NEUTRAL = {_aten.mul: 1, _aten.div: 1, _aten.pow: 1, _aten.add: 0, _aten.sub: 0}


class _Simplifier(fx.Interpreter):
    """Runs a graph once, and rewrites it without the work that is the same on every call."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)
        self._sources: dict[fx.Node, fx.Node] = {}  # what each reshape was made from

    def simplified(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        self.run(*inputs)
        graph, varying, seen = self.graph, set[fx.Node](), dict[object, fx.Node]()
        written = self._written()
        for node in list(graph.nodes):
            value = self.env.get(node)
            if written & {node, *node.all_input_nodes}:
                varying.add(
                    node
                )  # a buffer must be made anew on each call, as threads share the rest
            elif node.op in ("placeholder", "output") or varying & set(node.all_input_nodes):
                varying.add(node)
                if node.op == "call_function":
                    node.replace_all_uses_with(self._same_as(node, seen))
            elif isinstance(value, Tensor) and node.op != "get_attr":
                setattr(self.module, f"_{node.name}", value)
                with graph.inserting_before(node):
                    constant = graph.get_attr(f"_{node.name}")
                self.env[constant] = value
                node.replace_all_uses_with(constant)
        graph.eliminate_dead_code()
        self.module.recompile()  # type: ignore[operator]
        return self.module  # type: ignore[return-value]

    def _written(self) -> set[fx.Node]:
        """The nodes whose memory some operation changes in place."""

        def memory(node: fx.Node) -> set[int]:
            return {t.untyped_storage().data_ptr() for t in tensors_in(self.env.get(node))} - {0}

        nodes = self.graph.nodes
        writers = (
            n for n in nodes if getattr(getattr(n.target, "_schema", None), "is_mutable", False)
        )
        changed = set[int]().union(*map(memory, writers))
        written = {node for node in nodes if node.op != "output" and memory(node) & changed}
        if any(node.op == "get_attr" for node in written):
            raise RuntimeError("the model writes into an array that outlives the call")
        return written

    def _same_as(self, node: fx.Node, seen: dict[object, fx.Node]) -> fx.Node:
        """A cheaper node with the same value, if there is one."""
        source, value = self._reshaped(node), self.env[node]
        if source is not None:
            source = self._sources.get(source, source)
            if self.env[source].shape == value.shape:
                return source
            self._sources[node] = source
            node.target, node.args, node.kwargs = _aten.reshape.default, (source, value.shape), {}
        return seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)

    def _reshaped(self, node: fx.Node) -> fx.Node | None:
        """The input that has the same elements as this node, in the same order."""
        operator, value = getattr(node.target, "overloadpacket", None), self.env[node]
        candidates = list(node.args[:1]) if operator in _RESHAPES else []
        if operator in _NEUTRAL and not node.kwargs:
            pairs = [node.args[:2], node.args[1::-1]][: 1 + (operator in (_aten.mul, _aten.add))]
            candidates = [a for a, b in pairs if self._is_constant(b, _NEUTRAL[operator])]
        for source in (c for c in candidates if isinstance(c, fx.Node)):
            given = self.env[source]
            if given.numel() == value.numel() and given.dtype == value.dtype:
                return source
        return None

    def _is_constant(self, argument: object, number: int) -> bool:
        if isinstance(argument, fx.Node):
            return argument.op == "get_attr" and bool((self.env[argument] == number).all())
        return argument == number


def trace(function: Function, inputs: Sequence[Tensor]) -> Function:
    """Record one call. Whatever Python decided during it is frozen, so check the result."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = make_fx(function, _error_on_data_dependent_ops=False)(*inputs)
        with torch.no_grad():
            graph = _Simplifier(graph).simplified(inputs)
            return torch.jit.trace(graph, tuple(inputs), check_trace=False)
