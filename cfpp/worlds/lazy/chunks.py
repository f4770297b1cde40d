"""Work that is too large for memory, as Dask tasks that each take a block of draws and units."""

import itertools
import math
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import Any

import dask
import dask.array as da
import numpy as np
import psutil
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from torch import Tensor
from tqdm.dask import TqdmCallback

from cfpp.errors import QueryError, size_in_words, slow_path
from cfpp.runtime.tiles import MAX_BYTES, tiles
from cfpp.worlds.abduction import Abduction
from cfpp.worlds.lazy.shipping import Job
from cfpp.worlds.lazy.tiled_array import DaskInput, TiledArray, at_hand, inputs_of

_LARGE = 2**30  # bytes, from which an array is lazy
_BLOCK = 2**22  # numbers

Sums = dict[Any, Tensor]


def is_lazy(abduction: Abduction, inputs: Sequence[DaskInput] = (), width: int = 1) -> bool:
    large = 8 * math.prod(abduction.size) * width > _LARGE
    return not abduction.units.single and (large or bool(inputs) or abduction.chunks is not None)


def compute(*lazy: Any, what: str) -> Sequence[Any]:
    """By the scheduler in force, with a progress bar."""
    shown = dask.config.get("cfpp.progress", True)
    scheduler = dask.base.get_scheduler(collections=lazy)
    if shown and type(getattr(scheduler, "__self__", None)).__name__ == "Client":
        lazy = dask.persist(*lazy)
        sys.modules["distributed"].progress(*lazy, notebook=False, out=sys.stderr)
        shown = False
    with (
        TqdmCallback(desc=what, unit=" tasks", leave=False, mininterval=0.5)
        if shown
        else nullcontext()
    ):
        return dask.compute(*lazy)


def with_every_draw(data: da.Array) -> Iterator[tuple[slice, da.Array]]:
    """Runs of an array's third axis, to be computed in turn, with chunks along that axis only."""
    whole, length = dict.fromkeys({*range(data.ndim)} - {2}, -1), data.shape[2]
    step = max(length * (_LARGE // 4) // max(data.nbytes, 1), 1)
    if max(data.chunks[2]) <= step:
        yield slice(None), data.rechunk(whole)
        return
    if math.prod(data.numblocks) > data.numblocks[2]:
        slow_path(
            "This array is divided by draws, so it is computed again for each group of units."
        )
    for block in (slice(start, start + step) for start in range(0, length, step)):
        part = data[:, :, block].map_blocks(np.copy)  # a view would keep all of its chunk in memory
        yield block, part.rechunk(whole | {2: -(-step // 8)})


class _Guarded(da.Array):
    """A Dask array that refuses to be computed whole if it would not fit in memory."""

    def __dask_postcompute__(self) -> Any:
        # The blocks and the array that joins them are in memory together.
        if 2 * self.nbytes > (memory := psutil.virtual_memory().total):
            raise QueryError(
                f"This array takes {size_in_words(self.nbytes)}, and twice that to assemble; the "
                f"machine has {size_in_words(memory)}. Select units with `.sel`, reduce it with "
                "`cfpp.summary` or `world.mean`, or write it out with `cfpp.to_zarr`."
            )
        return super().__dask_postcompute__()


def _task(job: Job, ends: Sequence[int], tokens: Sequence[str], *blocks: np.ndarray) -> Any:
    draws, rows = slice(*ends[:2]), slice(*ends[2:])
    with at_hand(dict(zip(tokens, blocks, strict=True)), draws, rows):
        return job.function(draws, rows)


def _part(results: Sequence[Tensor], i: int, chains: int) -> np.ndarray:
    return results[i].unflatten(0, (chains, -1)).cpu().numpy()


def _added(*parts: Sums) -> Sums:
    return added_up(parts)


def added_up(parts: Iterable[Sums]) -> Sums:
    total: Sums = {}
    for key, value in (item for part in parts for item in part.items()):
        total[key] = total[key] + value if key in total else value
    return total


class Blocks:
    """A division of (chain, draw, unit). By default a block has every draw of some units."""

    def __init__(
        self, abduction: Abduction, whole_table: bool, width: int, inputs: Sequence[DaskInput]
    ) -> None:
        n, asked, self.inputs = len(abduction.units), dict(abduction.chunks or {}), inputs
        room = max(_BLOCK // width, 1)
        # An input that is cut by draws sets the way, as cutting it anew would need all of it.
        if whole_table or any(i.array.numblocks[2] == 1 < i.array.numblocks[1] for i in inputs):
            asked = {"draw": asked.get("draw", max(room // n, 1)), "unit": n}
        draws = min(asked.get("draw", abduction.draws), abduction.draws)
        chains = abduction.chains if draws == abduction.draws and "draw" not in asked else 1
        rows_that_fit = max(room // (chains * draws), 1)
        rows = asked.get("unit", 2 ** (rows_that_fit.bit_length() - 1))  # a power of two
        self.abduction, shape = abduction, (abduction.chains, abduction.draws, n)
        self.chunks = da.core.normalize_chunks((chains, draws, rows), shape)
        for array in (i.array for i in inputs):
            if rows >= n and array.numblocks[2] > 1 and array.nbytes > MAX_BYTES:
                raise QueryError(
                    f"This question needs all units at once, and an array of "
                    f"{size_in_words(array.nbytes)} in it is divided by units. Abduct with "
                    f"`chunks={{'draw': {max(room // n, 1)}, 'unit': {n}}}`."
                )

    def _tasks(self, function: Callable[[slice, slice], Any]) -> tuple[str, HighLevelGraph]:
        name, tokens = f"cfpp-{uuid.uuid4().hex}", [i.token for i in self.inputs]
        arrays = [i.array.rechunk((*self.chunks, *i.array.shape[3:])) for i in self.inputs]
        job = f"model-{name}"
        layer: dict[Any, Any] = {job: Job(function)}
        edges = [list(itertools.pairwise(itertools.accumulate(c, initial=0))) for c in self.chunks]
        for at in self._places():
            chains, draws, rows = (cuts[i] for cuts, i in zip(edges, at, strict=True))
            first, last = chains[0] * self.abduction.draws, (chains[1] - 1) * self.abduction.draws
            blocks = ((a.name, *at, *[0] * (a.ndim - 3)) for a in arrays)
            layer[name, *at] = (
                _task,
                job,
                [first + draws[0], last + draws[1], *rows],
                tokens,
                *blocks,
            )
        return name, HighLevelGraph.from_collections(name, layer, arrays)

    def _places(self) -> Iterator[tuple[int, ...]]:
        return np.ndindex(*map(len, self.chunks))

    def arrays(
        self, function: Callable[[slice, slice], Sequence[Tensor]], examples: Sequence[Tensor]
    ) -> list[da.Array]:
        """For a function that gives arrays over (draws, rows, ...), each like its example."""
        source, graph = self._tasks(function)
        lazy_arrays = []
        for i, example in enumerate(examples):
            name, value_shape = f"array-{i}-{source}", example.shape[2:]
            layer = {
                (name, *at, *[0] * len(value_shape)): (
                    _part,
                    (source, *at),
                    i,
                    self.chunks[0][at[0]],
                )
                for at in self._places()
            }
            whole = HighLevelGraph(
                {**graph.layers, name: layer}, {**graph.dependencies, name: {source}}
            )
            chunks = (*self.chunks, *((size,) for size in value_shape))
            lazy_arrays.append(_Guarded(whole, name, chunks, example.cpu().numpy().dtype))
        return lazy_arrays

    def total(self, function: Callable[[slice, slice], Sums], what: str) -> Sums:
        name, graph = self._tasks(function)
        keys, layer = [(name, *at) for at in self._places()], dict[Any, Any]()
        while len(keys) > 1 or not layer:  # in a tree of fixed shape, so that rounding repeats
            groups, keys = [keys[i : i + 4] for i in range(0, len(keys), 4)], []
            for group in groups:
                keys.append((f"sum-{name}", len(layer)))
                layer[keys[-1]] = (_added, *group)
        graph = HighLevelGraph(
            {**graph.layers, keys[0][0]: layer}, {**graph.dependencies, keys[0][0]: {name}}
        )
        return compute(Delayed(keys[0], graph, layer=keys[0][0]), what=what)[0]


def total(
    abduction: Abduction,
    tiled_arrays: Sequence[TiledArray],
    function: Callable[[slice, slice], Sums],
    what: str,
) -> Sums:
    """Add up, key by key, what a function that reads these arrays gives for each tile."""
    width = abduction.program.width * max(tiled.width for tiled in tiled_arrays)
    whole, inputs = any(tiled.whole_table for tiled in tiled_arrays), inputs_of(tiled_arrays)

    def of_block(draws: slice, rows: slice) -> Sums:
        parts = tiles(abduction.program, draws, rows, width, whole)
        return added_up(function(*tile) for tile in parts)

    if is_lazy(abduction, inputs):
        return Blocks(abduction, whole, width, inputs).total(of_block, what)
    return of_block(*abduction.everything)
