"""The C compilers of this machine, and how each is made to build a shared library."""

import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

# Contraction is off so that a number does not depend on which loop it was fused into.
FLAGS = (
    *("-O2", "-g0", "-w", "-fPIC", "-fopenmp-simd"),
    *("-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"),
)
# MinGW's gcc would need its own DLLs, and it spills AVX registers to a stack that is not aligned.
_MINGW_GCC = ("-static", "-Wa,-muse-unaligned-vector-move")
# Zig would first build a C library of its own, which takes seconds, and minutes for Windows. On
# Linux, Python has loaded the system's already. On Windows the system's is named, and nothing may
# be called that it lacks: `sincos`, a probe of the stack, or start-up code.
_ZIG_ON_WINDOWS = (
    *("-nostdlib", "-lucrtbase", "-lkernel32", "-DWITHOUT_STARTUP_CODE"),
    *("-fno-builtin-sin", "-fno-builtin-cos", "-mno-stack-arg-probe"),
)


class NoCompiler(RuntimeError):
    """C could not be compiled and loaded."""


def _run(command: Sequence[str], folder: Path) -> str:
    """What a compiler prints. If it fails, the error holds its first complaint."""
    # Zig would keep every object that it builds. cfpp has a cache of its own.
    caches = {"ZIG_LOCAL_CACHE_DIR": str(folder)}
    if sys.platform != "darwin":  # there this one holds a library that takes seconds to build
        caches["ZIG_GLOBAL_CACHE_DIR"] = str(folder)
    try:
        run = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            env=os.environ | caches,
        )
    except OSError as error:
        raise NoCompiler(f"`{command[0]}` cannot be run: {error.strerror}") from None
    if run.returncode:
        lines = [line for line in run.stderr.splitlines() if "warning" not in line.lower()]
        errors = [line for line in lines if "error" in line.lower()] or lines or ["no reason given"]
        raise NoCompiler(f"`{command[0]}` failed: {errors[0].strip()[:200]}")
    return run.stdout


@dataclass(frozen=True)
class Compiler:
    """A command with its flags, and the macros that it defines.

    The macros name its version and the processor's features, so they tell whose code this is.
    """

    command: tuple[str, ...]
    macros: str

    @staticmethod
    def of(command: Sequence[str], folder: Path) -> "Compiler":
        """With the flags that suit it. `folder` is for its files."""
        empty = folder / "empty.c"
        empty.touch()

        def probed(*flags: str) -> Compiler:
            return Compiler(flags, _run([*flags, "-dM", "-E", str(empty)], folder))

        try:
            return probed(*command, *FLAGS, "-march=native")
        except NoCompiler:  # older clang rejects that on arm64
            return probed(*command, *FLAGS)

    def defines(self, macro: str) -> bool:
        return f"#define {macro} " in self.macros

    @property
    def link_flags(self) -> tuple[str, ...]:
        if self.defines("__MINGW32__") and not self.defines("__clang__"):
            return _MINGW_GCC
        if Path(self.command[0]).stem != "zig" or self.defines("__APPLE__"):
            return ("-lm",)
        return _ZIG_ON_WINDOWS if self.defines("_WIN32") else ("-nostdlib",)

    def build(self, source: str, folder: Path) -> Path:
        """A shared library in `folder`."""
        code = folder / "loops.c"
        library = folder / ("loops.dll" if self.defines("_WIN32") else "loops.so")
        code.write_text(source, encoding="utf-8")
        _run([*self.command, "-shared", str(code), "-o", str(library), *self.link_flags], folder)
        return library


def split_command(text: str, windows: bool) -> list[str]:
    """The words of a command such as `CC` holds. A path may have spaces and backslashes."""
    if shutil.which(text):
        return [text]
    if windows:
        return [word.strip('"') for word in shlex.split(text, posix=False)]
    return shlex.split(text)


def named_command() -> list[str]:
    """The one in the environment variable `CC`, if there is one."""
    text = os.environ.get("CC", "").strip()
    try:
        return split_command(text, windows=os.name == "nt")
    except ValueError:  # a quote is not closed, so it will fail as a name that is not found
        return [text]


def bundled_command() -> list[str]:
    """The clang in the package `ziglang`, or nothing on a platform for which there is none."""
    spec = importlib.util.find_spec("ziglang")
    return [str(Path(spec.origin).with_name("zig")), "cc"] if spec and spec.origin else []


def _asks_to_be_installed(path: str) -> bool:
    """Without Apple's command line tools, a Mac's `cc` only opens a dialog."""
    if sys.platform != "darwin" or not path.startswith("/usr/bin/"):
        return False
    return subprocess.run(["/usr/bin/xcode-select", "-p"], capture_output=True).returncode != 0


def commands() -> Iterator[list[str]]:
    """Those to try, in order: the one in `CC`, the system's, and the one that comes with cfpp."""
    if named := named_command():
        yield named
    for path in filter(None, map(shutil.which, ("cc", "gcc", "clang"))):
        if not _asks_to_be_installed(path):
            yield [path]
    if bundled := bundled_command():
        yield bundled
