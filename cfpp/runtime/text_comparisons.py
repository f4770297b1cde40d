"""Catching `tensor == "label"`, which Python would take to be False in every row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from torch import Tensor


@contextmanager
def comparing_text(code_of: Callable[[Tensor, str], int | None]) -> Iterator[None]:
    """Meanwhile a tensor is compared with the code of any text, unless `code_of` gives None.

    Torch shows such a comparison to no mode or handler, so the two operators are replaced.
    """

    def with_codes(compare: Callable[[Tensor, Any], Any]) -> Callable[[Tensor, Any], Any]:
        def operator(tensor: Tensor, other: Any) -> Any:
            code = code_of(tensor, other) if isinstance(other, str) else None
            return compare(tensor, other if code is None else code)

        return operator

    with patch.multiple(Tensor, __eq__=with_codes(Tensor.__eq__), __ne__=with_codes(Tensor.__ne__)):
        yield
