"""A log density as nutpie takes it, in Python or in C. Each counts its `draws`.

No call from nutpie may fail. It would keep only an exception's text and lose its hold on the other
chains, and it panics if a point that was possible stops being so. Once `stop` is set, a density
therefore gives way to a stand-in, which is finite everywhere but far lower at each call. Every
trajectory then diverges at its first step, and a chain that has yet to start does so at once.
"""

import ctypes
import dataclasses
import itertools
import weakref
from collections.abc import Callable
from functools import cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from cfpp.compiling.compiled import Compiled
from cfpp.compiling.libraries import address_of, libraries
from cfpp.inference.density.log_density import Density
from cfpp.inference.density.terms import NEVER

Start = Callable[[int], np.ndarray]
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_uint64, *[ctypes.POINTER(ctypes.c_double)] * 3)


class InPython:
    """A density that chains call through Python. `raised` is the first exception in any of them."""

    def __init__(self, make_density: Callable[[], Density]) -> None:
        self._make_density, self.stop = make_density, False
        self._kept: list[None] = []  # appending is safe across threads
        self._stand_in_calls = itertools.count(1)
        self.raised: BaseException | None = None

    @property
    def draws(self) -> int:
        return len(self._kept)

    def _log_density(self) -> Density:
        chains_density = cache(self._make_density)  # made at its first use, where errors are caught

        def guarded(x: np.ndarray) -> tuple[float, np.ndarray]:
            if not self.stop:
                try:
                    return chains_density()(x)
                except BaseException as error:
                    if self.raised is None:
                        self.raised = error
                    self.stop = True
            return NEVER * next(self._stand_in_calls), np.ones_like(x)

        return guarded

    def _keep(self, x: np.ndarray) -> dict[str, np.ndarray]:
        self._kept.append(None)
        return {"x": x.copy()}

    def model(self, dim: int, start: Start) -> Any:
        from nutpie.compiled_pyfunc import from_pyfunc

        return from_pyfunc(
            dim,
            self._log_density,
            lambda *_: self._keep,
            [np.dtype("float64")],
            [(dim,)],
            ["x"],
            make_initial_point_fn=start,
        )


class InC(ctypes.Structure):
    """`struct density` in `runtime.c`. Chains wait for Python only where the trace does not hold.

    `raised` is the first exception that any of them met there.
    """

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("table", "constants", "workspaces")),
        ("in_python", _Callback),
        *((name, ctypes.c_int64) for name in ("count", "size", "position", "value", "gradient")),
        *((name, ctypes.c_int64) for name in ("diverted", "stop", "stand_in_calls", "draws")),
        ("floor", ctypes.c_double),
    )

    def __init__(
        self, compiled: Compiled, threads: int, make_density: Callable[[], Density]
    ) -> None:
        self._compiled, self._workspaces = compiled, compiled.workspaces(threads)
        self.raised: BaseException | None = None
        self.calls_of_python = 0
        owner = weakref.proxy(self)  # with no cycle, the workspaces are freed at once

        def in_python(dim: int, x: Any, gradient: Any, value: Any) -> None:
            owner.calls_of_python += 1
            try:
                value[0], slope = make_density()(np.ctypeslib.as_array(x, [dim]).copy())
                np.ctypeslib.as_array(gradient, [dim])[:] = slope
            except BaseException as error:
                owner.raised, owner.stop = owner.raised or error, True

        memory = compiled.constants.data_ptr(), self._workspaces.data_ptr()
        places = map(compiled.offset, (*compiled.inputs, *compiled.outputs, compiled.diverted))
        table, callback = compiled.table.ctypes.data, _Callback(in_python)
        super().__init__(table, *memory, callback, threads, compiled.size, *places)
        self.floor = NEVER / 2

    def model(self, dim: int, start: Start) -> Any:
        """Nutpie takes C functions only through a class for PyMC's models, which is not public."""
        from nutpie.compile_pymc import CompiledPyMCModel

        functions = libraries().runtime.log_density, libraries().runtime.keep_draw
        density, keep = (SimpleNamespace(address=address_of(f)) for f in functions)
        unused = dict.fromkeys(field.name for field in dataclasses.fields(CompiledPyMCModel))
        given = {
            "compiled_logp_func": density,
            "compiled_expand_func": keep,
            "initial_point_func": start,
            "user_data": np.frombuffer(self, np.uint8),  # type: ignore[call-overload]
            "n_expanded": dim,
            "shape_info": (["x"], None, [(dim,)]),
            "_n_dim": dim,
            "_shapes": {"x": (dim,)},
            "_coords": {},
        }
        return CompiledPyMCModel(**unused | given)
