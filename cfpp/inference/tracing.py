"""Turning a function that runs a Pyro model into a graph that runs without Python or Pyro."""

import warnings
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

Function = Callable[..., Sequence[Tensor]]
_aten = torch.ops.aten
_IDENTITIES = {_aten.detach.default, _aten.alias.default, _aten.lift_fresh_copy.default}
_RESHAPES = {_aten.expand.default, _aten.view.default, _aten._unsafe_view.default}


class _Simplifier(fx.Interpreter):
    """Runs a graph once, and rewrites it without the work that is the same on every call."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__(module, garbage_collect_values=False)

    def simplified(self, inputs: Sequence[Tensor]) -> fx.GraphModule:
        self.run(*inputs)
        graph, varying, seen = self.graph, set[fx.Node](), dict[object, fx.Node]()
        for node in list(graph.nodes):
            value = self.env.get(node)
            if node.op in ("placeholder", "output") or varying & set(node.all_input_nodes):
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

    def _same_as(self, node: fx.Node, seen: dict[object, fx.Node]) -> fx.Node:
        """An earlier node with the same value, if there is one."""
        first, value = node.args[0] if node.args else None, self.env[node]
        if isinstance(first, fx.Node) and isinstance(given := self.env[first], Tensor):
            unchanged = node.target in _RESHAPES and given.shape == value.shape
            if unchanged or node.target in _IDENTITIES:
                return first
        return seen.setdefault((node.target, repr(node.args), repr(node.kwargs)), node)


def trace(function: Function, inputs: Sequence[Tensor]) -> Function:
    """Record one call. Whatever Python decided during it is frozen, so check the result."""
    from torch.fx.experimental.proxy_tensor import make_fx  # slow to import

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        graph = make_fx(function, _error_on_data_dependent_ops=False)(*inputs)
        with torch.no_grad():
            if any(
                getattr(getattr(n.target, "_schema", None), "is_mutable", False)
                for n in graph.graph.nodes
            ):
                pure = torch.func.functionalize(graph)
                graph = make_fx(pure, _error_on_data_dependent_ops=False)(*inputs)
            graph = _Simplifier(graph).simplified(inputs)
            return torch.jit.trace(graph, tuple(inputs), check_trace=False)
