"""From the bodies of C functions to their addresses. Each is compiled once, and kept on disk."""

import ctypes
import os
import tempfile
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from cfpp.compiling import toolchain
from cfpp.compiling.cores import cores
from cfpp.compiling.disk_cache import DiskCache, digest
from cfpp.compiling.toolchain import Compiler, NoCompiler
from cfpp.errors import CfppWarning

_HEADERS = "prelude.h", "elementary.h", "scores.h", "noise.h", "routines.h"
_SIGNATURE = "(int64_t n, double *const *p, const int64_t *restrict s)"
_BODIES_PER_JOB = 6  # with fewer, starting another compiler costs more than it saves
_LOCK = threading.Lock()


def _renew_lock() -> None:
    """The thread that held it does not live on in a forked child."""
    global _LOCK
    _LOCK = threading.Lock()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_renew_lock)


@cache
def _text(*names: str) -> str:
    return "\n".join(Path(__file__).with_name("c").joinpath(n).read_text("utf-8") for n in names)


def _name(body: str) -> str:
    return f"k{digest(body)}"


def source_of(bodies: Iterable[str]) -> str:
    functions = (f"EXPORTED void {_name(body)}{_SIGNATURE} {{\n{body}\n}}" for body in bodies)
    return "\n".join([_text(*_HEADERS), *functions])


def runtime_source() -> str:
    """With the headers, so that a compiler which builds this can build the loops too."""
    return _text(*_HEADERS, "runtime.c")


def address_of(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


@contextmanager
def _scratch() -> Iterator[Path]:
    """A folder for a compiler's files. Windows cannot clean it up if its library is loaded."""
    try:
        with tempfile.TemporaryDirectory(prefix="cfpp", ignore_cleanup_errors=True) as folder:
            yield Path(folder)
    except OSError as error:
        raise NoCompiler(f"compiled code cannot be written or loaded: {error}") from None


class Libraries:
    """A compiler that has been seen to work, with `runtime.c` and the functions that it built."""

    def __init__(self, command: Sequence[str]) -> None:
        with _scratch() as folder:
            self.compiler = compiler = Compiler.of(command, folder)
        identity = *compiler.command, *compiler.link_flags, compiler.macros, runtime_source()
        self._disk = DiskCache("\n".join(identity))
        self.addresses: dict[str, int] = {}  # of the function with each body
        self.runtime = self._disk.find("runtime") or self._build(runtime_source(), ["runtime"])
        self.runtime.run.argtypes = [ctypes.c_void_p] * 3
        self.runtime.run.restype = ctypes.c_void_p

    def _build(self, source: str, keys: Sequence[str]) -> ctypes.CDLL:
        """A library, which is also stored under each key."""
        with _scratch() as folder:
            path = self.compiler.build(source, folder)
            return self._disk.store(path, keys) or ctypes.CDLL(str(path))

    def _compile(self, bodies: Sequence[str]) -> None:
        library = self._build(source_of(bodies), [*map(_name, bodies)])
        self.addresses.update({body: address_of(library[_name(body)]) for body in bodies})

    def add(self, bodies: Iterable[str]) -> None:
        """Find the `addresses` of these functions, compiling those that are new."""
        new = []
        with _LOCK, ThreadPoolExecutor() as pool:
            for body in sorted(set(bodies) - self.addresses.keys(), key=lambda b: (len(b), b)):
                if library := self._disk.find(_name(body)):
                    self.addresses[body] = address_of(library[_name(body)])
                else:
                    new.append(body)
            count = min(cores(), -(-len(new) // _BODIES_PER_JOB))
            for job in [pool.submit(self._compile, new[i::count]) for i in range(count)]:
                job.result()


@cache
def _first_that_works() -> Libraries | str:
    """Or else what went wrong with each."""
    failures = []
    for command in toolchain.commands():
        try:
            chosen = Libraries(command)
        except NoCompiler as error:
            failures.append(str(error))
            continue
        if failures and toolchain.named_command():
            warnings.warn(
                f"The compiler in the variable CC does not work ({failures[0]}), so cfpp uses "
                f"`{command[0]}`. If its path has spaces and options follow, put it in quotes.",
                CfppWarning,
                stacklevel=2,
            )
        return chosen
    return "; ".join(failures) or "none was found"


def libraries() -> Libraries:
    """Those of this process."""
    with _LOCK:
        chosen = _first_that_works()
    if isinstance(chosen, str):
        raise NoCompiler(
            f"no C compiler works here ({chosen}). Run `pip install ziglang`, or name a compiler "
            "in the environment variable CC"
        )
    return chosen
