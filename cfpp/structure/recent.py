"""A small cache that an object can hold without its being copied or sent to other processes."""

from collections import OrderedDict
from collections.abc import Hashable
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_KEPT = 4


class Recent(Generic[T]):
    """The values of the last few keys that were asked for. Use it only under `isolated`."""

    def __init__(self) -> None:
        self._values = OrderedDict[Hashable, T]()

    def __reduce__(self) -> Any:
        return Recent, ()

    def get(self, key: Hashable) -> T | None:
        if key in self._values:
            self._values.move_to_end(key)
        return self._values.get(key)

    def put(self, key: Hashable, value: T) -> T:
        self._values[key] = value
        if len(self._values) > _KEPT:
            self._values.popitem(last=False)
        return value
