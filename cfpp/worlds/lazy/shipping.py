"""Sending a function that runs a model to Dask's workers."""

import io
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
from torch.distributions import constraints

# Torch and cfpp tell these apart by identity, which a copy would lose.
_SINGLE = {
    id(value): name
    for name, value in vars(constraints).items()
    if isinstance(value, constraints.Constraint)
}


def _constraint(name: str) -> constraints.Constraint:
    return getattr(constraints, name)


class _Pickler(cloudpickle.Pickler):
    """Pickles torch's constraints by name."""

    def reducer_override(self, value: Any) -> Any:
        if id(value) in _SINGLE:
            return _constraint, (_SINGLE[id(value)],)
        return super().reducer_override(value)


def _unpacked(packed: bytes) -> "Job":
    job = Job(pickle.loads(packed))
    job.packed = packed
    return job


class Job:
    """It is one node of a graph, so each worker unpacks it, and compiles its model, once."""

    def __init__(self, function: Callable[[slice, slice], Any]) -> None:
        self.function, self.packed = function, b""

    def __reduce__(self) -> Any:
        if not self.packed:
            buffer = io.BytesIO()
            _Pickler(buffer).dump(self.function)
            self.packed = buffer.getvalue()
        return _unpacked, (self.packed,)
