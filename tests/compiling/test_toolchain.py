"""Finding a compiler, keeping what it builds, and building for other platforms."""

import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
import torch

import cfpp
from cfpp.compiling import libraries, toolchain
from cfpp.compiling.compiled import Compiled
from cfpp.compiling.kernels import kernel
from cfpp.compiling.libraries import Libraries
from cfpp.compiling.loops import Loop, Routine
from cfpp.compiling.lowering import lower
from cfpp.compiling.toolchain import Compiler, NoCompiler
from cfpp.compiling.tracing import trace
from cfpp.errors import CfppWarning, SlowPathWarning
from tests.compiling import test_compiling, test_functions
from tests.compiling.test_compiled_models import regression
from tests.helpers import trial

pytestmark = pytest.mark.skipif(
    os.name != "posix", reason="they stand in for compilers with scripts"
)

ZIG, BODY = toolchain.bundled_command(), "*p[0] = 7;"


@pytest.fixture(autouse=True)
def as_a_new_process(monkeypatch, tmp_path):
    monkeypatch.setenv("CFPP_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(
        libraries, "_first_that_works", cache(libraries._first_that_works.__wrapped__)
    )


def script(path, lines):
    """A compiler that runs some lines of shell, and then the bundled one."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(f'#!/bin/sh\n{lines}\nexec "{ZIG[0]}" cc "$@"\n')
    path.chmod(0o755)
    return str(path)


def compiles_rightly():
    x = torch.linspace(0, 1, 50, dtype=torch.float64)
    return torch.allclose(Compiled(lambda x: [x.exp() + 1], [x * 0]).runner()(x)[0], x.exp() + 1)


def test_with_nothing_on_the_path_the_bundled_compiler_is_used(monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("CC", "no-such-compiler")
    monkeypatch.setattr(toolchain, "FLAGS", (*toolchain.FLAGS, "-nostdinc"))  # and no headers
    with pytest.warns(CfppWarning, match="CC does not work"):
        assert compiles_rightly()
    assert [*libraries.libraries().compiler.command[:2]] == ZIG


def test_a_compiler_that_rejects_native_code_goes_without(monkeypatch, tmp_path):
    old = script(tmp_path / "my tools" / "clang", 'case "$*" in *-march=native*) exit 1;; esac')
    monkeypatch.setenv("CC", old)
    monkeypatch.setattr(Compiler, "link_flags", ("-nostdlib",) if sys.platform == "linux" else ())
    assert compiles_rightly()
    command = libraries.libraries().compiler.command
    assert command[0] == old and "-march=native" not in command


@pytest.mark.parametrize(
    "text, words",
    [
        (r"C:\msys64\bin\gcc.exe -m64", [r"C:\msys64\bin\gcc.exe", "-m64"]),
        (r'"C:\Program Files\LLVM\clang.exe" -m64', [r"C:\Program Files\LLVM\clang.exe", "-m64"]),
    ],
)
def test_a_windows_path_keeps_its_backslashes(text, words):
    assert toolchain.split_command(text, windows=True) == words


def test_with_no_compiler_a_fit_says_why_and_has_the_same_answer(monkeypatch, tmp_path):
    def fitted():
        return cfpp.SCM(regression).fit(trial(), "svi", 200, 1, seed=0, progress=False).posterior

    expected = fitted()
    broken = script(tmp_path / "cc", "echo 'warning: old' >&2; echo 'error: no linker' >&2; exit 1")
    monkeypatch.setattr(toolchain, "commands", lambda: [[broken]])
    libraries._first_that_works.cache_clear()
    with pytest.warns(SlowPathWarning, match=r"cc` failed: error: no linker\). Run `pip install"):
        np.testing.assert_allclose(fitted()["b"], expected["b"], atol=1e-3)


def refuse_to_build(*_):
    raise NoCompiler("it compiled again")


def test_another_process_compiles_nothing(monkeypatch):
    Libraries(ZIG).add([BODY])
    monkeypatch.setattr(Compiler, "build", refuse_to_build)
    later = Libraries(ZIG)
    later.add([BODY])
    assert later.addresses[BODY]
    with pytest.raises(NoCompiler):
        later.add(["*p[0] = 8;"])
    with pytest.raises(NoCompiler):
        Libraries([*ZIG, "-DFOR_ANOTHER_PROCESSOR"])


@pytest.mark.parametrize("suffix", [".so", ""])
def test_a_damaged_cache_is_built_again(tmp_path, suffix):
    Libraries(ZIG).add([BODY])
    for path in tmp_path.glob("cache/*/*"):
        if path.suffix == suffix:
            start = path.read_bytes()[:20]
            path.unlink()  # as it may be loaded
            path.write_bytes(start)
    later = Libraries(ZIG)
    later.add([BODY])
    assert later.addresses[BODY]


def test_a_cache_that_cannot_be_written_is_no_error(monkeypatch, tmp_path):
    (tmp_path / "cache").touch()
    assert compiles_rightly()


def test_with_nowhere_to_write_no_compiler_works(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))
    with pytest.raises(NoCompiler, match="cannot be written"):
        compiles_rightly()


def test_only_old_folders_of_its_own_are_removed(tmp_path):
    old, recent, theirs = (
        tmp_path / "cache" / name
        for name in (
            f"compiled-2020-01-{'a' * 32}",
            f"compiled-2020-02-{'a' * 32}",
            "compiled-by-me",
        )
    )
    for folder, days in (old, 90), (recent, 30), (theirs, 90):
        folder.mkdir(parents=True)
        os.utime(folder, (0, time.time() - days * 86400))
    Libraries(ZIG)
    assert [old.exists(), recent.exists(), theirs.exists()] == [False, True, True]


RACER = """
import ctypes, sys
from cfpp.compiling.libraries import libraries
built, number = libraries(), ctypes.c_double()
for k in range(12):
    bodies = {f"*p[0] = {j};": j for j in range(k, k + int(sys.argv[1]))}
    built.add(bodies)
    for body, j in bodies.items():
        call = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)(built.addresses[body])
        call(1, ctypes.byref(ctypes.pointer(number)))
        assert number.value == j
"""


def test_processes_share_one_cache_at_once():
    def race(width):
        return subprocess.run([sys.executable, "-c", RACER, width], capture_output=True, text=True)

    with ThreadPoolExecutor() as pool:
        assert [(run.returncode, run.stderr) for run in pool.map(race, "13")] == [(0, "")] * 2


@cache
def every_kind_of_loop():
    """The runtime, and the functions that the other tests compile."""
    x, gradient = test_compiling.normals(0), test_compiling.with_gradient
    traces = [trace(gradient(test_compiling.STRUCTURES[k]), [x]) for k in ("triangles", "running")]
    traces += [trace(lambda x: [f(x) for f in test_compiling.UNARY.values()], [x])]
    traces += [trace(lambda x: [f(x, x + 1) for f in test_compiling.BINARY], [x])]
    for function, arguments in test_functions.ARGUMENTS.items():
        traces.append(
            trace(test_functions.value_and_slopes(function), [*map(torch.tensor, arguments)])
        )
    steps = (step for each in traces for step in lower(each).steps)
    bodies = {kernel(step).body for step in steps if isinstance(step, Loop | Routine)}
    return libraries.source_of(bodies) + libraries._text("runtime.c")


@pytest.mark.parametrize(
    "command, starts_with",
    [
        ([*ZIG, "-target", "aarch64-macos"], b"\xcf\xfa\xed\xfe\x0c\x00\x00\x01"),
        ([*ZIG, "-target", "x86_64-windows-gnu"], b"MZ"),
        (["x86_64-w64-mingw32-gcc"], b"MZ"),
    ],
    ids=["macOS on arm64", "Windows", "Windows with MinGW's gcc"],
)
def test_it_builds_for_other_platforms(tmp_path, command, starts_with):
    if not (shutil.which(command[0]) and sys.platform == "linux"):
        pytest.skip(f"it needs {command[0]}, on Linux")
    content = Compiler.of(command, tmp_path).build(every_kind_of_loop(), tmp_path).read_bytes()
    assert content.startswith(starts_with) and b"log_density\0" in content
    assert b"libwinpthread-1.dll" not in content and b"libgcc_s" not in content
