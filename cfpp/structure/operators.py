"""The torch operators that one run of a model applied to its variables, as a graph.

The graph is for analysis only. Answers always come from running the model itself.
"""

import contextlib
import linecache
import math
import os
import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple, TypeVar

import pyro
import torch
from torch import Tensor

from cfpp.compiling.tracing import each

T = TypeVar("T")
_LIBRARIES = (
    contextlib.__file__,
    *(str(Path(file).parent) + os.sep for file in (torch.__file__, pyro.__file__)),
    str(Path(__file__).parents[1]) + os.sep,
)


class Source(NamedTuple):
    """Where a value comes from.

    Beside sites, learned parameters and (columns of) arguments, the origin may be "closure", for
    a site's data that is held outside the model; "early", for an `obs=` argument that is read
    before its site has run; or "random", for numbers that no site drew.
    """

    origin: Literal["site", "param", "argument", "closure", "early", "random"]
    name: str
    column: int | None = None


Sources = frozenset[Source]
NOTHING: Sources = frozenset()


class Place(NamedTuple):
    """One expression in the user's code."""

    file: str
    line: int
    instruction: int

    def __str__(self) -> str:
        text = linecache.getline(self.file, self.line).strip()
        where = f"{Path(self.file).name}:{self.line}"
        return f"{where} (`{text[:120]}`)" if text else where


def current_place() -> Place:
    """The innermost expression under way that belongs to neither torch, Pyro nor cfpp."""
    frame: FrameType = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return Place(frame.f_code.co_filename, frame.f_lineno, frame.f_lasti)


@dataclass(eq=False)
class Node:
    """One tensor, as it was at one moment, and the operator that made it.

    `operator` is the name that torch's dispatcher gives it, or one of cfpp's own:

    - "constant": no variable reaches it, and it holds its `value`.
    - "variable": a site, an argument or a parameter. A deterministic site has its "expression".
    - "write": the flat "memory" of a tensor, after "values" were put in one "layout" of it.
    - "window": what one "layout" of a "memory" holds.
    - "lookup": a "table" at "indices" that torch read as Python numbers. Any other function
      that does so is "Tensor.<its name>".
    - "reinterpret": a "memory" read as another dtype.
    - "one_hot", "opaque", "basis_function" (`terms.basis`) and "call" (`compiling.unbatched`) each
      stand for one whole function.
    """

    operator: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    arguments: Mapping[str, Any] = field(default_factory=dict)  # with nodes in place of tensors
    sources: Sources = NOTHING  # all that any element may come from, without columns
    overload: str = "default"
    output: int = 0  # which of the operator's results it is
    place: Place | None = None
    value: Tensor | None = None
    in_library: bool = False  # torch or Pyro applied it, in working out a site's log density

    @cached_property
    def inputs(self) -> list["Node"]:
        return each(list(self.arguments.values()), Node)

    @property
    def source(self) -> Source:
        """Of a "variable", which has only one."""
        (source,) = self.sources
        return source

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __repr__(self) -> str:
        return f"Node({self.operator}, {self.shape})"


def closure(start: Iterable[T], step: Callable[[T], Iterable[T]]) -> set[T]:
    """These things, and all that repeated steps lead to from them."""
    reached, frontier = set(), list(start)
    while frontier:
        thing = frontier.pop()
        if thing not in reached:
            reached.add(thing)
            frontier.extend(step(thing))
    return reached


@dataclass(frozen=True)
class OperatorGraph:
    """Nodes in the order that they were computed, and the node of each deterministic site."""

    nodes: list[Node] = field(default_factory=list)
    equations: Mapping[str, Node] = field(default_factory=dict)

    def behind(self, wanted: Iterable[Node]) -> list[Node]:
        """The nodes that these were computed from, themselves included, in order."""
        needed = closure(wanted, lambda node: node.inputs)
        return [node for node in self.nodes if node in needed]

    def of_equations(self) -> "OperatorGraph":
        """Only what lies behind the deterministic sites, which is all that inference asks about."""
        return OperatorGraph(self.behind(self.equations.values()), self.equations)
