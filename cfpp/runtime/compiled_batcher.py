"""Running a `DrawBatcher`'s function as compiled code, on pieces of a tile that fit the cache."""

import copy
import itertools
import threading
from collections.abc import Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
from torch import Tensor

from cfpp.compiling.compiled import Compiled
from cfpp.compiling.toolchain import NoCompiler
from cfpp.errors import slow_path
from cfpp.runtime.batcher import DrawBatcher
from cfpp.runtime.isolation import isolated
from cfpp.runtime.tiles import Tile, allocate, even_size

_PIECE = 2**15  # numbers in one array
_PIECE_ROWS = 2**10


def _arrays(tile: Tile) -> list[Tensor]:
    return [tile.draws, tile.rows, *tile.unit.values(), *tile.shared.values()]


def _tile(like: Tile, arrays: Sequence[Tensor]) -> Tile:
    draws, rows, *rest = arrays
    unit = dict(zip(like.unit, rest, strict=False))
    return Tile(draws, rows, unit, dict(zip(like.shared, rest[len(unit) :], strict=True)))


def _runs(length: int, size: int) -> list[tuple[slice | Tensor, slice]]:
    """For each piece of an axis: the positions that it reads, and those that it fills.

    All have this `size`, so the last overlaps the one before, and a short axis is padded.
    """
    if length < size:
        return [(torch.arange(size).clamp(max=length - 1), slice(0, length))]
    starts = (min(start, length - size) for start in range(0, length, size))
    return [(slice(start, start + size),) * 2 for start in starts]


def _nudged(array: Tensor) -> Tensor:
    """Moved by more than rounding would, except for whole numbers, which may be codes."""
    return torch.where(array % 1 == 0, array, array * (1 + 1e-12)).to(array.dtype)


def _agree(
    compiled_results: Sequence[Tensor], expected: Sequence[Tensor], nudged: Sequence[Tensor]
) -> bool:
    for arrays in zip(compiled_results, expected, nudged, strict=True):
        ours, theirs, moved = (array.double().nan_to_num(1e300) for array in arrays)
        typical = float(arrays[1].double().nan_to_num(0, 0, 0).abs().mean())
        slack = 1e-8 * theirs.abs() + 1e-10 * typical + (moved - theirs).abs()
        if ((ours - theirs).abs() > slack).any():
            return False
    return True


class CompiledBatcher:
    """Gives the results that are `wanted`. Any other result is a mask that should be all false.

    Once made, it runs no Pyro code, so it needs no lock.
    """

    def __init__(
        self,
        batcher: DrawBatcher,
        wanted: Sequence[Hashable],
        size: tuple[int, int],
        whole_table: bool,
        question: Hashable | None = None,
    ) -> None:
        """`size` is the most draws and rows that a tile may have.

        Batchers of one program that have the same `question` compute the same function of a tile,
        so they share its code.
        """
        self._batcher, self._wanted, self._question = batcher, wanted, question
        rows = size[1] if whole_table else even_size(size[1], _PIECE_ROWS)
        # With one draw there is no `vmap`, which is what stops NumPy from freezing a draw's values.
        self._size = max(min(_PIECE // (rows * batcher.program.width), size[0]), 2), rows
        self._compiled: Compiled | None = None
        self._tried = False
        self._runners: list = []  # those that no thread is using

    def _eager(self, batcher: DrawBatcher, like: Tile, *arrays: Tensor) -> list[Tensor]:
        results = batcher(_tile(like, arrays))
        # A result's leading axes are the draws, and for one of the units also the rows.
        self._leading_axes = [2 if key in results.unit else 1 for key in self._wanted]
        return results.with_fault_flag(self._wanted)

    def _key(self, like: Tile, arrays: Sequence[Tensor]) -> Hashable | None:
        if self._question is None:
            return None
        # This leaves out the keys that are interventions, which differ between batchers.
        names = [key for key in (*like.unit, *like.shared) if isinstance(key, str | tuple)]
        return self._question, *names, *((array.shape, array.dtype) for array in arrays)

    def _compile(self, tile: Tile) -> str:
        """Trace the first piece, and check the last. Returns why that failed, if it did."""
        (d, n), batcher = tile.size, self._batcher
        draws, rows = self._size
        self._size = max(even_size(max(d, draws), draws), 2), rows
        first, last = (
            _arrays(tile.part(_runs(d, self._size[0])[i][0], _runs(n, rows)[i][0])) for i in (0, -1)
        )
        expected = self._eager(batcher, tile, *last)
        if not batcher.batches:
            return ""  # the batcher has its own words for that

        def is_right(compiled: Compiled) -> bool:
            results = compiled.runner()(*last)
            # A long chain can magnify rounding. How far shows in what a nudge does to the result.
            return _agree(results, expected, expected) or _agree(
                results, expected, self._eager(batcher, tile, *map(_nudged, last))
            )

        key, earlier = self._key(tile, first), batcher.program.compiled_questions
        with suppress(RuntimeError, IndexError):  # Python took a branch on a value that is now new
            if (compiled := earlier.get(key)) and is_right(compiled):
                self._compiled = compiled
                return ""
        try:
            compiled = Compiled(lambda *a: self._eager(copy.copy(batcher), tile, *a), first)
            if not is_right(compiled):
                return "the compiled code gives other numbers than the model does"
        except NoCompiler as error:
            return str(error)
        except RuntimeError as error:
            return str(error).splitlines()[0][:150]
        self._compiled = compiled
        if key is not None:
            earlier.put(key, compiled)
        return ""

    def __call__(self, tile: Tile) -> list[Tensor] | None:
        """None if this tile must be run by the batcher itself, which will also name any fault."""
        # In a tile of one row, an array that broadcasts looks like one that does not.
        can_trace = all(
            have > 1 or most == 1 for have, most in zip(tile.size, self._size, strict=True)
        )
        if can_trace and not self._tried:
            with isolated(), torch.no_grad():
                if not self._tried and (reason := self._compile(tile)):
                    slow_path(f"These worlds are computed without compiling, because {reason}.")
                self._tried = True
        if not self._compiled:
            return None
        pieces = itertools.product(*map(_runs, tile.size, self._size))
        results = [
            allocate((*tile.size[:axes], *v.shape[axes:]), "A tile", v.dtype)
            for v, axes in zip(self._compiled.trace.outputs[1:], self._leading_axes, strict=False)
        ]
        failed = threading.Event()

        def work() -> None:
            assert self._compiled
            try:
                run = self._runners.pop()
            except IndexError:
                run = self._compiled.runner()
            for (draws, to_draws), (rows, to_rows) in pieces:
                try:
                    bad, *parts = run(*_arrays(tile.part(draws, rows)))
                except (RuntimeError, IndexError):
                    return failed.set()
                if bad or failed.is_set():
                    return failed.set()
                for result, part, axes in zip(results, parts, self._leading_axes, strict=True):
                    target = result[(to_draws, to_rows)[:axes]]
                    target.copy_(part[tuple(map(slice, target.shape))])
            self._runners.append(run)

        with ThreadPoolExecutor() as pool:
            helpers = [pool.submit(work) for _ in range(torch.get_num_threads() - 1)]
            work()
            for helper in helpers:
                helper.result()
        return None if failed.is_set() else results
