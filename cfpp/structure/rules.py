"""For each torch operator, which elements of its inputs reach which elements of its result.

A rule may name more elements than really matter, and never fewer. To teach cfpp an operator, add
its name to the right set here, or write a method of `Propagation` and list it in `_RULES`.

A rule is called once for each result of its operator (`node.output`), with the inputs under torch's
own names in `node.arguments`. It returns marks that broadcast to `node.shape`.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import cache, reduce
from typing import Any

import torch
from torch import Tensor

from cfpp.compiling.tracing import each, mapped
from cfpp.structure.marks import Lattice, Marks, compact, join_all, join_along, with_rank
from cfpp.structure.operators import Node

COMPARISONS = {"lt", "le", "gt", "ge"}
# Each element comes from the same element of the inputs, after broadcasting. Torch tags most such
# operators, but not these.
_ELEMENTWISE = {
    *("_to_copy", "alias", "detach", "lift_fresh", "expand", "copy", "fill", "masked_fill"),
    *("floor_divide", "isposinf", "isneginf", "rsub", "softplus", "gelu", "elu", "celu"),
    *("leaky_relu", "hardtanh", "hardsigmoid", "hardswish", "mish", "silu", "threshold"),
    *("log_sigmoid_forward", "softshrink", "hardshrink", "_prelu_kernel", "heaviside"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "mvlgamma", "call"),
}
# `forms` takes the operators in RESHAPES, MOVES and GATHERS to copy their values unchanged.
RESHAPES = {"view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze"}
MOVES = {
    *("t", "transpose", "permute", "select", "slice", "split", "split_with_sizes", "unbind"),
    *("diagonal", "unfold", "flip", "roll", "repeat", "cat", "stack", "tril", "triu"),
    *("diag_embed", "constant_pad_nd", "reflection_pad1d", "replication_pad1d"),
}
_ALONG_AXES = {
    *("sum", "nansum", "mean", "prod", "amax", "amin", "max", "min", "aminmax", "argmax"),
    *("argmin", "any", "all", "var", "std", "var_mean", "std_mean", "logsumexp", "median"),
    *("nanmedian", "mode", "kthvalue", "count_nonzero", "linalg_vector_norm", "cumsum"),
    *("cumprod", "cummax", "cummin", "logcumsumexp", "_softmax", "_log_softmax", "sort"),
    *("topk", "glu", "trace"),
}
# Each has the names of its two factors.
PRODUCTS = {
    **dict.fromkeys(("mm", "bmm"), ("self", "mat2")),
    "mv": ("self", "vec"),
    "dot": ("self", "tensor"),
    "addmm": ("mat1", "mat2"),
    "addmv": ("mat", "vec"),
    "baddbmm": ("batch1", "batch2"),
}
FACTORISATIONS = {"linalg_cholesky_ex", "cholesky", "_linalg_eigh", "_linalg_svd"}
_OF_EACH_MATRIX = {
    *FACTORISATIONS,
    *("linalg_inv_ex", "_linalg_det", "_linalg_slogdet", "linalg_matrix_exp", "cholesky_inverse"),
}
GATHERS = {"index", "index_select", "gather", "embedding"}
_SCATTERS = {
    *("index_put", "_index_put_impl", "index_add", "index_copy", "index_fill", "index_reduce"),
    *("scatter", "scatter_add", "scatter_reduce"),
}
_ALL = slice(None)
_INDEX_ARGUMENTS = ("index", "indices")


def _torch_operator(node: Node) -> Any:
    return getattr(getattr(torch.ops.aten, node.operator, None), node.overload, None)


@cache
def _is_tagged_elementwise(operator: Any) -> bool:
    return torch.Tag.pointwise in getattr(operator, "tags", ())


def is_elementwise(node: Node) -> bool:
    if node.arguments.get("reduction"):  # a loss that is summed or averaged
        return False
    return node.operator in _ELEMENTWISE or _is_tagged_elementwise(_torch_operator(node))


def indices_of(node: Node) -> list[Node]:
    """The inputs that only choose elements."""
    return each([node.arguments.get(name) for name in _INDEX_ARGUMENTS], Node)


def _is_mask(index: Node) -> bool:
    return index.dtype in (torch.bool, torch.uint8)


def has_rule(node: Node) -> bool:
    if any(_is_mask(index) and index.sources for index in indices_of(node)):
        return _fills_by_mask(node)  # otherwise the layout itself depends on the values
    return is_elementwise(node) or node.operator in _RULES


def _fills_by_mask(node: Node) -> bool:
    """As in `x[mask] = 0`."""
    indices, values = node.arguments["indices"], node.arguments.get("values")
    return len(indices) == 1 and values is not None and not values.shape


class Propagation:
    """Carries marks through a graph, from the variables that `seed` marks.

    `seed` may give the marks of any node, or None to leave it to the rules. With `through_indices`
    off, an index passes none of its own marks on. With `through_zeros` off, nothing passes through
    a zero of a constant matrix.
    """

    def __init__(
        self,
        lattice: Lattice,
        seed: Callable[[Node], Marks | None],
        *,
        through_indices: bool = True,
        through_zeros: bool = True,
    ) -> None:
        self.lattice, self.seed = lattice, seed
        self.through_indices, self.through_zeros = through_indices, through_zeros
        self.marks: dict[Node, Marks] = {}

    def run(self, nodes: Sequence[Node]) -> Iterable[tuple[Node, Marks]]:
        """Each node with its marks, which are kept only until their last use."""
        uses = Counter(source for node in nodes for source in node.inputs)
        for node in nodes:
            marks = self.seed(node)
            self.marks[node] = marks = self._by_rule(node) if marks is None else marks
            yield node, marks
            for source in node.inputs:
                uses[source] -= 1
                if not uses[source]:
                    del self.marks[source]

    def of(self, nodes: Sequence[Node], wanted: Iterable[Node]) -> dict[Node, Marks]:
        kept = set(wanted)
        return {node: marks for node, marks in self.run(nodes) if node in kept}

    def _by_rule(self, node: Node) -> Marks:
        given = [self.marks[source] for source in node.inputs]
        if all(isinstance(marks, int) and marks == 0 for marks in given):
            return 0
        if not has_rule(node):
            ignored = () if self.through_indices else indices_of(node)
            inputs = (source for source in node.inputs if source not in ignored)
            return self.lattice.without_rule(self._everything(inputs))
        if is_elementwise(node):
            joined = self._join(*given)
            return joined if isinstance(joined, int) else with_rank(joined, len(node.shape))
        if not all(node.shape):
            return 0
        marks = _RULES[node.operator](self, node)
        if isinstance(marks, int) or node.operator == "write":
            return marks
        return compact(with_rank(marks, len(node.shape)))

    def _join(self, *marks: Marks) -> Marks:
        return reduce(self.lattice.join, (0, *marks))

    def _everything(self, nodes: Iterable[Node | None]) -> int:
        """The join over all the elements of some nodes."""
        return int(self._join(*(join_all(self.lattice, self.marks[n]) for n in nodes if n)))

    def _ranked(self, node: Node) -> Tensor:
        """A node's marks, with as many axes as the node."""
        return with_rank(self.marks[node], len(node.shape))

    def _full(self, node: Node) -> Tensor:
        """A node's marks, in its own shape."""
        return self._ranked(node).expand(node.shape)

    def _along(self, node: Node, axes: Iterable[int]) -> Tensor:
        """A node's marks, joined along some axes, which keep length 1."""
        return with_rank(join_along(self.lattice, self.marks[node], list(axes)), len(node.shape))

    def _of_index(self, index: Node) -> Tensor:
        return self._ranked(index) if self.through_indices else with_rank(0, len(index.shape))

    def _variable(self, node: Node) -> Marks:
        return self.marks[node.arguments["expression"]]

    def _write(self, node: Node) -> Marks:
        """The memory's marks are changed in place, as nothing reads them as they were."""
        before = node.arguments["memory"]
        memory = torch.as_tensor(self.marks[before] if before else 0)
        memory = memory if memory.dim() else memory.expand(node.shape).clone()
        memory.as_strided(*node.arguments["layout"]).copy_(self._ranked(node.arguments["values"]))
        return memory

    def _window(self, node: Node) -> Marks:
        memory = self.marks[node.arguments["memory"]]
        if isinstance(memory, int):
            return memory
        return memory.as_strided(*node.arguments["layout"]).clone()

    def _reshape(self, node: Node) -> Marks:
        (source,) = node.inputs
        marks = self.marks[source]
        return marks if isinstance(marks, int) else self._full(source).reshape(node.shape)

    def _move(self, node: Node) -> Marks:
        """The operator itself, applied to the marks."""
        first, *others = (self.marks[source] for source in node.inputs)
        if isinstance(first, int) and all(isinstance(m, int) and m == first for m in others):
            return first
        arguments = {k: mapped(self._full, a, Node) for k, a in node.arguments.items()}
        if node.operator == "unbind":  # which would make all its results again for each one
            return arguments["self"].select(arguments["dim"], node.output)
        if node.operator == "constant_pad_nd":
            arguments["value"] = 0
        return each([_torch_operator(node)(**arguments)], Tensor)[node.output]

    def _along_axes(self, node: Node) -> Marks:
        """A reduction, or an operator such as `cumsum` that mixes the elements along an axis."""
        source, given = node.arguments["self"], node.arguments.get("dim")
        if isinstance(marks := self.marks[source], int):
            return marks
        axes = [given] if isinstance(given, int) else given or range(len(source.shape))
        joined = self._along(source, axes)
        return joined if len(node.shape) == len(source.shape) else joined.squeeze(tuple(axes))

    def _product(self, node: Node) -> Marks:
        left, right = (node.arguments[name] for name in PRODUCTS[node.operator])
        # Both factors are laid out over (..., left's rows, the summed axis, right's columns).
        as_left = (None, ..., None) if len(left.shape) == 1 else (..., None)
        as_right = (None, ..., None) if len(right.shape) == 1 else (..., None, _ALL, _ALL)
        terms = []
        for factor, laid, other, other_laid in (
            (left, as_left, right, as_right),
            (right, as_right, left, as_left),
        ):
            marks = self._ranked(factor)[laid]
            if not self.through_zeros and other.value is not None and marks.shape[-2] > 1:
                marks = torch.where(other.value[other_laid] != 0, marks, 0)
            terms.append(with_rank(join_along(self.lattice, marks, [-2]), marks.dim()))
        product = torch.as_tensor(self._join(*terms)).squeeze(-2)
        product = product.squeeze(-1) if len(right.shape) == 1 else product
        product = product.squeeze(-1) if len(left.shape) == 1 else product
        added = node.arguments["self"] if "add" in node.operator else None
        return self._join(product, self.marks[added] if added else 0)

    def _of_each_matrix(self, node: Node) -> Marks:
        (matrices,) = node.inputs
        joined = self._along(matrices, (-2, -1))
        batch = joined.shape[:-2]
        return joined.reshape(batch + (1,) * (len(node.shape) - len(batch)))

    def _solve_triangular(self, node: Node) -> Marks:
        matrices, given = node.arguments["self"], node.arguments["B"]
        mixed = -2 if node.arguments["left"] else -1
        return self._join(self._along(matrices, (-2, -1)), self._along(given, [mixed]))

    def _solve(self, node: Node) -> Marks:
        """The results are the solution, and then the matrices' LU factors, pivots and status."""
        matrices, given = node.arguments["A"], node.arguments["B"]
        of_matrix = self._along(matrices, (-2, -1))
        if node.output:
            batch = of_matrix.shape[:-2]
            return of_matrix.reshape(batch + (1,) * (len(node.shape) - len(batch)))
        if len(given.shape) == 1 or given.shape == matrices.shape[:-1]:  # torch's test for vectors
            return self._join(of_matrix.squeeze(-1), self._along(given, [-1]))
        return self._join(of_matrix, self._along(given, [-2 if node.arguments["left"] else -1]))

    def _by_first_axis(self, inputs: Iterable[Node], node: Node) -> Marks:
        """Each entry along the first axis depends on the same entry of these inputs alone."""
        joined = (self._along(source, range(1, len(source.shape))) for source in inputs)
        return self._join(*(m.reshape(-1, *[1] * (len(node.shape) - 1)) for m in joined))

    def _opaque(self, node: Node) -> Marks:
        return self._by_first_axis(node.inputs, node)

    def _basis_function(self, node: Node) -> Marks:
        by_row = self._by_first_axis(node.arguments["blocks"], node)
        return self._join(by_row, self._everything([node.arguments["weights"]]))

    def _convolution(self, node: Node) -> Marks:
        given, *weights = node.inputs
        return self._join(self._by_first_axis([given], node), self._everything(weights))

    def _layer_norm(self, node: Node) -> Marks:
        given, *weights = node.inputs
        axes = range(-len(node.arguments["normalized_shape"]), 0)
        return self._join(self._along(given, axes), self._everything(weights))

    def _batch_norm(self, node: Node) -> Marks:
        given, *weights = node.inputs
        if node.output or node.arguments["training"]:
            return self._everything(node.inputs)
        return self._join(self.marks[given], self._everything(weights))

    def _search(self, node: Node) -> Marks:
        sought = node.arguments["self"]
        edges = each(
            [node.arguments.get(k) for k in ("sorted_sequence", "boundaries", "sorter")], Node
        )
        marks = self.marks[sought] if isinstance(sought, Node) else 0
        return self._join(marks, *(self._along(source, [-1]) for source in edges))

    def _one_hot(self, node: Node) -> Marks:
        return self._of_index(node.arguments["index"])[..., None]

    def _lookup_of(self, node: Node) -> "_IndexedCells":
        table = node.arguments.get("self") or node.arguments["weight"]
        return _IndexedCells(node, table, self._of_index)

    def _gather(self, node: Node) -> Marks:
        lookup = self._lookup_of(node)
        table = self._along(lookup.table, lookup.varying_axes)
        taken = (
            compact(table) if table.numel() == 1 else lookup.take(table.expand(lookup.table.shape))
        )
        return self._join(taken, *lookup.index_marks())

    def _scatter(self, node: Node) -> Marks:
        """Number the table's cells, find the cell that each value goes to, and join by cell.

        Cells along a varying axis share a number. What was there before is kept too, which is right
        for a sum and safe for the rest.
        """
        lookup, indices = self._lookup_of(node), indices_of(node)
        written_values = [node.arguments.get(k) for k in ("values", "value", "src", "source")]
        values = [self.marks[source] for source in each(written_values, Node)]
        if _is_mask(indices[0]) and indices[0].sources:
            mask = self._of_index(indices[0])
            written = mask.reshape(*mask.shape, *[1] * (len(node.shape) - mask.dim()))
            return self._join(self.marks[lookup.table], written, *values)
        shape = [1 if axis in lookup.varying_axes else n for axis, n in enumerate(node.shape)]
        count = torch.Size(shape).numel()
        targets = lookup.take(torch.arange(count).reshape(shape).expand(node.shape))
        if node.operator.startswith("scatter"):  # its values may be larger than its index
            part = tuple(map(slice, targets.shape))
            values = [marks if isinstance(marks, int) else marks[part] for marks in values]
        written, targets = torch.broadcast_tensors(
            torch.as_tensor(self._join(*lookup.index_marks(), *values)), targets
        )
        joined = self.lattice.join_groups(written.flatten(), targets.flatten(), count)
        return self._join(self.marks[lookup.table], joined.reshape(shape))


class _IndexedCells:
    """The cells of a `table` that a gathering or scattering operator visits.

    An index that a variable reaches could point anywhere along its axis, which is then one of the
    `varying_axes`.
    """

    def __init__(self, node: Node, table: Node, marks_of: Callable[[Node], Tensor]) -> None:
        self.table, self._marks_of = table, marks_of
        self._gathers = node.operator.startswith(("gather", "scatter"))
        if node.operator == "embedding":
            self._keys = [node.arguments["indices"]]
        elif "indices" in node.arguments:
            self._keys = list(node.arguments["indices"])
        else:
            axis = node.arguments["dim"] % max(len(table.shape), 1)
            self._keys = [*[None] * axis, node.arguments["index"]]
        self._axes, self.varying_axes = list[int](), list[int]()
        axis = 0
        for key in self._keys:
            width = len(key.shape) if key and _is_mask(key) else 1
            if key:
                self._axes += range(axis, axis + width)
            if key and key.sources:
                self.varying_axes.append(axis)
            axis += width

    def take(self, cells: Tensor) -> Tensor:
        """The entries of an array that has the table's shape, and repeats along varying axes."""

        def positions(key: Node | None) -> Tensor | slice:
            if key is None:
                return slice(None)
            if key.sources:
                return torch.zeros(key.shape if self._gathers else [1] * len(key.shape)).long()
            assert key.value is not None
            return key.value

        keys: Any = tuple(map(positions, self._keys))
        return cells.gather(self._axes[0], keys[-1].long()) if self._gathers else cells[keys]

    def index_marks(self) -> list[Tensor]:
        """The marks of each index that varies, laid out as what `take` gives."""
        keys = [key for key in self._keys if key]
        marks = [self._marks_of(key) for key in keys if key.sources or not _is_mask(key)]
        if self._gathers:
            return marks
        rank = max(1 if _is_mask(key) else len(key.shape) for key in keys)
        # NumPy's rule: indexed axes that are not side by side go to the front.
        adjacent = self._axes == list(range(self._axes[0], self._axes[-1] + 1))
        after = len(self.table.shape) - (self._axes[-1] + 1 if adjacent else len(self._axes))
        return [with_rank(m, rank)[(..., *[None] * after)] for m in marks]


_RULES: dict[str, Callable[[Propagation, Node], Marks]] = {
    **dict.fromkeys(RESHAPES, Propagation._reshape),
    **dict.fromkeys(MOVES, Propagation._move),
    **dict.fromkeys(_ALONG_AXES, Propagation._along_axes),
    **dict.fromkeys(PRODUCTS, Propagation._product),
    **dict.fromkeys(_OF_EACH_MATRIX, Propagation._of_each_matrix),
    **dict.fromkeys(GATHERS, Propagation._gather),
    **dict.fromkeys(_SCATTERS, Propagation._scatter),
    **dict.fromkeys(("searchsorted", "bucketize"), Propagation._search),
    "linalg_solve_triangular": Propagation._solve_triangular,
    "_linalg_solve_ex": Propagation._solve,
    "convolution": Propagation._convolution,
    "basis_function": Propagation._basis_function,
    "native_layer_norm": Propagation._layer_norm,
    "native_batch_norm": Propagation._batch_norm,
    "one_hot": Propagation._one_hot,
    "opaque": Propagation._opaque,
    "variable": Propagation._variable,
    "write": Propagation._write,
    "window": Propagation._window,
}
