"""The threads and locks of other libraries that would hang cfpp in a forked child.

Only the forking thread lives on in a child. Pools still count on their lost threads, and a lock
that one of those held is never released.
"""

import inspect
import sys
import threading
from collections.abc import Iterator
from functools import cached_property

import dask.threaded
import torch


def _cached_properties() -> Iterator[cached_property]:
    """Those of cfpp's classes. In Python 3.11 each holds a lock while it computes its value."""
    for name, module in list(sys.modules.items()):
        if name.startswith("cfpp."):
            for cls in filter(inspect.isclass, vars(module).values()):
                if cls.__module__ == name:
                    yield from (a for a in vars(cls).values() if isinstance(a, cached_property))


def forget_lost_threads() -> None:
    """Make a child independent of the threads that cfpp's work started in its parent."""
    torch.set_num_threads(1)  # GNU OpenMP cannot start its pool anew; `DataLoader` does the same
    dask.threaded.default_pool = None
    dask.threaded.pools.clear()
    dask.threaded.pools_lock = threading.Lock()
    if sys.version_info < (3, 12):
        for attribute in _cached_properties():
            attribute.lock = threading.RLock()  # type: ignore[attr-defined]
